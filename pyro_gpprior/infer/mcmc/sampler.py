"""A chain of NUTS with its warm-up, on any engine. It never sees a model."""

import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .adaptation import StepSizeSearch, fitted_metric, lengths, window_ends
from .engine import Engine, Point, Trajectory, Vector
from .trees import Metric

# Before the metric knows the scales, long trajectories would be spent on next to nothing.
_DEPTH_AT_FIRST = 7
_WINDOWS_RECENTRED = 2
_ATTEMPTS = 30
# A few step sizes take whole orbits of a sphere for no U-turn. Varying them avoids those.
_JITTER = 0.15
_SHARE_SHORTENED = 0.6
# By ArviZ's names.
STATISTICS = {"diverging": bool, "tree_depth": int, "n_steps": int} | dict.fromkeys(
    ["energy", "step_size", "step_size_nom", "acceptance_rate", "lp"], float
)


class Target(NamedTuple):
    r""":math:`p(q) \propto e^{-U(q)}`, for the potential :math:`U` of the ``engine``.

    The metric has ``rank`` axes beside its diagonal. Within each of the ``exchangeable`` slices,
    the entries can trade places. ``recentre`` takes some draws, their reference and their scales to
    a better reference, which makes the ``recentred`` entries about standard normal. A one among
    the reference's ``modes`` entries chooses the mode that a position is about.
    """

    engine: Engine
    reference: Vector = np.empty(0)
    rank: int = 0
    exchangeable: Sequence[slice] = ()
    recentre: Callable[[Sequence[Point], Vector, Vector], Vector] | None = None
    recentred: Sequence[slice] = ()
    # In multiplications. Where a step is cheap, a draw may take several transitions.
    work: float = math.inf
    modes: slice = slice(0)
    # A first guess of each entry's sd.
    scales: Vector | float = 1.0


class State(NamedTuple):
    """A warmed-up chain before its draw ``step``, which takes ``every`` so many transitions."""

    step: int
    point: Point
    reference: Vector
    metric: Metric
    step_size: float
    # The depth at which some trajectories are cut short.
    short: int
    every: int
    seed: int


class Transition(NamedTuple):
    """``step`` is negative during warm-up."""

    step: int
    trajectory: Trajectory
    reference: Vector
    # That of the trajectory, and that before the jitter.
    step_size: float
    nominal_step_size: float
    is_kept: bool = True
    after: State | None = None

    @property
    def statistics(self) -> dict[str, float]:
        point, energy, count, acceptance, is_divergent, _ = self.trajectory
        sizes = self.step_size, self.nominal_step_size
        values = is_divergent, count.bit_length(), count, energy, *sizes, acceptance, -point.energy
        return dict(zip(STATISTICS, values, strict=True))


@dataclass(frozen=True)
class NUTS:
    num_samples: int
    warmup_steps: int
    target_accept_prob: float = 0.8
    max_tree_depth: int = 10

    def run(
        self, target: Target, start: Vector, rng: np.random.Generator, state: State | None = None
    ) -> Iterator[Transition]:
        """One chain, from step ``-warmup_steps`` or from a ``state``, to ``num_samples - 1``."""
        chain = _Chain(target, start, rng)
        state = state or (yield from self._warm_up(chain))
        first, chain.point, chain.reference, chain.metric, step_size, short, every, seed = state
        for step in range(first, self.num_samples):
            chain.rng = np.random.default_rng([seed, step])
            for left in reversed(range(every)):
                depth = short if chain.rng.random() < _SHARE_SHORTENED else self.max_tree_depth
                trajectory, reference = chain.advance(step_size, depth), chain.reference
                after = state._replace(step=step + 1, point=chain.point, reference=reference)
                sizes = chain.step_size, step_size
                yield Transition(step, trajectory, reference, *sizes, not left, after)

    def _warm_up(self, chain: "_Chain") -> Generator[Transition, None, State]:
        target = chain.target
        ends, history, first = window_ends(self.warmup_steps), [], 0
        search = StepSizeSearch(chain.first_step_size())
        for count in range(1, self.warmup_steps + 1):
            depth = _DEPTH_AT_FIRST if ends and count <= ends[0] else self.max_tree_depth
            step_size = math.exp(search.log_step)
            trajectory = chain.advance(step_size, min(depth, self.max_tree_depth))
            step = count - 1 - self.warmup_steps
            yield Transition(step, trajectory, chain.reference, chain.step_size, step_size)
            search.update(self.target_accept_prob - trajectory.acceptance)
            history.append(trajectory._replace(end=trajectory.point))
            if count in ends:
                # The first steps are on their way from the start.
                settled = [one.point for one in history[first or count // 2 :]]
                chain.metric = fitted_metric(settled, chain.metric, target.exchangeable)
                if count in ends[:_WINDOWS_RECENTRED]:
                    chain.recentre(settled)
                search, first = StepSizeSearch(chain.first_step_size()), count
        # In few dimensions, steps of over an sd are accepted, but diverge at a scale's steep side.
        step_size = min(math.exp(search.average), 1.0)
        late = history[len(history) // 2 :]
        # Acceptance hardly shows a divergence. No step avoids a wall, so it is at most halved.
        step_size /= min(1 + 20 * sum(one.is_divergent for one in late) / max(len(late), 1), 2)
        short, every = lengths(late, target.work)
        plan = step_size, short or self.max_tree_depth, every, int(chain.rng.integers(2**62))
        return State(0, chain.point, chain.reference, chain.metric, *plan)


class _Chain:
    def __init__(self, target: Target, start: Vector, rng: np.random.Generator) -> None:
        self.target, self.engine, self.rng = target, target.engine, rng
        self.reference = target.reference
        self.point = self.engine.at(start, self.reference)
        self.metric = Metric.diagonal(target.scales * np.ones(len(start)), target.rank)

    def advance(self, step_size: float, depth: int) -> Trajectory:
        self._jump()
        self.step_size = step_size * self.rng.uniform(1 - _JITTER, 1 + _JITTER)
        self.point = (trajectory := self._trajectory(self.step_size, depth)).point
        return trajectory

    def first_step_size(self) -> float:
        """The first of ever smaller ones at which a few steps are likely to be accepted."""
        step_size = len(self.point.position) ** -0.25
        for _ in range(_ATTEMPTS):
            if self._trajectory(step_size, 2).acceptance > 0.5:
                break
            step_size /= 2
        return step_size

    def recentre(self, window: Sequence[Point]) -> None:
        """In warm-up nothing has to stay invariant, so the recentred entries are drawn afresh."""
        if self.target.recentre is None:
            return
        position, scales = self.point.position.copy(), self.metric.scales.copy()
        reference = self.target.recentre(window, self.reference, scales)
        reference[self.target.modes] = self.reference[self.target.modes]
        for _ in range(_ATTEMPTS):
            for part in self.target.recentred:
                position[part], scales[part] = self.rng.standard_normal(len(scales[part])), 1.0
            if (point := self.engine.at(position, reference)).is_finite:
                self.point, self.reference = point, reference
                self.metric = Metric.diagonal(scales, self.target.rank)
                return

    def _jump(self) -> None:
        """A Metropolis move to the same position about any of the modes."""
        if len(modes := self.reference[self.target.modes]):
            reference = self.reference.copy()
            reference[self.target.modes] = self.rng.permutation(modes)
            point = self.engine.at(self.point.position, reference)
            if point.is_finite and self.rng.exponential() > point.energy - self.point.energy:
                self.point, self.reference = point, reference

    def _trajectory(self, step_size: float, depth: int) -> Trajectory:
        options = self.metric, step_size, depth, self.rng
        return self.engine.trajectory(self.point, self.reference, *options)
