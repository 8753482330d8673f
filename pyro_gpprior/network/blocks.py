"""A kernel as a network: a sum of blocks, each a product of factors with their own units."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass, field
from functools import partial

import torch
from torch import Tensor

from .._util.warnings import InputWarning, PriorWarning, warn
from .backend import backend_of, product
from .expectation import unit_covariance
from .maps import Categories, InputMap, Tasks
from .units import Points, Unit

Values = Mapping[str, Tensor]

# In lengthscales or radians: the rounding error beyond which a function turns visibly noisy.
_MOST_ROUNDING = 4e-3


@dataclass(frozen=True)
class Reference:
    """A hyperparameter, or one entry of it."""

    name: str
    index: tuple[int, ...] = ()
    is_vector: bool = False

    def read(self, values: Values, like: Tensor) -> Tensor:
        """The value, shaped to multiply ``(..., rows, columns)``."""
        value = backend_of(like).cast(values[self.name], like)
        for position in reversed(self.index):
            value = value[..., position]
        return value[..., None, :] if self.is_vector else value[..., None, None]


@dataclass(frozen=True)
class Factor:
    """One kernel of a product: ``map`` of ``(x[columns] - centre) / spread``, and then a unit.

    ``unit`` indexes the architecture's units. ``roles`` says where the map's hyperparameters are.
    """

    map: InputMap
    label: str
    unit: int
    columns: tuple[int, ...]
    centre: tuple[float, ...]
    spread: tuple[float, ...]
    roles: Mapping[str, Reference] = field(default_factory=dict)
    # For a kernel with a heavy tail, the distance in lengthscales up to which the unit was fitted.
    reach: float | None = None

    @property
    def kind(self) -> str:
        return self.map.name

    @property
    def counts(self) -> tuple[int, ...]:
        """What the map was built with."""
        return astuple(self.map)

    @property
    def size(self) -> int:
        """The number of hidden weights in each unit."""
        return self.map.size(len(self.columns))

    def inputs(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Its columns, as they are and as the map takes them."""
        if self.columns != tuple(range(x.shape[-1])):
            x = x[..., self.columns]
        if isinstance(self.map, Categories):
            self.map.check(x - self.centre[0], self.columns[0])
        return x, backend_of(x).standardise(x, self.centre, self.spread)

    def given(self, values: Values, like: Tensor) -> dict[str, Tensor]:
        return {role: reference.read(values, like) for role, reference in self.roles.items()}

    def points(self, x: Tensor, values: Values) -> Points:
        xp, (raw, x) = backend_of(x), self.inputs(x)
        points = self.map.points(x, partial(self._rescaled, raw, x), **self.given(values, x))
        if self.reach is not None:
            span = xp.amax(points.z, -2) - xp.amin(points.z, -2)
            xp.warn_if(
                (span**2).sum(-1) > (2 * self.reach) ** 2,
                f"The inputs span more lengthscales than the slow tail of {self.label} was fitted "
                "for, so distant points are too correlated. Transfer it again with a wider domain "
                "or a shorter lengthscale.",
                PriorWarning,
            )
        return points

    def _rescaled(self, raw: Tensor, x: Tensor, rate: Tensor | float) -> Tensor:
        xp, z = backend_of(x), x * rate
        if z.dtype != xp.float64 and not xp.is_trial(z):
            most = _MOST_ROUNDING / xp.finfo(z.dtype).eps
            if abs(z).max() > most or (isinstance(raw, Tensor) and self._is_far(raw, rate, most)):
                warn(
                    "x is so many lengthscales or periods from zero, or from the prior's domain, "
                    f"that rounding makes the function inexact. {xp.more_precision}, or subtract "
                    "an offset from x and transfer the prior on that.",
                    InputWarning,
                )
        return z

    def _is_far(self, x: Tensor, rate: Tensor | float, most: float) -> bool:
        """Centring does not bring back the digits that a large input has lost."""
        origin = x.new_tensor(self.centre) / x.new_tensor(self.spread) * rate
        if not (is_far := (origin.abs() > most).reshape(-1, x.shape[-1]).any(0)).any():
            return False
        # Whole numbers, such as days, have lost none where the dtype could have held fractions.
        x = x[..., is_far]
        return not ((x == x.round()).all() and x.abs().max() * torch.finfo(x.dtype).eps < 0.25)


@dataclass(frozen=True)
class Block:
    r"""One term of the kernel's sum, :math:`\prod_i v_i \prod_j k_j(x, x')`.

    Each of its hidden units is the product of one unit of every factor.
    """

    variances: tuple[Reference, ...]
    factors: tuple[Factor, ...]
    # The name of the user's term that it is part of, if they gave any.
    term: str = ""

    @property
    def label(self) -> str:
        return f"{self.term}: " * bool(self.term) + " * ".join(f.label for f in self.factors)

    @property
    def has_tasks(self) -> bool:
        return any(isinstance(factor.map, Tasks) for factor in self.factors)

    @property
    def codes(self) -> dict[int, int]:
        """For each column of codes, their number."""
        return {f.columns[0]: f.map.count for f in self.factors if isinstance(f.map, Categories)}

    def amplitude(self, values: Values, like: Tensor) -> Tensor:
        xp = backend_of(like)
        roots = [xp.sqrt(variance.read(values, like)) for variance in self.variances]
        return product(roots) if roots else xp.cast(torch.ones(1, 1), like)

    def has_output_bias(self, units: Sequence[Unit]) -> bool:
        """A product has none: it folds each factor's into its units."""
        return len(self.factors) == 1 and units[self.factors[0].unit].has_bias

    def num_biases(self, factor: Factor, units: Sequence[Unit]) -> int:
        """For one unit of a factor: its hidden bias, and any output bias that is folded in."""
        return 1 + (len(self.factors) > 1 and units[factor.unit].has_bias)

    def covariance(self, x1: Tensor, x2: Tensor, values: Values, units: Sequence[Unit]) -> Tensor:
        covariance = self.amplitude(values, x1).square()
        for factor in self.factors:
            a = factor.points(x1, values)
            b = a if x2 is x1 else factor.points(x2, values)
            covariance = covariance * unit_covariance(units[factor.unit], a, b)
        return covariance
