"""Anchors that differ by group. A small group's own rows are all that its function needs."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..gaussian.segments import Segments
from ..gaussian.solver import inverse_of_root
from .anchors import MOST_IN_A_NEW_ROW, AnchoredBlock, is_constant, root_of
from .architecture import Setting
from .bases import GROUP_INDEX
from .blocks import Block
from .wide import WideKernel


class OwnAnchors(AnchoredBlock):
    """Its ``anchors`` are ``(groups, size, input_dim)``. A setting says each row's group.

    A group that needs fewer repeats its last. Any anchors suit a new group, whose weights are
    those of the prior.
    """

    def features(
        self, x: Tensor, setting: Setting, prior: Callable[[Tensor, Setting], Tensor] | None = None
    ) -> Tensor:
        """They are followed by what the anchors leave of the features of any ``prior`` network."""
        groups = setting.values[GROUP_INDEX].clamp_max(len(self.anchors) - 1)
        present, index = groups.unique(return_inverse=True)
        kernel, rows = WideKernel(self.block, setting), Segments(index, len(present))
        x, z = x.double(), self.anchors.to(x.device)[present]
        # The groups, and then the rows, are a batch before the setting's.
        rank = kernel(first := x[..., :1, :], first).ndim
        own, each = z[:, *[None] * (rank - 2)], x[(None,) * (rank - x.ndim)].movedim(-2, 0)
        inverses = inverse_of_root(root_of(kernel, own)).movedim(0, -3)
        across = kernel(each[..., None, :], own[index])[..., 0, :].movedim(0, -2)
        known = rows.times(across, inverses.mT)
        if prior is None:
            return known
        if is_constant(x) and (z[index] == x[..., None, :]).all(-1).any(-1).all():
            return pad(known, (0, self.prior_width))  # They leave nothing at the fitted rows.
        places = (is_new := _is_new(z)).flatten().cumsum(0) - 1
        at_anchors = prior(z[is_new], setting)[..., places.view_as(is_new), :]
        explained = rows.times(rows.times(known, inverses), at_anchors)
        return torch.cat([known, prior(x, setting) - explained], -1)

    def extended(
        self, x: Tensor, setting: Setting, precision: Tensor, rows: float, most: float
    ) -> tuple["OwnAnchors", float]:
        """The rows that are missed take the places of their groups' repeats, and then new ones."""
        z, groups = self.anchors.to(x.device), setting.values[GROUP_INDEX]
        is_missed = (self._missed(x, setting, precision) > MOST_IN_A_NEW_ROW) | (groups >= len(z))
        is_kept = _is_new(z)
        new = distinct(x[is_missed], groups[is_missed])
        # Where there is no room for all, those that come first should be spread out.
        new = new[torch.randperm(len(new), generator=torch.Generator().manual_seed(0))]
        owners = torch.cat([is_kept.nonzero()[:, 0], new[:, 0].long()])
        longest = max(int(min(float(owners.bincount().max()), most)), self.size)
        table = torch.cat([z[is_kept], new[:, 1:]])
        block = OwnAnchors(self.block, by_group(table, owners, int(owners.max()) + 1, longest))
        return block, float(block._missed(x, setting, precision).max())

    def _missed(self, x: Tensor, setting: Setting, precision: Tensor) -> Tensor:
        known = self.features(x, setting)
        variance = WideKernel(self.block, setting).variance(x[(None,) * (known.ndim - x.ndim)])
        return (precision * (variance - known.square().sum(-1))).reshape(-1, len(x)).amax(0)


def _is_new(anchors: Tensor) -> Tensor:
    """``(groups, size)``: which are no repeats."""
    return pad((anchors[:, 1:] != anchors[:, :-1]).any(2), (1, 0), value=True)


def anchored(block: Block, anchors: Tensor) -> AnchoredBlock:
    return OwnAnchors(block, anchors) if anchors.ndim > 2 else AnchoredBlock(block, anchors)


def distinct(x: Tensor, groups: Tensor) -> Tensor:
    """Each group's inputs without repeats, after a first column that has the group."""
    return torch.from_numpy(np.unique(torch.column_stack([groups, x]).cpu().numpy(), axis=0)).to(x)


def by_group(x: Tensor, groups: Tensor, count: int, size: int) -> Tensor:
    """``(count, size, input_dim)``: each group's first rows. One that has none takes another's."""
    sizes, order = groups.bincount(minlength=count), groups.argsort(stable=True)
    places = torch.arange(size).to(sizes).minimum(sizes[:, None] - 1)
    return x[order[(sizes.cumsum(0) - sizes)[:, None] + places]]
