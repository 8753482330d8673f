"""From a Gaussian at one mode of the hyperparameters to a sample of their posterior."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor

from ...latent import rules
from ...latent.groups import GroupQuadrature
from ...latent.marginal import Solution
from ...latent.terms import Terms
from .. import budget
from . import integrate
from .cones import Cones
from .integrate import FEWEST_EFFECTIVE, Defence, Proposal, Quadratic, Sample
from .mode import Mode
from .rivals import HOPELESS, prior_draws
from .solvers import Costed
from .surrogate import Surrogate
from .swapping import PriorSwap
from .symmetries import Symmetries

_EFFECTIVE_A_DIMENSION, _MOST_EFFECTIVE, _MOST_EVALUATIONS = 64, 256, 8192
# With this many for each dimension, a sample that still fails shows that the posterior is to blame.
_AMPLE = 200
# Among so many points, the sd of a quadrature's errors in nats.
_SPOT_CHECKS, _MISJUDGED = 16, 0.1
# In sds of the hyperparameters.
_NEGLIGIBLE_SHIFT = 0.05
_ROUGH = (
    "The hyperparameters' posterior is far from Gaussian, so their own intervals are rough. "
    "Predictions depend on them little. To infer them, use run_nuts."
)

Correction = Callable[[Solution], Tensor]


@dataclass(frozen=True)
class Weighing:
    """Of theta's latents, given its parameters at the ``mode``."""

    mode: Mode

    @cached_property
    def laplace(self) -> Proposal:
        """Their Gaussian at the mode."""
        return self._gaussian(self.mode.theta[self.mode.search.axes], self.mode.search.covariance)

    @cached_property
    def symmetries(self) -> Symmetries:
        return Symmetries.of(self.mode, self._axes)

    @cached_property
    def cones(self) -> Cones:
        cones = Cones.of(self.mode, self.laplace)
        return cones._replace(parts=[]) if cones.parts and self.symmetries.rings else cones

    def log_mass(self, terms: Terms, value: Tensor) -> float:
        """By Laplace's method, from the objective's ``value`` at the mode."""
        correction = GroupQuadrature.of(Terms(self.mode.model, terms.networks))
        value = value + (correction(self.mode.here) if correction else 0)
        return float(value) + self.laplace.log_volume

    def whole(self, latents: Tensor) -> Tensor:
        """With the rest of theta."""
        thetas = self.mode.theta.repeat(len(latents), 1)
        thetas[:, self._axes] = latents
        return thetas

    def trials(self, count: int, factor: float) -> Tensor:
        gaussians = [self.laplace, *self._rivals]
        wider = (Proposal(mean, factor * root) for mean, root in gaussians)
        return self.whole(torch.cat([one.gaussian(count if self._axes else 0) for one in wider]))

    def sample(
        self, terms: Terms, points: int, share: float
    ) -> tuple[Sample, str | None, list[str]]:
        """With any doubt of it and any caveats, for a design of so many ``points``.

        It has that ``share`` of the posterior, and so of the work.
        """
        mode, size = self.mode, len(self.laplace.mean)
        objective, here = mode.objective, mode.here
        if (
            kernel := Costed.in_function_space(mode.model, here.point, budget.LARGEST_CELL)
        ) and kernel.is_whole:
            objective = min(objective, kernel.tuned(here), key=lambda one: one.work)
        laplace, correction = self._corrected(terms, objective, here)

        def log_density(points: Tensor) -> Tensor:
            mode.search.bar.update(len(points))
            found = objective.each(self.whole(latents := self.cones.latents(points)), here)
            failed = latents.new_full((1,), -torch.inf)
            values = torch.cat([s.value + correction(s) if s else failed for _, s in found])
            return values + self.symmetries.log_hold(latents) + self.cones.log_jacobian(points)

        # Where values cost next to nothing, each point of the design can be another.
        spare = min(2 * points, budget.IMPORTANCE / 10 / objective.work)
        wanted = max(
            share * min(_EFFECTIVE_A_DIMENSION * size, _MOST_EFFECTIVE),
            spare,
            _EFFECTIVE_A_DIMENSION,
        )
        most, longest = (
            int(share * min(work / objective.work, _MOST_EVALUATIONS))
            for work in (budget.IMPORTANCE, budget.LONG_IMPORTANCE)
        )
        if longest < 16 * (size + 1) or not mode.search.is_settled:
            sample, is_rough = self._by_surrogate(terms, objective, laplace)
            return sample, None, [_ROUGH] * is_rough
        modes, most = [laplace, *self._rivals], max(most, 8 * (size + 1))
        defence = Defence.of(laplace, prior_draws(mode)[:, self._axes], most)
        if defence and not mode.model.is_conjugate:
            # Far from its start, a rule is slow to settle, and can give millions of nats.
            defence = defence._replace(rise=HOPELESS, has_hope=partial(self._has_hope, objective))
        given = log_density, modes, wanted, most, longest, self._constrained, defence
        sample = self.cones.of_latents(integrate.importance_sample(*given))
        if finer := self._finer(objective, sample):
            objective = finer
            sample = self.cones.of_latents(integrate.importance_sample(*given))
        if sample.effective_size >= min(FEWEST_EFFECTIVE, len(sample.points) / 3):
            return sample, None, []
        is_ample = longest >= min(_AMPLE * size, _MOST_EVALUATIONS)
        return (
            sample,
            "its hyperparameters' posterior is far from a Gaussian" if is_ample else None,
            [_ROUGH],
        )

    def swapped(self, swap: PriorSwap, is_held: Tensor) -> Sample:
        """From the one solve of a ``swap``, in which theta moves where it is not held."""
        laplace, theta = self.laplace, self.mode.theta
        log_density = swap.log_density(
            laplace, Quadratic.standard(laplace), lambda own: theta.where(is_held, self.whole(own))
        )
        return self._of_swap(swap, log_density, laplace) or Sample.of_gaussian(laplace)

    def design(self, sample: Sample, points: int) -> Tensor:
        return self.whole(integrate.design(sample, points, self._constrained))

    def turned_design(self, sample: Sample, points: int) -> Tensor:
        """All the way round any loadings' symmetries."""
        found = integrate.design(self.symmetries.turned(sample), points, self._constrained)
        return self.whole(self.symmetries.flipped(found))

    def _has_hope(self, objective: Costed, points: Tensor) -> Tensor:
        """Unless they are far below the mode under its own pseudo-likelihood."""
        thetas, here = self.whole(self.cones.latents(points)), self.mode.here
        values = objective.hasty().values(thetas, here)
        return (values > here.value - 2 * HOPELESS) | values.isinf()

    def _finer(self, objective: Costed, sample: Sample) -> Costed | None:
        """On the finest quadrature, if that which suits the mode misjudges the sample's mass."""
        finest, here = rules.orders(self.mode.model)[-1], self.mode.here
        if objective.marginal.order in (None, finest) or not sample.log_ratios.isfinite().any():
            return None
        finer = replace(objective, marginal=replace(objective.marginal, order=finest))
        marks = (torch.arange(_SPOT_CHECKS) + 0.5).double() / _SPOT_CHECKS
        thetas = self.whole(sample.points[torch.searchsorted(sample.weights().cumsum(0), marks)])
        errors = objective.values(thetas, here) - finer.values(thetas, here)
        return finer if errors.std() > _MISJUDGED else None

    def _by_surrogate(
        self, terms: Terms, objective: Costed, laplace: Proposal
    ) -> tuple[Sample, bool]:
        """With whether it is rough."""
        mode, axes = self.mode, self._axes
        surrogate = Surrogate(mode, objective, laplace, self.cones, self.whole)
        about, quadratic, height, is_rough = surrogate.fitted(axes)
        gaussian = quadratic.newton(about)
        log_height = self.log_mass(terms, height) - self.laplace.log_volume
        sample = Sample.of_gaussian(gaussian, log_height + gaussian.log_volume)
        most = max((width for _, width in terms.shapes.values()), default=1)
        if mode.search.is_settled and (swap := surrogate.swap(about, axes, 2 * most)):
            log_density = swap.log_density(about, quadratic, surrogate.thetas)
            if found := self._of_swap(swap, log_density, gaussian, is_defended=True):
                shift = log_height - log_density(about.mean[None])
                sample, is_rough = Sample(found.points, found.log_ratios + shift), False
        return self.cones.of_latents(sample), is_rough

    def _of_swap(
        self,
        swap: PriorSwap,
        log_density: Callable[[Tensor], Tensor],
        gaussian: Proposal,
        is_defended: bool = False,
    ) -> Sample | None:
        """``None`` if too few of its points count."""
        work = budget.IMPORTANCE if is_defended else budget.IMPORTANCE / 3
        most = int(min(work / swap.work, _MOST_EVALUATIONS))
        defence = (
            Defence.of(gaussian, prior_draws(self.mode)[:, self._axes], most)
            if is_defended
            else None
        )
        sample = integrate.importance_sample(
            log_density, [gaussian], 2 * _MOST_EFFECTIVE, most, most, self._constrained, defence
        )
        return sample if sample.effective_size > FEWEST_EFFECTIVE else None

    def _corrected(
        self, terms: Terms, objective: Costed, here: Solution
    ) -> tuple[Proposal, Correction]:
        """The Gaussian, moved by the groups' quadrature, and that quadrature or its one value."""
        mean, root = self.laplace
        if not (correction := GroupQuadrature.of(Terms(self.mode.model, terms.networks))):
            return self.laplace, lambda _: mean.new_zeros(())
        found = objective.each(self.whole(torch.cat([mean[None], mean + root.T])), here)
        values = torch.cat([correction(s) if s else mean.new_zeros(1) for _, s in found])
        slopes = values[1:] - values[0]
        if slopes.abs().max() < _NEGLIGIBLE_SHIFT:
            return self.laplace, lambda _: values[0]
        return Proposal(mean + root @ slopes, root), correction

    def _gaussian(self, mean: Tensor, covariance: Tensor) -> Proposal:
        """Of the latents, from one along the search's axes."""
        own = [self.mode.search.axes.index(axis) for axis in self._axes]
        precision = covariance.inverse()[own][:, own] + self.symmetries.precision
        return Proposal(mean[own], torch.linalg.cholesky(precision.inverse()))

    @property
    def _rivals(self) -> list[Proposal]:
        rivals = self.mode.search.rivals[: 0 if self.symmetries.rings else None]
        return [self._gaussian(rival[0], rival[1:]) for rival in rivals]

    @property
    def _axes(self) -> list[int]:
        """The latents, and any pins."""
        joint = self.mode.model.joint
        return [a for a in self.mode.search.axes if not joint.latents.size <= a < len(joint.start)]

    def _constrained(self, latents: Tensor) -> Tensor:
        joint = self.mode.model.joint
        values = [*joint.constrained(latents).values(), latents[:, joint.latents.size :]]
        return torch.cat([one.reshape(len(latents), -1).to(latents) for one in values], 1)
