"""Choose a guide that is sound for the amount of data."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pyro import poutine
from pyro.infer.autoguide import AutoDiagonalNormal, AutoMultivariateNormal
from pyro.infer.autoguide.initialization import init_to_value
from torch import Tensor

from ..._util.checks import warn
from ...program.arguments import Arguments, Model
from ...program.sites import FreezeLayers, Run, is_likelihood, is_subsampled, weight_sites
from ..laplace.mode import find_mode
from .conditional import LARGEST_MISFIT, ConditionalLaplace
from .realnvp import NARROW_START, WIDE_START, flows_in, start_narrow
from .schedule import MOST_STEPS
from .start import with_far_locations_moved

# With fewer observations for each weight, a guide over sampled hidden weights ignores the data.
ROWS_PER_WEIGHT = 20
_MOST_FOR_FULL_RANK = 64


@dataclass(frozen=True)
class Plan:
    model: Model
    guide: Any
    # A checkpoint compares this, so its wording is part of that format.
    description: str
    num_steps: int
    learning_rate: float = 0.01
    frozen: Sequence[str] = ()
    # What the posterior's summary should warn of.
    caveats: Sequence[str] = ()


def count_observations(run: Run) -> float:
    return sum(
        max(torch.as_tensor(site["value"]).numel(), math.prod(site["fn"].batch_shape))
        * float(torch.as_tensor(site["scale"], dtype=torch.float64).mean())
        for site in run.where(is_likelihood).values()
    )


def starved_layers(run: Run) -> list[str]:
    """The layers with sampled hidden weights, if the data is too small to learn those."""
    layers = [name for name, used in run.layers.used.items() if not used.freeze_hidden]
    prefixes = tuple(f"{name}." for name in layers)
    weights = sum(s["value"].numel() for n, s in run.latents.items() if n.startswith(prefixes))
    return layers if count_observations(run) < ROWS_PER_WEIGHT * weights else []


def has_many_rows(run: Run, size: int | None = None) -> bool:
    """For ``size`` latent values, by default all the model's."""
    size = size or sum(site["value"].numel() for site in run.latents.values())
    return count_observations(run) >= ROWS_PER_WEIGHT * size


def default_steps(run: Run, rows_per_step: float | None) -> int:
    """Ten passes over the data, within limits."""
    passes = 10 * count_observations(run) / rows_per_step if rows_per_step else 0
    return int(min(max(passes, 2000), MOST_STEPS))


def plan_for_guide(model: Model, guide: Any, run: Run, num_steps: int) -> Plan:
    if not callable(guide) or isinstance(guide, type):
        raise TypeError(f"guide must be a guide instance, such as AutoRealNVP(model); got {guide}.")
    evaluated = {event.name for event in run.layers.evaluated}
    if starved := [name for name in starved_layers(run) if name in evaluated]:
        _warn_starved(starved, "Leave out guide= so that run_svi chooses one, or use run_nuts.")
    inferred = _with_sampled_lengthscales(run)
    if frozen := [name for name in inferred if run.layers.used[name].freeze_hidden]:
        warn(
            f"This guide cannot let the output weights of {_listed(frozen)} follow the "
            "lengthscales, whose posterior then comes out falsely narrow. Leave out guide= so that "
            "run_svi chooses one, or use marginal or run_nuts."
        )
    name = getattr(guide, "__name__", type(guide).__name__)
    if not has_many_rows(run):
        return Plan(model, guide, name, num_steps, caveats=_caveats(run))
    for flow in flows_in(guide):
        start_narrow(flow)
    return Plan(model, guide, name, num_steps, 0.02, caveats=_caveats(run))


def choose_plan(
    model: Model,
    data: Arguments,
    run: Run,
    *,
    beta: float,
    is_batched: bool,
    num_steps: int | None,
    usual_steps: int,
) -> Plan:
    """``data`` is what one step sees, and ``run`` is the model's run on it."""
    run.check_continuous("Sum it out, for example with MixtureSameFamily, or pass a guide.")
    is_batched = is_batched or any(map(is_subsampled, run.where(is_likelihood).values()))
    starved = starved_layers(run)
    frozen = [name for name in starved if run.layers.used[name].freeze_hidden is None]
    if frozen:
        model = FreezeLayers(frozen)(model)
        run = Run.at_start(model, data)
    run = with_far_locations_moved(model, data, run)
    note = f", with the hidden layer of {_listed(frozen)} frozen" if frozen else ""
    evaluated = list(dict.fromkeys(event.name for event in run.layers.evaluated))
    linear = [n for n in evaluated if n in starved or run.layers.used[n].freeze_hidden]
    steps = num_steps or (usual_steps if is_batched else 600)
    mode = find_mode(model, data, run, linear, beta) if beta > 0 else None
    if mode is not None and mode.overshoot < LARGEST_MISFIT:
        if mode.feeding:
            warn(
                f"The result of {_listed(mode.feeding)} feeds another layer. SVI tends to be "
                "overconfident about such a layer; check the fit with run_nuts."
            )
        if is_batched:
            _warn_about_minibatches(run, linear, frozen)
        others, _ = _gaussian_guide(model, run, hidden=list(mode.weights.sites))
        guide = ConditionalLaplace(model, data, run, mode, others, beta, is_batched)
        description = f"Laplace for the output weights given the other latents{note}"
        description = f"Running {description}" if is_batched else description
        return Plan(model, guide, description, steps, 0.02 if is_batched else 0.05, frozen)
    size = sum(site["value"].numel() for site in run.latents.values())
    is_mean_field_on_few = size > _MOST_FOR_FULL_RANK and not has_many_rows(run)
    if unserved := [name for name in linear if name in starved or is_mean_field_on_few]:
        warn(
            f"No sound guide fits {_listed(unserved)} on this little data: the model is too large "
            "for a Laplace approximation, couples its rows or is far from quadratic. A plain "
            "Gaussian guide is used, whose uncertainty can be far off. Lower the width, or use "
            "run_nuts."
        )
    if not run.latents:
        return Plan(model, _no_latents, f"maximum likelihood{note}", steps, 0.05, frozen)
    guide, name = _gaussian_guide(model, run, hidden=())
    if run.layers.marginalised and not isinstance(guide, AutoDiagonalNormal):
        usual_steps = steps  # A few well-determined values, and a costly step.
    learning_rate = 0.02 if isinstance(guide, AutoDiagonalNormal) else 0.05
    steps = num_steps or usual_steps
    return Plan(model, guide, name + note, steps, learning_rate, frozen, _caveats(run))


def _with_sampled_lengthscales(run: Run) -> list[str]:
    """The layers, not marginalised, whose inputs a latent may rescale."""
    if not run.latents.keys() - weight_sites(list(run.layers.used)):
        return []
    evaluated = dict.fromkeys(event.name for event in run.layers.evaluated)
    return [name for name in evaluated if run.layers.used[name].samples_inputs]


def _caveats(run: Run) -> list[str]:
    return [
        f"The spread of the lengthscales of {name!r} is too narrow, because the guide does not let "
        "the weights follow them. Predictions do not need it. To infer the lengthscales "
        "themselves, use marginal or run_nuts on some of the rows."
        for name in _with_sampled_lengthscales(run)
    ]


def slow_parameters(guide: Any, run: Run, *, is_batched: bool) -> set[Tensor]:
    """At the full rate, the noise of batches from many rows drives a flow far too wide."""
    flows = flows_in(guide) if is_batched and has_many_rows(run) else []
    return {parameter for one in flows for parameter in one.flow.parameters()}


def _gaussian_guide(model: Model, run: Run, hidden: Sequence[str]) -> tuple[Any, str]:
    size = sum(site["value"].numel() for name, site in run.latents.items() if name not in hidden)
    if size == 0:
        return None, ""
    model = poutine.block(model, hide=list(hidden)) if hidden else model
    start = init_to_value(values={name: site["value"] for name, site in run.latents.items()})
    if size <= _MOST_FOR_FULL_RANK:
        return AutoMultivariateNormal(model, start, 0.05), "a full-rank Gaussian"
    scale = NARROW_START if has_many_rows(run, size) else WIDE_START
    return AutoDiagonalNormal(model, start, scale), "a mean-field Gaussian"


def _warn_about_minibatches(run: Run, layers: Sequence[str], frozen: Sequence[str]) -> None:
    used = run.layers.used
    if sampled := [name for name in layers if not used[name].freeze_hidden and name not in frozen]:
        _warn_starved(sampled, "Drop batch_size or freeze_hidden=False, or use run_nuts.")
    elif learned := [name for name in layers if used[name].learns_inputs]:
        warn(
            f"On minibatches, the posterior of the lengthscales of {_listed(learned)} comes out "
            "too narrow and stays near its start. If it matters, drop batch_size."
        )


def _warn_starved(layers: Sequence[str], remedy: str) -> None:
    warn(
        f"There are fewer than {ROWS_PER_WEIGHT} observations a weight of {_listed(layers)}. "
        f"On so little data, SVI over sampled hidden weights tends to ignore the data. {remedy}"
    )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))


def _no_latents(*args: Any, **kwargs: Any) -> dict[str, Any]:
    return {}
