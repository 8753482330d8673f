"""The wide limit's hot loop: a mixture of RBF kernels, with its slope, in cache-sized chunks."""

from typing import Any

import torch
from torch import Tensor

from .._util.tracing import is_tracing

_CHUNK = 2**15
# Smaller values would fill a Cholesky factor with subnormal numbers, which are slow.
_LOWEST_EXPONENT = -60.0


def exponential_sum(u: Tensor, weight: Tensor, rate: Tensor) -> Tensor:
    """``sum_k weight_k exp(-rate_k u)``, elementwise in ``u``.

    The coefficients are ``(terms,)``, or ``(..., terms)`` for ``u`` of shape ``(..., m, n)``.
    """
    if is_tracing():  # A compiler makes one loop of these.
        weight, rate = (c.to(u)[..., None, None, :].unbind(-1) for c in (weight, rate))  # type: ignore[assignment]
        terms = [
            w * (-r * u).clamp_min(_LOWEST_EXPONENT).exp()
            for w, r in zip(weight, rate, strict=True)
        ]
        return sum(terms[1:], terms[0])
    if u.numel() < _CHUNK // 8 or any(c.requires_grad or c.ndim > 1 for c in (weight, rate)):
        weight, rate = (c.to(u)[..., None, None, :] for c in (weight, rate))
        return (weight * (-rate * u[..., None]).clamp_min(_LOWEST_EXPONENT).exp()).sum(-1)
    return _ExponentialSum.apply(u, weight, rate, torch.is_grad_enabled() and u.requires_grad)


class _ExponentialSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, weight: Tensor, rate: Tensor, with_slope: bool) -> Tensor:
        flat, terms = u.reshape(-1), list(zip(weight.tolist(), rate.tolist(), strict=True))
        value, slope = torch.zeros_like(flat), flat.new_zeros(len(flat) * with_slope)
        size = _CHUNK if u.is_cpu else len(flat)
        scratch = flat.new_empty(min(size, len(flat)))
        for start in range(0, len(flat), size):
            part, values, slopes = (a[start : start + size] for a in (flat, value, slope))
            for w, r in terms:
                term = torch.mul(part, -r, out=scratch[: len(part)])
                values.add_(term.clamp_min_(_LOWEST_EXPONENT).exp_(), alpha=w)
                if with_slope:
                    slopes.add_(term, alpha=-w * r)
        ctx.save_for_backward(u, slope, weight, rate)
        return value.view(u.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        u, slope, weight, rate = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative is wanted.
            slope = exponential_sum(u, -weight * rate, rate)
        return grad * slope.view(u.shape), None, None, None
