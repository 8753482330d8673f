"""What tells one fit from another, and a fit's rows from any others."""

import hashlib
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import is_dataclass, replace
from numbers import Real
from types import SimpleNamespace
from typing import Any, overload

import numpy as np
import torch
from torch import Tensor

from .._util.pyro_compat import validation
from .._util.random import seed_for
from .._util.tables import columns_by_name
from ..io.posterior import Fit
from .arguments import Arguments, Key, Model
from .left_out import Signature, is_target
from .sites import has_density, is_observation, log_density
from .summary import Program

_ROWS_AT_ONCE = 2**14
# The multiplier of the SplitMix64 generator, which spreads every bit of a word over the rest.
_MIXER = np.uint64(0xBF58476D1CE4E5B9)


@overload
def fit_seed(seed: int, program: Program) -> int: ...
@overload
def fit_seed(seed: None, program: Program) -> None: ...


@torch.no_grad()
def fit_seed(seed: int | None, program: Program) -> int | None:
    """From the user's seed, the data and the model. Names do not count, nor small rounding."""
    sites = program.run.where(has_density).values()
    observed = [site["value"] for site in sites if is_observation(site)]
    densities = []
    for site in sites:
        with validation(False), suppress(NotImplementedError, ValueError):  # The fit will say so.
            densities.append(f"{float(log_density(site)):.3g}")
    return seed_for(seed, program.data.values, observed, densities)


def identified(fit: Fit, model: Model, batches: Sequence[Arguments]) -> Fit:
    """With the checksums of all the rows that it has seen."""
    parts = [_as_in_the_fit(fit, model, data) for data in batches]
    row_sum = f"{_row_sum(parts)} {_row_sum(parts, torch.float32)}"
    return replace(fit, digests={} if parts[1:] else digests(parts[0]), row_sum=row_sum)


def changed(fit: Fit, model: Model, data: Arguments, *, but_targets: bool = False) -> list[Key]:
    """The arguments that are given, and are not the fit's. A file may know only the first."""
    signature, found = Signature(model), digests(_as_in_the_fit(fit, model, data))
    keys = [key for key, own in fit.digests.items() if found.get(key, own) != own]
    if but_targets:
        keys = [k for k in keys if not (is_target(fit, signature, k) or k in fit.unneeded)]
    if fit.inputs_digest and fit.inputs_digest != data.inputs_digest():
        keys = keys or [next(iter(data.values), 0)]
    return list(map(signature.name, keys))


def difference(fit: Fit, model: Model, data: Arguments) -> str | None:
    """How these are not the rows that it has seen, whose order counts if they have latents."""
    given, signature = _as_in_the_fit(fit, model, data), Signature(model)
    if missing := [signature.name(key) for key in fit.digests if given.get(key) is None]:
        return f"they lack {missing}"
    keys = changed(fit, model, data)
    if fit.row_sum is not None and not fit.local_latents and (keys or not fit.digests):
        # Rows in float32 can only be the fit's to that precision.
        single = {signature.name(k) for k, v in data.tensors.items() if v.dtype == torch.float32}
        double = {signature.name(k) for k, v in _row_tensors(given).items() if v.itemsize == 8}
        dtype = torch.float32 if single & double else torch.float64
        if _row_sum([given], dtype) not in fit.row_sum.split():
            return f"{keys or 'some'} have other values"
        keys = [key for key in keys if key not in map(signature.name, _row_tensors(given))]
    return f"{keys} have other values, or another order" if keys else None


def digests(values: Mapping[Key, Any]) -> dict[Key, str]:
    """Of each argument that holds data. Flags, names and functions do not."""
    found = {}
    for key, value in values.items():
        sha = hashlib.sha256()
        for part in () if isinstance(value, bool | str) else _contents(value):
            sha.update(part)
            found[key] = sha
    return {key: sha.hexdigest() for key, sha in found.items()}


def _contents(value: Any) -> Iterator[bytes]:
    """Alike for the same numbers in any container, dtype and device."""
    is_record = is_dataclass(value) and not callable(value)
    if is_record or isinstance(value, SimpleNamespace | Namespace):
        value = getattr(value, "__dict__", {})
    if isinstance(value, Tensor) and value.layout != torch.strided:
        value = [(value := value.to_sparse().coalesce()).indices(), value.values()]
    if hasattr(value, "to_numpy"):
        value = [one.to_numpy() for one in columns_by_name(value).values()] or [value.to_numpy()]
    if isinstance(value, Mapping):
        value = [value[key] for key in sorted(value, key=str)]
    if isinstance(value, list | tuple):
        for item in value:
            yield from _contents(item)
    elif isinstance(value, Tensor):
        for part in torch.atleast_1d(value.detach()).split(_ROWS_AT_ONCE):
            yield from _contents(_numbers(part))
    elif isinstance(value, np.ndarray | np.generic | Real | str):
        if (array := np.asarray(value)).dtype.kind in "fiub":  # NaN has many patterns of bits.
            yield np.where(np.isnan(array), np.nan, array.astype(float)).tobytes()
        else:
            yield "\0".join(map(str, [*array.flat, ""])).encode(errors="replace")


def _numbers(part: Tensor) -> np.ndarray:
    """As ``(rows, values)``."""
    part = torch.view_as_real(part.resolve_conj()) if part.is_complex() else part
    return part.cpu().double().unsqueeze(-1).flatten(1).numpy()


def _as_in_the_fit(fit: Fit, model: Model, data: Arguments) -> dict[Key, Any]:
    """By its keys, in its order, and rounded to its precision."""
    name, found = Signature(model).name, {}
    given = {name(key): value for key, value in data.values.items()}
    for key, entry in fit.skeleton:
        found[key] = value = given.get(name(key))
        if isinstance(entry, dict) and isinstance(value, Tensor) and "float" in entry["dtype"]:
            found[key] = value.to(getattr(torch, entry["dtype"]))
    return found


def _row_tensors(values: Mapping[Key, Any]) -> dict[Key, Tensor]:
    dense = {k: v for k, v in Arguments(values).tensors.items() if v.layout == torch.strided}
    return {key: dense[key] for key in Arguments(dense).row_keys(None)} if dense else {}


def _row_sum(parts: Sequence[Mapping[Key, Any]], dtype: torch.dtype = torch.float64) -> str:
    sums = (sum_of_row_hashes(list(_row_tensors(part).values()), dtype) for part in parts)
    return f"{sum(sums) % 2**64:x}"


def sum_of_row_hashes(tensors: Sequence[Tensor], dtype: torch.dtype = torch.float64) -> int:
    """The same in any order of the rows, and the sum of those of any split of them."""
    total = 0
    for parts in zip(*(one.detach().split(_ROWS_AT_ONCE) for one in tensors), strict=True):
        table = np.hstack([_numbers(part) for part in parts])
        table = torch.from_numpy(table).to(dtype).double().contiguous().numpy()
        places = np.arange(table.shape[1], dtype=np.uint64)
        total += int(_mixed(_mixed(_mixed(table.view(np.uint64)) + places).sum(1)).sum())
    return total


def _mixed(words: np.ndarray) -> np.ndarray:
    return (words ^ (words >> np.uint64(31))) * _MIXER
