"""Bayesian linear regression on given features, as a layer's ``marginal`` needs it, in float64.

Rasmussen and Williams (2006), "Gaussian processes for machine learning", sections 2.1 and 5.4.
"""

import math
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

# Beyond it, rounding rivals the identity that is added to the Gram matrix.
_LARGEST_TRACE = 1e14
_DRAWN_AT_ONCE = 2**22


class TooPrecise(torch.linalg.LinAlgError):
    """No choice of coordinates or method would mend it."""


class LinearGaussian:
    r"""Standard normal weights, given rows :math:`r \sim N(\Phi w, \mathrm{diag}(\sigma^2))`.

    :math:`A` is ``features``, ``(..., rows, weights)``, over ``noise``, which like ``residual`` is
    ``(..., rows)``. It factors the smaller of :math:`I + A A^\top` and :math:`I + A^\top A`.
    """

    def __init__(self, features: Tensor, noise: Tensor, residual: Tensor) -> None:
        self.noise = noise.double().unsqueeze(-1)
        self.design = design = features / self.noise
        self.residual = residual.unsqueeze(-1) / self.noise
        self.by_rows = design.shape[-2] <= design.shape[-1]
        gram = design @ design.mT if self.by_rows else design.mT @ design
        gram.diagonal(dim1=-2, dim2=-1).add_(1)
        check_signal(gram.diagonal(dim1=-2, dim2=-1).sum(-1))
        self.root = torch.linalg.cholesky(gram)

    def fit(self, residual: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior mean of the weights, and what it leaves of ``residual``."""
        if self.by_rows:
            misfit = torch.cholesky_solve(residual, self.root)
            return self.design.mT @ misfit, misfit
        weights = torch.cholesky_solve(self.design.mT @ residual, self.root)
        return weights, residual - self.design @ weights

    @cached_property
    def best_fit(self) -> tuple[Tensor, Tensor]:
        return self.fit(self.residual)

    def log_evidence(self) -> Tensor:
        """The log marginal likelihood, ``(...)``."""
        # As a sum of squares, the quadratic form loses no digits when the noise is small.
        weights, misfit = self.best_fit
        by_row = (misfit.square() / 2 + self.noise.log()).sum((-2, -1))
        log_det = self.root.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        constant = self.design.shape[-2] * math.log(math.tau) / 2
        return -(by_row + weights.square().sum((-2, -1)) / 2 + log_det + constant)

    def sample(self, count: int) -> Tensor:
        """``(count, ..., weights)``."""
        *batch, rows, _ = self.residual.shape
        draws = []
        for part in torch.arange(count).split(max(1, _DRAWN_AT_ONCE // self.residual.numel())):
            prior = self.residual.new_empty(*batch, self.design.shape[-1], len(part)).normal_()
            noise = self.residual.new_empty(*batch, rows, len(part)).normal_()
            # Matheron's rule: correct a prior draw by the fit to what it leaves unexplained.
            draws.append(prior + self.fit(self.residual - self.design @ prior - noise)[0])
        return torch.cat(draws, -1).movedim(-1, 0)

    def leave_one_out_log_prob(self) -> Tensor:
        precision, misfit = self.precision_diagonal(), self.best_fit[1]
        log_prob = ((precision / math.tau).log() - misfit.square() / precision) / 2
        return (log_prob - self.noise.log()).squeeze(-1)

    @cached_property
    def inverse(self) -> Tensor:
        return torch.cholesky_inverse(self.root)

    @cached_property
    def solved_design(self) -> Tensor:
        return self.inverse @ self.design if self.by_rows else self.design @ self.inverse

    def precision_diagonal(self) -> Tensor:
        if self.by_rows:
            return self.inverse.diagonal(dim1=-2, dim2=-1).unsqueeze(-1)
        return 1 - (self.solved_design * self.design).sum(-1, keepdim=True)


class LogEvidence(torch.autograd.Function):
    """``LinearGaussian.log_evidence`` with its gradient in closed form, at a third of the cost."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, noise: Tensor, residual: Tensor) -> Tensor:
        ctx.save_for_backward(features, noise, residual)
        ctx.system = LinearGaussian(features, noise, residual)
        return ctx.system.log_evidence()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, Tensor]:
        # A second derivative needs the system again, this time with its history.
        system = LinearGaussian(*ctx.saved_tensors) if torch.is_grad_enabled() else ctx.system
        (weights, misfit), scale = system.best_fit, grad[..., None, None] / system.noise
        by_features = by_noise = None
        if ctx.needs_input_grad[0]:
            by_features = torch.addcmul(system.solved_design, misfit, weights.mT, value=-1) * -scale
        if ctx.needs_input_grad[1]:
            by_noise = ((misfit.square() - system.precision_diagonal()) * scale).squeeze(-1)
        return by_features, by_noise, (-misfit * scale).squeeze(-1)


def check_signal(trace: Tensor) -> None:
    """``trace`` is the sum of the rows' variances, each over its noise's."""
    if trace.max() > _LARGEST_TRACE:
        # Pyro's samplers count an error with the word "singular" as a divergence.
        raise TooPrecise(
            "The noise is so small beside the signal that their covariance is singular in float64, "
            "and no jitter is added. Raise the noise's scale, or give it a prior that keeps it "
            "from zero."
        )
