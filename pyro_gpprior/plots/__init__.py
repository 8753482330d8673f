"""Pictures of priors and posteriors.

Each function draws on ``ax``, or on a new figure, and returns the axes. Numbers may be tensors,
arrays, lists or data frames. Matplotlib is imported on first use.
"""

from .checks import calibration, losses
from .effects import effect
from .predictions import class_uncertainty, posterior_bands
from .priors import activation, covariance, prior_draws

__all__ = [
    "activation",
    "calibration",
    "class_uncertainty",
    "covariance",
    "effect",
    "losses",
    "posterior_bands",
    "prior_draws",
]
