"""Scores of a posterior's draws at the test rows, and the diagnostics of its chains."""

import math
from statistics import median

import arviz
import pyro.distributions as dist
import torch

from benchmarks.common import rms


def gaussian_scores(mean, sd, noise, y, unit):
    """In the file's units, for the function's ``mean`` and ``sd`` on the standardised scale."""

    def nll(scale):
        return math.log(unit) - dist.Normal(mean, scale).log_prob(y).mean().item()

    return {
        "RMSE": unit * rms(mean - y),
        "NLL": nll((sd**2 + noise**2).sqrt()),
        "NLL, noise alone": nll(noise),
        "function's sd": unit * rms(sd),
        "noise's sd": unit * float(noise),
    }


def mixture_scores(values, noise, y, unit):
    """``values`` is ``(draws, rows)``, and ``noise`` has one scale for each draw."""
    log_densities = dist.Normal(values, noise[:, None]).log_prob(y)
    nll = math.log(unit * len(values)) - log_densities.logsumexp(0).mean().item()
    scores = gaussian_scores(values.mean(0), values.std(0), rms(noise), y, unit)
    return scores | {"NLL": nll, "NLL, one Gaussian": scores["NLL"]}


def chain_scores(values, noise, y, unit, chains):
    """Each chain's own scores, which show how much those of all the draws can be trusted."""
    parts = zip(values.chunk(chains), noise.chunk(chains), strict=True)
    each = [mixture_scores(*part, y, unit) for part in parts]
    return {f"{score} by chain": [one[score] for one in each] for score in ("RMSE", "NLL")}


def convergence(label, draws, chains):
    """R-hat and the bulk effective sample size: the worst and the median column of ``draws``."""
    columns = torch.as_tensor(draws).double().reshape(chains, len(draws) // chains, -1)
    # R-hat needs two chains. The halves of one still show whether it drifts.
    compared = columns if chains > 1 else columns.reshape(2, -1, columns.shape[-1])
    r_hats = [float(arviz.rhat(column.numpy())) for column in compared.unbind(-1)]
    sizes = [float(arviz.ess(column.numpy())) for column in columns.unbind(-1)]
    scores = {f"R-hat, {label}": max(r_hats), f"ESS, {label}": min(sizes)}
    if len(sizes) > 1:
        scores |= {f"median R-hat, {label}": median(r_hats), f"median ESS, {label}": median(sizes)}
    return scores
