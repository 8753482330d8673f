"""The mode of a costly function, by L-BFGS, and its Hessian there by differences of the gradient.

Nocedal and Wright (2006), "Numerical optimization", section 7.2. Once measured, the inverse Hessian
is the method's initial matrix.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ...latent.marginal import Solution
from .solvers import Costed

# In nats: what a further step may promise at a mode.
_SETTLED = 0.01
_WORTH_A_CLIMB, _MOST_CLIMBS = 0.05, 4
_SHORT_CLIMB, _CLEARLY_HIGHER = 15, 1.0
_LONGEST_FIRST_STEP, _MEMORY = 1.0, 40
# As shares of the axes' own curvature.
_LEAST_CURVATURE, _RIDGE = 0.05, 0.01
_UNKNOWN_VARIANCE, _LONGEST_DIFFERENCE = 1e-4, 0.1


@dataclass
class Search:
    """It spares evaluations: it takes any step that gains, and bounds each step's length.

    Only the entries of ``theta`` that ``is_free`` move. The Hessian is measured along the ``axes``,
    and ``measured`` is its inverse. ``losses`` has an entry for each step.
    """

    theta: Tensor
    bar: tqdm
    axes: Sequence[int]
    is_free: Tensor | bool = True
    measured: Tensor | None = None
    losses: list[float] = field(default_factory=list)
    is_settled: bool = False
    # For each lesser mode, its place along the axes, above its covariance.
    rivals: Tensor = field(default_factory=partial(torch.empty, 0, dtype=torch.float64))
    # The initial matrix off those axes, and the steps since with their changes of the gradient.
    _scale: float | None = None
    _pairs: list[tuple[Tensor, Tensor]] = field(default_factory=list)

    @property
    def covariance(self) -> Tensor:
        """Along the axes. It is narrow if no step has said anything of it."""
        units = self.theta.new_zeros(len(self.axes), len(self.theta))
        units[range(len(self.axes)), self.axes] = 1
        is_known = self.measured is not None or self._scale is not None
        return (self._newton(units) if is_known else _UNKNOWN_VARIANCE * units)[:, self.axes]

    @property
    def has_a_network(self) -> bool:
        """Whether too many parameters move for their curvature to be measured."""
        return int((torch.ones_like(self.theta) * self.is_free).sum()) > len(self.axes)

    def posterior_covariance(self, here: Solution) -> Tensor:
        """Where the search has ended on a slope, as at a bound, the density falls that fast."""
        return (
            self.covariance.inverse() + self._gradient(here)[0, self.axes].square().diag()
        ).inverse()

    @property
    def strides(self) -> Tensor:
        """Steps along each axis that are short beside the posterior, but long beside rounding."""
        return (0.3 * self.covariance.inverse().diagonal().rsqrt()).clamp_max(_LONGEST_DIFFERENCE)

    def climb(
        self, objective: Costed, here: Solution, most_steps: int, enough: float | None = None
    ) -> Solution:
        """Until steps stop gaining, or one after the first promises less than is ``enough``."""
        radius, gains, self.is_settled = _LONGEST_FIRST_STEP, [torch.inf] * 2, False
        self.losses.append(-float(here.value))
        enough = objective.error or enough
        for _ in range(most_steps):
            step = self._newton(gradient := self._gradient(here)[0])
            is_flat = step @ gradient < 2 * _SETTLED and max(gains[-2:]) < 10 * _SETTLED
            is_close = enough and len(gains) > 2 and step @ gradient < 2 * enough
            if is_flat or is_close or not step.any():
                break
            step = step * (radius / step.abs().max()).clamp_max(1)
            if (found := self._backtrack(objective, here, step)) is None:
                break
            there, taken = found
            radius = max(_LONGEST_FIRST_STEP, 2 * float(taken.abs().max()))
            self._update(taken, gradient - self._gradient(there)[0])
            gains.append(float(there.value - here.value))
            self.theta, here = self.theta + taken, there
            self.losses.append(-float(here.value))
            self.bar.set_postfix_str(f"loss={self.losses[-1]:.5g}", refresh=False)
        else:
            return here
        self.is_settled = True
        return here

    def settle(self, objective: Costed, here: Solution, most_steps: int) -> Solution:
        """Climb and measure, until the measured curvature too says that this is the mode.

        After one steep step the estimate is narrow along every axis, and can hide a long slope.
        """
        here = self.climb(objective, here, most_steps)
        for _ in range(_MOST_CLIMBS):
            self.measure(objective, here)
            if not self.is_settled or objective.error or self.promise(here) < _WORTH_A_CLIMB:
                return here
            value, here = here.value, self.climb(objective, here, most_steps)
            if here.value - value < _WORTH_A_CLIMB:
                self._pairs = []
                return here
        self.measure(objective, here)
        return here

    def promise(self, here: Solution) -> float:
        """What a Newton step would gain."""
        return float(self._newton(gradient := self._gradient(here)[0]) @ gradient) / 2

    def move(self, theta: Tensor, covariance: Tensor) -> None:
        """To a mode that another method has found and measured."""
        self.theta, self.measured, self._pairs = theta, covariance, []

    def rescale(self, factor: float) -> None:
        """Multiply the estimate of the inverse Hessian."""
        self._scale = self._scale and factor * self._scale
        self.measured = None if self.measured is None else factor * self.measured
        self._pairs = [(step * factor**0.5, change / factor**0.5) for step, change in self._pairs]

    def measure(self, objective: Costed, here: Solution, *, is_wanted: bool = False) -> None:
        """An objective that drifts is measured only if that ``is_wanted``, and by long steps."""
        if not (axes := list(self.axes)) or (objective.error and not is_wanted):
            return
        curvature, sizes, left = self.covariance.inverse(), self.strides, torch.arange(len(axes))
        sizes = torch.full_like(sizes, _LONGEST_DIFFERENCE) if objective.error else sizes
        # Again, where the estimate's step proves far too short or too long.
        for _ in range(1 if objective.error else 3):
            thetas = self.theta.repeat(len(left), 1)
            thetas[range(len(left)), torch.tensor(axes)[left]] += sizes[left]
            self.bar.update(len(left))
            ends = objective.slopes(thetas, here)[1]
            rows = (self._gradient(here) - ends)[:, axes] / sizes[left, None]
            is_known = rows.isfinite().all(1)
            curvature[left[is_known]] = rows[is_known]
            fitting = (0.3 * curvature.diagonal()[left].abs().rsqrt()).clamp_max(
                _LONGEST_DIFFERENCE
            )
            fitting = fitting.where(is_known, sizes[left] / 30)
            is_off = (fitting / sizes[left]).log2().abs() > 3
            sizes[left], left = fitting, left[is_off]
            if not len(left):
                break
        # On the scale of each axis, so that a vague intercept and a sharp noise are both kept.
        scale = curvature.diagonal().abs().clamp_min(1e-12).rsqrt()
        values, vectors = torch.linalg.eigh(scale[:, None] * (curvature + curvature.T) / 2 * scale)
        if (is_ridge := values.abs() < _RIDGE).any():
            values[is_ridge] = self._along(objective, here, (scale[:, None] * vectors).T[is_ridge])
        values = torch.where(values > _RIDGE**2, values, _LEAST_CURVATURE)
        self.measured, self._pairs = scale[:, None] * (vectors / values @ vectors.T) * scale, []

    def best_of(self, objective: Costed, starts: Tensor, near: Solution | None = None) -> None:
        self.bar.update(len(starts))
        self.theta = starts[objective.values(starts, near).argmax() if len(starts) > 1 else 0]

    def higher_hill(self, objective: Costed, starts: Tensor) -> None:
        """Move to where a short climb from one of these ends, if that beats one from here."""
        thetas, heights = (self.theta, *starts), []
        searches = [Search(theta, self.bar, self.axes, self.is_free) for theta in thetas]
        for search in searches:
            here = objective.at(search.theta, with_gradient=True)
            heights.append(
                search.climb(objective, here, _SHORT_CLIMB).value if here else -torch.inf
            )
        if max(heights) > heights[0] + _CLEARLY_HIGHER:
            self.theta = searches[heights.index(max(heights))].theta

    def _along(self, objective: Costed, here: Solution, steps: Tensor) -> Tensor:
        """The curvature by central differences, since those along the axes fall off a ridge."""
        # Up to the least sd that a ridge has. A rule would hardly stir for a much shorter step.
        lengths = (_LONGEST_DIFFERENCE / steps.abs().amax(1)).clamp_max(_RIDGE**-0.5)
        thetas = self.theta.repeat(2 * len(steps), 1)
        thetas[:, self.axes] += torch.cat([lengths[:, None] * steps, -lengths[:, None] * steps])
        ahead, behind = objective.slopes(thetas, here)[1][:, self.axes].chunk(2)
        return ((behind - ahead) * steps).sum(1) / (2 * lengths)

    def _gradient(self, solution: Solution) -> Tensor:
        assert solution.gradient is not None
        return solution.gradient.where(solution.value.isfinite()[:, None], torch.nan) * self.is_free

    def _newton(self, gradients: Tensor) -> Tensor:
        """The estimate of the inverse Hessian times each, by the two-loop recursion."""
        shares = []
        for step, change in reversed(self._pairs):
            shares.append(share := (gradients @ step)[..., None])
            gradients = gradients - share * change
        result = gradients * (self._scale or 1.0)
        if self.measured is not None:
            result[..., self.axes] = gradients[..., self.axes] @ self.measured
        for (step, change), share in zip(self._pairs, reversed(shares), strict=True):
            result = result + (share - (result @ change)[..., None]) * step
        return result

    def _backtrack(
        self, objective: Costed, here: Solution, step: Tensor
    ) -> tuple[Solution, Tensor] | None:
        while (promised := float(self._gradient(here)[0] @ step)) > max(
            _SETTLED / 10, objective.error
        ):
            self.bar.update()
            there = objective.at(self.theta + step, here, with_gradient=True)
            gain = float(there.value - here.value) if there else -torch.inf
            if there and gain > 1e-4 * promised:
                return there, step
            step = step * min(max(promised / (2 * (promised - gain)), 0.1), 0.5)
        return None

    def _update(self, step: Tensor, change: Tensor) -> None:
        if (product := step @ change) <= 1e-10 * step.norm() * change.norm():
            self.rescale(2.0)  # No curvature yet, so the steps are too short.
            return
        self._scale = self._scale or min(float(step @ step / product), 1.0)
        self._pairs = [
            *self._pairs[1 - _MEMORY :],
            (step / product.sqrt(), change / product.sqrt()),
        ]
