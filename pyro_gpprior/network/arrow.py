"""The Gaussian of grouped layers' weights: a block for each group, and one for what they share.

No row touches two groups, so the precision is an arrow, and all the work is linear in the groups.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._util import limits
from ..gaussian.segments import Segments
from ..gaussian.weights import Quadratic, check_signal
from .groups import Groups

# A layer's name and the groups of one of its calls.
Call = tuple[str, Groups | None]


def blocked_layers(calls: Sequence[Call]) -> list[str]:
    """The layer with the most groups and one index, and any other with that index.

    The weights of the other grouped layers, as of crossed effects, count as shared.
    """

    def having(groups: Groups) -> list[str]:
        differing = {name for name, other in calls if not _is_same(other, groups)}
        return list(dict.fromkeys(name for name, _ in calls if name not in differing))

    grouped = sorted((groups for _, groups in calls if groups), key=lambda one: -one.count)
    return next(filter(None, map(having, grouped)), [])


class Arrow:
    """For one vector of the layers' weights. ``sizes`` has each one's groups, and a group's size.

    A row's ``columns`` are the ``shared`` weights, and then the ``own`` ones of its group.
    """

    def __init__(self, sizes: Mapping[str, tuple[int, int]], blocked: Sequence[str]) -> None:
        self._sizes, self.blocked = sizes, blocked
        self.count = sizes[blocked[0]][0] if blocked else 1
        widths = {name: k * size for name, (k, size) in sizes.items() if name not in blocked}
        self.shared = sum(widths.values())
        widths |= {name: sizes[name][1] for name in blocked}
        self._ends = dict(
            zip(widths, pairwise(accumulate(widths.values(), initial=0)), strict=True)
        )
        self.columns = sum(widths.values())
        self.own = self.columns - self.shared

    @property
    def entries(self) -> int:
        return self.shared**2 + self.count * self.own * self.columns

    def work(self, rows: int) -> float:
        """The multiplications to form and factor a precision."""
        return float(rows + self.count * self.own) * self.columns**2

    def check_size(self) -> None:
        remedy = 'Give the grouped layers the width "auto", or a smaller one.'
        limits.ARROW.check(self.entries, "The size of the groups' precision", remedy)

    def placed(self, layer: str, features: Tensor, groups: Groups | None) -> Tensor:
        """From ``(..., rows, a group's weights)`` to ``(..., rows, columns)``."""
        if groups is not None:
            groups.check_fitted(layer)
        if groups is not None and layer not in self.blocked:
            members = groups.index[:, None] == torch.arange(groups.count, device=features.device)
            features = (features[..., None, :] * members[..., None]).flatten(-2)
        start, end = self._ends[layer]
        return pad(features, (start, self.columns - end))

    def rows(self, design: Tensor, calls: Sequence[Call]) -> "GroupedRows":
        """``design`` is ``(rows, channels, columns)``, from these calls."""
        found = [groups for name, groups in calls if name in self.blocked and groups]
        if not all(_is_same(groups, found[0]) for groups in found):
            raise ValueError(
                f"The layers {list(self.blocked)} had one group index in the rows that the fit "
                "began with, but not in later ones. Shuffle the rows, or fit them all at once."
            )
        index = found[0].index if found else design.new_zeros(0, dtype=torch.long)
        return GroupedRows(self, design, pad(index, (0, len(design) - len(index))))

    def split(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """From ``(weights, n)`` to ``(shared, n)`` and ``(groups, own, n)``."""
        sizes, n = self._sizes, vectors.shape[1]
        parts = dict(
            zip(sizes, vectors.split([k * size for k, size in sizes.values()]), strict=True)
        )
        own = [parts.pop(name).reshape(self.count, sizes[name][1], n) for name in self.blocked]
        nothing = vectors.new_zeros(self.count, 0, n)
        return torch.cat([*parts.values(), nothing[0]]), torch.cat([*own, nothing], 1)

    def join(self, shared: Tensor, own: Tensor) -> Tensor:
        parts = []
        for name in self._sizes:
            start, end = self._ends[name]
            if name in self.blocked:
                parts.append(own[:, start - self.shared : end - self.shared].flatten(0, 1))
            else:
                parts.append(shared[start:end])
        return torch.cat(parts)


class _Factors(NamedTuple):
    r"""Of :math:`I + P = L L^\top`, with the groups first."""

    # For each group, its block of L, the inverse of that, and its share of the shared rows of L.
    roots: Tensor
    inverses: Tensor
    across: Tensor
    # The root of the Schur complement.
    shared: Tensor


@dataclass(frozen=True, eq=False)
class GroupedQuadratic(Quadratic):
    """``precision`` is flat: the shared block, and then each group's ``(own, columns)``."""

    arrow: Arrow = field(kw_only=True)

    @cached_property
    def blocks(self) -> tuple[Tensor, Tensor, Tensor]:
        """The shared block, and for each group its block with those weights and with its own."""
        arrow = self.arrow
        shared, groups = self.precision.split([arrow.shared**2, arrow.entries - arrow.shared**2])
        groups = groups.view(arrow.count, arrow.own, arrow.columns)
        across, own = groups.split([arrow.shared, arrow.own], -1)
        return shared.view(arrow.shared, arrow.shared), across, own

    @cached_property
    def factors(self) -> _Factors:
        shared, across, own = self.blocks
        check_signal(self.trace())
        identity = torch.eye(self.arrow.own).to(own)
        roots = torch.linalg.cholesky_ex(own + identity).L
        inverses = torch.linalg.solve_triangular(roots, identity.expand_as(roots), upper=False)
        flat = (across := inverses @ across).flatten(0, 1)
        complement = shared - flat.T @ flat + torch.eye(len(shared)).to(shared)
        return _Factors(roots, inverses, across, torch.linalg.cholesky_ex(complement).L)

    def trace(self) -> Tensor:
        """The largest that any one group has, with the shared weights."""
        shared, _, own = self.blocks
        return shared.diagonal().sum() + own.diagonal(dim1=1, dim2=2).sum(1).max()

    def times(self, vector: Tensor) -> Tensor:
        (shared, across, own), (a, b) = self.blocks, self.arrow.split(vector[:, None])
        return self.arrow.join(shared @ a + (across.mT @ b).sum(0), across @ a + own @ b)[:, 0]

    def solve(self, vectors: Tensor) -> Tensor:
        factors, (shared, own) = self.factors, self.arrow.split(vectors)
        own = factors.inverses @ own
        shared = shared - factors.across.flatten(0, 1).T @ own.flatten(0, 1)
        return self._unwhitened(
            torch.linalg.solve_triangular(factors.shared, shared, upper=False), own
        )

    def deviations(self, white: Tensor) -> Tensor:
        return self._unwhitened(*self.arrow.split(white))

    def root_diagonal(self) -> Tensor:
        own = self.factors.roots.diagonal(dim1=1, dim2=2).flatten()
        return torch.cat([self.factors.shared.diagonal(), own])

    def is_well_defined(self) -> bool:
        return replace(self, precision=2 * self.precision.detach()).is_proper()

    def growth(self, precision: Tensor) -> float:
        """From one probe, which has so many entries that it is close."""
        white = torch.randn(len(self.shift), generator=torch.Generator()).to(self.shift)
        pushed = replace(self, precision=precision).times(self.deviation(white))
        return float(pushed @ self.solve(pushed[:, None])[:, 0]) ** 0.5

    def _unwhitened(self, shared: Tensor, own: Tensor) -> Tensor:
        factors = self.factors
        shared = torch.linalg.solve_triangular(factors.shared.T, shared, upper=True)
        return self.arrow.join(shared, factors.inverses.mT @ (own - factors.across @ shared))


class GroupedRows:
    """A ``design``, ``(rows, channels, columns)``, whose last columns are the row's group's."""

    def __init__(self, arrow: Arrow, design: Tensor, index: Tensor) -> None:
        self.arrow, self.design, self._index = arrow, design, index
        self._segments = Segments(index.repeat_interleave(design.shape[1]), arrow.count)

    def weights(self, vector: Tensor) -> Tensor:
        """``(rows, 1, columns)``: those that each row's columns stand for."""
        shared, own = self.arrow.split(vector[:, None])
        return torch.cat([shared.T.expand(len(self._index), 1, -1), own.mT[self._index]], -1)

    def values(self, vector: Tensor) -> Tensor:
        return (self.design * self.weights(vector).to(self.design)).sum(-1)

    def pulled_back(self, slopes: Tensor) -> Tensor:
        """From ``(rows, channels, n)`` to ``(weights, n)``."""
        (shared, own), slopes = self._split(self.design), slopes.flatten(0, 1)
        return self.arrow.join(shared.T @ slopes, self._segments.gram(own, slopes))

    def quadratic(self, curvature: Tensor, shift: Tensor) -> GroupedQuadratic:
        """From each row's ``(channels, channels)`` and ``(channels,)``."""
        self.arrow.check_size()
        is_one = curvature.shape[-1] == 1
        shared, own = self._split(curvature * self.design if is_one else curvature @ self.design)
        design = self.design.flatten(0, 1)
        blocks = shared.T @ design[:, : self.arrow.shared], self._segments.gram(own, design)
        precision = torch.cat([block.flatten() for block in blocks])
        shift = self.pulled_back(shift[..., None])[:, 0]
        return GroupedQuadratic(precision, shift, arrow=self.arrow)

    def whitened(self, posterior: Quadratic) -> Tensor:
        r""":math:`\Phi L^{-\top}`, whose product with itself is a row's posterior covariance."""
        assert isinstance(posterior, GroupedQuadratic)
        factors, (shared, own) = posterior.factors, self._split(self.design)
        own = self._segments.times(own, factors.inverses.mT)
        shared = shared - self._segments.times(own, factors.across)
        shared = torch.linalg.solve_triangular(factors.shared.T, shared, upper=True, left=False)
        return torch.cat([shared, own], -1).view_as(self.design)

    def unwhitened(self, posterior: Quadratic, white: Tensor) -> Tensor:
        """``white`` times :math:`L^{-1}`, at each row's columns alone."""
        assert isinstance(posterior, GroupedQuadratic)
        factors, (shared, own) = posterior.factors, self._split(white)
        shared = torch.linalg.solve_triangular(factors.shared, shared, upper=False, left=False)
        own = own - self._segments.times(shared, factors.across.mT)
        return torch.cat([shared, self._segments.times(own, factors.inverses)], -1).view_as(white)

    def _split(self, design: Tensor) -> Sequence[Tensor]:
        return design.flatten(0, 1).split([self.arrow.shared, self.arrow.own], -1)


def _is_same(a: Groups | None, b: Groups) -> bool:
    return a is not None and a.count == b.count and a.index.equal(b.index)
