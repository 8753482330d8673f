"""A kernel as a network: a sum of blocks, each a product of factors with their own units."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from .._util.checks import warn
from .expectation import unit_covariance
from .units import Points, Unit

Values = Mapping[str, Tensor]

# In lengthscales or radians: the rounding error beyond which a function turns visibly noisy.
MOST_ROUNDING = 4e-3
TOO_FAR = (
    "x is so many lengthscales or periods from zero, or from the prior's domain, that rounding "
    "makes the function inexact. {}, or subtract an offset from x and transfer the prior on that."
)


@dataclass(frozen=True)
class Reference:
    """A hyperparameter, or one entry of it."""

    name: str
    index: tuple[int, ...] = ()
    is_vector: bool = False

    def read(self, values: Values, like: Tensor) -> Tensor:
        """The value, shaped to multiply ``(..., rows, columns)``."""
        value = values[self.name].to(like)
        for position in reversed(self.index):
            value = value[..., position]
        return value[..., None, :] if self.is_vector else value[..., None, None]


@dataclass(frozen=True)
class Factor:
    """How one kernel of a product reads the inputs. Every hyperparameter rescales them exactly."""

    kind: str
    label: str
    unit: int
    columns: tuple[int, ...]
    centre: tuple[float, ...]
    spread: tuple[float, ...]
    roles: Mapping[str, Reference] = field(default_factory=dict)
    # For a kernel with a heavy tail, the distance in lengthscales up to which the unit was fitted.
    reach: float | None = None

    @property
    def size(self) -> int:
        """The number of hidden weights in each unit."""
        columns = len(self.columns)
        return {"circle": 2 * columns, "polynomial": columns + 1}.get(self.kind, columns)

    @property
    def beyond_reach(self) -> str:
        return (
            f"The inputs span more lengthscales than the slow tail of {self.label} was fitted for, "
            "so distant points are too correlated. Transfer it again with a wider domain or a "
            "shorter lengthscale."
        )

    def points(self, x: Tensor, values: Values) -> Points:
        if self.columns != tuple(range(x.shape[-1])):
            x = x[..., self.columns]
        raw, x = x, (x - x.new_tensor(self.centre)) / x.new_tensor(self.spread)
        rescaled = partial(self._rescaled, raw, x)
        given = {role: reference.read(values, x) for role, reference in self.roles.items()}
        match self.kind:
            case "scaled":
                z = rescaled(1 / given["lengthscale"] if given else 1.0)
                return Points(self._within_reach(z))
            case "circle":
                angle = rescaled(math.tau / given["period_length"])
                radius = given["lengthscale"].rsqrt()  # GPyTorch does not square this one.
                return Points(torch.cat([radius * angle.cos(), radius * angle.sin()], -1))
            case "cosine":
                angle = rescaled(math.pi / given["period_length"])
                return Points(torch.zeros_like(x), angle[..., 0])
            case "spectral":
                z, angle = (rescaled(math.tau * given[key]) for key in ("scale", "mean"))
                return Points(z, angle[..., 0])
            case "linear":
                return Points(x * given["variance"].sqrt())
            case "polynomial":
                x, offset = torch.broadcast_tensors(x, given["offset"].sqrt())
                return Points(torch.cat([x, offset[..., :1]], -1))
        raise ValueError(f"Unknown kind of factor {self.kind!r}. Upgrade pyro_gpprior.")

    def _rescaled(self, raw: Tensor, x: Tensor, rate: Tensor | float) -> Tensor:
        z = x * rate
        # A value with a gradient may be a sampler's wild trial, which it will reject anyway.
        if z.dtype != torch.float64 and not z.requires_grad:
            most = MOST_ROUNDING / torch.finfo(z.dtype).eps
            # Centring does not bring back the digits that a large input has lost.
            origin = x.new_tensor(self.centre) / x.new_tensor(self.spread) * rate
            is_far = (origin.abs() > most).reshape(-1, x.shape[-1]).any(0)
            if z.abs().max() > most or (is_far.any() and not _are_exact(raw[..., is_far])):
                warn(TOO_FAR.format("Keep x in float64"))
        return z

    def _within_reach(self, z: Tensor) -> Tensor:
        if self.reach is not None and (z.amax(-2) - z.amin(-2)).norm(dim=-1).max() > 2 * self.reach:
            warn(self.beyond_reach)
        return z


@dataclass(frozen=True)
class Block:
    """One term of the kernel's sum: the product of ``variances`` and ``factors``."""

    variances: tuple[Reference, ...]
    factors: tuple[Factor, ...]

    @property
    def label(self) -> str:
        return " * ".join(factor.label for factor in self.factors)

    def amplitude(self, values: Values, like: Tensor) -> Tensor:
        roots = (variance.read(values, like).sqrt() for variance in self.variances)
        return math.prod(roots, start=like.new_ones(1, 1))

    def has_output_bias(self, units: Sequence[Unit]) -> bool:
        """A product has none: it folds each factor's into its units."""
        return len(self.factors) == 1 and units[self.factors[0].unit].has_bias

    def hidden_sizes(self, units: Sequence[Unit]) -> tuple[list[int], list[int]]:
        """The weights and the biases that each factor takes, for one unit."""
        folded = len(self.factors) > 1
        biases = [1 + (folded and units[factor.unit].has_bias) for factor in self.factors]
        return [factor.size for factor in self.factors], biases

    def hidden(
        self, x: Tensor, values: Values, units: Sequence[Unit], weight: Tensor, bias: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The units' values ``(..., rows, width)`` and their gain, for ``(..., size, width)``.

        The gain stays apart so that it can scale the output weights, which are far fewer.
        """
        width = weight.shape[-1]
        weight_sizes, bias_sizes = self.hidden_sizes(units)
        gain = self.amplitude(values, x) / math.sqrt(width)
        parts = []
        for factor, w, b in zip(
            self.factors, weight.split(weight_sizes, -2), bias.split(bias_sizes, -2), strict=True
        ):
            part, scale = factor_hidden(units[factor.unit], factor.points(x, values), w, b)
            parts.append(part)
            gain = gain * scale
        return math.prod(parts[1:], start=parts[0]), gain

    def covariance(self, x1: Tensor, x2: Tensor, values: Values, units: Sequence[Unit]) -> Tensor:
        covariance = self.amplitude(values, x1).square()
        for factor in self.factors:
            a = factor.points(x1, values)
            b = a if x2 is x1 else factor.points(x2, values)
            covariance = covariance * unit_covariance(units[factor.unit], a, b)
        return covariance


def factor_hidden(
    unit: Unit, points: Points, weight: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor | float]:
    """One factor's units and gain. A second row of ``bias`` carries its folded output bias."""
    hidden = unit.hidden(points, weight, bias[..., :1, :])
    scale = unit.scale("output_weight", hidden)
    if bias.shape[-2] == 1:
        return hidden, scale
    return scale * hidden + unit.scale("output_bias", hidden) * bias[..., 1:, :], 1.0


def _are_exact(x: Tensor) -> bool:
    """Whole numbers, such as days, where the dtype could have held fractions."""
    return bool((x == x.round()).all() and x.abs().max() * torch.finfo(x.dtype).eps < 0.25)
