"""A user's ``group=``, checked."""

from typing import Any

import torch
from torch import Tensor

from .._util.checks import from_array
from ..network.groups import Groups

_TO_CODES = (
    "Number the groups first, alike for the fit and for every prediction, as with "
    "column.astype(one_categorical_dtype).cat.codes."
)


def read_groups(group: Any, count: int | None, x: Any) -> Groups | None:
    """For a layer with ``count`` groups, and its inputs ``(..., rows, input_dim)``."""
    if count is None and group is not None:
        raise ValueError("group= needs a layer with groups: GPPriorBNN(..., num_groups=k).")
    if count is None:
        return None
    if group is None:
        raise ValueError(
            f"This layer has num_groups={count}, so call it with an integer for each row: "
            "f(x, group=index)."
        )
    index = group if isinstance(group, Tensor) else from_array(group)
    if index is None or index.is_complex():
        kind = getattr(group, "dtype", type(group).__name__)
        raise TypeError(f"group must hold integers, got {kind}. {_TO_CODES}")
    check_index_shape(index.shape, rows := x.shape[-2])
    index = index.detach().flatten().expand(rows)
    is_whole = not index.is_floating_point()
    is_wrong = index.long() < 0 if is_whole else ~((index >= 0) & (index.frac() == 0))
    if is_wrong.any():
        row = int(is_wrong.nonzero()[0])
        raise ValueError(
            f"group must hold whole numbers from 0, but is {index[row].item()} in row {row}. "
            f"{_TO_CODES} Drop the rows with no group, or give them a code of their own."
        )
    device = x.device if isinstance(x, Tensor) else None
    return Groups(index.to(device, torch.long), count)


def check_index_shape(shape: tuple[int, ...], rows: int) -> None:
    if tuple(shape) not in ((), (rows,), (rows, 1)):
        raise ValueError(
            f"group has shape {tuple(shape)}, but x has {rows} rows. Pass one integer for each "
            "row, or one for all."
        )
