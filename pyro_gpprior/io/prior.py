"""Versions 1 to 3 of the prior's file. docs/reference/formats.md describes it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from keyword import iskeyword
from typing import Annotated, Any

import msgspec
from msgspec import Meta, field
from torch import Tensor

from .._util import limits
from . import container
from .container import PathLike, Record, require

_VERSION = 3


class Reference(Record):
    name: str
    index: tuple[int, ...]
    is_vector: bool


class Factor(Record):
    kind: str
    label: str
    unit: int
    columns: Annotated[tuple[Annotated[int, Meta(ge=0)], ...], Meta(min_length=1)]
    centre: tuple[float, ...]
    spread: tuple[float, ...]
    roles: dict[str, Reference]
    reach: Annotated[float, Meta(gt=0)] | None
    counts: tuple[Annotated[int, Meta(ge=0, le=limits.CATEGORIES.most)], ...] = ()


class Block(Record):
    variances: list[Reference]
    factors: Annotated[list[Factor], Meta(min_length=1)]
    term: str = ""


class Unit(Record):
    activation: dict[str, Any]
    is_global: bool


class Hypernetwork(Record):
    ranges: list[tuple[str, tuple[float, float]]]
    driven: list[str]
    shaped: list[tuple[int, tuple[str, ...]]]


class BlockScore(Record):
    label: str
    variance: Annotated[float, Meta(ge=0)]
    relative_error: float
    activation: str


class Report(Record):
    relative_error: float
    squared_wasserstein: float
    blocks: list[BlockScore]
    stationary: bool
    shifted_error: float | None
    sampling_floor: float
    losses: tuple[float, ...]
    values_read: str = field(name="_values_read")
    noise_scales: tuple[float, ...] = field(name="_noise_scales")
    divergences: tuple[float, ...] = field(name="_divergences")
    bounds: tuple[float, ...] = field(name="_bounds", default=())


class Network(Record):
    """What a fingerprint digests. A key at its default is left out, so adding one is safe."""

    input_dim: Annotated[int, Meta(gt=0, le=limits.SAVED_INPUTS.most)]
    hyperparameters: list[str]
    blocks: list[Block]
    units: list[Unit]
    hypernetwork: Hypernetwork | None = None


class Prior(Network, kw_only=True):
    report: Report
    column_names: tuple[str, ...] = ()


def is_term_name(name: Any) -> bool:
    """One for a named tuple's field, which no site of a layer's weights begins with."""
    is_name = isinstance(name, str) and name.isidentifier() and not iskeyword(name)
    return is_name and not name.startswith("_") and name not in ("hidden", "output")


def write(path: PathLike, prior: Prior, tensors: Mapping[str, Tensor]) -> None:
    has_names = prior.column_names or prior.blocks[0].term
    version = _VERSION if has_names else 2  # Older releases can then open it.
    container.write(path, "prior", version, msgspec.to_builtins(prior), tensors)


@contextmanager
def reading(path: PathLike) -> Iterator[tuple[Prior, dict[str, Tensor]]]:
    """A description whose parts agree, and the tensors. A failure in the block blames the file."""
    with container.reading(path, "prior", _VERSION) as (_, description, tensors):
        prior = msgspec.convert(description, Prior)
        factors, report = [f for block in prior.blocks for f in block.factors], prior.report
        require(0 < len(factors) <= limits.SAVED_FACTORS.most, f"it has {len(factors)} factors")
        units = set(range(len(prior.units)))
        require({f.unit for f in factors} == units, "its blocks and its units do not match")
        for f in factors:
            require(
                len(f.columns) == len(f.centre) == len(f.spread)
                and max(f.columns) < prior.input_dim,
                f"the columns of {f.label} do not fit its centre, its spread or input_dim",
            )
        require(
            len(report.blocks) == len(prior.blocks)
            and len(report.bounds) in (0, 2 * prior.input_dim)
            and len(report.noise_scales) == len(report.divergences) > 0,
            "its report does not fit it",
        )
        require(len(prior.column_names) in (0, prior.input_dim), "its column_names do not fit it")
        terms = {block.term for block in prior.blocks}
        require(terms == {""} or all(map(is_term_name, terms)), f"its terms are {sorted(terms)}")
        shaped = dict(prior.hypernetwork.shaped) if prior.hypernetwork else {}
        require(shaped.keys() <= units, "its hypernetwork shapes an unknown unit")
        yield prior, tensors


def fingerprint(
    network: Network,
    tensors: Mapping[str, Tensor],
    layout: Sequence[Sequence[int] | str | int | None],
    is_frozen: bool,
    varied: Sequence[str],
    fixed: Mapping[str, Tensor],
) -> str:
    """How saved files know a layer. ``layout`` is its widths, outputs, seed and any groups."""
    layer = {"layer": layout, "frozen": is_frozen, "varied": sorted(varied)}
    values = {f"fixed/{name}": value.float() for name, value in fixed.items()}
    return container.digest(msgspec.to_builtins(network) | layer, {**tensors, **values})
