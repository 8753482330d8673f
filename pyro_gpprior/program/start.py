"""Starts for the latents that a method would not get to from their prior's median."""

from collections.abc import Callable, Collection, Iterable, Mapping

import torch
from pyro import poutine
from pyro.infer.autoguide.initialization import InitMessenger, init_to_value
from torch import Tensor
from torch.distributions import biject_to

from .._util.pyro_compat import validation
from ..distributions import MarginalNormal
from ..nn.events import ZeroResults
from ..nn.tags import is_weight
from .sites import Run, is_likelihood, is_unconstrained, log_density, unwrapped
from .summary import Program

_NATS_WORTH_A_MOVE = 10.0


def with_far_locations_moved(program: Program) -> Program:
    """With each unconstrained latent at the joint mode, if the data needs it there.

    SVI's small steps cannot reach an intercept that is far from its prior's median.
    """
    model, data, run = program.model, program.data, program.run
    start = {name: site["value"] for name, site in run.latents.items()}
    observed = list(run.where(is_likelihood))
    free = {
        name: site["value"].clone().requires_grad_()
        for name, site in run.latents.items()
        if not is_weight(site) and is_unconstrained(site)
    }

    def total(values: Mapping[str, Tensor], names: Collection[str]) -> Tensor:
        return _total(_run_at(program, values), names)

    if not free or not _climbed(free.values(), lambda: total(free, [*start, *observed])):
        return program
    with torch.no_grad(), validation(False):
        # A hierarchical scale's joint mode is the neck of a funnel, and no help to the data.
        bar = total(free, observed) - _NATS_WORTH_A_MOVE
        needed = [name for name in free if total(free | {name: start[name]}, observed) < bar]
        values = start | {name: free[name].detach() for name in needed}
        run = Run.of(InitMessenger(init_to_value(values=values))(model), data)
    return Program(model, data, run)


@torch.enable_grad()
def measured_inputs(program: Program) -> dict[str, Tensor]:
    """The latents behind a layer's inputs, at their mode given the sites that read no layer.

    From the prior's median, a sharp likelihood sorts latent inputs by their targets, in either
    direction. The wrong one is a mode with next to no mass, which no climb or chain leaves.
    """
    latents, observed = program.run.latents, program.run.where(is_likelihood)
    values = {k: site["value"] for k, site in latents.items() if site["value"].is_floating_point()}
    if len(observed) < 2 or not values:
        return {}
    leaves = {name: value.detach().clone().requires_grad_() for name, value in values.items()}
    run, weights = _run_at(program, leaves, ZeroResults()), program.run.where(is_weight).keys()
    inputs = [
        e.coverage.x for calls in (run.layers.evaluated, run.layers.marginalised) for e in calls
    ]
    if not (behind := _read_by(inputs, leaves) - weights):
        return {}
    read = {
        name: _read_by([log_density(run.sites[name])], leaves)
        for name, site in observed.items()
        if not isinstance(unwrapped(site)[0], MarginalNormal)
    }
    direct = [name for name in read if not read[name] & weights]
    moved = [k for k in leaves if k in behind and any(k in read[name] for name in direct)]
    links = {name: biject_to(latents[name]["fn"].support) for name in moved}
    free = {name: links[name].inv(values[name]).clone().requires_grad_() for name in moved}

    def constrained() -> dict[str, Tensor]:
        return {name: links[name](one) for name, one in free.items()}

    def density() -> Tensor:
        run = _run_at(program, at := constrained())
        changes = (links[k].log_abs_det_jacobian(free[k], at[k]).sum() for k in moved)
        return sum(changes, _total(run, [*moved, *direct]))

    if not free or not _climbed(free.values(), density):
        return {}
    return {name: value.detach() for name, value in constrained().items()}


def _run_at(
    program: Program, values: Mapping[str, Tensor], layers: ZeroResults | None = None
) -> Run:
    """The other latents are at their starts."""
    start = {name: site["value"] for name, site in program.run.latents.items()}
    with validation(False):
        return Run.of(poutine.condition(program.model, start | dict(values)), program.data, layers)


def _total(run: Run, names: Collection[str]) -> Tensor:
    return sum((log_density(run.sites[name]) for name in names), torch.zeros(()))


def _read_by(results: Iterable[Tensor], leaves: Mapping[str, Tensor]) -> set[str]:
    if not (sums := [one.sum() for one in results if one.requires_grad]):
        return set()
    slopes = torch.autograd.grad(sums, [*leaves.values()], retain_graph=True, allow_unused=True)
    return {name for name, slope in zip(leaves, slopes, strict=True) if slope is not None}


def _climbed(free: Collection[Tensor], density: Callable[[], Tensor]) -> bool:
    """Moves the tensors to the density's mode, unless the search overflows."""

    def loss() -> Tensor:
        value = -density()
        slopes = torch.autograd.grad(value, [*free], materialize_grads=True)
        for latent, slope in zip(free, slopes, strict=True):
            latent.grad = slope.contiguous()
        return value.detach()

    try:
        with validation(False):
            torch.optim.LBFGS([*free], max_iter=30, line_search_fn="strong_wolfe").step(loss)
    except RuntimeError:
        return False
    return all(latent.isfinite().all() for latent in free)
