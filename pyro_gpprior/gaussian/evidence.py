"""The log marginal likelihood of Gaussian rows, in forms that cost a sampler's step less.

The solvers give the same value. These have their gradients in closed form (Rasmussen and Williams
2006, section 5.4.1). ``noise`` and ``residual`` are ``(rows,)``.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .weights import check_signal

# A chain keeps this far from where the weights could no longer be drawn.
_MARGIN = 10


class Spectrum(NamedTuple):
    """Of a fixed covariance, so that a step needs no factorisation. The noise must be even."""

    axes: Tensor
    values: Tensor

    @classmethod
    def of_features(cls, features: Tensor) -> "Spectrum":
        axes, roots, _ = torch.linalg.svd(features, full_matrices=False)
        return cls(axes, roots.square())

    @classmethod
    def of_covariance(cls, covariance: Tensor) -> "Spectrum":
        values, axes = torch.linalg.eigh(covariance)
        return cls(axes, values.clamp_min(0))

    def log_evidence(self, noise: Tensor, residual: Tensor) -> Tensor:
        """For one ``noise``."""
        check_signal(_MARGIN * self.values.sum() / noise.square())
        along, variances = residual @ self.axes, self.values + noise.square()
        total = (along.square() / variances + variances.log()).sum()
        if spare := len(residual) - len(self.values):
            beside = (residual - self.axes @ along).square().sum()
            total = total + beside / noise**2 + 2 * spare * noise.log()
        return -(total + len(residual) * math.log(math.tau)) / 2


def by_covariance(covariance: Tensor, noise: Tensor, residual: Tensor) -> Tensor:
    total = covariance + torch.diag_embed(noise.square())
    check_signal(_MARGIN * (total.diagonal() / noise.square()).sum())
    return _ByCovariance.apply(total, residual)


class _ByCovariance(torch.autograd.Function):
    """A normal's log density, whose gradient in closed form takes one inverse."""

    @staticmethod
    def forward(ctx: Any, covariance: Tensor, residual: Tensor) -> Tensor:
        root = torch.linalg.cholesky(covariance)
        solved = torch.cholesky_solve(residual[:, None], root)[:, 0]
        ctx.save_for_backward(root, solved)
        constant = len(residual) * math.log(math.tau)
        return -(residual @ solved + constant) / 2 - root.diagonal().log().sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        root, solved = ctx.saved_tensors
        by_covariance = solved[:, None] * solved - torch.cholesky_inverse(root)
        return by_covariance * (grad / 2), -grad * solved
