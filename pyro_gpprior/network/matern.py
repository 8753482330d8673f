"""The Matérn kernels that have a closed form, which the wide limit takes as they are.

A transferred unit has only a few RBF terms. On dense rows, they would show as too smooth.
"""

from functools import lru_cache, partial, reduce
from typing import Any

import torch
from torch import Tensor

from .._util.tracing import is_tracing
from .activations import Periodic
from .backend import backend_of
from .blocks import Factor
from .chunks import by_entries, in_one_pass
from .units import Unit

# By nu, the polynomial before exp(-t), from its highest power down.
_POLYNOMIALS = {0.5: (1.0,), 1.5: (1.0, 1.0), 2.5: (1 / 3, 1.0, 1.0)}
# The same for the slope by the squared distance, where that is finite.
_SLOPES = {1.5: (-1.5,), 2.5: (-5 / 6, -5 / 6)}
# At zero, the root hides the derivatives by the squared distance. These series in it have them.
_SERIES = {1.5: (-1.5, 1.0), 2.5: (25 / 24, -5 / 6, 1.0)}
_CHUNK, _TINY = 2**15, 1e-14
_BY_LABEL = {f"Matern(nu={nu})": nu for nu in _POLYNOMIALS}


def smoothness(factor: Factor, unit: Unit) -> float | None:
    """Its ``nu``, if the factor is one of them and its unit stands for it everywhere."""
    is_plain = unit.is_spectral and not (unit.is_reshaped or unit.has_bias)
    return _BY_LABEL.get(factor.label) if is_plain else None


def matern(nu: float, squared_distance: Tensor) -> Tensor:
    is_large = isinstance(squared_distance, Tensor) and squared_distance.numel() > _CHUNK
    if is_large and squared_distance.is_cpu and not is_tracing():
        both = partial(by_entries, partial(_fill, nu), _CHUNK)
        return in_one_pass(squared_distance, both, partial(_slope_alone, nu))
    t = _scaled(nu, squared_distance)
    value = _polynomial(_POLYNOMIALS[nu], t) * backend_of(t).exp(-t)
    if nu in _SLOPES and getattr(squared_distance, "requires_grad", False) and not is_tracing():
        return value.where(squared_distance > _TINY, _polynomial(_SERIES[nu], squared_distance))
    return value


def _slope(nu: float, t: Tensor, decay: Tensor) -> Tensor:
    """By the squared distance. Where that of Matérn 1/2 is infinite, it is taken as zero."""
    if nu in _SLOPES:
        return decay * _polynomial(_SLOPES[nu], t)
    return (decay / (-2 * t)).where(t > _TINY**0.5, 0)


def _slope_alone(nu: float, squared_distance: Tensor) -> Tensor:
    slope = _slope(nu, t := _scaled(nu, squared_distance), (-t).exp())
    if nu != 2.5:
        return slope
    return slope.where(squared_distance > _TINY, 25 / 12 * squared_distance - 5 / 6)


def _scaled(nu: float, squared_distance: Tensor) -> Tensor:
    xp = backend_of(squared_distance)
    # The root's slope is infinite at zero, and far smaller values would be slow subnormal ones.
    return xp.sqrt(xp.clip(2 * nu * squared_distance, 1e-30, 60.0**2))


def _polynomial(coefficients: tuple[float, ...], t: Tensor) -> Any:
    return reduce(lambda total, c: total * t + c, coefficients)  # type: ignore[arg-type, return-value]


def _fill(nu: float, squared_distance: Tensor, value: Tensor, slope: Tensor) -> None:
    decay = (t := _scaled(nu, squared_distance)).neg().exp_()
    torch.mul(decay, _polynomial(_POLYNOMIALS[nu], t), out=value)
    if len(slope):
        slope.copy_(_slope(nu, t, decay))


@lru_cache
def fine_unit(nu: float) -> Unit:
    r"""A term for each node of :math:`k(r) = E[e^{-r^2 / 2u}]`, with u Gamma(nu, nu)."""
    with torch.inference_mode(False):
        log_u = torch.arange(3.0, -min(16, 24 / nu), -1 / nu**0.5, dtype=torch.float64)
        shares = (nu * (log_u - log_u.exp())).softmax(0)
        unit = Unit.build(Periodic(num_terms=len(shares)), is_global=True)
        return unit.with_terms((2 * shares).sqrt(), (-log_u / 2).exp(), 0 * shares)
