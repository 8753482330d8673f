"""From one solve by neighbours to a basis that holds the rows, and draws of its weights."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ...gaussian.neighbours import JITTER, NeighbourConditional
from ...gaussian.solver import Marginals
from ...latent.marginal import Solution
from ...latent.model import LatentModel
from ...latent.residual import RoughBlock
from ...latent.terms import Terms
from ...network.chosen import Chosen, ChosenBasis, State
from ...network.local import PRIOR_WIDTH, LocalBlock
from ...program.replay import join_draws
from .. import budget
from .anchors import terms_on
from .plug_in import PlugIn

NEIGHBOURS, _NEIGHBOURS_OTHERWISE, _PROBES = (64, 128, 256), 96, 100
# In posterior sds, as a root mean square: what twice as many neighbours should change, and may.
_NEGLIGIBLE, _TOLERABLE = 0.03, 0.07
_DRAWS_TO_SCORE, _STRIDE = 256, 1e-4


@dataclass(frozen=True)
class LocalSolution:
    """One solve, as a basis and draws. The entries ``columns`` of theta move the predictors."""

    rough: RoughBlock
    terms: Terms
    anchored: dict[str, Chosen]
    solution: Solution
    columns: Sequence[int]

    @property
    def theta(self) -> Tensor:
        return self.solution.point.theta[0]

    @cached_property
    def bases(self) -> dict[str, Chosen]:
        return self._with(self._state, self.neighbours or _NEIGHBOURS_OTHERWISE)

    @cached_property
    @torch.no_grad()
    def neighbours(self) -> int | None:
        """The fewest that give the model's own posterior at rows that are left out, if any do."""
        rows, layer = self._state["rows"], self.rough.layer
        is_probed = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))
        is_probed = is_probed < min(_PROBES, len(rows) // 4)
        bases = self._with({k: v[~is_probed] for k, v in self._state.items()}, 0)
        architecture = self.terms.model.joint.layers[layer].network.architecture
        block = cast(LocalBlock, ChosenBasis(architecture, bases[layer]).parts[self.rough.block])
        start = self.rough.columns(self.terms).start
        spread = self._conditional.spread.T
        weights = torch.cat([self._plug_in.mean, self._plug_in.mean + spread])
        weights = self._widened(weights, weights.new_zeros(len(weights), len(self.columns)))
        weights = weights[:, start : start + block.size - PRIOR_WIDTH]

        @cache
        def moments(count: int) -> tuple[Tensor, Tensor]:
            features = block.among(rows[is_probed], count)
            values = features[:, : len(weights.T)] @ weights.T
            others = torch.cat([values[:, 1:] - values[:, :1], features[:, len(weights.T) :]], 1)
            return values[:, 0], others.norm(dim=1)

        for count in NEIGHBOURS:
            (mean, _), (better, sd) = moments(count), moments(2 * count)
            if (error := ((mean - better) / sd).square().mean().sqrt()) < _NEGLIGIBLE:
                return count
            if error > _TOLERABLE * NEIGHBOURS[-1] / count:  # It falls no faster than that.
                return None
        return count

    def draw(self, thetas: Tensor) -> dict[str, Tensor]:
        """The latents, with a draw of the weights for each of ``thetas``."""
        terms = terms_on(self.terms.model, self.bases)
        parts = thetas.split(2 * budget.BATCH // terms.size + 1)
        drawn = (terms.sites(some, self.weights(some)[:, None]) for some in parts)
        return join_draws(drawn, len(thetas))

    def weights(self, thetas: Tensor) -> Tensor:
        """A draw for each of ``thetas``, on the ``bases``."""
        return self._widened(*self._plug_in.weights(thetas))

    @torch.no_grad()
    def marginals(self, model: LatentModel) -> Marginals:
        """The predictors of other rows."""
        theta = self.solution.point.theta
        weights = self.weights(theta.repeat(_DRAWS_TO_SCORE, 1))
        design = terms_on(model, self.bases).design(model.at(theta))
        draws = design.times(weights.T[None])
        steps = draws - (mean := draws.mean(-1, True))
        return Marginals(design.offset + mean[..., 0], steps @ steps.mT / _DRAWS_TO_SCORE)

    def _widened(self, weights: Tensor, steps: Tensor) -> Tensor:
        """With those that a local block has beyond its anchors'."""
        own = self.rough.columns(self.terms)
        before, after = weights[:, : own.start], weights[:, own.stop :]
        white = weights.new_empty(len(weights), PRIOR_WIDTH).normal_()
        added = before, after, steps, torch.ones_like(white[:, :1]), white
        return torch.cat([weights[:, : own.stop], *added, after], 1)

    def _with(self, state: State, neighbours: int) -> dict[str, Chosen]:
        chosen, block = self.anchored[self.rough.layer], self.rough.block
        states = list(chosen.states)
        states[block] = {**states[block], **state, "neighbours": torch.tensor(neighbours)}
        return self.anchored | {self.rough.layer: Chosen(states, chosen.held)}

    @property
    def _conditional(self) -> NeighbourConditional:
        return cast(NeighbourConditional, self.solution.conditional)

    @cached_property
    @torch.no_grad()
    def _slopes(self) -> tuple[Tensor, Tensor]:
        """By the ``columns``: of the predictors, and of the gradient by the weights at those."""
        conditional, point, terms = self._conditional, self.solution.point, self.terms
        gradient, weights = conditional.pseudo.gradient(conditional.mean), conditional.weights[None]
        residual = conditional.mean - conditional.solver.design.predictors(weights)
        coefficients = self.rough.at(point)[2]

        def moved(column: int) -> tuple[Tensor, Tensor]:
            step = _STRIDE * (torch.arange(len(self.theta)) == column)
            design = terms.design(there := terms.model.at(point.theta + step))
            gain = (self.rough.at(there)[2] / coefficients).nan_to_num(1)
            predictors = design.predictors(weights) + gain[:, None] * residual
            return predictors[0, ..., None], design.transposed(gradient[..., None])[0]

        if not self.columns:
            return residual.new_zeros(*terms.model.shape, 0), residual.new_zeros(terms.size, 0)
        ends = (torch.cat(part, -1) for part in zip(*map(moved, [-1, *self.columns]), strict=True))
        first, second = ((one[..., 1:] - one[..., :1]) / _STRIDE for one in ends)
        return first, second

    @cached_property
    def _plug_in(self) -> PlugIn:
        conditional, (predictors, gradient) = self._conditional, self._slopes
        pulls = (conditional.pseudo.precision[0] @ predictors).flatten(0, 1)
        white = conditional.loadings.flatten(0, 1).T @ pulls
        gram, shift = conditional.gram[:, :-1].tensor_split([-1], 2)
        cross = gradient - conditional.factor.shared_root @ white
        return PlugIn(self.terms, self.theta, gram, shift, cross, self.columns)

    @cached_property
    @torch.no_grad()
    def _state(self) -> dict[str, Tensor]:
        """Rows that share an input are one observation of the block. Masked ones are none."""
        rows, own = self._conditional.rows, self.rough.columns(self.terms)
        kernel, x, coefficients = self.rough.at(self.solution.point)
        slopes = ((rows.scale[:, None] * rows.mix)[..., None] * self._slopes[0]).sum(1)
        parts = rows.matrix[:, : own.start], rows.matrix[:, own.stop :], slopes, rows.target
        gain = (rows.scale * coefficients * rows.is_informative)[:, None]
        unique, places = np.unique(x.cpu().numpy(), axis=0, return_inverse=True)
        terms = gain * torch.column_stack([*parts, gain])
        sums = terms.new_zeros(len(unique), terms.shape[1])
        sums.index_add_(0, torch.from_numpy(places).flatten().to(x.device), terms)
        sums, distinct = (one[sums[:, -1] > 0] for one in (sums, torch.from_numpy(unique).to(x)))
        means, like = sums[:, :-1] / sums[:, -1:], self.terms.model.calls[self.rough.source].event.x
        state = {
            "others": means[:, :-1].to(like),
            "targets": means[:, -1],
            "noise": 1 / sums[:, -1] + JITTER * kernel.variance(distinct),
        }
        return {"rows": distinct, **{name: one.cpu().contiguous() for name, one in state.items()}}
