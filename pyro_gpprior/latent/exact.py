r"""The exact GP on more rows than a cell has, to finish what neighbours or cells have begun.

With one channel, each row observes its predictor with a precision :math:`W`. Scaled by
:math:`W^{1/2}`, the targets have the covariance :math:`B = I + W^{1/2} K W^{1/2}`. The kernel is
only ever made a tile at a time.

The curvature is the average information (Gilmour, Thompson and Cullis 1995, "Average information
REML"), and the trace in the gradient is by random probes (Hutchinson 1989).
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..gaussian.panels import Panels
from . import rules
from .kernels import Kernels
from .model import LatentModel, Point

_PANEL, _TILE = 512, 2**19
# The gradient is then off by a sixteenth of what one sd of theta changes it.
_PROBES = 256
# Of a row's variance over its noise's. Beyond it, the factor loses too many digits.
MOST_SIGNAL = 1e9


class Scored(NamedTuple):
    """Theta's log density. Along some steps: its gradient, and the likelihood's curvature."""

    value: Tensor
    gradient: Tensor
    information: Tensor


@torch.no_grad()
def factored(model: LatentModel, point: Point, scale: Tensor) -> Panels:
    """That of :math:`B`, for one theta and each row's root of its precision."""
    covariance = Kernels(model, model.joint.wide, []).between(point)

    def panel(rows: Tensor) -> Tensor:
        found = scale.new_empty(len(rows), end := int(rows[-1]) + 1)
        for others in torch.arange(end, device=rows.device).split(_PANEL):
            tile = covariance(rows, others)[0] * scale[rows, None]
            found[:, int(others[0]) :][:, : len(others)] = tile.mul_(scale[others])
        found.diagonal(end - len(rows)).add_(1)
        return found

    return Panels(map(panel, torch.arange(len(scale), device=scale.device).split(_PANEL)))


@torch.no_grad()
def scored(model: LatentModel, theta: Tensor, steps: Tensor) -> Scored | None:
    """For Gaussian rows and short ``steps``, ``(count, theta)``. ``None`` where it has no value."""
    point = model.at(torch.cat([theta[None], theta + steps]))
    pseudo = rules.conjugate(model, point)[0]
    precision, slope = pseudo.precision[..., 0, 0], pseudo.gradient(point.offset)[..., 0]
    if not ((is_seen := precision > 0) | (slope == 0)).all() or (precision < 0).any():
        return None
    # All in the units of the first theta, where a masked row is a standard normal at zero.
    scale, noises = precision[0].sqrt(), (precision[0] / precision).where(is_seen, 1)
    targets = (scale * slope / precision).where(is_seen, 0)
    rest = model.log_likelihoods(point, point.offset[:, None]).sum((1, 2))
    rest += point.log_prior + point.log_rest + (targets**2 / noises + noises.log()).sum(1) / 2
    factor = factored(model, model.at(theta[None]), scale)
    if not factor.half_log_det < len(scale) * torch.tensor(MOST_SIGNAL).log() / 2:
        return None
    dual = factor.deviations(white := factor.whitened(targets[0, :, None]))[:, 0]
    signs = torch.randint(2, (len(scale), _PROBES), generator=torch.Generator().manual_seed(0))
    probes = factor.deviations((2 * signs - 1).to(scale)) / _PROBES**0.5
    pulls, traces = (noises[1:] - 1) * dual, (noises[1:] - 1) @ probes.square().sum(1)
    probes, scaled = probes * scale[:, None], dual * scale
    for rows, others, changes in _changes(model, point):
        pulls[:, rows] += scale[rows] * (changes @ scaled[others])
        if is_apart := rows is not others:
            pulls[:, others] += scale[others] * (scaled[rows] @ changes)
        traces += (1 + is_apart) * changes.flatten(1) @ (probes[rows] @ probes[others].T).flatten()
    moves = targets[1:] - targets[0]
    gradient = rest[1:] - rest[0] + (pulls / 2 - moves) @ dual - traces / 2
    parts = (factor.whitened(one.T) for one in (pulls / 2**0.5, moves))
    value = rest[0] - white.square().sum() / 2 - factor.half_log_det
    return Scored(value.cpu(), gradient.cpu(), torch.add(*(v.T @ v for v in parts)).cpu())


def _changes(model: LatentModel, point: Point) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The tiles up to the diagonal of the kernel, less that at the first theta."""
    covariance, count = Kernels(model, model.joint.wide, []).between(point), len(point.theta)
    every = torch.arange(model.shape[0], device=point.offset.device)
    parts = every.split(int((_TILE / count) ** 0.5))
    for index, rows in enumerate(parts):
        for others in parts[: index + 1]:
            if len(tiles := covariance(rows, others)) == 1:
                return
            yield rows, others, tiles[1:] - tiles[0]
