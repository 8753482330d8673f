"""Progress bars, for someone who is watching."""

import sys
from collections.abc import Iterable
from typing import Any

from tqdm.auto import tqdm


def progress(iterable: Iterable[Any] | None = None, *, quiet: bool = False, **style: Any) -> tqdm:
    """A bar in a terminal or a notebook. It stays out of a log, which would keep every redraw."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(iterable, disable=quiet or not is_watched, **style)
