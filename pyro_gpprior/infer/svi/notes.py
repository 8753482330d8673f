"""What the stages of a fit have decided, kept in its checkpoint so that a resume skips them."""

import torch
from torch import Tensor

from ...io import checkpoint as saved
from ...io import container
from ..data.feed import Feed
from ..training.resume import Checkpoint
from ..training.trainer import Trainer
from .options import Options
from .problem import Problem

_PREFIX = "notes/"


class Notes:
    """A file holds them among its parameters, which no gradient then moves."""

    def __init__(
        self, problem: Problem, options: Options, feed: Feed, size: int | None = None
    ) -> None:
        """``size`` is that of theta. An older release's had the effects too, and is of no use."""
        held_out, run = options.held_out(problem.rows.data, problem.rows.keys), problem.program.run
        self.file, self.ranks, self.is_kept = options.file, feed.ranks, True
        settings = options.settings(held_out, saved.NESTED, saved.DEFAULT_OPTIMISER)
        self.state = self.file.open(settings, feed, run) if self.file else None
        found = self.state.current.parameters if self.state else {}
        if size is not None and len(found.get(_PREFIX + "theta", range(size))) != size:
            self.state, found = None, {}
        self.values = {
            k.removeprefix(_PREFIX): v for k, v in found.items() if k.startswith(_PREFIX)
        }
        if self.state is None:
            self.add()  # A path that cannot be written should fail before the work.

    def add(self, **values: Tensor) -> None:
        """Every rank takes the first one's."""
        self.keep(**self.ranks.gather(values)[0])

    def keep(self, **values: Tensor) -> None:
        """Without waiting for the other ranks, which a signal may not have reached."""
        self.values |= values
        if self.file and self.is_kept and self.ranks.index == 0:
            start = saved.Schedule(0, may_extend=False, start=0, peak=1.0, is_stopping=False)
            snapshot, losses = saved.Snapshot(self._parameters(), None), torch.empty(0).double()
            state = saved.Training(snapshot, None, {}, start, saved.Drift(0, {}), losses, {})
            try:
                self.file.save(state)
            except KeyboardInterrupt:
                # As in a trainer's last write, it stops the write and spares the finished work.
                if not values:
                    raise

    def attach(self, trainer: Trainer) -> Checkpoint | None:
        """The file for a last stage of Adam, which goes on from where the file left it."""
        trainer.leaves |= self._parameters()
        if self.file and self.state and len(self.state.losses):
            with container.interpreting(self.file.path, "checkpoint"):
                trainer.load(self.state)
        return self.file if self.is_kept else None

    def _parameters(self) -> dict[str, Tensor]:
        return {_PREFIX + name: value for name, value in self.values.items()}
