"""The features of inducing points at known rows, tabulated over a lengthscale.

A sampler's step then takes two products with a vector, and no kernel or Cholesky factor.
"""

import math
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from .._util.random import trial
from ..network.architecture import Setting
from ..network.chunks import Function
from ..network.inducing import InducingBasis, InducingBlock

_MOST_ENTRIES, _NODES_AT_ONCE = 2**24, 16
# The table reaches this many times beyond the shortest and longest draws of the hyperprior.
_MARGIN = 20.0
# In the log lengthscale, over the root of the noise's relative sd. The error goes as its square.
_STEP = 0.15


@dataclass(eq=False)
class TabulatedBlock(InducingBlock):
    """``nodes`` are even in the log of the one hyperparameter that varies, if ``name`` has one."""

    name: str | None
    nodes: np.ndarray
    _last: Any = None

    def function(
        self, setting: Setting, weight: Any, residual: Tensor | None, is_single: bool = False
    ) -> Function:
        direct = partial(super().function, setting, weight, residual)

        def function(x: Any) -> Any:
            is_known = residual is None and isinstance(x, np.ndarray) and x.ndim == 2
            if not is_known or len(self.nodes) * len(x) * len(self.points) > _MOST_ENTRIES:
                return direct()(x)
            table = jnp.asarray(self._table(x, weight.dtype))
            if self.name is None:
                return table[0] @ weight
            logs = jnp.log(jnp.asarray(setting.values[self.name]))
            place = jnp.clip((logs - self.nodes[0]) / np.diff(self.nodes)[0], 0, len(table) - 1)
            below = jnp.clip(place.astype(int), 0, len(table) - 2)
            share = (place - below)[..., None, None]
            return (1 - share) * (table[below] @ weight) + share * (table[below + 1] @ weight)

        return function

    def _table(self, x: np.ndarray, dtype: Any) -> np.ndarray:
        key = x.shape, x.tobytes(), dtype
        if self._last is None or self._last[0] != key:
            identity, parts = torch.eye(len(self.points), dtype=torch.float64), []
            for nodes in torch.tensor(self.nodes).exp().split(_NODES_AT_ONCE):
                values = {**self.typical.values, **({self.name: nodes} if self.name else {})}
                setting = self.typical._replace(values=values)
                with trial():
                    features = super().function(setting, identity, None, dtype == np.float32)
                    parts.append(features(torch.tensor(x)).expand(len(nodes), -1, -1))
            self._last = key, torch.cat(parts).numpy().astype(dtype)
        return self._last[1]


def tabulated(basis: InducingBasis) -> InducingBasis:
    """With a table for each block in which nothing varies, or only one lengthscale."""
    parts = [_tabulated(part, basis) for part in basis.parts]
    return InducingBasis(parts, basis.trials)


def _tabulated(part: InducingBlock, basis: InducingBasis) -> InducingBlock:
    uses = [
        (one.name, role == "lengthscale" and role not in factor.map.periods and not one.is_vector)
        for factor in part.shape.factors
        for role, one in factor.roles.items()
        if one.name in basis.trials
    ]
    if part.architecture.hypernetwork or len(set(uses)) > 1 or not all(ok for _, ok in uses):
        return part
    name, nodes = uses[0][0] if uses else None, np.zeros(1)
    if name:
        logs = basis.trials[name].clamp_min(1e-30).log()
        ends = float(logs.min()) - math.log(_MARGIN), float(logs.max()) + math.log(_MARGIN)
        nodes = np.arange(*ends, _STEP * part.noise**0.25)
    return TabulatedBlock(
        **{f.name: getattr(part, f.name) for f in fields(part)}, name=name, nodes=nodes
    )
