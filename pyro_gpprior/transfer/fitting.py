"""Choose and run the right fit for each leaf of a target, and assemble the network."""

import dataclasses
from functools import partial

import torch
from torch import Tensor, nn

from ..network.activations import Periodic
from ..network.architecture import Architecture
from ..network.blocks import Block, Factor
from ..network.expectation import unit_covariance
from ..network.units import Points, Unit
from . import free
from .domain import Domain
from .losses import relative_error
from .optimise import Options
from .profiles import Profile
from .radial import fit_radial, has_tail
from .sampled import fit_by_sampling
from .targets import Leaf, Target

# A simpler candidate this good is kept without trying the others.
_GOOD_ENOUGH = 0.02
# The latest radial fits of known kernels, with their losses. They use no random numbers.
_KNOWN_FITS: dict[object, tuple[Unit, list[float]]] = {}
_MOST_KNOWN_FITS = 64


class Fitter:
    def __init__(self, domain: Domain, options: Options) -> None:
        self.domain, self.options = domain, options
        self.radial_leaves: set[Leaf] = set()
        self._radial_fits: dict[object, Unit] = {}

    def fit(self, target: Target, num_terms: dict[int, int] | None = None) -> Architecture:
        """``num_terms`` fixes the size of the periodic activation of some leaves, by index."""
        factors, units = {}, []
        for index, leaf in enumerate(target.leaves):
            factors[leaf], unit = self._fit_leaf(target, leaf, index, (num_terms or {}).get(index))
            units.append(unit)
        blocks = tuple(
            Block(t.variances, tuple(factors[f] for f in t.leaves for _ in range(f.power)), t.name)
            for t in target.terms
        )
        domain, values = self.domain, target.hyperparameters
        bounds = (*domain.low.tolist(), *domain.high.tolist())
        return Architecture(
            domain.input_dim, blocks, tuple(units), values, None, target.task_root, bounds
        )

    def factor(self, leaf: Leaf, index: int) -> Factor:
        columns = list(leaf.columns)
        centre, spread = self.domain.centre[columns], torch.ones(len(columns))
        if not leaf.map.is_stationary:
            centre = 0 * centre
        if leaf.spread is not None:
            spread = leaf.spread
        elif leaf.map.measures_distance and not leaf.roles:
            spread = self.domain.extent[columns] / 4
        located = tuple(centre.tolist()), tuple(spread.tolist())
        return Factor(leaf.map, leaf.label, index, leaf.columns, *located, leaf.roles)

    def reach(self, target: Target, factor: Factor) -> float:
        """How many lengthscales the fit covers: well past the domain, for shorter ones."""
        corners = torch.stack([self.domain.low, self.domain.high])
        z = dataclasses.replace(factor, reach=None).points(corners, target.hyperparameters).z
        reach = float((2 * (z[1] - z[0]).norm()).clamp(16, 200))
        profile = target.leaves[factor.unit].profile
        return 2 * reach if profile is not None and has_tail(profile, reach) else reach

    def is_radial(self, leaf: Leaf) -> bool:
        options = self.options
        periodic = (
            options.activation in ("auto", "periodic") or type(options.activation) is Periodic
        )
        return (
            leaf.profile is not None
            and periodic
            and options.method != "monte_carlo"
            and len(options.learn) == 2
        )

    def radial_unit(self, leaf: Leaf, reach: float, num_terms: int | None = None) -> Unit:
        if isinstance(self.options.activation, Periodic):
            num_terms = self.options.activation.num_terms
        key = (leaf if leaf.cross else leaf.label, reach, num_terms)
        if key not in self._radial_fits and leaf.profile is not None:
            self._radial_fits[key] = self._fit_radial(leaf.profile, reach, num_terms)
        return self._radial_fits[key]

    def _fit_radial(self, profile: Profile, reach: float, num_terms: int | None) -> Unit:
        options, losses = self.options, self.options.progress.losses
        if not isinstance(profile, partial):  # It runs a user's kernel.
            return fit_radial(profile, reach, options, num_terms)
        settings = options.relative_noise, options.num_steps, torch.get_default_dtype()
        if (key := (profile.func, profile.args, reach, num_terms, settings)) not in _KNOWN_FITS:
            if len(_KNOWN_FITS) >= _MOST_KNOWN_FITS:
                del _KNOWN_FITS[next(iter(_KNOWN_FITS))]
            start = len(losses)
            _KNOWN_FITS[key] = fit_radial(profile, reach, options, num_terms), losses[start:]
        else:
            losses += _KNOWN_FITS[key][1]
        return _KNOWN_FITS[key][0]

    def measurement_set(self, leaf: Leaf) -> Tensor:
        count = free.NUM_POINTS * (1 if len(leaf.columns) == 1 else 2)
        return self._points(leaf, self.options.num_points or count)

    def _points(self, leaf: Leaf, count: int) -> Tensor:
        return self.domain.sample_with_neighbours(count, scale_is_known=leaf.profile is not None)

    def _fit_leaf(
        self, target: Target, leaf: Leaf, index: int, num_terms: int | None
    ) -> tuple[Factor, Unit]:
        factor, options = self.factor(leaf, index), self.options
        if leaf.exact is not None:
            return factor, leaf.exact
        radial = None
        if self.is_radial(leaf):
            radial = self.radial_unit(leaf, self.reach(target, factor), num_terms)
        if radial is not None and leaf.cross is None:
            unit = radial
        else:
            factor, unit = self._best_candidate(target, leaf, factor, radial)
        if options.method == "auto" and not options.moment_penalty:
            if unit is radial:
                self.radial_leaves.add(leaf)
                if unit.has_bias:
                    factor = dataclasses.replace(factor, reach=self.reach(target, factor))
            return factor, unit

        def measure(count: int) -> tuple[Tensor, Points]:
            x = self._points(leaf, count)
            return x, factor.points(x, target.hyperparameters)

        unit = fit_by_sampling(unit, leaf, measure, options)
        return factor, free.finished(unit, leaf.covariance(self.domain.sample(16)))

    def _best_candidate(
        self, target: Target, leaf: Leaf, factor: Factor, radial: Unit | None
    ) -> tuple[Factor, Unit]:
        values, options = target.hyperparameters, self.options
        x, check = self.measurement_set(leaf), self.measurement_set(leaf)
        wanted = leaf.covariance(x)
        candidates = self._candidates(leaf, factor)
        if options.method == "monte_carlo":
            factor, activation = candidates[0]
            points = factor.points(x, values)
            return factor, free.starting_unit(activation, leaf, points, wanted, options, 0)
        checked, floor = leaf.estimate(check)

        def scored(factor: Factor, unit: Unit) -> tuple[float, Factor, Unit]:
            points = factor.points(check, values)
            error = relative_error(checked, unit_covariance(unit, points, points))
            return error.nan_to_num(torch.inf).item(), factor, unit

        good_enough = _GOOD_ENOUGH + 1.5 * floor
        fits = [] if radial is None else [scored(factor, radial)]
        for candidate, activation in candidates:
            if fits and fits[-1][0] < good_enough:
                break
            points = candidate.points(x, values)
            unit = free.fit_free(activation, leaf, points, wanted, options)
            fits.append(scored(candidate, unit))
        return min(fits, key=lambda fit: fit[0])[1:]

    def _candidates(self, leaf: Leaf, factor: Factor) -> list[tuple[Factor, str | nn.Module]]:
        activations = [self.options.activation]
        if self.options.activation == "auto":
            activations = ["periodic", "mlp"] if leaf.may_be_stationary else ["mlp", "periodic"]
        factors = [factor]
        # A network's covariance is symmetric about its centre. A kernel's is often so about zero.
        offsets = [abs(c) / s for c, s in zip(factor.centre, factor.spread, strict=True)]
        if not leaf.is_stationary and 1e-3 < max(offsets) < 8:
            factors.append(dataclasses.replace(factor, centre=(0.0,) * len(offsets)))
            if max(offsets) < 2:
                factors.reverse()
        return [(one, activation) for one in factors for activation in activations]
