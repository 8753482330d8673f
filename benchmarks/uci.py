"""The paper's regression tables: UCI (Tables 1 and 5) and the 1-D task (Table 4)."""

import math
import warnings
from functools import partial

import pyro
import pyro.distributions as dist
import torch
from gpytorch.kernels import ScaleKernel

import pyro_gpprior
from benchmarks.common import (
    maximise_evidence,
    print_table,
    rbf,
    read_csv,
    regression_1d,
    rms,
    run_chosen,
    timed,
    transfer,
    uci_split,
)
from pyro_gpprior import GPPriorBNN
from pyro_gpprior._exact_gp import exact_posterior
from pyro_gpprior.distributions import HierarchicalGP

QUIET = {"disable_progbar": True}
PAPERS_NOISE = 0.1**0.5


def papers_kernel(columns):
    """An ARD RBF kernel, and the paper's priors for its hyperparameters."""
    typical = math.sqrt(2 * columns)
    priors = {
        "lengthscale": dist.LogNormal(math.log(typical), 1.0),
        "outputscale": dist.LogNormal(0.1, 1.0),
    }
    return ScaleKernel(rbf(typical, ard_num_dims=columns)).double(), priors


def network(f, method, steps, x, y, x_test, y_test, noise=None):
    """The predictive mean and log density at the test rows."""

    def model(x, y=None):
        scale = noise or pyro.sample("noise", dist.HalfNormal(0.5))
        if method != "minibatch":
            pyro.sample("y", f.marginal(x, scale), obs=y)
            return
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x), scale), obs=y)

    x, y, x_test, y_test = (part.float() for part in (x, y, x_test, y_test))
    if method == "nuts":
        options = {"warmup_steps": steps // 2, "num_samples": steps // 2, "max_tree_depth": 7}
        posterior = pyro_gpprior.run_nuts(model, x, y, num_chains=1, **options, **QUIET)
    else:
        options = {"batch_size": 1024 if method == "minibatch" else None, "num_samples": 100}
        posterior = pyro_gpprior.run_svi(model, x, y, num_steps=steps, **options, **QUIET)
    mean, _ = posterior.predict_moments(x_test, return_sites=["f.value"], **QUIET)["f.value"]
    return mean, posterior.log_predictive(x_test, y_test, **QUIET)


def exact_gp(kernel, x, y, x_test, y_test, noise):
    mean, sd = exact_posterior(kernel, x, y, noise, x_test)
    return mean, dist.Normal(mean, (sd**2 + noise**2).sqrt()).log_prob(y_test)


def over_splits(predict, data, name, splits, validate=False):
    """The RMSE and NLL in the file's units, as mean and sd over the splits, and a split's time."""
    results = []
    for split in range(splits):
        x, y, x_test, y_test, unit = uci_split(data, name, split)
        if validate:
            order = torch.randperm(len(x), generator=torch.Generator().manual_seed(split))
            held, kept = order[: len(x) // 10], order[len(x) // 10 :]
            x, y, x_test, y_test = x[kept], y[kept], x[held], y[held]
        (mean, log_density), seconds = timed(predict, x, y, x_test, y_test)
        results.append([unit * rms(mean - y_test), math.log(unit) - log_density.mean(), seconds])
    sd, mean = torch.std_mean(torch.tensor(results), 0, correction=0)
    return [f"{mean[0]:.4g} ± {sd[0]:.2g}", f"{mean[1]:.3f} ± {sd[1]:.2g}", f"{mean[2]:.0f}"]


def table_5(data, name="boston", method="nuts", width=128, steps=400, splits=10, validate=False):
    """One set, by "nuts", "svi", "minibatch" or "exact". --validate scores on training rows."""

    def predict(x, y, *test):
        kernel, priors = papers_kernel(x.shape[1])
        if method == "exact":
            return exact_gp(kernel, x, y, *test, maximise_evidence(kernel, x, y))
        f = GPPriorBNN(transfer(kernel, x), width, name="f", freeze_hidden=False, **priors)
        return network(f, method, steps, x, y, *test)

    scores = over_splits(predict, data, name, splits, validate)
    label = "exact GP" if method == "exact" else f"{method}, width {width}"
    print_table(["set", "model", "RMSE", "NLL", "seconds a split"], [[name, label, *scores]])


def table_1(data, activation="periodic", width=128, moment_penalty=0.0, steps=400, splits=10):
    """Boston, under one prior transferred from the hierarchical GP, with the paper's noise."""
    x = uci_split(data, "boston", 0)[0]
    kernel, priors = papers_kernel(x.shape[1])
    target = HierarchicalGP(kernel, **priors)
    prior = transfer(target, x, activation=activation, moment_penalty=moment_penalty)
    predict = partial(
        network, GPPriorBNN(prior, width, name="f"), "nuts", steps, noise=PAPERS_NOISE
    )
    row = [activation, width, moment_penalty, *over_splits(predict, data, "boston", splits)]
    print_table(["activation", "width", "moment penalty", "RMSE", "NLL", "seconds a split"], [row])


def table_4(data, steps=600):
    """Every fourth row of the 1-D task in turn is held out. The scores are in the data's units."""
    (x, y, _), unit = regression_1d(data), read_csv(data / "regression_1d.csv")[1].std().item()
    kernel, domain = rbf(0.6), (-4.17, 2.45)
    layers = {
        "periodic, frozen": GPPriorBNN(transfer(kernel, domain), 128, name="f", freeze_hidden=True),
        "periodic, sampled": GPPriorBNN(transfer(kernel, domain), 128, name="f"),
        "mlp, sampled": GPPriorBNN(transfer(kernel, domain, activation="mlp"), 128, name="f"),
    }
    models = {"exact GP": partial(exact_gp, kernel)}
    models |= {name: partial(network, f, "nuts", steps) for name, f in layers.items()}
    rows = []
    for name, predict in models.items():
        errors, log_densities = [], []
        for fold in range(4):
            held = torch.arange(len(x)) % 4 == fold
            mean, log_density = predict(x[~held], y[~held], x[held], y[held], noise=PAPERS_NOISE)
            errors.append(mean - y[held])
            log_densities.append(log_density)
        nll = math.log(unit) - torch.cat(log_densities).mean().item()
        rows.append([name, f"{unit * rms(torch.cat(errors)):.3f}", f"{nll:.3f}"])
    print_table(["model", "RMSE", "NLL"], rows)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The fit is poor")
    run_chosen(__doc__, [table_5, table_1, table_4])
