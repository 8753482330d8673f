r"""The design matrix in :math:`\eta = \eta_0 + A u`, kept as the few entries that each row has."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement

import torch
from torch import Tensor

from .blocks import Blocks
from .segments import Segments

_GRAM_COLUMNS = 512


@dataclass(frozen=True, eq=False)
class Part:
    """Some entries of each row of one channel.

    They are at the ``weights``, ``(levels, width)``, of the row's level, which ``rows`` gives.
    """

    channel: int
    weights: Tensor
    rows: Segments
    is_in_blocks: bool


class Pattern:
    """Where a design's entries are, which the hyperparameters do not change."""

    def __init__(self, parts: Sequence[Part], blocks: Blocks, is_factorised: bool = False) -> None:
        """If it ``is_factorised``, no row's precision joins two channels."""
        self.parts, self.blocks, self.is_factorised = parts, blocks, is_factorised

    @cached_property
    def pairs(self) -> list["_Pair"]:
        """The precision holds a block's row of its border, so a block's part comes first."""
        order = sorted(range(len(self.parts)), key=lambda index: not self.parts[index].is_in_blocks)
        pairs = combinations_with_replacement(order, 2)
        return [_Pair(self, a, b) for a, b in pairs if self._meet(self.parts[a], self.parts[b])]

    @cached_property
    def is_plain(self) -> bool:
        """Whether its one part has every weight, in order."""
        every = torch.arange(len(self.blocks.place)).to(self.blocks.place)[None]
        return len(self.parts) == 1 and self.parts[0].weights.equal(every)

    def work(self, rows: int) -> float:
        """About the multiplications of one solve."""
        pairs = ((a, b) for a in self.parts for b in self.parts if self._meet(a, b))
        return (
            rows * sum(a.weights.shape[1] * b.weights.shape[1] for a, b in pairs) + self.blocks.work
        )

    def _meet(self, a: Part, b: Part) -> bool:
        return a.channel == b.channel or not self.is_factorised


@dataclass(frozen=True, eq=False)
class Design:
    """``offset`` is ``(batch, rows, channels)``. A part's ``values`` are ``(batch, rows, width)``.

    A symmetric matrix of the weights is ``(batch, blocks.size, blocks.columns)``. Values that the
    batch shares may have one entry for it. Where anchors are too few, each row's predictors have
    the covariance ``missed`` besides.
    """

    pattern: Pattern
    offset: Tensor
    values: Sequence[Tensor]
    missed: Tensor | None = None

    def times(self, weights: Tensor) -> Tensor:
        """:math:`A U`, from ``(batch, weights, n)`` to ``(batch, rows, channels, n)``."""
        *shape, count = self.offset.shape
        channels = [weights.new_zeros(*shape, weights.shape[-1])] * count
        for part, values in self._parts:
            own = weights.index_select(1, part.weights.flatten()).unflatten(1, part.weights.shape)
            channels[part.channel] = channels[part.channel] + part.rows.times(values, own)
        return torch.stack(channels, 2)

    def predictors(self, weights: Tensor) -> Tensor:
        """For ``(batch, weights)``."""
        return self.offset + self.times(weights[..., None])[..., 0]

    def transposed(self, vectors: Tensor) -> Tensor:
        r""":math:`A^\top V`, from ``(batch, rows, channels, n)`` to ``(batch, weights, n)``."""
        total = vectors.new_zeros(len(vectors), len(self.pattern.blocks.place), vectors.shape[-1])
        for part, values in self._parts:
            own = part.rows.gram(values, vectors[:, :, part.channel]).flatten(1, 2)
            total = total.scatter_add(1, part.weights.reshape(-1, 1).expand_as(own), own)
        return total

    def gram(self, precision: Tensor) -> Tensor:
        r""":math:`A^\top W A`, for ``(batch, rows, channels, channels)``."""
        blocks, parts = self.pattern.blocks, self.pattern.parts
        total = self.offset.new_zeros(len(self.offset), blocks.size, blocks.columns)
        for pair in self.pattern.pairs:
            left, right = self.values[pair.a], self.values[pair.b]
            weight = precision[:, :, parts[pair.a].channel, parts[pair.b].channel, None]
            if pair.a == pair.b and pair.rows.count == 1:
                block = _symmetric(left, weight)[:, None]
            elif left.shape[-1] < right.shape[-1]:
                block = pair.rows.gram(weight * left, right)
            else:
                block = pair.rows.gram(left, weight * right)
            pair.add(total, block)
        return total

    def spread(self, covariance: Tensor) -> list[dict[int, Tensor]]:
        r""":math:`A \Sigma` at each part's entries, by the channel of :math:`A`."""
        parts, found = self.pattern.parts, [dict[int, Tensor]() for _ in self.values]
        for pair in self.pattern.pairs:
            block = pair.read(covariance)
            for to, by, matrices in {(pair.b, pair.a, 0), (pair.a, pair.b, int(pair.a != pair.b))}:
                term = pair.rows.times(self.values[by], block.mT if matrices else block)
                channel = parts[by].channel
                found[to][channel] = found[to][channel] + term if channel in found[to] else term
        return found

    def dense(self, rows: Tensor | None = None) -> Tensor:
        """``(batch, rows * channels, weights)``. Some ``rows`` get only the weights they read."""
        parts, count = self.pattern.parts, self.offset.shape[-1]
        size, chosen = len(self.pattern.blocks.place), slice(None) if rows is None else rows
        if self.pattern.is_plain and count == 1:
            return self.values[0][:, chosen]
        columns = torch.cat([part.weights[part.rows.index[chosen]] for part in parts], 1)
        if rows is not None:
            read, columns = columns.unique(return_inverse=True)
            size = len(read)
        channels = [torch.full_like(part.weights[0], part.channel) for part in parts]
        values = [values[:, chosen] for values in self.values]
        entries = torch.cat([one.expand(max(map(len, values)), -1, -1) for one in values], 2)
        places = (columns + size * torch.cat(channels)).expand_as(entries)
        matrix = entries.new_zeros(*entries.shape[:2], count * size).scatter_add(2, places, entries)
        return matrix.view(len(matrix), -1, size)

    @property
    def _parts(self) -> Iterator[tuple[Part, Tensor]]:
        return zip(self.pattern.parts, self.values, strict=True)


class _Pair:
    """Where the products of two parts go in a symmetric matrix of the weights."""

    def __init__(self, pattern: Pattern, a: int, b: int) -> None:
        self.a, self.b, blocks = a, b, pattern.blocks
        left, right = pattern.parts[a], pattern.parts[b]
        count = len(right.weights)
        met, index = (left.rows.index * count + right.rows.index).unique(return_inverse=True)
        self.rows = Segments(index, len(met))
        sides = [(left.weights[met // count], right.weights[met % count])]
        sides += [sides[0][::-1]] * (a != b and left.is_in_blocks == right.is_in_blocks)
        self._places = [_places(blocks.place[u], blocks.column(v), blocks) for u, v in sides]

    def add(self, matrix: Tensor, block: Tensor) -> None:
        for places, one in zip(self._places, (block, block.mT), strict=False):
            if isinstance(places, Tensor):
                flat, one = matrix.view(len(matrix), -1), one.flatten(1)
                flat.scatter_add_(1, places.flatten().expand_as(one), one)
            else:
                matrix[:, *places] += one[:, 0]

    def read(self, matrix: Tensor) -> Tensor:
        if isinstance(places := self._places[0], Tensor):
            return matrix.flatten(1).index_select(1, places.flatten()).unflatten(1, places.shape)
        return matrix[:, None, *places]


def _places(rows: Tensor, columns: Tensor, blocks: Blocks) -> Tensor | tuple[slice, ...]:
    """Slices where they will do, since an index would be as large as a dense matrix."""
    if len(rows) == 1 and all((one.diff() == 1).all() for one in (rows, columns)):
        return tuple(slice(int(one[0, 0]), int(one[0, -1]) + 1) for one in (rows, columns))
    return rows[:, :, None] * blocks.columns + columns[:, None, :]


def _symmetric(matrix: Tensor, weight: Tensor) -> Tensor:
    """``matrix.mT @ (weight * matrix)``, from the products below its diagonal alone."""
    if (size := matrix.shape[-1]) <= _GRAM_COLUMNS or matrix.requires_grad or weight.requires_grad:
        return matrix.mT @ (weight * matrix)
    result = matrix.new_empty(max(len(matrix), len(weight)), size, size)
    for start in range(0, size, _GRAM_COLUMNS):
        own, end = slice(start, start + _GRAM_COLUMNS), start + _GRAM_COLUMNS
        result[:, own, :end] = block = (weight * matrix[..., own]).mT @ matrix[..., :end]
        result[:, :start, own] = block[..., :start].mT
    return result
