"""The ELBO with a weight on its KL term, and the cause when it is not finite."""

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ..._util.host import following
from ..._util.pyro_compat import validation
from ...program.arguments import Arguments, CastObservations, Model, nested_values
from ...program.parameters import leaf_of
from ...program.sites import (
    Run,
    Site,
    has_density,
    is_latent,
    is_observation,
    is_off_support,
    log_density,
)
from .conditional import ConditionalGuide
from .plan import Plan

_FIRST_STEPS_CHECKED = 10
_CHECK_EVERY = 50


class Objective:
    def __init__(self, plan: Plan, num_particles: int, beta: float, anneal_steps: int) -> None:
        self.plan, self.beta, self.anneal_steps = plan, beta, anneal_steps
        self.guide, self.description = plan.guide, plan.description
        self.num_particles = num_particles

    def backward(self, batch: Arguments, step: int) -> tuple[float, dict[str, Tensor]]:
        """The loss, and the parameters that it has left gradients in."""
        warmth = min(step / self.anneal_steps, 1) if self.anneal_steps else 1
        model, guide = self._tempered(self.beta * warmth)
        # Pyro's checks cost a fifth of a step. Only the data changes in kind between steps.
        is_checked = step < _FIRST_STEPS_CHECKED or step % _CHECK_EVERY == 0
        watch, loss, leaves = _WatchSupport(), 0.0, dict[str, Tensor]()
        for _ in range(self.num_particles):
            checks = nullcontext() if is_checked else validation(False)
            with checks, watch, poutine.trace(param_only=True) as tracer, CastObservations():
                term = _on_its_device(Trace_ELBO().differentiable_loss, model, guide, batch)
            leaves |= {name: leaf_of(site) for name, site in tracer.trace.nodes.items()}
            term = torch.as_tensor(term) / self.num_particles
            # Any other tensor that requires a gradient is the user's own, and must not get one.
            trained = [leaf for leaf in leaves.values() if leaf.requires_grad]
            if trained and term.requires_grad:
                term.backward(inputs=trained)
            loss += term.item()
        if watch.is_breached:
            for site in Run.of(self.plan.guided, batch).where(is_observation).values():
                log_density(site)  # Raises, unless the user has turned this check off.
        return loss, leaves

    def log_ratio(self, batch: Arguments) -> tuple[float, dict[str, Site]]:
        """One draw's log importance ratio, and its latents but for any conditional weights."""
        (model, guide), seen = self._tempered(self.beta), _KeepLatents()
        with CastObservations():
            loss = _on_its_device(Trace_ELBO().loss, seen(model), guide, batch)
        hidden = self.guide.sites if isinstance(self.guide, ConditionalGuide) else ()
        return -loss / self.beta, {k: site for k, site in seen.sites.items() if k not in hidden}

    def culprit(self, batch: Arguments, leaves: Mapping[str, Tensor]) -> str | None:
        """Repeat a failed step's draws, and name the first site that is not finite."""
        for _ in range(self.num_particles):
            try:
                with validation(False):
                    sites = Run.of(self.plan.guided, batch).where(has_density)
                    densities = {name: log_density(site) for name, site in sites.items()}
            except torch.linalg.LinAlgError:
                return "The factorisation of a matrix in the model"
            for name, density in densities.items():
                if not math.isfinite(density.item()):
                    return f"The log density of the site {name!r}"
            for name, density in densities.items():
                if density.requires_grad and leaves:
                    slopes = torch.autograd.grad(
                        density, list(leaves.values()), retain_graph=True, materialize_grads=True
                    )
                    if not all(slope.isfinite().all() for slope in slopes):
                        return f"The gradient at the site {name!r}"
        return None

    def _tempered(self, beta: float) -> tuple[Model, Model]:
        model, guide = self.plan.program.model, self.plan.guide
        if beta == 1:
            return model, guide
        return _TemperLatents(beta, is_guide=False)(model), _TemperLatents(beta, is_guide=True)(
            guide
        )


def _on_its_device(loss: Callable[..., Any], model: Model, guide: Model, batch: Arguments) -> Any:
    with following(nested_values(batch.values)):
        return loss(model, guide, *batch.args, **batch.kwargs)


class _KeepLatents(Messenger):
    def __init__(self) -> None:
        super().__init__()
        self.sites: dict[str, Site] = {}

    def _pyro_post_sample(self, msg: Site) -> None:
        if is_latent(msg):
            self.sites[msg["name"]] = msg


class _WatchSupport(Messenger):
    is_breached = False

    def _pyro_post_sample(self, msg: Site) -> None:
        self.is_breached |= is_off_support(msg)


class _TemperLatents(Messenger):
    """Scales the prior's and the guide's log densities, which together are the KL term."""

    def __init__(self, beta: float, *, is_guide: bool) -> None:
        super().__init__()
        self.beta, self.is_guide = beta, is_guide

    def _pyro_sample(self, msg: Site) -> None:
        if self.is_guide or is_latent(msg):
            msg["scale"] = msg["scale"] * self.beta
