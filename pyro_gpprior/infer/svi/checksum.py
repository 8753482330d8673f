"""A checksum of a fit's data that does not depend on how its rows are ordered or sharded."""

import numpy as np

from ...io import container
from ...program.arguments import Arguments, Key
from .feed import Feed

_ROWS_AT_ONCE = 2**14
# The multiplier of the SplitMix64 generator, which spreads every bit of a word over the rest.
_MIXER = np.uint64(0xBF58476D1CE4E5B9)


def checksum(feed: Feed) -> str | None:
    """``None`` for a ``DataLoader``, whose batches may differ at each pass."""
    if (data := feed.data) is None:
        return None
    keys = feed.batches.keys if feed.batches else data.row_keys(None) if data.tensors else []
    total = sum(feed.ranks.gather(_sum_of_row_hashes(data, keys))) % 2**64
    others = Arguments({key: value for key, value in data.values.items() if key not in keys})
    return container.digest([total, others.digest()], {})


def _sum_of_row_hashes(data: Arguments, keys: list[Key]) -> int:
    rows, total = len(data.values[keys[0]]) if keys else 0, 0
    for start in range(0, rows, _ROWS_AT_ONCE):
        parts = [data.values[key][start : start + _ROWS_AT_ONCE].detach().cpu() for key in keys]
        table = np.hstack([part.double().reshape(len(part), -1).numpy() for part in parts])
        places = np.arange(table.shape[1], dtype=np.uint64)
        total += int(_mixed(_mixed(_mixed(table.view(np.uint64)) + places).sum(1)).sum())
    return total


def _mixed(words: np.ndarray) -> np.ndarray:
    return (words ^ (words >> np.uint64(31))) * _MIXER
