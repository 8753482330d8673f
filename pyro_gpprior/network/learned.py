"""A hidden layer that was learned from many rows, and that knows where those rows were."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .architecture import Architecture, Setting
from .backend import product
from .bases import Basis, Weights
from .blocks import Block
from .chunks import Function, by_rows
from .cosine_sum import cos_and_sin
from .maps import Tasks
from .neighbours import LocalProcess, Neighbours, unexplained
from .wide import WideKernel

_ANGLES_AT_ONCE = 2**18
_ROWS_AT_ONCE = 1024


def is_learnable(architecture: Architecture, block: Block) -> bool:
    """Whether the block's kernel has a spectrum that is centred on zero.

    A factor of tasks may multiply it: its coordinates give each task its own phases.
    """
    others = [f for f in block.factors if not isinstance(f.map, Tasks)]
    found = [architecture.units[f.unit].is_spectral and not f.map.has_phase for f in others]
    return bool(found) and all(found)


class LearnedBlock:
    r""":math:`h(x) = \sigma M^{-1/2} \sum_{j=1}^M a_j \cos \omega_j z(x) + b_j \sin \omega_j z(x)`.

    Waves never die away. So if the state has training ``rows``, a draw is

    .. math:: f(x) = (1 - t)\, h(x) + \sqrt{t}\, g(x)

    for a prior network :math:`g`, where :math:`t(x)` is the share of the prior's variance that the
    nearest rows leave, less the ``usual`` share, and at least what the nearest point between
    ``low`` and ``high`` leaves. The share that is ``missed`` even among the rows widens
    :math:`g`. With ``residuals``, a :class:`LocalProcess` of them corrects :math:`h` first, and its
    variance, less the ``noise``, does that.
    """

    def __init__(self, block: Block, state: Mapping[str, Tensor]) -> None:
        self.block, self.state = block, state
        self.size = 2 * state["frequencies"].shape[-1]
        self.prior_width = 256 if "rows" in state else 0

    def features(self, x: Tensor, setting: Setting) -> Tensor:
        kernel = WideKernel(self.block, setting)
        angles = kernel.coordinates(x) @ self.state["frequencies"].to(x)
        return torch.cat([angles.cos(), angles.sin()], -1).mul_(self._gain(kernel, x))

    def function(self, setting: Setting, weight: Tensor, prior: Function | None) -> Function:
        kernel = WideKernel(self.block, setting)

        def function(x: Tensor) -> Tensor:
            z, frequencies = kernel.coordinates(x), self.state["frequencies"].to(x)
            if self.block.has_tasks:
                value = waves(z, frequencies, weight.to(x)) * self._gain(kernel, x)
            else:
                value = waves(z, frequencies, weight.to(x) * self._gain(kernel, x))
            if prior is None:
                return value
            flat, departure = x.reshape(-1, x.shape[-1]).double(), partial(self._departure, kernel)
            parts = by_rows(departure, flat, _ROWS_AT_ONCE, -1).to(x)
            kept, offset, spread = parts.view(3, *x.shape[:-1], 1)
            return kept * value + offset + spread * prior(x)

        return function

    def _departure(self, kernel: WideKernel, x: Tensor) -> Tensor:
        """For each row: the factor of :math:`h`, a term to add, and the factor of :math:`g`."""
        state = {name: value.to(x.device) for name, value in self.state.items()}
        if "_neighbours" not in vars(self):
            self._neighbours = Neighbours(kernel.coordinates(state["rows"]), state["metric"])
        near = self._neighbours.of(z := kernel.coordinates(x))
        rows, variance = state["rows"][near].double(), kernel.variance(x).clamp_min(1e-300)
        left = unexplained(kernel, x, rows, state["noise"])
        away = ((left - state["usual"]) / (1 - state["usual"])).clamp(0, 1)
        edge = x.clamp(state["low"], state["high"])
        beyond = 1 - (kernel(x[:, None], edge[:, None])[:, 0, 0] / variance).square()
        away = torch.maximum(away, beyond)
        kept, offset, extra = 1 - away, 0 * away, (1 - away) * state.get("missed", 0)
        if "residuals" in state:
            local = LocalProcess(state["metric"], state["local"])
            mean, total = local.predict(
                kernel.coordinates(rows) - z[:, None], state["residuals"][near]
            )
            total = total.clamp_min(state.get("least", 0))
            extra = kept * (total - state["noise"]).clamp_min(0) / variance
            kept, offset = kept * local.trust, kept * mean
        # The root's slope is infinite at zero.
        return torch.stack([kept, offset, (away + extra).clamp_min(1e-16).sqrt()])

    def _gain(self, kernel: WideKernel, x: Tensor) -> Tensor:
        if self.block.has_tasks:
            return (_variances(kernel, x).detach() / (self.size // 2)).sqrt()
        # The hyperparameters are held, and the kernel stationary.
        if "_variance" not in vars(self):
            self._variance = _variances(kernel, x.reshape(-1, x.shape[-1])).detach()
        return (self._variance.to(x) / (self.size // 2)).sqrt()


class LearnedBasis(Basis):
    """At a given width, the frequencies travel in the draws, so that any Pyro code can use them.

    They fill the start of each block's share of ``hidden_weight``, which keeps its sampled shape.
    """

    def __init__(self, architecture: Architecture, widths: tuple[int, ...], seed: int = 0) -> None:
        super().__init__(architecture, widths)
        sizes = [sum(factor.size for factor in block.factors) for block in architecture.blocks]
        self._shares = [size * width for size, width in zip(sizes, widths, strict=True)]
        self.shapes = {"hidden_weight": (sum(self._shares),)}

    def blocks(
        self, x: Tensor, setting: Setting, weights: Weights
    ) -> Iterator[tuple[Tensor, Tensor]]:
        shares = weights["hidden_weight"].split(self._shares, -1)
        for block, width, share in zip(self.architecture.blocks, self.widths, shares, strict=True):
            kernel, count = WideKernel(block, setting), width // 2
            size = (z := kernel.coordinates(x)).shape[-1]
            angles = z @ share[..., : size * count].unflatten(-1, (size, count))
            units = torch.cat([angles.cos(), angles.sin(), 0 * angles[..., : width % 2]], -1)
            if block.has_tasks:
                yield units * _variances(kernel, x).sqrt(), x.new_full((1, 1), count**-0.5)
            else:
                yield units, (kernel(*[x[..., :1, :]] * 2) / count).sqrt()

    def packed(self, frequencies: Sequence[Tensor]) -> Tensor:
        pairs = zip(frequencies, self._shares, strict=True)
        return torch.cat([pad(one.flatten(), (0, share - one.numel())) for one, share in pairs])

    def padded(self, weight: Tensor, axis: int) -> Tensor:
        """With a weight for the idle unit of each odd width."""
        parts = weight.movedim(axis, -1).split([width // 2 * 2 for width in self.widths], -1)
        whole = [pad(part, (0, width % 2)) for part, width in zip(parts, self.widths, strict=True)]
        return torch.cat(whole, -1).movedim(-1, axis).contiguous()


def _variances(kernel: WideKernel, x: Tensor) -> Tensor:
    """``(..., rows, 1)``, for a block whose other factors are stationary."""
    block, setting = kernel
    tasks = [f for f in block.factors if isinstance(f.map, Tasks)]
    others = replace(block, factors=tuple(f for f in block.factors if f not in tasks))
    parts = [f.points(x, setting.values).z.square().sum(-1, keepdim=True) for f in tasks]
    return product([WideKernel(others, setting)(*[x[..., :1, :]] * 2), *parts])


def waves(z: Tensor, frequencies: Tensor, weight: Tensor) -> Tensor:
    """``[cos(z @ frequencies), sin(z @ frequencies)] @ weight``, a cache-full at a time."""
    count = frequencies.shape[-1]
    first, second = weight.split(count, -2)

    def of_rows(some: Tensor) -> Tensor:
        if frequencies.requires_grad and not z.requires_grad and z.ndim == weight.ndim == 2:
            return _TrainedWaves.apply(some, frequencies, first, second)
        cos, sin = cos_and_sin(some @ frequencies)
        return cos @ first + sin @ second

    return by_rows(of_rows, z, _ANGLES_AT_ONCE // count)


class _TrainedWaves(torch.autograd.Function):
    """For one column, the gradient needs products alone, and no pass over the angles."""

    @staticmethod
    def forward(ctx: Any, z: Tensor, frequencies: Tensor, first: Tensor, second: Tensor) -> Tensor:
        cos, sin = cos_and_sin(z @ frequencies)
        ctx.save_for_backward(z, cos, sin, first, second)
        return cos @ first + sin @ second

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, Tensor, Tensor]:
        z, cos, sin, first, second = ctx.saved_tensors
        if grad.shape[1] > 1:
            by_angles = (grad @ second.T).mul_(cos).addcmul_(grad @ first.T, sin, value=-1)
            return None, z.T @ by_angles, (grad.T @ cos).T, (grad.T @ sin).T
        by_cos, by_sin = (torch.cat([grad, grad * z], 1).T @ one for one in (cos, sin))
        return None, by_cos[1:] * second.T - by_sin[1:] * first.T, by_cos[:1].T, by_sin[:1].T
