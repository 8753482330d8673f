"""NUTS in Python, with Stan's choice of a point and its checks for a U-turn (Betancourt, 2017)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .engine import DIVERGENCE, Engine, Metric, Point, Trajectory, Vector


@dataclass(frozen=True)
class PythonEngine(Engine):
    """``function`` takes a position and a reference to the potential and its gradient."""

    function: Callable[[Vector, Vector], tuple[float, Vector]]

    def at(self, position: Vector, reference: Vector) -> Point:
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
        first = _Leaf(start, rng.standard_normal(len(start.position)))
        builder = _Builder(lambda q: self.at(q, reference), metric, rng, first.energy)
        tree, is_forward = _Tree(first, first, first, first.momentum, 0.0, False), True
        with np.errstate(all="ignore"):
            for depth in range(max_depth):
                if (rng.random() < 0.5) != is_forward:
                    tree, is_forward = tree._replace(near=tree.far, far=tree.near), not is_forward
                more = builder.subtree(tree.far, step_size if is_forward else -step_size, depth)
                if (tree := builder.joined(tree, more, is_biased=True)).is_over:
                    break
        (point, _), count = tree.drawn, builder.num_steps
        ends = [tree.far.point.position]
        rate = builder.acceptance / count
        return Trajectory(point, tree.drawn.energy, count, rate, builder.is_divergent, ends)


class _Leaf(NamedTuple):
    """The momentum is in the metric's own units, so it is standard normal."""

    point: Point
    momentum: Vector

    @property
    def energy(self) -> float:
        return self.point.energy + float(self.momentum @ self.momentum) / 2


class _Tree(NamedTuple):
    """It grows at its ``far`` end. ``momentum`` is the sum of its leaves'."""

    near: _Leaf
    far: _Leaf
    drawn: _Leaf
    momentum: Vector
    log_weight: float
    is_over: bool


@dataclass
class _Builder:
    at: Callable[[Vector], Point]
    metric: Metric
    rng: np.random.Generator
    energy: float
    num_steps: int = 0
    acceptance: float = 0.0
    is_divergent: bool = False

    def subtree(self, start: _Leaf, step: float, depth: int) -> _Tree:
        if depth:
            if (first := self.subtree(start, step, depth - 1)).is_over:
                return first
            return self.joined(first, self.subtree(first.far, step, depth - 1), is_biased=False)
        leaf = self._leapfrog(start, step)
        gain = self.energy - leaf.energy
        self.is_divergent = not -DIVERGENCE < gain < math.inf
        self.num_steps += 1
        self.acceptance += 0.0 if self.is_divergent else math.exp(min(gain, 0.0))
        return _Tree(leaf, leaf, leaf, leaf.momentum, gain, self.is_divergent)

    def joined(self, old: _Tree, new: _Tree, *, is_biased: bool) -> _Tree:
        if new.is_over:
            return old._replace(far=new.far, is_over=True)
        log_weight = float(np.logaddexp(old.log_weight, new.log_weight))
        odds = new.log_weight - (old.log_weight if is_biased else log_weight)
        drawn = new.drawn if self.rng.random() < math.exp(min(odds, 0.0)) else old.drawn
        momentum = old.momentum + new.momentum
        # On a sphere the ends alone can meet again after whole orbits, so test across the seam too.
        spans = (
            (old.near, new.far, momentum),
            (old.near, new.near, old.momentum + new.near.momentum),
            (old.far, new.far, new.momentum + old.far.momentum),
        )
        turns = any(min(a.momentum @ total, b.momentum @ total) <= 0 for a, b, total in spans)
        return _Tree(old.near, new.far, drawn, momentum, log_weight, turns)

    def _leapfrog(self, start: _Leaf, step: float) -> _Leaf:
        dense, diagonal = self.metric

        def times(matrix: Vector, vector: Vector) -> Vector:
            return np.concatenate([matrix @ vector[: len(dense)], diagonal * vector[len(dense) :]])

        momentum = start.momentum - step / 2 * times(dense.T, start.point.slope)
        point = self.at(start.point.position + step * times(dense, momentum))
        return _Leaf(point, momentum - step / 2 * times(dense.T, point.slope))
