"""Whether the Gaussian stands for the model's own posterior, and the model for its rows."""

from collections.abc import Sequence
from typing import cast

import numpy as np
import scipy
import torch
from torch import Tensor

from ..._util.pyro_compat import validation
from ...gaussian.solver import Marginals, PseudoLikelihood
from ...gaussian.weight_space import WeightConditional
from ...latent import rules
from ...latent.groups import log_ratios
from ...latent.marginal import Marginal, Solution
from ...latent.model import LatentModel
from ...program.sites import Run
from .. import budget
from ..calibration import PREDICTIVE_DRAWS, miscalibration, plain_observations, ranks_among

_DRAWS, _SCANNED = 128, 33
# The variance of the log ratios for each weight that the rows inform. Where the Gaussian is off
# by half an sd in every direction, it is this.
_MOST_MISFIT = 0.25
# In nats: a valley between two peaks, and how far below a row's own peak a rival still counts.
_VALLEY, _RIVAL = 0.5, 5.0
_RIVALLED_SHARE, _WIDEST_SCAN = 0.05, 10.0
UNSETTLED = "the Gaussian approximation of its latents does not settle"
PEAKS = "a row's likelihood has several peaks"
HELD_INPUTS = (
    "a latent shapes a layer's inputs, and a solve for each of its values costs too much (for a "
    "point estimate, make it a pyro.param)"
)
TOO_ROUGH = "far more anchors than there is room for"


def too_rough(layers: Sequence[str]) -> str:
    return f"the layer {layers[0]!r} needs {TOO_ROUGH}"


@torch.no_grad()
def misfit(model: LatentModel, solution: Solution) -> str | None:
    """Why a solution in weight space is not the latents' posterior about its mode, if it is not."""
    conditional = cast(WeightConditional, solution.conditional)
    if model.is_conjugate:
        return None
    if not solution.is_settled:
        return UNSETTLED
    totals, size = [], budget.CHUNK // conditional.mean.numel() // 8 + 1
    for count in map(len, torch.arange(_DRAWS).split(size)):
        ratios = log_ratios(model, solution, conditional.steps(count).movedim(-1, 1))[0]
        shuffled = ratios.gather(0, torch.rand_like(ratios).argsort(0))
        totals.append(torch.stack([ratios.sum(1), shuffled.sum(1)]))
    variance, if_apart = map(_variance, torch.cat(totals, 1))
    # A row of several predictors can be a curve, whose moments the rule has matched all the same.
    if model.shape[1] > 1 and rules.matches_moments(model) and size > _DRAWS // 8:
        variance -= 2 * if_apart if if_apart < torch.inf else 0
    informed = (conditional.pseudo.precision * conditional.marginals.covariance).sum().clamp_min(1)
    is_far = variance > _MOST_MISFIT * informed
    return "its latents' posterior is far from a Gaussian" if is_far else None


def _variance(draws: Tensor) -> float:
    """By the quartiles. A few draws outside a bounded support say little of the rest."""
    if len(inside := draws[draws.isfinite()]) <= _DRAWS // 8:
        return torch.inf
    return float(inside.quantile(inside.new_tensor([0.25, 0.75])).diff() / 1.349) ** 2


@torch.no_grad()
def has_rival_peaks(marginal: Marginal, solution: Solution) -> bool:
    """As a circular likelihood has, within three sds of the prior. No local check could see it."""
    model, mean = marginal.model, solution.conditional.mean
    if model.is_conjugate or model.is_log_concave:
        return False
    nothing = PseudoLikelihood(*(0 * one for one in solution.conditional.pseudo))
    widths = 3 * marginal.solver(solution.point).condition(nothing).marginals.sd
    grid = torch.linspace(-1, 1, _SCANNED).to(mean)[None, :, None, None]
    is_rivalled = torch.zeros_like(mean[0, :, 0], dtype=torch.bool)
    for axis in torch.eye(model.shape[1]).to(mean):
        nodes = mean[:, None] + grid * widths.clamp_max(_WIDEST_SCAN)[:, None] * axis
        values = model.log_likelihoods(solution.point, nodes)[0].nan_to_num(-torch.inf, -torch.inf)
        lower = values.cummax(0).values.minimum(values.flip(0).cummax(0).values.flip(0))
        is_rivalled |= ((lower - values > _VALLEY) & (lower > values[_SCANNED // 2] - _RIVAL)).any(
            0
        )
    return bool(is_rivalled.double().mean() > _RIVALLED_SHARE)


@torch.no_grad()
def about_calibration(model: LatentModel, theta: Tensor, predicted: Marginals) -> list[str]:
    """``predicted`` is the predictors at rows that it does not rest on, such as their cavities."""
    point, joint = model.at(theta[None]), model.joint
    predicted = Marginals(predicted.mean, predicted.covariance.nan_to_num(0, 0, 0))
    moves = torch.cat([rules.draw(predicted) for _ in range(PREDICTIVE_DRAWS)]) - point.offset
    if (results := _results_for(model, point.coefficients, moves.nan_to_num(0, 0, 0))) is None:
        return []
    joint.set_parameters(theta)
    white = joint.no_effects()
    draws = []
    for values in zip(*results, strict=True):
        run = joint.run(model.data, joint.split(theta)[0], white, joint.giving(model.calls, values))
        sites = plain_observations(Run(run.observed, joint.program.run.layers))
        try:
            with validation(False):
                draws.append({name: run.observed[name]["fn"].sample() for name in sites})
        except (NotImplementedError, RuntimeError):  # The likelihood cannot be drawn from.
            return []
    faults = {name: miscalibration(pit) for name, pit in ranks_among(sites, draws).items()}
    return [
        f"On held-out rows of {name!r}, the predictive {fault}. The model does not suit these "
        "rows. Give the noise and the kernel's scales priors, or choose another likelihood."
        for name, fault in faults.items()
        if fault
    ]


def _results_for(
    model: LatentModel, coefficients: Sequence[Tensor], moves: Tensor
) -> list[Tensor] | None:
    """Values of the layers that move the predictors so, if each row has values of its own."""
    sizes, entries = [call.rows * call.size for call in model.calls], []
    for source, start in zip(range(len(sizes)), np.cumsum([0, *sizes]), strict=False):
        values = coefficients[source][0].flatten(0, 1).cpu()
        index = model.reads[source].index.expand(*model.shape, -1).flatten(0, 1).cpu()
        row, colour = (values != 0).nonzero().T
        entries.append((values[row, colour], row, index[row, colour] + start))
    if not entries:
        return None
    data, rows, column = (torch.cat(parts).numpy() for parts in zip(*entries, strict=True))
    if not len(column) or np.bincount(column).max() > model.shape[1]:
        return None
    matrix = scipy.sparse.coo_array(
        (data, (rows, column)), shape=(moves[0].numel(), sum(sizes))
    ).tocsc()
    gram, wanted = matrix @ matrix.T, moves.flatten(1).T.cpu().numpy()
    found = matrix.T @ scipy.sparse.linalg.splu(
        (gram + 1e-10 * gram.max() * scipy.sparse.identity(len(wanted))).tocsc()
    ).solve(wanted)
    if np.abs(matrix @ found - wanted).mean() > 1e-3 * np.abs(wanted).mean():
        return None
    return list(torch.from_numpy(found.T).to(moves).split(sizes, 1))
