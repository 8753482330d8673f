"""The proof that a model gives on batches of rows what it gives on all of them."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NoReturn

import torch
from torch import Tensor

from .agreement import Contents, agree, contents
from .arguments import Arguments, Key
from .sites import Run

# Takes the wanted values from one run.
Reader = Callable[[Run], dict[str, Tensor]]

_MOST_ROWS = 256


def check_splits(
    run_on: Callable[[Arguments, Mapping[str, Tensor]], Run],
    drawn: Callable[[Run], Collection[str]],
    read: Reader,
    data: Arguments,
    keys: Sequence[Key],
    size: int,
) -> None:
    """``run_on`` takes values for the sites that a run has ``drawn`` at random."""
    rows, parts = _probes(len(data.values[keys[0]]), size)
    first = run_on(data.take(keys, rows), {})
    noise = {name: first.sites[name]["value"] for name in drawn(first)}
    whole, again = (_results(run, read) for run in (first, run_on(data.take(keys, rows), noise)))
    # Randomness that has no site, such as dropout's, cannot be repeated row by row.
    whole = {k: v for k, v in whole.items() if k in again and agree(v, again[k])}
    shorter = run_on(data.take(keys, rows[1:]), {}).sites
    axes = {k: _changed(v, shorter[k]["value"]) for k, v in noise.items() if k in shorter}
    for part in parts:
        given = {k: _rows(noise[k], a[0], part) for k, a in axes.items() if len(a) == 1}
        found = _results(run_on(data.take(keys, rows[part]), given), read)
        for key, value in whole.items():
            if len(key) == 1 and key[0] in noise.keys() - given.keys():
                continue  # Drawn anew, which shows in whatever depends on it.
            changed = _changed(value, found.get(key, value))
            if len(changed) == 1 and value.shape[changed[0]] == len(rows):
                value = _rows(value, changed[0], part)
            if key not in found or not agree(value, found[key]):
                _refuse(f"{key[0] or 'the result'!r} changes", keys)


@contextmanager
def explaining_splits(keys: Sequence[Key]) -> Iterator[None]:
    try:
        yield
    except (IndexError, RuntimeError) as error:
        _refuse(f"the model fails ({error})", keys)


def _probes(count: int, size: int) -> tuple[Tensor, Sequence[Tensor]]:
    """Some rows to run together, and parts of them to run apart."""
    if count <= _MOST_ROWS:
        return (rows := torch.arange(count)), rows.split(size)
    half, places = _MOST_ROWS // 2, torch.arange(_MOST_ROWS)
    spread = torch.linspace(half, count - 1, half, dtype=torch.float64).long()
    return torch.cat([places[:half], spread]), (places[1::2], places[: half // 2 + 1])


def _results(run: Run, read: Reader) -> Contents:
    """What is read, and the distributions that it and the latents come from."""
    values = read(run)
    names = values.keys() | run.latents.keys()
    found = {key: v for key, v in contents(run).items() if key[0] in names and key[1:2] == ("fn",)}
    return found | {(name,): value for name, value in values.items()}


def _changed(a: Tensor, b: Tensor) -> list[int]:
    return [axis for axis, (m, n) in enumerate(zip(a.shape, b.shape, strict=False)) if m != n]


def _rows(value: Tensor, axis: int, rows: Tensor) -> Tensor:
    return value.index_select(axis, rows.to(value.device))


def _refuse(symptom: str, keys: Sequence[Key]) -> NoReturn:
    raise ValueError(
        f"batch_size cannot give the result of all the rows: on some of them, {symptom}. The model "
        f"couples its rows, as a mean or a lag does, or one of the arguments {list(keys)} is a "
        "table that is only as long as the rows. Leave out batch_size."
    )
