"""Versions 1 to 3 of the posterior's file. docs/reference/formats.md describes it."""

import json
import math
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from msgspec import Meta
from torch import Tensor

from .._util.limits import DRAWS, MATRIX, POINTS, WIDTH
from .._util.random import normal_draws
from . import container
from .checkpoint import pack, unpack
from .container import PathLike, Record, require

UNFINISHED = " (unfinished)"
_GROUPS = ("samples", "params", "tracked", "statistics")
_NESTED_GROUPS = ("bases", "modules")
_BY_ARGUMENT = ("columns", "indexes", "digests")
_AS_THEY_ARE = ("unneeded", "rows", "row_sum", "whole_shapes", "degrees_of_freedom")
_WEIGHTS = ("hidden_weight", "hidden_bias", "output_weight", "output_bias")
_DTYPES = {name for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
# No tensor bounds these, since a file holds only the arguments' shapes.
_MOST_ARGUMENT_VALUES = 2**36
_MOST_AXES = 64


@dataclass(frozen=True)
class Fit:
    """All that a posterior keeps. Draws are ``(draws, ...)``, one chain after another."""

    samples: dict[str, Tensor]
    params: dict[str, Tensor]
    # Function values and deterministic sites at some training rows, for diagnostics.
    tracked: dict[str, Tensor]
    method: str
    num_draws: int
    # What prediction returns, and the observed sites that it leaves at their values.
    predicted: list[str]
    held: list[str]
    fingerprints: dict[str, str]
    marginalised: list[str]
    weight_sites: list[str]
    # Latents with one value a row hold only for the inputs that have this digest.
    local_latents: list[str]
    inputs_digest: str | None
    row_args: list[int | str] | None
    skeleton: list[list[Any]]
    num_chains: int = 1
    max_tree_depth: int | None = None
    statistics: dict[str, Tensor] = field(default_factory=dict)
    losses: Tensor | None = None
    validation_losses: list[tuple[int, float]] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)
    # For each layer of width "auto", the tensors of its basis.
    bases: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    # By argument and by the path within it, the labels of each table.
    columns: dict[int | str, dict[str, list[Any]]] = field(default_factory=dict)
    # The arguments that a prediction may leave out and get, and those that it should pass itself.
    options: dict[int | str, Any] = field(default_factory=dict)
    needed: list[int | str] = field(default_factory=list)
    # The targets, masks and weights that are optional, but whose default is not None.
    unneeded: list[int | str] = field(default_factory=list)
    # As in ``columns``, the index of each pandas table whose entries are not the rows.
    indexes: dict[int | str, dict[str, list[str]]] = field(default_factory=dict)
    # For each of the model's modules, what it holds besides the params.
    modules: dict[str, dict[str, Tensor]] = field(default_factory=dict)
    # The weight of run_svi's KL term and, after an update, the number of rows in all.
    beta: float = 1.0
    rows: int = 0
    # Checksums of each argument that it has seen, and of their rows in any order.
    digests: dict[int | str, str] = field(default_factory=dict)
    row_sum: str | None = None
    # The shape of each tracked site that was thinned, to evenly spaced entries.
    whole_shapes: dict[str, list[int]] = field(default_factory=dict)
    # By site, the seed of the prior networks' weights, which a file then need not hold.
    seeds: dict[str, int] = field(default_factory=dict)
    log_evidence: float | None = None
    # By layer.
    degrees_of_freedom: dict[str, float] = field(default_factory=dict)

    def diagnosed(self, weights: bool) -> dict[str, Tensor]:
        """The draws and the tracked values, with the layers' ``weights`` or without."""
        hidden, values = [] if weights else self.weight_sites, self.samples | self.tracked
        return {name: v for name, v in values.items() if name not in hidden and v.numel()}

    def unfinished(self, cause: str | None) -> "Fit":
        """If there is a ``cause``, its method and its first caveat say so."""
        if cause is None or UNFINISHED in self.method:
            return self
        return replace(self, method=self.method + UNFINISHED, caveats=[cause, *self.caveats])


class _TensorArgument(Record):
    shape: Annotated[list[Annotated[int, Meta(ge=0)]], Meta(max_length=_MOST_AXES)]
    dtype: str


class _Version1(Record):
    samples: list[str]
    params: list[str]
    tracked: list[str]
    statistics: list[str]
    method: str
    num_draws: int
    num_chains: int
    max_tree_depth: int | None
    predicted: list[str]
    held: list[str]
    fingerprints: dict[str, str]
    marginalised: list[str]
    local_latents: list[str]
    inputs_digest: str | None
    row_args: list[int | str] | None
    skeleton: list[tuple[int | str, _TensorArgument | bool | int | float | str | None]]
    validation_losses: list[tuple[int, float]] = msgspec.field(default_factory=list)
    caveats: list[str] = msgspec.field(default_factory=list)


class _Column(Record):
    name: str = ""
    categories: list[str] = msgspec.field(default_factory=list)
    unit: str = ""
    zone: str = ""


class _Version2(_Version1, kw_only=True):
    weight_sites: list[str]
    bases: dict[str, list[str]] = msgspec.field(default_factory=dict)
    modules: dict[Annotated[str, Meta(pattern=r"^[^#]*#\d{1,9}(\.|$)")], list[str]] = msgspec.field(
        default_factory=dict
    )
    columns: list[tuple[int | str, dict[str, Annotated[list[_Column], Meta(min_length=1)]]]] = (
        msgspec.field(default_factory=list)
    )
    options: list[tuple[int | str, Any]] = msgspec.field(default_factory=list)
    needed: list[int | str] = msgspec.field(default_factory=list)
    unneeded: list[int | str] = msgspec.field(default_factory=list)
    indexes: list[tuple[int | str, dict[str, list[str]]]] = msgspec.field(default_factory=list)
    complex: list[str] = msgspec.field(default_factory=list)
    beta: Annotated[float, Meta(ge=0)] = 1.0
    rows: Annotated[int, Meta(ge=0)] = 0


class _Version3(_Version2, kw_only=True):
    """It also has a further kind of block among its bases."""

    digests: list[tuple[int | str, str]] = msgspec.field(default_factory=list)
    row_sum: str | None = None
    whole_shapes: dict[str, list[int]] = msgspec.field(default_factory=dict)
    seeds: dict[str, Annotated[int, Meta(ge=0, le=2**62)]] = msgspec.field(default_factory=dict)
    log_evidence: float | None = None
    degrees_of_freedom: dict[str, float] = msgspec.field(default_factory=dict)


_VERSIONS = {1: _Version1, 2: _Version2, 3: _Version3}


def write(path: PathLike, fit: Fit) -> None:
    try:
        _check(fit)
    except ValueError as error:
        raise ValueError(f"This posterior would not load again: {error}.") from error
    description = {key: getattr(fit, key) for key in _Version1.__struct_fields__}
    description["row_args"] = fit.row_args and [
        key if isinstance(key, str) else int(key) for key in fit.row_args
    ]
    tensors = {} if fit.losses is None else {"losses": fit.losses}
    for group in _GROUPS:
        tensors |= {f"{group}/{name}": value for name, value in description[group].items()}
        description[group] = list(description[group])
    newer = _packed_options(fit, tensors) | {"seeds": _drop_seeded(fit.seeds, tensors)}
    newer |= {key: list(getattr(fit, key).items()) for key in _BY_ARGUMENT}
    newer |= {key: getattr(fit, key) for key in _AS_THEY_ARE}
    for group in _NESTED_GROUPS:
        newer[group] = {owner: list(own) for owner, own in getattr(fit, group).items()}
        for index, own in enumerate(getattr(fit, group).values()):
            tensors |= {f"{group}/{index}/{name}": value for name, value in own.items()}
    newer["complex"] = [name for name, value in tensors.items() if value.is_complex()]
    tensors |= {name: torch.view_as_real(tensors[name].resolve_conj()) for name in newer["complex"]}
    description |= {key: value for key, value in newer.items() if value}
    description |= {"weight_sites": fit.weight_sites, "beta": fit.beta}
    description |= {"log_evidence": fit.log_evidence}
    container.write(path, "posterior", max(_VERSIONS), description, tensors)


def read(path: PathLike, device: torch.device | str) -> Fit:
    with container.reading(path, "posterior", max(_VERSIONS)) as (version, description, tensors):
        keys = msgspec.structs.asdict(msgspec.convert(description, _VERSIONS[version]))
        tensors |= {name: torch.view_as_complex(tensors[name]) for name in keys.pop("complex", ())}
        _restore_seeded(keys.get("seeds", {}), tensors)
        keys |= {g: {name: tensors.pop(f"{g}/{name}") for name in keys[g]} for g in _GROUPS}
        keys |= {"skeleton": description["skeleton"], "losses": tensors.pop("losses", None)}
        keys |= {name: dict(description.get(name, ())) for name in _BY_ARGUMENT}
        tensors = {name: value.to(device) for name, value in tensors.items()}
        for group in _NESTED_GROUPS:
            keys[group] = {
                owner: {name: tensors.pop(f"{group}/{index}/{name}") for name in names}
                for index, (owner, names) in enumerate(keys.get(group, {}).items())
            }
        tensors = {name.removeprefix("options/"): value for name, value in tensors.items()}
        options = {key: unpack(tree, tensors) for key, tree in keys.get("options", ())}
        options = _plain_arguments(keys["skeleton"]) | options
        keys["options"] = {k: v for k, v in options.items() if k not in keys.get("needed", ())}
        require(not tensors, f"it has the stray tensors {list(tensors)}")
        fit = Fit(**keys) if version > 1 else _upgraded(Fit(**keys, weight_sites=[]))
        _check(fit)
    moved: Any = {g: {k: v.to(device) for k, v in getattr(fit, g).items()} for g in _GROUPS}
    return replace(fit, **moved)


def extent(shape: list[int]) -> int:
    """The number of values, except that an empty axis does not hide the others."""
    return math.prod(max(size, 1) for size in shape)


def _drop_seeded(seeds: dict[str, int], tensors: dict[str, Tensor]) -> dict[str, int]:
    """Takes out the entries that a seed gives in every draw. Returns the seeds that gave any."""
    for site, seed in seeds.items():
        draws = tensors[f"samples/{site}"].cpu()
        if draws.numel() > MATRIX.most:  # No file may declare more than that without holding it.
            continue
        if (is_seeded := (draws == normal_draws(seed, draws.shape)).all(0)).any():
            tensors |= {f"samples/{site}": draws[:, ~is_seeded], f"seeded/{site}": is_seeded}
    return {site: seed for site, seed in seeds.items() if f"seeded/{site}" in tensors}


def _restore_seeded(seeds: dict[str, int], tensors: dict[str, Tensor]) -> None:
    for site, seed in seeds.items():
        is_seeded, others = tensors.pop(f"seeded/{site}"), tensors[f"samples/{site}"]
        shape = len(others), *is_seeded.shape
        is_sound = is_seeded.dtype == torch.bool and others.shape[1:] == ((~is_seeded).sum(),)
        require(is_sound and extent(list(shape)) <= MATRIX.most, f"{site!r} is seeded as {shape}")
        tensors[f"samples/{site}"] = draws = normal_draws(seed, shape).to(others)
        draws[:, ~is_seeded] = others


def _plain_arguments(skeleton: list[list[Any]]) -> dict[int | str, Any]:
    return {key: entry for key, entry in skeleton if not isinstance(entry, dict | None)}


def _packed_options(fit: Fit, tensors: dict[str, Tensor]) -> dict[str, Any]:
    """The options that the skeleton lacks. One that is not data, as a function, is ``needed``."""
    options, needed, own = list[Any](), list(fit.needed), dict[str, Tensor]()
    plain = _plain_arguments(fit.skeleton)
    for key, value in fit.options.items():
        is_scalar = isinstance(value, np.generic) and value.dtype.kind in "fiubU"
        value, more = value.item() if is_scalar else value, dict(own)
        try:
            tree = json.loads(json.dumps(pack(value, more)))
            require(type(unpack(tree, dict(more))) is type(value), "it would lose its class")
            require(all(one.layout == torch.strided for one in more.values()), "it is sparse")
        except (TypeError, ValueError):
            needed.append(key)
        else:
            options, own = options if key in plain else [*options, (key, tree)], more
    tensors |= {f"options/{name}": value for name, value in own.items()}
    return {"options": options, "needed": needed}


def _upgraded(fit: Fit) -> Fit:
    """Version 1 knows weights by their names, and may hold a marginal's without their scope."""
    names = {f"{layer}.{w}" if layer else w for layer in fit.fingerprints for w in _WEIGHTS}
    weights, samples = [name for name in fit.samples if name in names], dict(fit.samples)
    empty = [
        name for name in fit.predicted if name in fit.tracked and not fit.tracked[name].numel()
    ]
    for own in weights.copy():
        # Where scopes shared a layer, the file holds only the last one's.
        for name in [name for name in empty if name.endswith(f"/{own}")][-1:]:
            samples[name] = samples.pop(own)
            weights.append(name)
    weights = [name for name in samples if name in weights]
    return replace(fit, samples=samples, weight_sites=weights)


def _check(fit: Fit) -> None:
    draws, chains = fit.num_draws, fit.num_chains
    require(
        0 < chains <= draws <= DRAWS.most and draws % chains == 0,
        f"it declares {draws} draws in {chains} chain(s)",
    )
    for group in (fit.samples, fit.tracked, fit.statistics):
        for name, value in group.items():
            shape = tuple(value.shape)
            require(shape[:1] == (draws,), f"{name!r} has shape {shape}, for {draws} draws")
            require(extent(list(shape)) <= _MOST_ARGUMENT_VALUES, f"{name!r} has shape {shape}")
    for name, whole in fit.whole_shapes.items():
        pairs = zip(fit.tracked[name].shape[1:], whole, strict=True)
        is_sound = all(kept <= size <= _MOST_ARGUMENT_VALUES for kept, size in pairs)
        require(is_sound, f"{name!r} is declared as a part of {whole}")
    for name, value in fit.samples.items():
        require(not value.isnan().any(), f"{name!r} holds NaN")
    for layer, own in fit.bases.items():
        is_sound = layer in fit.fingerprints and all(v.isfinite().all() for v in own.values())
        require(is_sound, f"the basis of {layer!r} is of no layer, or is not finite")
        _check_basis(layer, own, fit.samples.get(f"{layer}.output_weight"))
    require(set(fit.local_latents) <= set(fit.samples), "a local latent has no draws")
    if fit.statistics:
        require({"diverging", "tree_depth"} <= set(fit.statistics), "it lacks NUTS statistics")
    require(fit.losses is None or fit.losses.ndim == 1, "its losses are not a vector")
    for key, entry in fit.skeleton:
        if isinstance(entry, dict):
            fits = entry["dtype"] in _DTYPES and extent(entry["shape"]) <= _MOST_ARGUMENT_VALUES
            require(fits, f"the model's argument {key!r} is declared as {entry}")


def _check_basis(layer: str, tensors: dict[str, Tensor], weight: Tensor | None) -> None:
    """Its sizes against their limits, each other and the draws of its weights."""
    widths, sizes = list[int](), list[int]()
    for key, value in tensors.items():
        block, _, name = key.partition("/")
        what = f"the basis of {layer!r} has {name}"
        if block == "held":
            continue
        if name in ("width", "neighbours", "level_count"):
            most = (POINTS if name == "neighbours" else WIDTH).most
            is_count = not value.ndim and not value.is_floating_point()
            require(is_count and 0 <= int(value) <= most, f"{what}={value}, not 0 to {most:,}")
            widths += [int(value)] * (name == "width")
        elif name in ("anchors", "frequencies"):
            require(value.ndim > 1 and value.numel(), f"{what} of shape {tuple(value.shape)}")
            sizes.append(value.shape[-2] if name == "anchors" else 2 * value.shape[-1])
        elif name == "outputs":
            rows = len(tensors[f"{block}/rows"])
            require(len(value) <= 8 and value.sum() == rows, f"{what} that do not share its rows")
        elif name in ("targets", "others", "residuals", "spans"):
            rows = len(tensors[f"{block}/rows"])
            require(len(value) == rows > 0, f"{what} for {len(value)} of {rows} rows")
    if weight is not None:
        # Beside other blocks' own weights are those of their prior networks.
        total, axes = sum(widths + sizes), weight.shape[1:]
        is_held = total <= max(axes, default=0) if sizes else total in axes
        require(is_held, f"the basis of {layer!r} has {total} units, for weights {tuple(axes)}")
