"""One fit by NUTS: its bases, its chains, and the posterior that nothing afterwards may lose."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

from torch import Tensor

from ..._util.warnings import PosteriorWarning, warn
from ...io.posterior import Fit
from ...network.chosen import Chosen, described
from ...nn.auto import WithBases
from ...program.arguments import Model
from ...program.summary import Program
from ..auto.choice import choose_bases, larger_bases
from ..keeping import kept
from ..posterior import Posterior
from ..record import Draws, Recorder
from ..width import too_narrow
from .potential import Potential
from .running import Options, Sampled, sample
from .sampler import NUTS

logger = logging.getLogger("pyro_gpprior")

_FEWEST_TO_SETTLE = 100
# The most multiplications for a Gram matrix of the anchors' features, without and with a marginal.
_WORK_OF_A_STEP = 2e10, 1e12


@dataclass(frozen=True)
class NutsFit:
    """``model`` is the user's own, and ``program`` holds its ``params``."""

    model: Model
    program: Program
    params: dict[str, Tensor]
    sampler: NUTS
    options: Options

    def run(self) -> Posterior:
        """Anchors are fixed in advance. If the draws show that they are too few, it runs again."""
        work = _WORK_OF_A_STEP[self.program.summary.has_marginal]
        is_auto = any(layer.is_auto for layer in self.program.run.layers.used.values())
        first = self._on(bases := choose_bases(self.program, work) if is_auto else {})

        def finish() -> Posterior:
            is_checked = bases and first.sampled and first.is_settled and first.is_whole
            if is_checked and (larger := larger_bases(self.program, bases, first.samples, work)):
                logger.info("Sampling again%s", described(larger))
                second = self._on(larger)
                return kept(second.posterior, *second.fallbacks)
            return first.posterior()

        return kept(finish, *first.fallbacks)

    def _on(self, bases: Mapping[str, Chosen]) -> "_Draws":
        program, data = self.program, self.program.data
        if bases:
            program = Program.start(WithBases(program.model, bases), data, program.starts)
        recorder = Recorder(self.model, program, data, data, bases=bases)
        if not program.run.latents:
            return _Draws(self, recorder, None)
        return _Draws(self, recorder, sample(Potential(program), self.sampler, self.options))


@dataclass(frozen=True)
class _Draws:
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
        return (
            not self.sampled or min(self.fit.sampler.warmup_steps, self.count) >= _FEWEST_TO_SETTLE
        )

    @cached_property
    def samples(self) -> Draws:
        return self.sampled.values(list(self.recorder.program.run.latents)) if self.sampled else {}

    @property
    def fallbacks(self) -> list[Callable[[], Posterior]]:
        return [partial(self._salvaged, with_weights) for with_weights in (True, False)]

    def posterior(self) -> Posterior:
        recorder, quiet = self.recorder, self.fit.options.quiet
        fit = self._completed(partial(recorder.fit, quiet=quiet), self.samples)
        found = too_narrow(recorder.model, fit, recorder.data, is_settled=self.is_settled)
        for message in found.values():
            warn(message, PosteriorWarning)
        return Posterior(recorder.model, replace(fit, caveats=list(found.values())), recorder.data)

    @property
    def _count_asked(self) -> int:
        return self.fit.options.num_chains * self.fit.sampler.num_samples

    def _salvaged(self, with_weights: bool) -> Posterior:
        if with_weights or not self.sampled:
            samples = self.samples
        else:
            samples = self.sampled.values(list(self.sampled.source.potential.position.slices))
        fit = self._completed(self.recorder.salvaged, samples)
        return Posterior(self.recorder.model, fit, self.recorder.data)

    def _completed(self, record: Callable[..., Fit], samples: Draws) -> Fit:
        method = self.sampled.method if self.sampled else "exact draws of the output weights"
        fit = record(samples, self.count, method + described(self.recorder.bases), self.fit.params)
        if not self.sampled:
            return replace(fit, num_chains=self.fit.options.num_chains)
        chains, depth = len(self.sampled.chains), self.fit.sampler.max_tree_depth
        return replace(
            fit, num_chains=chains, max_tree_depth=depth, statistics=self.sampled.statistics
        )
