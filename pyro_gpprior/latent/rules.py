r"""The rules that set each row's Gaussian pseudo-likelihood :math:`t` from its likelihood.

A Gaussian likelihood is its own. A row with one predictor gets expectation propagation (Minka
2001, "A family of algorithms for approximate Bayesian inference"), which matches moments, and so
suits skewed rows and bounded supports. A row with several gets natural gradients of the evidence
lower bound (Khan and Lin 2017, "Conjugate-computation variational inference").
"""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..gaussian.solver import Marginals, PseudoLikelihood, cholesky, times
from .model import LatentModel, Point

# By channels, the Gauss-Hermite nodes along each, from the fewest to those that a kink needs.
_ORDERS = {1: (7, 12, 24, 100), 2: (3, 7), 3: (3, 4)}
# As a share of the predictors' mean square: float64 must tell the nodes apart.
_LEAST_VARIANCE = 1e-12
# In nats: the mean size of a row's log ratio to its pseudo-likelihood that the nodes can follow.
_LARGEST_TILT = 1.5


class Update(NamedTuple):
    """What a rule makes of some marginals, for each entry of the batch.

    Less the conditional's complexity, ``value`` is the log marginal likelihood, and ``bound`` the
    evidence lower bound. The former's gradient is that of the log-likelihoods at the ``nodes``,
    ``(batch, nodes, rows, channels)``, times the ``weights``.
    """

    value: Tensor
    bound: Tensor
    pseudo: PseudoLikelihood
    nodes: Tensor
    weights: Tensor


def conjugate(model: LatentModel, point: Point) -> tuple[PseudoLikelihood, Tensor]:
    """The likelihood itself, from three values, and each row's logarithm at zero."""
    steps = point.offset.new_tensor([-1, 0, 1])[:, None, None] * model.scale
    nodes = steps.expand(len(point.offset), -1, *model.shape)
    down, centre, up = model.log_likelihoods(point, nodes)[..., None].unbind(1)
    precision = (2 * centre - up - down) / model.scale**2
    return PseudoLikelihood(precision[..., None], (up - down) / (2 * model.scale)), centre[..., 0]


def expectation_propagation(
    model: LatentModel, point: Point, pseudo: PseudoLikelihood, marginals: Marginals, order: int
) -> Update:
    """A row that is still far from its fixed point takes a step of power EP, which is shorter."""
    points, masses = (one.to(marginals.mean).view(1, -1, 1) for one in quadrature(1, order))
    mean, sd = marginals.mean.mT, _root(marginals)[..., 0].mT
    gradient, precision = pseudo.gradient(marginals.mean).mT, pseudo.precision[..., 0].mT
    nodes = torch.addcmul(mean, sd, points)
    tilts = model.log_likelihoods(point, nodes[..., None])
    tilts = torch.addcmul(tilts, gradient * sd, points, value=-1)
    tilts.addcmul_(precision * sd.square(), points.square() / 2)
    inside = masses
    if is_cut := not tilts.sum().isfinite():  # Some nodes are outside the likelihood's support.
        is_inside = tilts.isfinite()
        inside, tilts = masses * is_inside, tilts.nan_to_num_(0, 0, 0)
    share = inside.sum(1, True)
    centre = (inside * tilts).sum(1, True) / share
    power = (_LARGEST_TILT * share / (inside * tilts.sub_(centre).abs()).sum(1, True)).clamp_max(1)
    weights = tilts.mul_(power).clamp_(-600, 600).exp_().mul_(inside)
    total, first, second = (torch.cat([points**k for k in range(3)], 2).mT @ weights).split(1, 1)
    moved = first / total
    narrowed = (second / total - moved.square()).clamp_min(0.05)
    gradient = gradient + moved / (narrowed * power * sd)
    precision = precision + (1 / narrowed - 1) / (power * sd.square())
    target = PseudoLikelihood.about(marginals.mean, gradient.mT, precision.mT[..., None])
    if is_cut:  # A gradient of NaN would survive a weight of zero.
        nodes = nodes.where(is_inside, nodes.gather(1, weights.argmax(1, True)))
    value, bound = ((centre + one).sum((1, 2)) for one in (total.log() / power, share.log()))
    return Update(value, bound, target, nodes[..., None], weights.div_(total))


def natural_gradient(
    model: LatentModel,
    point: Point,
    pseudo: PseudoLikelihood,
    marginals: Marginals,
    order: int | None = None,
) -> Update:
    """Stein's lemma gives the mean curvature from gradients alone, so a kink has its share too."""
    mean, root, channels = marginals.mean, _root(marginals), model.shape[1]
    order = 2 if model.is_conjugate else order or orders(channels)[1 if channels == 1 else -1]
    points, masses = (one.to(mean) for one in quadrature(channels, order))
    nodes = mean[:, None] + torch.einsum("brij,pj->bpri", root, points)
    with torch.enable_grad():
        expected = model.log_likelihoods(point, nodes.requires_grad_()).sum(2) @ masses
        (gradients,) = torch.autograd.grad(expected.sum(), nodes)
    tilt = -torch.einsum("bpri,pj->brij", gradients, points)
    curvature = (
        tilt / root
        if channels == 1
        else torch.linalg.solve_triangular(root, tilt, upper=False, left=False)
    )
    target = PseudoLikelihood.about(mean, gradients.sum(1), (curvature + curvature.mT) / 2)
    value = expected.detach() + (pseudo.precision * marginals.covariance).sum((1, 2, 3)) / 2
    return Update(value, value, target, nodes.detach(), masses[None, :, None])


def update(
    model: LatentModel,
    point: Point,
    pseudo: PseudoLikelihood,
    marginals: Marginals,
    order: int | None,
) -> Update:
    """By the rule that suits the model, by default on the finest quadrature."""
    rule = expectation_propagation if model.shape[1] == 1 else natural_gradient
    return rule(model, point, pseudo, marginals, order or orders(model.shape[1])[-1])


def orders(channels: int) -> tuple[int, ...]:
    return _ORDERS.get(channels, (0,))


def narrow_start(offset: Tensor) -> PseudoLikelihood:
    """Near the prior's mean, since its tails can overflow a link.

    The channels are unequal and off that mean, which is a saddle where layers multiply.
    """
    mean = offset.detach() + torch.linspace(0.5, 0.25, offset.shape[-1]).to(offset)
    return PseudoLikelihood(torch.diag_embed(torch.full_like(mean, 16)), 16 * mean)


def draw(marginals: Marginals) -> Tensor:
    return marginals.mean + times(_root(marginals), torch.randn_like(marginals.mean))


@lru_cache
def quadrature(channels: int, order: int) -> tuple[Tensor, Tensor]:
    """Points and masses with the very mean and covariance of a standard normal.

    They are a Gauss-Hermite grid or, for an ``order`` of zero, a few opposite pairs.
    """
    if not order:
        normal = np.random.default_rng(0).standard_normal((3 * channels, channels))
        half = torch.from_numpy(np.linalg.qr(normal)[0]) * math.sqrt(len(normal))
        return torch.cat([half, -half]), half.new_full((2 * len(half),), 0.5 / len(half))
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(order))
    points = torch.cartesian_prod(*[nodes] * channels).view(-1, channels)
    masses = torch.cartesian_prod(*[weights] * channels).view(-1, channels).prod(1)
    # The farthest nodes weigh nothing, and would only overflow a link.
    points, masses = (one[masses > 1e-7 * masses.max()] for one in (points, masses))
    masses = masses / masses.sum()
    return points / (masses @ points.square()).sqrt(), masses


def _root(marginals: Marginals) -> Tensor:
    mean, covariance = marginals
    sizes = mean.square().mean((1, 2)) + covariance.abs().mean((1, 2, 3))
    least = (_LEAST_VARIANCE * sizes + 1e-100)[:, None, None, None]
    if mean.shape[-1] == 1:
        return covariance.maximum(least).sqrt()
    own = 1e-9 * covariance.abs().amax((2, 3), True)
    return cholesky(covariance + (least + own) * torch.eye(mean.shape[-1]).to(mean))
