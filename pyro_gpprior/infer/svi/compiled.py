"""A step's loss and gradients from a flat graph, while every step sees the same rows.

The graph draws what the model and the guide would, from the same generator. So it changes a fit
only by rounding, and some steps run both ways to prove that.
"""

import logging
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from pyro import poutine
from torch import Tensor

from ..._util.pyro_compat import validation
from ..._util.random import seeded
from ...compiler.graph import Graph
from ...compiler.tracing import trace
from ...program.arguments import Arguments, CastObservations, Model
from ...program.python_state import python_state
from ...program.sites import log_density
from .conditional import AdaptiveGuide, ConditionalLaplace
from .plan import Plan

logger = logging.getLogger("pyro_gpprior")

# Observations times weights. Beyond this the arithmetic outweighs Pyro's handlers.
_LARGEST_THAT_PAYS = 2e6

Step = tuple[float, dict[str, Tensor]]


class CompiledElbo:
    """Gives way to the eager step for good as soon as it cannot stand for it."""

    def __init__(self, plan: Plan, model: Model, guide: Model, num_particles: int) -> None:
        self.roots = plan.program.data.values, model, guide
        self.model, self.guide, self.num_particles = model, guide, num_particles
        self.batch, own, summary = plan.program.data, plan.guide, plan.program.summary
        self.adaptive = own if isinstance(own, ConditionalLaplace) else None
        is_small = summary.num_observations * summary.num_weights <= _LARGEST_THAT_PAYS
        self.is_usable = (
            is_small
            and self.batch.inputs.is_cpu
            and (self.adaptive is not None or not isinstance(own, AdaptiveGuide))
        )
        self.graph: Graph | None = None
        self.leaves: dict[str, Tensor] = {}
        self.trained: list[Tensor] = []

    def backward(self, batch: Arguments, eagerly: Callable[[], Step], *, is_checked: bool) -> Step:
        """As ``eagerly``, which gives the loss and the parameters that it left gradients in."""
        if not (self.is_usable and batch is self.batch):
            return eagerly()
        rewind = partial(torch.set_rng_state, torch.get_rng_state())
        if self.graph is not None and not is_checked:
            if (outputs := self._outputs(self.graph)) is not None:
                return self._adopted(outputs)
            rewind()
            return eagerly()
        before = python_state(*self.roots)
        loss, leaves = eagerly()
        if python_state(*self.roots) != before:
            logger.info("The step is not compiled, as the model counts or logs its runs.")
            self.is_usable = False
            return loss, leaves
        rewind()
        wanted = [torch.tensor(loss), *(self.adaptive.pending if self.adaptive else ())]
        pending = wanted[1:]
        try:
            self.graph = self.graph or self._traced(leaves)
            outputs = self._outputs(self.graph)
        except Exception as error:  # The eager step has worked, so this is no fault of the model.
            logger.info("The step could not be compiled: %r", error)
            outputs = None
        wanted += [leaf.grad for leaf in self.trained]
        if outputs is not None and _agree(wanted, outputs):
            return self._adopted(outputs)
        self.is_usable = False
        if self.adaptive:
            self.adaptive.pending = pending
        return loss, leaves

    def _inputs(self) -> list[Tensor]:
        return [*self.leaves.values(), *(self.adaptive.learned if self.adaptive else ())]

    def _traced(self, leaves: dict[str, Tensor]) -> Graph:
        self.leaves = leaves
        self.trained = [leaf for leaf in dict.fromkeys(leaves.values()) if leaf.grad is not None]

        def step(*_: Tensor) -> list[Tensor]:
            loss = torch.stack([self._loss() for _ in range(self.num_particles)]).mean()
            slopes = torch.autograd.grad(loss, self.trained)
            return [loss, *(self.adaptive.pending if self.adaptive else ()), *slopes]

        # Under another seed, so that the check shows any randomness that the graph does not see.
        with seeded(0), validation(False), CastObservations():
            return trace(step, *self._inputs())

    def _loss(self) -> Tensor:
        """``Trace_ELBO``'s for a reparameterised guide, without its reading of each term."""
        args, kwargs = self.batch.args, self.batch.kwargs
        guide = poutine.trace(self.guide).get_trace(*args, **kwargs)
        model = poutine.trace(poutine.replay(self.model, guide)).get_trace(*args, **kwargs)
        log_q, log_p = (
            sum(log_density(s).double() for s in one.nodes.values() if s["type"] == "sample")
            for one in (guide, model)
        )
        return log_q - log_p  # type: ignore[return-value]

    def _outputs(self, graph: Graph) -> list[Tensor] | None:
        """``None`` where the eager step must say what happens."""
        try:
            outputs, failed = graph(*self._inputs())
        except torch.linalg.LinAlgError:
            return None
        return outputs if not failed and math.isfinite(outputs[0]) else None

    def _adopted(self, outputs: list[Tensor]) -> Step:
        first_slope = len(outputs) - len(self.trained)
        for leaf, slope in zip(self.trained, outputs[first_slope:], strict=True):
            leaf.grad = torch.empty_like(leaf).copy_(slope)
        if self.adaptive:
            self.adaptive.pending = outputs[1:first_slope]
        return outputs[0].item(), self.leaves


def _agree(wanted: Sequence[Tensor], got: Sequence[Tensor]) -> bool:
    pairs = zip(wanted, got, strict=True)
    return all((a - b).norm() <= 1e-3 * (a.norm() + 1) for a, b in pairs)
