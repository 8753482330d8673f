"""The plate rule, and everything else that reads NumPyro's stack of effect handlers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpyro
from jax import Array
from numpyro import handlers
from numpyro.primitives import _PYRO_STACK

from .._util.checks import broadcasts_to
from ..nn import refusals

_GIVE_VALUES = (handlers.substitute, handlers.condition, handlers.scope)


@dataclass(frozen=True)
class Plates:
    """The plates around one use of a layer. ``shape`` ends in a slot of size one for the rows."""

    shape: tuple[int, ...]
    row_plate: Any

    @classmethod
    def current(cls) -> "Plates":
        plates = {handler.dim: handler for handler in _handlers() if _is_plate(handler)}
        row_plate = plates.pop(-1, None)
        dims = range(min(plates, default=-1), 0)
        return cls(tuple(plates[d].subsample_size if d in plates else 1 for d in dims), row_plate)

    def check_rows(self, rows: int) -> None:
        plate = self.row_plate
        if plate is not None and plate.subsample_size != rows:
            raise refusals.wrong_row_plate(plate.name, plate.subsample_size, rows)

    def align(self, value: Array, event_dim: int) -> Array | None:
        """``value`` without the row slot, or ``None`` if its batch shape fits no plate."""
        batch, event = value.shape[: value.ndim - event_dim], value.shape[value.ndim - event_dim :]
        if not broadcasts_to(batch, self.shape):
            return None
        while len(batch) > len(self.shape) and batch[0] == 1:
            batch = batch[1:]
        return value.reshape(batch[:-1] + event)


@contextmanager
def outside_rows() -> Iterator[bool]:
    """Hide the row plate, and any mask or scale that is inside it or has an entry a row.

    Yields whether there was anything to hide.
    """
    stack, kept, is_inside = _handlers(), [], False
    for handler in stack:
        is_inside |= _is_plate(handler) and handler.dim == -1
        if not _acts_on_rows(handler, is_inside):
            kept.append(handler)
    _PYRO_STACK[:] = kept
    try:
        yield len(kept) < len(stack)
    finally:
        _PYRO_STACK[:] = stack


def sample(name: str, prior: Any) -> Any:
    if not _PYRO_STACK:
        raise RuntimeError(
            "The layer draws random weights, and JAX has no global random state. Call it in a "
            "model under inference, or inside `with numpyro.handlers.seed(rng_seed=0):`."
        )
    try:
        return numpyro.sample(name, prior)
    except AssertionError as error:
        if "unique names" not in str(error):
            raise
        raise refusals.repeated_site(name) from error


def look_up(name: str, prior: Any) -> tuple[str, bool]:
    """A site's name under any scopes, and whether a handler holds a value for it.

    The question leaves nothing in the trace. It poses as an observed site, which the strategies
    that initialise a sampler pass over.
    """
    message = {"type": "sample", "name": name, "fn": prior, "value": None, "is_observed": True}
    message |= {"args": (), "kwargs": {"rng_key": None, "sample_shape": ()}, "infer": {}}
    for handler in reversed(_handlers()):
        if isinstance(handler, handlers.block) and handler.hide_fn(message):
            break
        if isinstance(handler, _GIVE_VALUES):
            handler.process_message(message)
    return message["name"], message["value"] is not None


def is_predicting_from_draws() -> bool:
    """Whether ``Predictive`` has put a value in any site so far: those get no random key."""
    traces = [handler.trace for handler in _handlers() if isinstance(handler, handlers.trace)]
    return numpyro.get_mask() is False and any(
        site["type"] == "sample" and not site["is_observed"] and site["kwargs"]["rng_key"] is None
        for trace in traces
        for site in trace.values()
    )


def _handlers() -> list[Any]:
    return list(_PYRO_STACK)


def _is_plate(handler: Any) -> bool:
    # Enumeration swaps in a plate class of its own.
    return hasattr(handler, "subsample_size") and hasattr(handler, "dim")


def _acts_on_rows(handler: Any, is_inside: bool) -> bool:
    if isinstance(handler, handlers.mask):
        return is_inside or np.shape(handler.mask)[-1:] > (1,)
    if isinstance(handler, handlers.scale):
        return is_inside or np.shape(handler.scale)[-1:] > (1,)
    return _is_plate(handler) and handler.dim == -1
