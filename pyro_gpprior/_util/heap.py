"""How much memory there is, and help for the allocator to reuse a loop's large temporaries."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil
import torch
from torch import Tensor

_JUST_UNDER_GLIBCS_LIMIT = 31 * 2**20
_Key = TypeVar("_Key")


def total_memory(device: torch.device) -> float:
    """In bytes: the device's, the machine's or its container's."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [psutil.virtual_memory().total]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path("/sys/fs/cgroup", name).read_text("ascii")))
    return min(limits)


def warm_heap() -> None:
    """Free one large block, after which glibc reuses the memory of anything smaller.

    Otherwise each rows-by-width temporary faults its pages in anew, which can double a step's time.
    """
    torch.empty(_JUST_UNDER_GLIBCS_LIMIT, dtype=torch.uint8, device="cpu")


def join_rows(
    parts: Iterable[Mapping[_Key, Tensor]], axes: Mapping[_Key, int], rows: int
) -> dict[_Key, Tensor]:
    """Concatenate along ``axes``, up to ``rows``. A key with no axis keeps its first value.

    Each part is copied in as it comes. Kept for ``torch.cat``, small parts can settle in the gaps
    that large temporaries leave, and the heap then grows by a temporary for each part.
    """
    joined: dict[_Key, Tensor] = {}
    filled = dict.fromkeys(axes, 0)
    for part in parts:
        if not joined:
            joined = dict(part)
            for key, axis in axes.items():
                shape = list(part[key].shape)
                shape[axis] = rows
                joined[key] = part[key].new_empty(shape)
        for key, axis in axes.items():
            size = min(part[key].shape[axis], rows - filled[key])
            joined[key].narrow(axis, filled[key], size).copy_(part[key].narrow(axis, 0, size))
            filled[key] += size
    return joined


def chunk_size(for_a_cache: int, like: Tensor) -> int:
    """An accelerator has no such cache to fit, and idles while Python starts a small operation."""
    return max(for_a_cache, 1) * (1 if like.is_cpu else 16)
