r"""The solver in function space, which needs no basis, and is cubic in the rows of a cell.

For a prior covariance :math:`K` and :math:`W = R^\top S R` with signs :math:`S`, everything follows
from :math:`S + R K R^\top` (Rasmussen and Williams 2006, section 3.4.3). With several cells it is a
block-diagonal approximation, in which the cells are independent.
"""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from .solver import Conditional, PseudoLikelihood, Solver, cholesky, eigh, log_diagonal, times

# Times the prior's precision: less than this says nothing, but could not be inverted.
_LEAST_PRECISION = 1e-8


class KernelSolver(Solver):
    """Each of the ``cells`` is some rows. Its kernel is ``(batch, n, n)``, by row and channel."""

    def __init__(self, offset: Tensor, cells: Sequence[Tensor], kernels: Sequence[Tensor]) -> None:
        self.offset, self.cells, self.kernels = offset, cells, kernels

    def condition(self, pseudo: PseudoLikelihood) -> Conditional:
        return _KernelConditional(self, pseudo)


class FactorisedSolver(Solver):
    """The channels are independent. Their kernels are ``(batch, channels, rows, rows)``."""

    def __init__(self, offset: Tensor, cells: Sequence[Tensor], kernels: Sequence[Tensor]) -> None:
        stacked = [kernel.expand(*offset.mT.shape[:2], -1, -1).flatten(0, 1) for kernel in kernels]
        self.each = KernelSolver(_stacked(offset), cells, stacked)

    def condition(self, pseudo: PseudoLikelihood) -> Conditional:
        precision = _stacked(pseudo.precision.diagonal(dim1=2, dim2=3))[..., None]
        each = self.each.condition(PseudoLikelihood(precision, _stacked(pseudo.shift)))
        return _FactorisedConditional(each, pseudo)


class _FactorisedConditional(Conditional):
    def __init__(self, each: Conditional, pseudo: PseudoLikelihood) -> None:
        self._each, self.pseudo = each, pseudo
        self.mean = each.mean.reshape(pseudo.shift.mT.shape).mT
        self.complexity = each.complexity.view(len(self.mean), -1).sum(1)

    def surrogate(self) -> Tensor:
        return self._each.surrogate()

    def _covariance(self) -> Tensor:
        return self._each.marginals.covariance.reshape(self.mean.mT.shape).mT.diag_embed()


class _KernelConditional(Conditional):
    def __init__(self, solver: KernelSolver, pseudo: PseudoLikelihood) -> None:
        self.solver, self.pseudo, self._order = solver, pseudo, torch.cat([*solver.cells]).argsort()
        gradient = pseudo.gradient(solver.offset)
        self._cells = [
            _Cell(kernel, pseudo.precision[:, rows], gradient[:, rows])
            for rows, kernel in zip(solver.cells, solver.kernels, strict=True)
        ]
        self.mean = solver.offset + self._joined([cell.mean for cell in self._cells])
        self.complexity = torch.stack([cell.complexity for cell in self._cells]).sum(0)

    def surrogate(self) -> Tensor:
        alpha = self._joined([cell.alpha for cell in self._cells])
        return sum((cell.surrogate() for cell in self._cells), (alpha * self.solver.offset).sum())

    def _covariance(self) -> Tensor:
        return self._joined([cell.covariance() for cell in self._cells])

    def _joined(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, 1)[:, self._order]


class _Cell:
    """``alpha`` is the kernel's inverse times the ``mean``, which is without the offset."""

    def __init__(self, kernel: Tensor, precision: Tensor, gradient: Tensor) -> None:
        self.kernel, (values, vectors) = kernel, eigh(precision)
        largest = kernel.diagonal(dim1=1, dim2=2).amax(1).clamp_min(1e-30)
        least = (_LEAST_PRECISION / largest)[:, None, None]
        self.signs = torch.where(values < -least, -1.0, 1.0).to(values)
        sizes = values.abs().maximum(least).sqrt()
        self.root, self.inverse_root = sizes[..., None] * vectors.mT, vectors / sizes[..., None, :]
        system = _sandwiched(kernel, self.root)
        system.diagonal(dim1=1, dim2=2).add_(signs := self.signs.flatten(1))
        target = (self.signs * times(self.inverse_root.mT, gradient)).flatten(1)[..., None]
        if (signs > 0).all():
            self._factor = root = cholesky(system)
            half = torch.linalg.solve_triangular(root, target, upper=False)
            solved = torch.linalg.solve_triangular(root.mT, half, upper=True)
            half_log_det = log_diagonal(root)
        else:
            self.inverse, solved, half_log_det = _indefinite(system, signs, target)
        self.alpha = times(self.root.mT, solved.view_as(gradient))
        self.mean = (self.alpha.flatten(1)[:, None] @ kernel).view_as(gradient)
        self.complexity = (self.alpha * self.mean).sum((1, 2)) / 2 + half_log_det

    @cached_property
    @torch.no_grad()
    def inverse(self) -> Tensor:
        root = self._factor
        if (is_failed := root[:, :1, :1].isnan()).any():
            return torch.cholesky_inverse(root.nan_to_num(1.0)).masked_fill_(is_failed, torch.nan)
        return torch.cholesky_inverse(root).mT

    def covariance(self) -> Tensor:
        signs = self.signs
        inverse = self.inverse.unflatten(2, signs.shape[1:]).unflatten(1, signs.shape[1:])
        own = inverse.diagonal(dim1=1, dim2=3).movedim(-1, 1)
        white = torch.diag_embed(signs) - signs[..., None] * own * signs[..., None, :]
        return self.inverse_root @ white @ self.inverse_root.mT

    def surrogate(self) -> Tensor:
        if not self.kernel.requires_grad:
            return self.kernel.new_zeros(())
        alpha = self.alpha.flatten(1)[..., None]
        gradient = _sandwiched(self.inverse, self.root.mT).addcmul_(alpha, alpha.mT, value=-1)
        return torch.dot(gradient.flatten(), self.kernel.expand_as(gradient).flatten()) / -2


def _stacked(values: Tensor) -> Tensor:
    """From ``(batch, rows, channels)`` to a batch with one channel each."""
    return values.mT.flatten(0, 1)[..., None]


def _sandwiched(matrix: Tensor, blocks: Tensor) -> Tensor:
    r""":math:`R M R^\top` for a symmetric :math:`M` and a block-diagonal :math:`R`."""
    if blocks.shape[-1] == 1:
        return (matrix * blocks[..., 0]).mul_(blocks[..., 0].mT)
    half = (blocks @ matrix.unflatten(1, blocks.shape[1:3])).flatten(1, 2)
    return (blocks @ half.mT.unflatten(1, blocks.shape[1:3])).flatten(1, 2)


def _indefinite(system: Tensor, signs: Tensor, target: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The inverse, the solution and half the log determinant's size."""
    factors, pivots, _ = torch.linalg.lu_factor_ex(system)
    identity = torch.eye(system.shape[1]).to(system).expand_as(system)
    inverse, solved = (torch.linalg.lu_solve(factors, pivots, one) for one in (identity, target))
    # The posterior is proper only if this block, the inverse of a Schur complement, is negative.
    blocks = (-one[is_up][:, is_up] for one, is_up in zip(inverse, signs < 0, strict=True))
    failures = torch.stack([0 * cholesky(block).sum() for block in blocks])
    return inverse.mT, solved, log_diagonal(factors.abs()) / 2 + failures
