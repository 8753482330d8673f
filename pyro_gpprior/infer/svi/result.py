"""From a guide, as it stands, to a ``Posterior``."""

import dataclasses
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

from ..._util.random import seeded
from ..._util.warnings import PosteriorWarning, warn
from ...io.posterior import Fit
from ...network.chosen import described
from ...nn.tags import is_weight
from ...program.arguments import Arguments
from ...program.identity import fit_seed
from ...program.likelihood import likelihood_terms
from ...program.parameters import FittedGuide, KeepOwnValues, leaf_of, whole_value
from ...program.replay import Replay
from ...program.sites import Run, Site
from ..calibration import PREDICTIVE_DRAWS
from ..data.feed import Feed
from ..keeping import kept
from ..posterior import Posterior
from ..record import Draws, Recorder, of_each_draw
from ..training.trainer import Trainer
from ..width import too_narrow
from .conditional import ConditionalGuide
from .judge import SHORTEST_FIT, Judge
from .objective import Objective
from .options import Options
from .plan import Plan, hidden_sites
from .problem import Problem

_DRAW_STREAM = 2**19
_VALIDATION_DRAWS = 8
_VALIDATION_ROWS_AT_ONCE = 65_536


@dataclass(frozen=True)
class Result:
    recorder: Recorder
    feed: Feed
    objective: Objective
    seed: int
    held_out: Arguments | None = None

    @property
    def plan(self) -> Plan:
        return self.objective.plan

    @cached_property
    def draw_seed(self) -> int:
        """The same on every rank, as the program's rows are."""
        return fit_seed(self.seed, self.recorder.program)

    def posterior(self, num_samples: int, quiet: bool, trainer: Trainer) -> Posterior:
        finish = partial(self._finished, num_samples, quiet, trainer)
        try:
            return kept(finish, partial(self.salvaged, num_samples, trainer))
        except torch.linalg.LinAlgError as error:
            if trainer.is_whole or not hasattr(error, "posterior"):
                raise
            return error.posterior  # What stopped the training is the news.

    @torch.no_grad()
    def salvaged(self, count: int, trainer: Trainer) -> Posterior:
        """With the draws that can still be made, and the guide."""
        plan, example = self.plan, self.feed.example
        used, own, samples = plan.program.run, dict[str, Site](), dict[str, Tensor]()
        with seeded(self.draw_seed, _DRAW_STREAM):
            with suppress(Exception, KeyboardInterrupt):
                used = Run.of(plan.guided, example)
                own = Run.of(plan.guide, example).params
            # The output weights beneath another guide need the model, which may be what failed.
            others = [k for k in used.latents if k not in used.where(is_weight)]
            for names in (list(used.latents), others):
                with suppress(Exception, KeyboardInterrupt):
                    samples = self._draws(names, count, quiet=True)
                    break
            params = {name: whole_value(site) for name, site in used.params.items()}
            fit = self.recorder.salvaged(samples, count, self._method, params)
        return self._with_guide(fit, own, trainer)

    def _finished(self, num_samples: int, quiet: bool, trainer: Trainer) -> Posterior:
        guide, has_warned = self.plan.guide, bool(self.plan.warnings) or trainer.is_unsettled
        fit = self._fit(num_samples, quiet)
        with torch.no_grad():
            own = Run.of(guide, self.feed.example).params
        is_settled = trainer.step >= SHORTEST_FIT and not has_warned
        narrow = self._too_narrow(fit, is_settled) if trainer.is_whole else []
        verdict = self._verdict(fit, trainer)
        # One cause is enough to be told of now. The summary gives them all.
        for message in narrow or (() if has_warned else verdict):
            warn(message, PosteriorWarning)
        caveats = [*self.plan.caveats, *narrow, *verdict]
        return self._with_guide(dataclasses.replace(fit, caveats=caveats), own, trainer)

    def _with_guide(self, fit: Fit, own: Mapping[str, Site], trainer: Trainer) -> Posterior:
        """``own`` are the guide's parameters."""
        guide = self.plan.guide
        params = fit.params | {name: whole_value(site) for name, site in own.items()}
        if isinstance(guide, ConditionalGuide):
            guide.hold(fit.params)
        fit = dataclasses.replace(
            fit,
            params=fit.params if isinstance(guide, nn.Module) else params,
            losses=torch.tensor(trainer.losses),
            validation_losses=list(trainer.validation_losses.items()),
        )
        fit, guide = fit.unfinished(trainer.shortfall), self._standalone_guide(own, params)
        return Posterior(self.recorder.model, fit, self.feed.data, guide)

    def held_out_loss(self, rows: Arguments) -> Tensor:
        """Each observation's negative log predictive density, on the same few draws each time."""
        fit = self._fit(_VALIDATION_DRAWS, quiet=True)
        return held_out_losses(self.recorder, fit, rows, self.feed.batches is not None)

    def _too_narrow(self, fit: Fit, is_settled: bool) -> list[str]:
        found = too_narrow(self.recorder.model, fit, self.feed.shown, is_settled=is_settled)
        return self.feed.ranks.gather(list(found.values()))[0]

    def _verdict(self, fit: Fit, trainer: Trainer) -> list[str]:
        if not trainer.is_whole or max(trainer.step, fit.num_draws) < SHORTEST_FIT:
            return []
        judge = Judge(self.recorder.model, self.objective, self.feed, self.held_out, self.seed)
        is_enough = fit.num_draws >= PREDICTIVE_DRAWS
        return judge.complaints(
            lambda: fit if is_enough else self._fit(PREDICTIVE_DRAWS, quiet=True)
        )

    @torch.no_grad()
    def _fit(self, count: int, quiet: bool) -> Fit:
        plan, feed = self.plan, self.feed
        with seeded(self.draw_seed, _DRAW_STREAM):
            used = Run.of(plan.guided, feed.example)
            samples = self._draws(list(used.latents), count, quiet)
            params = {name: whole_value(site) for name, site in used.params.items()}
            return self.recorder.fit(samples, count, self._method, params, quiet)

    def _draws(self, names: list[str], count: int, quiet: bool) -> Draws:
        guide = self.plan.guide
        if not isinstance(guide, ConditionalGuide):
            return _of_guide(guide, self.feed.example, names, count, quiet)
        own = [name for name in names if name not in guide.sites]
        others = _of_guide(guide.others, guide.data, own, count, quiet)
        drawn = others if len(own) == len(names) else others | guide.draw(others, count)[0]
        return {name: drawn[name] for name in names}

    @property
    def _method(self) -> str:
        return f"SVI with {self.plan.description}{described(self.recorder.bases)}"

    def _standalone_guide(self, own: Mapping[str, Site], params: dict[str, Tensor]) -> Any:
        """A guide that still works once the private store is gone and the model is as it was."""
        plan = self.plan
        guide = plan.flow or plan.guide
        if plan.frozen or isinstance(guide, ConditionalGuide) or not isinstance(guide, nn.Module):
            return FittedGuide(guide, params, hidden_sites(plan.frozen), plan.description)
        guide.register_forward_pre_hook(KeepOwnValues({k: leaf_of(s) for k, s in own.items()}))
        return guide


def with_validation(problem: Problem, options: Options, recorder: Recorder, fit: Fit) -> Fit:
    """For a fit that takes no steps on batches, and so scores any validation rows once."""
    if (rows := options.held_out(problem.rows.data, problem.rows.keys)) is None:
        return fit
    (score,) = problem.rows.ranks.mean(
        [held_out_losses(recorder, fit, rows, problem.is_large).mean()]
    )
    return dataclasses.replace(
        fit, validation_losses=[(0 if fit.losses is None else len(fit.losses), float(score))]
    )


def held_out_losses(recorder: Recorder, fit: Fit, rows: Arguments, can_split: bool) -> Tensor:
    """Each observation's negative log predictive density."""
    posterior = Posterior(recorder.model, fit, recorder.data if fit.local_latents else None)
    sites = [name for name in likelihood_terms(recorder.program.run) if name not in fit.held]
    if not sites:
        raise ValueError("validation needs a model with obs= or a factor for each row.")
    options: dict[str, Any] = {
        "model_kwargs": rows.kwargs,
        "batch_size": _VALIDATION_ROWS_AT_ONCE if can_split else None,
        "disable_progbar": True,
    }
    parts = [posterior.log_predictive(*rows.args, sites=[site], **options) for site in sites]
    return -torch.cat([part.flatten() for part in parts]).double()


def _of_guide(guide: Any, data: Arguments, names: list[str], count: int, quiet: bool) -> Draws:
    def read(run: Run) -> Draws:
        return {name: run.sites[name]["value"] for name in names}

    replay = Replay(guide, {}, {}, redraw=False)
    return of_each_draw(replay, data, count, read, "Drawing", quiet) if names else {}
