"""Loadings that can turn, as in ``f(x) @ W``, or change sign, as in ``a * f(x)``.

With the layer integrated out, their posterior is the same all around a ring, which no Gaussian
fits. Their rotation from the mode's (Schönemann 1966) is uniform, and independent of all the rest.
So a factor that holds it near zero changes nothing else, and a random turn then undoes that factor.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ...program.sites import is_unconstrained
from .integrate import Sample
from .mode import Mode

# In nats: what a reflection may change, at each of so many points.
_ROUNDING, _TRIALS = 0.02, 3
_ASIDE, _STRIDE = 0.1, 1e-6
# In radians. So short an arc is nearly straight.
_SLACK = 0.02
ROTATING = "its loadings can rotate, which one solve cannot follow"


@dataclass(frozen=True)
class Symmetries:
    """Each of the ``places`` is a matrix of those in a point, whose columns can turn together."""

    centre: Tensor
    places: list[Tensor]

    @classmethod
    def of(cls, mode: Mode, axes: list[int]) -> "Symmetries":
        """For points that have these ``axes`` of theta, in ascending order."""
        own = torch.tensor(axes, dtype=torch.long)
        return cls(mode.theta[own], [torch.searchsorted(own, one) for one in _places(mode, own)])

    @property
    def rings(self) -> list[Tensor]:
        """Those that can do more than change sign."""
        return [index for index in self.places if len(index) > 1]

    def log_hold(self, points: Tensor) -> Tensor:
        """The factor that keeps them from turning."""
        return -self._turns(points).square().sum(1) / 2

    @property
    def precision(self) -> Tensor:
        """That factor's, at the mode."""
        steps = _STRIDE * torch.eye(len(self.centre)).to(self.centre)
        slopes = self._turns(self.centre + steps) / _STRIDE
        return slopes @ slopes.T

    def turned(self, sample: Sample) -> Sample:
        points = sample.points.clone()
        for index in self.rings:
            noise = points.new_empty(len(points), len(index), len(index)).normal_()
            points[:, index] = _polar(noise) @ points[:, index]
        return sample._replace(points=points)

    def flipped(self, points: Tensor) -> Tensor:
        """Half of them get the other sign, wherever that is all that is open."""
        points = points.clone()
        for index in (one[0] for one in self.places if len(one) == 1):
            points[torch.randperm(len(points))[::2, None], index] *= -1
        return points

    def _turns(self, points: Tensor) -> Tensor:
        parts = [points[:, :0]]
        for index in self.rings:
            left, sizes, right = torch.linalg.svd(self.centre[index], full_matrices=False)
            parts.append((_polar(points[:, index] @ (right.T * sizes)) - left).flatten(1))
        return torch.cat(parts, 1) / _SLACK


def _polar(matrices: Tensor) -> Tensor:
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    return left @ right


def _places(mode: Mode, axes: Tensor) -> Iterator[Tensor]:
    joint = mode.model.joint
    is_read = mode.model.moving(mode.theta, lambda point: point.operands)
    is_read &= torch.isin(torch.arange(len(is_read)), axes)
    for name, part in joint.latents.slices.items():
        if is_read[part].all() and is_unconstrained(joint.program.run.sites[name]):
            index = torch.arange(part.start, part.stop).view(joint.latents.templates[name].shape)
            ways = [index.movedim(k, 0).reshape(n, -1) for k, n in enumerate(index.shape) if n > 1]
            for own in (*ways, index.view(1, -1)):
                if all(_is_mirrored(mode, own) for _ in range(_TRIALS)):
                    yield own.contiguous()


def _is_mirrored(mode: Mode, index: Tensor) -> bool:
    """For one random plane, and off the mode, where the loadings may be zero."""
    thetas, normal = mode.theta.repeat(2, 1), torch.randn(len(index), 1, dtype=torch.float64)
    thetas[:, index] += _ASIDE * torch.randn(index.shape)
    thetas[1, index] -= 2 * normal @ normal.T @ thetas[1, index] / normal.square().sum()
    return bool(mode.objective.values(thetas, mode.here).diff().abs() < _ROUNDING)
