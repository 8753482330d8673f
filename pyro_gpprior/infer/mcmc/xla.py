"""NumPyro's NUTS on a lowered graph. Nothing imports this unless JAX and NumPyro are installed."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer.hmc_util import IntegratorState, build_tree

from ...compiler.graph import Graph
from ...compiler.xla import evaluate, large_constants
from .engine import DIVERGENCE, Engine, Metric, Point, Trajectory, Vector

# From a start with this energy, any finite point is accepted.
_ABOVE_ALL = 1e300
_NUM_SCALARS = 5
# These compile three times sooner than the defaults, and on small arrays the result runs as fast.
_QUICK_COMPILATION: dict[str, Any] = {
    "xla_cpu_use_fusion_emitters": False,
    "xla_backend_optimization_level": 1,
    "xla_cpu_parallel_codegen_split_count": 2,
}
_QUICK_LOOPS: dict[str, Any] = {"xla_cpu_prefer_vector_width": 512}
_LARGEST_SMALL_ARRAY = 2**14


class XlaEngine(Engine):
    """``graph`` takes a position and a reference to the potential and its gradient.

    One call is a whole trajectory, in which other threads may run.
    """

    def __init__(self, graph: Graph, num_dense: int, max_depth: int) -> None:
        self.graph, self.max_depth, self.num_dense = graph, max_depth, num_dense
        (self.size,), (num_references,) = (value.shape for value in graph.inputs)
        self.sizes = [*[self.size] * 3, num_references, num_dense**2, self.size - num_dense]
        self.large = large_constants(graph)
        with _own_settings():
            tensors = (value.constant for value in self.large)
            self.constants = [jnp.asarray(one.numpy()) for one in tensors if one is not None]
            example = np.zeros(sum(self.sizes) + _NUM_SCALARS)
            lowered = jax.jit(self._transition).lower(example, self.constants)
            sizes = (math.prod(one.shape) for node in graph.nodes for one in node.results if one)
            is_small = max(sizes, default=0) <= _LARGEST_SMALL_ARRAY
            try:
                self.compiled = lowered.compile(_QUICK_COMPILATION if is_small else _QUICK_LOOPS)
            except jax.errors.JaxRuntimeError:  # XLA's options change between its versions.
                self.compiled = lowered.compile()

    def at(self, position: Vector, reference: Vector) -> Point:
        # A step of no length saves compiling the density a second time.
        start = Point(position, _ABOVE_ALL, zeros := np.zeros(self.size))
        metric = Metric(np.eye(self.num_dense), np.ones(self.size - self.num_dense))
        step = self._run(start, zeros, reference, metric, 0.0, 1, 0, 0)
        return Point(position, np.nan, zeros) if step.is_divergent else step.point

    def trajectory(
        self,
        start: Point,
        reference: Vector,
        metric: Metric,
        step_size: float,
        max_depth: int,
        rng: np.random.Generator,
    ) -> Trajectory:
        momentum, key = rng.standard_normal(self.size), rng.integers(2**32, size=2)
        return self._run(start, momentum, reference, metric, step_size, max_depth, *key)

    def _run(
        self, start: Point, momentum: Vector, reference: Vector, metric: Metric, *scalars: float
    ) -> Trajectory:
        # One array each way: every further one costs as much as a small model's leapfrog step.
        vectors = start.position, start.slope, momentum, reference, metric.dense.ravel()
        packed = np.concatenate([*vectors, metric.diagonal, [start.energy, *scalars]])
        with (
            jax.enable_x64(True),
            jax.disable_jit(False),
            jax.debug_nans(False),
            jax.debug_infs(False),
        ):
            result = np.asarray(self.compiled(packed, self.constants))
        position, slope, *ends = result[:-_NUM_SCALARS].reshape(4, -1)
        potential, energy, count, accepted, is_divergent = result[-_NUM_SCALARS:].tolist()
        point = Point(position.copy(), potential, slope)
        return Trajectory(point, energy, int(count), accepted / count, bool(is_divergent), ends)

    def _transition(self, packed: Array, constants: list[Array]) -> Array:
        parts = jnp.split(packed, list(accumulate(self.sizes)))
        position, slope, momentum, reference, dense, diagonal, scalars = parts
        dense, (energy, step_size, depth) = (
            dense.reshape(self.num_dense, self.num_dense),
            scalars[:3],
        )
        key = jax.random.wrap_key_data(scalars[3:].astype(jnp.uint32), impl="threefry2x32")

        def times(matrix: Array, vector: Array) -> Array:
            first, others = jnp.split(vector, [self.num_dense])
            return jnp.concatenate([(matrix * first).sum(1), diagonal * others])

        def leapfrog(step: Array, _: Array, state: IntegratorState) -> IntegratorState:
            position, momentum, _, slope = state
            momentum = momentum - step / 2 * times(dense.T, slope)
            position = position + step * times(dense, momentum)
            given = [*self.graph.inputs, *self.large], [position, reference, *constants]
            (energy, slope), holds = evaluate(self.graph, dict(zip(*given, strict=True)))
            energy = jnp.where(holds & jnp.isfinite(energy), energy, jnp.nan)
            return IntegratorState(
                position, momentum - step / 2 * times(dense.T, slope), energy, slope
            )

        # The momentum is in the metric's own units, so NumPyro sees a unit mass.
        tree = build_tree(
            leapfrog,
            lambda _, momentum: (momentum * momentum).sum() / 2,
            IntegratorState(position, momentum, energy, slope),
            jnp.ones(self.size),
            step_size,
            key,
            max_delta_energy=DIVERGENCE,
            max_tree_depth=(depth.astype(int), self.max_depth),
        )
        vectors = tree.z_proposal, tree.z_proposal_grad, tree.z_left, tree.z_right
        energies = tree.z_proposal_pe, tree.z_proposal_energy
        return jnp.hstack(
            [*vectors, *energies, tree.num_proposals, tree.sum_accept_probs, tree.diverging]
        )


@contextmanager
def _own_settings() -> Iterator[None]:
    """Each holds for this thread alone, and only within."""
    with (
        jax.enable_x64(True),
        jax.disable_jit(False),
        jax.default_device(jax.devices("cpu")[0]),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield
