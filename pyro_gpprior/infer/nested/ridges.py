r"""Where latents multiply, the rows fix their product and leave a curved ridge.

A Gaussian cannot follow it, and the more rows there are, the less of it one covers. So the place
along the ridge becomes a hyperparameter. That is an auxiliary :math:`a \sim N(\eta_{ic}, s^2)` for
one predictor, which leaves the posterior as it was. Given it, the latents are nearly Gaussian.
Gómez-Rubio and Rue (2018), "Markov chain Monte Carlo with the integrated nested Laplace
approximation", condition on chosen latents to the same end.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...gaussian.neighbours import NeighbourConditional
from ...gaussian.weight_space import WeightConditional
from ...latent.marginal import Solution
from ...latent.model import LatentModel, Point
from ...nn.tags import Role, role_of
from .. import budget
from .mode import MOST_STEPS, Mode
from .optimise import Search
from .solvers import Costed

_MOST_PINS, _MOST_CHANNELS, _DRAWS, _VALUES_A_RIDGE = 4, 4, 32, 50
# In the Gaussian's sds: that of a pin, and how far to either side it is tried.
_SLACK, _REACH = 0.25, 2.0
# A ridge has this share of a channel's variance, and this many times what the Gaussian gives it.
_LEAST_SHARE, _WIDER = 0.2, 1.4
# In their own sds, for one of a scale. Predictors that move so far have a quarter more sd in all.
_SLIDE = 0.75
TOO_COSTLY = (
    "its latents multiply along a ridge that is too costly to follow, so that only their product "
    "has the right spread"
)


class Pinned(LatentModel):
    """Theta has one more entry, which is a noisy copy of one predictor."""

    def __init__(self, model: LatentModel, row: int, channel: int, sd: float) -> None:
        vars(self).update(vars(model))
        self._free, self._row, self._channel, self._sd = model, row, channel, sd

    def at(self, theta: Tensor) -> Point:
        point = self._free.at(theta[:, :-1])
        return replace(point, operands=[*point.operands, theta[:, -1:].to(point.offset)])

    def log_likelihoods(self, point: Point, predictors: Tensor) -> Tensor:
        *operands, copy = point.operands
        values = self._free.log_likelihoods(replace(point, operands=operands), predictors)
        gaps = (predictors[:, :, self._row, self._channel] - copy) / self._sd
        own = gaps[..., None].square() / 2 + math.log(self._sd)
        return values - pad(own, (self._row, self.shape[0] - self._row - 1))


class _Trial(NamedTuple):
    """``drops`` are the evidence's to either side, over a Gaussian's."""

    objective: Costed
    theta: Tensor
    here: Solution
    variance: Tensor
    drops: Tensor


def pinned(mode: Mode) -> Mode | None:
    """With a pin on each ridge, or ``None`` if that costs too much. It must be in weight space."""
    for _ in range(_MOST_PINS):
        if not (found := list(ridges(mode, mode.objective, mode.here))):
            break
        if _VALUES_A_RIDGE * mode.objective.work > budget.RIDGES:
            return None
        # Along the most even, the pin's own posterior is nearest to a Gaussian.
        objective, theta, here, variance, drops = min(found, key=lambda trial: trial.drops.max())
        search = _extended(mode.search, theta, variance / drops.mean().clamp_min(0.01))
        if (start := objective.at(theta, here, with_gradient=True)) is None:
            break
        here = search.settle(objective, start, MOST_STEPS)
        mode = Mode(objective.marginal.model, search, objective, here, mode.used)
    return mode


def ridges(mode: Mode, free: Costed, near: Solution) -> Iterator[_Trial]:
    """For each channel that has one, at the row that best follows its first principal component."""
    model, conditional = free.marginal.model, near.conditional
    if model.shape[1] == 1 or model.is_log_concave:
        return
    steps = cast(WeightConditional | NeighbourConditional, conditional).steps(_DRAWS)[0]
    (mean,), (sd,) = conditional.mean.cpu(), conditional.marginals.sd.cpu()
    scores = (steps.cpu() / sd[..., None]).nan_to_num(0, 0, 0).transpose(0, 1)
    sizes, axes = torch.linalg.eigh(scores.mT @ scores)
    fits = (scores @ axes[..., -1:]).square()[..., 0] / scores.square().sum(2).clamp_min(_DRAWS / 4)
    shares = (sizes[:, -1] / (_DRAWS * (sd > 0).sum(0))).nan_to_num(0)
    shares, channels = shares.sort(descending=True)
    for channel in channels[shares > _LEAST_SHARE][:_MOST_CHANNELS].tolist():
        place = int(fits[channel].argmax()), channel
        held = Pinned(model, *place, _SLACK * float(sd[place]))
        objective = replace(free, marginal=replace(free.marginal, model=held))
        theta = torch.cat([mode.theta, mean[place][None]])
        if (here := objective.at(theta, near)) and here.is_settled:
            step = pad(_REACH * sd[place][None], (len(theta) - 1, 0))
            drops = here.value - objective.values(torch.stack([theta - step, theta + step]), here)
            if (drops := drops / (_REACH**2 / (1 + _SLACK**2) / 2)).mean() < 1 / _WIDER:
                yield _Trial(objective, theta, here, sd[place] ** 2, drops)


def slides(mode: Mode, objective: Costed, near: Solution) -> bool:
    """Whether a scale trades against a factor, as that of ``f`` does in ``f(x) * exp(g(x))``.

    One solve then cannot stand for the scale's other values. That ``near`` may be of more rows.
    """
    model, axes, (mean, _) = mode.model, list(mode.search.axes), near.conditional.marginals
    if model.shape[1] == 1 or model.is_log_concave:
        return False
    is_scale = mode.moving_design()[1]
    is_scale[model.joint.columns(lambda site: role_of(site) is Role.OUTPUT_SCALE)] = True
    covariance = mode.search.covariance
    steps = (covariance / covariance.diagonal().sqrt()[:, None])[is_scale[axes]]
    thetas = mode.theta.repeat(min(len(steps), _MOST_CHANNELS), 1)
    thetas[:, axes] += steps[steps.norm(dim=1).topk(len(thetas)).indices]
    found = (one.conditional.mean for _, one in objective.each(thetas, near) if one)
    scores = (((one - mean) / near.conditional.marginals.sd).nan_to_num(0, 0, 0) for one in found)
    return bool(len(thetas)) and any(v.square().mean(1).max() > _SLIDE**2 for v in scores)


def _extended(search: Search, theta: Tensor, variance: Tensor) -> Search:
    """By the last entry of ``theta``."""
    rivals = [
        torch.cat([torch.cat([one[0], theta[-1:]])[None], torch.block_diag(one[1:], variance)])
        for one in search.rivals
    ]
    return Search(
        theta,
        search.bar,
        [*search.axes, len(search.theta)],
        pad(torch.ones_like(search.theta, dtype=torch.bool) & search.is_free, (0, 1), value=True),
        torch.block_diag(search.covariance, variance),
        rivals=torch.stack(rivals) if rivals else search.rivals,
    )
