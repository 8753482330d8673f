"""The rows of a likelihood: the smallest sets of predictors that its terms keep apart.

They are found by group testing. Moving the entries whose index has some bit set, and then the
others, shows which index each term reads along an axis, or that it reads several.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import torch
from torch import Tensor

from ..compiler.graph import each
from ..gaussian.blocks import components, ranks_within
from .joint import Unsuited

# From the predictors' tensors to all the entries of the log-likelihood's terms.
Terms = Callable[[Sequence[Tensor]], Tensor]

_MOST_CHANNELS = 128
_VALUES_AT_ONCE = 2**22


@dataclass(frozen=True, eq=False)
class Rows:
    """``slots`` has the place of each entry of the predictors' tensors in ``(count, channels)``.

    Entries that the likelihood only adds up share a slot, whose first ``is_given`` their sum.
    ``owners`` has the row of each entry of the terms. ``None`` stands for the identity.
    """

    shapes: Sequence[torch.Size]
    count: int
    channels: int
    slots: Tensor | None
    owners: Tensor | None
    is_given: Tensor | None = None

    @classmethod
    def of(cls, trials: Sequence[Terms], offsets: Sequence[Tensor]) -> "Rows":
        """``trials`` are the terms at some hyperparameters, and ``offsets`` the prior means."""
        reads, own = zip(*(_rows_of(trials, offsets, j) for j in range(len(offsets))), strict=True)
        counts = [int(one.max()) + 1 for one in own]
        labels = components(counts, _links(reads, counts)).split(counts)
        rows = [label[one] for label, one in zip(labels, own, strict=True)]
        # A tensor keeps its channels in every row, after those of any tensor that it meets.
        places: list[Tensor] = []
        for row in rows:
            pairs = zip(rows, places, strict=False)
            taken = [int(place.max()) for other, place in pairs if torch.isin(row, other).any()]
            places.append(max(taken, default=-1) + 1 + ranks_within(row))
        count, channels = (int(torch.cat(one).max()) + 1 for one in (rows, places))
        if channels > _MOST_CHANNELS:
            raise Unsuited("its likelihood couples the rows through more than a linear function")
        slots = torch.cat(rows) * channels + torch.cat(places)
        # A term that reads no predictor, as a masked one, is a constant of the first row.
        pairs = zip(labels, reads, strict=True)
        owners = torch.stack([label[one].where(one >= 0, 0) for label, one in pairs]).amax(0)
        device = offsets[0].device
        shapes = [offset.shape for offset in offsets]
        return cls(
            shapes,
            count,
            channels,
            _index(slots, count * channels, device),
            _index(owners, count, device),
        )

    def merged(self, gradients: Tensor) -> "Rows":
        """As one channel, any that have the same ``gradients``, ``(trials, count, channels)``."""
        flat = gradients.nan_to_num(0, 0, 0).flatten(0, 1).T
        firsts = [
            next(a for a in range(b + 1) if flat[a].allclose(flat[b], 1e-9, 0))
            for b in range(self.channels)
        ]
        kept, channel = torch.tensor(firsts, device=flat.device).unique(return_inverse=True)
        if len(kept) == self.channels:
            return self
        slots = (
            torch.arange(self.count * self.channels).to(kept) if self.slots is None else self.slots
        )
        row, old = slots // self.channels, slots % self.channels
        merged = row * len(kept) + channel[old]
        return replace(self, channels=len(kept), slots=merged, is_given=torch.isin(old, kept))

    def arranged(self, predictors: Sequence[Tensor]) -> Tensor:
        """From the predictors' tensors to ``(count, channels)``."""
        flat = _summed(flattened(predictors), self.slots, self.count * self.channels)
        return flat.view(self.count, self.channels)

    def predictors(self, arranged: Tensor) -> list[Tensor]:
        flat = arranged.flatten() if self.slots is None else arranged.flatten()[self.slots]
        flat = flat if self.is_given is None else flat * self.is_given
        parts = flat.split([shape.numel() for shape in self.shapes]) if self.shapes[1:] else [flat]
        return [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=False)]

    def totals(self, terms: Tensor) -> Tensor:
        return _summed(terms, self.owners, self.count)


def flattened(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([one.flatten() for one in tensors]) if tensors[1:] else tensors[0].flatten()


def _summed(values: Tensor, index: Tensor | None, size: int) -> Tensor:
    return values if index is None else values.new_zeros(size).scatter_add(0, index, values)


def _index(index: Tensor, size: int, device: torch.device) -> Tensor | None:
    return None if index.equal(torch.arange(size)) else index.to(device)


def _links(reads: Sequence[Tensor], counts: Sequence[int]) -> list[Tensor]:
    """The rows of each tensor that a term joins. Tensors in step stay so where a zero hides one."""
    links = [torch.stack(list(reads), 1)]
    for a, b in combinations(range(len(reads)), 2):
        is_met = (reads[a] >= 0) & (reads[b] >= 0)
        if counts[a] == counts[b] and is_met.any() and reads[a][is_met].equal(reads[b][is_met]):
            links.append(torch.full((counts[a], len(reads)), -1))
            links[-1][:, [a, b]] = torch.arange(counts[a])[:, None]
    return list(torch.cat(links).split(1, 1))


def _rows_of(
    trials: Sequence[Terms], offsets: Sequence[Tensor], which: int
) -> tuple[Tensor, Tensor]:
    """For one tensor: the row that each entry of the terms reads or -1, and each entry's row."""
    shape = offsets[which].shape
    places = torch.unravel_index(torch.arange(shape.numel()), shape) if shape else ()
    bits = [(a, bit) for a, size in enumerate(shape) for bit in range((size - 1).bit_length())]
    is_set = [(places[axis] >> bit) % 2 == 1 for axis, bit in bits]
    masks = torch.stack(
        [torch.ones(shape.numel(), dtype=torch.bool), *is_set, *(~m for m in is_set)]
    )
    changes = torch.zeros((), dtype=torch.bool)
    # A term may be flat, or have no value, at the prior's mean.
    for centre, sign in (1, 1), (0, 1), (0, -1):
        base = [centre * one + sign * (0.2 + 0.2 * torch.rand_like(one)) for one in offsets]
        for terms in trials:
            changes = changes | _changes(terms, base, which, masks)
        if changes[0].all():
            break
    by_set, by_clear = changes[1:].tensor_split(2)
    coupled = {a for (a, _), both in zip(bits, by_set & by_clear, strict=True) if both.any()}
    reads = torch.zeros(changes.shape[1], dtype=torch.long)
    own = torch.zeros(shape.numel(), dtype=torch.long)
    count = 1
    for axis in (axis for axis in range(len(shape)) if axis not in coupled):
        digits = (
            row.long() << bit for (a, bit), row in zip(bits, by_set, strict=True) if a == axis
        )
        reads = reads * shape[axis] + sum(digits)
        own, count = own * shape[axis] + places[axis], count * shape[axis]
    return reads.clamp_max(count - 1).where(changes[0], -1), own


def _changes(terms: Terms, base: Sequence[Tensor], which: int, masks: Tensor) -> Tensor:
    """``(masks, entries)``: the terms that change when each mask's part of one tensor moves."""
    here, value = terms(base), base[which]
    moved = value + 0.05 * (1 + value.abs()) * (1 + torch.rand_like(value))

    def at(mask: Tensor) -> Tensor:
        return terms([*base[:which], moved.where(mask.view_as(value), value), *base[which + 1 :]])

    parts = masks.to(value.device).split(_VALUES_AT_ONCE // len(here) + 1)
    return ~torch.cat([each(at, part).isclose(here, 1e-13, 0, True).cpu() for part in parts])
