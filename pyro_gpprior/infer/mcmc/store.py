"""Chains' draws and last states as plain tensors, from which a run goes on as it would have."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_structure, tree_unflatten

from ...io.container import digest
from ..training.signals import deferred_signals
from .chains import Chains, Draw
from .engine import Point
from .sampler import STATISTICS, State
from .trees import Metric

_STATE = tree_structure(State(0, Point(0, 0, 0), 0, Metric(0, 0, 0), 0, 0, 0, 0))  # type: ignore[arg-type]
# Each write has all the draws, so a long run's writes are this share of it apart.
_LEAST_GROWTH = 0.1


@dataclass(frozen=True)
class Store:
    """``keep`` adds to the ``saved`` tensors, and is called after ``every`` so many draws."""

    saved: Mapping[str, Tensor]
    keep: Callable[..., None]
    every: int

    def read(self, source: Chains, count: int) -> list[list[Draw]]:
        """What each of ``count`` chains has drawn."""
        prefixes = (f"{_key(source)}/{index}/" for index in range(count))
        parts = [[v.numpy() for k, v in sorted(self.saved.items()) if p in k] for p in prefixes]
        return [_draws(*one) if one else [] for one in parts]

    @contextmanager
    def following(
        self, source: Chains, chains: Sequence[Sequence[Draw]]
    ) -> Iterator[Callable[[], None]]:
        """Gives a function to call as the ``chains`` grow. They are kept at any exit too."""
        key, written = _key(source), sum(map(len, chains))

        def write(least: float) -> None:
            nonlocal written
            if (count := sum(map(len, chains))) >= written + least:
                parts = ((i, part) for i, one in enumerate(chains) if one for part in _arrays(one))
                self.keep(**{f"{key}/{i}/{n:02}": torch.tensor(v) for i, (n, v) in parts})
                written = count

        with deferred_signals(termination=True, at_once=True):
            try:
                yield lambda: write(max(self.every, _LEAST_GROWTH * written))
            finally:
                write(1)


def _key(source: Chains) -> str:
    """A position means something only in the same coordinates, which give the same energy."""
    reference = source.potential.first_reference.numpy()
    energy = source.compiled.engine.at(source.starts[0], reference).energy
    about = [*astuple(source.sampler), source.seed, source.form.name, f"{energy:.8g}"]
    return f"chains {digest(about, {})[:16]}"


def _arrays(chain: Sequence[Draw]) -> Iterator[tuple[int, np.ndarray]]:
    columns = zip(
        *((d.position, d.reference, [*d.statistics.values()]) for d in chain), strict=True
    )
    return enumerate(map(np.array, [*columns, *tree_leaves(chain[-1].state)]))


def _draws(positions: np.ndarray, references: np.ndarray, *rest: np.ndarray) -> list[Draw]:
    rows, *leaves = rest
    statistics = ({k: t(v) for (k, t), v in zip(STATISTICS.items(), r, strict=True)} for r in rows)
    *draws, last = map(Draw, range(len(rows)), positions, references, statistics)
    state = tree_unflatten([one if one.ndim else one.item() for one in leaves], _STATE)
    return [*draws, last._replace(state=state)]
