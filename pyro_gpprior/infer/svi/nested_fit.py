"""``run_svi``'s own method, nested inference, from the search to the posterior."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..._util.heap import warm_heap
from ..._util.progress import progress
from ..._util.random import reseed
from ..._util.warnings import PosteriorWarning, warn
from ...gaussian.cells import dimension
from ...io.posterior import Fit
from ...latent.model import LatentModel
from ...network.chosen import described
from ...nn.events import Layer
from ...program.arguments import Arguments
from ...program.identity import fit_seed
from ...program.parameters import OneOfTheDraws, whole_value
from ...program.sites import Run
from .. import budget
from ..keeping import kept
from ..learned.held_out import HeldOut
from ..learned.learner import Learner, Recipe
from ..learned.learning import Learned, Learning
from ..nested import checks, early_stopping
from ..nested.anchors import Anchors, copies, most_anchors, terms_on
from ..nested.draws import Drawing, Draws, about, wants_only_predictions
from ..nested.local import Local, reach_for
from ..nested.mode import Mode, new_search
from ..nested.optimise import Search
from ..nested.plug_in import PlugIn, Sweep, moving_columns
from ..nested.rivals import with_rivals
from ..nested.solvers import Costed
from ..posterior import Posterior
from ..record import Recorder, Solved
from ..training.trainer import NotFinite
from ..update.seen import Seen
from ..width import too_narrow
from .mend import is_affordable
from .notes import Notes
from .options import Options
from .plan import about_frozen, hidden_sites
from .problem import Problem, can_be_split
from .result import held_out_losses, with_validation

logger = logging.getLogger("pyro_gpprior")

_STREAM = 2**22
_BATCH_SIZE, _DRAWS_TO_SCORE, _NETWORK_STEPS = 512, 8, 30
_STILL_MOVING = (
    "SVI has not converged: the hyperparameters or parameters were still moving at the end. "
    "Standardise the data, so that the values are of order one, or give the parameters priors."
)
_ON_A_SAMPLE = (
    "The hyperparameters were fitted on {:,} of the rows, so their intervals are wider than all "
    "the rows would make them."
)

# Given a fit's loss on any rows, a better posterior from learned hidden layers, or None.
Rival = Callable[[Callable[[Arguments], Tensor]], Posterior | None]


class NestedFit:
    """``model`` is the problem's, with the layers ``frozen``.

    Afterwards, ``doubt`` says why the posterior failed its check, if it did.
    """

    title = "Nested inference"

    def __init__(
        self,
        problem: Problem,
        model: LatentModel,
        options: Options,
        frozen: Sequence[Layer] = (),
        rival: Rival | None = None,
    ) -> None:
        self.problem, self.model, self.options, self.frozen = problem, model, options, frozen
        self.feed, self.rows, self.rival = problem.feed(), problem.rows, rival
        held_out = options.held_out(self.rows.data, self.rows.keys)
        self.notes = Notes(
            options, held_out, self.feed, problem.program.run, len(model.joint.start)
        )
        self.seed = self.rows.ranks.gather(fit_seed(options.seed, problem.program))[0]
        self.losses: list[float] = []
        self.doubt: str | None = None
        self._rows_searched, self._is_interrupted = 0, False
        # That of the neighbours, if the search took them.
        self._reach = 0
        self._trained: tuple[Learning, Learner] | None = None

    def posterior(self) -> Posterior:
        warm_heap()
        with progress(desc=self.title, quiet=self.options.quiet) as bar:
            search = self.search(bar)
            fallbacks = (partial(way, search) for way in (self._of_one_solve, self._of_search))
            return kept(partial(self._finished, search), self._of_learner, *fallbacks)

    def search(self, bar: tqdm) -> Search:
        notes = self.notes
        if "theta" not in notes.values:
            self._reseed(0)
            mode, rows = Mode.start(self.model, bar), 0
            try:
                mode = self.climb(mode)
                rows = len(mode.model.data.inputs)
            except KeyboardInterrupt:
                warn("Interrupted during the search: the fit is unfinished.", PosteriorWarning)
                notes.is_kept, self._is_interrupted = False, True
            search = mode.search
            covariance = search.posterior_covariance(mode.here)
            losses = torch.tensor(search.losses, dtype=torch.float64)
            state = torch.tensor(
                [rows, search.is_settled and not self._is_interrupted, self._reach]
            )
            notes.add(
                theta=search.theta,
                covariance=covariance,
                losses=losses,
                state=state,
                rivals=search.rivals,
            )
        saved = notes.values
        search = new_search(self.model, saved["theta"], bar)
        search.measured, search.rivals = saved["covariance"], saved.get("rivals", search.rivals)
        self.losses = saved["losses"].tolist()
        flags = [*saved.get("state", torch.tensor([0, 1])).tolist(), 0]
        self._rows_searched, search.is_settled, self._reach = flags[0], bool(flags[1]), flags[2]
        return search

    def climb(self, mode: Mode) -> Mode:
        """On as many rows as few anchors leave room for."""
        mode = self._with_network_trained(mode)
        mode.climb()
        if not wants_only_predictions(mode.model):
            mode = with_rivals(mode)
        if searched := self._by_neighbours(mode):
            return searched
        if not self.problem.is_large:
            if mode.model.shape[0] <= budget.EXACT_ROWS:
                mode.refine(measures=True)
            return mode
        if not self._are_anchors_used(anchors := self._anchors_for_all(mode)):
            return mode
        rows = len(mode.model.data.inputs)
        count = int(
            rows * budget.SEARCH_ON_MORE_ROWS / Costed.in_weight_space(mode.terms(anchors)).work
        )
        if count > rows:
            more = (
                self._whole if count >= self.rows.total else self.model.on(self.rows.sample(count))
            )
            return mode.on_more_rows(
                Costed.in_weight_space(terms_on(more, anchors.bases())), anchors
            )
        mode.refine()
        return mode

    def _by_neighbours(self, mode: Mode) -> Mode | None:
        """If they give the model's own posterior, and no learned layer is likely to beat it."""
        if (local := Local.find(mode, self.problem.repeats)) is None:
            return None
        if self.problem.is_large and dimension(local.on(mode.model).coordinates(mode.theta)) > 3.5:
            return None
        models = self._patches(local, mode)
        held = Drawing(mode, 0).held(local.anchors)
        if not (count := local.solved(models[0], mode.theta, held, mode.objective).neighbours):
            return None
        self._reach = reach_for(count)
        return replace(local, reach=self._reach).climb(mode, models)

    def _patches(self, local: Local, mode: Mode) -> list[LatentModel]:
        is_large = self.problem.is_large
        return local.patches(mode, self._whole, self.rows.keys) if is_large else [self.model]

    def _with_neighbours(self, mode: Mode, local: Local) -> Draws:
        """One solve at the mode, over all the rows."""
        drawing, near = Drawing(mode, self.options.num_samples), mode.objective.tuned(mode.here)
        whole, bases = (
            self._whole if self.problem.is_large else self.model,
            drawing.held(local.anchors),
        )
        found = local.solved(whole, mode.theta, bases, near, moving_columns(mode))
        draws, conditional = drawing.of(found, found.bases), found.solution.conditional
        if not found.solution.is_settled:
            return replace(draws, doubt="the Gaussian approximation of its latents does not settle")
        if self.problem.is_large:
            return self._on_a_sample(draws)
        cavity = conditional.pseudo.cavity(conditional.marginals)
        return replace(draws, faults=checks.about_calibration(whole, mode.theta, cavity))

    def _on_a_sample(self, draws: Draws) -> Draws:
        rows = self._rows_searched or len(self.model.data.inputs)
        if rows >= self.rows.total or not self.model.joint.latents.size:
            return draws
        return replace(draws, caveats=[*draws.caveats, _ON_A_SAMPLE.format(rows)])

    def _with_network_trained(self, mode: Mode) -> Mode:
        if (is_network := early_stopping.network_of(mode)) is None:
            return mode
        steps, has_spare_rows = (
            self.options.num_steps,
            self.rows.total >= early_stopping.FEWEST_ROWS,
        )
        if not steps and has_spare_rows and can_be_split(self.problem.model, self.rows):
            theta = early_stopping.best_on_held_out(mode, self.rows)
        else:
            theta = early_stopping.after_steps(mode, steps or _NETWORK_STEPS)
        return early_stopping.held(mode, theta, is_network)

    @cached_property
    def _whole(self) -> LatentModel:
        return self.model.on(self.rows.sample(self.rows.total))

    def _finished(self, search: Search) -> Posterior:
        self._reseed(1)
        if self._reach and (
            local := Local.find(mode := Mode.at(self.model, search), self.problem.repeats)
        ):
            draws = self._with_neighbours(mode, replace(local, reach=self._reach))
        elif self.problem.is_large and (self._reach or self._rows_searched < self.rows.total):
            draws = self._many_rows(Mode.at(self.model, search))
        else:
            mode = Mode.at(self._whole if self.problem.is_large else self.model, search)
            draws = Drawing(mode, self.options.num_samples).draws()
        search.bar.close()
        if not search.is_settled and not self._is_interrupted:
            draws = self._unsettled(draws)
        self.doubt = self.rows.ranks.gather(draws.doubt)[0]
        return self._salvaged(draws) if self.doubt else self.recorded(draws)

    def _unsettled(self, draws: Draws) -> Draws:
        """NUTS needs no mode, but it cannot move a parameter."""
        if not self.model.joint.leaves and is_affordable(self.problem):
            return replace(draws, doubt="the search for its hyperparameters does not settle")
        return replace(draws, faults=[_STILL_MOVING, *draws.faults])

    def _of_learner(self) -> Posterior:
        """The ranks cannot finish a learner unless all of them were stopped alike."""
        if self._trained is None or self.rows.ranks.count > 1:
            raise LookupError("There is no learner to finish.")
        learning, learner = self._trained
        return self._salvaged(self.of_learned(learning, learning.finish(learner)))

    def _of_one_solve(self, search: Search) -> Posterior:
        """A quick one at the mode, on the rows that the search began with."""
        mode, faults = Mode.at(self.model, search), []
        anchors = mode.anchors(most_anchors(self.model, budget.SALVAGE))
        if self.problem.is_large:
            faults.append(
                f"Its functions have seen only {len(self.model.data.inputs):,} of the rows."
            )
        if not anchors.are_enough:
            faults.append("Its functions have too few anchors, so they are too smooth.")
        draws = Drawing(mode, self.options.num_samples).plugged_in(anchors)
        return self._salvaged(replace(draws, faults=faults))

    def _of_search(self, search: Search) -> Posterior:
        values = self.model.joint.constrained(search.theta.repeat(self.options.num_samples, 1))
        return self._salvaged(Draws(values, {}, search.theta, "only the hyperparameters' mode"))

    def _anchors_for_all(self, mode: Mode) -> Anchors:
        repeats = self.problem.repeats
        most = most_anchors(mode.model, budget.SOLVE_ON_MANY_ROWS / repeats)
        most = min(most, budget.ANCHORS_ON_MANY_ROWS // copies(mode.model))
        return self.rows.ranks.gather(mode.anchors(most, (), repeats))[0]

    def _are_anchors_used(self, anchors: Anchors) -> bool:
        """A learned layer fits one function, not one a group."""
        return anchors.are_enough or any(call.event.groups for call in self.model.calls)

    def _many_rows(self, mode: Mode) -> Draws:
        if self._are_anchors_used(anchors := self._anchors_for_all(mode)):
            return replace(self._swept(mode, anchors), faults=about(anchors))
        learning = Learning(HeldOut.of(mode, self.rows))
        local = Local.find(mode, self.problem.repeats)
        local = local if self.rows.total <= budget.ROWS_FOR_A_CONTEST else None
        rival = self._score(local, learning.held_out) if local else -math.inf
        learner = self.train(learning, rival)
        learned = learner and learning.finish(learner)
        if local and not (learned and learning.leads(learned.log_density, rival)):
            searched = local.climb(mode, self._patches(local, mode))
            self._rows_searched = len(searched.model.data.inputs)
            return self._with_neighbours(Mode.at(self.model, searched.search), local)
        assert learned
        if local or learned.is_corrected:
            return self.of_learned(learning, learned)
        is_worse = self.rows.ranks.gather(learned.log_density < learning.log_density(anchors))[0]
        return self._swept(mode, anchors) if is_worse else self.of_learned(learning, learned)

    def _score(self, local: Local, held_out: HeldOut) -> float:
        """The log density of the held-out rows, from the others' neighbours."""
        mode, rows = held_out.mode, held_out.training
        model, bases = self.model.on(rows.sample(rows.total)), Drawing(mode, 0).held(local.anchors)
        predicted = local.solved(model, mode.theta, bases, mode.objective).marginals(held_out.model)
        return self.rows.ranks.gather(held_out.refit(mode.theta, predicted).log_density)[0]

    def _swept(self, mode: Mode, anchors: Anchors) -> Draws:
        """One solve at the mode, over all the rows."""
        drawing = Drawing(mode, self.options.num_samples)
        terms = terms_on(mode.model, bases := drawing.held(anchors))
        first = PlugIn.at(mode, terms, mode.here.conditional.pseudo)
        draws = drawing.of(Sweep.of(mode, terms, mode.theta, self.rows).solve(first.mean), bases)
        return self._on_a_sample(draws)

    def train(self, learning: Learning, rival: float = -math.inf) -> Learner | None:
        """``None`` if it is unlikely to reach a ``rival`` log density of the held-out rows."""
        notes, options = self.notes, self.options
        size = options.batch_size or _BATCH_SIZE
        if "recipe" not in notes.values:
            self._reseed(2)
            recipe = learning.recipe(
                self.feed, size, options.seed, options.num_steps, options.quiet, rival
            )
            notes.add(recipe=torch.tensor(recipe, dtype=torch.float64))
        self._reseed(3)
        frequencies, steps, strength = notes.values["recipe"].tolist()
        if not steps:
            return None
        learner = learning.learner(Recipe(int(frequencies), int(steps), strength))
        trainer = learner.trainer(self.feed, size, options.seed)
        try:
            trainer.run(notes.attach(trainer), options.quiet)
        except NotFinite as error:
            if trainer.losses and not learning.counts:
                error.posterior = self.recorded(self.of_learned(learning, learning.finish(learner)))
            raise
        finally:
            if trainer.losses:
                self.losses, self._trained = trainer.losses, (learning, learner)
        self._reseed(4)
        return learner

    def of_learned(
        self, learning: Learning, learned: Learned, is_held: Tensor | None = None
    ) -> Draws:
        """What the held-out rows did not refit keeps the search's spread."""
        mode, tuned = learning.held_out.mode, learned.tuned
        is_tuned = torch.tensor([axis in tuned.axes for axis in mode.search.axes], dtype=torch.bool)
        covariance = mode.search.covariance * torch.outer(~is_tuned, ~is_tuned)
        covariance[torch.outer(is_tuned, is_tuned)] = tuned.covariance.flatten()
        search = replace(new_search(mode.model, mode.theta, mode.search.bar), measured=covariance)
        draws = Drawing(replace(mode, search=search), self.options.num_samples).of(
            learned.found, learned.bases, is_held
        )
        faults = checks.about_calibration(learning.held_out.model, tuned.theta, learned.predicted)
        return replace(draws, faults=faults, solved=None)

    def complaints(self, fit: Fit) -> list[str]:
        """About the layers of a given width, which were frozen."""
        if all(layer.is_auto for layer in self.model.joint.layers.values()):
            return []
        found = too_narrow(self.problem.model, fit, self.feed.shown, is_settled=not fit.bases)
        return self.rows.ranks.gather(
            [text for name, text in found.items() if name not in fit.bases]
        )[0]

    def recorded(self, draws: Draws) -> Posterior:
        return kept(partial(self._checked, draws), partial(self._salvaged, draws))

    @torch.no_grad()
    def _salvaged(self, draws: Draws) -> Posterior:
        self.model.joint.set_parameters(draws.theta)
        params = {name: whole_value(site) for name, site in self.problem.program.run.params.items()}
        with suppress(Exception, KeyboardInterrupt):
            params = self._params()
        fit = self._recorder(draws).salvaged(
            draws.samples, self.options.num_samples, self._method(draws), params
        )
        first = (
            f"This approximation is unsound, because {draws.doubt}."
            if draws.doubt
            else " ".join(fit.caveats)
        )
        return self._posterior(
            replace(fit, caveats=[" ".join([first, *draws.faults]), *draws.caveats])
        )

    @torch.no_grad()
    def _checked(self, draws: Draws) -> Posterior:
        options, recorder, method = self.options, self._recorder(draws), self._method(draws)
        self.model.joint.set_parameters(draws.theta)
        logger.info("run_svi chose %s.", method.removeprefix("SVI with "))
        fit = recorder.fit(
            draws.samples, options.num_samples, method, self._params(), options.quiet
        )
        narrow = self.complaints(fit)
        if narrow and self.rival:
            few = {
                name: value[:: -(-len(value) // _DRAWS_TO_SCORE)]
                for name, value in fit.samples.items()
            }
            thinned = replace(fit, samples=few, num_draws=len(next(iter(few.values()))))
            if better := self.rival(partial(held_out_losses, recorder, thinned, can_split=True)):
                return better
        # One cause is enough to be told of now. The summary gives them all.
        for message in narrow or draws.faults:
            warn(message, PosteriorWarning)
        fit = replace(
            fit, caveats=narrow + draws.faults + draws.caveats, losses=torch.tensor(self.losses)
        )
        return self._posterior(with_validation(self.problem, options, recorder, fit), draws.solved)

    def _method(self, draws: Draws) -> str:
        return f"SVI with {draws.method}{about_frozen(self.frozen)}{described(draws.bases)}"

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
        return Recorder(
            problem.model,
            self.model.joint.program,
            self._data,
            shown,
            row_args,
            draws.bases,
            hidden_sites(self.frozen),
        )

    def _posterior(self, fit: Fit, solved: Solved | None = None) -> Posterior:
        fit, seen = replace(fit, losses=torch.tensor(self.losses)), Seen.of(self._data, solved)
        return Posterior(self.problem.model, fit, self._data, OneOfTheDraws(fit.samples), seen)

    def _reseed(self, stage: int) -> None:
        """A resume skips some stages, which must not change the rest."""
        reseed(self.seed, _STREAM, stage)
