"""What a layer and the inference code tell each other, through Pyro's effect handlers."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import effectful
from torch import Tensor

from ..network.architecture import Setting
from ..network.backend import total
from ..network.bases import Basis, Weights
from ..network.coverage import Coverage
from ..network.groups import SEED, Groups, components, grouped_shapes
from ..network.network import Network
from .tags import site_of


@dataclass(frozen=True)
class Layer:
    """One draw of a layer. ``name`` is as a trace knows it, such as ``arm/f`` under a scope."""

    name: str
    own_name: str
    network: Network
    # By attribute, the names of its site and, before that, of any that stand in for it.
    sites: Mapping[str, Sequence[str]]
    fingerprint: Callable[[], str]
    # Whether the basis is still open, for a runner to choose.
    may_freeze: bool
    # Whether a hyperparameter that rescales the inputs is learned at all, and whether by sampling.
    learns_inputs: bool
    samples_inputs: bool
    # Whether the runners choose its basis: its width is "auto", or it has none.
    is_auto: bool = False
    num_groups: int | None = None
    has_width: bool = True

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the weights' sites."""
        return grouped_shapes(self.network, self.num_groups)

    @property
    def seed_name(self) -> str:
        """That of a grouped layer's seed among a posterior's draws. It has no site."""
        return site_of(self.name, SEED)

    @property
    def is_frozen(self) -> bool:
        return not self.network.basis.shapes

    def site_names(self, attributes: Iterable[str]) -> list[str]:
        return [self.sites[key][-1] for key in attributes if key in self.sites]


@dataclass
class LayerEvaluated:
    """``parts`` is the function, or each of its components if ``is_split``.

    A handler may replace them. If it has not read them, they are never computed.
    """

    layer: Layer
    x: Tensor
    setting: Setting
    weights: Weights
    is_split: bool
    groups: Groups | None = None

    @cached_property
    def parts(self) -> Sequence[Tensor]:
        arguments = self.x, self.setting, self.weights
        return self.joined(components(self.layer.network, self.groups, *arguments))

    @property
    def coverage(self) -> Coverage:
        return Coverage(self.layer.network.architecture, self.setting.values, self.x)

    def joined(self, components: Sequence[Tensor]) -> Sequence[Tensor]:
        return components if self.is_split else [total(components)]


@dataclass(frozen=True)
class LayerMarginalised:
    layer: Layer
    features: Tensor
    coverage: Coverage


@effectful(type="gpprior")
def announce(event: Layer | LayerEvaluated | LayerMarginalised) -> bool:
    return True


@effectful(type="gpprior_features")
def features_of(call: LayerEvaluated) -> Tensor:
    """For a marginal, whose call has no output weights. A handler may give them instead."""
    return call.layer.network.features(call.x, call.setting, call.weights)


@effectful(type="gpprior_seed")
def held_seed(name: str) -> Tensor | None:
    """A handler that replays a posterior's draw gives its seed of that name."""
    return None


@effectful(type="gpprior_basis")
def requested_basis(own_name: str) -> type[Basis] | None:
    return None


class UseBases(Messenger):
    """Chooses the basis, by their own names, of layers whose user has left it open.

    Layers may share a name, so ``skipped`` has pairs of one and a count of its earlier draws.
    """

    def __init__(self, bases: Mapping[str, type[Basis]], skipped: Collection[Any] = ()) -> None:
        super().__init__()
        self.bases, self.skipped = bases, skipped

    def __enter__(self) -> Any:
        self.asked: list[str] = []
        return super().__enter__()

    def _pyro_gpprior_basis(self, msg: dict[str, Any]) -> None:
        if msg["value"] is None:
            (name,) = msg["args"]
            if (name, self.asked.count(name)) not in self.skipped:
                msg["value"] = self.bases.get(name)
            self.asked.append(name)


class LayerListener(Messenger):
    """Keeps the events of one run of a model."""

    def __init__(self) -> None:
        super().__init__()
        self.drawn: list[Layer] = []
        self.used: dict[str, Layer] = {}
        self.evaluated: list[LayerEvaluated] = []
        self.marginalised: list[LayerMarginalised] = []

    def on_evaluated(self, event: LayerEvaluated) -> None:
        self.evaluated.append(event)

    def _pyro_gpprior(self, msg: dict[str, Any]) -> None:
        (event,) = msg["args"]
        if isinstance(event, Layer):
            self.drawn.append(event)
            self.used[event.name] = event
        elif isinstance(event, LayerEvaluated):
            self.on_evaluated(event)
        else:
            self.marginalised.append(event)


class ZeroResults(LayerListener):
    """For a run that is wanted for its shapes, however many rows it has."""

    def on_evaluated(self, event: LayerEvaluated) -> None:
        # Or the model wants a derivative.
        if not (event.x.requires_grad and torch.is_grad_enabled()):
            event.parts = self.zeros(event)
        super().on_evaluated(event)

    @staticmethod
    def zeros(event: LayerEvaluated) -> Sequence[Tensor]:
        network, x = event.layer.network, event.x
        plates = event.weights["output_weight"].shape[: -len(event.layer.shapes["output_weight"])]
        shape = *torch.broadcast_shapes(plates, x.shape[:-2]), x.shape[-2]
        return event.joined(
            [x.new_zeros(*shape, *network.shapes["output_weight"][1:]) for _ in network.widths]
        )
