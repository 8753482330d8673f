"""Version 1 of the checkpoint's file. docs/reference/formats.md describes it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import msgspec
from msgspec import Meta
from torch import Tensor

from .._util.limits import POINTS
from . import container
from .container import PathLike, Record, require

# The last step of a fit that was given no num_steps.
MOST_STEPS = 12_000
DEFAULT_OPTIMISER = "default"
_FROZEN = ", with the hidden layer of "
_ON_BASES = " on the runner's bases"
# What older files call some methods. Any other goes by its key.
_KEYS = {
    "Laplace for the output weights given the other latents": "laplace",
    "Running Laplace for the output weights given the other latents": "running_laplace",
    "a full-rank Gaussian": "full_rank",
    "a mean-field Gaussian": "mean_field",
    "maximum likelihood": "maximum_likelihood",
    "flow_over_variational": "flow_over_laplace",
}
NESTED = "wide_limit"
# The keys of the methods that run_svi has ever chosen by itself.
RUNNERS_OWN = {NESTED, "variational", "running_variational", *_KEYS.values()} - {
    "flow_over_laplace"
}


class Settings(Record):
    num_steps: int | None
    batch_size: int | None
    num_particles: int
    beta: float
    anneal_steps: int
    validation: list[str] | None
    patience: int
    seed: Annotated[int, Meta(ge=0)]
    guide: str
    optim: str
    rows: int
    layers: dict[str, str]


class Probe(Record):
    example: list[list[int]] | None
    checksum: str | None
    latents: dict[str, Tensor]
    params: dict[str, Tensor]
    densities: dict[str, float]


class Laplace(Record):
    precision: Tensor
    shift: Tensor
    function_values: list[Tensor]


class Snapshot(Record):
    parameters: dict[str, Tensor]
    laplace: Laplace | None


class Adam(Record):
    step: Tensor
    exp_avg: Tensor
    exp_avg_sq: Tensor


class Schedule(Record):
    end: int
    may_extend: bool
    start: int
    peak: float
    is_stopping: bool


class Drift(Record):
    steps: int
    totals: dict[str, Tensor]


class Training(Record):
    current: Snapshot
    best: Snapshot | None
    optimiser: dict[str, Any]
    schedule: Schedule
    drift: Drift
    losses: Tensor
    validation_losses: dict[int, float]


class Content(Record):
    settings: Settings
    probe: Probe
    training: Training


def guide_label(key: str, frozen: Sequence[str], has_bases: bool) -> str:
    """For a method's key, the layers that the runner froze, and whether it chose any bases."""
    note = f"{_FROZEN}{', '.join(map(repr, frozen))} frozen" if frozen else ""
    return key + note + (_ON_BASES if has_bases else "")


def guide_of(label: str) -> tuple[str, str, bool]:
    """What :func:`guide_label` was given, with the frozen layers as text."""
    name, _, frozen = label.removesuffix(_ON_BASES).partition(_FROZEN)
    return _KEYS.get(name, name), frozen, label.endswith(_ON_BASES)


def write(path: PathLike, content: Content) -> None:
    tensors: dict[str, Tensor] = {}
    container.write(path, "checkpoint", 1, pack(content, tensors), tensors)


def read(path: PathLike) -> Content:
    """Content whose parts agree. Whether it is of the fit in hand is for the caller to say."""
    with container.reading(path, "checkpoint", 1) as (_, description, tensors):
        tree = unpack(description, tensors)
        require(not tensors, f"it has the stray tensors {list(tensors)}")
        content = msgspec.convert(tree, Content)
        _check(content.settings, content.training)
    return content


def _check(settings: Settings, training: Training) -> None:
    schedule, losses, best = training.schedule, training.losses, training.best
    require(not losses.isnan().any(), "its losses hold NaN")
    require(
        losses.ndim == 1
        and 0 <= schedule.start <= len(losses) <= schedule.end <= (settings.num_steps or MOST_STEPS)
        and 0 <= schedule.peak <= 1
        and 0 <= training.drift.steps <= len(losses),
        f"its losses of shape {tuple(losses.shape)} or its drift do not fit its {schedule}",
    )
    require((best is None) == (not training.validation_losses), "its best state has no score")
    parameters, laplace = training.current.parameters, training.current.laplace
    for name in parameters.keys() & {"notes/recipe", "notes/reach"}:
        size = float(parameters[name].flatten()[0])  # Of a learned layer, or of a neighbourhood.
        require(0 <= size <= POINTS.most, f"{name} declares a size of {size:,.0f}")
    for snapshot in filter(None, (training.current, best)):
        require(snapshot.parameters.keys() == parameters.keys(), "its best state is another's")
        for name, value in snapshot.parameters.items():
            _check_like(value, parameters[name], name)
        require((snapshot.laplace is None) == (laplace is None), "it lacks a Laplace state")
        if laplace and (own := snapshot.laplace):
            _check_like(own.shift, laplace.shift, "shift")
            _check_like(own.precision, laplace.shift.expand(len(laplace.shift), -1), "precision")
    for name, totals in training.drift.totals.items():
        require(totals.shape == (3, *parameters[name].shape), f"the drift of {name!r} is misshapen")
    for name, state in training.optimiser.items():
        parameter = parameters[name]
        if settings.optim != DEFAULT_OPTIMISER:
            msgspec.convert(state, list[dict])
            continue
        # The fused Adam does not check shapes, and would write outside a short tensor.
        for key, value in msgspec.structs.asdict(msgspec.convert(state, Adam)).items():
            like = value.new_empty(()) if key == "step" else parameter
            _check_like(value, like, f"optimiser[{name!r}].{key}")


def _check_like(value: Tensor, like: Tensor, name: str) -> None:
    found, wanted = (f"{one.dtype} of shape {tuple(one.shape)}" for one in (value, like))
    require(found == wanted, f"{name} is {found}, not {wanted}")
    require(not value.isnan().any(), f"{name} holds NaN")


def pack(value: Any, tensors: dict[str, Tensor]) -> Any:
    """As JSON, in which each container states its kind and each tensor is a key of ``tensors``."""
    if isinstance(value, Tensor):
        tensors[key := str(len(tensors))] = value
        return {"tensor": key}
    if isinstance(value, Record):
        value = msgspec.structs.asdict(value)
    if isinstance(value, Mapping):
        kind = "counter" if isinstance(value, Counter) else "dict"
        return {kind: [[key, pack(item, tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [pack(v, tensors) for v in value]}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(
        f"A checkpoint cannot hold the {type(value).__name__} in the optimiser's state. Use "
        "another optim, or drop checkpoint."
    )


def unpack(value: Any, tensors: dict[str, Tensor]) -> Any:
    """Uses ``tensors`` up, so that no file can multiply one by naming it many times."""
    match value:
        case {"tensor": key}:
            require(key in tensors, f"the tensor {key!r} is missing")
            return tensors.pop(key)
        case {"dict": pairs}:
            return {key: unpack(item, tensors) for key, item in pairs}
        case {"counter": pairs}:
            return Counter(dict(pairs))
        case {"list": items}:
            return [unpack(item, tensors) for item in items]
        case {"tuple": items}:
            return tuple(unpack(item, tensors) for item in items)
    require(not isinstance(value, dict | list), "a container does not state its kind")
    return value
