"""The built-in activations. Each ``forward`` reads only attributes, so that JAX can run it too."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from .._util.checks import check_choice, check_count, check_list, check_positive
from .._util.tracing import is_tracing
from .backend import backend_of

_MOST_WEIGHTS_WRITTEN_OUT = 64
_OPTIONS = ("num_terms", "hidden_dims", "nonlinearity", "degrees", "num_knots", "nu")


def options_of(activation: nn.Module) -> dict[str, Any]:
    """The arguments that a built-in activation was made with."""
    return {name: vars(activation)[name] for name in _OPTIONS if name in vars(activation)}


class _Activation(nn.Module):
    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in options_of(self).items())


class Periodic(_Activation):
    r"""A trainable sum of cosines, which makes the network's prior stationary.

    .. math:: \phi(u) = \sum_{k=1}^K c_k \cos(o_k u - t_k)

    >>> Periodic(num_terms=1)(torch.zeros(2))
    tensor([1.0000, 1.0000], grad_fn=<AddBackward0>)
    """

    def __init__(self, *, num_terms: int = 4) -> None:
        super().__init__()
        self.num_terms = check_count(num_terms, "num_terms")
        order = torch.arange(num_terms)
        variance = torch.softmax(-1.2 * (order - 0.5).abs(), 0)
        self.amplitude = nn.Parameter((2 * variance).sqrt())
        self.frequency = nn.Parameter(2.0 ** (order - min(num_terms - 1, 1) / 2))
        # These phases cancel the largest non-stationary terms of the covariance exactly.
        self.phase = nn.Parameter(math.pi / 4 * (-1.0) ** order)

    def forward(self, u: Tensor) -> Tensor:
        return backend_of(u).cosine_sum(u, self.amplitude, self.frequency, self.phase)


class MLP(_Activation):
    """A small network from one number to one number. The default is 1-5-5-1 with SiLU.

    >>> MLP(hidden_dims=(8,), nonlinearity="relu")(torch.zeros(2, 3)).shape
    torch.Size([2, 3])
    """

    def __init__(self, *, hidden_dims: Sequence[int] = (5, 5), nonlinearity: str = "silu") -> None:
        super().__init__()
        hidden_dims = check_list(hidden_dims, "hidden_dims")
        self.hidden_dims = [check_count(n, "Each of hidden_dims") for n in hidden_dims]
        self.nonlinearity = check_choice(nonlinearity, "nonlinearity", ("silu", "relu"))
        sizes = [1, *self.hidden_dims, 1]
        self.weights = nn.ParameterList(torch.randn(n, m) / m**0.5 for m, n in pairwise(sizes))
        self.biases = nn.ParameterList(torch.randn(n, 1) for n in sizes[1:])

    def forward(self, u: Tensor) -> Tensor:
        xp = backend_of(u)
        nonlinearity = xp.silu if self.nonlinearity == "silu" else xp.relu
        if is_tracing() and sum(map(torch.numel, self.weights)) <= _MOST_WEIGHTS_WRITTEN_OUT:
            # XLA makes one loop of these sums, but none across a matrix product.
            neurons = [u]
            for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
                inputs = [*map(nonlinearity, neurons)] if layer else neurons
                pairs = zip(weight, bias, strict=True)
                neurons = [sum(map(torch.mul, row, inputs), shift[0]) for row, shift in pairs]
            return neurons[0]
        # With the few neurons on the first axis, every operation runs over long rows.
        h = xp.addcmul(self.biases[0], self.weights[0], u.reshape(1, -1))
        for layer in range(1, len(self.weights)):
            h = xp.addmm(self.biases[layer], self.weights[layer], nonlinearity(h))
        return h.reshape(u.shape)


class Rational(_Activation):
    r"""A ratio of polynomials whose denominator is at least one, so that it has no poles.

    .. math:: \phi(u) = \frac{\sum_{k=0}^m a_k u^k}{1 + |\sum_{k=1}^n b_k u^k|}

    >>> Rational(degrees=(3, 2))(torch.zeros(4)).shape
    torch.Size([4])
    """

    def __init__(self, *, degrees: Sequence[int] = (5, 4)) -> None:
        super().__init__()
        self.degrees = [check_count(n, "Each of degrees") for n in check_list(degrees, "degrees")]
        if len(self.degrees) != 2:
            raise ValueError(f"degrees must be (numerator, denominator), got {degrees!r}.")
        top, bottom = (torch.arange(n + 1.0).add(1).lgamma().exp() for n in self.degrees)
        self.numerator = nn.Parameter(torch.randn(len(top)) / top)
        self.denominator = nn.Parameter(torch.rand(len(bottom) - 1) / bottom[1:])

    def forward(self, u: Tensor) -> Tensor:
        return _polynomial(self.numerator, u) / (1 + abs(u * _polynomial(self.denominator, u)))


class PiecewiseLinear(_Activation):
    r"""Straight lines that join at trainable knots.

    .. math:: \phi(u) = a + b u + \sum_{k=1}^K c_k |u - t_k|

    >>> PiecewiseLinear(num_knots=7)(torch.zeros(4)).shape
    torch.Size([4])
    """

    def __init__(self, *, num_knots: int = 5) -> None:
        super().__init__()
        self.num_knots = check_count(num_knots, "num_knots")
        self.knots = nn.Parameter(torch.linspace(-2, 2, num_knots + 2)[1:-1] * 1.5)
        self.bends = nn.Parameter(0.3 * torch.randn(num_knots))
        self.line = nn.Parameter(0.3 * torch.randn(2))

    def forward(self, u: Tensor) -> Tensor:
        bent = self.bends @ abs(u.reshape(1, -1) - self.knots[:, None])
        return bent.reshape(u.shape) + _polynomial(self.line, u)


class RBF(nn.Module):
    r"""The fixed bump :math:`\phi(u) = e^{-u^2}`.

    >>> RBF()(torch.zeros(1))
    tensor([1.])
    """

    def forward(self, u: Tensor) -> Tensor:
        return backend_of(u).exp(-(u**2))


class Matern(_Activation):
    r"""The fixed Matérn activation of Meronen et al. (2020), scaled to unit energy.

    .. math:: \phi(u) \propto u^{\nu - 1/2} e^{-\sqrt{2 \nu} u} \quad (u > 0), \text{ else } 0

    >>> Matern(nu=0.5)(torch.tensor([-1.0, 1.0]))
    tensor([0.0000, 0.5203])
    """

    def __init__(self, *, nu: float = 2.5) -> None:
        super().__init__()
        self.nu = check_positive(nu, "nu")
        if self.nu < 0.5:
            raise ValueError(f"nu must be at least 0.5, or the activation has a pole; got {nu}.")

    def forward(self, u: Tensor) -> Tensor:
        xp, rate = backend_of(u), math.sqrt(2 * self.nu)
        log_norm = self.nu * math.log(2 * rate) - math.lgamma(2 * self.nu) / 2
        positive = xp.where(u > 0, u, 1.0)
        return xp.exp(log_norm + (self.nu - 0.5) * xp.log(positive) - rate * positive) * (u > 0)


def _polynomial(coefficients: Tensor, u: Tensor) -> Tensor:
    xp, (*lower, value) = backend_of(u), coefficients
    for coefficient in reversed(lower):
        value = xp.addcmul(coefficient, value, u)
    return value
