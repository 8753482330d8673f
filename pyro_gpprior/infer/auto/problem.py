"""A model with ``"auto"`` layers, on as many of its rows as a search in the wide limit can take."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._util.pyro_compat import validation
from ..._util.random import seeded
from ...network.groups import Groups
from ...nn.events import ZeroResults
from ...program.arguments import Model
from ...program.minibatch import check_missing_values, rows_are_separate
from ...program.scales import warn_if_off_scale
from ...program.sites import Run
from ...program.start import with_far_locations_moved
from ...program.summary import Program
from ..record import TRACKED_ROWS
from ..svi.batches import Batches
from ..svi.feed import Feed
from .evidence import Likelihood
from .pilot import MOST_VALUES
from .rows import Rows

# Up to here, every row can be an anchor. Beyond, a sample of the rows finds the hyperparameters.
MOST_EXACT_ROWS, _SAMPLED_ROWS = 10_000, 8192
_PROBED_ROWS, _MOST_ROWS_KEPT_WHOLE = 64, 100_000
_ROWS_AT_ONCE, _LONGEST_RUN = 2**18, 64


@dataclass(frozen=True)
class Problem:
    """``program`` has all the rows, unless the problem ``is_large``."""

    model: Model
    rows: Rows
    program: Program
    is_large: bool

    @classmethod
    def of(cls, model: Model, rows: Rows) -> "Problem":
        is_large = rows.total > MOST_EXACT_ROWS and can_be_split(model, rows)
        if is_large:
            check_missing_values(model, rows.data, rows.keys, _PROBED_ROWS)
        program = Program.start(model, rows.sample(_SAMPLED_ROWS if is_large else rows.total))
        if is_large and any(event.groups for event in program.run.layers.evaluated):
            rows = rows.in_runs(_runs_of_groups(model, rows))
            program = Program.start(model, rows.sample(_SAMPLED_ROWS))
        return cls(model, rows, program, is_large)

    @property
    def repeats(self) -> float:
        """The rows that each of the program's stands for."""
        return self.rows.total / _SAMPLED_ROWS if self.is_large else 1.0

    def likelihood(self, beta: float, *, is_all_wide: bool = False) -> Likelihood | None:
        """``None`` if the layers' functions cannot be integrated out beneath a mode's Gaussian."""
        found = Likelihood.of(self.program, beta, is_all_wide=is_all_wide)
        if found is None or len(found.density.start) > MOST_VALUES:
            return None
        shape = found.density(found.density.start, found.data).shape
        if shape[0] > _MOST_ROWS_KEPT_WHOLE or found.density.is_hierarchical(found.data):
            return None
        warn_if_off_scale(self.program, 1 / self.repeats)
        return Likelihood.of(with_far_locations_moved(self.program), beta, is_all_wide=is_all_wide)

    def feed(self) -> Feed:
        """As a checkpoint knows the data, and as a posterior shows it."""
        rows, example = self.rows, self.program.data
        if not self.is_large and rows.ranks.count == 1:
            return Feed(self.model, example, example, example, rows.ranks)
        shards = rows.ranks.gather((len(rows.members), 0))
        shown = rows.sample(TRACKED_ROWS) if self.is_large else example
        batches = Batches(rows.data, None, rows.keys)
        return Feed(self.model, rows.data, shown, shown, rows.ranks, batches, shards)


@torch.no_grad()
def _runs_of_groups(model: Model, rows: Rows) -> Tensor:
    """For each member. Single rows of many groups would not tell their functions from noise."""
    indexes = []
    for members in rows.members.split(_ROWS_AT_ONCE):
        with seeded(0), validation(False):
            run = Run.of(model, rows.data.take(rows.keys, members), ZeroResults())
        calls = [(e.layer.name, e.groups) for e in run.layers.evaluated if e.groups]
        for name, groups in calls:
            groups.check_fitted(name)
        largest = max((groups for _, groups in calls), key=lambda groups: groups.count)
        indexes.append(largest.index.cpu())
    return Groups(torch.cat(indexes), largest.count).runs(_LONGEST_RUN)


def can_be_split(model: Model, rows: Rows) -> bool:
    return all(rows.ranks.gather(rows_are_separate(model, rows.data, rows.keys)))
