"""Where the prior must hold, and the measurement sets drawn from there."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._util.checks import as_rows, as_tensor, check_count, check_finite
from .._util.limits import INPUTS
from .._util.random import fresh_seed, sobol_uniform
from ..network.maps import Categories

SHARE_OF_ROWS = {"mix": 0.7, "rows": 1.0, "bounds": 0.0}
_ROWS_KEPT = 20_000
_FEWEST_ROWS_TO_HOLD_OUT = 32


@dataclass(frozen=True)
class Domain:
    low: Tensor
    high: Tensor
    rows: Tensor | None = None
    share_of_rows: float = 0.0
    # The columns that hold codes.
    coded: tuple[int, ...] = ()

    @property
    def input_dim(self) -> int:
        return len(self.low)

    @property
    def centre(self) -> Tensor:
        middle = (self.low + self.high) / 2 if self.rows is None else self.rows.mean(0)
        return middle.float().double()  # The same point for float32 and float64 inputs.

    @property
    def extent(self) -> Tensor:
        return torch.where(self.high > self.low, self.high - self.low, 1.0)

    def with_codes(self, codes: Mapping[int, Categories]) -> "Domain":
        """Such a column spans all its codes, whatever bounds were given for it."""
        low, high = self.low.clone(), self.high.clone()
        for column, kind in codes.items():
            if self.rows is not None:
                ends = torch.stack([self.low, self.high])
                kind.check(torch.cat([ends, self.rows])[:, column], column)
            low[column], high[column] = 0, kind.count - 1
        return dataclasses.replace(self, low=low, high=high, coded=tuple(codes))

    def shifted(self, x: Tensor, extents: float) -> Tensor:
        shift = extents * self.extent
        shift[list(self.coded)] = 0
        return x + shift

    def split(self) -> tuple["Domain", "Domain"]:
        """One domain to fit on and one to score on, with no row in both when there are enough."""
        if self.rows is None or len(self.rows) < _FEWEST_ROWS_TO_HOLD_OUT:
            return self, self
        halves = self.rows[torch.randperm(len(self.rows))].chunk(2)
        return dataclasses.replace(self, rows=halves[0]), dataclasses.replace(self, rows=halves[1])

    def sample(self, count: int) -> Tensor:
        """Up to ``count`` points, ``(count, input_dim)``."""
        rows = self.low.new_empty(0, self.input_dim)
        if self.rows is not None:
            rows = self.rows[torch.randperm(len(self.rows))[: round(count * self.share_of_rows)]]
        if self.share_of_rows == 1 or len(rows) == count:
            return rows
        uniform = sobol_uniform(count - len(rows), self.input_dim, fresh_seed())
        return self._whole(torch.cat([rows, self.low + (self.high - self.low) * uniform]))

    def sample_with_neighbours(self, count: int, *, scale_is_known: bool = True) -> Tensor:
        """As :meth:`sample`, with the close pairs that many dimensions or a short scale need."""
        x = self.sample(count)
        if self.share_of_rows == 1 or (self.input_dim == 1 and scale_is_known):
            return x
        x = x[torch.randperm(len(x))]
        third = len(x) // 3
        pull = torch.exp((-4 if scale_is_known else -10) * torch.rand(third, 1, dtype=x.dtype))
        x[:third] = torch.lerp(x[third : 2 * third], x[:third], pull)
        return self._whole(x)

    def _whole(self, x: Tensor) -> Tensor:
        x[:, list(self.coded)] = x[:, list(self.coded)].round()
        return x


def read_domain(domain: Any, input_dim: int | None, implied_dim: int, measure_on: str) -> Domain:
    """``implied_dim`` is the number of columns when neither the user nor the domain gives one."""
    if input_dim is not None:
        check_count(input_dim, "input_dim")
    if isinstance(domain, tuple):
        if measure_on == "rows":
            raise ValueError("measure_on='rows' needs rows as the domain, not (low, high).")
        return _read_bounds(domain, input_dim, implied_dim)
    rows = as_rows(domain, input_dim, "domain").detach().cpu()
    if rows.ndim != 2:
        raise ValueError(f"domain must be (rows, columns), got shape {tuple(rows.shape)}.")
    if measure_on != "rows":
        _check_inputs(rows.shape[1])
    check_finite(rows, "domain")
    low, high = rows.amin(0).double(), rows.amax(0).double()
    if len(rows) > _ROWS_KEPT:
        rows = rows[torch.randperm(len(rows))[:_ROWS_KEPT]]
    return Domain(low, high, rows.double(), SHARE_OF_ROWS[measure_on])


def _read_bounds(bounds: tuple[Any, ...], input_dim: int | None, implied_dim: int) -> Domain:
    if len(bounds) != 2:
        raise ValueError(
            f"A tuple as the domain must be (low, high), got {len(bounds)} entries. "
            "Pass rows as a tensor or array."
        )
    low, high = (as_tensor(bound, "domain").detach().cpu().double() for bound in bounds)
    sizes = {len(bound) for bound in (low, high) if bound.ndim} | ({input_dim} - {None})
    if len(sizes) > 1 or 0 in sizes or low.ndim > 1 or high.ndim > 1:
        raise ValueError(
            f"The domain's low {tuple(low.shape)} and high {tuple(high.shape)} must each be a "
            f"number or hold one number for each input (input_dim={input_dim})."
        )
    size = (sizes.pop() if sizes else None) or implied_dim
    _check_inputs(size)
    low, high = low.expand(size), high.expand(size)
    check_finite(torch.stack([low, high]), "domain")
    if (low > high).any() or (low == high).all():
        raise ValueError(
            f"The domain must be (low, high) with low < high, got low {low.tolist()} and high "
            f"{high.tolist()}. For several inputs, pass all the lows and then all the highs."
        )
    return Domain(low, high)


def _check_inputs(count: int) -> None:
    remedy = "Check that the rows are the first dimension, or pass rows with measure_on='rows'."
    INPUTS.check(count, "The number of inputs", remedy)
