"""Kernels that depend only on distance, as functions of distance in lengthscales."""

import math
from collections.abc import Callable

import numpy as np
import scipy
import torch
from gpytorch.kernels import MaternKernel
from torch import Tensor

from .domain import Domain

Profile = Callable[[Tensor], Tensor]

# A departure from a symmetry that is smaller than any fit's error.
_TOLERANCE = 1e-3


def gaussian(r: Tensor) -> Tensor:
    return torch.exp(-r.square() / 2)


def rational_quadratic(alpha: float, r: Tensor) -> Tensor:
    return torch.exp(-alpha * torch.log1p(r.square() / (2 * alpha)))


def matern(nu: float, r: Tensor) -> Tensor:
    t = (math.sqrt(2 * nu) * r).clamp_min(1e-30).numpy()
    with np.errstate(all="ignore"):
        log = nu * np.log(t / 2) + np.log(2 * scipy.special.kve(nu, t)) - t - math.lgamma(nu)
    # The Bessel function overflows only where the kernel is as good as Gaussian.
    return torch.where(torch.as_tensor(np.isfinite(log)), torch.as_tensor(log).exp(), gaussian(r))


class AnyMaternKernel(MaternKernel):
    """GPyTorch evaluates only three values of ``nu``; this evaluates the rest."""

    def forward(self, x1: Tensor, x2: Tensor, **params: object) -> Tensor:
        a, b = x1 / self.lengthscale, x2 / self.lengthscale
        return matern(self.nu, torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist"))


def is_stationary(cross: Callable[[Tensor, Tensor], Tensor], x: Tensor, extent: Tensor) -> bool:
    here, there = cross(x, x), cross(x + 0.37 * extent, x + 0.37 * extent)
    return bool((here - there).norm() <= _TOLERANCE * here.norm())


def find_profile(
    cross: Callable[[Tensor, Tensor], Tensor], domain: Domain, columns: list[int]
) -> tuple[Profile, Tensor] | None:
    """The profile of an unknown stationary kernel and its lengthscales, if it has them."""
    origin = domain.centre[None, columns]
    variance = cross(origin, origin).item()
    axes = torch.eye(len(columns), dtype=torch.float64)
    scales = []
    for axis, extent in zip(axes, domain.extent[columns], strict=True):
        low, high = math.log(extent * 1e-6), math.log(extent * 1e4)
        for _ in range(5):  # Close in on the first distance where the kernel falls to an RBF's.
            grid = torch.linspace(low, high, 128, dtype=torch.float64)
            values = cross(origin + grid.exp()[:, None] * axis, origin)[:, 0]
            first = int((values < variance * math.exp(-0.5)).int().argmax())
            if first == 0:
                return None
            low, high = grid[first - 1].item(), grid[first].item()
        scales.append(math.exp(low))
    lengthscales = torch.tensor(scales, dtype=torch.float64)
    profile = along_first_axis(cross, origin, scales[0])
    z = torch.randn(64, len(columns), dtype=torch.float64) * torch.rand(64, 1) * 3
    z = z / math.sqrt(len(columns))
    actual = cross(origin + z * lengthscales, origin)[:, 0]
    if (actual - profile(z.norm(dim=1))).abs().max() > _TOLERANCE * variance:
        return None
    return profile, lengthscales


def along_first_axis(
    cross: Callable[[Tensor, Tensor], Tensor], origin: Tensor, lengthscale: float
) -> Profile:
    def profile(r: Tensor) -> Tensor:
        x = origin.repeat(r.numel(), 1)
        x[:, 0] += r.flatten() * lengthscale
        return cross(x, origin).reshape(r.shape)

    return profile
