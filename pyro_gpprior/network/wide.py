"""A block's kernel at infinite width, in the form that is cheapest to compute.

As a frozen draw does, it leaves out the part of a stationary unit's covariance that the transfer
has made negligible. An output bias that has a weight of its own counts only ``with_bias``.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._util.random import sobol_normal
from .architecture import Setting
from .backend import backend_of, product, total
from .blocks import Block
from .maps import Categories
from .matern import matern, smoothness
from .units import Points, Unit

# An activation without a closed form is averaged over this many units.
_NUM_UNITS = 2048
# Up to this many coordinates, differences cost no more than products, and they lose no digits.
_FEW_COORDINATES = 2


class WideKernel(NamedTuple):
    r""":math:`k(x, x') = \lim_{H \to \infty} \Phi(x) \Phi(x')^\top` for one block."""

    block: Block
    setting: Setting

    def __call__(self, x1: Tensor, x2: Tensor, *, with_bias: bool = False) -> Tensor:
        """``(..., rows1, rows2)`` for inputs ``(..., rows, input_dim)``."""
        values, parts = self.setting.values, []
        for factor in self.block.factors:
            if isinstance(factor.map, Categories):
                first, second = (factor.inputs(x)[1] for x in (x1, x2))
                parts.append(factor.map.covariance(first, second, **factor.given(values, first)))
                continue
            unit, a = self.setting.units[factor.unit], factor.points(x1, values)
            b = a if x2 is x1 else factor.points(x2, values)
            if nu := smoothness(factor, unit):
                parts.append(matern(nu, _squared_distance(a.z, b.z)))
                continue
            part = _covariance(unit, a, b)
            if unit.has_bias and (with_bias or len(self.block.factors) > 1):
                part = part + unit.scale("output_bias", part) ** 2
            parts.append(part)
        return product([self.block.amplitude(values, x1) ** 2, *parts])

    def variance(self, x: Tensor, *, with_bias: bool = False) -> Tensor:
        """``(..., rows)``, for an ``x`` with at least as many axes as the setting's batch."""
        rows = x.movedim(-2, 0)[..., None, :]  # Each is a batch of its own, before the setting's.
        return self(rows, rows, with_bias=with_bias)[..., 0, 0].movedim(0, -1)

    def coordinates(self, x: Tensor) -> Tensor:
        """``(..., rows, size)``, in which rows that are near each other are strongly correlated."""
        points = [f.map.coordinates(f.points(x, self.setting.values).z) for f in self.block.factors]
        return backend_of(x).join_columns(points)


class WideSum(NamedTuple):
    """The sum of some blocks' kernels. The shortest lengthscale rules its coordinates."""

    parts: Sequence[WideKernel]

    def __call__(self, x1: Tensor, x2: Tensor) -> Tensor:
        return total(part(x1, x2) for part in self.parts)

    def variance(self, x: Tensor) -> Tensor:
        return total(part.variance(x) for part in self.parts)

    def coordinates(self, x: Tensor) -> Tensor:
        return torch.cat([part.coordinates(x) for part in self.parts], -1)


def _covariance(unit: Unit, a: Points, b: Points) -> Tensor:
    xp, gain = backend_of(a.z), unit.scale("output_weight", a.z) ** 2
    za, zb = (points.z * unit.scale("hidden_weight", a.z) for points in (a, b))
    if type(unit.activation) is nn.Identity:
        return gain * (za @ zb.mT + unit.scale("hidden_bias", za) ** 2)
    if not unit.is_spectral:
        nodes = xp.cast(_nodes(za.shape[-1] + 1), za)
        left = unit.hidden(a, nodes[1:], nodes[:1])
        right = left if a is b else unit.hidden(b, nodes[1:], nodes[:1])
        return gain * (left @ right.mT) / _NUM_UNITS
    (variances, frequency), distance = unit.spectrum, _squared_distance(za, zb)
    if a.phase is None or b.phase is None:
        return xp.exponential_sum(distance, variances, frequency**2 / 2)
    lag = a.phase[..., :, None] - b.phase[..., None, :]
    variances, rates = (xp.cast(v, za)[..., None, None, :] for v in (variances, frequency))
    waves = xp.exp(-(rates**2) / 2 * distance[..., None]) * xp.cos(rates * lag[..., None])
    return (variances * waves).sum(-1)


def _squared_distance(a: Tensor, b: Tensor) -> Tensor:
    xp = backend_of(a)
    if a.shape[-1] <= _FEW_COORDINATES:
        return total((a[..., :, None, i] - b[..., None, :, i]) ** 2 for i in range(a.shape[-1]))
    a, b = a - b[..., :1, :], b - b[..., :1, :]
    # One product gives |a|^2 + |b|^2 - 2 a.b, with no pass over the result.
    norms = [(one**2).sum(-1)[..., None] for one in (a, b)]
    left = xp.join_columns([-2 * a, norms[0], xp.ones_like(norms[0])])
    return left @ xp.join_columns([b, xp.ones_like(norms[1]), norms[1]]).mT


@lru_cache
def _nodes(size: int) -> Tensor:
    with torch.inference_mode(False):
        return sobol_normal(_NUM_UNITS, size, 0).T.contiguous()
