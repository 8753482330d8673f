"""Trace a potential, which takes Pyro's handlers out of every step, where that is safe."""

import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import pyro
import torch
from torch import Tensor

Function = Callable[[Tensor], Tensor]

# Their conversions to Python values concern shapes and input checks, never a branch on a latent.
_TRUSTED = (
    str(Path(torch.__file__).parent),
    str(Path(pyro.__file__).parent),
    str(Path(__file__).parents[2]),
)


def traced(function: Function, points: Sequence[Tensor]) -> Function | None:
    """``None`` if the function may branch on its input, or its trace differs at ``points``."""
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            start = points[0].detach().requires_grad_()
            compiled = torch.jit.trace(lambda x: function(x), (start,), check_trace=False)
        if any(map(_may_branch, caught)):
            return None
        for point in points:
            point = point.detach().requires_grad_()
            wanted, got = function(point), compiled(point)
            (slope,), (traced_slope,) = (torch.autograd.grad(v, point) for v in (wanted, got))
            if not (agree(wanted, got) and (slope - traced_slope).norm() <= 1e-3 * slope.norm()):
                return None
    except Exception:  # Tracing is only an optimisation; a real error recurs without it.
        return None
    return compiled


def agree(a: Tensor | float, b: Tensor | float) -> bool:
    """Whether two log densities are the same but for rounding."""
    a, b = (torch.as_tensor(value).item() for value in (a, b))
    return abs(a - b) <= 0.01 + 1e-5 * abs(a)


def _may_branch(warning: warnings.WarningMessage) -> bool:
    return (
        issubclass(warning.category, torch.jit.TracerWarning)
        and not warning.filename.startswith(_TRUSTED)
        and str(warning.message).startswith("Converting")
    )
