"""The file from which a fit resumes, and the proof that it is this fit's."""

import math
import os
from collections import Counter
from collections.abc import Mapping
from typing import Any, TypedDict

import torch
from pyro import poutine
from torch import Tensor

from ..._util.random import seeded
from ...io import container
from ...io.schema import parse, require
from ...program.parameters import ReplayParams, whole_value
from ...program.sites import Run, is_likelihood, log_density
from .checksum import checksum
from .feed import Feed
from .ranks import Ranks
from .schedule import MOST_STEPS, Drift, Schedule

VERSION = 1

State = dict[str, Any]


class _Settings(TypedDict):
    num_steps: int | None
    batch_size: int | None
    num_particles: int
    beta: float
    anneal_steps: int
    validation: list[str] | None
    patience: int
    seed: int
    guide: str
    optim: str
    rows: int
    layers: dict[str, str]


class _Probe(TypedDict):
    example: list[list[int]] | None
    checksum: str | None
    latents: dict[str, Tensor]
    params: dict[str, Tensor]
    densities: dict[str, float]


class _Laplace(TypedDict):
    precision: Tensor
    shift: Tensor
    function_values: list[Tensor]


class _Snapshot(TypedDict):
    parameters: dict[str, Tensor]
    laplace: _Laplace | None


class _Adam(TypedDict):
    step: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


class _Training(TypedDict):
    current: _Snapshot
    best: _Snapshot | None
    optimiser: dict[str, Any]
    schedule: Schedule
    drift: Drift
    losses: Tensor
    validation_losses: dict[int, float]


class _Content(TypedDict):
    settings: _Settings
    probe: _Probe
    training: _Training


class Checkpoint:
    """Ranks need no shared disk: they resume from the furthest file that any of them has."""

    def __init__(self, path: container.PathLike, every: int, ranks: Ranks) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be the path of a file, got {path!r}.")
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
        container.write(self.path, "checkpoint", VERSION, description, tensors)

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
            # The optimiser's state keeps the precision that it was saved in.
            for name, value in saved[group].items():
                if value.dtype != now[group][name].dtype:
                    raise self.mismatch(f"{name!r} in {value.dtype}, not {now[group][name].dtype}")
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


def _read(path: container.PathLike) -> State | None:
    if not container.locate(path).exists():
        return None
    with container.reading(path, "checkpoint", VERSION) as (description, tensors):
        state = _unpack(description, tensors)
        require(not tensors, f"it has the stray tensors {list(tensors)}")
        _check(parse(_Content, state, "description"))
    return state


def _check(content: _Content) -> None:
    """That the parts agree. Whether they are this fit's is for ``Checkpoint.open`` to say."""
    settings, training = content["settings"], content["training"]
    schedule, losses, best = training["schedule"], training["losses"], training["best"]
    require(settings["seed"] >= 0, "its seed is negative")
    require(not losses.isnan().any(), "its losses hold NaN")
    require(
        losses.ndim == 1
        and 0 <= schedule.start <= len(losses) <= schedule.end
        and schedule.end <= (settings["num_steps"] or MOST_STEPS)
        and 0 <= schedule.peak <= 1
        and 0 <= training["drift"].steps <= len(losses),
        f"its losses of shape {tuple(losses.shape)} or its drift do not fit its {schedule}",
    )
    require((best is None) == (not training["validation_losses"]), "its best state has no score")
    parameters, laplace = training["current"]["parameters"], training["current"]["laplace"]
    for snapshot in filter(None, (training["current"], best)):
        require(snapshot["parameters"].keys() == parameters.keys(), "its best state is another's")
        for name, value in snapshot["parameters"].items():
            _check_like(value, parameters[name], name)
        require((snapshot["laplace"] is None) == (laplace is None), "it lacks a Laplace state")
        if laplace and (own := snapshot["laplace"]):
            shift = laplace["shift"]
            _check_like(own["shift"], shift, "shift")
            _check_like(own["precision"], shift.expand(len(shift), -1), "precision")
    for name, totals in training["drift"].totals.items():
        require(totals.shape == (3, *parameters[name].shape), f"the drift of {name!r} is misshapen")
    for name, state in training["optimiser"].items():
        parameter, where = parameters[name], f"optimiser[{name!r}]"
        if settings["optim"] != "default":
            parse(list[dict], state, where)
            continue
        # The fused Adam does not check shapes, and would write outside a short tensor.
        for key, value in parse(_Adam, state, where).items():
            like = value.new_empty(()) if key == "step" else parameter
            _check_like(value, like, f"{where}.{key}")


def _check_like(value: Tensor, like: Tensor, name: str) -> None:
    found, wanted = (f"{one.dtype} of shape {tuple(one.shape)}" for one in (value, like))
    require(found == wanted, f"{name} is {found}, not {wanted}")
    require(not value.isnan().any(), f"{name} holds NaN")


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


def _unpack(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Uses ``tensors`` up, so that no file can multiply one by naming it many times."""
    match value:
        case {"tensor": key}:
            require(key in tensors, f"the tensor {key!r} is missing")
            return tensors.pop(key)
        case {"dict": pairs}:
            return {key: _unpack(item, tensors) for key, item in pairs}
        case {"counter": pairs}:
            return Counter(dict(pairs))
        case {"list": items}:
            return [_unpack(item, tensors) for item in items]
        case {"tuple": items}:
            return tuple(_unpack(item, tensors) for item in items)
    require(not isinstance(value, dict | list), "a container does not state its kind")
    return value
