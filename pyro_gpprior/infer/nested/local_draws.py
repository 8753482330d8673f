"""From one solve by neighbours to a basis that holds the rows, and draws of its weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import accumulate
from typing import NamedTuple, cast

import numpy as np
import scipy
import torch
from torch import Tensor
from torch.nn.functional import pad

from ...gaussian.cells import FEW_DIMENSIONS, dimension
from ...gaussian.neighbours import JITTER, NeighbourConditional
from ...gaussian.solver import Marginals, cholesky
from ...latent.exact import MOST_SIGNAL, factored
from ...latent.kernels import kernel_rows
from ...latent.marginal import Solution
from ...latent.model import LatentModel
from ...latent.residual import Rough
from ...latent.terms import Terms
from ...network.chosen import Chosen, ChosenBasis, State
from ...network.local import PRIOR_WIDTH, ROW_STATE, LocalBlock
from ...network.network import Network
from .. import budget
from .anchors import terms_on
from .plug_in import PlugIn
from .solvers import Costed
from .swapping import PriorSwap

NEIGHBOURS, _NEIGHBOURS_OTHERWISE, _PROBES = (64, 128, 256), 96, 100
# In posterior sds, as a root mean square: what twice as many neighbours should change, and may.
_NEGLIGIBLE, _TOLERABLE = 0.03, 0.07
_DRAWS_TO_SCORE, _STRIDE = 256, 1e-4


class _LeftOut(NamedTuple):
    """A function at some rows. ``left`` is the variance that the weights' ``deviations`` leave."""

    mean: Tensor
    deviations: Tensor
    left: Tensor


class _Exact(NamedTuple):
    """As a :class:`Kriging` that is dual takes them, and the weights' Gaussian."""

    dual: Tensor
    narrowing: Tensor
    gram: Tensor
    mean: Tensor


@dataclass(frozen=True)
class LocalSolution:
    """One solve, as a basis and draws. The entries ``columns`` of theta move the predictors."""

    rough: Rough
    terms: Terms
    anchored: dict[str, Chosen]
    objective: Costed
    solution: Solution
    columns: Sequence[int]
    # For a trial, which takes no more than linear time.
    is_hasty: bool = False

    @property
    def theta(self) -> Tensor:
        return self.solution.point.theta[0]

    @cached_property
    def bases(self) -> dict[str, Chosen]:
        state, outputs = self._state(self._exact.dual if self._exact else None)
        state |= {"narrowing": self._exact.narrowing} if self._exact else {}
        count = None if self._exact else self.neighbours
        return self._with(state, outputs, count or _NEIGHBOURS_OTHERWISE)

    @cached_property
    def neighbours(self) -> int | None:
        """The fewest that give the model's own posterior at rows that are left out, if any do."""
        left_out = cache(self._left_out(self._conditional.spread))
        for count in NEIGHBOURS:
            own, better = left_out(count), left_out(2 * count)
            variance = better.deviations.square().sum(1) + better.left
            if (error := ((own.mean - better.mean) ** 2 / variance).mean().sqrt()) < _NEGLIGIBLE:
                return count
            if error > _TOLERABLE * NEIGHBOURS[-1] / count:  # It falls no faster than that.
                return None
        return count

    @property
    def can_be_dual(self) -> bool:
        model = self.terms.model
        is_affordable = model.shape[1] == 1 and model.shape[0] <= budget.ROWS_TO_FACTOR
        is_affordable &= kernel_rows(model, model.joint.wide) is not None
        variance, scale = self._conditional.solver.residual.variance, self._conditional.rows.scale
        return is_affordable and bool(variance * scale.square().max() < MOST_SIGNAL)

    @property
    def is_dual(self) -> bool:
        """Whether the mean comes from all the rows, as neighbours are too few for it."""
        return self._exact is not None

    def weights(self, thetas: Tensor, swap: PriorSwap | None = None) -> Tensor:
        """A draw for each of ``thetas``, on the ``bases``."""
        weights, steps = self.plug_in.weights(thetas, swap), self.plug_in.steps(thetas)
        own = weights - self.plug_in.mean if self.is_dual else weights
        return self._widened(weights, self._fitted(own, steps))

    @torch.no_grad()
    def marginals(self, model: LatentModel) -> Marginals:
        """The predictors of other rows."""
        theta = self.solution.point.theta
        weights = self.weights(theta.repeat(_DRAWS_TO_SCORE, 1))
        design = terms_on(model, self.bases).design(model.at(theta))
        draws = design.times(weights.T[None])
        steps = draws - (mean := draws.mean(-1, True))
        return Marginals(design.offset + mean[..., 0], steps @ steps.mT / _DRAWS_TO_SCORE)

    @cached_property
    def _is_probed(self) -> Tensor:
        """Among the distinct rows."""
        count = len(self._distinct[0])
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
        return order < min(_PROBES, count // 4)

    def _left_out(self, spread: Tensor) -> Callable[[int], "_LeftOut"]:
        """The probed rows from so many neighbours among the others, for the weights' ``spread``."""
        (state, outputs), layer, is_probed = self._state(None), self.rough.layer, self._is_probed
        state |= {k: v[~is_probed] for k, v in state.items() if k in ROW_STATE}
        bases, probes = self._with(state, outputs[~is_probed], 0), self._distinct[0][is_probed, 1:]
        architecture = self.terms.model.joint.layers[layer].network.architecture
        block = ChosenBasis(architecture, bases[layer]).parts[self.rough.blocks[0]]
        weights = self._conditional.weights + pad(spread.T, (0, 0, 1, 0))
        weights = self._fitted(weights, weights.new_zeros(len(weights), len(self.columns)))

        @torch.no_grad()
        def at(count: int) -> _LeftOut:
            values, left = [], []
            for output in outputs[is_probed].unique().tolist():
                x = probes[outputs[is_probed] == output]
                features = cast(LocalBlock, block).outputs[output].among(x, count).sum(0)
                values.append(features[:, :-PRIOR_WIDTH] @ weights[:, output].T)
                left.append(features[:, -PRIOR_WIDTH:].square().sum(1))
            centre, moved = torch.cat(values).tensor_split([1], 1)
            return _LeftOut(centre[:, 0], moved - centre, torch.cat(left))

        return at

    @cached_property
    @torch.no_grad()
    def _exact(self) -> "_Exact | None":
        """The same factor gives the exact variances of some rows that are left out."""
        if not self.can_be_dual or self.is_hasty or self._are_enough():
            return None
        (distinct, places, gain), design = self._distinct, self._conditional.solver.design
        rows = self._conditional.rows
        whole = factored(self.terms.model, self.solution.point, rows.scale)
        dual = whole.deviations(whole.whitened(rows.target[:, None]))
        own = gain * (places[:, None] == self._is_probed.nonzero().flatten().to(places))
        precisions = own.square().sum(0)
        exact = 1 / whole.whitened(own).square().sum(0) - 1 / precisions
        white = whole.whitened(rows.scale[:, None] * design.dense()[0])
        identity = torch.eye(self.terms.size).to(white)
        if not (spread := cholesky(identity - white.T @ white)).isfinite().all():
            return None
        _, deviations, left = self._left_out(spread)(_NEIGHBOURS_OTHERWISE)
        others = design.times((spread * self._is_other[:, None].to(own))[None])[0]
        others = own.T @ rows.of(others) / precisions[:, None]
        exact -= (deviations + others).square().sum(1)
        # The weights have seen every row, so one that is an anchor is not left out.
        is_kept = (left > 0.01 * left.median()) & (exact > 0)
        variance = self.rough.at(self.solution.point)[0].variance(distinct[self._is_probed, 1:])
        local, wanted = ((one / variance)[is_kept].log() for one in (left, exact))
        narrowing = (local @ wanted / (local @ local)).nan_to_num(1).clamp(1, 2)
        mean = design.transposed(rows.by_channel(dual)[None])[..., 0]
        gram = spread.cholesky_inverse() - identity
        return _Exact(dual[:, 0], narrowing.cpu(), gram[None], mean)

    def _are_enough(self) -> bool:
        """Where a prediction needs many, the solve's can be too few to tell the effects from it."""
        if self.neighbours in (None, NEIGHBOURS[0]):
            return self.neighbours is not None
        is_costly = self.terms.model.shape[0] > budget.EXACT_ROWS
        return is_costly and dimension(self.rough.coordinates(self.theta)) <= FEW_DIMENSIONS

    def _fitted(self, weights: Tensor, steps: Tensor) -> Tensor:
        """``(draws, outputs, size)``: the weights of each output's kriging, but for its prior's."""
        own = weights[:, self.rough.columns(self.terms)]
        shared = torch.cat([weights[:, self._others], steps, torch.ones_like(own[:, 0, :1])], 1)
        parts = weights[:, None, self._levels[0]], own, shared[:, None]
        return torch.cat([part.expand(*own.shape[:2], -1) for part in parts], 2)

    def _widened(self, weights: Tensor, fitted: Tensor) -> Tensor:
        """With those of local blocks in place of their anchors'."""
        terms, layer = self.terms, self.rough.layer
        white = weights.new_empty(*fitted.shape[:2], PRIOR_WIDTH).normal_()
        local = torch.cat([fitted, white], 2).mT.diag_embed().movedim(1, -1).flatten(2)
        own, widths = terms.own(weights, layer), cast(Network, terms.networks[layer]).widths
        parts = own.unflatten(1, terms.shapes[layer]).tensor_split([*accumulate(widths)], 2)
        joined = torch.cat([local if i in self.rough.blocks else v for i, v in enumerate(parts)], 2)
        before, after = weights[:, : terms.starts[layer]], weights[:, terms.starts[layer] :]
        return torch.cat([before, joined.flatten(1), after[:, own.shape[1] :]], 1)

    def _with(self, state: State, outputs: Tensor, neighbours: int) -> dict[str, Chosen]:
        chosen, blocks = self.anchored[self.rough.layer], self.rough.blocks
        states = [dict(one) for one in chosen.states]
        for block in blocks:
            states[block]["neighbours"] = torch.tensor(neighbours)
        if self.terms.model.calls[self.rough.source].event.groups:
            state = {**state, "is_grouped": torch.tensor(True)}
        sizes = outputs.bincount(minlength=self.terms.shapes[self.rough.layer][0])
        states[blocks[0]] |= {**state, "outputs": sizes}
        return self.anchored | {self.rough.layer: Chosen(states, chosen.held)}

    @cached_property
    def _is_other(self) -> Tensor:
        return ~torch.isin(torch.arange(self.terms.size), self.rough.columns(self.terms))

    @cached_property
    def _others(self) -> Tensor:
        """The dense columns, but for the rough blocks' own."""
        columns = self._conditional.solver.split.columns.cpu()
        return columns[self._is_other[columns]]

    @cached_property
    def _levels(self) -> tuple[Tensor, Tensor]:
        """The weights that rows have entries for, and each entry's place among them."""
        return self._conditional.solver.split.index.unique(return_inverse=True)

    @property
    def _conditional(self) -> NeighbourConditional:
        return cast(NeighbourConditional, self.solution.conditional.inner)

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
    @torch.no_grad()
    def plug_in(self) -> PlugIn:
        conditional, (predictors, gradient) = self._conditional, self._slopes
        if self.columns:
            gradient = gradient - conditional.pulled(conditional.pseudo.precision[0] @ predictors)
        found = PlugIn(
            self.terms, self.theta, *conditional.statistics, gradient[None], self.columns
        )
        if self._exact is None:
            return found
        cross = found.sensitivity + self._exact.gram @ found.sensitivity
        return replace(found, gram=self._exact.gram, cross=cross, centre=self._exact.mean)

    @cached_property
    @torch.no_grad()
    def _distinct(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each output and input that is observed, each row's place among those, and its gain.

        Repeated rows are one observation, and masked ones are none.
        """
        rows, (_, x, coefficients) = self._conditional.rows, self.rough.at(self.solution.point)
        gain = rows.scale * coefficients * rows.is_informative
        labelled = torch.column_stack([self.rough.outputs, x])[gain != 0].cpu().numpy()
        unique, inverse = map(torch.from_numpy, np.unique(labelled, axis=0, return_inverse=True))
        places = torch.zeros_like(self.rough.outputs)
        places[gain != 0] = inverse.flatten().to(places)
        return unique.to(x), places, gain[:, None]

    @torch.no_grad()
    def _state(self, dual: Tensor | None) -> tuple[dict[str, Tensor], Tensor]:
        """With each distinct row's output."""
        rows, (distinct, places, gain) = self._conditional.rows, self._distinct
        kernel = self.rough.at(self.solution.point)[0]
        others = rows.matrix[:, self._is_other[self._conditional.solver.split.columns.cpu()]]
        parts = others, rows.of(self._slopes[0]), rows.target if dual is None else dual
        terms = gain * torch.column_stack([*parts, gain])
        sums = terms.new_zeros(len(distinct), terms.shape[1]).index_add_(0, places, terms)
        means, like = sums[:, :-1] / sums[:, -1:], self.terms.model.calls[self.rough.source].event.x
        outputs, distinct = distinct[:, 0].long(), distinct[:, 1:].contiguous()
        state = {
            "others": means[:, :-1].to(like),
            "targets": means[:, -1] if dual is None else sums[:, -2],
            "noise": 1 / sums[:, -1] + JITTER * kernel.variance(distinct),
        }
        if count := len(self._levels[0]):
            entries = gain * rows.entries / sums[places, -1:]
            state |= _compressed(places, self._levels[1], entries.to(like), (len(sums), count))
        state = {name: one.cpu().contiguous() for name, one in state.items()}
        return {"rows": distinct, **state}, outputs.cpu()


def _compressed(rows: Tensor, levels: Tensor, entries: Tensor, shape: tuple[int, int]) -> State:
    """The sums of the ``entries``, as a :class:`Kriging` holds a sparse matrix."""
    values, *places = (
        one.flatten().cpu().numpy() for one in (entries, rows[:, None].expand_as(levels), levels)
    )
    matrix = scipy.sparse.csr_array((values, places), shape)
    edges, levels = (torch.from_numpy(one).long() for one in (matrix.indptr, matrix.indices))
    return {
        "spans": edges.unfold(0, 2, 1),
        "levels": levels,
        "entries": torch.from_numpy(matrix.data),
        "level_count": torch.tensor(shape[1]),
    }
