"""What makes one transition of NUTS on a flat potential. It never sees a model."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]

# A trajectory whose energy has grown by this much has diverged.
DIVERGENCE = 1000.0


class Point(NamedTuple):
    """A position, with the potential and its gradient there."""

    position: Vector
    energy: float
    slope: Vector

    @property
    def is_finite(self) -> bool:
        return bool(np.isfinite(self.energy) and np.isfinite(self.slope).all())


class Metric(NamedTuple):
    """The root of an inverse mass matrix: ``dense`` for the first entries, then ``diagonal``."""

    dense: Vector
    diagonal: Vector

    @property
    def scales(self) -> Vector:
        return np.concatenate([np.linalg.norm(self.dense, axis=1), self.diagonal])


class Trajectory(NamedTuple):
    """``energy`` is the Hamiltonian at ``point``. Any divergence is at one of the ``ends``."""

    point: Point
    energy: float
    num_steps: int
    acceptance: float
    is_divergent: bool
    ends: Sequence[Vector]


class Engine(ABC):
    """The potential also takes a ``reference``, which sets its coordinates and is not sampled."""

    @abstractmethod
    def at(self, position: Vector, reference: Vector) -> Point:
        """The energy is NaN where the density cannot be computed."""

    @abstractmethod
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
