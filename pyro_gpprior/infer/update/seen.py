"""The rows that a posterior has seen, and the work that spares an update from reading them."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._util.tables import stacked
from ...io.posterior import Fit
from ...program.agreement import agree
from ...program.arguments import Arguments, Key
from ...program.identity import digests
from ...program.left_out import Signature, snapshot
from ...program.sites import is_observation
from ..record import Solved
from .fitted import Fitted
from .reading import observations, unsound

_MOST_VALUES_COPIED = 2**22


@dataclass(frozen=True)
class Seen:
    """``batches`` are the model's arguments: one set of them, unless their rows do not join."""

    batches: Sequence[Arguments] = ()
    solved: Solved | None = None
    # Of rows that were too many to copy.
    digest: dict[Key, str] | None = None

    @classmethod
    def of(cls, data: Arguments, solved: Solved | None = None) -> "Seen":
        """A fit's rows, which their owner may go on to change."""
        if sum(value.numel() for value in data.tensors.values()) <= _MOST_VALUES_COPIED:
            return cls([_owned(data)], solved)
        return cls([data], solved, digests(data.values))

    def check_unchanged(self) -> None:
        if self.digest is not None and self.digest != digests(self.batches[0].values):
            raise ValueError(
                "The fit's own rows have been changed in place since, and were too many to copy. "
                "Undo that, or save the posterior and pass the rows as they were to Posterior.load."
            )

    def __reduce__(self) -> tuple[Any, ...]:
        return Seen, (self.batches, None, self.digest)


def with_categories(fit: Fit, data: Arguments, signature: Signature) -> Fit:
    """New rows' further categories have taken codes, which no later ones may take."""
    given = {signature.name(k): v for k, v in Arguments({}).replace(data.values).columns.items()}
    columns = copy.deepcopy(fit.columns)
    for key, labels in columns.items():
        for path, fitted in labels.items():
            for old, new in zip(
                fitted, given.get(signature.name(key), {}).get(path, ()), strict=False
            ):
                if "categories" in old and "categories" in new:
                    old["categories"] = new["categories"]
    return replace(fit, columns=columns)


def joined(old: Fitted, new: Fitted, signature: Signature) -> list[Arguments]:
    """As one batch, if the arguments allow. Raises if the model then treats the rows otherwise."""
    before, after = (_by_row(one) for one in (old, new))
    together, rows = None, (_rows(old), _rows(new))
    with suppress(ValueError, TypeError, KeyError, IndexError, RuntimeError):
        named = {signature.name(key): value for key, value in new.data.values.items()}
        values = {
            key: _joined(value, named.pop(signature.name(key)), *rows)
            for key, value in old.data.values.items()
        }
        later = {signature.name(key): own for key, own in new.data.indexes.items()}
        indexes = {
            key: {
                path: index.append(later[signature.name(key)][path])
                if len(index) == rows[0]
                else index
                for path, index in own.items()
                if path in later.get(signature.name(key), ())
            }
            for key, own in old.data.indexes.items()
        }
        both = Fitted(old.replay, replace(old.data, values=values, indexes=indexes))
        together = _by_row(both) if not named and _size(both) == _size(old) + _size(new) else None
    if together is None or not together.keys() == before.keys() == after.keys():
        return [_owned(old.data), _owned(new.data)]
    repeats = _size(new) >= _size(old) > 2
    for key, value in together.items():
        axes = [axis for axis, size in enumerate(before[key].shape) if size != value.shape[axis]]
        apart = torch.cat([before[key], after[key]], axes[0]) if axes else after[key]
        if not agree(value, apart):
            raise unsound(
                f"{key[0]!r} differs when they are run with the earlier rows. The model couples "
                "its rows, as a mean or a lag does",
                "Do that work outside the model, or fit all the rows again.",
            )
        if repeats and axes:
            first = after[key].narrow(axes[0], 0, before[key].shape[axes[0]])
            repeats = first.equal(before[key])
    if repeats:
        raise ValueError(
            "These rows begin with all the earlier ones, targets included, which would count "
            "twice. Pass only the new rows to update. If they are true repeats, fit all the rows."
        )
    return [both.data]


def _rows(model: Fitted) -> int:
    return max(event.x.shape[-2] for event in model.example.layers.evaluated)


def _size(model: Fitted) -> int:
    sites = model.example.where(is_observation).values()
    return sum(torch.as_tensor(site["value"]).numel() for site in sites)


def _by_row(model: Fitted) -> dict[tuple[str, int], Tensor]:
    found = {name: list(own) for name, own in observations(model.example).items()}
    for event in model.example.layers.evaluated:
        found.setdefault(event.layer.name, []).extend([event.x, *event.setting.values.values()])
    return {(name, i): value.double() for name, own in found.items() for i, value in enumerate(own)}


def _joined(a: Any, b: Any, old_rows: int, new_rows: int) -> Any:
    """Raises for values that differ, unless they hold the rows."""
    if type(a) is dict:
        return {key: _joined(a[key], b[key], old_rows, new_rows) for key in a | b}
    sizes = zip(getattr(a, "shape", ()), getattr(b, "shape", ()), strict=True)
    for axis in (axis for axis, pair in enumerate(sizes) if pair == (old_rows, new_rows)):
        if isinstance(a, Tensor):
            return torch.cat([a, b], axis)
        return np.concatenate([a, b], axis) if isinstance(a, np.ndarray) else stacked(a, b)
    if a is not b and not (a.equal(b) if isinstance(a, Tensor) else a == b):
        raise ValueError("An option has changed.")
    return a


@torch.no_grad()
def _owned(data: Arguments) -> Arguments:
    """A loop may fill the same tensors with its next rows."""
    return replace(data, values=snapshot(dict(data.values)))
