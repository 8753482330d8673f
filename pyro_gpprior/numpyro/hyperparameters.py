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
from ..nn.plates import Plates
from .arrays import as_array, stand_in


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
    if base is torch.distributions.constraints.real and name in architecture.signed:
        return start, constraints.real
    if not hasattr(base, "lower_bound"):
        raise ValueError(
            f"The constraint {constraint} of {name} has no lower bound. Use positive, "
            "greater_than, interval or simplex."
        )
    if hasattr(base, "upper_bound"):
        return start, constraints.interval(*map(np.asarray, (base.lower_bound, base.upper_bound)))
    return start, constraints.greater_than(np.asarray(base.lower_bound))


def from_call(architecture: Architecture, name: str, given: Any, plates: Plates) -> Array:
    """The Pyro layer's checks decide the shape of a value that the model computed."""
    shape = pyro_forms.from_call(architecture, name, stand_in(given, name), plates).shape
    if (value := as_array(given)).size == shape.numel():
        return value.reshape(shape)
    event_dim = len(architecture.shapes[name])
    return jnp.broadcast_to(
        value.reshape(shape[: len(shape) - event_dim] + (1,) * event_dim), shape
    )


def _is_positive(support: Any) -> bool:
    if base_constraint(support) is constraints.simplex:
        return True
    bound = getattr(base_constraint(support), "lower_bound", -1.0)
    return isinstance(bound, Tracer) or bool((np.asarray(bound) >= 0).all())
