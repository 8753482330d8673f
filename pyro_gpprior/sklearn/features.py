"""From a table's numbers to a layer's inputs, each of which varies by about one."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy.stats import kurtosis

from .._util.warnings import InputWarning, warn
from .columns import ABSENT, CATEGORIES, DATES, Column
from .strays import ENOUGH_VALUES, FEW_STRAYS, Closed

VALUE, TREND, GAP = "value", "trend", "missing"

_SEASONS = {"time of year": 365.2425, "time of week": 7.0, "time of day": 1.0}
# An exponential's excess kurtosis is 6.
_HEAVY_TAILS = 10.0
# A column's levels times the rows, and the bounds on those levels.
_MOST_INDICATORS, _FEW_LEVELS, _MOST_LEVELS = 2**24, 32, 1024
# Nothing is correlated this far out, and squares still have digits to spare.
_FARTHEST = 1e4
_STAND_INS = 16
# Stray values in a greater share of the rows are more than the end of a tail.
_MANY_STRAYS = 0.25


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
            closed = Closed.of(known)
            plain = _standardised(index, TREND if column.kind == DATES else VALUE, known)
            if not is_plain:
                features += [plain, *_warps(plain, known, closed), *_seasons(index, column, known)]
            elif closed and not closed.thins_out:
                leading[index] = _without_strays(index, known, closed)
            else:
                leading[index] = replace(plain, role=VALUE)
                features += _warps(leading[index], known, closed) if closed else ()
            if closed and _are_like_gaps(known, closed):
                features.append(Feature(index, GAP, closed.is_stray))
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


def _are_like_gaps(known: np.ndarray, closed: Closed) -> bool:
    """Whether the strays repeat or are many, so that their rows can show a noise of their own."""
    count = closed.is_stray(known).sum()
    return bool(count >= 2 * closed.strays.sum() > 0 or count > _MANY_STRAYS * len(known))


def _warps(plain: Feature, known: np.ndarray, closed: Closed | None) -> Iterator[Feature]:
    """A warp comes beside the plain value, since only the fit can tell which is the smoother."""
    has_tail = plain.role != TREND and len(np.unique(known)) >= ENOUGH_VALUES
    has_tail &= not closed or closed.strays.sum() > FEW_STRAYS
    if has_tail := has_tail and kurtosis(plain.inputs(known)) > _HEAVY_TAILS:
        yield _warped(plain.column, known)
    if closed and (not has_tail or _are_like_gaps(known, closed)):
        yield _standardised(plain.column, plain.role, known, closed)


def _seasons(index: int, column: Column, known: np.ndarray) -> Iterator[Feature]:
    for name, period in _SEASONS.items() if column.kind == DATES else ():
        season = Feature(index, name, partial(_season, column, period), size=2)
        if np.ptp(known) > period and np.ptp(season.inputs(known), axis=0).max() > 0.1:
            yield season


def _without_strays(index: int, known: np.ndarray, closed: Closed) -> Feature:
    """Unwarped, for a kernel that may have a period. Strays set neither the centre nor the unit."""
    usual = known[~closed.is_stray(known)]
    centre, unit = np.quantile(usual, 0.5, method="lower"), centre_and_unit(closed(usual))[1]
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
