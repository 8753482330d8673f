"""The anchors of a layer with groups: shared by all of them, or each one's own rows."""

from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ...latent.joint import Call
from ...latent.model import LatentModel
from ...latent.structure import X
from ...network.anchors import choose_anchors
from ...network.groups import Groups
from ...network.own_anchors import by_group, distinct
from ...network.wide import WideKernel

# Neighbours and prior swapping serve so few. A group's own anchor costs so many shared ones.
_FEW_GROUPS, _COST_OF_OWN = 8, 1.5
# With so many anchors a group, an excess of one then misses a fifteenth of the noise's own sd.
_POOLING, _USUAL_ANCHORS = 0.15, 128


class Grouped(NamedTuple):
    """A layer's inputs and their ``groups``, for up to ``room`` anchors a block.

    A row stands for ``repeats``. ``every`` is as :func:`grouped_inputs` gives it, if it does.
    """

    x: Tensor
    precision: Tensor
    groups: Groups
    room: int
    repeats: float
    every: Tensor | None

    def anchors(self, kernel: WideKernel, start: Tensor | None) -> tuple[Tensor, float]:
        """With their excess. They are shared, unless most rows' groups have far fewer inputs."""
        if self.every is None:
            return self._shared(kernel, start, self.room)
        if start is not None and start.ndim > 2:
            return self._own(kernel, start, max(self.room, start.shape[1]))
        sizes = self.every[:, 0].long().bincount()
        if 2 * sizes[sizes <= self.room].sum() < len(self.every):
            return self._shared(kernel, start, self.room)
        found = self._shared(kernel, start, min(self.room, int(_COST_OF_OWN * sizes.max())))
        return self._own(kernel, None, self.room) if found[1] > 1 else found

    def _shared(
        self,
        kernel: WideKernel,
        start: Tensor | None,
        room: int,
        rows: Tensor | slice = slice(None),
    ) -> tuple[Tensor, float]:
        shares = self.groups.index.bincount() / len(self.groups.index)
        # That of a typical row's group. A sample may lack some of the groups.
        share = float(shares.square().sum() * shares.count_nonzero() / self.groups.count)
        # What they miss in every group adds up against the one noise, which all the rows know well.
        pooled = _POOLING * min(room, _USUAL_ANCHORS) / (2 * len(self.x)) ** 0.5
        repeats = max(self.repeats * share, min(pooled, self.repeats))
        return choose_anchors(kernel, self.x[rows], self.precision[rows], room, start, repeats)

    def _own(self, kernel: WideKernel, start: Tensor | None, room: int) -> tuple[Tensor, float]:
        """The groups that have no room for their own inputs share some."""
        assert self.every is not None
        owners, x, excess = self.every[:, 0].long(), self.every[:, 1:], 0.0
        is_large = owners.bincount(minlength=self.groups.count) > room
        if (rows := is_large[self.groups.index]).any():
            large, is_kept = is_large.nonzero().flatten(), ~is_large[owners]
            start = None if start is None else start[large[0]].unique_consecutive(dim=0)
            z, excess = self._shared(kernel, start, room, rows)
            x = torch.cat([x[is_kept], z.repeat(len(large), 1)])
            owners = torch.cat([owners[is_kept], large.repeat_interleave(len(z))])
        size = min(int(owners.bincount().max()), room)
        return by_group(x, owners, self.groups.count, size), excess


def many_groups(model: LatentModel) -> set[str]:
    """The wide layers that have many, on one fixed set of inputs."""
    pairs = zip(model.calls, model.structure.inputs, strict=True)
    moving = {c.layer for c, own in pairs if own[X].constant is None or c.event.x.ndim > 2}
    wide = (call for call in model.calls if call.layer in model.joint.wide)
    return {c.layer for c in wide if (c.event.layer.num_groups or 0) > _FEW_GROUPS} - moving


def grouped_inputs(model: LatentModel, calls: Sequence[Call]) -> dict[str, Tensor]:
    """For each of those, the distinct pairs of a group and an input in a run's ``calls``."""
    found = {}
    for name in many_groups(model):
        events = [call.event for call in calls if call.layer == name]
        groups = torch.cat([cast(Groups, event.groups).index for event in events])
        found[name] = distinct(torch.cat([event.x.detach().double() for event in events]), groups)
    return found
