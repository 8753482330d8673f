"""The plate rule, and everything else that reads NumPyro's stack of effect handlers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import numpyro
from numpyro import handlers
from numpyro.primitives import _PYRO_STACK
from pyro.poutine.indep_messenger import CondIndepStackFrame

from ..nn.design import repeated_site
from ..nn.plates import Plates

_GIVE_VALUES = (handlers.substitute, handlers.condition, handlers.scope)


def current_plates() -> Plates:
    plates = filter(_is_plate, _PYRO_STACK)
    return Plates.of(CondIndepStackFrame(p.name, p.dim, p.subsample_size, 0) for p in plates)


@contextmanager
def outside_rows() -> Iterator[bool]:
    """Hide the row plate, and any mask or scale that is inside it or has an entry a row.

    Yields whether there was anything to hide.
    """
    stack, kept, is_inside = list(_PYRO_STACK), [], False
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
        raise repeated_site(name) from error


def look_up(name: str, prior: Any) -> tuple[str, Any]:
    """A site's name under any scopes, and the value that a handler holds for it, or ``None``.

    The question leaves nothing in the trace. It poses as an observed site, which the strategies
    that initialise a sampler pass over.
    """
    message = {"type": "sample", "name": name, "fn": prior, "value": None, "is_observed": True}
    message |= {"args": (), "kwargs": {"rng_key": None, "sample_shape": ()}, "infer": {}}
    for handler in reversed(_PYRO_STACK):
        if isinstance(handler, handlers.block) and handler.hide_fn(message):
            break
        if isinstance(handler, _GIVE_VALUES):
            handler.process_message(message)
    return message["name"], message["value"]


def random_key() -> Any:
    """A random key, or ``None`` if the model runs without a seed, as for a sampler's density."""
    return numpyro.prng_key() if any(isinstance(h, handlers.seed) for h in _PYRO_STACK) else None


def is_fitting() -> bool:
    """Whether SVI replays a guide, or a strategy picks the values that inference starts from."""
    return numpyro.get_mask() is not False and any(
        isinstance(h, handlers.replay) or getattr(h, "substitute_fn", None) for h in _PYRO_STACK
    )


def is_predicting_from_draws() -> bool:
    """Whether ``Predictive`` has put a value in any site so far: those get no random key."""
    traces = [handler.trace for handler in _PYRO_STACK if isinstance(handler, handlers.trace)]
    return numpyro.get_mask() is False and any(
        site["type"] == "sample" and not site["is_observed"] and site["kwargs"]["rng_key"] is None
        for trace in traces
        for site in trace.values()
    )


def _is_plate(handler: Any) -> bool:
    # Enumeration swaps in a plate class of its own.
    return hasattr(handler, "subsample_size") and hasattr(handler, "dim")


def _acts_on_rows(handler: Any, is_inside: bool) -> bool:
    if isinstance(handler, handlers.mask):
        return is_inside or np.shape(handler.mask)[-1:] > (1,)
    if isinstance(handler, handlers.scale):
        return is_inside or np.shape(handler.scale)[-1:] > (1,)
    return _is_plate(handler) and handler.dim == -1
