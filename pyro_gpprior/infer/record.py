"""Everything that a posterior keeps, and saves, about a fit."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .. import _files
from .._pyro_compat import is_deterministic
from .._random import seeded
from ..prior.network import OUTPUT_SITES
from .arguments import Arguments, Key, Model
from .replay import Replay, function_values
from .sites import Run, Site, is_observation, is_subsampled, layer_site, log_density, weight_sites

VERSION = 1
TRACKED_ROWS = 1000
_TENSOR_GROUPS = ("samples", "params", "tracked", "statistics")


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

    def save(self, path: _files.PathLike) -> None:
        description = {f.name: getattr(self, f.name) for f in dataclasses.fields(self)}
        losses = description.pop("losses")
        tensors = {} if losses is None else {"losses": losses}
        for group in _TENSOR_GROUPS:
            tensors |= {f"{group}/{name}": value for name, value in description[group].items()}
            description[group] = list(description[group])
        _files.write(path, "posterior", VERSION, description, tensors)

    @classmethod
    def load(cls, path: _files.PathLike, device: torch.device | str) -> "Record":
        description, tensors = _files.read(path, "posterior", VERSION)
        for group in _TENSOR_GROUPS:
            description[group] = {k: tensors[f"{group}/{k}"].to(device) for k in description[group]}
        return cls(**description, losses=tensors.get("losses"))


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
    if run.layers.marginalised:
        replay = Replay(model, samples, params, redraw=False)
        draws = progress(range(num_draws), desc="Output weights")
        samples = samples | stack([_exact_weights(replay.run(data, draw)) for draw in draws])
    internal = weight_sites(list(run.layers.used))

    def read(run: Run) -> dict[str, Tensor]:
        sites = run.where(lambda site: site["type"] == "sample" and is_deterministic(site))
        values = {name: site["value"] for name, site in sites.items() if name not in internal}
        return function_values(run) | values

    replay = Replay(model, samples, params, redraw=False)
    local_latents, held = run.row_latents(len(data.inputs)), _held_sites(replay, shown)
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


def _exact_weights(run: Run) -> dict[str, Tensor]:
    values: dict[str, Tensor] = {}
    for event in run.layers.marginalised:
        fn, observed = run.marginal_site(event)
        sizes = {s: event.network.shapes[s][0] for s in OUTPUT_SITES if s in event.network.shapes}
        parts = fn.sample_weights(observed).split(list(sizes.values()), -1)
        values |= {layer_site(event.name, s): part for s, part in zip(sizes, parts, strict=True)}
    return values


def _thinned(value: Tensor) -> Tensor:
    for axis, size in enumerate(value.shape):
        if size > TRACKED_ROWS:
            rows = torch.linspace(0, size - 1, TRACKED_ROWS, dtype=torch.float64).round().long()
            value = value.index_select(axis, rows.to(value.device))
    return value
