"""What ``run_svi`` does when nested inference cannot give a model's posterior: NUTS, if it can."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace

import scipy
import torch
from pyro.ops.stats import effective_sample_size, split_gelman_rubin
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ..._util.random import reseed
from ...network.chosen import Chosen
from ...nn.events import Layer
from ...nn.tags import is_weight
from ...program.arguments import Model
from ...program.identity import fit_seed
from ...program.parameters import OneOfTheDraws, ReplayParams
from ...program.sites import Site, is_likelihood
from .. import budget
from ..keeping import kept
from ..mcmc import running
from ..mcmc.fit import NutsDraws, NutsFit
from ..mcmc.sampler import NUTS
from ..mcmc.starts import started
from ..mcmc.store import Store
from ..nested.bases import TooRough
from ..nested.checks import TOO_ROUGH, too_rough
from ..posterior import Posterior, fit_of
from .notes import Notes
from .options import Options
from .plan import about_frozen, data_poor, hidden_sites, with_frozen
from .problem import Problem
from .result import with_validation

logger = logging.getLogger("pyro_gpprior")

_CHAINS, _WARMUP, _FEWEST_DRAWS, _GROWTH = 4, 250, 300, 4
_HIGHEST_R_HAT, _LOWEST_ESS, _WANTED_ESS = 1.05, 100, 300
_MOST_DIVERGENT, _ROUNDING = 0.02, 1e-6
# The gradients that a draw is taken to need, and the anchors of a layer with no basis yet.
_STEPS_A_DRAW, _USUAL_ANCHORS, _MOST_ANCHORS = 50, 128, 2000
_DRAWS_OF_FUNCTIONS = 400
_OTHER_METHODS = (
    "Use run_nuts with longer chains or on fewer rows, or pass a guide such as AutoRealNVP(model) "
    "to accept its approximation."
)
_FEWER_ANCHORS = (
    "Take a smoother kernel, or fit fewer rows, outputs or groups at a time. Write rough layers "
    "that are added as one, with a sum of kernels. Do any work across rows, such as standardising, "
    "outside the model."
)


class NoSoundMethod(RuntimeError):
    """``posterior`` is the rough one."""

    def __init__(self, cause: str, posterior: Posterior, remedy: str = _OTHER_METHODS) -> None:
        super().__init__(
            f"run_svi cannot vouch for any posterior of this model: {cause}. {remedy} A rough "
            "posterior is kept as this error's .posterior."
        )
        self.posterior = posterior

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return RuntimeError, (str(self),)


def is_affordable(problem: Problem, bases: Mapping[str, Chosen] | None = None) -> bool:
    """Whether NUTS is, on the ``bases`` that a rough fit has found it to need."""
    steps = _STEPS_A_DRAW * _CHAINS * (_WARMUP + _FEWEST_DRAWS)
    return steps * _work_of_a_step(problem, bases or {}) <= budget.MENDING


def mended(
    problem: Problem,
    options: Options,
    reason: str,
    rough: Callable[[], Posterior],
    bases: Mapping[str, Chosen],
    notes: Notes | None,
) -> Posterior:
    """``rough`` gives the best approximation, from which NUTS takes any point parameters."""
    if reason.endswith(TOO_ROUGH):  # NUTS has room for still fewer.
        raise NoSoundMethod(reason, rough(), _FEWER_ANCHORS)
    because = f"nested inference is unsound because {reason}"
    logger.info("run_svi goes on with NUTS: %s.", because)
    step = _work_of_a_step(problem, bases)
    draws = max(-(-options.num_samples // _CHAINS), _FEWEST_DRAWS)
    if not is_affordable(problem, bases):
        raise NoSoundMethod(f"{because}, and it is too large for NUTS", rough())
    params = fit_of(rough()).params if problem.program.run.params else {}
    params = {name: params[name] for name in problem.program.run.params}
    model = _tempered(
        ReplayParams(params)(problem.model) if params else problem.model, options.beta
    )
    program = started(model, problem.rows.sample(problem.rows.total))
    poor = [
        name for name in data_poor(program.summary) if not program.run.layers.used[name].is_auto
    ]
    program, frozen = with_frozen(program, poor)
    store = None
    if options.file:
        notes = notes or Notes(problem, options, problem.feed())
        store = Store(notes.values, notes.keep, options.file.every)
    reseed(problem.rows.ranks.gather(fit_seed(options.seed, program))[0])
    running_options = running.Options(_CHAINS, True, True, options.quiet, store)
    fit = NutsFit(
        problem.model, program, params, NUTS(draws, _WARMUP), running_options, hidden_sites(frozen)
    )
    try:
        if isinstance(first := fit.draws(), Posterior):
            return first
    except TooRough as error:
        cause = f"{because}, and under NUTS {too_rough(error.args[0])}"
        raise NoSoundMethod(cause, rough()) from None

    found = first

    def finish() -> Posterior:
        nonlocal found
        fault, is_ample = _diagnosed(found)
        while not is_ample and found.sampled and found.is_whole:
            sampler = found.fit.sampler
            steps = float(found.sampled.statistics["n_steps"].sum()) * _GROWTH
            if 1.5 * steps * step > budget.MENDING or sampler.num_samples > draws * _GROWTH:
                break
            is_rugged = _divergent_share(found) > _MOST_DIVERGENT / 4
            accepted = (
                (2 + sampler.target_accept_prob) / 3 if is_rugged else sampler.target_accept_prob
            )
            longer = found.again(
                NUTS(_GROWTH * sampler.num_samples, 2 * sampler.warmup_steps, accepted)
            )
            if longer.count < found.count:  # It was interrupted.
                raise KeyboardInterrupt
            found, (fault, is_ample) = longer, _diagnosed(longer)
        posterior = found.posterior(options.num_samples)
        record = fit_of(posterior)
        record = replace(record, method=f"{record.method}{about_frozen(frozen)}, since {because}")
        record = with_validation(problem, options, found.recorder, record)
        posterior = Posterior(problem.model, record, program.data, OneOfTheDraws(record.samples))
        if fault and found.is_whole:
            raise NoSoundMethod(f"{because}, and under NUTS {fault}", posterior)
        return posterior

    return kept(finish, lambda: found.fallbacks[0](), *first.fallbacks)


def _work_of_a_step(problem: Problem, bases: Mapping[str, Chosen]) -> float:
    summary, layers = problem.program.summary, problem.program.run.layers

    def of_a_row(layer: Layer) -> float:
        if not layer.is_auto:
            return sum(layer.network.widths) * budget.KERNEL_ENTRY / 3
        states = bases[layer.name].states if layer.name in bases else []
        # NUTS has no neighbours, and learns no layer.
        sizes = (
            s["anchors"].shape[-2] if s.keys() == {"anchors"} else _MOST_ANCHORS for s in states
        )
        width = sum(sizes) or _USUAL_ANCHORS
        return width * max(budget.KERNEL_ENTRY / 3, width / 4)

    calls = sum(
        event.coverage.x[..., 0].numel() * of_a_row(event.layer)
        for events in (layers.evaluated, layers.marginalised)
        for event in events
    )
    # The handlers' share of a step is that of some thousand rows.
    return problem.repeats * (budget.NODE * summary.num_observations + calls) + 1e6


@torch.no_grad()
def _diagnosed(draws: NutsDraws) -> tuple[str | None, bool]:
    """What is wrong with the chains, if anything, and whether they are long enough."""
    if draws.sampled is None or not draws.is_whole:
        return None, True
    sites = draws.recorder.program.run.sites
    values = {name: value for name, value in draws.samples.items() if not is_weight(sites[name])}
    values |= draws.tracked(_DRAWS_OF_FUNCTIONS * len(draws.sampled.chains) // 2)
    r_hats, sizes = zip(
        *(_convergence(v, len(draws.sampled.chains)) for v in values.values()), strict=True
    )
    (r_hat, name), size = max(zip(r_hats, values, strict=True)), min(sizes)
    fault = None
    if r_hat > _HIGHEST_R_HAT:
        fault = f"the chains disagree on {name!r} (R-hat {r_hat:.2f})"
    elif size < _LOWEST_ESS:
        fault = f"the effective sample size is only {size:.0f}"
    elif (share := _divergent_share(draws)) > _MOST_DIVERGENT:
        fault = f"{share:.0%} of the draws diverged"
    return fault, fault is None and size >= _WANTED_ESS


def _convergence(draws: Tensor, chains: int) -> tuple[float, float]:
    """The worst R-hat and effective size of a site's ranks (Vehtari and others 2021)."""
    flat = draws.reshape(len(draws), -1).cpu().double()
    flat = flat[:, flat.std(0) > _ROUNDING * flat.abs().mean(0)]
    if not flat.numel():
        return 1.0, torch.inf
    ranks = torch.special.ndtri(
        (torch.from_numpy(scipy.stats.rankdata(flat, axis=0)) - 0.5) / len(flat)
    )
    ranks = ranks.view(chains, -1, flat.shape[1])
    sizes = effective_sample_size(ranks)
    return float(split_gelman_rubin(ranks).max()), float(sizes.where(sizes > 0, torch.inf).min())


def _divergent_share(draws: NutsDraws) -> float:
    return float(draws.sampled.statistics["diverging"].double().mean()) if draws.sampled else 0.0


def _tempered(model: Model, beta: float) -> Model:
    return model if beta == 1 else _TemperLikelihood(beta)(model)


class _TemperLikelihood(Messenger):
    def __init__(self, beta: float) -> None:
        super().__init__()
        self.beta = beta

    def _pyro_sample(self, msg: Site) -> None:
        if is_likelihood(msg):
            msg["scale"] = msg["scale"] / self.beta
