"""A function for each group of rows. The groups share the features, but no output weights."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._util.heap import join_rows
from .._util.random import keyed_normal
from ..gaussian.segments import Segments
from .architecture import Setting
from .backend import backend_of
from .bases import Weights
from .network import OUTPUT_SITES, Network

# Among a draw's weights, the integer that decides all the others that it does not hold.
SEED = "group_seed"
_VALUES_AT_ONCE = 2**22


@dataclass(frozen=True)
class Groups:
    """One call's ``index``, ``(rows,)``, into the ``count`` groups that have weights.

    The seed gives those of any further group, and of the prior networks in a chosen basis. Were
    they stored, they would take many times the memory of the fitted ones.
    """

    index: Tensor
    count: int

    @property
    def has_new(self) -> bool:
        return bool(self.index.max() >= self.count)

    def check_fitted(self, layer: str) -> None:
        if self.has_new:
            raise beyond_the_groups(layer, self.count, int(self.index.max()))

    def runs(self, longest: int) -> Tensor:
        """A number for each row, shared by up to ``longest`` rows of a group in their order."""
        order, sizes = self.index.argsort(stable=True), self.index.bincount()
        place = order.argsort() - (sizes.cumsum(0) - sizes)[self.index]
        return self.index + len(sizes) * (place // longest)

    def needs_seed(self, network: Network) -> bool:
        return self.has_new or network.basis.fitted != network.widths

    def components(
        self, network: Network, x: Tensor, setting: Setting, weights: Weights
    ) -> list[Tensor]:
        """As :meth:`Network.components`, for output weights ``(..., count, width, outputs)``."""
        matrix, hidden = stacked(network, weights), {s: weights[s] for s in network.basis.shapes}
        is_small = matrix.numel() // self.count * len(self.index) <= _VALUES_AT_ONCE
        if (is_small or matrix.requires_grad) and not self.needs_seed(network):
            features = network.features(x, network.basis.in_groups(setting, self.index), hidden)
            return by_block(network, features, matrix.to(x)[..., self.index, :, :], row_by_row)

        def of_rows(rows: Tensor) -> dict[int, Tensor]:
            present, index = self.index[rows].unique_consecutive(return_inverse=True)
            own = self._weights_of(present, network, matrix, weights).to(x)
            of_these = network.basis.in_groups(setting, self.index[rows])
            features = network.features(x[..., rows, :], of_these, hidden)
            times = Segments(index, len(present)).times
            return dict(enumerate(by_block(network, features, own, times)))

        order, axis = self.index.argsort(stable=True), -2 if network.output_dim else -1
        parts = map(of_rows, self._chunks(order, network, matrix))
        joined = join_rows(parts, dict.fromkeys(range(len(network.widths)), axis), len(order))
        return [part.index_select(axis, order.argsort()) for part in joined.values()]

    def _chunks(self, order: Tensor, network: Network, matrix: Tensor) -> Iterator[Tensor]:
        """Of the sorted rows, so that neither their features nor their weights are too many."""
        ordered, copies = self.index[order], math.prod(matrix.shape[:-3]) * matrix.shape[-1]
        is_first, each = ordered.diff(prepend=ordered[:1]) > 0, copies + network.basis.own_anchors
        costs = (sum(network.widths) * (1 + each * is_first) + copies).cumsum(0)
        sizes = (costs // _VALUES_AT_ONCE).unique_consecutive(return_counts=True)[1]
        yield from order.split(sizes.tolist())

    def _weights_of(
        self, present: Tensor, network: Network, matrix: Tensor, weights: Weights
    ) -> Tensor:
        """``(..., present, columns, outputs)``, for groups in rising order."""
        known = matrix.index_select(-3, present[present < self.count])
        if not self.needs_seed(network):
            return known
        pairs = zip(network.widths, network.basis.fitted, strict=True)
        is_fitted = torch.cat(
            [torch.arange(width) < fitted for width, fitted in pairs]
            + [torch.ones(sum(network.biased), dtype=torch.bool)]
        )
        drawn = keyed_normal(weights[SEED], present, len(is_fitted) * matrix.shape[-1])
        drawn = drawn.to(matrix).unflatten(-1, (len(is_fitted), -1))
        for block in network.basis.local:
            own, is_new = (
                slice(sum(network.widths[:block]), sum(network.widths[: block + 1])),
                present >= self.count,
            )
            drawn[..., own, :] *= (is_new[:, None] != is_fitted[own].to(is_new))[..., None]
        drawn[..., : known.shape[-3], is_fitted, :] = known
        return drawn


def components(
    network: Network, groups: Groups | None, x: Tensor, setting: Setting, weights: Weights
) -> list[Tensor]:
    if groups is None:
        return network.components(x, setting, weights)
    return groups.components(network, x, setting, weights)


def fresh_seeds(shape: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.randint(2**62, shape, device=device)


def grouped_shapes(network: Network, count: int | None) -> dict[str, tuple[int, ...]]:
    """The shapes of a layer's sites, if it has ``count`` groups."""
    if count is None:
        return network.shapes
    fitted = sum(network.basis.fitted), *network.shapes["output_weight"][1:]
    shapes = network.shapes | {"output_weight": fitted}
    return {s: (count, *shape) if s in OUTPUT_SITES else shape for s, shape in shapes.items()}


def stacked(network: Network, weights: Weights) -> Tensor:
    """The output weights and then the biases, as ``(..., groups, columns, outputs)``."""
    parts = [weights[site] for site in OUTPUT_SITES if site in network.shapes]
    parts = parts if network.output_dim else [part[..., None] for part in parts]
    return backend_of(parts[0]).join_columns([part.mT for part in parts]).mT


def row_by_row(features: Tensor, matrices: Tensor) -> Tensor:
    return (features[..., None] * matrices).sum(-2)


def by_block(
    network: Network, features: Tensor, matrices: Tensor, times: Callable[[Any, Any], Any]
) -> list[Tensor]:
    """Each block's share of the function, from the product ``times`` of its columns."""
    owners = network.column_blocks().numpy()
    columns = [(owners == block).nonzero()[0] for block in range(len(network.widths))]
    chosen = columns if columns[1:] else [slice(None)]
    results = [times(features[..., own], matrices[..., own, :]) for own in chosen]
    if (root := network.architecture.task_root) is not None:
        results = [one @ backend_of(one).cast(root, one).T for one in results]
    return results if network.output_dim else [one[..., 0] for one in results]


def beyond_the_groups(layer: str, count: int, largest: int) -> ValueError:
    return ValueError(
        f"The layer {layer!r} has num_groups={count}, but is being fitted to the group {largest}. "
        f"Number the groups from 0 to {count - 1}, or raise num_groups. A larger index is a new "
        "group, which only prediction takes."
    )
