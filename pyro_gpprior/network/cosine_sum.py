"""The periodic activation's hot loop: value and slope in one pass over cache-sized chunks.

One tangent of the half angle gives both the cosine and the sine, at half the cost of the two.
"""

import math
import sys
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .chunks import by_entries, in_one_pass

_CHUNK = 2**17
# Only there does NumPy vectorise its tangent, which is then several times faster than PyTorch's.
_NUMPY_IS_FASTER = sys.platform == "linux" and torch.backends.cpu.get_cpu_capability() == "AVX512"


def cosine_sum(u: Tensor, amplitude: Tensor, frequency: Tensor, phase: Tensor) -> Tensor:
    """``sum_k amplitude_k cos(frequency_k u - phase_k)``, elementwise in ``u``.

    The coefficients are ``(terms,)``, or ``(..., terms)`` for ``u`` of shape ``(..., m, n)``.
    """
    coefficients = (amplitude, frequency, phase)
    trainable = torch.is_grad_enabled() and any(c.requires_grad for c in coefficients)
    if trainable or is_transformed(u) or any(c.ndim > 1 for c in coefficients):
        padded = [c.to(u) if c.ndim == 1 else c.to(u)[..., None, None, :] for c in coefficients]
        terms = zip(*(c.unbind(-1) for c in padded), strict=True)
        return sum((c * torch.cos(o * u - t) for c, o, t in terms), u.new_zeros(()))
    if torch.is_grad_enabled() and u.requires_grad:
        return in_one_pass(
            u,
            lambda u, with_slope: _one_pass(u, *coefficients, with_slope),
            lambda u: cosine_sum(u, amplitude * frequency, frequency, phase - math.pi / 2),
        )
    return _one_pass(u.detach(), *(c.detach() for c in coefficients), False)[0]


def cos_and_sin(u: Tensor) -> tuple[Tensor, Tensor]:
    return (u.cos(), u.sin()) if is_transformed(u) else _CosAndSin.apply(u)


def is_transformed(u: Tensor) -> bool:
    """Forward-mode derivatives and ``torch.func`` cannot follow the fast path."""
    has_tangent = torch.autograd.forward_ad.unpack_dual(u).tangent is not None
    return has_tangent or torch._C._are_functorch_transforms_active()


# As an operator the loop is opaque to tracers, which cannot see what NumPy does.
torch.library.define(
    "pyro_gpprior::cosine_sum",
    "(Tensor u, Tensor amplitude, Tensor frequency, Tensor phase, bool slope) -> (Tensor, Tensor)",
)
_one_pass = torch.ops.pyro_gpprior.cosine_sum.default


@torch.library.impl("pyro_gpprior::cosine_sum", "CompositeExplicitAutograd")
def _value_and_slope(
    u: Tensor, amplitude: Tensor, frequency: Tensor, phase: Tensor, with_slope: bool
) -> tuple[Tensor, Tensor]:
    # Half precision cannot hold the square of a large tangent.
    wide = u.detach().to(torch.promote_types(u.dtype, torch.float32))
    amplitudes, shifts = amplitude.tolist(), (phase.detach() / -2).to(wide).unbind()
    terms, one = list(zip(amplitudes, frequency.tolist(), shifts, strict=True)), wide.new_ones(())

    def fill(part: Tensor, value: Tensor, slope: Tensor) -> None:
        value, slope = value.fill_(-sum(amplitudes)), slope.zero_()
        tangent, secant_squared = part.new_empty(2, len(part))
        for c, o, shift in terms:
            torch.add(shift, part, alpha=o / 2, out=tangent)
            if u.is_cpu and _NUMPY_IS_FASTER:
                with np.errstate(invalid="ignore"):
                    np.tan(tangent.numpy(), out=tangent.numpy())
            else:
                tangent.tan_()
            torch.addcmul(one, tangent, tangent, out=secant_squared)
            value.addcdiv_(one, secant_squared, value=2 * c)
            if with_slope:
                slope.addcdiv_(tangent, secant_squared, value=-2 * c * o)

    value, slope = by_entries(fill, _CHUNK, wide, with_slope)
    return value.to(u.dtype), slope.to(u.dtype)


@torch.library.register_fake("pyro_gpprior::cosine_sum")
def _shapes(
    u: Tensor, amplitude: Tensor, frequency: Tensor, phase: Tensor, with_slope: bool
) -> tuple[Tensor, Tensor]:
    return u.new_empty(u.shape), u.new_empty(u.shape if with_slope else 0)


@torch.library.register_vmap("pyro_gpprior::cosine_sum")
def _mapped(info: Any, axes: tuple[int | None, ...], u: Tensor, *others: Any) -> tuple[Any, Any]:
    if any(axis is not None for axis in axes[1:]):
        raise RuntimeError("The one pass takes one set of coefficients.")
    return _one_pass(u, *others), (axes[0], axes[0] if others[-1] else None)


class _CosAndSin(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor) -> tuple[Tensor, Tensor]:
        if u.is_cpu and _NUMPY_IS_FASTER:
            cos, slope = _one_pass(u, *_ONE_COSINE, True)
            sin = slope.neg_()
        else:  # PyTorch's tangent costs as much as both.
            cos, sin = u.cos(), u.sin()
        ctx.save_for_backward(cos, sin)
        return cos, sin

    @staticmethod
    def backward(ctx: Any, cos_grad: Tensor, sin_grad: Tensor) -> Tensor:
        cos, sin = ctx.saved_tensors
        return torch.addcmul(sin_grad * cos, cos_grad, sin, value=-1)


_ONE_COSINE = torch.tensor([[1.0], [1.0], [0.0]], device="cpu").unbind()
