"""A prior as JSON and tensors. docs/formats.md describes the layout."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from . import registry
from .architecture import Architecture
from .blocks import Block, Factor, Reference
from .hypernetwork import Hypernetwork, Layers
from .report import BlockReport, Report
from .unit import Unit

VERSION = 1


def encode(architecture: Architecture) -> tuple[dict[str, Any], dict[str, Tensor]]:
    tensors = _prefixed("hyperparameters", architecture.defaults)
    for index, unit in enumerate(architecture.units):
        tensors |= _prefixed(f"units/{index}", unit.values)
    if architecture.task_root is not None:
        tensors["task_root"] = architecture.task_root
    description: dict[str, Any] = {
        "input_dim": architecture.input_dim,
        "hyperparameters": list(architecture.defaults),
        "blocks": [dataclasses.asdict(block) for block in architecture.blocks],
        "units": [
            {"activation": registry.describe(unit.activation), "is_global": unit.is_global}
            for unit in architecture.units
        ],
    }
    if (hypernetwork := architecture.hypernetwork) is not None:
        description["hypernetwork"] = {
            "ranges": list(hypernetwork.ranges.items()),
            "driven": list(hypernetwork.driven),
            "shaped": [[index, names] for index, (names, _) in hypernetwork.shaped.items()],
        }
        for name, (middle, layers) in hypernetwork.driven.items():
            tensors |= {f"middle/{name}": middle} | _prefixed(f"driven/{name}", _numbered(layers))
        for index, (_, layers) in hypernetwork.shaped.items():
            tensors |= _prefixed(f"shaped/{index}", _numbered(layers))
    return description, tensors


def decode(
    description: dict[str, Any],
    tensors: dict[str, Tensor],
    user_activation: nn.Module | type[nn.Module] | None,
) -> Architecture:
    units = tuple(
        _decode_unit(entry, _under(f"units/{index}", tensors), user_activation)
        for index, entry in enumerate(description["units"])
    )
    blocks = tuple(
        Block(tuple(map(_reference, b["variances"])), tuple(map(_factor, b["factors"])))
        for b in description["blocks"]
    )
    hypernetwork = None
    if (entry := description.get("hypernetwork")) is not None:
        hypernetwork = Hypernetwork(
            {name: (low, high) for name, (low, high) in entry["ranges"]},
            {k: (tensors[f"middle/{k}"], _layers(f"driven/{k}", tensors)) for k in entry["driven"]},
            {i: (tuple(names), _layers(f"shaped/{i}", tensors)) for i, names in entry["shaped"]},
        )
    defaults = {name: tensors[f"hyperparameters/{name}"] for name in description["hyperparameters"]}
    return Architecture(
        description["input_dim"], blocks, units, defaults, hypernetwork, tensors.get("task_root")
    )


def probe(architecture: Architecture) -> Tensor:
    """Each activation's values on a grid, to tell whether a user's class was built as before."""
    grid = torch.linspace(-5, 5, 23, dtype=torch.float64)[None]
    return torch.cat([unit.activate(grid.clone()) for unit in architecture.units])


def decode_report(entry: dict[str, Any]) -> Report:
    blocks = tuple(BlockReport(**block) for block in entry["blocks"])
    return Report(**_with_tuples(entry | {"blocks": blocks}))


def _decode_unit(
    entry: dict[str, Any], values: dict[str, Tensor], user: nn.Module | type[nn.Module] | None
) -> Unit:
    unit = Unit(registry.rebuild(entry["activation"], user), values, entry["is_global"])
    saved = {name: tuple(value.shape) for name, value in unit.state.items()}
    built = {name: tuple(value.shape) for name, value in unit.activation.state_dict().items()}
    if saved != built:
        raise ValueError(
            f"The saved activation has parameters {saved}, but the one supplied has {built}. "
            "Build it with the same arguments as when the prior was transferred."
        )
    return unit


def _with_tuples(entry: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in entry.items()}


def _reference(entry: dict[str, Any]) -> Reference:
    return Reference(**_with_tuples(entry))


def _factor(entry: dict[str, Any]) -> Factor:
    roles = {role: _reference(reference) for role, reference in entry["roles"].items()}
    return Factor(**_with_tuples(entry | {"roles": roles}))


def _prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    prefix += "/"
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def _numbered(layers: Layers) -> dict[str, Tensor]:
    return {str(index): layer for index, layer in enumerate(layers)}


def _layers(prefix: str, tensors: dict[str, Tensor]) -> Layers:
    found = _under(prefix, tensors)
    return tuple(found[str(index)] for index in range(len(found)))
