"""A table means what its labels say: its columns' names, categories and units of time."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any, TypedDict

import narwhals as nw
import numpy as np
from narwhals.dependencies import get_pandas, is_pandas_dataframe, is_pandas_index, is_pandas_series
from narwhals.exceptions import NarwhalsError

from .warnings import InputWarning, warn


class Column(TypedDict, total=False):
    name: str
    # In the order of their codes.
    categories: list[str]
    unit: str
    zone: str
    # Whether dates may be rounded to the unit. Only a trial asks for that.
    rounds: bool


class OtherUnit(ValueError):
    """Dates cannot be stated in the unit that the fit's had."""


def names_of(value: Any) -> list[str]:
    """Those of a frame's columns, or a series' own. Anything else has none."""
    if is_pandas_dataframe(value):  # Narwhals refuses repeated names.
        return [str(name) for name in value.columns]
    table = _wrapped(value)
    if isinstance(table, nw.Series):
        return [] if table.name in (None, "") else [str(table.name)]
    return table.columns if isinstance(table, nw.DataFrame) else []


def columns_by_name(value: Any) -> dict[str, Any]:
    return dict(zip(names_of(value), (one.to_native() for one in _series(value)), strict=False))


def date_columns(value: Any) -> list[str]:
    return [str(column.name) for column in _series(value) if column.dtype.is_temporal()]


def holds_text(value: Any) -> bool:
    """Whether an array or a table has any text, even if that spells numbers."""
    cells = np.asarray(value)
    return cells.dtype.kind in "OSU" and any(isinstance(one, str | bytes) for one in cells.flat)


def holds_labels(value: Any) -> bool:
    """Whether it has text or categories, which are no quantities however they are spelled."""
    kinds = (column.dtype for column in _series(value))
    return any(isinstance(kind, nw.Categorical | nw.Enum) for kind in kinds) or holds_text(value)


def label(level: Any) -> str:
    """A gap turns a column's whole numbers into floats, which must stay the same categories."""
    return str(int(level) if isinstance(level, float | np.floating) and level % 1 == 0 else level)


def labels(levels: Iterable[Any], column: Any) -> list[str]:
    """Of a column's distinct values, which must stay distinct."""
    spelled = list(map(label, levels))
    for text in (text for text, count in Counter(spelled).items() if count > 1):
        raise ValueError(
            f"Column {column!r} has several categories that are spelled {text!r}, such as a number "
            "and a string. Give its labels one type, and rename any that must differ."
        )
    return spelled


def columns_of(value: Any, is_numeric: bool) -> list[Column]:
    """Categories and units matter only in a table that reaches the model as it is."""
    names = names_of(value)
    if isinstance(value, np.ndarray) and value.dtype.kind in "mM":
        return [_numpy_coding(value)]
    columns = [] if is_numeric else [_coding(column) for column in _series(value)]
    columns = columns or [Column() for _ in names]
    for column, name in zip(columns, names, strict=False):
        column["name"] = name
    return columns if any(columns) else []


def in_order(value: Any, names: Sequence[str]) -> Any:
    """A frame with just these columns, in this order. Anything else as it is."""
    own = names_of(value)
    if own == list(names) or sorted(own) != sorted(names) or len(set(own)) < len(own):
        return value
    return _wrapped(value)[:, [own.index(name) for name in names]].to_native()


def matched(value: Any, columns: Sequence[Column], what: str) -> Any:
    """With the order, the codes and the units of the fit's ``columns``."""
    names = [column["name"] for column in columns if "name" in column]
    own = names_of(value := in_order(value, names))
    if own and names and own != names:
        found = f"{what} has the columns {own}, but the fit's had {names}"
        remedy = "Give them the fit's names, each once, or pass an array."
        # A table of numbers loses its names. The model may read any other by them.
        is_numeric = all(one.dtype.is_numeric() or one.dtype.is_boolean() for one in _series(value))
        if (is_numeric or len(own) == len(names)) and _moved_label(own, names):
            raise ValueError(f"{found}, so neither names nor positions match them. {remedy}")
        warn(f"{found}, so they are read by position. {remedy}", InputWarning)
    if isinstance(value, np.ndarray) and value.dtype.kind in "mM" and "unit" in columns[0]:
        if (cast := _in_unit(value, columns[0])) is not None:
            return cast
        raise _other_dates(what, _numpy_coding(value), columns[0])
    if not any(column.keys() - {"name"} for column in columns):
        return value
    by_name = dict(zip(names, columns, strict=False))
    for series, column in zip(_series(value), columns, strict=False):
        column = by_name.get(str(series.name), column)
        if isinstance(_wrapped(value), nw.Series) and (moved := _moved(series, column)) is not None:
            return moved
        recoded = _recoded(series, column, what)
        if recoded is not series and isinstance(table := _wrapped(value), nw.DataFrame):
            value = table.with_columns(recoded).to_native()
        elif recoded is not series:
            value = type(value)(recoded.to_native())
    return value


def stacked(first: Any, second: Any) -> Any:
    """The rows of two frames, or of two series. The second may have further categories."""
    try:
        a, b = _wrapped(matched(first, columns_of(second, False), "The table")), _wrapped(second)
        if isinstance(a, nw.Series):
            frames = [one.alias("rows").to_frame() for one in (a, b)]
            return nw.concat(frames)["rows"].alias(a.name).to_native()
        return nw.concat([a, b]).to_native()
    except Exception as error:  # Each library fails in its own way.
        raise ValueError("These tables do not join.") from error


def take_rows(table: Any, rows: np.ndarray | slice) -> Any:
    return (table if index_of(table) is None else table.iloc)[rows]


def index_of(value: Any) -> Any:
    return value.index if is_pandas_series(value) or is_pandas_dataframe(value) else None


def check_labels_unmoved(index: Any, fitted: Sequence[str], what: str) -> None:
    """Refuses a lookup table. Reordering it would spoil a call whose codes were changed to suit."""
    own = list(map(str, index)) if fitted else []
    is_same_table = set(own) <= set(fitted) or set(fitted) <= set(own)
    if is_same_table and (moved := _moved_label(own, fitted)):
        raise ValueError(
            f"{what} has {moved[0]!r} in its index where the fit's had {moved[1]!r}, but its "
            "entries are read by position. Give it the fit's order, as with .loc[fitted.index], "
            "or pass an array."
        )


def check_aligned(indexes: Mapping[str, Any], what: str) -> None:
    """Refuses the same labels in another order.

    They are not aligned instead, since an index that was reset looks like one that was not.
    """
    for (first, a), (second, b) in combinations(indexes.items(), 2):
        if a is None or b is None or len(a) != len(b) or a.equals(b):
            continue
        found = f"{what} {first} and {second} have different indexes"
        remedy = "Align them, as with y.loc[x.index], or pass arrays to pair them by position."
        if a.nlevels == b.nlevels and a.isin(b).all() and b.isin(a).all():
            raise ValueError(f"{found}: the same labels in another order. {remedy}")
        warn(f"{found}, but their rows are paired by position. {remedy}", InputWarning)


def _moved_label(own: Sequence[str], fitted: Sequence[str]) -> tuple[str, str] | None:
    """The first that the fit had elsewhere, and the one that it had there."""
    known = set(fitted)
    return next(((a, b) for a, b in zip(own, fitted, strict=False) if a != b and a in known), None)


def _wrapped(value: Any) -> Any:
    if not hasattr(value, "to_numpy"):
        return None
    if is_pandas_index(value) or isinstance(value, getattr(get_pandas(), "Categorical", ())):
        value = get_pandas().Series(value)
    with suppress(NarwhalsError):
        return nw.from_native(value, eager_only=True, allow_series=True, pass_through=True)


def _series(value: Any) -> list[Any]:
    table = _wrapped(value)
    if isinstance(table, nw.DataFrame):
        return list(table.iter_columns())
    return [table] if isinstance(table, nw.Series) else []


def _coding(series: Any) -> Column:
    dtype, native = series.dtype, series.to_native()
    if isinstance(dtype, nw.Datetime) and dtype.time_zone:
        return Column(unit=dtype.time_unit, zone=dtype.time_zone)
    if isinstance(dtype, nw.Datetime | nw.Duration | nw.Date):
        return Column(unit=getattr(dtype, "time_unit", "D"))
    if is_pandas_series(native) and native.dtype == "category":
        return Column(categories=labels(native.cat.categories, series.name))
    if isinstance(dtype, nw.Enum):
        return Column(categories=list(dtype.categories))
    if isinstance(dtype, nw.Categorical) and series.implementation.is_polars():
        # All of a process's columns share one numbering, so this one's may have holes.
        used = native.drop_nulls().unique()
        names = dict(zip(used.to_physical(), used, strict=True))
        codes = range(max(names, default=-1) + 1)
        return Column(categories=[names.get(code, f"<unused {code}>") for code in codes])
    return Column()


def _numpy_coding(dates: np.ndarray) -> Column:
    return Column(unit=dates.dtype.name.partition("[")[2].removesuffix("]") or "generic")


def _in_unit(dates: np.ndarray, column: Column) -> np.ndarray | None:
    """``None`` if that would round them, or give them a zone."""
    with suppress(TypeError):
        cast = dates.astype(f"{dates.dtype.kind}8[{column['unit']}]")
        if "zone" not in column and ("rounds" in column or np.array_equal(cast, dates, True)):
            return cast
    return None


def _moved(series: Any, column: Column) -> Any:
    """Dates in a library that has the fit's unit, if their own lacks it."""
    own, unit = _coding(series), column.get("unit")
    if "unit" not in own or "zone" in own or unit in (None, own["unit"], "ms", "us", "ns"):
        return None
    is_polars = series.implementation.is_polars()
    if unit == ("D" if is_polars else "s") or (cast := _in_unit(series.to_numpy(), column)) is None:
        return None
    if unit == "s":
        return nw.new_series(series.name, cast, backend="pandas").to_native()
    return cast


def _recoded(series: Any, column: Column, what: str) -> Any:
    own = _coding(series)
    if "categories" in own and "categories" in column:
        known = column["categories"]
        return series if own["categories"] == known else _with_categories(series, known, what)
    times = [(one.get("unit"), one.get("zone")) for one in (own, column)]
    if "unit" not in own or "unit" not in column or times[0] == times[1]:
        return series
    if ("zone" in own) == ("zone" in column):
        with suppress(ValueError):  # Narwhals lacks some of NumPy's units.
            unit: Any = column["unit"]
            is_span = isinstance(series.dtype, nw.Duration)
            if unit == "D" and not is_span and series.implementation.is_polars():
                cast = series.cast(nw.Date())
            else:
                cast = series.cast(nw.Duration(unit) if is_span else nw.Datetime(unit, times[1][1]))
            is_exact = (cast.cast(series.dtype) == series).filter(~series.is_null()).all()
            if (is_exact or "rounds" in column) and _coding(cast)["unit"] == unit:
                return cast
    raise _other_dates(what, own, column)


def _with_categories(series: Any, known: list[str], what: str) -> Any:
    """New categories come after the ``known`` ones, so that no code changes its meaning."""
    native = series.to_native()
    new = sorted({label(one) for one in series.drop_nulls().unique().to_list()} - set(known))
    if new:
        warn(
            f"{what} holds the categories {new}, which the fit lacked, so they get the codes from "
            f"{len(known)} on. Drop those rows, or list these categories in the fit too.",
            InputWarning,
        )
    if not is_pandas_series(native):
        return series.cast(nw.String).cast(nw.Enum([*known, *new]))
    pandas, codes = nw.get_native_namespace(series), {c: i for i, c in enumerate([*known, *new])}
    own = {label(category): category for category in native.cat.categories}
    moved = np.array([*(codes.get(name, -1) for name in own), -1])[native.cat.codes]
    categories = [own.get(name, name) for name in codes]
    if native.cat.categories.dtype.kind in "iuf":  # Those that these rows lack were numbers too.
        with suppress(ValueError):
            categories = pandas.to_numeric(categories)
    values = pandas.Categorical.from_codes(moved, categories, native.cat.ordered)
    return _wrapped(pandas.Series(values, native.index, name=native.name))


def _other_dates(what: str, own: Column, fitted: Column) -> ValueError:
    a, b = (" ".join([one["unit"], one.get("zone", "")]).strip() for one in (own, fitted))
    found = f"{what} holds dates in {a!r}, which cannot be stated in the fit's {b!r}."
    if ("zone" in own) != ("zone" in fitted):
        return ValueError(f"{found} Give both a time zone, or neither.")
    return OtherUnit(
        f"{found} Give all the dates one unit. A prediction may have a finer one if the model "
        "counts them as in (t - start) / timedelta(days=1), and not by a cast to integers."
    )
