"""``run_svi``."""

import secrets
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from pyro.optim import PyroOptim

from ..._util import pyro_compat
from ..._util.checks import check_count, check_positive
from ..._util.host import own_turn
from ..._util.pyro_compat import private_param_store
from ..._util.random import seeded
from ...io.container import PathLike
from ...program.arguments import Key, Model
from ..data.ranks import Ranks
from ..posterior import Posterior, with_objective
from ..training.resume import Checkpoint
from .dispatch import fit
from .options import Options


@own_turn()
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
    r"""Fit ``model(*args)`` by an approximation that is checked, and mended if it fails.

    The layers and the model's other Gaussian latents are integrated out at a few points of the
    hyperparameters. If the model is not of that form, or the fit fails its check, NUTS takes over.
    ``posterior.method`` says which it was, and each of ``posterior.samples`` is
    ``(num_samples, ...)``.

    With a ``guide``, ``optim`` or ``anneal_steps``, it is stochastic variational inference, which
    maximises :math:`E_q[\log p(y \mid z)] - \beta\, \mathrm{KL}(q(z) \| p(z))`. So it is for
    sampled hidden weights on many rows, for a model with dropout, and for a model without layers
    on minibatches.

    The global parameter store and the model's own parameters are left as they were: the optimised
    values are in ``posterior.params``. With no latents, this maximises the likelihood. An
    interrupt returns the posterior so far.

    Args:
        *args: The model's arguments. A memory map is read in place. A ``DataLoader`` as the first
            stands for the arguments that its batches hold.
        guide: Trained in place.
        num_steps: The steps of stochastic gradients: by default from 600 to 12,000, by the guide,
            the number of rows and how soon the fit settles. It also sets the steps of a network of
            over 100 parameters, as in a deep kernel, which by default is stopped early.
        batch_size: The rows in each step. The model's row plate takes ``len(x)`` as its size, and
            its observed and factor sites are rescaled to all the rows. ``"auto"`` takes
            minibatches where they pay and the rows are independent. Where the layers are
            integrated out, only a learned hidden layer takes steps, and it needs no such option.
            Under ``optim``, each step of such a fit takes all the rows, if they are 10,000 at most.
        row_args: The positions or keywords of the arguments to slice. By default, the tensors as
            long as the first.
        num_particles: The draws behind each gradient.
        beta: The weight of the KL term of the ELBO. Below one, the data counts for more.
        anneal_steps: The steps over which that weight first rises from zero to ``beta``.
        optim: A Pyro optimiser or scheduler. By default, Adam with a cosine decay to zero.
        validation: Held-out values for the model's first arguments, as ``(x, y)``, or a mapping
            from positions and keywords. A guide's fit scores them 40 times and returns its best.
            Any other scores them once.
        patience: The fit stops early after this many scores without a new best.
        checkpoint: A file to save the fit's state to, and to resume from if it exists. It also
            keeps the chains if NUTS takes over.
        checkpoint_every: The steps between saves.
        distributed: Whether each rank of ``torch.distributed`` holds its own shard of the rows.
            By default, it does if a process group is running.
        num_samples: The draws that the posterior keeps.
        model_kwargs: Keyword arguments for the model.
        seed: Seeds the fit. ``None`` takes a fresh one, or the checkpoint's.
        disable_progbar: Hides the progress bars.

    Raises:
        FloatingPointError: The loss or a gradient is not finite. The message names the site, and
            the error's ``posterior`` is that of the last good step.
        RuntimeError: No method that it can afford is sound for this model. The error's
            ``posterior`` is a rough one.
    """
    picks_batches = isinstance(batch_size, str) and batch_size == "auto"
    checked: dict[str, Any] = {
        "num_steps": None if num_steps is None else check_count(num_steps, "num_steps"),
        "batch_size": (
            None if picks_batches or batch_size is None else check_count(batch_size, "batch_size")
        ),
        "num_particles": check_count(num_particles, "num_particles"),
        "beta": check_positive(beta, "beta", or_zero=True),
        "anneal_steps": check_count(anneal_steps, "anneal_steps", minimum=0),
        "patience": check_count(patience, "patience"),
        "num_samples": check_count(num_samples, "num_samples"),
    }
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
    given: dict[str, Any] = {
        "guide": guide,
        "optim": optim,
        "row_args": row_args,
        "validation": validation,
    }
    quiet = disable_progbar or ranks.index > 0
    options = Options(**checked, **given, file=file, ranks=ranks, seed=seed, quiet=quiet)
    with seeded(seed), private_param_store(), pyro_compat.validation(), torch.enable_grad():
        posterior = fit(model, args, model_kwargs, options, picks_batches)
    return with_objective(posterior, options.beta, is_sharded=ranks.count > 1)
