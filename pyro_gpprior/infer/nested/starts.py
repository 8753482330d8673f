"""Where to start the search. Where lengthscales are far off, the marginal likelihood is flat."""

import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from ...latent.model import LatentModel, Point
from ...network.wide import WideKernel
from ...nn.tags import Role, role_of

# In the log of the lengthscales. From a long one, a fine pattern looks like noise for good.
_SHORTER_STEPS = (0.0, -1.5, -3.0)
_FAR_OFF, _TOO_LONG_ON_AVERAGE = 2.5, 1.2
# A scan of a period covers its prior down to this many nats, and about this many values in all.
_SCANNED_NATS, _SCANNED_VALUES = 5.0, 200_000


def periods(model: LatentModel) -> list[int]:
    """The latents' entries that set a wave's length, along which there are many peaks."""

    def lengths(point: Point) -> list[Tensor]:
        return [
            inputs[factor.roles[role].name]
            for call, inputs in zip(model.calls, point.inputs, strict=True)
            for factor in call.event.layer.network.architecture.factors
            for role in factor.map.periods
            if role in factor.roles
        ]

    is_period = model.moving(model.joint.start, lengths)
    return is_period[: model.joint.latents.size].nonzero().flatten().tolist()


def lengthscales(model: LatentModel, periods: Collection[int]) -> list[int]:
    columns = model.joint.columns(lambda site: role_of(site) is Role.INPUT_SCALE)
    return [column for column in columns if column not in periods]


def with_shorter(theta: Tensor, scales: Sequence[int]) -> Tensor:
    axes = torch.zeros_like(theta).index_fill(0, torch.tensor(scales, dtype=torch.long), 1)
    return theta + theta.new_tensor(_SHORTER_STEPS if scales else [0])[:, None] * axes


@torch.enable_grad()
def in_the_inputs_units(model: LatentModel, periods: Collection[int]) -> Tensor | None:
    """A start at which the rows spread over about a lengthscale, if the prior's is far from one."""
    joint = model.joint
    point, total = model.at((theta := joint.start.clone().requires_grad_())[None]), 0 * theta.sum()
    for source, call in enumerate(model.calls):
        x, setting, _ = model.setting(point, source, 0)
        for block in (call.event.layer.network.architecture.blocks[index] for index in call.blocks):
            total = (
                total
                + WideKernel(block, setting).coordinates(x.detach()).var(-2, False).sum().cpu()
            )
    # Along a log lengthscale, the slope is minus twice the variance of the inputs that it divides.
    (slope,), sharing = torch.autograd.grad(total, theta), torch.ones_like(theta)
    for own in joint.latents.slices.values():
        sharing[own] = len(slope[own])
    steps = (-slope.sign() * (slope.abs() / 2 * sharing).log() / 2).nan_to_num(0, 0, 0)
    steps[list(periods)] = 0
    is_far = (steps.abs() > _FAR_OFF).any() or -steps[steps != 0].mean() > _TOO_LONG_ON_AVERAGE
    return joint.start + steps if is_far else None


@torch.no_grad()
def scan(model: LatentModel, theta: Tensor, column: int) -> Tensor:
    """Evenly along one entry, over what its prior allows."""
    axis = torch.zeros_like(theta).index_fill(0, torch.tensor(column), 1)
    steps = torch.logspace(-3, 0.5, 15, dtype=theta.dtype)
    steps = torch.cat([-steps, 0 * steps[:1], steps])
    priors = model.at(theta + steps[:, None] * axis).log_prior.cpu()
    low, high = steps[priors > priors.max() - _SCANNED_NATS].aminmax()
    count = min(max(_SCANNED_VALUES // math.prod(model.shape), 100), 400)
    return torch.cat([theta[None], theta + torch.linspace(low, high, count)[:, None] * axis])
