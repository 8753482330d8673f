"""Reading decoded JSON as annotated types, with errors that say where it departs from them."""

import reprlib
from collections.abc import Mapping
from dataclasses import is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints, is_typeddict

_fields = cache(get_type_hints)


def require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def parse(hint: Any, value: Any, where: str) -> Any:
    """``value`` as a ``hint``. A dataclass or ``TypedDict`` must have exactly its fields."""
    origin, items = get_origin(hint), get_args(hint)
    if hint is Any:
        return value
    if origin in (Union, UnionType):
        # The first option's error is the telling one, since None comes last.
        errors = []
        for option in items:
            try:
                return parse(option, value, where)
            except ValueError as error:
                errors.append(error)
        raise errors[0]
    if is_dataclass(hint) or is_typeddict(hint):
        fields, found = _fields(hint), _instance(dict, value, where)
        for names, problem in ((fields.keys() - found, "no"), (found.keys() - fields, "a stray")):
            require(not names, f"{where} has {problem} {min(names, key=str, default='')!r}")
        build: Any = hint
        return build(**{k: parse(fields[k], v, f"{where}.{k}") for k, v in found.items()})
    if origin in (dict, Mapping):
        return {
            parse(items[0], k, f"a key of {where}"): parse(items[1], v, f"{where}[{k!r}]")
            for k, v in _instance(dict, value, where).items()
        }
    if origin in (list, tuple):
        count = len(value if isinstance(value, tuple) else _instance(list, value, where))
        if origin is list or items[-1] is ...:
            items = items[:1] * count
        require(count == len(items), f"{where} has {count} entries, not {len(items)}")
        return origin(parse(items[i], value[i], f"{where}[{i}]") for i in range(count))
    return _instance(hint, value, where)


def _instance(kind: type, value: Any, where: str) -> Any:
    fits = isinstance(value, int | float if kind is float else kind)
    if not fits or (isinstance(value, bool) and kind is not bool):
        raise ValueError(f"{where} is {reprlib.repr(value)}, not of type {kind.__name__}")
    return value
