"""What warm-up learns: a step size and a metric, in windows of growing length.

The metric is nutpie's, a diagonal with a correction of low rank (Seyboldt, Carlson and Carpenter,
"Preconditioning Hamiltonian Monte Carlo by minimizing Fisher divergence").
"""

import math
from collections.abc import Sequence

import numpy as np

from .engine import Point, Trajectory, Vector
from .trees import Metric

# As shares of the steps before the last stretch, which tunes the step size alone.
_WINDOW_ENDS = (0.12, 0.25, 0.5, 1.0)
_SHORTEST_WINDOW, _SHORTEST_TO_CORRELATE, _MOST_FOR_AXES = 8, 30, 256
# In multiplications. At this much for each, a chain's draws take about as long as compiling does.
_WORK_OF_A_DRAW, _WORK_OF_A_CALL = 4e7, 2e6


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
def lengths(window: Sequence[Trajectory], work_of_a_step: float) -> tuple[int | None, int]:
    """A depth at which to cut some trajectories short, and the transitions to take for a draw.

    On a sphere, every entry ends on the far side of the posterior. Means then converge fast, but
    spreads and quantiles slowly, and half the length is better. Where instead some entry moves
    slowly, the chain is thinned, as far as that is cheap.
    """
    if len(window) < _SHORTEST_TO_CORRELATE:
        return None, 1
    draws = np.array([trajectory.point.position for trajectory in window])
    draws -= draws.mean(0)
    correlations = np.nan_to_num((draws[1:] * draws[:-1]).sum(0) / np.square(draws).sum(0))
    slowest, steps = correlations.max(), [trajectory.num_steps for trajectory in window]
    depth = int(np.median(steps)).bit_length()
    affordable = _WORK_OF_A_DRAW // (_WORK_OF_A_CALL + work_of_a_step * np.mean(steps))
    every = min(round((1 + slowest) / (1 - slowest)), int(affordable))
    return depth - 1 if slowest < 0 and depth > 2 else None, max(every, 1)


@np.errstate(all="ignore")
def fitted_metric(window: Sequence[Point], last: Metric, exchangeable: Sequence[slice]) -> Metric:
    """The one under which the draws and their gradients have the same spread.

    For a Gaussian that is exact from a few draws. Units that can trade places share one scale and
    have no axes, as what is narrow now will be wide later.
    """
    draws, slopes = np.array([p.position for p in window]), np.array([p.slope for p in window])
    is_own, squares = np.ones(draws.shape[1], bool), np.square(draws).mean(0)
    is_own[np.r_[0:0, *exchangeable]] = False
    draws, slopes = (one - one.mean(0) for one in (draws, slopes))

    def with_axes(scales: Vector) -> Metric:
        metric, own = Metric.diagonal(scales, rank := len(last.gains)), scales[is_own]
        if rank and np.isfinite(draws / scales + slopes * scales).all() and len(own) > 1:
            axes, gains = _balancing_axes(draws[:, is_own] / own, slopes[:, is_own] * own, rank)
            metric.axes[: len(gains), is_own], metric.gains[: len(gains)] = axes, gains
        return metric

    # One stiff direction makes every entry's gradient large, so the scales are fitted without it.
    rough = with_axes(last.scales)
    spread = rough._replace(gains=1 / (1 + rough.gains) - 1).stretched(draws / last.scales).var(0)
    steepness = rough.stretched(slopes * last.scales).var(0)
    for part in exchangeable:
        spread[part] = (squares[part] / last.scales[part] ** 2).mean()
        steepness[part] = steepness[part].mean()
    scales = last.scales * (spread / steepness) ** 0.25
    return with_axes(np.where(np.isfinite(scales) & (scales > 0), scales, last.scales))


def _balancing_axes(draws: Vector, slopes: Vector, rank: int) -> tuple[Vector, Vector]:
    """The root of the ``C`` with ``C @ cov(slopes) @ C = cov(draws)``, where it is least like I."""
    draws, slopes = draws[-_MOST_FOR_AXES:], slopes[-_MOST_FOR_AXES:]
    count, size = draws.shape
    span = np.linalg.qr(np.concatenate([draws, slopes]).T)[0]
    # A short window has not seen every direction, and those are left as they are.
    shrinkage = (1e-5 + 0.01 * min(size / count, 1) ** 3) * np.eye(span.shape[1])
    spread, steepness = (np.cov((one @ span).T) + shrinkage for one in (draws, slopes))
    half, inverse = _power(steepness, 0.5), _power(steepness, -0.5)
    values, vectors = np.linalg.eigh(inverse @ _power(half @ spread @ half, 0.5) @ inverse)
    logs = np.log(values.clip(1e-12 * values.max()))
    chosen = np.argsort(-abs(logs))[:rank]
    # With few draws for its entries, a factor under two is as likely to be noise.
    chosen = chosen[abs(logs[chosen]) > np.log(2) * (size > count / 2)]
    return (span @ vectors[:, chosen]).T, np.expm1(logs[chosen] / 2)


def _power(matrix: Vector, exponent: float) -> Vector:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * values.clip(1e-12 * values.max()) ** exponent @ vectors.T
