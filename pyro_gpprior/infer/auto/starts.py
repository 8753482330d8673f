"""Lengthscales to start a search from. Where they are far off, the evidence has no slope."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from ...network.wide import WideKernel
from .evidence import Likelihood

# In the log of the lengthscales. From a long one, a fine pattern looks like noise for good.
_SHORTER_STEPS = (0.0, -1.5, -3.0)
_FAR_OFF, _TOO_LONG_ON_AVERAGE = 2.5, 1.2


def with_shorter(theta: Tensor, scales: Sequence[int]) -> list[Tensor]:
    axes = torch.zeros_like(theta).index_fill(0, torch.tensor(scales, dtype=torch.long), 1)
    return [theta + step * axes for step in _SHORTER_STEPS] if scales else [theta]


@torch.enable_grad()
def in_the_inputs_units(likelihood: Likelihood, periods: Collection[int]) -> Tensor | None:
    """A start at which the rows spread over about a lengthscale, if the prior's is far from one."""
    density = likelihood.density
    theta = density.start.clone().requires_grad_()
    variances = [
        WideKernel(block, event.setting).coordinates(event.x.detach().double()).var(-2, False)
        for event in (result.event for result in density(theta, likelihood.data).results)
        for block in event.layer.network.architecture.blocks
    ]
    total = sum((one.sum().cpu() for one in variances), torch.zeros(()).double())
    # Along a log lengthscale, the slope is minus twice the variance of the inputs that it divides.
    slope = density.gradient(total, theta)[0]
    sharing = torch.ones_like(slope)
    for own in density.slices.values():
        sharing[own] = len(slope[own])
    steps = (-slope.sign() * (slope.abs() / 2 * sharing).log() / 2).nan_to_num(0, 0, 0)
    steps[list(periods)] = 0
    is_far = (steps.abs() > _FAR_OFF).any() or -steps[steps != 0].mean() > _TOO_LONG_ON_AVERAGE
    return density.start + steps if is_far else None
