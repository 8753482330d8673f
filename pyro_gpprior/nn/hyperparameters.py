"""The forms in which a layer takes a hyperparameter: fixed, sampled or optimised."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from pyro.distributions import TorchDistribution, constraints
from pyro.nn import PyroParam, PyroSample
from torch import Tensor, nn
from torch.distributions import Distribution, Transform

from .._util.checks import as_tensor, has_positive_support
from ..network.architecture import Architecture
from .plates import Plates, warn_ambiguous


def read(
    architecture: Architecture, name: str, value: Any
) -> TorchDistribution | PyroParam | Tensor:
    """The hyperparameter as the layer holds it: sampled, optimised or fixed."""
    value = unwrapped(value)
    if isinstance(value, Distribution):
        if not hasattr(value, "to_event"):
            raise TypeError(f"{name} must come from pyro.distributions, not torch.distributions.")
        return as_one_event(architecture, name, value, has_positive_support(value))
    if isinstance(value, PyroParam):
        return as_param(architecture, name, value)
    if callable(value) or getattr(value, "requires_grad", False):
        raise TypeError(
            f"{name} must be a number, a constant tensor, a distribution or a PyroParam. Pass a "
            f"value that the model computes at the call instead: f(x, {name}=value)."
        )
    return architecture.single_values({name: value})[name].clone()


def unwrapped(value: Any) -> Any:
    """A ``PyroSample`` as its distribution, and a trainable parameter as a ``PyroParam``."""
    value = value.prior if isinstance(value, PyroSample) else value
    return PyroParam(value) if isinstance(value, nn.Parameter) and value.requires_grad else value


def as_one_event(architecture: Architecture, name: str, prior: Any, is_positive: bool) -> Any:
    """A Pyro or NumPyro distribution, as that of the whole hyperparameter."""
    if prior.support.is_discrete:
        raise ValueError(f"{name} is continuous, but its distribution is discrete. Try LogNormal.")
    event, shape = tuple(architecture.shapes[name]), prior.shape()
    if prior.event_dim == 0 and math.prod(shape) == 1 and len(shape) <= len(event):
        prior = prior.expand(event)
    elif [n for n in shape if n != 1] != [n for n in event if n != 1]:
        raise architecture.shape_error(name, shape)
    if name not in architecture.signed and not is_positive:
        raise ValueError(
            f"{name} must be positive, but its distribution has support {prior.support}. "
            "Use one such as LogNormal or Gamma."
        )
    return prior.to_event()


def as_param(architecture: Architecture, name: str, param: PyroParam) -> PyroParam:
    """A fresh parameter of the hyperparameter's shape, which cannot leave its valid values."""
    start = param.init_value() if callable(param.init_value) else param.init_value
    value = architecture.single_values({name: as_tensor(start, name).detach()})[name].clone()
    if not isinstance(start, Tensor):
        value = value.to(torch.get_default_dtype())
    constraint = param.constraint
    if constraint is constraints.real:
        constraint = constraint if name in architecture.signed else constraints.positive
        if name in architecture.ranges:
            constraint = constraints.interval(*architecture.ranges[name])
    if not constraint.check(value).all():
        raise ValueError(f"{name} starts at {value.tolist()}, outside its {constraint}.")
    return PyroParam(value, constraint)


def from_call(architecture: Architecture, name: str, given: Any, plates: Plates) -> Tensor:
    """A value that the model computed, which the plates may have batched."""
    given = as_tensor(given, name)
    value, batch = architecture.hyperparameter(name, given)
    if not plates.has_row_slot and not batch and given.shape == plates.shape != (1,):
        warn_ambiguous(name, len(given), "one value an input")
    aligned = plates.align(value, value.ndim - len(batch), name)
    if aligned is None:
        raise architecture.shape_error(name, given.shape)
    return aligned


def from_draw(architecture: Architecture, name: str, value: Any, event_dim: int) -> Any:
    return value.reshape((*value.shape[: value.ndim - event_dim], *architecture.shapes[name]))


def map_tensors(prior: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """A copy of a distribution with ``function`` applied to its tensors, as ``.to()`` needs."""
    clones: dict[int, Any] = {}  # A transform and its inverse refer to each other.

    def mapped(value: Any) -> Any:
        if isinstance(value, Tensor):
            return function(value)
        if type(value) in (list, tuple):
            return type(value)(map(mapped, value))
        if isinstance(value, Distribution | Transform) and id(value) not in clones:
            clones[id(value)] = clone = copy.copy(value)
            vars(clone).update({name: mapped(item) for name, item in vars(value).items()})
        return clones.get(id(value), value)

    return mapped(prior)
