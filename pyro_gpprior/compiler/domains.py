"""Where XLA's result is ATen's. Elsewhere ATen mostly raises, and XLA makes a result up.

Each test takes the operation's own arguments. They count as guards of a lowered graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch

from .rules import Array


def _within(index: Array, low: int, size: int) -> Any:
    """The trace has already used an index that is known."""
    return isinstance(index, np.ndarray) or ((index >= low) & (index < size)).all()


def _in_bounds(a: Array, indices: Sequence[Array | None], *_: Any) -> Any:
    axis, holds = 0, True
    for index in indices:
        if index is not None and index.dtype in (bool, np.uint8):
            axis += index.ndim
        else:
            holds &= index is None or _within(index, -a.shape[axis], a.shape[axis])
            axis += 1
    return holds


def _along(a: Array, dim: int, index: Array, *_: Any, **__: Any) -> Any:
    return _within(index, 0, a.shape[dim] if a.ndim else 1)


def _divides(a: Any, b: Any, *, rounding_mode: str | None = "floor") -> Any:
    return not (rounding_mode and _are_whole(a, b)) or jnp.all(b != 0)


def _are_whole(*operands: Any) -> bool:
    return not jnp.issubdtype(jnp.result_type(*operands), jnp.floating)


def _fits(a: Array, dtype: torch.dtype | None = None, **_: Any) -> Any:
    if _are_whole(a) or dtype in (None, torch.bool) or dtype.is_floating_point:
        return True
    return ((a > torch.iinfo(dtype).min - 1.0) & (a < torch.iinfo(dtype).max + 1.0)).all()


DOMAINS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("index", "index_put", "_index_put_impl"), _in_bounds),
    **dict.fromkeys(("index_select", "index_add", "index_copy", "gather"), _along),
    **dict.fromkeys(("scatter", "scatter_add"), _along),
    "embedding": lambda table, index, *_: _along(table, 0, index),
    **dict.fromkeys(("floor_divide", "remainder", "fmod"), _divides),
    "div": lambda a, b, *, rounding_mode=None: _divides(a, b, rounding_mode=rounding_mode),
    "pow": lambda a, b: not _are_whole(a, b) or jnp.all((b >= 0) & (b < 64)),
    **dict.fromkeys(("_to_copy", "to"), _fits),
    # The libraries differ at these functions' poles and ends.
    "digamma": lambda a: (a != 0).all(),
    "polygamma": lambda n, a: ~((a <= 0) | (a == np.inf)).any(),
    **dict.fromkeys(("igamma", "igammac"), lambda a, _: ((a > 0) & (a < np.inf)).all()),
    "searchsorted": lambda a, *_, **__: (a[..., 1:] >= a[..., :-1]).all(),
}
