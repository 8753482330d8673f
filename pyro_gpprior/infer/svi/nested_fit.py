"""``run_svi``'s own method, nested inference, from the search to the posterior."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ..._util.heap import warm_heap
from ..._util.progress import progress
from ..._util.random import reseed
from ..._util.warnings import PosteriorWarning, warn
from ...io.container import interpreting
from ...io.posterior import Fit
from ...latent.model import LatentModel
from ...network.chosen import Chosen, described
from ...nn.events import Layer
from ...program.arguments import Arguments
from ...program.identity import fit_seed
from ...program.parameters import OneOfTheDraws, whole_value
from ...program.sites import Run
from .. import budget
from ..keeping import kept
from ..learned.fixed_effects import Redrawn, fixed_effects
from ..learned.held_out import HeldOut
from ..learned.learner import BATCH_SIZE, Learner, Recipe
from ..learned.learning import Learned, Learning
from ..nested import checks, early_stopping
from ..nested.anchors import Anchors, most_anchors
from ..nested.draws import Drawing, Draws
from ..nested.mode import Mode, factorised_if_costly, new_search, wants_only_predictions
from ..nested.optimise import Search
from ..nested.rivals import with_rivals
from ..nested.weighing import Weighing
from ..posterior import Posterior
from ..record import Recorder, Solved
from ..training.journal import Journal
from ..training.signals import deferred_signals
from ..training.trainer import NotFinite
from ..update.seen import Seen
from ..width import too_narrow
from .mend import is_affordable
from .notes import Notes
from .options import Options
from .plan import about_frozen, hidden_sites
from .problem import Problem, can_be_split
from .result import held_out_losses, with_validation
from .scaling import Scaling

logger = logging.getLogger("pyro_gpprior")

_STREAM = 2**22
_DRAWS_TO_SCORE, _NETWORK_STEPS = 8, 30
_STILL_MOVING = (
    "SVI has not converged: the hyperparameters or parameters were still moving at the end. "
    "Standardise the data, so that the values are of order one, or give the parameters priors."
)

# Given a fit's loss on any rows, a better posterior from learned hidden layers, or None.
Rival = Callable[[Callable[[Arguments], Tensor]], Posterior | None]


class NestedFit:
    """``model`` is the problem's, with the layers ``frozen``.

    Afterwards, ``doubt`` says why the posterior failed its check, if it did, on its ``bases``.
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
        model = factorised_if_costly(model)
        self.problem, self.model, self.options, self.frozen = problem, model, options, frozen
        self.feed, self.rows, self.rival = problem.feed(), problem.rows, rival
        self.notes = Notes(problem, options, self.feed, len(model.joint.start))
        self.seed = self.rows.ranks.gather(fit_seed(options.seed, problem.program))[0]
        self.losses: list[float] = []
        self.doubt: str | None = None
        self.bases: dict[str, Chosen] = {}
        # What to say of a stage that was interrupted.
        self.shortfall: str | None = None
        self._scaling = Scaling(problem, model, options.num_samples)
        self._trained: tuple[Learning, Learner] | None = None

    def posterior(self) -> Posterior:
        warm_heap()
        with progress(desc=self.title, quiet=self.options.quiet) as bar:
            search = self.search(bar)
            fallbacks = (partial(way, search) for way in (self._of_one_solve, self._of_search))
            return kept(partial(self._finished, search), self._of_learner, *fallbacks)

    def search(self, bar: tqdm) -> Search:
        notes, scaling = self.notes, self._scaling
        if "theta" not in notes.values:
            self._reseed(0)
            mode, rows = None, 0
            try:
                with self._journal():
                    mode = Mode.start(self.model, bar)
                    mode = self.climb(mode)
                rows = max(len(mode.model.data.inputs), scaling.rows_searched)
            except KeyboardInterrupt:
                if mode is None:
                    raise
                self.shortfall = "Interrupted during the search: the fit is unfinished."
                warn(self.shortfall, PosteriorWarning)
                notes.is_kept = False
            notes.values.pop("journal", None)
            search = mode.search
            notes.add(
                theta=search.theta,
                covariance=search.posterior_covariance(mode.here),
                losses=torch.tensor(search.losses, dtype=torch.float64),
                state=torch.tensor([rows, search.is_settled]),
                rivals=search.rivals,
                is_free=torch.ones(len(search.theta), dtype=torch.bool) & search.is_free,
                reach=torch.tensor(scaling.reach),
            )
        saved = notes.values
        search = new_search(self.model, saved["theta"], bar, saved.get("is_free", True))
        search.measured, search.rivals = saved["covariance"], saved.get("rivals", search.rivals)
        scaling.rows_searched, search.is_settled = saved.get("state", torch.tensor([0, 1])).tolist()
        self.losses, scaling.reach = saved["losses"].tolist(), int(saved.get("reach", 0))
        return search

    @contextmanager
    def _journal(self) -> Iterator[None]:
        notes = self.notes
        if not notes.file:
            yield
            return
        saved, every = notes.values.get("journal"), notes.file.every
        with interpreting(notes.file.path, "checkpoint"):
            journal = Journal(saved, lambda whole: notes.keep(journal=whole), every)
        with deferred_signals(termination=True, at_once=True), journal.open():
            yield

    def climb(self, mode: Mode) -> Mode:
        (mode := self._with_network_trained(mode)).climb()
        # Every climb would end at another place on a ring.
        is_alone = wants_only_predictions(self.model) or Weighing(mode).symmetries.rings
        return self._scaling.climb(mode if is_alone else with_rivals(mode))

    def _with_network_trained(self, mode: Mode) -> Mode:
        large, steps = early_stopping.network_of(mode), self.options.num_steps
        is_small, theta = large is None, None
        if not (is_network := early_stopping.before_layers(mode) if large is None else large).any():
            return mode
        may_stop = self.rows.total >= early_stopping.FEWEST_ROWS and (is_small or not steps)
        if may_stop and can_be_split(self.problem.model, self.rows):
            theta = early_stopping.best_on_held_out(mode, self.rows, is_small=is_small)
        elif not is_small:
            theta = early_stopping.after_steps(mode, steps or _NETWORK_STEPS)
        return mode if theta is None else early_stopping.held(mode, theta, is_network)

    def _finished(self, search: Search) -> Posterior:
        self._reseed(1)
        if self.shortfall:
            return self.recorded(self._one_solve(search))
        scaling = self._scaling
        is_whole = scaling.rows_searched >= self.rows.total and not scaling.reach
        mode = Mode.at(scaling.whole if is_whole else self.model, search)
        if scaling.reach and (local := scaling.local(mode)) and not local.anchors.lacking:
            draws = scaling.by_neighbours(mode, local)
        elif is_whole or not self.problem.is_large:
            draws = Drawing(mode, self.options.num_samples).draws()
        elif scaling.are_used(anchors := scaling.anchors(mode)):
            draws = Drawing(mode, 0).on(anchors, scaling.swept(mode, anchors))
        else:
            draws = self._by_contest(mode, anchors)
            draws = replace(draws, doubt=draws.doubt or scaling.doubt(mode))
        search.bar.close()
        # Exact targets drive a noise to its floor, along which no search or chain can settle.
        if not (search.is_settled or (search.theta < self.model.joint.floor + 1).any()):
            draws = self._unsettled(draws)
        self.doubt, self.bases = self.rows.ranks.gather(draws.doubt)[0], draws.bases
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
        return self._salvaged(self._one_solve(search))

    def _one_solve(self, search: Search) -> Draws:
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
        return replace(draws, faults=faults)

    def _of_search(self, search: Search) -> Posterior:
        values = self.model.joint.constrained(search.theta.repeat(self.options.num_samples, 1))
        return self._salvaged(Draws(values, {}, search.theta, "only the hyperparameters' mode"))

    def _by_contest(self, mode: Mode, anchors: Anchors) -> Draws:
        """A learned layer must beat neighbours or, where those cannot be tried, anchors."""
        scaling = self._scaling
        local = scaling.local(mode) if self.rows.total <= budget.ROWS_FOR_A_CONTEST else None
        local = local and replace(local, is_loose=True)
        z = scaling.coordinates(mode, local) if local else None
        learning = Learning(HeldOut.of(mode, self.rows, z))
        rivals = scaling.log_densities(local, learning.held_out) if local else [-math.inf]
        learner = self.train(learning, rivals[0])
        learned = learner and learning.finish(learner)
        if learned and learning.leads(learned.log_density + learned.in_regions, sum(rivals)):
            is_worse = not (
                local or learned.is_corrected
            ) and learned.log_density < learning.log_density(anchors)
            if not self.rows.ranks.gather(is_worse)[0]:
                return self.of_learned(learning, self._with_effects_as_written(mode, learned))
        return scaling.by_neighbours(mode, local) if local else scaling.swept(mode, anchors)

    def _with_effects_as_written(self, mode: Mode, learned: Learned) -> Learned:
        if not fixed_effects(self.model):
            return learned
        written = None if wants_only_predictions(self.model) else self._scaling.as_written(mode)
        if not (written or learned.is_corrected):  # A correction needs the gains in any case.
            return learned
        finish = Redrawn.of(learned.found, learned.bases, written or learned.found)
        return learned._replace(found=learned.found.but(finish=finish))

    def train(self, learning: Learning, rival: float = -math.inf) -> Learner | None:
        """``None`` if it is unlikely to reach a ``rival`` log density of the held-out rows."""
        if self.shortfall:
            raise KeyboardInterrupt
        notes, options = self.notes, self.options
        size = options.batch_size or BATCH_SIZE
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
            self.shortfall = trainer.shortfall
            if trainer.losses and not learning.counts:
                error.posterior = self.recorded(self.of_learned(learning, learning.finish(learner)))
            raise
        finally:
            if trainer.losses:
                self.losses, self._trained = trainer.losses, (learning, learner)
            self.shortfall = trainer.shortfall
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
        if narrow and self.rival and not self.shortfall:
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
        if not self.shortfall:
            freedom = draws.degrees_of_freedom
            fit = replace(fit, log_evidence=draws.log_evidence, degrees_of_freedom=freedom)
        return self._posterior(with_validation(self.problem, options, recorder, fit), draws.solved)

    def _method(self, draws: Draws) -> str:
        apart = ", a class at a time" * self.model.is_factorised
        apart += f", about {draws.modes} modes of the latents" * (draws.modes > 1)
        return f"SVI with {draws.method}{apart}{about_frozen(self.frozen)}{described(draws.bases)}"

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
        fit = replace(fit, losses=torch.tensor(self.losses)).unfinished(self.shortfall)
        seen = Seen.of(self._data, solved)
        return Posterior(self.problem.model, fit, self._data, OneOfTheDraws(fit.samples), seen)

    def _reseed(self, stage: int) -> None:
        """A resume skips some stages, which must not change the rest."""
        reseed(self.seed, _STREAM, stage)
