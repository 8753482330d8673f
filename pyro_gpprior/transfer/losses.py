"""Distances between a target's functions and a network's."""

import torch
from torch import Tensor

from .targets import matrix_root


class WassersteinLoss:
    r"""The squared 2-Wasserstein distance per point to a fixed centred Gaussian, over its variance.

    .. math:: \mathrm{tr}(A + B - 2 (A^{1/2} B A^{1/2})^{1/2})

    Both sides get white noise of relative variance ``nugget``, and only eigenvalues are
    differentiated, so the gradient is finite on singular covariances and repeated eigenvalues.
    """

    def __init__(self, target: Tensor, nugget: float = 1e-4) -> None:
        self.variance = target.diagonal().mean()
        self._noise = nugget * torch.eye(len(target), dtype=target.dtype)
        self._target = target / self.variance + self._noise
        self._root = matrix_root(self._target)
        self._floor = nugget**2 / 4

    def __call__(self, covariance: Tensor) -> Tensor:
        if not covariance.isfinite().all():
            return covariance.sum().abs() * torch.inf
        other = covariance / self.variance + self._noise
        eigenvalues = torch.linalg.eigvalsh(self._root.T @ other @ self._root)
        overlap = eigenvalues.clamp_min(self._floor).sqrt().sum()
        return (self._target.trace() + other.trace() - 2 * overlap) / len(other)


def squared_wasserstein(a: Tensor, b: Tensor) -> float:
    """The distance per point with no added noise, for scoring."""
    overlap = torch.linalg.svdvals(matrix_root(a).T @ matrix_root(b)).sum()
    return max(float(a.trace() + b.trace() - 2 * overlap) / len(a), 0.0)


def relative_error(target: Tensor, covariance: Tensor) -> Tensor:
    return (covariance - target).norm() / target.norm().clamp_min(1e-300)


def kl_per_row(target: Tensor, covariance: Tensor, noise_scales: Tensor) -> Tensor:
    """KL(target, network) over the rows, with Gaussian noise of each scale added to both."""
    (a, u), (b, v) = torch.linalg.eigh(target), torch.linalg.eigh(covariance)
    a, b = a.clamp_min(0), b.clamp_min(0)
    # The squared overlaps are doubly stochastic, which makes every term of the sum positive.
    overlaps, gaps = (u.T @ v).square(), a[:, None] - b
    excesses = (gaps / (b + noise) for noise in noise_scales.square())  # Each fits the cache.
    return torch.stack([e.sub_(e.log1p()).mul_(overlaps).sum() for e in excesses]) / (2 * len(a))


def moment_penalty(draws: Tensor, target_draws: Tensor) -> Tensor:
    """Squared differences of each draw's variance, skewness and kurtosis across the inputs."""
    return (_mean_moments(draws) - _mean_moments(target_draws)).square().sum()


def _mean_moments(draws: Tensor) -> Tensor:
    centred = draws - draws.mean(1, keepdim=True)
    variance = centred.square().mean(1, keepdim=True)
    standard = centred / (variance + 1e-12).sqrt()
    return torch.stack([variance.mean(), standard.pow(3).mean(), standard.pow(4).mean()])
