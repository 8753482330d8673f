"""The exact GP that the demo and the benchmarks compare with."""

from collections.abc import Callable

import torch
from torch import Tensor

Covariance = Callable[[Tensor, Tensor], Tensor]


@torch.no_grad()
def exact_posterior(
    covariance: Covariance, x: Tensor, y: Tensor, noise_scale: float, x_new: Tensor
) -> tuple[Tensor, Tensor]:
    """The function's mean and standard deviation at ``x_new``. A GPyTorch kernel works too."""
    rows = len(x)
    both = torch.cat([x, x_new]).double()
    # Given equal inputs, GPyTorch multiplies kernels through low-rank roots, which is inexact.
    joint = covariance(both, torch.cat([both, both[:1]])).to_dense()[:, :-1]
    noisy = joint[:rows, :rows] + noise_scale**2 * torch.eye(rows, dtype=torch.float64)
    cross = joint[:rows, rows:]
    solved = torch.cholesky_solve(cross, torch.linalg.cholesky(noisy))
    variance = joint.diagonal()[rows:] - (cross * solved).sum(0)
    return solved.T @ y.double(), variance.clamp_min(0).sqrt()
