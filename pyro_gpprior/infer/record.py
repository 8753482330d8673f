"""From a runner's draws to all that a posterior keeps."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from .._util.pyro_compat import is_deterministic
from .._util.random import fresh_seed, seeded, trial
from ..distributions import MarginalNormal
from ..gaussian.covariance import Covariance
from ..io.posterior import Fit
from ..network.bases import HIDDEN_SITES
from ..network.chosen import Chosen
from ..network.groups import fresh_seeds
from ..network.network import OUTPUT_SITES, Network
from ..nn.events import Layer
from ..nn.tags import is_weight, role_of, site_of
from ..program.arguments import Arguments, Key, Model
from ..program.as_fitted import remember
from ..program.replay import Cover, Replay, function_values
from ..program.sites import Run, Site, is_observation, is_subsampled, log_density
from ..program.splitting import Reader
from ..program.summary import Program
from .data.batches import Batches
from .tracked import TRACKED_ROWS, tracked_values

# Of the weights' precision: half of what float64 can resolve beside their prior.
LARGEST_TRACE = 5e13
_UNCHECKED = "The fit was cut short at its end, so it is unchecked and has no function values."

Draws = dict[str, Tensor]


@dataclass(frozen=True)
class Solved:
    """What spares an update the fit's rows, for each set of draws.

    The ``networks`` have no prior networks, but keep their factors.
    """

    covariance: Covariance
    networks: Mapping[str, Network]
    # The user's Gaussian sites that it covers, after the layers' weights.
    effects: Sequence[str] = ()


@dataclass(frozen=True)
class Recorder:
    """``model`` is the user's own. ``shown`` is the ``data`` or, if that can be split, a part."""

    model: Model
    program: Program
    data: Arguments
    shown: Arguments
    row_args: Sequence[Key] | None = None
    # Those under the "auto" layers during inference.
    bases: Mapping[str, Chosen] = field(default_factory=dict)
    # Empty hidden sites are how draws tell a layer, under any Pyro code, that it is frozen.
    empty_sites: Sequence[str] = ()

    def __post_init__(self) -> None:
        prepare(self.program)

    @torch.no_grad()
    def fit(self, samples: Draws, count: int, method: str, params: Draws, quiet: bool) -> Fit:
        samples = samples | {name: torch.empty(count, 0) for name in self.empty_sites}
        fit = self._bare(self._with_weights(samples, count, params, quiet), count, method, params)
        keys = None if self.shown is self.data else self.data.row_keys(self.row_args)
        return self._described(
            with_tracked(fit, Replay.of(self.model, fit), self.data, keys, quiet)
        )

    @torch.no_grad()
    def salvaged(self, samples: Draws, count: int, method: str, params: Draws) -> Fit:
        """Without the function values, and without whatever else the model now fails to give."""
        samples = samples | {name: torch.empty(count, 0) for name in self.empty_sites}
        with suppress(Exception, KeyboardInterrupt):
            samples = self._with_weights(samples, count, params, quiet=True)
        fit = self._bare(samples, count, method, params)
        with suppress(Exception, KeyboardInterrupt):
            fit = self._described(fit)
        caveats = [_UNCHECKED]
        run = self.program.run
        unused = [k for a in self.bases for k in run.layers.used[a].site_names(HIDDEN_SITES)]
        wanted = [name for name in (*run.latents, *self._marginals_weights()) if name not in unused]
        if missing := [name for name in wanted if name not in samples]:
            caveats.append(f"It has no draws of {missing}, so its predictions ignore the data.")
        return replace(fit, caveats=[" ".join(caveats)])

    def _marginals_weights(self) -> list[str]:
        return [_weight_site(event.layer) for event in self.program.run.layers.marginalised]

    def _with_weights(self, samples: Draws, count: int, params: Draws, quiet: bool) -> Draws:
        replay = Replay(self.model, samples, params, False, (), self.bases)
        if samples.keys() >= set(self._marginals_weights()):
            return samples
        if not any(value.numel() for value in samples.values()):
            return samples | _exact_weights(replay.run(self.data, 0), (count,))
        weights = of_each_draw(replay, self.data, count, _exact_weights, "Output weights", quiet)
        return samples | weights

    def _bare(self, samples: Draws, count: int, method: str, params: Draws) -> Fit:
        """What can be said without running the model."""
        run, samples, bases = self.program.run, dict(samples), dict(self.bases)
        of_priors = {}
        for name, layer in ((name, run.layers.used[name]) for name in self.bases):
            if layer.num_groups:  # Its seed stands for the prior networks' weights.
                bases[name] = replace(bases[name], is_complete=True)
            elif (site := _weight_site(layer)) in samples:
                of_priors[site] = seed = fresh_seed()
                bases[name], samples[site] = bases[name].complete(
                    layer.network, samples[site], seed
                )
        seeds = {}
        for layer in run.layers.used.values():
            if layer.num_groups and (weight := samples.get(_weight_site(layer))) is not None:
                batch = weight.shape[: -len(layer.shapes["output_weight"])]
                seeds[layer.seed_name] = fresh_seeds(batch, weight.device)
        held = [name for name, site in run.where(is_observation).items() if role_of(site)]
        local = [name for name in self.program.row_latents if name in samples]
        return Fit(
            samples=samples | seeds,
            params=params,
            tracked={},
            method=method,
            num_draws=count,
            predicted=[name for name in run.where(is_output) if name not in held],
            held=held,
            fingerprints={name: layer.fingerprint() for name, layer in run.layers.used.items()},
            marginalised=[event.layer.name for event in run.layers.marginalised],
            weight_sites=[k for k in samples if k in run.where(is_weight) or k in self.empty_sites]
            + list(seeds),
            local_latents=local,
            inputs_digest=self.data.inputs_digest() if local else None,
            row_args=None if self.row_args is None else list(self.row_args),
            skeleton=self.shown.skeleton(),
            bases={name: basis.tensors() for name, basis in bases.items()},
            seeds=of_priors,
        )

    def _described(self, fit: Fit) -> Fit:
        replay = Replay.of(self.model, replace(fit, held=[]))
        held = _held_sites(replay, self.shown, self.program.run.where(is_observation))
        fit = replace(fit, held=held, predicted=[k for k in fit.predicted if k not in held])
        return remember(fit, self.model, self.program, self.data)


def with_tracked(
    fit: Fit, replay: Replay, data: Arguments, keys: Sequence[Key] | None, quiet: bool
) -> Fit:
    """With its values at evenly spaced rows. Given the ``keys`` of those, it runs on no others."""
    shown, rows = data, len(data.inputs)
    if keys and rows > TRACKED_ROWS:
        shown = Batches(data, None, keys).spread(TRACKED_ROWS)
    tracked, shapes = tracked_values(replay, shown, fit.num_draws, quiet), {}
    if thinned := [name for name, value in tracked.items() if TRACKED_ROWS in value.shape[1:]]:
        with trial():
            run = replay.run(shown, 0)
        whole = {k + "_" * (k in run.latents): v for k, v in function_values(run).items()}
        whole |= {k: run.sites[k]["value"] for k in thinned if k in run.sites}
        for name in whole.keys() & thinned:
            pairs = zip(whole[name].shape, tracked[name].shape[1:], strict=True)
            shapes[name] = [
                max(rows, n) if (n, kept) == (len(shown.inputs), TRACKED_ROWS) else n
                for n, kept in pairs
            ]
    return replace(fit, tracked=tracked, whole_shapes=shapes)


def prepare(program: Program) -> None:
    """Before the work of a fit: what its record will need, and might otherwise fail on after it."""
    for event in program.run.layers.marginalised:
        if (name := site_of(event.layer.name, "value")) in program.run.sites:
            raise ValueError(
                f"The model has a site {name!r}, but the marginal of {event.layer.name!r} records "
                "its function under that name. Rename the site."
            )
    _ = program.row_latents


def of_each_draw(
    replay: Replay, data: Arguments, count: int, read: Reader, title: str, quiet: bool
) -> Draws:
    """What ``read`` takes from each, as ``(count, ...)``."""
    return replay.reduced(Cover.whole(data), range(count), read, title=None if quiet else title)


def is_output(site: Site) -> bool:
    """An observed or deterministic site, other than the empty one that a marginal leaves."""
    is_computed = site["type"] == "sample" and is_deterministic(site)
    return (is_observation(site) or is_computed) and not is_weight(site)


def _weight_site(layer: Layer) -> str:
    return layer.sites["output_weight"][-1]


def _held_sites(replay: Replay, data: Arguments, sites: Mapping[str, Site]) -> list[str]:
    """Observed sites that are not data: they have no rows, and other sites depend on them."""
    if len(sites) == 1:
        return [name for name, site in sites.items() if role_of(site)]
    with seeded(0):
        observed, held = replay.run(data, 0).where(is_observation), []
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
        # A draw of the noise, as on constant targets, may be too small to factor. This is a
        # millionth of the signal or so, which pins the function down just as well.
        least = (fn.features.double().square().sum((-2, -1)) / LARGEST_TRACE).sqrt()[..., None]
        fn = MarginalNormal(fn.features, fn.noise_scale.maximum(least.to(fn.loc)), fn.loc)
        shapes = event.layer.network.shapes
        sizes = [shapes[site][0] for site in OUTPUT_SITES if site in shapes]
        parts = [
            part.contiguous() for part in fn.sample_weights(observed, sample_shape).split(sizes, -1)
        ]
        values |= zip(event.layer.site_names(OUTPUT_SITES), parts, strict=True)
    return values
