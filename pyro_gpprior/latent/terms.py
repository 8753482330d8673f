"""The Gaussian latents as one vector, with a term for each layer and each effect.

A term has some levels, each with the same number of weights. A layer has a level for each group,
member of its plates and output, and a weight for each feature. An effect's values are levels.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..gaussian.blocks import Blocks
from ..gaussian.design import Design, Part, Pattern
from ..gaussian.segments import Segments
from ..gaussian.weight_space import WeightSolver
from ..network.backend import total
from ..network.groups import grouped_shapes
from ..network.network import OUTPUT_SITES, Network
from ..network.wide import WideKernel
from .model import LatentModel, Point


@dataclass(frozen=True)
class _Piece:
    """Some colours of a source that one channel reads, all at one level in each row."""

    source: int
    channel: int
    colours: list[int]
    # (levels, width), and each row's level. With one level there is no index.
    weights: Tensor
    index: Tensor | None
    # For a layer, the row of its features that each colour reads, unless it is the row's own.
    rows: Tensor | None


class Terms:
    """``networks`` has the basis of each wide layer, and of any other whose own is not wanted.

    A wide layer that has none gets one feature, of one, which only its kernel can stand in for.
    """

    def __init__(
        self,
        model: LatentModel,
        networks: Mapping[str, Network | None],
        blocks: Blocks | None = None,
        only: Sequence[int] | None = None,
    ) -> None:
        """Other rows of one fit share its ``blocks``. ``only`` chooses among the sources."""
        joint, self.model, self._blocks = model.joint, model, blocks
        own = {k: None if k in joint.wide else layer.network for k, layer in joint.layers.items()}
        self.networks = own | dict(networks)
        shapes = {}
        for name, layer in joint.layers.items():
            count = (layer.num_groups or 1) * joint.plates(name).numel()
            width = sum(n.widths) + sum(n.biased) if (n := self.networks[name]) else 1
            shapes[name] = count * (layer.network.output_dim or 1), width
        shapes |= {k: (joint.program.run.sites[k]["value"].numel(), 1) for k in joint.effects}
        self._sources = range(len(model.reads)) if only is None else only
        names = shapes if only is None else [model.structure.names[source] for source in only]
        self.shapes = {name: shape for name, shape in shapes.items() if name in names}
        *starts, self.size = accumulate(map(math.prod, self.shapes.values()), initial=0)
        self.starts = dict(zip(self.shapes, starts, strict=True))

    @cached_property
    def levels(self) -> dict[int, Tensor]:
        """As :meth:`Blocks.cheapest` takes them. Every row reads all of a dense source."""
        found, names = dict[int, list[Tensor]](), self.model.structure.names
        for source in self._sources:
            term = list(self.shapes).index(names[source])
            found.setdefault(term, []).append(self.located(source)[0])
        rows, channels = self.model.shape
        apart = rows * channels if self.model.is_factorised else rows
        read = {k: v for k, v in found.items() if all(len(one) == rows for one in v)}
        return {k: torch.cat([one.reshape(apart, -1) for one in v], 1) for k, v in read.items()}

    @cached_property
    def blocks(self) -> Blocks:
        shapes, device = list(self.shapes.values()), self.model.structure.device
        return self._blocks or Blocks.cheapest(shapes, self.levels, device)

    @cached_property
    def pattern(self) -> Pattern:
        rows = torch.zeros(
            self.model.shape[0], dtype=torch.long, device=self.model.structure.device
        )
        parts = []
        for first, *others in self._parts:
            weights = torch.cat([piece.weights for piece in (first, *others)], 1)
            levels = Segments(rows if first.index is None else first.index, len(weights))
            parts.append(Part(first.channel, weights, levels, self._is_in_blocks(first)))
        return Pattern(parts, self.blocks, self.model.is_factorised)

    def design(self, point: Point) -> Design:
        calls = [s for s in self._sources if s < len(self.model.calls)]
        features = {source: self._features(point, source) for source in calls}
        values = []
        for pieces in self._parts:
            own = [self._values(point, piece, features.get(piece.source)) for piece in pieces]
            count = max(map(len, own))
            values.append(
                torch.cat([v.expand(count, -1, -1) for v in own], 2) if own[1:] else own[0]
            )
        missed = [self._missed(point, s, features[s]) for s in calls if self._is_short(s)]
        return Design(self.pattern, point.offset, values, total(missed) if missed else None)

    def solver(self, point: Point) -> WeightSolver:
        return WeightSolver(self.design(point))

    def by_layer(self, vectors: Tensor) -> dict[str, dict[str, Tensor]]:
        """From ``(..., size)`` to the weights as a network takes them."""
        joint, weights = self.model.joint, {}
        for name, network in self.networks.items():
            assert network is not None
            count, plates = joint.layers[name].num_groups, joint.plates(name)
            shape = count or 1, plates.numel(), network.output_dim or 1, -1
            own = self.own(vectors, name).unflatten(-1, shape).transpose(-4, -3).mT
            parts = own.split([sum(network.widths), sum(network.biased)], -2)
            shapes = grouped_shapes(network, count)
            weights[name] = {
                attribute: part.reshape(*vectors.shape[:-1], *plates, *shapes[attribute])
                for attribute, part in zip(OUTPUT_SITES, parts, strict=True)
                if attribute in network.shapes
            }
        return weights

    def weight_sites(self, vectors: Tensor) -> dict[str, Tensor]:
        """From ``(..., size)`` to the values of the output weights' sites."""
        joint, values, batch = self.model.joint, {}, vectors.shape[:-1]
        for name, weights in self.by_layer(vectors).items():
            for attribute, value in weights.items():
                site = joint.weight_site(name, attribute)
                event = value.shape[len(batch) + len(joint.plates(name)) :]
                value = value.reshape(*batch, *site["fn"].batch_shape, *event)
                values[site["name"]] = value.to(site["value"].dtype).contiguous()
        return values

    def white(self, vectors: Tensor) -> dict[str, Tensor]:
        """From ``(..., size)`` to each effect's standard normal noise."""
        joint, batch = self.model.joint, vectors.shape[:-1]
        shapes = {name: joint.program.run.sites[name]["value"].shape for name in joint.effects}
        return {k: self.own(vectors, k).reshape((*batch, *shape)) for k, shape in shapes.items()}

    def sites(self, theta: Tensor, vectors: Tensor) -> dict[str, Tensor]:
        """Every latent, as ``(batch * draws, ...)``, for ``(batch, draws, size)``."""
        model, sources = self.model, []
        for source, call in enumerate(model.calls):
            sources.append(vectors.new_zeros(()).expand(*vectors.shape[:2], call.rows, call.size))
            if model.is_read_by_values(source):
                sources[-1] = self.result(model.at(theta), source, vectors)
        values = model.values(theta, [*sources, *self.white(vectors).values()])
        values = {k: v.expand(*vectors.shape[:2], *v.shape[2:]) for k, v in values.items()}
        return {k: v.flatten(0, 1) for k, v in (values | self.weight_sites(vectors)).items()}

    def own(self, vectors: Tensor, name: str) -> Tensor:
        """One term's weights."""
        return vectors.narrow(-1, self.starts[name], math.prod(self.shapes[name]))

    def located(self, source: int, index: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The level of some entries, by default those that are read, and their row of features."""
        index = self.model.reads[source].index if index is None else index
        if source >= len(self.model.calls):
            return index, index
        call = self.model.calls[source]
        row, member, output = torch.unravel_index(
            index.clamp_min(0), (call.rows, call.batch.numel(), call.outputs)
        )
        level = call.members.to(index)[member]
        if groups := call.event.groups:
            level = level + groups.index[row] * call.plates.numel()
        row = row + call.rows * member * self.model.has_own_kernels(source)
        return (level * call.outputs + output).where(index >= 0, -1), row

    def _pieces(self, source: int) -> Iterator[_Piece]:
        name, is_layer = self.model.structure.names[source], source < len(self.model.calls)
        (count, width), (levels, rows) = self.shapes[name], self.located(source)
        table = torch.arange(count * width).to(levels).view(count, width) + self.starts[name]
        for channel in range(self.model.shape[1]):
            level = levels[:, channel]
            # A row that reads nothing has a coefficient of zero, at any level.
            level = level.where(level >= 0, level.amax(0))
            is_fixed, colours = (level == level[:1]).all(0), dict[bytes, list[int]]()
            for colour in (level[0] >= 0).nonzero().flatten().tolist():
                is_dense = is_fixed[colour] and not is_layer
                key = b"" if is_dense else level[:, colour].cpu().numpy().tobytes()
                colours.setdefault(key, []).append(colour)
            for key, own in colours.items():
                weights, index = table, cast(Tensor | None, level[:, own[0]])
                if is_fixed[own[0]]:
                    weights, index = table[level[0, own[: 1 if key else None]]].view(1, -1), None
                read = rows[:, channel, own] if is_layer else None
                if read is not None and read.equal(
                    torch.arange(self.model.shape[0]).to(read)[:, None]
                ):
                    read = None if self._feature_rows(source) == len(read) else read
                yield _Piece(source, channel, own, weights, index, read)

    def _feature_rows(self, source: int) -> int:
        call = self.model.calls[source]
        return call.rows * (call.batch.numel() if self.model.has_own_kernels(source) else 1)

    @cached_property
    def _parts(self) -> list[list[_Piece]]:
        """The pieces of a channel that every row reads alike make one dense part."""
        parts: dict[int, list[_Piece]] = {}
        pieces = (piece for source in self._sources for piece in self._pieces(source))
        for number, piece in enumerate(pieces):
            is_dense = piece.index is None and not self._is_in_blocks(piece)
            parts.setdefault(-1 - piece.channel if is_dense else number, []).append(piece)
        return list(parts.values())

    def _is_in_blocks(self, piece: _Piece) -> bool:
        return (
            list(self.shapes).index(self.model.structure.names[piece.source]) in self.blocks.terms
        )

    def _features(self, point: Point, source: int) -> Tensor | None:
        """``(batch or 1, rows, width)``."""
        call = self.model.calls[source]
        if (network := self.networks[call.layer]) is None:
            return None
        x, setting, hidden = self.model.setting(point, source)
        setting = network.basis.setting(setting)
        if groups := call.event.groups:
            setting = network.basis.in_groups(setting, groups.index)
        matrix = network.features(x, setting, hidden)
        if call.event.is_split:
            matrix = matrix * (network.column_blocks().to(x.device) == call.part)
        matrix = matrix[(None,) * (len(call.batch) + 3 - matrix.ndim)]
        if self.model.has_own_kernels(source):
            matrix = matrix.expand(-1, *call.batch, -1, -1)
        return matrix.flatten(1, -2)

    def _is_short(self, source: int) -> bool:
        network = self.networks[self.model.calls[source].layer]
        return bool(network and network.basis.is_short) and not self.model.is_factorised

    def _missed(self, point: Point, source: int, features: Any) -> Tensor:
        """The covariance of what a call's features miss of each row's predictors."""
        call, index = self.model.calls[source], self.model.reads[source].index
        basis = cast(Network, self.networks[call.layer]).basis
        x, setting, _ = self.model.setting(point, source)
        x = x[(None,) * (len(call.batch) + 3 - x.ndim)]
        blocks = (basis.architecture.blocks[block] for block in call.blocks)
        whole = total(
            WideKernel(block, basis.setting(setting)).variance(x, with_bias=True)
            for block in blocks
        )
        if self.model.has_own_kernels(source):
            whole = whole.expand(-1, *call.batch, -1)
        left = (whole.flatten(1) - features.square().sum(2)).clamp_min(0)
        coefficients = point.coefficients[source]
        scaled = coefficients * left[:, self.located(source)[1]]
        is_same = index[:, :, None] == index[:, None]
        return (scaled[:, :, :, None] * coefficients[:, :, None] * is_same).sum(-1)

    def _values(self, point: Point, piece: _Piece, features: Tensor | None) -> Tensor:
        coefficients = point.coefficients[piece.source][:, :, piece.channel]
        if len(piece.colours) < coefficients.shape[-1]:
            coefficients = coefficients[..., piece.colours]
        if features is None:
            is_dense = piece.index is None and piece.source >= len(self.model.calls)
            return coefficients if is_dense else coefficients.sum(-1, True)
        if piece.rows is None:
            is_one = not self.model.is_scaled[piece.source] and bool((coefficients == 1).all())
            return features if is_one else coefficients * features
        if len(piece.rows) == 1:
            return coefficients @ features[:, piece.rows[0]]
        pairs = zip(coefficients.split(1, -1), piece.rows.T, strict=True)
        first, *others = (one * features.index_select(1, rows) for one, rows in pairs)
        return sum(others, first)

    def result(self, point: Point, source: int, vectors: Tensor) -> Tensor:
        """A call's values, ``(batch, draws, rows, size)``."""
        call, features = self.model.calls[source], self._features(point, source)
        assert features is not None
        entries = torch.arange(call.rows * call.size, device=vectors.device)
        (levels, rows), shape = self.located(source, entries), self.shapes[call.layer]
        weights = self.own(vectors, call.layer).unflatten(-1, shape).permute(0, 2, 3, 1)
        values = Segments(levels, shape[0]).times(features[:, rows], weights)
        return values.mT.unflatten(-1, (call.rows, call.size))


def blocks_for_all(
    like: Terms, chunks: Sequence[Terms], gather: Callable[[Any], Sequence[Any]] = lambda own: [own]
) -> Blocks:
    """Blocks that no row of any chunk joins, here or in the processes that ``gather`` asks."""
    shapes, device = list(like.shapes.values()), like.model.structure.device
    wanted = [term for term, (count, _) in enumerate(shapes) if count > 1]
    own = [{t: one.levels[t].cpu() for t in wanted if t in one.levels} for one in chunks]
    parts = [part for shard in gather(own) for part in shard]
    levels = {}
    for term in (term for term in wanted if all(term in part for part in parts)):
        width = max(part[term].shape[1] for part in parts)
        levels[term] = torch.cat(
            [pad(p[term], (0, width - p[term].shape[1]), value=-1) for p in parts]
        )
    return Blocks.cheapest(shapes, levels, device)
