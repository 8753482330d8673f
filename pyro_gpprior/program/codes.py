"""Group codes that PyTorch would take for others: a missing one's -1, and fractions."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._util.random import trial
from .._util.tables import columns_of
from .._util.warnings import InputWarning, warn
from .arguments import Arguments, Key, Model, nested_values
from .sites import Run

_INDEXING = (Tensor.__getitem__, Tensor.take, torch.take)
_CASTING = (Tensor.long, Tensor.int, Tensor.to, Tensor.type, torch.as_tensor, torch.tensor)
_LEAVING = (Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.item, Tensor.__index__)
_BEYOND_ANY_TABLE = -9_999_991
_OUT_OF_TABLE = rf"index {_BEYOND_ANY_TABLE} is out of bounds for axis|(list|tuple) index out of"


class WatchCodes(TorchFunctionMode):
    """Only a run shows which numbers are codes. ``whole`` were integers in the fit."""

    def __init__(self, values: Mapping[Key, Any], whole: Collection[Key] = ()) -> None:
        super().__init__()
        self.complaints: set[str] = set()
        # A list of another length than the rows is an option, such as the columns [0, -1].
        sized = (v for v in values.values() if isinstance(v, list) or getattr(v, "shape", None))
        self.rows = next((len(v) if isinstance(v, list) else v.shape[0] for v in sized), 0)
        self.with_gaps = [k for k, v in values.items() if _may_have_gaps(v) or self._is_gap(v)]
        # Whether a -1 is where PyTorch does not see what it indexes.
        self.is_out_of_sight = any(
            self._is_gap(one) and not isinstance(one, Tensor)
            for key in self.with_gaps
            for one in (values[key], *nested_values(values[key]))
        )
        self.fractions = {
            id(value): key
            for key, value in values.items()
            if key in whole and isinstance(value, Tensor) and value.is_floating_point()
            if value.frac().any()
        }

    @property
    def is_needed(self) -> bool:
        return bool(self.with_gaps or self.fractions)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _INDEXING and self.with_gaps and any(map(self._is_gap, args[1:])):
            self._complain_of_gaps()
        if func in _LEAVING and self.with_gaps and _is_gap(args[0]):
            self.is_out_of_sight = True
        is_cast = func in _CASTING and args and id(args[0]) in self.fractions
        if is_cast and isinstance(result, Tensor) and not result.is_floating_point():
            self.complaints.add(
                f"The model rounds the fractions in its argument {self.fractions[id(args[0])]!r}, "
                "whose dtype was an integer in the fit. Pass whole numbers."
            )
        return result

    def probe(self, model: Model, data: Arguments) -> None:
        """NumPy and lists cannot be watched, but they refuse a code that is far below -1."""
        if self.complaints or not self.is_out_of_sight:
            return
        try:
            with trial():
                Run.of(model, Arguments(self._lowered(dict(data.values))))
        except Exception as error:  # Any other failure is only the made-up code's.
            if isinstance(error, IndexError) and re.search(_OUT_OF_TABLE, str(error)):
                self._complain_of_gaps()

    def _lowered(self, value: Any) -> Any:
        if type(value) is dict:
            return {key: self._lowered(item) for key, item in value.items()}
        if isinstance(value, list) and self._is_gap(value):
            return [_BEYOND_ANY_TABLE if np.array_equal(code, -1) else code for code in value]
        if isinstance(value, Tensor) and _may_have_gaps(value):
            return torch.where(value == -1, _BEYOND_ANY_TABLE, value)
        return (
            np.where(value == -1, np.int64(_BEYOND_ANY_TABLE), value) if _is_gap(value) else value
        )

    def _is_gap(self, index: Any) -> bool:
        if isinstance(index, list) and all(isinstance(code, int | np.integer) for code in index):
            return len(index) == self.rows and -1 in index
        if isinstance(index, Mapping | list | tuple):
            return any(map(self._is_gap, index.values() if isinstance(index, Mapping) else index))
        return _is_gap(index)

    def _complain_of_gaps(self) -> None:
        self.complaints.add(
            f"The model indexes with -1, which takes the last group. Its arguments "
            f"{self.with_gaps} may hold that code for a missing category. Drop those rows, or "
            "give them a code of their own."
        )


def warn_of_missing_codes(model: Model, data: Arguments) -> None:
    """``data`` may be only some of the rows, so it gets a -1 wherever all of them have one."""
    values = dict(data.values)
    for key in data.gaps & data.tensors.keys():
        values[key] = values[key].clone()
        values[key][0] = -1
    if (watch := WatchCodes(values)).is_needed:
        with trial(), suppress(ValueError, RuntimeError), watch:
            Run.of(model, Arguments(values))
        watch.probe(model, Arguments(values))
    for complaint in watch.complaints:
        warn(complaint, InputWarning)


def _may_have_gaps(argument: Any) -> bool:
    return any(
        value.dtype.is_signed and value.layout == torch.strided and (value == -1).any()
        if isinstance(value, Tensor)
        else _is_gap(value) or columns_of(value, is_numeric=False)
        for value in nested_values(argument)
    )


def _is_gap(index: Any) -> bool:
    if isinstance(index, Tensor):
        return not index.is_floating_point() and _may_have_gaps(index)
    return isinstance(index, np.ndarray) and index.dtype.kind == "i" and bool((index == -1).any())
