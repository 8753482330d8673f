"""What a layer and the inference code tell each other, through Pyro's effect handlers."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import effectful
from torch import Tensor

from ..network.bases import Basis
from ..network.coverage import Coverage
from ..network.network import Network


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

    @property
    def is_frozen(self) -> bool:
        return not self.network.basis.shapes

    def site_names(self, attributes: Iterable[str]) -> list[str]:
        return [self.sites[key][-1] for key in attributes if key in self.sites]


@dataclass
class LayerEvaluated:
    """``parts`` is the function, or each of its components. A handler may replace them."""

    layer: Layer
    parts: Sequence[Tensor]
    # For each part, the matrix that takes the output weights and biases to it.
    features: Callable[[], Sequence[Tensor]]
    coverage: Coverage


@dataclass(frozen=True)
class LayerMarginalised:
    layer: Layer
    features: Tensor
    coverage: Coverage


@effectful(type="gpprior")
def announce(event: Layer | LayerEvaluated | LayerMarginalised) -> bool:
    return True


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
