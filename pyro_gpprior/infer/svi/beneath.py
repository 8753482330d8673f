"""A conditional guide under a flow, which outlives its fit in the flow's copies and saved state."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
import msgspec
import torch
from pyro.infer.autoguide.initialization import InitMessenger, init_to_value
from pyro.poutine.runtime import get_plates
from torch import Tensor

from ..._util.pyro_compat import outside_plates, private_param_store, validation
from ..._util.random import seeded
from ...io import checkpoint
from ...network.blocks import Values
from ...program.arguments import Arguments, Model
from ...program.parameters import ReplayParams, whole_value
from ...program.sites import Run
from ...program.summary import Program
from ..laplace.mode import Mode, find_mode
from .conditional import AdaptiveGuide, ConditionalLaplace, ConditionalVariational

_DESCRIPTION = "description"


@dataclass(frozen=True)
class Beneath:
    """A flow's model and, once ``run_svi`` has put one there, the guide of its output weights."""

    model: Model | None = None
    guide: AdaptiveGuide | None = None
    # What the guide was built from.
    recipe: Mapping[str, Any] | None = None

    def holding(self, guide: AdaptiveGuide, recipe: Mapping[str, Any]) -> "Beneath":
        return replace(self, guide=guide, recipe=recipe)

    @property
    def sites(self) -> list[str]:
        return list(self.guide.weights.sites) if self.guide else []

    def sample(self, others: Values) -> dict[str, Tensor]:
        """The weights' sites, with one draw for each particle of any enclosing plates."""
        assert self.guide is not None and self.recipe is not None
        plates = [(frame.size, frame.dim) for frame in get_plates() if frame.dim is not None]
        outer = torch.broadcast_shapes(*((size, *[1] * (-1 - dim)) for size, dim in plates))
        start, count = self.recipe["latents"], math.prod(outer)
        rows = {name: value.reshape(count, *start[name].shape) for name, value in others.items()}
        with outside_plates():
            draws = [self.guide.draw({k: v[i] for k, v in rows.items()}) for i in range(count)]
        values = {}
        for name, site in self.guide.weights.sites.items():
            shape = *torch.broadcast_shapes(outer, site["fn"].batch_shape), *site["fn"].event_shape
            values[name] = torch.stack([value[name] for value, _ in draws]).reshape(shape)
        return self.guide.emit(values, torch.stack([log_q for _, log_q in draws]).reshape(outer))

    def state(self) -> dict[str, Tensor]:
        """Tensors alone, as in any ``state_dict``. They include the training rows."""
        if self.guide is None:
            return {}
        tensors: dict[str, Tensor] = {}
        tree = checkpoint.pack([self.recipe, self.guide.state(), self.guide.fitted], tensors)
        text = torch.tensor(list(json.dumps(tree).encode()), dtype=torch.uint8)
        return {key: value.detach().clone() for key, value in tensors.items()} | {
            _DESCRIPTION: text
        }

    def loaded(self, state: Mapping[str, Tensor]) -> "Beneath":
        if not state:
            return Beneath(self.model)
        if self.model is None:
            raise ValueError("An unpickled guide has no model. Load into a new AutoRealNVP(model).")
        tensors = dict(state)
        tree = json.loads(bytes(tensors.pop(_DESCRIPTION).tolist()))
        recipe, learned, fitted = checkpoint.unpack(tree, tensors)
        model, data = ReplayParams(recipe["params"])(self.model), Arguments(recipe["data"])
        with seeded(0), private_param_store(), validation(False), torch.no_grad():
            run = Run.of(InitMessenger(init_to_value(values=recipe["latents"]))(model), data)
            program = Program(model, data, run)
            if (mode := mode_for(program, recipe)) is None:
                raise ValueError("Load this guide for the model that it was trained on.")
            kind = ConditionalVariational if recipe["smoothed"] else ConditionalLaplace
            guide = kind(program, mode, None, recipe["beta"])
        guide.load(msgspec.convert(learned, checkpoint.Laplace))
        guide.hold(fitted)
        return self.holding(guide, recipe)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Beneath":
        return self  # Another fit replaces it, and never changes it.

    def __reduce__(self) -> tuple[Any, ...]:
        # Pyro pickles a guide without its model, but these weights need it, even if it is a lambda.
        if self.guide is None:
            return Beneath, ()
        return _unpickled, (cloudpickle.dumps(self.model), self.state())


def recipe_for(
    program: Program, layers: Sequence[str], beta: float, smoothed: bool
) -> dict[str, Any] | None:
    """``None`` if the model takes an argument that a ``state_dict`` cannot hold."""
    recipe = {
        "data": dict(program.data.values),
        "latents": {name: site["value"] for name, site in program.run.latents.items()},
        "params": {name: whole_value(site) for name, site in program.run.params.items()},
        "layers": list(layers),
        "beta": beta,
        "smoothed": smoothed,
    }
    try:
        checkpoint.pack(recipe, {})
    except TypeError:
        return None
    return recipe


def mode_for(program: Program, recipe: Mapping[str, Any]) -> Mode | None:
    with seeded(0):
        return find_mode(program, recipe["layers"], recipe["beta"], smoothed=recipe["smoothed"])


def _unpickled(model: bytes, state: Mapping[str, Tensor]) -> Beneath:
    return Beneath(cloudpickle.loads(model)).loaded(state)
