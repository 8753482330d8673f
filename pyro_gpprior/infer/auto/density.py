"""A model's log density, given its layers' values and one flat vector of everything else."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from torch import Tensor
from torch.distributions import biject_to
from torch.nn.functional import pad

from ..._util.pyro_compat import validation
from ...network.arrow import Call, blocked_layers
from ...network.bases import HIDDEN_SITES
from ...network.frozen import FrozenBasis
from ...network.network import OUTPUT_SITES, Network
from ...nn.events import Layer, LayerEvaluated, LayerListener
from ...nn.tags import is_weight
from ...program.arguments import Arguments, Model
from ...program.parameters import leaf_of
from ...program.sites import Run, Site, is_latent, is_likelihood

Evaluate = Callable[[LayerEvaluated], Sequence[Tensor]]


class Result(NamedTuple):
    """One part of one call of a layer. It has a channel for each of ``batch`` and each output."""

    event: LayerEvaluated
    part: int
    # The weights' batch shape, and that with the inputs'.
    groups: torch.Size
    batch: torch.Size

    @property
    def rows(self) -> int:
        return self.event.x.shape[-2]

    @property
    def outputs(self) -> int:
        return self.event.layer.network.output_dim or 1

    @property
    def size(self) -> int:
        return self.batch.numel() * self.outputs

    @property
    def blocks(self) -> Sequence[int]:
        return [self.part] if self.event.is_split else range(len(self.event.layer.network.widths))

    def value(self, channels: Tensor) -> Tensor:
        """In the layer's own shape, from ``(rows or more, size)`` channels."""
        network = self.event.layer.network
        value = channels[: self.rows].reshape(self.rows, *self.batch, self.outputs).movedim(0, -2)
        if network.architecture.task_root is not None:
            value = value @ network.architecture.task_root.T.to(value)
        return value if network.output_dim else value.squeeze(-1)


class Pass(NamedTuple):
    """One run. ``log_prior`` has the Jacobian of the constraints, ``values`` the latents."""

    log_prior: Tensor
    log_likelihoods: dict[str, Tensor]
    results: list[Result]
    values: dict[str, Tensor]
    # The observed sites and the factors.
    sites: dict[str, Site]

    @property
    def log_likelihood(self) -> Tensor:
        return sum(self.log_likelihoods.values(), self.log_prior.new_zeros(()))

    @property
    def shape(self) -> tuple[int, int]:
        """That of the function values: the most rows of any result, and all their channels."""
        return max(r.rows for r in self.results), sum(r.size for r in self.results)

    @property
    def calls(self) -> list[Call]:
        return [(result.event.layer.name, result.event.groups) for result in self.results]

    def inputs(self, layer: str) -> Tensor:
        """The rows of all of a layer's calls."""
        events = [result.event for result in self.results if result.part == 0]
        return torch.cat([e.x.detach().flatten(0, -2) for e in events if e.layer.name == layer])


@dataclass(frozen=True, eq=False)
class Density:
    r""":math:`\log p(\theta) + \log p(y \mid f, \theta)`, at no cost for the layers themselves.

    :math:`\theta` is the unconstrained latents that are no layer's weights, and then the
    parameters. :math:`f` is ``(rows, channels)``: independent functions side by side, as the
    layers' results, groups and outputs are before any mixing. ``run`` gives the sites and a start.
    """

    model: Model
    run: Run
    # Whether a layer of a given width is taken at its wide limit too, and not frozen.
    is_all_wide: bool = False
    # Pairs of whether to run in float64 and under vmap, less those that the model has refused.
    _ways: list[tuple[bool, ...]] = field(
        default_factory=lambda: list(product((True, False), repeat=2)), init=False
    )

    @cached_property
    def layers(self) -> Mapping[str, Layer]:
        used = self.run.layers.used
        return {k: replace(v, is_auto=True) for k, v in used.items()} if self.is_all_wide else used

    @cached_property
    def latents(self) -> dict[str, Tensor]:
        return {
            name: biject_to(site["fn"].support).inv(site["value"]).detach()
            for name, site in self.run.latents.items()
            if not is_weight(site)
        }

    @cached_property
    def leaves(self) -> list[Tensor]:
        leaves = dict.fromkeys(leaf_of(site) for site in self.run.params.values())
        return [leaf for leaf in leaves if leaf.requires_grad]

    @cached_property
    def slices(self) -> dict[str, slice]:
        ends = torch.tensor([0, *(one.numel() for one in self.latents.values())]).cumsum(0).tolist()
        return {name: slice(*ends[i : i + 2]) for i, name in enumerate(self.latents)}

    @property
    def num_latents(self) -> int:
        return sum(one.numel() for one in self.latents.values())

    @cached_property
    def start(self) -> Tensor:
        parts = [one.detach().flatten().cpu() for one in (*self.latents.values(), *self.leaves)]
        return torch.cat([torch.empty(0, dtype=torch.float64), *parts])

    @cached_property
    def num_groups(self) -> dict[str, int]:
        """Of the layers that have any."""
        return {name: a.num_groups for name, a in self.layers.items() if a.num_groups}

    @cached_property
    def blocked(self) -> list[str]:
        return blocked_layers([(e.layer.name, e.groups) for e in self.run.layers.evaluated])

    def groups(self, layer: str) -> torch.Size:
        """The batch shape of a layer's weights, without the slot for the rows."""
        return self.weight_site(layer, "output_weight")["fn"].batch_shape[:-1]

    def weight_site(self, layer: str, attribute: str) -> Site:
        return self.run.sites[self.layers[layer].sites[attribute][-1]]

    def frozen_network(self, layer: str) -> Network:
        """That of a layer with a given width."""
        return self._frozen_networks[layer]

    def __call__(
        self, theta: Tensor, data: Arguments, values: Tensor | Evaluate | None = None
    ) -> Pass:
        """``values`` are the channels, by default zero, or give each call's results themselves."""
        self.set_parameters(theta)
        return self._run(theta, data, values)

    def log_likelihoods(self, theta: Tensor, data: Arguments, values: Tensor) -> Tensor:
        """One for each of ``(points, rows, channels)``.

        They come from one run, and in float64, as far as the model allows. With precise rows,
        float32 would round away what the gradient says of an intercept.
        """
        self.set_parameters(theta)
        while True:
            is_double, is_mapped = self._ways[0]
            rows = data.as_double() if is_double else data

            def one(
                channels: Tensor, rows: Arguments = rows, is_double: bool = is_double
            ) -> Tensor:
                return self._run(theta, rows, channels, is_double).log_likelihood

            try:
                with warnings.catch_warnings(action="ignore"):  # Of operations that it loops over.
                    return (
                        torch.vmap(one)(values) if is_mapped else torch.stack([*map(one, values)])
                    )
            except RuntimeError:
                if len(self._ways) == 1:
                    raise
                del self._ways[0]

    def gradient(self, scalar: Tensor, theta: Tensor, *others: Tensor) -> list[Tensor]:
        """By ``theta``, whose parameters have a graph of their own, and then by the ``others``."""
        inputs = [theta, *self.leaves, *others]
        if not scalar.requires_grad:
            return [torch.zeros_like(one) for one in (theta, *others)]
        # Older PyTorch gives an unused input zeros that require a gradient themselves.
        slope, *rest = map(
            Tensor.detach, torch.autograd.grad(scalar, inputs, materialize_grads=True)
        )
        by_leaf = [one.flatten().to(slope) for one in rest[: len(self.leaves)]]
        return [torch.cat([slope[: self.num_latents], *by_leaf]), *rest[len(self.leaves) :]]

    def unchecked(self, thetas: Tensor) -> dict[str, Tensor]:
        """The latents of ``(draws, theta)``, if their supports are as at the start."""
        values = {}
        for name, like in self.latents.items():
            free = thetas[:, self.slices[name]].reshape(len(thetas), *like.shape).to(like)
            values[name] = biject_to(self.run.sites[name]["fn"].support)(free)
        return values

    def constrained(self, thetas: Tensor, data: Arguments) -> dict[str, Tensor]:
        """The latents of ``(draws, theta)``. The model runs for each only if a support moves."""
        values = self.unchecked(thetas)
        with torch.no_grad():
            if all(v.allclose(values[k][-1]) for k, v in self(thetas[-1], data).values.items()):
                return values
            draws = [self(theta, data).values for theta in thetas]
        return {name: torch.stack([draw[name] for draw in draws]) for name in values}

    def is_hierarchical(self, data: Arguments) -> bool:
        """Whether a latent's prior depends on another, so that a joint mode may be a funnel's."""

        def slope(theta: Tensor) -> Tensor:
            return self.gradient(self(theta.requires_grad_(), data).log_prior, theta)[0]

        start = self.start
        base = slope(start + 0.1)
        for own in self.slices.values():
            moved = start + 0.1
            moved[own] += 0.3
            change = (slope(moved) - base)[: self.num_latents]
            if change.abs().sum() - change[own].abs().sum() > 1e-5:
                return True
        return False

    def stand_in(self, name: str) -> Tensor | None:
        """A weight's value that is never used. Empty hidden sites make a layer a frozen one."""
        return self._stand_ins.get(name)

    def set_parameters(self, theta: Tensor) -> None:
        count = self.num_latents
        parts = theta.detach()[count:].split([leaf.numel() for leaf in self.leaves] or 1)
        for leaf, part in zip(self.leaves, parts, strict=False):
            leaf.data.copy_(part.view_as(leaf))

    def _run(
        self,
        theta: Tensor,
        data: Arguments,
        values: Tensor | Evaluate | None,
        is_double: bool = False,
    ) -> Pass:
        free = {
            name: theta[self.slices[name]]
            .view_as(v)
            .to(v.device, theta.dtype if is_double else v.dtype)
            for name, v in self.latents.items()
        }
        handler = _Substitute(self, free, values, is_double)
        with poutine.block(), validation(False), handler:
            data.call(self.model)
            terms = {name: _log_density(site) for name, site in handler.observed.items()}
        return Pass(handler.log_prior, terms, handler.results, handler.latents, handler.observed)

    @cached_property
    def _stand_ins(self) -> dict[str, Tensor]:
        values = {}
        for layer in self.layers.values():
            for attribute, shape in layer.shapes.items():
                for name in layer.site_names([attribute]):
                    is_empty = attribute in HIDDEN_SITES and not layer.is_auto
                    values[name] = self.run.sites[name]["value"].new_zeros(0 if is_empty else shape)
        return values

    @cached_property
    def _frozen_networks(self) -> dict[str, Network]:
        networks = {name: a.network for name, a in self.layers.items() if not a.is_auto}
        return {
            name: Network(FrozenBasis(n.architecture, n.widths, n.basis.seed), n.output_dim)
            for name, n in networks.items()
        }


class _Substitute(LayerListener):
    def __init__(
        self,
        density: Density,
        free: dict[str, Tensor],
        values: Tensor | Evaluate | None,
        is_double: bool,
    ) -> None:
        super().__init__()
        self.is_double = is_double
        self.density, self.free, self.channels, self.taken = density, free, values, 0
        self.log_prior = torch.zeros((), dtype=torch.float64)
        self.observed: dict[str, Site] = {}
        self.results: list[Result] = []
        self.latents: dict[str, Tensor] = {}

    def on_evaluated(self, event: LayerEvaluated) -> None:
        event.layer = self.density.layers[event.layer.name]
        if event.groups:
            event.groups.check_fitted(event.layer.name)
        if callable(self.channels):
            event.parts = self.channels(event)
            return
        groups, parts = self.density.groups(event.layer.name), []
        batch = torch.broadcast_shapes(groups, event.x.shape[:-2])
        for part in range(len(event.layer.network.widths) if event.is_split else 1):
            self.results.append(result := Result(event, part, groups, batch))
            if self.channels is None:
                parts.append(result.value(event.x.new_zeros(result.rows, result.size)))
            else:
                parts.append(result.value(self.channels[:, self.taken : self.taken + result.size]))
            self.taken += result.size
        event.parts = parts if self.is_double else [part.to(event.x.dtype) for part in parts]

    def _pyro_sample(self, msg: Site) -> None:
        if (name := msg["name"]) in self.free:
            msg["value"] = biject_to(msg["fn"].support)(self.free[name])
        elif (value := self.density.stand_in(name)) is not None:
            msg["value"] = value

    def _pyro_post_sample(self, msg: Site) -> None:
        if is_likelihood(msg):
            self.observed[msg["name"]] = dict(msg)
        elif is_latent(msg) and (free := self.free.get(msg["name"])) is not None:
            self.latents[msg["name"]] = value = msg["value"]
            jacobian = biject_to(msg["fn"].support).log_abs_det_jacobian(free, value)
            self.log_prior = self.log_prior + _log_density(msg) + jacobian.sum().cpu()


def _log_density(site: Site) -> Tensor:
    """Summed in float64, since a search compares totals that differ in their last digits."""
    log_prob = scale_and_mask(site["fn"].log_prob(site["value"]), site["scale"], site["mask"])
    return log_prob.sum(dtype=torch.float64).cpu()


def padded(value: Tensor, rows: int) -> Tensor:
    """``(..., rows, columns)``, with zeros for the rows that a shorter result lacks."""
    return value if value.shape[-2] == rows else pad(value, (0, 0, 0, rows - value.shape[-2]))


def has_free_weights(run: Run, layers: Iterable[Layer]) -> bool:
    """Whether each layer is Gaussian once frozen, with weights that the user has left alone."""
    marginalised = {event.layer.name for event in run.layers.marginalised}
    for layer in layers:
        needed = set(layer.network.shapes) - set(OUTPUT_SITES if layer.name in marginalised else ())
        if not (layer.is_auto or layer.is_frozen or layer.may_freeze):
            return False
        for names in (layer.sites.get(attribute, ()) for attribute in needed):
            if len(names) != 1 or names[0] not in run.latents:
                return False
    return True
