"""GPyTorch's sparse variational GP, as the peer of ``benchmarks.house_electric race``."""

import math
import time

import gpytorch
import torch
from gpytorch import variational

from benchmarks.common import rms

# From a search on held-out training rows over both rates and the batch size.
TUNED = {
    256: {"rate": 0.05, "natural_rate": 0.01, "batch_size": 1024},
    1024: {"rate": 0.15, "natural_rate": 0.03, "batch_size": 1024},
}


class SVGP(gpytorch.models.ApproximateGP):
    def __init__(self, inducing):
        guide = variational.NaturalVariationalDistribution(len(inducing))
        super().__init__(variational.VariationalStrategy(self, inducing, guide))
        matern = gpytorch.kernels.MaternKernel(nu=1.5, ard_num_dims=inducing.shape[1])
        matern.lengthscale = 10.0
        self.kernel = gpytorch.kernels.ScaleKernel(matern)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(0 * x[:, 0], self.kernel(x))


def train(x, y, size, seconds, checks, *, rate, natural_rate, batch_size):
    """Yields the model and likelihood at each of ``checks`` seconds; time in between is free.

    Natural gradients move the inducing values, and Adam the rest. Both decay over ``seconds``.
    """
    torch.manual_seed(0)
    model, likelihood = SVGP(x[:size].clone()), gpytorch.likelihoods.GaussianLikelihood()
    likelihood.noise = 0.01
    elbo = gpytorch.mlls.VariationalELBO(likelihood, model, len(x))
    optimisers = {
        gpytorch.optim.NGD(model.variational_parameters(), len(x)): natural_rate,
        torch.optim.Adam([*model.hyperparameters(), *likelihood.parameters()]): rate,
    }
    spent = 0.0
    for check in checks:
        model.train()
        while spent < check:
            start, rows = time.perf_counter(), torch.randint(len(x), (batch_size,))
            (-elbo(model(x[rows]), y[rows])).backward()
            for optimiser, peak in optimisers.items():
                optimiser.param_groups[0]["lr"] = (
                    peak * (1 + math.cos(math.pi * spent / seconds)) / 2
                )
                optimiser.step()
                optimiser.zero_grad()
            spent += time.perf_counter() - start
        yield model.eval(), likelihood


@torch.no_grad()
def scores(model, likelihood, x, y):
    moments = []
    for part in x.split(4096):
        predictive = likelihood(model(part))
        moments.append(torch.stack([predictive.mean, predictive.stddev]))
    mean, sd = torch.cat(moments, 1)
    return rms(mean - y), -torch.distributions.Normal(mean, sd).log_prob(y).mean().item()
