"""``run_svi``."""

import dataclasses
import itertools
import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from pyro.infer import Trace_ELBO
from pyro.optim import PyroOptim
from torch import Tensor, nn
from tqdm.auto import tqdm

from ..._checks import check_count, check_positive
from ..._pyro_compat import private_param_store
from ..._random import seeded
from ..arguments import Arguments, Key, Model
from ..parameters import FittedGuide, KeepOwnValues, leaf_of, restored, whole_value
from ..posterior import Posterior
from ..record import TRACKED_ROWS, make_record
from ..sites import Run, Site, hidden_sites, is_subsampled
from .choice import Plan, choose_plan, default_steps, plan_for_guide
from .conditional import ConditionalLaplace
from .minibatch import Batches
from .training import guided, train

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
            batches.check_missing_values(model)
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
        with restored(map(leaf_of, run.params.values())):
            _check_guide(plan, example)
            losses = train(plan, stream, elbo, beta, optim, disable_progbar)
            if isinstance(plan.guide, ConditionalLaplace):
                plan.guide.finish()
            with torch.no_grad():
                own, used = Run.of(plan.guide, example).params, Run.of(guided(plan), example).params
            params = {name: whole_value(site) for name, site in used.items()}
            trained = _standalone_guide(plan, own, params)
            if not isinstance(plan.guide, nn.Module):
                params |= {name: whole_value(site) for name, site in own.items()}
            samples = _draw(plan, example, num_samples, disable_progbar)
        method = f"SVI with {plan.description}"
        record = make_record(
            model, data, shown, run, samples, num_samples, params, method, disable_progbar, row_args
        )
    return Posterior(model, dataclasses.replace(record, losses=losses), data, trained)


@torch.no_grad()
def _draw(plan: Plan, example: Arguments, count: int, disable_progbar: bool) -> dict[str, Tensor]:
    names = list(Run.at_start(plan.model, example).latents)
    draws = []
    for _ in tqdm(range(count), "Drawing", disable=disable_progbar, leave=False, delay=1):
        sites = Run.of(plan.guide, example).sites
        draws.append({name: sites[name]["value"] for name in names})
    samples = {name: torch.stack([draw[name] for draw in draws]).detach() for name in names}
    return samples | {name: torch.empty(count, 0) for name in hidden_sites(plan.frozen)}


def _standalone_guide(plan: Plan, own: Mapping[str, Site], params: dict[str, Tensor]) -> Any:
    """A guide that still works once the private store is gone and the model is as it was."""
    guide = plan.guide
    if plan.frozen or isinstance(guide, ConditionalLaplace) or not isinstance(guide, nn.Module):
        params = params | {name: whole_value(site) for name, site in own.items()}
        return FittedGuide(guide, params, hidden_sites(plan.frozen), plan.description)
    guide.register_forward_pre_hook(KeepOwnValues({k: leaf_of(site) for k, site in own.items()}))
    return guide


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
        sampled = Run.of(plan.guide, batch).sites
    if missing := [name for name in Run.at_start(plan.model, batch).latents if name not in sampled]:
        raise ValueError(
            f"The guide does not sample {missing}, which would then ignore the data. "
            "Build the guide from this model."
        )
