"""A design as some dense columns, and the few entries that each row has among many levels."""

from dataclasses import replace

import torch
from torch import Tensor

from .blocks import Blocks
from .design import Design, Part, Pattern

# With more for each of a level's weights, entries cost less than columns.
FEW_LEVELS = 32


def dense_columns(pattern: Pattern) -> Tensor:
    """All the weights but those that only its parts of many levels read."""
    is_dense = torch.ones_like(pattern.blocks.place, dtype=torch.bool)
    for part in sorted(pattern.parts, key=_is_sparse, reverse=True):
        is_dense[part.weights] = not _is_sparse(part)
    return is_dense.nonzero().flatten()


class SplitDesign:
    """For a batch of one.

    ``matrix`` is ``(rows, channels, columns)``, for the weights ``columns``. A row's ``entries``
    are at the weights ``index``, and belong to the ``channels``. ``order`` puts the dense columns
    last, and ``ranks`` is its inverse.
    """

    def __init__(self, design: Design) -> None:
        self.size, self.columns = design.pattern.blocks.size, dense_columns(design.pattern)
        parts, dense, like = list[Part](), list[Tensor](), design.offset.detach()[0, :, :0]
        index, entries, self.channels = [like.long()], [like], list[int]()
        for part, values in zip(design.pattern.parts, design.values, strict=True):
            if _is_sparse(part):
                index.append(part.weights[part.rows.index])
                entries.append(values.detach()[0].expand_as(index[-1]))
                self.channels += [part.channel] * part.weights.shape[1]
            else:
                parts.append(replace(part, weights=torch.searchsorted(self.columns, part.weights)))
                dense.append(values)
        pattern = Pattern(parts, Blocks.of([(len(self.columns), 1)], {}, like.device))
        self.matrix = Design(pattern, design.offset, dense).dense()[0].unflatten(0, (len(like), -1))
        self.index, self.entries = torch.cat(index, 1), torch.cat(entries, 1)
        # Given the dense columns, the levels are nearly independent, and so suit a sketch.
        is_dense = torch.isin(torch.arange(self.size).to(self.columns), self.columns)
        self.order = is_dense.byte().argsort(stable=True)
        self.ranks = self.order.argsort()

    def sketch(self, width: int, like: Tensor) -> Tensor:
        r""":math:`S` with :math:`S S^\top` near the identity, by the weights in ``order``.

        Each dense column keeps a column. The levels share ``width``, with random signs, so the
        diagonal is exact and the rest is zero on average (Charikar, Chen and Farach-Colton 2002,
        "Finding frequent items in data streams").
        """
        count, generator = self.size - len(self.columns), torch.Generator().manual_seed(0)
        places = torch.randperm(count, generator=generator)[:, None] % width
        signs = 2 * torch.randint(2, (count, 1), generator=generator) - 1
        shared = signs * (places == torch.arange(min(width, count)))
        return torch.block_diag(shared.to(like), torch.eye(len(self.columns)).to(like))


def _is_sparse(part: Part) -> bool:
    return len(part.weights) > FEW_LEVELS * part.weights.shape[1]
