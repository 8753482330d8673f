"""The plate rule: weights ignore the user's plate at ``dim=-1`` and are batched over the rest."""

import math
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
from .._util.pyro_compat import PREDICTIVE_PLATE, VECTORISING_PLATES
from .._util.warnings import InputWarning, warn
from .refusals import wrong_row_plate


@dataclass(frozen=True)
class Plates:
    """The plates around one use of a layer.

    ``shape`` is the weights' batch shape as Pyro sees it. Its last dimension is a slot of size one
    for the rows, unless one of Pyro's own vectorising plates has landed there.
    """

    shape: tuple[int, ...]
    row_plate: CondIndepStackFrame | None
    has_row_slot: bool
    is_predictive: bool

    @classmethod
    def current(cls) -> "Plates":
        frames = {frame.dim: frame for frame in get_plates() if frame.dim is not None}
        is_predictive = bool(frames) and frames[min(frames)].name == PREDICTIVE_PLATE
        has_row_slot = -1 not in frames or frames[-1].name not in VECTORISING_PLATES
        row_plate = frames.pop(-1, None) if has_row_slot else None
        dims = range(min(frames, default=-1), 0)
        shape = tuple(max(frames[dim].size, 1) if dim in frames else 1 for dim in dims)
        return cls(shape, row_plate, has_row_slot, is_predictive)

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
            raise wrong_row_plate(plate.name, plate.size, rows)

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

    def restore_row_slot(self, value: Tensor, event_dim: int) -> Tensor:
        if self.has_row_slot and value.ndim > event_dim:
            return value.unsqueeze(-1 - event_dim)
        return value


def warn_ambiguous(name: str, size: int, reading: str) -> None:
    warn(
        f"The shape of {name} is ambiguous when {size} draws or particles run in parallel; it is "
        f"read as {reading}. If that is wrong, use another number of them.",
        InputWarning,
    )
