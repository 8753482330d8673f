"""The fit of a rough function on many rows, by a few anchors plus each row's neighbours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ...gaussian.cells import boxes, cell_size, dimension
from ...gaussian.neighbours import NeighbourConditional
from ...gaussian.solver import Marginals
from ...latent.marginal import Solution
from ...latent.model import LatentModel
from ...latent.residual import RoughBlock
from ...latent.terms import Terms
from ...network.anchors import AnchoredBlock
from ...network.chosen import Chosen, ChosenBasis, State
from ...network.local import PRIOR_WIDTH, LocalBlock
from ...program.arguments import Key
from ...program.replay import join_draws
from .. import budget
from .anchors import Anchors, terms_on
from .mode import Mode, NoDensity
from .plug_in import PlugIn
from .solvers import Costed

# With more, a block is rough. It then keeps few, if those explain this share of its variance.
_MOST_ANCHORS, _FEW_ANCHORS, _WORTH_KEEPING = 512, 128, 0.1
_NEIGHBOURS, _NEIGHBOURS_OTHERWISE, _PROBES = (64, 128, 256), 96, 100
# In posterior sds, as a root mean square: what twice as many neighbours should change, and may.
_NEGLIGIBLE, _TOLERABLE = 0.03, 0.07
_CELLS_A_PATCH, _USUAL_STEPS, _DRAWS_TO_SCORE = 8, 5, 256
_STRIDE = 1e-4


def reach_for(neighbours: int | Tensor) -> int:
    """Where a prediction needs many neighbours, each row says little, so a solve does too."""
    return 1 if neighbours <= _NEIGHBOURS[0] else 2


@dataclass(frozen=True)
class Local:
    """The ``anchors`` are enough for every block but the ``block`` of this ``layer``."""

    layer: str
    block: int
    anchors: Anchors
    reach: int = 1

    @classmethod
    def find(cls, mode: Mode, repeats: float) -> "Local | None":
        """If just one block is rough. Each of the mode's rows stands for ``repeats``."""
        model, rows = mode.model, mode.model.shape[0] * repeats
        if rows <= budget.ROWS_FOR_NEIGHBOURS or any(call.event.groups for call in model.calls):
            return None
        anchors = mode.anchors(most := min(_MOST_ANCHORS, model.shape[0] // 2), (), repeats)
        pairs = [
            (k, i)
            for k, own in anchors.rows.items()
            for i, z in enumerate(own)
            if z[most - 1 :].numel()
        ]
        if anchors.are_enough or len(pairs) != 1 or not (rough := RoughBlock.of(model, *pairs[0])):
            return None
        (layer, block), (kernel, x, _) = pairs[0], rough.at(mode.here.point)
        own, count = list(anchors.rows[layer]), min(_FEW_ANCHORS, int(budget.CHUNK / rows) + 1)
        features = AnchoredBlock(kernel.block, own[block][:count]).features(x, kernel.setting)
        is_useful = features.square().sum() > _WORTH_KEEPING * kernel.variance(x).sum()
        own[block] = own[block][: count if is_useful else 1]
        found = cls(layer, block, Anchors({**anchors.rows, layer: own}))
        entries = rows * model.shape[1] * mode.terms(found.anchors).size
        return found if entries <= budget.DENSE_ENTRIES else None

    @classmethod
    def of(cls, bases: Mapping[str, Chosen]) -> "tuple[Local, dict[str, Chosen]] | None":
        """That of a finished fit, if it had neighbours, and its bases with anchors alone."""
        for layer, chosen in bases.items():
            for block, state in enumerate(states := list(chosen.states)):
                if "neighbours" in state:
                    states[block], reach = (
                        {"anchors": state["anchors"]},
                        reach_for(state["neighbours"]),
                    )
                    others = {name: Chosen(one.states, one.held) for name, one in bases.items()}
                    return cls(layer, block, Anchors(), reach), others | {
                        layer: Chosen(states, chosen.held)
                    }
        return None

    def on(self, model: LatentModel) -> RoughBlock:
        return cast(RoughBlock, RoughBlock.of(model, self.layer, self.block))

    def objective(self, model: LatentModel, theta: Tensor, bases: dict[str, Chosen]) -> Costed:
        rough = self.on(model)
        return Costed.by_neighbours(
            rough, rough.terms(terms_on(model, bases).networks), theta, self.reach
        )

    def patches(self, mode: Mode, whole: LatentModel, keys: Sequence[Key]) -> list[LatentModel]:
        """On a few of the rows that a search can afford, and then on all of those.

        They are patches of neighbours, since single rows would hide the finest detail.
        """
        rough, count, point = self.on(whole), len(whole.data.inputs), whole.at(mode.theta[None])
        work = self.objective(mode.model, mode.theta, self.anchors.bases()).work
        work *= 3 * (len(mode.search.axes) + _USUAL_STEPS) / len(mode.model.data.inputs)
        most = min(max(int(budget.SEARCH_BY_NEIGHBOURS / work), 2 * budget.SAMPLED_ROWS), count)
        z = rough.at(point)[0].coordinates(whole.setting(point, rough.source, 0)[0]).flatten(0, -2)
        members = boxes(z.cpu(), _CELLS_A_PATCH * cell_size(dimension(z)))
        order = torch.randperm(len(members), generator=torch.Generator().manual_seed(0))
        rows = (rows := members[order].flatten())[rows >= 0]
        parts = (
            rows[:size].sort().values for size in (max(most // 8, budget.SAMPLED_ROWS // 2), most)
        )
        return [
            whole.on(whole.data.take(keys, one)) if len(one) < count else whole for one in parts
        ]

    def climb(self, mode: Mode, models: Sequence[LatentModel]) -> Mode:
        """On each in turn. Where its own would cost too much, the last scales the curvature."""
        for model in models:
            objective = self.objective(model, mode.theta, self.anchors.bases())
            is_cheap = 3 * objective.work * len(mode.search.axes) < budget.CURVATURE
            mode = mode.on_more_rows(objective, measures=is_cheap or model is models[0])
        return mode

    def solved(
        self,
        model: LatentModel,
        theta: Tensor,
        bases: dict[str, Chosen],
        near: Costed | None,
        columns: Sequence[int] = (),
    ) -> "LocalSolution":
        """For ``bases`` that hold their hyperparameters, on the quadrature of ``near``."""
        objective = self.objective(model, theta, bases)
        if (solution := (objective.like(near) if near else objective).at(theta)) is None:
            raise NoDensity
        rough = self.on(model)
        return LocalSolution(
            rough, rough.terms(terms_on(model, bases).networks), bases, solution, columns
        )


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

        for count in _NEIGHBOURS:
            (mean, _), (better, sd) = moments(count), moments(2 * count)
            if (error := ((mean - better) / sd).square().mean().sqrt()) < _NEGLIGIBLE:
                return count
            if error > _TOLERABLE * _NEIGHBOURS[-1] / count:  # It falls no faster than that.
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
            there = terms.model.at(
                point.theta + _STRIDE * (torch.arange(point.theta.shape[1]) == column)
            )
            design, gain = (
                terms.design(there),
                (self.rough.at(there)[2] / coefficients).nan_to_num(1),
            )
            predictors = design.predictors(weights) + gain[:, None] * residual
            return predictors[0, ..., None], design.transposed(gradient[..., None])[0]

        if not self.columns:
            return residual.new_zeros(*terms.model.shape, 0), residual.new_zeros(terms.size, 0)
        first, second = (
            torch.cat(ends, -1) for ends in zip(*map(moved, [-1, *self.columns]), strict=True)
        )
        return (first[..., 1:] - first[..., :1]) / _STRIDE, (
            second[:, 1:] - second[:, :1]
        ) / _STRIDE

    @cached_property
    def _plug_in(self) -> PlugIn:
        conditional, (predictors, gradient) = self._conditional, self._slopes
        pulls = (conditional.pseudo.precision[0] @ predictors).flatten(0, 1)
        cross = gradient - conditional.factor.shared_root @ (
            conditional.loadings.flatten(0, 1).T @ pulls
        )
        gram, theta = conditional.gram, self.solution.point.theta[0]
        return PlugIn(self.terms, theta, gram[:, :-1, :-1], gram[:, :-1, -1:], cross, self.columns)

    @cached_property
    @torch.no_grad()
    def _state(self) -> dict[str, Tensor]:
        """Rows that share an input are one observation of the block."""
        rows, own = self._conditional.rows, self.rough.columns(self.terms)
        _, x, coefficients = self.rough.at(self.solution.point)
        slopes = ((rows.scale[:, None] * rows.mix)[..., None] * self._slopes[0]).sum(1)
        parts = rows.matrix[:, : own.start], rows.matrix[:, own.stop :], slopes, rows.target
        gain = (rows.scale * coefficients)[:, None]
        unique, places = np.unique(x.cpu().numpy(), axis=0, return_inverse=True)
        terms = gain * torch.column_stack([*parts, gain])
        sums = terms.new_zeros(len(unique), terms.shape[1])
        sums.index_add_(0, torch.from_numpy(places).flatten().to(x.device), terms)
        sums, distinct = (one[sums[:, -1] > 0] for one in (sums, torch.from_numpy(unique).to(x)))
        means, like = sums[:, :-1] / sums[:, -1:], self.terms.model.calls[self.rough.source].event.x
        state = {
            "others": means[:, :-1].to(like),
            "targets": means[:, -1],
            "noise": 1 / sums[:, -1],
        }
        return {"rows": distinct, **{name: one.cpu().contiguous() for name, one in state.items()}}
