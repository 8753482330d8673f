"""Coordinates for a factor of several values, as in ``w[group] * f(x)``.

The rows fix its direction and not its size, so its posterior is a cone, with the mode at its neck.
With that size on a logarithmic scale, the cone is a cylinder, which a Gaussian can fill.
"""

from typing import NamedTuple

from torch import Tensor

from ...program.sites import is_unconstrained
from .integrate import Proposal, Sample
from .mode import Mode

# In sds: how far a factor must be from zero.
_APART = 3.0


class Cones(NamedTuple):
    """The ``parts`` of the latents that are factors. Near the ``centre``, nothing changes."""

    centre: Tensor
    parts: list[slice]

    @classmethod
    def of(cls, mode: Mode, laplace: Proposal) -> "Cones":
        """The sites whose Gaussian at the mode lies mostly along their own direction."""
        joint, (mean, root), parts = mode.model.joint, laplace, []
        if len(mean) < joint.latents.size or len(mode.search.rivals):
            return cls(mean, [])
        for name, part in joint.latents.slices.items():
            size = mean[part].norm()
            sd = (mean[part] @ root[part]).norm() / size
            is_cone = size > _APART * sd and 1.5 * sd**2 > root[part].square().sum()
            if is_cone and len(mean[part]) > 1 and is_unconstrained(joint.program.run.sites[name]):
                parts.append(part)
        return cls(mean, parts)

    def latents(self, points: Tensor) -> Tensor:
        latents = points.clone()
        for part in self.parts:
            growth = self._growth(points, part)[:, None]
            latents[:, part] = (points[:, part] - growth * self.centre[part]) * growth.exp()
        return latents

    def log_jacobian(self, points: Tensor) -> Tensor:
        terms = (len(self.centre[part]) * self._growth(points, part) for part in self.parts)
        return sum(terms, 0 * points[:, 0])

    def of_latents(self, sample: Sample) -> Sample:
        return sample._replace(points=self.latents(sample.points))

    def _growth(self, points: Tensor, part: slice) -> Tensor:
        return points[:, part] @ self.centre[part] / self.centre[part].square().sum() - 1
