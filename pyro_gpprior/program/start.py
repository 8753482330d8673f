"""A start for SVI, whose small steps cannot reach an intercept far from its prior's median."""

from collections.abc import Collection, Mapping

import torch
from pyro import poutine
from pyro.infer.autoguide.initialization import InitMessenger, init_to_value
from torch import Tensor

from .._util.pyro_compat import validation
from ..nn.tags import is_weight
from .sites import Run, is_likelihood, is_unconstrained, log_density
from .summary import Program

_NATS_WORTH_A_MOVE = 10.0


def with_far_locations_moved(program: Program) -> Program:
    """With each unconstrained latent at the joint mode, if the data needs it there."""
    model, data, run = program.model, program.data, program.run
    start = {name: site["value"] for name, site in run.latents.items()}
    observed = list(run.where(is_likelihood))
    free = {
        name: site["value"].clone().requires_grad_()
        for name, site in run.latents.items()
        if not is_weight(site) and is_unconstrained(site)
    }
    if not free:
        return program

    def total(values: Mapping[str, Tensor], names: Collection[str]) -> Tensor:
        sites = Run.of(poutine.condition(model, start | dict(values)), data).sites
        return sum((log_density(sites[name]) for name in names), torch.zeros(()))

    def loss() -> Tensor:
        value = -total(free, [*start, *observed])
        slopes = torch.autograd.grad(value, list(free.values()), materialize_grads=True)
        for latent, slope in zip(free.values(), slopes, strict=True):
            latent.grad = slope.contiguous()
        return value.detach()

    optimiser = torch.optim.LBFGS(list(free.values()), max_iter=30, line_search_fn="strong_wolfe")
    with validation(False):
        try:
            optimiser.step(loss)
        except RuntimeError:  # The search overflowed; the prior's median is still a start.
            return program
        with torch.no_grad():
            # A hierarchical scale's joint mode is the neck of a funnel, and no help to the data.
            bar = total(free, observed) - _NATS_WORTH_A_MOVE
            needed = [name for name in free if total(free | {name: start[name]}, observed) < bar]
            values = start | {name: free[name].detach() for name in needed}
            run = Run.of(InitMessenger(init_to_value(values=values))(model), data)
    return Program(model, data, run)
