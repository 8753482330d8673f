r"""The solver in weight space, which is linear in the rows and in the number of blocks.

With :math:`u \sim N(0, I)` and :math:`\eta = \eta_0 + A u`, the weights' precision is
:math:`I + A^\top W A` (Rasmussen and Williams 2006, section 2.1). It is factored with the blocks
first, which leaves the Schur complement of the shared weights.
"""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from .blocks import Blocks
from .design import Design
from .solver import (
    Conditional,
    PseudoLikelihood,
    Solver,
    cholesky,
    inverse_of_root,
    log_diagonal,
    product,
)


class Factor:
    r""":math:`L` with :math:`L L^\top = I + P`, for a ``gram`` :math:`P` as a design gives it.

    Vectors are ``(batch, weights, n)``. Every method can be differentiated and traced.
    """

    def __init__(self, blocks: Blocks, gram: Tensor) -> None:
        self.blocks, size = blocks, blocks.shared
        complement = _plus_identity(gram[:, :size, :size])
        if blocks.terms:
            rows = gram[:, size:].unflatten(1, (blocks.count, blocks.own))
            self._roots = cholesky(_plus_identity(rows[..., size:]))
            self._inverses = inverse_of_root(self._roots)
            self._across = product(self._inverses, rows[..., :size]).flatten(1, 2)
            complement = complement - self._across.mT @ self._across
        self.shared_root = cholesky(complement)

    @property
    def half_log_det(self) -> Tensor:
        return log_diagonal(self.shared_root) + (
            log_diagonal(self._roots) if self.blocks.terms else 0
        )

    def whitened(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        r""":math:`L^{-1} V`, as the shared weights and the blocks."""
        shared, own = self.blocks.split(vectors)
        if self.blocks.terms:
            own = product(self._inverses, own)
            shared = shared - self._across.mT @ own.flatten(1, 2)
        return torch.linalg.solve_triangular(self.shared_root, shared, upper=False), own

    def solve(self, vectors: Tensor, white: Tensor | None = None) -> Tensor:
        r""":math:`(I + P)^{-1} V`, plus the :meth:`deviations` of any ``white`` noise."""
        shared, own = self.whitened(vectors)
        if white is not None:
            shared, own = map(torch.add, (shared, own), self.blocks.split(white))
        return self._unwhitened(shared, own)

    def deviations(self, white: Tensor) -> Tensor:
        r""":math:`L^{-\top} \epsilon`, whose covariance is :math:`(I + P)^{-1}`."""
        return self._unwhitened(*self.blocks.split(white))

    def covariance_with(self, places: Tensor) -> Tensor:
        """``(weights, places)``: some columns of the inverse, for a batch of one."""
        every = torch.arange(len(self.blocks.place), device=self.shared_root.device)
        return self.solve((every[None, :, None] == places.to(every)).to(self.shared_root))[0]

    def covariance(self) -> Tensor:
        """The entries of the inverse that the precision has too, in the form of ``gram``."""
        blocks, root = self.blocks, self.shared_root
        if blocks.shared:  # It would raise at the NaN of a failed factor.
            shared = torch.cholesky_inverse(root.nan_to_num(1.0)) + 0 * root[:, :1, :1]
        if not blocks.terms:
            return shared.mT if blocks.shared else root
        shared = shared if blocks.shared else root
        gain = product(self._inverses.mT, self._across.unflatten(1, (blocks.count, blocks.own)))
        across = -(gain.flatten(1, 2) @ shared).view_as(gain)
        own = product(self._inverses.mT, self._inverses)
        own -= (across * gain).sum(-1, True) if blocks.own == 1 else across @ gain.mT
        result, size = own.new_empty(len(own), blocks.size, blocks.columns), blocks.shared
        result[:, :size] = pad(shared, (0, blocks.own))
        result[:, size:, :size], result[:, size:, size:] = across.flatten(1, 2), own.flatten(1, 2)
        return result

    def _unwhitened(self, shared: Tensor, own: Tensor) -> Tensor:
        shared = torch.linalg.solve_triangular(self.shared_root.mT, shared, upper=True)
        if not self.blocks.terms:
            return shared
        own = own - (self._across @ shared).unflatten(1, own.shape[1:3])
        return self.blocks.join(shared, product(self._inverses.mT, own))


class WeightSolver(Solver):
    def __init__(self, design: Design) -> None:
        self.design, self.offset, self.missed = design, design.offset, design.missed

    def statistics(self, pseudo: PseudoLikelihood) -> tuple[Tensor, Tensor]:
        """The pseudo-likelihood's precision and shift in the weights, which add up over rows."""
        shift = self.design.transposed(pseudo.gradient(self.offset)[..., None])
        return self.design.gram(pseudo.precision), shift

    def condition(self, pseudo: PseudoLikelihood) -> "WeightConditional":
        gram, shift = self.statistics(pseudo)
        factor = Factor(self.design.pattern.blocks, gram)
        return WeightConditional(self.design, pseudo, factor, factor.solve(shift)[..., 0])


class WeightConditional(Conditional):
    """``weights`` is their mean, ``(batch, weights)``."""

    def __init__(
        self, design: Design, pseudo: PseudoLikelihood, factor: Factor, weights: Tensor
    ) -> None:
        self.design, self.pseudo, self.factor, self.weights = design, pseudo, factor, weights
        self.mean = design.predictors(weights)
        self.complexity = weights.square().sum(1) / 2 + factor.half_log_det

    def sample(self, count: int) -> Tensor:
        """``(batch, weights, count)``."""
        white = self.weights.new_empty(*self.weights.shape, count).normal_()
        return self.weights[..., None] + self.factor.deviations(white)

    def steps(self, count: int) -> Tensor:
        """Draws of the predictors less their mean, as ``(batch, rows, channels, count)``."""
        return self.design.times(self.sample(count) - self.weights[..., None])

    def surrogate(self) -> Tensor:
        design, precision = self.design, self.pseudo.precision
        residual = self.pseudo.gradient(self.mean)
        total = (residual * design.predictors(self.weights)).sum()
        for part, values, spread in zip(
            design.pattern.parts, design.values, self._spread, strict=True
        ):
            for channel, one in spread.items() if values.requires_grad else ():
                total = total - (precision[:, :, part.channel, channel, None] * one * values).sum()
        return total

    @cached_property
    @torch.no_grad()
    def _spread(self) -> list[dict[int, Tensor]]:
        return self.design.spread(self.factor.covariance())

    def _covariance(self) -> Tensor:
        design, total = self.design, self.mean.new_zeros(*self.mean.shape, self.mean.shape[-1])
        for part, values, spread in zip(
            design.pattern.parts, design.values, self._spread, strict=True
        ):
            for channel, one in spread.items():
                total[:, :, part.channel, channel] += torch.linalg.vecdot(one, values)
        return total


def _plus_identity(matrices: Tensor) -> Tensor:
    return matrices + torch.eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
