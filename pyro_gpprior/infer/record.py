"""From a runner's draws to all that a posterior keeps."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._util.progress import progress
from .._util.pyro_compat import is_deterministic
from .._util.random import seeded
from ..io.posterior import Fit
from ..network.chosen import Chosen
from ..network.network import OUTPUT_SITES
from ..nn.events import Layer
from ..nn.tags import is_weight, role_of
from ..program.arguments import Arguments, Key, Model
from ..program.as_fitted import remember
from ..program.replay import Cover, Replay, function_values, join_draws
from ..program.sites import Run, Site, is_observation, is_subsampled, log_density
from ..program.splitting import Reader
from ..program.summary import Program

TRACKED_ROWS = 1000

Draws = dict[str, Tensor]


@dataclass(frozen=True)
class Recorder:
    """``model`` is the user's own. ``shown`` is the rows to keep function values for."""

    model: Model
    program: Program
    data: Arguments
    shown: Arguments
    row_args: Sequence[Key] | None = None
    # Those under the "auto" layers during inference.
    bases: Mapping[str, Chosen] = field(default_factory=dict)

    @torch.no_grad()
    def fit(self, samples: Draws, count: int, method: str, params: Draws, quiet: bool) -> Fit:
        run, replay = self.program.run, Replay(self.model, samples, params, False, (), self.bases)
        pending = [e for e in run.layers.marginalised if _weight_site(e.layer) not in samples]
        if pending and not any(value.numel() for value in samples.values()):
            samples = samples | _exact_weights(replay.run(self.data, 0), (count,))
        elif pending:
            whole, title = Cover.whole(self.data), "Output weights"
            samples = samples | of_each_draw(replay, whole, count, _exact_weights, title, quiet)
        samples, bases = dict(samples), dict(self.bases)
        for name, layer in ((name, run.layers.used[name]) for name in self.bases):
            site = _weight_site(layer)
            bases[name], samples[site] = bases[name].complete(layer.network, samples[site])
        replay = Replay(self.model, samples, params, False, (), bases)
        held = _held_sites(replay, self.shown)
        shown = replay.by_plate(self.shown, _tracked, TRACKED_ROWS)
        fit = Fit(
            samples=samples,
            params=params,
            tracked=of_each_draw(replay, shown, count, _tracked, "Function values", quiet),
            method=method,
            num_draws=count,
            predicted=[name for name in run.where(is_output) if name not in held],
            held=held,
            fingerprints={name: layer.fingerprint() for name, layer in run.layers.used.items()},
            marginalised=[event.layer.name for event in run.layers.marginalised],
            weight_sites=[name for name in samples if name in run.where(is_weight)],
            local_latents=self.program.row_latents,
            inputs_digest=self.data.inputs_digest() if self.program.row_latents else None,
            row_args=None if self.row_args is None else list(self.row_args),
            skeleton=self.shown.skeleton(),
            bases={name: basis.tensors() for name, basis in bases.items()},
        )
        return remember(fit, self.model, self.program, self.data)


def of_each_draw(
    replay: Replay, cover: Cover, count: int, read: Reader, title: str, quiet: bool
) -> Draws:
    """What ``read`` takes from each, as ``(count, ...)``."""
    total = count * len(cover.passes)
    with progress(total=total, desc=title, quiet=quiet, leave=False, delay=2) as bar:
        return replay.reduced(cover, range(count), read, join_draws, bar.update)


def stack(draws: Iterable[Mapping[str, Tensor]], count: int) -> Draws:
    """As ``(count, ...)``, without holding every draw twice."""
    result: Draws = {}
    for index, values in enumerate(draws):
        if index == 0:
            result = {name: value.new_empty(count, *value.shape) for name, value in values.items()}
        for name in result:
            result[name][index] = values[name]
    return result


def is_output(site: Site) -> bool:
    """An observed or deterministic site, other than the empty one that a marginal leaves."""
    is_computed = site["type"] == "sample" and is_deterministic(site)
    return (is_observation(site) or is_computed) and not is_weight(site)


def _weight_site(layer: Layer) -> str:
    return layer.sites["output_weight"][-1]


def _tracked(run: Run) -> dict[str, Tensor]:
    values = {k: v for k, v in function_values(run).items() if k not in run.sites}
    values |= {k: s["value"] for k, s in run.where(is_output).items() if is_deterministic(s)}
    return {name: _thinned(value) for name, value in values.items()}


def _held_sites(replay: Replay, data: Arguments) -> list[str]:
    """Observed sites that are not data: they have no rows, and other sites depend on them."""
    with seeded(0):
        base = replay.run(data, 0)
    observed, held = base.where(is_observation), []
    for name, site in observed.items():
        has_rows = len(data.inputs) in torch.as_tensor(site["value"]).shape or is_subsampled(site)
        if role_of(site):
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
        shapes = event.layer.network.shapes
        sizes = [shapes[site][0] for site in OUTPUT_SITES if site in shapes]
        parts = [
            part.contiguous() for part in fn.sample_weights(observed, sample_shape).split(sizes, -1)
        ]
        values |= zip(event.layer.site_names(OUTPUT_SITES), parts, strict=True)
    return values


def _thinned(value: Tensor) -> Tensor:
    for axis, size in enumerate(value.shape):
        if size > TRACKED_ROWS:
            rows = torch.linspace(0, size - 1, TRACKED_ROWS, dtype=torch.float64).round().long()
            value = value.index_select(axis, rows.to(value.device))
    return value
