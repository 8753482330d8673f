"""Fit any activation to any covariance on the domain, with the output layer integrated out."""

import copy
import dataclasses
import math

import torch
from torch import Tensor, nn

from .._util.random import fresh_seed, sobol_normal
from ..network.activations import Matern
from ..network.expectation import unit_covariance
from ..network.units import Points, Unit
from ..prior.registry import BY_NAME
from .losses import WassersteinLoss, relative_error
from .optimise import Objective, Options, fit_unit
from .radial import non_stationary_share
from .targets import Leaf

NUM_POINTS = 64
_NUM_STEPS = 250
_TRIAL_STEPS = 30
_TRIAL_UNITS = 1024
_FINAL_UNITS = 4096
_STALLED_ABOVE = 0.02
_COMFORTABLE_BIAS = 6.0


def covariance_objective(
    points: Points, target: Tensor, *, stationary: bool, num_units: int = _FINAL_UNITS
) -> Objective:
    """The 2-Wasserstein loss, plus the squared relative error, which it barely sees."""
    wasserstein = WassersteinLoss(target, nugget=1e-3)
    nodes = sobol_normal(num_units, points.z.shape[-1] + 1, fresh_seed()).float()
    single = Points(points.z.float())

    def objective(unit: Unit) -> Tensor:
        at = points if unit.is_periodic else single
        covariance = unit_covariance(unit, at, at, nodes).double()
        loss = wasserstein(covariance) + 4 * relative_error(target, covariance).square()
        if stationary and unit.is_periodic:
            loss = loss + non_stationary_penalty(unit)
        # Larger scales gain ever less, and leave ever fewer units that do anything.
        excess = (unit.values["hidden_bias"] / _COMFORTABLE_BIAS).log().relu()
        return loss * (1 + 0.1 * excess.square())

    return objective


def non_stationary_penalty(unit: Unit) -> Tensor:
    """Stands for measurement sets at every shift of the domain."""
    return 10 * non_stationary_share(unit).square()


def starting_unit(
    activation: str | nn.Module,
    leaf: Leaf,
    points: Points,
    target: Tensor,
    options: Options,
    attempt: int,
) -> Unit:
    """A start that differs with each ``attempt``. Scales that are not learned stay at one."""
    unit = Unit.build(_new_activation(activation, leaf, attempt), output_bias=1.0)
    shape_names = unit.trainable(("activation",)) if "activation" in options.learn else ()
    # A user's own module keeps the values that they gave it for the first attempt.
    if shape_names and not unit.is_periodic and (isinstance(activation, str) or attempt):
        unit = _shaped_as_a_wavelet(unit, shape_names, attempt)
    if "scales" not in options.learn:
        return unit.replace({"output_bias": torch.zeros((), dtype=torch.float64)})

    size, variance = points.z.shape[-1], target.diagonal().mean()
    isotropic = leaf.profile is not None
    bias = 3.0 if unit.is_periodic else float(points.z.norm(dim=-1).mean()) + 1.0
    objective = covariance_objective(points, target, stationary=False, num_units=256)
    candidates = []
    for scale in [1.0] if isotropic else [2.0**k / math.sqrt(size) for k in range(-3, 14)]:
        scales = {
            "hidden_weight": torch.full((1 if isotropic else size,), scale),
            "hidden_bias": torch.tensor(bias if unit.is_periodic or isotropic else 1.0 + scale),
            "output_bias": 0.05 * variance.sqrt(),
        }
        candidate = unit.replace({name: value.double() for name, value in scales.items()})
        nodes = sobol_normal(256, size + 1, 0)
        unbiased = candidate.replace({"output_bias": 0 * variance})
        power = unit_covariance(unbiased, points, points, nodes).diagonal().mean()
        candidates.append(candidate.replace({"output_weight": (variance / power).sqrt()}))
    return min(candidates, key=lambda c: objective(c).nan_to_num(math.inf).item())


def fit_free(
    activation: str | nn.Module, leaf: Leaf, points: Points, target: Tensor, options: Options
) -> Unit:
    """Try a few starts briefly and finish the best; if it stalls, go on to the next best."""
    stationary = leaf.may_be_stationary
    trial = covariance_objective(points, target, stationary=stationary, num_units=_TRIAL_UNITS)
    final = covariance_objective(points, target, stationary=stationary)
    num_steps = options.num_steps or _NUM_STEPS
    trials = []
    for attempt in range(1 + options.num_restarts):
        unit = starting_unit(activation, leaf, points, target, options, attempt)
        names = unit.trainable(options.learn)
        trials.append(fit_unit(unit, names, trial, min(_TRIAL_STEPS, num_steps), options.progress))
        if unit.is_periodic or names == unit.trainable(("scales",)):
            break  # Every attempt would start from the same place.
    fits = []
    for unit, _ in sorted(trials, key=lambda fit: fit[1])[:2]:
        fits.append(fit_unit(unit, names, final, num_steps, options.progress, tolerance=0.01))
        if relative_error(target, unit_covariance(fits[-1][0], points, points)) < _STALLED_ABOVE:
            break
    return finished(min(fits, key=lambda fit: fit[1])[0], target)


def finished(unit: Unit, target: Tensor) -> Unit:
    """Drop an output bias that carries nothing, and record whether the unit is stationary."""
    values = dict(unit.values)
    if unit.has_bias and values["output_bias"].square() < 1e-4 * target.diagonal().mean():
        del values["output_bias"]
    is_global = unit.is_periodic and bool(non_stationary_share(unit) < 0.01)
    return dataclasses.replace(unit, values=values, is_global=is_global)


def _new_activation(activation: str | nn.Module, leaf: Leaf, attempt: int) -> nn.Module:
    if isinstance(activation, nn.Module):
        module = copy.deepcopy(activation)
        for parameter in module.parameters() if attempt else ():
            if parameter.requires_grad:
                nn.init.normal_(parameter, std=0.7)
        return module
    if activation == "matern" and leaf.nu is not None:
        return Matern(nu=max(leaf.nu, 0.5))
    return BY_NAME[activation]()


def _shaped_as_a_wavelet(unit: Unit, names: tuple[str, ...], attempt: int) -> Unit:
    """A localised wave is near the good optima; random shapes mostly stall in poor ones."""
    u = torch.linspace(-12, 12, 193, dtype=torch.float64)[None]
    window = (1.6, 1.6, 2.2, 2.2)[attempt % 4]
    wave = torch.cos(u - math.pi / 2 * (attempt % 2)) * torch.exp(-((u / window) ** 2) / 2)
    weight = torch.exp(-((u / 6) ** 2) / 2)
    return fit_unit(unit, names, lambda c: (weight * (c.activate(u) - wave) ** 2).mean(), 80)[0]
