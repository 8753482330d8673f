"""Draws of the Gaussian approximation, moved toward the latents' own posterior.

Where layers multiply, the posterior lies along a curve, and the Gaussian is too narrow. So it is
where many rows bound one latent on one side only, as a level without events has it. Each draw
starts a short chain of Hamiltonian Monte Carlo, in which the Gaussian's share of the motion is
exact (Shahbaba, Lan, Johnson and Neal 2014, "Split Hamiltonian Monte Carlo").
"""

import math
from typing import cast

import torch
from torch import Tensor

from .._util.random import keyed_normal
from ..gaussian.weight_space import WeightConditional
from .groups import log_ratios
from .marginal import Solution
from .model import LatentModel
from .rules import quadrature

# In radians, about the Gaussian's mean.
_FIRST_STEP, _TRAJECTORY, _JITTER = 0.5, 2.0, 3.0
_FRESH_DRAWS, _TRAJECTORIES, _GRADIENTS, _ACCEPTANCE = 2, 8, 100, 0.75
# Those are multiplied by this for each variance that the draws gain, as a diffusion takes longer.
_LENGTHENING = 4
# The variance of the log ratios of the posterior to the Gaussian.
_NEGLIGIBLE = 0.1
_AXES, _ITERATIONS, _NODES, _SKEWED = 6, 3, 24, 1.08


@torch.no_grad()
def is_skewed(model: LatentModel, solution: Solution) -> bool:
    """Whether quadrature widens any of the widest principal axes of one channel's predictors.

    The rule matches each row's moments, which is not enough where many rows move together.
    """
    conditional = cast(WeightConditional, solution.conditional)
    design, sd = conditional.design, conditional.marginals.sd.flatten()
    images = sd[:, None] * keyed_normal(torch.tensor(0), torch.arange(len(sd)), _AXES).to(sd)
    for _ in range(_ITERATIONS):
        basis = torch.linalg.qr(images).Q
        images = design.times(conditional.factor.solve(design.transposed(basis[None, :, None])))
        images = images[0, :, 0]
    variances, turn = torch.linalg.eigh(basis.T @ images)
    nodes, masses = (one.to(sd) for one in quadrature(1, _NODES))
    for axis in (images @ turn * variances.clamp_min(1e-9 * variances[-1]).rsqrt()).T:
        rest = (sd.square() - axis.square()).clamp_min(0).sqrt()
        steps = torch.cat([nodes * axis + rest, nodes * axis - rest])[None, ..., None]
        tilts = log_ratios(model, solution, steps).view(2, len(nodes), -1).logsumexp(0).sum(1)
        weights = (tilts + masses.log()).softmax(0)
        if weights @ (nodes - weights @ nodes).square() > _SKEWED**2:
            return True
    return False


def refined_draws(model: LatentModel, solution: Solution, count: int, gradients: int) -> Tensor:
    """``(batch, weights, count)``, after no more than this many ``gradients``."""
    conditional = cast(WeightConditional, solution.conditional)

    @torch.enable_grad()
    def tilt(white: Tensor) -> tuple[Tensor, Tensor]:
        white = white.detach().requires_grad_()
        steps = conditional.design.times(conditional.factor.deviations(white))
        value = log_ratios(model, solution, steps.movedim(-1, 1)).sum(2)
        return value.detach(), torch.autograd.grad(value.sum(), white)[0].nan_to_num(0, 0, 0)

    white = conditional.weights.new_empty(*conditional.weights.shape, count).normal_()
    (value, gradient), angle, widening = tilt(white), _FIRST_STEP, 1.0
    is_exact = (value - value.mean(1, True)).square().mean() < _NEGLIGIBLE
    is_done = is_exact and count > 1 and model.shape[1] > 1
    trajectories, spent, factor = 0, 0, 0.0 if is_done else 1.0

    def moved(there: Tensor, at_there: tuple[Tensor, Tensor], gain: Tensor) -> float:
        """Metropolis's rule. It gives the share that moves."""
        nonlocal white, value, gradient
        is_taken = torch.rand_like(value).log() < gain
        white, value = there.where(is_taken[:, None], white), at_there[0].where(is_taken, value)
        gradient = at_there[1].where(is_taken[:, None], gradient)
        return float(is_taken.double().mean())

    # No trajectory can leave a start that is far up a steep wall, but a fresh draw can.
    for _ in range(0 if is_done else _FRESH_DRAWS):
        found = tilt(there := torch.randn_like(white))
        moved(there, found, found[0] - value)
    while trajectories < factor * _TRAJECTORIES and spent < min(factor * _GRADIENTS, gradients):
        length = min(math.ceil(_TRAJECTORY * widening / angle), _GRADIENTS, gradients - spent)
        trajectories, spent = trajectories + 1, spent + length
        there, momentum, new_value, new_gradient = white, torch.randn_like(white), value, gradient
        before = value - (white.square() + momentum.square()).sum(1) / 2
        # Far along the curve, only a shorter step is accepted.
        angles = angle * _JITTER ** (2 * torch.rand_like(white[:, :1]) - 1)
        turn = torch.polar(torch.ones_like(angles), -angles)
        for _ in range(length):
            momentum = momentum + angles / 2 * new_gradient
            turned = torch.complex(there, momentum) * turn
            new_value, new_gradient = tilt(there := turned.real)
            momentum = turned.imag + angles / 2 * new_gradient
        after = new_value - (there.square() + momentum.square()).sum(1) / 2
        share = moved(there, (new_value, new_gradient), after - before)
        angle *= math.exp(min(share - _ACCEPTANCE, 0.1))
        widening = max(_widening(conditional, white), 1)
        factor = max(_LENGTHENING * (widening - 1), 1)
    return conditional.weights[..., None] + conditional.factor.deviations(white)


def _widening(conditional: WeightConditional, white: Tensor) -> float:
    """The draws' variance over the Gaussian's, in the channel where that is most."""
    steps = conditional.design.times(conditional.factor.deviations(white))
    return float((steps.square().mean(3) / conditional.marginals.sd.square()).nanmean((0, 1)).max())
