"""One draw of a layer's function."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._util.checks import as_rows, as_tensor
from ..network.architecture import Setting
from ..network.coverage import Bounds, Coverage
from ..network.network import Network, Weights
from .events import LayerEvaluated, announce
from .plates import Plates


class SampledFunction:
    """The function of one draw of the weights. Call it on as many sets of inputs as you like."""

    def __init__(
        self,
        name: str,
        network: Network,
        setting: Setting,
        weights: Weights,
        plates: Plates,
        dtype: torch.dtype,
        bounds: Bounds,
    ) -> None:
        self._name, self._network, self._setting = name, network, setting
        self._weights, self._plates, self._dtype = weights, plates, dtype
        self._bounds, self._rows_are_checked = bounds, False

    def __call__(self, x: Any) -> Tensor:
        """``(..., rows)``, or ``(..., rows, output_dim)``."""
        x = self._inputs(x)
        value = self._network.evaluate(x, self._setting, self._weights)
        return self._announced(x, [value], lambda: [self._features(x)])[0]

    def components(self, x: Any) -> tuple[Tensor, ...]:
        """The terms that sum to the function, in the order of ``prior.report.blocks``."""
        x = self._inputs(x)
        parts = self._network.components(x, self._setting, self._weights)

        def features() -> Sequence[Tensor]:
            matrix, owners = self._features(x), self._network.column_blocks().to(x.device)
            return [matrix * (owners == block) for block in range(len(parts))]

        return self._announced(x, parts, features)

    def _announced(
        self, x: Tensor, parts: Sequence[Tensor], features: Callable[[], Sequence[Tensor]]
    ) -> tuple[Tensor, ...]:
        event = LayerEvaluated(self._name, self._network, parts, features, self._coverage(x))
        announce(event)
        return tuple(event.parts)

    def _coverage(self, x: Tensor) -> Coverage:
        return Coverage(self._network.architecture, self._setting.values, x, self._bounds)

    def _features(self, x: Tensor) -> Tensor:
        return self._network.features(x, self._setting, self._weights)

    def _inputs(self, x: Any) -> Tensor:
        x, input_dim, plates = as_tensor(x, "x"), self._network.architecture.input_dim, self._plates
        if input_dim == 1 and x.ndim > 1 and x.shape[:-1] == plates.batch_shape[1 - x.ndim :]:
            one_row = plates.row_plate is not None and plates.row_plate.size == 1
            if x.shape[-1] > 1 or one_row:
                x = x.unsqueeze(-1)  # Another layer's result, batched by the same plates.
        x = as_rows(x, input_dim)
        if not self._rows_are_checked:
            plates.check_rows(x.shape[-2])
            self._rows_are_checked = True
        return x.to(torch.promote_types(x.dtype, self._dtype))
