"""The plug-in posterior, for where one solve is all that can be afforded.

The features stay at the hyperparameters' mode, so that one Gaussian serves every draw.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from typing import Any

import torch
from torch import Tensor

from ..._util.checks import base_constraint
from ...gaussian.blocks import Blocks
from ...gaussian.design import Design
from ...gaussian.missed import blurred
from ...gaussian.solver import Marginals, PseudoLikelihood, times
from ...gaussian.weight_space import Factor, WeightConditional, WeightSolver
from ...latent import rules
from ...latent.mean_field import unseen_averages, with_prior_averages
from ...latent.terms import Terms, blocks_for_all
from .. import budget
from ..data.ranks import Ranks
from ..data.rows import Rows
from .mode import Mode
from .swapping import PriorSwap

_MOST_NEWTON_STEPS = 8
# In nats.
_SETTLED = 1.0
_STRIDE, _LONGEST_CHUNK = 1e-4, 2**16


@dataclass(frozen=True)
class PlugIn:
    r""":math:`q(\theta)\, N(u; m + J (\theta - \hat\theta), (I + P)^{-1})`.

    ``gram`` and ``shift`` are the likelihood's, as a solver gives them. ``cross`` is that shift's
    derivative by the ``columns`` of theta that move the predictors, which gives :math:`J`.
    """

    terms: Terms
    theta: Tensor
    gram: Tensor
    shift: Tensor
    cross: Tensor
    columns: Sequence[int]
    # The weights' mean, if it is not the one that those give.
    centre: Tensor | None = None
    # What is done last to their draws.
    finish: Callable[[Tensor], Tensor] | None = None

    @classmethod
    @torch.no_grad()
    def at(cls, mode: Mode, terms: Terms, pseudo: PseudoLikelihood) -> "PlugIn":
        """On the mode's own rows."""
        solver, columns = terms.solver(terms.model.at(mode.theta[None])), moving_columns(mode)
        pseudo = blurred(pseudo, solver.missed)
        found = cls(terms, mode.theta, *solver.statistics(pseudo), pseudo.shift, columns)
        for _ in range(_MOST_NEWTON_STEPS):
            if found.mean.isfinite().all():
                break
            # As on constant targets, the rows are too precise for float64, or else have saddles.
            concave = pseudo.log_concave(mode.here.conditional.mean)
            is_concave = concave.precision.equal(pseudo.precision)
            pseudo = PseudoLikelihood(*(one / 100 for one in pseudo)) if is_concave else concave
            found = cls(terms, mode.theta, *solver.statistics(pseudo), pseudo.shift, columns)
        cross = _cross(terms, mode.theta, columns, found.mean, pseudo)
        return found.but(cross=cross)

    @cached_property
    def factor(self) -> Factor:
        return Factor(self.terms.blocks, self.gram)

    @cached_property
    def mean(self) -> Tensor:
        """``(1, weights)``."""
        return self.factor.solve(self.shift)[..., 0] if self.centre is None else self.centre

    @cached_property
    def sensitivity(self) -> Tensor:
        """:math:`J`, as ``(weights, columns)``."""
        return self.factor.solve(self.cross)[0]

    @property
    @torch.no_grad()
    def value(self) -> Tensor:
        """Theta's log density, under a Gaussian likelihood of the rows of the ``terms``."""
        point = self.terms.model.at(self.theta[None])
        at_zero = self.terms.model.log_likelihoods(point, point.offset[:, None]).sum()
        gain = self.shift.flatten() @ self.mean[0] / 2 - self.factor.half_log_det
        return point.log_prior + point.log_rest + at_zero + gain

    def joined(self, other: "PlugIn") -> "PlugIn":
        """Given the rows of both."""
        sums = self.gram + other.gram, self.shift + other.shift, self.cross + other.cross
        return PlugIn(self.terms, self.theta, *sums, self.columns)

    def widened(self, factor: float) -> "PlugIn":
        """About the same mean, as if the rows said that much less."""
        parts = (part / factor for part in (self.gram, self.shift, self.cross))
        return PlugIn(self.terms, self.theta, *parts, self.columns, self.mean)  # type: ignore[call-arg, arg-type]

    def marginals(self, terms: Terms) -> Marginals:
        """The predictors of other rows, which the sweep's blocks allow for."""
        terms = Terms(terms.model, terms.networks, self.terms.blocks)
        design = terms.design(terms.model.at(self.theta[None]))
        return WeightConditional(design, None, self.factor, self.mean).marginals  # type: ignore[arg-type]

    def steps(self, thetas: Tensor) -> Tensor:
        """Along the ``columns``, which the weights' mean follows."""
        scales = self.terms.model.joint.columns(
            lambda site: (
                not hasattr(support := base_constraint(site["fn"].support), "upper_bound")
                and hasattr(support, "lower_bound")
            )
        )
        steps = thetas - self.theta
        # Where the rows fix an effect, its white value falls as the inverse of its scale.
        steps[:, scales] = -(-steps[:, scales]).expm1()
        return steps[:, self.columns].to(self.mean)

    def weights(self, thetas: Tensor, swap: PriorSwap | None = None) -> Tensor:
        """A draw for each of ``thetas``."""
        white = self.mean.new_empty(*self.mean.shape, len(thetas)).normal_()
        means = self.mean + self.steps(thetas) @ self.sensitivity.T
        parts = means, self.factor.deviations(white)[0].T
        weights = swap.moved(thetas, *parts) if swap else torch.add(*parts)
        weights = with_prior_averages(self.terms, self._unseen, weights)
        return self.finish(weights) if self.finish else weights

    def but(self, **changes: Any) -> "PlugIn":
        """With another mean, theta or finish, and without factoring it again."""
        found = replace(self, **changes)
        vars(found)["factor"] = self.factor
        return found

    @cached_property
    def _unseen(self) -> list[str]:
        return unseen_averages(self.terms, self.theta)


@dataclass(frozen=True)
class Sweep:
    """Newton's method over ``chunks`` of the rows, each of which stands for ``repeats``.

    ``spread`` is the predictors' covariance that smooths the likelihood.
    """

    mode: Mode
    chunks: Sequence[Terms]
    theta: Tensor
    spread: Tensor
    ranks: Ranks
    repeats: float

    @classmethod
    def of(
        cls,
        mode: Mode,
        terms: Terms,
        theta: Tensor,
        rows: Rows,
        share: float = 1.0,
        blocks: Blocks | None = None,
    ) -> "Sweep":
        """Over a ``share`` of many rows, whose posterior is narrower than that on the mode's."""
        covariance = mode.here.conditional.marginals.covariance[0]
        spread = covariance.mean(0) * min(1, len(mode.model.data.inputs) / rows.total) / 2
        columns = sum(part.weights.shape[1] for part in terms.pattern.parts)
        size = min(
            budget.CHUNK * len(mode.model.data.inputs) // (mode.model.shape[0] * max(columns, 16)),
            _LONGEST_CHUNK,
        )
        chunks = [Terms(terms.model.on(data), terms.networks) for data in rows.chunks(size, share)]
        blocks = blocks or blocks_for_all(terms, [*chunks, terms], rows.ranks.gather)
        chunks = [Terms(one.model, one.networks, blocks) for one in chunks]
        return cls(mode, chunks, theta, spread, rows.ranks, 1 / share)

    def solve(self, mean: Tensor, *, stays: bool = False) -> PlugIn:
        """From the weights ``mean``, unless it ``stays`` there."""
        (value, gradient, found), rate = self._pass(mean), 1.0
        for _ in range(0 if stays else _MOST_NEWTON_STEPS):
            if self.mode.model.is_conjugate:  # Only the sensitivity depends on where it was taken.
                return self._pass(found.mean)[2] if found.columns else found
            if (gradient * (found.mean - mean)).sum() / 2 < _SETTLED:
                return found
            trial = self._pass(moved := mean.lerp(found.mean, rate))
            if trial[0] > value:
                mean, (value, gradient, found) = moved, trial
            else:
                rate /= 3
        return found.but(centre=mean)

    @torch.no_grad()
    def at_each(self, thetas: Tensor, mean: Tensor) -> Iterator[PlugIn]:
        """Theta hardly moves so many rows' predictors, so those of one solve serve for all."""
        pseudos: Sequence[PseudoLikelihood | None] = [None] * len(self.chunks)
        if not self.mode.model.is_conjugate:
            mean = self.solve(mean).mean
            pseudos = [self._near(terms, mean)[2].pseudo for terms in self.chunks]
        for theta in thetas:
            gram, shift = self._summed(map(partial(_statistics, theta), self.chunks, pseudos))
            yield PlugIn(self.chunks[0], theta, gram, shift, shift[..., :0], [])

    def draws(self, thetas: Tensor, starts: Tensor, count: int) -> Tensor:
        """``(thetas, weights, count)``, from a solve of its own for each."""
        pairs = zip(*self.ranks.gather((thetas, starts))[0], strict=True)
        found = (replace(self, theta=theta).solve(start[None]) for theta, start in pairs)
        return torch.stack([one.weights(one.theta.repeat(count, 1)).T for one in found])

    def _near(self, terms: Terms, weights: Tensor) -> tuple[Design, Tensor, rules.Update]:
        """A chunk's design, its predictors at some weights, and its likelihood about them."""
        design = terms.design(point := terms.model.at(self.theta[None]))
        mean = design.predictors(weights)
        near = Marginals(mean, self.spread.expand(*mean.shape, -1))
        zero = PseudoLikelihood(0 * near.covariance, 0 * mean)
        update = rules.natural_gradient(terms.model, point, zero, near)
        return design, mean, update._replace(pseudo=update.pseudo.log_concave(mean))

    def _summed(self, parts: Iterable[Sequence[Tensor]]) -> list[Tensor]:
        """Over the chunks, and over all the rows that they stand for."""
        totals = reduce(lambda sums, own: [*map(Tensor.add_, sums, own)], parts)
        return self.ranks.mean([one.mul_(self.repeats / self.ranks.share) for one in totals])

    @torch.no_grad()
    def _pass(self, weights: Tensor) -> tuple[float, Tensor, PlugIn]:
        """The log posterior at some weights, its gradient, and its Gaussian about them."""
        columns = moving_columns(self.mode)

        def of_chunk(terms: Terms) -> tuple[Tensor, ...]:
            design, mean, (value, _, own, *_) = self._near(terms, weights)
            pseudo = blurred(own, design.missed)
            if design.missed is not None:
                step = times(design.missed, pseudo.gradient(mean))
                value = value + (own.gradient(mean) * step).sum() / 2
            cross = _cross(terms, self.theta, columns, weights, pseudo)
            gradient = design.transposed(pseudo.gradient(mean)[..., None])[..., 0]
            return value, gradient, *WeightSolver(design).statistics(pseudo), cross

        value, gradient, *sums = self._summed(map(of_chunk, self.chunks))
        found = PlugIn(self.chunks[0], self.theta, sums[0], sums[1], sums[2], columns)
        return float(value - weights.square().sum() / 2), gradient - weights, found


def moving_columns(mode: Mode) -> list[int]:
    """The latents that move the predictors, but no layer's features."""
    is_moving = torch.logical_or(*mode.moving_design()) & ~mode.moving_features(but_wide=True)
    return [i for i in mode.search.axes if is_moving[i] and i < mode.model.joint.latents.size]


def _statistics(theta: Tensor, terms: Terms, pseudo: PseudoLikelihood | None) -> Sequence[Tensor]:
    solver = terms.solver(point := terms.model.at(theta[None]))
    pseudo = pseudo or rules.conjugate(terms.model, point)[0]
    return solver.statistics(blurred(pseudo, solver.missed))


def _cross(
    terms: Terms, theta: Tensor, columns: Iterable[int], weights: Tensor, pseudo: PseudoLikelihood
) -> Tensor:
    """``(1, weights, columns)``: how each changes the log-likelihood's gradient by the weights."""

    def gradient(column: int) -> Tensor:
        design = terms.design(
            terms.model.at(theta[None] + _STRIDE * (torch.arange(len(theta)) == column))
        )
        return design.transposed(pseudo.gradient(design.predictors(weights))[..., None])

    if not (ends := [gradient(column) for column in columns]):
        return weights.new_zeros(*weights.shape, 0)
    return (torch.cat(ends, 2) - gradient(-1)) / _STRIDE
