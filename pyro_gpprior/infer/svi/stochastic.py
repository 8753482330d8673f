"""A fit by stochastic gradients on a guide: the plan, its training and its result."""

import logging
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from pyro.poutine.guide import GuideMessenger
from torch import Tensor

from ..._util.warnings import PosteriorWarning, warn
from ...io import container
from ...io.checkpoint import guide_label
from ...network.chosen import Chosen
from ...program.arguments import Model
from ...program.parameters import CollectLeaves, give_own_memory, leaf_of, restored
from ...program.scales import warn_if_off_scale
from ...program.sites import Run
from ...program.summary import Program
from ..data.feed import Feed
from ..data.rows import Rows
from ..posterior import Posterior
from ..record import Recorder
from ..training.optimisers import FusedAdam, UsersOptimiser
from ..training.resume import Checkpoint
from ..training.schedule import Schedule
from ..training.trainer import NotFinite, Trainer
from .given import ROWS_FOR_A_START, wide_start
from .objective import Objective
from .options import Options
from .plan import Plan, hidden_sites
from .realnvp import slow_rates
from .result import Result

logger = logging.getLogger("pyro_gpprior")


def fit_stochastically(
    model: Model, feed: Feed, bases: dict[str, Chosen], options: Options
) -> Posterior:
    """``model`` is the user's own, and ``bases`` are those under the feed's."""
    program = Program.start(feed.model, feed.example)
    _check_latents(run := program.run)
    warn_if_off_scale(program, feed.share_per_step)
    with restored(own := [leaf_of(site) for site in run.params.values()]):
        options.ranks.agree_on(own)
        plan = _plan(model, program, feed, options)
        plan.program.check_draws(options.num_samples)
        leaves = _leaves(plan)
        options.ranks.agree_on(list(leaves.values()))
        recorder = Recorder(
            model,
            program,
            feed.data or feed.shown,
            feed.shown,
            options.row_args,
            bases,
            hidden_sites(plan.frozen),
        )
        held_out = options.held_out(feed.example, feed.batches.keys if feed.batches else None)
        objective = Objective(plan, options.num_particles, options.beta, options.anneal_steps)
        result, validate = Result(recorder, feed, objective, options.seed, held_out), None
        if held_out is not None:
            validate = partial(result.held_out_loss, held_out)
            if options.anneal_steps:
                validate()  # Annealing delays the first score, but should not delay an error.
        optim, slow = options.optim, slow_rates(plan.slow)
        optimiser = UsersOptimiser(optim) if optim else FusedAdam(plan.learning_rate, slow)
        schedule = Schedule(plan.num_steps, may_extend=not (options.num_steps or optim))
        trainer = Trainer(
            objective, feed, leaves, optimiser, schedule, options.seed, validate, options.patience
        )
        if options.file is not None:
            label = guide_label(
                plan.key, [*dict.fromkeys(a.own_name for a in plan.frozen)], bool(bases)
            )
            _resume(trainer, options.file, options.settings(held_out, label, optimiser.name), run)
        posterior = partial(result.posterior, options.num_samples, options.quiet, trainer)
        try:
            trainer.run(options.file, options.quiet)
        except NotFinite as error:
            error.posterior = posterior() if trainer.losses else None
            raise
        except Exception as error:
            if trainer.losses:
                with suppress(Exception):
                    error.posterior = result.salvaged(options.num_samples, trainer)  # type: ignore[attr-defined]
            raise
        return posterior()


def _plan(model: Model, program: Program, feed: Feed, options: Options) -> Plan:
    guide, beta = options.guide, options.beta
    if isinstance(guide, GuideMessenger) and (feed.is_split or beta != 1 or options.anneal_steps):
        raise ValueError(
            f"{type(guide).__name__} runs the model itself, so batches, shards and beta "
            "cannot rescale it. Use a plain guide, such as AutoNormal or AutoRealNVP."
        )
    learns = any(layer.learns_inputs for layer in program.summary.layers.values())
    if guide is None and learns and feed.is_split and feed.batches is not None:
        data, keys = feed.batches.data, feed.batches.keys
        rows = Rows.of(data, keys, options.ranks, options.seed, most=ROWS_FOR_A_START)
        if (starts := wide_start(model, rows, beta)) is not None:
            program = Program.start(program.model, program.data, starts)
    plan = (
        Plan.of_ours(program, feed, beta)
        if guide is None
        else Plan.of_users(program, feed, beta, guide)
    )
    plan = replace(plan, num_steps=options.num_steps or plan.num_steps)
    for message in plan.warnings:
        warn(message, PosteriorWarning)
    if guide is None:
        logger.info("run_svi chose %s.", plan.description)
    if options.anneal_steps >= plan.num_steps:
        raise ValueError(
            f"anneal_steps must be below the fit's {plan.num_steps} steps, or the KL "
            "term never reaches its weight. Lower it, or raise num_steps."
        )
    return plan


def _leaves(plan: Plan) -> dict[str, Tensor]:
    """The parameters of the guide, which its first call creates, and of the model."""
    batch = plan.program.data
    guide, found = Run.of(plan.guide, batch), CollectLeaves()
    Run.of(found(plan.guide), batch)
    if missing := [name for name in plan.program.run.latents if name not in guide.sites]:
        raise ValueError(
            f"The guide does not sample {missing}, which would then ignore the data. "
            "Build the guide from this model."
        )
    Run.of(found(plan.guided), batch)
    give_own_memory(found.leaves.values())
    return found.leaves


def _resume(trainer: Trainer, file: Checkpoint, settings: dict[str, Any], run: Run) -> None:
    if (state := file.open(settings, trainer.feed, run)) is None:
        return
    saved = state.current.parameters
    forms = [{k: (v.shape, v.dtype) for k, v in one.items()} for one in (saved, trainer.leaves)]
    if forms[0] != forms[1]:
        raise file.mismatch("a guide of another size or dtype")
    for name, leaf in trainer.leaves.items():
        if not leaf.requires_grad and not leaf.cpu().equal(saved[name]):
            raise file.mismatch(f"another value of the frozen {name!r}")
    with container.interpreting(file.path, "checkpoint"):
        trainer.load(state)
    logger.info("run_svi resumes from step %d of %s.", trainer.step, file.path)


def _check_latents(run: Run) -> None:
    for name, site in run.latents.items():
        if run.in_subsample(site):
            raise ValueError(
                f"The latent site {name!r} is in a plate that subsamples, so no draw holds all of "
                "it. Drop subsample_size, leave the method to run_svi, or use Pyro's own SVI."
            )
