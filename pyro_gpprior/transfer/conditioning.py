"""Train the hypernetwork of a prior that is conditioned on a kernel's hyperparameters."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._util.limits import CONDITIONS
from .._util.random import fresh_seed, sobol_uniform
from ..network import hypernetwork as hyper
from ..network.architecture import Architecture
from ..network.blocks import Factor
from ..network.hypernetwork import Hypernetwork, Layers, Ranges, run_layers
from ..network.units import Unit
from . import radial
from .domain import Domain
from .fitting import Fitter
from .free import covariance_objective
from .kernels import as_kernel, read_kernel
from .optimise import Objective, Options, Progress, minimise
from .profiles import along_first_axis
from .targets import Target

_ANCHORS_FOR_ONE = 13
_NUM_STEPS = 100


class KernelFamily:
    """A user's function from hyperparameters to a kernel, over the cube ``[-1, 1]^n``."""

    def __init__(self, build: Callable[..., Any], condition_on: Any) -> None:
        if isinstance(build, Kernel) or not callable(build):
            raise TypeError(
                "With condition_on, target must be a function from those hyperparameters to a "
                "kernel. A kernel's own lengthscale and outputscale need no conditioning."
            )
        self._build, self.ranges = build, _read_ranges(condition_on)
        self.middle = torch.zeros(len(self.ranges), dtype=torch.float64)

    def values(self, position: Tensor) -> dict[str, float]:
        named = zip(self.ranges.items(), position.tolist(), strict=True)
        return {name: hyper.from_position(p, *ends) for (name, ends), p in named}

    def kernel(self, position: Tensor) -> Kernel:
        try:
            kernel = self._build(**self.values(position))
        except RuntimeError as error:
            raise ValueError(
                f"target failed for {self.values(position)} with {error!r}. Keep each range of "
                "condition_on strictly inside the kernel's constraints."
            ) from error
        if not isinstance(kernel := as_kernel(kernel), Kernel):
            raise TypeError(f"target must return a GPyTorch kernel, got {type(kernel).__name__}.")
        return kernel

    def target(self, position: Tensor, domain: Domain) -> Target:
        return read_kernel(self.kernel(position), domain)

    def corners(self) -> Tensor:
        corners = itertools.product((-1.0, 1.0), repeat=len(self.ranges))
        return torch.tensor(list(corners), dtype=torch.float64)

    def scattered(self, count: int) -> Tensor:
        inside = 2 * sobol_uniform(count, len(self.ranges), fresh_seed()) - 1
        return torch.cat([self.corners(), inside])


def fit_conditioned(family: KernelFamily, fitter: Fitter) -> Architecture:
    domain, size = fitter.domain, len(family.ranges)
    positions = family.scattered(12 * size)
    if size == 1:
        positions = torch.linspace(0, math.pi, _ANCHORS_FOR_ONE, dtype=torch.float64).cos()[:, None]
    middle = family.target(family.middle, domain)
    targets = [family.target(position, domain) for position in positions]
    for target in targets:
        _check_same_form(middle, target)
    _check_each_name_matters(family, domain)
    corners = [family.target(corner, domain) for corner in family.corners()]
    architecture = fitter.fit(middle, _terms_for_the_hardest(fitter, middle, corners))

    driven = {}
    for name, value in middle.hyperparameters.items():
        ratios = torch.stack([t.hyperparameters[name] / value for t in targets])
        if (changes := ratios.log()).isinf().any() or (ratios < 0).any():
            raise ValueError(
                f"The kernel's {name} reaches zero. Narrow the condition_on ranges, and seed "
                "anything that target initialises at random."
            )
        if changes.nan_to_num().abs().max() > 1e-6:
            driven[name] = (
                value,
                _regress(positions, changes.nan_to_num().reshape(len(targets), -1)),
            )

    factors = {f.unit: f for f in architecture.factors}
    units, shaped = list(architecture.units), {}
    for index, leaf in enumerate(middle.leaves):
        if leaf.exact is not None:
            continue
        unit, is_radial = units[index], leaf in fitter.radial_leaves
        objectives = _objectives(fitter, middle, targets, factors[index], is_radial)
        names = radial.trainable(unit) if is_radial else unit.trainable(fitter.options.learn)
        losses = torch.stack([objective(unit) for objective in objectives])
        if not names or losses.max() - losses.min() <= 1e-3 * losses.min() + 1e-10:
            continue
        layers = _train(unit, names, positions, objectives, fitter.options)
        shaped[index] = names, layers
        if is_radial:
            moved = [unit.moved(names, run_layers(layers, p)) for p in family.scattered(32 * size)]
            units[index] = unit.replace({"hidden_bias": radial.smallest_bias(moved)})

    defaults = {k: v for k, v in middle.hyperparameters.items() if k not in driven}
    if clashes := defaults.keys() & family.ranges.keys():
        raise ValueError(
            f"condition_on names {sorted(clashes)}, but the kernel's own does not follow it. "
            "Give the argument another name."
        )
    for name, number in family.values(family.middle).items():
        defaults[name] = torch.tensor(number, dtype=torch.float64)
    hypernetwork = Hypernetwork(family.ranges, driven, shaped)
    return dataclasses.replace(
        architecture, units=tuple(units), defaults=defaults, hypernetwork=hypernetwork
    )


def _read_ranges(condition_on: Any) -> Ranges:
    usage = "condition_on must map each name to (low, high) with low < high"
    if not isinstance(condition_on, Mapping) or not 1 <= len(condition_on) <= CONDITIONS.most:
        raise ValueError(f"{usage}, for 1 to {CONDITIONS.most} names; got {condition_on!r}.")
    ranges = {}
    for name, ends in condition_on.items():
        try:
            low, high = map(float, ends)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{usage}; got {name}={ends!r}.") from error
        if not -math.inf < low < high < math.inf or not str(name).isidentifier():
            raise ValueError(f"{usage}; got {name}={ends!r}.")
        ranges[name] = low, high
    return ranges


def _check_same_form(middle: Target, other: Target) -> None:
    def form(target: Target) -> object:
        terms = [
            (term.variances, [(f.map, f.columns, f.power, f.roles) for f in term.leaves])
            for term in target.terms
        ]
        tasks = None if target.task_root is None else target.task_root.tolist()
        return terms, {name: v.shape for name, v in target.hyperparameters.items()}, tasks

    if form(middle) != form(other):
        raise ValueError(
            "target must return a kernel with the same parts, columns and task covariance for "
            "every value in condition_on. Seed anything that it initialises at random."
        )


def _check_each_name_matters(family: KernelFamily, domain: Domain) -> None:
    x = domain.sample_with_neighbours(48, scale_is_known=False)
    for name, axis in zip(family.ranges, torch.eye(len(family.ranges)).double(), strict=True):
        first, *others = (family.target(t * axis, domain).covariance(x) for t in (-1, 0.3, 1))
        if all(torch.equal(first, other) for other in others):
            raise ValueError(
                f"The kernel does not change with {name}. Set hyperparameters as attributes "
                f"(kernel.{name} = value): GPyTorch's constructors ignore them."
            )


def _terms_for_the_hardest(fitter: Fitter, middle: Target, corners: list[Target]) -> dict[int, int]:
    counts = {}
    for index, leaf in enumerate(middle.leaves):
        leaves = [leaf, *(corner.leaves[index] for corner in corners)]
        if all(map(fitter.is_radial, leaves)):
            reach = fitter.reach(middle, fitter.factor(leaf, index))
            counts[index] = max(len(fitter.radial_unit(f, reach).terms[0]) for f in leaves)
    return counts


def _objectives(
    fitter: Fitter, middle: Target, targets: Sequence[Target], factor: Factor, is_radial: bool
) -> list[Objective]:
    reach = fitter.reach(middle, factor)
    x = fitter.measurement_set(middle.leaves[factor.unit])
    objectives = []
    for target in targets:
        leaf = target.leaves[factor.unit]
        profile = leaf.profile
        if is_radial and leaf.cross is not None:
            # Distances must stay in the unit that the factor took from the middle kernel.
            scale = factor.spread[0]
            if factor.roles:
                scale *= factor.roles["lengthscale"].read(target.hyperparameters, x)[0, 0].item()
            profile = along_first_axis(leaf.cross, x.new_tensor([factor.centre]), scale)
        if is_radial and profile is not None:
            objective = radial.radial_objective(profile, reach, fitter.options.relative_noise)
        else:
            points = factor.points(x, target.hyperparameters)
            objective = covariance_objective(
                points, leaf.covariance(x), stationary=leaf.is_stationary, num_units=1024
            )
        objectives.append(objective)
    return objectives


def _regress(positions: Tensor, values: Tensor) -> Layers:
    """A line where that is exact; otherwise the whole network, by least squares."""
    *hidden, head = hyper.new_layers(positions.shape[1], values.shape[1])
    features, linear = hyper.last_features((*hidden, head), positions), positions.shape[1] + 1
    head[-linear:] = torch.linalg.lstsq(features[:, -linear:], values).solution
    if (features @ head - values).abs().max() < 1e-5:
        return (*hidden, head)
    return _minimise_layers(
        (*hidden, head),
        lambda layers: (run_layers(layers, positions) - values).square().mean(),
        300,
    )


def _train(
    unit: Unit,
    names: tuple[str, ...],
    positions: Tensor,
    objectives: Sequence[Objective],
    options: Options,
) -> Layers:
    num_steps, progress = options.num_steps or _NUM_STEPS, options.progress

    def loss(layers: Layers) -> Tensor:
        steps = zip(run_layers(layers, positions), objectives, strict=True)
        losses = torch.stack([objective(unit.moved(names, step)) for step, objective in steps])
        return losses.clamp_min(1e-12).sqrt().mean().square()

    *hidden, head = hyper.new_layers(positions.shape[1], unit.size(names))
    # The head alone is small enough for full BFGS, which does most of the work.
    (head,) = _minimise_layers((head,), lambda last: loss((*hidden, *last)), num_steps, progress)
    return _minimise_layers((*hidden, head), loss, num_steps, progress)


def _minimise_layers(
    layers: Layers, loss: Callable[[Layers], Tensor], steps: int, progress: Progress | None = None
) -> Layers:
    def unflatten(flat: Tensor) -> Layers:
        parts = flat.split([layer.numel() for layer in layers])
        return tuple(part.view_as(layer) for part, layer in zip(parts, layers, strict=True))

    start = torch.cat([layer.flatten() for layer in layers])
    return unflatten(minimise(lambda flat: loss(unflatten(flat)), start, steps, progress)[0])
