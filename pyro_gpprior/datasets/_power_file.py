"""Finding and interpreting the UCI household power file."""

import csv
import io
import re
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd

from .._util.warnings import InputWarning, warn

MEASUREMENTS = (
    "Global_active_power",
    "Global_reactive_power",
    "Voltage",
    "Global_intensity",
    "Sub_metering_1",
    "Sub_metering_2",
    "Sub_metering_3",
)
COLUMNS = ("Date", "Time", *MEASUREMENTS)
# Of several in a header, the first separates its names.
SEPARATORS = ";\t|, "
MISSING = {"", "?", "-", "na", "n/a", "#n/a", "nan", "null", "none"}
# Tried after every separator has become a slash.
DATE_FORMATS = (
    *("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%Y/%m/%d", "%Y%m%d"),
    *("%d/%b/%Y", "%d/%b/%y", "%b/%d/%Y", "%d/%B/%Y", "%B/%d/%Y"),
)
TIME_FORMATS = ("%H:%M:%S", "%H:%M", "%H:%M:%S.%f", "%I:%M:%S %p", "%I:%M %p")
RECORD_YEARS = range(2006, 2011)
SPREADSHEET_ROWS = 2**20
_UNEVEN = "Look for an unclosed quote or row names. With decimal commas, separate by semicolons."


def read_power_file(path: Path) -> dict[str, np.ndarray]:
    """The complete rows, by column. `Date` is the day of the year, `Time` the minute of the day."""
    if path.is_dir():
        path = _find_in_folder(path)
    try:
        with path.open("rb") as file:
            raw: Any = file
            if file.peek().startswith(b"PK\3\4"):  # Unlike is_zipfile, this knows a cut one.
                archive = zipfile.ZipFile(file)
                # It may also hold notes and macOS resource files.
                raw = archive.open(max(archive.filelist, key=lambda member: member.file_size))
            # The cells are ASCII, so a stray byte in a title does not matter.
            with io.TextIOWrapper(raw, "utf-8-sig", "replace") as text:
                cells = _complete_rows(_cells(text))
        return {
            "Date": _day_of_year(cells["Date"]),
            "Time": _minute_of_day(cells["Time"]),
            **{name: _numbers(cells[name]) for name in MEASUREMENTS},
        }
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"The zip is cut or damaged: {path}. Fetch it again.") from error
    except csv.Error as error:
        raise ValueError(f"Cannot read {path}: no clear separator. Use semicolons.") from error
    except ValueError as error:
        raise ValueError(f"Cannot read {path}: {error}") from error


def _find_in_folder(folder: Path) -> Path:
    # The zip comes first because it is the least likely to have been edited.
    for suffix in ("zip", "txt", "csv", "tsv"):
        for file in sorted(folder.iterdir(), key=lambda file: (len(file.name), file.name)):
            if re.fullmatch(rf"(?!\.).*household.*power.*\.{suffix}", file.name.lower()):
                return file
    raise FileNotFoundError(
        f"{folder} holds no household_power_consumption.zip or .txt. Pass the file as `path`."
    )


def _cells(text: IO[str]) -> pd.DataFrame:
    """Those under the header, as categorical strings indexed by line number."""
    headers = ((n, line) for n, line in enumerate(text, 1) if "globalintensity" in _plain(line))
    number, header = next(headers, (0, ";"))
    sniffer = csv.Sniffer()
    sniffer.preferred = list(SEPARATORS)
    separator = sniffer.sniff(header, SEPARATORS).delimiter
    names = list(
        map(_plain, next(csv.reader([header], delimiter=separator, skipinitialspace=True)))
    )
    if missing := [column for column in COLUMNS if _plain(column) not in names]:
        raise ValueError(
            f"found no header with {', '.join(missing)}. If it is UTF-16, gzipped or a workbook, "
            f"save it as CSV in UTF-8. Its first line should read {';'.join(COLUMNS)}."
        )
    # Read as a row, the header keeps pandas from taking any column for numbers or an index.
    text.seek(0)
    for _ in range(number - 1):
        text.readline()
    try:
        cells = pd.read_csv(
            text,
            sep=separator,
            names=range(len(names) + 1),  # one spare, for a separator that ends each row
            dtype="category",  # few distinct values: fast, small, and each is parsed once
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
        )
    except pd.errors.ParserError as error:
        raise ValueError(f"from the header on, {str(error).strip()}. {_UNEVEN}") from error
    cells.index += number
    if (is_long := cells[len(names)] != "").any():
        raise ValueError(f"line {is_long.idxmax()} has more fields than the header. {_UNEVEN}")
    cells = cells[[names.index(_plain(column)) for column in COLUMNS]].set_axis(COLUMNS, axis=1)
    # Files joined end to end repeat the header.
    return cells[cells["Date"] != cells["Date"].iloc[0]]


def _plain(name: str) -> str:
    return re.sub(r'[\s_".-]', "", name).lower()


def _complete_rows(cells: pd.DataFrame) -> pd.DataFrame:
    if len(cells) and cells.index[-1] == SPREADSHEET_ROWS:
        warn(
            f"The file ends at line {SPREADSHEET_ROWS:,}, where spreadsheets cut off longer ones. "
            "Use the original file to get the whole data set.",
            InputWarning,
        )
    complete = np.ones(len(cells), dtype=bool)
    for name, column in cells.items():
        missing = _by_row(column, _distinct(column).str.lower().isin(MISSING))
        if len(missing) and missing.all():
            raise ValueError(f"column {name} has no values. Use the original file.")
        complete &= ~missing
    if complete.sum() < 3:
        raise ValueError(
            f"it has {complete.sum()} complete rows, too few to split. Use more of the record."
        )
    # In the record a row has every measurement or none.
    last = cells.iloc[-1]
    if last["Time"] and last[MEASUREMENTS[0]].lower() not in MISSING and not last[MEASUREMENTS[-1]]:
        raise ValueError(f"line {last.name} ends early, so the file is cut. Fetch it again.")
    return cells[complete].apply(lambda column: column.cat.remove_unused_categories())


def _numbers(column: pd.Series) -> np.ndarray:
    # No measurement reaches 1000, so a comma is never a thousands separator.
    values = pd.to_numeric(_distinct(column).str.replace(",", "."), errors="coerce").astype(float)
    _reject(
        column, ~np.isfinite(values), "is not a number. Correct it, or write ? if it is missing"
    )
    _reject(column, abs(values) >= 1000, "is too large. Restore its decimal point")
    return _by_row(column, values)


def _minute_of_day(column: pd.Series) -> np.ndarray:
    text = _distinct(column)
    readings = [pd.to_datetime(text, format=form, errors="coerce") for form in TIME_FORMATS]
    minutes = np.fmax.reduce([60.0 * times.hour + times.minute for times in readings])
    _reject(column, np.isnan(minutes), "is not a time. Write it as HH:MM:SS")
    return _by_row(column, minutes)


def _day_of_year(column: pd.Series) -> np.ndarray:
    text = _distinct(column).str.replace(r"[ T]0?0:00(:00)?$", "", regex=True)
    text = text.str.replace(r"[-./, ]+", "/", regex=True)
    # One format must fit the whole file: a choice for each row would swap days up to the 12th.
    readings = [_read_dates(text, form) for form in DATE_FORMATS]
    dates, *others = sorted(readings, key=lambda dates: dates.isna().sum())
    fix = "Write every date as YYYY-MM-DD, or use the whole original file"
    _reject(column, dates.isna(), f"is not a date, or differs in form from the others. {fix}")
    for other in others:
        if not other.hasnans:
            _reject(column, other != dates, f"could be day-first or month-first. {fix}")

    # A program that guessed row by row leaves valid dates; only their order gives it away.
    swapped = pd.to_datetime(dates.strftime("%Y-%d-%m"), format="%Y-%m-%d", errors="coerce")
    swapped = swapped.where(swapped.notna(), dates)
    file_order = column.cat.codes.unique()
    if swapped[file_order].is_monotonic_increasing and not (
        dates[file_order].is_monotonic_increasing or dates[file_order].is_monotonic_decreasing
    ):
        problem = "has its day and month swapped, going by the rows' order. Use the original file"
        _reject(column, swapped != dates, problem)
    return _by_row(column, dates.day_of_year)


def _read_dates(text: pd.Index, form: str) -> pd.DatetimeIndex:
    dates = pd.to_datetime(text, format=form, errors="coerce")
    # Otherwise a year-first 06-12-16 would pass as 6 December 2016.
    return dates.where(dates.year.isin(RECORD_YEARS)) if "%y" in form else dates


def _distinct(column: pd.Series) -> pd.Index:
    return column.cat.categories.astype(str).str.strip()


def _by_row(column: pd.Series, distinct_values: pd.Index | np.ndarray) -> np.ndarray:
    return np.asarray(distinct_values)[column.cat.codes]


def _reject(column: pd.Series, is_bad: np.ndarray, problem: str) -> None:
    """Raise at the first line that holds one of the distinct values marked bad."""
    if is_bad.any():
        line = column.index[_by_row(column, is_bad).argmax()]
        raise ValueError(f"line {line}: {column.name} {column[line]!r} {problem}.")
