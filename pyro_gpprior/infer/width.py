"""Whether a layer's width limits a finished fit, by two comparisons with the wide limit.

Each row's likelihood becomes a noisy value of the function. The wide limit should then explain
those values no better than a frozen layer's features do, and find nothing in any layer's residuals.
"""

import logging
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._util.pyro_compat import validation
from .._util.random import seeded
from ..io.posterior import Fit
from ..network.architecture import Setting
from ..network.chosen import Chosen
from ..network.wide import WideKernel
from ..nn.events import LayerEvaluated, LayerListener
from ..program.arguments import Arguments, Model
from ..program.replay import Replay
from ..program.sites import is_likelihood, log_density

logger = logging.getLogger("pyro_gpprior")

_DRAWS, _MOST_ROWS = 4, 600
# In nats: the least gain that counts, for each row and in all.
_LEAST_GAIN_A_ROW, _LEAST_GAIN = 0.05, 10.0
# A narrow layer drives a learned lengthscale long, and leaves what is finer to the noise.
_SHORTER = 4.0


@dataclass(frozen=True)
class _Rows:
    """For a layer's first channel: one draw of it, the residuals, and their precision."""

    event: LayerEvaluated
    x: Tensor
    values: Tensor
    residuals: Tensor
    precision: Tensor
    # Which pairs of rows share a function.
    together: Tensor | float


def too_narrow(model: Model, fit: Fit, data: Arguments, *, is_settled: bool) -> dict[str, str]:
    """A warning for each such layer. Unless the fit ``is_settled``, residuals prove nothing."""
    found = {}
    try:
        with seeded(0), validation(False):
            for name, rows in _linearised(model, fit, data).items():
                with torch.no_grad():
                    gain = max(_frozen_gain(rows, fit), _residual_gain(rows) if is_settled else 0)
                if gain > max(_LEAST_GAIN, _LEAST_GAIN_A_ROW * len(rows.x)):
                    found[name] = _message(name, name in fit.bases, gain / len(rows.x))
    except KeyboardInterrupt:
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


class _Leaves(LayerListener):
    def on_evaluated(self, event: LayerEvaluated) -> None:
        with torch.no_grad():
            parts = event.parts
        event.parts = [part.detach().requires_grad_() for part in parts]
        super().on_evaluated(event)


@torch.enable_grad()
def _linearised(model: Model, fit: Fit, data: Arguments) -> dict[str, _Rows]:
    bases = {name: Chosen.from_tensors(own) for name, own in fit.bases.items()}
    replay = Replay(model, fit.samples, fit.params, False, fit.held, bases)
    found: dict[str, list[tuple[LayerEvaluated, Tensor]]] = {}
    for index in range(_DRAWS):
        with seeded(0):  # A model that subsamples itself must take the same rows each time.
            run = replay.run(data, index * fit.num_draws // _DRAWS, layers=_Leaves())
        total = torch.stack([log_density(s).double() for s in run.where(is_likelihood).values()])
        first = {e.layer.name: e for e in reversed(run.layers.evaluated)}
        for name, event in first.items():
            value = sum(event.parts[1:], event.parts[0])
            terms = [_first_channel(event, t) for t in (value, *_derivatives(total.sum(), event))]
            found.setdefault(name, []).append((event, torch.stack(terms)))
    result = {}
    for name, draws in found.items():
        event, (values, slope, _) = draws[0]
        _, mean_slope, curvature = torch.stack([terms for _, terms in draws]).mean(0)
        # A likelihood with a kink has no curvature, but the slopes' variance says the same.
        usual = curvature.mean() if curvature.mean() > 0 else slope.square().mean()
        precision, x = curvature.clamp_min(usual / 4), event.x.detach().double()
        is_fixed = all(other.x.equal(event.x) for other, _ in draws)
        if usual > 0 and is_fixed and x.shape[-2] > _LEAST_GAIN:
            kept = torch.randperm(len(values))
            if groups := event.groups:  # Whole groups.
                ranks = torch.randperm(groups.count)[groups.index.cpu()[kept]]
                kept = kept[ranks.argsort(stable=True)]
            kept = kept[:_MOST_ROWS]
            together = groups.same(kept) if groups else 1.0
            parts = values + slope / precision, mean_slope / precision, precision
            x = x.reshape(-1, *x.shape[-2:])[0]
            result[name] = _Rows(event, x[kept], *(part[kept] for part in parts), together)  # type: ignore[call-arg]
    return result


def _derivatives(total: Tensor, event: LayerEvaluated) -> tuple[Tensor, Tensor]:
    """The slope and, if the rows are independent, the downward curvature of the first output."""
    leaf = event.parts[0]
    (slope,) = torch.autograd.grad(total, leaf, create_graph=True, materialize_grads=True)
    if not slope.requires_grad:
        return slope, 0 * slope
    first = (slope[..., 0] if event.layer.network.output_dim else slope).sum()
    return slope, -torch.autograd.grad(first, leaf, retain_graph=True, materialize_grads=True)[0]


def _first_channel(event: LayerEvaluated, value: Tensor) -> Tensor:
    value = value[..., 0] if event.layer.network.output_dim else value
    return value.detach().double().reshape(-1, value.shape[-1])[0]


def _frozen_gain(rows: _Rows, fit: Fit) -> float:
    layer, setting = rows.event.layer, rows.event.setting
    if not layer.is_frozen:
        return 0.0
    network = layer.network
    if layer.name in fit.bases:  # As it was in the fit, without its prior networks.
        basis = replace(Chosen.from_tensors(fit.bases[layer.name]), is_complete=False)
        network = basis.network(network.architecture, network.output_dim)
    features = network.features(rows.x, setting, {})
    frozen, wide = (
        _evidence(rows, kernel, rows.values, torch.ones(1))
        for kernel in (features @ features.mT, _wide(rows, setting))
    )
    return wide - frozen


def _residual_gain(rows: _Rows) -> float:
    layer, settings = rows.event.layer, [rows.event.setting]
    architecture, values = layer.network.architecture, rows.event.setting.values
    if layer.learns_inputs:
        names = {
            f.roles["lengthscale"].name for f in architecture.factors if "lengthscale" in f.roles
        }
        shorter = {k: v / _SHORTER if k in names else v for k, v in values.items()}
        settings.append(Setting(shorter, rows.event.setting.units))
    level = rows.residuals @ rows.precision / rows.precision.sum()
    shares, residuals = torch.logspace(-6, 0, 19), rows.residuals - level
    best = max(_evidence(rows, _wide(rows, one), residuals, shares) for one in settings)
    return best - _evidence(rows, None, residuals, torch.zeros(1))


def _wide(rows: _Rows, setting: Setting) -> Tensor:
    network = rows.event.layer.network
    parts = [WideKernel(block, setting)(rows.x, rows.x) for block in network.architecture.blocks]
    parts += [gain**2 for gain in network.bias_gains(rows.x, setting) if gain is not None]
    return sum(parts[1:], parts[0])


def _evidence(rows: _Rows, kernel: Tensor | None, values: Tensor, shares: Tensor) -> float:
    """The best log density of ``values`` over some shares of the kernel, and sizes of the noise."""
    root = rows.precision.sqrt()
    spectrum, white = torch.zeros_like(root), root * values
    if kernel is not None:
        kernel = kernel.reshape(-1, len(root), len(root))[0] * rows.together
        if (tasks := rows.event.layer.network.architecture.task_root) is not None:
            kernel = kernel * tasks[0].square().sum()
        spectrum, axes = torch.linalg.eigh(root[:, None] * kernel * root)
        white = white @ axes
    # The model's noise may be too small. Were it allowed to be too large, the tiny residuals of
    # well separated classes would count as a pattern.
    noises = torch.logspace(0, 6, 139).to(root)[:, None, None]
    variances = shares.to(root)[:, None] * spectrum.clamp_min(0) + noises
    return float(-(white.square() / variances + variances.log()).sum(-1).min() / 2)
