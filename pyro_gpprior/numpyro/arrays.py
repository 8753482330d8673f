"""Between PyTorch and JAX: constants, the shared checks, and warnings under ``jit``."""

from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array
from jax.core import Tracer
from torch import Tensor

from .._util.checks import as_tensor
from .._util.warnings import GPPriorWarning, warn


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


@jax.custom_batching.custom_vmap
def anywhere(flags: Array) -> Array:
    """``any``, across ``vmap`` too, where a batched ``cond`` would run both of its branches."""
    return flags.any()


@anywhere.def_vmap
def _anywhere_in_batch(size: int, is_batched: Any, flags: Array) -> tuple[Array, bool]:
    return anywhere(flags), False


def warn_if(flags: Array, message: str, category: type[GPPriorWarning]) -> None:
    """Warn now, or when the compiled code meets the case."""
    if isinstance(flags, Tracer):
        jax.lax.cond(
            anywhere(flags),
            lambda: jax.debug.callback(lambda: warn(message, category)),
            lambda: None,
        )
    elif flags.any():
        warn(message, category)
