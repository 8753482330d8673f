"""From the hyperparameters' mode to draws of every latent."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...gaussian.covariance import Covariance
from ...gaussian.weight_space import Factor, WeightConditional
from ...latent.marginal import Solution
from ...latent.mean_field import unseen_averages, with_prior_averages
from ...latent.refinement import is_skewed, refined_draws
from ...latent.terms import Terms
from ...network.chosen import Chosen
from ...program.replay import join_draws
from .. import budget
from ..data.rows import Rows
from ..record import Solved
from ..tracked import TRACKED_ROWS
from . import checks
from .anchors import Anchors, copies, most_anchors, terms_on
from .evidence import degrees_of_freedom, has_evidence
from .integrate import Sample
from .latent_modes import latent_modes, shares
from .local_draws import LocalSolution
from .mirrors import Mirror, mirrors
from .mode import Mode, wants_only_predictions
from .plug_in import PlugIn, Sweep
from .ridges import TOO_COSTLY, pinned, slides
from .solvers import Costed
from .swapping import PriorSwap
from .symmetries import ROTATING
from .weighing import Weighing

# A prediction computes the features anew for each point that changes them.
_POINTS, _POINTS_WITHOUT_FEATURES, _FEWEST_POINTS = 50, 250, 8
_TRIALS, _WIDENING = 6, 1.7
_FEWEST_GRADIENTS, _MOST_GRADIENTS = 8, 1000
_FEW_ANCHORS, _FINER, _FEW_WEIGHTS = 400, 100, 64
# The signal's variance over the noise's, beyond which rounding shapes the marginal likelihood.
# The prior's variance counts too, over this.
_NOISELESS, _VAGUEST = 1e9, 1e4
_AT_THE_MODE = "a Gaussian at the hyperparameters' mode"
_BY_DESIGN = "the Gaussian latents integrated out at {} points of the hyperparameters"
_LACKING = "The layer {!r} needs more anchors than there is room for, so it is too smooth."
_WITHOUT_SPREAD = (
    "The latents that shape the features of a layer are held at their mode, so their draws have no "
    'spread. To infer them, use the width "auto" or run_nuts.'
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
    modes: int = 1
    log_evidence: float | None = None
    degrees_of_freedom: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Drawing:
    """``count`` draws about a mode, about its rivals, and about any other modes of the latents."""

    mode: Mode
    count: int

    @cached_property
    def weighing(self) -> Weighing:
        return Weighing(self.mode)

    def draws(self) -> Draws:
        mode, model, (anchors, points) = self.mode, self.mode.model, self._anchors()
        terms = mode.terms(anchors)
        here = mode.in_weights(terms) if points or not model.is_conjugate else None
        mode = here or mode
        modes, along, doubt, found = [mode], [mode], None, None
        if here and self.is_checked:
            modes, along, doubt = _examined(mode)
            if all(one is not mode for one in modes):
                return Drawing(modes[0], self.count).draws()
        if len((bent := max(along, key=lambda one: len(one.theta))).theta) > len(mode.theta):
            points = Drawing(bent, self.count)._points(terms) or _FEWEST_POINTS
        elif here and self.is_checked and not points and slides(mode, mode.objective, mode.here):
            points = _FEWEST_POINTS
            doubt = TOO_COSTLY if points * mode.objective.work > budget.RIDGES else doubt
        if here and not doubt and (points or self._is_refined_alone(terms, mode)):
            found = self._by_design(terms, along, points)
        found = replace(found, bases=anchors.bases()) if found else self.plugged_in(anchors, modes)
        if found.doubt == checks.HELD_INPUTS and _is_noiseless(terms, mode.here):
            found = replace(found, doubt=None)  # Such rows leave it next to no spread.
        near = mode.here.conditional
        faults = checks.about_calibration(model, mode.theta, near.pseudo.cavity(near.marginals))
        is_plain = len(along) == 1 and along[0] is mode and self.is_checked
        is_plain &= model.is_conjugate or here is not None
        if not (is_plain and anchors.are_enough and has_evidence(self.weighing)):
            found = replace(found, log_evidence=None)
        if here and is_plain:
            factor = cast(WeightConditional, near).factor
            found = replace(found, degrees_of_freedom=degrees_of_freedom(terms, factor))
        return self.on(anchors, replace(found, faults=faults, doubt=doubt or found.doubt))

    def on(self, anchors: Anchors, draws: Draws) -> Draws:
        """With what follows if those are far too few."""
        faults = [*map(_LACKING.format, anchors.lacking), *draws.faults]
        doubt = checks.too_rough(anchors.lacking) if anchors.lacking and self.is_checked else None
        return replace(draws, faults=faults, doubt=doubt or draws.doubt)

    def swept(self, anchors: Anchors, rows: Rows, widened: Callable[[Tensor], Anchors]) -> Draws:
        """From sweeps over all of many ``rows``. The anchors are ``widened`` for some thetas."""
        found, doubt = self._swept_about_modes(anchors, rows)
        found = found or self._swept(anchors, rows, widened)
        return replace(found, doubt=doubt or found.doubt)

    def _swept(self, anchors: Anchors, rows: Rows, widened: Callable[[Tensor], Anchors]) -> Draws:
        mode, pseudo = self.mode, self.mode.here.conditional.pseudo
        repeats = rows.total / len(mode.model.data.inputs)
        points = self._points(mode.terms(anchors), repeats) if mode.moving_features().any() else 0
        if not points:
            terms = terms_on(mode.model, bases := self.held(anchors))
            sweep = Sweep.of(mode, terms, mode.theta, rows)
            return self.of(sweep.solve(PlugIn.at(mode, terms, pseudo).mean), bases)
        sample = Sample.of_gaussian(self.weighing.laplace)
        thetas = rows.ranks.gather(self.weighing.turned_design(sample, points))[0]
        terms = mode.terms(anchors := widened(thetas))
        sweep, parts, factors = Sweep.of(mode, terms, mode.theta, rows), [], []
        each = -(-self.count // points)
        for found in sweep.at_each(thetas, PlugIn.at(mode, terms, pseudo).mean):
            mode.search.bar.update()
            parts.append(_latents(found, found.theta.repeat(each, 1)))
            factors += [found.factor] if _is_plain(found.terms) else []
        samples = {k: v[: self.count] for k, v in join_draws(parts, points * each).items()}
        solved = _solved(found.terms, factors)
        return Draws(samples, anchors.bases(), mode.theta, _BY_DESIGN.format(points), solved=solved)

    def plugged_in(self, anchors: Anchors, modes: Sequence[Mode] = ()) -> Draws:
        """From one solve on the mode's rows, or one for each of the latents' ``modes``."""
        terms, parts = terms_on(self.mode.model, bases := self.held(anchors)), []
        for mode, count in _apportioned(modes or [self.mode], self.count):
            found = PlugIn.at(mode, terms, mode.here.conditional.pseudo)
            drawing = Drawing(mode, count)
            value = found.value if mode.model.is_conjugate else mode.here.value
            draws = drawing.of(found, bases)
            if self.is_checked and terms.blocks.work <= budget.SEARCH_STEP:
                draws = replace(draws, degrees_of_freedom=degrees_of_freedom(terms, found.factor))
            parts.append(replace(draws, log_evidence=drawing.weighing.log_mass(terms, value)))
        return _mixture(parts, 1, self.count)

    def of(
        self, found: PlugIn | LocalSolution, bases: dict[str, Chosen], is_held: Tensor | None = None
    ) -> Draws:
        """Theta varies where it ``is_held`` by no features."""
        mode, swap = self.mode, None
        if is_held is None and not wants_only_predictions(mode.model):
            own = found if isinstance(found, PlugIn) else found.plug_in
            swap = PriorSwap.of(mode.model, mode.theta, own.terms, own.factor, own.mean)
        is_held = mode.moving_features(but_wide=True) if is_held is None else is_held
        if swap and len(self.weighing.laplace.mean):
            points = min(self.count, _POINTS_WITHOUT_FEATURES)
            thetas = self.weighing.design(self.weighing.swapped(swap, is_held), points)
            thetas = thetas[torch.randperm(points)][torch.arange(self.count) * points // self.count]
        else:
            thetas, swap = self.weighing.whole(self.weighing.laplace.gaussian(self.count)), None
        thetas = found.theta + (thetas - mode.theta) * ~is_held
        samples = _latents(found, thetas, swap, [*mirrors(mode.model, mode.theta)])
        caveats = [_WITHOUT_SPREAD] if is_held[: len(self.weighing.laplace.mean)].any() else []
        solved = _solved(found.terms, [found.factor]) if isinstance(found, PlugIn) else None
        doubt = checks.HELD_INPUTS if self.is_checked and mode.shapes_inputs else None
        doubt = ROTATING if self.weighing.symmetries.rings else doubt
        return Draws(samples, bases, found.theta, _AT_THE_MODE, [], caveats, solved, doubt)

    def held(self, anchors: Anchors) -> dict[str, Chosen]:
        """Bases that keep the kernel at the mode, whatever a draw's hyperparameters."""
        values = held_values(self.mode)
        return {name: replace(basis, held=values[name]) for name, basis in anchors.bases().items()}

    @property
    def is_checked(self) -> bool:
        model = self.mode.model
        return self.mode.search.is_settled and not (
            model.is_factorised or wants_only_predictions(model)
        )

    def _swept_about_modes(self, anchors: Anchors, rows: Rows) -> tuple[Draws | None, str | None]:
        """If the sample has a ridge or several modes, among which a sweep stays where it starts.

        With it, any doubt.
        """
        mode, terms = self.mode, self.mode.terms(anchors)
        if not self.is_checked or mode.model.is_log_concave or not (own := mode.in_weights(terms)):
            return None, None
        _, along, doubt = _examined(own)
        is_plain = along[0] is own and len(along) == 1 and not slides(own, own.objective, own.here)
        if rows.ranks.gather(is_plain)[0]:
            return None, doubt
        sweep = Sweep.of(mode, terms, mode.theta, rows)
        found = self._by_design(terms, along, min(2 * _FEWEST_POINTS, self.count), sweep)
        return found and replace(found, bases=anchors.bases(), log_evidence=None), doubt

    def _anchors(self) -> tuple[Anchors, int]:
        """With the points of a design that they leave room for."""
        mode, model = self.mode, self.mode.model
        fitting = budget.EXACT_ROWS**2 // max(model.shape[0], budget.EXACT_ROWS)
        work = budget.FACTORISED_SOLVE if model.is_factorised else budget.SOLVE
        anchors = mode.anchors(most := min(most_anchors(model, work), fitting // copies(model)))
        if points := self._points(mode.terms(anchors)):
            most = min(most, budget.ROWS_FOR_A_DESIGN) if mode.shapes_inputs else most
            wider = mode.wider_anchors(
                anchors, most, lambda share: self.weighing.trials(_TRIALS, share * _WIDENING)
            )
            if not mode.shapes_inputs:
                return wider, points
            return (anchors, 0) if wider.lacking else (wider, self._points(mode.terms(wider)))
        if anchors.count <= _FEW_ANCHORS and not any(c.event.groups for c in model.calls):
            # A smooth function extrapolates from faint directions, which a few more anchors catch.
            finer = mode.anchors(min(most, anchors.count * 4 // 3 + 2), repeats=_FINER)
            anchors = replace(anchors, rows=finer.rows)
        return anchors, points

    def _points(self, terms: Terms, repeats: float = 1.0) -> int:
        """How many of the hyperparameters' points can each have a solve, if enough can."""
        mode = self.mode
        if not len(self.weighing.laplace.mean) or wants_only_predictions(mode.model):
            return 0
        work, most = repeats * Costed.in_weight_space(terms).work, _POINTS_WITHOUT_FEATURES
        if mode.moving_features()[: len(self.weighing.laplace.mean)].any():
            most = _POINTS
            rows = min(max(call.rows for call in mode.model.calls), TRACKED_ROWS)
            work += sum(
                budget.KERNEL_ENTRY * (rows + w) * min(16 * w, 2048)
                for _, w in terms.shapes.values()
                if w > 1
            )
        # Few weights say little of their kernel, however many the rows.
        most_work = budget.NEEDED_DESIGN if mode.shapes_inputs else budget.SMALLEST_DESIGN
        is_costly = work * _FEWEST_POINTS > most_work and terms.size > _FEW_WEIGHTS
        if is_costly or _is_noiseless(terms, mode.here):
            return 0
        points = min(max(int(budget.DESIGN / work), _FEWEST_POINTS), most, self.count)
        return -(-self.count // -(-self.count // points))

    def _is_refined_alone(self, terms: Terms, mode: Mode) -> bool:
        return not len(self.weighing.laplace.mean) and self._gradients_to_refine(terms, mode) > 0

    def _by_design(
        self, terms: Terms, modes: Sequence[Mode], points: int, sweep: Sweep | None = None
    ) -> Draws | None:
        """``None`` if some point has no solution."""
        method, parts = _BY_DESIGN.format(points) if points else _AT_THE_MODE, []
        # With no hyperparameters, copies of the one point keep the batches of draws small.
        total = points or min(_POINTS, self.count)
        each = -(-self.count // total)
        for mode, count in _apportioned(modes, total):
            thetas, doubt, caveats = mode.theta.repeat(count, 1), None, list[str]()
            log_mass = 0.0 if points else Weighing(mode).log_mass(terms, mode.here.value)
            if points:
                sample, doubt, caveats = (weighing := Weighing(mode)).sample(
                    terms, count, count / total
                )
                if not sample.log_ratios.isfinite().any():
                    return None
                thetas = weighing.turned_design(sample, count)
                log_mass = float(sample.log_ratios.logsumexp(0))
            if (found := self._at(thetas, each, terms, mode, sweep)) is None:
                return None
            found = replace(found, log_evidence=None if caveats else log_mass)
            parts.append(replace(found, method=method, caveats=caveats, doubt=doubt))
        return _mixture(parts, each, self.count)

    def _at(
        self, thetas: Tensor, each: int, terms: Terms, mode: Mode, sweep: Sweep | None
    ) -> Draws | None:
        """With a solve for every one, which a ``sweep`` may go on from, and ``each`` draws."""
        parts, factors = [], []
        gradients = 0 if sweep else self._gradients_to_refine(terms, mode)
        unseen = unseen_averages(terms, self.mode.theta)
        for some, solution in mode.objective.each(thetas, mode.here):
            self.mode.search.bar.update(len(some))
            if solution is None or not solution.value.isfinite().all():
                return None
            conditional = cast(WeightConditional, solution.conditional)
            some = some[:, : len(self.mode.theta)]
            if sweep:
                weights = sweep.draws(some, conditional.weights, each)
            elif gradients:
                weights = refined_draws(mode.model, solution, each, gradients)
            else:
                weights = conditional.sample(each)
            parts.append(terms.sites(some, with_prior_averages(terms, unseen, weights.mT)))
            factors += [conditional.factor] if _is_plain(terms) else []
        samples = join_draws(parts, len(thetas) * each)
        return Draws(samples, {}, self.mode.theta, "", solved=_solved(terms, factors))

    def _gradients_to_refine(self, terms: Terms, mode: Mode) -> int:
        """For each draw. Rows with several predictors can bend the posterior."""
        rows, channels = terms.model.shape
        columns = sum(part.weights.shape[1] for part in terms.pattern.parts)
        work = rows * (channels * budget.NODE + 2 * columns) + terms.size * terms.blocks.columns
        count = min(int(budget.REFINEMENT / self.count / work), _MOST_GRADIENTS)
        if terms.model.is_conjugate or count < _FEWEST_GRADIENTS:
            return 0
        return count if channels > 1 or is_skewed(mode.model, mode.here) else 0


def held_values(mode: Mode) -> dict[str, Mapping[str, Tensor]]:
    """Each layer's hyperparameters at the mode."""
    model = mode.model
    settings = {c.layer: model.setting(mode.here.point, i, 0)[1] for i, c in enumerate(model.calls)}
    return {name: {k: v.clone() for k, v in own.values.items()} for name, own in settings.items()}


def _latents(
    found: PlugIn | LocalSolution,
    thetas: Tensor,
    swap: PriorSwap | None = None,
    flips: Sequence[Mirror] = (),
) -> dict[str, Tensor]:
    """With a draw of the weights for each of ``thetas``."""
    terms = found.terms if isinstance(found, PlugIn) else terms_on(found.terms.model, found.bases)

    def of(some: Tensor) -> dict[str, Tensor]:
        weights = found.weights(some, swap)
        for mirror in flips:
            mirror.reflect(terms, some, weights, torch.randn(len(some), 1).sign())
        return terms.sites(some, weights[:, None])

    parts = thetas.split(2 * budget.BATCH // max(terms.size, thetas.shape[1], 1) + 1)
    return join_draws(map(of, parts), len(thetas))


def _examined(mode: Mode) -> tuple[list[Mode], list[Mode], str | None]:
    """The latents' modes, the same with pins on their ridges, and any doubt of that mixture."""
    has_peaks = checks.has_rival_peaks(mode.objective.marginal, mode.here)
    modes = latent_modes(mode, has_peaks)
    if len(along := [*filter(None, map(pinned, modes))]) < len(modes):
        return modes, modes, TOO_COSTLY
    if has_peaks and len(modes) == 1:
        return modes, along, checks.PEAKS
    return modes, along, checks.misfit(along[0].model, along[0].here)


def _apportioned(modes: Sequence[Mode], total: int) -> list[tuple[Mode, int]]:
    """Those that get some of the ``total``, by their shares."""
    counts = (total * pad(shares(modes).cumsum(0), (1, 0))).round().diff().long().tolist()
    return [(mode, count) for mode, count in zip(modes, counts, strict=True) if count]


def _mixture(parts: Sequence[Draws], each: int, count: int) -> Draws:
    """Runs of ``each`` draws, which share their hyperparameters, stay together in the shuffle."""
    samples = parts[0].samples
    if parts[1:]:
        total = sum(len(next(iter(part.samples.values()))) for part in parts)
        order = torch.arange(total).view(-1, each)[torch.randperm(total // each)].flatten()
        samples = {k: v[order] for k, v in join_draws([p.samples for p in parts], total).items()}
    return replace(
        parts[0],
        samples={name: value[:count] for name, value in samples.items()},
        modes=len(parts),
        doubt=next((part.doubt for part in parts if part.doubt), None),
    )


def _is_noiseless(terms: Terms, here: Solution) -> bool:
    precision = here.conditional.pseudo.precision.diagonal(dim1=2, dim2=3)
    signal = (here.conditional.mean - here.point.offset).square()
    prior = terms.design(here.point).times(signal.new_ones(1, terms.size, 1))[..., 0].square()
    return bool((precision * (signal + prior / _VAGUEST)).mean() > _NOISELESS)


def _is_plain(terms: Terms) -> bool:
    return terms.model.is_conjugate and terms.model.shape[1] == 1 and not terms.blocks.terms


def _solved(terms: Terms, factors: Sequence[Factor]) -> Solved | None:
    if not _is_plain(terms):
        return None
    roots = [factor.shared_root for factor in factors]
    covariance = Covariance.of(torch.cat(roots) if roots[1:] else roots[0])
    return Solved(covariance, terms.networks, terms.model.joint.effects)  # type: ignore[arg-type]
