"""A Cholesky factor that is made and kept by panels of rows, in half a matrix's memory.

It is the bordering method (Golub and Van Loan 2013, "Matrix computations", section 4.2).
"""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from .solver import cholesky


class Panels:
    r""":math:`L` with :math:`L L^\top = B`. It is NaN where :math:`B` is not positive definite."""

    def __init__(self, matrix: Iterable[Tensor]) -> None:
        """It takes, and overwrites, some rows at a time, up to their square on the diagonal."""
        self._panels: list[tuple[Tensor, Tensor]] = []
        for panel in matrix:
            left, corner = panel.tensor_split([-len(panel)], 1)
            self._substitute(left.T)
            self._panels.append((left, corner.copy_(cholesky(corner - left @ left.T))))

    @property
    def half_log_det(self) -> Tensor:
        return torch.cat([corner.diagonal() for _, corner in self._panels]).log().sum()

    def whitened(self, columns: Tensor) -> Tensor:
        r""":math:`L^{-1} V`."""
        return self._substitute(columns.clone())

    def deviations(self, white: Tensor) -> Tensor:
        r""":math:`L^{-\top} \epsilon`, whose covariance is :math:`B^{-1}`."""
        white = white.clone()
        for left, corner in reversed(self._panels):
            earlier, own, _ = white.tensor_split([start := left.shape[1], start + len(left)])
            own.copy_(solve_triangular(corner.T, own, upper=True))
            earlier.addmm_(left.T, own, alpha=-1)
        return white

    def _substitute(self, columns: Tensor) -> Tensor:
        for left, corner in self._panels:
            earlier, own, _ = columns.tensor_split([start := left.shape[1], start + len(left)])
            own.copy_(solve_triangular(corner, own - left @ earlier, upper=False))
        return columns
