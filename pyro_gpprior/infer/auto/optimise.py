"""The mode of a costly function of a few values, and its curvature there."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .evidence import Evidence, Fitted

# In nats: what a further step may promise at a mode.
_SETTLED = 0.01
_WORTH_A_CLIMB, _MOST_CLIMBS = 0.05, 4
_SHORT_CLIMB, _CLEARLY_HIGHER = 15, 1.0
_LONGEST_FIRST_STEP = 1.0
_LEAST_CURVATURE = 0.05
_UNKNOWN_VARIANCE, _LONGEST_DIFFERENCE = 1e-4, 0.1


@dataclass
class Search:
    """BFGS that spares evaluations: it takes any step that gains, and bounds each step's length.

    ``covariance`` is its estimate of the inverse curvature. ``losses`` has an entry for each step.
    """

    theta: Tensor
    bar: tqdm
    covariance: Tensor | None = None
    losses: list[float] = field(default_factory=list)
    is_settled: bool = False

    @property
    def spread(self) -> Tensor:
        """The covariance, or a narrow one if no step has said anything of it."""
        narrow = _UNKNOWN_VARIANCE * torch.eye(len(self.theta), dtype=torch.float64)
        return narrow if self.covariance is None else self.covariance

    @property
    def strides(self) -> Tensor:
        """Steps along each axis that are short beside the posterior, but long beside rounding."""
        return (0.3 * self.spread.inverse().diagonal().rsqrt()).clamp_max(_LONGEST_DIFFERENCE)

    def climb(self, evidence: Evidence, here: Fitted, most_steps: int) -> Fitted:
        reach, identity = _LONGEST_FIRST_STEP, torch.eye(len(self.theta), dtype=torch.float64)
        self.is_settled, gains = False, [torch.inf] * 2
        self.losses.append(-here.value)
        for _ in range(most_steps):
            evidence.keep(here)
            step = (identity if self.covariance is None else self.covariance) @ here.gradient
            if step @ here.gradient < 2 * _SETTLED and max(gains[-2:]) < 10 * _SETTLED:
                break
            if not step.any():
                break
            step = step * (reach / step.abs().max()).clamp_max(1)
            if (found := self._backtrack(evidence, here, step)) is None:
                break
            there, taken = found
            reach = max(_LONGEST_FIRST_STEP, 2 * float(taken.abs().max()))
            self._update(taken, here.gradient - there.gradient, identity)
            gains.append(there.value - here.value)
            self.theta, here = self.theta + taken, there
            self.losses.append(-here.value)
            self.bar.set_postfix_str(f"loss={-here.value:.5g}", refresh=False)
        else:
            return here
        self.is_settled = True
        return here

    def settle(self, evidence: Evidence, here: Fitted, most_steps: int) -> Fitted:
        """Climb and measure, until the measured curvature too says that this is the mode.

        After one steep step the estimate is narrow along every axis, and can hide a long slope.
        """
        axes, here = range(len(self.theta)), self.climb(evidence, here, most_steps)
        for _ in range(_MOST_CLIMBS):
            measured, value = self.measure(evidence, here, axes), here.value
            if not self.is_settled or here.gradient @ measured @ here.gradient < 2 * _WORTH_A_CLIMB:
                return here
            here = self.climb(evidence, here, most_steps)
            if here.value - value < _WORTH_A_CLIMB:
                self.covariance = measured
                return here
        self.measure(evidence, here, axes)
        return here

    def measure(self, evidence: Evidence, here: Fitted, columns: Collection[int]) -> Tensor:
        """Replace the estimate's curvature along some axes by differences of the gradient."""
        evidence.keep(here)
        identity = torch.eye(len(self.theta), dtype=torch.float64)
        curvature = identity.clone() if self.covariance is None else self.covariance.inverse()
        measured: dict[int, Tensor] = {}
        strides = self.strides
        for column in columns:
            size = strides[column]
            for _ in range(3):  # Again, if the estimate's step proves far too short or too long.
                self.bar.update()
                if (there := evidence(self.theta + size * identity[column])) is None:
                    size = size / 30
                    continue
                measured[column] = (here.gradient - there.gradient) / size
                fitting = (0.3 * measured[column][column].abs().rsqrt()).clamp_max(
                    _LONGEST_DIFFERENCE
                )
                if 1 / 8 < fitting / size < 8:
                    break
                size = fitting
        for column, values in measured.items():
            curvature[column] = curvature[:, column] = values
        for column, values in measured.items():
            for other in measured:
                curvature[column, other] = (values[other] + measured[other][column]) / 2
        # On the scale of each axis, so that a vague intercept and a sharp noise are both kept.
        scale = curvature.diagonal().abs().clamp_min(1e-12).rsqrt()
        values, vectors = torch.linalg.eigh(scale[:, None] * curvature * scale)
        values = torch.where(values > 1e-3, values, _LEAST_CURVATURE)
        self.covariance = scale[:, None] * (vectors / values @ vectors.T) * scale
        return self.covariance

    def best_of(self, evidence: Evidence, starts: Sequence[Tensor]) -> Fitted | None:
        values = []
        for start in starts:
            self.bar.update()
            there = evidence(start, with_gradient=False)
            values.append(there.value if there else -torch.inf)
        self.theta = starts[values.index(max(values))]
        return evidence(self.theta)

    def higher_hill(self, evidence: Evidence, starts: Sequence[Tensor]) -> Fitted | None:
        """Move to where a short climb from one of these ends, if that beats one from here."""
        searches, heights = [Search(start, self.bar) for start in (self.theta, *starts)], []
        for search in searches:
            here = evidence(search.theta)
            heights.append(search.climb(evidence, here, _SHORT_CLIMB).value if here else -torch.inf)
        if max(heights) > heights[0] + _CLEARLY_HIGHER:
            self.theta = searches[heights.index(max(heights))].theta
        return evidence(self.theta)

    def _backtrack(
        self, evidence: Evidence, here: Fitted, step: Tensor
    ) -> tuple[Fitted, Tensor] | None:
        while (promised := float(step @ here.gradient)) > _SETTLED / 10:
            self.bar.update()
            there = evidence(self.theta + step)
            if there and there.value > here.value + 1e-4 * promised:
                return there, step
            shortfall = promised + here.value - there.value if there else torch.inf
            step = step * min(max(promised / (2 * shortfall), 0.1), 0.5)
        return None

    def _update(self, step: Tensor, change: Tensor, identity: Tensor) -> None:
        if (product := step @ change) <= 1e-10 * step.norm() * change.norm():
            if self.covariance is not None:  # No curvature yet, so the steps are too short.
                self.covariance = 2 * self.covariance
            return
        if self.covariance is None:
            self.covariance = identity * (step @ step / product).clamp_max(1)
        turn = identity - torch.outer(step, change) / product
        self.covariance = turn @ self.covariance @ turn.T + torch.outer(step, step) / product
