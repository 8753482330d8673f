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

from .._util.tables import label, labels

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
_CURRENCY = r"[$¢£¤¥\u20a0-\u20cf]|\b(?:USD|EUR|GBP|JPY|CHF|CAD|AUD|CNY|INR|Rs|kr)(?![A-Za-z])"
_NUMBER = r"(?:\d{1,3}(?:[,.'\s]\d{3})+(?:[.,]\d+)?|\d*[.,]?\d+)"
# What is before a lone number, the number, and what is after it, as in "m2".
_AROUND_A_NUMBER = rf"^(\D*?)\s*({_NUMBER})\s*(\D*|\D+[23])$"
# After a number, these make a rank, a seat or a range.
_NO_UNIT = r"|st|nd|rd|th|[A-Z+]"
# Any other word is a unit only if it repeats, since "1 poor" and "2 fair" are labels.
_UNIT = (
    r"(?:[gmslhdt%'\"]|(?<=\s)[LVW]|°[CF]?|(?i:[kcdmµμn][gmls]|[kmgt](?:i?b|wh?|hz|bps)|hz|[mk]v|"
    r"oz|ft|in|mi|mph|km/h|m/s|ha|k?cal|(?:lb|yd|gal|sec|min|hr|wk|mo|yr|second|minute|hour|day|"
    r"week|month|year|mile|pound|ounce|ton|tonne|(?:kilo|centi|milli)?(?:gram|(?:me|li)t(?:er|re))"
    r")s?))"
)
_MEASURED = rf"[-+]?(?:\d+(?:[.,]\d+)?\s*{_UNIT}[²³]?\.?\s*)+"
_FEWEST_LEVELS, _FEW_LEVELS = 8, 32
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
            return cls(name, kind, tuple(labels(values.cat.categories, name)), is_ordered=True)
        return cls(name, kind, tuple(sorted(labels(values.dropna().unique(), name))))

    def read(self, values: pd.Series) -> np.ndarray:
        """A missing number or time is NaN."""
        if self.kind == CATEGORIES:
            codes, found = pd.factorize(values)
            known = {level: code for code, level in enumerate(self.levels)}
            return np.array([*(known.get(label(one), UNSEEN) for one in found), ABSENT])[codes]
        if self.kind == NUMBERS and values.dtype.kind in "fiu":
            kind = NUMBERS  # To infer it would take longer than a row's prediction.
        elif (
            self.kind == NOTHING
            or (kind := _kind(values := _from_text(values, self.kind))) == NOTHING
        ):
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
                if _misspelled(pd.Series(values.unique(), dtype=object)).empty:
                    columns[index] = values.astype(float)
    if not (columns and len(columns[0])):
        raise ValueError(f"X needs a row and a column, but has the shape {np.shape(table)}.")
    return columns


def _as_pandas(series: Any) -> pd.Series:
    dtype, name = series.dtype, series.name
    if dtype.is_numeric() and not dtype.is_integer():
        return pd.Series(series.cast(nw.Float64).to_numpy(), name=name)
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        instants = series.dt.convert_time_zone("UTC").dt.replace_time_zone(None).to_numpy()
        return pd.Series(instants, name=name).dt.tz_localize("UTC").dt.tz_convert(dtype.time_zone)
    if dtype.is_integer() or isinstance(dtype, nw.Datetime | nw.Date | nw.Duration):
        return pd.Series(series.to_numpy(), name=name)
    if isinstance(dtype, nw.Enum):
        return pd.Series(pd.Categorical(series.to_list(), dtype.categories, True), name=name)
    kind = "category" if isinstance(dtype, nw.Categorical) else object
    return pd.Series(series.to_list(), name=name, dtype=kind)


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
        _refuse_others(values, NUMBERS, levels[~is_number] if fitted else _misspelled(levels))
        return pd.to_numeric(text)
    if is_date.mean() > 0.5:
        _refuse_others(values, DATES, levels[~levels.str.fullmatch(_ISO_DATE)])
        return text
    if fitted is None and (is_amount := _are_amounts(levels, text.count())).mean() > 0.5:
        raise ValueError(
            f"Column {values.name!r} holds text such as {levels[is_amount].iloc[0]!r}, which looks "
            "like an amount. Neither amounts nor many whole numbers as text are taken for "
            "categories. Convert it to numbers, without any currency, unit or separator of "
            "thousands. If these are labels, give it a categorical dtype."
        )
    return values


def _misspelled(levels: pd.Series) -> pd.Series:
    """Those that no program would print for such numbers, as a version "3.10" beside "3.9"."""
    numbers = pd.to_numeric(levels, errors="coerce")
    decimals = levels.str.extract(r"\.(\d+)$")[0].dropna().astype(object)
    is_padded = levels.str.contains(r"\.\d+0$") & (decimals.map(len).nunique() > 1)
    is_wrong = (numbers.isna() & (levels.str.lower() != "nan")) | levels.str.match(r"0\d")
    return levels[is_wrong | is_padded | (numbers.duplicated() & (numbers % 1 != 0))]


def _are_amounts(levels: pd.Series, rows: int) -> pd.Series:
    """Those with a currency, a decimal mark or a unit, or too many numbers to be labels."""
    parts = levels.str.extract(_AROUND_A_NUMBER).fillna("").astype(object)
    before, number, after = (part for _, part in parts.items())
    leads = number.str.match(r"(?!0\d).") & ~before.str.contains(r"\w|#")
    has_unit = ~after.str.fullmatch(_NO_UNIT) & after.duplicated(keep=False)
    are_many = leads.sum() > np.clip(rows / 2, _FEWEST_LEVELS, _FEW_LEVELS)
    # In "v1.2" it is part of a name.
    has_mark = number.str.contains(r"\D") & ~levels.str.match(r"[^\W\d]+\.?\d")
    is_priced = (before + " " + after).str.contains(_CURRENCY)
    return is_priced | has_mark | leads & (has_unit | are_many) | levels.str.fullmatch(_MEASURED)


def _refuse_others(values: pd.Series, kind: str, others: pd.Series) -> None:
    if len(others):
        raise ValueError(
            f"Column {values.name!r} holds {kind} as text, but {others.iloc[0]!r} is not plainly "
            f"one. Convert it with pandas.{'to_datetime' if kind == DATES else 'to_numeric'}, or "
            "give it a categorical dtype."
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
