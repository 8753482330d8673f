"""Activations by name and by class, for ``activation=`` and for saved files."""

import copy
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

import msgspec
import torch
from torch import Tensor, nn

from .._util.random import seeded
from ..io.container import WrongArgument, require
from ..network import activations

BY_NAME: dict[str, type[nn.Module]] = {
    "periodic": activations.Periodic,
    "mlp": activations.MLP,
    "rational": activations.Rational,
    "pwl": activations.PiecewiseLinear,
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "rbf": activations.RBF,
    "swish": nn.SiLU,
    "matern": activations.Matern,
    "identity": nn.Identity,
}


class Columnwise(nn.Module):
    """Applies a module that expects a column, such as ``Linear(1, n)`` layers, elementwise."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, u: Tensor) -> Tensor:
        return self.module(u.reshape(-1, 1)).view(u.shape)


def elementwise_copy(module: nn.Module) -> nn.Module:
    """A private float64 copy of a user's module, checked to treat every entry alike."""
    module = copy.deepcopy(module).cpu().double().eval()
    u = torch.linspace(-3, 3, 12, dtype=torch.float64)
    failure = None
    for candidate in (module, Columnwise(module)):
        try:
            with torch.no_grad():
                together = candidate(u.view(3, 4).clone())
                alone = torch.cat([candidate(one.view(1, 1).clone()) for one in u]).view(3, 4)
        except (RuntimeError, ValueError) as error:
            failure = error
            continue
        if together.shape == alone.shape and torch.allclose(together, alone):
            return candidate
        break
    raise ValueError(
        f"The activation {type(module).__name__} must map each entry of a float64 tensor to one "
        "finite number, independently of the other entries."
    ) from failure


def class_name(activation: nn.Module) -> str:
    return type(activation.module if isinstance(activation, Columnwise) else activation).__name__


def describe(activation: nn.Module) -> dict[str, Any]:
    for name, cls in BY_NAME.items():
        if type(activation) is cls:
            return {"name": name, "options": activations.options_of(activation)}
    return {"name": "user", "class": class_name(activation)}


def rebuild(
    description: dict[str, Any],
    state: Mapping[str, Tensor],
    user: nn.Module | type[nn.Module] | None,
) -> nn.Module:
    """The form of a saved activation, whose values are ``state``."""
    is_users = description["name"] == "user"
    with seeded(0):
        module = _users(description["class"], user) if is_users else _built_in(description, state)
    saved, built = ({k: tuple(v.shape) for k, v in s.items()} for s in (state, module.state_dict()))
    if is_users and saved != built:
        raise WrongArgument(
            f"The saved activation has parameters {saved}, but the one supplied has {built}. "
            "Build it with the same arguments as when the prior was transferred."
        )
    require(saved == built, f"an activation has parameters {saved}, but its options give {built}")
    return module


def _built_in(description: dict[str, Any], state: Mapping[str, Tensor]) -> nn.Module:
    name = description["name"]
    require(name in BY_NAME, f"there is no activation {name!r}")
    options: Any = msgspec.convert(description["options"], dict[str, int | float | str | list[int]])
    # Building on the meta device would need no formula, but costs seconds of imports.
    layers = options.get("hidden_dims", ())
    sizes = [options.get("num_terms", 0), options.get("num_knots", 0), *options.get("degrees", ())]
    sizes += [m * n for m, n in pairwise([1, *layers, 1])] if layers else []
    require(
        sum(sizes) <= sum(value.numel() for value in state.values()) and len(layers) <= len(state),
        f"the activation {name} declares more parameters than are stored: {options}",
    )
    module = BY_NAME[name](**options).double()
    require(describe(module) == description, f"the activation {name} has the options {options}")
    return module


def _users(expected: str, user: nn.Module | type[nn.Module] | None) -> nn.Module:
    advice = f"Supply it: LearnedPrior.load(path, activation={expected}(...))."
    try:
        module = user() if isinstance(user, type) else user
        if isinstance(module, nn.Module) and type(module).__name__ == expected:
            return elementwise_copy(module)
    except Exception as error:
        raise WrongArgument(f"The activation supplied fails ({error}). {advice}") from error
    raise WrongArgument(
        f"This prior uses your own activation class {expected}, and files hold no code. {advice}"
    )
