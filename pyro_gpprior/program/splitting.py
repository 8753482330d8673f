"""The proof that a model gives on batches of rows what it gives on all of them."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .agreement import Contents, agree, contents
from .arguments import Arguments, Key
from .sites import Run

# Takes the wanted values from one run.
Reader = Callable[[Run], dict[str, Tensor]]

_FEW_ROWS, _MOST_ROWS = 256, 2**14
# In one tensor. Beyond it, the model is not tried on twice the rows.
_MOST_BYTES = 2**24


def check_splits(
    run_on: Callable[[Arguments, Mapping[str, Tensor]], Run],
    drawn: Callable[[Run], Collection[str]],
    read: Reader,
    data: Arguments,
    keys: Sequence[Key],
    size: int,
) -> None:
    """``run_on`` takes values for the sites that a run has ``drawn`` at random."""
    count = len(data.values[keys[0]])

    def run(rows: Tensor, given: Mapping[str, Tensor]) -> Run:
        return run_on(data.take(keys, rows), given)

    few = min(count, _FEW_ROWS)
    longer, shorter = (run(torch.arange(n), {}) for n in (few, few - 1))
    names = shorter.sites.keys() & drawn(longer)
    axes = {k: _changed(longer.sites[k]["value"], shorter.sites[k]["value"]) for k in names}
    for rows, parts in _probes(count, size, _most_rows(lambda n: run(torch.arange(n), {}), count)):
        first = run(rows, {})
        noise = {name: first.sites[name]["value"] for name in drawn(first)}
        whole, again = _results(first, read), _results(run(rows, noise), read)
        by_row = {k: a[0] for k, a in axes.items() if len(a) == 1 and k in noise}
        # Randomness that has no site, such as dropout's, cannot be repeated row by row.
        whole = {k: v for k, v in whole.items() if k in again and agree(v, again[k])}
        for name in noise.keys() - by_row.keys():
            whole.pop((name,), None)  # Drawn anew, which shows in whatever depends on it.
        apart = (run(rows[p], {k: _rows(noise[k], a, p) for k, a in by_row.items()}) for p in parts)
        found = (_results(one, read) for one in apart)
        for key in _differing(whole, len(rows), zip(parts, found, strict=True)):
            _refuse(f"{key[0] or 'the result'!r} changes", keys)


@contextmanager
def explaining_splits(keys: Sequence[Key]) -> Iterator[None]:
    try:
        yield
    except (IndexError, RuntimeError) as error:
        _refuse(f"the model fails ({error})", keys)


class _Largest(TorchFunctionMode):
    """Keeps the size of the largest tensor that is made."""

    nbytes = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_dense = isinstance(result, Tensor) and result.layout == torch.strided
        if is_dense and 0 not in result.stride():  # An expanded one takes no memory.
            self.nbytes = max(self.nbytes, result.nbytes)
        return result


def _most_rows(run_on_first: Callable[[int], Run], count: int) -> int:
    """How many rows to run together. The batches may be there because all would not fit."""
    rows, before = _FEW_ROWS // 4, torch.inf
    with suppress(Exception):  # The model may have a bound of its own.
        while rows < (more := min(2 * rows, count, _MOST_ROWS)):
            with _Largest() as largest:
                run_on_first(more)
            rows = more
            if largest.nbytes > max(_MOST_BYTES, before):
                break
            before = largest.nbytes
    return max(rows, _FEW_ROWS)


def _probes(count: int, size: int, most: int) -> Iterator[tuple[Tensor, Sequence[Tensor]]]:
    """Rows to run together, and parts of them to run apart."""
    if count > _FEW_ROWS:  # A few from all over show most couplings at once.
        half, places = _FEW_ROWS // 2, torch.arange(_FEW_ROWS)
        spread = torch.linspace(half, count - 1, half, dtype=torch.float64).long()
        yield torch.cat([places[:half], spread]), (places[1::2], places[: half // 2 + 1])
    if count > most:
        size = min(size, most // 2)
    # The stretches overlap, so that a maximum cannot change between two of them unseen.
    for start in range(0, count - size, most - size if count > most else count):
        rows = torch.arange(start, min(start + most, count))
        yield rows, torch.arange(len(rows)).split(size)


def _differing(
    whole: Contents, count: int, parts: Iterable[tuple[Tensor, Contents]]
) -> Iterator[tuple[str, ...]]:
    """Rows are compared once joined, since a few of them do not show the scale of rounding."""
    joined: Contents = {}
    for part, found in parts:
        for key, value in whole.items():
            changed = _changed(value, found.get(key, value))
            if [value.shape[axis] for axis in changed] != [count]:
                if key not in found or not agree(value, found[key]):
                    yield key
            elif found[key].shape != _rows(value, changed[0], part).shape:
                yield key
            else:
                if key not in joined:
                    joined[key] = value.clone()
                joined[key].index_copy_(changed[0], part.to(value.device), found[key].to(value))
    yield from (key for key, value in joined.items() if not agree(whole[key], value))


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
