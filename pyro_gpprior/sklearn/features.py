"""From a table's numbers to a layer's inputs, each of which varies by about one."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.stats import kurtosis

from .._util.warnings import InputWarning, warn
from .columns import ABSENT, CATEGORIES, DATES, Column

VALUE, TREND, GAP = "value", "trend", "missing"

_SEASONS = {"time of year": 365.2425, "time of week": 7.0, "time of day": 1.0}
# An exponential's excess kurtosis is 6.
_HEAVY_TAILS, _FEWEST_TO_WARP = 10.0, 20
# A column's levels times the rows, and the bounds on those levels.
_MOST_INDICATORS, _FEW_LEVELS, _MOST_LEVELS = 2**24, 32, 1024
# Nothing is correlated this far out, and squares still have digits to spare.
_FARTHEST = 1e4
_STAND_INS = 16
# Stray values flatten a column if they make it this many times as wide. A few make no tail.
_FLATTENED, _FEW_STRAYS = 3.0, 4


@dataclass(frozen=True)
class Feature:
    """``size`` inputs that one column gives, and that share a lengthscale."""

    column: int
    role: str
    inputs: Callable[[np.ndarray], np.ndarray]
    size: int = 1
    # The unit of a plain value, in the column's own.
    unit: float = 1.0


@dataclass(frozen=True)
class Encoding:
    """``stand_ins`` holds some typical values of each column that had no gaps, and else NaN."""

    features: Sequence[Feature]
    stand_ins: np.ndarray

    @classmethod
    def of(cls, columns: Sequence[Column], table: np.ndarray, *, is_plain: bool) -> "Encoding":
        """If it ``is_plain``, the first inputs are one a column, as a user's kernel expects."""
        features, stand_ins = list[Feature](), np.full((_STAND_INS, len(columns)), np.nan)
        leading = [Feature(index, VALUE, np.zeros_like) for index in range(len(columns))]
        shares, random = (np.arange(_STAND_INS) + 0.5) / _STAND_INS, np.random.default_rng(0)
        for index, (column, values) in enumerate(zip(columns, table.T, strict=True)):
            if column.kind == CATEGORIES:
                features += _of_categories(index, column, values.astype(int))
                continue
            known = values[~np.isnan(values)]
            if 0 < len(known) < len(values):
                features.append(Feature(index, GAP, np.isnan))
            if len(np.unique(known)) < 2:
                continue
            if len(known) == len(values):
                typical = np.quantile(known, shares, method="inverted_cdf")
                stand_ins[:, index] = random.permutation(typical)
            if is_plain:
                leading[index] = _unwarped(index, known)
            else:
                features += _of_numbers(index, column, known)
        return cls(leading + features if is_plain else features or leading[:1], stand_ins)

    @property
    def owners(self) -> np.ndarray:
        """Each input's feature."""
        return np.repeat(np.arange(len(self.features)), [one.size for one in self.features])

    def inputs_of(self, role: str) -> list[int]:
        return [i for i, owner in enumerate(self.owners) if self.features[owner].role == role]

    def __call__(self, table: np.ndarray) -> np.ndarray:
        """A gap is at its column's centre."""
        with np.errstate(over="ignore"):
            inputs = np.column_stack([one.inputs(table[:, one.column]) for one in self.features])
        return np.nan_to_num(inputs.astype(float)).clip(-_FARTHEST, _FARTHEST)

    def completed(self, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Several rows for each that has a gap where the fit had none, and whose each row is."""
        is_new = (np.isnan(table) & ~np.isnan(self.stand_ins[0])).any(1)
        filled = np.where(np.isnan(rows := table[is_new, None]), self.stand_ins, rows)
        origins = np.r_[np.flatnonzero(~is_new), np.flatnonzero(is_new).repeat(_STAND_INS)]
        return np.vstack([table[~is_new], filled.reshape(-1, table.shape[1])]), origins


def centre_and_unit(values: np.ndarray) -> tuple[float, float]:
    """The mean and the sd, without overflow. Of two values, the rarer is no outlier."""
    low, span = values.min(), np.ptp(values)
    shares = (values - low) / (span or 1)
    is_binary = np.isin(shares, (0, 1)).all()
    return float(low + span * shares.mean()), float(span * (0.5 if is_binary else shares.std()))


@dataclass(frozen=True)
class _Closed:
    """A warp that closes the voids around a column's stray values, and keeps all other distances.

    ``codes`` are the values that repeat with a void on each side, as a -9999 for "unknown" does.
    """

    knots: np.ndarray
    places: np.ndarray
    voids: int
    codes: np.ndarray

    @classmethod
    def of(cls, known: np.ndarray, share: float = 1.0) -> "_Closed | None":
        """``None`` unless they flatten the column. A value counts once, however often it comes.

        The values that are not stray may be as few as the closest ``share`` of all.
        """
        values, counts = np.unique(known, return_counts=True)
        steps = np.diff(values)
        # What they would span if all were as close as is usual. Rounding errors are no steps.
        is_step = (steps > 1e-14 * abs(values[1:])) | (steps == steps.max())
        usual = np.quantile(steps[is_step], 0.5, method="lower")
        apart = values[np.r_[True, is_step]]
        if len(apart) > (count := max(int(share * len(apart)), _FEWEST_TO_WARP)):
            usual = min(usual, _FLATTENED * (apart[count:] - apart[:-count]).min() / count)
        is_void = steps > usual * max(len(steps) / 4, 4)
        closed = np.where(is_void, usual * len(steps) / max(is_void.sum(), 1), steps).clip(0, steps)
        if _FLATTENED * closed.sum() >= steps.sum():
            return None
        # A new value a little beyond its neighbours keeps its distance too.
        starts, ends, half = values[:-1][is_void], values[1:][is_void], closed[is_void] / 2
        places = np.r_[0, closed.cumsum()]
        knots = np.r_[values, starts + half, ends - half]
        places = np.r_[places, np.tile(places[:-1][is_void] + half, 2)]
        is_code = np.r_[True, is_void] & np.r_[is_void, True] & (counts > 1)
        return cls(np.sort(knots), np.sort(places), is_void.sum(), values[is_code])

    def __call__(self, values: np.ndarray) -> np.ndarray:
        inside = values.clip(self.knots[0], self.knots[-1])
        return np.interp(inside, self.knots, self.places) + (values - inside)

    def is_code(self, values: np.ndarray) -> np.ndarray:
        return np.isin(values, self.codes)


def refuse_codes(y: np.ndarray) -> None:
    """A stray target such as -999 would flatten all the others. Other outliers may be real."""
    ends = (float(y.min()), float(y.max()))
    codes = [end for end in ends if re.fullmatch(r"-99+(\.9+)?|999+", f"{end:.15g}")]
    others = y[~np.isin(y, codes)]
    if len(others) and 0 < _FLATTENED * np.ptp(others) < np.ptp(y):
        code = max(codes, key=abs)
        raise ValueError(
            f"y holds {code:g}, far from its other values, which looks like a code for a missing "
            "target. Drop or mask those rows. If it is a real outlier, use likelihood='student'."
        )


def _of_numbers(index: int, column: Column, known: np.ndarray) -> Iterator[Feature]:
    """A warp comes beside the plain value, since only the fit can tell which is the smoother."""
    yield (plain := _standardised(index, TREND if column.kind == DATES else VALUE, known))
    closed = _Closed.of(known, share=1 / 4)
    has_tail = column.kind != DATES and len(np.unique(known)) >= _FEWEST_TO_WARP
    has_tail &= not closed or closed.voids > _FEW_STRAYS
    if has_tail and kurtosis(plain.inputs(known)) > _HEAVY_TAILS:
        yield _warped(index, known)
    elif closed:
        yield _standardised(index, plain.role, known, closed)
        if len(closed.codes):
            yield Feature(index, GAP, closed.is_code)
    for name, period in _SEASONS.items() if column.kind == DATES else ():
        season = Feature(index, name, partial(_season, column, period), size=2)
        if np.ptp(known) > period and np.ptp(season.inputs(known), axis=0).max() > 0.1:
            yield season


def _unwarped(index: int, known: np.ndarray) -> Feature:
    """For a kernel that may have a period. Stray values set neither the centre nor the unit."""
    if not (closed := _Closed.of(known)):
        return _standardised(index, VALUE, known)
    centre, unit = (
        np.quantile(np.unique(known), 0.5, method="lower"),
        centre_and_unit(closed(known))[1],
    )
    return Feature(index, VALUE, partial(_scaled, np.asarray, centre, unit), unit=unit)


def _of_categories(index: int, column: Column, codes: np.ndarray) -> Iterator[Feature]:
    levels, counts = np.unique(codes, return_counts=True)
    if column.is_ordered and len(np.unique(known := codes[codes != ABSENT])) > 2:
        yield _standardised(index, "rank", known, _ranks)
    elif (counts[levels != ABSENT] == 1).all() and len(levels) > _FEW_LEVELS:
        warn(
            f"Column {column.name!r} has another category in each row, so it is ignored. Drop it, "
            "or convert it if it holds numbers or dates.",
            InputWarning,
        )
        return
    most = min(max(_MOST_INDICATORS // len(codes), _FEW_LEVELS), _MOST_LEVELS)
    # The rarest share an indicator. The last is for new levels, as far from each as any other is.
    slots = np.full(len(column.levels) + 2, last := min(len(levels), most))
    slots[levels[np.argsort(-counts, kind="stable")]] = np.arange(len(levels)).clip(max=most - 1)
    yield Feature(index, "category", partial(_indicators, slots), size=last + 1)


def _standardised(
    index: int, role: str, known: np.ndarray, warp: Callable[..., np.ndarray] = np.asarray
) -> Feature:
    centre, unit = centre_and_unit(warp(known))
    return Feature(index, role, partial(_scaled, warp, centre, unit), unit=unit)


def _warped(index: int, known: np.ndarray) -> Feature:
    """Logarithmic along the long tails, but for the tenth of the values where they begin."""
    low, middle, high = np.quantile(known, [0, 0.5, 1])
    share = (middle - low) / (high - low)
    origin = low if share < 1 / 4 else high if share > 3 / 4 else middle
    width = np.quantile(abs(known[known != origin] - origin), 0.1)
    return _standardised(index, "logarithm", known, partial(_arcsinh, origin, width))


def _scaled(
    warp: Callable[..., np.ndarray], centre: float, unit: float, values: np.ndarray
) -> np.ndarray:
    return (warp(values) - centre) / unit


def _arcsinh(origin: float, width: float, values: np.ndarray) -> np.ndarray:
    return np.arcsinh((values - origin) / width)


def _ranks(codes: np.ndarray) -> np.ndarray:
    return np.where(codes < 0, np.nan, codes)


def _indicators(slots: np.ndarray, codes: np.ndarray) -> np.ndarray:
    return slots[codes.astype(int), None] == np.arange(slots.max() + 1)


def _season(column: Column, period: float, days: np.ndarray) -> np.ndarray:
    angle = math.tau * (column.wall_clock(days) / period % 1)
    return np.column_stack([np.cos(angle), np.sin(angle)])
