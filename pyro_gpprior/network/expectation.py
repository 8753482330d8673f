"""A unit's covariance, ``s_b^2 + s_w^2 E[phi(u) phi(u')]``, which no width changes."""

import torch
from torch import Tensor, nn

from .._util.random import sobol_normal
from .units import Points, Unit

# Without a closed form, average over these units. Fits draw other ones, so cannot exploit them.
_NUM_UNITS = 2**15
_SEED = 2**31
_ELEMENTS_AT_ONCE = 2**20
_NEGLIGIBLE_EXPONENT = 30.0


def unit_covariance(unit: Unit, a: Points, b: Points, nodes: Tensor | None = None) -> Tensor:
    """``(..., rows_a, rows_b)`` in float64. ``nodes`` are hidden units, ``(count, size + 1)``."""
    weight_scale = unit.scale("hidden_weight", a.z)
    if unit.is_periodic:
        expectation = _periodic(unit, a, b)
    elif type(unit.activation) is nn.Identity:
        linear = (a.z * weight_scale) @ (b.z * weight_scale).mT
        expectation = linear + unit.scale("hidden_bias", a.z).square()
    else:
        if nodes is None:
            nodes = sobol_normal(_NUM_UNITS, a.z.shape[-1] + 1, _SEED).to(a.z)
        expectation = _average(unit, a, b, nodes)
    covariance = unit.scale("output_weight", expectation).square() * expectation
    if unit.has_bias:
        covariance = covariance + unit.scale("output_bias", expectation).square()
    return covariance


def term_pairs(unit: Unit) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Every product of two cosines as ``weight cos(o1 u - o2 u' - shift)``, with signed ``o2``."""
    amplitude, frequency, phase = unit.terms
    signs = phase.new_tensor([1.0, -1.0])[:, None, None]
    weight, first, second, shift = torch.broadcast_tensors(
        amplitude[:, None] * amplitude / 2,
        frequency[:, None],
        signs * frequency,
        phase[:, None] - signs * phase,
    )
    return weight.flatten(), first.flatten(), second.flatten(), shift.flatten()


def squared_distance(a: Tensor, b: Tensor) -> Tensor:
    origin = a[..., :1, :].detach()  # Keeps the digits of nearby points that are far from zero.
    a, b = a - origin, b - origin
    norms = a.square().sum(-1)[..., :, None] + b.square().sum(-1)[..., None, :]
    return (norms - 2 * a @ b.mT).clamp_min(0)


def _periodic(unit: Unit, a: Points, b: Points) -> Tensor:
    za, zb = (points.z * unit.scale("hidden_weight", points.z) for points in (a, b))
    bias_variance = unit.values["hidden_bias"].to(za).square()
    distance = squared_distance(za, zb).unsqueeze(-1)
    p = za.square().sum(-1)[..., :, None, None] + bias_variance
    q = zb.square().sum(-1)[..., None, :, None] + bias_variance
    pairs = torch.stack(term_pairs(unit)).to(za)
    pairs = pairs[:, (pairs[1] - pairs[2]).square() * bias_variance < 2 * _NEGLIGIBLE_EXPONENT]
    total = za.new_zeros(())
    for weight, o1, o2, shift in pairs.split(max(1, _ELEMENTS_AT_ONCE // distance.numel()), 1):
        # Var(o1 u - o2 u'), arranged so that the stationary terms never subtract large numbers.
        variance = o1 * o2 * distance + (o1 - o2) * (o1 * p - o2 * q)
        if a.phase is not None and b.phase is not None:
            shift = shift - o1 * a.phase[..., :, None, None] + o2 * b.phase[..., None, :, None]
        total = total + (weight * shift.cos() * torch.exp(-variance / 2)).sum(-1)
    return total


def _average(unit: Unit, a: Points, b: Points, nodes: Tensor) -> Tensor:
    rows = max(a.z[..., 0].numel(), b.z[..., 0].numel())
    total = a.z.new_zeros((), dtype=torch.float64)
    for chunk in nodes.split(max(1, _ELEMENTS_AT_ONCE // rows)):
        bias, weight = chunk.T[:1], chunk.T[1:]
        left = unit.hidden(a, weight, bias).double()
        right = left if a is b else unit.hidden(b, weight, bias).double()
        total = total + left @ right.mT
    return total / len(nodes)
