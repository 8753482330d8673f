"""Draws that differ only in their output weights share their features, and one matrix product."""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..network.network import OUTPUT_SITES
from ..nn.events import LayerEvaluated, LayerListener
from .sites import Run

_VALUES_AT_ONCE = 2**24


@dataclass
class _Ahead:
    """One call of a layer, evaluated for the draws that ``places`` has."""

    event: LayerEvaluated
    places: Mapping[int, int]
    parts: Sequence[Tensor]


@dataclass
class SharedFeatures:
    """For the runs of ``draws``, in that order and on the same arguments.

    It only guesses which draws will share. Each run's own inputs and values then confirm that.
    """

    samples: Mapping[str, Tensor]
    draws: Sequence[int]
    ahead: dict[int, _Ahead] = field(default_factory=dict)
    # The calls whose inputs or hyperparameters turned out to follow other latents.
    changing: set[int] = field(default_factory=set)

    def listener(self, position: int) -> LayerListener:
        return _Listener(self, position)

    def parts(self, event: LayerEvaluated, call: int, position: int) -> Sequence[Tensor] | None:
        layer, draw = event.layer, self.draws[position]
        names = {key: layer.sites[key][-1] for key in OUTPUT_SITES if key in layer.sites}
        is_plain = layer.is_frozen and not torch.is_grad_enabled()
        if not is_plain or names.keys() != event.weights.keys() & OUTPUT_SITES:
            return None
        for key, name in names.items():
            if name not in self.samples or not _same(self.samples[name][draw], event.weights[key]):
                return None
        ahead = self.ahead.get(call)
        if ahead and draw in ahead.places and not _is_same_call(ahead.event, event):
            self.changing.add(call)
            ahead = None
        if ahead is None or draw not in ahead.places:
            others = self.samples.keys() - names.values() if call in self.changing else None
            if len(draws := self._sharing(event, position, others)) == 1:
                return None
            weights = {
                key: self.samples[name][draws].reshape(len(draws), *event.weights[key].shape)
                for key, name in names.items()
            }
            parts = event.joined(layer.network.across_draws(event.x, event.setting, weights))
            seen = replace(event, x=event.x.clone())  # The model may go on to change it in place.
            ahead = self.ahead[call] = _Ahead(seen, {d: i for i, d in enumerate(draws)}, parts)
        return [part[ahead.places[draw]].clone() for part in ahead.parts]

    def block(self, run: Run, position: int) -> int:
        """Where the draws end that every call in this run has values for."""
        aheads = (self.ahead.get(call) for call in range(len(run.layers.evaluated)))
        ends = [max(a.places) + 1 if a and position in a.places else 0 for a in aheads]
        return max(min(ends, default=0), position + 1)

    def widen(self, run: Run, start: int, end: int) -> None:
        """Give this run's results a first axis, of the draws from ``start`` to ``end``."""
        for call, event in enumerate(run.layers.evaluated):
            if end == start + 1:
                event.parts = [part[None] for part in event.parts]
            else:
                first = (ahead := self.ahead[call]).places[start]
                event.parts = [part[first : first + end - start] for part in ahead.parts]

    def _sharing(self, event: LayerEvaluated, position: int, sites: Set[str] | None) -> list[int]:
        """The next draws, while ``sites`` stay the same: by default, its hyperparameters."""
        network, draws = event.layer.network, self.draws
        if sites is None:
            own = event.layer.site_names(
                () if network.basis.held else network.architecture.defaults
            )
            sites = self.samples.keys() & own
        size = event.weights["output_weight"].numel() // sum(network.widths) * len(network.widths)
        most = min(position + _VALUES_AT_ONCE // (size * event.x[..., 0].numel()), len(draws))
        values, end = [self.samples[name] for name in sites], position + 1
        while end < most and all(v[draws[end]].equal(v[draws[position]]) for v in values):
            end += 1
        return list(dict.fromkeys(draws[position:end]))


class _Listener(LayerListener):
    def __init__(self, shared: SharedFeatures, position: int) -> None:
        super().__init__()
        self.shared, self.position = shared, position

    def on_evaluated(self, event: LayerEvaluated) -> None:
        if (parts := self.shared.parts(event, len(self.evaluated), self.position)) is not None:
            event.parts = parts
        super().on_evaluated(event)


def _same(a: Tensor, b: Tensor) -> bool:
    return a.numel() == b.numel() and a.equal(b.reshape(a.shape))


def _is_same_call(a: LayerEvaluated, b: LayerEvaluated) -> bool:
    if (a.layer.name, a.is_split, a.x.shape) != (b.layer.name, b.is_split, b.x.shape):
        return False
    pairs = zip((a.x, *a.setting.values.values()), (b.x, *b.setting.values.values()), strict=True)
    return all(one is other or one.equal(other) for one, other in pairs)
