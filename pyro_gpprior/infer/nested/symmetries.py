"""Loadings that can turn, as in ``f(x) @ W``, or change sign, as in ``a * f(x)``.

With the layer integrated out, their posterior is the same all around a ring, of which a sample from
the mode covers an arc. Turning each of its points at random covers the rest.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...program.sites import is_unconstrained
from .integrate import Sample
from .mode import Mode

# In nats: what a reflection may change, at each of so many points.
_ROUNDING, _TRIALS = 0.02, 3
_ASIDE = 0.1


def symmetries(mode: Mode) -> Iterator[Tensor]:
    """Each is a matrix of places in theta, whose columns can all be reflected in any one plane."""
    joint, is_loading = mode.model.joint, mode.moving_design()[1]
    for name, part in joint.latents.slices.items():
        if is_loading[part].all() and is_unconstrained(joint.program.run.sites[name]):
            index = torch.arange(part.start, part.stop).view(joint.latents.templates[name].shape)
            axes = [index.movedim(k, 0).reshape(n, -1) for k, n in enumerate(index.shape) if n > 1]
            for own in (*axes, index.view(1, -1)):
                if all(_is_mirrored(mode, own) for _ in range(_TRIALS)):
                    yield own


def turned(mode: Mode, sample: Sample) -> Sample:
    """The ``sample``'s first entries are the latents."""
    points = sample.points.clone()
    for index in symmetries(mode):
        noise = points.new_empty(len(points), len(index), len(index)).normal_()
        left, _, right = torch.linalg.svd(noise)
        points[:, index] = left @ right @ points[:, index]
    return sample._replace(points=points)


def _is_mirrored(mode: Mode, index: Tensor) -> bool:
    """For one random plane, and off the mode, where the loadings may be zero."""
    thetas, normal = mode.theta.repeat(2, 1), torch.randn(len(index), 1, dtype=torch.float64)
    thetas[:, index] += _ASIDE * torch.randn(index.shape)
    thetas[1, index] -= 2 * normal @ normal.T @ thetas[1, index] / normal.square().sum()
    return bool(mode.objective.values(thetas, mode.here).diff().abs() < _ROUNDING)
