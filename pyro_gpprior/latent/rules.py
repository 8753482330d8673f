r"""The rules that set each row's Gaussian pseudo-likelihood :math:`t` from its likelihood.

A Gaussian likelihood is its own. A row with few predictors gets expectation propagation (Minka
2001, "A family of algorithms for approximate Bayesian inference"). That matches moments, and so
suits skewed rows, bounded supports, and a noise beside an uncertain mean. A row with many gets
natural gradients of the evidence lower bound (Khan and Lin 2017, "Conjugate-computation variational
inference").
"""

import math
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..gaussian.solver import (
    Marginals,
    PseudoLikelihood,
    cholesky,
    eigh,
    inverse_of_root,
    product,
    times,
)
from .model import LatentModel, Point

# By channels, the Gauss-Hermite nodes along each, from the fewest to those that a kink needs.
_ORDERS = {1: (7, 12, 24, 100), 2: (3, 7), 3: (3, 4)}
# With more channels, the fewest opposite pairs of nodes.
_PAIRS = 16
_VALUES_AT_ONCE = 2**20
# As a share of the predictors' mean square: float64 must tell the nodes apart.
_LEAST_VARIANCE = 1e-12
# In nats: the mean size of a row's log ratio to its pseudo-likelihood that the nodes can follow.
_LARGEST_TILT, _FAR, _MOVE_A_NODE = 1.5, 0.2, 1 / 6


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
    """The likelihood itself, by finite differences, and each row's logarithm at zero."""
    channels, scale = model.shape[1], model.scale
    steps, differences = (one.to(point.offset) for one in _stencil(channels))
    nodes = (scale * steps[:, None]).expand(len(point.offset), -1, *model.shape)
    values = model.log_likelihoods(point, nodes)
    slopes, bends = (values.mT @ differences).tensor_split([channels], 2)
    precision = -bends.unflatten(2, (channels, channels)) / scale**2
    return PseudoLikelihood(precision, slopes / scale), values[:, 0]


def sigma_points(marginals: Marginals) -> Tensor:
    """Nodes of equal weight, whose mean of any quadratic is exact."""
    axes = torch.eye(channels := marginals.mean.shape[-1]).to(marginals.mean) * channels**0.5
    root = marginals.sd[..., None] if channels == 1 else _root(marginals)
    return _nodes(marginals.mean, root, torch.cat([-axes, axes]))


def expectation_propagation(
    model: LatentModel,
    point: Point,
    pseudo: PseudoLikelihood,
    marginals: Marginals,
    order: int,
    highest: float,
) -> Update:
    """Power EP, up to the ``highest`` power. A row that is far from its fixed point takes less."""
    (mean, _), root, channels = marginals, _root(marginals), model.shape[1]
    points, masses = (one.to(mean) for one in quadrature(channels, order))
    nodes, gradient, masses = _nodes(mean, root, points), pseudo.gradient(mean), masses[:, None]
    powers = torch.cat([points, (points[:, None] * points[..., None]).flatten(1)], 1)
    white = -times(root.mT, gradient), _sandwich(root.mT, pseudo.precision).flatten(2) / 2
    tilts = model.log_likelihoods(point, nodes) + powers @ torch.cat(white, 2).mT
    inside = masses
    if is_cut := not tilts.sum().isfinite():  # Some nodes are outside the likelihood's support.
        is_inside = tilts.isfinite()
        inside, tilts = masses * is_inside, tilts.nan_to_num_(0, 0, 0)
    share = inside.sum(-2, True)
    centre = (inside * tilts).sum(1, True) / share
    weighted = inside * tilts.sub_(centre)
    power = _LARGEST_TILT * share / weighted.abs().sum(1, True)
    # Few nodes cannot follow a Gaussian that moves or narrows by much.
    moves = (weighted.mT @ powers).norm(dim=2)[:, None]
    power = power.minimum(_MOVE_A_NODE * order * share / moves).clamp_max(highest)
    # Far off, a tilted row's value would be as wild as its tilt. The limit is a natural gradient.
    power = power * (power / _FAR).clamp(1e-4, 1)
    weights = tilts.mul_(power).clamp_(-600, 600).exp_().mul_(inside)
    total = weights.sum(1, True)
    moved, second = (weights.div_(total).mT @ powers).tensor_split([channels], 2)
    values, vectors = eigh(second.view_as(root) - moved[..., None] * moved[..., None, :])
    axes, sharpness = product(inverse_of_root(root).mT, vectors), 1 / values.clamp_min(0.05)
    gradient = gradient + times(axes, sharpness * times(vectors.mT, moved)) / power.mT
    added = product(axes * ((sharpness - 1) / power.mT)[..., None, :], axes.mT)
    target = PseudoLikelihood.about(mean, gradient, pseudo.precision + added)
    if is_cut:  # A gradient of NaN would survive a weight of zero.
        best = weights.argmax(1, True)[..., None].expand(-1, -1, -1, channels)
        nodes = nodes.where(is_inside[..., None], nodes.gather(1, best))
    value, bound = ((centre + one).sum((1, 2)) for one in (total.log() / power, share.log()))
    return Update(value, bound, target, nodes, weights)


def natural_gradient(
    model: LatentModel,
    point: Point,
    pseudo: PseudoLikelihood,
    marginals: Marginals,
    order: int | None = None,
) -> Update:
    """Stein's lemma gives the mean curvature from gradients alone, so a kink has its share too."""
    mean, channels, is_diagonal = marginals.mean, model.shape[1], model.is_factorised
    order = 2 if model.is_conjugate and channels == 1 else order
    order = order or orders(model)[1 if channels == 1 else -1]
    points, masses = (one.to(mean) for one in quadrature(channels, order))
    root = marginals.sd.clamp_min(1e-6)[..., None] if is_diagonal else _root(marginals)
    nodes, expected = _nodes(mean, root, points), mean.new_zeros(len(mean))
    gradient, tilt = torch.zeros_like(mean), torch.zeros_like(root)
    for some in torch.arange(len(points)).split(_VALUES_AT_ONCE // mean.numel() + 1):
        with torch.enable_grad():
            own = nodes[:, some].requires_grad_()
            total = model.log_likelihoods(point, own).sum(2) @ masses[some]
            (gradients,) = torch.autograd.grad(total.sum(), own)
        expected, gradient = expected + total.detach(), gradient + gradients.sum(1)
        if is_diagonal:
            tilt -= (gradients * points[some, None]).sum(1)[..., None]
        else:
            tilt -= torch.einsum("bpri,pj->brij", gradients, points[some])
    if root.shape[-1] == 1:
        curvature = (tilt / root)[..., 0]
        curvature = (curvature.clamp_min(0) if is_diagonal else curvature).diag_embed()
    else:
        curvature = torch.linalg.solve_triangular(root, tilt, upper=False, left=False)
        curvature = (curvature + curvature.mT) / 2
    spread = torch.linalg.vecdot(pseudo.precision.flatten(1), marginals.covariance.flatten(1))
    target, value = PseudoLikelihood.about(mean, gradient, curvature), expected + spread / 2
    return Update(value, value, target, nodes.detach(), masses[None, :, None])


def update(
    model: LatentModel,
    point: Point,
    pseudo: PseudoLikelihood,
    marginals: Marginals,
    order: int | None,
    power: float,
) -> Update:
    """By the rule that suits the model, by default on the finest quadrature."""
    given = model, point, pseudo, marginals, order or orders(model)[-1]
    return (
        expectation_propagation(*given, power)
        if matches_moments(model)
        else natural_gradient(*given)
    )


def matches_moments(model: LatentModel) -> bool:
    """Whether its rule is expectation propagation, which needs a whole grid of nodes."""
    return model.shape[1] in _ORDERS and not model.is_factorised


def orders(model: LatentModel) -> tuple[int, ...]:
    return _ORDERS[model.shape[1]] if matches_moments(model) else (0,)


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
        normal = np.random.default_rng(0).standard_normal((max(channels, _PAIRS), channels))
        half = torch.from_numpy(np.linalg.qr(normal)[0]) * math.sqrt(len(normal))
        return torch.cat([half, -half]), half.new_full((2 * len(half),), 0.5 / len(half))
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(order))
    points = torch.cartesian_prod(*[nodes] * channels).view(-1, channels)
    masses = torch.cartesian_prod(*[weights] * channels).view(-1, channels).prod(1)
    # The farthest nodes weigh nothing, and would only overflow a link.
    points, masses = (one[masses > 1e-7 * masses.max()] for one in (points, masses))
    masses = masses / masses.sum()
    return points / (masses @ points.square()).sqrt(), masses


@lru_cache
def _stencil(channels: int) -> tuple[Tensor, Tensor]:
    """Steps from zero, and the map from a quadratic's values there to its gradient and Hessian."""
    axes = np.eye(channels)
    pairs = [a + b for a, b in combinations(axes, 2)]
    steps = np.array([0 * axes[0], *axes, *-axes, *pairs])
    squares = (steps[:, :, None] * steps[:, None]).reshape(len(steps), -1) / 2
    inverse = np.linalg.pinv(np.column_stack([np.ones(len(steps)), steps, squares]))
    return torch.from_numpy(steps), torch.from_numpy((2 * inverse[1:].T).round() / 2)


def _nodes(mean: Tensor, root: Tensor, points: Tensor) -> Tensor:
    """A ``root`` of one column is a diagonal."""
    if root.shape[-1] == 1:
        return torch.addcmul(mean[:, None], root[:, None, ..., 0], points[:, None])
    return mean[:, None] + torch.einsum("brij,pj->bpri", root, points)


def _sandwich(left: Tensor, middle: Tensor) -> Tensor:
    return product(product(left, middle), left.mT)


def _root(marginals: Marginals) -> Tensor:
    mean, covariance = marginals
    sizes = mean.square().mean((1, 2)) + covariance.abs().mean((1, 2, 3))
    least = (_LEAST_VARIANCE * sizes + 1e-100)[:, None, None, None]
    if mean.shape[-1] == 1:
        return covariance.maximum(least).sqrt()
    own = 1e-9 * covariance.abs().amax((2, 3), True)
    return cholesky(covariance + (least + own) * torch.eye(mean.shape[-1]).to(mean))
