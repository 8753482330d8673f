"""The Matérn kernels that have a closed form, which the wide limit takes as they are.

A transferred unit has only a few RBF terms. On dense rows, they would show as too smooth.
"""

from functools import lru_cache, reduce

import torch
from torch import Tensor

from .activations import Periodic
from .backend import backend_of
from .blocks import Factor
from .units import Unit

# By nu, the polynomial before exp(-t), from its highest power down.
_POLYNOMIALS = {0.5: (1.0,), 1.5: (1.0, 1.0), 2.5: (1 / 3, 1.0, 1.0)}
_BY_LABEL = {f"Matern(nu={nu})": nu for nu in _POLYNOMIALS}


def smoothness(factor: Factor, unit: Unit) -> float | None:
    """Its ``nu``, if the factor is one of them and its unit stands for it everywhere."""
    is_plain = unit.is_periodic and unit.is_global and not (unit.is_reshaped or unit.has_bias)
    return _BY_LABEL.get(factor.label) if is_plain else None


def matern(nu: float, squared_distance: Tensor) -> Tensor:
    xp = backend_of(squared_distance)
    # The root's slope is infinite at zero, and far smaller values would be slow subnormal ones.
    t = xp.sqrt(xp.clip(2 * nu * squared_distance, 1e-30, 60.0**2))
    return reduce(lambda total, c: total * t + c, _POLYNOMIALS[nu]) * xp.exp(-t)


@lru_cache
def fine_unit(nu: float) -> Unit:
    r"""A term for each node of :math:`k(r) = E[e^{-r^2 / 2u}]`, with u Gamma(nu, nu)."""
    with torch.inference_mode(False):
        log_u = torch.arange(3.0, -min(16, 14 / nu), -1 / nu**0.5, dtype=torch.float64)
        shares = (nu * (log_u - log_u.exp())).softmax(0)
        unit = Unit.build(Periodic(num_terms=len(shares)), is_global=True)
        return unit.with_terms((2 * shares).sqrt(), (-log_u / 2).exp(), 0 * shares)
