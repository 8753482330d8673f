"""A loading whose sign is open, as in ``a * f(x)``, under one solve.

The mirror image of that solve has the other sign for the loading, and for the weights that it
multiplies. So it needs no solve of its own.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ...latent.model import LatentModel
from ...latent.terms import Terms

_ASIDE = 0.1


class Mirror(NamedTuple):
    """Some ``columns`` of theta, and the layers and effects whose weights change sign with them."""

    columns: slice
    names: set[str]

    def reflect(self, terms: Terms, thetas: Tensor, weights: Tensor, signs: Tensor) -> None:
        """In place, for ``(draws, 1)`` signs."""
        thetas[:, self.columns] *= signs
        for name in self.names:
            terms.own(weights, name).mul_(signs.to(weights))


@torch.no_grad()
def mirrors(model: LatentModel, theta: Tensor) -> Iterator[Mirror]:
    """They are tried off ``theta``, where a loading may be zero."""
    is_loading = model.moving(theta, lambda point: point.coefficients)
    is_loading &= ~model.moving(theta, lambda point: tree_leaves(point.inputs))
    for columns in (one for one in model.joint.latents.slices.values() if is_loading[one].all()):
        thetas = theta.repeat(2, 1)
        thetas[:, columns] += _ASIDE * torch.arange(1, columns.stop - columns.start + 1).sin()
        thetas[1, columns] *= -1
        point = model.at(thetas)
        pairs = [*zip(model.structure.names, point.coefficients, strict=True)]
        names = {name for name, one in pairs if not one[0].allclose(one[-1])}
        rows = model.log_likelihoods(point, point.offset[:, None] + _ASIDE)
        unchanged = point.log_prior + point.log_rest, point.offset, rows
        is_even = all(one[0].allclose(one[1]) for one in unchanged)
        if is_even and all(one[0].allclose(-one[-1]) for name, one in pairs if name in names):
            yield Mirror(columns, names)
