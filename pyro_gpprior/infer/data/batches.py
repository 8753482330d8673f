"""The rows that each step sees. A step's number decides its batch, so a fit can resume."""

import copy
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils import data as loading

from ..._util.checks import check_count, check_matrix_size
from ..._util.progress import progress
from ..._util.random import reseed
from ...program.arguments import Arguments, Key
from ..tracked import TRACKED_ROWS

_ROUNDS = 4
_LOADER_STREAM = 2**17


class Shuffle:
    """A random order of the rows that is computed where it is needed, and never held whole.

    It is a Feistel network on the two digits of a position, in a base of about ``sqrt(rows)``.
    """

    def __init__(self, rows: int, seed: Sequence[int]) -> None:
        self.rows, self.base = rows, max(math.isqrt(rows - 1) + 1, 4)
        self.tables = np.random.default_rng(seed).integers(self.base, size=(_ROUNDS, self.base))

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        high, low = np.divmod(positions, self.base)
        for table in self.tables:
            high, low = low, (high + table[low]) % self.base
        rows = high * self.base + low
        if (beyond := rows >= self.rows).any():
            rows[beyond] = self(rows[beyond])
        return rows


class Batches:
    """Batches of equal size that visit every row once before repeating any."""

    def __init__(self, data: Arguments, size: int | None, row_args: Sequence[Key] | None) -> None:
        self.data, self.keys = data, data.row_keys(row_args)
        self.rows = self.held = len(data.values[self.keys[0]])
        if self.rows == 0:
            raise ValueError("The data has no rows.")
        self.size = self.rows if size is None else min(check_count(size, "batch_size"), self.rows)

    def stream(self, seed: int, first_step: int) -> Iterator[Arguments]:
        if self.size == self.rows:
            yield from itertools.repeat(self.data)
        epoch, start = divmod(first_step * self.size, self.rows)
        order = Shuffle(self.rows, (seed, epoch))
        while True:
            rows = order(np.arange(start, min(start + self.size, self.rows)))
            start += self.size
            if start >= self.rows:
                epoch, start = epoch + 1, start - self.rows
                order = Shuffle(self.rows, (seed, epoch))
                rows = np.concatenate([rows, order(np.arange(start))])
            yield self.data.take(self.keys, torch.from_numpy(rows))

    def spread(self, count: int) -> Arguments:
        """``count`` evenly spaced rows of those held."""
        rows = torch.linspace(0, self.held - 1, count, dtype=torch.float64).round().long()
        return self.data.take(self.keys, rows)


class LoaderBatches(Batches):
    """A ``DataLoader``'s batches. Only its first rows are held, to check the model on."""

    def __init__(self, loader: loading.DataLoader, others: Arguments) -> None:
        self.loader, self.others = loader, others
        self.first: Arguments | None = None
        rows, first, held = _count_rows(loader), list[Arguments](), 0
        for batch in map(self._read, loader):
            first.append(batch)
            self.first = first[0]
            held += len(batch.inputs)
            if held > TRACKED_ROWS:
                break
        if not first:
            raise ValueError("The DataLoader gives no batches. Check its data and drop_last.")
        keys = first[0].row_keys(None)
        joined = Arguments.joined(first, keys)
        super().__init__(self._with_others(joined), len(first[0].inputs), keys)
        self.rows = rows

    def stream(self, seed: int, first_step: int) -> Iterator[Arguments]:
        # A loader may have state of its own, which only running it again brings back.
        batches = self._epochs()
        for step in itertools.count():
            reseed(seed, _LOADER_STREAM, step)
            batch = self._read(next(batches))
            if 2 * len(batch.inputs) < self.size:  # Alone, a pass's last rows would weigh too much.
                batch = Arguments.joined([batch, self._read(next(batches))], self.keys)
            if step >= first_step:
                yield self._with_others(batch)

    def whole(self) -> Arguments:
        """One pass, joined."""
        entries = self.rows * sum(self.data.values[key][0].numel() for key in self.keys)
        advice = "Pass the rows as a memory map, which is read in place, or pass a guide."
        check_matrix_size(entries, "The DataLoader's rows, which the fit must hold,", advice)
        batches = [self._read(batch) for batch in self.loader]
        return self._with_others(Arguments.joined(batches, self.keys))

    def _epochs(self) -> Iterator[Any]:
        loader = _shuffling(self.loader) if self.size < self.rows else self.loader
        for epoch in itertools.count():
            if isinstance(sampler := _sampler_of(loader), loading.DistributedSampler):
                sampler.set_epoch(epoch)
            batches = iter(loader)
            if (first := next(batches, None)) is None:
                raise ValueError("The DataLoader can be read only once; SVI needs many passes.")
            yield first
            yield from batches

    def _with_others(self, batch: Arguments) -> Arguments:
        def shifted(by_key: Mapping[Key, Any]) -> dict[Key, Any]:
            return {k + len(batch.args) if isinstance(k, int) else k: v for k, v in by_key.items()}

        others, rows = self.others, len((self.first or batch).inputs)
        # A batch's own index is no label of all the rows.
        lookups = {
            key: {path: index for path, index in own.items() if len(index) != rows}
            for key, own in (self.first or batch).indexes.items()
        }
        values = Arguments.by_key([*batch.args, *others.args], others.kwargs | batch.kwargs)
        columns = {**shifted(others.columns), **batch.columns}
        return Arguments(values, columns, batch.gaps, indexes=shifted(others.indexes) | lookups)

    def _read(self, batch: Any) -> Arguments:
        return _as_arguments(batch, self.first)


def _as_arguments(batch: Any, first: Arguments | None = None) -> Arguments:
    """A batch of frames is read by the labels of the ``first``."""
    batch = [batch] if hasattr(batch, "shape") else batch
    args, kwargs = ((), batch) if isinstance(batch, Mapping) else (batch, None)
    if first:
        first.check_lookups(Arguments.by_key(args, kwargs), first.row_keys(None))
    return Arguments.of(args, kwargs, first and Arguments({}, first.columns))


def _sampler_of(loader: loading.DataLoader) -> Any:
    """What chooses single rows, if that is known."""
    sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    return sampler.sampler if isinstance(sampler, loading.BatchSampler) else None


def _shuffling(loader: loading.DataLoader) -> loading.DataLoader:
    """A copy that shuffles, if it does not. Sorted rows would bias a fit towards the last ones."""
    if not isinstance(rows := _sampler_of(loader), loading.SequentialSampler):
        return loader
    key = "sampler" if loader.batch_sampler is None else "batch_sampler"
    loader, batches = copy.copy(loader), copy.copy(getattr(loader, key))
    batches.sampler = loading.RandomSampler(rows.data_source)
    # A loader refuses these as assignments. Workers that persist would keep the old order.
    vars(loader).update({key: batches, "persistent_workers": False})
    return loader


def _count_rows(loader: loading.DataLoader) -> int:
    sampler = _sampler_of(loader)
    if isinstance(sampler, loading.WeightedRandomSampler):
        raise ValueError(
            "A WeightedRandomSampler would give the posterior of other data. Use shuffle=True."
        )
    if isinstance(sampler, loading.RandomSampler | loading.SequentialSampler):
        return len(sampler.data_source)
    if isinstance(sampler, loading.SubsetRandomSampler | loading.DistributedSampler):
        return len(sampler)
    return sum(
        len(_as_arguments(batch).inputs)
        for batch in progress(loader, desc="Counting rows", delay=5)
    )
