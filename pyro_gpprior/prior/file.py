"""A prior as JSON and tensors. docs/formats.md describes the layout."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, TypedDict

import torch
from torch import Tensor, nn

from ..io.container import WrongArgument
from ..io.schema import parse, require
from ..network.architecture import Architecture
from ..network.blocks import Block, Factor, Values
from ..network.hypernetwork import Hypernetwork, Layers
from ..network.units import SCALES, Unit
from . import registry
from .report import Report

VERSION = 1
# No tensor bounds these two. Both are far above what a transfer makes.
_MOST_INPUTS = 2**24
_MOST_FACTORS = 2**12
_OPTIONAL_IN_REPORT = {
    f.name: f.default for f in dataclasses.fields(Report) if f.default is not dataclasses.MISSING
}


class _UnitEntry(TypedDict):
    activation: dict[str, Any]
    is_global: bool


class _HypernetworkEntry(TypedDict):
    ranges: list[tuple[str, tuple[float, float]]]
    driven: list[str]
    shaped: list[tuple[int, tuple[str, ...]]]


class _Description(TypedDict):
    input_dim: int
    hyperparameters: list[str]
    blocks: tuple[Block, ...]
    units: list[_UnitEntry]
    hypernetwork: _HypernetworkEntry | None
    report: Report


def encode(architecture: Architecture) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A layer's fingerprint digests this, so any change here disowns every saved posterior."""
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
    description: Any,
    tensors: dict[str, Tensor],
    user_activation: nn.Module | type[nn.Module] | None,
) -> tuple[Architecture, Report]:
    """Nothing is built or computed from a size until it has been checked."""
    description = {"hypernetwork": None} | parse(dict, description, "description")
    description["report"] = _OPTIONAL_IN_REPORT | parse(dict, description["report"], "report")
    found: _Description = parse(_Description, description, "description")
    blocks, report = found["blocks"], found["report"]
    factors = [factor for block in blocks for factor in block.factors]
    require(0 < found["input_dim"] <= _MOST_INPUTS, f"input_dim is {found['input_dim']}")
    require(0 < len(factors) <= _MOST_FACTORS, f"it has {len(factors)} factors")
    require(
        all(block.factors for block in blocks)
        and {factor.unit for factor in factors} == set(range(len(found["units"]))),
        "its blocks and its units do not match",
    )
    require(
        len(report.blocks) == len(blocks)
        and all(block.variance >= 0 for block in report.blocks)
        and len(report._bounds) in (0, 2 * found["input_dim"])
        and len(report._noise_scales) == len(report._divergences) > 0,
        "its report does not fit it",
    )
    units = tuple(
        _decode_unit(entry, _under(f"units/{index}", tensors), user_activation)
        for index, entry in enumerate(found["units"])
    )
    defaults = {name: tensors[f"hyperparameters/{name}"] for name in found["hyperparameters"]}
    entry = found["hypernetwork"]
    hypernetwork = None if entry is None else _decode_hypernetwork(entry, tensors, defaults, units)
    architecture = Architecture(
        found["input_dim"], blocks, units, defaults, hypernetwork, tensors.get("task_root")
    )
    _check_tensors(architecture, tensors)
    _check_blocks(architecture)
    _check_probe(architecture, tensors["probe"])
    return architecture, report


def probe(architecture: Architecture) -> Tensor:
    """Each activation's values on a grid, to tell whether a user's class was built as before."""
    grid = torch.linspace(-5, 5, 23, dtype=torch.float64)[None]
    return torch.cat([unit.activate(grid.clone()) for unit in architecture.units])


def _decode_unit(
    entry: _UnitEntry, values: dict[str, Tensor], user: nn.Module | type[nn.Module] | None
) -> Unit:
    unit = Unit(nn.Identity(), values, entry["is_global"])
    for name in SCALES if unit.has_bias else SCALES[:-1]:
        shape = tuple(values[name].shape)
        require(len(shape) == (name == "hidden_weight"), f"a unit's {name} has shape {shape}")
    activation = registry.rebuild(entry["activation"], unit.state, user)
    return dataclasses.replace(unit, activation=activation)


def _decode_hypernetwork(
    entry: _HypernetworkEntry, tensors: dict[str, Tensor], defaults: Values, units: tuple[Unit, ...]
) -> Hypernetwork:
    ranges, shaped = dict(entry["ranges"]), dict(entry["shaped"])
    for name, (low, high) in ranges.items():
        require(-math.inf < low < high < math.inf, f"{name} ranges from {low} to {high}")
        require(defaults[name].ndim == 0, f"{name} is not one number")
    require(shaped.keys() <= set(range(len(units))), "its hypernetwork shapes an unknown unit")
    return Hypernetwork(
        ranges,
        {k: (tensors[f"middle/{k}"], _layers(f"driven/{k}", tensors)) for k in entry["driven"]},
        {i: (names, _layers(f"shaped/{i}", tensors)) for i, names in shaped.items()},
    )


def _check_tensors(architecture: Architecture, tensors: dict[str, Tensor]) -> None:
    used = encode(architecture)[1]
    # A user's module may keep anything, such as a counter or an infinite bound.
    users = [f"units/{i}/activation." for i, u in enumerate(architecture.units) if _is_users(u)]
    for name, tensor in tensors.items():
        require(name in used or name == "probe", f"it has a stray tensor {name!r}")
        if not name.startswith(("probe", *users)):
            is_sound = tensor.is_floating_point() and tensor.numel() and tensor.isfinite().all()
            require(is_sound, f"the tensor {name!r} does not hold finite real numbers")
    if (root := architecture.task_root) is not None:
        require(root.ndim == 2 and len(root) == len(root.T), "task_root is not square")


def _check_blocks(architecture: Architecture) -> None:
    """Take one point through the hypernetwork and up to each activation."""
    values, units = architecture.setting({})
    like = torch.zeros((), dtype=torch.float64)
    for block in architecture.blocks:
        require(
            all(variance.read(values, like).shape == (1, 1) for variance in block.variances)
            and block.amplitude(values, like).isfinite(),
            f"the variance of {block.label} is not one finite, non-negative number",
        )
        for factor in block.factors:
            _check_factor(factor, values, units[factor.unit], architecture.input_dim)


def _check_factor(factor: Factor, values: Values, unit: Unit, input_dim: int) -> None:
    count = len(factor.columns)
    require(
        count == len(factor.centre) == len(factor.spread) > 0
        and all(0 <= column < input_dim for column in factor.columns),
        f"the columns of {factor.label} do not fit its centre, its spread or input_dim",
    )
    x = torch.zeros(1, count, dtype=torch.float64)
    require(
        all(role.read(values, x).shape in ((1, 1), x.shape) for role in factor.roles.values())
        and len(unit.values["hidden_weight"]) in (1, factor.size),
        f"the hyperparameters or scales of {factor.label} do not fit its {count} column(s)",
    )
    require(factor.reach is None or factor.reach > 0, f"{factor.label} has reach {factor.reach}")
    points = dataclasses.replace(factor, columns=tuple(range(count))).points(x, values)
    parts = (x.new_tensor(factor.spread), *points, *unit.scales.values())
    require(all(p is None or p.isfinite().all() for p in parts), f"{factor.label} is not finite")


def _check_probe(architecture: Architecture, saved: Tensor) -> None:
    found = probe(architecture)
    require(found.shape == saved.shape, f"the tensor 'probe' has shape {tuple(saved.shape)}")
    agrees = torch.isclose(found, saved, atol=1e-6, equal_nan=True).all(1)
    for unit, is_same in zip(architecture.units, agrees, strict=True):
        if _is_users(unit) and not is_same:
            raise WrongArgument(
                "The activation supplied computes other values than the saved one did. Pass an "
                "instance built with the same arguments as when the prior was transferred."
            )
        require(is_same, "an activation's values differ from those in the tensor 'probe'")


def _is_users(unit: Unit) -> bool:
    return type(unit.activation) not in registry.BY_NAME.values()


def _prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def _under(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    prefix += "/"
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


def _numbered(layers: Layers) -> dict[str, Tensor]:
    return {str(index): layer for index, layer in enumerate(layers)}


def _layers(prefix: str, tensors: dict[str, Tensor]) -> Layers:
    count = max(len(_under(prefix, tensors)), 1)
    layers = tuple(tensors[f"{prefix}/{index}"] for index in range(count))
    require(all(layer.ndim == 2 for layer in layers), f"a layer of {prefix} is not a matrix")
    return layers
