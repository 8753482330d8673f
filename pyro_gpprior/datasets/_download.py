"""A download cache that only ever holds files that have been read successfully."""

import os
import tempfile
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from typing import TypeVar
from urllib.request import urlopen

from .._util.progress import progress

TIMEOUT_SECONDS = 30.0

Data = TypeVar("Data")


def read_cached(url: str, name: str, read: Callable[[Path], Data]) -> Data:
    """Apply `read`, which raises `ValueError` on a bad file, to the cached copy of `url`."""
    cached = _cache_folder() / name
    if os.path.exists(cached):  # noqa: PTH110 (Path's raises in a folder that cannot be read)
        try:
            return read(cached)
        except ValueError as error:
            raise ValueError(f"{error} Delete this cached file to download it again.") from error
    try:
        cached.parent.mkdir(parents=True, exist_ok=True)
        # Beside the cache, so that the rename is atomic.
        with tempfile.TemporaryDirectory(dir=cached.parent) as scratch:
            partial = Path(scratch, name)
            _download(url, partial)
            try:
                data = read(partial)
            except ValueError as error:
                raise OSError("the server sent a cut file or something else") from error
            partial.replace(cached)
    except (OSError, HTTPException) as error:
        raise OSError(
            f"Could not download the data to {cached.parent}: {error}. Fetch {url} by hand and "
            f"pass its location as `path`, or save it as {cached}. To use another cache folder, "
            "set PYRO_GPPRIOR_CACHE."
        ) from error
    return data


def _cache_folder() -> Path:
    if folder := os.environ.get("PYRO_GPPRIOR_CACHE"):
        return Path(folder).expanduser()
    try:
        return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "pyro_gpprior"
    except RuntimeError as error:
        raise OSError("There is no home folder to download to. Set PYRO_GPPRIOR_CACHE.") from error


def _download(url: str, destination: Path) -> None:
    with urlopen(url, timeout=TIMEOUT_SECONDS) as response, destination.open("wb") as file:
        size = response.length
        with progress(desc=destination.name, total=size, unit="B", unit_scale=True) as bar:
            while block := response.read(1 << 16):
                bar.update(file.write(block))
        if size is not None and file.tell() < size:
            raise OSError(f"the connection closed after {file.tell()} of {size} bytes")
