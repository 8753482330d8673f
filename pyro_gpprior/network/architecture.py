"""Everything that defines a prior's network except its width."""

import re
from collections import namedtuple
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._util.checks import as_tensor, check_matrix_size
from .._util.warnings import PriorWarning, warn
from .backend import total
from .blocks import Block, Factor, Values
from .chunks import by_rows
from .hypernetwork import Hypernetwork, Ranges
from .units import Unit

_ENTRIES_AT_ONCE = 2**21


class Setting(NamedTuple):
    """The hyperparameters and units at one choice of the former, perhaps batched."""

    values: Values
    units: Sequence[Unit]


@dataclass(frozen=True, eq=False)
class Architecture:
    r"""The kernel :math:`\sum_b k_b(x, x')` of ``blocks``, whose factors index ``units``.

    ``defaults`` has the hyperparameters' values, by name and in float64.
    """

    input_dim: int
    blocks: tuple[Block, ...]
    units: tuple[Unit, ...]
    defaults: Values
    hypernetwork: Hypernetwork | None = None
    # A square root of the covariance between the outputs of a multitask kernel.
    task_root: Tensor | None = None
    # The lows of the fitted domain and then its highs, if they are known.
    bounds: tuple[float, ...] = ()
    # Those of the domain, if it was a frame.
    column_names: tuple[str, ...] = ()

    @cached_property
    def factors(self) -> list[Factor]:
        return [factor for block in self.blocks for factor in block.factors]

    @cached_property
    def terms(self) -> tuple[str, ...]:
        """The names that the user gave to the terms of the sum, if any."""
        return tuple(dict.fromkeys(block.term for block in self.blocks if block.term))

    @cached_property
    def amplitudes(self) -> dict[str, str]:
        """Each name that takes the root of an ``outputscale`` in its place, and that one's."""
        roots = {re.sub(r"outputscale(?=(_\d+)?$)", "amplitude", k): k for k in self.defaults}
        return {root: name for root, name in roots.items() if root not in self.defaults}

    @cached_property
    def shapes(self) -> dict[str, torch.Size]:
        """Of the hyperparameters, by every name that a user may give one."""
        names = {name: name for name in self.defaults} | self.amplitudes
        return {name: self.defaults[own].shape for name, own in names.items()}

    @cached_property
    def divisors(self) -> set[str]:
        return {r.name for f in self.factors for k, r in f.roles.items() if k in f.map.divisors}

    @cached_property
    def signed(self) -> set[str]:
        """The hyperparameters that may be negative."""
        names = {r.name for f in self.factors for k, r in f.roles.items() if k in f.map.signed}
        return names.union(self.ranges)

    @cached_property
    def codes(self) -> dict[int, int]:
        """For each column of codes, the number that every block takes."""
        pairs = [pair for block in self.blocks for pair in block.codes.items()]
        return dict(sorted(pairs, reverse=True))

    @cached_property
    def input_scales(self) -> set[str]:
        """The hyperparameters that can change the features' form. The rest only scale blocks."""
        names = {reference.name for factor in self.factors for reference in factor.roles.values()}
        hypernetwork = self.hypernetwork
        if hypernetwork and (hypernetwork.shaped or names & hypernetwork.driven.keys()):
            names |= hypernetwork.ranges.keys()
        return names | {root for root, name in self.amplitudes.items() if name in names}

    @property
    def ranges(self) -> Ranges:
        """Of the hyperparameters that the prior is conditioned on."""
        return self.hypernetwork.ranges if self.hypernetwork else {}

    @property
    def shaped(self) -> Collection[int]:
        """The units whose shapes follow those hyperparameters."""
        return self.hypernetwork.shaped if self.hypernetwork else ()

    @property
    def num_tasks(self) -> int | None:
        return None if self.task_root is None else len(self.task_root)

    def setting(self, overrides: Values) -> Setting:
        values = {**self.defaults, **overrides}
        for root in [root for root in self.amplitudes if root in overrides]:
            self.check_names(overrides)
            values[self.amplitudes[root]] = values.pop(root) ** 2
        if self.hypernetwork is None:
            return Setting(values, self.units)
        return Setting(*self.hypernetwork.apply(values, self.units))

    def by_term(self, parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """A value for each block, summed within any named terms."""
        if not self.terms:
            return tuple(parts)
        pairs = list(zip(self.blocks, parts, strict=True))
        sums = (total(part for block, part in pairs if block.term == term) for term in self.terms)
        return _components(self.terms)(*sums)

    def covariance(self, x1: Tensor, x2: Tensor, setting: Setting) -> Tensor:
        """The covariance of one output of the infinitely wide network."""
        self.check_covariance_size(x1, x2)
        return by_rows(
            lambda some: total(block.covariance(some, x2, *setting) for block in self.blocks),
            x1,
            _ENTRIES_AT_ONCE // x2[..., 0].numel(),
        )

    def check_covariance_size(self, x1: Tensor, x2: Tensor) -> None:
        batch = torch.broadcast_shapes(x1.shape[:-2], x2.shape[:-2]).numel()
        check_matrix_size(
            batch * x1.shape[-2] * x2.shape[-2] * (self.num_tasks or 1) ** 2,
            "This covariance",
            "Pass fewer rows, or a block at a time as covariance(x1, x2). To draw functions, use "
            "function_dist or GPPriorBNN, which need no such matrix.",
        )

    def across_tasks(self, covariance: Tensor) -> Tensor:
        """Interleave the tasks within each row, as GPyTorch does."""
        if self.task_root is None:
            return covariance
        tasks = (self.task_root @ self.task_root.T).to(covariance)
        return torch.kron(covariance.contiguous(), tasks)

    def check_names(self, names: Collection[str]) -> None:
        for name in names:
            if self.amplitudes.get(name) in names:
                raise ValueError(
                    f"Give {name}, the sd, or {self.amplitudes[name]}, the variance, but not both."
                )
            if name not in self.shapes:
                raise ValueError(
                    f"Unknown hyperparameter {name!r}. This prior has {', '.join(self.shapes)}. "
                    "To vary a shape such as nu or alpha, use transfer_prior(condition_on=...)."
                )

    def hyperparameter(self, name: str, value: Any) -> tuple[Tensor, torch.Size]:
        """A user's value as ``batch_shape + event_shape``, and that batch shape."""
        self.check_names([name])
        value, event = as_tensor(value, name), self.shapes[name]
        # Inference may try an extreme value, and must see a bad density there, not an error.
        if not value.requires_grad:
            self._check_value(name, value)
        if len(event) == 2 and value.shape == (event[0], 1, event[1]):
            value = value.squeeze(-2)  # The shape in which SpectralMixtureKernel keeps them.
        if value.shape[max(value.ndim - len(event), 0) :] != event:
            value = value.reshape(value.shape + (1,) * len(event)).expand(value.shape + event)
        return value, torch.Size(value.shape[: value.ndim - len(event)])

    def single_values(self, given: Mapping[str, Any]) -> dict[str, Tensor]:
        """Users' hyperparameters where a batch of them has no meaning."""
        values = {}
        for name, raw in given.items():
            value, batch = self.hyperparameter(name, raw)
            if batch.numel() != 1:
                raise self.shape_error(name, as_tensor(raw, name).shape)
            values[name] = value.reshape(self.shapes[name])
        return values

    def shape_error(self, name: str, shape: Sequence[int]) -> ValueError:
        event = tuple(self.shapes[name])
        expected = f"a number or have shape {event}" if event else "a single number"
        return ValueError(
            f"{name} must be {expected}, got shape {tuple(shape)}. "
            "For one value an input, build the kernel with ard_num_dims."
        )

    def warn_if_rescaled_beyond_fit(self, names: Iterable[str]) -> None:
        fitted = [factor for factor in self.factors if not self.units[factor.unit].is_global]
        local = {reference.name for factor in fitted for reference in factor.roles.values()}
        for name in sorted(local.intersection(names)):
            warn(
                f"This prior is not stationary: it matches its kernel only on the fitted domain, "
                f"and changing {name} can move the inputs off it. Use activation='periodic', or "
                f"transfer it again with the {name} that you need.",
                PriorWarning,
            )

    def _check_value(self, name: str, value: Tensor) -> None:
        valid = value.isfinite()
        if name not in self.signed:
            # A zero variance is sound: it switches a block off.
            valid = valid & (value > 0 if name in self.divisors else value >= 0)
        if not valid.all():
            raise ValueError(f"{name} must be positive and finite, got {value[~valid][0]:g}.")


@cache
def _components(terms: tuple[str, ...]) -> Any:
    return namedtuple("Components", terms)
