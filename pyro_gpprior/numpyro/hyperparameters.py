"""The forms in which the layer takes a hyperparameter: fixed, sampled or optimised."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.core import Tracer
from numpyro.distributions import Distribution, constraints
from pyro.nn import PyroParam

from .._util.checks import base_constraint
from ..network.architecture import Architecture
from ..nn import hyperparameters as pyro_forms
from .arrays import as_array, stand_in
from .handlers import Plates


def as_site_prior(architecture: Architecture, name: str, prior: Any) -> Distribution:
    if not isinstance(prior, Distribution):
        raise TypeError(f"{name} must come from numpyro.distributions, not from Pyro or PyTorch.")
    return pyro_forms.as_one_event(architecture, name, prior, _is_positive(prior.support))


def as_param(architecture: Architecture, name: str, param: PyroParam) -> tuple[Any, Any]:
    """The start and the constraint for ``numpyro.param``."""
    start, constraint, _ = pyro_forms.as_param(architecture, name, param)
    base = base_constraint(constraint)
    if base is torch.distributions.constraints.simplex:
        return start, constraints.simplex
    if not hasattr(base, "lower_bound"):
        raise ValueError(
            f"The constraint {constraint} of {name} has no lower bound. Use positive, "
            "greater_than, interval or simplex."
        )
    if hasattr(base, "upper_bound"):
        return start, constraints.interval(*map(np.asarray, (base.lower_bound, base.upper_bound)))
    return start, constraints.greater_than(np.asarray(base.lower_bound))


def from_call(architecture: Architecture, name: str, given: Any, plates: Plates) -> Array:
    """A value that the model computed, which the plates may have batched."""
    checked, batch = architecture.hyperparameter(name, stand_in(given, name))
    value, event_dim = as_array(given), checked.ndim - len(batch)
    if value.size == checked.numel():
        value = value.reshape(checked.shape)
    else:
        value = jnp.broadcast_to(value.reshape(value.shape + (1,) * event_dim), checked.shape)
    aligned = plates.align(value, event_dim)
    if aligned is None:
        raise architecture.shape_error(name, np.shape(given))
    return aligned


def _is_positive(support: Any) -> bool:
    if base_constraint(support) is constraints.simplex:
        return True
    bound = getattr(base_constraint(support), "lower_bound", -1.0)
    return isinstance(bound, Tracer) or bool((np.asarray(bound) >= 0).all())
