"""A sampler on a model: its start, its traced potential, and its draws in the model's terms."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from pyro.infer.autoguide.initialization import InitMessenger, init_to_median
from torch import Tensor

from ..._util.heap import warm_heap
from ..._util.pyro_compat import private_param_store, validation
from ..._util.random import seeded
from ...nn.tags import is_weight
from ...program.sites import Run, Site
from .compiling import Function, agree, traced
from .potential import Potential
from .sampler import Sampler, Target

_START_ATTEMPTS = 100


class Draw(NamedTuple):
    """``step`` is negative during warm-up, and starts again if the chain has to."""

    step: int
    values: dict[str, Tensor]
    statistics: dict[str, float]


@dataclass(frozen=True)
class Chains:
    potential: Potential
    sampler: Sampler
    jit_compile: bool
    seed: int

    def chain(self, index: int) -> Generator[Draw]:
        warm_heap()
        with private_param_store(), validation(False), torch.enable_grad():
            with seeded(self.seed, stream=2 * index):
                starts = [self.start() for _ in range(4)]
                compiled = traced(self.potential, starts) if self.jit_compile else None
            functions: list[Function] = [compiled, self.potential] if compiled else [self.potential]
            for function in functions:
                with seeded(self.seed, stream=2 * index + 1):
                    if (yield from self._draws(function, starts[0])):
                        return

    @torch.no_grad()
    def start(self) -> Tensor:
        """A random start on the prior's own scale, with a finite density."""
        potential = self.potential

        def initial_value(site: Site) -> Tensor:
            return site["fn"].sample() if is_weight(site) else init_to_median(site)

        for _ in range(_START_ATTEMPTS):
            run = Run.of(InitMessenger(initial_value)(potential.model), potential.data)
            start = potential.flatten(run)
            start = start + 0.1 * torch.randn_like(start)
            if potential(start).isfinite():
                return start
        raise ValueError(
            "The model's density is zero or NaN at every start tried. Check that the data is in "
            "the likelihood's support and on the scale of the priors."
        )

    def _draws(self, function: Function, start: Tensor) -> Generator[Draw, None, bool]:
        """Returns false at once if a traced potential ever differs from the model's."""
        target = Target(function, self.potential.exchangeable)
        for step, position, statistics in self.sampler.run(target, start):
            with torch.no_grad():
                energy, values = self.potential.evaluate(position)
            if function is not self.potential and not agree(energy, -statistics["lp"]):
                return False
            kept = {name: value.clone() for name, value in values.items() if step >= 0}
            yield Draw(step, kept, statistics)
        return True
