"""The only inference code that runs the user's model on chosen values of its layers and effects."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
from pyro import poutine
from pyro.distributions.torch_distribution import ExpandedDistribution
from pyro.distributions.util import scale_and_mask
from torch import Tensor
from torch.distributions import (
    Independent,
    LogNormal,
    LowRankMultivariateNormal,
    MultivariateNormal,
    Normal,
    biject_to,
)

from .._util.pyro_compat import validation
from ..network.bases import HIDDEN_SITES
from ..network.network import OUTPUT_SITES
from ..nn.events import Layer, LayerEvaluated, LayerListener
from ..nn.tags import role_of
from ..program.arguments import Arguments
from ..program.parameters import leaf_of
from ..program.sites import (
    Run,
    Site,
    is_latent,
    is_likelihood,
    is_observation,
    is_off_support,
    is_unconstrained,
    log_density,
)
from ..program.summary import Program

Values = Mapping[Any, Tensor]
Evaluate = Callable[[LayerEvaluated], Sequence[Tensor]]

# A site of this size can be a hyperparameter, where integrating it out would add predictors.
FEW_VALUES = 16
# Those whose curvature can be measured. Any more latents than this need NUTS.
MOST_HYPERPARAMETERS = 100
_GAUSSIANS = Normal, MultivariateNormal, LowRankMultivariateNormal
# In a scale's logarithm, below where it starts.
_DEEPEST = 20.0


class Unsuited(Exception):
    """The engine cannot give this model's posterior. The message completes "because ..."."""


class Stochastic(Unsuited):
    """The model has no one density, as with dropout, so only stochastic gradients can fit it."""


class Flat:
    """Named tensors, like the ``templates``, as one float64 vector."""

    def __init__(self, templates: Values) -> None:
        self.templates = {name: template.detach() for name, template in templates.items()}
        edges = pairwise(accumulate((one.numel() for one in templates.values()), initial=0))
        self.slices = {name: slice(*ends) for name, ends in zip(templates, edges, strict=True)}
        self.size = sum(one.numel() for one in templates.values())

    def join(self, values: Values) -> Tensor:
        parts = [values[name].double().flatten().cpu() for name in self.templates]
        return torch.cat([*parts, torch.empty(0, dtype=torch.float64, device="cpu")])

    def split(self, vector: Tensor) -> dict[Any, Tensor]:
        sizes = [template.numel() for template in self.templates.values()]
        pairs = zip(self.templates.items(), vector.split(sizes) if sizes else (), strict=True)
        return {name: part.view_as(template).to(template) for (name, template), part in pairs}


class Call(NamedTuple):
    """One result of a layer: its function, or one component.

    It is made of ``(rows, size)`` independent values, one for each of ``batch`` and each output.
    """

    event: LayerEvaluated
    part: int
    # The batch shape of the weights' plates, and that with the inputs'.
    plates: torch.Size
    batch: torch.Size

    @classmethod
    def all_of(cls, event: LayerEvaluated, plates: torch.Size) -> Iterator["Call"]:
        batch = torch.broadcast_shapes(plates, event.x.shape[:-2])
        count = len(event.layer.network.widths) if event.is_split else 1
        return (cls(event, part, plates, batch) for part in range(count))

    @property
    def layer(self) -> str:
        return self.event.layer.name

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

    @property
    def members(self) -> Tensor:
        """For each entry of ``batch``, the member of the plates whose weights it takes."""
        return torch.arange(self.plates.numel()).view(self.plates).expand(self.batch).flatten()

    def result(self, values: Tensor) -> Tensor:
        """In the layer's own shape, with its outputs mixed."""
        network = self.event.layer.network
        value = values.reshape(self.rows, *self.batch, self.outputs).movedim(0, -2)
        if network.architecture.task_root is not None:
            value = value @ network.architecture.task_root.T.to(value)
        return value if network.output_dim else value.squeeze(-1)


@dataclass(frozen=True, eq=False)
class Joint:
    r""":math:`\log p(\theta)` and :math:`\log p(y \mid f, \epsilon, \theta)`.

    :math:`f` is the results of the ``layers``. Each of the ``effects`` is a Gaussian site, given
    as its standard normal :math:`\epsilon`. :math:`\theta` is every other latent, unconstrained,
    and then the point parameters. The ``wide`` layers have no basis yet, and so no hidden weights.
    """

    program: Program
    layers: Mapping[str, Layer]
    wide: Collection[str]
    effects: Sequence[str] = ()

    @cached_property
    def latents(self) -> Flat:
        skipped, sites = {*self._stand_ins, *self.effects}, self.program.run.latents
        return Flat({k: unconstrained(site) for k, site in sites.items() if k not in skipped})

    @cached_property
    def leaves(self) -> list[Tensor]:
        leaves = dict.fromkeys(leaf_of(site) for site in self.program.run.params.values())
        return [leaf for leaf in leaves if leaf.requires_grad and leaf.numel()]

    @cached_property
    def start(self) -> Tensor:
        parameters = (leaf.detach().flatten().cpu() for leaf in self.leaves)
        return torch.cat([self.latents.join(self.latents.templates), *parameters])

    @cached_property
    def floor(self) -> Tensor:
        """Of theta. A scale that constant targets drive to zero stops short of underflow."""
        floor = torch.full_like(self.start, -torch.inf)
        bounded = self.columns(lambda site: not is_unconstrained(site))
        floor[bounded] = self.start[bounded] - _DEEPEST
        return floor

    def columns(self, test: Callable[[Site], Any]) -> list[int]:
        """The entries of theta that belong to the latent sites that pass."""
        slices, sites = self.latents.slices, self.program.run.sites
        return [i for k, s in slices.items() if test(sites[k]) for i in range(s.start, s.stop)]

    def weight_site(self, layer: str, attribute: str) -> Site:
        return self.program.run.sites[self.layers[layer].sites[attribute][-1]]

    def plates(self, layer: str) -> torch.Size:
        """The batch shape of a layer's weights, without the slot for the rows."""
        return self.weight_site(layer, "output_weight")["fn"].batch_shape[:-1]

    def split(self, theta: Tensor) -> list[Tensor]:
        """The latents as one vector, and each parameter in its own shape."""
        first, *rest = theta.split([self.latents.size, *(leaf.numel() for leaf in self.leaves)])
        return [first, *(part.view_as(leaf) for part, leaf in zip(rest, self.leaves, strict=True))]

    def constrained(self, thetas: Tensor) -> dict[str, Tensor]:
        """The latents in ``(draws, theta)``, if their supports are as at the start."""
        values, sites = {}, self.program.run.sites
        for name, like in self.latents.templates.items():
            free = thetas[:, self.latents.slices[name]].reshape(len(thetas), *like.shape).to(like)
            values[name] = biject_to(sites[name]["fn"].support)(free)
        return values

    def set_parameters(self, theta: Tensor) -> None:
        for leaf, value in zip(self.leaves, self.split(theta.detach())[1:], strict=True):
            leaf.data.copy_(value)

    def giving(self, calls: Sequence[Call], values: Sequence[Tensor]) -> Evaluate:
        """For one run, whose ``calls`` then have these values. The model may change its copies."""
        left = iter(zip(calls, values, strict=True))

        def evaluate(event: LayerEvaluated) -> list[Tensor]:
            pairs = [next(left) for _ in Call.all_of(event, self.plates(event.layer.name))]
            return [call.result(own.to(event.x)).clone() for call, own in pairs]

        return evaluate

    def run(self, data: Arguments, latents: Tensor, white: Values, evaluate: Evaluate) -> "Pass":
        """At the parameters' present values. ``evaluate`` gives the results of each call."""
        handler = Pass(self, self.latents.split(latents), white, self._stand_ins, evaluate)
        with poutine.block(), validation(False), handler:
            data.call(self.program.model)
        return handler

    def calls(self, theta: Tensor, data: Arguments) -> list[Call]:
        """Those of a run on no values of the layers."""
        calls: list[Call] = []

        def evaluate(event: LayerEvaluated) -> list[Tensor]:
            if event.x.requires_grad and torch.is_grad_enabled():
                raise Unsuited(f"it takes a derivative of {event.layer.name!r}")
            calls.extend(own := list(Call.all_of(event, self.plates(event.layer.name))))
            return [call.result(event.x.new_zeros(call.rows, call.size)) for call in own]

        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            run = self.run(data, self.split(theta)[0], self.no_effects(), evaluate)
            if any(map(is_off_support, run.observed.values())):
                for site in Run.at_start(self.program.model, data).where(is_observation).values():
                    log_density(site)  # Raises, unless the user has turned this check off.
        return calls

    def inputs(self, theta: Tensor, data: Arguments) -> dict[str, Tensor]:
        """By layer, the rows of all its calls."""
        self.set_parameters(theta)
        firsts = [call for call in self.calls(theta, data) if not call.part]
        rows = {
            name: [c.event.x.flatten(0, -2) for c in firsts if c.layer == name]
            for name in self.layers
        }
        return {name: torch.cat(parts) for name, parts in rows.items() if parts}

    def no_effects(self) -> dict[str, Tensor]:
        return {k: torch.zeros_like(self.program.run.sites[k]["value"]) for k in self.effects}

    @cached_property
    def _stand_ins(self) -> dict[str, Tensor]:
        """Values of the weights that nothing reads."""
        return {
            name: self.program.run.sites[name]["value"].new_zeros(shape)
            for layer in self.layers.values()
            for attribute, shape in layer.shapes.items()
            if attribute not in HIDDEN_SITES or layer.name in self.wide
            for name in layer.site_names([attribute])
        }


class Pass(LayerListener):
    """One run. ``log_prior`` has the constraints' Jacobian, and ``values`` the latents.

    ``log_likelihoods`` has each observed site's and each factor's, before any sum over the rows.
    """

    def __init__(
        self, joint: Joint, free: Values, white: Values, stand_ins: Values, evaluate: Evaluate
    ) -> None:
        super().__init__()
        self._layers, self._evaluate = joint.layers, evaluate
        self._free, self._white, self._stand_ins = free, white, stand_ins
        self.log_prior = torch.zeros((), dtype=torch.float64)
        self.log_likelihoods: dict[str, Tensor] = {}
        self.observed: dict[str, Site] = {}
        self.values: dict[str, Tensor] = {}

    def on_evaluated(self, event: LayerEvaluated) -> None:
        if event.groups:
            event.groups.check_fitted(event.layer.name)
        if event.layer.name in self._layers:
            event.parts = self._evaluate(event)
        super().on_evaluated(event)

    def _pyro_sample(self, msg: Site) -> None:
        if (name := msg["name"]) in self._free:
            msg["value"] = biject_to(msg["fn"].support)(self._free[name])
        elif name in self._white:
            msg["value"] = coloured(msg["fn"], self._white[name])
        elif name in self._stand_ins:
            msg["value"] = self._stand_ins[name]
        elif is_latent(msg):
            raise Unsuited(f"the model samples {name!r} only in some runs")

    def _pyro_post_sample(self, msg: Site) -> None:
        if is_likelihood(msg):
            self.observed[msg["name"]] = dict(msg)
            self.log_likelihoods[msg["name"]] = _entrywise(msg)
        elif is_latent(msg) and (name := msg["name"]) not in self._stand_ins:
            self.values[name] = value = msg["value"]
            if name in self._free:
                change = biject_to(msg["fn"].support).log_abs_det_jacobian(self._free[name], value)
                density, change = (v.sum(dtype=torch.float64) for v in (_entrywise(msg), change))
                self.log_prior = self.log_prior + (density + change).cpu()


def unconstrained(site: Site) -> Tensor:
    return biject_to(site["fn"].support).inv(site["value"]).detach()


def without_events(fn: Any) -> Any:
    return without_events(fn.base_dist) if isinstance(fn, Independent) else fn


def is_whole(site: Site) -> bool:
    """Whether its density has no mask and no scale."""
    return site["mask"] is None and not torch.is_tensor(site["scale"]) and site["scale"] == 1


def has_density_of(fn: Any, *families: Any) -> bool:
    """A subclass may have a density of its own."""
    return any(isinstance(fn, one) and type(fn).log_prob is one.log_prob for one in families)


def gaussian_sites(run: Run) -> list[str]:
    """The user's own, from the largest, with any large log-normal ones.

    A masked one serves only if no density reads it.
    """
    sites = run.where(
        lambda site: (
            is_latent(site)
            and not role_of(site)
            and site["value"].numel()
            and is_whole(site | {"mask": None})
            and has_density_of(
                base_distribution(site["fn"]),
                *_GAUSSIANS,
                *[LogNormal] * (site["value"].numel() > FEW_VALUES),
            )
        )
    )
    return sorted(sites, key=lambda name: -sites[name]["value"].numel())


def coloured(fn: Any, white: Tensor) -> Tensor:
    """The value of a Gaussian site, from standard normal noise of its shape."""
    white = white.to((fn := base_distribution(fn)).loc)
    if isinstance(fn, LogNormal):
        return (fn.loc + fn.scale * white).exp()
    if isinstance(fn, Normal):
        return fn.loc + fn.scale * white
    if not fn.batch_shape:  # Under vmap, the other product would copy the matrix for each vector.
        return fn.loc + white @ fn.scale_tril.mT
    return fn.loc + (fn.scale_tril @ white[..., None])[..., 0]


def linear_layers(run: Run, wide: Collection[str] = ()) -> dict[str, Layer]:
    """Those whose output weights are standard normal latents that the user has left alone."""
    marginalised = {event.layer.name for event in run.layers.marginalised}

    def is_free(layer: Layer, attribute: str) -> bool:
        names = layer.sites.get(attribute, ())
        if attribute in OUTPUT_SITES and layer.name in marginalised:
            return True
        if len(names) != 1 or not (site := run.latents.get(names[0])) or not is_whole(site):
            return False
        fn = without_events(site["fn"])
        return has_density_of(fn, Normal) and not (fn.loc.any() or (fn.scale - 1).any())

    return {
        name: layer
        for name, layer in run.layers.used.items()
        if all(is_free(layer, a) for a in layer.shapes if a in OUTPUT_SITES or name in wide)
    }


def base_distribution(fn: Any) -> Any:
    return (
        base_distribution(fn.base_dist)
        if isinstance(fn, Independent | ExpandedDistribution)
        else fn
    )


def _entrywise(site: Site) -> Tensor:
    fn = without_events(site["fn"])
    events = (..., *[None] * (site["fn"].event_dim - fn.event_dim))
    weights = (
        one[events] if torch.is_tensor(one) else one for one in (site["scale"], site["mask"])
    )
    return scale_and_mask(fn.log_prob(site["value"]), *weights)
