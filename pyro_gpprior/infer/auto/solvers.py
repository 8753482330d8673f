"""The Gaussian posterior of the channels, given a Gaussian stand-in for each row's likelihood."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...network.arrow import Arrow
from ...network.bases import HIDDEN_SITES
from ...network.groups import grouped_shapes
from ...network.network import OUTPUT_SITES, Network
from ...network.weights import Quadratic
from ...network.wide import WideKernel
from .density import Density, Pass, Result, padded

# Times the prior's precision: less than this says nothing, but could not be inverted.
_LEAST_PRECISION = 1e-8
_GRAM_COLUMNS = 512


class Sites(NamedTuple):
    r""":math:`\exp(b^\top f - f^\top W f / 2)` for each row's channels :math:`f`."""

    # (rows, channels, channels) and (rows, channels).
    precision: Tensor
    shift: Tensor

    def toward(self, other: "Sites", rate: float) -> "Sites":
        return Sites(*(a.lerp(b, rate) for a, b in zip(self, other, strict=True)))

    def expected(self, moments: "Moments") -> float:
        """The mean of their logarithm."""
        mean, covariance, _ = moments
        at_mean = ((self.shift - times(self.precision, mean) / 2) * mean).sum()
        return float(at_mean - (self.precision * covariance).sum() / 2)

    def without_saddles(self, mean: Tensor) -> "Sites":
        """With no upward curvature, and the same slope at ``mean``."""
        values, vectors = torch.linalg.eigh(self.precision)
        added = vectors * (-values).clamp_min(0).unsqueeze(-2) @ vectors.mT
        return Sites(self.precision + added, self.shift + times(added, mean))


class Moments(NamedTuple):
    """Each row's marginal, and the whole posterior's divergence from the prior."""

    mean: Tensor
    covariance: Tensor
    kl: float = 0.0


class Solver(ABC):
    """The channels' prior at one pass's hyperparameters."""

    @abstractmethod
    def solve(self, sites: Sites) -> Moments:
        """Raises ``LinAlgError`` if the sites curve upwards more than the prior curves down."""

    @abstractmethod
    def surrogate(self) -> Tensor:
        """Has the gradient, by the hyperparameters, of the last sites' log evidence."""


class KernelSolver(Solver):
    """In function space: channels are independent, as are the ``cells`` that the rows are in."""

    def __init__(self, density: Density, run: Pass, cells: Sequence[Tensor]) -> None:
        self.cells, self.shape = cells, run.shape
        self.kernels = [
            [kernel for result in run.results for kernel in _kernels(density, result, rows)]
            for rows in cells
        ]

    @torch.no_grad()
    def solve(self, sites: Sites) -> Moments:
        mean, covariance = torch.empty_like(sites.shift), torch.empty_like(sites.precision)
        self.solved, kl = [], 0.0
        for rows, kernels in zip(self.cells, self.kernels, strict=True):
            # With W = R^T S R for signs S, everything follows from B = S + R K R^T.
            values, vectors = _eigh(sites.precision[rows])
            least = _LEAST_PRECISION / max(max(float(k.diagonal().max()) for k in kernels), 1e-30)
            signs = torch.where(values < -least, -1.0, 1.0).to(values)
            roots = values.abs().clamp_min(least).sqrt()
            root, inverse_root = roots[..., None] * vectors.mT, vectors / roots[:, None]
            inverse, log_det = _inverted(system := _whitened(kernels, root), signs.flatten())
            target = signs * times(inverse_root.mT, sites.shift[rows])
            solved = inverse @ target.flatten()
            # Precise rows magnify what an explicit inverse leaves of their misfit.
            solved += inverse @ (target.flatten() - system @ solved)
            alpha = times(root.mT, solved.view_as(target))
            mean[rows] = here = torch.stack([k @ a for k, a in zip(kernels, alpha.T)], -1)  # noqa: B905
            inverse = inverse.view(*target.shape, *target.shape)
            own = inverse.diagonal(dim1=0, dim2=2).movedim(-1, 0)
            white = torch.diag_embed(signs) - signs[..., None] * own * signs[:, None]
            covariance[rows] = inverse_root @ white @ inverse_root.mT
            explained = (signs * white.diagonal(dim1=-2, dim2=-1)).sum()
            kl += float((alpha * here).sum() - explained + log_det) / 2
            self.solved.append((root, inverse, alpha))
        return Moments(mean, covariance, kl)

    def surrogate(self) -> Tensor:
        terms = []
        for kernels, (root, inverse, alpha) in zip(self.kernels, self.solved, strict=True):
            for channel, kernel in enumerate(kernels):
                r, a = root[..., channel], alpha[:, channel]
                if len(kernels) == 1:
                    slope = (inverse.view_as(kernel) * r).mul_(r.T)
                else:  # PyTorch is slow to sum over short axes.
                    half = (r[:, None] @ inverse.flatten(2)).view(len(r), *r.shape)
                    slope = (r[:, None] @ half.permute(1, 2, 0))[:, 0]
                terms.append(torch.dot(slope.addr_(a, a, alpha=-1).flatten(), kernel.flatten()))
        return torch.stack(terms).sum().cpu() / -2


class Layout:
    """The layers' output weights as one vector: by layer, group, plate, output and then feature."""

    def __init__(self, density: Density, networks: Mapping[str, Network]) -> None:
        self.density, self.size = density, 0
        self.networks = {
            name: networks.get(name) or density.frozen_network(name) for name in density.layers
        }
        self.shapes: dict[str, tuple[int, int, int]] = {}
        self.starts: dict[str, int] = {}
        sizes = {}
        for name, network in self.networks.items():
            columns = sum(network.widths) + sum(network.biased)
            self.shapes[name] = density.groups(name).numel(), network.output_dim or 1, columns
            self.starts[name] = self.size
            sizes[name] = density.num_groups.get(name, 1), math.prod(self.shapes[name])
            self.size += math.prod(sizes[name])
        self.arrow = Arrow(sizes, density.blocked) if density.num_groups else None

    def solver(self, run: Pass) -> "WeightSolver":
        return GroupSolver(self, run) if self.arrow else WeightSolver(self, run)

    def work(self, values: int) -> float:
        """The multiplications of a Gram matrix."""
        return self.arrow.work(values) if self.arrow else float(values * self.size**2)

    @property
    def columns(self) -> int:
        """The weights that one row can depend on."""
        return self.arrow.columns if self.arrow else self.size

    def channels(self, run: Pass) -> list[tuple[Tensor, slice]]:
        """Each channel's features, ``(rows, columns)``, and where its first group's weights are."""
        found, features = [], []
        for result in run.results:
            name = result.event.layer.name
            if result.part == 0:
                features = list(result.event.features(self.networks[name]))
            matrix = padded(features[result.part], run.shape[0])
            matrices = matrix.expand(*result.batch, -1, -1).reshape(-1, *matrix.shape[-2:])
            (count, outputs, columns), groups = self.shapes[name], result.groups
            members = torch.arange(count).view(groups).expand(result.batch).flatten().tolist()
            for group, one in zip(members, matrices, strict=True):
                starts = (
                    self.starts[name] + (group * outputs + t) * columns for t in range(outputs)
                )
                found += [(one, slice(start, start + columns)) for start in starts]
        return found

    def by_layer(self, vectors: Tensor) -> dict[str, dict[str, Tensor]]:
        """From ``(..., size)`` to the weights as a network takes them."""
        weights = {}
        for name, network in self.networks.items():
            shape, start = self.shapes[name], self.starts[name]
            count = self.density.num_groups.get(name)
            own = vectors[..., start : start + (count or 1) * math.prod(shape)]
            own = own.unflatten(-1, (-1, *shape)).transpose(-4, -3).mT
            parts = own.split([sum(network.widths), sum(network.biased)], -2)
            batch = *vectors.shape[:-1], *self.density.groups(name)
            shapes = grouped_shapes(network, count)
            weights[name] = {
                attribute: part.reshape(*batch, *shapes[attribute])
                for attribute, part in zip(OUTPUT_SITES, parts, strict=True)
                if attribute in network.shapes
            }
        return weights

    def sites(self, draws: Tensor) -> dict[str, Tensor]:
        """From ``(draws, size)`` to the values of the weights' sites, and empty hidden ones."""
        values = {}
        for name, weights in self.by_layer(draws).items():
            layer = self.density.layers[name]
            for attribute, value in weights.items():
                site = self.density.weight_site(name, attribute)
                event = value.shape[1 + len(self.density.groups(name)) :]
                shape = *site["fn"].batch_shape, *event
                value = value.reshape(len(draws), *shape).to(site["value"].dtype)
                values[site["name"]] = value.contiguous()
            for hidden in layer.site_names(() if layer.is_auto else HIDDEN_SITES):
                values[hidden] = torch.empty(len(draws), 0)
        return values


class WeightSolver(Solver):
    """In weight space, which is exact for any use of the layers, and linear in the rows."""

    def __init__(self, layout: Layout, run: Pass) -> None:
        self.channels, self.size = layout.channels(run), layout.size

    def values(self, weights: Tensor) -> Tensor:
        return torch.stack([matrix @ weights[own].to(matrix) for matrix, own in self.channels], -1)

    def pulled_back(self, slopes: Tensor) -> Tensor:
        """From ``(rows, channels, ...)`` to ``(weights, ...)``."""
        total = slopes.new_zeros(self.size, *slopes.shape[2:])
        for index, (matrix, own) in enumerate(self.channels):
            total[own] += matrix.T @ slopes[:, index].to(matrix)
        return total

    @torch.no_grad()
    def quadratic(self, sites: Sites) -> Quadratic:
        precision = sites.shift.new_zeros(self.size, self.size)
        for a, b, (left, rows), (right, columns) in self._pairs():
            if a >= b and (weight := sites.precision[:, a, b, None].to(left)).any():
                block = _symmetric(left, weight) if a == b else left.T @ (weight * right)
                precision[rows, columns] += block
                if a != b:
                    precision[columns, rows] += block.T
        return Quadratic(precision, self.pulled_back(sites.shift))

    @torch.no_grad()
    def solve(self, sites: Sites) -> Moments:
        self.sites, self.posterior = sites, self.quadratic(sites)
        if not self.posterior.is_proper():
            raise torch.linalg.LinAlgError("The weights' precision is not positive definite.")
        mean, covariance, _ = self.moments(weights := self.posterior.mean, self.posterior)
        kl = (weights @ weights - (sites.precision * covariance).sum()) / 2
        return Moments(mean, covariance, float(kl + self.posterior.half_log_det()))

    def moments(self, weights: Tensor, posterior: Quadratic) -> Moments:
        designs = (pad(matrix, (own.start, self.size - own.stop)) for matrix, own in self.channels)
        self.whitened = [
            torch.linalg.solve_triangular(posterior.root.T, design, upper=True, left=False)
            for design in designs
        ]
        white = torch.stack(self.whitened, 1)
        covariance = white.square().sum(-1, True) if white.shape[1] == 1 else white @ white.mT
        return Moments(self.values(weights), covariance)

    def surrogate(self) -> Tensor:
        terms, (precision, shift), posterior = [], self.sites, self.posterior
        with torch.no_grad():
            misfit = shift - times(precision, self.values(posterior.mean))
        for index, (matrix, own) in enumerate(self.channels):
            white = sum(precision[:, index, b, None] * one for b, one in enumerate(self.whitened))
            spread = torch.linalg.solve_triangular(posterior.root, white, upper=False, left=False)
            slope = torch.outer(misfit[:, index], posterior.mean[own]) - spread[:, own]
            terms.append((slope * matrix).sum())
        return torch.stack(terms).sum().cpu()

    def _pairs(self) -> Iterator[tuple[int, int, tuple[Tensor, slice], tuple[Tensor, slice]]]:
        numbered = list(enumerate(self.channels))
        return ((a, b, left, right) for a, left in numbered for b, right in numbered)


class GroupSolver(WeightSolver):
    """Where layers have groups. It is linear in those too."""

    def __init__(self, layout: Layout, run: Pass) -> None:
        assert layout.arrow is not None
        arrow, count, columns = layout.arrow, run.shape[0], []
        results = (result for result in run.results for _ in range(result.size))
        for (matrix, own), result in zip(layout.channels(run), results, strict=True):
            name = result.event.layer.name
            before = own.start - layout.starts[name]
            after = math.prod(layout.shapes[name]) - before - matrix.shape[1]
            features = pad(matrix[: result.rows], (before, after))
            columns.append(padded(arrow.placed(name, features, result.event.groups), count))
        self.rows = arrow.rows(torch.stack(columns, 1), run.calls)

    def values(self, weights: Tensor) -> Tensor:
        return self.rows.values(weights)

    def pulled_back(self, slopes: Tensor) -> Tensor:
        return self.rows.pulled_back(slopes.double())

    @torch.no_grad()
    def quadratic(self, sites: Sites) -> Quadratic:
        return self.rows.quadratic(*sites)

    def moments(self, weights: Tensor, posterior: Quadratic) -> Moments:
        self.white = white = self.rows.whitened(posterior)
        return Moments(self.values(weights), torch.einsum("rak,rbk->rab", white, white))

    def surrogate(self) -> Tensor:
        (precision, shift), posterior, rows = self.sites, self.posterior, self.rows
        with torch.no_grad():
            misfit = shift - times(precision, self.values(posterior.mean))
            spread = rows.unwhitened(posterior, torch.einsum("rab,rbk->rak", precision, self.white))
            slope = misfit[..., None] * rows.weights(posterior.mean) - spread
        return (slope * rows.design).sum().cpu()


def times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (matrices * vectors.unsqueeze(-2)).sum(-1)


def _symmetric(matrix: Tensor, weight: Tensor) -> Tensor:
    """``matrix.T @ (weight * matrix)``, from the products below its diagonal alone."""
    result = matrix.new_empty(matrix.shape[1], matrix.shape[1])
    for start in range(0, matrix.shape[1], _GRAM_COLUMNS):
        own, end = slice(start, start + _GRAM_COLUMNS), start + _GRAM_COLUMNS
        result[own, :end] = block = (weight * matrix[:, own]).T @ matrix[:, :end]
        result[:start, own] = block[:, :start].T
    return result


def _eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    if matrices.shape[-1] == 1:
        return matrices[..., 0], torch.ones_like(matrices)
    return torch.linalg.eigh(matrices)


def _whitened(kernels: Sequence[Tensor], root: Tensor) -> Tensor:
    parts = [
        (kernel[:, None, :, None] * r[:, :, None, None]) * r
        for kernel, r in zip(kernels, root.unbind(-1), strict=True)
    ]
    return sum(parts[1:], parts[0]).view(root[..., 0].numel(), -1)


def _inverted(matrix: Tensor, signs: Tensor) -> tuple[Tensor, Tensor]:
    """Adds ``signs`` to the diagonal, and gives the inverse and the log determinant's size."""
    matrix.diagonal().add_(signs)
    if signs.min() > 0:
        root = torch.linalg.cholesky(matrix)
        return torch.cholesky_inverse(root).T.contiguous(), 2 * root.diagonal().log().sum()
    factors, pivots, _ = torch.linalg.lu_factor_ex(matrix)
    inverse = torch.linalg.lu_solve(factors, pivots, torch.eye(len(matrix)).to(matrix))
    # The posterior is proper only if this block, the inverse of a Schur complement, is negative.
    torch.linalg.cholesky(-inverse[signs < 0][:, signs < 0])
    return inverse.T.contiguous(), factors.diagonal().abs().log().sum()


def _kernels(density: Density, result: Result, rows: Tensor) -> list[Tensor]:
    """Those of a result's channels, on some rows."""
    event, network = result.event, result.event.layer.network
    x = event.x[..., rows.clamp_max(result.rows - 1), :].double()
    if event.layer.is_auto:
        gains, blocks = list(network.bias_gains(x, event.setting)), network.architecture.blocks
        parts = [WideKernel(blocks[index], event.setting)(x, x) for index in result.blocks]
        parts += [gain**2 for index in result.blocks if (gain := gains[index]) is not None]
        kernel = sum(parts[1:], parts[0])
    else:
        frozen = density.frozen_network(event.layer.name)
        features = frozen.features(x, event.setting, {})
        if event.is_split:
            features = features[..., frozen.column_blocks() == result.part]
        kernel = features @ features.mT
    if event.groups:
        kernel = kernel * event.groups.same(rows.clamp_max(result.rows - 1))
    if rows.max() >= result.rows:
        kernel = kernel * torch.outer(*[(rows < result.rows).to(kernel)] * 2)
    if not result.batch:
        return [kernel] * result.outputs
    members = kernel.expand(*result.batch, -1, -1).reshape(-1, len(rows), len(rows))
    return [member for member in members for _ in range(result.outputs)]
