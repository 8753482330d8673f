"""``run_nuts``."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch

from ..._util.checks import check_count, check_positive
from ..._util.pyro_compat import private_param_store, validation
from ..._util.random import seeded
from ..._util.warnings import PosteriorWarning, warn
from ...io.posterior import Fit
from ...network.chosen import Chosen, described
from ...nn.auto import WithBases
from ...program.arguments import Arguments, Model
from ...program.parameters import InheritParams, ReplayParams, whole_value
from ...program.scales import warn_if_off_scale
from ...program.sites import Run, is_observation, is_subsampled, log_density
from ...program.summary import Program
from ..auto.choice import choose_bases
from ..posterior import Posterior
from ..record import Recorder
from ..width import too_narrow
from .potential import Potential
from .running import Options, sample
from .sampler import NUTS

_FEWEST_TO_SETTLE = 100
# The most multiplications for a Gram matrix of the anchors' features, without and with a marginal.
_WORK_OF_A_STEP = 2e10, 1e12


@torch.inference_mode(False)
def run_nuts(
    model: Model,
    *args: Any,
    num_samples: int = 500,
    warmup_steps: int = 300,
    num_chains: int = 2,
    target_accept_prob: float = 0.8,
    max_tree_depth: int = 10,
    parallel: bool = True,
    jit_compile: bool = True,
    model_kwargs: Mapping[str, Any] | None = None,
    seed: int | None = 0,
    disable_progbar: bool = False,
) -> Posterior:
    r"""Sample the posterior of ``model(*args)`` with Pyro's No-U-Turn sampler.

    Each of the result's ``samples`` is ``(num_chains * num_samples, ...)``, drawn from
    :math:`p(z \mid y) \propto p(y \mid z)\, p(z)`.

    Check ``posterior.summary()`` before trusting the draws. Parameters such as a ``PyroParam`` are
    held fixed, with a warning. An interrupt returns the draws so far.

    Args:
        num_samples: The draws to keep from each chain.
        warmup_steps: The draws that each chain spends on adaptation first.
        num_chains: Each has its own start and random stream.
        target_accept_prob: A higher one takes smaller steps, and diverges less.
        max_tree_depth: A draw takes fewer than ``2**max_tree_depth`` steps.
        parallel: Run the chains in a process for each core, if the model can be sent there.
        jit_compile: Trace the log density, if the trace proves equal to the model.
        model_kwargs: Keyword arguments for the model.
        seed: Seeds the run. ``None`` takes a fresh one.
        disable_progbar: Hides the progress bar.
    """
    num_samples = check_count(num_samples, "num_samples")
    check_count(warmup_steps, "warmup_steps", minimum=0)
    num_chains = check_count(num_chains, "num_chains")
    max_tree_depth = check_count(max_tree_depth, "max_tree_depth")
    if check_positive(target_accept_prob, "target_accept_prob") >= 1:
        raise ValueError(f"target_accept_prob must be below 1, got {target_accept_prob}.")
    data = Arguments.of(args, model_kwargs)
    inherit = InheritParams()
    with seeded(seed), private_param_store(), validation():
        program = Program.start(inherit(model) if callable(model) else model, data)
        _check_model(run := program.run)
        warn_if_off_scale(program)
        params = {name: whole_value(site) for name, site in run.params.items()}
        program = Program(ReplayParams(params)(model) if params else model, data, run)
        bases: dict[str, Chosen] = {}
        if any(layer.is_auto for layer in run.layers.used.values()):
            bases = choose_bases(program, _WORK_OF_A_STEP[program.summary.has_marginal])
            program = Program.start(WithBases(program.model, bases), data)
            run = program.run
        recorder = Recorder(model, program, data, data, bases=bases)

        def record(samples: dict[str, torch.Tensor], count: int, method: str) -> Fit:
            fit = recorder.fit(samples, count, method + described(bases), params, disable_progbar)
            is_settled = not run.latents or min(warmup_steps, count) >= _FEWEST_TO_SETTLE
            caveats = list(too_narrow(model, fit, data, is_settled=is_settled).values())
            for message in caveats:
                warn(message, PosteriorWarning)
            return dataclasses.replace(fit, caveats=caveats)

        if not run.latents:  # The output weights are all there is, and their draws are exact.
            fit = record({}, num_chains * num_samples, "exact draws of the output weights")
            return Posterior(model, dataclasses.replace(fit, num_chains=num_chains), data)
        potential = Potential(program)
        sampler = NUTS(num_samples, warmup_steps, target_accept_prob, max_tree_depth)
        options = Options(num_chains, parallel, jit_compile, disable_progbar)
        samples, kept, method = sample(potential, sampler, options)
        draws = [draw for chain in kept for draw in chain]
        fit = record(samples, len(draws), method)
    statistics = {
        k: torch.tensor([draw.statistics[k] for draw in draws]) for k in draws[0].statistics
    }
    fit = dataclasses.replace(
        fit, num_chains=len(kept), max_tree_depth=max_tree_depth, statistics=statistics
    )
    return Posterior(model, fit, data)


def _check_model(run: Run) -> None:
    run.check_continuous("NUTS cannot sample it: sum it out, for example with MixtureSameFamily.")
    for name, site in run.where(lambda site: site["type"] == "sample").items():
        if is_subsampled(site):
            raise ValueError(
                f"The plate around {name!r} subsamples, but NUTS needs every row at every step. "
                "Remove the subsampling, or use run_svi."
            )
    for site in run.where(is_observation).values():
        log_density(site)  # The chains skip validation, so check the data's support once here.
    if not run.latents and not run.layers.marginalised:
        raise ValueError("The model has no latent sites to sample. Use run_svi, which needs none.")
    if run.params:
        warn(
            f"NUTS holds the parameters {list(run.params)} fixed at their current values. Give "
            "them a prior distribution to infer them, or use run_svi to optimise them.",
            PosteriorWarning,
        )
