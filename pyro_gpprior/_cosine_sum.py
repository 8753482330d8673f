"""The periodic activation's hot loop: value and slope in one pass over cache-sized chunks."""

from typing import Any

import torch
from torch import Tensor

# Four float32 buffers of this length fit the L2 caches of two cores.
_CHUNK = 2**17

Terms = list[tuple[float, float, float]]


def cosine_sum(u: Tensor, amplitude: Tensor, frequency: Tensor, phase: Tensor) -> Tensor:
    """``sum_k amplitude_k cos(frequency_k u - phase_k)``, elementwise in ``u``.

    The coefficients are ``(terms,)``, or ``(..., terms)`` for ``u`` of shape ``(..., m, n)``.
    """
    coefficients = (amplitude, frequency, phase)
    trainable = torch.is_grad_enabled() and any(c.requires_grad for c in coefficients)
    if trainable or any(c.ndim > 1 for c in coefficients):
        padded = [c.to(u) if c.ndim == 1 else c.to(u)[..., None, None, :] for c in coefficients]
        terms = zip(*(c.unbind(-1) for c in padded), strict=True)
        return sum((c * torch.cos(o * u - t) for c, o, t in terms), u.new_zeros(()))
    numbers = list(zip(*(c.tolist() for c in coefficients), strict=True))
    if torch.is_grad_enabled() and u.requires_grad:
        return _CosineSum.apply(u, numbers)
    return _one_pass(u, numbers, with_slope=False)[0]


def _one_pass(u: Tensor, terms: Terms, *, with_slope: bool) -> tuple[Tensor, Tensor]:
    flat = u.detach().reshape(-1)
    value = torch.zeros_like(flat)
    slope = torch.zeros_like(flat) if with_slope else value
    size = _CHUNK if u.device.type == "cpu" else max(len(flat), 1)
    scratch = flat.new_empty(2, min(size, len(flat)))
    shifts = flat.new_tensor([-t for _, _, t in terms]).unbind()
    for part, values, slopes in zip(*(a.split(size) for a in (flat, value, slope)), strict=True):
        angle, wave = scratch[:, : len(part)]
        for (amplitude, frequency, _), shift in zip(terms, shifts, strict=True):
            torch.add(shift, part, alpha=frequency, out=angle)
            values.add_(torch.cos(angle, out=wave), alpha=amplitude)
            if with_slope:
                slopes.add_(angle.sin_(), alpha=-amplitude * frequency)
    return value.view(u.shape), slope.view(u.shape)


class _CosineSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, terms: Terms) -> Tensor:
        value, slope = _one_pass(u, terms, with_slope=True)
        ctx.terms = terms
        ctx.save_for_backward(u, slope)
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        u, slope = ctx.saved_tensors
        if torch.is_grad_enabled():
            # A second derivative is wanted. The slope is itself a sum of cosines.
            derivative = [(c * o, o, t - torch.pi / 2) for c, o, t in ctx.terms]
            slope = _CosineSum.apply(u, derivative)
        return grad * slope, None
