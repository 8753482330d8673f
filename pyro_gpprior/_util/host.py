"""Sharing the host process: threads take turns, and only a user's code sees a default device.

Pyro's handlers and parameter store, the random generators and the warning filters belong to the
whole process. So whatever changes one of them, or runs a model, does so in :func:`own_turn`.
"""

import threading
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack, _pop_mode, _push_mode
from torch.utils._device import DeviceContext

CPU = torch.device("cpu")
_LOCK = threading.RLock()
# Set for the length of a turn. A thread that runs in a copy of the context shares that turn.
_DEVICE: ContextVar[torch.device] = ContextVar("device")


@contextmanager
def own_turn(*inputs: Any) -> Iterator[None]:
    """For the package's code, also as a decorator. Other threads wait, and new tensors are on CPU.

    Any tensors among the ``inputs`` decide the :func:`followed_device`.
    """
    modes, outer = _get_current_function_mode_stack(), _DEVICE.get(None)
    defaults = [mode.device for mode in modes if isinstance(mode, DeviceContext)]
    devices = [one.device for one in inputs if isinstance(one, torch.Tensor)]
    device = max(devices or defaults or [outer or CPU], key=lambda one: one != CPU)
    # A backward pass in one of autograd's threads would wait for this turn to end.
    with nullcontext() if outer else _LOCK, torch.autograd.set_multithreading_enabled(False):
        token = _DEVICE.set(device)
        try:
            # The CPU as a default would not do: torch.as_tensor would move tensors there.
            _set_modes(mode for mode in modes if not isinstance(mode, DeviceContext))
            _import_sympy()
            yield
        finally:
            _set_modes(modes)
            _DEVICE.reset(token)


def followed_device() -> torch.device:
    """Within a turn: that of the latest inputs, or with none the caller's default."""
    return _DEVICE.get()


@contextmanager
def following(inputs: Iterable[Any]) -> Iterator[None]:
    """For a model or guide, whose default device is then that of its ``inputs``."""
    with own_turn(*inputs):
        device = followed_device()
        check_float64(device)
        with nullcontext() if device == CPU else device:
            yield


def check_float64(device: torch.device) -> None:
    try:
        torch.empty(1, dtype=torch.float64, device=device)
    except TypeError as error:
        raise TypeError(
            f"The device {device} has no float64, in which fits and predictions solve. Keep the "
            "data and the model on the CPU, as with x.cpu()."
        ) from error


@cache
def _import_sympy() -> None:
    """PyTorch does on its first broadcast, and SymPy would leave a warning filter behind."""
    with warnings.catch_warnings():
        torch.broadcast_shapes((1,), (2,))


def _set_modes(modes: Iterable[Any]) -> None:
    """Replace this thread's stack of PyTorch's function modes."""
    for _ in _get_current_function_mode_stack():
        _pop_mode()
    for mode in modes:
        _push_mode(mode)
