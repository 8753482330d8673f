"""The predictors' prior covariance, in which an infinitely wide layer needs no basis."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial

import torch
from torch import Tensor

from ..gaussian.design import Design
from ..gaussian.function_space import FactorisedSolver, KernelSolver
from ..gaussian.solver import Solver
from ..network.architecture import Setting
from ..network.backend import total
from ..network.network import Network
from ..network.wide import WideKernel
from .model import LatentModel, Point
from .terms import Terms


class Kernels:
    """The prior in function space, on ``cells`` of rows. The ``wide`` layers need no basis."""

    def __init__(self, model: LatentModel, wide: Collection[str], cells: Sequence[Tensor]) -> None:
        self.model, self.cells = model, cells
        self._rows = kernel_rows(model, wide) or {}
        others = [source for source in range(len(model.reads)) if source not in self._rows]
        self._others = Terms(model, {}, only=others)
        self._wide = {s: Terms(model, dict.fromkeys(wide), only=[s]) for s in self._rows}

    def solver(self, point: Point) -> Solver:
        kind = FactorisedSolver if self.model.is_factorised else KernelSolver
        return kind(point.offset, self.cells, self.covariances(point))

    def covariances(self, point: Point) -> list[Tensor]:
        """Of each cell's predictors, as ``(batch or 1, n, n)``, by row and then channel.

        A factorised model has ``(batch or 1, channels, rows, rows)``.
        """
        return list(map(self.between(point), self.cells, self.cells))

    def between(self, point: Point) -> Callable[[Tensor, Tensor], Tensor]:
        """The same, of any rows with any others."""
        parts = [self._of_wide(point, source) for source in self._rows]
        if self._others.pattern.parts:
            parts.append(partial(self._products, self._others.design(point)))
        return lambda rows, others: total(part(rows, others) for part in parts)

    def _of_wide(self, point: Point, source: int) -> Callable[[Tensor, Tensor], Tensor]:
        model, read = self.model, self._rows[source]
        (x, setting, _), call = model.setting(point, source), model.calls[source]
        design = None if self._is_plain(point, source) else self._wide[source].design(point)

        def covariance(rows: Tensor, others: Tensor) -> Tensor:
            own, network = x[..., read[rows], :], call.event.layer.network
            theirs = own if others is rows else x[..., read[others], :]
            kernel = wide_kernel(network, call.blocks, own, setting, theirs)
            kernel = kernel.reshape(-1, *kernel.shape[-2:])
            if design is None:
                return kernel[:, None] if model.is_factorised else kernel
            # The products of the coefficients of two predictors, where they read the same level.
            return self._products(design, rows, others, kernel)

        return covariance

    def _products(
        self, design: Design, rows: Tensor, others: Tensor, kernel: Tensor | None = None
    ) -> Tensor:
        """Of some rows of a design with others, times a ``kernel`` of those."""
        channels = self.model.shape[1]
        both = design.dense(rows if others is rows else torch.cat([rows, others]))
        left, right = both[:, : len(rows) * channels], both[:, -len(others) * channels :]
        if self.model.is_factorised:
            left, right = (v.unflatten(1, (-1, channels)).transpose(1, 2) for v in (left, right))
            return left @ right.mT * (1 if kernel is None else kernel[:, None])
        if kernel is None:
            return left @ right.mT
        factors = (left @ right.mT).view(len(both), len(rows), channels, len(others), channels)
        return (factors * kernel[:, :, None, :, None]).flatten(3).flatten(1, 2)

    def _is_plain(self, point: Point, source: int) -> bool:
        """Whether each channel holds one function of its own as it is, or its negative."""
        model, coefficients = self.model, point.coefficients[source]
        has_levels = any(part.rows.count > 1 for part in self._wide[source].pattern.parts)
        is_joint = model.shape[1] > 1 and not model.is_factorised
        if model.is_scaled[source] or has_levels or is_joint or coefficients.shape[3] > 1:
            return False
        first = coefficients[:, :1]
        return bool(((coefficients == first) & (first.abs() == 1)).all())


def wide_kernel(
    network: Network,
    blocks: Sequence[int],
    x: Tensor,
    setting: Setting,
    others: Tensor | None = None,
) -> Tensor:
    """That of some blocks of an infinitely wide layer, with their output biases."""
    kernels = (WideKernel(network.architecture.blocks[index], setting) for index in blocks)
    return total(kernel(x, x if others is None else others, with_bias=True) for kernel in kernels)


def kernel_rows(model: LatentModel, wide: Collection[str]) -> dict[int, Tensor] | None:
    """For each call of the ``wide`` layers, the one input that each row reads of it.

    ``None`` unless the calls are independent and each row reads one, as function space needs.
    """
    calls = {source: call for source, call in enumerate(model.calls) if call.layer in wide}
    uses = Counter((call.layer, block) for call in calls.values() for block in call.blocks)
    found = {}
    for source, call in calls.items():
        index = model.reads[source].index.flatten(1)
        rows = (index // call.size).expand(model.shape[0], -1)
        found[source] = read = rows.amax(1).clamp_min(0)
        if model.has_own_kernels(source) or ((rows != read[:, None]) & (index >= 0)).any():
            return None
    return found if max(uses.values(), default=1) == 1 else None
