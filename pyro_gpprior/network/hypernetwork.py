"""Scales and activations as a differentiable function of a kernel's hyperparameters."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from .._util.warnings import PriorWarning
from .backend import backend_of
from .blocks import Values
from .units import Unit

_WIDTHS = (128, 32, 8)

Ranges = Mapping[str, tuple[float, float]]
Layers = tuple[Tensor, ...]


@dataclass(frozen=True, eq=False)
class Hypernetwork:
    """Moves a prior from where it was fitted, the middle of ``ranges``, to any point in them.

    One small network gives the logarithmic change of each ``driven`` hyperparameter, and one
    more for each unit whose shape changes gives the step of its values.
    """

    ranges: Ranges
    driven: Mapping[str, tuple[Tensor, Layers]]
    shaped: Mapping[int, tuple[tuple[str, ...], Layers]]

    def apply(self, values: Values, units: Sequence[Unit]) -> tuple[Values, Sequence[Unit]]:
        position = self._position(values)
        xp, values, units = backend_of(position), dict(values), list(units)
        for name, (middle, layers) in self.driven.items():
            step = run_layers(layers, position).reshape((*position.shape[:-1], *middle.shape))
            values[name] = xp.cast(middle, step) * xp.exp(step)
        for index, (names, layers) in self.shaped.items():
            moved = units[index].moved(names, run_layers(layers, position))
            units[index] = replace(moved, is_reshaped=True)
        return values, units

    def _position(self, values: Values) -> Tensor:
        # The defaults are tensors on the CPU. A value that is anything else says where to compute.
        like = min((values[name] for name in self.ranges), key=_is_on_cpu)
        xp, columns = backend_of(like), []
        for name, (low, high) in self.ranges.items():
            position = to_position(xp.cast(values[name], like, double=True), low, high)
            xp.warn_if(
                abs(position) > 1 + 1e-5,
                f"{name} left the range {low:g} to {high:g} that the prior was trained on, so "
                "the nearest end is used. Constrain it to that range, or widen condition_on.",
                PriorWarning,
            )
            columns.append(xp.where(abs(position) > 1, xp.sign(position), position)[..., None])
        return xp.join_columns(columns)


def to_position(value: Tensor, low: float, high: float) -> Tensor:
    """Map a range to [-1, 1], in logarithms when it is positive."""
    if low > 0:
        xp = backend_of(value)
        value, low, high = xp.log(xp.clip(value, low / 2)), math.log(low), math.log(high)
    return 2 * (value - low) / (high - low) - 1


def from_position(position: float, low: float, high: float) -> float:
    share = (position + 1) / 2
    return low ** (1 - share) * high**share if low > 0 else low * (1 - share) + high * share


def new_layers(inputs: int, outputs: int) -> Layers:
    """Layers that start at zero output. Each matrix has its bias as the last row."""
    hidden = [
        torch.randn(m + 1, n, dtype=torch.float64) / (m + 1) ** 0.5
        for m, n in pairwise((inputs, *_WIDTHS))
    ]
    return (*hidden, torch.zeros(_WIDTHS[-1] + inputs + 1, outputs, dtype=torch.float64))


def last_features(layers: Layers, position: Tensor) -> Tensor:
    """What the linear head sees. The position itself is there to make power laws exact."""
    xp, h = backend_of(position), position
    for layer in layers[:-1]:
        layer = xp.cast(layer, position)
        h = xp.exp(-((h @ layer[:-1] + layer[-1]) ** 2))
    return xp.concatenate([h, position, xp.ones_like(position[..., :1])], -1)


def run_layers(layers: Layers, position: Tensor) -> Tensor:
    return last_features(layers, position) @ backend_of(position).cast(layers[-1], position)


def _is_on_cpu(value: Tensor) -> bool:
    return isinstance(value, Tensor) and value.is_cpu
