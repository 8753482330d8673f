"""NUTS on a lowered graph. Nothing imports this unless JAX is installed."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ...compiler.graph import Graph
from ...compiler.xla import evaluate, large_constants
from .engine import Engine, Point, Vector
from .trees import Library, Metric, transition

_JAX = Library(jnp, lax.while_loop, lambda a, i, row: lax.dynamic_update_index_in_dim(a, row, i, 0))
# These compile three times sooner than the defaults, and the result runs as fast.
_OPTIONS: dict[str, Any] = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_backend_optimization_level": 1,
    "xla_cpu_parallel_codegen_split_count": 1,
    "xla_cpu_enable_concurrency_optimized_scheduler": False,
    "xla_cpu_prefer_vector_width": 512,
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}


class XlaEngine(Engine):
    """``graph`` takes a position and a reference to the potential and its gradient.

    One call is a whole trajectory, in which other threads may run. A metric has ``rank`` axes.
    """

    def __init__(self, graph: Graph, rank: int, max_depth: int) -> None:
        self.graph, self.max_depth, self.large = graph, max_depth, large_constants(graph)
        (size,), (num_references,) = (value.shape for value in graph.inputs)
        self.sizes = [3 * size + 4, num_references, size, rank * size, rank]
        self.any_metric = Metric.diagonal(np.ones(size), rank)
        # Each holds for this thread alone, and only within.
        with (
            jax.enable_x64(True),
            jax.disable_jit(False),
            jax.default_device(jax.devices("cpu")[0]),
            jax.numpy_rank_promotion("allow"),
            jax.numpy_dtype_promotion("standard"),
        ):
            tensors = (value.constant for value in self.large)
            self.constants = [jax.device_put(one.numpy()) for one in tensors if one is not None]
            lowered = jax.jit(self._traced).lower(np.zeros(sum(self.sizes)), self.constants)
            try:
                self.compiled = lowered.compile(_OPTIONS)
            except jax.errors.JaxRuntimeError:  # XLA's options change between its versions.
                self.compiled = lowered.compile()

    def at(self, position: Vector, reference: Vector) -> Point:
        # A step of no length saves compiling the density a second time.
        start, rng = Point(position, 0.0, np.zeros_like(position)), np.random.default_rng(0)
        return self.trajectory(start, reference, self.any_metric, 0.0, 1, rng).end

    def _transition(self, start: Vector, reference: Vector, metric: Metric) -> Vector:
        # One array each way: every further one costs as much as a small model's leapfrog step.
        packed = np.concatenate([start, reference, *metric], axis=None)
        with jax.enable_x64(True), jax.debug_nans(False), jax.debug_infs(False):
            return np.asarray(self.compiled(packed, self.constants))

    def _traced(self, packed: Array, constants: list[Array]) -> Array:
        start, reference, scales, axes, gains = lax.split(packed, self.sizes)

        def potential(position: Array) -> tuple[Array, Array]:
            given = [*self.graph.inputs, *self.large], [position, reference, *constants]
            (energy, slope), holds = evaluate(self.graph, dict(zip(*given, strict=True)))
            return jnp.where(holds & jnp.isfinite(energy), energy, jnp.nan), slope

        metric = Metric(scales, axes.reshape(len(gains), len(scales)), gains)
        return transition(_JAX, potential, metric, start, self.max_depth)
