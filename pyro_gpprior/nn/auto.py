"""How a layer of width ``"auto"`` gets the basis that a runner has chosen for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.runtime import effectful

from ..network.chosen import Chosen
from ..network.network import Network
from .design import Design
from .tags import site_of, traced_name

_QUESTION = "gpprior_question"


@effectful(type="gpprior_runner")
def is_under_runner() -> bool:
    return False


def runners_network(own_name: str, design: Design) -> Network | None:
    """Only a site learns the name that a scope gives a layer, so one asks. No trace sees it."""
    if not is_under_runner():
        return None
    question: dict[str, Any] = {"own_name": own_name, "design": design}
    nothing = dist.Delta(torch.empty(0), event_dim=1, validate_args=False)
    infer: Any = {_QUESTION: question}
    pyro.sample(site_of(own_name, "basis"), nothing, obs=nothing.v, infer=infer)
    return question.get("answer")


@dataclass(frozen=True)
class WithBases:
    """The model with ``bases`` under its ``"auto"`` layers, by their names in a trace."""

    model: Callable[..., Any]
    bases: Mapping[str, Chosen]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with _Answer(self.bases):
            return self.model(*args, **kwargs)


class _Answer(Messenger):
    def __init__(self, bases: Mapping[str, Chosen]) -> None:
        super().__init__()
        self.bases = bases

    def _pyro_gpprior_runner(self, msg: Any) -> None:
        msg["value"] = msg["done"] = msg["stop"] = True

    def _pyro_sample(self, msg: Any) -> None:
        if question := msg["infer"].get(_QUESTION):
            msg["stop"], design = True, question["design"]
            if chosen := self.bases.get(traced_name(question["own_name"], [msg["name"]], "basis")):
                question["answer"] = chosen.network(design.architecture, design.output_dim)
