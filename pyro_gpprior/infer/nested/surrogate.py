"""The hyperparameters' posterior, where their own density is too costly for an importance sample.

A prior swap follows the kernels' hyperparameters from one solve. What it leaves of the log density
is taken to be quadratic, and their sum is sampled instead.

Latents that multiply can make a widening ridge, whose mode is at its neck. The quadratic is then
that which a Gaussian averages over (Opper and Archambeau 2009), a Newton step from the mode.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ...gaussian.weight_space import WeightConditional
from .. import budget
from . import starts
from .cones import Cones
from .integrate import AVERAGING, Proposal, Quadratic
from .mode import Mode
from .solvers import Costed
from .swapping import PriorSwap

# In sds: how much shorter a lengthscale the swap's anchors allow.
_SHORTER = 4.0
# As a share of the variance. No draw is made of this swap, so it can follow the faintest shapes.
_FAINT = 1e-9


class Fitted(NamedTuple):
    """The log density is ``height`` at the mean of the Gaussian that it was measured ``about``."""

    about: Proposal
    quadratic: Quadratic
    height: Tensor
    is_rough: bool = False


@dataclass(frozen=True)
class Surrogate:
    """``whole`` makes theta of the latents, whose Gaussian at the mode is ``laplace``.

    Its points are in the coordinates of the ``cones``.
    """

    mode: Mode
    objective: Costed
    laplace: Proposal
    cones: Cones
    whole: Callable[[Tensor], Tensor]

    def thetas(self, points: Tensor) -> Tensor:
        return self.whole(self.cones.latents(points))

    def fitted(self, axes: list[int]) -> Fitted:
        """The latents are those ``axes`` of theta."""
        model, work = self.mode.model, 6 * len(axes) * self.objective.work
        is_bent = self.cones.parts or (model.shape[1] > 1 and not model.is_conjugate)
        if not is_bent or work > budget.SKEWNESS:
            return Fitted(self.laplace, Quadratic.standard(self.laplace), self.mode.here.value)
        first = self._measured(self.laplace, axes)
        if first.quadratic.is_near:
            return first
        second = self._measured(first.quadratic.newton(self.laplace), axes)
        # Otherwise a point has fallen off the ridge.
        return second if second.quadratic.slope.abs().max() < 2 else first._replace(is_rough=True)

    def swap(self, gaussian: Proposal, axes: list[int], most: int) -> PriorSwap | None:
        """At its mean, on up to ``most`` anchors a block."""
        mode, theta = self.mode, self.thetas(gaussian.mean[None])[0]
        if not mode.moving_features().any():
            return None
        shorter, sds = theta.clone(), torch.zeros_like(theta)
        sds[axes], scales = gaussian.root.norm(dim=1), starts.lengthscales(mode.model, ())
        shorter[scales] -= _SHORTER * sds[scales]
        terms = mode.terms(mode.anchors(most, [shorter]))
        objective = Costed.in_weight_space(terms).like(self.objective)
        if (here := objective.at(theta, mode.here)) is None:
            return None
        solved = cast(WeightConditional, here.conditional)
        return PriorSwap.of(mode.model, theta, terms, solved.factor, solved.weights, _FAINT)

    def _measured(self, gaussian: Proposal, axes: list[int]) -> Fitted:
        with torch.enable_grad():
            points = gaussian.star(AVERAGING).requires_grad_()
            latents, log_jacobian = self.cones.latents(points), self.cones.log_jacobian(points)
        values, gradients = self.objective.slopes(self.whole(latents.detach()), self.mode.here)
        (slopes,) = torch.autograd.grad(
            [latents, log_jacobian], points, [gradients[:, axes], torch.ones_like(values)]
        )
        values = values + log_jacobian.detach()
        quadratic = Quadratic.of(slopes @ gaussian.root, AVERAGING)
        is_rough = values[0] - values.min() > AVERAGING**2 or not quadratic.is_near
        return Fitted(gaussian, quadratic, values[:1], bool(is_rough))
