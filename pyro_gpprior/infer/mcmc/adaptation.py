"""What warm-up learns: a step size and a metric, in windows of growing length."""

import math
from collections.abc import Sequence

import numpy as np

from .engine import Metric, Point, Trajectory, Vector

# As shares of the steps before the last stretch, which tunes the step size alone.
_WINDOW_ENDS = (0.12, 0.25, 0.5, 1.0)
_SHORTEST_WINDOW, _SHORTEST_TO_CORRELATE = 8, 30


def window_ends(warmup_steps: int) -> list[int]:
    """The numbers of steps after which the metric changes."""
    adapted = warmup_steps - min(warmup_steps // 2, max(warmup_steps // 5, 40))
    ends = [0]
    for end in (round(share * adapted) for share in _WINDOW_ENDS):
        if end - ends[-1] >= _SHORTEST_WINDOW:
            ends.append(end)
    return ends[1:]


class StepSizeSearch:
    """A stochastic search whose gain falls as the error changes sign.

    Dual averaging swings so widely in a short window that it wastes long trajectories on tiny
    steps, and ends on a step well below the one that the target acceptance allows.
    """

    def __init__(self, step_size: float) -> None:
        self.log_step = self.average = math.log(step_size)
        self.last_shortfall, self.crossings, self.count = 0.0, 0, 0

    def update(self, shortfall: float) -> None:
        """``shortfall`` is the target acceptance less the last draw's."""
        self.crossings += shortfall * self.last_shortfall < 0
        self.last_shortfall, self.count = shortfall, self.count + 1
        self.log_step -= 2 * shortfall / (1 + self.crossings) ** 0.5
        self.average += (self.log_step - self.average) * self.count**-0.6


@np.errstate(all="ignore")
def overshooting_depth(window: Sequence[Trajectory], num_dense: int) -> int | None:
    """The usual depth, if its trajectories end on the far side of the posterior.

    On a sphere they do. Means then converge fast, but spreads and quantiles slowly, and half the
    length is better.
    """
    if len(window) < _SHORTEST_TO_CORRELATE:
        return None
    draws = np.array([trajectory.point.position for trajectory in window])
    draws -= draws.mean(0)
    correlations = (draws[1:] * draws[:-1]).sum(0) / np.square(draws).sum(0)
    depth = int(np.median([trajectory.num_steps.bit_length() for trajectory in window]))
    overshoots = np.median(correlations) < -0.1 and (correlations[:num_dense] < 0.25).all()
    return depth if overshoots and depth > 2 else None


def diagonal_metric(scales: Vector, num_dense: int) -> Metric:
    return Metric(np.diag(scales[:num_dense]), scales[num_dense:])


@np.errstate(all="ignore")
def fitted_metric(window: Sequence[Point], last: Metric, exchangeable: Sequence[slice]) -> Metric:
    """The one under which the draws and their gradients have the same spread.

    For a Gaussian that is exact from a few draws. Units that can trade places share one value, as
    what is narrow now will be wide later.
    """
    draws, slopes = np.array([p.position for p in window]), np.array([p.slope for p in window])
    spread, steepness = draws.var(0), slopes.var(0)
    for part in exchangeable:
        spread[part], steepness[part] = np.square(draws[:, part]).mean(), steepness[part].mean()
    scales, size = (spread / steepness) ** 0.25, len(last.dense)
    scales = np.where(np.isfinite(scales) & (scales > 0), scales, last.scales)
    if size < 2:
        return diagonal_metric(scales, size)
    own = scales[:size]
    root = _balancing_root(draws[:, :size] / own, slopes[:, :size] * own)
    return Metric(own[:, None] * root, scales[size:])


def _balancing_root(draws: Vector, slopes: Vector) -> Vector:
    """The root of the ``C`` with ``C @ cov(slopes) @ C = cov(draws)``."""
    (count, size), identity = draws.shape, np.eye(draws.shape[1])
    # A short window has not seen every direction, and those are left as they are.
    shrinkage = 1e-5 + (size / count) ** 3
    spread, steepness = (np.cov(one.T) + shrinkage * identity for one in (draws, slopes))
    if not np.isfinite(spread + steepness).all():
        return identity
    half, inverse = _power(steepness, 0.5), _power(steepness, -0.5)
    return _power(inverse @ _power(half @ spread @ half, 0.5) @ inverse, 0.5)


def _power(matrix: Vector, exponent: float) -> Vector:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * values.clip(1e-12 * values.max()) ** exponent @ vectors.T
