"""The built-in activations in JAX. A unit's module gives the form, and ``state`` the values."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from torch import nn

from ..network import activations
from ..prior.registry import BY_NAME, class_name

State = Mapping[str, Array]

# Of sin(2 pi t) for |t| <= 1/4, where eleven terms reach float64 and seven float32.
_SINE_SERIES = [(-1) ** k * math.tau ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(11)]


@jax.custom_jvp
def cos_of_turns(turns: Array) -> Array:
    """``cos(2 pi turns)``. XLA vectorises this polynomial on a CPU, but not its own cosine."""
    t = 0.25 - jnp.abs(turns - jnp.round(turns))
    return t * _polynomial(_SINE_SERIES[: 11 if t.dtype == jnp.float64 else 7], t * t)


cos_of_turns.defjvps(lambda tangent, _, turns: math.tau * cos_of_turns(turns + 0.25) * tangent)


def check_supported(module: nn.Module) -> None:
    if type(module) not in _FORMS:
        raise TypeError(
            f"This prior's activation is your own PyTorch module {class_name(module)}, which JAX "
            f"cannot run. Transfer it with a built-in one ({', '.join(BY_NAME)}), or use the Pyro "
            "layer, pyro_gpprior.GPPriorBNN."
        )


def activate(module: nn.Module, state: State, u: Array) -> Array:
    return _FORMS[type(module)](module, state, u)


def _polynomial(coefficients: Any, u: Array) -> Array:
    *lower, value = coefficients
    for coefficient in reversed(lower):
        value = coefficient + value * u
    return value


def _periodic(module: Any, state: State, u: Array) -> Array:
    terms = state["amplitude"], state["frequency"] / math.tau, state["phase"] / math.tau
    first, *others = (c * cos_of_turns(o * u - t) for c, o, t in zip(*terms, strict=True))
    return sum(others, first)


def _mlp(module: Any, state: State, u: Array) -> Array:
    nonlinearity = jax.nn.silu if module.nonlinearity == "silu" else jax.nn.relu
    h = state["biases.0"] + state["weights.0"] * u.reshape(1, -1)
    for layer in range(1, len(module.weights)):
        h = state[f"biases.{layer}"] + state[f"weights.{layer}"] @ nonlinearity(h)
    return h.reshape(u.shape)


def _rational(module: Any, state: State, u: Array) -> Array:
    bottom = 1 + jnp.abs(u * _polynomial(state["denominator"], u))
    return _polynomial(state["numerator"], u) / bottom


def _piecewise_linear(module: Any, state: State, u: Array) -> Array:
    bends = (c * jnp.abs(u - t) for c, t in zip(state["bends"], state["knots"], strict=True))
    return sum(bends, _polynomial(state["line"], u))


def _matern(module: Any, state: State, u: Array) -> Array:
    nu, rate = module.nu, math.sqrt(2 * module.nu)
    log_norm = nu * math.log(2 * rate) - math.lgamma(2 * nu) / 2
    positive = jnp.where(u > 0, u, 1.0)
    return jnp.exp(log_norm + (nu - 0.5) * jnp.log(positive) - rate * positive) * (u > 0)


_FORMS: dict[type[nn.Module], Callable[[Any, State, Array], Array]] = {
    activations.Periodic: _periodic,
    activations.MLP: _mlp,
    activations.Rational: _rational,
    activations.PiecewiseLinear: _piecewise_linear,
    activations.Matern: _matern,
    activations.RBF: lambda module, state, u: jnp.exp(-u * u),
    nn.ReLU: lambda module, state, u: jax.nn.relu(u),
    nn.Tanh: lambda module, state, u: jnp.tanh(u),
    nn.SiLU: lambda module, state, u: jax.nn.silu(u),
    nn.Identity: lambda module, state, u: u,
}
