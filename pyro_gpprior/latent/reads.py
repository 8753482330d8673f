"""Which entries of a Gaussian tensor each linear predictor reads: a sparse Jacobian, by colouring.

Entries that no predictor reads together can share a colour, and one evaluation then gives all
their coefficients (Curtis, Powell and Reid 1974). A second, with each entry times its own number,
tells which entry it was. A random direction verifies the result.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .joint import Unsuited

_FEW_ENTRIES = 64
_MOST_COEFFICIENTS = 2**26


@dataclass(frozen=True)
class Reads:
    """``seeds`` marks each colour's entries, as ``(colours, *shape)``.

    ``index`` has the entry that is read in each colour, or -1, as ``(rows, channels, colours)``.
    Where every entry has its own colour, one row stands for all.
    """

    seeds: Tensor
    index: Tensor

    @classmethod
    def of(cls, apply: Callable[[Tensor], Tensor], like: Tensor, name: str) -> "Reads":
        """``apply`` takes ``(n, *like.shape)`` linearly to ``(rows, channels, n)``."""
        size, direction = like.numel(), torch.randn_like(like)
        wanted, entries = apply(direction[None])[..., 0], torch.arange(size, device=like.device)
        for colours in _colourings(entries, like.shape):
            count = int(colours.max()) + 1
            if count > 1 and count * max(wanted.numel(), size) > _MOST_COEFFICIENTS:
                break
            seeds = (colours == entries[:count, None]).to(like)
            shaped = seeds.view(count, *like.shape)
            if count == size > 1:
                return cls(shaped, entries.where((wanted != 0).any(0)[None, :, None], -1))
            coefficients, numbered = apply(shaped), apply((seeds * (entries + 1)).view_as(shaped))
            index = (numbered / coefficients).nan_to_num(0, 0, 0).round().clamp(0, size).long() - 1
            terms = coefficients * direction.flatten()[index] * (index >= 0)
            slack = 1e-6 * (terms.abs().sum(-1) + wanted.abs().mean())
            if ((terms.sum(-1) - wanted).abs() <= slack).all():
                return cls(shaped, index)
        raise Unsuited(f"its rows each read too many of the {size:,} values of {name!r}")


def _colourings(entries: Tensor, shape: torch.Size) -> Iterator[Tensor]:
    """One colour; one for each column or row; a cycle, which suits windows; and one each."""
    yield 0 * entries
    sizes = [size for size in shape if size > 1]
    if sizes[1:] and sizes[-1] <= _FEW_ENTRIES:
        yield entries % sizes[-1]
    if sizes[1:] and sizes[0] <= _FEW_ENTRIES:
        yield entries // math.prod(sizes[1:])
    if len(entries) > _FEW_ENTRIES:
        yield from (entries % 2**power for power in range(1, _FEW_ENTRIES.bit_length()))
    yield entries
