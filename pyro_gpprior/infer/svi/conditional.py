r"""A guide :math:`q(\theta)\, q(w \mid \theta)` whose output weights :math:`w` need no training.

A guide with fixed parameters for those weights cannot follow the lengthscale or the hidden layer as
they vary, and ends up ignoring small data. Here they get the engine's conditional at each draw of
:math:`\theta`, as in collapsed variational inference (Hensman, Rattray and Lawrence 2012). That is
exact for a Gaussian likelihood.
"""

import math
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.runtime import get_plates
from torch import Tensor, nn
from torch.distributions import biject_to

from ..._util.random import seeded
from ...gaussian.weight_space import Factor
from ...gaussian.weights import check_signal
from ...latent import rules
from ...latent.joint import Unsuited, Values
from ...latent.model import LatentModel
from ...latent.terms import Terms
from ...program.arguments import Model
from ...program.summary import Program
from .. import budget
from ..nested.solvers import Costed
from ..record import LARGEST_TRACE


class ConditionalGuide(nn.Module):
    r"""For the output weights of ``layers``. ``others`` is the guide of :math:`\theta`, if any."""

    def __init__(self, program: Program, layers: Collection[str], beta: float) -> None:
        super().__init__()
        self.others: Model | None = None
        self.data, self.fitted, self._held = program.data, dict[str, Tensor](), None
        model = LatentModel.find(program, beta, layers=layers, with_effects=False)
        self._terms, self._joint = Terms(model, {}), model.joint
        self.size, self.is_exact = self._terms.size, model.is_conjugate
        if not self.size or self._terms.pattern.work(model.shape[0]) > budget.LONGEST_GUIDE_STEP:
            raise Unsuited("it has no output weights to integrate out, or too many")
        objective = Costed.in_weight_space(self._terms)
        if (start := objective.at(model.joint.start)) is None:
            raise Unsuited("its density is zero or NaN at the start")
        self._start, self._objective = start, objective.tuned(start)
        names = self._terms.weight_sites(start.point.offset.new_zeros(self.size))
        self.sites = {name: program.run.sites[name] for name in names}

    @classmethod
    def attempt(
        cls, program: Program, layers: Collection[str], beta: float
    ) -> "ConditionalGuide | None":
        """``None`` if the model does not suit it."""
        try:
            with seeded(0):
                return cls(program, layers, beta) if layers and beta > 0 else None
        except Unsuited:
            return None

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        if get_plates():
            raise ValueError(
                "This guide draws one sample at a time. Use Predictive(parallel=False), or pass "
                "posterior.samples to it instead of the guide."
            )
        others = {} if self.others is None else self.data.call(self.others)
        values, log_q = self.draw({name: value[None] for name, value in others.items()}, 1)
        return others | self.emit({name: value[0] for name, value in values.items()}, log_q[0])

    def draw(self, others: Values, count: int) -> tuple[dict[str, Tensor], Tensor]:
        """The weights and their log density, for ``count`` draws of the other latents."""
        thetas = self._thetas(others, count)
        parts = [
            self._draw(some, count if not thetas.numel() else 1)
            for some in thetas.split(self._objective.at_once)
        ]
        weights, log_q = map(torch.cat, zip(*parts, strict=True))
        return self._terms.weight_sites(weights), log_q

    def hold(self, params: Values) -> None:
        """Keep the model's fitted parameters, which no handler outside the guide can pass in."""
        self.fitted = dict(params)
        self._held = [leaf.detach().clone() for leaf in self._joint.leaves]  # type: ignore[assignment]

    def emit(self, values: dict[str, Tensor], log_q: Tensor) -> dict[str, Tensor]:
        for name, value in values.items():
            site = self.sites[name]
            share = log_q.to(value) / (len(values) * math.prod(site["fn"].batch_shape))
            with ExitStack() as stack:
                for frame in site["cond_indep_stack"]:
                    if frame.vectorized:
                        with pyro.poutine.block():  # The other guide may have named it already.
                            plate = pyro.plate(frame.name, frame.size, dim=frame.dim)
                        stack.enter_context(plate)
                share = share.expand(torch.broadcast_shapes(share.shape, site["fn"].batch_shape))
                pyro.sample(name, dist.Delta(value, share, site["fn"].event_dim))
        return values

    def _thetas(self, others: Values, count: int) -> Tensor:
        """With no entry at all, one row stands for every draw."""
        sites, parts = self._joint.program.run.sites, []
        for name in self._joint.latents.slices:
            parts.append(biject_to(sites[name]["fn"].support).inv(others[name]).reshape(count, -1))
        parts += [one.flatten().expand(count, -1) for one in self._held or self._joint.leaves]
        parts = [part.double().cpu() for part in parts]
        return torch.cat(parts, 1) if parts else torch.empty(1, 0, dtype=torch.float64)

    def _draw(self, thetas: Tensor, each: int) -> tuple[Tensor, Tensor]:
        model = self._terms.model
        point = model.at(thetas)
        if model.is_conjugate:
            pseudo = rules.conjugate(model, point)[0]
        else:  # At its fixed point, the bound's gradient needs none of the pseudo-likelihood's.
            pseudo = self._objective.marginal(thetas, self._start).conditional.pseudo
        gram, shift = self._terms.solver(point).statistics(pseudo)
        signal = gram.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
        if torch.is_grad_enabled():
            check_signal(signal)
        else:  # A draw's noise may be too small to factor, and a larger pins the weights as well.
            gram, shift = (one * (LARGEST_TRACE / signal).clamp(0, 1) for one in (gram, shift))
        white = shift.new_empty(*shift.shape[:2], each).normal_()
        factor = Factor(self._terms.blocks, gram)
        weights = factor.solve(shift.expand_as(white), white).mT.flatten(0, 1)
        log_q = (
            factor.half_log_det[:, None]
            - (white.square().sum(1) + self.size * math.log(math.tau)) / 2
        )
        return weights, log_q.flatten()
