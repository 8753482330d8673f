"""The library's warnings, in a few classes to filter by."""

import inspect
import warnings
from pathlib import Path

import torch

_LIBRARIES = (str(Path(__file__).parents[1]), str(Path(torch.__file__).parent))


class GPPriorWarning(UserWarning):
    """The base of every warning of this library."""


class InputWarning(GPPriorWarning):
    """The data or an argument may not mean what was intended: its scale, precision or shape."""


class PriorWarning(GPPriorWarning):
    """The network's prior may not be the kernel's: the fit is poor, or used beyond its range."""


class PosteriorWarning(GPPriorWarning):
    """The draws may be far from the posterior: the fit is unfinished, or its method is unsuited."""


class PerformanceWarning(GPPriorWarning):
    """The result is right, but slower than it need be, or without a part that is too large."""


def warn(message: str, category: type[GPPriorWarning]) -> None:
    """Warn from the first frame that is the user's, however deep the call."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)
