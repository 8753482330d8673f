"""Everything that a posterior keeps, and saves, about a fit."""

import dataclasses
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypedDict

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._util.pyro_compat import is_deterministic
from .._util.random import seeded
from ..io import container
from ..io.schema import parse, require
from ..network.network import OUTPUT_SITES
from ..program.arguments import Arguments, Key, Model
from ..program.parameters import ReplayParams
from ..program.replay import Replay, function_values
from ..program.rows import row_latents
from ..program.sites import (
    Run,
    Site,
    is_observation,
    is_subsampled,
    layer_site,
    log_density,
    weight_sites,
)

VERSION = 1
TRACKED_ROWS = 1000
_TENSOR_GROUPS = ("samples", "params", "tracked", "statistics")
_DTYPES = {name for name, value in vars(torch).items() if isinstance(value, torch.dtype)}
# No tensor bounds these: a fit may have no latents, and a file holds no data.
_MOST_DRAWS = 10**7
_MOST_ARGUMENT_VALUES = 2**36
_MOST_AXES = 64
# Up to these sizes, loading runs the model.
_LONGEST_TRIAL_AXIS = 2**16
_MOST_TRIAL_VALUES = 2**22


class _TensorEntry(TypedDict):
    shape: list[int]
    dtype: str


@dataclass(frozen=True)
class Record:
    """The tensors of draws are ``(draws, ...)``, one chain after another."""

    samples: dict[str, Tensor]
    params: dict[str, Tensor]
    # Function values and deterministic sites at some training rows, for diagnostics.
    tracked: dict[str, Tensor]
    method: str
    num_draws: int
    # What prediction returns, and the observed sites that it leaves at their values.
    predicted: list[str]
    held: list[str]
    fingerprints: dict[str, str]
    marginalised: list[str]
    # Latents with one value a row hold only for the inputs that have this digest.
    local_latents: list[str]
    inputs_digest: str | None
    row_args: list[Key] | None
    skeleton: list[list[Any]]
    num_chains: int = 1
    max_tree_depth: int | None = None
    statistics: dict[str, Tensor] = field(default_factory=dict)
    losses: Tensor | None = None
    # Pairs of a step and the loss on the validation rows.
    validation_losses: list[Any] = field(default_factory=list)
    caveats: list[str] = field(default_factory=list)

    @property
    def weight_sites(self) -> set[str]:
        return weight_sites(list(self.fingerprints))

    def check_layers(self, run: Run) -> None:
        for name, used in run.layers.used.items():
            if name not in self.fingerprints:
                raise ValueError(
                    f"The model has a layer {name!r}, but the posterior was fitted with "
                    f"{list(self.fingerprints)}. Use the model, and the names, of the fit."
                )
            if used.fingerprint() != self.fingerprints[name]:
                raise ValueError(
                    f"The layer {name!r} has another prior, width, seed or hyperparameter than "
                    "when the posterior was fitted, so the draws mean nothing for it. Rebuild it "
                    "as it was, from the saved prior: LearnedPrior.load."
                )

    def trial_arguments(self, device: torch.device | str) -> Arguments | None:
        """Zeros shaped like the fit's arguments, unless a run on them could be costly."""
        entries = [entry for _, entry in self.skeleton]
        shapes = [entry["shape"] for entry in entries if isinstance(entry, dict)]
        # A whole number among the arguments may be a size too.
        sizes = [n for shape in shapes for n in shape] + [n for n in entries if isinstance(n, int)]
        if max(sizes, default=0) > _LONGEST_TRIAL_AXIS:
            return None
        if sum(map(_extent, shapes)) > _MOST_TRIAL_VALUES:
            return None
        zeros = Arguments.from_skeleton(self.skeleton)
        tensors = {key: value for key, value in zeros.values.items() if isinstance(value, Tensor)}
        return zeros.replace({key: value.to(device) for key, value in tensors.items()})

    def save(self, path: container.PathLike) -> None:
        try:
            self._check()
        except ValueError as error:
            raise ValueError(f"This posterior would not load again: {error}.") from error
        description = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        losses = description.pop("losses")
        tensors = {} if losses is None else {"losses": losses}
        for group in _TENSOR_GROUPS:
            tensors |= {f"{group}/{name}": value for name, value in description[group].items()}
            description[group] = list(description[group])
        container.write(path, "posterior", VERSION, description, tensors)

    @classmethod
    def load(cls, path: container.PathLike, device: torch.device | str) -> "Record":
        with container.reading(path, "posterior", VERSION) as (description, tensors):
            optional: dict[str, Any] = {"validation_losses": [], "caveats": []}
            fields = optional | parse(dict, description, "description")
            for group in _TENSOR_GROUPS:
                names = parse(list[str], fields[group], f"description.{group}")
                fields[group] = {name: tensors.pop(f"{group}/{name}") for name in names}
            record = parse(cls, fields | {"losses": tensors.pop("losses", None)}, "description")
            require(not tensors, f"it has the stray tensors {list(tensors)}")
            record._check()
        moved = {g: {k: v.to(device) for k, v in fields[g].items()} for g in _TENSOR_GROUPS}
        return dataclasses.replace(record, **moved)

    def _check(self) -> None:
        draws, chains = self.num_draws, self.num_chains
        require(
            0 < chains <= draws <= _MOST_DRAWS and draws % chains == 0,
            f"it declares {draws} draws in {chains} chain(s)",
        )
        for group in (self.samples, self.tracked, self.statistics):
            for name, value in group.items():
                shape = tuple(value.shape)
                require(shape[:1] == (draws,), f"{name!r} has shape {shape}, for {draws} draws")
        for name, value in (*self.samples.items(), *self.params.items()):
            require(not value.isnan().any(), f"{name!r} holds NaN")
        require(set(self.local_latents) <= set(self.samples), "a local latent has no draws")
        if self.losses is None or self.statistics:
            require({"diverging", "tree_depth"} <= set(self.statistics), "it lacks NUTS statistics")
        require(self.losses is None or self.losses.ndim == 1, "its losses are not a vector")
        parse(list[tuple[int, float]], self.validation_losses, "validation_losses")
        entries = list[tuple[Key, _TensorEntry | bool | float | str | None]]
        for key, entry in parse(entries, self.skeleton, "skeleton"):
            if isinstance(entry, dict):
                shape = entry["shape"]
                require(
                    entry["dtype"] in _DTYPES
                    and len(shape) <= _MOST_AXES
                    and min(shape, default=0) >= 0
                    and _extent(shape) <= _MOST_ARGUMENT_VALUES,
                    f"the model's argument {key!r} is declared as {entry}",
                )


def _extent(shape: Sequence[int]) -> int:
    """The number of values, except that an empty axis does not hide the others."""
    return math.prod(max(size, 1) for size in shape)


@torch.no_grad()
def make_record(
    model: Model,
    data: Arguments,
    shown: Arguments,
    run: Run,
    samples: dict[str, Tensor],
    num_draws: int,
    params: dict[str, Tensor],
    method: str,
    disable_progbar: bool,
    row_args: Sequence[Key] | None = None,
) -> Record:
    """Complete a fit's draws. ``shown`` is the part of ``data`` to keep function values for."""
    progress = partial(tqdm, total=num_draws, disable=disable_progbar, leave=False, delay=2)
    replay = Replay(model, samples, params, redraw=False)
    if run.layers.marginalised and not any(value.numel() for value in samples.values()):
        samples = samples | _exact_weights(replay.run(data, 0), (num_draws,))
    elif run.layers.marginalised:
        draws = progress(range(num_draws), desc="Output weights")
        samples = samples | stack([_exact_weights(replay.run(data, draw)) for draw in draws])
    internal = weight_sites(list(run.layers.used))

    def read(run: Run) -> dict[str, Tensor]:
        sites = run.where(lambda site: site["type"] == "sample" and is_deterministic(site))
        values = {name: site["value"] for name, site in sites.items() if name not in internal}
        return function_values(run) | values

    replay = Replay(model, samples, params, redraw=False)
    local_latents = row_latents(ReplayParams(params)(model), shown, run)
    held = _held_sites(replay, shown)
    values: Iterable[dict[str, Tensor]] = replay.values(
        shown, range(num_draws), read, most_rows=TRACKED_ROWS
    )
    values = progress(values, desc="Function values")
    return Record(
        samples=samples,
        params=params,
        tracked=stack([{name: _thinned(v) for name, v in one.items()} for one in values]),
        method=method,
        num_draws=num_draws,
        predicted=[name for name in run.where(is_output) if name not in {*internal, *held}],
        held=held,
        fingerprints={name: used.fingerprint() for name, used in run.layers.used.items()},
        marginalised=[event.name for event in run.layers.marginalised],
        local_latents=local_latents,
        inputs_digest=data.inputs_digest() if local_latents else None,
        row_args=None if row_args is None else list(row_args),
        skeleton=shown.skeleton(),
    )


def stack(draws: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    return {name: torch.stack([draw[name] for draw in draws]) for name in draws[0]}


def is_output(site: Site) -> bool:
    return is_observation(site) or (site["type"] == "sample" and is_deterministic(site))


def _held_sites(replay: Replay, data: Arguments) -> list[str]:
    """Observed sites that are not data: they have no rows, and other sites depend on them."""
    with seeded(0):
        base = replay.run(data, 0)
    observed, held = base.where(is_observation), []
    layers = tuple(f"{name}." for name in base.layers.used)
    for name, site in observed.items():
        has_rows = len(data.inputs) in torch.as_tensor(site["value"]).shape or is_subsampled(site)
        if name.startswith(layers):
            held.append(name)
        elif len(observed) > 1 and not has_rows:
            moved = {name: site["fn"].sample()}
            with seeded(0):
                other = replay.run(data, 0, moved).where(is_observation)
            rest = [key for key in observed if key != name and key in other]
            if any(log_density(other[key]) != log_density(observed[key]) for key in rest):
                held.append(name)
    return held


def _exact_weights(run: Run, sample_shape: tuple[int, ...] = ()) -> dict[str, Tensor]:
    values: dict[str, Tensor] = {}
    for event in run.layers.marginalised:
        fn, observed = run.marginal_site(event)
        sizes = {s: event.network.shapes[s][0] for s in OUTPUT_SITES if s in event.network.shapes}
        weights = fn.sample_weights(observed, sample_shape)
        parts = [part.contiguous() for part in weights.split(list(sizes.values()), -1)]
        values |= {layer_site(event.name, s): part for s, part in zip(sizes, parts, strict=True)}
    return values


def _thinned(value: Tensor) -> Tensor:
    for axis, size in enumerate(value.shape):
        if size > TRACKED_ROWS:
            rows = torch.linspace(0, size - 1, TRACKED_ROWS, dtype=torch.float64).round().long()
            value = value.index_select(axis, rows.to(value.device))
    return value
