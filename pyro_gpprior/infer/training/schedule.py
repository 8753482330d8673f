"""When SVI slows down and when it stops."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...io.checkpoint import MOST_STEPS

_CHECKS = 40
_SHORTEST_WINDOW = 25


@dataclass
class Schedule:
    """One cosine decay of the learning rate, from ``peak`` at ``start`` to zero at ``end``."""

    end: int
    # Whether another, longer decay may follow if the fit has not settled.
    may_extend: bool
    start: int = 0
    peak: float = 1.0
    is_stopping: bool = False

    def rate(self, step: int) -> float:
        done = (step - self.start) / (self.end - self.start)
        return self.peak * (1 + math.cos(math.pi * done)) / 2

    def is_near_end(self, step: int) -> bool:
        return step >= self.end - min((self.end - self.start) // 4, 500)

    def is_check_due(self, step: int) -> bool:
        return step == self.end or step % max(self.end // _CHECKS, 1) == 0

    def extend(self) -> bool:
        if not self.may_extend or self.end >= MOST_STEPS:
            return False
        self.start, self.end = self.end, min(3 * self.end, MOST_STEPS)
        return True

    def stop_early(self, step: int, *, cool_down: bool) -> None:
        """A fit that stops at a high learning rate keeps its noise, so decay quickly first."""
        self.peak, self.start = self.rate(step), step
        self.end = min(self.end, step + step // 4) if cool_down else step
        self.may_extend, self.is_stopping = False, True


@dataclass
class Drift:
    """Finds parameters whose gradient still points one way through the last steps."""

    steps: int = 0
    # For each parameter: its first value, and the sums of its gradients and of their squares.
    totals: dict[str, Tensor] = field(default_factory=dict)

    @torch.no_grad()
    def add(self, leaves: Mapping[str, Tensor]) -> None:
        self.steps += 1
        for name, leaf in leaves.items():
            if leaf.grad is None:
                continue
            if name not in self.totals:
                self.totals[name] = torch.stack([leaf, 0 * leaf, 0 * leaf])
            self.totals[name] = self.totals[name].to(leaf.device)
            _, total, squares = self.totals[name]
            total.add_(leaf.grad)
            squares.addcmul_(leaf.grad, leaf.grad)

    @torch.no_grad()
    def unsettled(self, leaves: Mapping[str, Tensor]) -> str | None:
        """The name of one that does."""
        if self.steps < _SHORTEST_WINDOW:
            return None
        # Noise alone stays under five standard errors, and a gain under a tenth of a nat is moot.
        threshold = max(5.0, 0.5 * math.sqrt(self.steps))
        for name, totals in self.totals.items():
            start, total, squares = totals.to(leaves[name].device)
            gain = total / self.steps * (start - leaves[name])
            if ((total.abs() > threshold * squares.sqrt()) & (gain > 0.1)).any():
                return name
        return None
