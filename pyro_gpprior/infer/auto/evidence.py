"""The evidence bound of a model's other latents, with its layers' functions integrated out."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..._util.random import seeded
from ...program.arguments import Arguments
from ...program.sites import is_discrete_latent
from ...program.summary import Program
from .density import Density, Pass, has_free_weights
from .solvers import Moments, Sites, Solver, times

_MOST_UPDATES, _MOST_FLAT_UPDATES, _STEADY = 100, 4, 0.02
# In nats: the gain of a last update, where a gradient is taken and where none is.
_SETTLED, _SETTLED_FOR_A_DRAW = 3e-4, 0.02
# As a share of the values' mean square: float32 must tell the sigma points apart.
_LEAST_VARIANCE = 1e-9
# By channels, the Gauss-Hermite nodes along each. A kink in the likelihood needs this many.
_NODES = {1: 100, 2: 7, 3: 4}


class Expectation(NamedTuple):
    """Of the log-likelihood under some moments: its value, gradient and best Gaussian stand-in."""

    value: float
    gradient: Tensor
    sites: Sites
    # Each row's mean slope by its channels.
    slope: Tensor


class Fitted(NamedTuple):
    value: float
    gradient: Tensor
    sites: Sites
    moments: Moments
    solver: Solver
    run: Pass


@dataclass(frozen=True)
class Likelihood:
    """The rows' likelihood, to the power ``1 / beta``, through sigma points for each row."""

    density: Density
    data: Arguments
    beta: float
    # Whether its logarithm is quadratic in the channels.
    is_gaussian: bool

    @classmethod
    def of(cls, program: Program, beta: float, *, is_all_wide: bool = False) -> "Likelihood | None":
        """``None`` unless the layers reach the density through independent rows alone."""
        run = program.run
        is_plain = not (program.summary.is_subsampled or run.where(is_discrete_latent))
        density = Density(program.model, run, is_all_wide)
        if not (is_plain and beta > 0 and has_free_weights(run, density.layers.values())):
            return None
        likelihood, theta = cls(density, program.data, beta, True), density.start
        try:
            with seeded(0):
                _, near = _narrow_start(first := density(theta, program.data))
                if not _rows_are_independent(likelihood, theta, first):
                    return None
                far = Moments(torch.randn_like(near.mean), near.covariance / 9)
                a, b = (likelihood.expect(theta, one).sites.precision for one in (near, far))
        except (RuntimeError, ValueError):  # It differentiates a layer, or takes none's result.
            return None
        return replace(likelihood, is_gaussian=bool((a - b).norm() <= 1e-3 * a.norm()))

    def expect(self, theta: Tensor, moments: Moments) -> Expectation:
        mean, count = moments.mean, moments.mean.shape[1]
        least = _LEAST_VARIANCE * (mean.square().mean() + moments.covariance.abs().mean())
        root = torch.linalg.cholesky(moments.covariance + least * torch.eye(count).to(mean))
        points, weights = (one.to(mean) for one in _sigma_points(count, self.is_gaussian))
        values = (mean + torch.einsum("rab,pb->pra", root, points)).requires_grad_()
        with torch.enable_grad():
            terms = self.density.log_likelihoods(
                theta := theta.detach().requires_grad_(), self.data, values
            )
            total = terms @ weights.cpu() / self.beta
            gradient, slopes = self.density.gradient(total, theta, values)
        slope, tilt = slopes.sum(0), torch.einsum("pra,pb->rab", slopes, points)
        # Stein's lemma gives the mean curvature from slopes alone, so a kink has its share too.
        curvature = torch.linalg.solve_triangular(root, -tilt, upper=False, left=False)
        precision = (curvature + curvature.mT) / 2
        return Expectation(
            total.item(), gradient, Sites(precision, slope + times(precision, mean)), slope
        )


class Evidence:
    r""":math:`\log p(\theta) + \max_q E_q[\log p(y \mid f, \theta)] - \mathrm{KL}(q \| p)`.

    :math:`q(f)` is Gaussian, and found by natural gradients from where the last call left it. For
    a Gaussian likelihood one step is exact, and the bound is the log evidence itself.
    """

    def __init__(
        self,
        likelihood: Likelihood,
        solver: Callable[[Pass], Solver],
        last: Fitted | None = None,
        is_free: Tensor | bool = True,
    ) -> None:
        """The gradient is zero but where theta ``is_free``."""
        self.likelihood, self.solver, self.is_free = likelihood, solver, is_free
        self.error: Exception | None = None
        self.start = None if last is None else (last.sites, last.moments)

    def __call__(self, theta: Tensor, *, with_gradient: bool = True) -> Fitted | None:
        """``None`` where the model's density is not finite."""
        density, theta = self.likelihood.density, theta.detach().requires_grad_()
        try:
            with torch.set_grad_enabled(with_gradient):
                solver = self.solver(run := density(theta, self.likelihood.data))
                sites, moments, expected = self._settle(theta, solver, run, with_gradient)
                gradient = expected.gradient
                if with_gradient:
                    total = run.log_prior + solver.surrogate()
                    gradient = gradient + density.gradient(total, theta)[0]
        except (torch.linalg.LinAlgError, ValueError) as error:
            self.error = error  # A wild trial can fail any check.
            return None
        value = run.log_prior.item() + expected.value - moments.kl
        if not (math.isfinite(value) and gradient.isfinite().all()):
            return None
        return Fitted(value, gradient * self.is_free, sites, moments, solver, run)

    def keep(self, fitted: Fitted) -> None:
        """Start later calls from here."""
        self.start = fitted.sites, fitted.moments

    def _settle(
        self, theta: Tensor, solver: Solver, run: Pass, with_gradient: bool
    ) -> tuple[Sites, Moments, Expectation]:
        likelihood = self.likelihood
        sites, moments = self.start or _narrow_start(run)
        if likelihood.is_gaussian:
            before = likelihood.expect(theta, moments)
            moved = solver.solve(sites := before.sites.without_saddles(moments.mean))
            if with_gradient:
                return sites, moved, likelihood.expect(theta, moved)
            gain = sites.expected(moved) - sites.expected(moments)
            return sites, moved, Expectation(before.value + gain, *before[1:])
        try:
            expected = likelihood.expect(theta, moments := solver.solve(sites))
        except torch.linalg.LinAlgError:
            sites = sites.without_saddles(moments.mean)
            expected = likelihood.expect(theta, moments := solver.solve(sites))
        rate, is_last_solved, settled = (
            1.0,
            True,
            _SETTLED if with_gradient else _SETTLED_FOR_A_DRAW,
        )
        flat_updates = 0
        for _ in range(_MOST_UPDATES):
            trial = sites.toward(expected.sites, rate)
            try:
                then = likelihood.expect(theta, moved := solver.solve(trial))
                gain = then.value - moved.kl - (expected.value - moments.kl)
            except torch.linalg.LinAlgError:
                gain = -math.inf
            # An intercept's slope is the sum of the rows' large ones, so it settles last.
            is_steady = True
            if is_last_solved := gain > -settled:
                is_steady = (
                    not with_gradient or (then.gradient - expected.gradient).norm() < _STEADY
                )
                sites, moments, expected = trial, moved, then
            flat_updates += abs(gain) < settled * max(rate, 0.1)
            if flat_updates > (0 if is_steady else _MOST_FLAT_UPDATES) or rate < 1e-6:
                break
            rate = min(1.5 * rate, 1.0) if is_last_solved else rate / 3
        return sites, moments if is_last_solved else solver.solve(sites), expected


def _rows_are_independent(likelihood: Likelihood, theta: Tensor, run: Pass) -> bool:
    """Whether moving some rows leaves the others' slopes, the priors and every layer's inputs."""

    def probe(values: Tensor) -> tuple[Tensor, list[Tensor]]:
        moved = likelihood.density(theta, likelihood.data, values.requires_grad_())
        (slope,) = torch.autograd.grad(moved.log_likelihood, values)
        events = [result.event for result in moved.results]
        fixed = [one for e in events for one in (e.x, *e.setting.values.values())]
        return slope, [moved.log_prior, *fixed]

    values = 0.3 * torch.randn_like(_narrow_start(run)[1].mean)
    slope, fixed = probe(values.clone())
    for _ in range(4):
        kept = torch.rand_like(values[:, :1]) < 0.5
        other_slope, others = probe(torch.where(kept, values, 0.3 * torch.randn_like(values)))
        if ((other_slope - slope) * kept).norm() > 1e-5 * slope.norm():
            return False
        if not all(map(torch.equal, fixed, others)):
            return False
    return True


def _narrow_start(run: Pass) -> tuple[Sites, Moments]:
    """Small values, since the prior's tails can overflow a link.

    They are unequal and not zero, which is a saddle where layers multiply or can trade places.
    """
    x, (rows, channels) = run.results[0].event.x, run.shape
    mean = torch.linspace(0.5, 0.25, channels, dtype=torch.float64, device=x.device).repeat(rows, 1)
    identity = torch.diag_embed(torch.ones_like(mean))
    return Sites(16 * identity, 16 * mean), Moments(mean, identity / 16)


@lru_cache
def _sigma_points(channels: int, is_gaussian: bool) -> tuple[Tensor, Tensor]:
    """Points and weights with the mean and covariance of a standard normal."""
    if channels in _NODES and not is_gaussian:
        nodes, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(_NODES[channels]))
        points = torch.cartesian_prod(*[nodes] * channels).view(-1, channels)
        products = torch.cartesian_prod(*[weights] * channels).view(-1, channels).prod(1)
        # The farthest nodes weigh nothing, and would only overflow a link.
        kept = products > 1e-7 * products.max()
        return points[kept], products[kept] / products[kept].sum()
    count = channels if is_gaussian else 3 * channels
    normal = np.random.default_rng(0).standard_normal((count, channels))
    half = torch.from_numpy(np.linalg.qr(normal)[0]) * math.sqrt(count)
    return torch.cat([half, -half]), half.new_full((2 * count,), 0.5 / count)
