"""Where ``run_svi`` hands over a model with ``"auto"`` or grouped layers."""

import warnings
from typing import Any

import torch
from pyro.infer.autoguide import AutoGuide

from ..._util.pyro_compat import private_param_store, rewrap_model, validation, wrapped_model
from ..._util.random import seeded
from ..._util.warnings import PosteriorWarning, warn
from ...network.chosen import Chosen
from ...nn.auto import WithBases
from ...nn.events import Layer, ZeroResults
from ...nn.tags import is_weight
from ...program.arguments import Arguments, Model
from ...program.parameters import leaf_of, restored
from ...program.sites import Run
from ..posterior import Posterior
from ..svi.options import Options
from .choice import choose_bases
from .fit import AutoFit
from .problem import MOST_EXACT_ROWS, Problem

# In multiplications, for the Gram matrix that a stochastic guide forms at every step.
_WORK_OF_A_STEP = 1e9
_PROBED_ROWS = 256


def has_wide_layer(model: Model, data: Arguments, batch_size: int | None) -> bool:
    """One of width ``"auto"``, or with groups. Whatever else goes wrong, the fit will report."""
    trials, most_rows = [data], batch_size or MOST_EXACT_ROWS
    if len(data.inputs) > most_rows and data.tensors:
        trials.insert(0, data.take(data.row_keys(None), slice(min(most_rows, _PROBED_ROWS))))
    quiet = warnings.catch_warnings(action="ignore")
    with seeded(0), private_param_store(), validation(False), torch.no_grad(), quiet:
        for rows in trials:
            try:
                Run.of(model, rows, _StopAtWide())
            except _Found:
                return True
            except Exception:
                continue
            break
    return False


def fit_in_wide_limit(problem: Problem, options: Options) -> Posterior | None:
    """``None`` if the model needs a stochastic guide."""
    with restored(own := [leaf_of(site) for site in problem.program.run.params.values()]):
        problem.rows.ranks.agree_on(own)
        likelihood = problem.likelihood(options.beta)
        return None if likelihood is None else AutoFit(problem, likelihood, options).posterior()


def bases_for_guide(problem: Problem, guide: Any, batch_size: int | None) -> dict[str, Chosen]:
    """None if the guide is for the default width, as a hand-written or a trained one may be."""
    if isinstance(seen := wrapped_model(guide), WithBases):
        return dict(seen.bases)
    program, is_new = problem.program, isinstance(guide, AutoGuide) and not guide.prototype_trace
    if not any(layer.is_auto for layer in program.run.layers.used.values()):
        return {}
    if guide is not None and not is_new:
        sampled = Run.of(guide, program.data).sites
        if any(name in sampled for name in program.run.where(is_weight)):
            return {}
    rows = len(program.data.inputs)
    work = _WORK_OF_A_STEP * max(
        rows / (batch_size or (1024 if problem.is_large else rows) or 1), 1
    )
    if program.summary.is_subsampled:
        warn(
            "The model subsamples its own rows, which hides them from a layer of width 'auto'. It "
            "gets a far worse fit. Write pyro.plate(name, len(x)), and run_svi makes the batches.",
            PosteriorWarning,
        )
    bases = problem.rows.ranks.gather(choose_bases(program, work, problem.repeats))[0]
    if is_new:
        rewrap_model(guide, lambda model: WithBases(model, bases))
    return bases


class _Found(Exception):
    pass


class _StopAtWide(ZeroResults):
    def on_drawn(self, layer: Layer) -> None:
        if layer.is_auto or layer.num_groups:
            raise _Found
