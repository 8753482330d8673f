import dataclasses
import io
import re
import threading
import zipfile
from datetime import datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from pyro_gpprior.datasets import (
    _download,
    _house_electric,
    _power_file,
    house_electric,
    mauna_loa,
)

NAME = "household_power_consumption"
HEADER = (
    "Date;Time;Global_active_power;Global_reactive_power;Voltage;Global_intensity;"
    "Sub_metering_1;Sub_metering_2;Sub_metering_3"
)
# From 25 February to 15 March of a leap year.
MOMENTS = [datetime(2008, 2, 25, 9, 5) + row * timedelta(hours=50, minutes=7) for row in range(10)]
VALUES = np.random.RandomState(0).uniform(0, 250, (10, 7)).round(3)
MISSING_ROW = 4
# Written out so that a change in the split of seed 0 cannot pass unnoticed.
SHUFFLE = [7, 2, 1, 4, 8, 6, 3, 0, 5]


def record(date="{0.day}/{0.month}/{0.year}", time="{0:%H:%M:%S}", moments=MOMENTS):
    lines = [HEADER]
    for row, moment in enumerate(moments):
        cells = "?;" * 6 if row == MISSING_ROW else ";".join(f"{v:.3f}" for v in VALUES[row])
        lines.append(f"{date.format(moment)};{time.format(moment)};{cells}")
    return "\n".join(lines) + "\n"


def zipped(text):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(f"__MACOSX/._{NAME}.txt", "resource fork")
        archive.writestr(f"{NAME}.txt", text)
    return buffer.getvalue()


def with_cell(line, column, value):
    rows = [row.split(";") for row in TEXT.splitlines()]
    rows[line - 1][column] = value
    return "\n".join(";".join(row) for row in rows)


TEXT = record()
ZIP = zipped(TEXT)


def check_is_the_task(split):
    rows = []
    for moment, (active, reactive, *others) in zip(MOMENTS, VALUES, strict=True):
        day, minute = moment.timetuple().tm_yday, 60 * moment.hour + moment.minute
        target = active * 1000 / 60 - sum(others[2:])
        rows.append([reactive * 1000 / 60, *others, day / 365, minute / 1440, target])
    table = np.delete(rows, MISSING_ROW, axis=0)[SHUFFLE]
    table = torch.tensor((table - table[:7].mean(0)) / table[:7].std(0), dtype=torch.float32)
    torch.testing.assert_close(
        dataclasses.astuple(split), (table[:7, :8], table[:7, 8], table[7:, :8], table[7:, 8])
    )


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Keeps every test away from the real URL and the user's own cache."""
    monkeypatch.setattr(_house_electric, "URL", (tmp_path / "absent.zip").as_uri())
    monkeypatch.setenv("PYRO_GPPRIOR_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def load(tmp_path):
    def load(content, **options):
        file = tmp_path / "data"
        file.write_bytes(content if isinstance(content, bytes) else content.encode())
        return house_electric(file, **options)

    return load


@pytest.fixture
def server(cache, monkeypatch):
    reply = SimpleNamespace(status=200, body=ZIP, length=len(ZIP), stall=False, requests=0)
    finished = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            reply.requests += 1
            self.send_response(reply.status)
            if reply.length is not None:
                self.send_header("Content-Length", str(reply.length))
            self.end_headers()
            self.wfile.write(reply.body)
            if reply.stall:
                finished.wait(10)

    with HTTPServer(("127.0.0.1", 0), Handler) as http:
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(_house_electric, "URL", f"http://127.0.0.1:{http.server_port}/data.zip")
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield reply
        finished.set()
        http.shutdown()


def test_mauna_loa():
    year, co2 = mauna_loa()
    assert year.dtype == co2.dtype == torch.float64
    # 526 months, less June and October 1958 and February to April 1964.
    assert year.shape == co2.shape == (521,)
    assert (year.diff() > 0).all()
    assert year[[0, 3, -1]].tolist() == pytest.approx(
        [1958 + 2.5 / 12, 1958 + 6.5 / 12, 2001 + 11.5 / 12]
    )
    assert co2[1] == pytest.approx(np.mean([317.3, 317.6, 317.5, 316.4]))
    assert co2[-1] == pytest.approx(np.mean([370.3, 370.8, 371.2, 371.3, 371.5]))


SAVED_FORMS = {
    "original": TEXT,
    "zip": ZIP,
    "commas": TEXT.replace(";", ","),
    "tabs": TEXT.replace(";", "\t"),
    "bars, and spaces in the header": TEXT.replace(";", " | ").replace("_", " "),
    "spaces": TEXT.replace(";", " "),
    "a comma in another column's name": TEXT.replace("_3", "_3;Notes, if any"),
    "padded cells": TEXT.replace(";", " ; "),
    "decimal commas": TEXT.replace(".", ","),
    "quoted decimal commas": re.sub(r"[^;\n]+", r'"\g<0>"', TEXT.replace(".", ",")).replace(
        ";", ","
    ),
    "crlf": TEXT.replace("\n", "\r\n"),
    "cr": TEXT.replace("\n", "\r"),
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "header case": TEXT.upper().replace("_", " "),
    "blank rows": TEXT.replace("\n", "\n\n;;;;;;;;\n"),
    "title and footer": f'Relevé "EDF\n\n{TEXT}Source: UCI\n'.encode("cp1252"),
    "repeated header": f"{TEXT}{HEADER}\n",
    "trailing delimiters": TEXT.replace("\n", ";\n").replace(";\n", "\n", 1),
    "index column": "".join(f"{row};{line}\n" for row, line in enumerate(TEXT.splitlines())),
    "reordered columns": "\n".join(";".join(row.split(";")[::-1]) for row in TEXT.splitlines()),
    "empty for missing": TEXT.replace("?", ""),
    "only complete rows": re.sub(r".*\?.*\n", "", TEXT),
    "NaN for missing": TEXT.replace("?", "NaN"),
    "padded dates": record("{:%d.%m.%Y}"),
    "iso dates": record("{:%Y-%m-%d}"),
    "dates at midnight": record("{:%Y-%m-%d} 00:00:00"),
    "month names": record("{:%d-%b-%y}"),
    "us dates and times": record("{:%m/%d/%y}", "{:%I:%M:%S %p}"),
    "no seconds": record(time="{0.hour}:{0:%M}"),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_every_saved_form_gives_the_task(load, form):
    check_is_the_task(load(SAVED_FORMS[form]))


ISO = record("{:%Y-%m-%d}")
BAD_FILES = {
    "empty": ("", "no header with Date"),
    "utf-16": (TEXT.encode("utf-16"), "UTF-16.*save it as CSV in UTF-8"),
    "missing column": (TEXT.replace("Voltage", "V"), "no header with Voltage\\."),
    "another separator": (TEXT.replace(";", "~"), "no clear separator"),
    "only a header": (HEADER, "0 complete rows"),
    "empty column": (record(time=""), "column Time has no values"),
    "cut zip": (ZIP[:-40], "zip is cut"),
    "damaged zip": (ZIP[:200] + bytes(20) + ZIP[220:], "zip is cut or damaged"),
    "cut text": (TEXT[:-20], "line 11 ends early"),
    "word": ("Title\n\n" + with_cell(8, 4, "high"), "line 10: Voltage 'high' is not a number"),
    "infinity": (with_cell(3, 4, "inf"), "line 3: Voltage 'inf' is not a number"),
    "lost decimal point": (with_cell(3, 4, "234840"), "line 3: .* decimal point"),
    "extra field": (with_cell(2, 4, "1;2"), "line 2 has more fields"),
    "two kinds of comma": ("Title\n" + re.sub("[.;]", ",", TEXT), "fields in line 2.* semicolons"),
    "unclosed quote": (with_cell(3, 4, '"1'), "unclosed quote"),
    "time": (with_cell(4, 1, "25:00:00"), "line 4: Time '25:00:00'"),
    "date": (with_cell(4, 0, "30/2/2008"), "line 4: Date '30/2/2008'"),
    "mixed dates": (with_cell(2, 0, "2/25/2008"), "line 2: Date '2/25/2008'"),
    "short year first": (record("{:%y-%m-%d}"), "line 2: .* YYYY-MM-DD"),
    "ambiguous dates": (record(moments=MOMENTS[3:8]), "line 2: .* day-first or month-first"),
    "swapped earlier": (re.sub(r"-03-(0\d|1[0-2])", r"-\1-03", ISO), "line 5: .* swapped"),
}


@pytest.mark.parametrize("fault", BAD_FILES)
def test_bad_files_are_explained(load, fault):
    content, message = BAD_FILES[fault]
    with pytest.raises(ValueError, match=message):
        load(content)


def test_warns_of_a_file_cut_by_a_spreadsheet(load, monkeypatch):
    monkeypatch.setattr(_power_file, "SPREADSHEET_ROWS", 11)
    with pytest.warns(UserWarning, match="spreadsheets"):
        load(TEXT)


def test_a_constant_column_becomes_zero(load):
    split = load(record("16/12/2006"))
    torch.testing.assert_close(split.x_train[:, 6], torch.zeros(7))


@pytest.mark.parametrize(
    "name", [f"{NAME}.txt", "individual+household+electric+power+consumption.zip"]
)
def test_finds_the_file_in_a_folder(tmp_path, name):
    with pytest.raises(FileNotFoundError, match=NAME):
        house_electric(tmp_path)
    (tmp_path / name).write_bytes(ZIP if name.endswith("zip") else TEXT.encode())
    check_is_the_task(house_electric(str(tmp_path)))


def test_the_seed_alone_chooses_the_split(load):
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()
    assert torch.equal(load(TEXT, seed=1).y_test, load(TEXT, seed=1).y_test)
    assert not torch.equal(load(TEXT, seed=1).y_test, load(TEXT).y_test)
    assert torch.equal(torch.get_rng_state(), torch_state)
    np.testing.assert_equal(np.random.get_state(), numpy_state)


@pytest.mark.parametrize("seed", [None, -1, 0.5, 2**32])
def test_rejects_a_bad_seed(load, seed):
    with pytest.raises(ValueError, match="`seed`"):
        load(TEXT, seed=seed)


@pytest.mark.parametrize("length", [len(ZIP), None])
def test_downloads_once(server, cache, length):
    server.length = length
    check_is_the_task(house_electric())
    check_is_the_task(house_electric())
    assert server.requests == 1
    assert list(cache.iterdir()) == [cache / f"{NAME}.zip"]


@pytest.mark.parametrize("has_home", [True, False])
def test_a_home_that_cannot_be_used_names_the_variable(tmp_path, monkeypatch, has_home):
    (tmp_path / "file").touch()
    monkeypatch.delenv("PYRO_GPPRIOR_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file") if has_home else "~no-such-user")
    with pytest.raises(OSError, match="et PYRO_GPPRIOR_CACHE"):
        house_electric()


def test_the_cache_follows_xdg(server, tmp_path, monkeypatch):
    monkeypatch.delenv("PYRO_GPPRIOR_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    house_electric()
    assert (tmp_path / "pyro_gpprior" / f"{NAME}.zip").read_bytes() == ZIP


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"status": 404}, "404"),
        ({"body": ZIP[:100]}, "closed after 100"),
        ({"body": ZIP[:100], "length": None}, "cut file"),
        ({"body": b"<html>Sign in</html>", "length": None}, "something else"),
        ({"body": ZIP[:100], "stall": True}, "timed out"),
    ],
)
def test_a_bad_download_leaves_no_cache(server, cache, monkeypatch, fault, cause):
    vars(server).update(fault)
    if server.stall:
        monkeypatch.setattr(_download, "TIMEOUT_SECONDS", 0.2)
    with pytest.raises(OSError, match=f"{cause}.* Fetch http://127.0.0.1.* by hand"):
        house_electric()
    assert list(cache.iterdir()) == []


def test_a_damaged_cache_names_the_fix(cache):
    cache.mkdir()
    (cache / f"{NAME}.zip").write_bytes(ZIP[:100])
    with pytest.raises(ValueError, match=r"zip is cut.*Delete this cached file"):
        house_electric()
