"""Loops that work on a cache-full at a time: of rows, or of an elementwise function's entries."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._util.heap import chunk_size, join_rows

Function = Callable[[Tensor], Tensor]
# Writes the values of some entries, and their slopes unless that tensor is empty.
Fill = Callable[[Tensor, Tensor, Tensor], None]


def by_rows(function: Function, x: Tensor, at_once: int, axis: int = -2) -> Tensor:
    """``function`` of ``(..., rows, columns)``, whose result has the rows on ``axis``."""
    if len(chunks := x.split(chunk_size(at_once, x), -2)) == 1:
        return function(x)
    return join_rows(({0: function(chunk)} for chunk in chunks), {0: axis}, x.shape[-2])[0]


def by_entries(fill: Fill, at_once: int, u: Tensor, with_slope: bool) -> tuple[Tensor, Tensor]:
    """An elementwise function and its slope, in one pass. An accelerator takes all at once."""
    flat = u.reshape(-1)
    value, slope = torch.empty_like(flat), flat.new_empty(len(flat) * with_slope)
    size = at_once if u.is_cpu else max(len(flat), 1)
    for start in range(0, len(flat), size):
        fill(*(one[start : start + size] for one in (flat, value, slope)))
    return value.view(u.shape), slope.view(u.shape if with_slope else 0)


def in_one_pass(
    u: Tensor, value_and_slope: Callable[[Tensor, bool], tuple[Tensor, Tensor]], slope: Function
) -> Tensor:
    """The value, whose gradient is then one product. Only a second derivative calls ``slope``."""
    return _OnePass.apply(u, value_and_slope, slope, torch.is_grad_enabled() and u.requires_grad)


class _OnePass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, u: Tensor, both: Any, slope_alone: Function, with_slope: bool) -> Tensor:
        value, slope = both(u, with_slope)
        ctx.save_for_backward(u, slope)
        ctx.slope_alone = slope_alone
        return value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        u, slope = ctx.saved_tensors
        return grad * (ctx.slope_alone(u) if torch.is_grad_enabled() else slope), None, None, None
