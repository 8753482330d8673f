"""Frequencies and weights that stand for a radial spectrum on a line or in a plane.

The Gaussian terms of a spectrum overlap. One layout for their sum covers the low frequencies once,
where a draw for each term would cover them again and again, and leave too few for the high ones.
"""

import math

import numpy as np
import torch
from torch import Tensor

from .._util.random import sobol_uniform

_GRID = 4096
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


def radial_quadrature(
    variances: Tensor, scales: Tensor, dim: int, count: int, seed: int
) -> tuple[Tensor, Tensor]:
    """``(count, dim)`` points in a half space, and their weights, for a mixture of Gaussians."""
    variances, scales = variances.detach().cpu().double(), scales.detach().cpu().double()
    turn, nudge = sobol_uniform(1, 2, seed)[0].tolist()

    def log_density(radii: Tensor) -> Tensor:
        terms = variances.log() - dim * scales.log() - (radii[:, None] / scales).square() / 2
        return terms.logsumexp(1)

    edges = torch.linspace(0, 1, _GRID + 1, dtype=torch.float64) ** 3 * 7 * scales.max()
    middles = (edges[1:] + edges[:-1]) / 2
    on_grid, volumes = log_density(middles), middles ** (dim - 1) * edges.diff()
    # Tuned on the error of the posterior mean, over kernels, widths and spans of the data.
    power = _flattest_power(on_grid, volumes, 1.3 * (dim * count) ** 0.7 / count)
    power *= 0.97 + 0.06 * nudge
    mass = torch.cat([edges[:1], ((power * on_grid).exp() * volumes).cumsum(0)])
    shares = (torch.arange(count, dtype=torch.float64) + 0.5) / count
    radii = torch.from_numpy(np.interp(shares, mass / mass[-1], edges))
    weights = ((1 - power) * log_density(radii)).softmax(0)
    if dim == 1:
        return radii[:, None], weights
    angles = math.pi * (turn + _GOLDEN_RATIO * torch.arange(count, dtype=torch.float64))
    return radii[:, None] * torch.stack([angles.cos(), angles.sin()], 1), weights


def _flattest_power(log_density: Tensor, volumes: Tensor, efficiency: float) -> float:
    """Points that follow this power of the density reach the rare, high frequencies.

    They leave fewer for the common ones, so their weights must keep ``efficiency`` of the count.
    """
    powers = torch.linspace(0.3, 0.9, 61, dtype=torch.float64)

    def integral(power: Tensor) -> Tensor:
        return (power[:, None] * log_density).exp() @ volumes

    kept = integral(torch.ones_like(powers[:1])) ** 2 / (integral(powers) * integral(2 - powers))
    return float(np.interp(efficiency, kept, powers))
