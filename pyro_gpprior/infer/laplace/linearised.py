"""A model's log density to second order in its layers' output weights."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from pyro import poutine
from torch import Tensor
from torch.nn.functional import pad

from ..._util import limits
from ...network.arrow import Arrow, GroupedRows, blocked_layers
from ...network.groups import Groups
from ...network.network import OUTPUT_SITES
from ...network.weights import Quadratic
from ...nn.events import LayerEvaluated, LayerListener
from ...program.arguments import Arguments, Model
from ...program.sites import Run, Site, has_density, log_density

# Beside the largest, what rounding can leave where the true value is zero.
_NEGLIGIBLE_CURVATURE = 1e-4
_LEAST_CURVATURE = 1e-10


class OutputWeights:
    """The output weights and biases of some layers, as one vector."""

    def __init__(self, run: Run, layers: Sequence[str]) -> None:
        self.sites: dict[str, Site] = {}
        self.slices, self._layers = {}, {}
        self.size, self._num_groups = 0, dict[str, int]()
        for layer in layers:
            names = run.layers.used[layer].site_names(OUTPUT_SITES)
            if not names or not run.latents.keys() >= set(names):
                continue  # The user has fixed or reparameterised them.
            sites = {name: run.sites[name] for name in names}
            count = sum(site["value"].numel() for site in sites.values())
            self.slices[layer] = slice(self.size, self.size + count)
            self._layers[layer] = sites
            self.sites |= sites
            self.size += count
            if num_groups := run.layers.used[layer].num_groups:
                self._num_groups[layer] = num_groups
        self.arrow = self._arrow(run) if self._num_groups else None

    @property
    def columns(self) -> int:
        """The weights that one row can depend on."""
        return self.arrow.columns if self.arrow else self.size

    def work(self, values: int) -> float:
        """The multiplications of a Gram matrix."""
        return self.arrow.work(values) if self.arrow else float(values * self.size**2)

    @property
    def is_affordable(self) -> bool:
        return not self.arrow or self.arrow.entries <= limits.ARROW.most

    def unflatten(self, vector: Tensor) -> dict[str, Tensor]:
        """Each layer's part is laid out as ``(group, plate, column of its features, output)``."""
        values = {}
        for layer, sites in self._layers.items():
            count, plates = self._num_groups.get(layer), self.groups(layer).numel()
            columns = [site["fn"].event_shape[bool(count)] for site in sites.values()]
            own = vector[self.slices[layer]].view(count or 1, plates, sum(columns), -1)
            parts = (own.transpose(0, 1) if count else own).split(columns, 2)
            for (name, site), part in zip(sites.items(), parts, strict=True):
                values[name] = part.reshape(site["value"].shape).to(site["value"].dtype)
        return values

    def groups(self, layer: str) -> torch.Size:
        """The batch shape of a layer's weights, without the slot for the rows."""
        return next(iter(self._layers[layer].values()))["fn"].batch_shape[:-1]

    def _arrow(self, run: Run) -> Arrow:
        counts = {layer: self._num_groups.get(layer, 1) for layer in self.slices}
        sizes = {k: (counts[k], (v.stop - v.start) // counts[k]) for k, v in self.slices.items()}
        calls = [(e.layer.name, e.groups) for e in run.layers.evaluated if e.layer.name in sizes]
        return Arrow(sizes, blocked_layers(calls))


@dataclass(frozen=True)
class Channels:
    """One result of a layer, as a vector of rows for each group and output."""

    layer: str
    leaf: Tensor
    # (channels, rows, the weights of the row's group)
    design: Tensor
    has_outputs: bool
    groups: Groups | None

    def split(self, value: Tensor) -> Tensor:
        return (value.mT if self.has_outputs else value).reshape(self.design.shape[:2])

    def values(self, weights: Tensor) -> Tensor:
        """The result that the layer's output weights would give, in its own shape."""
        if self.groups is None:
            return self.join(self.design.detach() @ weights)
        by_row = weights.view(self.groups.count, -1)[self.groups.index]
        return self.join((self.design.detach() * by_row).sum(-1))

    def join(self, channels: Tensor) -> Tensor:
        if self.has_outputs:
            return channels.reshape(self.leaf.mT.shape).mT.to(self.leaf.dtype)
        return channels.reshape(self.leaf.shape).to(self.leaf.dtype)


class Linearisation:
    """Runs the model with chosen function values in place of its layers' results.

    The values are ``at``, one tensor for each result, or else those that the weights ``vector``
    give. Everything stays differentiable in the other latents and the parameters.
    """

    def __init__(
        self,
        model: Model,
        data: Arguments,
        weights: OutputWeights,
        others: Mapping[str, Tensor],
        vector: Tensor,
        at: Sequence[Tensor] | None = None,
    ) -> None:
        self.weights, self.vector = weights, vector
        listener = _Substitute(weights, at)
        given = {**others, **weights.unflatten(vector)}
        with torch.enable_grad():
            run = Run.of(poutine.condition(model, given), data, listener)
            sites = run.where(has_density)
            terms = [log_density(site) for name, site in sites.items() if name not in weights.sites]
            self.log_density = sum(terms[1:], terms[0])
        self.results = listener.results

    def log_posterior(self, beta: float) -> Tensor:
        return self.log_density / beta - self.vector @ self.vector / 2

    def function_values(self, vector: Tensor) -> list[Tensor]:
        slices = self.weights.slices
        return [result.values(vector[slices[result.layer]]) for result in self.results]

    def quadratic(self, *others: "Linearisation") -> Quadratic:
        """The log density to second order in the output weights, up to a constant.

        With ``others``, each row's slope and curvature are the mean over all of these points.
        """
        rows: list[Sequence[Any]] = []
        for group in self._groups():
            terms = zip(*(near._by_row(group) for near in (self, *others)), strict=True)
            means = (sum(t[1:], t[0]) / len(t) if others else t[0] for t in terms)
            design = self._grouped(group) if self.weights.arrow else self._design(group)
            rows.append((design, *means))
        # Averaged, one row's upward curvature is mostly cancelled by others', so try keeping it.
        if others and (whole := _quadratic(rows, torch.positive)).is_well_defined():
            return whole
        return _quadratic(rows, _positive_part)

    def factored(self) -> tuple[Tensor, Tensor]:
        """:meth:`quadratic` as an ``A``, with ``A.T @ A`` for the precision, and the shift."""
        factors, shifts = [], []
        for group in self._groups():
            design, (at, slope, curvature) = self._design(group), self._by_row(group)
            root = _root(_positive_part(curvature))
            factors.append(torch.einsum("nab,ank->bnk", root, design).flatten(0, 1))
            white = torch.einsum("nab,an->bn", root, at).flatten()
            shifts.append(slope.flatten() @ design.flatten(0, 1) + white @ factors[-1])
        return torch.cat(factors), sum(shifts[1:], shifts[0])

    def has_saddles(self) -> bool:
        """Whether some row's density curves upwards in a mix of several function values."""
        curvatures = (self._by_row(group)[2] for group in self._groups())
        spectra = (torch.linalg.eigvalsh(c.nan_to_num()) for c in curvatures if c.shape[-1] > 1)
        return any(one.min() < -_NEGLIGIBLE_CURVATURE * one.max() for one in spectra)

    def sigma_steps(self, posterior: Quadratic) -> list[Tensor]:
        """For each result, a step of one sd in every direction of each row's joint posterior."""
        steps: dict[int, Tensor] = {}
        for group in self._groups():
            if self.weights.arrow:
                white = self._grouped(group).whitened(posterior)
            else:
                design = self._design(group).transpose(0, 1)
                white = torch.linalg.solve_triangular(
                    posterior.root.T, design.flatten(0, 1), upper=True, left=False
                ).view_as(design)
            variances, axes = torch.linalg.eigh(white @ white.mT)
            # Fixed signs, which differ by row so that the products of two steps average out.
            signs = 2 * torch.randint(2, variances.shape, generator=torch.Generator()) - 1
            root = axes * variances.clamp_min(0).sqrt().unsqueeze(-2) @ axes.mT
            step = (root @ signs.to(root).unsqueeze(-1)).squeeze(-1).T
            parts = step.split([len(self.results[index].design) for index in group])
            steps |= {i: self.results[i].join(part) for i, part in zip(group, parts, strict=True)}
        return [steps[index] for index in sorted(steps)]

    def rows_are_independent(self) -> bool:
        """Whether no row's slope depends on another row, which ``quadratic`` assumes."""
        for result in self.results * 4:
            with torch.enable_grad():
                slope = _gradient(self.log_density, [result], create_graph=True)
                chosen = (torch.rand(slope.shape[1]) < 0.5).to(slope.device)
                pushed = (slope * chosen * torch.randn_like(slope)).sum()
                change = _gradient(pushed, [result], create_graph=False).abs()
            if change[:, ~chosen].sum() > 1e-6 * change.sum():
                return False
        return True

    def feeding_layers(self) -> set[str]:
        """The layers whose results reach another layer's inputs, where they are not linear."""
        leaves = [result.leaf for result in self.results]
        with torch.enable_grad():
            total = sum((result.design.sum() for result in self.results), 0 * leaves[0].sum())
            grads = torch.autograd.grad(total, leaves, allow_unused=True, retain_graph=True)
        pairs = zip(self.results, grads, strict=True)
        return {result.layer for result, grad in pairs if grad is not None and grad.any()}

    def _groups(self) -> list[list[int]]:
        """The indices of the results that have the same number of rows."""
        rows = [result.design.shape[1] for result in self.results]
        return [[i for i, count in enumerate(rows) if count == n] for n in sorted(set(rows))]

    def _by_row(self, group: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
        """Values and slopes, ``(channels, rows)``, and each row's matrix of curvatures."""
        results, keep_graph = [self.results[index] for index in group], torch.is_grad_enabled()
        with torch.enable_grad():
            slope = _gradient(self.log_density, results, create_graph=True)
            # The rows are independent, so one pass for each channel gives its whole curvature.
            rows = [_gradient(row.sum(), results, create_graph=keep_graph) for row in slope]
        points = (r.split(r.leaf.detach() if r.leaf.is_leaf else r.leaf) for r in results)
        at = torch.cat(list(points)).double()
        return at, slope, -torch.stack(rows).permute(2, 0, 1)

    def _design(self, group: Sequence[int]) -> Tensor:
        """``(channels, rows, all the weights)``."""
        designs, size = [], self.weights.size
        for result in (self.results[index] for index in group):
            part = self.weights.slices[result.layer]
            padding = part.start, size - part.stop
            designs.append(pad(result.design, padding) if any(padding) else result.design)
        return torch.cat(designs)

    def _grouped(self, group: Sequence[int]) -> GroupedRows:
        arrow, results = self.weights.arrow, [self.results[index] for index in group]
        assert arrow is not None
        design = torch.cat([arrow.placed(r.layer, r.design, r.groups) for r in results])
        return arrow.rows(
            design.transpose(0, 1).contiguous(), [(r.layer, r.groups) for r in results]
        )


class _Substitute(LayerListener):
    def __init__(self, weights: OutputWeights, at: Sequence[Tensor] | None) -> None:
        super().__init__()
        self.weights, self.at = weights, at
        self.results: list[Channels] = []

    def on_evaluated(self, event: LayerEvaluated) -> None:
        if event.layer.name not in self.weights.slices:
            return
        leaves = []
        for index, features in enumerate(event.features()):
            value = event.parts[index] if self.at is None else self.at[len(self.results)]
            is_moving = self.at is not None and value.requires_grad
            leaves.append(value.clone() if is_moving else value.detach().requires_grad_())
            design = self._design(event, features.double())
            has_outputs = event.layer.network.output_dim is not None
            self.results.append(
                Channels(event.layer.name, leaves[-1], design, has_outputs, event.groups)
            )
        event.parts = leaves

    def _design(self, event: LayerEvaluated, features: Tensor) -> Tensor:
        groups, outputs = self.weights.groups(event.layer.name), event.layer.network.output_dim or 1
        batch = torch.broadcast_shapes(groups, features.shape[:-2])
        rows, columns = features.shape[-2:]
        features = features.expand(*batch, rows, columns).reshape(-1, rows, columns)
        if math.prod(groups) * outputs == 1 and event.layer.network.architecture.task_root is None:
            return features
        membership = torch.eye(groups.numel()).view(*groups, -1).expand(*batch, -1)
        mixing = event.layer.network.architecture.task_root
        mixing = torch.eye(outputs) if mixing is None else mixing
        operands = membership.reshape(len(features), -1).to(features), mixing.to(features)
        design = torch.einsum("bnh,bg,ts->btnghs", features, *operands)
        return design.reshape(len(features) * outputs, rows, -1)


def _quadratic(rows: Sequence[Sequence[Any]], project: Callable[[Tensor], Tensor]) -> Quadratic:
    parts: list[Quadratic] = []
    for design, at, slope, curvature in rows:
        if isinstance(design, GroupedRows):
            curvature = project(curvature)
            parts.append(design.quadratic(curvature, slope.T + (curvature * at.T[:, None]).sum(-1)))
            continue
        weighted = torch.einsum("nab,bnk->ank", project(curvature), design).flatten(0, 1)
        design = design.flatten(0, 1)
        shift = design.T @ slope.flatten() + weighted.T @ at.flatten()
        parts.append(Quadratic(design.T @ weighted, shift))
    return sum(parts[1:], parts[0])


def _gradient(scalar: Tensor, results: Sequence[Channels], *, create_graph: bool) -> Tensor:
    """``(channels, rows)``, with zeros where ``scalar`` does not depend on a result."""
    leaves = [result.leaf for result in results]
    grads = [torch.zeros_like(leaf) for leaf in leaves]
    if scalar.requires_grad:
        grads = list(
            torch.autograd.grad(
                scalar, leaves, retain_graph=True, create_graph=create_graph, materialize_grads=True
            )
        )
    return torch.cat([r.split(grad) for r, grad in zip(results, grads, strict=True)]).double()


def _positive_part(curvature: Tensor) -> Tensor:
    """Drop each row's negative curvature, which a likelihood such as Student's t has."""
    if curvature.shape[-1] == 1:
        return curvature.clamp_min(0)
    curvature = (curvature + curvature.mT) / 2
    eigenvalues, vectors = torch.linalg.eigh(curvature.detach().nan_to_num())
    return curvature - (vectors * eigenvalues.clamp_max(0).unsqueeze(-2)) @ vectors.mT


def _root(curvature: Tensor) -> Tensor:
    """``R`` with ``R @ R.T`` for each row's curvature, which may be singular."""
    if curvature.shape[-1] == 1:
        return (curvature + _LEAST_CURVATURE).sqrt()
    jitter = _LEAST_CURVATURE * (1 + curvature.diagonal(dim1=-2, dim2=-1).sum(-1))
    identity = torch.eye(curvature.shape[-1]).to(curvature)
    return torch.linalg.cholesky(curvature + jitter[:, None, None] * identity)
