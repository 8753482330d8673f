"""Whether a layer's width limits a finished fit, by two comparisons with the wide limit.

Each row's Gaussian pseudo-likelihood is a noisy value of the function. By their marginal likelihood
(Rasmussen and Williams 2006, section 5.4), the wide limit should explain those values no better
than a frozen layer's features do, and find nothing in any layer's residuals.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._util.pyro_compat import validation
from .._util.random import seeded
from ..gaussian.solver import Marginals, PseudoLikelihood
from ..io.posterior import Fit
from ..latent import rules
from ..latent.joint import Unsuited
from ..latent.kernels import wide_kernel
from ..latent.model import LatentModel, Point
from ..latent.structure import X
from ..latent.terms import Terms
from ..program.arguments import Arguments, Model
from ..program.replay import Replay
from .update.fitted import Fitted, fitted_weights, inputs_read, reads_one_input, thetas_of

logger = logging.getLogger("pyro_gpprior")

_DRAWS, _MOST_ROWS = 4, 600
# In nats: the least gain that counts, for each row and in all.
_LEAST_GAIN_A_ROW, _LEAST_GAIN = 0.05, 10.0
# A narrow layer drives a learned lengthscale long, and leaves what is finer to the noise.
_SHORTER = 4.0


class _Rows(NamedTuple):
    """``(rows, channels)``: the residuals of the first draw and of all, and their precision."""

    first: Tensor
    mean: Tensor
    precision: Tensor


def too_narrow(model: Model, fit: Fit, data: Arguments, *, is_settled: bool) -> dict[str, str]:
    """A warning for each such layer. Unless the fit ``is_settled``, residuals prove nothing."""
    found = {}
    try:
        with seeded(0), validation(False), torch.no_grad():
            for name, gain, rows in _gains(model, fit, data, is_settled):
                if gain > max(_LEAST_GAIN, _LEAST_GAIN_A_ROW * rows):
                    found[name] = _message(name, name in fit.bases, gain / rows)
    except (KeyboardInterrupt, Unsuited):
        pass
    except Exception:  # The fit is worth more than its check.
        logger.exception("The layers' widths could not be checked.")
    return found


def _message(name: str, is_auto: bool, gain: float) -> str:
    cause = (
        f"The width of {name!r} limits this fit: an infinitely wide layer explains the rows better "
        f"by {gain:.2g} nats each, so the means are too smooth and the intervals unreliable. "
    )
    if not is_auto:
        return cause + 'Give the layer the width "auto", or a larger one.'
    return cause + (
        '"auto" had to fix its basis before this method began. Use run_svi with its own guide and '
        "optimiser, or fewer rows."
    )


def _gains(
    users: Model, fit: Fit, data: Arguments, is_settled: bool
) -> Iterator[tuple[str, float, int]]:
    """For each layer with fixed inputs, what the wide limit gains in nats, and on how many rows."""
    draws = torch.arange(_DRAWS) * fit.num_draws // _DRAWS
    samples = {name: value[draws] for name, value in fit.samples.items()}
    fitted = Fitted(replace(Replay.of(users, fit), samples=samples), data)
    if not fit.fingerprints or fitted.example.latents.keys() - samples.keys():
        return
    model = LatentModel.find(fitted.program, with_effects=False)
    terms = Terms(model, {k: v for k, v in fitted.networks.items() if k in model.joint.layers})
    if not terms.pattern.parts:
        return
    thetas = thetas_of(model.joint.latents.templates, samples, _DRAWS)
    every, point = model.at(thetas), model.at(thetas[:1])
    weights = point.offset.new_zeros(_DRAWS, terms.size)
    for places, values in fitted_weights(terms, samples):
        weights[:, places] = values.to(weights)
    pairs = zip(thetas.split(1), weights.split(1), strict=True)  # One draw's features at a time.
    predictors = torch.cat([terms.design(model.at(theta)).predictors(own) for theta, own in pairs])
    rows = _pseudo_observations(model, every, predictors)
    for name, event in {call.layer: call.event for call in reversed(model.calls)}.items():
        sources = [source for source, call in enumerate(model.calls) if call.event is event]
        is_fixed = (every.inputs[sources[0]][X] == point.inputs[sources[0]][X]).all()
        if is_fixed and all(reads_one_input(model, source) for source in sources):
            own = terms.own(weights[:1], name)
            yield name, *_gain(terms, sources, point, own, rows, is_settled)


def _pseudo_observations(model: LatentModel, point: Point, predictors: Tensor) -> _Rows:
    """From the likelihood's slope and curvature at each draw's predictors."""
    zero = PseudoLikelihood(torch.diag_embed(0 * predictors), 0 * predictors)
    near, order = Marginals(predictors, zero.precision), rules.orders(model)[0]
    pseudo = rules.natural_gradient(model, point, zero, near, order).pseudo
    slopes = pseudo.gradient(predictors).nan_to_num(0, 0, 0)
    curvature = pseudo.precision.diagonal(dim1=-2, dim2=-1).nan_to_num(0, 0, 0).quantile(0.5, 0)
    # A likelihood with a kink has no curvature, but the slopes' variance says the same.
    usual, variance = curvature.mean(0), slopes[0].square().mean(0)
    precision = curvature.maximum(usual.where(usual > 1e-8 * variance, variance) / 4)
    return _Rows(slopes[0] / precision, slopes.mean(0) / precision, precision)


def _gain(
    terms: Terms, sources: list[int], point: Point, weights: Tensor, rows: _Rows, is_settled: bool
) -> tuple[float, int]:
    """For the ``sources`` that are one call of a layer, in the first channel that reads it."""
    model, layer = terms.model, terms.model.calls[sources[0]].event.layer
    own = Terms(model, terms.networks, only=sources)
    if not own.pattern.parts:
        return 0.0, 0
    part, reads = own.pattern.parts[0], [inputs_read(model, s).amax(1) for s in sources]
    channel, channels, levels = part.channel, model.shape[1], part.rows.index
    is_read = (torch.stack(reads) >= 0).any(0) & (rows.precision[:, channel] > 0)
    is_read &= (levels == 0) | (not model.has_own_kernels(sources[0]))
    kept = (kept := torch.randperm(len(levels)).to(levels))[is_read[kept]]
    ranks = torch.randperm(part.rows.count).to(kept)[levels[kept]]
    if len(kept := kept[ranks.argsort(stable=True)][:_MOST_ROWS]) <= _LEAST_GAIN:  # Whole groups.
        return 0.0, 0
    (first, residuals, precision), gains = (one[kept, channel] for one in rows), [0.0]

    def covariance(of: Terms) -> Tensor:
        features = of.design(point).dense(kept)[0, channel::channels]
        return features @ features.T

    def wide(at: Point) -> Tensor:
        total = precision.new_zeros(())
        for source, read in zip(sources, reads, strict=True):
            (x, setting, _), blocks = model.setting(at, source), model.calls[source].blocks
            kernel = wide_kernel(layer.network, blocks, x[..., read[kept], :], setting)
            factors = covariance(Terms(model, {layer.name: None}, only=[source]))
            total = total + factors * kernel.reshape(-1, *factors.shape)[0]
        return total

    limits = [wide(point)]
    if layer.is_frozen:
        values = first + own.design(point).times(weights[..., None])[0, kept, channel, 0]
        frozen, limit = (_log_evidence(k, values, precision) for k in (covariance(own), limits[0]))
        gains.append(float(limit - frozen))
    if is_settled:
        if layer.learns_inputs:
            factors = layer.network.architecture.factors
            names = {f.roles["lengthscale"].name for f in factors if "lengthscale" in f.roles}
            inputs = [
                {k: v / _SHORTER if k in names else v for k, v in one.items()}
                for one in point.inputs
            ]
            limits.append(wide(replace(point, inputs=inputs)))
        residuals = residuals - residuals @ precision / precision.sum()
        shares = torch.cat([torch.zeros(1), torch.logspace(-6, 0, 19)])
        by_share = (_log_evidence(one, residuals, precision, shares) for one in limits)
        gains += [float(evidence.max() - evidence[0]) for evidence in by_share]
    return max(gains), len(kept)


def _log_evidence(kernel: Tensor, values: Tensor, precision: Tensor, shares: Any = 1.0) -> Tensor:
    """For each share of the kernel, the best log density of ``values`` over sizes of the noise."""
    root = precision.sqrt()
    spectrum, axes = torch.linalg.eigh(root[:, None] * kernel * root)
    white = (root * values) @ axes
    # The model's noise may be too small. Were it allowed to be too large, the tiny residuals of
    # well separated classes would count as a pattern.
    noises = torch.logspace(0, 6, 139).to(root)[:, None, None]
    variances = torch.as_tensor(shares).to(root)[..., None] * spectrum.clamp_min(0) + noises
    return -(white.square() / variances + variances.log()).sum(-1).amin(0) / 2
