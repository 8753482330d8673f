"""Reading named columns as text from a delimited file, however it was saved."""

import codecs
import csv
import io
import re
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import IO

import pandas as pd

MAX_TITLE_LINES = 50
MAX_HEADER_LENGTH = 10_000


def read_text_table(path: Path, columns: Sequence[str]) -> pd.DataFrame:
    """The cells under the header, as categorical strings indexed by line number."""
    try:
        with path.open("rb") as file:
            is_zip = file.read(4) == b"PK\x03\x04"
            if not is_zip:
                return _read_cells(file, columns)
            with zipfile.ZipFile(file) as archive, archive.open(_table_in(archive)) as member:
                return _read_cells(member, columns)
    except (zipfile.BadZipFile, zlib.error, EOFError) as error:
        raise ValueError(f"the zip is cut or damaged ({error}). Fetch it again.") from error


def _table_in(archive: zipfile.ZipFile) -> zipfile.ZipInfo:
    # The largest, since a zip may also hold notes and macOS resource files.
    tables = [
        member
        for member in archive.infolist()
        if PurePosixPath(member.filename).suffix.lower() in (".txt", ".csv", ".tsv")
    ]
    if not tables:
        raise ValueError("it holds no .txt or .csv file. If it is a workbook, save it as CSV.")
    return max(tables, key=lambda member: member.file_size)


def _read_cells(file: IO[bytes], columns: Sequence[str]) -> pd.DataFrame:
    file.seek(0)
    is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    file.seek(0)
    # The cells are ASCII, so the encoding of a title above them does not matter.
    with io.TextIOWrapper(file, "utf-16" if is_utf16 else "utf-8-sig", errors="replace") as text:
        header_line, delimiter, names = _find_header(text, columns)
        text.seek(0)
        for _ in range(header_line - 1):
            text.readline(MAX_HEADER_LENGTH)
        try:
            cells = pd.read_csv(
                text,
                sep=delimiter,
                names=range(len(names) + 1),  # one spare, for a delimiter that ends each row
                dtype="category",  # few distinct values: fast, small, and each is parsed once
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
            )
        except pd.errors.ParserError as error:
            if found := re.search(r"fields in line (\d+)", str(error)):
                raise _too_many_fields(header_line - 1 + int(found[1])) from error
            raise ValueError(f"{str(error).strip()}. Look for an unclosed quote.") from error
    cells.index += header_line
    overflows = cells[len(names)] != ""
    if overflows.any():
        raise _too_many_fields(overflows.idxmax())
    cells = cells[[names.index(_simplify(column)) for column in columns]].set_axis(columns, axis=1)
    # Files joined end to end repeat the header.
    return cells[cells[columns[0]] != cells[columns[0]].iloc[0]]


def _find_header(text: IO[str], columns: Sequence[str]) -> tuple[int, str, list[str]]:
    """The header's line number, its delimiter and its simplified names."""
    fewest_missing = list(columns)
    for line_number in range(1, MAX_TITLE_LINES + 2):
        line = text.readline(MAX_HEADER_LENGTH)
        for delimiter in ";,\t| ":
            fields = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [_simplify(field) for field in fields]
            missing = [column for column in columns if _simplify(column) not in names]
            if not missing:
                return line_number, delimiter, names
            fewest_missing = min(fewest_missing, missing, key=len)
    raise ValueError(
        f"found no header with {', '.join(fewest_missing)}. Check that this is the right file and "
        f"that its first line reads {';'.join(columns)}."
    )


def _simplify(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()


def _too_many_fields(line_number: int) -> ValueError:
    return ValueError(
        f"line {line_number} has more fields than the header. Remove the extra ones or, if the "
        "numbers have decimal commas, separate the fields with semicolons."
    )
