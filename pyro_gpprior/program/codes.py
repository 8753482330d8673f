"""Group codes that PyTorch would take for others: a missing one's -1, and fractions."""

import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._util.pyro_compat import private_param_store, validation
from .._util.random import trial
from .arguments import Arguments, Key, Model, nested_values, row_of_a_gap
from .sites import Run, has_density, log_density, unmasked_entries

# Those that count a negative index from the end. The others refuse it.
_READING = (
    Tensor.__getitem__,
    Tensor.take,
    torch.take,
    Tensor.take_along_dim,
    torch.take_along_dim,
)
_INDEXING = (*_READING, Tensor.__setitem__, Tensor.index_put, Tensor.index_put_, torch.index_put)
_CASTING = (Tensor.long, Tensor.int, Tensor.to, Tensor.type, torch.as_tensor, torch.tensor)
_LEAVING = (
    Tensor.numpy,
    Tensor.__array__,
    Tensor.tolist,
    Tensor.item,
    Tensor.__index__,
    Tensor.__int__,
)
_BEYOND_ANY_TABLE = -9_999_991
_OUT_OF_TABLE = (
    rf"index {_BEYOND_ANY_TABLE} is out of bounds|(list|tuple) index out of|out-of-bounds"
)


class WatchCodes(TorchFunctionMode):
    """Only a run shows which numbers are codes. ``whole`` were integers in the fit.

    After a run under it, :meth:`probe` refuses a -1 that joins the last group.
    """

    def __init__(self, values: Mapping[Key, Any], whole: Collection[Key] = ()) -> None:
        super().__init__()
        self.complaints: set[str] = set()
        sized = (v for v in values.values() if isinstance(v, list) or getattr(v, "shape", None))
        self.rows = next((len(v) if isinstance(v, list) else v.shape[0] for v in sized), 0)
        held = {key: [value, *nested_values(value)] for key, value in values.items()}
        gaps = {key: list(filter(self._holds_gap, own)) for key, own in held.items()}
        self.has_codes = any(gaps.values())
        # The model itself may take codes from a table.
        self.with_gaps = [
            k for k in held if gaps[k] or any(hasattr(v, "to_numpy") for v in held[k])
        ]
        # Whether a -1 has gone where only further runs can show what comes of it.
        self.is_out_of_sight = any(not isinstance(v, Tensor) for own in gaps.values() for v in own)
        self._has_indexed = False
        # By its id, each tensor of integers that the model has made, and what it made it from.
        self._made: dict[int, tuple[Tensor, list[Any]]] = {}
        # In a probe, what stands in for a -1 that indexes.
        self._stand_in: int | None = None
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
        if func in _INDEXING and self.with_gaps and any(map(self._is_gap, args[1:2])):
            self._has_indexed = self.is_out_of_sight = True
            if self._stand_in is not None:
                table = args[0]
                if func in _READING and table.is_floating_point():  # Its entries may start alike.
                    table = table + 0.01 * torch.rand_like(table)
                args = (table, self._recoded(args[1], self._stand_in), *args[2:])
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and not result.is_floating_point():
            given = [*args, *(kwargs or {}).values()]
            if not any(one is result for one in given):
                self._made[id(result)] = result, [*given, *nested_values(given)]
        if func in _LEAVING and self.has_codes and self._is_gap(args[0]):
            self.is_out_of_sight = True
        is_cast = func in _CASTING and args and id(args[0]) in self.fractions
        if is_cast and isinstance(result, Tensor) and not result.is_floating_point():
            self.complaints.add(
                f"The model rounds the fractions in its argument {self.fractions[id(args[0])]!r}, "
                "whose dtype was an integer in the fit. Pass whole numbers."
            )
        return result

    def probe(self, model: Model, data: Arguments) -> None:
        """Raises if a -1 indexes, unless the model then discards what it took, as by a mask."""
        if not self.is_out_of_sight:
            return
        if self._has_indexed:
            outcomes = [self._outcome(model, data, stand_in) for stand_in in (-1, 0)]
        else:
            # NumPy and lists cannot be watched, but they refuse a code that is far below -1.
            far = self._outcome(model, self._with_code(data, _BEYOND_ANY_TABLE))
            if not (isinstance(far, IndexError) and re.search(_OUT_OF_TABLE, str(far))):
                return
            outcomes = [self._outcome(model, self._with_code(data, code)) for code in (-1, -2)]
        with suppress(AssertionError, TypeError):
            return torch.testing.assert_close(*outcomes, rtol=0, atol=1e-9, equal_nan=True)
        raise ValueError(
            f"The model indexes with -1, which takes the last group. Its arguments "
            f"{self.with_gaps} may hold that code for a missing category. Drop or mask those rows, "
            "or give them a code of their own. If you do mean the last entry, write index % size."
        )

    def _outcome(self, model: Model, data: Arguments, stand_in: int | None = None) -> Any:
        """The values and densities that count in a run from the prior, or else its error."""
        self._stand_in = stand_in
        try:
            with trial(), private_param_store(), validation(False), torch.no_grad():
                with self:
                    run = Run.of(model, data)
                return [
                    (torch.as_tensor(site["value"]) * unmasked_entries(site), log_density(site))
                    for site in run.where(has_density).values()
                ]
        except Exception as error:  # A made-up code can fail in any way.
            return error

    def _with_code(self, data: Arguments, code: int) -> Arguments:
        return Arguments(self._recoded(dict(data.values), code))

    def _recoded(self, value: Any, code: int) -> Any:
        if type(value) is dict:
            return {key: self._recoded(item, code) for key, item in value.items()}
        if not self._holds_gap(value):
            is_nested = type(value) in (list, tuple)
            return type(value)(self._recoded(one, code) for one in value) if is_nested else value
        if isinstance(value, list):
            return [code if one == -1 else one for one in value]
        wide = (
            value.to(value.dtype if value.is_floating_point() else torch.long)
            if isinstance(value, Tensor)
            else value.astype(np.int64)
        )
        return wide + (value == -1) * (code + 1)

    def _holds_gap(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return row_of_a_gap(value) is not None
        if isinstance(value, list):
            # One of another length than the rows is an option, such as the columns [0, -1].
            is_codes = all(isinstance(code, int | np.integer) for code in value)
            return is_codes and len(value) == self.rows and -1 in value
        kind = getattr(getattr(value, "dtype", None), "kind", None)
        return bool(kind == "i" and np.ndim(value) and (value == -1).any())

    def _is_gap(self, index: Any) -> bool:
        if isinstance(index, tuple):
            return any(map(self._is_gap, index))
        if not self._holds_gap(index):
            return False
        if id(index) in self._made:  # A -1 that it wrote or computed, as for a lag, is meant.
            return any(map(self._may_pass_gap, self._made[id(index)][1]))
        # Unless an argument plainly has the code, a shorter index is the model's own.
        return self.has_codes or self.rows in np.shape(index)

    def _may_pass_gap(self, source: Any) -> bool:
        if isinstance(source, Tensor):
            return self._is_gap(source)
        shape = (len(source),) if isinstance(source, list) else getattr(source, "shape", ())
        return self.rows in shape or (self.has_codes and self._holds_gap(source))


def check_codes(model: Model, data: Arguments) -> None:
    """``data`` may be only some of the rows, so its first becomes each of those that hold a -1."""
    for row in data.gaps.values() or [{}]:
        values = dict(data.values)
        for key in row.keys() & data.tensors.keys():
            values[key] = torch.cat([row[key][None].to(values[key]), values[key][1:]])
        if (watch := WatchCodes(values)).is_needed:
            with trial(), suppress(ValueError, RuntimeError), watch:
                Run.of(model, Arguments(values))
            watch.probe(model, Arguments(values))
