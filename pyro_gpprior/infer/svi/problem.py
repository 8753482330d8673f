"""A model on as many of its rows as the search for its hyperparameters can begin with."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..._util.pyro_compat import validation
from ..._util.random import seeded
from ...network.groups import Groups
from ...nn.events import ZeroResults
from ...program.arguments import Model
from ...program.minibatch import check_missing_values, rows_are_separate
from ...program.sites import Run
from ...program.summary import Program
from .. import budget
from ..data.batches import Batches
from ..data.feed import Feed
from ..data.rows import Rows
from ..tracked import TRACKED_ROWS

_PROBED_ROWS, _ROWS_AT_ONCE, _LONGEST_RUN = 64, 2**18, 64


@dataclass(frozen=True)
class Problem:
    """``program`` has all the rows, unless the problem ``is_large``."""

    model: Model
    rows: Rows
    program: Program
    is_large: bool

    @classmethod
    def of(cls, model: Model, rows: Rows) -> "Problem":
        is_large = rows.total > budget.EXACT_ROWS and can_be_split(model, rows)
        if is_large:
            check_missing_values(model, rows.data, rows.keys, _PROBED_ROWS)
        program = Program.start(model, rows.sample(budget.SAMPLED_ROWS if is_large else rows.total))
        if is_large and any(event.groups for event in program.run.layers.evaluated):
            rows = rows.in_runs(_runs_of_groups(model, rows))
            program = Program.start(model, rows.sample(budget.SAMPLED_ROWS))
        return cls(model, rows, program, is_large)

    @property
    def repeats(self) -> float:
        """The rows that each of the program's stands for."""
        return self.rows.total / budget.SAMPLED_ROWS if self.is_large else 1.0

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
