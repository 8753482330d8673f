"""The network's backend for JAX."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer
from jax.scipy.linalg import solve_triangular
from torch import Tensor, nn

from ..network.backend import Backend, backend_of, total
from ..prior.registry import BY_NAME, class_name
from .arrays import anywhere, as_array, warn_if

# Of sin(2 pi t) for |t| <= 1/4, where eleven terms reach float64 and seven float32.
_SINE_SERIES = [(-1) ** k * math.tau ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(11)]
_PYTORCHS_OWN: dict[type, Callable[[Array], Array]] = {
    nn.ReLU: jax.nn.relu,
    nn.Tanh: jnp.tanh,
    nn.SiLU: jax.nn.silu,
    nn.Identity: jnp.asarray,
}


@jax.custom_jvp
def cos_of_turns(turns: Array) -> Array:
    """``cos(2 pi turns)``. XLA vectorises this polynomial on a CPU, but not its own cosine."""
    t = 0.25 - jnp.abs(turns - jnp.round(turns))
    *lower, value = _SINE_SERIES[: 11 if t.dtype == jnp.float64 else 7]
    for coefficient in reversed(lower):
        value = coefficient + value * (t * t)
    return t * value


cos_of_turns.defjvps(lambda tangent, _, turns: math.tau * cos_of_turns(turns + 0.25) * tangent)


def check_supported(module: nn.Module) -> None:
    if type(module) not in BY_NAME.values():
        raise TypeError(
            f"This prior's activation is your own PyTorch module {class_name(module)}, which JAX "
            f"cannot run. Transfer it with a built-in one ({', '.join(BY_NAME)}), or use the Pyro "
            "layer, pyro_gpprior.GPPriorBNN."
        )


class JaxBackend(Backend):
    """Constants stay tensors until they are cast, so ``enable_x64`` may come after the layer."""

    library = jnp
    more_precision = "Call numpyro.enable_x64()"
    relu, silu, rsqrt = map(staticmethod, (jax.nn.relu, jax.nn.silu, jax.lax.rsqrt))  # type: ignore
    warn_if = staticmethod(warn_if)  # type: ignore[assignment]

    def addcmul(self, start: Array, a: Array, b: Array) -> Array:
        return start + a * b

    def addmm(self, start: Array, a: Array, b: Array) -> Array:
        return start + a @ b

    def cosine_sum(self, u: Any, *coefficients: Any) -> Any:
        padded = [
            as_array(c) if c.ndim == 1 else as_array(c)[..., None, None, :] for c in coefficients
        ]
        terms = zip(*(jnp.unstack(c, axis=-1) for c in padded), strict=True)
        return total(c * cos_of_turns(o / math.tau * u - t / math.tau) for c, o, t in terms)

    def exponential_sum(self, u: Any, *coefficients: Any) -> Any:
        terms = (jnp.unstack(as_array(c)[..., None, None, :], axis=-1) for c in coefficients)
        return total(weight * jnp.exp(-rate * u) for weight, rate in zip(*terms, strict=True))

    def cos_and_sin(self, u: Any) -> Any:
        return cos_of_turns(u / math.tau), cos_of_turns(u / math.tau - 0.25)

    def cast(self, value: Any, like: Any, *, double: bool = False) -> Any:
        return as_array(value)

    def move(self, value: Any, like: Any) -> Any:
        is_whole = isinstance(value, Tensor) and not value.is_floating_point()
        return value.numpy() if is_whole else as_array(value)

    def known(self, x: Any, like: Any) -> Any:
        return x.numpy() if isinstance(x, Tensor) else x

    def solve_triangular(self, a: Any, b: Any, *, upper: bool) -> Any:
        return solve_triangular(a, b, lower=not upper)

    def standardise(self, x: Any, centre: Sequence[float], spread: Sequence[float]) -> Any:
        return as_array((x - np.array(centre)) / np.array(spread))

    def split(self, value: Any, sizes: Sequence[int], axis: int) -> Any:
        return jnp.split(value, np.cumsum(sizes)[:-1], axis)

    def activate(self, module: nn.Module, state: Any, u: Any) -> Any:
        if type(module) in _PYTORCHS_OWN:
            return _PYTORCHS_OWN[type(module)](u)
        lists = {
            name: [state[f"{name}.{key}"] for key, _ in part.named_parameters()]
            for name, part in module.named_children()
        }
        return type(module).forward(SimpleNamespace(**vars(module), **state, **lists), u)

    def map(self, function: Any, state: Any, u: Any) -> Any:
        return jax.vmap(function)(state, u)

    def by_chunks(self, function: Any, x: Any, per_row: int, count: int) -> Any:
        return function(x)

    def refuse(self, wrong: Any, message: str) -> None:
        if not isinstance(wrong, Tracer):
            return super().refuse(wrong, message)
        # Compiled code raises when it meets the case.
        refuse = partial(jax.debug.callback, partial(super().refuse, message=message))
        jax.lax.cond(anywhere(wrong != 0), refuse, lambda _: None, jax.lax.stop_gradient(wrong))

    def is_trial(self, value: Any) -> bool:
        return isinstance(value, Tracer)  # Inference runs the model once before it traces it.


_JAX = JaxBackend()
# Known inputs come as NumPy's, which keeps them in float64 until they have been centred.
backend_of.register(Array | Tracer | np.ndarray, lambda array: _JAX)
