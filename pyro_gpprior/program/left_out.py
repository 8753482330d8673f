"""The arguments that a fit had and a prediction leaves out, where the model has other defaults."""

import inspect
from collections.abc import Mapping, Sized
from typing import Any

import torch
from torch import Tensor, nn

from .._util.warnings import InputWarning, warn
from ..io.posterior import Fit
from .arguments import Arguments, Key, Model, nested_values
from .sites import is_observation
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
) -> tuple[dict[Key, Any], list[Key]]:
    """The arguments that hold for any rows, and the optional ones that have one entry a row.

    The targets, their masks and their weights are neither, since a prediction has none.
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
            options[key] = value.clone() if type(value) is Tensor else value
    targets = set[Key]()
    for name, one in observed.items():
        # Where the model computes what it observes, only a name can tell from which argument.
        named = [key for key in data.values if signature.name(key) in (name, "y")]
        targets.update([key for key, v in data.values.items() if _holds(v, one)] or named or rows)
    for one in (site[part] for site in sites.values() for part in ("mask", "scale")):
        targets.update(k for k, v in rows.items() if isinstance(one, Tensor) and _holds(v, one))
    return options, [key for key in rows if key not in targets]


def is_target(fit: Fit, signature: Signature, key: Key) -> bool:
    return signature.default(key) is None and key not in (*fit.needed, *fit.options)


def left_out(fit: Fit, signature: Signature, given: Arguments) -> dict[Key, Any]:
    """The fit's values for what is not ``given``. Warns of those that it cannot supply."""
    passed, values, lost = set(map(signature.name, given.values)), dict[Key, Any](), []
    shapes = [entry["shape"] for _, entry in fit.skeleton if isinstance(entry, dict)]
    rows, new_rows = next((shape[0] for shape in shapes if shape), 0), len(given.inputs)
    # Under ``*args``, a further argument may be one that the fit had as a keyword.
    is_unclear = any(isinstance(k, int) for k in passed - {key for key, _ in fit.skeleton})
    for key, _ in fit.skeleton:
        name, default, value = signature.name(key), signature.default(key), fit.options.get(key)
        if name in passed or (type(default) in (int, float) and _is_number(value, default)):
            continue
        is_next = name == len(given.args) + len(values)
        has_place = is_next or (isinstance(name, str) and not is_unclear)
        # A count of the rows is no option, but a fact of the data.
        is_option = key in fit.options and not (type(value) is int and value == rows != new_rows)
        if is_option and has_place:
            values[name] = value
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
    return any(
        value.numel() == observed.numel() and value.flatten().to(observed).equal(observed.flatten())
        for value in nested_values(argument)
        if isinstance(value, Tensor) and value.layout == torch.strided
    )
