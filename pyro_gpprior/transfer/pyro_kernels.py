"""A kernel of ``pyro.contrib.gp`` as sums and products that GPyTorch can run."""

from functools import cache
from typing import Any

import torch
from gpytorch import kernels as gk
from pyro import poutine
from torch import Tensor

from .._util.random import seeded

_ISOTROPIC = ("RBF", "Exponential", "Matern32", "Matern52", "Cosine")
# By Pyro's class, the values that it is built with. A variance that only scales it comes apart.
_VALUES: dict[str, tuple[str, ...]] = dict.fromkeys(_ISOTROPIC, ("lengthscale",)) | {
    "RationalQuadratic": ("lengthscale", "scale_mixture"),
    "Periodic": ("lengthscale", "period"),
    "Polynomial": ("bias",),
    "Linear": ("variance",),
    "Constant": ("variance",),
    "Coregionalize": ("components", "diagonal"),
}
_NU = {"Exponential": 0.5, "Matern32": 1.5, "Matern52": 2.5}
_RENAMED = {"components": "covar_factor"}  # A layer has a method of Pyro's name.
_PER_COLUMN = ("lengthscale", "period")
_CAUSES = {
    "WhiteNoise": "is noise, and no function of the inputs. Add it to the likelihood's variance",
    "Brownian": "is rough and not stationary. Use Exponential with a long lengthscale",
    "Exponent": "is a sum without end. Write its first terms with Sum and Product",
    "VerticalScaling": "holds your own code. Transfer its kern, and use vscaling_fn(x) * f(x)",
    "Warping": "holds your own code. Transfer its kern, and use f(iwarping_fn(x)). Write any "
    "owarping_coef with Sum and Product",
}
_UNKNOWN = "may compute anything. Write it with Pyro's own kernels, or as a GPyTorch subclass"
_DRAWS_FOR_A_MEDIAN = 501


class PyroPart(gk.Kernel):
    """A new Pyro kernel with the user's ``values``, of which they had ``sampled`` some.

    It is run by ``forward``, since a call would read and write Pyro's parameter store.
    """

    def __init__(self, kind: type, source: Any, names: tuple[str, ...]) -> None:
        super().__init__(active_dims=source.active_dims)
        self.name, values = kind.__name__, {name: _value(source, name) for name in names}
        self.source_name = type(source).__name__
        options = {"degree": source.degree} if self.name == "Polynomial" else {}
        self.plain = kind(len(source.active_dims), **values, **options).double()
        self.values: dict[str, Any] = {
            _RENAMED.get(name, name): value for name, value in values.items()
        }
        self.values |= options | ({"nu": _NU[self.name]} if self.name in _NU else {})
        self.sampled = [_RENAMED.get(name, name) for name in names if _is_sampled(source, name)]

    def forward(self, x1: Tensor, x2: Tensor, **params: Any) -> Tensor:
        return self.plain.forward(x1, x2)


def from_pyro(value: Any) -> Any:
    """Anything but a Pyro kernel stays as it is."""
    if not any(map(_is_pyros, type(value).__mro__)):
        return value
    from pyro.contrib.gp.kernels import Constant

    @cache  # A kernel that is used twice shares its values.
    def convert(kernel: Any) -> gk.Kernel:
        name = type(kernel).__name__ if _is_pyros(type(kernel)) else None
        if name in ("Sum", "Product"):
            other = convert(kernel.kern1) if callable(kernel.kern1) else _number(kernel.kern1)
            join = gk.AdditiveKernel if name == "Sum" else gk.ProductKernel
            return join(convert(kernel.kern0), other)
        if name is None or name not in _VALUES:
            cause = _CAUSES.get(str(name), _UNKNOWN)
            raise ValueError(f"The Pyro kernel {type(kernel).__name__} {cause}.")
        part = PyroPart(type(kernel), kernel, _VALUES[name])
        if name in ("Linear", "Constant", "Coregionalize"):
            return part
        return gk.ProductKernel(PyroPart(Constant, kernel, ("variance",)), part)

    return convert(value)


def _is_pyros(kind: type) -> bool:
    return kind.__module__.startswith("pyro.contrib.gp.kernels.")


def _number(value: float) -> gk.Kernel:
    if not 0 < value < torch.inf:
        raise ValueError(f"A number in a Sum or Product must be positive and finite, got {value}.")
    return gk.ConstantKernel().double().initialize(constant=torch.tensor(value).double())


def _is_sampled(kernel: Any, name: str) -> bool:
    own = {*vars(kernel), *kernel.state_dict()}
    return own.isdisjoint([name, f"{name}_unconstrained"])


@torch.no_grad()
def _value(kernel: Any, name: str) -> Tensor:
    """Of a ``PyroSample``, the median of what the kernel would draw in its present mode."""
    count = _DRAWS_FOR_A_MEDIAN if _is_sampled(kernel, name) else 1
    with seeded(0), poutine.block():
        draws = [torch.as_tensor(getattr(kernel, name), dtype=torch.float64) for _ in range(count)]
    value, columns = torch.stack(draws).cpu().median(0).values, len(kernel.active_dims)
    if name in ("components", "diagonal"):
        return value
    if value.numel() != 1 and not (name in _PER_COLUMN and value.shape == (columns,)):
        each = f", or one for each of its {columns} column(s)" * (name in _PER_COLUMN)
        raise ValueError(
            f"The {name} of {type(kernel).__name__} must be one number{each}; got shape "
            f"{tuple(value.shape)}."
        )
    return value.squeeze()
