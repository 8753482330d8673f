"""The kinds of kernel, each as the map from its inputs to a hidden unit's coordinates."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .._util.random import sobol_normal
from .activations import Periodic
from .backend import backend_of
from .units import Points, Unit

# Gives x times a rate, and warns if rounding spoils that.
Rescaled = Callable[[Tensor | float], Tensor]

MAPS: dict[str, "InputMap"] = {}

# Centring and float32 may leave a code this far from whole.
_ROUNDING_OF_A_CODE = 1e-3
_MOST_COORDINATES = 24


@dataclass(frozen=True)
class InputMap:
    r"""Writes a kernel as :math:`k(x, x') = E[\phi(w z + m + b)\, \phi(w z' + m' + b)]`.

    ``points`` takes ``x``, ``(..., rows, columns)``, to :math:`z`, ``(..., rows, size)``, and
    perhaps a phase :math:`m`, ``(..., rows)``. It gets each of ``hyperparameters`` by name, shaped
    to multiply ``x``. The unit sees nothing else, so changing one is exact and needs no new fit.
    A subclass registers itself under the ``name`` that saved files know it by.
    """

    name: ClassVar[str]
    points: ClassVar[Callable[..., Points]]
    hyperparameters: ClassVar[tuple[str, ...]]
    # Those that divide, and so cannot be zero.
    divisors: ClassVar[tuple[str, ...]] = ()
    # Those that set a wave's length, and those that may be negative.
    periods: ClassVar[tuple[str, ...]] = ()
    signed: ClassVar[tuple[str, ...]] = ()
    # Whether the kernel ignores a shift of its inputs, which are then centred.
    is_stationary: ClassVar[bool] = True
    # Whether z is the inputs in lengthscales; whether it is bounded; whether there is a phase.
    measures_distance: ClassVar[bool] = False
    is_bounded: ClassVar[bool] = False
    has_phase: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        MAPS[cls.name] = cls()

    def size(self, columns: int) -> int:
        """The length of :math:`z`. Raises if the kernel cannot read that many columns."""
        return columns

    def exact_unit(self) -> Unit | None:
        """A unit that is right by construction, or ``None`` if one must be fitted."""
        return None

    def coordinates(self, z: Tensor) -> Tensor:
        """In which rows that are near each other are strongly correlated."""
        return z


class Scaled(InputMap):
    r""":math:`z = x / \ell`: RBF, Matérn, the rational quadratic and any kernel of unknown form."""

    name, measures_distance = "scaled", True
    hyperparameters = divisors = ("lengthscale",)

    def points(self, x: Tensor, rescaled: Rescaled, lengthscale: Any = 1.0) -> Points:
        return Points(rescaled(1 / lengthscale))


class Circle(InputMap):
    r""":math:`z = (\cos a, \sin a) / \sqrt{\ell}` for :math:`a = 2 \pi x / p`: periodic."""

    name, is_bounded, periods = "circle", True, ("period_length",)
    hyperparameters = divisors = ("lengthscale", "period_length")

    def points(self, x: Tensor, rescaled: Rescaled, lengthscale: Any, period_length: Any) -> Points:
        xp, angle = backend_of(x), rescaled(math.tau / period_length)
        radius = xp.rsqrt(lengthscale)  # GPyTorch does not square this one.
        return Points(xp.concatenate([radius * xp.cos(angle), radius * xp.sin(angle)], -1))

    def size(self, columns: int) -> int:
        return 2 * columns


class PyroCircle(Circle):
    r"""Pyro's, which divides by :math:`\ell` itself."""

    name, periods = "pyro_circle", ("period",)
    hyperparameters = divisors = ("lengthscale", "period")

    def points(self, x: Tensor, rescaled: Rescaled, lengthscale: Any, period: Any) -> Points:
        return super().points(x, rescaled, lengthscale**2, period)


class Spectral(InputMap):
    r""":math:`z = 2 \pi \sigma x` and :math:`m = 2 \pi \mu x`: one term of a spectral mixture."""

    name, has_phase, hyperparameters = "spectral", True, ("mean", "scale")
    periods = ("mean",)

    def points(self, x: Tensor, rescaled: Rescaled, mean: Any, scale: Any) -> Points:
        return Points(rescaled(math.tau * scale), rescaled(math.tau * mean)[..., 0])

    def exact_unit(self) -> Unit:
        return _wave()


class Cosine(InputMap):
    r""":math:`z = 0` and :math:`m = \pi x / p`: the kernel :math:`\cos(\pi (x - x') / p)`."""

    name, has_phase = "cosine", True
    hyperparameters = divisors = periods = ("period_length",)

    def points(self, x: Tensor, rescaled: Rescaled, period_length: Any) -> Points:
        return Points(backend_of(x).zeros_like(x), rescaled(math.pi / period_length)[..., 0])

    def size(self, columns: int) -> int:
        if columns > 1:
            raise ValueError(
                "CosineKernel is not positive semi-definite on more than one column. "
                "Use active_dims to give it one, and multiply such kernels for several."
            )
        return 1

    def exact_unit(self) -> Unit:
        return _wave()


class PyroCosine(Cosine):
    r"""Pyro's, :math:`\cos((x - x') / \ell)`."""

    name = "pyro_cosine"
    hyperparameters = divisors = periods = ("lengthscale",)

    def points(self, x: Tensor, rescaled: Rescaled, lengthscale: Any) -> Points:
        return super().points(x, rescaled, math.pi * lengthscale)


class Linear(InputMap):
    r""":math:`z = \sqrt{v} x`: the kernel :math:`v\, x \cdot x'`."""

    name, is_stationary, hyperparameters = "linear", False, ("variance",)

    def points(self, x: Tensor, rescaled: Rescaled, variance: Any) -> Points:
        return Points(x * backend_of(x).sqrt(variance))

    def exact_unit(self) -> Unit:
        return Unit.build(nn.Identity(), is_global=True, hidden_bias=0.0)


class Polynomial(Linear):
    r""":math:`z = (x, \sqrt{c})`: the kernel :math:`x \cdot x' + c`, which a power repeats."""

    name, hyperparameters = "polynomial", ("offset",)

    def points(self, x: Tensor, rescaled: Rescaled, offset: Any) -> Points:
        xp = backend_of(x)
        return Points(xp.join_columns([x, xp.sqrt(offset)]))

    def size(self, columns: int) -> int:
        return columns + 1


@dataclass(frozen=True)
class Tasks(InputMap):
    r""":math:`z = (x F, x \sqrt{v})`: the kernel :math:`x (F F^\top + \mathrm{diag}\, v) x'^\top`.

    :math:`F` is ``(count, rank)``, and a row of :math:`x` marks one of ``count`` tasks.
    """

    name, is_stationary = "tasks", False
    hyperparameters, signed = ("covar_factor", "var"), ("covar_factor",)

    count: int = 1
    rank: int = 1

    def points(self, x: Tensor, rescaled: Rescaled, covar_factor: Any, var: Any) -> Points:
        xp = backend_of(x)
        return Points(xp.join_columns([x @ covar_factor[..., 0, :], x * xp.sqrt(var)]))

    def size(self, columns: int) -> int:
        return self.rank + self.count

    def exact_unit(self) -> Unit:
        return Linear().exact_unit()

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {"covar_factor": (self.count, self.rank), "var": (self.count,)}

    def coordinates(self, z: Tensor) -> Tensor:
        """On the unit sphere, where distance measures correlation. A projection keeps them few."""
        xp = backend_of(z)
        z = z * xp.rsqrt(xp.clip((z**2).sum(-1)[..., None], xp.finfo(z.dtype).tiny))
        if z.shape[-1] <= _MOST_COORDINATES:
            return z
        return (
            z @ xp.cast(sobol_normal(z.shape[-1], _MOST_COORDINATES, 0), z) / _MOST_COORDINATES**0.5
        )


class Categories(Tasks):
    """The same for one column of codes, from 0 to ``count - 1``."""

    name = "categories"

    def points(self, x: Tensor, rescaled: Rescaled, covar_factor: Any, var: Any) -> Points:
        return super().points(self._marks(x), rescaled, covar_factor, var)

    def covariance(self, x1: Tensor, x2: Tensor, covar_factor: Any, var: Any) -> Tensor:
        """What the points' products give, without a sum over the categories for each pair."""
        xp, a, b = backend_of(x1), self._marks(x1), self._marks(x2)
        shared = (a @ covar_factor[..., 0, :]) @ (b @ covar_factor[..., 0, :]).mT
        return shared + (a @ var.mT) * (xp.round(x1) == xp.round(x2).mT)

    def size(self, columns: int) -> int:
        if columns > 1:
            raise ValueError(
                f"IndexKernel reads one column of codes, but is given {columns} columns. Use "
                "active_dims to give it one, and add or multiply such kernels for several."
            )
        return super().size(columns)

    def check(self, x: Tensor, column: int) -> None:
        is_wrong = ~(abs(x - x.round().clip(0, self.count - 1)) < _ROUNDING_OF_A_CODE)
        backend_of(x).refuse(
            x * is_wrong,
            f"Column {column} goes to an IndexKernel with num_tasks={self.count}, so it must "
            f"hold whole numbers from 0 to {self.count - 1}. Do not scale that column, and count "
            "any new or missing category in num_tasks.",
        )

    def _marks(self, x: Tensor) -> Tensor:
        xp = backend_of(x)
        return xp.cast(xp.round(x) == xp.cast(torch.arange(self.count), x), x)


def _wave() -> Unit:
    unit = Unit.build(Periodic(num_terms=1), is_global=True, hidden_bias=2.0)
    return unit.with_terms(*torch.tensor([[2**0.5], [1.0], [math.pi / 4]], dtype=torch.float64))
