"""The kinds of kernel, each as the map from its inputs to a hidden unit's coordinates."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .activations import Periodic
from .backend import backend_of
from .units import Points, Unit

# Gives x times a rate, and warns if rounding spoils that.
Rescaled = Callable[[Tensor | float], Tensor]

MAPS: dict[str, "InputMap"] = {}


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
    # Those that set a wave's length.
    periods: ClassVar[tuple[str, ...]] = ()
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


def _wave() -> Unit:
    unit = Unit.build(Periodic(num_terms=1), is_global=True, hidden_bias=2.0)
    return unit.with_terms(*torch.tensor([[2**0.5], [1.0], [math.pi / 4]], dtype=torch.float64))
