"""One chain of NUTS."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from pyro.infer.autoguide.initialization import InitMessenger, init_to_median
from torch import Tensor

from ..._util.heap import warm_heap
from ..._util.pyro_compat import RecordingNUTS, private_param_store, validation
from ..._util.random import seeded
from ...program.sites import Run, Site
from .adaptation import LATENTS, MassMatrix, StepSizeSearch
from .compiling import Function, agree, traced
from .potential import Potential

_START_ATTEMPTS = 100


class Transition(NamedTuple):
    """``step`` is negative during warm-up, and starts again if the chain has to."""

    step: int
    values: dict[str, Tensor]
    statistics: dict[str, float]


@dataclass(frozen=True)
class Sampler:
    potential: Potential
    weight_sites: frozenset[str]
    num_samples: int
    warmup_steps: int
    target_accept_prob: float
    max_tree_depth: int
    jit_compile: bool
    seed: int

    def chain(self, index: int) -> Generator[Transition]:
        warm_heap()
        with private_param_store(), validation(False), torch.enable_grad():
            with seeded(self.seed, stream=2 * index):
                starts = [self.start() for _ in range(4)]
                compiled = traced(self.potential, starts) if self.jit_compile else None
            functions: list[Function] = [compiled, self.potential] if compiled else [self.potential]
            for function in functions:
                with seeded(self.seed, stream=2 * index + 1):
                    if (yield from self._transitions(function, starts[0])):
                        return

    @torch.no_grad()
    def start(self) -> Tensor:
        """A random start on the prior's own scale, with a finite density."""
        potential = self.potential

        def initial_value(site: Site) -> Tensor:
            is_weight = site["name"] in self.weight_sites
            return site["fn"].sample() if is_weight else init_to_median(site)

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

    def _transitions(self, function: Function, start: Tensor) -> Generator[Transition, None, bool]:
        """Returns false at once if a traced potential ever differs from the model's."""
        kernel = RecordingNUTS(
            potential_fn=lambda state: _or_divergent(function, state[LATENTS]),
            target_accept_prob=self.target_accept_prob,
            max_tree_depth=self.max_tree_depth,
        )
        kernel.mass_matrix_adapter = MassMatrix(self._exchangeable())
        kernel.adapt_step_size_with(StepSizeSearch())
        state = kernel.initial_params = {LATENTS: start.clone()}
        kernel.setup(self.warmup_steps)
        for step in range(-self.warmup_steps, self.num_samples):
            state = kernel.sample(state)
            with torch.no_grad():
                energy, values = self.potential.evaluate(state[LATENTS].detach())
            if function is not self.potential and not agree(energy, -kernel.statistics["lp"]):
                return False
            kept = {name: value.clone() for name, value in values.items() if step >= 0}
            yield Transition(step, kept, kernel.statistics)
        return True

    def _exchangeable(self) -> list[slice]:
        """The weights of layers whose hidden units can trade places."""
        templates, slices, end = self.potential.templates, [], 0
        for name, template in templates.items():
            start, end = end, end + template.numel()
            hidden = name.removesuffix(name.rpartition(".")[2]) + "hidden_bias"
            if name in self.weight_sites and hidden in templates:
                slices.append(slice(start, end))
        return slices


def _or_divergent(function: Function, vector: Tensor) -> Tensor:
    """A distribution built outside the model keeps its checks, which a wild trial can fail."""
    try:
        return function(vector)
    except ValueError as error:
        if "but found invalid values" not in str(error):
            raise
        return vector.sum() * torch.nan
