"""The fit of a rough function on many rows, by a few anchors plus each row's neighbours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from ...gaussian.cells import boxes, cell_size, dimension
from ...latent.model import LatentModel
from ...latent.residual import RoughBlock
from ...latent.terms import Terms
from ...network.anchors import AnchoredBlock
from ...network.chosen import Chosen
from ...program.arguments import Key
from .. import budget
from .anchors import Anchors, terms_on
from .local_draws import NEIGHBOURS, LocalSolution
from .mode import Mode, NoDensity
from .solvers import Costed

# With more, a block is rough. It then keeps few, if those explain this share of its variance.
_MOST_ANCHORS, _FEW_ANCHORS, _WORTH_KEEPING = 512, 128, 0.1
_CELLS_A_PATCH, _USUAL_STEPS = 8, 5


def reach_for(neighbours: int | Tensor) -> int:
    """Where a prediction needs many neighbours, each row says little, so a solve does too."""
    return 1 if neighbours <= NEIGHBOURS[0] else 2


@dataclass(frozen=True)
class Local:
    """The ``anchors`` are enough for every block but the ``block`` of this ``layer``."""

    layer: str
    block: int
    anchors: Anchors
    reach: int = 1

    @classmethod
    def find(cls, mode: Mode, repeats: float) -> "Local | None":
        """If just one block is rough. Each of the mode's rows stands for ``repeats``."""
        model, rows = mode.model, mode.model.shape[0] * repeats
        if rows <= budget.ROWS_FOR_NEIGHBOURS or any(call.event.groups for call in model.calls):
            return None
        anchors = mode.anchors(most := min(_MOST_ANCHORS, model.shape[0] // 2), (), repeats)
        counts = {(k, i): len(z) for k, own in anchors.rows.items() for i, z in enumerate(own)}
        pairs = [pair for pair, count in counts.items() if count >= most]
        if anchors.are_enough or len(pairs) != 1 or not (rough := RoughBlock.of(model, *pairs[0])):
            return None
        (layer, block), (kernel, x, _) = pairs[0], rough.at(mode.here.point)
        own, count = list(anchors.rows[layer]), min(_FEW_ANCHORS, int(2 * budget.BATCH / rows) + 1)
        features = AnchoredBlock(kernel.block, own[block][:count]).features(x, kernel.setting)
        is_useful = features.square().sum() > _WORTH_KEEPING * kernel.variance(x).sum()
        own[block] = own[block][: count if is_useful else 1]
        found = cls(layer, block, Anchors({**anchors.rows, layer: own}))
        entries = rows * model.shape[1] * mode.terms(found.anchors).size
        return found if entries <= budget.DENSE_ENTRIES else None

    @classmethod
    def of(cls, bases: Mapping[str, Chosen]) -> "tuple[Local, dict[str, Chosen]] | None":
        """That of a finished fit, if it had neighbours, and its bases with anchors alone."""
        for layer, chosen in bases.items():
            for block, state in enumerate(states := list(chosen.states)):
                if "neighbours" in state:
                    states[block] = {"anchors": state["anchors"]}
                    anchored = {name: Chosen(one.states, one.held) for name, one in bases.items()}
                    anchored[layer] = Chosen(states, chosen.held)
                    return cls(layer, block, Anchors(), reach_for(state["neighbours"])), anchored
        return None

    def on(self, model: LatentModel) -> RoughBlock:
        return cast(RoughBlock, RoughBlock.of(model, self.layer, self.block))

    def objective(self, model: LatentModel, theta: Tensor, bases: dict[str, Chosen]) -> Costed:
        rough = self.on(model)
        return Costed.by_neighbours(rough, _terms(rough, bases), theta, self.reach)

    def patches(self, mode: Mode, whole: LatentModel, keys: Sequence[Key]) -> list[LatentModel]:
        """On a few of the rows that a search can afford, and then on all of those.

        They are patches of neighbours, since single rows would hide the finest detail.
        """
        rough, count, point = self.on(whole), len(whole.data.inputs), whole.at(mode.theta[None])
        work = self.objective(mode.model, mode.theta, self.anchors.bases()).work
        work *= 3 * (len(mode.search.axes) + _USUAL_STEPS) / len(mode.model.data.inputs)
        most = min(max(int(budget.SEARCH_BY_NEIGHBOURS / work), 2 * budget.SAMPLED_ROWS), count)
        z = rough.at(point)[0].coordinates(whole.setting(point, rough.source, 0)[0]).flatten(0, -2)
        members = boxes(z.cpu(), _CELLS_A_PATCH * cell_size(dimension(z)))
        order = torch.randperm(len(members), generator=torch.Generator().manual_seed(0))
        rows = (rows := members[order].flatten())[rows >= 0]
        sizes = max(most // 8, budget.SAMPLED_ROWS // 2), most
        parts = (whole.data.take(keys, rows[:size].sort().values) for size in sizes if size < count)
        return [*map(whole.on, parts), whole][: len(sizes)]

    def climb(self, mode: Mode, models: Sequence[LatentModel]) -> Mode:
        """On each in turn."""
        for model in models:
            mode = mode.on_more_rows(self.objective(model, mode.theta, self.anchors.bases()))
        return mode

    def solved(
        self,
        model: LatentModel,
        theta: Tensor,
        bases: dict[str, Chosen],
        near: Costed | None,
        columns: Sequence[int] = (),
    ) -> LocalSolution:
        """For ``bases`` that hold their hyperparameters, on the quadrature of ``near``."""
        objective = self.objective(model, theta, bases)
        if (solution := (objective.like(near) if near else objective).at(theta)) is None:
            raise NoDensity
        return LocalSolution(
            rough := self.on(model), _terms(rough, bases), bases, solution, columns
        )


def _terms(rough: RoughBlock, bases: Mapping[str, Chosen]) -> Terms:
    return rough.terms(terms_on(rough.model, bases).networks)
