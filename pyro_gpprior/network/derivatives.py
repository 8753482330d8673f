"""Derivatives of any order, in bounded memory, of a function that treats each row by itself."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import _set_fwd_grad_enabled, unpack_dual

from .._util.host import own_turn

# From ``(*batch, rows, inputs)`` to ``(draws, *batch, rows, ...)``. The batches may broadcast.
Function = Callable[[Tensor], Tensor]
# Gives the whole result, with each piece of the function changed as it is told.
InPieces = Callable[[Callable[[Function], Function], Tensor], Tensor]


class Derivative:
    """That of some ``order``, with a last axis of inputs for each. The function itself has zero.

    A graph keeps only ``x``, since the gradient of one order is a product with the next. So
    ``torch.func`` can follow it too, whatever the pieces do.
    """

    def __init__(self, in_pieces: InPieces, order: int = 0) -> None:
        self._in_pieces, self._order = in_pieces, order
        self._last: tuple[Tensor, Tensor] | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return _Apply.apply(x, self)

    @cached_property
    def next(self) -> "Derivative":
        return Derivative(self._in_pieces, self._order + 1)

    @own_turn()
    def compute(self, x: Tensor) -> Tensor:
        if not self._order:
            return self._in_pieces(lambda piece: piece, x)
        # A loop over the draws asks for the same slopes again and again.
        if self._last is None or not self._last[0].equal(x):
            self._last = x.detach().clone(), self._in_pieces(lambda p: partial(self._of, p), x)
        return self._last[1].detach()

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _of(self, piece: Function, x: Tensor) -> Tensor:
        value = piece(x := x.detach().clone().requires_grad_())
        for left in reversed(range(self._order)):
            value = _slopes(value, x, is_last=not left)
        return value


def _slopes(value: Tensor, x: Tensor, *, is_last: bool) -> Tensor:
    grad = partial(
        torch.autograd.grad, retain_graph=True, create_graph=not is_last, materialize_grads=True
    )
    if not value.requires_grad:
        return value.new_zeros(*value.shape, x.shape[-1])
    if value.numel() == x[..., 0].numel():  # One value a row takes one pass for all the inputs.
        return grad(value.sum(), x)[0].reshape(*value.shape, -1)
    # A backward pass is linear in its vector, so its own backward pass is a forward one.
    vector = torch.zeros_like(value, requires_grad=True)
    (pulled,) = grad(value, x, vector, create_graph=True)
    return torch.stack([grad(column.sum(), vector)[0] for column in pulled.unbind(-1)], -1)


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, derivative: Derivative) -> Tensor:
        return derivative.compute(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        x, ctx.derivative = inputs
        ctx.save_for_backward(x)
        ctx.save_for_forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        slopes = ctx.derivative.next(x).flatten(x.ndim, -2)
        # The vmap behind vectorize=True has no rule for einsum.
        pulled = (grad.reshape(*slopes.shape[:-1], 1) * slopes).sum((0, -2))
        return pulled.sum_to_size(x.shape), None

    @staticmethod
    def jvp(ctx: Any, tangent: Tensor, _: None) -> Tensor:
        # PyTorch switches forward mode off here, and an enclosing jvp would then see a constant.
        with _set_fwd_grad_enabled(True):
            slopes = ctx.derivative.next(x := unpack_dual(*ctx.saved_tensors).primal)
            return (slopes * tangent[..., *[None] * (slopes.ndim - x.ndim - 1), :]).sum(-1)

    @staticmethod
    def vmap(info: Any, axes: Any, x: Tensor, derivative: Derivative) -> tuple[Tensor, int]:
        rows = x.movedim(axes[0], -3).flatten(-3, -2)
        return derivative(rows).unflatten(rows.ndim - 1, (info.batch_size, -1)), rows.ndim - 1
