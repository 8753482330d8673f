"""A model's arguments, and the rows within them."""

import dataclasses
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from pyro.distributions import Delta
from pyro.poutine.messenger import Messenger
from torch import Tensor

from .._util.checks import check_list, exceeds_float32, from_array
from .._util.host import following
from .._util.pyro_compat import whole_plates
from .._util.tables import (
    Column,
    check_aligned,
    check_labels_unmoved,
    columns_of,
    holds_labels,
    index_of,
    matched,
    take_rows,
)
from ..io import container
from .conform import conformed

Model = Callable[..., Any]
Key = int | str
# By its path, each table in an argument. One that is a table itself has the path "".
Labels = dict[str, list[Column]]

_FLOATS_AS_INDICES = (
    rf"used as indices|{-(2**63)}|index out of range in self|argument #1 'indices'|one_hot"
    r"|Class values must|(?i:expected (a long|dtype).*index)"
)
# PyTorch's messages for what goes wrong with frames and arrays, and what to do about each.
_HINTS = {
    r"invalid data type 'str'|too many indices for tensor": (
        "Numeric frames and arrays reach the model as tensors, without their column names. Pass "
        "each column as an argument of its own, and text as codes, such as series.cat.codes "
        "of one CategoricalDtype for the fit and every prediction."
    ),
    r"same dtype|expected scalar type": (
        "NumPy and pandas hold float64, and PyTorch makes float32. Cast the data with "
        ".astype('float32'), or call torch.set_default_dtype(torch.float64)."
    ),
    r"tensors used as indices": (
        "An array of integers beyond 2**24 reaches the model as float64. To index with it, call "
        ".long(), or pass it as a tensor."
    ),
}


@dataclass(frozen=True)
class Arguments:
    """Positional arguments by index and keyword arguments by name."""

    values: Mapping[Key, Any]
    # The labels of the tables that they were.
    columns: Mapping[Key, Labels] = field(default_factory=dict)
    # For each argument that may hold the code -1, such a row of all that are as long.
    gaps: Mapping[Key, dict[Key, Tensor]] = field(default_factory=dict)
    # The arrays of whole numbers that a missing one has made floats.
    nulls: frozenset[Key] = frozenset()
    # By its path, the index of each pandas table.
    indexes: Mapping[Key, dict[str, Any]] = field(default_factory=dict)

    @staticmethod
    def by_key(args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> dict[Key, Any]:
        if not isinstance(kwargs, Mapping | None):
            raise TypeError(f"model_kwargs must be a dictionary, got {type(kwargs).__name__}.")
        return {**dict(enumerate(args)), **(kwargs or {})}  # type: ignore[dict-item]

    @classmethod
    def of(
        cls, args: Sequence[Any], kwargs: Mapping[str, Any] | None, like: "Arguments | None" = None
    ) -> "Arguments":
        """In the columns, ranks and dtypes of those that they are ``like``."""
        given = cls.by_key(args, kwargs)
        read = (like or cls({})).replace(given)
        arguments = dataclasses.replace(read, values={key: read.values[key] for key in given})
        key, first = next(iter(arguments.values.items()), (0, None))
        if isinstance(first, Tensor) and first.shape[:1] == (0,):
            raise ValueError(
                f"The model's argument {key!r} is empty (shape {tuple(first.shape)}). "
                "Pass at least one row."
            )
        return arguments

    @classmethod
    def joined(cls, parts: Sequence["Arguments"], keys: Sequence[Key]) -> "Arguments":
        """The first part, with the rows of all of them."""
        return parts[0].replace({k: torch.cat([part.values[k] for part in parts]) for k in keys})

    def replace(self, given: Mapping[Key, Any]) -> "Arguments":
        """With other values, which are read as those that they replace."""
        indexes = {key: indexes_in(raw) for key, raw in given.items()}
        named = {f"{k!r}{path}": one for k, own in indexes.items() for path, one in own.items()}
        check_aligned(named, "The model's arguments")
        values, columns = dict(self.values), dict(self.columns)
        indexes = {k: own for k, own in indexes.items() if k not in values} | dict(self.indexes)
        missing, nulls = {}, set(self.nulls - given.keys())
        for key, raw in given.items():
            what = f"The model's argument {key!r}"
            raw = _matched(raw, columns[key], what) if key in columns else raw
            value = _as_tensor_if_array(raw, was_tensor=isinstance(values.get(key), Tensor))
            if key not in columns and (labels := _labels(raw, isinstance(value, Tensor))):
                columns[key] = labels
            if isinstance(value, Tensor) and value.layout == torch.strided:
                if isinstance(values.get(key), Tensor):
                    value = conformed(value, values[key], what)
                is_mapped = isinstance(raw, np.memmap) and value.is_floating_point()
                if not is_mapped and value.ndim and (row := row_of_a_gap(value)) is not None:
                    missing[key] = row
                if not isinstance(raw, Tensor | np.memmap) and _has_null_codes(value):
                    nulls.add(key)
            values[key] = value
        tensors = Arguments(values).tensors
        gaps = {key: own for key, own in self.gaps.items() if key not in given} | {
            key: {k: v[row].clone() for k, v in tensors.items() if len(v) == len(tensors[key])}
            for key, row in missing.items()
        }
        return Arguments(values, columns, gaps, frozenset(nulls), indexes)

    def check_lookups(self, given: Mapping[Key, Any], keys: Sequence[Key]) -> None:
        """Refuses a table whose entries have moved, unless it holds rows as the ``keys`` do."""
        rows = len(self.values[keys[0]])
        for key in given.keys() & self.indexes.keys():
            new = indexes_in(given[key])
            for path, own in self.indexes[key].items():
                # A batch has fewer rows than the index that it was taken from.
                if path in new and len(own if path else self.values[key]) != rows:
                    what = f"The model's argument {key!r}{path}"
                    check_labels_unmoved(new[path], list(map(str, own)), what)

    def call(self, function: Model) -> Any:
        try:
            with following(nested_values(self.values)), CastObservations(), whole_plates():
                return function(*self.args, **self.kwargs)
        except (IndexError, RuntimeError) as error:
            if not self.nulls or not re.search(_FLOATS_AS_INDICES, str(error)):
                raise
            keys = " or ".join(repr(key) for key in self.values if key in self.nulls)
            raise ValueError(
                f"The model's argument {keys} has missing values (null or NaN), so its whole "
                "numbers are floats and cannot index. Drop those rows, or give them a code of "
                "their own, and pass integers."
            ) from error

    @property
    def args(self) -> list[Any]:
        return [value for key, value in self.values.items() if isinstance(key, int)]

    @property
    def kwargs(self) -> dict[str, Any]:
        return {key: value for key, value in self.values.items() if isinstance(key, str)}

    @property
    def tensors(self) -> dict[Key, Tensor]:
        return {k: v for k, v in self.values.items() if isinstance(v, Tensor) and v.ndim}

    def row_keys(self, row_args: Sequence[Key] | None) -> list[Key]:
        """The arguments that have one entry a row: by default, those as long as the first."""
        tensors = self.tensors
        if row_args is None:
            rows = len(next(iter(tensors.values()), ()))
            row_args = [key for key, tensor in tensors.items() if len(tensor) == rows]
        row_args = check_list(row_args, "row_args")
        if not row_args or not set(row_args) <= set(tensors):
            raise ValueError(
                "Splitting by rows needs tensors of rows among the model's arguments. row_args may "
                f"name {list(tensors)}, by position or keyword; got {row_args!r}."
            )
        row_args = [key if isinstance(key, str) else int(key) for key in row_args]
        lengths = {key: len(tensors[key]) for key in row_args}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"The row_args must have the same length, got {lengths}.")
        return row_args

    def take(self, keys: Sequence[Key], rows: Tensor | slice) -> "Arguments":
        """A table of labels or dates that is as long as the ``keys`` holds rows too."""
        values = {k: v[rows] if k in keys else v for k, v in self.values.items()}
        for key, table in values.items():
            is_table = isinstance(table, np.ndarray) or hasattr(table, "to_numpy")
            if keys and is_table and np.shape(table)[:1] == self.values[keys[0]].shape[:1]:
                values[key] = take_rows(
                    table, rows if isinstance(rows, slice) else rows.numpy(force=True)
                )
        return dataclasses.replace(self, values=values)

    @property
    def inputs(self) -> Tensor:
        """The first tensor, in any container, which by convention holds the inputs."""
        return next(_nested_tensors(self.values), torch.empty(0))

    def inputs_digest(self) -> str:
        return container.digest(None, {"inputs": self.inputs.double()})

    def digest(self) -> str:
        """A checksum of the plain options and of the tensors, in any container."""
        tensors = {str(index): one for index, one in enumerate(_nested_tensors(self.values))}
        return container.digest(self.skeleton(), tensors)

    def skeleton(self) -> list[list[Any]]:
        """The arguments' shapes and plain options, without the data."""

        def describe(value: Any) -> Any:
            if isinstance(value, Tensor):
                return {"shape": list(value.shape), "dtype": str(value.dtype).split(".")[1]}
            return value if isinstance(value, bool | int | float | str) else None

        return [[key, describe(value)] for key, value in self.values.items()]

    @classmethod
    def from_skeleton(cls, skeleton: list[list[Any]], device: torch.device | str) -> "Arguments":
        def zeros(entry: dict[str, Any]) -> Tensor:
            dtype = getattr(torch, entry["dtype"])
            return torch.zeros((), dtype=dtype, device=device).expand(entry["shape"])

        return cls({key: zeros(v) if isinstance(v, dict) else v for key, v in skeleton})


class CastObservations(Messenger):
    """Makes floats of the integer and boolean labels that PyTorch's likelihoods refuse.

    The arguments cannot be cast beforehand, since other integers among them index tensors. Nor
    can categories that are numbers: only being observed shows that they are meant as those.
    """

    def _pyro_sample(self, msg: Any) -> None:
        value, fn = msg["value"], msg["fn"]
        is_labels = hasattr(value, "to_numpy") and holds_labels(value)
        if is_labels and (numbers := from_array(value)) is not None:
            msg["value"] = value = numbers
        if not msg["is_observed"] or not isinstance(value, Tensor) or value.is_floating_point():
            return
        while hasattr(fn, "base_dist"):
            fn = fn.base_dist
        if isinstance(fn, torch.distributions.Bernoulli):
            msg["value"] = value.to(fn.logits.dtype)
        elif value.dtype == torch.bool and not isinstance(fn, Delta):
            msg["value"] = value.to(torch.get_default_dtype())


@contextmanager
def explained() -> Iterator[None]:
    """Adds the remedy to an error that the conversion of the arguments may have caused."""
    try:
        yield
    except (TypeError, IndexError, RuntimeError) as error:
        for pattern, hint in _HINTS.items():
            if re.search(pattern, str(error)):
                error.add_note(hint)
        raise


def nested_values(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from nested_values(item)
    else:
        yield value


def _nested_tensors(value: Any) -> Iterator[Tensor]:
    return (one for one in nested_values(value) if isinstance(one, Tensor) and one.ndim)


def _items(value: Any) -> Iterable[tuple[Any, Any]]:
    """Of a container that can be built again."""
    return value.items() if type(value) is dict else enumerate(value)


def _labels(value: Any, is_numeric: bool = False, path: str = "") -> Labels:
    if type(value) in (dict, list, tuple):
        parts = (_labels(item, False, f"{path}[{key!r}]") for key, item in _items(value))
        return {place: columns for part in parts for place, columns in part.items()}
    return {path: columns} if (columns := columns_of(value, is_numeric)) else {}


def indexes_in(value: Any, path: str = "") -> dict[str, Any]:
    if type(value) in (dict, list, tuple):
        parts = (indexes_in(item, f"{path}[{key!r}]") for key, item in _items(value))
        return {place: index for part in parts for place, index in part.items()}
    return {} if (index := index_of(value)) is None else {path: index}


def row_of_a_gap(value: Tensor) -> int | None:
    """The first with a -1 in a column of whole numbers, which may be codes."""
    if not value.dtype.is_signed or value.is_complex() or value.layout != torch.strided:
        return None
    is_gap = (value := torch.atleast_1d(value)) == -1
    if value.is_floating_point() and is_gap.any():
        is_gap &= (value == value.round()).all(0)
    return int(is_gap.nonzero()[0, 0]) if is_gap.any() else None


def _has_null_codes(value: Tensor) -> bool:
    if not value.is_floating_point() or not (missing := value.isnan()).any():
        return False
    return bool((missing.any(0) & (missing | (value == value.round())).all(0)).any())


def _matched(value: Any, labels: Labels, what: str, path: str = "") -> Any:
    if type(value) in (dict, list, tuple):
        items = {k: _matched(item, labels, what, f"{path}[{k!r}]") for k, item in _items(value)}
        return items if type(value) is dict else type(value)(items.values())
    return matched(value, labels[path], what + path) if path in labels else value


def _as_tensor_if_array(value: Any, was_tensor: bool) -> Any:
    """Labels stay labels, unless they stand where the fit had numbers."""
    if isinstance(value, Tensor):  # Data is not fitted, whatever computed it.
        value = value.clone() if value.is_inference() else value
        return value.detach() if value.requires_grad and type(value) is Tensor else value
    if not isinstance(value, np.ndarray) and not hasattr(value, "to_numpy"):
        return value
    if isinstance(value, np.memmap) and value.dtype.kind in "fiub" and not _are_codes(value):
        return _in_place(value)
    tensor = from_array(value)
    if tensor is None or (not was_tensor and holds_labels(value)):
        return value
    if not exceeds_float32(tensor):
        return tensor
    # PyTorch computes an integer minus a float in float32, which would round timestamps.
    floats = tensor.double()
    if floats.abs().max() > 2**53 and len(floats.unique()) < len(tensor.unique()):
        raise ValueError(
            "An argument holds integers so large that float64 merges some of them. Subtract an "
            "offset first, or pass them as a tensor. If that loss is harmless, pass floats."
        )
    return floats


def _are_codes(mapped: np.memmap) -> bool:
    """Narrow labels and codes must be widened, and one column of them is small enough to copy."""
    return mapped.ndim == 1 and mapped.dtype.kind in "iu" and mapped.dtype != np.int64


def _in_place(mapped: np.memmap) -> Tensor:
    if not mapped.dtype.isnative or any(n < 0 or n % mapped.itemsize for n in mapped.strides):
        raise ValueError(
            "A memory map must be in this machine's byte order, and neither reversed nor a field "
            "of packed records. Save it again, or load it with numpy.array."
        )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(mapped)
