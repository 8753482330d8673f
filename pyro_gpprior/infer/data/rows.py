"""The rows of a fit by nested inference, which takes samples of them as it sees fit."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ...program.arguments import Arguments, Key
from .batches import Batches, Shuffle
from .feed import pooled
from .ranks import Ranks


@dataclass(frozen=True)
class Rows:
    """This rank's ``data``, of which ``keys`` hold rows. ``members`` chooses among those."""

    data: Arguments
    keys: list[Key]
    ranks: Ranks
    # The rows of all the ranks.
    total: int
    members: Tensor

    @classmethod
    def of(
        cls,
        data: Arguments,
        row_args: Sequence[Key] | None,
        ranks: Ranks,
        seed: int,
        most: int | None = None,
    ) -> "Rows":
        """In a random order. With ``most``, it serves only a :meth:`sample` of up to that many."""
        keys = data.row_keys(row_args) if data.tensors else []
        count = len(data.values[keys[0]]) if keys else 0
        total = sum(ranks.gather(count))
        order = Shuffle(max(count, 1), (seed,))(torch.arange(min(count, most or count)).numpy())
        ranks = replace(ranks, share=count / total if total else 1.0)
        return cls(data, keys, ranks, total, torch.from_numpy(order))

    def in_runs(self, runs: Tensor) -> "Rows":
        """Members with the same entry of ``runs`` follow each other, to be sampled together."""
        labels, inverse = runs.unique(return_inverse=True)
        shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        return replace(self, members=self.members[shuffled[inverse].argsort(stable=True)])

    def sample(self, count: int, skipped: int = 0) -> Arguments:
        """About this many of all the ranks' rows, less the first ``skipped``. The same on each."""
        start, end = (math.ceil(number * self.ranks.share) for number in (skipped, count))
        own = self.members[start:end] if skipped or count < self.total else None
        if own is None and self.ranks.count == 1 and len(self.members) == self._own_rows:
            return self.data
        rows = self.data.take(self.keys, (self.members if own is None else own).sort().values)
        return pooled(rows, self.keys, self.ranks) if self.ranks.count > 1 else rows

    def split(self, count: int) -> tuple["Rows", "Rows"]:
        """All but about ``count`` rows, and those."""
        cut = len(self.members) - math.ceil(count * self.ranks.share)
        return self.only(self.members[:cut]), self.only(self.members[cut:])

    def only(self, members: Tensor) -> "Rows":
        return replace(self, members=members, total=sum(self.ranks.gather(len(members))))

    def chunks(self, size: int, share: float = 1.0) -> Iterator[Arguments]:
        members = self.members[: math.ceil(share * len(self.members))].sort().values
        for part in members.tensor_split(math.ceil(len(members) / size)):
            yield self.data.take(self.keys, part)

    @property
    def _own_rows(self) -> int:
        return len(self.data.values[self.keys[0]]) if self.keys else 0


class Shuffled(Batches):
    """Batches of only the members of some rows."""

    def __init__(self, rows: Rows, size: int) -> None:
        super().__init__(rows.data, min(size, len(rows.members)), rows.keys)
        self.members = rows.members

    def stream(self, seed: int, first_step: int) -> Iterator[Arguments]:
        count = len(self.members) // self.size
        for step in itertools.count(first_step):
            if step == first_step or not step % count:
                order = Shuffle(len(self.members), (seed, step // count))
            chosen = order(torch.arange(self.size).numpy() + step % count * self.size)
            yield self.data.take(self.keys, self.members[chosen])
