"""The paper's prior for the UCI sets, and its fits. Each takes a split and returns its scores."""

import math
from functools import cache
from statistics import fmean, pstdev

import numpy as np
import pyro.distributions as dist
import torch
from gpytorch.kernels import ScaleKernel
from gpytorch.priors import LogNormalPrior

from benchmarks.common import (
    marginal_model,
    maximise_evidence,
    plain_model,
    rbf,
    transfer,
    uci_split,
    with_values,
)
from benchmarks.paper.uci_scores import (
    chain_scores,
    convergence,
    gaussian_scores,
    mixture_scores,
)
from pyro_gpprior import GPPriorBNN, run_nuts, run_svi
from pyro_gpprior._util.exact_gp import exact_posterior
from pyro_gpprior.distributions import HierarchicalGP

QUIET = {"disable_progbar": True}
# On the standardised scale. The paper prints none, but its NLLs follow from its RMSEs with these.
NOISE_VARIANCES = {"boston": 0.1, "concrete": 0.1, "energy": 0.001, "protein": 0.5, "wine": 0.5}


def hyperpriors(columns, kind=dist.LogNormal):
    return {"lengthscale": kind(math.log(2 * columns) / 2, 1.0), "outputscale": kind(0.1, 1.0)}


def ard_kernel(columns):
    return ScaleKernel(rbf(math.sqrt(2 * columns), ard_num_dims=columns)).double()


@cache
def papers_prior(data, name, activation="mlp", penalty=0.0, rough=False):
    """One fixed prior for the hierarchical GP. It sees the first split's inputs, and no targets."""
    x = uci_split(data, name, 0)[0]
    target = HierarchicalGP(ard_kernel(x.shape[1]), **hyperpriors(x.shape[1]))
    effort = {"num_points": 64, "num_restarts": 0} if rough else {}
    return transfer(target, x, activation=activation, moment_penalty=penalty, **effort)


def mean_covariance(a, b):
    """The hierarchical GP's own: the kernel's mean over the hyperpriors, a column at a time."""
    priors = hyperpriors(a.shape[1])
    nodes, weights = map(torch.tensor, np.polynomial.hermite_e.hermegauss(24))
    lengthscales = (priors["lengthscale"].loc + priors["lengthscale"].scale * nodes).exp()
    covariance = priors["outputscale"].mean.double()
    for left, right in zip(a.T, b.T, strict=True):
        distances, places = (left[:, None] - right).abs().unique(return_inverse=True)
        kernels = torch.exp(-((distances[:, None] / lengthscales) ** 2) / 2)
        covariance = covariance * (kernels @ weights / weights.sum())[places]
    return covariance


def draws_at(posterior, x, noise):
    """The function's draws, and the noise's scale in each."""
    values = posterior.predict(x.float(), return_sites=["f.value"], **QUIET)["f.value"].double()
    scales = torch.full((len(values),), noise) if noise else posterior.samples["noise"]
    return values, scales.double()


def sample(f, noise, rows, chains, warmup, draws, depth, seed):
    """NUTS over the hidden layer, with the output layer integrated out."""
    x, y, x_test, y_test, unit = rows
    options = {"num_chains": chains, "warmup_steps": warmup, "num_samples": draws, "seed": seed}
    model = marginal_model(f, noise)
    posterior = run_nuts(model, x.float(), y.float(), max_tree_depth=depth, **options, **QUIET)
    values, scales = draws_at(posterior, x_test, noise)
    # Only the sampler's statistics are wanted, so two rows do.
    statistics = posterior.to_arviz(x[:2].float(), y[:2].float(), **QUIET).sample_stats
    scores = mixture_scores(values, scales, y_test, unit)
    scores |= chain_scores(values, scales, y_test, unit, chains)
    # Hidden units can trade places, so the weights are not judged.
    scores |= convergence("predictions", values, chains)
    scores |= convergence("log density", statistics["lp"].values.ravel(), chains)
    own = [v for k, v in posterior.samples.items() if k.endswith(("noise", "scale"))]
    if own:
        scores |= convergence("hyperparameters", torch.column_stack(own), chains)
    return scores | {
        "steps a draw": float(statistics["n_steps"].mean()),
        "step size": float(statistics["step_size"].mean()),
        "divergences": int(statistics["diverging"].sum()),
    }


def by_nuts(data, name, split, activation, penalty, rough, width, infer_noise, **sampler):
    f = GPPriorBNN(papers_prior(data, name, activation, penalty, rough), width, name="f")
    noise = None if infer_noise else math.sqrt(NOISE_VARIANCES[name])
    return sample(f, noise, uci_split(data, name, split), **sampler)


def with_sampled_lengthscales(data, name, split, width, **sampler):
    rows = uci_split(data, name, split)
    columns = rows[0].shape[1]
    f = GPPriorBNN(transfer(ard_kernel(columns), rows[0]), width, name="f", **hyperpriors(columns))
    return sample(f, None, rows, **sampler)


def gp_scores(covariance, rows, noise):
    x, y, x_test, y_test, unit = rows
    return gaussian_scores(*exact_posterior(covariance, x, y, noise, x_test), noise, y_test, unit)


def in_the_wide_limit(data, name, split, **options):
    prior, noise = papers_prior(data, name, **options), math.sqrt(NOISE_VARIANCES[name])
    scores = gp_scores(prior.covariance, uci_split(data, name, split), noise)
    return scores | {"prior's error": prior.report.relative_error}


def with_the_targets_covariance(data, name, split):
    noise = math.sqrt(NOISE_VARIANCES[name])
    return gp_scores(mean_covariance, uci_split(data, name, split), noise)


def from_few_draws(data, name, split, rough, draws):
    """What chance alone does to the scores of so many independent draws, in the wide limit."""
    x, y, x_test, y_test, unit = uci_split(data, name, split)
    joint = papers_prior(data, name, rough=rough).covariance(torch.cat([x, x_test]))
    rows, variance = len(x), NOISE_VARIANCES[name]
    cross = joint[:rows, rows:]
    solved = torch.linalg.solve(joint[:rows, :rows] + variance * torch.eye(rows), cross)
    spread = joint[rows:, rows:] - cross.T @ solved
    posterior = dist.MultivariateNormal(solved.T @ y, (spread + spread.T) / 2)
    torch.manual_seed(split)
    noise = torch.full((draws,), math.sqrt(variance))
    runs = [mixture_scores(one, noise, y_test, unit) for one in posterior.sample((1000, draws))]
    scores = {}
    for score in ("RMSE", "NLL"):
        values = [run[score] for run in runs]
        scores |= {score: fmean(values), f"{score}, sd between runs": pstdev(values)}
    return scores


def by_exact_gp(data, name, split):
    x, y, *_ = rows = uci_split(data, name, split)
    columns = x.shape[1]
    priors = hyperpriors(columns, LogNormalPrior)
    base = rbf(
        math.sqrt(2 * columns), ard_num_dims=columns, lengthscale_prior=priors["lengthscale"]
    )
    scaled = ScaleKernel(base, outputscale_prior=priors["outputscale"])
    kernel = with_values(scaled, outputscale=1.0)
    return gp_scores(kernel, rows, maximise_evidence(kernel, x, y))


def by_svi(data, name, split, width, steps, beta):
    x, y, x_test, y_test, unit = uci_split(data, name, split)
    f = GPPriorBNN(papers_prior(data, name), width, name="f", freeze_hidden=False)
    noise = math.sqrt(NOISE_VARIANCES[name])
    options = {"batch_size": 512, "num_steps": steps, "beta": beta, "num_samples": 64}
    posterior = run_svi(plain_model(f, noise), x.float(), y.float(), **options, **QUIET)
    return mixture_scores(*draws_at(posterior, x_test, noise), y_test, unit)
