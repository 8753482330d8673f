"""What a transfer aims at, in one form for kernels and for function draws."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from .._util.checks import as_tensor, check_finite
from .._util.warnings import PriorWarning, warn
from ..network.backend import product
from ..network.blocks import Reference, Values
from ..network.maps import Categories, InputMap, Scaled
from ..network.units import Unit
from .domain import Domain
from .profiles import Profile

Covariance = Callable[[Tensor], Tensor]
Sampler = Callable[[Tensor, int], Tensor]

_DRAWS_AT_ONCE = 2048


@dataclass(frozen=True, eq=False)
class Leaf:
    """A kernel that is neither a sum nor a product. Each gets its own kind of unit."""

    label: str
    map: InputMap
    columns: tuple[int, ...]
    covariance: Covariance
    roles: Mapping[str, Reference] = field(default_factory=dict)
    # A unit that is right by construction, and how many copies of it are multiplied.
    exact: Unit | None = None
    power: int = 1
    # The covariance by distance, for a kernel that has one, and the inputs' unit of distance.
    profile: Profile | None = None
    spread: Tensor | None = None
    is_stationary: bool = True
    # The kernel as a function of two sets of its own columns, if its form is unknown.
    cross: Callable[[Tensor, Tensor], Tensor] | None = None
    sampler: Sampler | None = None
    num_draws: int = 0
    nu: float | None = None

    def draws(self, x: Tensor, count: int) -> Tensor:
        if self.sampler is not None:
            return self.sampler(x, count)
        return torch.randn(count, len(x), dtype=x.dtype) @ matrix_root(self.covariance(x)).T

    def estimate(self, x: Tensor) -> tuple[Tensor, float]:
        """The covariance, and the relative error that sampling causes, judged from two halves."""
        if self.sampler is None:
            return self.covariance(x), 0.0
        first, second = map(sample_covariance, self.sampler(x, self.num_draws).chunk(2))
        return (first + second) / 2, float((first - second).norm() / (first + second).norm())

    @property
    def may_be_stationary(self) -> bool:
        return self.is_stationary or self.sampler is not None


@dataclass(frozen=True)
class Term:
    """A product of variances and leaves. ``name`` is that of the user's term that it is part of."""

    variances: tuple[Reference, ...] = ()
    leaves: tuple[Leaf, ...] = ()
    name: str = ""


@dataclass(frozen=True, eq=False)
class Target:
    terms: tuple[Term, ...]
    hyperparameters: Values
    # Of the whole, straight from its source, so that the report also checks how it was read.
    covariance: Covariance
    task_root: Tensor | None = None

    @property
    def leaves(self) -> list[Leaf]:
        return list(dict.fromkeys(leaf for term in self.terms for leaf in term.leaves))

    @property
    def codes(self) -> dict[int, Categories]:
        """By column of codes, the kernel on it that takes the fewest."""
        found = [(f.columns[0], f.map) for f in self.leaves if isinstance(f.map, Categories)]
        return dict(sorted(found, key=lambda pair: -pair[1].count))

    @property
    def sampler(self) -> Sampler | None:
        return self.terms[0].leaves[0].sampler

    def term_covariance(self, term: Term, x: Tensor) -> Tensor:
        variances = [reference.read(self.hyperparameters, x) for reference in term.variances]
        return product(variances + [leaf.covariance(x) for leaf in term.leaves])


def matrix_root(covariance: Tensor) -> Tensor:
    eigenvalues, vectors = torch.linalg.eigh(covariance)
    return vectors * eigenvalues.clamp_min(0).sqrt()


def sample_covariance(draws: Tensor) -> Tensor:
    centred = draws - draws.mean(0)
    return centred.T @ centred / (len(draws) - 1)


def read_draws(function: Callable[..., Any], domain: Domain, num_functions: int) -> Target:
    """A target known only through ``function(x, num_samples)``."""
    dtype = _accepted_dtype(function, domain.sample(4))

    def sampler(x: Tensor, count: int) -> Tensor:
        sizes = [len(part) for part in torch.arange(count).split(_DRAWS_AT_ONCE)]
        return torch.cat([_checked_draws(function, x.to(dtype), size) for size in sizes])

    def covariance(x: Tensor) -> Tensor:
        return sample_covariance(sampler(x, num_functions))

    _check_moments(sampler(domain.sample(32), 2048))
    columns = tuple(range(domain.input_dim))
    known: Any = {"is_stationary": False, "sampler": sampler, "num_draws": num_functions}
    leaf = Leaf("draws", Scaled(), columns, covariance, **known)
    term = Term((Reference("outputscale"),), (leaf,))
    return Target((term,), {"outputscale": torch.ones((), dtype=torch.float64)}, covariance)


def _accepted_dtype(function: Callable[..., Any], x: Tensor) -> torch.dtype:
    """Float64 if the target can take it: one with float32 weights of its own often cannot."""
    try:
        function(x.clone(), 3)
    except TypeError as error:
        error.add_note(
            "A target that is no GPyTorch kernel is called as target(x, num_samples). For one that "
            "builds a kernel from hyperparameters, pass condition_on too."
        )
        raise
    except RuntimeError:
        return torch.get_default_dtype()
    return torch.float64


def _checked_draws(function: Callable[..., Any], x: Tensor, count: int) -> Tensor:
    with torch.no_grad():
        draws = as_tensor(function(x.clone(), count), "The target's result")
    if draws.shape != (count, len(x)):
        raise ValueError(
            f"target(x, {count}) must return one function a row, shape ({count}, {len(x)}), for x "
            f"of shape {tuple(x.shape)}; it returned {tuple(draws.shape)}."
        )
    check_finite(draws, "The target's result")
    return draws.detach().cpu().double()


def _check_moments(draws: Tensor) -> None:
    mean, sd = draws.mean(0), draws.std(0)
    if not (sd > 0).any():
        raise ValueError("Every draw of the target is the same function. It must be random.")
    if (mean.abs() > 5 * sd / math.sqrt(len(draws))).any():
        warn(
            f"The target's mean is not zero (it reaches {mean[mean.abs().argmax()]:.3g}), but the "
            "network's is. Only the variation about the mean is transferred: subtract the mean in "
            "the target, and add it to the layer's output in your model.",
            PriorWarning,
        )
