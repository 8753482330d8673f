"""The library's warnings, in a few classes to filter by."""

import contextlib
import inspect
import os
import warnings
from pathlib import Path

import pyro
import torch
import tqdm

_FOLDERS = [Path(__file__).parents[1], *(one.__path__[0] for one in (pyro, torch, tqdm))]
_LIBRARIES = (contextlib.__file__, *(f"{folder}{os.sep}" for folder in _FOLDERS))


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
