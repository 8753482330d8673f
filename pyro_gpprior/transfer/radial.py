"""The periodic activation for a kernel that depends only on distance.

With a large enough hidden bias the network's exact covariance is a mixture of RBF kernels, the
same in every dimension. So the mixture is fitted once, on a line of points at all scales, and the
bias is then made just large enough to bound everything else.
"""

import math
from collections.abc import Sequence

import scipy
import torch
from torch import Tensor

from ..network.activations import Periodic
from ..network.expectation import term_pairs
from ..network.units import Unit
from .losses import WassersteinLoss, kl_per_row, relative_error
from .optimise import Objective, Options, fit_unit
from .profiles import Profile, gaussian

_KL_PER_ROW = 0.005
_RELATIVE_ERROR = 2e-3
_NON_STATIONARY_SHARE = 5e-4
# Close frequencies would need a huge bias, and very high ones a tiny step in every sampler.
_SMALLEST_GAP = math.log(1.35)
_HIGHEST_FREQUENCY = 100.0
_NUM_POINTS = 64
_NUM_STEPS = 80


def mixture(unit: Unit, r: Tensor) -> Tensor:
    """The stationary part of the covariance at distance ``r``."""
    variances, frequency = unit.spectrum
    value = gaussian(r.unsqueeze(-1) * frequency * unit.values["hidden_weight"]) @ variances
    return value + unit.values["output_bias"].square() if unit.has_bias else value


def non_stationary_share(unit: Unit) -> Tensor:
    """A bound, over all pairs of inputs, on the rest of a periodic unit's covariance."""
    weight, first, second, shift = term_pairs(unit)
    same = first == second
    rest = weight * shift.cos() * gaussian((first - second) * unit.values["hidden_bias"])
    return rest[~same].abs().sum() / (weight * shift.cos())[same].sum()


def smallest_bias(units: Sequence[Unit]) -> Tensor:
    """A small bias keeps the posterior easy to explore; below one radian nothing is gained."""
    bias = 1 / units[0].terms[1].min()
    for unit in units:
        while non_stationary_share(unit.replace({"hidden_bias": bias})) > _NON_STATIONARY_SHARE:
            bias = bias * 1.03
    return bias


def has_tail(profile: Profile, reach: float) -> bool:
    """Whether the kernel is still well above zero there, which an output bias then stands for."""
    variance, tail = profile(torch.tensor([0.0, reach], dtype=torch.float64)).tolist()
    return tail > 3e-3 * variance


def trainable(unit: Unit) -> tuple[str, ...]:
    fixed = ("hidden_bias", "activation.phase")
    return tuple(name for name in unit.trainable(("scales", "activation")) if name not in fixed)


def radial_objective(profile: Profile, reach: float, relative_noise: float) -> Objective:
    r = _distances(reach)
    target = profile(r)
    wasserstein = WassersteinLoss(target, nugget=max(relative_noise**2, 1e-6))

    def objective(unit: Unit) -> Tensor:
        covariance = mixture(unit, r)
        logs = (unit.terms[1] * unit.values["hidden_weight"]).log()
        excesses = [
            _SMALLEST_GAP - logs.diff(),
            logs[-1:] - math.log(_HIGHEST_FREQUENCY),
            math.log(1.5 / reach) - logs[:1],
        ]
        penalty = 0.01 * torch.cat(excesses).relu().square().sum()
        return wasserstein(covariance) + relative_error(target, covariance).square() + penalty

    return objective


def fit_radial(profile: Profile, reach: float, options: Options, num_terms: int | None) -> Unit:
    """Use the fewest terms that are good enough: each costs a cosine for every row and unit."""
    objective = radial_objective(profile, reach, options.relative_noise)
    most = 7 + max(0, round(math.log(0.03 / options.relative_noise, 2)))
    unit, fits = None, []
    for count in range(1, (num_terms or most) + 1):
        start = _start(profile, reach, count, unit)
        steps = options.num_steps or _NUM_STEPS
        unit, _ = fit_unit(
            start, trainable(start), objective, steps, options.progress, tolerance=0.02
        )
        fits.append((_shortfall(unit, profile, reach, options.relative_noise), unit))
        if num_terms is None and fits[-1][0] <= 1:
            break
    good_enough = max(1, 1.3 * min(shortfall for shortfall, _ in fits))
    unit = fits[-1][1] if num_terms else next(u for s, u in fits if s <= good_enough)
    return unit.replace({"hidden_bias": smallest_bias([unit])})


def _distances(reach: float) -> Tensor:
    line = torch.sinh(torch.linspace(-1, 1, _NUM_POINTS, dtype=torch.float64) * math.log(8 * reach))
    line = line * reach / (2 * line[-1])
    return (line[:, None] - line).abs()


def _start(profile: Profile, reach: float, count: int, previous: Unit | None) -> Unit:
    """Spread the terms a little wider than the last fit's, and weight them by least squares."""
    low = high = 0.0
    if previous is not None:
        logs = (previous.terms[1] * previous.values["hidden_weight"]).log()
        low, high = max(logs[0].item() - 0.2, math.log(1.5 / reach)), logs[-1].item() + 0.4
    frequency = torch.linspace(low, high, count, dtype=torch.float64).exp()
    r = _distances(reach)[_NUM_POINTS // 2]
    variance = profile(r.new_zeros(1)).item()
    basis = gaussian(r[:, None] * frequency)
    has_bias = has_tail(profile, reach)
    if has_bias:
        basis = torch.cat([basis, torch.ones_like(r)[:, None]], 1)
    shares = torch.as_tensor(scipy.optimize.nnls(basis.numpy(), profile(r).numpy() / variance)[0])
    shares = shares.clamp_min(2e-3 / frequency[-1])
    scales = {"output_weight": math.sqrt(variance)}
    if has_bias:
        scales["output_bias"] = math.sqrt(variance * shares[-1])
    unit = Unit.build(Periodic(num_terms=count), is_global=True, **scales)
    phase = math.pi / 4 * (-1.0) ** torch.arange(count, dtype=torch.float64)
    return unit.with_terms((2 * shares[:count]).sqrt(), frequency, phase)


def _shortfall(unit: Unit, profile: Profile, reach: float, relative_noise: float) -> float:
    """The fit's error over what is allowed, on points that it did not see."""
    line = torch.linspace(0, 6, 128, dtype=torch.float64)
    near = (line[:, None] - line).abs()
    target = profile(near)
    noise = relative_noise * target[:1, 0].sqrt()
    kl = kl_per_row(target, mixture(unit, near), noise).item()
    far = line * reach / 6
    errors = [relative_error(profile(r), mixture(unit, r)).item() for r in (near, far)]
    return max(kl / _KL_PER_ROW, max(errors) / _RELATIVE_ERROR)
