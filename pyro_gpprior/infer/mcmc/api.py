"""``run_nuts``."""

import dataclasses
import time
from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any

import torch
from torch.distributions import Independent, Normal

from ..._util.checks import check_count, check_positive
from ..._util.progress import progress
from ..._util.pyro_compat import private_param_store, validation
from ..._util.random import fresh_seed, seeded
from ..._util.warnings import PerformanceWarning, PosteriorWarning, warn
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
from ..record import Recorder, stack
from ..width import too_narrow
from .chains import Chains, Draw
from .nuts import NUTS
from .potential import Potential
from .workers import CannotSend, available_cores, run_in_workers

_SECONDS_BEFORE_ADVICE = 30.0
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
        sampler = NUTS(num_samples, warmup_steps, target_accept_prob, max_tree_depth)
        chains = Chains(Potential(program), sampler, jit_compile, fresh_seed())
        on_cpu = all(site["value"].device.type == "cpu" for site in run.latents.values())
        parallel = parallel and on_cpu and min(num_chains, available_cores()) > 1
        kept = _collect(chains, num_chains, parallel, _advice(run), disable_progbar)
        draws = [draw for chain in kept for draw in chain]
        fit = record(stack((draw.values for draw in draws), len(draws)), len(draws), "NUTS")
    statistics = {
        k: torch.tensor([draw.statistics[k] for draw in draws]) for k in draws[0].statistics
    }
    fit = dataclasses.replace(
        fit, num_chains=len(kept), max_tree_depth=max_tree_depth, statistics=statistics
    )
    return Posterior(model, fit, data)


def _draws(source: Chains, num_chains: int, parallel: bool) -> Generator[tuple[int, Draw]]:
    if parallel:
        try:
            yield from run_in_workers(source, num_chains)
            return
        except CannotSend as error:
            warn(
                f"The chains run one after another, because the model does not work in another "
                f"process ({error}). Pass parallel=False to accept that.",
                PerformanceWarning,
            )
    for index in range(num_chains):
        with closing(source.chain(index)) as chain:
            yield from ((index, draw) for draw in chain)


def _collect(
    source: Chains, num_chains: int, parallel: bool, advice: str | None, disable_progbar: bool
) -> list[list[Draw]]:
    chains: list[list[Draw]] = [[] for _ in range(num_chains)]
    sampler, done, began = source.sampler, [0] * num_chains, time.monotonic()
    total = num_chains * (sampler.warmup_steps + sampler.num_samples)
    bar = progress(total=total, desc=f"NUTS, {num_chains} chain(s)", quiet=disable_progbar)
    try:
        with bar, closing(_draws(source, num_chains, parallel)) as draws:
            for index, draw in draws:
                chains[index][max(draw.step, 0) :] = [draw] * (draw.step >= 0)
                done[index] = sampler.warmup_steps + draw.step + 1
                bar.set_postfix_str(f"steps={draw.statistics['n_steps']}", refresh=False)
                bar.update(sum(done) - bar.n)
                if advice and time.monotonic() - began > _SECONDS_BEFORE_ADVICE:
                    warn(advice, PerformanceWarning)
                    advice = None
    except KeyboardInterrupt:
        if not any(chains):
            raise
        # Diagnostics need chains of one length: keep the largest such block.
        chains.sort(key=len, reverse=True)
        count = max(range(1, num_chains + 1), key=lambda n: n * len(chains[n - 1]))
        chains = [chain[: len(chains[count - 1])] for chain in chains[:count]]
        warn(
            f"Interrupted: keeping {len(chains[0])} draws from each of {count} chain(s).",
            PosteriorWarning,
        )
    return chains


def _advice(run: Run) -> str | None:
    """What a slow run should say, if a layer's result is the mean of Gaussian observations."""
    for site in run.where(is_observation).values():
        fn = site["fn"].base_dist if isinstance(site["fn"], Independent) else site["fn"]
        for event in run.layers.evaluated:
            value = event.parts[0]
            if isinstance(fn, Normal) and fn.loc.shape == value.shape and value.ndim == 1:
                offset = fn.loc - value
                if torch.allclose(offset, offset[0], atol=1e-5):
                    return (
                        f"This model would sample several times faster with the output weights of "
                        f"{event.layer.name!r} integrated out. Outside the row plate, write "
                        f"pyro.sample({site['name']!r}, layer.marginal(x, noise), obs=y)."
                    )
    return None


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
