"""Activations by name and by class, for ``activation=`` and for saved files."""

import copy
import inspect
from typing import Any

import torch
from torch import Tensor, nn

from .. import activations
from .._random import seeded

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
            parameters = inspect.signature(cls).parameters.values()
            options = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
            return {"name": name, "options": {k: getattr(activation, k) for k in options}}
    return {"name": "user", "class": class_name(activation)}


def rebuild(description: dict[str, Any], user: nn.Module | type[nn.Module] | None) -> nn.Module:
    """The form of a saved activation. Its values are stored apart."""
    with seeded(0):
        if description["name"] != "user":
            return BY_NAME[description["name"]](**description["options"]).double()
        module = user() if isinstance(user, type) else user
        expected = description["class"]
        if not isinstance(module, nn.Module) or type(module).__name__ != expected:
            raise ValueError(
                f"This prior uses your own activation class {expected}, and files hold no code. "
                f"Supply it: LearnedPrior.load(path, activation={expected}(...))."
            )
        return elementwise_copy(module)
