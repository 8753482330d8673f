r"""One solve serves other values of a kernel's hyperparameters, by swapping its weights' prior.

On fixed features, they change only the prior covariance :math:`S(\theta)` of the weights. What the
rows say of those stays the same. So a layer's first few weights, which have its broad shape, can be
solved for at any :math:`\theta` without the rows (Neiswanger and Xing 2017, "Post-inference prior
swapping"). That is where terms trade against each other, and where the evidence is skewed. The many
other weights keep their prior, and their share of the evidence is taken to be Gaussian.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from ...gaussian.solver import cholesky, log_diagonal
from ...gaussian.weight_space import Factor
from ...latent.model import LatentModel, Point
from ...latent.terms import Terms
from ...network.anchors import AnchoredBlock
from ...network.wide import WideKernel
from .. import budget
from .integrate import Proposal, Quadratic

_MOST_WEIGHTS, _MOST_LEVELS = 128, 8
# As a share of the variance. Fainter shapes follow only the amplitude: to stand for another
# lengthscale among the rows, they would have to grow wild beyond them.
_FAINT = 0.01
# These keep the tails proper: a share of the Gaussian's precision, and nats along any axis.
_LEAST_CURVATURE, _MOST_RISE = 0.005, 3.0


class _Leading(NamedTuple):
    """A block's first ``anchors``, with their ``kernel``, and their ``columns`` by level."""

    source: int
    kernel: WideKernel
    anchors: Tensor
    root: Tensor
    columns: Tensor
    faint: float

    def prior_root(self, model: LatentModel, point: Point) -> Tensor:
        z, root, identity = self.anchors, self.root, torch.eye(len(self.root)).to(self.root)
        setting = model.setting(point, self.source)[1]
        new = self.kernel._replace(setting=setting)(z, z).reshape(-1, *root.shape)
        old = root @ root.T
        gain = (new.diagonal(0, 1, 2).sum(1) / old.trace())[:, None, None]
        white = torch.linalg.solve(old + self.faint * old.diagonal().mean() * identity, root)
        return cholesky(gain * identity + white.T @ (new - gain * old) @ white)


@dataclass(frozen=True, eq=False)
class PriorSwap:
    """For the weights' Gaussian, with its ``mean`` and the ``factor`` of its precision."""

    model: LatentModel
    blocks: list[_Leading]
    factor: Factor
    mean: Tensor

    @classmethod
    def of(
        cls,
        model: LatentModel,
        theta: Tensor,
        terms: Terms,
        factor: Factor,
        mean: Tensor,
        faint: float = _FAINT,
    ) -> "PriorSwap | None":
        """``None`` if theta moves no kernel. The ``terms`` may be of more rows than the model."""
        found = list(_moving_blocks(model, model.at(theta[None]), terms))
        size = max(_MOST_WEIGHTS // sum((len(columns) for *_, columns in found), 1e-9), 1)
        blocks = []
        for source, kernel, part, columns in found:
            z = part.anchors[: int(min(size, part.size))].to(mean.device)
            root = AnchoredBlock(part.block, z).root(kernel, z)
            blocks.append(_Leading(source, kernel, z, root, columns[:, : len(z)], faint))
        swap = cls(model, blocks, factor, mean[0])
        return swap if blocks and swap._root.isfinite().all() else None

    @property
    def work(self) -> float:
        """Of one value of theta."""
        size = len(self._columns)
        return size**2 * (4 * size + budget.KERNEL_ENTRY) + budget.OPERATION * self.model.operations

    def log_density(
        self, gaussian: Proposal, wanted: Quadratic, whole: Callable[[Tensor], Tensor]
    ) -> Callable[[Tensor], Tensor]:
        """Of the latents, from which ``whole`` makes theta, and as ``wanted`` about a Gaussian."""
        mean, root = gaussian

        def swapped(latents: Tensor) -> Tensor:
            parts = whole(latents).split(self._at_once)
            return torch.cat([self._log_evidence(some) for some in parts])

        with torch.enable_grad():
            parts = (v.requires_grad_() for v in gaussian.star(wanted.stride).split(self._at_once))
            slopes = [torch.autograd.grad(swapped(some).sum(), some)[0] for some in parts]
        own = Quadratic.of(torch.cat(slopes) @ root, wanted.stride)
        slope, (sizes, axes) = own.slope - wanted.slope, torch.linalg.eigh(wanted.bend - own.bend)

        @torch.no_grad()
        def log_density(latents: Tensor) -> Tensor:
            white = solve_triangular(root.T, latents - mean, upper=True, left=False)
            # Where a kernel trades against another scale, only the sum need curve down.
            bends = ((white @ axes).square() * sizes / 2).clamp_min(-_MOST_RISE)
            fall = white @ slope + (bends + _LEAST_CURVATURE * white.square() / 2).sum(1)
            return (swapped(latents) - fall).nan_to_num(-torch.inf, -torch.inf, -torch.inf)

        return log_density

    @torch.no_grad()
    def moved(self, thetas: Tensor, means: Tensor, deviations: Tensor) -> Tensor:
        """From a mean and a deviation from it for each of ``thetas``, to a draw under its prior."""
        columns, root = self._columns, self._root
        before = means[:, columns] + deviations[:, columns]
        white = solve_triangular(root.T, deviations[:, columns], upper=True, left=False)
        shifts, after = torch.cholesky_solve(means[:, columns].T, root).T, before.clone()
        distinct, places = thetas.unique(dim=0, return_inverse=True)
        for some in torch.arange(len(distinct)).split(self._at_once):
            spreads = self._spread(self.model.at(distinct[some]))[0]
            for place, spread in zip(some, spreads, strict=True):
                if spread.isfinite().all():
                    own = places == place
                    after[own] = (shifts[own] @ spread.T + white[own]) @ spread
        regression = torch.cholesky_solve(self._covariance.T, root)
        return means + deviations + (after - before) @ regression

    def _log_evidence(self, thetas: Tensor) -> Tensor:
        """With the log prior, and up to a constant."""
        spread, half_log_det = self._spread(point := self.model.at(thetas))
        shift = torch.cholesky_solve(self.mean[self._columns, None], self._root)
        return (point.log_prior + (spread @ shift).square().sum((1, 2)) / 2 - half_log_det).cpu()

    def _spread(self, point: Point) -> tuple[Tensor, Tensor]:
        r""":math:`R` with :math:`R^\top R` the weights' covariance, and minus its Occam factor."""
        size, start = len(self._columns), 0
        prior = self.mean.new_zeros(len(point.theta), size, size)
        for block in self.blocks:
            own = block.prior_root(self.model, point)
            for _ in block.columns:
                place = slice(start, start := start + len(block.anchors))
                prior[:, place, place] = own
        identity = torch.eye(size).to(prior)
        root = cholesky(identity + prior.mT @ (self._root.cholesky_inverse() - identity) @ prior)
        return solve_triangular(root, prior.mT, upper=False), log_diagonal(root)

    @cached_property
    def _columns(self) -> Tensor:
        return torch.cat([block.columns.flatten() for block in self.blocks])

    @cached_property
    def _covariance(self) -> Tensor:
        """Of all the weights with those."""
        return self.factor.covariance_with(self._columns)

    @cached_property
    def _root(self) -> Tensor:
        return cholesky(self._covariance[self._columns])

    @property
    def _at_once(self) -> int:
        return int(budget.BATCH // max(len(self._columns) ** 2, self.model.largest)) or 1


def _moving_blocks(
    model: LatentModel, point: Point, terms: Terms
) -> Iterator[tuple[int, WideKernel, AnchoredBlock, Tensor]]:
    """Many groups know their kernel well, so their layer is left out."""
    for name, source in {call.layer: index for index, call in enumerate(model.calls)}.items():
        (levels, width), network = terms.shapes[name], terms.networks[name]
        is_moving = any(one.constant is None for one in model.structure.inputs[source].values())
        if not (network and is_moving) or levels > _MOST_LEVELS or model.has_own_kernels(source):
            continue
        setting = model.setting(point, source, 0)[1]
        table = terms.own(torch.arange(terms.size), name).view(levels, width)
        columns = table[:, : sum(network.widths)].split(network.widths, 1)
        for part, own in zip(getattr(network.basis, "parts", ()), columns, strict=False):
            if isinstance(part, AnchoredBlock):
                yield source, WideKernel(part.block, setting), part, own
