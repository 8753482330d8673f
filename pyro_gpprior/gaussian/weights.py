"""The posterior of a function's output weights, in which it is linear. All in float64."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

# Beyond it, rounding rivals the identity that is added to the Gram matrix.
_LARGEST_TRACE = 1e14
_DRAWN_AT_ONCE = 2**22


class WeightPosterior(ABC):
    r"""Standard normal weights, given a log-likelihood :math:`c + h^\top w - w^\top P w / 2`.

    .. math:: w \mid y \sim N((I + P)^{-1} h, (I + P)^{-1})

    :class:`LinearGaussian` is made from rows, and :class:`Quadratic` from :math:`(P, h, c)`. The
    sum of two has seen the data of both.
    """

    @property
    @abstractmethod
    def mean(self) -> Tensor:
        """``(..., weights)``."""

    @abstractmethod
    def sample(self, count: int) -> Tensor:
        """``(count, ..., weights)``."""

    @abstractmethod
    def log_evidence(self) -> Tensor:
        """The log-likelihood with the weights integrated out, ``(...)``."""

    @abstractmethod
    def quadratic(self) -> "Quadratic":
        """The same posterior, without its rows."""

    def __add__(self, other: "WeightPosterior") -> "Quadratic":
        a, b = self.quadratic(), other.quadratic()
        sums = a.precision + b.precision, a.shift + b.shift, a.constant + b.constant
        return a.like(*sums)


@dataclass(frozen=True, eq=False)
class Quadratic(WeightPosterior):
    """From the likelihood's :math:`P`, ``(..., weights, weights)``, :math:`h` and :math:`c`."""

    precision: Tensor
    shift: Tensor
    constant: Tensor | float = 0.0

    @cached_property
    def root(self) -> Tensor:
        r""":math:`L` with :math:`L L^\top = I + P`."""
        _check_resolvable(self.precision)
        identity = torch.eye(self.shift.shape[-1], dtype=self.shift.dtype, device=self.shift.device)
        return torch.linalg.cholesky_ex(self.precision + identity).L

    def like(self, precision: Tensor, shift: Tensor, constant: Tensor | float = 0.0) -> "Quadratic":
        """Another of this one's structure."""
        return replace(self, precision=precision, shift=shift, constant=constant)

    @cached_property
    def mean(self) -> Tensor:
        return self.solve(self.shift[..., None])[..., 0]

    def trace(self) -> Tensor:
        return self.precision.trace()

    def times(self, vector: Tensor) -> Tensor:
        """:math:`P v`."""
        return self.precision @ vector

    def solve(self, vectors: Tensor) -> Tensor:
        """:math:`(I + P)^{-1} V`, for ``(..., weights, n)``."""
        return torch.cholesky_solve(vectors, self.root)

    def nats(self, step: Tensor) -> Tensor:
        """What the log density loses by a step from the mean."""
        return step @ (step + self.times(step)) / 2

    def deviations(self, white: Tensor) -> Tensor:
        r""":math:`L^{-\top} \epsilon`: steps from the mean, for columns of white noise."""
        return torch.linalg.solve_triangular(self.root.mT, white, upper=True)

    def deviation(self, white: Tensor) -> Tensor:
        return self.deviations(white[..., None])[..., 0]

    def root_diagonal(self) -> Tensor:
        return self.root.diagonal(dim1=-2, dim2=-1)

    def half_log_det(self) -> Tensor:
        return self.root_diagonal().log().sum(-1)

    def is_proper(self) -> bool:
        return bool(self.root_diagonal().min() > 0)

    def growth(self, precision: Tensor) -> float:
        """The Frobenius norm of another ``precision``, where this posterior's is the identity."""
        half = torch.linalg.solve_triangular(self.root, precision, upper=False)
        return torch.linalg.solve_triangular(self.root, half.T, upper=False).norm().item()

    def sample(self, count: int) -> Tensor:
        # As columns, the draws share one solve.
        white = self.mean.new_empty(*self.mean.shape, count).normal_()
        return self.mean + self.deviations(white).movedim(-1, 0)

    def log_evidence(self) -> Tensor:
        return self.constant + (self.shift * self.mean).sum(-1) / 2 - self.half_log_det()

    def quadratic(self) -> "Quadratic":
        return self

    def is_well_defined(self) -> bool:
        """Whether the likelihood leaves half of the prior's precision in every direction."""
        identity = torch.eye(self.shift.shape[-1]).to(self.shift)
        return not torch.linalg.cholesky_ex(self.precision.detach() + identity / 2).info.any()

    def tempered(self, beta: float) -> "Quadratic":
        """With the likelihood to the power ``1 / beta``."""
        return self.like(self.precision / beta, self.shift / beta, self.constant / beta)


class LinearGaussian(WeightPosterior):
    r"""From rows :math:`r \sim N(\Phi w, \mathrm{diag}(\sigma^2))`, so :math:`P = A^\top A`.

    :math:`A` is ``features``, ``(..., rows, weights)``, over ``noise``, which like ``residual`` is
    ``(..., rows)``. It factors whichever of :math:`I + A A^\top` and :math:`I + P` is smaller.
    """

    def __init__(self, features: Tensor, noise: Tensor, residual: Tensor) -> None:
        self.noise = noise.double().unsqueeze(-1)
        self.design = design = features / self.noise
        self.residual = residual.unsqueeze(-1) / self.noise
        self.by_rows = design.shape[-2] <= design.shape[-1]
        gram = design @ design.mT if self.by_rows else design.mT @ design
        gram.diagonal(dim1=-2, dim2=-1).add_(1)
        _check_resolvable(gram)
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

    @property
    def mean(self) -> Tensor:
        return self.best_fit[0].squeeze(-1)

    def quadratic(self) -> Quadratic:
        design, residual = self.design, self.residual
        constant = -((residual.square() + math.log(math.tau)) / 2 + self.noise.log()).sum((-2, -1))
        return Quadratic(design.mT @ design, (design.mT @ residual).squeeze(-1), constant)

    def log_evidence(self) -> Tensor:
        # As a sum of squares, the quadratic form loses no digits when the noise is small.
        weights, misfit = self.best_fit
        by_row = (misfit.square() / 2 + self.noise.log()).sum((-2, -1))
        log_det = self.root.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        constant = self.design.shape[-2] * math.log(math.tau) / 2
        return -(by_row + weights.square().sum((-2, -1)) / 2 + log_det + constant)

    def sample(self, count: int) -> Tensor:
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


def _check_resolvable(gram: Tensor) -> None:
    check_signal(gram.diagonal(dim1=-2, dim2=-1).sum(-1))


def check_signal(trace: Tensor) -> None:
    """``trace`` is the sum of the rows' variances, each over its noise's."""
    if trace.max() > _LARGEST_TRACE:
        # Pyro's samplers count an error with the word "singular" as a divergence.
        raise torch.linalg.LinAlgError(
            "The noise is so small beside the signal that their covariance is singular in float64, "
            "and no jitter is added. Raise the noise's scale, or give it a prior that keeps it "
            "from zero."
        )
