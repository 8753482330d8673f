"""Each row's output weights, in a layer with groups."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.core import Tracer

from .._util.warnings import InputWarning
from ..network.groups import beyond_the_groups
from .arrays import warn_if


def weights_by_row(matrix: Any, index: Any, layer: str, key: Array | None) -> Array:
    """From ``(..., groups, columns, outputs)`` to ``(..., rows, columns, outputs)``.

    A new group's are drawn from ``key``, unless the weights are being fitted, as a derivative by
    them shows. A traced index cannot raise, so its faults give NaN and a warning.
    """
    *batch, count, columns, outputs = matrix.shape
    is_traced = isinstance(index, Tracer)
    if not is_traced and index.max() < count:
        return matrix[..., index, :, :]

    def gathered(matrix: Array, index: Array, others: Any = jnp.nan) -> Array:
        rows = matrix[..., jnp.clip(index, 0, count - 1).astype(int), :, :]
        rows = jnp.where((index < count)[:, None, None], rows, others)
        return jnp.where(_is_code(index)[:, None, None], rows, jnp.nan)

    def fitted(matrix: Array, rows: Array) -> Array:
        if not is_traced:
            raise beyond_the_groups(layer, count, int(index.max()))
        message = f"The group index of {layer!r} must hold whole numbers from 0 to {count - 1}."
        warn_if(~_is_code(rows) | (rows >= count), f"{message} Others give NaN.", InputWarning)
        return gathered(matrix, rows)

    @jax.custom_jvp
    def any_group(matrix: Array, index: Array, key: Array) -> Array:
        def prior(group: Array) -> Array:
            own = jax.random.fold_in(key, group.astype(int))
            return jax.random.normal(own, (*batch, columns, outputs), matrix.dtype)

        return gathered(matrix, index, jax.vmap(prior, out_axes=-3)(index))

    @any_group.defjvp
    def _(primals: Any, tangents: Any) -> Any:
        rows = jnp.clip(primals[1], 0, count - 1).astype(int)
        return fitted(*primals[:2]), tangents[0][..., rows, :, :]

    return fitted(matrix, index) if key is None else any_group(matrix, jnp.asarray(index), key)


def _is_code(index: Array) -> Array:
    return (index >= 0) & (index == jnp.floor(index))
