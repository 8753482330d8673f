"""The predictors' prior covariance, in which an infinitely wide layer needs no basis."""

from collections import Counter
from collections.abc import Collection, Sequence

from torch import Tensor

from ..gaussian.function_space import KernelSolver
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

    def solver(self, point: Point) -> KernelSolver:
        return KernelSolver(point.offset, self.cells, self.covariances(point))

    def covariances(self, point: Point) -> list[Tensor]:
        """Of each cell's predictors, as ``(batch or 1, n, n)``, by row and then channel."""
        model, channels, parts = self.model, self.model.shape[1], []
        if self._others.pattern.parts:
            design = self._others.design(point)
            parts.append([(matrix := design.dense(rows)) @ matrix.mT for rows in self.cells])
        for source, read in self._rows.items():
            (x, setting, _), call = model.setting(point, source), model.calls[source]
            kernels = (
                wide_kernel(call.event.layer.network, call.blocks, x[..., read[rows], :], setting)
                for rows in self.cells
            )
            kernels = (kernel.reshape(-1, *kernel.shape[-2:]) for kernel in kernels)
            if self._is_plain(point, source):
                parts.append(list(kernels))
                continue
            # The products of the coefficients of two predictors, where they read the same level.
            design = self._wide[source].design(point)
            parts.append([])
            for rows, kernel in zip(self.cells, kernels, strict=True):
                factors = (matrix := design.dense(rows)) @ matrix.mT
                factors = factors.view(len(factors), len(rows), channels, len(rows), channels)
                parts[-1].append((factors * kernel[:, :, None, :, None]).flatten(3).flatten(1, 2))
        return [sum(others, first) for first, *others in zip(*parts, strict=True)]

    def _is_plain(self, point: Point, source: int) -> bool:
        """Whether the predictors hold one function as it is, or its negative."""
        coefficients = point.coefficients[source]
        if self.model.is_scaled[source] or self._wide[source].size > 1:
            return False
        first = coefficients[0, 0, 0, 0]
        return coefficients.shape[2:] == (1, 1) and bool(
            ((coefficients == first) & (first.abs() == 1)).all()
        )


def wide_kernel(network: Network, blocks: Sequence[int], x: Tensor, setting: Setting) -> Tensor:
    """That of some blocks of an infinitely wide layer, with their output biases."""
    kernels = (WideKernel(network.architecture.blocks[index], setting) for index in blocks)
    return total(kernel(x, x, with_bias=True) for kernel in kernels)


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
