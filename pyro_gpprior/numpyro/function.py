"""One draw of the layer's function."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from jax import Array
from jax.core import Tracer

from .._util.checks import as_rows
from ..network.architecture import Architecture, Setting
from ..network.network import Network
from .arrays import as_array, stand_in
from .handlers import Plates


@dataclass
class Draw:
    """A layer's values in one run. The methods take what :meth:`inputs` has checked."""

    network: Network
    setting: Setting
    weights: dict[str, Any]
    plates: Plates
    rows_are_checked: bool = False

    def inputs(self, x: Any) -> Any:
        input_dim, plates = self.network.architecture.input_dim, self.plates
        shape = stand_in(x, "x").shape
        if input_dim == 1 and len(shape) > 1 and shape[:-1] == plates.shape[:-1]:
            one_row = plates.row_plate is not None and plates.row_plate.subsample_size == 1
            if shape[-1] > 1 or one_row:
                # Another layer's result, batched by the same plates.
                x = (x if isinstance(x, Array) else np.asarray(x))[..., None]
        if getattr(x, "dtype", None) == np.float32:
            _warn_if_rounded(self.network.architecture)
        rows = as_rows(stand_in(x, "x"), input_dim)
        if not self.rows_are_checked:
            plates.check_rows(rows.shape[-2])
            self.rows_are_checked = True
        return (
            as_array(x).reshape(rows.shape)
            if isinstance(x, Tracer)
            else rows.cpu().double().numpy()
        )

    def value(self, x: Any) -> Any:
        return self.network.evaluate(x, self.setting, self.weights)

    def components(self, x: Any) -> tuple[Any, ...]:
        return tuple(self.network.components(x, self.setting, self.weights))

    def features(self, x: Any) -> Any:
        return self.network.features(x, self.setting, self.weights)


def _warn_if_rounded(architecture: Architecture) -> None:
    """Inputs may be traced, so the centre of the domain goes through the check in their place."""
    for factor in architecture.factors:
        centre = torch.zeros(1, architecture.input_dim, dtype=torch.float32)
        centre[:, factor.columns] = centre.new_tensor(factor.centre)
        factor.points(centre, architecture.defaults)
