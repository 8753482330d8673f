"""The HouseElectric models, and their scores. Settings were chosen on held-out training rows."""

import math
from functools import cache

import pyro
import pyro.distributions as dist
import torch
from gpytorch.kernels import ScaleKernel

import pyro_gpprior
from benchmarks.common import matern, rbf, rms, transfer, with_values
from pyro_gpprior import GPPriorBNN, datasets

DRAWS = 16


@cache
def load(folder, seed, device="cpu"):
    """The seed chooses the split, as it does the fit."""
    split = datasets.house_electric(folder, seed=seed)
    return [part.to(device) for part in vars(split).values()]


def regression(f, varying_noise=False):
    """With ``varying_noise``, a second output scales the noise, less steeply than by its exp."""

    def model(x, y=None):
        noise = pyro.sample("noise", dist.HalfNormal(x.new_tensor(0.2)))
        with pyro.plate("data", len(x)):
            mean = f(x)
            if varying_noise:
                mean, noise = mean[..., 0], noise * mean[..., 1].asinh().exp()
            pyro.deterministic("mean", mean, event_dim=0)
            pyro.deterministic("sd", noise.expand(mean.shape), event_dim=0)
            pyro.sample("y", dist.Normal(mean, noise), obs=y)

    return model


def readme_model(x):
    """Matérn 3/2 with a lengthscale for each input, at width 256."""
    prior = transfer(matern(1.5, ard_num_dims=8), x)
    f = GPPriorBNN(prior, 256, name="f", lengthscale=dist.LogNormal(1.5, 1.0))
    return regression(f.to(x.device))


def additive_model(x, width, varying_noise=False):
    """A smooth trend, and a small wiggle that is short in the current and the calendar."""
    short = torch.tensor([1.0, 4.0, 0.4, 1.5, 1.5, 1.0, 0.1, 0.2])
    trend = with_values(ScaleKernel(rbf(6.0, ard_num_dims=8)), outputscale=1.0)
    wiggle = with_values(ScaleKernel(rbf(short, ard_num_dims=8)), outputscale=0.003)
    f = GPPriorBNN(
        transfer(trend + wiggle, x),
        [64, width],
        name="f",
        output_dim=2 if varying_noise else None,
        lengthscale_0=dist.LogNormal(math.log(6.0), 1.0),
        lengthscale_1=dist.LogNormal(short.log(), 1.0),
    )
    return regression(f.to(x.device), varying_noise)


def fit(model, x, y, batch_size=1024, **options):
    options |= {"num_samples": DRAWS, "disable_progbar": True}
    return pyro_gpprior.run_svi(model, x, y, batch_size=batch_size, **options)


def scores(posterior, x, y):
    """The RMSE and NLL of the posterior predictive, from one pass over the rows."""
    draws = posterior.predict(x, return_sites=["mean", "sd"], disable_progbar=True)
    log_density = dist.Normal(draws["mean"], draws["sd"]).log_prob(y).logsumexp(0)
    return rms(draws["mean"].mean(0) - y), math.log(DRAWS) - log_density.mean().item()
