"""What a sampler is given and what it gives. It never sees a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor


class Target(NamedTuple):
    r""":math:`p(q) \propto e^{-U(q)}`, for the ``potential`` :math:`U` of one flat vector.

    Within each of the ``exchangeable`` slices, the entries can trade places.
    """

    potential: Callable[[Tensor], Tensor]
    exchangeable: Sequence[slice] = ()


class Transition(NamedTuple):
    """``step`` is negative during warm-up. ``statistics`` has ArviZ's names, and always ``lp``."""

    step: int
    position: Tensor
    statistics: dict[str, float]


@dataclass(frozen=True)
class Sampler(ABC):
    """A Markov kernel with its adaptation. It draws from PyTorch's global generator."""

    num_samples: int
    warmup_steps: int

    @abstractmethod
    def run(self, target: Target, start: Tensor) -> Iterator[Transition]:
        """One chain, from step ``-warmup_steps`` to ``num_samples - 1``."""
