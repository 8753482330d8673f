"""The arguments that a fit had and a prediction leaves out, where the model has other defaults."""

import copy
import dataclasses
import inspect
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sized
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._util.warnings import InputWarning, warn
from ..io.posterior import Fit
from .arguments import Arguments, Key, Model, nested_values
from .sites import Site, is_observation, unwrapped
from .summary import Program

_REQUIRED = inspect.Parameter.empty


class Signature:
    """An argument has two keys where the model names its position."""

    def __init__(self, model: Model) -> None:
        try:
            found = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
        except (TypeError, ValueError):  # A built-in may have none.
            found = inspect.Signature()
        self.parameters = found.parameters
        self.names: dict[Key, Key] = {
            position: one.name
            for position, one in enumerate(found.parameters.values())
            if one.kind is one.POSITIONAL_OR_KEYWORD
        }

    def name(self, key: Key) -> Key:
        return self.names.get(key, key)

    def default(self, key: Key) -> Any:
        """What ``*args`` or ``**kwargs`` takes is optional too."""
        parameter = self.parameters.get(str(self.name(key)))
        return None if parameter is None else parameter.default


def options_and_data(
    model: Model, program: Program, held: list[str]
) -> tuple[dict[Key, Any], list[Key], list[Key]]:
    """The arguments that hold for any rows, and the optional ones that have one entry a row.

    The targets, their masks and their weights are neither, since a prediction has none. The third
    result lists those of them that a default of ``None`` does not already mark.
    """
    sites, data = program.run.where(is_observation), program.data
    observed = {k: torch.as_tensor(site["value"]) for k, site in sites.items() if k not in held}
    lengths = {len(data.inputs), *(n for value in observed.values() for n in value.shape if n > 1)}
    signature, options, rows = Signature(model), {}, {}
    for key, value in data.values.items():
        default, is_plain = signature.default(key), isinstance(value, bool | int | float | str)
        if (default is _REQUIRED and not is_plain) or (value is None and default is None):
            continue
        if _has_rows(value, lengths) or any(value is one for one in observed.values()):
            rows[key] = value
        else:
            options[key] = snapshot(value)
    targets, is_unknown = set[Key](), False
    for name, one in observed.items():
        # Where the model computes what it observes, only a name can tell from which argument.
        named = [key for key in data.values if signature.name(key) in (name, "y")]
        targets.update(found := [k for k, v in data.values.items() if _holds(v, one)] or named)
        is_unknown |= not found
    for one in (part for site in sites.values() for part in _masks_and_scale(site)):
        targets.update(k for k, v in rows.items() if isinstance(one, Tensor) and _holds(v, one))
    unneeded = [key for key in rows if key in targets and signature.default(key) is not None]
    return options, [key for key in rows if key not in targets and not is_unknown], unneeded


def snapshot(value: Any) -> Any:
    """Data is copied, so that later edits leave the fit alone. Modules and functions are not."""
    if type(value) is Tensor:
        return value.clone()
    if isinstance(value, tuple):
        items = map(snapshot, value)
        return getattr(value, "_make", tuple)(items)
    if isinstance(value, np.ndarray | set) or hasattr(value, "to_numpy"):
        return copy.deepcopy(value)
    is_record = isinstance(value, SimpleNamespace | Namespace) or (
        dataclasses.is_dataclass(value) and hasattr(value, "__dict__") and not callable(value)
    )
    if is_record or isinstance(value, dict | list):
        value = copy.copy(value)
        own: Any = vars(value) if is_record else value
        for key in range(len(own)) if isinstance(own, list) else list(own):
            if (item := snapshot(own[key])) is not own[key]:
                own[key] = item
    return value


def _masks_and_scale(site: Site) -> Iterator[Any]:
    """An argument may mark either the rows to keep or those to skip."""
    for mask, _ in unwrapped(site)[1]:
        if isinstance(mask, Tensor):  # A distribution spreads a row's over its columns.
            for kept in (mask, torch.atleast_2d(mask.unsqueeze(-1)).flatten(1).any(1)):
                # As booleans, all numbers but zero would be alike.
                yield from (kept.float(), kept.logical_not().float())
    yield site["scale"]


def is_target(fit: Fit, signature: Signature, key: Key) -> bool:
    return signature.default(key) is None and key not in (*fit.needed, *fit.options)


def left_out(fit: Fit, signature: Signature, given: Arguments) -> dict[Key, Any]:
    """The fit's values for what is not ``given``. Rows get the model's defaults, with a warning."""
    passed, values, lost = set(map(signature.name, given.values)), dict[Key, Any](), []
    shapes = [entry["shape"] for _, entry in fit.skeleton if isinstance(entry, dict)]
    rows, new_rows = next((shape[0] for shape in shapes if shape), 0), len(given.inputs)
    # Under ``*args``, a further argument may be one that the fit had as a keyword.
    is_unclear = any(isinstance(k, int) for k in passed - {key for key, _ in fit.skeleton})
    for key, entry in fit.skeleton:
        name, default, value = signature.name(key), signature.default(key), fit.options.get(key)
        is_default = type(default) in (int, float) and _is_number(value, default)
        if name in passed or is_default or key in fit.unneeded:
            continue
        is_next = name == len(given.args) + len(values)
        has_place = is_next or (isinstance(name, str) and not is_unclear)
        # A count of the rows is no option, but a fact of the data.
        is_option = key in fit.options and not (type(value) is int and value == rows != new_rows)
        if is_option and has_place:
            values[name] = value
        elif key in fit.needed and not (isinstance(entry, dict) or key in fit.columns):
            raise ValueError(
                f"The fit had the argument {name!r}, which the posterior does not hold, and its "
                "default may make another model. Pass it, by position or in model_kwargs."
            )
        elif default is not _REQUIRED and (is_option or key in fit.needed or default is not None):
            lost.append(name)
    if lost:
        warn(
            f"The fit had the arguments {lost}, which the posterior cannot supply for these rows, "
            "so the model's defaults apply. Pass them, by position or in model_kwargs.",
            InputWarning,
        )
    return values


def _is_number(value: Any, number: float) -> bool:
    return type(value) in (int, float) and value == number


def _has_rows(value: Any, lengths: set[int]) -> bool:
    if isinstance(value, Mapping):
        return any(_has_rows(item, lengths) for item in value.values())
    if isinstance(getattr(value, "shape", None), tuple):
        return not lengths.isdisjoint(value.shape)
    if isinstance(value, list | tuple):
        return len(value) in lengths or any(_has_rows(item, lengths) for item in value)
    return isinstance(value, Sized) and not isinstance(value, str) and len(value) in lengths


def _holds(argument: Any, observed: Tensor) -> bool:
    """But for rounding: a plate multiplies a scale by its size, and divides it again."""
    return any(
        value.numel() == observed.numel()
        and value.flatten().to(observed).allclose(observed.flatten(), 3e-7, 0)
        for value in nested_values(argument)
        if isinstance(value, Tensor) and value.layout == torch.strided
    )
