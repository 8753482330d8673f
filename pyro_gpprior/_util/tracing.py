"""Whether a graph is being recorded, for code that has a form which suits one better."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_IS_TRACING = ContextVar("is_tracing", default=False)


def is_tracing() -> bool:
    return _IS_TRACING.get()


@contextmanager
def tracing() -> Iterator[None]:
    token = _IS_TRACING.set(True)
    try:
        yield
    finally:
        _IS_TRACING.reset(token)
