"""Scales and activations as a differentiable function of a kernel's hyperparameters."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from .._util.checks import warn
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
        values, units = dict(values), list(units)
        for name, (middle, layers) in self.driven.items():
            step = run_layers(layers, position).reshape(position.shape[:-1] + middle.shape)
            values[name] = middle.to(step) * step.exp()
        for index, (names, layers) in self.shaped.items():
            units[index] = units[index].moved(names, run_layers(layers, position))
        return values, units

    def _position(self, values: Values) -> Tensor:
        device = max((values[name].device for name in self.ranges), key=lambda d: d.type != "cpu")
        columns = []
        for name, (low, high) in self.ranges.items():
            position = to_position(values[name].to(device, torch.float64), low, high)
            if (position.abs() > 1 + 1e-5).any():
                warn(
                    f"{name} left the range {low:g} to {high:g} that the prior was trained on, so "
                    "the nearest end is used. Constrain it to that range, or widen condition_on."
                )
            columns.append(position.clamp(-1, 1))
        return torch.stack(torch.broadcast_tensors(*columns), -1)


def to_position(value: Tensor, low: float, high: float) -> Tensor:
    """Map a range to [-1, 1], in logarithms when it is positive."""
    ends = value.new_tensor([low, high])
    if low > 0:
        value, ends = value.clamp_min(1e-300).log(), ends.log()
    return 2 * (value - ends[0]) / (ends[1] - ends[0]) - 1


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
    h = position
    for layer in layers[:-1]:
        layer = layer.to(position)
        h = torch.exp(-(h @ layer[:-1] + layer[-1]).square())
    return torch.cat([h, position, torch.ones_like(position[..., :1])], -1)


def run_layers(layers: Layers, position: Tensor) -> Tensor:
    return last_features(layers, position) @ layers[-1].to(position)
