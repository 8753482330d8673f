"""The wide limit's hot loop: a mixture of RBF kernels, with its slope, in cache-sized chunks."""

from functools import partial

import torch
from torch import Tensor

from .._util.tracing import is_tracing
from .chunks import by_entries, in_one_pass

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
    both = partial(by_entries, partial(_fill, weight.tolist(), rate.tolist()), _CHUNK)
    return in_one_pass(u, both, lambda u: exponential_sum(u, -weight * rate, rate))


def _fill(
    weights: list[float], rates: list[float], u: Tensor, value: Tensor, slope: Tensor
) -> None:
    term, value, slope = torch.empty_like(u), value.zero_(), slope.zero_()
    for w, r in zip(weights, rates, strict=True):
        value.add_(torch.mul(u, -r, out=term).clamp_min_(_LOWEST_EXPONENT).exp_(), alpha=w)
        if len(slope):
            slope.add_(term, alpha=-w * r)
