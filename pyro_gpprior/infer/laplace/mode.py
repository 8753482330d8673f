"""The output weights' mode, by Newton's method."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from ..._util.pyro_compat import validation
from ...network.blocks import Values
from ...network.weights import Quadratic
from ...program.summary import Program
from .linearised import Channels, Linearisation, OutputWeights

_NEWTON_STEPS = 50
_SMOOTHINGS = 3
_MOST_WEIGHTS = 2048
_MOST_WORK = 2e10


@dataclass(frozen=True)
class Mode:
    """``vector`` maximises the density given ``others``; ``likelihood`` is its quadratic there."""

    weights: OutputWeights
    vector: Tensor
    others: Values
    # The layers' results, without their history, at those other latents' values.
    results: list[Channels]
    likelihood: Quadratic
    # About how many multiplications it takes to compute them.
    work: float
    # Layers that were left out because they feed another.
    feeding: Sequence[str]
    # The nats lost by a full Newton step, which are many where a likelihood has a kink.
    overshoot: float
    # If any, the density is averaged over the function values plus and minus these.
    steps: Sequence[Tensor] = ()

    @cached_property
    def function_values(self) -> list[Tensor]:
        return self.values_of(self.vector)

    def values_of(self, vector: Tensor) -> list[Tensor]:
        return [result.values(vector[self.weights.slices[result.layer]]) for result in self.results]


@torch.no_grad()
def find_mode(
    program: Program,
    layers: Sequence[str],
    beta: float = 1.0,
    feeding: Sequence[str] = (),
    *,
    smoothed: bool = False,
) -> Mode | None:
    """The mode at the other latents' starting values, or ``None`` if it would be of no use.

    That is when the model is too large, couples its rows, differentiates a layer or has no
    curvature.

    Where rows have saddles, as with a layer in the noise, the mode is a spike far from the mass.
    ``smoothed`` is for those models alone, and averages the density over the posterior's spread.
    """
    model, data, run = program.model, program.data, program.run
    weights = OutputWeights(run, [name for name in layers if name not in feeding])
    events = [e for e in run.layers.evaluated if e.layer.name in weights.slices]
    work = weights.work(sum(part.numel() for event in events for part in event.parts))
    if not (0 < weights.columns <= _MOST_WEIGHTS and weights.is_affordable) or work > _MOST_WORK:
        return None
    if any(e.coverage.x.requires_grad and e.parts[0].requires_grad for e in events):
        return None  # The model has turned gradients on itself.
    others = {name: s["value"] for name, s in run.latents.items() if name not in weights.sites}
    # Not zero, which is a saddle when layers multiply.
    start = 0.01 * events[0].parts[0].new_empty(weights.size, dtype=torch.float64).normal_()
    with validation(False):
        near = Linearisation(model, data, weights, others, 10 * start)
        if found := near.feeding_layers():
            return find_mode(program, layers, beta, [*feeding, *sorted(found)], smoothed=smoothed)
        if (smoothed and not near.has_saddles()) or not near.rows_are_independent():
            return None
        vector, points, steps = start, [near], list[Tensor]()
        for _ in range(_SMOOTHINGS if smoothed else 1):
            if smoothed:
                steps = near.sigma_steps(points[0].quadratic(*points[1:]).tempered(beta))
            vector, points = newton(program, weights, others, vector, beta, steps)
        near, likelihood = points[0], points[0].quadratic(*points[1:])
        if not (likelihood.precision.any() and likelihood.precision.isfinite().all()):
            return None
        target = likelihood.tempered(beta).mean
        beyond = _around(program, weights, others, target, steps)
    overshoot = float(_log_posterior(points, beta) - _log_posterior(beyond, beta))
    results = [replace(r, leaf=r.leaf.detach(), design=r.design.detach()) for r in near.results]
    return Mode(weights, vector, others, results, likelihood, work, feeding, overshoot, steps)


def newton(
    program: Program,
    weights: OutputWeights,
    others: Values,
    vector: Tensor,
    beta: float,
    steps: Sequence[Tensor] = (),
) -> tuple[Tensor, list[Linearisation]]:
    """With backtracking, since a full first step can overflow a link."""

    def at(vector: Tensor) -> tuple[list[Linearisation], Tensor]:
        near = _around(program, weights, others, vector, steps)
        return near, _log_posterior(near, beta)

    near, objective = at(vector)
    for _ in range(_NEWTON_STEPS):
        target = near[0].quadratic(*near[1:]).tempered(beta).mean
        if not target.isfinite().all():
            break
        for halvings in range(20):
            trial = vector.lerp(target, 0.5**halvings)
            trial_near, trial_objective = at(trial)
            if trial_objective >= objective - 1e-3:
                break
        else:
            break
        gain = trial_objective - objective
        vector, near, objective = trial, trial_near, trial_objective
        if gain < 1e-2:
            break
    return vector, near


def added(values: Sequence[Tensor], steps: Sequence[Tensor], sign: int = 1) -> list[Tensor]:
    return [torch.add(value, step, alpha=sign) for value, step in zip(values, steps, strict=True)]


def _around(
    program: Program, weights: OutputWeights, others: Values, w: Tensor, steps: Sequence[Tensor]
) -> list[Linearisation]:
    at = partial(Linearisation, program.model, program.data, weights, others, w)
    if not steps:
        return [at()]
    values = at().function_values(w)
    return [at(added(values, steps, sign)) for sign in (1, -1)]


def _log_posterior(points: Sequence[Linearisation], beta: float) -> Tensor:
    return torch.stack([point.log_posterior(beta) for point in points]).mean()
