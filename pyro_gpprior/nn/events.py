"""What a layer tells the inference code, through Pyro's effect handlers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import effectful
from torch import Tensor

from ..network.coverage import Coverage
from ..network.network import Network

_TYPE = "gpprior"


@dataclass(frozen=True)
class LayerUsed:
    name: str
    fingerprint: Callable[[], str]
    network: Network
    freeze_hidden: bool | None
    # Whether a hyperparameter that rescales the inputs is learned at all, and whether by sampling.
    learns_inputs: bool
    samples_inputs: bool


@dataclass
class LayerEvaluated:
    """``parts`` is the function, or each of its components. A handler may replace them."""

    name: str
    network: Network
    parts: Sequence[Tensor]
    # For each part, the matrix that takes the output weights and biases to it.
    features: Callable[[], Sequence[Tensor]]
    coverage: Coverage


@dataclass(frozen=True)
class LayerMarginalised:
    name: str
    network: Network
    features: Tensor
    coverage: Coverage


Event = LayerUsed | LayerEvaluated | LayerMarginalised


@effectful(type=_TYPE)
def announce(event: Event) -> bool:
    return True


class LayerListener(Messenger):
    """Keeps the events of one run of a model."""

    def __init__(self) -> None:
        super().__init__()
        self.used: dict[str, LayerUsed] = {}
        self.evaluated: list[LayerEvaluated] = []
        self.marginalised: list[LayerMarginalised] = []

    def on_evaluated(self, event: LayerEvaluated) -> None:
        self.evaluated.append(event)

    def _pyro_gpprior(self, msg: dict[str, Any]) -> None:
        (event,) = msg["args"]
        if isinstance(event, LayerUsed):
            self.used[event.name] = event
        elif isinstance(event, LayerEvaluated):
            self.on_evaluated(event)
        else:
            self.marginalised.append(event)
