"""The density of Gaussian rows with layers in their mean, and their output weights summed out."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._util.tracing import is_tracing
from ...network.anchors import AnchoredBlock
from ...network.architecture import Setting
from ...network.arrow import GroupedRows
from ...network.chosen import ChosenBasis
from ...network.network import Network
from ...network.weights import LinearGaussian, LogEvidence, Quadratic, check_signal
from ...network.wide import WideKernel

# The kernel's own matrix takes one factor. Features take two, and several solves and products.
_ROWS_AN_ANCHOR = 3
# A chain keeps this far from where the weights could no longer be drawn.
_MARGIN = 10


class Term(NamedTuple):
    """A layer's share of the mean: ``features`` times its weights.

    Where that is ``slope`` times the layer at ``x``, its kernel can stand in for the features.
    """

    features: Tensor
    network: Network
    setting: Setting
    x: Tensor | None
    slope: Tensor | None = None

    @property
    def has_kernel(self) -> bool:
        basis = self.network.basis
        is_wide = isinstance(basis, ChosenBasis) and self.x is not None and self.x.ndim == 2
        return is_wide and all(isinstance(part, AnchoredBlock) for part in basis.parts)  # type: ignore[attr-defined]

    def covariance(self) -> Tensor:
        if self.x is None or not self.has_kernel:
            return (features := self.features.double()) @ features.T
        x, network = self.x.double(), self.network
        parts = [WideKernel(block, self.setting)(x, x) for block in network.architecture.blocks]
        parts += [gain**2 for gain in network.bias_gains(x, self.setting) if gain is not None]
        total = sum(parts[1:], parts[0]).reshape(len(x), len(x))
        return total if self.slope is None else total * self.slope * self.slope[:, None]


def log_evidence(terms: Sequence[Term], noise: Tensor, residual: Tensor) -> Tensor:
    """In the form that costs least at each step, for ``(rows,)`` of noise and residuals."""
    features = torch.cat([term.features for term in terms], -1) if terms[1:] else terms[0].features
    (rows, columns), is_even = features.shape, noise.stride(0) == 0
    if is_tracing() and is_even and not features.requires_grad:
        return _by_spectrum(features.double(), noise[0].double(), residual)
    if any(term.has_kernel for term in terms) and rows <= _ROWS_AN_ANCHOR * columns:
        covariances = [term.covariance() for term in terms]
        total = sum(covariances, torch.diag_embed(noise.double().square()))
        check_signal(_MARGIN * (total.diagonal() / noise.double().square()).sum())
        return _ByCovariance.apply(total, residual)
    return LogEvidence.apply(features, noise, residual)


def draw_weights(terms: Sequence[Term], noise: Tensor, residual: Tensor) -> Tensor:
    """Those of each term, one after another."""
    system = LinearGaussian(torch.cat([term.features for term in terms], -1), noise, residual)
    like: dict[str, Any] = {"dtype": torch.float64, "device": noise.device}
    white, prior = (torch.randn(size, 1, **like) for size in system.design.shape)
    return (prior + system.fit(system.residual - system.design @ prior - white)[0])[:, 0]


def grouped_posterior(rows: GroupedRows, noise: Tensor, residual: Tensor) -> Quadratic:
    precision = noise.double() ** -2
    found = rows.quadratic(precision[:, None, None], (precision * residual)[:, None])
    check_signal(_MARGIN * found.trace())
    constant = ((precision / math.tau).log() - precision * residual.square()).sum() / 2
    return found.like(found.precision, found.shift, constant)


def _by_spectrum(features: Tensor, noise: Tensor, residual: Tensor) -> Tensor:
    """A graph holds the decomposition of fixed features as a constant, so a step needs none."""
    axes, values, _ = torch.linalg.svd(features, full_matrices=False)
    check_signal(_MARGIN * values.square().sum() / noise.square())
    along, variances = residual @ axes, values.square() + noise.square()
    total = (along.square() / variances + variances.log()).sum()
    if spare := len(residual) - len(values):
        total = (
            total + (residual - axes @ along).square().sum() / noise**2 + 2 * spare * noise.log()
        )
    return -(total + len(residual) * math.log(math.tau)) / 2


class _ByCovariance(torch.autograd.Function):
    """A normal's log density, whose gradient in closed form takes one inverse."""

    @staticmethod
    def forward(ctx: Any, covariance: Tensor, residual: Tensor) -> Tensor:
        root = torch.linalg.cholesky(covariance)
        solved = torch.cholesky_solve(residual[:, None], root)[:, 0]
        ctx.save_for_backward(root, solved)
        constant = len(residual) * math.log(math.tau)
        return -(residual @ solved + constant) / 2 - root.diagonal().log().sum()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        root, solved = ctx.saved_tensors
        return (solved[:, None] * solved - torch.cholesky_inverse(root)) * (
            grad / 2
        ), -grad * solved
