"""Ragged groups of rows as blocks of one length, so that one batched product serves them all."""

from functools import cached_property

import torch
from torch import Tensor

# Beyond this width, a copy of its matrix for each row costs more than padding does.
_NARROW = 64


class Segments:
    """The rows of each of ``count`` groups, by each row's ``index``.

    A block is as long as the mean group, and a longer group takes several. Padding therefore at
    most doubles the rows, and there are at most two blocks for each group.
    """

    def __init__(self, index: Tensor, count: int) -> None:
        self.index, self.count = index, count

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Each of ``(..., rows, a)`` times its group's of ``(..., groups, a, b)``."""
        if self.count == 1:
            return rows @ matrices[..., 0, :, :]
        if 1 in matrices.shape[-2:] and rows.shape[-1] <= _NARROW:
            return (rows[..., None] * matrices.index_select(-3, self.index)).sum(-2)
        owners, places, _ = self._blocks
        matrices = matrices.index_select(-3, owners)
        blocks = torch.einsum("...gna,...gab->...gnb", self._padded(rows), matrices)
        return blocks.flatten(-3, -2).index_select(-2, places)

    def gram(self, left: Tensor, right: Tensor) -> Tensor:
        """``left.T @ right`` over each group's rows, as ``(..., groups, a, b)``."""
        if self.count == 1:
            return (left.mT @ right).unsqueeze(-3)
        if 1 in (left.shape[-1], right.shape[-1]):
            owners, blocks = self.index, left[..., :, None] * right[..., None, :]
        else:
            owners, blocks = self._blocks[0], self._padded(left).mT @ self._padded(right)
        total = blocks.new_zeros(*blocks.shape[:-3], self.count, *blocks.shape[-2:])
        return total.scatter_add(-3, owners[:, None, None].expand_as(blocks), blocks)

    @cached_property
    def _blocks(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each block's group, each row's place in the blocks, and each place's row."""
        index = self.index
        sizes, rows = index.bincount(minlength=self.count), torch.arange(len(index)).to(index)
        length = -(-len(index) // int(sizes.count_nonzero()))
        blocks = -(-sizes // length)
        owners, gaps = torch.repeat_interleave(blocks), blocks * length - sizes
        places = index.argsort(stable=True).argsort() + (gaps.cumsum(0) - gaps)[index]
        sources = rows.new_full((len(owners) * length,), len(index))
        sources[places] = rows
        return owners, places, sources

    def _padded(self, rows: Tensor) -> Tensor:
        owners, _, sources = self._blocks
        blocks = padded(rows, -2).index_select(-2, sources)
        return blocks.unflatten(-2, (len(owners), len(sources) // len(owners)))


def padded(values: Tensor, axis: int = 0) -> Tensor:
    """With a last row of zeros, which an index of -1 then reads."""
    shape = list(values.shape)
    shape[axis] = 1
    return torch.cat([values, values.new_zeros(shape)], axis)  # An old pad needs some columns.
