"""A layer's results in many draws. Those that share their features share one matrix product."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from .._util.lockstep import Lockstep
from ..network.architecture import Setting
from ..network.backend import backend_of
from ..network.bases import HIDDEN_SITES, Weights
from ..network.chosen import ChosenBasis
from ..network.draws import in_sets, stretches
from ..network.groups import SEED, Groups, components
from ..network.network import OUTPUT_SITES, Network
from ..nn.events import Layer, LayerEvaluated, LayerListener

_BYTES_AHEAD, _BYTES_SOLVED = 200 * 2**20, 2**28
_FEATURES_AT_ONCE = 2**20
_MANY_DRAWS, _MOST_COLUMNS = 64, 2048
_X = ""
# What draws can differ in and still share their features.
_OUTPUTS = (*OUTPUT_SITES, SEED)


Functions = Callable[[Tensor], list[Tensor]]


class SolvedDraws:
    """Draws as functions, with what does not depend on their inputs solved in an earlier call.

    They are found by all the values that they were solved for, so none can be stale.
    """

    def __init__(self) -> None:
        self._known: dict[Any, tuple[dict[str, Tensor], Functions, int]] = {}

    def __call__(self, network: Network, tensors: Mapping[str, Tensor]) -> Functions:
        """For output weights ``(sets, draws, ...)``. The inputs only give a dtype and a device."""
        weight, like = tensors["output_weight"], tensors[_X]
        if not isinstance(network.basis, ChosenBasis):
            return _solve(network, tensors)
        copies = weight.numel() // math.prod(network.shapes["output_weight"]) // weight.shape[1]
        size = 2 * weight.nbytes + 8 * (weight.numel() + copies * network.basis.factor_entries)
        if size > _BYTES_SOLVED:
            return _solve(network, tensors)
        key = network, like.dtype, like.device, weight.shape, float(weight[(0,) * weight.ndim])
        if key in self._known and all(v.equal(tensors[k]) for k, v in self._known[key][0].items()):
            return self._known[key][1]
        if size + sum(own for *_, own in self._known.values()) > _BYTES_SOLVED:
            self._known.clear()
        tensors = {name: value.clone() for name, value in tensors.items()}
        self._known[key] = tensors, (functions := _solve(network, tensors)), size
        return functions


@dataclass(frozen=True)
class _Call:
    """A call's inputs, hyperparameters and weights, as ``(draws or 1, *groups, ...)``."""

    network: Network
    tensors: dict[str, Tensor]
    count: int
    groups: Groups | None

    @classmethod
    def of(cls, event: LayerEvaluated, tensors: Mapping[str, Tensor], count: int) -> "_Call":
        network = event.layer.network
        shapes = event.layer.shapes | {SEED: ()}
        shapes |= {k: v.shape for k, v in network.architecture.defaults.items()}
        ranks = {k: v.ndim - (2 if k == _X else len(shapes[k])) for k, v in tensors.items()}
        most = max(ranks.values())
        padded = {k: v[(slice(None), *[None] * (most - ranks[k]))] for k, v in tensors.items()}
        return cls(network, padded, count, event.groups)

    @property
    def scales(self) -> set[str]:
        """The hyperparameters that only scale the blocks."""
        architecture = self.network.architecture
        names = architecture.defaults.keys() - architecture.input_scales
        return set() if self.network.basis.held else names

    @property
    def form(self) -> list[Tensor]:
        """What the features depend on, up to those scales."""
        others = {*self.scales, *_OUTPUTS}
        return [value for name, value in self.tensors.items() if name not in others]

    @property
    def outputs(self) -> dict[str, Tensor]:
        """Each draw's own, even where they share them."""
        found = {name: value for name, value in self.tensors.items() if name in _OUTPUTS}
        return {name: value.expand(self.count, *value.shape[1:]) for name, value in found.items()}

    def take(self, start: int, end: int) -> "_Call":
        tensors = {k: v[start:end] if len(v) > 1 else v for k, v in self.tensors.items()}
        return replace(self, tensors=tensors, count=min(end, self.count) - start)

    def at_once(self) -> int:
        """The number of draws whose features fit the cache."""
        width, is_chosen = sum(self.network.widths), isinstance(self.network.basis, ChosenBasis)
        # Whatever the rows, each unit has its values at the anchors, or else its hidden weights.
        fixed = min(width, 256) if is_chosen else self.network.architecture.input_dim
        return max(1, _FEATURES_AT_ONCE // ((self.size() + fixed) * width))

    def size(self) -> int:
        """The rows of all the groups."""
        x = self.tensors[_X]
        groups = (value.shape[1 : x.ndim - 2] for value in self.tensors.values())
        return math.prod(map(max, zip(*groups, strict=True))) * x.shape[-2]

    def broadcast(self, method: Callable[..., Sequence[Tensor]]) -> list[Tensor]:
        """The draws as one more batch of the network's."""
        step, parts = self.at_once(), []
        for start in range(0, self.count, step):
            call = self.take(start, start + step)
            results = method(*_arguments(call.network, call.tensors))
            parts.append([one.expand(call.count, *one.shape[1:]) for one in results])
        return _joined(parts)

    def unscaled(self, outputs: Weights, solved: SolvedDraws, sets: int = 1) -> list[Tensor]:
        """The components for these output weights, on each set's first features at scale one."""
        step = self.count // sets
        first = {k: v[::step] if sets > 1 else v[0] for k, v in self.tensors.items()}
        x, setting, weights = _arguments(self.network, first := self._at_one(self.scales, first))
        if self.groups:
            return self.groups.components(self.network, x, setting, {**weights, **outputs})
        network, count = self.network, len(outputs["output_weight"])
        is_plain = x.ndim == 2 and not network.output_dim and len(network.widths) == 1
        if is_plain and count >= _MANY_DRAWS and not isinstance(network.basis, ChosenBasis):
            matrix = torch.cat([outputs[site] for site in OUTPUT_SITES if site in outputs], 1).to(x)
            result, rows = x.new_empty(count, len(x)), _FEATURES_AT_ONCE // 4 // len(matrix.T) + 1
            for some, part in zip(x.split(rows), result.split(rows, 1), strict=True):
                # Straight into place, which spares a transposed copy of every value.
                torch.mm(matrix, network.features(some, setting, weights).T, out=part)
            return [result]
        by_set = {site: value.unflatten(0, (sets, -1)) for site, value in outputs.items()}
        functions = solved(network, {**first, **by_set, _X: x.new_empty(0)})

        def of_rows(some: Tensor) -> list[Tensor]:
            """The draws move to the front while a chunk is still in the cache."""
            parts = (part if sets > 1 else part[None] for part in functions(some))
            return [
                p.unflatten(-1, (count // sets, -1)).movedim(-2, 1).flatten(0, 1) for p in parts
            ]

        # Each chunk reads all the weights, so it stays long however many they are.
        columns = min(count // sets * (network.output_dim or 1), _MOST_COLUMNS)
        per_row = sets * self.size() // max(x.shape[-2], 1) * (sum(network.widths) + columns)
        parts = backend_of(x).by_chunks(of_rows, x, max(per_row, 1), len(network.widths))
        return [(one if network.output_dim else one[..., 0]).contiguous() for one in parts]

    def scaled(self, components: Sequence[Tensor]) -> list[Tensor]:
        architecture, x = self.network.architecture, self.tensors[_X]
        values = self._at_one(architecture.defaults.keys() - self.scales, self.tensors)
        gains = (block.amplitude(values, x) for block in architecture.blocks)
        pairs = zip(components, gains, strict=True)
        return [one * (gain if self.network.output_dim else gain[..., 0]) for one, gain in pairs]

    def _at_one(self, names: set[str], tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        return tensors | {name: torch.ones_like(tensors[name]) for name in names}


def _arguments(
    network: Network, tensors: Mapping[str, Tensor]
) -> tuple[Tensor, Setting, dict[str, Tensor]]:
    architecture = network.architecture
    setting = architecture.setting({name: tensors[name] for name in architecture.defaults})
    return tensors[_X], setting, {k: v for k, v in tensors.items() if k in (*network.shapes, SEED)}


def _solve(network: Network, tensors: Mapping[str, Tensor]) -> Functions:
    """As the columns of one output layer, a set's draws share each solve and each product."""
    like, setting, weights = _arguments(network, tensors)
    weights = dict(network.in_columns({site: weight.to(like) for site, weight in weights.items()}))
    for site in weights.keys() & OUTPUT_SITES:
        weights[site] = weights[site].movedim(1, -2).flatten(-2).squeeze(0)
    return network.functions(setting, weights)


@dataclass(frozen=True)
class _Ahead:
    """The unscaled components that a call will have at ``positions``, if it is as guessed."""

    call: _Call
    positions: range
    components: Sequence[Tensor]

    def is_for(self, call: _Call, start: int) -> bool:
        guessed = self.call.take(start, start + call.count)
        pairs = [(guessed.tensors[k], v) for k, v in call.tensors.items() if k in _OUTPUTS]
        if guessed.groups and call.groups:
            pairs.append((guessed.groups.index, call.groups.index))
        pairs += [(a[0], b[0]) for a, b in zip(guessed.form, call.form, strict=True)]
        return all(a.equal(b) for a, b in pairs)


@dataclass
class SharedFeatures:
    """For the runs of ``draws``, in that order and on the same arguments.

    It only guesses which later draws will share. Each run's own values then confirm that.
    """

    samples: Mapping[str, Tensor]
    draws: Sequence[int]
    solved: SolvedDraws
    # By a layer's name and the number of calls before it in a run.
    ahead: dict[tuple[str, int], _Ahead] = field(default_factory=dict)
    wrong_guesses: Counter[tuple[str, int]] = field(default_factory=Counter)

    def listener(self, positions: range, lockstep: Lockstep | None = None) -> LayerListener:
        """For one run, which stands for those ``positions`` in the draws."""
        return _Listener(self, positions, lockstep)

    def recaller(self, positions: range) -> LayerListener:
        """For a plain run that checks another. Features that are held have nothing to check."""
        held = {key: one for key, one in self.ahead.items() if one.call.network.basis.held}
        return _Listener(replace(self, ahead=held, samples={}), positions, None)

    def components(self, layer: Layer, index: int, call: _Call, positions: range) -> list[Tensor]:
        varying = (value for value in call.form if len(value) > 1)
        sizes, parts, end = stretches(varying, call.count), [], 0
        if 4 * len(sizes) > call.count > 1 and len(sizes) > 1 and call.at_once() > 1:
            return call.broadcast(partial(components, call.network, call.groups))
        for sets, size in in_sets(sizes, 1 if call.groups else call.at_once()):
            start, end = end, end + sets * size
            some, is_last = call.take(start, end), end == call.count
            if sets > 1:
                parts.append(some.unscaled(some.outputs, self.solved, sets))
            else:
                parts.append(self._unscaled(layer, index, some, positions[start:end], is_last))
        return call.scaled(_joined(parts))

    def sharing(self, layer: Layer, index: int, position: int, most: int) -> int:
        """How many of the ``most`` draws after ``position`` are likely to have its features."""
        outputs = layer.site_names(OUTPUT_SITES)
        mistakes = self.wrong_guesses[layer.name, index]
        if mistakes > 1 or not outputs or not self.samples.keys() >= set(outputs):
            return 0
        if layer.num_groups and layer.seed_name not in self.samples:
            return 0
        network, sites = layer.network, self.samples.keys() - {*outputs, layer.seed_name}
        if not mistakes:  # After one, the inputs or the hyperparameters follow other latents.
            scales = () if network.basis.held else network.architecture.input_scales
            sites &= set(layer.site_names([*scales, *HIDDEN_SITES]))
        values, here = [self.samples[name] for name in sites], self.draws[position]
        later = self.draws[position + 1 : position + 1 + max(most, 0)]
        differ = (any(not value[draw].equal(value[here]) for value in values) for draw in later)
        return next((count for count, differs in enumerate(differ) if differs), len(later))

    def _unscaled(
        self, layer: Layer, index: int, call: _Call, positions: range, looks_ahead: bool
    ) -> list[Tensor]:
        key, first, last = (layer.name, index), positions[0], positions[-1]
        if key in self.ahead and last in self.ahead[key].positions:
            start = first - self.ahead[key].positions[0]
            if self.ahead[key].is_for(call, start):
                return [one[start : start + call.count] for one in self.ahead[key].components]
            self.wrong_guesses[key] += 1
        self.ahead.pop(key, None)
        network, x = call.network, call.tensors[_X]
        each = call.size() * (network.output_dim or 1) * len(network.widths) * x.element_size()
        each += 2 * call.tensors["output_weight"][0].nbytes * bool(call.groups)
        most = _BYTES_AHEAD // each // call.count * call.count - call.count
        more = self.sharing(layer, index, last, most) if looks_ahead else 0
        outputs = call.outputs
        for site, own in outputs.items() if more else ():
            name = layer.seed_name if site == SEED else layer.sites[site][-1]
            later = self.samples[name][self.draws[last + 1 : last + 1 + more]]
            outputs[site] = torch.cat([own, later.reshape(more, *own.shape[1:])])
        unscaled = call.unscaled(outputs, self.solved)
        if more:  # The model may go on to change its tensors in place.
            seen = {name: value[:1].clone() for name, value in call.tensors.items()} | outputs
            groups = call.groups and replace(call.groups, index=call.groups.index.clone())
            guess = replace(call, tensors=seen, count=call.count + more, groups=groups)
            self.ahead[key] = _Ahead(guess, range(first, last + 1 + more), unscaled)
        return [one[: call.count] for one in unscaled]


class _Listener(LayerListener):
    """Under ``vmap``, it takes the layers out of it: their fast paths and caches need values."""

    def __init__(self, shared: SharedFeatures, positions: range, lockstep: Lockstep | None) -> None:
        super().__init__()
        self.shared, self.positions, self.lockstep = shared, positions, lockstep

    def on_evaluated(self, event: LayerEvaluated) -> None:
        shared, layer, index = self.shared, event.layer, len(self.evaluated)
        wants_slope = torch.is_grad_enabled() or unpack_dual(event.x).tangent is not None
        is_shared = (layer.name, index) in shared.ahead or self.lockstep
        if not wants_slope and (is_shared or shared.sharing(layer, index, self.positions[0], 1)):
            components = self._compute(
                event, lambda call: shared.components(layer, index, call, self.positions)
            )
            event.parts = event.joined(components)
        super().on_evaluated(event)

    def _pyro_gpprior_features(self, msg: dict[str, Any]) -> None:
        def features(call: _Call) -> list[Tensor]:
            is_shared = all(
                value.equal(value[:1].expand_as(value)) for value in call.tensors.values()
            )
            call = call.take(0, 1) if is_shared else call
            return call.broadcast(lambda *arguments: [call.network.features(*arguments)])

        if self.lockstep:
            (msg["value"],) = self._compute(msg["args"][0], features)

    def _compute(
        self, event: LayerEvaluated, function: Callable[[_Call], list[Tensor]]
    ) -> list[Tensor]:
        sites = *event.layer.network.shapes, SEED
        weights = {site: value for site, value in event.weights.items() if site in sites}
        named = {_X: event.x, **event.setting.values, **weights}

        def of_all(*tensors: Tensor) -> list[Tensor]:
            stacked = dict(zip(named, tensors, strict=True))
            return function(_Call.of(event, stacked, len(self.positions)))

        if self.lockstep:
            return self.lockstep.outside(of_all, *named.values())
        return [one[0] for one in of_all(*(value[None] for value in named.values()))]


def _joined(parts: Sequence[list[Tensor]]) -> list[Tensor]:
    return parts[0] if len(parts) == 1 else [torch.cat(one) for one in zip(*parts, strict=True)]
