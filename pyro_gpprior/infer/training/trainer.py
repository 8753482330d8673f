"""The SVI loop. Each step is seeded by its number, so its state is all that a resume needs."""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

import msgspec
import torch
from torch import Tensor

from ..._util.heap import warm_heap
from ..._util.progress import progress
from ..._util.random import reseed
from ..._util.warnings import PosteriorWarning, warn
from ...io import checkpoint as saved
from ...program.arguments import Arguments
from ...program.parameters import give_own_memory
from ..data.feed import Feed
from ..data.ranks import RankLost
from .optimisers import FusedAdam, UsersOptimiser
from .resume import Checkpoint
from .schedule import Drift, Schedule
from .signals import deferred_signals

_STEP_STREAM = 2**18
_USUAL_ADVICE = (
    "Standardise the data, check that it is in the likelihood's support, or pass optim= with a "
    "lower learning rate."
)


class NotFinite(FloatingPointError):
    """The loss or its gradient is NaN or infinite. ``posterior`` is that of the last good step."""

    posterior: Any = None


class Loss(Protocol):
    """What a trainer minimises. :class:`Objective` describes each member."""

    description: str
    anneal_steps: int

    def backward(self, batch: Arguments, step: int) -> tuple[float, dict[str, Tensor]]: ...

    def culprit(self, batch: Arguments, leaves: Mapping[str, Tensor]) -> str | None: ...


@dataclass(eq=False)
class Trainer:
    """``validate`` gives the loss of each held-out row. The fit ends when their mean stalls."""

    objective: Loss
    feed: Feed
    leaves: dict[str, Tensor]
    optimiser: FusedAdam | UsersOptimiser
    schedule: Schedule
    seed: int
    validate: Callable[[], Tensor] | None
    patience: int

    def __post_init__(self) -> None:
        self.drift, self.last_good, self.is_updating = Drift(), self._snapshot(), False
        self.losses: list[float] = []
        self.validation_losses: dict[int, float] = {}
        self.best: saved.Snapshot | None = None
        # Whether it ran to its end, and whether it was still moving there.
        self.is_whole = self.is_unsettled = False

    @property
    def step(self) -> int:
        return len(self.losses)

    @property
    def shortfall(self) -> str | None:
        """What to say of a run that did not reach its end."""
        step, end = self.step, self.schedule.end
        text = f"Interrupted at step {step} of {end}: the fit is unfinished."
        return None if self.is_whole else text

    def run(self, checkpoint: Checkpoint | None, disable_progbar: bool) -> None:
        warm_heap()
        is_writer = checkpoint is not None and self.feed.ranks.index == 0
        with deferred_signals(termination=checkpoint is not None) as signals:
            try:
                self._loop(checkpoint if is_writer else None, signals, disable_progbar)
                is_whole = True
            except KeyboardInterrupt:
                is_whole = False
            except RankLost:
                if checkpoint is not None:
                    checkpoint.save(self.state())
                raise
            except NotFinite:
                self._go_back_to(self.last_good)
                raise
            if self.is_updating:  # A second interrupt fell inside the optimiser's step.
                self._go_back_to(self.last_good)
            with suppress(KeyboardInterrupt):
                if checkpoint is not None and is_writer and not self.is_updating:
                    checkpoint.save(self.state())
                if is_whole:
                    self._keep_the_better_state()
        self.is_whole = is_whole
        if self.shortfall:
            warn(self.shortfall, PosteriorWarning)
        elif not self.schedule.is_stopping and (name := self.drift.unsettled(self.leaves)):
            self.is_unsettled = True
            warn(
                f"SVI has not converged: {name} was still moving steadily at the end. Raise "
                "num_steps, or standardise the data so that the values are of order one.",
                PosteriorWarning,
            )

    def state(self) -> saved.Training:
        schedule = msgspec.convert(self.schedule, saved.Schedule, from_attributes=True)
        drift = saved.Drift(self.drift.steps, self.drift.totals)
        losses = torch.tensor(self.losses, dtype=torch.float64)
        states = self._snapshot(), self.best, self.optimiser.state(self.leaves)
        return saved.Training(*states, schedule, drift, losses, self.validation_losses)

    def load(self, state: saved.Training) -> None:
        self.last_good, self.best = state.current, state.best
        self._go_back_to(self.last_good)
        self.optimiser.load(self.leaves, state.optimiser)
        self.schedule = Schedule(**msgspec.structs.asdict(state.schedule))
        self.drift = Drift(state.drift.steps, state.drift.totals)
        self.losses, self.validation_losses = state.losses.tolist(), state.validation_losses

    def _loop(self, checkpoint: Checkpoint | None, signals: list[int], quiet: bool) -> None:
        batches, title = self.feed.stream(self.seed, self.step), self.objective.description
        quiet = quiet or self.feed.ranks.index > 0
        with progress(desc=f"SVI with {title}", initial=self.step, quiet=quiet) as bar:
            while self._should_go_on():
                if checkpoint is not None and self.step % checkpoint.every == 0:
                    checkpoint.save(self.state())
                self._take_step(next(batches), signals)
                if self.step % 20 == 1:
                    bar.set_postfix_str(f"loss={self.losses[-1]:.5g}", refresh=False)
                bar.total = self.schedule.end
                bar.update()

    def _should_go_on(self) -> bool:
        step, schedule, scores = self.step, self.schedule, self.validation_losses
        is_due = schedule.is_check_due(step) and step >= self.objective.anneal_steps
        if self.validate is not None and is_due and step not in scores:
            (score,) = self.feed.ranks.mean([self.validate().mean()])
            scores[step] = score.nan_to_num(math.inf, math.inf).item()
            best_step = min(reversed(scores), key=scores.__getitem__)
            if best_step == step:
                self.best = self._snapshot()
            has_stalled = sum(checked > best_step for checked in scores) >= self.patience
            if has_stalled and not schedule.is_stopping and step < schedule.end:
                schedule.stop_early(step, cool_down=isinstance(self.optimiser, FusedAdam))
        if step == schedule.end and self.drift.unsettled(self.leaves) and schedule.extend():
            self.drift = Drift()
        return step < schedule.end

    def _keep_the_better_state(self) -> None:
        """The last one, unless the best beats it by more than the held-out rows' noise."""
        if self.validate is None or self.best is None:
            return
        if not math.isfinite(best_loss := min(self.validation_losses.values())):
            warn(
                "The validation rows had no finite loss, so they could not stop the fit. Check "
                "that each is in the likelihood's support.",
                PosteriorWarning,
            )
        if best_loss == self.validation_losses.get(self.step):
            return
        last, last_losses = self._snapshot(), self.validate()
        self._go_back_to(self.best)
        gains = last_losses - self.validate()
        error = gains.std(correction=0) / math.sqrt(len(gains))
        if self.feed.ranks.mean([gains.mean() - 2 * error])[0] <= 0:
            self._go_back_to(last)

    def _take_step(self, batch: Arguments, signals: list[int]) -> None:
        for leaf in self.leaves.values():
            leaf.grad = None
        reseed(self.seed, _STEP_STREAM, self.step)
        advice = _USUAL_ADVICE
        try:
            loss, used = self.objective.backward(batch, self.step)
            give_own_memory(leaf for name, leaf in used.items() if name not in self.leaves)
            self.leaves |= used
        except (ValueError, torch.linalg.LinAlgError) as error:  # What checks make of a NaN.
            if self._culprit(batch) is None:
                raise
            loss = math.nan
            if isinstance(error, torch.linalg.LinAlgError):
                advice = str(error)
        loss, is_stop_wanted = self._share(loss, bool(signals))
        slopes = [leaf.grad.sum().cpu() for leaf in self.leaves.values() if leaf.grad is not None]
        if not math.isfinite(loss + sum(slope.item() for slope in slopes)):
            raise self._not_finite(batch, advice)
        self.last_good, self.is_updating = self._snapshot(), True
        if self.schedule.is_near_end(self.step):
            self.drift.add(self.leaves)
        self.optimiser.step(self.leaves, self.schedule.rate(self.step), loss)
        self.losses.append(loss)
        self.is_updating = False
        if is_stop_wanted:
            raise KeyboardInterrupt

    def _share(self, loss: float, is_stop_wanted: bool) -> tuple[float, bool]:
        """Average the loss and the gradients over the ranks, which all stop if one wants to."""
        if self.feed.ranks.count == 1:
            return loss, is_stop_wanted
        leaves = [leaf for leaf in self.leaves.values() if leaf.requires_grad]
        own = [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad for leaf in leaves]
        status = torch.tensor([loss, is_stop_wanted], dtype=torch.float64)
        status, *slopes = self.feed.ranks.mean([status, *own])
        for leaf, slope in zip(leaves, slopes, strict=True):
            leaf.grad = slope
        return status[0].item(), bool(status[1] > 0)

    def _culprit(self, batch: Arguments) -> str | None:
        reseed(self.seed, _STEP_STREAM, self.step)
        trained = {name: leaf for name, leaf in self.leaves.items() if leaf.requires_grad}
        return self.objective.culprit(batch, trained)

    def _not_finite(self, batch: Arguments, advice: str) -> NotFinite:
        culprit = next(filter(None, self.feed.ranks.gather(self._culprit(batch))), "The loss")
        return NotFinite(
            f"{culprit} is not finite at step {self.step}. {advice} The last good state is kept "
            "as this error's .posterior."
        )

    def _snapshot(self) -> saved.Snapshot:
        parameters = {name: leaf.detach().clone() for name, leaf in self.leaves.items()}
        return saved.Snapshot(parameters, None)

    def _go_back_to(self, snapshot: saved.Snapshot) -> None:
        for name, value in snapshot.parameters.items():
            self.leaves[name].data.copy_(value)
