"""The paper's regression tables: UCI (Tables 1 and 5) and the 1-D task (Table 4)."""

import math
import sys
import warnings
from collections import defaultdict
from functools import partial

import pyro
import pyro.distributions as dist
import torch
from gpytorch.kernels import AdditiveKernel, ScaleKernel
from gpytorch.priors import LogNormalPrior
from pyro.infer.autoguide import AutoDiagonalNormal
from pyro.nn import PyroParam

from benchmarks.common import (
    marginal_model,
    maximise_evidence,
    plain_model,
    print_table,
    rbf,
    read_csv,
    regression_1d,
    rms,
    run_chosen,
    timed,
    transfer,
    uci_split,
    with_values,
)
from benchmarks.deep_priors import BASELINES, fit_deep_prior
from pyro_gpprior import GPPriorBNN, run_nuts, run_svi
from pyro_gpprior._util.exact_gp import exact_posterior
from pyro_gpprior.distributions import HierarchicalGP
from pyro_gpprior.program.sites import init_for_networks

QUIET = {"disable_progbar": True}
PAPERS_NOISE = 0.1**0.5


def papers_priors(columns, kind=dist.LogNormal):
    return {"lengthscale": kind(math.log(2 * columns) / 2, 1.0), "outputscale": kind(0.1, 1.0)}


def papers_kernel(columns):
    return ScaleKernel(rbf(math.sqrt(2 * columns), ard_num_dims=columns)).double()


def scores_of(posterior, x_test, y_test):
    """The predictive mean and log density at the test rows."""
    x_test, y_test = x_test.float(), y_test.float()
    mean, _ = posterior.predict_moments(x_test, return_sites=["f.value"], **QUIET)["f.value"]
    return mean, posterior.log_predictive(x_test, y_test, **QUIET)


def deep_model(network, noise):
    def model(x, y=None):
        mean = pyro.deterministic("f.value", network(x[:, 0], 1)[0])
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, noise), obs=y)

    return model


def by_nuts(f, steps, depth, x, y, x_test, y_test, noise=None):
    model = (marginal_model if isinstance(f, GPPriorBNN) else deep_model)(f, noise)
    options = {"warmup_steps": steps // 2, "num_samples": steps // 2, "max_tree_depth": depth}
    posterior = run_nuts(model, x.float(), y.float(), num_chains=1, **options, **QUIET)
    return scores_of(posterior, x_test, y_test)


def exactly(covariance, x, y, x_test, y_test, noise):
    mean, sd = exact_posterior(covariance, x, y, noise, x_test)
    return mean, dist.Normal(mean, (sd**2 + noise**2).sqrt()).log_prob(y_test)


def print_over_splits(fit, data, name, splits, validate):
    """``fit`` yields each model's name and predictions. Scores are in the file's units."""
    results = defaultdict(list)
    for split in range(splits):
        x, y, x_test, y_test, unit = uci_split(data, name, split)
        if validate:
            order = torch.randperm(len(x), generator=torch.Generator().manual_seed(split))
            held, kept = order[: len(x) // 10], order[len(x) // 10 :]
            x, y, x_test, y_test = x[kept], y[kept], x[held], y[held]
        models = fit(x, y, x_test, y_test)
        while (result := timed(next, models, None))[0]:
            (model, (mean, log_density)), seconds = result
            scores = [unit * rms(mean - y_test), math.log(unit) - log_density.mean(), seconds]
            results[model].append(scores)
            print(f"split {split}, {model}:", *(f"{s:.4g}" for s in scores), file=sys.stderr)
    rows = []
    for model, scores in results.items():
        sd, mean = torch.std_mean(torch.tensor(scores), 0, correction=0)
        spreads = [f"{mean[0]:.4g} ± {sd[0]:.2g}", f"{mean[1]:.3f} ± {sd[1]:.2g}"]
        rows.append([name, model, *spreads, f"{mean[2]:.0f}"])
    print_table(["set", "model", "RMSE", "NLL", "seconds a split"], rows)


def frozen(data, name="boston", parts=3, width=16384, splits=10, validate=False):
    """An exact GP with a sum of ARD RBF kernels, and a frozen layer with its fitted prior."""

    def part(columns, index):
        priors = papers_priors(columns, LogNormalPrior)
        start = math.sqrt(2 * columns) / 3**index
        base = rbf(start, ard_num_dims=columns, lengthscale_prior=priors["lengthscale"])
        scaled = ScaleKernel(base, outputscale_prior=priors["outputscale"])
        return with_values(scaled, outputscale=0.1**index)

    def fit(x, y, *test):
        kernel = AdditiveKernel(*(part(x.shape[1], index) for index in range(parts)))
        noise = maximise_evidence(kernel, x, y)
        yield f"exact GP, {parts} part(s)", exactly(kernel, x, y, *test, noise)
        prior = transfer(kernel, x)
        f = GPPriorBNN(prior, prior.split_width(width, x, noise), freeze_hidden=True)
        yield f"frozen, width {width}", exactly(f.covariance, x, y, *test, noise)

    print_over_splits(fit, data, name, splits, validate)


def sampled(data, name="boston", width=128, steps=100, depth=5, splits=10, validate=False):
    """The paper's prior and width: NUTS over the hidden layer, lengthscales and noise."""

    def fit(x, y, *test):
        prior = transfer(papers_kernel(x.shape[1]), x)
        f = GPPriorBNN(prior, width, name="f", **papers_priors(x.shape[1]))
        yield f"NUTS, width {width}", by_nuts(f, steps, depth, x, y, *test)

    print_over_splits(fit, data, name, splits, validate)


def minibatch(data, name="protein", width=1024, steps=3000, beta=0.1, splits=10, validate=False):
    """SVI over a sampled hidden layer, on decorrelated inputs."""

    def fit(x, y, x_test, y_test):
        variances, axes = torch.linalg.eigh(x.T.cov())
        x, x_test = (rows @ axes / variances.sqrt() for rows in (x, x_test))
        starts = {"lengthscale": torch.full(x.shape[1:], 2.0), "outputscale": torch.tensor(1.0)}
        prior = transfer(papers_kernel(x.shape[1]), x)
        f = GPPriorBNN(prior, width, name="f", **{k: PyroParam(v) for k, v in starts.items()})
        model = plain_model(f)
        guide = AutoDiagonalNormal(model, init_for_networks, init_scale=0.003)
        options = {"batch_size": 1024, "num_steps": steps, "beta": beta, "num_samples": 32}
        posterior = run_svi(model, x.float(), y.float(), guide=guide, **options, **QUIET)
        yield f"SVI, width {width}", scores_of(posterior, x_test, y_test)

    print_over_splits(fit, data, name, splits, validate)


def table_1(data, activation="periodic", width=128, steps=200, depth=6, splits=10, validate=False):
    """Boston, under priors transferred from the hierarchical GP, with the paper's noise."""
    x = uci_split(data, "boston", 0)[0]
    target = HierarchicalGP(papers_kernel(x.shape[1]), **papers_priors(x.shape[1]))
    options = {"activation": activation, "num_points": 64, "num_restarts": 0}
    priors = {weight: transfer(target, x, moment_penalty=weight, **options) for weight in (0, 0.1)}

    def fit(*rows):
        for weight, prior in priors.items():
            label = f"{activation}, width {width}, moment penalty {weight}"
            f = GPPriorBNN(prior, width, name="f")
            yield label, by_nuts(f, steps, depth, *rows, noise=PAPERS_NOISE)

    print_table(["moment penalty", "prior"], [[*pair] for pair in priors.items()])
    print_over_splits(fit, data, "boston", splits, validate)


def table_4(data, steps=200, depth=6):
    """Every fourth row of the 1-D task in turn is held out. The scores are in the data's units."""
    (x, y, _), unit = regression_1d(data), read_csv(data / "regression_1d.csv")[1].std().item()
    kernel, domain = rbf(0.6), (-4.17, 2.45)
    layers = {
        "periodic, frozen": GPPriorBNN(transfer(kernel, domain), 128, name="f", freeze_hidden=True),
        "periodic, sampled": GPPriorBNN(transfer(kernel, domain), 128, name="f"),
        "mlp, sampled": GPPriorBNN(transfer(kernel, domain, activation="mlp"), 128, name="f"),
    }
    layers |= {f"Tran et al., {name}": fit_deep_prior(name, kernel, domain) for name in BASELINES}
    models = {"exact GP": partial(exactly, kernel)}
    models |= {name: partial(by_nuts, f, steps, depth) for name, f in layers.items()}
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
    warnings.filterwarnings("ignore", "The fit is poor|Priors registered|There are fewer than")
    run_chosen(__doc__, [frozen, sampled, minibatch, table_1, table_4])
