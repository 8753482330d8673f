"""Which method a call of ``run_svi`` gets, and the next if that one does not suit the model."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from pyro.infer.autoguide import AutoGuide

from ..._util.pyro_compat import private_param_store, rewrap_model, validation, wrapped_model
from ..._util.random import seeded
from ..._util.warnings import PosteriorWarning
from ...io.posterior import UNFINISHED
from ...latent.joint import MOST_HYPERPARAMETERS, Stochastic, Unsuited
from ...latent.model import LatentModel
from ...network.bases import HIDDEN_SITES
from ...network.chosen import Chosen
from ...network.network import OUTPUT_SITES
from ...nn.auto import WithBases
from ...nn.events import Layer, ZeroResults
from ...nn.tags import is_weight
from ...program.arguments import Arguments, Model
from ...program.modules import SpareModules
from ...program.parameters import CollectLeaves, leaf_of, restored
from ...program.scales import warn_if_off_scale
from ...program.sites import LimitLatents, Run
from ...program.start import measured_inputs
from ...program.summary import Program
from .. import budget
from ..data.batches import Batches, LoaderBatches
from ..data.feed import Feed, read_rows
from ..data.rows import Rows
from ..keeping import kept
from ..nested.bases import choose_bases
from ..posterior import Posterior
from ..record import prepare
from .given import with_learned_layers
from .mend import is_affordable, mended
from .nested_fit import NestedFit
from .options import Options
from .plan import REMEDY_FOR_DISCRETE, data_poor, with_frozen
from .problem import Problem
from .stochastic import fit_stochastically

_PROBED_ROWS, _USUAL_BATCH = 256, 1024


def fit(
    model: Model,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    options: Options,
    picks_batches: bool,
) -> Posterior:
    """If it ``picks_batches``, stochastic gradients take minibatches where those pay."""
    with ExitStack() as undo:
        spared = SpareModules(model, undo)(model) if callable(model) else model
        return _fit(model, spared, args, kwargs, options, picks_batches)


def _fit(
    model: Model,
    spared: Model,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    options: Options,
    picks_batches: bool,
) -> Posterior:
    """The first run is of the ``spared`` model, so that none changes its modules for good."""
    size, row_args, ranks, seed = options.batch_size, options.row_args, options.ranks, options.seed
    with seeded(seed, stream=1):  # The ranks draw unequally here, and must not later.
        data, batches = read_rows(args, kwargs, size, row_args, ranks)
        are_batches_given = size is not None or isinstance(batches, LoaderBatches)
        is_batched = picks_batches or are_batches_given
        is_wide, is_nested = ranks.gather(_survey(spared, data, batches, options, is_batched))[0]
        if is_wide or is_nested:
            whole = batches.whole() if isinstance(batches, LoaderBatches) else data
    if row_args is not None and batches is None and not (picks_batches or is_wide):
        raise ValueError("row_args names what batch_size slices. Pass batch_size too.")
    problem = (
        Problem.of(model, Rows.of(whole, row_args, ranks, seed)) if is_wide or is_nested else None
    )

    def stochastically() -> Posterior:
        bases = _bases_for_guide(problem, options) if problem and is_wide else {}
        fitted = WithBases(model, bases) if bases else model
        is_small = problem and not problem.is_large and ranks.count == 1
        with seeded(seed, stream=1):
            # Only on all the rows can the guide hold a layer's exact conditional.
            if problem and is_small and options.guide is None and problem.program.summary.layers:
                feed = Feed.of(fitted, problem.program.data, None, ranks)
            elif (picks_batches or problem) and not are_batches_given:
                feed = Feed.as_pays(fitted, data, row_args, ranks)
            else:
                feed = Feed.of(fitted, data, batches, ranks)
        return fit_stochastically(model, feed, bases, options)

    if problem is None or not (is_nested and options.leaves_the_method):
        return stochastically()
    problem.program.check_draws(options.num_samples)
    at_hand: list[Callable[[], Posterior]] = []
    nested = None
    with restored(own := [leaf_of(site) for site in problem.program.run.params.values()]):
        ranks.agree_on(own)
        try:
            nested = _nested(problem, options)
            posterior = nested.posterior()
        except Stochastic:
            reason = None
        except Unsuited as error:
            # Whoever asks for minibatches has chosen stochastic gradients over no fit at all.
            is_batched |= problem.program.summary.is_subsampled
            reason = None if is_batched and not is_affordable(problem) else str(error)
        else:
            if nested.doubt is None or UNFINISHED in posterior.method:
                return posterior
            reason, at_hand = nested.doubt, [lambda: posterior]
    if reason is None:
        return stochastically()
    rough = at_hand[0] if at_hand else partial(_quietly, stochastically)
    known = (nested.bases, nested.notes) if nested else ({}, None)
    return kept(partial(mended, problem, options, reason, rough, *known), *at_hand)


def _survey(
    model: Model, data: Arguments, batches: Batches | None, options: Options, is_batched: bool
) -> tuple[bool, bool]:
    """Whether the runner chooses a layer's basis, and whether the layers can be integrated out.

    Whatever goes wrong here, the fit will report.
    """
    trials, most = [data], options.batch_size or budget.EXACT_ROWS
    if len(data.inputs) > most and data.tensors:
        trials.insert(0, data.take(data.row_keys(None), slice(min(most, _PROBED_ROWS))))
    quiet = warnings.catch_warnings(action="ignore")
    with seeded(0), private_param_store(), validation(False), torch.no_grad(), quiet:
        for rows in trials:
            with suppress(Exception):
                run = Run.of(LimitLatents()(model), rows, ZeroResults())
                summary = Program(model, rows, run).summary
                break
        else:
            return False, False
    layers = run.layers.used.values()
    is_wide = any(
        (layer.is_auto and (options.guide is None or layer.has_width)) or layer.num_groups
        for layer in layers
    )
    total = (batches.rows if batches else len(data.inputs)) * options.ranks.count
    is_poor = bool(data_poor(summary, total / (len(rows.inputs) or 1) or 1))
    # A network that asks for minibatches, in a model with no layer, is stock SVI's business.
    is_batched |= summary.is_subsampled and bool(run.params)
    is_linear = is_poor or all(layer.is_frozen for layer in layers) if layers else not is_batched
    is_ours = options.leaves_the_method or (bool(layers) and options.guide is None)
    return is_wide, is_ours and options.beta > 0 and (is_wide or is_linear)


def _nested(problem: Problem, options: Options) -> NestedFit:
    program, layers = problem.program, problem.program.run.layers.used
    program.run.check_continuous(REMEDY_FOR_DISCRETE)
    if program.run.params:
        Run.of(CollectLeaves()(program.model), program.data)  # It refuses two of one name.
    warn_if_off_scale(program, 1 / problem.repeats)
    wide = [name for name, layer in layers.items() if layer.is_auto]
    program, frozen = with_frozen(program, [name for name in layers if name not in wide])
    prepare(program)

    def is_sampled(layer: Layer, attributes: Collection[str]) -> bool:
        return any(site in program.run.latents for site in layer.site_names(attributes))

    used = program.run.layers.used
    for name, layer in used.items():
        if not (layer.is_auto or layer.is_frozen) and is_sampled(layer, HIDDEN_SITES):
            raise Unsuited(f"the hidden layer of {name!r} is sampled")
    model = LatentModel.find(program, options.beta, wide=wide)
    for name in used.keys() - model.joint.layers.keys():
        if name in wide or is_sampled(used[name], OUTPUT_SITES):
            raise Unsuited(f"{name!r} feeds a layer or a prior, or the model changes its weights")
    latents = model.joint.latents
    for name in (name for name in problem.program.row_latents if name in latents.slices):
        raise Unsuited(f"{name!r} has a value for each row, which the rows do not read linearly")
    # Each may lie on any branch of the function, which makes too many modes for a search.
    for name in (name for name, value in measured_inputs(program).items() if value.numel() > 1):
        raise Unsuited(f"{name!r} is a layer's uncertain inputs")
    if latents.size > MOST_HYPERPARAMETERS:
        raise Unsuited(f"{latents.size:,} of its latent values cannot be integrated out")
    return NestedFit(
        problem, model, options, frozen, partial(with_learned_layers, problem, options)
    )


def _bases_for_guide(problem: Problem, options: Options) -> dict[str, Chosen]:
    """None if the guide is for the default width, as a hand-written or a trained one may be."""
    if isinstance(seen := wrapped_model(guide := options.guide), WithBases):
        return dict(seen.bases)
    program, is_new = problem.program, isinstance(guide, AutoGuide) and not guide.prototype_trace
    layers = program.run.layers.used
    if not (wide := [k for k, a in layers.items() if a.is_auto and (guide is None or a.has_width)]):
        return {}
    if guide is not None and not is_new:
        sampled = Run.of(guide, program.data).sites
        if any(name in sampled for name in program.run.where(is_weight)):
            return {}
    rows = len(program.data.inputs)
    batch = options.batch_size or (_USUAL_BATCH if problem.is_large else rows) or 1
    work = budget.GUIDE_STEP * max(rows / batch, 1)
    chosen = choose_bases(program, wide, work, problem.repeats, is_for_a_guide=True)
    bases = problem.rows.ranks.gather(chosen)[0]
    if is_new:
        rewrap_model(guide, lambda model: WithBases(model, bases))
    return bases


def _quietly(function: Any) -> Any:
    """A rough fit is known to be one."""
    with warnings.catch_warnings(action="ignore", category=PosteriorWarning):
        return function()
