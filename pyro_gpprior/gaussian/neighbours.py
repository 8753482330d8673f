r"""The solver by inducing points plus neighbours, which is linear in the rows.

The predictors are :math:`\eta_0 + A u + r`. The residual :math:`r` is what a kernel's inducing
points leave, in one channel. It is short-range, so each cell of rows is conditioned only on its
halo (Vecchia 1988). That whitens the rows, and leaves a linear regression on :math:`u`.

The rows' marginals are the log normaliser's derivatives by their pseudo-likelihood. So, as with an
exact solver, a rule's fixed point is a stationary point of it. An effect of many levels takes no
columns. The value and the mean are exact in it, and its share of those derivatives is sketched.

Gyger, Furrer and Sigrist (2025), "Vecchia-inducing-points full-scale approximations for Gaussian
processes".
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .._util.heap import chunk_size
from .cells import Cells
from .design import Design
from .segments import padded
from .solver import Conditional, PseudoLikelihood, Solver, cholesky, log_diagonal, times
from .split_design import FEW_LEVELS, SplitDesign
from .weight_space import Factor

# Times the prior's precision: less says nothing, but would cost a row's variance its digits.
_LEAST_PRECISION = 1e-5
# As a share of the variance. Repeated rows without noise could not be factored otherwise.
JITTER = 1e-10
_VALUES_AT_ONCE, _MOST_VALUES_KEPT = 2**18, 2**25
_SKETCHED_VALUES = 2**22


class Residual(NamedTuple):
    """``kernel`` gives the covariance of some rows, of which the design's ``columns`` have a part.

    ``variance`` is its size, and ``theta`` whatever it was made from.
    """

    channel: int
    columns: Tensor
    kernel: Callable[[Tensor], Tensor]
    variance: float
    theta: Tensor


class _Factored(NamedTuple):
    """Some cells, the factors of their targets' covariances, and their own rows of the inverses."""

    rows: Tensor
    root: Tensor
    whitener: Tensor


class Observed(NamedTuple):
    r"""A pseudo-likelihood as one observation of :math:`r` in each row, and a ``rest`` without it.

    The ``target`` is ``scale`` times the ``mix`` of the channels, plus standard normal noise.
    ``matrix`` and ``entries`` are that sum's design, as it is split. The offset has been taken off.
    """

    scale: Tensor
    mix: Tensor
    target: Tensor
    matrix: Tensor
    entries: Tensor
    rest: PseudoLikelihood
    is_informative: Tensor

    def of(self, values: Tensor) -> Tensor:
        """That sum of ``(rows, channels, n)``."""
        return times(values.mT, self.scale[:, None] * self.mix)

    def by_channel(self, values: Tensor) -> Tensor:
        """The transpose of :meth:`of`."""
        return (self.scale[:, None] * self.mix)[..., None] * values[:, None]


@dataclass(frozen=True, eq=False)
class NeighbourSolver(Solver):
    """For a batch of one, and a design without blocks."""

    design: Design
    residual: Residual
    cells: Cells
    # Whether a rule will condition it several times.
    is_reused: bool = False
    missed: Tensor | None = None

    @cached_property
    @torch.enable_grad()
    def split(self) -> SplitDesign:
        return SplitDesign(self.design)

    @cached_property
    def own_columns(self) -> Tensor:
        """The residual's, among the dense ones."""
        return torch.searchsorted(self.split.columns, self.residual.columns.to(self.split.columns))

    @property
    def features(self) -> Tensor:
        """The design of the residual's columns."""
        return self.split.matrix[:, self.residual.channel, self.own_columns]

    def admissible(self, pseudo: PseudoLikelihood, mean: Tensor) -> PseudoLikelihood:
        """A row must observe the residual. Its other channels may curve upwards."""
        channel, concave = self.residual.channel, pseudo.log_concave(mean)
        is_kept = pseudo.precision[..., channel, channel, None] > 0
        precision = pseudo.precision.where(is_kept[..., None], concave.precision)
        return PseudoLikelihood(precision, pseudo.shift.where(is_kept, concave.shift))

    def condition(self, pseudo: PseudoLikelihood) -> "NeighbourConditional":
        return NeighbourConditional(self, pseudo)

    def observed(self, pseudo: PseudoLikelihood) -> Observed:
        channel, gradient = self.residual.channel, pseudo.gradient(self.design.offset.detach())[0]
        precision, split = pseudo.precision[0], self.split
        least = _LEAST_PRECISION / self.residual.variance
        own = precision[:, channel, channel].clamp_min(least)
        is_other = torch.arange(gradient.shape[1], device=own.device) != channel
        mix = (precision[:, channel] / own[:, None]).where(is_other, 1)
        left = precision - own[:, None, None] * mix[:, None] * mix[..., None]
        left = left * (is_other & is_other[:, None])
        rest = PseudoLikelihood(left, gradient - gradient[:, channel, None] * mix)
        scale = own.sqrt()
        target, gains = gradient[:, channel] / scale, scale[:, None] * mix
        design = times(split.matrix.mT, gains), split.entries * gains[:, split.channels]
        return Observed(scale, mix, target, *design, rest, (own > least) | (target.abs() > 1e-3))

    def statistics(self, rows: Observed, cells: Iterable[_Factored]) -> tuple[Tensor, ...]:
        """The weights' precision and shift, in the split's order, and half the log determinant."""
        split, size = self.split, self.split.size
        both = padded(torch.column_stack([rows.matrix, rows.target]))
        places, entries = padded(split.ranks[split.index]), padded(rows.entries)
        dense, half_log_det = both.new_zeros(both.shape[1], both.shape[1]), both.new_zeros(())
        gram, across = both.new_zeros(size, size), both.new_zeros(size, both.shape[1])
        for index, root, whitener in cells:
            white = whitener @ both[index]
            dense.addmm_(white.flatten(0, 1).T, white.flatten(0, 1))
            half_log_det += log_diagonal(root[:, self.cells.halo :, self.cells.halo :]).sum()
            sparse = zip(places[index].unbind(2), entries[index].unbind(2), strict=True)
            levels = [(place, whitener * entry[:, None]) for place, entry in sparse]
            for place, own in levels:
                across.index_add_(0, place.flatten(), (own.mT @ white).flatten(0, 1))
                for other_place, other in levels:
                    pairs = size * place[..., None] + other_place[:, None]
                    gram.view(-1).scatter_add_(0, pairs.flatten(), (own.mT @ other).flatten())
        dense, across, gram, half_log_det = self.cells.total(dense, across, gram, half_log_det)
        start = size - len(split.columns)
        gram[start:] += across[:, :-1].T
        across[start:] += dense[:-1]
        gram[:, start:] += across[:, :-1]
        gram, shift = gram[None], across[None, :, -1:]
        if rows.mix.shape[1] > 1:
            rest = self.design.gram(rows.rest.precision[None])
            gram += rest[:, split.order[:, None], split.order]
            shift += self.design.transposed(rows.rest.shift[None, ..., None])[:, split.order]
        return gram, shift, half_log_det

    @property
    def is_small(self) -> bool:
        """Whether a matrix for each cell can be kept."""
        return self.cells.index.numel() * self.cells.index.shape[1] <= _MOST_VALUES_KEPT

    def factored(self, rows: Observed) -> Iterator[_Factored]:
        """Some cells at a time, given the weights."""
        scale, size = padded(rows.scale), self.cells.index.shape[1]
        for index, covariance in self._kept if self.is_reused and self.is_small else self._left():
            system = (covariance * (scales := scale[index][..., None])).mul_(scales.mT)
            system.diagonal(dim1=1, dim2=2).add_(1)
            root, own = cholesky(system), torch.eye(size).to(system)[:, self.cells.halo :]
            yield _Factored(index, root, torch.linalg.solve_triangular(root.mT, own, upper=True).mT)

    @cached_property
    def _kept(self) -> list[tuple[Tensor, Tensor]]:
        return list(self._left())

    @torch.no_grad()
    def _left(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The residual's covariance."""
        known = self.features
        size = chunk_size(_VALUES_AT_ONCE // self.cells.index.shape[1] ** 2 + 1, known)
        for index in self.cells.index.split(size):
            features = known[index]
            left = self.residual.kernel(index).baddbmm_(features, features.mT, alpha=-1)
            left.diagonal(dim1=1, dim2=2).add_(JITTER * self.residual.variance)
            yield index, left


class NeighbourConditional(Conditional):
    """``weights`` is their mean, and ``spread`` a root of their covariance, or a sketch of one."""

    def __init__(self, solver: NeighbourSolver, pseudo: PseudoLikelihood) -> None:
        self.solver, self.pseudo, self.rows = solver, pseudo, (rows := solver.observed(pseudo))
        cells = list(solver.factored(rows)) if solver.is_small else None
        gram, shift, half_log_det = solver.statistics(rows, cells or solver.factored(rows))
        self._gram, self._shift, split = gram, shift, solver.split
        self._factor = Factor(solver.design.pattern.blocks, gram)
        self.weights = self._factor.solve(shift)[0, split.ranks, 0]
        sketch = split.sketch(max(_SKETCHED_VALUES // len(rows.scale), FEW_LEVELS), self.weights)
        self.spread = self._factor.deviations(sketch[None])[0, split.ranks]
        with torch.enable_grad():
            both = torch.column_stack([self.weights, self.spread])
            self._moves = solver.design.times(both[None])[0]
        solved = gram.new_zeros(len(rows.target) + 1, both.shape[1])
        slopes, misfit = solved.new_zeros(len(solved)), solved.new_zeros(())
        self._kept: list[tuple[Tensor, ...]] = []
        for index, whitener, white, other in self._slopes_of(cells or solver.factored(rows)):
            if solver.is_small and solver.residual.theta.requires_grad:
                self._kept.append((index, whitener, white.new_empty(0), other))
            solved.index_add_(0, self._places(index), (whitener.mT @ white).flatten(0, 1))
            slopes.index_add_(0, self._places(index), 2 * (whitener * other).sum(1).flatten())
            misfit += white[..., 0].square().sum()
        solved, slopes, misfit = solver.cells.total(solved, slopes, misfit)
        self._solved, self._slopes, noise = solved[:-1], slopes[:-1], solved[:-1, 0]
        mean = self._moves[..., 0].clone()
        mean[:, solver.residual.channel] = (rows.target - noise) / rows.scale
        self.mean = solver.design.offset.detach() + times(self._unmixing, mean)
        squares = misfit + self.weights.square().sum() - noise.square().sum()
        self.complexity = half_log_det + self._factor.half_log_det + squares / 2

    def surrogate(self) -> Tensor:
        solver, rows, residual = self.solver, self.rows, self.solver.residual
        scale, known = padded(rows.scale), padded(rows.matrix[:, solver.own_columns])
        by_known, by_theta = torch.zeros_like(known), torch.zeros_like(residual.theta)
        for index, whitener, _, other in self._kept or self._slopes_of(solver.factored(rows)):
            if (kernel := residual.kernel(index)).requires_grad:
                left, right = (one * scale[index][:, None] for one in (whitener, other))
                slopes = left.mT @ right  # The kernel is symmetric, so this need not be.
                by_theta += torch.autograd.grad(kernel, residual.theta, slopes, True)[0]
            both, swapped = torch.cat([whitener, other], 1), torch.cat([other, whitener], 1)
            moves = both.mT @ (swapped @ known[index])
            by_known.index_add_(0, self._places(index), moves.flatten(0, 1), alpha=-1)
        self._kept, (by_known, by_theta) = [], solver.cells.total(by_known, by_theta)
        by_spread = -rows.by_channel(self._solved[:, 1:])
        if rows.mix.shape[1] > 1:
            by_spread -= rows.rest.precision @ self._moves.detach()[..., 1:]
        gradient = self.pseudo.gradient(self.mean)[0]
        total = (torch.cat([gradient[..., None], by_spread], 2) * self._moves).sum()
        total = total + (rows.scale[:, None] * by_known[:-1] * solver.features).sum()
        total = total + (gradient * solver.design.offset[0]).sum()
        return total + (by_theta * residual.theta).sum()

    @property
    def statistics(self) -> tuple[Tensor, Tensor]:
        """The likelihood's precision and shift in the weights, as a weight solver gives them."""
        ranks = self.solver.split.ranks
        return self._gram[:, ranks[:, None], ranks], self._shift[:, ranks]

    def pulled(self, vectors: Tensor) -> Tensor:
        """``(weights, n)``: how the weights move the predictors' mean, transposed, times these.

        For ``(rows, channels, n)``. The residual takes up part of any move.
        """
        vectors, channel = self._unmixing.mT @ vectors, self.solver.residual.channel
        own = vectors[:, channel] / self.rows.scale[:, None]
        own = self._precision_times(own)
        vectors[:, channel] = 0
        return self.solver.design.transposed((vectors + self.rows.by_channel(own))[None])[0]

    @property
    def loadings(self) -> Tensor:
        """The predictors' covariance with the weights' white noise, by row and channel."""
        loadings = self._moves.detach()[..., 1:].clone()
        loadings[:, self.solver.residual.channel] = self._solved[:, 1:] / self.rows.scale[:, None]
        return self._unmixing @ loadings if loadings.shape[1] > 1 else loadings

    def steps(self, count: int) -> Tensor:
        """What draws of the weights add to the predictors, as ``(1, rows, channels, count)``."""
        return (self.loadings @ self.spread.new_empty(self.spread.shape[1], count).normal_())[None]

    def _precision_times(self, vectors: Tensor) -> Tensor:
        """That of the targets, given the weights."""
        total = torch.zeros_like(whole := padded(vectors))
        for index, _, whitener in self.solver.factored(self.rows):
            part = whitener.mT @ (whitener @ whole[index])
            total.index_add_(0, self._places(index), part.flatten(0, 1))
        return self.solver.cells.total(total)[0][:-1]

    def _covariance(self) -> Tensor:
        channel = self.solver.residual.channel
        covariance = (loadings := self.loadings) @ loadings.mT
        # In the noise's variance. The cells' sum can stray outside what a variance can be.
        most = 1 - 0.1 / (1 + self.rows.scale.square() * self.solver.residual.variance)
        share = (1 + self._slopes - self._solved[:, 0].square()).minimum(most)
        left = (share - self._solved[:, 1:].square().sum(1)).clamp_min(0)
        covariance[:, channel, channel] += left / self.rows.scale.square()
        return covariance[None]

    @cached_property
    def _unmixing(self) -> Tensor:
        """From the channels with their mix in the residual's place, to the channels."""
        mix, channel = self.rows.mix, self.solver.residual.channel
        matrices = torch.eye(mix.shape[1]).to(mix).repeat(len(mix), 1, 1)
        matrices[:, channel] = 2 * matrices[:, channel] - mix
        return matrices

    def _slopes_of(self, cells: Iterable[_Factored]) -> Iterator[tuple[Tensor, ...]]:
        r"""With :math:`G`, the whitened gaps and :math:`Y`.

        The log normaliser's gradient by a cell's covariance is :math:`(G^\top Y + Y^\top G) / 2`.
        """
        # What the weights leave of the targets: at their mean, and along each axis of their spread.
        halo, left = self.solver.cells.halo, padded(self.rows.of(self._moves.detach()))
        left[:-1, 0] = self.rows.target - left[:-1, 0]
        for index, root, whitener in cells:
            white = whitener @ (gaps := left[index])
            other = (white @ white.mT @ whitener - whitener) / 2
            earlier = torch.cholesky_solve(gaps[:, :halo] @ white.mT, root[:, :halo, :halo])
            other[..., :halo] += earlier.mT
            yield index, whitener, white, other

    def _places(self, index: Tensor) -> Tensor:
        return index.flatten() % (len(self.rows.target) + 1)
