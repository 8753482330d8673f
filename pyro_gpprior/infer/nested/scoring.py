"""The last steps of a search, by Fisher scoring on the exact GP.

Cells and few neighbours leave out part of what the rows say, which can put their mode sds away.
"""

import torch
from torch import Tensor

from ...latent.exact import scored
from ...latent.kernels import kernel_rows
from ...latent.model import LatentModel
from .. import budget
from .optimise import Search

_MOST_STEPS, _LONGEST_STEP = 8, 1.0
# A difference, as a share of a stride. And the most curvature that a change of variables adds.
_DIFFERENCE, _AT_A_BOUND = 0.01, 4.0


def can_be_scored(model: LatentModel, rows: float) -> bool:
    """Whether it can on this many rows."""
    is_plain = model.is_conjugate and model.shape[1] == 1
    return is_plain and rows <= budget.ROWS_TO_FACTOR and bool(kernel_rows(model, model.joint.wide))


def exact_mode(search: Search, model: LatentModel) -> tuple[Tensor, Tensor] | None:
    """From where a search has ended. With it, the covariance along the search's axes."""
    axes, best = list(search.axes), None
    if not axes or search.has_a_network or not can_be_scored(model, model.shape[0]):
        return None
    sizes = _DIFFERENCE * search.strides
    steps = torch.eye(len(search.theta)).to(sizes)[axes]
    theta, step = search.theta, 0 * sizes
    for _ in range(_MOST_STEPS):
        search.bar.update()
        there = scored(model, theta + step @ steps, sizes[:, None] * steps)
        if not (there and there.gradient.isfinite().all()) or (best and there.value < best.value):
            if best is None:
                return None
            step = step / 3
            continue
        theta, best = theta + step @ steps, there
        search.losses.append(-float(best.value))
        curvature = best.information / sizes.outer(sizes) + _of_the_prior(model, theta, axes)
        step = (covariance := _inverse(curvature, search.covariance)) @ (
            gradient := best.gradient / sizes
        )
        # A step of an sd along each axis lands within a fraction of one, and needs no other.
        is_last, step = step @ gradient < len(axes), _bounded(step)
        if is_last:
            theta = theta + step @ steps
            break
    return theta.maximum(model.joint.floor), covariance


def _inverse(curvature: Tensor, searched: Tensor) -> Tensor:
    """Near a bound, as of a scale at zero, the rows have no information but the density curves.

    So the covariance that was ``searched`` limits it, along the directions in which that is wide.
    """
    values, vectors = torch.linalg.eigh(searched)
    root = vectors * values.clamp_min(1 / _AT_A_BOUND).sqrt()
    values, vectors = torch.linalg.eigh(root.T @ curvature @ root)
    return (axes := root @ vectors) / values.clamp_min(1) @ axes.T


def _bounded(step: Tensor) -> Tensor:
    return step * (_LONGEST_STEP / step.abs().max()).clamp_max(1)


def _of_the_prior(model: LatentModel, theta: Tensor, axes: list[int]) -> Tensor:
    """Its curvature along each axis, where that is downwards."""
    steps = 0.01 * torch.eye(len(theta)).to(theta)[axes]
    values = model.at(theta + torch.cat([steps, -steps, 0 * steps[:1]])).log_prior.cpu()
    ahead, behind, here = values.split(len(axes))
    return ((2 * here - ahead - behind) / 0.01**2).nan_to_num(0, 0, 0).clamp_min(0).diag()
