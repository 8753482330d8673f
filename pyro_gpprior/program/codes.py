"""Group codes that PyTorch would take for others: a missing one's -1, and fractions."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._util.tables import columns_of
from .arguments import Arguments, Key, nested_values

_INDEXING = (Tensor.__getitem__, Tensor.take, torch.take)
_CASTING = (Tensor.long, Tensor.int, Tensor.to, Tensor.type, torch.as_tensor, torch.tensor)


class WatchCodes(TorchFunctionMode):
    """Only a run shows which numbers are codes. ``whole`` were integers in the fit."""

    def __init__(self, values: Mapping[Key, Any], whole: Collection[Key] = ()) -> None:
        super().__init__()
        self.complaints: set[str] = set()
        self.with_gaps = [key for key, value in values.items() if _may_have_gaps(value)]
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
        if func in _INDEXING and self.with_gaps and any(map(_is_gap, nested_values(args[1:]))):
            self.complaints.add(
                f"The model indexes with -1, which takes the last group. Its arguments "
                f"{self.with_gaps} may hold that code for a missing category. Drop those rows, or "
                "give them a code of their own."
            )
        is_cast = func in _CASTING and args and id(args[0]) in self.fractions
        if is_cast and isinstance(result, Tensor) and not result.is_floating_point():
            self.complaints.add(
                f"The model rounds the fractions in its argument {self.fractions[id(args[0])]!r}, "
                "whose dtype was an integer in the fit. Pass whole numbers."
            )
        return result


def with_gaps_shown(data: Arguments) -> Arguments:
    """Some of the rows, with a -1 wherever all of them have one."""
    values = dict(data.values)
    for key in data.gaps & data.tensors.keys():
        values[key] = values[key].clone()
        values[key][0] = -1
    return Arguments(values)


def _may_have_gaps(argument: Any) -> bool:
    return any(
        value.dtype.is_signed and value.layout == torch.strided and (value == -1).any()
        if isinstance(value, Tensor)
        else _is_gap(value) or columns_of(value, is_numeric=False)
        for value in nested_values(argument)
    )


def _is_gap(index: Any) -> bool:
    if isinstance(index, Tensor):
        return not index.is_floating_point() and index.dtype.is_signed and bool((index == -1).any())
    return isinstance(index, np.ndarray) and index.dtype.kind == "i" and bool((index == -1).any())
