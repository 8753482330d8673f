"""One draw of the layer's function."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from jax import Array

from ..network.architecture import Architecture
from ..network.network import Network
from . import network as arithmetic
from .arrays import checked_rows, map_batch, stand_in
from .handlers import Plates
from .setting import Values, make_setting


class SampledFunction:
    """The function of one draw of the weights. Call it on as many sets of inputs as you like."""

    def __init__(self, network: Network, values: Values, weights: Values, plates: Plates) -> None:
        self._network, self._values, self._weights, self._plates = network, values, weights, plates
        self._rows_are_checked = False

    def __call__(self, x: Any) -> Array:
        """``(..., rows)``, or ``(..., rows, output_dim)``."""
        first, *others = self.components(x)
        return sum(others, first)

    def components(self, x: Any) -> tuple[Array, ...]:
        """The terms that sum to the function, in the order of ``prior.report.blocks``."""
        return self._apply(arithmetic.components, x)

    def _features(self, x: Any) -> Array:
        return self._apply(arithmetic.features, x)

    def _apply(self, function: Callable[..., Any], x: Any) -> Any:
        network, architecture = self._network, self._network.architecture

        def one_draw(given: dict[str, Any]) -> Any:
            setting = make_setting(architecture, {name: given[name] for name in self._values})
            return function(network, given["x"], setting, {s: given[s] for s in self._weights})

        arguments = {"x": (self._inputs(x), 2)}
        arguments |= {k: (v, architecture.defaults[k].ndim) for k, v in self._values.items()}
        arguments |= {k: (v, len(network.shapes[k])) for k, v in self._weights.items()}
        return map_batch(one_draw, arguments)

    def _inputs(self, x: Any) -> Any:
        input_dim, plates = self._network.architecture.input_dim, self._plates
        shape = stand_in(x, "x").shape
        if input_dim == 1 and len(shape) > 1 and shape[:-1] == plates.shape[:-1]:
            one_row = plates.row_plate is not None and plates.row_plate.subsample_size == 1
            if shape[-1] > 1 or one_row:
                # Another layer's result, batched by the same plates.
                x = (x if isinstance(x, Array) else np.asarray(x))[..., None]
        if getattr(x, "dtype", None) == np.float32:
            _warn_if_rounded(self._network.architecture)
        x = checked_rows(x, input_dim)
        if not self._rows_are_checked:
            plates.check_rows(x.shape[-2])
            self._rows_are_checked = True
        return x


def _warn_if_rounded(architecture: Architecture) -> None:
    """Inputs may be traced, so the centre of the domain goes through the check in their place."""
    for factor in (factor for block in architecture.blocks for factor in block.factors):
        centre = torch.zeros(1, architecture.input_dim, dtype=torch.float32)
        centre[:, factor.columns] = centre.new_tensor(factor.centre)
        factor.points(centre, architecture.defaults)
