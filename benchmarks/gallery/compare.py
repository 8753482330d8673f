"""How far a posterior is from its reference, and what it cost beside NumPyro."""

import resource
from typing import NamedTuple

import jax
import numpy as np
import torch
from scipy.stats import norm

from .chains import Chains
from .moments import across, describe

_MEAN_TOLERANCE = 0.25
_SD_TOLERANCE = 1.25


def cpu_timed(function, *args, **kwargs):
    """The result, and the CPU seconds of every thread and child process."""

    def clock():
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(usage.ru_utime + usage.ru_stime for usage in usages)

    start = clock()
    return function(*args, **kwargs), clock() - start


@torch.no_grad()
def summarise(posterior, reference, chains=1):
    """The statistics of a posterior's draws, for each site that the reference compares."""

    def draws(site):
        if site.startswith("log "):
            return draws(site.removeprefix("log ")).log()
        if site not in reference.inputs:
            return posterior.samples[site]
        inputs = {key: torch.tensor(part.tolist()) for key, part in reference.inputs[site].items()}
        return posterior.function(site)(inputs.pop("x"), **inputs)

    return {
        site: describe(draws(site).reshape(chains, -1, len(theirs["mean"])).numpy())
        for site, theirs in reference.compared().items()
    }


class Accuracy(NamedTuple):
    """The extremes are each a number and its site."""

    worst_mean: tuple[float, str]
    least_sd: tuple[float, str]
    largest_sd: tuple[float, str]
    passes: bool


@np.errstate(divide="ignore", invalid="ignore")
def accuracy(sites, reference):
    """Errors of the means in reference sds, and ratios of the sds.

    Each tolerance is widened by enough Monte Carlo errors that all the values together are as
    unlikely to exceed it by chance as one value is to exceed three.
    """
    compared = reference.compared()
    varies = {site: theirs["sd"] > 1e-12 for site, theirs in compared.items()}
    labels = [site for site, mask in varies.items() for _ in range(mask.sum())]

    def both(statistic):
        ours = np.concatenate([sites[site][statistic][mask] for site, mask in varies.items()])
        return ours, across(compared, statistic)

    (mean, true_mean), (sd, true_sd) = both("mean"), both("sd")
    error, ratio = np.abs(mean - true_mean) / true_sd, sd / true_sd
    # Draws that are too wide or that barely move must not earn a tolerance that excuses them.
    mean_error = np.minimum(np.hypot(*both("mean_error")) / true_sd, 0.15)
    sd_error = np.minimum(np.hypot(*both("log_sd_error")), 0.15)
    errors = norm.isf(norm.sf(3) / len(labels))
    means_pass = error <= _MEAN_TOLERANCE + errors * mean_error
    sds_pass = np.abs(np.log(ratio)) <= np.log(_SD_TOLERANCE) + errors * sd_error
    extremes = (error, error.argmax()), (ratio, ratio.argmin()), (ratio, ratio.argmax())
    return Accuracy(
        *((float(values[at]), labels[at]) for values, at in extremes),
        passes=bool((means_pass & sds_pass).all()),
    )


class Peer(NamedTuple):
    """One chain of the twin at NumPyro's defaults: 1,000 draws after 1,000 of warm-up."""

    setup_seconds: float
    sampling_seconds: float
    least_ess: float

    def seconds_to(self, ess):
        return self.setup_seconds + self.sampling_seconds * ess / self.least_ess

    def ess_a_second(self):
        return self.least_ess / (self.setup_seconds + self.sampling_seconds)


def run_peer(name, folder):
    jax.clear_caches()  # Or a model's time would depend on those before it.
    with jax.enable_x64(True):
        chains, setup_seconds = cpu_timed(Chains, name, folder)
        (draws, _), sampling_seconds = cpu_timed(chains.draw, 1000)
    sites = {site: describe(values) for site, values in draws.items()}
    return Peer(setup_seconds, sampling_seconds, float(across(sites, "ess").min()))
