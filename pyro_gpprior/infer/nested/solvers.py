"""A model's marginal likelihood under each solver, with what it costs."""

import math
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap

import torch
from torch import Tensor

from ..._util import limits
from ...gaussian.cells import Cells, Team
from ...gaussian.split_design import FEW_LEVELS, dense_columns
from ...latent.kernels import Kernels, kernel_rows
from ...latent.marginal import Marginal, Solution, Start
from ...latent.model import LatentModel, Point
from ...latent.residual import Rough
from ...latent.terms import Terms
from ...network.wide import WideKernel
from .. import budget
from ..training.journal import noted

# The nodes that a row's likelihood usually takes.
_NODES = 16
# In sds: the most that a last update by neighbours moves any row, which is their own error.
_AMONG_MANY_ROWS = 0.1
# In nats for each predictor: under a mean field, and under EP.
_DRIFT, _DRIFT_OF_EP = 2e-5, 5e-4
_FEW_CELLS = 16


@dataclass(frozen=True)
class Costed:
    """``work`` is that of one value. ``at_once`` settings of the hyperparameters make a batch."""

    marginal: Marginal
    work: float
    at_once: int
    # Whether it takes all the rows together, and not in cells.
    is_whole: bool = True
    # In nats: how far a loose marginal's values still drift, which hides any smaller gain.
    error: float = 0.0

    @classmethod
    def in_weight_space(cls, terms: Terms) -> "Costed":
        model, blocks = terms.model, terms.blocks
        remedy = 'Give the layers the width "auto" or a smaller one, or cross fewer levels.'
        limits.MATRIX.check(blocks.size * blocks.columns, "The size of the precision", remedy)
        widths = [terms.shapes[call.layer][1] for call in model.calls]
        features = [call.rows * width for call, width in zip(model.calls, widths, strict=True)]
        prior = sum(
            n * (budget.KERNEL_ENTRY + w / 2) for n, w in zip(features, widths, strict=True)
        )
        for name, network in terms.networks.items():
            own = network.basis.own_anchors if network else 0
            prior += (
                (model.joint.layers[name].num_groups or 0) * own**2 * (budget.KERNEL_ENTRY + own)
            )
        columns = sum(part.weights.shape[1] for part in terms.pattern.parts)
        largest = max(*features, model.shape[0] * columns, blocks.size * blocks.columns, 1)
        solve = terms.pattern.work(model.shape[0]) + model.shape[0] * columns * budget.KERNEL_ENTRY
        return cls._of(Marginal(model, terms.solver), prior, solve, largest)

    @classmethod
    def in_function_space(
        cls, model: LatentModel, point: Point, most: int, wide: Collection[str] | None = None
    ) -> "Costed | None":
        """In cells of up to ``most`` predictors. ``None`` if the rows do not allow it."""
        wide = model.joint.wide if wide is None else wide
        if not model.calls or (rows := kernel_rows(model, wide)) is None:
            return None
        cells = _cells(model, point, rows, most)
        apart = model.shape[1] if model.is_factorised else 1
        size = math.prod(model.shape) / len(cells) / apart
        layers = [(call, call.event.layer.network) for call in model.calls]
        each = [
            budget.KERNEL_ENTRY * len(call.blocks) if call.layer in wide else sum(n.widths)
            for call, n in layers
        ]
        entries = apart * len(cells) * size**2
        prior = (
            sum(each) * model.shape[0] ** 2 / len(cells)
            + bool(model.joint.effects) * entries * size / 4
        )
        solver = Kernels(model, wide, cells).solver
        marginal = Marginal(model, solver, is_loose=model.shape[1] > 1 and len(cells) > _FEW_CELLS)
        found = cls._of(marginal, prior, entries * (size / 3 + 50), entries)
        return replace(found, is_whole=len(cells) == 1)

    @classmethod
    def by_neighbours(
        cls, rough: Rough, terms: Terms, theta: Tensor, reach: int, team: Team, is_loose: bool
    ) -> "Costed":
        """With those that are nearest at ``theta``."""
        cells, rows = (
            Cells.of(rough.coordinates(theta), reach, rough.outputs, team),
            math.prod(terms.model.shape),
        )
        size, width = cells.index.shape[1], len(dense_columns(terms.pattern))
        width += min(terms.size - width, FEW_LEVELS)
        # The same in every process, since the work decides what all of them do next.
        solve = float(team.total([torch.tensor(cells.index.numel() * 1.0)])[0])
        solve *= size * (budget.KERNEL_ENTRY + size + width)
        is_loose &= terms.model.shape[1] > 1
        marginal = Marginal(terms.model, partial(rough.solver, terms, cells), is_loose=is_loose)
        marginal = marginal if is_loose else replace(marginal, tolerance=_AMONG_MANY_ROWS)
        prior = rows * width * (budget.KERNEL_ENTRY + width)
        return cls._of(marginal, prior, solve + 2 * rows * width * (size + width), budget.BATCH)

    @classmethod
    def _of(cls, marginal: Marginal, prior: float, solve: float, largest: float) -> "Costed":
        few = 2 + marginal.model.shape[1]
        nodes = math.prod(marginal.model.shape) * (few if marginal.model.is_conjugate else _NODES)
        work = solve + nodes * budget.NODE
        if not marginal.model.is_conjugate:  # Each update needs the rows' variances too.
            work = budget.UPDATES * (work + solve)
        work += prior + budget.OPERATION * marginal.model.operations
        at_once = int(budget.BATCH / max(largest, nodes, marginal.model.largest)) or 1
        marginal = replace(marginal, is_loose=marginal.is_loose or marginal.model.is_factorised)
        drift = _DRIFT if marginal.model.is_factorised else _DRIFT_OF_EP
        error = drift * math.prod(marginal.model.shape) * marginal.is_loose
        return cls(marginal, work, at_once, error=error)

    def tuned(self, near: Solution) -> "Costed":
        return replace(self, marginal=self.marginal.with_fewest_nodes(near))

    def like(self, other: "Costed") -> "Costed":
        """On the quadrature that another was tuned to."""
        return replace(self, marginal=replace(self.marginal, order=other.marginal.order))

    def hasty(self) -> "Costed":
        """It keeps the pseudo-likelihood that it starts from, which is enough to rank values."""
        return replace(self, marginal=replace(self.marginal, most_updates=0))

    @noted
    def at(
        self, theta: Tensor, start: Start = None, *, with_gradient: bool = False
    ) -> Solution | None:
        """For one theta. ``None`` if it has no value: a wild trial can fail any check."""
        with suppress(torch.linalg.LinAlgError, ValueError):
            found = self.marginal(theta[None], start, with_gradient=with_gradient)
            return found if found.value.isfinite() else None
        return None

    def each(
        self, thetas: Tensor, start: Solution | None, *, with_gradient: bool = False
    ) -> Iterator[tuple[Tensor, Solution | None]]:
        """Batches of them, each with its solution or, if it is one that failed, ``None``."""
        for some in thetas.split(self.at_once):
            try:
                yield (
                    some,
                    self.marginal(
                        some, start, with_gradient=with_gradient, is_rough=not with_gradient
                    ),
                )
            except (torch.linalg.LinAlgError, ValueError):
                yield from ((v[None], self.at(v, start, with_gradient=with_gradient)) for v in some)

    @noted
    def values(self, thetas: Tensor, start: Solution | None) -> Tensor:
        failed = thetas.new_full((1,), -torch.inf)
        return torch.cat(
            [found.value if found else failed for _, found in self.each(thetas, start)]
        )

    @noted
    def slopes(self, thetas: Tensor, start: Solution | None) -> tuple[Tensor, Tensor]:
        """The values and their gradients, which are NaN where a value is not finite."""
        found = self.each(thetas, start, with_gradient=True)
        failed = thetas.new_full((1,), -torch.inf), thetas[:1]
        # A loop's variable would keep one large solution alive through the next.
        pairs = starmap(lambda _, one: (one.value, one.gradient) if one else failed, found)
        values, gradients = map(torch.cat, zip(*pairs, strict=True))
        return values, gradients.where(values.isfinite()[:, None], torch.nan)


@torch.no_grad()
def _cells(model: LatentModel, point: Point, read: dict[int, Tensor], most: int) -> list[Tensor]:
    """Equal sets of neighbouring rows, from splits along the longest side in lengthscales."""
    (rows, channels), device = model.shape, model.structure.device
    z = torch.arange(rows, dtype=torch.float64, device=device)[:, None]
    if (
        count := math.ceil(rows / max(most // channels, 64 if model.is_factorised else 8))
    ) > 1 and read:
        source = max(read, key=lambda source: model.calls[source].rows)
        x, setting, _ = model.setting(point, source, 0)
        blocks = model.calls[source].event.layer.network.architecture.blocks
        parts = [WideKernel(block, setting).coordinates(x) for block in blocks]
        z = torch.cat([part.reshape(-1, *part.shape[-2:])[0] for part in parts], -1)[read[source]]
        grouped = {s: groups for s in read if (groups := model.calls[s].event.groups)}
        if grouped:  # A group stays in one cell for as long as it can.
            source = max(grouped, key=lambda source: grouped[source].count)
            index = grouped[source].index[read[source]]
            z = torch.column_stack([z, index * (1 + z.abs().max()) * rows])

    def split(members: Tensor, count: int) -> list[Tensor]:
        if count == 1:
            return [members]
        ordered = members[z[members, z[members].var(0).argmax()].argsort(stable=True)]
        middle = len(members) * (count // 2) // count
        return split(ordered[:middle], count // 2) + split(ordered[middle:], count - count // 2)

    return split(torch.arange(rows, device=device), count)
