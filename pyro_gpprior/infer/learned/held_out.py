"""Rows that training does not see, on which a fit is scored and its noise is set."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import scipy
import torch
from torch import Tensor
from tqdm.auto import tqdm

from ...gaussian.solver import Conditional, Marginals, PseudoLikelihood, Solver, times
from ...latent.marginal import Marginal
from ...latent.model import LatentModel
from ..data.rows import Rows
from ..nested.anchors import precisions
from ..nested.mode import Mode, new_search
from ..nested.solvers import Costed

_SHARE, _FEWEST, _MOST = 0.05, 1000, 10_000
_MOST_STEPS, _ROWS_A_REGION, _LEAST_LOG_SHARE = 30, 20, -12


class Refit(NamedTuple):
    """``covariance`` is that of theta along the ``axes`` that were free."""

    theta: Tensor
    log_density: float
    axes: list[int]
    covariance: Tensor


@dataclass(frozen=True)
class HeldOut:
    """``spare`` is the rows that training does not see.

    ``model`` is on those that are scattered, and ``regions`` on any that lie in patches.
    """

    mode: Mode
    training: Rows
    spare: Rows
    model: LatentModel
    regions: LatentModel | None = None

    @classmethod
    def of(cls, mode: Mode, rows: Rows, z: Tensor | None = None) -> "HeldOut":
        """With regions, if this rank's rows have the coordinates ``z``."""
        count = min(max(int(_SHARE * rows.total), min(_FEWEST, rows.total // 5)), _MOST)
        training, spare = rows.split(count)
        model = mode.model.on(spare.sample(spare.total))
        if z is None:
            return cls(mode, training, spare, model)
        members = training.members
        centres = z[members[: count // 5 // _ROWS_A_REGION + 1]]
        is_inside = torch.zeros_like(members, dtype=torch.bool)
        nearest = scipy.spatial.KDTree(z[members].numpy()).query(centres.numpy(), _ROWS_A_REGION)[1]
        is_inside[nearest.flatten()] = True
        regions, training = training.only(members[is_inside]), training.only(members[~is_inside])
        spare = rows.only(torch.cat([spare.members, regions.members]))
        return cls(mode, training, spare, model, mode.model.on(regions.sample(regions.total)))

    @property
    def parts(self) -> list["HeldOut"]:
        return [replace(self, model=model) for model in (self.model, self.regions) if model]

    def refit(self, theta: Tensor, predicted: Marginals) -> Refit:
        """The likelihood's own scales, such as the noise, that predict these rows best."""
        objective = self._objective(predicted)
        search = new_search(self.model, theta, tqdm(disable=True), self._is_free)
        if (here := objective.at(theta, with_gradient=True)) is None:
            return Refit(theta, -math.inf, [], torch.empty(0, 0).double())
        here = search.climb(objective := objective.tuned(here), here, _MOST_STEPS)
        search.measure(objective, here)
        log_density = float(here.value) - float(here.point.log_prior)
        return Refit(search.theta, log_density, list(search.axes), search.covariance)

    def missed(self, theta: Tensor, scales: Tensor, predicted: Marginals, prior: Tensor) -> float:
        """The share of the ``prior`` covariance that these rows would add to that ``predicted``.

        The likelihood's own scales are held at ``scales``, or the noise would take it all.
        """
        theta = scales.where(self._is_free, theta)

        def loss(log_share: float) -> float:
            wider = Marginals(predicted.mean, predicted.covariance + math.exp(log_share) * prior)
            found = self._objective(wider).at(theta)
            return -float(found.value) if found else 1e300

        best = scipy.optimize.minimize_scalar(
            loss, bounds=(_LEAST_LOG_SHARE, 0), options={"xatol": 0.1}
        )
        return math.exp(best.x) if best.fun < loss(-math.inf) - 1 else 0.0

    @torch.no_grad()
    def precisions(self, theta: Tensor, call: int) -> Tensor:
        """What each of the mode's rows says of a call's value."""
        model, point = self.mode.model, self.mode.model.at(theta[None])
        by_channel = precisions(model, point, self.mode.here.conditional.marginals)
        return model.precisions(point, by_channel, call).clamp_min(1e-12)

    @property
    def _is_free(self) -> Tensor:
        return ~(self.mode.moving_features() | torch.logical_or(*self.mode.moving_design()))

    def _objective(self, predicted: Marginals) -> Costed:
        return Costed(Marginal(self.model, lambda _: _RowSolver(predicted)), 0, 1)


def exactly(mean: Tensor) -> Marginals:
    return Marginals(mean, torch.diag_embed(0 * mean))


class _RowSolver(Solver):
    """Each row has a prior of its own, so the marginal likelihood is the predictive density."""

    def __init__(self, prior: Marginals) -> None:
        self.offset, self.covariance = prior

    def condition(self, pseudo: PseudoLikelihood) -> Conditional:
        return _RowConditional(self, pseudo)


class _RowConditional(Conditional):
    def __init__(self, prior: _RowSolver, pseudo: PseudoLikelihood) -> None:
        self.pseudo, self._prior, mean = pseudo, prior.covariance, prior.offset
        self._system = torch.eye(mean.shape[-1]).to(mean) + pseudo.precision @ self._prior
        alpha = torch.linalg.solve_ex(self._system, pseudo.gradient(mean)[..., None]).result[..., 0]
        self.mean = mean + (step := times(self._prior, alpha))
        self.complexity = ((alpha * step).sum(2) + torch.linalg.det(self._system).log()).sum(1) / 2

    def surrogate(self) -> Tensor:
        return self.mean.new_zeros(())

    def _covariance(self) -> Tensor:
        narrowed = torch.linalg.solve_ex(self._system.mT, self._prior).result
        return (narrowed + narrowed.mT) / 2
