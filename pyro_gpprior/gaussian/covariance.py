"""The covariance of output weights that learn from a few rows at a time, with no new factor."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Covariance:
    r""":math:`(L L^\top)^{-1} - U U^\top`, for each of some sets of hyperparameters.

    ``root`` is :math:`L`, for the weights at ``places``. The others have since been added, with a
    variance of one. ``explained`` is :math:`U`, ``(sets, weights, rows since)``.
    """

    root: Tensor
    places: Tensor
    explained: Tensor

    @classmethod
    def of(cls, root: Tensor) -> "Covariance":
        return cls(root, torch.arange(root.shape[-1], device=root.device), root[..., :0])

    def grown(self, places: Tensor, size: int) -> "Covariance":
        """With the present weights at ``places``, among ``size``."""
        explained = self.explained.new_zeros(len(self.root), size, self.explained.shape[-1])
        explained[:, places] = self.explained
        return Covariance(self.root, places[self.places], explained)

    def observe(self, design: Tensor, targets: Tensor, draws: Tensor) -> "Covariance":
        """Given rows with a noise of one. Matheron's rule moves the ``draws`` in place.

        The shapes are ``(sets, rows, weights)``, ``(sets, draws or 1, rows)`` and
        ``(sets, draws, weights)``.
        """
        across = design.mT.clone()
        half = torch.linalg.solve_triangular(self.root, across[:, self.places], upper=False)
        across[:, self.places] = torch.linalg.solve_triangular(self.root.mT, half, upper=True)
        across -= self.explained @ (design @ self.explained).mT
        root = torch.linalg.cholesky(design @ across + torch.eye(design.shape[1]).to(design))
        misfit = targets - draws @ design.mT
        gain, white = (
            torch.linalg.solve_triangular(root.mT, one, upper=True, left=False)
            for one in (across, misfit - torch.randn_like(misfit))
        )
        draws.baddbmm_(white, gain.mT)
        explained = torch.cat([self.explained, gain], -1)
        if explained.shape[-1] > 2 * explained.shape[-2]:
            explained = torch.linalg.qr(explained.mT, mode="r").R.mT
        return replace(self, explained=explained)
