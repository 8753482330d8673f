"""Whether inputs are on the scale, and in the place, that a prior was made for."""

import torch
from torch import Tensor

from .architecture import Architecture
from .blocks import Factor, Values

# The lows of the fitted domain, and then its highs.
Bounds = tuple[float, ...]

_MOST_ROWS = 500
# In lengthscales.
_WIDEST_GAP = 10.0
_NARROWEST_SPAN = 1e-3
_REMEDY = "Standardise x, or set the kernel's lengthscale, or the prior on it, in x's units."


def misfit(architecture: Architecture, values: Values, x: Tensor, bounds: Bounds) -> str | None:
    """What is wrong with ``x`` under these hyperparameters, and the remedy."""
    x = x.detach().reshape(-1, x.shape[-1])
    x = x[:: -(-len(x) // _MOST_ROWS)].double().unique(dim=0)
    if bounds and _is_off_domain(architecture, x, bounds):
        return (
            "lie far outside the domain of its prior, which holds only there. Transfer the prior "
            "with these inputs as its domain."
        )
    if len(x) < 3:
        return None
    spacings = [[_spacing(f, values, x) for f in block.factors] for block in architecture.blocks]
    if all(any(gap > _WIDEST_GAP for gap, _ in block) for block in spacings):
        return f"are many lengthscales apart, so its prior treats them as unrelated. {_REMEDY}"
    if all(span < _NARROWEST_SPAN for block in spacings for _, span in block):
        return f"span a tiny part of a lengthscale, so its prior makes it constant. {_REMEDY}"
    return None


def _spacing(factor: Factor, values: Values, x: Tensor) -> tuple[float, float]:
    """In lengthscales, a typical row's distance to its nearest other and the largest distance."""
    if factor.kind != "scaled" or not factor.roles:
        return 0.0, torch.inf
    z = factor.points(x, values).z.detach()
    z = z.reshape(-1, *z.shape[-2:])[0]
    distances = torch.cdist(z, z, compute_mode="donot_use_mm_for_euclid_dist")
    span = distances.max().item()
    return distances.fill_diagonal_(torch.inf).amin(1).median().item(), span


def _is_off_domain(architecture: Architecture, x: Tensor, bounds: Bounds) -> bool:
    columns = [
        column
        for block in architecture.blocks
        for factor in block.factors
        if factor.kind == "scaled" and not architecture.units[factor.unit].is_global
        for column in factor.columns
    ]
    low, high = x.new_tensor(bounds).view(2, -1)
    beyond = torch.maximum(low - x, x - high) > (high - low) / 2
    return bool(beyond[:, columns].any(1).double().mean() > 0.1)
