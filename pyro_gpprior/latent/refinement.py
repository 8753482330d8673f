"""Draws of the Gaussian approximation, moved toward the latents' own posterior.

Where layers multiply, the posterior lies along a curve, and the Gaussian is too narrow. Each draw
starts a short chain of Hamiltonian Monte Carlo, in which the Gaussian's share of the motion is
exact (Shahbaba, Lan, Johnson and Neal 2014, "Split Hamiltonian Monte Carlo").
"""

import math

import torch
from torch import Tensor

from ..gaussian.weight_space import WeightConditional
from .groups import log_ratios
from .marginal import Solution
from .model import LatentModel

# In radians, about the Gaussian's mean.
_FIRST_STEP, _TRAJECTORY, _JITTER = 0.5, 2.0, 3.0
_TRAJECTORIES, _GRADIENTS, _ACCEPTANCE = 8, 100, 0.75
# Those are multiplied by this for each variance that the draws gain, as a diffusion takes longer.
_LENGTHENING = 4
# The variance of the log ratios of the posterior to the Gaussian.
_NEGLIGIBLE = 0.1


def refined_draws(model: LatentModel, solution: Solution, count: int, gradients: int) -> Tensor:
    """``(batch, weights, count)``, after no more than this many ``gradients``."""
    conditional = solution.conditional
    assert isinstance(conditional, WeightConditional)

    @torch.enable_grad()
    def tilt(white: Tensor) -> tuple[Tensor, Tensor]:
        white = white.detach().requires_grad_()
        steps = conditional.design.times(conditional.factor.deviations(white))
        value = log_ratios(model, solution, steps.movedim(-1, 1)).sum(2)
        return value.detach(), torch.autograd.grad(value.sum(), white)[0].nan_to_num(0, 0, 0)

    white = conditional.weights.new_empty(*conditional.weights.shape, count).normal_()
    (value, gradient), angle, widening = tilt(white), _FIRST_STEP, 1.0
    is_exact = (value - value.mean(1, True)).square().mean() < _NEGLIGIBLE
    trajectories, spent, factor = 0, 0, 0.0 if is_exact and count > 1 else 1.0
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
        is_taken = torch.rand_like(value).log() < after - before
        white, gradient = (
            a.where(is_taken[:, None], b) for a, b in ((there, white), (new_gradient, gradient))
        )
        value = new_value.where(is_taken, value)
        angle *= math.exp(min(float(is_taken.double().mean()) - _ACCEPTANCE, 0.1))
        widening = max(_widening(conditional, white), 1)
        factor = max(_LENGTHENING * (widening - 1), 1)
    return conditional.weights[..., None] + conditional.factor.deviations(white)


def _widening(conditional: WeightConditional, white: Tensor) -> float:
    """The draws' variance over the Gaussian's, in the channel where that is most."""
    steps = conditional.design.times(conditional.factor.deviations(white))
    return float((steps.square().mean(3) / conditional.marginals.sd.square()).nanmean((0, 1)).max())
