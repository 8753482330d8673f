"""``run_svi``."""

import logging
import secrets
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Literal

import torch
from pyro.optim import PyroOptim
from pyro.poutine.guide import GuideMessenger
from torch import Tensor

from ..._util import pyro_compat
from ..._util.checks import check_count, check_positive
from ..._util.pyro_compat import private_param_store
from ..._util.random import seeded
from ...io import container
from ...io.checkpoint import guide_label, guide_of
from ...io.container import PathLike
from ...nn.auto import WithBases
from ...program.arguments import Arguments, Key, Model
from ...program.parameters import CollectLeaves, leaf_of, restored
from ...program.scales import warn_if_off_scale
from ...program.sites import Run, is_subsampled
from ...program.summary import Program
from ..auto.api import bases_for_guide, fit_in_wide_limit, has_auto_layer
from ..auto.fit import Options
from ..auto.problem import MOST_EXACT_ROWS, Problem
from ..auto.rows import Rows
from ..posterior import Posterior
from ..record import Recorder
from .batches import LoaderBatches
from .feed import Feed, read_rows
from .objective import Objective
from .optimisers import FusedAdam, UsersOptimiser
from .plan import Plan
from .policy import Request
from .ranks import Ranks
from .result import Result
from .resume import Checkpoint
from .schedule import Schedule
from .training import NotFinite, Trainer

logger = logging.getLogger("pyro_gpprior")


@torch.inference_mode(False)
def run_svi(
    model: Model,
    *args: Any,
    guide: Any = None,
    num_steps: int | None = None,
    batch_size: int | Literal["auto"] | None = None,
    row_args: Sequence[Key] | None = None,
    num_particles: int = 1,
    beta: float = 1.0,
    anneal_steps: int = 0,
    optim: PyroOptim | None = None,
    validation: Sequence[Any] | Mapping[Key, Any] | None = None,
    patience: int = 8,
    checkpoint: PathLike | None = None,
    checkpoint_every: int = 500,
    distributed: bool | None = None,
    num_samples: int = 1000,
    model_kwargs: Mapping[str, Any] | None = None,
    seed: int | None = 0,
    disable_progbar: bool = False,
) -> Posterior:
    r"""Fit ``model(*args)`` by stochastic variational inference.

    It maximises :math:`E_q[\log p(y \mid z)] - \beta\, \mathrm{KL}(q(z) \| p(z))`, and each of the
    result's ``samples`` is ``(num_samples, ...)``, drawn from :math:`q`.

    The global parameter store and the model's own parameters are left as they were: the optimised
    values are in ``posterior.params``. With no latents, this maximises the likelihood. An
    interrupt returns the posterior so far.

    Args:
        *args: The model's arguments. A memory map is read in place. A ``DataLoader`` as the first
            stands for the arguments that its batches hold.
        guide: Trained in place. With ``None``, one is chosen for the amount of data, and
            ``posterior.method`` says which.
        num_steps: By default, from 600 to 12,000, by the guide, the number of rows and how soon
            the fit settles.
        batch_size: The rows in each step. The model's row plate takes ``len(x)`` as its size, and
            its observed and factor sites are rescaled to all the rows. ``"auto"`` takes
            minibatches where they pay and the rows are independent, as ``None`` does for a model
            with a layer of width ``"auto"``.
        row_args: The positions or keywords of the arguments to slice. By default, the tensors as
            long as the first.
        num_particles: The draws behind each gradient.
        beta: The weight of the KL term of the ELBO. Below one, the data counts for more.
        anneal_steps: The steps over which that weight first rises from zero to ``beta``.
        optim: A Pyro optimiser or scheduler. By default, Adam with a cosine decay to zero.
        validation: Held-out values for the model's first arguments, as ``(x, y)``, or a mapping
            from positions and keywords. They are scored 40 times in a fit, which returns its best.
        patience: The fit stops early after this many scores without a new best.
        checkpoint: A file to save the fit's state to, and to resume from if it exists.
        checkpoint_every: The steps between saves.
        distributed: Whether each rank of ``torch.distributed`` holds its own shard of the rows.
            By default, it does if a process group is running.
        num_samples: The draws from the fitted guide that the posterior keeps.
        model_kwargs: Keyword arguments for the model.
        seed: Seeds the fit. ``None`` takes a fresh one, or the checkpoint's.
        disable_progbar: Hides the progress bars.

    Raises:
        FloatingPointError: The loss or a gradient is not finite. The message names the site, and
            the error's ``posterior`` is that of the last good step.
    """
    num_steps = None if num_steps is None else check_count(num_steps, "num_steps")
    picks_batches = isinstance(batch_size, str) and batch_size == "auto"
    size = None if picks_batches or batch_size is None else check_count(batch_size, "batch_size")
    settings: dict[str, Any] = {
        "num_steps": num_steps,
        "batch_size": size,
        "num_particles": check_count(num_particles, "num_particles"),
        "beta": (beta := check_positive(beta, "beta", or_zero=True)),
        "anneal_steps": check_count(anneal_steps, "anneal_steps", minimum=0),
        "validation": None,
        "patience": check_count(patience, "patience"),
    }
    num_samples = check_count(num_samples, "num_samples")
    check_count(checkpoint_every, "checkpoint_every")
    if optim is not None and not isinstance(optim, PyroOptim):
        raise TypeError(f"optim must come from pyro.optim, as Adam({{'lr': 0.01}}); got {optim!r}.")
    if guide is not None and (not callable(guide) or isinstance(guide, type)):
        raise TypeError(f"guide must be a guide instance, such as AutoRealNVP(model); got {guide}.")
    ranks = Ranks.join(distributed)
    file = None if checkpoint is None else Checkpoint(checkpoint, checkpoint_every, ranks)
    if seed is None:
        seed = file.saved.settings.seed if file and file.saved else secrets.randbits(32)
    seed = ranks.gather(check_count(seed, "seed", minimum=0))[0]

    with seeded(seed), private_param_store(), pyro_compat.validation(), torch.enable_grad():
        quiet, bases = disable_progbar or ranks.index > 0, {}
        with seeded(seed, stream=1):  # The ranks draw unequally here, and must not later.
            data, batches = read_rows(args, model_kwargs, size, row_args, ranks)
            if is_auto := has_auto_layer(model, data, size or MOST_EXACT_ROWS):
                whole = batches.whole() if isinstance(batches, LoaderBatches) else data
        if is_auto:
            problem = Problem.of(model, Rows.of(whole, row_args, ranks, seed))
            if guide is None and optim is None and not anneal_steps:
                held_out = _held_out(validation, whole, problem.rows.keys, settings, ranks)
                options = num_steps, size, num_samples, held_out, file, settings | {"seed": seed}
                if found := fit_in_wide_limit(problem, beta, Options(*options, seed, quiet)):
                    return found
            bases = bases_for_guide(problem, guide, size or min(problem.rows.total, 4096) or 1)
        fitted = WithBases(model, bases) if bases else model
        with seeded(seed, stream=1):
            if (
                (picks_batches or is_auto)
                and size is None
                and not isinstance(batches, LoaderBatches)
            ):
                feed = Feed.as_pays(fitted, data, row_args, ranks)
            elif row_args is not None and batches is None:
                raise ValueError("row_args names what batch_size slices. Pass batch_size too.")
            else:
                feed = Feed.of(fitted, data, batches, ranks)
        program = Program.start(feed.model, feed.example)
        _check_latents(run := program.run)
        warn_if_off_scale(program, feed.share_per_step)
        with restored(own := [leaf_of(site) for site in run.params.values()]):
            ranks.agree_on(own)
            if isinstance(guide, GuideMessenger) and (feed.is_split or beta != 1 or anneal_steps):
                raise ValueError(
                    f"{type(guide).__name__} runs the model itself, so batches, shards and beta "
                    "cannot rescale it. Use a plain guide, such as AutoNormal or AutoRealNVP."
                )
            resumed = guide_of(file.saved) if file and file.saved else None
            request = Request(guide, beta, num_steps, feed.rows_per_step, feed.is_split, resumed)
            strategy = (plan := Plan.of(program, request)).strategy
            if guide is None:
                logger.info("run_svi chose %s.", plan.description)
            if anneal_steps >= strategy.num_steps:
                raise ValueError(
                    f"anneal_steps must be below the fit's {strategy.num_steps} steps, or the KL "
                    "term never reaches its weight. Lower it, or raise num_steps."
                )
            leaves = _leaves(plan)
            ranks.agree_on(list(leaves.values()))
            recorder = Recorder(
                model, program, feed.data or feed.shown, feed.shown, row_args, bases
            )
            keys = feed.batches.keys if feed.batches else None
            held_out = _held_out(validation, feed.example, keys, settings, ranks)
            objective = Objective(plan, num_particles, beta, anneal_steps)
            result, validate = Result(recorder, feed, objective, seed, held_out), None
            if held_out is not None:
                validate = partial(result.held_out_loss, held_out)
                if anneal_steps:
                    validate()  # Annealing delays the first score, but should not delay an error.
            slow = strategy.slow_parameters()
            optimiser = UsersOptimiser(optim) if optim else FusedAdam(strategy.learning_rate, slow)
            schedule = Schedule(strategy.num_steps, may_extend=num_steps is None and optim is None)
            trainer = Trainer(
                objective, feed, leaves, optimiser, schedule, seed, validate, patience
            )
            if file is not None:
                label = guide_label(strategy.key, [*dict.fromkeys(a.own_name for a in plan.frozen)])
                settings |= {"seed": seed, "guide": label, "optim": optimiser.name}
                _resume(trainer, file, settings, run)
            return _fit(trainer, file, result, num_samples, quiet)


def _fit(
    trainer: Trainer, file: Checkpoint | None, result: Result, num_samples: int, quiet: bool
) -> Posterior:
    def posterior() -> Posterior:
        return result.posterior(num_samples, quiet, trainer)

    try:
        trainer.run(file, quiet)
    except NotFinite as error:
        error.posterior = posterior() if trainer.losses else None
        raise
    return posterior()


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
    return found.leaves


def _resume(trainer: Trainer, file: Checkpoint, settings: dict[str, Any], run: Run) -> None:
    if (state := file.open(settings, trainer.feed, run)) is None:
        return
    saved = state.current.parameters
    forms = [{k: (v.shape, v.dtype) for k, v in one.items()} for one in (saved, trainer.leaves)]
    if forms[0] != forms[1]:
        raise file.mismatch("a guide of another size or dtype")
    with container.interpreting(file.path, "checkpoint"):
        trainer.load(state)
    logger.info("run_svi resumes from step %d of %s.", trainer.step, file.path)


def _held_out(
    validation: Any,
    example: Arguments,
    keys: list[Key] | None,
    settings: dict[str, Any],
    ranks: Ranks,
) -> Arguments | None:
    """It also records them in the ``settings`` of a checkpoint."""
    if validation is None:
        return None
    if not isinstance(validation, Mapping | tuple | list):
        raise TypeError(
            f"validation must be the model's arguments, as (x, y); got {type(validation).__name__}."
        )
    given = validation if isinstance(validation, Mapping) else dict(enumerate(validation))
    rows = keys or example.row_keys(None)
    if missing := [key for key in rows if key not in given]:
        raise ValueError(f"validation has no held-out rows for the model's arguments {missing}.")
    held_out = example.replace(given)
    settings["validation"] = sorted(set(ranks.gather(held_out.digest())))
    return held_out


def _check_latents(run: Run) -> None:
    for name, site in run.latents.items():
        if is_subsampled(site):
            raise ValueError(
                f"The latent site {name!r} is in a plate that subsamples, so no draw holds all of "
                "it. Move it out of that plate, or use Pyro's own SVI and Predictive."
            )
