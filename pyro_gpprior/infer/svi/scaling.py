"""How nested inference goes on from its first search, by the rows and a function's roughness."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from torch import Tensor

from ...gaussian.cells import FEW_DIMENSIONS, dimension
from ...latent.marginal import Solution
from ...latent.model import LatentModel
from .. import budget
from ..learned.held_out import HeldOut
from ..nested import checks, ridges
from ..nested.anchors import Anchors, copies, most_anchors, terms_on
from ..nested.draws import Drawing, Draws
from ..nested.grouped import grouped_inputs, many_groups
from ..nested.local import Local, reach_for
from ..nested.mode import Mode, wants_only_predictions
from ..nested.plug_in import PlugIn, moving_columns
from ..nested.scoring import can_be_scored, exact_mode
from ..nested.solvers import Costed
from .problem import Problem

_ANCHORS_TO_CHECK = 256
# With fewer, a learned layer takes the effects' errors for noise, or for the function's detail.
_ROWS_A_LEVEL = 10
_MANY_LEVELS = "its effects have {:,} levels of few rows, where a rough function allows {:,}"
_ON_A_SAMPLE = (
    "The hyperparameters were fitted on {:,} of the rows, so their intervals are wider than all "
    "the rows would make them."
)
_DUAL = (
    "The function has too many dimensions for its neighbours. Its mean is the exact GP's, but its "
    "sd can be off by a tenth or so."
)
_SECOND = "Neighbours serve one rough layer, so {!r} has few anchors, and its detail is not fitted."
_FEW_NEIGHBOURS = (
    "The function has too many dimensions for its neighbours, so its mean can be off the exact "
    "GP's by a tenth of an sd or more. Check its intervals on held-out rows."
)


@dataclass
class Scaling:
    """``model`` is the problem's. It makes ``count`` draws.

    ``rows_searched`` and the neighbours' ``reach``, if any, are what the search ended with.
    """

    problem: Problem
    model: LatentModel
    count: int
    rows_searched: int = 0
    reach: int = 0

    @cached_property
    def whole(self) -> LatentModel:
        rows = self.problem.rows
        return self.model.on(rows.sample(rows.total)) if self.problem.is_large else self.model

    def climb(self, mode: Mode) -> Mode:
        """By neighbours, in larger cells, or on as many rows as few anchors leave room for."""
        problem = self.problem
        if (local := self.local(mode)) and (found := self._if_enough(mode, local)):
            return found
        if not problem.is_large:
            is_split = not mode.objective.is_whole and mode.model.shape[0] > budget.LARGEST_CELL
            is_scored = is_split and self._scored(mode)
            if mode.model.shape[0] <= budget.EXACT_ROWS and not is_scored:
                mode.refine(measures=True)
            return mode
        if not self.are_used(anchors := self.anchors(mode)):
            return mode
        rows, work = len(mode.model.data.inputs), Costed.in_weight_space(mode.terms(anchors)).work
        if (count := int(rows * budget.SEARCH_ON_MORE_ROWS / work)) <= rows:
            mode.refine()
            return mode
        is_all = count >= problem.rows.total
        more = self.whole if is_all else self.model.on(problem.rows.sample(count))
        return mode.on_more_rows(Costed.in_weight_space(terms_on(more, anchors.bases())), anchors)

    def local(self, mode: Mode) -> Local | None:
        if mode.shapes_inputs and self.problem.rows.total <= budget.ROWS_FOR_A_DESIGN:
            return None
        return Local.find(mode, self.problem.repeats, self.problem.rows.ranks)

    def anchors(self, mode: Mode, thetas: Iterable[Tensor] = ()) -> Anchors:
        """For all of many rows."""
        repeats = self.problem.repeats
        work = budget.FACTORISED_SOLVE if mode.model.is_factorised else budget.SOLVE_ON_MANY_ROWS
        most = most_anchors(mode.model, work / repeats)
        most = min(most, budget.ANCHORS_ON_MANY_ROWS // copies(mode.model))
        anchors = mode.anchors(most, thetas, repeats, every=self._grouped_inputs)
        return self.problem.rows.ranks.gather(anchors)[0]

    def are_used(self, anchors: Anchors) -> bool:
        """A learned layer fits one function, not one a group."""
        return anchors.are_enough or any(call.event.groups for call in self.model.calls)

    def swept(self, mode: Mode, anchors: Anchors) -> Draws:
        widened = partial(self.anchors, mode)
        draws = Drawing(mode, self.count).swept(anchors, self.problem.rows, widened)
        return self._with_caveats(draws)

    def by_neighbours(self, mode: Mode, local: Local) -> Draws:
        """From one solve at the mode. Without a ``reach``, they first finish the search."""
        earlier = None
        if not self.reach:
            searched = local.climb(mode, self._patches(mode, local))
            self.rows_searched = len(searched.model.data.inputs)
            self._scored(searched)
            mode, earlier = Mode.at(self.model, searched.search), searched.here
        drawing, local = Drawing(mode, self.count), replace(local, reach=self.reach or 1)
        given = mode.objective.tuned(mode.here), moving_columns(mode), earlier
        found = local.solved(self.whole, mode.theta, drawing.held(local.anchors), *given)
        if not found.neighbours and self.whole.shape[0] <= budget.EXACT_ROWS:
            return drawing.draws()
        if not found.neighbours and found.can_be_dual:  # Anchors must then give more of the spread.
            found = local.solved(self.whole, mode.theta, drawing.held(local.ample), *given)
        draws, conditional = drawing.of(found, found.bases), found.solution.conditional
        if not found.solution.is_settled:
            return replace(draws, doubt=checks.UNSETTLED)
        if drawing.is_checked and not local.is_loose:
            draws = replace(
                draws, doubt=draws.doubt or _doubt(mode, found.objective, found.solution)
            )
        if drawing.is_checked and (
            added := [*filter(found.rough.is_added_to, local.anchors.lacking)]
        ):
            draws = replace(draws, doubt=checks.too_rough(added))
        if self.problem.is_large or not found.neighbours:
            caveats = [] if found.neighbours else [_DUAL if found.is_dual else _FEW_NEIGHBOURS]
            return self._with_caveats(draws, *caveats, *map(_SECOND.format, local.anchors.lacking))
        cavity = conditional.pseudo.cavity(conditional.marginals)
        return replace(draws, faults=checks.about_calibration(self.whole, mode.theta, cavity))

    def doubt(self, mode: Mode) -> str | None:
        """Of a fit that no solve settles closely enough to check, from the search's rows."""
        if not Drawing(mode, 0).is_checked:
            return None
        levels = sum(one.numel() for one in self.model.joint.no_effects().values())
        if levels > max(budget.WEIGHTS_BY_NEIGHBOURS, self.problem.rows.total / _ROWS_A_LEVEL):
            return _MANY_LEVELS.format(levels, budget.WEIGHTS_BY_NEIGHBOURS)
        if mode.model.is_log_concave:
            return None
        own = mode.in_weights(mode.terms(mode.anchors(_ANCHORS_TO_CHECK // copies(mode.model))))
        return _doubt(mode, own.objective, own.here) if own else None

    def as_written(self, mode: Mode) -> PlugIn | None:
        """The weights' Gaussian beside neighbours, on as many rows as a contest can have."""
        count = min((rows := self.problem.rows).total, budget.ROWS_FOR_A_CONTEST)
        if not (local := Local.find(mode, count / len(mode.model.data.inputs), rows.ranks)):
            return None
        has_room = count * local.ample.count <= budget.DENSE_ENTRIES
        bases = Drawing(mode, 0).held(local.ample if has_room else local.anchors)
        model, local = self.model.on(rows.sample(count)), replace(local, is_loose=True)
        return local.solved(model, mode.theta, bases, mode.objective).plug_in

    def coordinates(self, mode: Mode, local: Local) -> Tensor:
        """Of this rank's own rows."""
        data = self.problem.rows.data
        return local.coordinates(
            self.model.on(data) if local.ranks.count > 1 else self.whole, mode.theta
        )

    def log_densities(self, local: Local, held_out: HeldOut) -> list[float]:
        """That of each part of the held-out rows, from their neighbours among the others."""
        mode, rows = held_out.mode, held_out.training
        model, bases = self.model.on(rows.sample(rows.total)), Drawing(mode, 0).held(local.anchors)
        found = local.solved(model, mode.theta, bases, mode.objective)
        found = replace(found, is_hasty=True)
        scores = [
            one.refit(mode.theta, found.marginals(one.model)).log_density for one in held_out.parts
        ]
        return rows.ranks.gather(scores)[0]

    @cached_property
    def _grouped_inputs(self) -> dict[str, Tensor]:
        joint, rows = self.model.joint, self.problem.rows
        if not many_groups(self.model) or rows.total > 2 * budget.GROUPED_WEIGHTS:
            return {}
        return grouped_inputs(self.model, joint.calls(joint.start, rows.sample(rows.total)))

    def _if_enough(self, mode: Mode, local: Local) -> Mode | None:
        """The mode by neighbours, if they give the model's own posterior and need no contest."""
        z = local.on(mode.model).coordinates(mode.theta)
        if local.anchors.lacking or (self.problem.is_large and dimension(z) > FEW_DIMENSIONS):
            return None
        models, bases = self._patches(mode, local), Drawing(mode, 0).held(local.anchors)
        found = local.solved(models[0], mode.theta, bases, mode.objective)
        if not (count := found.solution.is_settled and found.neighbours):
            return None
        self.reach = reach_for(count)
        mode = replace(local, reach=self.reach).climb(mode, models)
        if self.reach > 1 or not local.anchors.are_enough:
            self._scored(mode)
        return mode

    def _scored(self, mode: Mode) -> bool:
        """Whether the exact GP has finished its search."""
        model, rows = self.model, self.problem.rows
        size = model.shape[0] * self.problem.repeats
        if wants_only_predictions(model) or not can_be_scored(model, size):
            return False
        if found := rows.ranks.gather(exact_mode(mode.search, self.whole))[0]:
            mode.search.move(*found)
            self.rows_searched = rows.total
        return bool(found)

    def _patches(self, mode: Mode, local: Local) -> list[LatentModel]:
        is_large, keys = self.problem.is_large, self.problem.rows.keys
        return local.patches(mode, self.whole, keys) if is_large else [self.model]

    def _with_caveats(self, draws: Draws, *caveats: str) -> Draws:
        rows = self.rows_searched or len(self.model.data.inputs)
        if rows < self.problem.rows.total and self.model.joint.latents.size:
            caveats += (_ON_A_SAMPLE.format(rows),)
        return replace(draws, caveats=[*draws.caveats, *caveats])


def _doubt(mode: Mode, objective: Costed, here: Solution) -> str | None:
    """One Gaussian can follow neither several modes of the latents nor a curved ridge."""
    if checks.has_rival_peaks(objective.marginal, here):
        return checks.PEAKS
    is_bent = any(ridges.ridges(mode, objective, here)) or ridges.slides(mode, objective, here)
    return ridges.TOO_COSTLY if is_bent else None
