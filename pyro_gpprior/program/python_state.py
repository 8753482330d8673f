"""What a model keeps in Python between its runs, such as a count of steps or a log."""

import gc
import itertools
from collections import deque
from collections.abc import Iterable
from functools import partial
from numbers import Number
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from torch import nn

_LIBRARIES = ("torch", "pyro", "pyro_gpprior", "gpytorch", "zuko", "pandas", "polars", "logging")
_MOST_VISITED, _MOST_ITEMS = 10_000, 256


def python_state(*roots: Any) -> list[Any]:
    """Equal before and after a run, unless it changed something that the user's code reaches."""
    state: list[Any] = []
    waiting, seen = deque(roots), set[int]()
    while waiting and len(seen) < _MOST_VISITED:
        item = waiting.popleft()
        if isinstance(item, Number | str | itertools.count):
            state.append(repr(item))
        elif isinstance(item, np.ndarray) and item.size <= _MOST_ITEMS:
            state.append(item.tobytes())
        elif id(item) not in seen:
            seen.add(id(item))
            is_container = isinstance(item, dict | list | tuple | set | deque)
            # Holding the object keeps another from taking its address.
            state.append(len(item) if is_container else _Same(item))
            waiting.extend(itertools.islice(_parts(item), _MOST_ITEMS))
    return state


class _Same:
    def __init__(self, item: Any) -> None:
        self.item = item

    def __eq__(self, other: Any) -> bool:
        return isinstance(other, _Same) and self.item is other.item


def _parts(item: Any) -> Iterable[Any]:
    if isinstance(item, dict | list | tuple | deque):
        return item.values() if isinstance(item, dict) else item
    if isinstance(item, partial):
        return item.func, item.args, item.keywords
    if isinstance(item, MethodType):
        return item.__self__, item.__func__
    if isinstance(item, FunctionType):
        own = [] if _is_a_librarys(item) else item.__code__.co_names
        named = [item.__globals__[name] for name in own if name in item.__globals__]
        cells = gc.get_referents(*item.__closure__ or ())
        return *named, *cells, item.__defaults__, vars(item)
    if isinstance(item, ModuleType) or _is_a_librarys(
        item if isinstance(item, type) else type(item)
    ):
        return item.children() if isinstance(item, nn.Module) else ()
    return *getattr(item, "__dict__", {}).values(), *(
        [] if isinstance(item, type) else [type(item)]
    )


def _is_a_librarys(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] in ("builtins", *_LIBRARIES)
