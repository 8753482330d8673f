"""The SVI loop: its optimiser, and what it says when a fit fails or has not settled."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.optim import PyroLRScheduler, PyroOptim
from pyro.poutine.messenger import Messenger
from torch import Tensor
from tqdm.auto import tqdm

from ..._checks import warn
from ..._heap import warm_heap
from ..arguments import Arguments, Model
from ..parameters import leaf_of
from ..sites import Run, Site, is_latent, is_likelihood, log_density
from .choice import Plan

_SHORTEST_WINDOW = 25


def train(
    plan: Plan,
    stream: Iterable[Arguments],
    elbo: Trace_ELBO,
    beta: float,
    optim: PyroOptim | None,
    disable_progbar: bool,
) -> Tensor:
    """The loss at each step."""
    warm_heap()
    model, guide = plan.model, plan.guide
    if beta != 1:
        model = _TemperLatents(beta, is_guide=False)(model)
        guide = _TemperLatents(beta, is_guide=True)(guide)
    update = optim or _CosineAdam(plan.learning_rate, plan.num_steps)
    losses, drift = [], _Drift()
    bar = tqdm(range(plan.num_steps), f"SVI with {plan.description}", disable=disable_progbar)
    with bar:
        for step, batch in zip(bar, stream, strict=False):
            with poutine.trace(param_only=True) as tracer:
                loss = elbo.loss_and_grads(model, guide, *batch.args, **batch.kwargs)
            if not math.isfinite(loss):
                raise _non_finite_error(plan, batch, step)
            leaves = {name: leaf_of(site) for name, site in tracer.trace.nodes.items()}
            if step >= plan.num_steps - min(plan.num_steps // 4, 500):
                drift.add(leaves)
            update(list(dict.fromkeys(leaves.values())))
            if isinstance(optim, PyroLRScheduler):
                optim.step()
            for leaf in leaves.values():
                leaf.grad = None
            losses.append(loss)
            if step % 20 == 0:
                bar.set_postfix_str(f"loss={loss:.5g}", refresh=False)
    drift.warn_if_unsettled()
    return torch.tensor(losses)


def guided(plan: Plan) -> Model:
    """The model, run on a draw of the guide."""

    def model(*args: Any, **kwargs: Any) -> Any:
        with poutine.block():
            trace = poutine.trace(plan.guide).get_trace(*args, **kwargs)
        return poutine.replay(plan.model, trace=trace)(*args, **kwargs)

    return model


class _TemperLatents(Messenger):
    """Scales the prior's and the guide's log densities, which together are the KL term."""

    def __init__(self, beta: float, *, is_guide: bool) -> None:
        super().__init__()
        self.beta, self.is_guide = beta, is_guide

    def _pyro_sample(self, msg: Site) -> None:
        if self.is_guide or is_latent(msg):
            msg["scale"] = msg["scale"] * self.beta


class _CosineAdam:
    """One fused Adam over all the parameters, called as a Pyro optimiser is."""

    def __init__(self, learning_rate: float, num_steps: int) -> None:
        self.learning_rate, self.num_steps, self.step = learning_rate, num_steps, 0
        self.known: set[Tensor] = set()
        self.adam: torch.optim.Adam | None = None

    def __call__(self, leaves: Sequence[Tensor]) -> None:
        if new := [leaf for leaf in leaves if leaf not in self.known]:
            self.known.update(new)
            if self.adam is None:
                # A short memory, since gradients fall by orders of magnitude as a fit settles.
                self.adam = torch.optim.Adam(new, betas=(0.9, 0.99), fused=True)
            else:
                self.adam.add_param_group({"params": new})
        if self.adam is not None:
            decay = (1 + math.cos(math.pi * self.step / self.num_steps)) / 2
            for group in self.adam.param_groups:
                group["lr"] = self.learning_rate * decay
            self.adam.step()
        self.step += 1


class _Drift:
    """Finds parameters whose gradient still points one way through the last steps."""

    def __init__(self) -> None:
        self.steps = 0
        self.totals: dict[str, tuple[Tensor, Tensor, Tensor, Tensor]] = {}

    @torch.no_grad()
    def add(self, leaves: Mapping[str, Tensor]) -> None:
        self.steps += 1
        for name, leaf in leaves.items():
            if leaf.grad is None:
                continue
            if name not in self.totals:
                self.totals[name] = (
                    leaf,
                    leaf.clone(),
                    torch.zeros_like(leaf),
                    torch.zeros_like(leaf),
                )
            _, _, total, squares = self.totals[name]
            total.add_(leaf.grad)
            squares.addcmul_(leaf.grad, leaf.grad)

    @torch.no_grad()
    def warn_if_unsettled(self) -> None:
        if self.steps < _SHORTEST_WINDOW:
            return
        # Noise alone stays under five standard errors, and a gain under a tenth of a nat is moot.
        threshold = max(5.0, 0.5 * math.sqrt(self.steps))
        for name, (leaf, start, total, squares) in self.totals.items():
            gain = total / self.steps * (start - leaf)
            if ((total.abs() > threshold * squares.sqrt()) & (gain > 0.1)).any():
                warn(
                    f"SVI has not converged: {name} was still moving steadily at the end. Raise "
                    "num_steps, or standardise the data so that the values are of order one."
                )
                return


@torch.no_grad()
def _non_finite_error(plan: Plan, batch: Arguments, step: int) -> FloatingPointError:
    sites = Run.of(guided(plan), batch).where(lambda s: is_latent(s) or is_likelihood(s))
    names = [name for name, site in sites.items() if not log_density(site).isfinite()]
    where = f" at the site {names[0]!r}" if names else ""
    return FloatingPointError(
        f"The loss is not finite{where} at step {step}. Standardise the data, check that it is in "
        "the likelihood's support, or pass optim= with a lower learning rate."
    )
