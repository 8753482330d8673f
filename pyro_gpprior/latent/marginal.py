r"""The inner loop: :math:`\log p(\theta) + \log p(y \mid \theta)`, and :math:`q(u \mid \theta)`.

A solver and a rule take turns until the pseudo-likelihood stops moving. There the value is
stationary in it, so the gradient by :math:`\theta` needs no derivative of the loop (Seeger 2005,
"Expectation propagation for exponential families").
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..gaussian.missed import conditioned
from ..gaussian.solver import Conditional, Marginals, PseudoLikelihood, Solver
from . import rules
from .model import LatentModel, Point

T = TypeVar("T")

_MOST_UPDATES_OF_A_BATCH = 15
# In sds: the most that a last update moves a predictor, where a gradient is taken and where not.
_SETTLED, _SETTLED_FOR_A_VALUE = 0.01, 0.4
_LEAST_RATE, _OF_THE_MEAN = 1e-6, 0.15
# Among many rows of several predictors, some outliers keep full EP swinging.
_LOOSE_POWER = 0.5
# In nats, and in sds of any row: what a coarser quadrature may change.
_QUADRATURE_ERROR = 0.01


@dataclass(frozen=True, eq=False)
class Solution:
    """For a batch of theta. ``value`` is ``-inf`` where the density could not be computed."""

    point: Point
    conditional: Conditional
    value: Tensor
    gradient: Tensor | None
    is_settled: bool


Start = Solution | PseudoLikelihood | None


class _State(NamedTuple):
    pseudo: PseudoLikelihood
    marginals: Marginals
    complexity: Tensor
    update: rules.Update


@dataclass(frozen=True)
class Marginal:
    """``order`` is that of the rule's quadrature, by default the finest."""

    model: LatentModel
    solver: Callable[[Point], Solver]
    order: int | None = None
    most_updates: int = 100
    tolerance: float = _SETTLED
    # Whether the rows need settle only on average, as under a mean field, or if they are many and
    # have several predictors.
    is_loose: bool = False

    def __call__(
        self,
        theta: Tensor,
        start: Start = None,
        *,
        with_gradient: bool = False,
        is_rough: bool = False,
    ) -> Solution:
        """For ``(batch, size)``, from a pseudo-likelihood, or that of one earlier solution.

        If it ``is_rough``, the loop ends sooner, as a value alone allows.
        """
        model, theta = self.model, theta.detach().requires_grad_(with_gradient)
        with torch.set_grad_enabled(with_gradient):
            solver = self.solver(point := model.at(theta))
        with torch.no_grad():
            fixed, is_settled = point.detach(), True
            if model.is_conjugate:
                conditional = conditioned(solver, rules.conjugate(model, fixed)[0])
                nodes, weights = conditional.mean[:, None], 1.0
                value = model.log_likelihoods(fixed, nodes).sum((1, 2))
                if with_gradient:
                    nodes, weights = rules.sigma_points(conditional.marginals), 0.5 / model.shape[1]
            else:
                tolerance = _SETTLED_FOR_A_VALUE if is_rough else self.tolerance
                conditional, update, is_settled = self._settle(fixed, solver, start, tolerance)
                value, nodes, weights = update.value, update.nodes, update.weights  # type: ignore[assignment]
            value = (value + fixed.log_prior + fixed.log_rest - conditional.complexity).cpu()
            floor = model.joint.floor
            value = value.where((theta[:, : len(floor)] >= floor).all(1), torch.nan)
        gradient = None
        if with_gradient:
            with torch.enable_grad():
                total = (point.log_prior + point.log_rest).sum() + 0 * theta.sum()
                total = total + conditional.surrogate()
                if any(operand.requires_grad for operand in point.operands):
                    total = total + (weights * model.log_likelihoods(point, nodes)).sum()
                (gradient,) = torch.autograd.grad(total, theta)
            value = value + 0 * gradient.sum(1)
        return Solution(
            fixed,
            conditional,
            value.nan_to_num(-torch.inf, -torch.inf, -torch.inf),
            gradient,
            is_settled,
        )

    @torch.no_grad()
    def with_fewest_nodes(self, near: Solution) -> "Marginal":
        """With the coarsest quadrature that agrees with the finest at a solution."""
        *coarser, finest = rules.orders(self.model)
        if self.model.is_conjugate or not coarser:
            return self
        mean, _ = near.conditional.marginals
        sd = near.conditional.marginals.sd

        def outcome(order: int) -> Tensor:
            value, _, target, *_ = self._update(near.point, near.conditional, order)
            moves = target.gradient(mean) * sd, sd[..., None] * target.precision * sd[..., None, :]
            return torch.cat([value, *(one.flatten() for one in moves)])

        wanted = outcome(finest)
        agreeing = (n for n in coarser if (outcome(n) - wanted).abs().max() < _QUADRATURE_ERROR)
        return replace(self, order=next(agreeing, finest))

    def _settle(
        self,
        point: Point,
        solver: Solver,
        start: Start,
        tolerance: float,
    ) -> tuple[Conditional, rules.Update, bool]:
        """A step that loses much of the lower bound is shortened, as is one that turns back."""
        count = len(point.offset)
        first = start or rules.narrow_start(point.offset)
        first = first if isinstance(first, PseudoLikelihood) else first.conditional.pseudo
        first = tree_map(lambda one: one.expand(count, *one.shape[1:]), first)
        conditional, here = self._state(point, solver, first)
        is_proper = here.complexity.isfinite()
        if start and not (isinstance(start, PseudoLikelihood) or is_proper.all()):
            concave = first.log_concave(start.conditional.mean)
            conditional, here = self._state(point, solver, _chosen(is_proper, first, concave))
        rate, is_open = torch.ones_like(here.complexity), _bound(here).isfinite()
        last, is_taken = torch.zeros_like(here.marginals.mean), is_open
        most = self.most_updates
        for _ in range(most if count == 1 or not start else min(most, _MOST_UPDATES_OF_A_BATCH)):
            if not is_open.any():
                break
            trial = here.pseudo.toward(here.update.pseudo, rate * is_open)
            conditional, there = self._state(point, solver, trial)
            slack = 1e-3 + 1e-11 * here.update.bound.abs() + (here.update.value - here.update.bound)
            is_taken = _bound(there) > _bound(here) - slack
            sd = there.marginals.sd + 1e-6 * there.marginals.sd.mean((1, 2), True) + 1e-100
            step = (there.marginals.mean - here.marginals.mean) / sd
            moves = step.abs() + (here.marginals.sd - there.marginals.sd).abs() / sd
            moves = moves.mean((1, 2)) * _OF_THE_MEAN if self.is_loose else moves.amax((1, 2))
            is_open = (
                is_open
                & ~(is_taken & (moves < tolerance * rate.clamp_min(0.1)))
                & (rate > _LEAST_RATE)
            )
            is_back = (step * last).sum((1, 2)) < -0.5 * last.square().sum((1, 2))
            rate = torch.where(is_taken, torch.where(is_back, 0.6, 1.5) * rate, rate / 3).clamp_max(
                1
            )
            here, last = _chosen(is_taken, (there, step), (here, last))
        if not (is_taken | ~_bound(here).isfinite()).all():
            conditional = conditioned(solver, here.pseudo)
        return conditional, here.update, not is_open.any()

    def _update(self, point: Point, near: Conditional, order: int | None) -> rules.Update:
        power = _LOOSE_POWER if self.is_loose else 1
        return rules.update(self.model, point, near.pseudo, near.marginals, order, power)

    def _state(
        self, point: Point, solver: Solver, pseudo: PseudoLikelihood
    ) -> tuple[Conditional, _State]:
        conditional = conditioned(solver, pseudo)
        update = self._update(point, conditional, self.order)
        update = update._replace(pseudo=solver.admissible(update.pseudo, conditional.mean))
        return conditional, _State(pseudo, conditional.marginals, conditional.complexity, update)


def _bound(state: _State) -> Tensor:
    return state.update.bound - state.complexity


def _chosen(is_first: Tensor, first: T, second: T) -> T:
    """Each entry of the batch from one of two states."""
    if is_first.all() or not is_first.any():
        return first if is_first.all() else second
    return tree_map(lambda a, b: a.where(is_first.view(-1, *[1] * (a.ndim - 1)), b), first, second)
