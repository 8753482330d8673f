"""Summaries of draws that come ``(some draws, ...)`` at a time, and are never all held."""

import math
from collections.abc import Iterable
from itertools import chain

import torch
from torch import Tensor
from torch.distributions import Normal

from ..program.replay import Values

_VALUES_IN_CACHE = 2**17
# For Gaussian draws, that is a twentieth of their sd, and so adds next to nothing to it.
_BANDWIDTH, _DRAWS_FOR_A_SPREAD = 0.02, 32
# A noise within this factor of it leaves few gaps, and stays.
_FAR = 3


class _Moments:
    """Sums about the first draw, which is near enough to the mean for no digits to cancel."""

    def __init__(self, first: Tensor) -> None:
        self.dtype = first.dtype if first.is_floating_point() else torch.get_default_dtype()
        self.origin = first.to(torch.float64, copy=True)
        self.total, self.squares = torch.zeros_like(self.origin), torch.zeros_like(self.origin)

    def add(self, values: Tensor) -> None:
        # A large draw fills the cache by itself.
        for part in values.split(max(1, _VALUES_IN_CACHE // max(self.origin.numel(), 1))):
            steps = part.to(torch.float64, copy=True).sub_(self.origin)
            if len(steps) == 1:
                self.total += steps[0]
                self.squares.addcmul_(steps[0], steps[0])
            else:
                self.total += steps.sum(0)
                self.squares += steps.square_().sum(0)

    def result(self, count: int) -> Tensor:
        variance = (self.squares - self.total.square() / count).clamp_min(0) / max(count - 1, 1)
        return torch.stack([self.origin + self.total / count, variance.sqrt()]).to(self.dtype)


def mean_and_sd(blocks: Iterable[Values], count: int) -> Values:
    moments: dict[str, _Moments] = {}
    for block in blocks:
        moments = moments or {name: _Moments(values[0]) for name, values in block.items()}
        for name, one in moments.items():
            one.add(block[name])
    return {name: one.result(count) for name, one in moments.items()}


def log_mean_exp(blocks: Iterable[Values], count: int) -> Values:
    """Of log densities, each stacked with any Gaussian's residuals and scales.

    A noise far below the draws' spread would leave gaps between them, so it is raised to the
    bandwidth of a kernel density estimate.
    """
    parts, first = (block[""] for block in blocks), list[Tensor]()
    while sum(map(len, first)) < min(count, _DRAWS_FOR_A_SPREAD):
        first.append(next(parts))
    total, least = torch.tensor(-math.inf), None
    if first[0].shape[1] > 1 and count >= _DRAWS_FOR_A_SPREAD:
        some = torch.cat([part[:_DRAWS_FOR_A_SPREAD] for part in first])[:_DRAWS_FOR_A_SPREAD]
        _, gaps, scales = some.unbind(1)
        # Unlike an sd, their spacing does not count the distance between modes.
        least = _BANDWIDTH * len(gaps) * gaps.sort(0).values.diff(dim=0).median(0).values
        least = least if (least > _FAR * scales).any() else None
    for part in chain(first, parts):
        values = part[:, 0].double()
        if least is not None:
            _, gaps, scales = part.double().unbind(1)
            wider = Normal(0.0, least.double(), validate_args=False).log_prob(gaps)
            values = wider.where((least > _FAR * scales) & (values != 0), values)
        total = torch.logaddexp(values.logsumexp(0), total.to(values.device))
    return {"": (total - math.log(count)).to(first[0].dtype)}
