"""Anchors, or inducing points, for every block of a model's wide layers.

Their features are the Nyström approximation of the kernel (Williams and Seeger 2001).
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import product
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from ...gaussian.solver import Marginals
from ...latent import rules
from ...latent.model import LatentModel, Point
from ...latent.terms import Terms
from ...network.anchors import choose_anchors
from ...network.architecture import Setting
from ...network.chosen import Chosen
from ...network.coverage import Coverage
from ...network.groups import Groups
from ...network.wide import WideKernel
from ...nn.design import DEFAULT_WIDTH
from .. import budget
from .grouped import Grouped

_MOST_GROUPS_TRIED, _FEW_LEVELS = 4, 32
# At this excess, a function's mean is about a fifth of an sd off.
_TOLERABLE = 30


class Demand(NamedTuple):
    """The inputs of one call of a layer, and the precision with which the rows know each.

    ``every`` is as ``grouped_inputs`` gives it, for all the rows that the anchors will serve.
    """

    inputs: Coverage
    precision: Tensor
    groups: Groups | None = None
    every: Tensor | None = None


@dataclass(frozen=True)
class Anchors:
    """By layer and block. ``excess`` is by layer what they miss, over what they may.

    Where they are not enough, a fit adds what they miss to each row's noise.
    """

    rows: Mapping[str, list[Tensor]] = field(default_factory=dict)
    excess: Mapping[str, float] = field(default_factory=dict)

    @property
    def are_enough(self) -> bool:
        return all(excess <= 1 for excess in self.excess.values())

    @property
    def lacking(self) -> list[str]:
        """The layers that would be far from their posterior."""
        return [name for name, excess in self.excess.items() if excess > _TOLERABLE]

    @property
    def count(self) -> int:
        return sum(anchors.shape[-2] for blocks in self.rows.values() for anchors in blocks)

    def extended(
        self, calls: Mapping[str, list[Demand]], most: int, repeats: float = 1.0
    ) -> "Anchors":
        """Enough for these calls too, up to ``most`` a block. A row stands for ``repeats``."""
        rows, excess = dict(self.rows), dict(self.excess)
        for name, own in calls.items():
            (x, precision), blocks = _rows(own), own[0].inputs.architecture.blocks
            room, grouped = most, None
            if groups := own[0].groups:
                room = min(most, budget.weights_of_a_group(groups.count) // len(blocks) or 1)
                index = torch.cat([cast(Groups, call.groups).index for call in own])
                groups = Groups(index, groups.count)
                grouped = Grouped(x, precision, groups, room, repeats, own[0].every)
            found: list[Any] = [*rows.get(name, [None] * len(blocks))]
            for setting, (place, block) in product(_members(own[0].inputs), enumerate(blocks)):
                kernel = WideKernel(block, setting)
                found[place], left = (
                    grouped.anchors(kernel, found[place])
                    if grouped
                    else choose_anchors(kernel, x, precision, room, found[place], repeats)
                )
                excess[name] = max(excess.get(name, 0.0), left)
            rows[name] = [_or_all(anchors, x, room) for anchors in found]
        return Anchors(rows, excess)

    def bases(self) -> dict[str, Chosen]:
        bases = {}
        for name, (first, *others) in self.rows.items():
            # Stock Pyro must not be able to take the weights for those of the default width.
            if sum(z.shape[-2] for z in (first, *others)) == DEFAULT_WIDTH:
                first = torch.cat([first, first[..., -1:, :]], -2)
            states = [{"anchors": z} for z in (first, *others)]
            bases[name] = Chosen(states, is_short=self.excess.get(name, 0) > 1)
        return bases


@torch.no_grad()
def demands(
    model: LatentModel, theta: Tensor, near: Marginals | None, every: Mapping[str, Tensor]
) -> dict[str, list[Demand]]:
    """By wide layer, with the likelihood's curvature ``near`` some predictors, or the prior's."""
    found, point = dict[str, list[Demand]](), model.at(theta[None])
    precision = precisions(model, point, near)
    for source, call in enumerate(model.calls):
        if call.layer in model.joint.wide:
            x, setting, _ = model.setting(point, source, 0)
            own = model.precisions(point, precision, source)
            # A robust likelihood's outliers say little now, but may say as much as others.
            inputs = Coverage(call.event.layer.network.architecture, setting.values, x)
            own = own.clamp_min(own.mean() / 4)
            demand = Demand(inputs, own, call.event.groups, every.get(call.layer))
            found.setdefault(call.layer, []).append(demand)
    return found


def precisions(model: LatentModel, point: Point, near: Marginals | None) -> Tensor:
    """What each row says of each channel, as ``(rows, channels)``, for one setting."""
    if model.is_conjugate:
        pseudo = rules.conjugate(model, point)[0]
    else:
        start = rules.narrow_start(point.offset)
        near = near or Marginals(start.shift / 16, start.precision / 16**2)
        pseudo = rules.natural_gradient(model, point, start, near).pseudo
    return pseudo.precision[0].diagonal(dim1=-2, dim2=-1).nan_to_num(0, 0, 0).clamp_min(0)


def terms_on(model: LatentModel, bases: Mapping[str, Chosen]) -> Terms:
    pairs = ((name, model.joint.layers[name].network) for name in bases)
    return Terms(model, {k: bases[k].network(own.architecture, own.output_dim) for k, own in pairs})


def most_anchors(model: LatentModel, work: float) -> int:
    """For each block, if a Gram matrix of the features may take this many multiplications."""
    most = math.sqrt(work / math.prod(model.shape))
    terms = Terms(model, {})
    blocks, layers = terms.blocks, list(enumerate(terms.shapes.values()))[: len(model.joint.layers)]
    if any(term in blocks.terms for term, _ in layers):
        # A block has at most as many rows as columns, and its draws must fit too.
        own = min(most, budget.weights_of_a_group(blocks.count) * len(blocks.terms))
        most = min(
            most,
            (work / blocks.count / own) ** 0.5,
            budget.GROUPED_ENTRIES / 4 / blocks.count / own,
        )
    return max(int(most / _copies(terms)), 1)


def copies(model: LatentModel) -> int:
    """The layers' functions that are solved for together, each with a weight for every anchor."""
    return _copies(Terms(model, {}))


def _copies(terms: Terms) -> int:
    counts = [count for count, _ in terms.shapes.values()][: len(terms.model.joint.layers)]
    blocks = terms.blocks
    return sum(-(-n // blocks.count) if t in blocks.terms else n for t, n in enumerate(counts)) or 1


def _or_all(anchors: Tensor, x: Tensor, most: int) -> Tensor:
    """Rows on a few levels, as of visits or doses, are all taken: that suits any lengthscale."""
    if anchors.ndim > 2 or len(anchors) > _FEW_LEVELS or len(x) < 4 * len(anchors):
        return anchors
    levels = torch.cat([anchors, x]).unique(dim=0)
    return levels if len(levels) <= min(1.5 * len(anchors), most) else anchors


def _rows(calls: list[Demand]) -> tuple[Tensor, Tensor]:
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
