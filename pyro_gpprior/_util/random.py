"""Seeded randomness that leaves the caller's streams alone."""

import hashlib
import math
import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .checks import check_count
from .host import own_turn

_MOST_ROWS_HASHED, _HASHED_AT_ONCE = 2**16, 2**17
# Those of SplitMix64, as signed integers.
_GAMMA, _MIXERS = -0x61C8864680B583EB, (-0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)


@contextmanager
def seeded(seed: int | None, stream: int = 0) -> Iterator[None]:
    """Seed every global generator that a user's model might draw from, and restore them after.

    Each ``stream`` of one seed is independent of the others. ``None`` takes fresh entropy.
    """
    entropy = None if seed is None else check_count(seed, "seed", minimum=0)
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with own_turn(), torch.random.fork_rng(devices=gpus):
        python_state, numpy_state = random.getstate(), np.random.get_state()
        try:
            reseed(entropy, stream)
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@contextmanager
def trial(seed: int = 0) -> Iterator[None]:
    """For a run of a model that only answers a question: it repeats, and its warnings are moot."""
    with seeded(seed), warnings.catch_warnings(action="ignore"):
        yield


def reseed(seed: int | None, *stream: int) -> None:
    """Jump to the start of one of a seed's streams. Call it only inside :func:`seeded`."""
    derived = int(np.random.SeedSequence(seed, spawn_key=stream).generate_state(1)[0])
    torch.default_generator.manual_seed(derived)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(derived)
    random.seed(derived)
    np.random.seed(derived)


def seed_for(seed: int | None, *subjects: Any) -> int | None:
    """A seed that repeats for the same ``subjects``, and gives unrelated noise for any others.

    They are tensors, numbers and text, in any containers. Neither keys nor precision count.
    """
    if seed is None:
        return None
    return int.from_bytes(_hash([str(check_count(seed, "seed", minimum=0)), *subjects])[:8])


def _hash(value: Any) -> bytes:
    if isinstance(value, Mapping):
        parts = sorted(map(_hash, value.values()))
    elif isinstance(value, list | tuple):
        parts = list(map(_hash, value))
    elif isinstance(value, Tensor) and value.layout == torch.strided:
        rows = torch.atleast_1d(value.detach().real)
        some = rows[:: len(rows) // _MOST_ROWS_HASHED + 1].to("cpu", torch.float32)
        parts = [str(rows.numel()).encode(), some.numpy().tobytes()]
    else:
        parts = [str(value).encode()] if isinstance(value, str | int | float) else []
    return hashlib.sha256(b"".join(parts)).digest() if any(parts) else b""


def fresh_seed() -> int:
    return int(torch.randint(2**31, ()))


def keyed_normal(seed: Tensor, keys: Tensor, size: int) -> Tensor:
    """``(*seed.shape, keys, size)`` standard normals, each decided by its seed, key and place.

    PyTorch's generators cannot jump to a key. This hashes a counter, to 16 bits a value.
    """
    streams = _mixed(_mixed(seed.clone())[..., None] + _GAMMA * keys)
    counters = _GAMMA * torch.arange(-(-size // 4), device=keys.device)
    result = keys.new_empty(*streams.shape, size, dtype=torch.float32)
    step = _HASHED_AT_ONCE // size + 1
    parts = streams.view(-1, 1).split(step), result.view(-1, size).split(step)
    for some, part in zip(*parts, strict=True):
        part.copy_(_mixed(some + counters).view(torch.int16)[:, :size])
        part.add_(0.5).div_(2**15).erfinv_().mul_(2**0.5)
    return result


def normal_draws(seed: int, shape: Sequence[int]) -> Tensor:
    """``(draws, ...)`` standard normals, which the seed gives again in any version of PyTorch."""
    keys = torch.arange(shape[0])
    return keyed_normal(torch.tensor(seed), keys, math.prod(shape[1:])).view(*shape)


def _mixed(bits: Tensor) -> Tensor:
    def folded(shift: int) -> Tensor:
        return bits.bitwise_xor_((bits >> shift).bitwise_and_(2 ** (64 - shift) - 1))

    folded(30).mul_(_MIXERS[0])
    folded(27).mul_(_MIXERS[1])
    return folded(31)


def sobol_uniform(count: int, dim: int, seed: int) -> Tensor:
    """Scrambled Sobol points strictly inside the unit cube, as float64 ``(count, dim)``."""
    if dim == 0:
        return torch.empty(count, 0, dtype=torch.float64)
    engine = torch.quasirandom.SobolEngine(dim, scramble=True, seed=seed)
    # The engine makes its first point in the default dtype; rounding hides which that was.
    return engine.draw(count, dtype=torch.float64).float().double().clamp(1e-7, 1 - 1e-7)


def sobol_normal(count: int, dim: int, seed: int) -> Tensor:
    return torch.special.ndtri(sobol_uniform(count, dim, seed))
