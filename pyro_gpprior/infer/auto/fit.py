"""``run_svi``'s own method for ``"auto"`` layers, from the search to the posterior."""

import dataclasses
import logging
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..._util.heap import warm_heap
from ..._util.progress import progress
from ..._util.random import reseed
from ..._util.warnings import PosteriorWarning, warn
from ...io.posterior import Fit
from ...network.chosen import Chosen, described
from ...network.covariance import Covariance
from ...network.weights import Quadratic
from ...nn.tags import AT_MODE
from ...program.arguments import Arguments
from ...program.identity import fit_seed
from ...program.parameters import OneOfTheDraws, whole_value
from ...program.sites import Run
from ..keeping import kept
from ..posterior import Posterior
from ..record import Recorder, prepare
from ..svi.options import Options
from ..svi.ranks import Ranks
from ..svi.result import held_out_losses
from ..svi.training import NotFinite
from ..update.seen import Seen, Solved
from ..width import too_narrow
from . import mixture, verdict
from .anchoring import Anchors
from .evidence import Likelihood
from .held import Held, Sweep
from .held_out import HeldOut
from .learning import Learned, Learning
from .notes import Notes
from .optimise import Search
from .pilot import Pilot, feature_columns
from .problem import MOST_EXACT_ROWS, Problem
from .solvers import Layout
from .training import Learner, Recipe, held_values

logger = logging.getLogger("pyro_gpprior")

_STREAM = 2**22
# In multiplications: a Gram matrix of all the rows, and one of those that refine a large search.
_MOST_WORK, _MOST_WORK_ON_MANY_ROWS, _MOST_WORK_TO_REFINE = 1e12, 5e11, 2e9
_MOST_ANCHORS_ON_MANY_ROWS, _MOST_ROWS_TO_REFINE = 2048, 40_000
# The groups' time is counted in multiplications, as are a model's run and a kernel's entry.
_WORK_FOR_GROUPS, _WORK_OF_A_RUN, _WORK_OF_AN_ENTRY = 2.5e10, 3e7, 5000
_MOST_WORK_TO_SALVAGE = 1e10
_AT_THE_MODE = "a Gaussian at the hyperparameters' mode"
_WITHOUT_SPREAD = (
    "The latents that shape a layer's inputs, or the kernel of a layer of a given width, are held "
    'at their mode, so their draws have no spread. To infer them, use the width "auto" or run_nuts.'
)
_SPARE_DRAWS = 8
_FEW_ANCHORS, _FINER = 400, 100
_BATCH_SIZE = 512


@dataclass(frozen=True)
class Draws:
    samples: dict[str, Tensor]
    bases: dict[str, Chosen]
    theta: Tensor
    # What to warn of now, and what only a summary need say.
    faults: list[str]
    caveats: list[str] = dataclasses.field(default_factory=list)
    solved: Solved | None = None


class AutoFit:
    """Nested inference: a Gaussian at the hyperparameters' mode, and the functions given those."""

    title = "SVI in the wide limit"

    def __init__(self, problem: Problem, likelihood: Likelihood, options: Options) -> None:
        self.problem, self.likelihood, self.options = problem, likelihood, options
        self.feed, self.rows, self.density = problem.feed(), problem.rows, likelihood.density
        self.held_out = options.held_out(self.rows.data, self.rows.keys)
        self.notes = Notes(options, self.held_out, self.feed, problem.program.run)
        self.seed = self.rows.ranks.gather(fit_seed(options.seed, problem.program))[0]
        self.losses: list[float] = []
        self._anchors: tuple[Tensor, Anchors] | None = None
        self._trained: tuple[Learning, Learner] | None = None
        prepare(problem.program)

    def posterior(self) -> Posterior:
        warm_heap()
        with progress(desc=self.title, quiet=self.options.quiet) as bar:
            search = self.search(bar)
            fallbacks = (partial(way, search) for way in (self._of_pilot, self._of_search))
            return kept(partial(self._finished, search), self._of_learner, *fallbacks)

    def _finished(self, search: Search) -> Posterior:
        pilot = Pilot.at(self.likelihood, search)
        self._reseed(1)
        draws = self._many_rows(pilot) if self.problem.is_large else self._few_rows(pilot)
        search.bar.close()
        return self.recorded(draws, _AT_THE_MODE)

    def _of_learner(self) -> Posterior:
        """The ranks cannot finish a learner unless all of them were stopped alike."""
        if self._trained is None or self.rows.ranks.count > 1:
            raise LookupError("There is no learner to finish.")
        learning, learner = self._trained
        return self._salvaged(self._learned(learning, learning.finish(learner)), _AT_THE_MODE)

    def _of_pilot(self, search: Search) -> Posterior:
        """One quick solve at the mode, on the rows of the search."""
        pilot = Pilot.at(self.likelihood, search)
        anchors = pilot.anchors(pilot.most_anchors(_MOST_WORK_TO_SALVAGE))
        layout = pilot.layout(anchors)
        samples = self._draw(Held.at(pilot, layout), layout, search.spread)
        rows = f"only {len(self.likelihood.data.inputs):,} of the rows"
        faults = [f"Its functions have seen {rows}."] * self.problem.is_large
        faults += ["Its functions have too few anchors, so they are too smooth."] * (
            not anchors.are_enough
        )
        draws = Draws(samples, _held_bases(pilot, anchors), search.theta, faults)
        return self._salvaged(draws, _AT_THE_MODE)

    def _of_search(self, search: Search) -> Posterior:
        """The mode alone."""
        values = self.density.unchecked(search.theta.repeat(self.options.num_samples, 1))
        return self._salvaged(Draws(values, {}, search.theta, []), "only the hyperparameters' mode")

    def search(self, bar: tqdm) -> Search:
        notes = self.notes
        if "theta" not in notes.values:
            self._reseed(0)
            search = (pilot := Pilot.start(self.likelihood, bar)).search
            try:
                self.climb(pilot)
            except KeyboardInterrupt:
                warn("Interrupted during the search: the fit is unfinished.", PosteriorWarning)
                notes.is_kept, search.is_settled = False, True
            if not search.is_settled:
                warn(
                    "SVI has not converged: the hyperparameters were still moving at the end. "
                    "Raise num_steps, or standardise the data so that the values are of order one.",
                    PosteriorWarning,
                )
            losses = torch.tensor(search.losses, dtype=torch.float64)
            notes.add(theta=search.theta, covariance=search.spread, losses=losses)
        self.losses = notes.values["losses"].tolist()
        return Search(notes.values["theta"], bar, notes.values["covariance"])

    def climb(self, pilot: Pilot) -> None:
        is_rough = self.problem.is_large or pilot.here.run.shape[0] > MOST_EXACT_ROWS
        pilot.climb(self.options.num_steps, is_rough=is_rough)
        if not self.problem.is_large:
            return
        if not ((anchors := self._anchors_for_all(pilot)).are_enough or self.density.num_groups):
            return
        size = pilot.here.run.shape[1] * pilot.layout(anchors).columns ** 2
        count = int(min(_MOST_WORK_TO_REFINE / size, _MOST_ROWS_TO_REFINE))
        if count > pilot.here.run.shape[0]:
            pilot.on_more_rows(replace(self.likelihood, data=self.rows.sample(count)), anchors)
        elif not pilot.is_whole:
            pilot.refine()

    def _few_rows(self, pilot: Pilot) -> Draws:
        copies = sum(map(pilot.copies, self.density.layers))
        fitting = MOST_EXACT_ROWS**2 // max(pilot.here.run.shape[0], MOST_EXACT_ROWS)
        most = min(pilot.most_anchors(_MOST_WORK), fitting // copies)
        anchors, theta = pilot.anchors(most), pilot.search.theta
        faults = _about_anchors(anchors)
        if not (count := self._groups(pilot, anchors)):
            return self._held(pilot, self._finer(pilot, anchors, most), faults)
        anchors = pilot.anchors(most, mixture.proposals(pilot, _SPARE_DRAWS, 1.5)[0], start=anchors)
        if len(groups := mixture.groups(pilot, layout := pilot.layout(anchors), count)) < count / 4:
            return self._held(pilot, anchors, faults)
        samples = mixture.draw(groups, layout, self.options.num_samples)
        faults += verdict.about_left_out_rows(pilot)
        ratios = torch.tensor([group.log_ratio for group in groups])
        used = [group.weights for group, _ in mixture.resampled(groups, self.options.num_samples)]
        solved = self._solved(used, layout)
        return Draws(samples, anchors.bases(), theta, faults, verdict.about_ratios(ratios), solved)

    def _finer(self, pilot: Pilot, anchors: Anchors, most: int) -> Anchors:
        """A smooth function extrapolates from faint directions, which a few more anchors catch."""
        if anchors.count > _FEW_ANCHORS or self.density.num_groups:
            return anchors
        return pilot.anchors(min(most, anchors.count * 4 // 3 + 2), repeats=_FINER)

    def _groups(self, pilot: Pilot, anchors: Anchors) -> int:
        """How many draws of the hyperparameters can each have a solve, if enough can."""
        if any(AT_MODE in site["infer"] for site in self.density.run.latents.values()):
            return 0
        values, likelihood = math.prod(pilot.here.run.shape), self.likelihood
        layout = pilot.layout(anchors)
        entries = values * layout.columns
        work = 5 * layout.work(values) + entries * _WORK_OF_AN_ENTRY + 5 * _WORK_OF_A_RUN
        # Another likelihood takes far more runs, so it gets more time as well as fewer groups.
        work *= 1 if likelihood.is_gaussian else 2
        count = min(int(_WORK_FOR_GROUPS / work) // 2 * 2, mixture.MOST_GROUPS)
        fewest = max(mixture.FEWEST_GROUPS, 2 * self.density.num_latents)
        return count if count >= fewest and self.density.num_latents else 0

    def _held(self, pilot: Pilot, anchors: Anchors, faults: list[str]) -> Draws:
        theta, here = pilot.search.theta, pilot.here
        layout = pilot.layout(anchors)
        held = Held.at(pilot, layout)
        if self.problem.is_large:
            held = Sweep.of(pilot, layout, theta, self.rows).solve(held.mean)
        elif not (pilot.is_whole or self.likelihood.is_gaussian):
            data = [self.likelihood.data]
            sweep = Sweep(
                self.likelihood,
                layout,
                theta,
                here.moments.covariance,
                data.copy,
                Ranks(),
                pilot.search.strides,
            )
            held = sweep.solve(held.mean)
        samples = self._draw(held, layout, pilot.search.spread)
        faults = faults + verdict.about_left_out_rows(pilot)
        caveats = [_WITHOUT_SPREAD] * (not self._is_free(theta)[: self.density.num_latents].all())
        solved = self._solved([held.weights], layout)
        return Draws(samples, _held_bases(pilot, anchors), theta, faults, caveats, solved)

    def _solved(self, weights: list[Quadratic], layout: Layout) -> Solved | None:
        """What spares an update the fit's rows."""
        if layout.arrow or not self.likelihood.is_gaussian:
            return None
        roots = torch.stack([one.root for one in weights]) if weights[1:] else weights[0].root[None]
        return Solved(Covariance.of(roots), layout.networks)

    def _anchors_for_all(self, pilot: Pilot) -> Anchors:
        if self._anchors is None or not self._anchors[0].equal(pilot.search.theta):
            copies, repeats = sum(map(pilot.copies, self.density.layers)), self.problem.repeats
            most = pilot.most_anchors(_MOST_WORK_ON_MANY_ROWS / repeats)
            anchors = pilot.anchors(min(most, _MOST_ANCHORS_ON_MANY_ROWS // copies), (), repeats)
            self._anchors = pilot.search.theta, self.rows.ranks.gather(anchors)[0]
        return self._anchors[1]

    def _many_rows(self, pilot: Pilot) -> Draws:
        # A learned layer fits one function, not one a group.
        if (anchors := self._anchors_for_all(pilot)).are_enough or self.density.num_groups:
            return self._held(pilot, anchors, _about_anchors(anchors))
        learning = Learning(HeldOut.of(pilot, self.rows))
        learned = learning.finish(self.train(learning))
        is_worse = not learned.is_corrected and learned.log_density < learning.log_density(anchors)
        if self.rows.ranks.gather(is_worse)[0]:
            return self._held(pilot, anchors, [])
        return self._learned(learning, learned)

    def train(self, learning: Learning) -> Learner:
        notes, options = self.notes, self.options
        size = options.batch_size or _BATCH_SIZE
        if "recipe" not in notes.values:
            self._reseed(2)
            recipe = learning.recipe(
                self.feed, size, options.seed, options.num_steps, options.quiet
            )
            notes.add(recipe=torch.tensor(recipe, dtype=torch.float64))
        self._reseed(3)
        frequencies, steps, strength = notes.values["recipe"].tolist()
        learner = learning.learner(Recipe(int(frequencies), int(steps), strength))
        trainer = learner.trainer(self.feed, size, options.seed)
        try:
            trainer.run(notes.attach(trainer), options.quiet)
        except NotFinite as error:
            if trainer.losses and not learning.counts:
                error.posterior = self.recorded(
                    self._learned(learning, learning.finish(learner)), "Adam"
                )
            raise
        finally:
            if trainer.losses:
                self.losses, self._trained = trainer.losses, (learning, learner)
        self._reseed(4)
        return learner

    def _learned(self, learning: Learning, learned: Learned) -> Draws:
        held, held_out = learned.held, learning.held_out.likelihood
        faults = verdict.about_calibration(held_out, held.theta, learned.predicted)
        samples = self._draw(held, learned.layout, learned.covariance)
        return Draws(samples, learned.bases, held.theta, faults)

    def _draw(self, held: Held, layout: Layout, covariance: Tensor) -> dict[str, Tensor]:
        count, is_free = self.options.num_samples, self._is_free(held.theta)
        return held.draw(self.likelihood, layout, covariance, count, is_free)

    def _is_free(self, theta: Tensor) -> Tensor:
        return ~feature_columns(self.likelihood, theta, but_held=True)

    def complaints(self, fit: Fit) -> list[str]:
        """About the layers of a given width, which were frozen."""
        if all(layer.is_auto for layer in self.density.layers.values()):
            return []
        found = too_narrow(self.problem.model, fit, self.feed.shown, is_settled=False)
        return [message for name, message in found.items() if name not in fit.bases]

    def recorded(self, draws: Draws, description: str) -> Posterior:
        return kept(*(partial(way, draws, description) for way in (self._checked, self._salvaged)))

    @torch.no_grad()
    def _salvaged(self, draws: Draws, description: str) -> Posterior:
        self.density.set_parameters(draws.theta)
        params = {name: whole_value(site) for name, site in self.problem.program.run.params.items()}
        with suppress(Exception, KeyboardInterrupt):
            params = self._params()
        method, count = f"SVI with {description}{described(draws.bases)}", self.options.num_samples
        fit = self._recorder(draws).salvaged(draws.samples, count, method, params)
        caveats = [" ".join(fit.caveats + draws.faults), *draws.caveats]
        return self._posterior(replace(fit, caveats=caveats))

    @torch.no_grad()
    def _checked(self, draws: Draws, description: str) -> Posterior:
        problem, options, recorder = self.problem, self.options, self._recorder(draws)
        self.density.set_parameters(draws.theta)
        method = f"SVI with {description}{described(draws.bases)}"
        logger.info("run_svi chose %s.", method.removeprefix("SVI with "))
        fit = recorder.fit(
            draws.samples, options.num_samples, method, self._params(), options.quiet
        )
        faults = self.complaints(fit) + draws.faults
        fit = replace(fit, caveats=faults + draws.caveats)
        if self.held_out is not None:
            losses = held_out_losses(recorder, fit, self.held_out, problem.is_large)
            (score,) = self.rows.ranks.mean([losses.mean()])
            fit = replace(fit, validation_losses=[(len(self.losses), float(score))])
        for message in faults:
            warn(message, PosteriorWarning)
        return self._posterior(fit, draws.solved)

    def _params(self) -> dict[str, Tensor]:
        problem = self.problem
        if not problem.program.run.params:
            return {}
        run = Run.of(problem.model, self.rows.sample(2) if problem.is_large else self.feed.example)
        return {name: whole_value(site) for name, site in run.params.items()}

    @property
    def _data(self) -> Arguments:
        return self.rows.data if self.problem.is_large else self.feed.shown

    def _recorder(self, draws: Draws) -> Recorder:
        problem, shown = self.problem, self.feed.shown
        row_args = self.rows.keys if problem.is_large else None
        return Recorder(problem.model, problem.program, self._data, shown, row_args, draws.bases)

    def _posterior(self, fit: Fit, solved: Solved | None = None) -> Posterior:
        fit, seen = replace(fit, losses=torch.tensor(self.losses)), Seen.of(self._data, solved)
        return Posterior(self.problem.model, fit, self._data, OneOfTheDraws(fit.samples), seen)

    def _reseed(self, stage: int) -> None:
        """A resume skips some stages, which must not change the rest."""
        reseed(self.seed, _STREAM, stage)


def _held_bases(pilot: Pilot, anchors: Anchors) -> dict[str, Chosen]:
    events = {result.event.layer.name: result.event for result in pilot.here.run.results}
    return {k: Chosen(v.states, held_values(events[k])) for k, v in anchors.bases().items()}


def _about_anchors(anchors: Anchors) -> list[str]:
    return [
        f"The layer {name!r} needs more anchors than its outputs, groups and rows leave room for, "
        "so its width limits the answer. Fit fewer outputs or groups at a time. On many rows, do "
        "any work across rows, such as standardising, outside the model, so that they can be split."
        for name, excess in anchors.excess.items()
        if excess > 30
    ]
