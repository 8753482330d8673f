"""The exact mean where neighbours are too few for it, by preconditioned conjugate gradients.

Hestenes and Stiefel (1952), "Methods of conjugate gradients for solving linear systems".
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .neighbours import NeighbourConditional

# The length that conjugate gradients may leave of a column.
_MISFIT, _MOST_PRODUCTS = 0.02, 200


@torch.no_grad()
def exactly_solved(
    near: NeighbourConditional, kernel_times: Callable[[Tensor], Tensor], right: Tensor
) -> Tensor | None:
    r"""The whitened targets' exact precision times ``right``, if conjugate gradients converge.

    For one channel. ``kernel_times`` multiplies by the whole kernel, which is quadratic in the
    rows. The neighbours' precision is the preconditioner. A column should have a unit length.
    """
    rows, design, scale = near.rows, near.solver.design, near.rows.scale[:, None]
    # Only the whiteners are worth their memory.
    cells = [one._replace(root=scale) for one in near.solver.factored(rows)]

    def through_weights(v: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
        weights = change(design.transposed(rows.by_channel(v)[None])[0])
        return rows.of(design.times(weights[None])[0])

    def precision(v: Tensor) -> Tensor:
        explained = through_weights(near.precision_times(v, cells), near.covariance_times)
        return near.precision_times(v - explained, cells)

    def of_others(weights: Tensor) -> Tensor:
        return weights.index_fill(0, near.solver.residual.columns.to(weights.device), 0)

    # SciPy's takes one column at a time, and each would pay for a pass over the kernel.
    found, step, last = 0 * right, 0 * right, right.new_ones(())
    for _ in range(_MOST_PRODUCTS):
        size = (right * (guess := precision(right))).sum(0).clamp_min(1e-300)
        step, last = guess + size / last * step, size
        image = step + scale * kernel_times(scale * step) + through_weights(step, of_others)
        rate = size / (step * image).sum(0).clamp_min(1e-300)
        found, right = found + rate * step, right - rate * image
        if right.norm(dim=0).max() < _MISFIT:
            return found
    return None
