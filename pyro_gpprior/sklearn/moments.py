"""The mean and variance of each row's target, without the cost of running the whole model."""

import copy
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

import pyro
import torch
from torch import Tensor

from .._util.pyro_compat import validation
from ..infer.function import PosteriorFunction
from ..infer.posterior import Posterior, fit_of, pointwise_function
from .models import TableModel

# Not in an estimator, which a prediction must not change, and which must pickle.
_FUNCTIONS = WeakKeyDictionary[Posterior, dict[tuple[str, bool], PosteriorFunction]]()


def moments(
    model: TableModel, posterior: Posterior, x: Tensor, *, with_variance: bool
) -> tuple[Tensor, Tensor]:
    """Over the fit's draws, with no fresh noise. A variance that is not asked for is zero."""
    fit, functions = fit_of(posterior), _FUNCTIONS.setdefault(posterior, {})
    averaged = model.is_linear and not with_variance
    draws = {k: v for k, v in fit.samples.items() if k not in fit.weight_sites}
    for name in fit.fingerprints:
        if (name, averaged) not in functions:
            functions[name, averaged] = pointwise_function(posterior, name, averaged=averaged)
        draws[name] = functions[name, averaged](x)
    if averaged:
        draws = {name: value.double().mean(0, keepdim=True) for name, value in draws.items()}

    def of_a_draw(draw: Mapping[str, Tensor]) -> list[Any]:
        given = copy.copy(model)
        vars(given).update({name: lambda _, own=draw[name]: own for name in fit.fingerprints})
        sites = pyro.poutine.trace(pyro.condition(given.rows, dict(draw))).get_trace(x).nodes
        return [sites[name]["value"] for name in ("mean", "variance")[: 1 + with_variance]]

    with pyro.poutine.block(), validation(False), torch.no_grad():
        means, *within = torch.vmap(of_a_draw)(draws)
    mean = means.mean(0)
    if not within:
        return mean, torch.zeros_like(mean)
    return mean, (means - mean).square_().sum(0) / max(len(means) - 1, 1) + within[0].mean(0)
