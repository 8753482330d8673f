"""``run_svi``."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from pyro.optim import PyroLRScheduler, PyroOptim
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._checks import check_count, check_finite, check_positive
from .._pyro_compat import private_param_store
from .._random import seeded
from .arguments import Arguments, Key, Model
from .choice import Plan, choose_plan, default_steps, plan_for_guide
from .conditional import ConditionalLaplace
from .minibatch import Batches
from .parameters import FittedGuide, leaf_of, restored, whole_value
from .posterior import Posterior
from .record import TRACKED_ROWS, make_record
from .sites import Run, Site, hidden_sites, is_latent, is_likelihood, is_subsampled, log_density

logger = logging.getLogger("pyro_gpprior")


def run_svi(
    model: Model,
    *args: Any,
    guide: Any = None,
    num_steps: int | None = None,
    batch_size: int | None = None,
    row_args: Sequence[Key] | None = None,
    num_particles: int = 1,
    beta: float = 1.0,
    optim: PyroOptim | None = None,
    num_samples: int = 1000,
    model_kwargs: Mapping[str, Any] | None = None,
    seed: int | None = 0,
    disable_progbar: bool = False,
) -> Posterior:
    """Fit ``model(*args)`` by stochastic variational inference.

    The global parameter store and the model's own parameters are left as they were: the optimised
    values are in ``posterior.params``. With no latents, this maximises the likelihood.

    Args:
        guide: Trained in place. With ``None``, one is chosen for the amount of data, and
            ``posterior.method`` says which.
        num_steps: By default, from 600 to 12,000, by the guide and the number of rows.
        batch_size: The rows in each step. The model's row plate takes ``len(x)`` as its size, and
            its observed and factor sites are rescaled to all the rows.
        row_args: The positions or keywords of the arguments to slice. By default, the tensors as
            long as the first.
        num_particles: The draws behind each gradient.
        beta: The weight of the KL term of the ELBO. Below one, the data counts for more.
        optim: A Pyro optimiser or scheduler. By default, Adam with a cosine decay to zero.
        num_samples: The draws from the fitted guide that the posterior keeps.
        model_kwargs: Keyword arguments for the model.
        seed: Seeds the fit. ``None`` takes a fresh one.
        disable_progbar: Hides the progress bars.
    """
    if num_steps is not None:
        check_count(num_steps, "num_steps")
    check_count(num_samples, "num_samples")
    elbo = Trace_ELBO(num_particles=check_count(num_particles, "num_particles"))
    beta = check_positive(beta, "beta", or_zero=True)
    if optim is not None and not isinstance(optim, PyroOptim):
        raise TypeError(f"optim must come from pyro.optim, as Adam({{'lr': 0.01}}); got {optim!r}.")
    if row_args is not None and batch_size is None:
        raise ValueError("row_args names what batch_size slices. Pass batch_size too.")
    data = Arguments.of(args, model_kwargs)
    with seeded(seed), private_param_store(), torch.enable_grad():
        fitted, example, shown = model, data, data
        stream: Iterable[Arguments] = itertools.repeat(data)
        batches = None if batch_size is None else Batches(data, batch_size, row_args)
        if batches is not None:
            for key in batches.keys:
                check_finite(data.values[key], f"The model's argument {key!r}")
            fitted, stream = batches.rescaled(model), batches
            example = batches.spread(batches.size)
            shown = batches.spread(min(batches.rows, TRACKED_ROWS))
        run = Run.at_start(fitted, example)
        _check_latents(run)
        usual_steps = default_steps(run, batches.size if batches else None)
        if guide is None:
            plan = choose_plan(
                fitted,
                example,
                run,
                beta=beta,
                is_batched=batches is not None and batches.size < batches.rows,
                num_steps=num_steps,
                usual_steps=usual_steps,
            )
            logger.info("run_svi chose %s.", plan.description)
        else:
            plan = plan_for_guide(fitted, guide, run, num_steps or usual_steps)
        model_params = list(run.params)
        with restored(map(leaf_of, run.params.values())):
            losses, params = _train(plan, stream, elbo, beta, optim, disable_progbar)
            samples = _draw(plan, example, num_samples, disable_progbar)
        trained = _standalone_guide(plan, params)
        if isinstance(plan.guide, nn.Module):
            params = {name: value for name, value in params.items() if name in model_params}
        method = f"SVI with {plan.description}"
        record = make_record(
            model, data, shown, run, samples, num_samples, params, method, row_args
        )
    return Posterior(model, dataclasses.replace(record, losses=losses), data, trained)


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


def _train(
    plan: Plan,
    stream: Iterable[Arguments],
    elbo: Trace_ELBO,
    beta: float,
    optim: PyroOptim | None,
    disable_progbar: bool,
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss at each step, and the final value of every parameter."""
    model, guide = plan.model, plan.guide
    if beta != 1:
        model = _TemperLatents(beta, is_guide=False)(model)
        guide = _TemperLatents(beta, is_guide=True)(guide)
    update = optim or _CosineAdam(plan.learning_rate, plan.num_steps)
    losses = []
    bar = tqdm(range(plan.num_steps), f"SVI with {plan.description}", disable=disable_progbar)
    with bar:
        for step, batch in zip(bar, stream, strict=False):
            if step == 0:
                _check_guide(plan, batch)
            with poutine.trace(param_only=True) as tracer:
                loss = elbo.loss_and_grads(model, guide, *batch.args, **batch.kwargs)
            if not math.isfinite(loss):
                raise _non_finite_error(plan, batch, step)
            leaves = list(dict.fromkeys(map(leaf_of, tracer.trace.nodes.values())))
            update(leaves)
            if isinstance(optim, PyroLRScheduler):
                optim.step()
            for leaf in leaves:
                leaf.grad = None
            losses.append(loss)
            if step % 20 == 0:
                bar.set_postfix_str(f"loss={loss:.5g}", refresh=False)
    if isinstance(plan.guide, ConditionalLaplace):
        plan.guide.eval()
    with torch.no_grad():
        sites = {**Run.of(plan.guide, batch).params, **Run.of(_guided(plan), batch).params}
    return torch.tensor(losses), {name: whole_value(site) for name, site in sites.items()}


def _guided(plan: Plan) -> Model:
    def model(*args: Any, **kwargs: Any) -> Any:
        with poutine.block():
            trace = poutine.trace(plan.guide).get_trace(*args, **kwargs)
        return poutine.replay(plan.model, trace=trace)(*args, **kwargs)

    return model


@torch.no_grad()
def _draw(plan: Plan, example: Arguments, count: int, disable_progbar: bool) -> dict[str, Tensor]:
    names = list(Run.at_start(plan.model, example).latents)
    draws = []
    for _ in tqdm(range(count), "Drawing", disable=disable_progbar, leave=False, delay=1):
        sites = Run.of(plan.guide, example).sites
        draws.append({name: sites[name]["value"] for name in names})
    samples = {name: torch.stack([draw[name] for draw in draws]).detach() for name in names}
    return samples | {name: torch.empty(count, 0) for name in hidden_sites(plan.frozen)}


def _standalone_guide(plan: Plan, params: dict[str, Tensor]) -> Any:
    """A guide that still works once the private store is gone and the model is as it was."""
    guide = plan.guide
    if (
        isinstance(guide, nn.Module)
        and not isinstance(guide, ConditionalLaplace)
        and not plan.frozen
    ):
        return guide
    return FittedGuide(guide, params, hidden_sites(plan.frozen), plan.description)


def _check_latents(run: Run) -> None:
    for name, site in run.latents.items():
        if is_subsampled(site):
            raise ValueError(
                f"The latent site {name!r} is in a plate that subsamples, so no draw holds all of "
                "it. Move it out of that plate, or use Pyro's own SVI and Predictive."
            )


@torch.no_grad()
def _check_guide(plan: Plan, batch: Arguments) -> None:
    with torch.enable_grad():  # The first call may create the guide's parameters.
        guided = Run.of(plan.guide, batch).sites
    if missing := [name for name in Run.at_start(plan.model, batch).latents if name not in guided]:
        raise ValueError(
            f"The guide does not sample {missing}, which would then ignore the data. "
            "Build the guide from this model."
        )


@torch.no_grad()
def _non_finite_error(plan: Plan, batch: Arguments, step: int) -> FloatingPointError:
    sites = Run.of(_guided(plan), batch).where(lambda s: is_latent(s) or is_likelihood(s))
    names = [name for name, site in sites.items() if not log_density(site).isfinite()]
    where = f" at the site {names[0]!r}" if names else ""
    return FloatingPointError(
        f"The loss is not finite{where} at step {step}. Standardise the data, check that it is in "
        "the likelihood's support, or pass optim= with a lower learning rate."
    )
