"""The arithmetic of ``prior.network`` in JAX, for one draw. ``map_batch`` adds the plates."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.core import Tracer

from .._util.checks import warn
from ..network.blocks import MOST_ROUNDING, TOO_FAR, Block, Factor, Reference
from ..network.frozen import FrozenBlock
from ..network.network import HIDDEN_SITES, OUTPUT_SITES, Network
from .activations import activate, cos_of_turns
from .arrays import as_array, warn_if
from .setting import Setting, UnitValues, Values


def components(network: Network, x: Any, setting: Setting, weights: Values) -> tuple[Array, ...]:
    """Each block's share of the function, ``(rows,)`` or ``(rows, output_dim)``."""
    outputs = {site: weights[site] for site in OUTPUT_SITES if site in weights}
    if network.architecture.task_root is not None:
        mixing = as_array(network.architecture.task_root).T
        outputs = {site: weight @ mixing for site, weight in outputs.items()}
    biases, results = iter(outputs.get("output_bias", ())), []
    for (units, gain), bias_gain, weight in zip(
        _hidden(network, x, setting, weights),
        _bias_gains(network, setting),
        _split(outputs["output_weight"], network.widths),
        strict=True,
    ):
        result = units @ (gain * weight.T).T
        results.append(result if bias_gain is None else result + bias_gain * next(biases))
    return tuple(results)


def features(network: Network, x: Any, setting: Setting, weights: Values) -> Array:
    """The function is this matrix times the output weights followed by the output biases."""
    columns = [units * gain for units, gain in _hidden(network, x, setting, weights)]
    gains = [gain for gain in _bias_gains(network, setting) if gain is not None]
    return jnp.concatenate(columns + [jnp.full((len(x), 1), gain) for gain in gains], -1)


def _hidden(
    network: Network, x: Any, setting: Setting, weights: Values
) -> Iterator[tuple[Array, Array]]:
    """Each block's units, ``(rows, width)``, and their gain."""
    if network.frozen is not None:
        yield from (_frozen_hidden(frozen, x, setting) for frozen in network.frozen)
        return
    architecture = network.architecture
    parts = [_split(weights[site], network.hidden_sizes[site]) for site in HIDDEN_SITES]
    for block, width, *flat in zip(architecture.blocks, network.widths, *parts, strict=True):
        sizes = block.hidden_sizes(architecture.units)
        w, b = (_split(v.reshape(-1, width), n) for v, n in zip(flat, sizes, strict=True))
        units, gain = _product(block.factors, x, setting, w, b)
        yield units, gain * _amplitude(block, setting) / math.sqrt(width)


def _product(
    factors: Sequence[Factor],
    x: Any,
    setting: Setting,
    weights: Sequence[Array],
    biases: Sequence[Array],
) -> tuple[Any, Any]:
    """The factors' units multiplied, and their gain. A second row of a bias is a folded one."""
    product: Any = 1.0
    gain: Any = 1.0
    for factor, weight, bias in zip(factors, weights, biases, strict=True):
        activation, scales, state = setting.units[factor.unit]
        z, mean = _points(factor, x, setting.values)
        u = z @ (weight * scales["hidden_weight"][:, None]) + bias[0] * scales["hidden_bias"]
        hidden = activate(activation, state, u if mean is None else u + mean)
        if len(bias) == 1:
            product, gain = product * hidden, gain * scales["output_weight"]
        else:
            product *= scales["output_weight"] * hidden + scales["output_bias"] * bias[1]
    return product, gain


def _frozen_hidden(frozen: FrozenBlock, x: Any, setting: Setting) -> tuple[Array, Array]:
    sizes = [factor.size for factor in (*frozen.spectral, *frozen.direct)]
    draws = _split(as_array(frozen.normal), sizes + frozen.bias_sizes)
    weights, biases = draws[len(frozen.spectral) : len(sizes)], draws[len(sizes) :]
    direct, gain = _product(frozen.direct, x, setting, weights, biases)
    gain = gain * _amplitude(frozen.block, setting)
    if not frozen.spectral:
        return direct, gain / math.sqrt(frozen.width)

    turns, share, variance = jnp.zeros(()), as_array(frozen.importance), jnp.ones(())
    for factor, weight, term in zip(frozen.spectral, draws, frozen.terms, strict=False):
        unit, (z, mean) = setting.units[factor.unit], _points(factor, x, setting.values)
        variances, frequencies = _spectrum(factor, unit, frozen.folded)
        rates = frequencies[term.numpy()] / math.tau
        turns += z @ (weight * unit.scales["hidden_weight"][:, None] * rates)
        if mean is not None:
            turns += mean * rates
        share, variance = share * variances[term.numpy()], variance * variances.sum()
    # A share that underflows in float32 would make the gradient of its root NaN.
    root = jnp.sqrt(jnp.maximum(share / share.sum(), jnp.finfo(share.dtype).tiny))
    gain = gain * jnp.sqrt(variance) * root
    waves = [direct * cos_of_turns(turns - shift) for shift in (0.0, 0.25)]
    idle = frozen.width % 2
    hidden = jnp.concatenate([*waves, waves[0][:, :idle]], -1)
    return hidden, jnp.concatenate([gain, gain, jnp.zeros(idle)])


def _spectrum(factor: Factor, unit: UnitValues, folded: bool) -> tuple[Array, Array]:
    variance = jnp.square(unit.scales["output_weight"] * unit.state["amplitude"]) / 2
    frequency = unit.state["frequency"]
    if folded and factor.kind in ("cosine", "spectral"):
        return jnp.tile(variance, 2) / 2, jnp.append(frequency, -frequency)
    if folded and "output_bias" in unit.scales:
        return jnp.append(variance, unit.scales["output_bias"] ** 2), jnp.append(frequency, 0.0)
    return variance, frequency


def _points(factor: Factor, x: Any, values: Values) -> tuple[Array, Array | None]:
    """The inputs as a unit sees them, and a column to add to its argument."""
    x = as_array((x[:, list(factor.columns)] - np.array(factor.centre)) / np.array(factor.spread))
    given = {role: _read(reference, values) for role, reference in factor.roles.items()}
    match factor.kind:
        case "scaled":
            z = _resolved(x / given["lengthscale"] if given else x)
            if factor.reach is not None:
                warn_if(jnp.linalg.norm(jnp.ptp(z, 0)) > 2 * factor.reach, factor.beyond_reach)
            return z, None
        case "circle":
            angle = _resolved(math.tau * x / given["period_length"])
            root = jnp.sqrt(given["lengthscale"])
            return jnp.concatenate([jnp.cos(angle) / root, jnp.sin(angle) / root], -1), None
        case "cosine":
            return jnp.zeros_like(x), _resolved(math.pi * x / given["period_length"])[:, :1]
        case "spectral":
            z, angle = (_resolved(math.tau * x * given[key]) for key in ("scale", "mean"))
            return z, angle[:, :1]
        case "linear":
            return x * jnp.sqrt(given["variance"]), None
        case "polynomial":
            return jnp.concatenate([x, jnp.full((len(x), 1), jnp.sqrt(given["offset"]))], -1), None
    raise ValueError(f"Unknown kind of factor {factor.kind!r}. Upgrade pyro_gpprior.")


def _resolved(z: Array) -> Array:
    # Inference runs the model once before it traces it.
    if not isinstance(z, Tracer) and jnp.abs(z).max() > MOST_ROUNDING / jnp.finfo(z.dtype).eps:
        warn(TOO_FAR.format("Call numpyro.enable_x64()"))
    return z


def _bias_gains(network: Network, setting: Setting) -> Iterator[Array | None]:
    for block, biased in zip(network.architecture.blocks, network.biased, strict=True):
        if biased:
            scales = setting.units[block.factors[0].unit].scales
            yield _amplitude(block, setting) * scales["output_bias"]
        else:
            yield None


def _amplitude(block: Block, setting: Setting) -> Any:
    return math.prod(jnp.sqrt(_read(variance, setting.values)) for variance in block.variances)


def _read(reference: Reference, values: Values) -> Array:
    return values[reference.name][(..., *reference.index)]


def _split(array: Array, sizes: Sequence[int]) -> list[Array]:
    return jnp.split(array, np.cumsum(sizes)[:-1])
