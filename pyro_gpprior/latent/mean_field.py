"""What a mean field of classes leaves out of its draws.

The rows see only the differences between the classes, so their average keeps its prior. A Gaussian
for each class alone would make that average as certain as the differences.
"""

import torch
from torch import Tensor

from .terms import Terms


@torch.no_grad()
def unseen_averages(terms: Terms, theta: Tensor) -> list[str]:
    """The terms to which any one function can be added in every class."""
    model, classes = terms.model, terms.model.shape[1]
    if not model.is_factorised:
        return []
    design = terms.design(point := model.at(theta[None]))
    names = [name for name, (levels, _) in terms.shapes.items() if not levels % classes]
    weights = point.offset.new_zeros(1 + len(names), terms.size)
    for name, own in zip(names, weights[1:], strict=True):
        by_class = _by_class(terms, own, name)
        by_class += torch.randn_like(by_class[:, :1])
    predictors = point.offset[:, None] + design.times(weights.T[None]).movedim(-1, 1)
    plain, *others = model.log_likelihoods(point, predictors + torch.randn_like(point.offset))[0]
    return [
        name for name, one in zip(names, others, strict=True) if one.allclose(plain, 1e-4, 1e-4)
    ]


def with_prior_averages(terms: Terms, names: list[str], weights: Tensor) -> Tensor:
    """Those terms' averages are drawn afresh, in place, for ``(..., weights)``."""
    for own in (_by_class(terms, weights, name) for name in names):
        average = own.mean(-2, True)
        own += torch.randn_like(average) / own.shape[-2] ** 0.5 - average
    return weights


def _by_class(terms: Terms, weights: Tensor, name: str) -> Tensor:
    """A view, ``(..., groups, classes, width)``."""
    return terms.own(weights, name).unflatten(-1, (-1, terms.model.shape[1], terms.shapes[name][1]))
