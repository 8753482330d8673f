"""Small cells of rows in a random order, each with the nearest rows of earlier cells.

Guinness (2018), "Permutation and grouping methods for sharpening Gaussian process approximations".
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import scipy
import torch
from torch import Tensor
from torch.nn.functional import pad

_HALO, _LARGEST_CELL, _SMALLEST_CELL = 24, 32, 4
# Each search is among this many times the rows of the last, and may miss by this share.
_GROWTH, _SLACK = 1.25, 0.3
_PROBES = 256
# In more, a cell's neighbours leave out much of what the rows say.
FEW_DIMENSIONS = 3.5


class Team(Protocol):
    """``count`` processes, of which this is the one at ``index``."""

    @property
    def index(self) -> int: ...

    @property
    def count(self) -> int: ...

    def total(self, tensors: Sequence[Tensor]) -> list[Tensor]: ...


@dataclass(frozen=True, eq=False)
class Cells:
    """``index`` is ``(cells, halo + own)``: the earlier rows and then its own, or -1 for none.

    A ``team`` deals the cells out among its processes, and adds up what each finds.
    """

    index: Tensor
    halo: int
    team: Team | None = None

    @classmethod
    def of(
        cls, z: Tensor, reach: int = 1, labels: Tensor | None = None, team: Team | None = None
    ) -> "Cells":
        """For rows at the coordinates ``z``, with ``reach`` times the usual numbers of rows.

        Rows of different ``labels`` never meet.
        """
        device, z = z.device, z.detach().cpu()
        labels = torch.zeros(len(z)) if labels is None else labels.cpu()
        sets = [(labels == label).nonzero().flatten() for label in labels.unique()]
        size = cell_size(dimension(z[max(sets, key=len)]))
        halo, own = reach * (_HALO + size), size * reach if size > 1 else 1
        share = (team.index, team.count) if team else (0, 1)
        parts = [
            pad(rows, (0, 1), value=-1)[cls._index(z[rows], halo, own, share)] for rows in sets
        ]
        width = max(part.shape[1] for part in parts)
        index = torch.cat([pad(part, (0, width - part.shape[1]), value=-1) for part in parts])
        return cls(index.to(device), halo, team)

    def total(self, *tensors: Tensor) -> Sequence[Tensor]:
        return self.team.total(tensors) if self.team else tensors

    @staticmethod
    def _index(z: Tensor, halo: int, size: int, share: tuple[int, int]) -> Tensor:
        own = boxes(z, size)
        own = own[torch.randperm(len(own), generator=torch.Generator().manual_seed(0))]
        is_real = own >= 0
        centres = (z[own] * is_real[..., None]).sum(1) / is_real.sum(1, True).clamp_min(1)
        order, ends = own[is_real], is_real.sum(1).cumsum(0)
        starts, halos, first = ends - is_real.sum(1), [], 0
        while first < len(own):
            last = min(math.ceil(_GROWTH * first) + 1, len(own))
            tree = scipy.spatial.KDTree(z[order[: ends[last - 1]]].numpy(), balanced_tree=False)
            count = 3 * halo // 2 + 2 * own.shape[1]
            mine = slice(first + (share[0] - first) % share[1], last, share[1])
            near = torch.from_numpy(tree.query(centres[mine].numpy(), count, _SLACK)[1])
            is_earlier = near < starts[mine, None]
            chosen = (~is_earlier).byte().argsort(stable=True)[:, :halo]
            halos.append(order[near.clamp_max(tree.n - 1)].where(is_earlier, -1).gather(1, chosen))
            first = last
        return torch.cat([torch.cat(halos), own[share[0] :: share[1]]], 1)


def cell_size(dimension: float) -> int:
    """In many dimensions, a row's neighbours are not those of the next row."""
    size = min(round(64 / 1.5**dimension), _LARGEST_CELL)
    return size if size >= _SMALLEST_CELL else 1


def dimension(z: Tensor) -> float:
    """That in which the rows spread, by how their neighbours recede (Levina and Bickel 2004)."""
    points = z.detach().cpu().numpy()
    tree = scipy.spatial.KDTree(points, balanced_tree=False)
    near, far = torch.from_numpy(tree.query(points[:: len(z) // _PROBES + 1], [16, 64])[0]).T
    growth = (far / near).log().nan_to_num(math.nan, math.nan).nanmean()
    return float((math.log(4) / growth).nan_to_num(1).clamp_max(z.shape[1]))


def boxes(z: Tensor, size: int) -> Tensor:
    """``(boxes, about size)`` rows, or -1 for none, from halving along the longest side."""
    if size == 1:
        return torch.arange(len(z))[:, None]
    count = 2 ** max(round(math.log2(len(z) / size)), 0)
    copies = torch.linspace(0, len(z) - 1, -len(z) % count, dtype=torch.float64).long()
    z = torch.cat([z, z[copies]])
    members = torch.arange(len(z))[None]
    while len(members) < count:
        points = z[members]
        longest = points.var(1, keepdim=True).argmax(2, True).expand(-1, points.shape[1], 1)
        order = points.gather(2, longest)[..., 0].argsort(stable=True)
        members = members.gather(1, order).view(2 * len(members), -1)
    return members.where(members < len(z) - len(copies), -1)
