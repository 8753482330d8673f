"""Between PyTorch and JAX: constants, the shared checks, batching, and warnings under ``jit``."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from jax.core import Tracer
from torch import Tensor

from .._util.checks import as_rows, as_tensor, warn


def as_array(value: Any, name: str = "The value") -> Array:
    """In JAX's default precision as it is now, so ``enable_x64`` may come after the layer."""
    if not isinstance(value, Array):
        value = as_tensor(value, name).detach().cpu().double().numpy()
    return jnp.asarray(value, float)


def stand_in(value: Any, name: str) -> Tensor:
    """A tensor for the checks to read. Of a traced value they see only the shape."""
    if isinstance(value, Tracer):
        return torch.ones((), requires_grad=True).expand(value.shape)
    return as_tensor(value, name).detach()


def checked_rows(x: Any, input_dim: int) -> Any:
    """``(..., rows, input_dim)``. Known inputs stay in float64 until they have been centred."""
    rows = as_rows(stand_in(x, "x"), input_dim)
    return as_array(x).reshape(rows.shape) if isinstance(x, Tracer) else rows.cpu().double().numpy()


def map_batch(
    function: Callable[[dict[str, Any]], Any], arguments: Mapping[str, tuple[Any, int]]
) -> Any:
    """Broadcast a function of one draw over arguments given as ``(value, event_dim)``."""
    batches = {key: v.shape[: v.ndim - event_dim] for key, (v, event_dim) in arguments.items()}
    batch = np.broadcast_shapes(*batches.values())
    shared, mapped = {}, {}
    for key, (value, _) in arguments.items():
        event = value.shape[len(batches[key]) :]
        if math.prod(batches[key]) == 1:
            shared[key] = value.reshape(event)
        else:
            mapped[key] = jnp.broadcast_to(value, batch + event).reshape(-1, *event)
    if not mapped:
        return jax.tree.map(lambda v: v.reshape(batch + v.shape), function(shared))
    results = jax.vmap(lambda one: function(shared | one))(mapped)
    return jax.tree.map(lambda v: v.reshape(batch + v.shape[1:]), results)


@jax.custom_batching.custom_vmap
def anywhere(flags: Array) -> Array:
    """``any``, across ``vmap`` too, where a batched ``cond`` would run both of its branches."""
    return flags.any()


@anywhere.def_vmap
def _anywhere_in_batch(size: int, is_batched: Any, flags: Array) -> tuple[Array, bool]:
    return anywhere(flags), False


def warn_if(flags: Array, message: str) -> None:
    """Warn now, or when the compiled code meets the case."""
    if isinstance(flags, Tracer):
        jax.lax.cond(
            anywhere(flags), lambda: jax.debug.callback(lambda: warn(message)), lambda: None
        )
    elif flags.any():
        warn(message)
