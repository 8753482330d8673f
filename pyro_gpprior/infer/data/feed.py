"""From the arguments of ``run_svi`` to the model and the rows that it trains on."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader

from ..._util.warnings import PerformanceWarning, warn
from ...program.arguments import Arguments, Key, Model
from ...program.codes import check_codes
from ...program.minibatch import check_missing_values, rescaled, rows_are_separate
from ..tracked import TRACKED_ROWS
from .batches import Batches, LoaderBatches
from .ranks import Ranks

_MANY_ROWS_FOR_ONE_STEP = 100_000
_MOST_ROWS_SHARED = 4096
_MOST_ROWS_IN_A_STEP, _BATCH_SIZE = 4096, 1024


@dataclass(frozen=True)
class Feed:
    # With its likelihood scaled from the rows that it is given to those of all the ranks.
    model: Model
    # All the data, unless a DataLoader has it.
    data: Arguments | None
    # Rows like one step's, and rows to keep function values for. Both are the same on every rank.
    example: Arguments
    shown: Arguments
    ranks: Ranks
    batches: Batches | None = None
    # Each rank's rows and batch size.
    shards: Sequence[tuple[int, int]] = ()

    @classmethod
    def of(cls, model: Model, data: Arguments, batches: Batches | None, ranks: Ranks) -> "Feed":
        if batches is None:
            if len(data.inputs) > _MANY_ROWS_FOR_ONE_STEP:
                warn(
                    f"Every step will use all {len(data.inputs):,} rows, which is slow. Pass "
                    "batch_size=1024, unless the model subsamples them itself.",
                    PerformanceWarning,
                )
            return cls(model, data, data, data, ranks)
        check_missing_values(model, batches.data, batches.keys, batches.size)
        shards = ranks.gather((batches.rows, batches.size))
        rows = sum(rows for rows, _ in shards)
        ranks = dataclasses.replace(ranks, share=batches.rows / rows)
        pool = batches if ranks.count == 1 else _pooled(batches, ranks, shards)
        example, shown = pool.spread(pool.size), pool.spread(min(pool.held, TRACKED_ROWS))
        whole = None if isinstance(batches, LoaderBatches) else data
        model = rescaled(model, example, pool.spread(pool.size + 1), pool.keys[0], rows)
        return cls(model, whole, example, shown, ranks, batches, shards)

    @classmethod
    def as_pays(
        cls, model: Model, data: Arguments, row_args: Sequence[Key] | None, ranks: Ranks
    ) -> "Feed":
        """On minibatches if there are many rows, and the model proves fit for them."""
        if sum(ranks.gather(len(data.inputs))) > _MOST_ROWS_IN_A_STEP:
            with suppress(ValueError, RuntimeError, IndexError):
                batches = Batches(data, _BATCH_SIZE, row_args)
                if all(ranks.gather(rows_are_separate(model, data, batches.keys))):
                    return cls.of(model, data, batches, ranks)
        return cls.of(
            model, data, Batches(data, None, row_args) if ranks.count > 1 else None, ranks
        )

    @property
    def rows_per_step(self) -> int | None:
        return sum(size for _, size in self.shards) or None

    @property
    def share_per_step(self) -> float:
        return (self.rows_per_step or 1) / (sum(rows for rows, _ in self.shards) or 1)

    @property
    def is_split(self) -> bool:
        """Whether a step on one rank sees only some of the rows."""
        return len(self.shards) > 1 or any(size < rows for rows, size in self.shards)

    def stream(self, seed: int, first_step: int) -> Iterator[Arguments]:
        if self.batches is None:
            return itertools.repeat(self.example)
        stream = self.batches.stream(seed, first_step)
        return stream if self.data else self._checked(stream)

    def _checked(self, stream: Iterator[Arguments]) -> Iterator[Arguments]:
        """A loader's later batches may be the first to hold a missing code."""
        checked = set[Key]()
        for batch in stream:
            if batch.gaps.keys() - checked:
                check_codes(self.model, batch)
                checked.update(batch.gaps)
            yield batch


def read_rows(
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    batch_size: int | None,
    row_args: Sequence[Key] | None,
    ranks: Ranks,
) -> tuple[Arguments, Batches | None]:
    if args and isinstance(args[0], DataLoader):
        if batch_size is not None or row_args is not None:
            raise ValueError("A DataLoader makes its own batches. Drop batch_size and row_args.")
        batches = LoaderBatches(args[0], Arguments.of(args[1:], kwargs))
        return batches.data, batches
    data = Arguments.of(args, kwargs)
    if (columns := ranks.gather(data.columns)[0]) != data.columns:
        data = Arguments.of(args, kwargs, like=Arguments({}, columns))
    if batch_size is not None or ranks.count > 1:
        return data, Batches(data, batch_size, row_args)
    return data, None


def _pooled(batches: Batches, ranks: Ranks, shards: Sequence[tuple[int, int]]) -> Batches:
    """Some rows of every shard, so that all the ranks choose the same guide and start."""
    own = batches.spread(min(batches.held, _MOST_ROWS_SHARED // ranks.count + 1))
    return Batches(pooled(own, batches.keys, ranks), sum(size for _, size in shards), batches.keys)


def pooled(own: Arguments, keys: list[Key], ranks: Ranks) -> Arguments:
    """The rows of every rank's ``own``."""
    parts = ranks.gather(Arguments({key: own.values[key].cpu() for key in keys}))
    if any(list(part.values) != keys for part in parts):
        raise ValueError("The ranks disagree on which arguments hold rows. Pass row_args.")
    if not ranks.is_explicit and len({part.digest() for part in parts}) == 1:
        raise ValueError(
            "Every rank holds the same rows, which would count once for each. Give each its own "
            "shard, or pass distributed=False. If the shards do differ, pass distributed=True."
        )
    rows = Arguments.joined(parts, keys).values
    values = {k: rows[k].to(v.device) if k in rows else v for k, v in own.values.items()}
    return dataclasses.replace(own, values=values)
