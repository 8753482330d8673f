"""A prior's hyperparameters and units as JAX arrays, after any hypernetwork has moved them."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from torch import nn

from ..network.architecture import Architecture
from ..network.hypernetwork import Layers, Ranges
from ..network.units import STATE, Unit
from .arrays import as_array, warn_if

Values = Mapping[str, Array]


class UnitValues(NamedTuple):
    activation: nn.Module
    scales: Values
    state: Values


class Setting(NamedTuple):
    values: Values
    units: list[UnitValues]


def make_setting(architecture: Architecture, overrides: Values) -> Setting:
    """As ``Architecture.setting``, for one draw."""
    values = {name: as_array(v) for name, v in architecture.defaults.items()} | dict(overrides)
    units = [{name: as_array(v) for name, v in unit.values.items()} for unit in architecture.units]
    if (hypernetwork := architecture.hypernetwork) is not None:
        position = _position(hypernetwork.ranges, values)
        for name, (middle, layers) in hypernetwork.driven.items():
            values[name] = as_array(middle) * jnp.exp(_run(layers, position)).reshape(middle.shape)
        for index, (names, layers) in hypernetwork.shaped.items():
            _move(architecture.units[index], units[index], names, _run(layers, position))
    return Setting(values, [_split(*pair) for pair in zip(architecture.units, units, strict=True)])


def _split(unit: Unit, values: Values) -> UnitValues:
    scales = {name: values[name] for name in unit.scales}
    return UnitValues(unit.activation, scales, {name: values[STATE + name] for name in unit.state})


def _position(ranges: Ranges, values: Values) -> Array:
    columns = []
    for name, (low, high) in ranges.items():
        value, start, end = values[name], low, high
        if low > 0:
            value, start, end = jnp.log(jnp.maximum(value, low / 2)), math.log(low), math.log(high)
        position = 2 * (value - start) / (end - start) - 1
        outside = jnp.abs(position) > 1 + 1e-5
        warn_if(
            outside,
            f"{name} left the range {low:g} to {high:g} that the prior was trained on, so "
            "the nearest end is used. Constrain it to that range, or widen condition_on.",
        )
        columns.append(jnp.where(jnp.abs(position) > 1, jnp.sign(position), position))
    return jnp.stack(columns)


def _run(layers: Layers, position: Array) -> Array:
    *hidden, head = map(as_array, layers)
    h = position
    for layer in hidden:
        h = jnp.exp(-jnp.square(h @ layer[:-1] + layer[-1]))
    return jnp.concatenate([h, position, jnp.ones(1)]) @ head


def _move(unit: Unit, values: dict[str, Array], names: tuple[str, ...], step: Array) -> None:
    for name in names:
        value = values[name]
        part, step = step[: value.size].reshape(value.shape), step[value.size :]
        values[name] = value * jnp.exp(part) if name in unit.magnitudes else value + part
