"""Exact GP computations: a kernel's matrix, and the posterior that the demo compares with."""

import warnings
from collections.abc import Callable

import gpytorch
import torch
from torch import Tensor

Covariance = Callable[[Tensor, Tensor], Tensor]


def dense_matrix(covariance: Covariance, x: Tensor) -> Tensor:
    # Given equal inputs, GPyTorch multiplies kernels through low-rank roots, which is inexact.
    with gpytorch.settings.lazily_evaluate_kernels(False), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse invariant checks")  # From its IndexKernel.
        matrix = covariance(x, torch.cat([x, x[:1]])).to_dense()
    return matrix[..., : matrix.shape[-2]].detach().double()


@torch.no_grad()
def exact_posterior(
    covariance: Covariance, x: Tensor, y: Tensor, noise_scale: float, x_new: Tensor
) -> tuple[Tensor, Tensor]:
    """The function's mean and standard deviation at ``x_new``. A GPyTorch kernel works too."""
    rows = len(x)
    joint = dense_matrix(covariance, torch.cat([x, x_new]).double())
    noisy = joint[:rows, :rows] + noise_scale**2 * torch.eye(rows, dtype=torch.float64)
    cross = joint[:rows, rows:]
    solved = torch.cholesky_solve(cross, torch.linalg.cholesky(noisy))
    variance = joint.diagonal()[rows:] - (cross * solved).sum(0)
    return solved.T @ y.double(), variance.clamp_min(0).sqrt()
