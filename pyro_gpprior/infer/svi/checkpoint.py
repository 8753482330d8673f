"""The file from which a fit resumes, and the proof that it is this fit's."""

import math
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pyro import poutine
from torch import Tensor

from ... import _files
from ..._random import seeded
from ..parameters import ReplayParams, whole_value
from ..sites import Run, is_likelihood, log_density
from .checksum import checksum
from .feed import Feed
from .ranks import Ranks

VERSION = 1

State = dict[str, Any]


class Checkpoint:
    """Ranks need no shared disk: they resume from the furthest file that any of them has."""

    def __init__(self, path: _files.PathLike, every: int, ranks: Ranks) -> None:
        self.path, self.every = path, every
        found = [one for one in ranks.gather(_read(path)) if one is not None]
        self.saved = max(found, key=lambda one: len(one["training"]["losses"]), default=None)
        self.header: State = {}

    def open(self, settings: State, feed: Feed, run: Run) -> State | None:
        """The state to resume from, if any. ``run`` is the model's run on the feed's example."""
        settings = settings | {
            "rows": sum(rows for rows, _ in feed.shards) or len(feed.example.inputs),
            "layers": {name: used.fingerprint() for name, used in run.layers.used.items()},
        }
        probe: State = {
            # Another split of the rows, or a DataLoader, gives another example.
            "example": None if feed.data is None else [list(shard) for shard in feed.shards],
            "checksum": checksum(feed),
            "latents": {name: site["value"] for name, site in run.latents.items()},
            "params": {name: whole_value(site) for name, site in run.params.items()},
        }
        probe["densities"] = _densities(feed, probe)
        self.header = {"settings": settings, "probe": probe}
        if self.saved is None:
            return None
        for key, value in self.saved["settings"].items():
            if settings[key] != value:
                change = (
                    ""
                    if key in ("layers", "validation")
                    else f" ({value!r}, not {settings[key]!r})"
                )
                raise self.mismatch(f"other {key}{change}")
        if len({self.saved["probe"]["checksum"], probe["checksum"]} - {None}) > 1:
            raise self.mismatch("other data")
        self._check_model(self.saved["probe"], probe, feed)
        return self.saved["training"]

    def save(self, training: State) -> None:
        tensors: dict[str, Tensor] = {}
        description = _pack(self.header | {"training": training}, tensors)
        _files.write(self.path, "checkpoint", VERSION, description, tensors)

    def mismatch(self, difference: str) -> ValueError:
        return ValueError(
            f"The checkpoint {self.path} is of a fit with {difference}. Repeat that fit's call to "
            "resume it, or pass another path to start afresh."
        )

    def _check_model(self, saved: State, now: State, feed: Feed) -> None:
        values = {}
        for group in ("latents", "params"):
            shapes = [{k: v.shape for k, v in probe[group].items()} for probe in (saved, now)]
            if shapes[0] != shapes[1]:
                raise self.mismatch(f"other {group}")
            values[group] = {k: v.to(now[group][k]) for k, v in saved[group].items()}
        found = _densities(feed, values)
        same_rows = saved["example"] is not None and saved["example"] == now["example"]
        for name in found.keys() | saved["densities"].keys() if same_rows else saved["latents"]:
            pair = (one.get(name, math.nan) for one in (found, saved["densities"]))
            if not math.isclose(*pair, rel_tol=1e-4, abs_tol=1e-4):
                raise self.mismatch(f"another model at the site {name!r}")


@torch.no_grad()
def _densities(feed: Feed, values: State) -> dict[str, float]:
    model = ReplayParams(values["params"])(poutine.condition(feed.model, values["latents"]))
    with seeded(0):  # For a model with randomness of its own, such as dropout.
        sites = Run.of(model, feed.example).where(is_likelihood)
    return {name: log_density(site).item() for name, site in sites.items()}


def _read(path: _files.PathLike) -> State | None:
    if not Path(path).exists():
        return None
    return _unpack(*_files.read(path, "checkpoint", VERSION))


def _pack(value: Any, tensors: dict[str, Tensor]) -> Any:
    """As JSON, in which each container states its kind and each tensor is a key of ``tensors``."""
    if isinstance(value, Tensor):
        tensors[key := str(len(tensors))] = value
        return {"tensor": key}
    if isinstance(value, Mapping):
        kind = "counter" if isinstance(value, Counter) else "dict"
        return {kind: [[key, _pack(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [_pack(v, tensors) for v in value]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(
        f"A checkpoint cannot hold the {type(value).__name__} in the optimiser's state. Use "
        "another optim, or drop checkpoint."
    )


def _unpack(value: Any, tensors: Mapping[str, Tensor]) -> Any:
    match value:
        case {"tensor": key}:
            return tensors[key]
        case {"dict": pairs}:
            return {key: _unpack(item, tensors) for key, item in pairs}
        case {"counter": pairs}:
            return Counter(dict(pairs))
        case {"list": items}:
            return [_unpack(item, tensors) for item in items]
        case {"tuple": items}:
            return tuple(_unpack(item, tensors) for item in items)
    return value
