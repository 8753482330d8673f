"""Reading named columns as text from a delimited file, zipped or not."""

import csv
import io
import json
import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

import pandas as pd

_MOST_TITLE_LINES, _LONGEST_LINE = 50, 10_000
# Of several in one header, the first of these separates its names.
_SEPARATORS = ";\t|, "


def read_text_table(path: Path, columns: Sequence[str]) -> pd.DataFrame:
    """The cells under the header, as categorical strings indexed by line number."""
    try:
        with path.open("rb") as file:
            raw: Any = _table_in(zipfile.ZipFile(file)) if file.peek()[:4] == b"PK\3\4" else file
            # The cells are ASCII, so the encoding of a title above them does not matter.
            with io.TextIOWrapper(raw, json.detect_encoding(raw.peek(4)), "replace") as text:
                return _read_cells(text, columns)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"the zip is cut or damaged ({error}). Fetch it again.") from error
    except csv.Error as error:
        raise ValueError("its header has no clear separator. Use semicolons.") from error


def _table_in(archive: zipfile.ZipFile) -> IO[bytes]:
    """The largest, since a zip may also hold notes and macOS resource files."""
    tables = [m for m in archive.filelist if m.filename.lower().endswith((".txt", ".csv", ".tsv"))]
    if not tables:
        raise ValueError("it holds no .txt or .csv file. If it is a workbook, save it as CSV.")
    return archive.open(max(tables, key=lambda member: member.file_size))


def _read_cells(text: IO[str], columns: Sequence[str]) -> pd.DataFrame:
    top = [text.readline(_LONGEST_LINE) for _ in range(_MOST_TITLE_LINES + 1)]
    header = max(top, key=lambda line: sum(_plain(name) in _plain(line) for name in columns))
    _check_header(_plain(header), columns)
    sniffer, titles = csv.Sniffer(), top[: top.index(header)]
    sniffer.preferred = list(_SEPARATORS)
    separator = sniffer.sniff(header, _SEPARATORS).delimiter
    fields = next(csv.reader([header], delimiter=separator, skipinitialspace=True))
    _check_header(names := list(map(_plain, fields)), columns)
    text.seek(0)
    text.read(sum(map(len, titles)))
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
        if found := re.search(r"fields in line (\d+)", str(error)):
            raise _too_many_fields(len(titles) + int(found[1])) from error
        raise ValueError(f"{str(error).strip()}. Look for an unclosed quote.") from error
    cells.index += len(titles) + 1
    if (overflows := cells[len(names)] != "").any():
        raise _too_many_fields(overflows.idxmax())
    cells = cells[[names.index(_plain(column)) for column in columns]].set_axis(columns, axis=1)
    # Files joined end to end repeat the header.
    return cells[cells[columns[0]] != cells[columns[0]].iloc[0]]


def _check_header(found: str | list[str], columns: Sequence[str]) -> None:
    if missing := [column for column in columns if _plain(column) not in found]:
        raise ValueError(
            f"found no header with {', '.join(missing)}. Check that this is the right file and "
            f"that its first line reads {';'.join(columns)}."
        )


def _plain(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _too_many_fields(line_number: int) -> ValueError:
    return ValueError(
        f"line {line_number} has more fields than the header. Remove the extra ones or, if the "
        "numbers have decimal commas, separate the fields with semicolons."
    )
