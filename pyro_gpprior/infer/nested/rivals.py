"""The hyperparameters' other modes, as where a fine pattern may be noise, or two terms can swap.

Half the starts are draws of the prior that are far from any better draw, as in multi-level single
linkage (Rinnooy Kan and Timmer 1987), and half are a Latin hypercube. They climb as one batch. An
end is on a hill of its own if a valley parts it from every known mode (Ursem 1999).
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor
from torch.distributions import biject_to

from .. import budget
from . import starts
from .integrate import centre_and_spread
from .mode import Mode, NoDensity, first_objective, new_search
from .solvers import Costed

_MOST_CLIMBS, _DRAWS_A_CLIMB, _STEPS, _MOST_TRIED = 16, 16, 15, 8
# The values that a climb costs, with its share of the draws.
_VALUES_A_CLIMB = _DRAWS_A_CLIMB + 2 * _STEPS
# In nats below the best: of an unfinished climb, and of a mode's mass.
HOPELESS, _NEGLIGIBLE = 10.0, 5.0
# In a mode's sds: an importance sample about it reaches this far.
_NEAR = 2.5
_ALONG = torch.tensor([0.1, 0.3, 0.5, 0.8], dtype=torch.float64)


def with_rivals(first: Mode) -> Mode:
    """The mode of most mass, whose search then lists the others that matter."""
    if not first.search.is_settled or (hunt := _Hunt.about(first)) is None:
        return first
    modes, (ends, heights) = [first], hunt.ends()
    for _ in range(_MOST_TRIED):
        is_apart = hunt.is_apart(ends, heights, modes[-1].theta)
        if not len(ends := ends[is_apart]):
            break
        search = new_search(first.model, ends[0], first.search.bar, first.search.is_free)
        ends, heights = ends[1:], heights[is_apart][1:]
        with suppress(NoDensity):
            (mode := Mode.at(first.model, search, with_gradient=True)).climb()
            if search.is_settled and all(_distance(one, mode.theta) > 1 for one in modes):
                modes.append(mode)
    if len(modes) == 1:
        return first
    masses = _masses(modes)
    modes = list(compress(modes, masses >= masses.max() - 2 * HOPELESS)) or [first]
    for mode in modes:
        mode.refine(measures=True)
    masses = _masses(modes)
    best = modes[masses.argmax()]
    others = [
        torch.cat([mode.theta[None, mode.search.axes], mode.search.covariance])
        for mode, mass in zip(modes, masses, strict=True)
        if mode is not best and mass > masses.max() - _NEGLIGIBLE
    ]
    best.search.rivals = torch.stack(others) if others else best.search.rivals
    return best


@dataclass(frozen=True)
class _Hunt:
    """It moves only the ``axes`` of theta, along which the prior has that ``spread``."""

    mode: Mode
    objective: Costed
    axes: list[int]
    draws: Tensor
    spread: Tensor
    climbs: int

    @classmethod
    def about(cls, mode: Mode) -> "_Hunt | None":
        too_costly = 2 * _VALUES_A_CLIMB * mode.objective.work > budget.OTHER_MODES
        if too_costly or not mode.model.joint.latents.size:
            return None
        draws = prior_draws(mode)
        centre, spread = centre_and_spread(draws)
        axes = [axis for axis in mode.search.axes if spread[axis] > 0]
        if not axes:
            return None
        # The mode's own anchors could not see a finer pattern.
        rough, scales = mode.theta.clone(), starts.lengthscales(mode.model, ())
        rough[scales] = rough.minimum(centre - 2 * spread)[scales]
        objective = first_objective(mode.model, torch.stack([rough, mode.theta]))[0]
        objective = objective.tuned(mode.here)
        climbs = min(int(budget.OTHER_MODES / _VALUES_A_CLIMB / objective.work), _MOST_CLIMBS)
        return cls(mode, objective, axes, draws, spread[axes], climbs) if climbs > 1 else None

    def ends(self) -> tuple[Tensor, Tensor]:
        """Of the climbs that may matter, from the highest, with their heights."""
        ends, heights = self._climbed(torch.cat([self._isolated(), self._scattered()]))
        heights = heights.where(_distance(self.mode, ends) > _NEAR, -torch.inf)
        best = max(heights.max(), self._values(self.mode.theta[None]))
        order = heights.argsort(descending=True)
        order = order[heights[order] > best - HOPELESS]
        return ends[order], heights[order]

    def is_apart(self, ends: Tensor, heights: Tensor, theta: Tensor) -> Tensor:
        """Whether the way from each end to ``theta`` dips below both."""
        if not len(ends):
            return torch.zeros(0, dtype=torch.bool)
        ways = ends[:, None].lerp(theta, _ALONG[:, None]).flatten(0, 1)
        values = self._values(torch.cat([theta[None], ways]))
        return values[1:].view(len(ends), -1).amin(1) < heights.minimum(values[0]) - 0.01

    def _scattered(self) -> Tensor:
        count, points = self.climbs // 2, self.mode.theta.repeat(self.climbs // 2, 1)
        strata = torch.rand(count, len(self.axes)).argsort(0) + torch.rand(count, len(self.axes))
        ranks = (strata / count * (len(self.draws) - 1)).long()
        points[:, self.axes] = self.draws[:, self.axes].sort(0).values.gather(0, ranks)
        return points

    def _isolated(self) -> Tensor:
        """Some draws change one entry of the mode, as a narrow peak needs, and some all."""
        draws, theta = self.draws[: self.climbs * _DRAWS_A_CLIMB], self.mode.theta
        turns = torch.rand(len(draws), len(self.axes))
        is_changed = torch.zeros_like(draws, dtype=torch.bool)
        is_changed[:, self.axes] = turns <= turns.amin(1, True).maximum(turns[:, :1].flip(0) ** 2)
        points = torch.cat([theta[None], draws.where(is_changed, theta)])
        values = self.objective.hasty().values(points, self.mode.here)
        scaled = points[:, self.axes] / self.spread
        distances = torch.cdist(scaled, scaled)
        isolation = distances.where(values > values[:, None], torch.inf).amin(1)
        isolation = isolation.where(values >= values.median(), 0)[1:]
        return points[1:][isolation.topk(-(-self.climbs // 2)).indices]

    def _climbed(self, thetas: Tensor) -> tuple[Tensor, Tensor]:
        """By BFGS within a trust region, until each settles or comes to the known mode."""
        mode, axes, identity = self.mode, self.axes, torch.eye(len(self.axes)).double()
        own = [mode.search.axes.index(axis) for axis in axes]
        inverses = mode.search.covariance[own][:, own].repeat(len(thetas), 1, 1)
        heights, slopes = self._slopes(thetas)
        radii = torch.full_like(heights, 0.5)
        for _ in range(_STEPS):
            steps = (inverses @ slopes[..., None])[..., 0]
            is_open = ((steps * slopes).sum(1) > 0.02) & (_distance(mode, thetas) > _NEAR)
            if not len(left := (is_open & heights.isfinite()).nonzero().flatten()):
                break
            lengths = (steps / self.spread).abs().amax(1)[left]
            step, trials = steps[left] * (radii[left] / lengths).clamp_max(1)[:, None], thetas[left]
            trials[:, axes] += step
            values, gradients = self._slopes(trials)
            change, is_taken = slopes[left] - gradients, values > heights[left]
            product = (step * change).sum(1)[:, None, None]
            turn = identity - step[..., None] * change[:, None] / product
            updated = turn @ inverses[left] @ turn.mT + step[..., None] * step[:, None] / product
            inverses[left] = updated.where(product > 0, 2 * inverses[left])
            radii[left] = torch.where(is_taken, 1.5 * radii[left], lengths.minimum(radii[left]) / 3)
            for state, new in ((thetas, trials), (heights, values), (slopes, gradients)):
                state[left[is_taken]] = new[is_taken]
        return thetas, heights

    def _values(self, thetas: Tensor) -> Tensor:
        self.mode.search.bar.update(len(thetas))
        return self.objective.values(thetas, self.mode.here)

    def _slopes(self, thetas: Tensor) -> tuple[Tensor, Tensor]:
        self.mode.search.bar.update(len(thetas))
        values, gradients = self.objective.slopes(thetas, self.mode.here)
        return values, gradients[:, self.axes]


def _masses(modes: Sequence[Mode]) -> Tensor:
    """In nats, all on one solver. Small cells would favour the roughest by far."""
    model, thetas = modes[0].model, torch.stack([mode.theta for mode in modes])
    objective = first_objective(model, thetas)[0]
    if not objective.is_whole:
        large = Costed.in_function_space(model, modes[0].here.point, budget.LARGEST_CELL)
        objective = large or objective
    volumes = torch.stack([mode.search.covariance.logdet() / 2 for mode in modes])
    return objective.values(thetas, None) + volumes


def _distance(mode: Mode, thetas: Tensor) -> Tensor:
    """In the mode's own sds."""
    steps = (thetas - mode.theta)[..., mode.search.axes]
    return (steps @ mode.search.covariance.inverse() * steps).sum(-1).sqrt()


def prior_draws(mode: Mode, count: int = _MOST_CLIMBS * _DRAWS_A_CLIMB) -> Tensor:
    """Of theta. An entry with no prior to draw from keeps the mode's value."""
    joint, draws = mode.model.joint, mode.theta.repeat(count, 1)
    for name, columns in joint.latents.slices.items():
        fn = joint.program.run.sites[name]["fn"]
        with suppress(NotImplementedError):
            draws[:, columns] = biject_to(fn.support).inv(fn.sample((count,))).reshape(count, -1)
    return draws.where(draws.isfinite(), mode.theta)
