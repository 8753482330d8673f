"""Runs the chains in the fastest form that proves right, and keeps their draws."""

import time
from collections.abc import Generator, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor

from ..._util.progress import progress
from ..._util.random import fresh_seed
from ..._util.warnings import PerformanceWarning, PosteriorWarning, warn
from .chains import Chains, Draw, as_in_a_chain
from .compiling import FAILED, NO_JAX, Disagreement, Form, Overflow
from .potential import Potential
from .sampler import NUTS
from .starts import random_starts
from .store import Store
from .workers import CannotSend, available_cores, run_in_threads, run_in_workers

_SECONDS_BEFORE_ADVICE = 30.0
# A compiled density is compared with the model at this many starts at least.
_FEWEST_STARTS = 4
# A process takes seconds to start. For a rough length of the run, a draw takes this many steps.
_SECONDS_WORTH_A_PROCESS, _STEPS_A_DRAW = 10.0, 10
# XLA factors with SciPy's BLAS, whose idle threads spin on the cores that the chains need.
_BLAS = {"libscipy_openblas": 1, "libopenblas": 1}


class Options(NamedTuple):
    num_chains: int
    parallel: bool
    jit_compile: bool
    quiet: bool
    store: Store | None = None


@dataclass(frozen=True)
class Sampled:
    """The draws that each chain has kept, and how they were made."""

    source: Chains
    chains: list[list[Draw]]
    # Why the form is not the fastest.
    reason: str

    @property
    def method(self) -> str:
        return f"NUTS {self.source.form.value}" + (f" ({self.reason})" if self.reason else "")

    @property
    def count(self) -> int:
        return sum(map(len, self.chains))

    @property
    def statistics(self) -> dict[str, Tensor]:
        rows = [draw.statistics for chain in self.chains for draw in chain]
        return {name: torch.tensor([row[name] for row in rows]) for name in rows[0]}

    def values(self, names: Sequence[str]) -> dict[str, Tensor]:
        """Those latents, as ``(count, ...)``."""
        draws = [draw for chain in self.chains for draw in chain]
        references = [draw.reference.tobytes().hex() for draw in draws]
        kinds = np.unique(references, return_inverse=True)[1]
        groups = [np.flatnonzero(kinds == kind) for kind in range(kinds.max() + 1)]
        found = (self.source.values([draws[i] for i in group], names) for group in groups)
        order = torch.from_numpy(np.concatenate(groups).argsort())
        return {k: torch.cat(parts)[order] for k, *parts in zip(names, *found, strict=True)}

    def again(self, sampler: NUTS, options: Options) -> "Sampled":
        """Longer chains, on the density as it is already compiled."""
        chains = self.source.but(sampler=sampler, seed=fresh_seed())
        return _in_a_form_that_holds(chains, self.reason, options)


def sample(potential: Potential, sampler: NUTS, options: Options) -> Sampled:
    starts, seed = random_starts(potential, max(options.num_chains, _FEWEST_STARTS)), fresh_seed()
    form, reason = (Form.XLA, "") if options.jit_compile else (Form.EAGER, "jit_compile=False")
    return _in_a_form_that_holds(Chains(potential, sampler, form, starts, seed), reason, options)


def _in_a_form_that_holds(chains: Chains, reason: str, options: Options) -> Sampled:
    """If a form turns out to differ from the model, every chain starts again in the next."""
    while True:
        try:
            advice = _advice(chains.potential, chains.form, reason)
            return Sampled(chains, _collect(chains, options, advice), reason)
        except Disagreement as error:
            form, reason = error.args
            chains = replace(chains, form=form)
        except Overflow:
            chains = replace(chains, in_float64=True)


def _collect(source: Chains, options: Options, advice: str) -> list[list[Draw]]:
    num_chains, sampler, store = options.num_chains, source.sampler, options.store
    chains = store.read(source, num_chains) if store else [[] for _ in range(num_chains)]
    if any(chains):
        source = source.but(states={i: one[-1].state for i, one in enumerate(chains) if one})
    done, began = [len(one) and len(one) + sampler.warmup_steps for one in chains], time.monotonic()
    saving = store.following(source, chains) if store else nullcontext(None)
    total = num_chains * (sampler.warmup_steps + sampler.num_samples)
    bar = progress(total=total, desc=f"NUTS, {num_chains} chain(s)", quiet=options.quiet)
    try:
        draws = _draws(source, options)
        with bar, as_in_a_chain(), threadpool_limits(_BLAS), saving as save, closing(draws):
            for index, draw in draws:
                # A chain starts again if its process fails. Only its last state is of use.
                last = max(draw.step - 1, 0)
                before = [one._replace(state=None) for one in chains[index][last : draw.step]]
                chains[index][last:] = [*before, draw] * (draw.step >= 0)
                if save:
                    save()
                done[index] = sampler.warmup_steps + draw.step + 1
                bar.set_postfix_str(f"steps={draw.statistics['n_steps']}", refresh=False)
                bar.update(sum(done) - bar.n)
                if advice and time.monotonic() - began > _SECONDS_BEFORE_ADVICE:
                    warn(advice, PerformanceWarning)
                    advice = ""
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


def _draws(source: Chains, options: Options) -> Generator[tuple[int, Draw]]:
    seconds = _seconds_a_chain(source)
    is_parallel = options.parallel and min(options.num_chains, available_cores()) > 1
    if is_parallel and source.potential.is_on_cpu:
        if source.form is Form.XLA:
            yield from run_in_threads(source, options.num_chains)
            return
        try:
            if seconds * (options.num_chains - 1) > _SECONDS_WORTH_A_PROCESS:
                yield from run_in_workers(source, options.num_chains)
                return
        except CannotSend as error:
            warn(
                f"The chains run one after another, because the model does not work in another "
                f"process ({error}). Pass parallel=False to accept that.",
                PerformanceWarning,
            )
    yield from source.draws(range(options.num_chains))


def _seconds_a_chain(source: Chains) -> float:
    """It decides only where the chains run, and their draws are the same anywhere."""
    engine, sampler, began = source.compiled.engine, source.sampler, time.monotonic()
    engine.at(source.starts[0], source.potential.first_reference.numpy())
    return (time.monotonic() - began) * _STEPS_A_DRAW * (sampler.warmup_steps + sampler.num_samples)


def _advice(potential: Potential, form: Form, reason: str) -> str:
    """What a slow run should say."""
    if form is Form.EAGER:
        remedy = "Use torch.where in place of an if, and keep values as tensors."
        remedy = "Leave that out." if reason == "jit_compile=False" else remedy
    elif form is Form.GRAPH:
        remedy = "Write that step another way."
        remedy = "Install pyro-gpprior[numpyro]." if reason == NO_JAX else remedy
        remedy = "Try other versions of JAX and PyTorch." if reason.startswith(FAILED) else remedy
    elif potential.exchangeable:
        reason = "a hidden layer's every weight is sampled"
        remedy = "Give the layer the width 'auto', or freeze_hidden=True."
    else:
        return ""
    return f"This model would sample several times faster, but {reason}. {remedy}"
