"""Values that lie so far from the others that they flatten a column, or the targets."""

import math
import re
from dataclasses import dataclass

import numpy as np

# Stray values flatten a column if they make it this many times as wide. A few make no tail.
_FLATTENED, FEW_STRAYS = 3.0, 4
# So many distinct values show a density, or a tail.
ENOUGH_VALUES = 20
_LEAST_CHANCE = 1e-3


@dataclass(frozen=True)
class Closed:
    """A warp that closes the voids in a column, and keeps the distances within its clusters.

    Of the distinct ``values``, the ``strays`` are in no cluster, as a -9999 for "unknown" is.
    """

    knots: np.ndarray
    places: np.ndarray
    values: np.ndarray
    strays: np.ndarray
    # Whether the clusters thin out into many strays, as into a tail, with no clear edge.
    thins_out: bool

    @classmethod
    def of(cls, known: np.ndarray) -> "Closed | None":
        """``None`` unless the voids flatten it. A value counts once, however often it comes."""
        steps = np.diff(values := np.unique(known))
        # Rounding errors are no steps.
        is_step = (steps > 1e-14 * abs(values[1:])) | (steps == steps.max())
        usual = np.quantile(steps[is_step], 0.5, method="lower")
        # The values that are not stray may be as few as the closest quarter.
        apart = values[np.r_[True, is_step]]
        if len(apart) > (count := max(len(apart) // 4, ENOUGH_VALUES)):
            usual = min(usual, _FLATTENED * (apart[count:] - apart[:-count]).min() / count)
        is_void = steps > usual * max(len(steps) / 4, 4)
        sizes = np.bincount(runs := np.r_[0, is_void.cumsum()])
        strays = sizes[runs] < max(sizes.max() / 4, 2)
        is_void |= strays[1:]
        span = steps[~is_void].sum()
        closed = np.where(is_void, span / max(is_void.sum(), 1), steps).clip(0, steps)
        if _FLATTENED * closed.sum() >= steps.sum():
            return None
        # A new value a little beyond its neighbours keeps its distance too.
        starts, ends, half = values[:-1][is_void], values[1:][is_void], closed[is_void] / 2
        places = np.r_[0, closed.cumsum()]
        knots = np.r_[values, starts + half, ends - half]
        places = np.r_[places, np.tile(places[:-1][is_void] + half, 2)]
        thins_out = strays.sum() > FEW_STRAYS and steps[np.diff(strays)].min() < span
        return cls(np.sort(knots), np.sort(places), values, strays, thins_out)

    def __call__(self, values: np.ndarray) -> np.ndarray:
        inside = values.clip(self.knots[0], self.knots[-1])
        return np.interp(inside, self.knots, self.places) + (values - inside)

    def is_stray(self, values: np.ndarray) -> np.ndarray:
        """As the nearest known value is."""
        return np.interp(values, self.values, self.strays) > 0.5


def refuse_codes(y: np.ndarray) -> None:
    """Refuses a round number that flattens the other targets, unless their tail explains it."""
    for side in (1, -1):
        values, counts = np.unique(side * y, return_counts=True)
        if len(values) < ENOUGH_VALUES and counts[-1] > len(y) / len(values) / 2:
            continue  # It is one of a few levels, as prices have.
        code, most = side * values[-1], min(FEW_STRAYS, len(values) - 2)
        chance = min((_chance_of(values, counts, n + 1) for n in range(most)), default=1)
        if chance < 1 and chance * _chance_of_digits(code) < _LEAST_CHANCE:
            raise ValueError(
                f"y holds {code:g}, far from its other values, which looks like a code for a "
                "missing target. Drop or mask those rows. If it is a real outlier, use "
                "likelihood='student'."
            )


def _chance_of(values: np.ndarray, counts: np.ndarray, count: int) -> float:
    """That the last ``count`` distinct values would be so far out and so round, if measured."""
    others, codes = values[:-count], values[-count:]
    span = others[-1] - others[min(len(others) // 3, FEW_STRAYS)]  # That end may have codes too.
    is_far = codes[0] - others[-1] > max((_FLATTENED - 1) * span, np.ptp(others) / 2)
    if not (is_far and codes.all() and _is_round(codes).all()):
        return 1.0
    size = min(len(others) // 2, ENOUGH_VALUES)
    tail, origin = slice(-count - size, -count), others[len(others) // 3]
    logs = np.log(values[tail.start - 1 :] - origin + np.median(np.diff(others)))
    # In a power law's tail, a step in logs times the rows beyond it is exponential, and Hill's
    # estimate gives its mean. Where few values leave that vague, it is at most a Cauchy's.
    step, mean = logs[size + 1] - logs[size], logs[1 : size + 1].mean() - logs[0]
    beyond = max(counts[-count:].max() / counts[tail].mean(), 1)
    far = min((1 + beyond * step / mean / size) ** -size, math.exp(-step / max(mean, 1)))
    return float(far * (_is_round(values[tail]).sum() + 1) / (size + 1))


def _chance_of_digits(value: float) -> float:
    """That a measurement would fill its digits or bits, as 999 and -32768 do, by Benford's law."""
    if math.frexp(abs(value) + (value > 0))[0] == 0.5:
        return min(3 / abs(value), 1)
    nines = len(re.sub("[^9].*", "", f"{abs(value):e}".replace(".", "")))
    return -math.log10(1 - 10**-nines) if nines else 1


def _is_round(values: np.ndarray) -> np.ndarray:
    """Whether each has two decimals at most, in float64 or in float32."""
    with np.errstate(over="ignore"):
        short = values.round(2)
        return (values == short) | (values == short.astype(np.float32)) | (values % 1 == 0)
