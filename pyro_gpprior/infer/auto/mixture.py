"""Draws in groups: each shares a draw of the hyperparameters, and has the weights' Gaussian."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._util.random import fresh_seed, sobol_normal
from ...network.weights import Quadratic
from .evidence import Evidence
from .pilot import Pilot
from .solvers import Layout, WeightSolver

MOST_GROUPS, FEWEST_GROUPS = 96, 48
# Up to this many hyperparameters, importance weights can mend a Gaussian, which should be wide.
_FEW_VALUES, _WIDENING = 6, 1.2
_LEAST_EFFICIENCY = 1 / 3


class Group(NamedTuple):
    log_ratio: float
    theta: Tensor
    values: dict[str, Tensor]
    weights: Quadratic


def proposals(pilot: Pilot, count: int, widening: float = 1.0) -> tuple[Tensor, Tensor]:
    """Opposite pairs from the Gaussian at the mode, and their log densities up to a constant."""
    search, size = pilot.search, pilot.likelihood.density.num_latents
    thetas, half = search.theta.repeat(count, 1), sobol_normal(-(-count // 2), size, fresh_seed())
    if len(half) >= 2 * size:  # Then the pairs can have the very covariance.
        half = torch.linalg.solve(torch.linalg.cholesky(half.T @ half / len(half)), half.T).T
    white = torch.stack([half, -half], 1).flatten(0, 1)[:count]
    thetas[:, :size] += widening * white @ latent_root(search.spread, size).T
    return thetas, -white.square().sum(1) / 2


def latent_root(covariance: Tensor, size: int) -> Tensor:
    """Of the first ``size`` entries' covariance, given the parameters that follow them."""
    return torch.linalg.cholesky(covariance.inverse()[:size, :size].inverse())


def groups(pilot: Pilot, layout: Layout, count: int) -> list[Group]:
    is_small = pilot.likelihood.density.num_latents <= _FEW_VALUES
    evidence, found = Evidence(pilot.likelihood, layout.solver, pilot.here), []
    for theta, log_q in zip(*proposals(pilot, count, _WIDENING if is_small else 1), strict=True):
        pilot.search.bar.update()
        if (fit := evidence(theta, with_gradient=False)) and isinstance(fit.solver, WeightSolver):
            values = {name: value.detach() for name, value in fit.run.values.items()}
            found.append(Group(fit.value - float(log_q), theta, values, fit.solver.posterior))
    return found


def importance(log_ratios: Tensor) -> Tensor:
    """Normalised weights, to the highest power that leaves enough of the groups in use."""
    for power in 0.8 ** torch.arange(200.0):
        weights = (power * log_ratios).softmax(0)
        if weights.square().sum() * len(weights) * _LEAST_EFFICIENCY <= 1:
            break
    return weights


def draw(found: Sequence[Group], layout: Layout, count: int) -> dict[str, Tensor]:
    """By systematic resampling. A group's draws are adjacent, so prediction shares its work."""
    edges = importance(torch.tensor([group.log_ratio for group in found])).cumsum(0) * count
    sizes = (edges * (count / edges[-1]) + 0.5).floor().diff(prepend=edges.new_zeros(1)).long()
    used = [(group, size) for group, size in zip(found, sizes.tolist(), strict=True) if size]
    values = {
        name: torch.cat([group.values[name].expand(n, *value.shape) for group, n in used])
        for name, value in found[0].values.items()
    }
    return values | layout.sites(torch.cat([group.weights.sample(n) for group, n in used]))
