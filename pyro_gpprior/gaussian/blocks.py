"""An order of the weights in which their precision is a block arrow matrix.

Levels that share no row are independent given the other weights, so each connected set of them is
a block on the diagonal, and costs its own size. The shared weights are the arrow's border. lme4
(Bates, Mächler, Bolker and Walker 2015) gets the same saving from a sparse Cholesky factor.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import scipy
import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Blocks:
    """``place`` has each weight's position: among the ``shared``, or in one of ``count`` blocks.

    Every block has ``own`` positions, of which a small one leaves some empty.
    """

    place: Tensor
    shared: int
    count: int
    own: int
    # The terms whose weights are in the blocks.
    terms: frozenset[int]

    @classmethod
    def cheapest(
        cls, shapes: Sequence[tuple[int, int]], levels: Mapping[int, Tensor], device: torch.device
    ) -> "Blocks":
        """``shapes`` has each term's number of levels, and of weights for a level.

        ``levels`` has, for the terms that may be in blocks, those that each row reads, as
        ``(rows, reads)``, with -1 for none.
        """
        best = cls.of(shapes, {}, device)
        for term in sorted(levels, key=lambda term: -shapes[term][0] * shapes[term][1]):
            if shapes[term][0] > 1:
                trial = cls.of(shapes, {t: levels[t] for t in (*best.terms, term)}, device)
                best = trial if trial.work < best.work else best
        return best

    @classmethod
    def of(
        cls, shapes: Sequence[tuple[int, int]], levels: Mapping[int, Tensor], device: torch.device
    ) -> "Blocks":
        """With just these terms in the blocks."""
        terms = sorted(levels)
        counts = [shapes[term][0] for term in terms]
        labels = components(counts, [levels[term].cpu() for term in terms]).split(counts or 1)
        owners = [torch.full((count * width,), -1) for count, width in shapes]
        for term, label in zip(terms, labels, strict=False):
            owners[term] = label.repeat_interleave(shapes[term][1])
        owner = torch.cat([torch.zeros(0, dtype=torch.long), *owners]) + 1
        sizes = owner.bincount(minlength=1)
        shared, own = int(sizes[0]), int(sizes[1:].max()) if terms else 0
        place = torch.where(owner > 0, shared + (owner - 1) * own, 0) + ranks_within(owner)
        return cls(place.to(device), shared, len(sizes) - 1, own, frozenset(terms))

    @property
    def size(self) -> int:
        """The positions, with the empty ones."""
        return self.shared + self.count * self.own

    @property
    def columns(self) -> int:
        return self.shared + self.own

    @property
    def work(self) -> float:
        """About the multiplications to factor and invert the precision."""
        return float(self.count * self.own * self.columns**2 + self.shared**3)

    def column(self, weights: Tensor) -> Tensor:
        """Where they are in a row of the precision, which holds no other block's columns."""
        place = self.place[weights]
        return place.minimum(self.shared + (place - self.shared) % max(self.own, 1))

    def split(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """From ``(batch, weights, n)`` to ``(batch, shared, n)`` and ``(batch, count, own, n)``."""
        if self.terms:
            empty = vectors.new_zeros(len(vectors), self.size, vectors.shape[-1])
            vectors = empty.scatter_add(1, self.place[:, None].expand_as(vectors), vectors)
        shared, own = vectors.split([self.shared, self.count * self.own], 1)
        return shared, own.unflatten(1, (self.count, self.own))

    def join(self, shared: Tensor, own: Tensor) -> Tensor:
        return torch.cat([shared, own.flatten(1, 2)], 1).index_select(1, self.place)


def ranks_within(labels: Tensor) -> Tensor:
    """For each entry, how many before it have its label."""
    sizes = labels.bincount(minlength=1)
    return labels.argsort(stable=True).argsort() - (sizes.cumsum(0) - sizes)[labels]


def components(counts: Sequence[int], levels: Sequence[Tensor]) -> Tensor:
    """A label from zero for each level of some terms. Levels that a row joins share theirs."""
    if not counts:
        return torch.zeros(0, dtype=torch.long)
    starts = accumulate(counts, initial=0)
    nodes = torch.cat([(a + b).where(a >= 0, -1) for a, b in zip(levels, starts, strict=False)], 1)
    hubs, is_read = nodes.amax(1, keepdim=True).expand_as(nodes), nodes >= 0
    edges = is_read[is_read].numpy(), (hubs[is_read].numpy(), nodes[is_read].numpy())
    graph = scipy.sparse.coo_array(edges, shape=(sum(counts),) * 2)
    return torch.from_numpy(
        scipy.sparse.csgraph.connected_components(graph, directed=False)[1]
    ).long()
