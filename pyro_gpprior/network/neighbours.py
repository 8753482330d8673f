"""What the nearest training rows say of a new one."""

from typing import NamedTuple

import scipy
import torch
from torch import Tensor

from .wide import WideKernel

_NEIGHBOURS, _NEIGHBOURS_FOR_VARIANCE = 32, 16
# A neighbour may be this share farther than the true one, which spares most of a search.
_SLACK = 0.3


class Neighbours:
    """Among the rows ``z``, by distance after the matrix ``metric``."""

    def __init__(self, z: Tensor, metric: Tensor) -> None:
        self.metric = metric.detach().cpu().double()
        points = (z.detach().cpu().double() @ self.metric).numpy()
        self.tree = scipy.spatial.KDTree(
            points, leafsize=32, balanced_tree=False, compact_nodes=False
        )

    def of(self, z: Tensor) -> Tensor:
        """``(rows, neighbours)`` indices, the nearest first."""
        points = (z.detach().cpu().double() @ self.metric).numpy()
        found = self.tree.query(points, min(_NEIGHBOURS, self.tree.n), _SLACK)[1]
        return torch.from_numpy(found).to(z.device)


class LocalProcess(NamedTuple):
    r"""A Student-t process of a layer's residuals, with the kernel :math:`s^2 e^{-\|\Delta z A\|}`.

    Its variance at a row scales with how much that row's neighbours vary. ``metric`` is :math:`A`.
    ``values`` has the share of the layer that it keeps, :math:`s^2`, its own noise variance, its
    degrees of freedom and a factor for the variance.
    """

    metric: Tensor
    values: Tensor

    @property
    def trust(self) -> Tensor:
        return self.values[0]

    @property
    def noise(self) -> Tensor:
        return self.values[2] * self.values[4]

    def predict(self, offsets: Tensor, residuals: Tensor) -> tuple[Tensor, Tensor]:
        """A row's mean and variance, from its neighbours' ``(rows, neighbours, size)`` offsets."""
        z, residuals = offsets.double() @ self.metric.double(), residuals.double()
        _, variance, noise, freedom, factor = self.values.double()
        norms, count = z.square().sum(-1), z.shape[1]
        distances = torch.baddbmm(norms[..., None] + norms[:, None], z, z.mT, alpha=-2)
        across, gram = (variance * (-d.clamp_min(1e-12).sqrt()).exp() for d in (norms, distances))
        gram = gram + noise * torch.eye(count).to(gram)
        a, b = torch.linalg.solve(gram, torch.stack([across, residuals], -1)).unbind(-1)
        scale = factor * (freedom + (b * residuals).sum(1)) / (freedom + count)
        return (a * residuals).sum(1), scale * (variance + noise - (a * across).sum(1))


def unexplained(kernel: WideKernel, x: Tensor, neighbours: Tensor, noise: Tensor) -> Tensor:
    """The share of each row's prior variance that noisy values at its neighbours leave."""
    near, variance = neighbours[:, :_NEIGHBOURS_FOR_VARIANCE], kernel.variance(x)
    jitter = (noise + 1e-8 * variance.detach().max()) * torch.eye(near.shape[1]).to(x)
    across = kernel(near, x[:, None])
    solved = torch.linalg.solve(kernel(near, near) + jitter, across)
    return 1 - (across * solved).sum((1, 2)) / variance.clamp_min(1e-300)
