"""Rows that training does not see, on which a fit is scored and its noise is set."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ...network.weights import Quadratic
from ...program.arguments import Arguments
from .evidence import Evidence, Likelihood
from .held import CHUNK
from .optimise import Search
from .pilot import Pilot, feature_columns, locations
from .rows import Rows
from .solvers import Layout, Moments, Sites, Solver, WeightSolver, times

_SHARE, _FEWEST, _MOST = 0.05, 1000, 10_000
_MOST_STEPS = 30


class RowSolver(Solver):
    """Each row's channels have a prior of their own, so the evidence is the predictive density."""

    def __init__(self, prior: Moments) -> None:
        self.prior = prior

    def solve(self, sites: Sites) -> Moments:
        mean, covariance, _ = self.prior
        system = torch.eye(mean.shape[1]).to(mean) + sites.precision @ covariance
        if not ((determinant := torch.linalg.det(system)) > 0).all():
            raise torch.linalg.LinAlgError("A row's posterior is not proper.")
        alpha = torch.linalg.solve(system, sites.shift - times(sites.precision, mean))
        step, narrowed = times(covariance, alpha), torch.linalg.solve(system.mT, covariance)
        kl = (alpha * step).sum() - (sites.precision * narrowed).sum() + determinant.log().sum()
        return Moments(mean + step, (narrowed + narrowed.mT) / 2, float(kl) / 2)

    def surrogate(self) -> Tensor:
        return torch.zeros(())


class Refit(NamedTuple):
    """``covariance`` is that of theta's free entries, and zero for the others."""

    theta: Tensor
    log_density: float
    covariance: Tensor


@dataclass(frozen=True)
class HeldOut:
    """``spare`` is the rows that training does not see, and ``likelihood`` is on them."""

    pilot: Pilot
    training: Rows
    spare: Rows
    likelihood: Likelihood

    @classmethod
    def of(cls, pilot: Pilot, rows: Rows) -> "HeldOut":
        count = max(int(_SHARE * rows.total), min(_FEWEST, rows.total // 5))
        training, spare = rows.split(min(count, _MOST))
        return cls(
            pilot, training, spare, replace(pilot.likelihood, data=spare.sample(spare.total))
        )

    def predicted(
        self, layout: Layout, theta: Tensor, mean: Tensor, weights: Quadratic | None
    ) -> Moments:
        """The channels at these rows, for weights about ``mean``, or just at it."""
        parts = []
        for chunk in self.chunks(self.likelihood.data, CHUNK):
            solver = WeightSolver(layout, self.likelihood.density(theta, chunk))
            parts.append(solver.moments(mean, weights) if weights else exactly(solver.values(mean)))
        return Moments(torch.cat([p.mean for p in parts]), torch.cat([p.covariance for p in parts]))

    def refit(self, theta: Tensor, predicted: Moments) -> Refit:
        """The scales, such as the noise, that predict these rows best."""
        is_free = ~feature_columns(self.likelihood, theta)
        is_free[locations(self.likelihood.density)] = False
        evidence = Evidence(self.likelihood, lambda run: RowSolver(predicted), is_free=is_free)
        search, kept = Search(theta, tqdm(disable=True)), torch.outer(is_free, is_free)
        if (here := evidence(theta)) is None:
            return Refit(theta, -math.inf, 0.0 * kept)
        here = search.climb(evidence, here, _MOST_STEPS)
        covariance = search.measure(evidence, here, is_free.nonzero().flatten().tolist())
        return Refit(search.theta, here.value - here.run.log_prior.item(), covariance * kept)

    def precisions(self, theta: Tensor) -> Tensor:
        """What each of the pilot's rows says of each channel."""
        sites = self.pilot.likelihood.expect(theta, self.pilot.here.moments).sites
        return sites.precision.diagonal(dim1=-2, dim2=-1).clamp_min(1e-12)

    def chunks(self, data: Arguments, size: int) -> Iterator[Arguments]:
        keys = self.spare.keys
        for start in range(0, len(data.values[keys[0]]), size):
            yield data.take(keys, slice(start, start + size))


def exactly(mean: Tensor) -> Moments:
    return Moments(mean, torch.diag_embed(0 * mean))
