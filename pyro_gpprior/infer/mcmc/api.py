"""``run_nuts``."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch

from ..._util import limits
from ..._util.checks import check_count, check_positive
from ..._util.host import own_turn
from ..._util.pyro_compat import private_param_store, validation
from ..._util.random import reseed, seeded
from ..._util.warnings import PosteriorWarning, warn
from ...program.arguments import Arguments, Model
from ...program.identity import fit_seed
from ...program.modules import SpareModules
from ...program.parameters import InheritParams, ReplayParams, whole_value
from ...program.scales import warn_if_off_scale
from ...program.sites import Run, is_observation, is_subsampled, log_density
from ...program.summary import Program
from ..posterior import Posterior
from .fit import NutsFit
from .running import Options
from .sampler import NUTS
from .starts import started


@own_turn()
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
    r"""Sample the posterior of ``model(*args)`` with the No-U-Turn sampler.

    Each of the result's ``samples`` is ``(num_chains * num_samples, ...)``, drawn from
    :math:`p(z \mid y) \propto p(y \mid z)\, p(z)`.

    The model's density is compiled, by XLA if JAX is installed, and checked against the model
    itself. ``posterior.method`` says how it ran, and why if that is not the fastest way.
    The layers and other Gaussian latents are integrated out under Gaussian noise, and otherwise
    whitened, so a random effect may be written centred or not.

    Check ``posterior.summary()`` before trusting the draws. Parameters such as a ``PyroParam`` are
    held fixed, with a warning. An interrupt returns the draws so far.

    Args:
        num_samples: The draws to keep from each chain. A slow chain is thinned, if that is cheap.
        warmup_steps: The draws that each chain spends on adaptation first.
        num_chains: Each has its own start and random stream.
        target_accept_prob: A higher one takes smaller steps, and diverges less.
        max_tree_depth: A draw takes fewer than ``2**max_tree_depth`` steps.
        parallel: Run the chains at the same time, one on each core.
        jit_compile: ``False`` runs the model itself at every step, which suits a debugger.
        model_kwargs: Keyword arguments for the model.
        seed: Seeds the run. ``None`` takes a fresh one.
        disable_progbar: Hides the progress bar.
    """
    num_samples = check_count(num_samples, "num_samples")
    warmup_steps = check_count(warmup_steps, "warmup_steps", minimum=0)
    num_chains = check_count(num_chains, "num_chains")
    max_tree_depth = check_count(max_tree_depth, "max_tree_depth")
    if check_positive(target_accept_prob, "target_accept_prob") >= 1:
        raise ValueError(f"target_accept_prob must be below 1, got {target_accept_prob}.")
    limits.CHAINS.check(num_chains, "num_chains", "Four are usually enough.")
    count = num_chains * num_samples
    limits.DRAWS.check(count, "num_chains times num_samples", "A few thousand are usually enough.")
    data = Arguments.of(args, model_kwargs)
    inherit = InheritParams()
    with ExitStack() as undo, seeded(seed), private_param_store(), validation():
        spared = SpareModules(model, undo)(inherit(model)) if callable(model) else model
        program = started(spared, data)
        _check_model(run := program.run)
        warn_if_off_scale(program)
        program.check_draws(count)
        params = {name: whole_value(site) for name, site in run.params.items()}
        program = Program(
            ReplayParams(params)(model) if params else model, data, run, program.starts
        )
        reseed(fit_seed(seed, program))
        sampler = NUTS(num_samples, warmup_steps, target_accept_prob, max_tree_depth)
        options = Options(num_chains, parallel, jit_compile, disable_progbar)
        return NutsFit(model, program, params, sampler, options).run()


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
