"""Any table as one number a cell: itself, days for a time, or a category's code."""

from contextlib import suppress
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from narwhals.dependencies import is_into_dataframe
from sklearn.utils import check_array

from .._util.warnings import InputWarning, warn

# The codes of a category that the fit lacked, and of none.
UNSEEN, ABSENT = -2, -1
NUMBERS, CATEGORIES, DATES, DURATIONS, NOTHING = "numbers", "categories", "dates", "durations", ""

_KINDS = {  # By what pandas infers.
    **dict.fromkeys(["floating", "integer", "mixed-integer-float", "decimal", "boolean"], NUMBERS),
    **dict.fromkeys(["categorical", "string", "bytes", "interval"], CATEGORIES),
    **dict.fromkeys(["datetime64", "datetime", "date", "period"], DATES),
    **dict.fromkeys(["timedelta64", "timedelta", "time"], DURATIONS),
}
_TIME = r"([T ]\d\d?:\d\d.*)?"
_ISO_DATE = rf"\d{{4}}-(0[1-9]|1[0-2])|\d{{4}}-\d\d-\d\d{_TIME}"
_DAY_OR_MONTH_FIRST = r"\d\d?[-/.]\d\d?[-/.]\d{4}|\d\d?/\d\d?/\d\d"
_ANY_DATE = rf"{_ISO_DATE}|({_DAY_OR_MONTH_FIRST}|\d{{4}}[-/.]\d\d?[-/.]\d\d?){_TIME}"
_FEW_LEVELS = 32
_EPOCH, _DAY = np.datetime64(0, "s"), np.timedelta64(1, "D")


@dataclass(frozen=True)
class Column:
    """How the fit read a column. ``levels`` is in the order of the codes."""

    name: Any
    kind: str
    levels: tuple[str, ...] = ()
    is_ordered: bool = False
    zone: Any = None

    @classmethod
    def of(cls, values: pd.Series) -> "Column":
        name, kind = values.name, _kind(values := _from_text(values))
        if kind == DATES:
            return cls(name, kind, zone=_dates(values).dt.tz)
        if kind != CATEGORIES:
            return cls(name, kind)
        if values.dtype == "category" and values.cat.ordered:
            return cls(name, kind, tuple(map(_label, values.cat.categories)), is_ordered=True)
        return cls(name, kind, tuple(sorted(set(map(_label, values.dropna().unique())))))

    def read(self, values: pd.Series) -> np.ndarray:
        """A missing number or time is NaN."""
        if self.kind == CATEGORIES:
            codes, found = pd.factorize(values)
            known = {level: code for code, level in enumerate(self.levels)}
            return np.array([*(known.get(_label(one), UNSEEN) for one in found), ABSENT])[codes]
        values = values if self.kind == NOTHING else _from_text(values, self.kind)
        if self.kind == NOTHING or (kind := _kind(values)) == NOTHING:
            return np.full(len(values), np.nan)
        if kind != self.kind:
            raise ValueError(
                f"Column {self.name!r} held {self.kind} in the fit, but now holds {kind}, such as "
                f"{values.dropna().iloc[0]!r}. Convert it as for the fit."
            )
        if kind == DATES:
            return self._days(_dates(values))
        if kind == DURATIONS:
            is_clock = pd.api.types.infer_dtype(values) == "time"
            spans = pd.to_timedelta(values.map(str, na_action="ignore") if is_clock else values)
            return (spans / _DAY).to_numpy(float, na_value=np.nan)
        numbers = values.to_numpy(float, na_value=np.nan)
        if np.isinf(numbers).any():
            raise ValueError(
                f"Column {self.name!r} holds infinity. Make that NaN if it is missing."
            )
        return numbers

    def wall_clock(self, days: np.ndarray) -> np.ndarray:
        """Days by the clocks of the fit's time zone, which habits follow."""
        if self.zone is None:
            return days
        instants = pd.to_datetime((days * 86_400).round(), unit="s", utc=True)
        return (instants.tz_convert(self.zone).tz_localize(None).to_numpy() - _EPOCH) / _DAY

    def _days(self, dates: pd.Series) -> np.ndarray:
        if (dates.dt.tz is None) != (self.zone is None):
            raise ValueError(
                f"Column {self.name!r} had the time zone {self.zone} in the fit, but now has "
                f"{dates.dt.tz}. Give both a zone, or neither."
            )
        instants = dates if self.zone is None else dates.dt.tz_convert(None)
        return (instants.to_numpy().astype("M8[us]") - _EPOCH) / _DAY


def split(table: Any) -> list[pd.Series]:
    """The columns, each under its name or else its position."""
    if isinstance(table, pd.DataFrame):
        columns = [values for _, values in table.items()]
    elif is_into_dataframe(table):
        columns = list(map(_as_pandas, nw.from_native(table, eager_only=True).iter_columns()))
    else:
        if np.ma.is_masked(table):
            table = table.tolist()  # With None in its gaps.
        # NumPy would turn a list's numbers into text, if it also has text.
        dtype = object if isinstance(table, list | tuple) else None
        array = check_array(table, dtype=dtype, ensure_all_finite=False, input_name="X")
        columns = [pd.Series(values, name=index) for index, values in enumerate(array.T)]
        for index, values in enumerate(columns if array.dtype.kind == "U" else ()):
            with suppress(ValueError):
                columns[index] = values.astype(float)
    if not (columns and len(columns[0])):
        raise ValueError(f"X needs a row and a column, but has the shape {np.shape(table)}.")
    return columns


def _as_pandas(series: Any) -> pd.Series:
    dtype, name = series.dtype, series.name
    if dtype.is_numeric():
        return pd.Series(series.cast(nw.Float64).to_numpy(), name=name)
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        instants = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        return pd.Series(instants, name=name).dt.tz_localize("UTC").dt.tz_convert(dtype.time_zone)
    if isinstance(dtype, nw.Datetime | nw.Date | nw.Duration):
        return pd.Series(series.to_numpy(), name=name)
    order = pd.CategoricalDtype(dtype.categories, True) if isinstance(dtype, nw.Enum) else object
    return pd.Series(series.to_list(), name=name, dtype=order)


def _from_text(values: pd.Series, fitted: str | None = None) -> pd.Series:
    """Read as categories, dates and measurements would lose their order."""
    if pd.api.types.infer_dtype(values.dropna()) != "string":
        return values
    text = values.str.strip().mask(lambda text: text == "")
    levels = pd.Series(text.dropna().unique(), dtype=object)
    if levels.empty:
        return text
    numbers = pd.to_numeric(levels, errors="coerce")
    is_number, is_date = numbers.notna(), levels.str.fullmatch(_ANY_DATE)
    if is_number.mean() > 0.5 and (fitted == NUMBERS or (numbers.dropna() % 1).any()):
        _refuse_others(values, NUMBERS, levels[~is_number], "to_numeric")
        return pd.to_numeric(text)
    if is_date.mean() > 0.5:
        _refuse_others(values, DATES, levels[~levels.str.fullmatch(_ISO_DATE)], "to_datetime")
        return text
    if is_number.sum() > max(_FEW_LEVELS, len(levels) / 2) and fitted is None:
        warn(
            f"Column {values.name!r} holds whole numbers as text, which are read as categories. "
            "Convert it with pandas.to_numeric, or give it a categorical dtype.",
            InputWarning,
        )
    return values


def _refuse_others(values: pd.Series, kind: str, others: pd.Series, converter: str) -> None:
    if len(others):
        raise ValueError(
            f"Column {values.name!r} holds {kind} as text, but {others.iloc[0]!r} is not plainly "
            f"one. Convert it with pandas.{converter}, or give it a categorical dtype."
        )


def _kind(values: pd.Series) -> str:
    if (values := values.dropna()).empty:
        return NOTHING
    inferred = pd.api.types.infer_dtype(values)
    if inferred == "string" and pd.Series(values.unique()).str.fullmatch(_ISO_DATE).all():
        return DATES
    if inferred in _KINDS:
        return _KINDS[inferred]
    types = set(map(type, values))
    for kind, allowed in ((NUMBERS, Real | np.bool_), (CATEGORIES, str | Integral)):
        if all(issubclass(one, allowed) for one in types):
            return kind
    raise TypeError(
        f"Column {values.name!r} holds {sorted(one.__name__ for one in types)}. Each column of the "
        "argument must be all strings, all real numbers or all times, with None or NaN in its gaps."
    )


def _dates(values: pd.Series) -> pd.Series:
    if isinstance(values.dtype, pd.PeriodDtype):
        return values.dt.to_timestamp()
    try:
        first = pd.Timestamp(values.dropna().iloc[0])
        dates = pd.to_datetime(values, format="ISO8601", utc=first.tz is not None)
    except (ValueError, TypeError) as error:
        raise ValueError(f"Column {values.name!r} holds a date that is invalid: {error}") from error
    return dates if first.tz is None else dates.dt.tz_convert(first.tz)


def _label(level: Any) -> str:
    """A gap turns a column's whole numbers into floats, which must stay the same categories."""
    return str(int(level) if isinstance(level, float | np.floating) and level % 1 == 0 else level)
