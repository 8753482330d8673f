"""One fit by NUTS: its bases, its chains, and the posterior that nothing afterwards may lose."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from ..._util.warnings import PosteriorWarning, warn
from ...io.posterior import Fit
from ...network.chosen import Chosen, described
from ...nn.auto import WithBases
from ...program.arguments import Model
from ...program.summary import Program
from .. import budget
from ..keeping import kept
from ..nested.bases import choose_bases, larger_bases
from ..posterior import Posterior
from ..record import Draws, Recorder
from ..width import too_narrow
from .potential import Potential
from .running import Options, Sampled, sample
from .sampler import NUTS

logger = logging.getLogger("pyro_gpprior")

_FEWEST_TO_SETTLE = 100


@dataclass(frozen=True)
class NutsFit:
    """``model`` is the user's own, and ``program`` holds its ``params``."""

    model: Model
    program: Program
    params: dict[str, Tensor]
    sampler: NUTS
    options: Options
    # The hidden sites of any layers that the program has frozen.
    empty_sites: Sequence[str] = ()

    def run(self) -> Posterior:
        draws = self.draws()
        return draws if isinstance(draws, Posterior) else kept(draws.posterior, *draws.fallbacks)

    def draws(self) -> "NutsDraws | Posterior":
        """Anchors are fixed in advance. If the draws show that they are too few, it runs again.

        An interrupt then gives the first run's posterior.
        """
        has_marginal = self.program.summary.has_marginal
        work = budget.NUTS_STEP_WITH_MARGINAL if has_marginal else budget.NUTS_STEP
        wide = [name for name, layer in self.program.run.layers.used.items() if layer.is_auto]
        first = self._on(bases := choose_bases(self.program, wide, work) if wide else {})

        def finish() -> NutsDraws:
            is_checked = bases and first.sampled and first.is_settled and first.is_whole
            if is_checked and (larger := larger_bases(self.program, bases, first.samples, work)):
                logger.info("Sampling again%s", described(larger))
                if not (second := self._on(larger)).is_whole:
                    raise KeyboardInterrupt
                return second
            return first

        return kept(finish, *first.fallbacks)

    def _on(self, bases: Mapping[str, Chosen]) -> "NutsDraws":
        program, data = self.program, self.program.data
        if bases:
            program = Program.start(WithBases(program.model, bases), data, program.starts)
        recorder = Recorder(
            self.model, program, data, data, bases=bases, empty_sites=self.empty_sites
        )
        if not program.run.latents:
            return NutsDraws(self, recorder, None)
        return NutsDraws(self, recorder, sample(Potential(program), self.sampler, self.options))


@dataclass(frozen=True)
class NutsDraws:
    """Nothing is ``sampled`` if the output weights are all there is, as their draws are exact."""

    fit: NutsFit
    recorder: Recorder
    sampled: Sampled | None

    @property
    def count(self) -> int:
        return self.sampled.count if self.sampled else self._count_asked

    @property
    def is_whole(self) -> bool:
        return self.count == self._count_asked

    @property
    def is_settled(self) -> bool:
        fewest = min(self.fit.sampler.warmup_steps, self.count)
        return not self.sampled or fewest >= _FEWEST_TO_SETTLE

    @cached_property
    def samples(self) -> Draws:
        return self.sampled.values(list(self.recorder.program.run.latents)) if self.sampled else {}

    @property
    def fallbacks(self) -> list[Callable[[], Posterior]]:
        return [partial(self._salvaged, with_weights) for with_weights in (True, False)]

    def again(self, sampler: NUTS) -> "NutsDraws":
        """Longer chains, on the same bases."""
        assert self.sampled is not None
        longer = self.sampled.again(sampler, self.fit.options)
        return NutsDraws(replace(self.fit, sampler=sampler), self.recorder, longer)

    def tracked(self, count: int) -> Draws:
        """The function values of about this many draws."""
        count = min(count - count % self.fit.options.num_chains, self.count)
        samples = self._thinned(self.samples, count)
        return self.recorder.fit(samples, count, "", self.fit.params, quiet=True).tracked

    def posterior(self, count: int | None = None) -> Posterior:
        """With at most ``count`` of the draws."""
        recorder, count = self.recorder, min(count or self.count, self.count)
        record = partial(recorder.fit, quiet=self.fit.options.quiet)
        fit = self._completed(record, self.samples, count)
        found = too_narrow(recorder.model, fit, recorder.data, is_settled=self.is_settled)
        for message in found.values():
            warn(message, PosteriorWarning)
        fit = replace(fit, caveats=[*fit.caveats, *found.values()])
        return Posterior(recorder.model, fit, recorder.data)

    @property
    def _count_asked(self) -> int:
        return self.fit.options.num_chains * self.fit.sampler.num_samples

    def _thinned(self, draws: Draws, count: int) -> Draws:
        rows = torch.arange(count) * self.count // count
        return {name: value[rows] for name, value in draws.items()}

    def _salvaged(self, with_weights: bool) -> Posterior:
        if with_weights or not self.sampled:
            samples = self.samples
        else:
            seen = self.sampled.source.potential.position.slices
            names = [name for name in self.recorder.program.run.latents if name in seen]
            samples = self.sampled.values(names)
        fit = self._completed(self.recorder.salvaged, samples, self.count)
        return Posterior(self.recorder.model, fit, self.recorder.data)

    def _completed(self, record: Callable[..., Fit], samples: Draws, count: int) -> Fit:
        """With ``count`` evenly spaced draws."""
        method = self.sampled.method if self.sampled else "exact draws of the output weights"
        method += described(self.recorder.bases)
        fit = record(self._thinned(samples, count), count, method, self.fit.params)
        statistics = self._thinned(self.sampled.statistics if self.sampled else {}, count)
        chains = len(self.sampled.chains) if self.sampled else self.fit.options.num_chains
        depth = self.fit.sampler.max_tree_depth if self.sampled else None
        chains = 1 if count % chains else chains
        fit = replace(fit, num_chains=chains, max_tree_depth=depth, statistics=statistics)
        cause = f"Interrupted at {self.count} of {self._count_asked} draws: the fit is unfinished."
        return fit.unfinished(None if self.is_whole else cause)
