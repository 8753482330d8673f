r"""What every solver takes and gives.

A solver holds a Gaussian prior of the linear predictors :math:`\eta`, which are
``(batch, rows, channels)``. The batch has an entry for each setting of the hyperparameters. Given
a Gaussian pseudo-likelihood of each row, it returns their conditional. Where the pseudo-likelihood
curves upwards more than the prior curves down, that entry of the batch is NaN.

Wilkinson, Särkkä and Solin (2023), "Bayes-Newton methods for approximate Bayesian inference with
PSD guarantees", separate the rule that sets the pseudo-likelihood from the solver in this way.
"""

from abc import ABC, abstractmethod
from functools import cached_property, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from .._util.tracing import is_tracing


class Marginals(NamedTuple):
    """Each row's Gaussian: ``(..., rows, channels)`` and ``(..., rows, channels, channels)``."""

    mean: Tensor
    covariance: Tensor

    @property
    def sd(self) -> Tensor:
        return self.covariance.diagonal(dim1=-2, dim2=-1).clamp_min(0).sqrt()


class PseudoLikelihood(NamedTuple):
    r""":math:`\exp(b^\top \eta - \eta^\top W \eta / 2)` for each row, as :math:`(W, b)`."""

    precision: Tensor
    shift: Tensor

    @classmethod
    def about(cls, mean: Tensor, gradient: Tensor, precision: Tensor) -> "PseudoLikelihood":
        """The one whose logarithm has this ``gradient`` at ``mean``."""
        return cls(precision, gradient + times(precision, mean))

    def gradient(self, at: Tensor) -> Tensor:
        """Of its logarithm."""
        return self.shift - times(self.precision, at)

    def toward(self, other: "PseudoLikelihood", rate: Tensor) -> "PseudoLikelihood":
        """A damped step, with a rate for each entry of the batch."""
        rate = rate[:, None, None]
        precision = self.precision + rate[..., None] * (other.precision - self.precision)
        return PseudoLikelihood(precision, self.shift + rate * (other.shift - self.shift))

    def log_concave(self, mean: Tensor) -> "PseudoLikelihood":
        """With no upward curvature, and the same gradient at ``mean``."""
        values, vectors = eigh(self.precision)
        added = vectors * (-values).clamp_min(0).unsqueeze(-2) @ vectors.mT
        return PseudoLikelihood(self.precision + added, self.shift + times(added, mean))

    def cavity(self, marginals: Marginals) -> Marginals:
        """Each row's predictors given all the other rows."""
        mean, covariance = marginals
        system = torch.eye(mean.shape[-1]).to(mean) - covariance @ self.precision
        widened = torch.linalg.solve_ex(system, covariance).result
        return Marginals(mean - times(widened, self.gradient(mean)), widened)


class Conditional(ABC):
    r"""The posterior :math:`q` under a pseudo-likelihood :math:`t`.

    ``mean`` is that of the predictors. ``complexity`` is :math:`\log t(\text{mean})` less the log
    normaliser: minus the logarithm of MacKay's Occam factor. The log marginal likelihood of
    Gaussian rows is therefore their log-likelihood at the mean, less the complexity.
    """

    pseudo: PseudoLikelihood
    mean: Tensor
    complexity: Tensor

    @property
    def inner(self) -> "Conditional":
        """That of the solver, which is without what its design misses."""
        return self

    @cached_property
    @torch.no_grad()
    def marginals(self) -> Marginals:
        return Marginals(self.mean, self._covariance())

    @abstractmethod
    def surrogate(self) -> Tensor:
        """A scalar with the log normalisers' gradient by whatever the prior was made from."""

    @abstractmethod
    def _covariance(self) -> Tensor: ...


class Solver(ABC):
    # As a design has it. It is left to ``missed.conditioned``.
    missed: Tensor | None = None

    def admissible(self, pseudo: PseudoLikelihood, mean: Tensor) -> PseudoLikelihood:
        """The nearest that it can take, with the same gradient at ``mean``."""
        return pseudo

    @abstractmethod
    def condition(self, pseudo: PseudoLikelihood) -> Conditional: ...


def times(matrices: Tensor, vectors: Tensor) -> Tensor:
    """For many small matrices, a column at a time is far faster than a product or a sum."""
    if vectors.shape[-1] > 8:
        return (matrices @ vectors[..., None])[..., 0]
    return reduce(torch.add, map(torch.mul, matrices.unbind(-1), vectors[..., None].unbind(-2)))


def product(blocks: Tensor, others: Tensor) -> Tensor:
    """A batched product has an overhead for each block, which would outweigh one of size one."""
    return blocks * others if blocks.shape[-1] == 1 else blocks @ others


def inverse_of_root(roots: Tensor) -> Tensor:
    if roots.shape[-1] == 1:
        return 1 / roots
    identity = torch.eye(roots.shape[-1]).to(roots).expand_as(roots)
    return torch.linalg.solve_triangular(roots, identity, upper=False)


def eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """A matrix that is not finite gets NaN for its values."""
    if matrices.shape[-1] == 1:
        return matrices[..., 0], torch.ones_like(matrices)
    values, vectors = torch.linalg.eigh(matrices.nan_to_num(0, 0, 0))
    return values + 0 * matrices.sum(-1), vectors


def cholesky(matrices: Tensor) -> Tensor:
    """A matrix that is not positive definite gets a factor with NaN on its diagonal."""
    if matrices.shape[-1] == 1:
        return matrices.sqrt()
    root, info = torch.linalg.cholesky_ex(matrices)
    if is_tracing() or info.any():
        return root * torch.where(info == 0, 1.0, torch.nan).to(root)[..., None, None]
    return root


def log_diagonal(roots: Tensor) -> Tensor:
    """The sum over all but the batch, which is half the log determinant of what was factored."""
    return roots.diagonal(dim1=-2, dim2=-1).log().flatten(1).sum(1)
