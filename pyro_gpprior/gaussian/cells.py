"""Small cells of rows in a random order, each with the nearest rows of earlier cells.

Guinness (2018), "Permutation and grouping methods for sharpening Gaussian process approximations".
"""

import math
from dataclasses import dataclass

import torch
from scipy.spatial import KDTree
from torch import Tensor

_HALO, _LARGEST_CELL, _SMALLEST_CELL = 24, 32, 4
# Each search is among this many times the rows of the last, and may miss by this share.
_GROWTH, _SLACK = 1.25, 0.3
_PROBES = 256


@dataclass(frozen=True, eq=False)
class Cells:
    """``index`` is ``(cells, halo + own)``: the earlier rows and then its own, or -1 for none."""

    index: Tensor
    halo: int

    @classmethod
    def of(cls, z: Tensor, reach: int = 1) -> "Cells":
        """For rows at the coordinates ``z``, with ``reach`` times the usual numbers of rows."""
        device, z = z.device, z.detach().cpu()
        size = cell_size(dimension(z))
        halo, own = reach * (_HALO + size), boxes(z, size * reach if size > 1 else 1)
        own = own[torch.randperm(len(own), generator=torch.Generator().manual_seed(0))]
        is_real = own >= 0
        centres = (z[own] * is_real[..., None]).sum(1) / is_real.sum(1, True).clamp_min(1)
        order, ends = own[is_real], is_real.sum(1).cumsum(0)
        starts, halos, first = ends - is_real.sum(1), [], 0
        while first < len(own):
            last = min(math.ceil(_GROWTH * first) + 1, len(own))
            tree = KDTree(z[order[: ends[last - 1]]].numpy(), balanced_tree=False)
            count = 3 * halo // 2 + 2 * own.shape[1]
            near = torch.from_numpy(tree.query(centres[first:last].numpy(), count, _SLACK)[1])
            is_earlier = near < starts[first:last, None]
            chosen = (~is_earlier).byte().argsort(stable=True)[:, :halo]
            halos.append(order[near.clamp_max(tree.n - 1)].where(is_earlier, -1).gather(1, chosen))
            first = last
        return cls(torch.cat([torch.cat(halos), own], 1).to(device), halo)


def cell_size(dimension: float) -> int:
    """In many dimensions, a row's neighbours are not those of the next row."""
    size = min(round(64 / 1.5**dimension), _LARGEST_CELL)
    return size if size >= _SMALLEST_CELL else 1


def dimension(z: Tensor) -> float:
    """That in which the rows spread, by how their neighbours recede (Levina and Bickel 2004)."""
    points = z.detach().cpu().numpy()
    tree = KDTree(points, balanced_tree=False)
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
