r"""A Pyro model as a latent Gaussian model, the form that INLA and TMB take.

.. math::

    \theta \sim p(\theta), \quad u \sim N(0, I), \quad
    \eta = \eta_0(\theta) + A(\theta) u, \quad y_i \sim p(y_i \mid \eta_i, \theta)

:math:`u` is the layers' output weights and the user's Gaussian latents, whitened. The model is
traced once, and its graph is cut at the linear predictors :math:`\eta`. Each piece then runs in
float64 on a batch of :math:`\theta`.

Rue, Martino and Chopin (2009), "Approximate Bayesian inference for latent Gaussian models by using
integrated nested Laplace approximations".
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_structure, tree_unflatten

from .._util.random import seeded
from ..compiler.graph import Graph, Value, each
from ..network.architecture import Setting
from ..network.bases import HIDDEN_SITES
from ..program.arguments import Arguments
from ..program.summary import Program
from .joint import (
    FEW_VALUES,
    MOST_HYPERPARAMETERS,
    Call,
    Joint,
    Unsuited,
    gaussian_sites,
    linear_layers,
)
from .reads import Reads
from .rows import Rows, flattened
from .split import Split, scaled_sources
from .structure import Structure, X

# With this many for each, a site's posterior is nearly a Gaussian at its mode.
_ROWS_A_VALUE, _MOST_CONJUGATE_CHANNELS = 20, 8


@dataclass(frozen=True, eq=False)
class Point:
    """All that depends on the hyperparameters alone, for a batch of them."""

    theta: Tensor
    log_prior: Tensor
    # The terms of the log-likelihood that no Gaussian latent reaches.
    log_rest: Tensor
    # The graph's values that the predictors and the likelihood take.
    operands: Sequence[Tensor]
    # For each call. What the batch shares has no axis for it.
    inputs: Sequence[Mapping[str, Tensor]]
    offset: Tensor
    # For each source, as (batch or 1, rows, channels, colours).
    coefficients: Sequence[Tensor]

    def detach(self) -> "Point":
        return Point(**tree_map(Tensor.detach, vars(self)))


class LatentModel:
    """The likelihood is taken to the power ``1 / beta``.

    If it ``is_factorised``, a row's channels each have a pseudo-likelihood of their own. That mean
    field makes many classes cost what as many single functions do.
    """

    def __init__(
        self, structure: Structure, beta: float = 1.0, is_factorised: bool = False
    ) -> None:
        self.structure, self.is_factorised = structure, is_factorised
        self.joint = structure.joint
        self.calls = structure.calls
        self.beta = beta
        if (split := structure.split()) is None:
            raise Unsuited("a layer's result sets a prior, or another layer's inputs")
        self._cut(split)
        try:
            with seeded(0), torch.no_grad():
                self._probe()
        except RuntimeError as error:
            if "vmap" not in str(error):
                raise
            raise Unsuited("PyTorch cannot batch one of its operations") from error

    @classmethod
    def find(
        cls,
        program: Program,
        beta: float = 1.0,
        *,
        layers: Collection[str] | None = None,
        wide: Collection[str] = (),
        with_effects: bool = True,
    ) -> "LatentModel":
        """With as many as it can of the ``layers``, by default all, and of the Gaussian sites.

        A layer that feeds another, or whose weights the user has changed, stays in theta.
        """
        free = linear_layers(program.run, wide)
        free = {name: one for name, one in free.items() if layers is None or name in layers}
        joint = Joint(program, free, wide, gaussian_sites(program.run) if with_effects else ())
        structure = Structure.of(joint, program.data)
        if feeding := structure.feeding_layers():
            kept = {name: layer for name, layer in free.items() if name not in feeding}
            structure = Structure.of(replace(joint, layers=kept), program.data)
        effects = structure.best_effects()
        try:
            model = cls(structure.with_effects(effects), beta)
        except Unsuited:
            if (fewer := structure.best_effects(math.inf)) == effects:
                raise
            return cls(structure.with_effects(fewer), beta)
        if (fewer := model._better_effects(structure)) == effects:
            return model
        other = cls(structure.with_effects(fewer), beta)
        return other if other.joint.latents.size <= MOST_HYPERPARAMETERS else model

    def on(self, data: Arguments) -> "LatentModel":
        """The same model on other rows."""
        if data is self.data:
            return self
        return LatentModel(Structure.of(self.joint, data), self.beta, self.is_factorised)

    @property
    def data(self) -> Arguments:
        return self.structure.data

    @property
    def shape(self) -> tuple[int, int]:
        """The rows and the channels of the predictors."""
        return self.rows.count, self.rows.channels

    @property
    def is_conjugate(self) -> bool:
        """Whether each row's log-likelihood is quadratic, in few enough predictors to read off."""
        return self._is_quadratic and self.rows.channels <= _MOST_CONJUGATE_CHANNELS

    def at(self, theta: Tensor) -> Point:
        """For ``(batch, size)``."""
        log_prior, log_rest, operands, inputs = self._outer(theta)
        scaled = [source for source, is_scaled in enumerate(self.is_scaled) if is_scaled]
        apply = partial(self._along, self._seeds)
        found = each(lambda _, own: apply(own), log_prior, operands)
        sizes = [len(self.reads[source].seeds) for source in scaled]
        offset, moving = found[..., 0], (found[..., 1:] - found[..., :1]).split(sizes or 1, -1)
        coefficients = self._coefficients | dict(zip(scaled, moving, strict=False))
        ordered = [coefficients[source] for source in range(len(self.reads))]
        return Point(theta, log_prior, log_rest, operands, inputs, offset, ordered)

    def log_likelihoods(self, point: Point, predictors: Tensor) -> Tensor:
        """From ``(batch, nodes, rows, channels)`` to each row's, ``(batch, nodes, rows)``."""

        def of_node(operands: Sequence[Tensor], arranged: Tensor) -> Tensor:
            return self.rows.totals(self._terms(operands, self.rows.predictors(arranged)))

        return each(
            lambda own, nodes: each(partial(of_node, own), nodes), point.operands, predictors
        )

    def values(self, theta: Tensor, sources: Sequence[Tensor]) -> dict[str, Tensor]:
        """The latent sites, ``(batch, draws, ...)``, for sources of that shape.

        Raises if the model would take another branch there than the one that was traced.
        """
        structure, sites = self.structure, self.joint.program.run.sites

        def of_theta(one: Tensor, own: Sequence[Tensor]) -> list[Tensor]:
            run = partial(self._values.run, *self.joint.split(one))
            return each(lambda parts: run(*parts), own) if own else [v[None] for v in run()]

        found = each(of_theta, theta.to(structure.device), sources)
        for guard, holds in zip(structure.guards, found[len(structure.values) :], strict=True):
            if not holds.all():
                raise Unsuited(f"it branches on a latent's value ({guard.place})")
        pairs = zip(structure.values, found, strict=False)
        return {name: value.to(sites[name]["value"]) for name, value in pairs}

    def is_read_by_values(self, source: int) -> bool:
        """Whether :meth:`values` needs this source, or takes any tensor for it."""
        value = self.structure.sources[source]
        return any(value in node.operands for node in self._values.nodes)

    def has_own_kernels(self, call: int) -> bool:
        """Whether the members of a call's plates differ in their inputs or hyperparameters."""
        batches = (
            v.shape[: len(v.shape) - self._rank(call, k)]
            for k, v in self.structure.inputs[call].items()
        )
        return any(size > 1 for batch in batches for size in batch)

    def precisions(self, point: Point, precision: Tensor, call: int) -> Tensor:
        """What the rows say of each of a call's inputs, from one setting's ``(rows, channels)``."""
        sizes, own = point.coefficients[call][0].abs(), self.calls[call]
        index = self.reads[call].index.expand_as(sizes).flatten()
        terms = (sizes * sizes.sum(-1, True) * precision[..., None]).flatten()
        total = terms.new_zeros(own.rows * own.size).index_add(0, index.clamp_min(0), terms)
        return total.view(own.rows, own.size).amax(1)

    def setting(
        self, point: Point, call: int, entry: int | None = None
    ) -> tuple[Tensor, Setting, Any]:
        """A call's inputs, hyperparameters and hidden weights, for the batch or for one entry."""
        own: Call = self.calls[call]
        architecture, traced = own.event.layer.network.architecture, self.structure.inputs[call]
        values = dict(point.inputs[call])
        for name, value in values.items():
            if traced[name].constant is None:
                axes = [None] * (len(own.batch) + self._rank(call, name) + 1 - value.ndim)
                values[name] = value[:, *axes] if entry is None else value[entry]
        hidden = {name: values.pop(name) for name in HIDDEN_SITES if name in values}
        return values.pop(X), architecture.setting(values), hidden

    @torch.enable_grad()
    def moving(self, theta: Tensor, chosen: Any) -> Tensor:
        """Which entries of theta change the tensors that ``chosen`` takes from a point."""
        theta = theta.detach().requires_grad_()
        parts = [one.flatten() for one in chosen(self.at(theta[None])) if one.requires_grad]
        if not parts:
            return torch.zeros_like(theta, dtype=torch.bool)
        # Unequal factors keep a simplex's entries from cancelling.
        total = (flat := torch.cat(parts)) @ torch.arange(1, len(flat) + 1).to(flat).sin()
        return torch.autograd.grad(total, theta, materialize_grads=True)[0] != 0

    @cached_property
    @torch.no_grad()
    def is_log_concave(self) -> bool:
        """Whether the rows' likelihoods are, along each channel and along all of them at once."""
        point, axes = self.at(self.joint.start[None]), torch.eye(self.shape[1])
        axes = torch.cat([axes, axes.cumsum(0)[1:]]).to(point.offset)
        steps = self.scale * torch.linspace(-8, 8, 33).to(axes)[:, None, None]
        found = (self.log_likelihoods(point, (point.offset + steps * a)[None]) for a in axes)
        return not any((v.diff(2, 1) > 1e-6 * (1 + v[:, 1:-1].abs())).any() for v in found)

    def _better_effects(self, structure: Structure) -> list[str]:
        """Without those that a Gaussian would serve worse than the hyperparameters' own method."""
        size = sum(white.numel() for white in self.joint.no_effects().values())
        is_tiny = not self.calls and 0 < size <= FEW_VALUES and not any(self.is_scaled)
        if is_tiny and not self.is_log_concave:  # Only the hyperparameters' modes are sought.
            return []
        # A Gaussian cannot follow the curve on which a group's factor trades against a layer.
        few = max(self.shape[0] / _ROWS_A_VALUE, FEW_VALUES)
        is_varied = self.shape[1] > 1
        return (
            structure.best_effects(min(few, MOST_HYPERPARAMETERS), is_spread=False)
            if is_varied
            else [*self.joint.effects]
        )

    def _rank(self, call: int, name: str) -> int:
        """That of one of a call's inputs, without any plates."""
        defaults = self.calls[call].event.layer.network.architecture.defaults
        return defaults[name].ndim if name in defaults else 2 if name == X else 1

    def _cut(self, split: Split) -> None:
        structure, graph = self.structure, self.structure.graph
        terms = [term for term in split.terms if split.moves(term[:1])]
        rest = [term for term in split.terms if not split.moves(term[:1])]
        summed = [value for value, _ in terms]
        nodes = graph.between(graph.inputs, summed).nodes
        read = (v for node in nodes if split.moves(node.results) for v in node.operands)  # type: ignore[arg-type]
        operands = list(dict.fromkeys(value for value in read if split.degrees.get(value) == 0))
        self._is_quadratic = split.is_conjugate
        self._linear = graph.between([*operands, *structure.sources], split.predictors)
        self._likelihood = graph.between([*operands, *split.predictors], summed)
        self._factors, self._rest = ([f / self.beta for _, f in part] for part in (terms, rest))
        tree = [structure.log_prior, [value for value, _ in rest], operands, structure.inputs]
        self._outputs, self._like = tree_leaves(tree), tree_map(lambda _: 0, tree)
        theta = graph.inputs[: len(graph.inputs) - len(structure.sources)]
        self._varying = [value for value in self._outputs if value.constant is None]
        self._theta = graph.between(theta, self._varying)

    def _probe(self) -> None:
        """At operands that are moved off any zeros, which would hide an entry."""
        structure, start = self.structure, self.joint.start
        trials = self._outer(torch.stack([start, start + 0.1 * torch.randn_like(start)]))[2]
        operands, zeros = [one[0] for one in trials], self._zeros(structure.sources)
        if not all(one.is_floating_point() or one.dtype == torch.bool for one in operands):
            raise Unsuited("a latent chooses which values a row reads")
        self.rows, generic = Rows([], 1, 1, None, None), [_jittered(one) for one in operands]
        if self._factors:
            offsets = self._linear.run(*operands, *zeros)
            flags = [True, False] if any(one.dtype == torch.bool for one in generic) else [True]
            choices = [
                [v if v.is_floating_point() else torch.full_like(v, flag) for v in generic]
                for flag in flags
            ]
            self.rows = Rows.of([partial(self._terms, one) for one in choices], offsets)
        if self.rows.channels > 1:
            self.rows = self.rows.merged(self._gradients(trials, self.rows.arranged(offsets)))

        def apply(at: Sequence[Tensor], source: int, seeds: Tensor) -> Tensor:
            found = self._along(self._stacked({source: seeds}), at)
            return found[..., 1:] - found[..., :1]

        self.reads = [
            Reads.of(partial(apply, generic, source), zero, name)
            for source, (zero, name) in enumerate(zip(zeros, structure.names, strict=True))
        ]
        scaled = scaled_sources(self._linear, structure.sources)
        self.is_scaled = [value in scaled for value in structure.sources]
        seeds = {source: reads.seeds for source, reads in enumerate(self.reads)}
        self._seeds = self._stacked({s: one for s, one in seeds.items() if self.is_scaled[s]})
        self._coefficients = {
            s: apply(operands, s, one)[None] for s, one in seeds.items() if not self.is_scaled[s]
        }
        outer, linear = [
            [math.prod(v.shape) for node in graph.nodes for v in node.results if v]
            for graph in (self._theta, self._linear)
        ]
        sizes = outer + [size * len(self._seeds[0]) for size in linear]
        # The entries of the tensors that make a point: in all, and in the largest.
        self.operations, self.largest = sum(sizes), max(sizes, default=1)
        self.scale = 1 + float(self._along(self._stacked({}), operands).abs().mean())

    @torch.enable_grad()
    def _gradients(self, operands: Sequence[Tensor], offset: Tensor) -> Tensor:
        def total(own: Sequence[Tensor], arranged: Tensor) -> Tensor:
            return self._terms(own, self.rows.predictors(arranged)).nan_to_num(0, 0, 0).sum()

        values = (offset + 0.2 + 0.2 * torch.rand(2, *offset.shape).to(offset)).requires_grad_()
        return torch.autograd.grad(each(total, operands, values).sum(), values)[0]

    def _outer(self, theta: Tensor) -> tuple[Tensor, Tensor, list[Tensor], Any]:
        theta = theta.to(self.structure.device)
        found = (
            each(lambda one: self._theta.run(*self.joint.split(one)), theta)
            if self._varying
            else []
        )
        varying = dict(zip(self._varying, found, strict=True))
        flat = [
            varying[v] if v.constant is None else v.constant.expand(v.shape) for v in self._outputs
        ]
        log_prior, rest, operands, inputs = tree_unflatten(
            flat, shape := tree_structure(self._like)
        )
        log_rest = theta.new_zeros(len(theta))
        traced = tree_unflatten(self._outputs, shape)[1]
        for value, term, factor in zip(traced, rest, self._rest, strict=True):
            log_rest = log_rest + factor * term.reshape(
                len(theta) if value in varying else 1, -1
            ).sum(1)
        return log_prior.expand(len(theta)), log_rest, operands, inputs

    def _along(self, seeds: Sequence[Tensor], operands: Sequence[Tensor]) -> Tensor:
        """The predictors for each of the sources' seeds, as ``(rows, channels, seeds)``."""
        if not self._factors:
            count = len(seeds[0]) if seeds else 1
            return torch.zeros(1, 1, count, dtype=torch.float64, device=self.structure.device)
        found = each(lambda own: self.rows.arranged(self._linear.run(*operands, *own)), seeds)
        return found.permute(1, 2, 0)

    def _stacked(self, seeds: Mapping[int, Tensor]) -> list[Tensor]:
        """For each source: no seed at all, and then those of each given source in turn."""
        count, start, stacked = 1 + sum(map(len, seeds.values())), 1, []
        for source, zero in enumerate(self._zeros(self.structure.sources)):
            stacked.append(zero.expand(count, *zero.shape))
            if source in seeds:
                stacked[-1] = stacked[-1].clone()
                stacked[-1][start : (start := start + len(seeds[source]))] = seeds[source]
        return stacked

    def _terms(self, operands: Sequence[Tensor], predictors: Sequence[Tensor]) -> Tensor:
        if not self._factors:
            return torch.zeros(1, dtype=torch.float64, device=self.structure.device)
        terms = zip(self._likelihood.run(*operands, *predictors), self._factors, strict=True)
        return flattened([term if factor == 1 else term * factor for term, factor in terms])

    def _zeros(self, values: Sequence[Value]) -> list[Tensor]:
        return [torch.zeros(v.shape, dtype=v.dtype, device=self.structure.device) for v in values]

    @cached_property
    def _values(self) -> Graph:
        structure = self.structure
        outputs = [*structure.values.values(), *(guard.holds for guard in structure.guards)]
        return structure.graph.between(structure.graph.inputs, outputs)


def _jittered(value: Tensor) -> Tensor:
    if not value.is_floating_point():
        return value
    return value + 1e-3 * (1 + torch.rand_like(value)) * (value.abs() + value.abs().mean() + 1e-3)
