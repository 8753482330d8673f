"""The options of a fit, its progress, and the quasi-Newton optimiser."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy
import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..network.units import Unit

Objective = Callable[[Unit], Tensor]

_MOST_FOR_FULL_BFGS = 150
_SMALLEST_LOSS = 1e-9
_FAILED = 100.0


class Progress:
    """The loss curve, and the bar that shows it."""

    def __init__(self, bar: tqdm) -> None:
        self.losses: list[float] = []
        self._bar = bar

    def record(self, loss: float) -> None:
        self.losses.append(loss)
        self._bar.set_postfix_str(f"loss={loss:.2e}", refresh=False)
        self._bar.update()


@dataclass(frozen=True)
class Options:
    """The arguments of ``transfer_prior``, checked. ``None`` leaves the choice to the method."""

    activation: str | nn.Module
    method: str
    learn: tuple[str, ...]
    relative_noise: float
    moment_penalty: float
    num_steps: int | None
    num_points: int | None
    num_functions: int | None
    width: int
    num_restarts: int
    progress: Progress


def minimise(
    loss: Callable[[Tensor], Tensor],
    start: Tensor,
    num_steps: int,
    progress: Progress | None = None,
    tolerance: float = 1e-3,
) -> tuple[Tensor, float]:
    """The best point seen and its loss. Works on the loss's logarithm, so scale does not matter."""
    best, lowest = start, math.inf

    def value_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        nonlocal best, lowest
        with torch.enable_grad():
            x = torch.tensor(point, requires_grad=True)
            value = loss(x)
            log = (value.clamp_min(0) + _SMALLEST_LOSS).log()
            (gradient,) = torch.autograd.grad(log, x)
        if not (log.isfinite() and gradient.isfinite().all()):
            return _FAILED, np.zeros_like(point)
        if value.item() < lowest:
            best, lowest = x.detach(), value.item()
        return log.item(), gradient.numpy()

    small = len(start) <= _MOST_FOR_FULL_BFGS
    scipy.optimize.minimize(
        value_and_gradient,
        start.numpy(),
        jac=True,
        method="BFGS" if small else "L-BFGS-B",
        options={"maxiter": num_steps, "gtol": tolerance} | ({} if small else {"maxcor": 30}),
        callback=None if progress is None else lambda _: progress.record(lowest),
    )
    return best, lowest


def fit_unit(
    unit: Unit,
    names: tuple[str, ...],
    objective: Objective,
    num_steps: int,
    progress: Progress | None = None,
    tolerance: float = 1e-3,
) -> tuple[Unit, float]:
    start = torch.zeros(unit.size(names), dtype=torch.float64)
    if progress is not None:
        progress.record(objective(unit).item())
    if not names:
        return unit, objective(unit).item()
    step, loss = minimise(
        lambda step: objective(unit.moved(names, step)), start, num_steps, progress, tolerance
    )
    return unit.moved(names, step), loss
