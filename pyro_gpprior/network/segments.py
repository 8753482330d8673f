"""Ragged groups of rows as blocks of one length, so that one batched product serves them all."""

import torch
from torch import Tensor


class Segments:
    """A block is as long as the mean group, and a longer group takes several.

    Padding therefore at most doubles the rows, and there are at most two blocks for each group.
    """

    def __init__(self, index: Tensor, count: int) -> None:
        sizes, rows = index.bincount(minlength=count), torch.arange(len(index), device=index.device)
        self.count, self._length = count, -(-len(index) // int(sizes.count_nonzero()))
        blocks = -(-sizes // self._length)
        self._owners = torch.repeat_interleave(blocks)
        gaps = blocks * self._length - sizes
        self._places = index.argsort(stable=True).argsort() + (gaps.cumsum(0) - gaps)[index]
        self._sources = rows.new_full((len(self._owners) * self._length,), len(index))
        self._sources[self._places] = rows

    def times(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Each of ``(..., rows, a)`` times its group's of ``(..., groups, a, b)``."""
        matrices = matrices.index_select(-3, self._owners)
        blocks = torch.einsum("...gna,...gab->...gnb", self._padded(rows), matrices)
        return blocks.flatten(-3, -2).index_select(-2, self._places)

    def gram(self, left: Tensor, right: Tensor) -> Tensor:
        """``left.T @ right`` over each group's rows."""
        blocks = self._padded(left).mT @ self._padded(right)
        return blocks.new_zeros(self.count, *blocks.shape[1:]).index_add(0, self._owners, blocks)

    def _padded(self, rows: Tensor) -> Tensor:
        # Older PyTorch's pad refuses rows of no columns.
        zeros = rows.new_zeros(*rows.shape[:-2], 1, rows.shape[-1])
        blocks = torch.cat([rows, zeros], -2).index_select(-2, self._sources)
        return blocks.unflatten(-2, (len(self._owners), self._length))
