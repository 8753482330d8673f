"""A conditional guide under a flow, which outlives its fit in the flow's copies and saved state."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import cloudpickle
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
from .conditional import ConditionalGuide

_DESCRIPTION = "description"


@dataclass(frozen=True)
class Beneath:
    """A flow's model and, once ``run_svi`` has put one there, the guide of its output weights."""

    model: Model | None = None
    guide: ConditionalGuide | None = None
    # What the guide was built from.
    recipe: Mapping[str, Any] | None = None

    def holding(self, guide: ConditionalGuide, recipe: Mapping[str, Any]) -> "Beneath":
        return replace(self, guide=guide, recipe=recipe)

    @property
    def sites(self) -> list[str]:
        return list(self.guide.sites) if self.guide else []

    def sample(self, others: Values) -> dict[str, Tensor]:
        """The weights' sites, with one draw for each particle of any enclosing plates."""
        assert self.guide is not None and self.recipe is not None
        plates = [(frame.size, frame.dim) for frame in get_plates() if frame.dim is not None]
        outer = torch.broadcast_shapes(*((size, *[1] * (-1 - dim)) for size, dim in plates))
        start, count = self.recipe["latents"], math.prod(outer)
        rows = {name: value.reshape(count, *start[name].shape) for name, value in others.items()}
        with outside_plates():
            values, log_q = self.guide.draw(rows, count)
        for name, site in self.guide.sites.items():
            shape = *torch.broadcast_shapes(outer, site["fn"].batch_shape), *site["fn"].event_shape
            values[name] = values[name].reshape(shape)
        return self.guide.emit(values, log_q.reshape(outer))

    def state(self) -> dict[str, Tensor]:
        """Tensors alone, as in any ``state_dict``. They include the training rows."""
        if self.guide is None:
            return {}
        tensors: dict[str, Tensor] = {}
        tree = checkpoint.pack([self.recipe, self.guide.fitted], tensors)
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
        # Older states have a linearisation between the two, which the recipe gives anew.
        recipe, *_, fitted = checkpoint.unpack(tree, tensors)
        model = ReplayParams(recipe["params"] | fitted)(self.model)
        data = Arguments(recipe["data"])
        with seeded(0), private_param_store(), validation(False), torch.no_grad():
            run = Run.of(InitMessenger(init_to_value(values=recipe["latents"]))(model), data)
            guide = ConditionalGuide.attempt(
                Program(model, data, run), recipe["layers"], recipe["beta"]
            )
            if guide is None:
                raise ValueError("Load this guide for the model that it was trained on.")
            guide.hold(fitted)
        return self.holding(guide, recipe)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Beneath":
        return self  # Another fit replaces it, and never changes it.

    def __reduce__(self) -> tuple[Any, ...]:
        # Pyro pickles a guide without its model, but these weights need it, even if it is a lambda.
        if self.guide is None:
            return Beneath, ()
        return _unpickled, (cloudpickle.dumps(self.model), self.state())


def recipe_for(program: Program, layers: Sequence[str], beta: float) -> dict[str, Any] | None:
    """``None`` if the model takes an argument that a ``state_dict`` cannot hold."""
    recipe = {
        "data": dict(program.data.values),
        "latents": {name: site["value"] for name, site in program.run.latents.items()},
        "params": {name: whole_value(site) for name, site in program.run.params.items()},
        "layers": list(layers),
        "beta": beta,
    }
    try:
        checkpoint.pack(recipe, {})
    except TypeError:
        return None
    return recipe


def _unpickled(model: bytes, state: Mapping[str, Tensor]) -> Beneath:
    return Beneath(cloudpickle.loads(model)).loaded(state)
