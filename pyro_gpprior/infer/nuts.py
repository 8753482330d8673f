"""``run_nuts``."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import pyro
import torch
from pyro.infer.autoguide.initialization import InitMessenger, init_to_median
from torch import Tensor
from tqdm.auto import tqdm

from .._checks import check_count, check_positive, warn
from .._pyro_compat import RecordingNUTS, private_param_store
from .._random import seeded
from .arguments import Arguments, Model
from .parameters import ReplayParams, whole_value
from .posterior import Posterior
from .potential import Potential
from .record import make_record, stack, weight_sites
from .sites import Run, Site, is_subsampled

_START_ATTEMPTS = 100


def run_nuts(
    model: Model,
    *args: Any,
    num_samples: int = 500,
    warmup_steps: int = 300,
    num_chains: int = 2,
    target_accept_prob: float = 0.8,
    max_tree_depth: int = 10,
    model_kwargs: Mapping[str, Any] | None = None,
    seed: int | None = 0,
    disable_progbar: bool = False,
) -> Posterior:
    """Sample the posterior of ``model(*args)`` with Pyro's No-U-Turn sampler.

    Check ``posterior.summary()`` before trusting the draws. Parameters such as a ``PyroParam`` are
    held fixed, with a warning.

    Args:
        num_samples: The draws to keep from each chain.
        warmup_steps: The draws that each chain spends on adaptation first.
        num_chains: Each has its own start and random stream.
        target_accept_prob: A higher one takes smaller steps, and diverges less.
        max_tree_depth: A draw takes fewer than ``2**max_tree_depth`` steps.
        model_kwargs: Keyword arguments for the model.
        seed: Seeds the run. ``None`` takes a fresh one.
        disable_progbar: Hides the progress bars.
    """
    check_count(num_samples, "num_samples")
    check_count(warmup_steps, "warmup_steps", minimum=0)
    check_count(num_chains, "num_chains")
    check_count(max_tree_depth, "max_tree_depth")
    if check_positive(target_accept_prob, "target_accept_prob") >= 1:
        raise ValueError(f"target_accept_prob must be below 1, got {target_accept_prob}.")
    data = Arguments.of(args, model_kwargs)
    with seeded(seed), private_param_store(), torch.enable_grad():
        run = Run.at_start(model, data)
        _check_model(run)
        params = {name: whole_value(site) for name, site in run.params.items()}
        potential = Potential(ReplayParams(params)(model) if params else model, data, run)
        draws, statistics = [], []
        for chain in range(num_chains):
            kernel = RecordingNUTS(
                potential_fn=lambda state: potential(state["latents"]),
                target_accept_prob=target_accept_prob,
                max_tree_depth=max_tree_depth,
            )
            label = f"NUTS chain {chain + 1}/{num_chains}"
            steps = tqdm(range(-warmup_steps, num_samples), label, disable=disable_progbar)
            with seeded(seed, stream=chain + 1), steps:
                state = kernel.initial_params = {"latents": _start(potential, run)}
                # A trajectory may leave a support by rounding. That is a divergence, not an error.
                with pyro.validation_enabled(False):
                    kernel.setup(warmup_steps)
                    for step in steps:
                        state = kernel.sample(state)
                        steps.set_postfix_str(f"steps={kernel.statistics['n_steps']}", False)
                        if step >= 0:
                            draws.append(potential.constrain(state["latents"].detach()))
                            statistics.append(kernel.statistics)
        record = make_record(model, data, data, run, stack(draws), len(draws), params, "NUTS")
    record = dataclasses.replace(
        record,
        num_chains=num_chains,
        max_tree_depth=max_tree_depth,
        statistics={name: torch.tensor([s[name] for s in statistics]) for name in statistics[0]},
    )
    return Posterior(model, record, data)


def _check_model(run: Run) -> None:
    run.check_continuous("NUTS cannot sample it: sum it out, for example with MixtureSameFamily.")
    for name, site in run.where(lambda site: site["type"] == "sample").items():
        if is_subsampled(site):
            raise ValueError(
                f"The plate around {name!r} subsamples, but NUTS needs every row at every step. "
                "Remove the subsampling, or use run_svi."
            )
    if not run.latents:
        raise ValueError("The model has no latent sites to sample. Use run_svi, which needs none.")
    if run.params:
        warn(
            f"NUTS holds the parameters {list(run.params)} fixed at their current values. Give "
            "them a prior distribution to infer them, or use run_svi to optimise them."
        )


@torch.no_grad()
def _start(potential: Potential, run: Run) -> Tensor:
    """A different start for each chain, on the prior's own scale, with a finite density."""
    weights = weight_sites(list(run.layers.used))

    def initial_value(site: Site) -> Tensor:
        return site["fn"].sample() if site["name"] in weights else init_to_median(site)

    for _ in range(_START_ATTEMPTS):
        start = potential.flatten(
            Run.of(InitMessenger(initial_value)(potential.model), potential.data)
        )
        start = start + 0.1 * torch.randn_like(start)
        if potential(start).isfinite():
            return start
    raise ValueError(
        "The model's density is zero or NaN at every start tried. Check that the data is in the "
        "likelihood's support and on the scale of the priors."
    )
