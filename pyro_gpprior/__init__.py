"""Gaussian process priors for Bayesian neural networks in Pyro."""

from . import activations, datasets, distributions, metrics
from .infer.nuts import run_nuts
from .infer.posterior import Posterior
from .infer.realnvp import AutoRealNVP
from .infer.svi import run_svi
from .nn.layer import GPPriorBNN
from .prior.learned import LearnedPrior
from .transfer.api import transfer_prior

__all__ = [
    "AutoRealNVP",
    "GPPriorBNN",
    "LearnedPrior",
    "Posterior",
    "activations",
    "datasets",
    "distributions",
    "metrics",
    "run_nuts",
    "run_svi",
    "transfer_prior",
]
