"""The fit of a rough function on many rows, by a few anchors plus each row's neighbours."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ...gaussian.cells import boxes, cell_size, dimension
from ...gaussian.neighbours import NeighbourConditional
from ...gaussian.solver import Marginals, PseudoLikelihood
from ...gaussian.split_design import dense_columns
from ...latent import rules
from ...latent.joint import Unsuited
from ...latent.marginal import Solution, Start
from ...latent.model import LatentModel
from ...latent.residual import Rough
from ...latent.terms import Terms
from ...network.anchors import AnchoredBlock
from ...network.chosen import Chosen
from ...program.arguments import Key
from .. import budget
from ..data.ranks import Ranks
from .anchors import Anchors, terms_on
from .local_draws import NEIGHBOURS, LocalSolution
from .mode import Mode, NoDensity, wants_only_predictions
from .solvers import Costed

# With more, a block is rough. It then keeps few, if those explain this share of its variance.
_MOST_ANCHORS, _FEW_ANCHORS, _WORTH_KEEPING = 512, 128, 0.1
_CELLS_A_PATCH, _USUAL_STEPS = 8, 5


def reach_for(neighbours: int | Tensor) -> int:
    """Where a prediction needs many neighbours, each row says little, so a solve does too."""
    return 1 if neighbours <= NEIGHBOURS[0] else 2


@dataclass(frozen=True)
class Local:
    """Neighbours serve the ``blocks`` of this ``layer``, and the ``anchors`` all else.

    Another rough layer gets as many as there is room for or, if that is far from enough, few.

    The ``ranks`` all hold every row, and share the cells. It ``is_loose`` where neighbours are only
    the best method at hand, and not known to be enough.
    """

    layer: str
    blocks: Sequence[int]
    anchors: Anchors
    reach: int = 1
    ranks: Ranks = field(default_factory=Ranks)
    is_loose: bool = False
    # More of them, for where the neighbours prove too few.
    ample: Anchors = field(default_factory=Anchors)
    # The other layers that lack anchors, if only predictions are wanted. That is far faster.
    smoothed: Sequence[str] = ()

    @classmethod
    def find(cls, mode: Mode, repeats: float, ranks: Ranks) -> "Local | None":
        """For the roughest layer, if any is rough. A row of the mode's stands for ``repeats``."""
        model, rows = mode.model, mode.model.shape[0] * repeats
        if rows <= budget.ROWS_FOR_NEIGHBOURS:
            return None
        most = min(_MOST_ANCHORS, max((call.rows for call in model.calls), default=0) // 2)
        anchors = mode.anchors(most, (), repeats)
        if not (excess := {name: one for name, one in anchors.excess.items() if one > 1}):
            return None
        del excess[layer := max(excess, key=excess.__getitem__)]
        own, second = list(anchors.rows[layer]), anchors
        room = int(budget.DENSE_ENTRIES / rows / model.shape[1]) - most
        if excess and (room := min(room, budget.ANCHORS_ON_MANY_ROWS)) > most:
            second = mode.anchors(room // len(excess), (), repeats)
        excess, others = {name: second.excess[name] for name in excess}, {}
        for name in excess:
            kept = _FEW_ANCHORS if name in second.lacking else None
            others[name] = [z[..., :kept, :] for z in second.rows[name]]
        blocks = [index for index, z in enumerate(own) if len(z) >= most]
        if not (rough := Rough.of(model, layer, blocks)):
            return None
        (kernels, x, _), outputs = rough.at(mode.here.point), int(rough.outputs.max()) + 1
        count = min(_FEW_ANCHORS, int(2 * budget.BATCH / rows) + 1) // outputs + (outputs > 1)
        ample = [z[: most // outputs] if i in blocks else z for i, z in enumerate(own)]
        for block, kernel in zip(blocks, kernels.parts, strict=True):
            features = AnchoredBlock(kernel.block, own[block][:count]).features(x, kernel.setting)
            is_useful = features.square().sum() > _WORTH_KEEPING * kernel.variance(x).sum()
            own[block] = own[block][: count if is_useful else 1]
        few, more = (Anchors({**anchors.rows, **others, layer: z}, excess) for z in (own, ample))
        smoothed = few.lacking if wants_only_predictions(model) else ()
        found = cls(layer, blocks, few, ranks=ranks, ample=more, smoothed=smoothed)
        terms = found._terms(model, found.anchors.bases())[1]
        entries = rows * model.shape[1] * len(dense_columns(terms.pattern))
        is_small = entries <= budget.DENSE_ENTRIES and terms.size <= budget.WEIGHTS_BY_NEIGHBOURS
        return found if is_small else None

    @classmethod
    def of(cls, bases: Mapping[str, Chosen]) -> "tuple[Local, dict[str, Chosen]] | None":
        """That of a finished fit, if it had neighbours, and its bases with anchors alone."""
        for layer, chosen in bases.items():
            if blocks := [index for index, one in enumerate(chosen.states) if "neighbours" in one]:
                states = [{"anchors": state["anchors"]} for state in chosen.states]
                anchored = {name: Chosen(one.states, one.held) for name, one in bases.items()}
                anchored[layer] = Chosen(states, chosen.held)
                reach = reach_for(chosen.states[blocks[0]]["neighbours"])
                return cls(layer, blocks, Anchors(), reach), anchored
        return None

    def on(self, model: LatentModel) -> Rough:
        if (rough := Rough.of(model, self.layer, self.blocks)) is None:
            raise Unsuited(f"the neighbours of {self.layer!r} serve only eight groups or outputs")
        return rough

    @torch.no_grad()
    def coordinates(self, model: LatentModel, theta: Tensor) -> Tensor:
        """Of the layer's own inputs."""
        rough, point = self.on(model), model.at(theta[None])
        x = model.setting(point, rough.source, 0)[0]
        return rough.at(point)[0].coordinates(x).flatten(0, -2).cpu()

    def patches(self, mode: Mode, whole: LatentModel, keys: Sequence[Key]) -> list[LatentModel]:
        """On a few of the rows that a search can afford, and then on all of those.

        They are patches of neighbours, since single rows would hide the finest detail.
        """
        count, z = len(whole.data.inputs), self.coordinates(whole, mode.theta)
        work = self._objective(*self._terms(mode.model, self.anchors.bases()), mode.theta).work
        work *= 3 * (len(mode.search.axes) + _USUAL_STEPS) / len(mode.model.data.inputs)
        most = min(max(int(budget.SEARCH_BY_NEIGHBOURS / work), 2 * budget.SAMPLED_ROWS), count)
        members = boxes(z, _CELLS_A_PATCH * cell_size(dimension(z)))
        order = torch.randperm(len(members), generator=torch.Generator().manual_seed(0))
        rows = (rows := members[order].flatten())[rows >= 0]
        sizes = max(most // 8, budget.SAMPLED_ROWS // 2), most
        parts = (whole.data.take(keys, rows[:size].sort().values) for size in sizes if size < count)
        return [*map(whole.on, parts), whole][: len(sizes)]

    def climb(self, mode: Mode, models: Sequence[LatentModel]) -> Mode:
        """On each in turn."""
        for model in models:
            rough, terms = self._terms(model, self.anchors.bases())
            start = _start(rough, terms, mode.theta, mode.here)
            mode = mode.on_more_rows(self._objective(rough, terms, mode.theta), start=start)
        return mode

    def solved(
        self,
        model: LatentModel,
        theta: Tensor,
        bases: dict[str, Chosen],
        near: Costed | None,
        columns: Sequence[int] = (),
        earlier: Solution | None = None,
    ) -> LocalSolution:
        """For ``bases`` that hold their hyperparameters, on the quadrature of ``near``.

        An ``earlier`` solution may be of other rows.
        """
        for name in self.smoothed:
            states = [{**one, "is_truncated": torch.tensor(True)} for one in bases[name].states]
            bases = bases | {name: Chosen(states, bases[name].held)}
        rough, terms = self._terms(model, bases)
        objective = self._objective(rough, terms, theta)
        objective = objective.like(near) if near else objective
        if (solution := objective.at(theta, _start(rough, terms, theta, earlier))) is None:
            raise NoDensity
        return LocalSolution(rough, terms, bases, objective, solution, columns)

    def _terms(self, model: LatentModel, bases: dict[str, Chosen]) -> tuple[Rough, Terms]:
        bases = {
            k: replace(v, is_short=False) if k in self.smoothed else v for k, v in bases.items()
        }
        return (rough := self.on(model)), rough.terms(terms_on(model, bases).networks)

    def _objective(self, rough: Rough, terms: Terms, theta: Tensor) -> Costed:
        return Costed.by_neighbours(rough, terms, theta, self.reach, self.ranks, self.is_loose)


@torch.no_grad()
def _start(rough: Rough, terms: Terms, theta: Tensor, earlier: Solution | None) -> Start:
    """It holds the other channels where an ``earlier`` solve put them, until the rough one fits."""
    known = earlier and terms.model.shape[1] > 1 and earlier.conditional.inner
    if not isinstance(known, NeighbourConditional):
        return None
    mean = terms.design(point := terms.model.at(theta[None])).predictors(known.weights[None])
    narrow = rules.narrow_start(mean).precision
    held = PseudoLikelihood.about(mean, 0 * mean, narrow)
    found = rules.natural_gradient(terms.model, point, held, Marginals(mean, narrow / 16**3)).pseudo
    is_own = torch.arange(mean.shape[-1], device=mean.device) == rough.channel
    precision = found.precision.clamp_min(0).where(is_own & is_own[:, None], narrow)
    return PseudoLikelihood.about(mean, found.gradient(mean) * is_own, precision)
