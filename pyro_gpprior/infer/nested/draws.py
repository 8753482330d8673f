"""From the hyperparameters' mode to draws of every latent."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from ...gaussian.covariance import Covariance
from ...gaussian.weight_space import Factor, WeightConditional
from ...latent.groups import GroupQuadrature
from ...latent.joint import Unsuited
from ...latent.marginal import Solution
from ...latent.model import LatentModel
from ...latent.refinement import refined_draws
from ...latent.terms import Terms
from ...network.chosen import Chosen
from ...nn.tags import AT_MODE
from ...program.replay import join_draws
from .. import budget
from ..data.rows import Rows
from ..record import Solved
from ..tracked import TRACKED_ROWS
from . import checks, integrate
from .anchors import Anchors, copies, most_anchors, terms_on
from .integrate import FEWEST_EFFECTIVE, Proposal, Sample
from .local_draws import LocalSolution
from .mode import Mode
from .plug_in import PlugIn, Sweep
from .solvers import Costed

# A prediction computes the features anew for each point that changes them.
_POINTS, _POINTS_WITHOUT_FEATURES, _FEWEST_POINTS = 50, 250, 8
_TRIALS, _WIDENING = 6, 1.7
_FEWEST_GRADIENTS, _MOST_GRADIENTS = 8, 1000
_FEW_ANCHORS, _FINER, _FEW_WEIGHTS = 400, 100, 64
_EFFECTIVE_A_DIMENSION, _MOST_EFFECTIVE, _MOST_EVALUATIONS = 64, 256, 8192
# With this many for each dimension, a sample that still fails shows that the posterior is to blame.
_AMPLE = 200
# In sds of the hyperparameters.
_NEGLIGIBLE_SHIFT, _SKEWNESS_STEP = 0.05, 1.4
# The signal's variance over the noise's, beyond which rounding shapes the marginal likelihood.
# The prior's variance counts too, over this.
_NOISELESS, _VAGUEST = 1e9, 1e4
_AT_THE_MODE = "a Gaussian at the hyperparameters' mode"
_BY_DESIGN = "the Gaussian latents integrated out at {} points of the hyperparameters"
_WITHOUT_SPREAD = (
    "The latents that shape a layer's inputs, or the kernel of a layer of a given width, are held "
    'at their mode, so their draws have no spread. To infer them, use the width "auto" or run_nuts.'
)
_ROUGH = (
    "The hyperparameters' posterior is far from Gaussian, so their own intervals are rough. "
    "Predictions depend on them little. To infer them, use run_nuts."
)


@dataclass(frozen=True)
class Draws:
    """``theta`` has the parameters. ``doubt`` says why they are not the model's posterior."""

    samples: dict[str, Tensor]
    bases: dict[str, Chosen]
    theta: Tensor
    method: str
    # What to warn of now, and what only a summary need say.
    faults: list[str] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    solved: Solved | None = None
    doubt: str | None = None


@dataclass(frozen=True)
class Drawing:
    """``count`` draws about a mode, and about its rivals."""

    mode: Mode
    count: int

    @cached_property
    def laplace(self) -> Proposal:
        """The Gaussian of theta's latents at their mode, given its parameters."""
        return self._gaussian(self.mode.theta[self.mode.search.axes], self.mode.search.covariance)

    def whole(self, latents: Tensor) -> Tensor:
        """With the rest of theta."""
        thetas = self.mode.theta.repeat(len(latents), 1)
        thetas[:, self._axes] = latents
        return thetas

    def trials(self, count: int, factor: float) -> Tensor:
        gaussians = [self.laplace, *self._rivals]
        wider = (Proposal(mean, factor * root) for mean, root in gaussians)
        return self.whole(torch.cat([one.gaussian(count if self._axes else 0) for one in wider]))

    def draws(self) -> Draws:
        mode, model = self.mode, self.mode.model
        fitting = budget.EXACT_ROWS**2 // max(model.shape[0], budget.EXACT_ROWS)
        work = budget.FACTORISED_SOLVE if model.is_factorised else budget.SOLVE
        most = min(most_anchors(model, work), fitting // copies(model))
        anchors = mode.anchors(most)
        points = self._points(mode.terms(anchors))
        if points:
            anchors = mode.anchors(most, self.trials(_TRIALS, _WIDENING), start=anchors)
        elif anchors.count <= _FEW_ANCHORS and not any(c.event.groups for c in model.calls):
            # A smooth function extrapolates from faint directions, which a few more anchors catch.
            anchors = mode.anchors(min(most, anchors.count * 4 // 3 + 2), repeats=_FINER)
        terms = mode.terms(anchors)
        objective = Costed.in_weight_space(terms)
        here = objective.at(mode.theta, mode.here) if points or not model.is_conjugate else None
        objective = objective.tuned(here) if here else objective
        doubt = None
        faults = about(anchors)
        if (
            here
            and mode.search.is_settled
            and not (model.is_factorised or wants_only_predictions(model))
        ):
            try:
                checks.check_gaussian(model, here)
            except Unsuited as error:
                doubt = str(error)
        found = None
        if here and points and not doubt:
            found = self._by_design(terms, objective, here, points)
        elif here and not (doubt or len(self.laplace.mean)) and self._gradients_to_refine(terms):
            # Copies of the one point keep the batches of draws small.
            thetas = mode.theta.repeat(min(_POINTS, self.count), 1)
            found = self._at(thetas, terms, objective, here, _AT_THE_MODE)
        found = replace(found, bases=anchors.bases()) if found else self.plugged_in(anchors, here)
        near = (here or mode.here).conditional
        faults += checks.about_calibration(model, mode.theta, near.pseudo.cavity(near.marginals))
        return replace(found, faults=faults, doubt=doubt or found.doubt)

    def swept(self, anchors: Anchors, rows: Rows, widened: Callable[[Tensor], Anchors]) -> Draws:
        """From sweeps over all of many ``rows``. The anchors are ``widened`` for some thetas."""
        mode, pseudo = self.mode, self.mode.here.conditional.pseudo
        repeats = rows.total / len(mode.model.data.inputs)
        points = self._points(mode.terms(anchors), repeats) if mode.moving_features().any() else 0
        if not points:
            terms = terms_on(mode.model, bases := self.held(anchors))
            sweep = Sweep.of(mode, terms, mode.theta, rows)
            return self.of(sweep.solve(PlugIn.at(mode, terms, pseudo).mean), bases)
        latents = integrate.design(Sample.of_gaussian(self.laplace), points, self._constrained)
        thetas = rows.ranks.gather(self.whole(latents))[0]
        terms = mode.terms(anchors := widened(thetas))
        sweep, parts, factors = Sweep.of(mode, terms, mode.theta, rows), [], []
        each = -(-self.count // points)
        for found in sweep.at_each(thetas, PlugIn.at(mode, terms, pseudo).mean):
            mode.search.bar.update()
            parts.append(found.draw(found.theta.repeat(each, 1)))
            factors += [found.factor] if _is_plain(found.terms) else []
        samples = {k: v[: self.count] for k, v in join_draws(parts, points * each).items()}
        solved = _solved(found.terms, factors)
        return Draws(samples, anchors.bases(), mode.theta, _BY_DESIGN.format(points), solved=solved)

    def plugged_in(self, anchors: Anchors, near: Solution | None = None) -> Draws:
        """From one solve on the mode's rows."""
        bases = self.held(anchors)
        pseudo = (near or self.mode.here).conditional.pseudo
        return self.of(PlugIn.at(self.mode, terms_on(self.mode.model, bases), pseudo), bases)

    def of(
        self, found: PlugIn | LocalSolution, bases: dict[str, Chosen], is_held: Tensor | None = None
    ) -> Draws:
        """Theta varies where it ``is_held`` by no features."""
        is_held = self.mode.moving_features(but_wide=True) if is_held is None else is_held
        steps = self.whole(self.laplace.gaussian(self.count)) - self.mode.theta
        samples = found.draw(found.theta + steps * ~is_held)
        caveats = [_WITHOUT_SPREAD] if is_held[: len(self.laplace.mean)].any() else []
        solved = _solved(found.terms, [found.factor]) if isinstance(found, PlugIn) else None
        return Draws(samples, bases, found.theta, _AT_THE_MODE, [], caveats, solved)

    def held(self, anchors: Anchors) -> dict[str, Chosen]:
        """Bases that keep the kernel at the mode, whatever a draw's hyperparameters."""
        values = held_values(self.mode)
        return {name: Chosen(basis.states, values[name]) for name, basis in anchors.bases().items()}

    def _gaussian(self, mean: Tensor, covariance: Tensor) -> Proposal:
        """Of the latents, from one along the search's axes."""
        size = len(self._axes)
        precision = covariance.inverse()[:size, :size]
        return Proposal(mean[:size], torch.linalg.cholesky(precision.inverse()))

    @property
    def _rivals(self) -> list[Proposal]:
        return [self._gaussian(rival[0], rival[1:]) for rival in self.mode.search.rivals]

    @property
    def _axes(self) -> list[int]:
        return [axis for axis in self.mode.search.axes if axis < self.mode.model.joint.latents.size]

    def _points(self, terms: Terms, repeats: float = 1.0) -> int:
        """How many of the hyperparameters' points can each have a solve, if enough can."""
        mode = self.mode
        if not len(self.laplace.mean) or wants_only_predictions(mode.model):
            return 0
        work, most = repeats * Costed.in_weight_space(terms).work, _POINTS_WITHOUT_FEATURES
        if mode.moving_features()[: len(self.laplace.mean)].any():
            most = _POINTS
            rows = min(max(call.rows for call in mode.model.calls), TRACKED_ROWS)
            work += sum(
                budget.KERNEL_ENTRY * (rows + w) * min(16 * w, 2048)
                for _, w in terms.shapes.values()
                if w > 1
            )
        # Few weights say little of their kernel, however many the rows.
        is_costly = work * _FEWEST_POINTS > budget.SMALLEST_DESIGN and terms.size > _FEW_WEIGHTS
        if is_costly or _is_noiseless(terms, mode.here):
            return 0
        points = min(max(int(budget.DESIGN / work), _FEWEST_POINTS), most, self.count)
        return -(-self.count // -(-self.count // points))

    def _by_design(
        self, terms: Terms, objective: Costed, here: Solution, points: int
    ) -> Draws | None:
        """``None`` if some point has no solution."""
        sample, doubt, caveats = self._sample(terms, objective, here, points)
        if not sample.log_ratios.isfinite().any():
            return None
        thetas = self.whole(integrate.design(sample, points, self._constrained))
        found = self._at(thetas, terms, objective, here, _BY_DESIGN.format(points))
        return found and replace(found, caveats=caveats, doubt=doubt)

    def _at(
        self, thetas: Tensor, terms: Terms, objective: Costed, here: Solution, method: str
    ) -> Draws | None:
        """With a solve for each."""
        each, parts, factors = -(-self.count // len(thetas)), [], []
        gradients = self._gradients_to_refine(terms)
        for some, solution in objective.each(thetas, here):
            self.mode.search.bar.update(len(some))
            if solution is None or not solution.value.isfinite().all():
                return None
            conditional = cast(WeightConditional, solution.conditional)
            weights = (
                refined_draws(terms.model, solution, each, gradients)
                if gradients
                else conditional.sample(each)
            )
            parts.append(terms.sites(some, weights.mT))
            factors += [conditional.factor] if _is_plain(terms) else []
        samples = {k: v[: self.count] for k, v in join_draws(parts, len(thetas) * each).items()}
        return Draws(samples, {}, self.mode.theta, method, solved=_solved(terms, factors))

    def _gradients_to_refine(self, terms: Terms) -> int:
        """For each draw. Only rows with several predictors can bend the posterior."""
        rows, channels = terms.model.shape
        columns = sum(part.weights.shape[1] for part in terms.pattern.parts)
        work = rows * (channels * budget.NODE + 2 * columns) + terms.size * terms.blocks.columns
        count = min(int(budget.REFINEMENT / self.count / work), _MOST_GRADIENTS)
        return count if channels > 1 and count >= _FEWEST_GRADIENTS else 0

    def _sample(
        self, terms: Terms, objective: Costed, here: Solution, points: int
    ) -> tuple[Sample, str | None, list[str]]:
        mode, size = self.mode, len(self.laplace.mean)
        if (
            kernel := Costed.in_function_space(mode.model, here.point, budget.LARGEST_CELL)
        ) and kernel.is_whole:
            objective = min(objective, kernel.tuned(here), key=lambda one: one.work)
        laplace, correction = self._corrected(GroupQuadrature.of(terms), objective, here)

        def log_density(latents: Tensor) -> Tensor:
            mode.search.bar.update(len(latents))
            found = objective.each(self.whole(latents), here)
            failed = latents.new_full((1,), -torch.inf)
            return torch.cat(
                [s.value + (correction(s) if correction else 0) if s else failed for _, s in found]
            )

        # Where values cost next to nothing, each point of the design can be another.
        spare = min(2 * points, budget.IMPORTANCE / 10 / objective.work)
        wanted = max(min(_EFFECTIVE_A_DIMENSION * size, _MOST_EFFECTIVE), spare)
        most, longest = (
            min(int(work / objective.work), _MOST_EVALUATIONS)
            for work in (budget.IMPORTANCE, budget.LONG_IMPORTANCE)
        )
        if longest < 16 * (size + 1) or not mode.search.is_settled:
            moved, is_rough = self._about_the_mean(laplace, objective, here)
            return Sample.of_gaussian(moved), None, [_ROUGH] * is_rough
        sample = integrate.importance_sample(
            log_density, [laplace, *self._rivals], wanted, max(most, 8 * (size + 1)), longest
        )
        if sample.effective_size >= min(FEWEST_EFFECTIVE, len(sample.points) / 3):
            return sample, None, []
        is_ample = longest >= min(_AMPLE * size, _MOST_EVALUATIONS)
        return (
            sample,
            "its hyperparameters' posterior is far from a Gaussian" if is_ample else None,
            [_ROUGH],
        )

    def _about_the_mean(
        self, laplace: Proposal, objective: Costed, here: Solution
    ) -> tuple[Proposal, bool]:
        """For where several predictors can make a widening ridge, whose mode is at its neck.

        These are Newton steps on the gradient and curvature that the Gaussian itself averages over
        (Opper and Archambeau 2009). With it, whether the density is far from any Gaussian.
        """
        (mean, root), size, is_rough = laplace, len(laplace.mean), False
        if self.mode.model.shape[1] == 1 or 6 * size * objective.work > budget.SKEWNESS:
            return laplace, False
        for is_first in True, False:
            steps = _SKEWNESS_STEP * torch.cat([0 * root.T[:1], root.T, -root.T])
            values, gradients = objective.slopes(self.whole(mean + steps), here)
            is_rough |= bool(values[0] - values.min() > _SKEWNESS_STEP**2)
            centre, ahead, behind = (gradients[:, self._axes] @ root).split([1, size, size])
            slope = centre[0] + (ahead + behind - 2 * centre).sum(0) / (2 * _SKEWNESS_STEP**2)
            bend = ((behind - ahead) / (2 * _SKEWNESS_STEP)).nan_to_num(0, 0, 0)
            sizes, axes = torch.linalg.eigh((bend + bend.T) / 2)
            if not (is_first or slope.abs().max() < 2):  # A point has fallen off the ridge.
                break
            white = axes / sizes.clamp(0.25, 4).sqrt()
            mean = mean + root @ white @ (slope.nan_to_num(0, 0, 0) @ white).clamp(-2, 2)
            root = torch.linalg.cholesky(root @ white @ white.T @ root.T)
            if sizes.min() > 0.5:
                break
            is_rough = True
        return Proposal(mean, root), is_rough

    def _corrected(
        self, correction: GroupQuadrature | None, objective: Costed, here: Solution
    ) -> tuple[Proposal, GroupQuadrature | None]:
        """The Gaussian, moved by the groups' quadrature, and that quadrature if it matters."""
        mean, root = self.laplace
        if correction is None:
            return self.laplace, None
        found = objective.each(self.whole(torch.cat([mean[None], mean + root.T])), here)
        values = torch.cat([correction(s) if s else mean.new_zeros(1) for _, s in found])
        slopes = values[1:] - values[0]
        if slopes.abs().max() < _NEGLIGIBLE_SHIFT:
            return self.laplace, None
        return Proposal(mean + root @ slopes, root), correction

    def _constrained(self, latents: Tensor) -> Tensor:
        values = self.mode.model.joint.constrained(latents).values()
        return torch.cat([one.reshape(len(latents), -1).to(latents) for one in values], 1)


def wants_only_predictions(model: LatentModel) -> bool:
    return any(AT_MODE in site["infer"] for site in model.joint.program.run.latents.values())


def held_values(mode: Mode) -> dict[str, Mapping[str, Tensor]]:
    """Each layer's hyperparameters at the mode."""
    model = mode.model
    settings = {c.layer: model.setting(mode.here.point, i, 0)[1] for i, c in enumerate(model.calls)}
    return {name: {k: v.clone() for k, v in own.values.items()} for name, own in settings.items()}


def about(anchors: Anchors) -> list[str]:
    return [
        f"The layer {name!r} needs more anchors than its outputs, groups and rows leave room for, "
        "so its width limits the answer. Fit fewer outputs or groups at a time. On many rows, do "
        "any work across rows, such as standardising, outside the model, so that they can be split."
        for name, excess in anchors.excess.items()
        if excess > 30
    ]


def _is_noiseless(terms: Terms, here: Solution) -> bool:
    precision = here.conditional.pseudo.precision.diagonal(dim1=2, dim2=3)
    signal = (here.conditional.mean - here.point.offset).square()
    prior = terms.design(here.point).times(signal.new_ones(1, terms.size, 1))[..., 0].square()
    return bool((precision * (signal + prior / _VAGUEST)).mean() > _NOISELESS)


def _is_plain(terms: Terms) -> bool:
    return terms.model.is_conjugate and not terms.blocks.terms


def _solved(terms: Terms, factors: Sequence[Factor]) -> Solved | None:
    if not _is_plain(terms):
        return None
    roots = [factor.shared_root for factor in factors]
    covariance = Covariance.of(torch.cat(roots) if roots[1:] else roots[0])
    return Solved(covariance, terms.networks, terms.model.joint.effects)  # type: ignore[arg-type]
