"""The options of one call of ``run_svi``, checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyro.optim import PyroOptim

from ..._util import limits
from ...program.arguments import Arguments, Key
from ..data.ranks import Ranks
from ..training.resume import Checkpoint


@dataclass(frozen=True, kw_only=True)
class Options:
    """As ``run_svi`` describes them. ``file`` is its ``checkpoint``."""

    guide: Any
    num_steps: int | None
    batch_size: int | None
    row_args: Sequence[Key] | None
    num_particles: int
    beta: float
    anneal_steps: int
    optim: PyroOptim | None
    validation: Any
    patience: int
    num_samples: int
    file: Checkpoint | None
    ranks: Ranks
    seed: int
    quiet: bool

    def __post_init__(self) -> None:
        limits.DRAWS.check(self.num_samples, "num_samples", "A few thousand draws are enough.")
        limits.PARTICLES.check(self.num_particles, "num_particles", "Raise num_steps instead.")

    @property
    def leaves_the_method(self) -> bool:
        return self.guide is None and self.optim is None and not self.anneal_steps

    def held_out(self, example: Arguments, keys: Sequence[Key] | None) -> Arguments | None:
        """The validation rows, in place of those of ``example``."""
        if (rows := self.validation) is None:
            return None
        if not isinstance(rows, Mapping | tuple | list):
            raise TypeError(
                f"validation must be the model's arguments, as (x, y); got {type(rows).__name__}."
            )
        given = rows if isinstance(rows, Mapping) else dict(enumerate(rows))
        keys = keys or example.row_keys(None)
        if missing := [key for key in keys if key not in given]:
            raise ValueError(
                f"validation has no held-out rows for the model's arguments {missing}."
            )
        example.check_lookups(given, keys)
        return example.replace(given)

    def settings(self, held_out: Arguments | None, guide: str, optim: str) -> dict[str, Any]:
        """As a checkpoint records them."""
        names = (
            "num_steps",
            "batch_size",
            "num_particles",
            "beta",
            "anneal_steps",
            "patience",
            "seed",
        )
        digests = held_out and sorted(set(self.ranks.gather(held_out.digest())))
        own = {"validation": digests, "guide": guide, "optim": optim}
        return {name: getattr(self, name) for name in names} | own
