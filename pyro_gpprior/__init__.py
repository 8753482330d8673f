"""Gaussian process priors for Bayesian neural networks in Pyro."""

from . import activations, datasets, distributions, metrics, plots
from ._util.warnings import (
    GPPriorWarning,
    InputWarning,
    PerformanceWarning,
    PosteriorWarning,
    PriorWarning,
)
from .infer.mcmc.api import run_nuts
from .infer.posterior import Posterior
from .infer.svi.api import run_svi
from .infer.svi.realnvp import AutoRealNVP
from .nn.layer import GPPriorBNN
from .prior.learned import LearnedPrior
from .transfer.api import transfer_prior

__all__ = [
    "AutoRealNVP",
    "GPPriorBNN",
    "GPPriorWarning",
    "InputWarning",
    "LearnedPrior",
    "PerformanceWarning",
    "Posterior",
    "PosteriorWarning",
    "PriorWarning",
    "activations",
    "datasets",
    "distributions",
    "metrics",
    "plots",
    "run_nuts",
    "run_svi",
    "transfer_prior",
]
