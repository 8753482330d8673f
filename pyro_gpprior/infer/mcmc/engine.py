"""What makes one transition of NUTS on a flat potential. It never sees a model."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .trees import Library, Metric, transition

Vector = NDArray[np.float64]


class Point(NamedTuple):
    """A position, with the potential and its gradient there."""

    position: Vector
    energy: float
    slope: Vector

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.energy) and np.isfinite(self.slope).all())


class Trajectory(NamedTuple):
    """``energy`` is the Hamiltonian at ``point``. Any divergence is at the ``end``."""

    point: Point
    energy: float
    num_steps: int
    acceptance: float
    is_divergent: bool
    end: Point


class Engine:
    """``function`` takes a position and a reference to the potential and its gradient.

    The reference sets the potential's coordinates, and is not sampled.
    """

    def __init__(self, function: Callable[[Vector, Vector], Sequence[Any]]) -> None:
        self.function = function

    def at(self, position: Vector, reference: Vector) -> Point:
        """The energy is NaN where the density cannot be computed."""
        return Point(position, *self.function(position, reference))

    def trajectory(
        self,
        start: Point,
        reference: Vector,
        metric: Metric,
        step_size: float,
        max_depth: int,
        rng: np.random.Generator,
    ) -> Trajectory:
        """One transition, which leaves the density invariant."""
        momentum, seed = rng.standard_normal(len(start.position)), rng.random() * 2**53
        parts = start.position, start.slope, momentum, [start.energy, step_size, max_depth, seed]
        result = self._transition(np.concatenate(parts), reference, metric)
        leaves, (count, total, diverged) = result[:-3].reshape(2, -1), result[-3:].tolist()
        size, energy = len(momentum), float(leaves[0, -1])
        point, end = (Point(v[:size].copy(), float(v[-2]), v[size:-2].copy()) for v in leaves)
        return Trajectory(point, energy, int(count), total / count, bool(diverged), end)

    @np.errstate(all="ignore")
    def _transition(self, start: Vector, reference: Vector, metric: Metric) -> Vector:
        numpy, depth = Library(np, _loop, _put), int(start[-2])
        return transition(numpy, lambda q: self.function(q, reference), metric, start, depth)


def _loop(goes_on: Callable[[Any], Any], body: Callable[[Any], Any], state: Any) -> Any:
    while goes_on(state):
        state = body(state)
    return state


def _put(array: Vector, index: int, row: Vector) -> Vector:
    array[index] = row
    return array
