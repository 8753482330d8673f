"""Means and sds of draws, with their Monte Carlo errors."""

import numpy as np
from numpyro.diagnostics import effective_sample_size, gelman_rubin
from scipy.stats import norm, rankdata


def _halves(draws):
    half = draws.shape[1] // 2
    return np.concatenate([draws[:, :half], draws[:, -half:]])


def _ess(draws):
    """Capped as in Stan, since the estimate is unstable for antithetic chains."""
    count = draws.shape[0] * draws.shape[1]
    correlation_time = count / effective_sample_size(_halves(draws))
    return count / np.maximum(correlation_time, 1 / np.log10(count))


@np.errstate(divide="ignore", invalid="ignore")
def describe(draws):
    """Statistics of each value of ``(chains, draws, values)``. A constant has an sd of zero."""
    draws = np.asarray(draws, dtype=float)
    flat = draws.reshape(-1, draws.shape[-1])
    scores = norm.ppf((rankdata(flat, axis=0) - 3 / 8) / (len(flat) + 1 / 4)).reshape(draws.shape)
    mean, sd = flat.mean(0), flat.std(0)
    squares = ((draws - mean) / sd) ** 2
    kurtosis = (squares**2).mean((0, 1))
    return {
        "mean": mean,
        "sd": sd,
        "ess": _ess(scores),
        "r_hat": np.maximum(*(gelman_rubin(_halves(part)) for part in (scores, np.abs(scores)))),
        "kurtosis": kurtosis,
        "mean_error": sd / np.sqrt(_ess(draws)),
        "log_sd_error": np.sqrt((kurtosis - 1) / _ess(squares)) / 2,
    }


def across(sites, statistic):
    """One statistic of every value that varies, from a ``describe`` for each site."""
    return np.concatenate([site[statistic][site["sd"] > 1e-12] for site in sites.values()])
