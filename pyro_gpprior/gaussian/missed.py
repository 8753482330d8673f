r"""Predictors of which the design misses a part, because its anchors are too few.

That part is short-range, so it is taken to be independent between the rows, with the covariance
:math:`D` in each. The rows then say less of the weights, and the noise no longer has to explain it.
This is the FITC approximation of Snelson and Ghahramani (2006), "Sparse Gaussian processes using
pseudo-inputs".
"""

from typing import Any

import torch
from torch import Tensor

from .solver import Conditional, PseudoLikelihood, Solver, product, times


def blurred(pseudo: PseudoLikelihood, missed: Tensor | None) -> PseudoLikelihood:
    """What it says of the predictors without their ``missed`` part."""
    return pseudo if missed is None else _shrunk(pseudo, _shrinkage(pseudo, missed)[0])


def conditioned(solver: Solver, pseudo: PseudoLikelihood) -> Conditional:
    """With what its design misses."""
    if solver.missed is None:
        return solver.condition(pseudo)
    return _WithMissed(solver, pseudo, solver.missed)


class _WithMissed(Conditional):
    """Of the whole predictors. The weights are those of the ``inner`` one, without that part."""

    def __init__(self, solver: Solver, pseudo: PseudoLikelihood, missed: Tensor) -> None:
        self.pseudo, self._missed = pseudo, missed
        self._shrinkage, log_det = _shrinkage(pseudo, missed)
        self._inner = inner = solver.condition(_shrunk(pseudo, self._shrinkage))
        self._gradient = inner.pseudo.gradient(inner.mean)
        self.mean = inner.mean + (step := times(missed, self._gradient))
        self.complexity = inner.complexity + ((step * self._gradient).sum(2) + log_det).sum(1) / 2

    @property
    def inner(self) -> Conditional:
        return self._inner

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_inner"), name)

    def surrogate(self) -> Tensor:
        precision, gradient = self.inner.pseudo.precision, self._gradient
        explained = product(product(precision, self.inner.marginals.covariance), precision)
        slopes = gradient[..., None] * gradient[..., None, :] - precision + explained
        return self.inner.surrogate() + (slopes * self._missed).sum() / 2

    def _covariance(self) -> Tensor:
        known = product(self._shrinkage.mT, self.inner.marginals.covariance)
        return product(known + self._missed, self._shrinkage)


def _shrinkage(pseudo: PseudoLikelihood, missed: Tensor) -> tuple[Tensor, Tensor]:
    r""":math:`(I + W D)^{-1}`, and each row's :math:`\log |I + W D|`."""
    system = product(pseudo.precision, missed) + torch.eye(missed.shape[-1]).to(missed)
    if system.shape[-1] == 1:
        return 1 / system, system[..., 0, 0].log()
    return torch.linalg.inv_ex(system).inverse, system.det().log()


def _shrunk(pseudo: PseudoLikelihood, shrinkage: Tensor) -> PseudoLikelihood:
    return PseudoLikelihood(product(shrinkage, pseudo.precision), times(shrinkage, pseudo.shift))
