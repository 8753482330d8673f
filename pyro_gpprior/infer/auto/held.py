"""Draws for many rows: the features are held at the mode, so that one Gaussian serves them all."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ...network.weights import Quadratic
from ...program.arguments import Arguments
from ...program.replay import join_draws
from ..record import LARGEST_TRACE
from ..svi.ranks import Ranks
from .evidence import Likelihood
from .mixture import latent_root
from .pilot import Pilot, columns_of
from .rows import Rows
from .solvers import Layout, Moments, Sites

CHUNK = 2048
_WEIGHTS_AT_ONCE = 2**22
_MOST_NEWTON_STEPS = 8
# In nats.
_SETTLED = 1.0


@dataclass(frozen=True)
class Held:
    r""":math:`q(\theta)\, N(w; m + J (\theta - \hat\theta), (I + P)^{-1})`.

    ``drift`` is :math:`J`, by which the weights follow an intercept or a slope of the user's.
    """

    theta: Tensor
    mean: Tensor
    weights: Quadratic
    drift: Tensor

    @classmethod
    @torch.no_grad()
    def at(cls, pilot: Pilot, layout: Layout) -> "Held":
        """From the pilot's own rows."""
        likelihood, theta, here = pilot.likelihood, pilot.search.theta, pilot.here
        solver = layout.solver(likelihood.density(theta, likelihood.data))
        weights, spread = solver.quadratic(here.sites), here.moments.covariance
        if (excess := weights.trace() / LARGEST_TRACE) > 1:  # As on constant targets.
            weights = solver.quadratic(_loosened(here.sites, excess))
            spread = solver.moments(weights.mean, weights).covariance
        if not weights.is_proper():
            weights = solver.quadratic(here.sites.without_saddles(here.moments.mean))
        moments = Moments(solver.values(weights.mean), spread)
        slope = likelihood.expect(theta, moments).slope
        pull = solver.pulled_back(
            slope_changes(likelihood, theta, moments, slope, pilot.search.strides)
        )
        return cls(theta, weights.mean, weights, weights.solve(pull))

    def draw(
        self,
        likelihood: Likelihood,
        layout: Layout,
        covariance: Tensor,
        count: int,
        is_free: Tensor,
    ) -> dict[str, Tensor]:
        """Theta varies only where it ``is_free``: elsewhere it would move the features."""
        density = likelihood.density
        size, steps = density.num_latents, self.theta.new_zeros(count, len(self.theta))
        steps[:, :size] = torch.randn_like(steps[:, :size]) @ latent_root(covariance, size).T
        steps *= is_free

        def weights(some: Tensor) -> dict[str, Tensor]:
            noise = self.weights.sample(len(some)) - self.weights.mean
            return layout.sites(self.mean + noise + some.to(noise) @ self.drift.T)

        sites = join_draws(map(weights, steps.split(_WEIGHTS_AT_ONCE // layout.size + 1)), count)
        return density.constrained(self.theta + steps, likelihood.data) | sites


@dataclass(frozen=True)
class Sweep:
    """Passes over ``chunks`` of the rows, of which each stands for ``repeats`` on all the ranks.

    ``spread`` is the channels' covariance that smooths the likelihood, for all rows or for each.
    """

    likelihood: Likelihood
    layout: Layout
    theta: Tensor
    spread: Tensor
    chunks: Callable[[], Iterable[Arguments]]
    ranks: Ranks
    strides: Tensor
    repeats: float = 1.0

    @classmethod
    def of(
        cls, pilot: Pilot, layout: Layout, theta: Tensor, rows: Rows, share: float = 1.0
    ) -> "Sweep":
        """Over a ``share`` of many rows, whose posterior is narrower than the pilot's."""
        covariance = pilot.here.moments.covariance
        spread = covariance.mean(0) * min(1, len(covariance) / rows.total) / 2
        # Each chunk has a block for every group, which its own rows must outweigh.
        size = max(CHUNK, 4 * layout.arrow.count) if layout.arrow else CHUNK
        chunks = partial(rows.chunks, size, share)
        return cls(
            pilot.likelihood,
            layout,
            theta,
            spread,
            chunks,
            rows.ranks,
            pilot.search.strides,
            1 / share,
        )

    def solve(self, mean: Tensor, *, stays: bool = False) -> Held:
        """Newton's method from the weights ``mean``, unless it ``stays`` there."""
        value, weights, pull = self._pass(mean)
        if not stays and self.likelihood.is_gaussian:
            mean = weights.mean
        rate = 1.0
        for _ in range(0 if stays or self.likelihood.is_gaussian else _MOST_NEWTON_STEPS):
            if weights.nats(weights.mean - mean) < _SETTLED:
                mean = weights.mean
                break
            found = self._pass(trial := mean.lerp(weights.mean, rate))
            if found[0] > value:
                mean, (value, weights, pull) = trial, found
            else:
                rate /= 3
        return Held(self.theta, mean, weights, weights.solve(pull))

    @torch.no_grad()
    def _pass(self, weights: Tensor) -> tuple[float, Quadratic, Tensor]:
        theta, totals = self.theta, list[Tensor]()
        for chunk in self.chunks():
            likelihood = replace(self.likelihood, data=chunk)
            solver = self.layout.solver(likelihood.density(theta, chunk))
            mean = solver.values(weights)
            moments = Moments(mean, self.spread.expand(len(mean), -1, -1))
            expected = likelihood.expect(theta, moments)
            own = solver.quadratic(expected.sites.without_saddles(mean))
            pull = solver.pulled_back(
                slope_changes(likelihood, theta, moments, expected.slope, self.strides)
            )
            parts = weights.new_tensor(expected.value), own.precision, own.shift, pull
            totals = totals or [torch.zeros_like(part, dtype=weights.dtype) for part in parts]
            for total, part in zip(totals, parts, strict=True):
                total += part
        for total in totals:
            total *= self.repeats / self.ranks.share
        value, precision, shift, pull = self.ranks.mean(totals)
        return float(value - weights @ weights / 2), own.like(precision, shift), pull


def _loosened(sites: Sites, factor: Tensor) -> Sites:
    """With the most precise rows less so by ``factor``. They still pin the function down."""
    each = sites.precision.diagonal(dim1=-2, dim2=-1).sum(-1, keepdim=True).abs()
    share = (each.max() / factor / each).clamp_max(1)
    return Sites(sites.precision * share[..., None], sites.shift * share)


def slope_changes(
    likelihood: Likelihood, theta: Tensor, moments: Moments, slope: Tensor, strides: Tensor
) -> Tensor:
    """``(rows, channels, theta)``: how the user's own latents move each row's slope."""
    changes = slope.new_zeros(*slope.shape, len(theta))
    for column in columns_of(likelihood.density, None):
        moved = theta.clone()
        moved[column] += (step := strides[column] / 10)
        changes[..., column] = (likelihood.expect(moved, moments).slope - slope) / step
    return changes
