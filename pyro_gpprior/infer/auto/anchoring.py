"""Anchors for every block of a model's ``"auto"`` layers."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..._util import limits
from ...network.anchors import choose_anchors
from ...network.architecture import Setting
from ...network.chosen import Chosen
from ...network.coverage import Coverage
from ...network.groups import Groups
from ...network.network import Network
from ...network.wide import WideKernel
from ...nn.design import DEFAULT_WIDTH
from ...nn.events import Layer
from .density import Pass
from .solvers import Sites

_MOST_GROUPS_TRIED, _FEW_LEVELS = 4, 32
# Of all the groups together: a thousand draws of them take a gigabyte.
_MOST_GROUPED_WEIGHTS, _FEWEST_WEIGHTS_OF_A_GROUP = 250_000, 8


class Call(NamedTuple):
    """One of a layer, with the precision of its rows."""

    inputs: Coverage
    precision: Tensor
    groups: Groups | None = None


Calls = list[Call]


@dataclass(frozen=True)
class Anchors:
    """By layer and block. ``excess`` is by layer what they miss, over what they may."""

    rows: Mapping[str, list[Tensor]] = field(default_factory=dict)
    excess: Mapping[str, float] = field(default_factory=dict)

    @property
    def are_enough(self) -> bool:
        return all(excess <= 1 for excess in self.excess.values())

    @property
    def count(self) -> int:
        return sum(len(anchors) for blocks in self.rows.values() for anchors in blocks)

    def extended(self, calls: Mapping[str, Calls], most: int, repeats: float = 1.0) -> "Anchors":
        """Enough for these calls too, up to ``most`` a block. A row stands for ``repeats``."""
        rows, excess = dict(self.rows), dict(self.excess)
        for name, own in calls.items():
            x, precision = _rows(own)
            blocks, room, share = own[0].inputs.architecture.blocks, most, 1.0
            if groups := own[0].groups:
                room = min(most, most_weights_of_a_group(groups.count) // len(blocks) or 1)
                share = _share_of_a_group(groups)
            found: list[Tensor | None] = [*rows.get(name, [None] * len(blocks))]
            for setting in _members(own[0].inputs):
                for index, block in enumerate(blocks):
                    kernel = WideKernel(block, setting)
                    found[index], left = choose_anchors(
                        kernel, x, precision, room, found[index], repeats * share
                    )
                    excess[name] = max(excess.get(name, 0.0), left)
            rows[name] = [_or_all(anchors, x, room) for anchors in found if anchors is not None]
        return Anchors(rows, excess)

    def bases(self) -> dict[str, Chosen]:
        bases = {}
        for name, (first, *others) in self.rows.items():
            # Stock Pyro must not be able to take the weights for those of the default width.
            if len(first) + sum(map(len, others)) == DEFAULT_WIDTH:
                first = torch.cat([first, first[:1]])
            bases[name] = Chosen([{"anchors": z} for z in (first, *others)])
        return bases


def calls_of(run: Pass, sites: Sites) -> dict[str, Calls]:
    """A robust likelihood's outliers say little now, but may say as much as others elsewhere."""
    calls: dict[str, Calls] = {}
    precisions = sites.precision.diagonal(dim1=-2, dim2=-1).split([r.size for r in run.results], -1)
    for result, precision in zip(run.results, precisions, strict=True):
        if result.event.layer.is_auto:
            precision = precision[: result.rows].clamp_min(0).amax(-1)
            precision = precision.clamp_min(precision.mean() / 4)
            event = result.event
            calls.setdefault(event.layer.name, []).append(
                Call(event.coverage, precision, event.groups)
            )
    return calls


def networks_of(bases: Mapping[str, Chosen], layers: Mapping[str, Layer]) -> dict[str, Network]:
    pairs = ((name, layers[name].network) for name in bases)
    return {name: bases[name].network(own.architecture, own.output_dim) for name, own in pairs}


def most_weights_of_a_group(count: int) -> int:
    most = min(_MOST_GROUPED_WEIGHTS / count, (limits.ARROW.most / 8 / count) ** 0.5)
    return max(int(most), _FEWEST_WEIGHTS_OF_A_GROUP)


def _or_all(anchors: Tensor, x: Tensor, most: int) -> Tensor:
    """Rows on a few levels, as of visits or doses, are all taken: that suits any lengthscale."""
    if len(anchors) > _FEW_LEVELS or len(x) < 4 * len(anchors):
        return anchors
    levels = torch.cat([anchors, x]).unique(dim=0)
    return levels if len(levels) <= min(1.5 * len(anchors), most) else anchors


def _share_of_a_group(groups: Groups) -> float:
    """Of all the rows, for a typical row's group. A sample may lack some of the groups."""
    shares = groups.index.bincount() / len(groups.index)
    return float(shares.square().sum() * shares.count_nonzero() / groups.count)


def _rows(calls: Calls) -> tuple[Tensor, Tensor]:
    inputs = [call.inputs.x.detach().double() for call in calls]
    pairs = zip(inputs, calls, strict=True)
    precisions = [call.precision.expand(x.shape[:-1]).flatten() for x, call in pairs]
    return torch.cat([x.flatten(0, -2) for x in inputs]), torch.cat(precisions)


def _members(call: Coverage) -> Iterator[Setting]:
    """A setting for each of some groups, where the groups have hyperparameters of their own."""
    architecture, values = call.architecture, call.values
    shapes = {name: default.shape for name, default in architecture.defaults.items()}
    batches = [values[k].shape[: values[k].ndim - len(shape)] for k, shape in shapes.items()]
    count = math.prod(batch := torch.broadcast_shapes(*batches))
    flat = {k: values[k].detach().expand(batch + s).reshape(count, *s) for k, s in shapes.items()}
    for index in range(0, count, -(-count // _MOST_GROUPS_TRIED)):
        yield architecture.setting({name: value[index] for name, value in flat.items()})
