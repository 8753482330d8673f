"""Summaries of draws that come ``(some draws, ...)`` at a time, and are never all held."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ..program.replay import Values

_VALUES_IN_CACHE = 2**17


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
    total = torch.tensor(-math.inf)
    for block in blocks:
        ((name, values),) = block.items()
        total = torch.logaddexp(values.double().logsumexp(0), total.to(values.device))
    return {name: (total - math.log(count)).to(values.dtype)}
