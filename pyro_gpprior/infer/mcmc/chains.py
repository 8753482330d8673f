"""Chains on a model: their starts, the fastest engine that agrees with it, and their draws."""

import logging
import time
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._util.heap import warm_heap
from ..._util.pyro_compat import private_param_store, validation
from ..._util.random import seeded
from .compiling import MODEL_LOCK, Compiled, Form
from .engine import Point, Vector
from .potential import Potential
from .sampler import NUTS, State, Target

logger = logging.getLogger("pyro_gpprior")

_CHECKS_A_CHAIN = 8
_MOST_MEASURED = 24


class Draw(NamedTuple):
    """``step`` is negative during warm-up. A chain can go on from the ``state``."""

    step: int
    position: Vector
    reference: Vector
    statistics: dict[str, float]
    state: State | None = None


@dataclass(frozen=True)
class Chains:
    potential: Potential
    sampler: NUTS
    form: Form
    starts: Sequence[Vector]
    seed: int
    # Of the chains that have begun, by their index.
    states: Mapping[int, State | None] = field(default_factory=dict)
    in_float64: bool = False

    @cached_property
    def compiled(self) -> Compiled:
        """Raises :class:`Disagreement` unless it equals the model at the starts."""
        began, depth = time.monotonic(), self.sampler.max_tree_depth
        with as_in_a_chain():
            compiled = Compiled.checked(
                self.potential, self.form, self.starts, depth, self.in_float64
            )
        logger.info("Compiling the density took %.1f s.", time.monotonic() - began)
        return compiled

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "compiled"}

    def draws(self, indices: Iterable[int]) -> Generator[tuple[int, Draw]]:
        """Run it within :func:`as_in_a_chain`. It raises what :meth:`Compiled.check` does."""
        potential, sampler = self.potential, self.sampler
        every = max(sampler.num_samples // _CHECKS_A_CHAIN, 1)
        for index in indices:
            rng = np.random.default_rng([self.seed, index])
            first, modes = potential.first_reference.numpy().copy(), potential.modes
            # If the chains cannot cross between the modes, they should disagree.
            first[modes] = np.roll(first[modes], index)
            recentre = partial(self._recentre, rng) if potential.hierarchical else None
            shape = potential.rank, potential.exchangeable, recentre, potential.recentred
            work, scales = self.compiled.work, potential.scales.numpy()
            target = Target(self.compiled.engine, first, *shape, work, modes, scales)
            for transition in sampler.run(target, self.starts[index], rng, self.states.get(index)):
                step, trajectory, reference, *_, is_kept, after = transition
                is_due = is_kept and step >= 0 and (sampler.num_samples - 1 - step) % every == 0
                self.compiled.check(trajectory, reference, is_due)
                if is_kept:
                    position = trajectory.point.position
                    yield index, Draw(step, position, reference, transition.statistics, after)

    def but(self, **changes: Any) -> "Chains":
        """On the density as it is already compiled."""
        chains = replace(self, **changes)
        vars(chains)["compiled"] = self.compiled
        return chains

    def values(self, draws: Sequence[Draw], names: Sequence[str]) -> list[Tensor]:
        """Those latents in draws with one reference, each as ``(draws, ...)``."""
        positions = torch.tensor(np.array([draw.position for draw in draws]))
        with as_in_a_chain():
            function = partial(self.potential.values, names)
            return self.compiled.mapped(function, positions, draws[0].reference)

    def _recentre(
        self, rng: np.random.Generator, window: Sequence[Point], reference: Vector, scales: Vector
    ) -> Vector:
        potential, rows = self.potential, []
        at = partial(self.compiled.engine.at, reference=reference)
        for point in window[-_MOST_MEASURED:]:
            curvatures = np.zeros((2, len(scales)))
            for part in (potential.position.slices[name] for name in potential.hierarchical):
                # With random signs, what one entry does to another's slope averages out.
                own = scales[part]
                directions = own * rng.choice([-1, 1], len(own)), own.mean()
                for curvature, direction in zip(curvatures, directions, strict=True):
                    step = np.zeros_like(scales)
                    step[part] = 0.3 * direction
                    up, down = at(point.position + step), at(point.position - step)
                    curvature[part] = (up.slope - down.slope)[part] / (2 * step[part])
            rows.append([point.position, point.slope, *curvatures])
        points = torch.tensor(np.array(rows))
        with MODEL_LOCK, seeded(int(rng.integers(2**31))):
            found = self.compiled.mapped(potential.measurements, points, reference)
        return potential.recentre(found).numpy()


@contextmanager
def as_in_a_chain() -> Iterator[None]:
    warm_heap()
    with private_param_store(), validation(False):
        yield
