"""The plate rule: weights ignore the user's plate at ``dim=-1`` and are batched over the rest."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from pyro.poutine.indep_messenger import CondIndepStackFrame
from pyro.poutine.mask_messenger import MaskMessenger
from pyro.poutine.messenger import Messenger, block_messengers
from pyro.poutine.plate_messenger import PlateMessenger
from pyro.poutine.runtime import get_plates
from pyro.poutine.scale_messenger import ScaleMessenger
from torch import Tensor

from .._util.checks import broadcasts_to
from .._util.pyro_compat import PREDICTIVE_PLATE, VECTORISING_PLATES, enumerated_sizes
from .._util.warnings import InputWarning, warn

_ENUMERATED = "_enumerated"


@dataclass(frozen=True)
class Plates:
    """The plates around one use of a layer.

    ``shape`` is the weights' batch shape as Pyro sees it. Its last dimension is a slot of size one
    for the rows, unless one of Pyro's own vectorising plates has landed there. An enumerated site
    counts as such a plate.
    """

    shape: tuple[int, ...]
    row_plate: CondIndepStackFrame | None
    has_row_slot: bool
    is_predictive: bool
    # Whether an enumerated site has taken the rows' slot.
    is_enumerated: bool

    @classmethod
    def current(cls) -> "Plates":
        sizes = enumerated_sizes().items()
        return cls.of([*get_plates(), *(CondIndepStackFrame(_ENUMERATED, *s, 0) for s in sizes)])

    @classmethod
    def of(cls, plates: Iterable[CondIndepStackFrame]) -> "Plates":
        frames = {frame.dim: frame for frame in plates if frame.dim is not None}
        is_predictive = bool(frames) and frames[min(frames)].name == PREDICTIVE_PLATE
        last = frames[-1].name if -1 in frames else None
        has_row_slot = last not in (*VECTORISING_PLATES, _ENUMERATED)
        row_plate = frames.pop(-1, None) if has_row_slot else None
        dims = range(min(frames, default=-1), 0)
        shape = tuple(max(frames[dim].size, 1) if dim in frames else 1 for dim in dims)
        return cls(shape, row_plate, has_row_slot, is_predictive, last == _ENUMERATED)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """What stands before the rows in the layer's result."""
        return self.shape[:-1] if self.has_row_slot else self.shape

    def outside_rows(self) -> AbstractContextManager[Any]:
        """Hide the row plate, and any mask or scale that is inside it or has an entry a row."""
        is_inside = False

        def acts_on_rows(messenger: Messenger) -> bool:  # Called from the outermost handler in.
            nonlocal is_inside
            if isinstance(messenger, PlateMessenger):
                is_inside |= messenger.dim == -1
                return messenger.dim == -1
            if not isinstance(messenger, MaskMessenger | ScaleMessenger):
                return False
            factor = messenger.mask if isinstance(messenger, MaskMessenger) else messenger.scale
            return is_inside or (isinstance(factor, Tensor) and factor.shape[-1:] > (1,))

        return block_messengers(acts_on_rows) if self.has_row_slot else nullcontext([])

    def check_rows(self, rows: int) -> None:
        plate = self.row_plate
        if plate is not None and plate.size not in (-1, rows):
            raise ValueError(
                f"The plate {plate.name!r} at dim=-1 has size {plate.size}, but x has {rows} rows. "
                "That dimension is for the rows: index x as the plate does, or, for one function a "
                f"group, write plate({plate.name!r}, ..., dim=-2)."
            )

    def align_draw(self, site: str, value: Any, event: tuple[int, ...]) -> Any:
        fits = value.shape[max(value.ndim - len(event), 0) :] == event
        if not fits or (aligned := self.align(value, len(event))) is None:
            raise ValueError(
                f"{site} was given a value of shape {tuple(value.shape)}, but its event shape is "
                f"{tuple(event)} and its plates have shape {self.shape}. Use draws from a layer of "
                "the same prior and width, through Predictive or one at a time."
            )
        return aligned

    def by_row(self, value: Any, name: str, rows: int) -> Any:
        """A noise scale or location, for a distribution whose event is the rows."""
        expected, shape = (*self.batch_shape, rows), tuple(value.shape)
        if (
            self.is_enumerated
            and len(shape) <= len(self.shape)
            and broadcasts_to(shape, self.shape)
        ):
            if shape[-1:] != (rows,) or rows == 1:
                return value[..., None]
            warn(
                f"{name} could have one value for each of the {rows} rows, as it is read, or of an "
                "enumerated site. Pass max_plate_nesting=1 to tell them apart.",
                InputWarning,
            )
        elif not shape or (not self.has_row_slot and shape == self.shape):
            if math.prod(shape) == rows > 1 and name == "loc":
                warn_ambiguous(name, rows, "one value a draw")
            return value[..., None]
        if not broadcasts_to(shape, expected) or math.prod(shape[: -len(expected)]) > 1:
            raise ValueError(f"{name} has shape {shape}, but must broadcast to {expected}.")
        return self.restore_row_slot(value.reshape(shape[-len(expected) :]), 1)

    def align(self, value: Tensor, event_dim: int, name: str | None = None) -> Tensor | None:
        """``value`` without the row slot, or ``None`` if its batch shape fits no plate.

        ``name`` marks a value of the user's, for which an ambiguous shape gets a warning.
        """
        batch, event = value.shape[: value.ndim - event_dim], value.shape[value.ndim - event_dim :]
        if math.prod(batch) == 1 and self.shape == (1,) and self.has_row_slot:
            return value.reshape(event)
        missing = len(self.shape) - len(batch)
        if self.is_predictive and missing > 0 and batch[:1] == self.shape[:1]:
            # Predictive counts event dimensions as plates, and so pads its draws too little.
            padded = torch.Size((batch[0], *(1,) * missing, *batch[1:]))
            if broadcasts_to(padded, self.shape):
                if name and batch[0] > 1 and broadcasts_to(batch, self.shape):
                    warn_ambiguous(name, batch[0], "one value a draw")
                batch = padded
        if not broadcasts_to(batch, self.shape):
            return None
        batch = batch[:-1] if self.has_row_slot else batch
        while len(batch) > len(self.batch_shape) and batch[0] == 1:
            batch = batch[1:]
        return value.reshape(batch + event)

    def restore_row_slot(self, value: Any, event_dim: int) -> Any:
        is_batched = self.has_row_slot and value.ndim > event_dim
        return value[..., None, *[slice(None)] * event_dim] if is_batched else value


def warn_ambiguous(name: str, size: int, reading: str) -> None:
    warn(
        f"The shape of {name} is ambiguous when {size} draws or particles run in parallel; it is "
        f"read as {reading}. If that is wrong, use another number of them.",
        InputWarning,
    )
