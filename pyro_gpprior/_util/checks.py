"""Turn what users hold into tensors, or say what is wrong with it."""

import math
import numbers
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .limits import MATRIX
from .tables import date_columns, holds_text

_LARGEST_EXACT_FLOAT32_INTEGER = 2**24
_MOST_ROUNDING = 1e-2
_NUMPY_DATES = {np.datetime64, np.timedelta64}


def from_array(value: Any) -> Tensor | None:
    """A tensor with an array's numbers and with NaN for its gaps, or ``None`` if it has none."""
    if date_columns(value):  # Beside numbers, polars would count them in whatever unit they have.
        return None
    try:
        array = np.array(value, order="C")
        if holds_text(array):  # As numbers, the labels "3.1" and "3.10" would merge.
            return None
        if array.dtype == object and value is not None:
            if hasattr(value, "isna"):  # A pandas frame whose columns differ in type.
                array = value.to_numpy(dtype=object, na_value=np.nan)
            elif not _NUMPY_DATES.isdisjoint(map(type, array.flat)):
                return None
            array = array.astype(float, order="C")
    except (TypeError, ValueError):
        return None
    if array.dtype.kind not in "fiub":
        return None
    if np.ma.is_masked(value):
        array = np.where(value.mask, np.nan, array)
    # PyTorch takes only the machine's byte order, and indexes only with wide integers.
    dtype = np.int64 if array.dtype.kind in "iu" else array.dtype.newbyteorder("=")
    return torch.from_numpy(array.astype(dtype, copy=False))


def as_tensor(value: Any, name: str) -> Tensor:
    """Numbers in any common container as a floating-point tensor. Python floats stay double."""
    if not isinstance(value, Tensor):
        given, value = value, from_array(value)
        if value is None:
            raise TypeError(
                f"{name} must be numeric (a number, tensor or array), got {_describe(given)}. "
                "Convert dates and categories to numbers, as with (t - start) / timedelta(days=1), "
                "and make the rows equally long."
            )
    if value.is_complex():
        raise TypeError(f"{name} must be real, got {value.dtype}.")
    if value.is_floating_point():
        return value
    return value.to(torch.float64 if exceeds_float32(value) else torch.get_default_dtype())


def exceeds_float32(value: Tensor) -> bool:
    """Whether these are integers that float32 may round."""
    if value.is_floating_point() or value.numel() == 0:
        return False
    return bool(value.double().abs().max() > _LARGEST_EXACT_FLOAT32_INTEGER)


def is_coarse(value: Tensor, dtype: torch.dtype) -> bool:
    """Whether ``dtype`` rounds a column by a visible part of its span."""
    if not (value := torch.atleast_1d(value)).numel():
        return False
    low, high = value.amin(0), value.amax(0)
    step = torch.finfo(dtype).eps * torch.maximum(low.abs(), high.abs())
    is_exact = (step < 2) & (value == value.round()).all(0)
    return bool(((step > _MOST_ROUNDING * (high - low).where(high > low, 1)) & ~is_exact).any())


def loses_spread(targets: Tensor, dtype: torch.dtype) -> bool:
    """Whether they differ, and ``dtype`` rounds them by a visible part of that."""
    return is_coarse(flat := targets.flatten(), dtype) and bool(flat.max() > flat.min())


def _describe(value: Any) -> str:
    if hasattr(value, "select_dtypes"):
        return f"a frame with the columns {list(value.select_dtypes(exclude=['number', 'bool']))}"
    if hasattr(value, "columns") and (dates := date_columns(value)):
        return f"a frame with dates in the columns {dates}"
    return type(value).__name__ + (f" of {value.dtype}" if hasattr(value, "dtype") else "")


def check_finite(value: Tensor, name: str) -> None:
    if not torch.isfinite(value).all():
        first = (~torch.isfinite(value)).nonzero()[0].tolist()
        raise ValueError(
            f"{name} holds NaN or infinity, first at index {first}. Drop or fill those entries."
        )


def as_rows(x: Any, input_dim: int | None, name: str = "x") -> Tensor:
    """Inputs as ``(..., rows, input_dim)``. A vector is one column."""
    x = as_tensor(x, name)
    if x.ndim == 1 and input_dim in (1, None):
        x = x.unsqueeze(-1)
    if x.ndim < 2 or input_dim not in (x.shape[-1], None):
        expected = "(rows,) or (rows, 1)" if input_dim == 1 else f"(rows, {input_dim or 'columns'})"
        raise ValueError(
            f"{name} has shape {tuple(x.shape)}; expected {expected}: "
            "one row for each point and one column for each input."
        )
    if x.numel() == 0:
        raise ValueError(f"{name} is empty (shape {tuple(x.shape)}). Pass at least one row.")
    # A computed input may overflow on a divergent trajectory, which the sampler must get to see.
    if not x.requires_grad:
        check_finite(x, name)
    return x


def check_observed_rows(shape: tuple[int, ...], batch_shape: tuple[int, ...], rows: int) -> None:
    """For a distribution whose event is all the rows."""
    if shape[-1:] != (rows,):
        raise ValueError(
            f"The observations have shape {tuple(shape)}, but the last dimension must hold the "
            f"{rows} rows. Squeeze a (rows, 1) column."
        )
    if len(batch_shape) > 1 and batch_shape[-1:] == (1,) < shape[-2:-1]:
        raise ValueError(
            f"The observations have shape {tuple(shape)}, which would broadcast against the "
            f"plates' shape {tuple(batch_shape)}. Pass y[..., None, :]."
        )


def check_matrix_size(entries: int, what: str, alternative: str) -> None:
    if entries > MATRIX.most:
        raise ValueError(
            f"{what} would have {entries:,} entries ({entries / 2**27:,.1f} GiB in float64), over "
            f"the limit of {MATRIX.most:,}. {alternative}"
        )


def check_count(value: Any, name: str, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be an integer, got {value!r}.")
    if int(value) < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value}.")
    return int(value)


def check_positive(value: Any, name: str, *, or_zero: bool = False) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a number, got {value!r}.") from error
    if not math.isfinite(number) or number < 0 or (number == 0 and not or_zero):
        kind = "zero or positive" if or_zero else "positive"
        raise ValueError(f"{name} must be {kind} and finite, got {value!r}.")
    return number


def check_list(value: Any, name: str) -> list[Any]:
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise TypeError(f"{name} must be a list or tuple, got {value!r}.")
    return list(value)


def check_choice(value: Any, name: str, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


def broadcasts_to(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """Whether ``shape`` fits ``target`` on the dimensions that they share, from the right."""
    return all(n in (1, m) for n, m in zip(reversed(shape), reversed(target), strict=False))


def base_constraint(constraint: Any) -> Any:
    """What a constraint on a whole event asks of each entry."""
    while hasattr(constraint, "base_constraint"):
        constraint = constraint.base_constraint
    return constraint


def has_positive_support(distribution: Any) -> bool:
    support = base_constraint(distribution.support)
    if support is torch.distributions.constraints.simplex:
        return True
    return bool((torch.as_tensor(getattr(support, "lower_bound", -1.0)) >= 0).all())
