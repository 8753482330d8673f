"""One draw of a layer's function."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._util.checks import as_rows, as_tensor
from .._util.host import own_turn
from ..network.architecture import Setting
from ..network.backend import total
from ..network.bases import Weights
from ..network.groups import SEED, Groups, fresh_seeds
from ..network.network import Network
from .events import Layer, LayerEvaluated, announce
from .group_index import read_groups
from .plates import Plates


class SampledFunction:
    """The function of one draw of the weights. Call it on as many sets of inputs as you like."""

    def __init__(self, draw: "Draw") -> None:
        self._draw = draw

    @own_turn()
    def __call__(self, x: Any, *, group: Any = None) -> Any:
        """``(..., rows)``, or ``(..., rows, output_dim)``."""
        return self._draw.value(x := self._draw.inputs(x), self._draw.groups(group, x))

    @own_turn()
    def components(self, x: Any, *, group: Any = None) -> tuple[Any, ...]:
        """The terms that sum to the function, in the order of ``prior.report.blocks``.

        A prior of named terms gives a named tuple, with one entry for each name.
        """
        parts = self._draw.components(x := self._draw.inputs(x), self._draw.groups(group, x))
        return self._draw.network.architecture.by_term(parts)


@dataclass
class Draw:
    """A layer's values in one run. The methods take what :meth:`inputs` has checked."""

    network: Network
    setting: Setting
    weights: Weights
    plates: Plates
    num_groups: int | None
    rows_are_checked: bool = field(default=False, init=False)

    def inputs(self, x: Any) -> Any:
        x, input_dim, plates = as_tensor(x, "x"), self.network.architecture.input_dim, self.plates
        if input_dim == 1 and x.ndim > 1 and x.shape[:-1] == plates.batch_shape[1 - x.ndim :]:
            one_row = plates.row_plate is not None and plates.row_plate.size == 1
            if x.shape[-1] > 1 or one_row:
                x = x.unsqueeze(-1)  # Another layer's result, batched by the same plates.
        x = as_rows(x, input_dim)
        if not self.rows_are_checked:
            plates.check_rows(x.shape[-2])
            self.rows_are_checked = True
        return x

    def groups(self, group: Any, x: Any) -> Any:
        return read_groups(group, self.num_groups, x)

    def value(self, x: Any, groups: Any = None) -> Any:
        return total(self.components(x, groups))

    def components(self, x: Any, groups: Any = None) -> tuple[Any, ...]:
        return tuple(self.network.components(x, self.setting, self.weights))


@dataclass
class AnnouncedDraw(Draw):
    """The Pyro layer's, whose results inference can see and replace."""

    layer: Layer
    dtype: torch.dtype

    def inputs(self, x: Any) -> Tensor:
        x = super().inputs(x)
        return x.to(torch.promote_types(x.dtype, self.dtype))

    def groups(self, group: Any, x: Tensor) -> Groups | None:
        groups = read_groups(group, self.num_groups, x)
        if groups and SEED not in self.weights and groups.needs_seed(self.network):
            weight = self.weights["output_weight"]
            if weight.requires_grad and torch.is_grad_enabled():
                groups.check_fitted(self.layer.name)
            batch = weight.shape[: -len(self.layer.shapes["output_weight"])]
            self.weights = {**self.weights, SEED: fresh_seeds(batch, weight.device)}
        return groups

    def value(self, x: Tensor, groups: Groups | None = None) -> Tensor:
        return self._announced(x, groups, is_split=False)[0]

    def components(self, x: Tensor, groups: Groups | None = None) -> tuple[Tensor, ...]:
        return self._announced(x, groups, is_split=True)

    def _announced(self, x: Tensor, groups: Groups | None, *, is_split: bool) -> tuple[Tensor, ...]:
        event = LayerEvaluated(self.layer, x, self.setting, self.weights, is_split, groups)
        announce(event)
        return tuple(event.parts)
