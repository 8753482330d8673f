"""From a prior to the records of its file, and back."""

import dataclasses
import math
from collections.abc import Mapping

import torch
from msgspec import convert, to_builtins
from msgspec.structs import asdict
from torch import Tensor, nn

from ..io import prior as saved
from ..io.container import WrongArgument, require
from ..network.architecture import Architecture
from ..network.blocks import Block, Factor, Reference, Values
from ..network.hypernetwork import Hypernetwork, Layers
from ..network.maps import MAPS, Categories, Tasks
from ..network.units import SCALES, Unit
from . import registry
from .report import Report

UsersActivation = nn.Module | type[nn.Module] | None


def encode(architecture: Architecture, report: Report) -> tuple[saved.Prior, dict[str, Tensor]]:
    network, tensors = encode_network(architecture)
    scores = convert(dataclasses.asdict(report) | {"_bounds": architecture.bounds}, saved.Report)
    prior = saved.Prior(**asdict(network), report=scores, column_names=architecture.column_names)
    return prior, tensors | {"probe": _probe(architecture)}


def encode_network(architecture: Architecture) -> tuple[saved.Network, dict[str, Tensor]]:
    blocks = convert(architecture.blocks, list[saved.Block], from_attributes=True)
    units = [saved.Unit(registry.describe(u.activation), u.is_global) for u in architecture.units]
    tensors, entry = _prefixed("hyperparameters", architecture.defaults), None
    for index, unit in enumerate(architecture.units):
        tensors |= _prefixed(f"units/{index}", unit.values)
    if architecture.task_root is not None:
        tensors["task_root"] = architecture.task_root
    if (hypernetwork := architecture.hypernetwork) is not None:
        shaped = [(index, names) for index, (names, _) in hypernetwork.shaped.items()]
        entry = saved.Hypernetwork([*hypernetwork.ranges.items()], [*hypernetwork.driven], shaped)
        for name, (middle, layers) in hypernetwork.driven.items():
            tensors |= {f"middle/{name}": middle} | _prefixed(f"driven/{name}", _numbered(layers))
        for index, (_, layers) in hypernetwork.shaped.items():
            tensors |= _prefixed(f"shaped/{index}", _numbered(layers))
    names = list(architecture.defaults)
    return saved.Network(architecture.input_dim, names, blocks, units, entry), tensors


def decode(
    prior: saved.Prior, tensors: dict[str, Tensor], user: UsersActivation
) -> tuple[Architecture, Report]:
    """Nothing is built or computed from a size until it has been checked."""

    def reference(one: saved.Reference) -> Reference:
        return Reference(one.name, one.index, one.is_vector)

    def factor(f: saved.Factor) -> Factor:
        require(f.kind in MAPS, f"Unknown kind of factor {f.kind!r}. Upgrade pyro_gpprior")
        roles = {role: reference(one) for role, one in f.roles.items()}
        kind = type(MAPS[f.kind])(*f.counts)
        return Factor(kind, f.label, f.unit, f.columns, f.centre, f.spread, roles, f.reach)

    units = [_unit(u, _under(f"units/{i}", tensors), user) for i, u in enumerate(prior.units)]
    defaults = {name: tensors[f"hyperparameters/{name}"] for name in prior.hyperparameters}
    blocks = [
        Block((*map(reference, b.variances),), (*map(factor, b.factors),), b.term)
        for b in prior.blocks
    ]
    moves = _hypernetwork(prior.hypernetwork, tensors, defaults) if prior.hypernetwork else None
    parts = tuple(blocks), tuple(units), defaults, moves, tensors.get("task_root")
    architecture = Architecture(prior.input_dim, *parts, prior.report.bounds, prior.column_names)
    _check_tensors(architecture, tensors)
    _check_blocks(architecture)
    _check_probe(architecture, tensors["probe"])
    return architecture, convert(to_builtins(prior.report), Report)


def _probe(architecture: Architecture) -> Tensor:
    """Each activation's values on a grid, to tell whether a user's class was built as before."""
    grid = torch.linspace(-5, 5, 23, dtype=torch.float64)[None]
    return torch.cat([unit.activate(grid.clone()) for unit in architecture.units])


def _unit(entry: saved.Unit, values: dict[str, Tensor], user: UsersActivation) -> Unit:
    unit = Unit(nn.Identity(), values, entry.is_global)
    for name in SCALES if unit.has_bias else SCALES[:-1]:
        shape = tuple(values[name].shape)
        require(len(shape) == (name == "hidden_weight"), f"a unit's {name} has shape {shape}")
    activation = registry.rebuild(entry.activation, unit.state, user)
    return dataclasses.replace(unit, activation=activation)


def _hypernetwork(
    entry: saved.Hypernetwork, tensors: dict[str, Tensor], defaults: Values
) -> Hypernetwork:
    ranges = dict(entry.ranges)
    for name, (low, high) in ranges.items():
        require(-math.inf < low < high < math.inf, f"{name} ranges from {low} to {high}")
        require(defaults[name].ndim == 0, f"{name} is not one number")
    return Hypernetwork(
        ranges,
        {k: (tensors[f"middle/{k}"], _layers(f"driven/{k}", tensors)) for k in entry.driven},
        {i: (names, _layers(f"shaped/{i}", tensors)) for i, names in entry.shaped},
    )


def _check_tensors(architecture: Architecture, tensors: dict[str, Tensor]) -> None:
    used = encode_network(architecture)[1]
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
            _check_factor(factor, values, units[factor.unit])


def _check_factor(factor: Factor, values: Values, unit: Unit) -> None:
    count = len(factor.columns)
    x = torch.tensor([factor.centre, factor.spread], dtype=torch.float64).sum(0, keepdim=True)
    if isinstance(kind := factor.map, Tasks):
        fits = {k: values[role.name].shape for k, role in factor.roles.items()} == kind.shapes
        fits &= all(role.is_vector and not role.index for role in factor.roles.values())
        fits &= count == (1 if isinstance(kind, Categories) else kind.count)
        x = 0 * x
    else:
        fits = all(value.shape in ((1, 1), x.shape) for value in factor.given(values, x).values())
    require(
        fits and len(unit.values["hidden_weight"]) in (1, factor.size),
        f"the hyperparameters or scales of {factor.label} do not fit its {count} column(s)",
    )
    points = dataclasses.replace(factor, columns=tuple(range(count))).points(x, values)
    parts = (x.new_tensor(factor.spread), *points, *unit.scales.values())
    require(all(p is None or p.isfinite().all() for p in parts), f"{factor.label} is not finite")


def _check_probe(architecture: Architecture, stored: Tensor) -> None:
    found = _probe(architecture)
    require(found.shape == stored.shape, f"the tensor 'probe' has shape {tuple(stored.shape)}")
    agrees = torch.isclose(found, stored, atol=1e-6, equal_nan=True).all(1)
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
