"""The hyperparameters' mode, or type-II MAP estimate, on the cheapest solver that is adequate.

A smooth function takes a few anchors from the start. A rough one takes small cells of rows first,
and then anchors or large cells.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.distributions import Categorical, Multinomial, OneHotCategorical
from torch.utils._pytree import tree_leaves
from tqdm.auto import tqdm

from ...gaussian.weights import check_signal
from ...latent import rules
from ...latent.joint import FEW_VALUES, MOST_HYPERPARAMETERS, Unsuited, base_distribution
from ...latent.marginal import Solution, Start
from ...latent.model import LatentModel
from ...latent.structure import X
from ...latent.terms import Terms
from ...nn.tags import AT_MODE, Role, role_of
from ...program.sites import is_observation
from .. import budget
from . import starts
from .anchors import Anchors, Demand, copies, demands, most_anchors, terms_on
from .grouped import grouped_inputs
from .optimise import Search
from .solvers import Costed

MOST_STEPS, _MOST_STEPS_TO_REFINE, _MOST_ROUNDS = 150, 25, 4
# Anchors for a climb are enough for rows this many times as precise, so that they last.
_FORESIGHT = 8.0
# In nats, where a step is costly. The mode is then a third of an sd away at most.
_WORTH_A_STEP, _FEW_AXES = 0.05, 5
_CLASSES = Categorical, Multinomial, OneHotCategorical


class NoDensity(Unsuited):
    def __init__(self) -> None:
        super().__init__("its density is zero or NaN where the search starts")


@dataclass
class Mode:
    """``here`` is the ``objective``'s solution at ``search.theta``, on the anchors ``used``."""

    model: LatentModel
    search: Search
    objective: Costed
    here: Solution
    used: Anchors | None = None

    @classmethod
    def start(cls, model: LatentModel, bar: tqdm, is_free: Tensor | bool = True) -> "Mode":
        """At the best of several starts."""
        periods, joint = starts.periods(model), model.joint
        search = new_search(model, joint.start, bar, is_free)
        scales = starts.lengthscales(model, periods)
        trials = starts.with_shorter(joint.start, scales)
        fitting = starts.in_the_inputs_units(model, periods)
        objective, used = first_objective(model, trials[:1], prefers_cells=bool(periods))
        is_cheap, near, best = used is not None, objective.at(joint.start), -math.inf
        for index, trial in enumerate(trials):
            own = _on_few_anchors(model, trial[None]) if is_cheap and index else (objective, used)
            own = (own[0].tuned(near), own[1]) if near else own
            if (value := float(own[0].values(trial[None], near))) > best:
                best, search.theta, (objective, used) = value, trial, own
        if fitting is not None:
            others = starts.with_shorter(fitting, scales)
            objective, used = first_objective(
                model, torch.cat([others, search.theta[None]]), prefers_cells=not is_cheap
            )
            search.higher_hill(objective, others)
        for column in periods:
            search.best_of(
                objective, starts.scan(model, search.theta, column), objective.at(search.theta)
            )
        if used and (fitting is not None or not used.are_enough):
            objective, used = first_objective(model, search.theta[None])
        near = objective.at(search.theta, near) or objective.at(search.theta)
        if not near or (here := objective.at(search.theta, near, with_gradient=True)) is None:
            objective.marginal(search.theta[None])  # Raises, if the cause is an error.
            if model.is_conjugate:  # For a signal of order one.
                check_signal(
                    rules.conjugate(model, model.at(search.theta[None]))[0].precision.sum()
                )
            raise NoDensity
        return cls(model, search, objective.tuned(here), here, used)

    @classmethod
    def at(cls, model: LatentModel, search: Search, *, with_gradient: bool = False) -> "Mode":
        """From a finished search's result alone, so that a resumed fit goes on as the first did."""
        objective, used = first_objective(model, search.theta[None])
        if (here := objective.at(search.theta, with_gradient=with_gradient)) is None:
            raise NoDensity
        return cls(model, search, objective, here, used)

    @property
    def theta(self) -> Tensor:
        return self.search.theta

    def climb(self) -> None:
        """Find the mode, and the curvature there, in small cells if anchors will not do."""
        search = self.search
        self.here = search.settle(self.objective, self.here, MOST_STEPS)
        if self.used is None and self.objective.is_whole:
            return
        first = self.objective
        if (
            not self._in_weight_space()
            and self.used
            and self._go_on(self._in_cells(budget.FIRST_CELL))
        ):
            self.here = search.settle(first := self.objective, self.here, MOST_STEPS)
        if self.objective.marginal.solver is not first.marginal.solver:
            self._measure()

    def refine(self, *, measures: bool = False) -> None:
        """Finish a climb in small cells, in large ones."""
        if not self.objective.is_whole and self._go_on(self._in_cells(budget.LARGEST_CELL)):
            self.here = self.search.climb(self.objective, self.here, _MOST_STEPS_TO_REFINE)
            if measures:
                self._measure()

    def on_more_rows(
        self, objective: Costed, anchors: Anchors | None = None, start: Start = None
    ) -> "Mode":
        """With few anchors, or with neighbours, the search can go on with far more rows."""
        model, search = objective.marginal.model, self.search
        objective = objective.like(self.objective)
        if (here := objective.at(self.theta, start, with_gradient=True)) is None:
            return self
        mode = Mode(model, search, objective := objective.tuned(here), here, anchors)
        # More rows of a smooth function say little more of its kernel.
        search.rescale((self.model.shape[0] / model.shape[0]) ** (0.5 if anchors else 1))
        mode.here = here = search.climb(objective, here, _MOST_STEPS_TO_REFINE, _WORTH_A_STEP)
        # With many axes, the climb's own steps have mended the curvature for less.
        work = 12 * objective.work * len(search.axes)
        is_wanted = not (objective.error and (model.is_factorised or wants_only_predictions(model)))
        if is_wanted and (len(search.axes) <= _FEW_AXES or work < budget.CURVATURE):
            search.measure(objective, mode.here, is_wanted=True)
        if search.promise(mode.here) > _WORTH_A_STEP:
            mode.here = search.climb(objective, mode.here, _MOST_STEPS_TO_REFINE, _WORTH_A_STEP)
        return mode

    def anchors(
        self,
        most: int,
        thetas: Iterable[Tensor] = (),
        repeats: float = 1.0,
        start: Anchors | None = None,
        every: Mapping[str, Tensor] | None = None,
    ) -> Anchors:
        """Enough at the mode, as those of ``start`` are, and at some other values too.

        Where a row stands for several, groups have their own anchors only given ``every`` input.
        """
        every = self._every if every is None and repeats == 1 else every or {}
        anchors = start or Anchors().extended(self._demands(self.theta, every), most, repeats)
        for theta in thetas if self.model.joint.wide else ():
            with suppress(ValueError, RuntimeError):  # The model refuses a value this far out.
                more = anchors.extended(self._demands(theta, every), most, repeats)
                anchors = replace(anchors, rows=more.rows)
        return anchors

    def wider_anchors(
        self, start: Anchors, most: int, trials: Callable[[float], Tensor]
    ) -> Anchors:
        """For some ``trials`` too, which take a share of their usual spread."""
        for _ in range(_MOST_ROUNDS):
            found = wider = self.anchors(most, trials(1.0), start=start)
            # Where rows move off the anchors, only values that were not tried show their excess.
            for theta in trials(0.6) if self.shapes_inputs else ():
                with suppress(ValueError, RuntimeError):
                    found = found.extended(self._demands(theta, self._every), 0)
            if wider.count == start.count or not (found.lacking and self.shapes_inputs):
                break
            start = wider
        return found

    def terms(self, anchors: Anchors) -> Terms:
        return terms_on(self.model, anchors.bases())

    def in_weights(self, terms: Terms, *, with_gradient: bool = False) -> "Mode | None":
        """Solved anew in weight space."""
        objective = Costed.in_weight_space(terms)
        if (here := objective.at(self.theta, self.here, with_gradient=with_gradient)) is None:
            return None
        return Mode(self.model, self.search, objective.tuned(here), here, self.used)

    def moving_features(self, *, but_wide: bool = False) -> Tensor:
        """Which entries of theta change a layer's features. A wide basis can hold its own."""
        is_held = [but_wide and call.layer in self.model.joint.wide for call in self.model.calls]
        return self.model.moving(
            self.theta,
            lambda point: tree_leaves(
                [one[X] if held else one for one, held in zip(point.inputs, is_held, strict=True)]
            ),
        )

    @cached_property
    def shapes_inputs(self) -> bool:
        """Whether a latent moves a layer's inputs, which no one solve can follow."""
        is_moving = self.model.moving(self.theta, lambda point: [one[X] for one in point.inputs])
        return bool(is_moving[: self.model.joint.latents.size].any())

    def moving_design(self) -> tuple[Tensor, Tensor]:
        """Which entries of theta change the predictors' offset, and which their coefficients."""
        moving = self.model.moving
        return moving(self.theta, lambda p: [p.offset]), moving(
            self.theta, lambda p: p.coefficients
        )

    def _measure(self) -> None:
        if 3 * self.objective.work * len(self.search.axes) < budget.CURVATURE:
            self.search.measure(self.objective, self.here)

    def _in_weight_space(self) -> bool:
        """Whether it reached the mode on enough anchors, or on the most if cells cannot serve."""
        cells = self._in_cells(budget.LARGEST_CELL)
        most = most_anchors(
            self.model, min(budget.SEARCH_STEP, cells.work / 3 if cells else math.inf)
        )
        for _ in range(_MOST_ROUNDS):
            if self.used:
                missing = self.used.extended(self._demands(self.theta, self._every), 0)
                if missing.are_enough:
                    break
            needed = self.anchors(most)
            if cells and not needed.are_enough:
                return False
            if self.used and needed.count <= self.used.count and not needed.are_enough:
                break
            if needed.count < budget.FIRST_CELL:
                needed = self.anchors(most, [self.theta], _FORESIGHT, needed, self._every)
            objective = Costed.in_weight_space(self.terms(needed))
            if (cells and objective.work > max(cells.work, budget.SEARCH_STEP)) or not self._go_on(
                objective
            ):
                return False
            self.used = needed
            self.here = self.search.climb(self.objective, self.here, _MOST_STEPS_TO_REFINE)
        return True

    @cached_property
    def _every(self) -> dict[str, Tensor]:
        return grouped_inputs(self.model, self.model.calls)

    def _demands(self, theta: Tensor, every: Mapping[str, Tensor]) -> dict[str, list[Demand]]:
        near = None if self.model.is_conjugate else self.here.conditional.marginals
        return demands(self.model, theta, near, every)

    def _in_cells(self, most: int) -> Costed | None:
        return Costed.in_function_space(self.model, self.here.point, most)

    def _go_on(self, objective: Costed | None) -> bool:
        if (
            not objective
            or (here := objective.at(self.theta, self.here, with_gradient=True)) is None
        ):
            return False
        self.objective, self.here, self.used = objective.tuned(here), here, None
        return True


def new_search(
    model: LatentModel, theta: Tensor, bar: tqdm, is_free: Tensor | bool = True
) -> Search:
    """It measures the curvature of the latents, and that of the parameters if they are few."""
    axes = (torch.ones(len(theta), dtype=torch.bool) & is_free).nonzero().flatten()
    axes = axes if len(axes) <= MOST_HYPERPARAMETERS else axes[axes < model.joint.latents.size]
    return Search(theta, bar, axes.tolist(), is_free)


def wants_only_predictions(model: LatentModel) -> bool:
    return any(AT_MODE in site["infer"] for site in model.joint.program.run.latents.values())


def factorised_if_costly(model: LatentModel) -> LatentModel:
    """For classes, if neither a kernel nor few anchors can take all their functions together."""
    observed = model.joint.program.run.where(is_observation).values()
    has_classes = any(isinstance(base_distribution(site["fn"]), _CLASSES) for site in observed)
    if not has_classes or math.prod(model.shape) <= budget.JOINT_PREDICTORS:
        return model
    joint, anchors = _on_few_anchors(model, model.joint.start[None], is_alone=True)
    if anchors.are_enough and joint.work <= budget.JOINT_STEP:
        return model
    apart = LatentModel(model.structure, model.beta, is_factorised=True)
    return apart if copies(apart) < copies(model) else model


def rough_mode(model: LatentModel, *, moves_parameters: bool = True) -> Mode:
    """That of the small latents, found quietly, as a start for another method."""
    is_free = _small_latents(model)
    is_free[model.joint.latents.size :] = moves_parameters
    mode = Mode.start(model, tqdm(disable=True), is_free)
    mode.climb()
    return mode


def _small_latents(model: LatentModel) -> Tensor:
    """Which entries of theta have a mode worth finding. That of a large site is a funnel's neck."""
    is_small = torch.zeros(len(model.joint.start), dtype=torch.bool)
    columns = model.joint.columns(
        lambda site: (
            role_of(site) in (Role.INPUT_SCALE, Role.OUTPUT_SCALE)
            or site["value"].numel() <= FEW_VALUES
        )
    )
    is_small[columns[:MOST_HYPERPARAMETERS]] = True
    return is_small


@torch.no_grad()
def first_objective(
    model: LatentModel, thetas: Tensor, *, prefers_cells: bool = False
) -> tuple[Costed, Anchors | None]:
    """Few anchors if they are enough for the first of ``thetas``, and otherwise small cells."""
    cells = Costed.in_function_space(model, model.at(thetas[:1]), budget.FIRST_CELL)
    is_moving = any(one[X].constant is None for one in model.structure.inputs)
    if cells and model.joint.wide and (cells.is_whole or prefers_cells or is_moving):
        return cells, None
    weights, anchors = _on_few_anchors(model, thetas, is_alone=cells is None)
    if cells and max(anchors.excess.values(), default=0) > _FORESIGHT:
        return cells, None
    if cells and weights.work > max(cells.work, 0 if cells.is_whole else budget.SEARCH_STEP):
        return cells, None
    return weights, anchors


def _on_few_anchors(
    model: LatentModel, thetas: Tensor, *, is_alone: bool = False
) -> tuple[Costed, Anchors]:
    """As many as cost what small cells do, unless there ``is_alone`` no such choice."""
    work = budget.SEARCH_STEP if is_alone else math.prod(model.shape) * budget.FIRST_CELL**2 / 2
    most, anchors = most_anchors(model, work * copies(model)), Anchors()
    every = grouped_inputs(model, model.calls)
    for theta in thetas if model.joint.wide else ():
        more = anchors.extended(demands(model, theta, None, every), most, _FORESIGHT)
        anchors = replace(anchors, rows=more.rows) if anchors.rows else more
    return Costed.in_weight_space(terms_on(model, anchors.bases())), anchors
