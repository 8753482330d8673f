"""Fixed draws of a network, with all that does not depend on the inputs solved once."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from .._util.heap import join_rows
from .architecture import Setting
from .backend import backend_of, total
from .bases import Weights
from .chunks import by_rows
from .derivatives import Derivative, Function
from .groups import SEED, Groups, grouped_shapes
from .network import OUTPUT_SITES, Network

_FEATURES_AT_ONCE, _DRAWS_OF_GROUPS = 2**20, 64


class Draws:
    """``tensors`` has each hyperparameter and weight as ``(draws, *batch, ...)``.

    With ``num_groups``, the inputs have a last column that holds each row's group. With a
    ``term``, only the blocks of that name count.
    """

    def __init__(
        self,
        network: Network,
        num_groups: int | None,
        tensors: Mapping[str, Tensor],
        term: str = "",
    ) -> None:
        self.network, self.num_groups, self._term = network, num_groups, term
        shapes = grouped_shapes(network, num_groups) | {SEED: ()}
        shapes |= {name: value.shape for name, value in network.architecture.defaults.items()}
        batches = {k: v.shape[1 : v.ndim - len(shapes[k])] for k, v in tensors.items()}
        self.batch = torch.broadcast_shapes(*batches.values())
        self.count = len(tensors["output_weight"])
        self.tensors = {
            name: value[(slice(None), *[None] * (len(self.batch) - len(batches[name])))]
            for name, value in tensors.items()
        }
        self._pieces = self._solved()

    def __call__(self, x: Tensor) -> Tensor:
        """``(draws, *batch, rows, outputs)`` for ``x`` in float64, with as many batch axes."""
        return Derivative(self._in_pieces)(x)

    @torch.enable_grad()
    def pulled(self, x: Tensor, vector: Tensor) -> Tensor:
        """The gradient of ``(self(x) * vector).sum()``, for ``x`` without a batch."""
        like, start = self.tensors["output_weight"].new_zeros((), dtype=torch.float64), 0
        gradient = like.new_zeros(x.shape)
        for piece, rows in self._pieces:
            for some in (slice(first, first + rows) for first in range(0, len(x), rows)):
                value = piece(own := x[some].detach().to(like).requires_grad_())
                weights = vector[start : start + len(value), some].to(like)
                gradient[some] += torch.autograd.grad(value, own, weights)[0]
            start += len(value)
        return gradient.to(x)

    def _in_pieces(self, changed: Callable[[Function], Function], x: Tensor) -> Tensor:
        parts = ({0: by_rows(changed(piece), x, rows, x.ndim - 1)} for piece, rows in self._pieces)
        return join_rows(parts, {0: 0}, self.count)[0]

    @cached_property
    def _scales(self) -> set[str]:
        """The hyperparameters that can go into the output weights."""
        architecture = self.network.architecture
        names = {variance.name for block in architecture.blocks for variance in block.variances}
        return set() if self.network.basis.held else names - architecture.input_scales

    def _solved(self) -> list[tuple[Function, int]]:
        """Each has some of the draws, and a number of rows that fit the cache."""
        width = sum(self.network.widths)
        each = self.batch.numel() * width
        pieces, start = list[tuple[Function, int]](), 0
        most = 1 if self.num_groups else max(1, 2 * _FEATURES_AT_ONCE // (each * min(width, 256)))
        form = (v for k, v in self.tensors.items() if k not in (*self._scales, *OUTPUT_SITES, SEED))
        for sets, size in in_sets(stretches(form, self.count), most):
            end = start + sets * size
            own = {k: v[start:end].unflatten(0, (sets, size)) for k, v in self.tensors.items()}
            rows = max(1, _FEATURES_AT_ONCE // (sets * (each + self.batch.numel() * size)))
            pieces += self._grouped(own) if self.num_groups else [(self._piece(own), rows)]
            start = end
        return pieces

    def _shared(
        self, tensors: Mapping[str, Tensor]
    ) -> tuple[Setting, dict[str, Tensor], list[Tensor]]:
        """Each set's setting at scale one and its hidden weights, and each draw's blocks' gains."""
        architecture, sets = self.network.architecture, len(tensors["output_weight"])
        like = tensors["output_weight"].new_zeros((), dtype=torch.float64)
        form = {k: (v[:, 0] if sets > 1 else v[0, 0]) for k, v in tensors.items()}
        values, units = architecture.setting({k: form[k] for k in architecture.defaults})
        setting = Setting({**values, **{k: torch.ones_like(form[k]) for k in self._scales}}, units)
        scales = {k: torch.ones_like(v) for k, v in architecture.defaults.items()}
        scales |= {name: tensors[name] for name in self._scales}
        hidden = {site: form[site].to(like) for site in self.network.basis.shapes}
        return (
            setting,
            hidden,
            [b.amplitude(scales, like) * (self._term in ("", b.term)) for b in architecture.blocks],
        )

    def _grouped(self, tensors: Mapping[str, Tensor]) -> Iterator[tuple[Function, int]]:
        """For one set. Each row may bring the weights of a group of its own."""
        network, size = self.network, tensors["output_weight"].shape[1]
        for start in range(0, size, _DRAWS_OF_GROUPS):
            own = {k: v[:, start : start + _DRAWS_OF_GROUPS] for k, v in tensors.items()}
            setting, hidden, gains = self._shared(own)
            weights = {**{k: v[0] for k, v in own.items()}, **hidden}
            each = min(size, _DRAWS_OF_GROUPS) * self.batch.numel() * sum(network.widths)
            piece = partial(_in_groups, network, self.num_groups, setting, weights, gains)
            yield piece, max(1, 16 * _FEATURES_AT_ONCE // each)

    def _piece(self, tensors: Mapping[str, Tensor]) -> Function:
        """For ``(sets, size, ...)`` tensors. A set's draws are the columns of one product."""
        network, (sets, size) = self.network, tensors["output_weight"].shape[:2]
        setting, weights, gains = self._shared(tensors)
        scales = backend_of(gains[0]).join_columns(gains).mT
        outputs = network.in_columns({s: tensors[s].double() for s in OUTPUT_SITES if s in tensors})
        owners = network.column_blocks().tensor_split([sum(network.widths)])
        for (site, weight), blocks in zip(outputs.items(), owners, strict=False):
            weights[site] = (weight * scales[..., blocks, :]).movedim(1, -2).flatten(-2).squeeze(0)
        functions = network.functions(setting, weights)

        def piece(x: Tensor) -> Tensor:
            value = total(functions(x))
            value = (value if sets > 1 else value[None]).unflatten(-1, (size, -1))
            return value.movedim(-2, 1).flatten(0, 1)

        return piece


def stretches(tensors: Iterable[Tensor], count: int) -> Tensor:
    """The lengths of the runs of draws in which all these ``(count, ...)`` stay the same."""
    is_new = torch.zeros(count, dtype=torch.bool)
    for flat in (value.reshape(count, -1) for value in tensors if value.numel()):
        is_new[1:] |= (flat[1:] != flat[:-1]).any(1).cpu()
    return is_new.cumsum(0).bincount()


def in_sets(sizes: Tensor, most: int) -> Iterator[tuple[int, int]]:
    """Up to ``most`` stretches in a row that are equally long: their number, and that length."""
    for size, alike in groupby(sizes.tolist()):
        count = len(list(alike))
        yield from ((min(most, count - start), size) for start in range(0, count, most))


def _in_groups(
    network: Network, count: Any, setting: Setting, weights: Weights, gains: list[Tensor], x: Tensor
) -> Tensor:
    groups = Groups(x.flatten(0, -2)[: x.shape[-2], -1].long(), count)
    parts = groups.components(network, x[..., :-1], setting, weights)
    parts = parts if network.output_dim else [part[..., None] for part in parts]
    return total(map(torch.mul, parts, gains)).reshape(parts[0].shape)
