"""The policy's choice, carried out."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pyro import poutine

from ..._util.warnings import PosteriorWarning, warn
from ...network.bases import HIDDEN_SITES
from ...network.frozen import FrozenBasis
from ...nn.events import Layer, UseBases
from ...program.start import with_far_locations_moved
from ...program.summary import Program
from .policy import Request, choose
from .strategies import Strategy, listed


@dataclass(frozen=True)
class Plan:
    """``program`` has the chosen bases. ``frozen`` is the layers that got one, as they were."""

    program: Program
    strategy: Strategy
    guide: Any
    frozen: Sequence[Layer]

    @classmethod
    def of(cls, program: Program, request: Request) -> "Plan":
        choice = choose(program.summary, request)
        layers = program.run.layers
        if frozen := [layers.used[name] for name in choice.frozen]:
            asking = [layer for layer in layers.drawn if layer.may_freeze]
            names = [layer.own_name for layer in asking]
            others = [i for i, layer in enumerate(asking) if layer.name not in choice.frozen]
            skipped = {(names[i], names[:i].count(names[i])) for i in others}
            bases = UseBases({layer.own_name: FrozenBasis for layer in frozen}, skipped)
            program = Program.start(bases(program.model), program.data, program.starts)
        if request.guide is None:
            advice = "Sum it out, for example with MixtureSameFamily, or pass a guide."
            program.run.check_continuous(advice)
            program = with_far_locations_moved(program)
        built = ((strategy, strategy.build(program)) for strategy in choice.strategies)
        strategy, guide = next(pair for pair in built if pair[1] is not None)
        for message in strategy.warnings:
            warn(message, PosteriorWarning)
        return cls(program, strategy, guide, frozen)

    @property
    def description(self) -> str:
        names = listed([layer.name for layer in self.frozen])
        return self.strategy.description + (names and f", with the hidden layer of {names} frozen")

    @property
    def empty_sites(self) -> list[str]:
        """Empty hidden sites are how draws tell a layer, under any Pyro code, that it is frozen."""
        return [name for layer in self.frozen for name in layer.site_names(HIDDEN_SITES)]

    def guided(self, *args: Any, **kwargs: Any) -> Any:
        """The model, run on a draw of the guide."""
        with poutine.block():
            trace = poutine.trace(self.guide).get_trace(*args, **kwargs)
        return poutine.replay(self.program.model, trace=trace)(*args, **kwargs)
