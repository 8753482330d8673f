"""All that an update moves, as one vector, and the matrix that takes it to the observations."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..._util import limits
from ..._util.warnings import PosteriorWarning, warn
from ...latent.joint import Call
from ...network.anchors import AnchoredBlock
from ...network.architecture import Setting
from ...network.arrow import Arrow, blocked_layers
from ...network.chosen import Chosen, ChosenBasis
from ...network.groups import Groups
from ...network.network import OUTPUT_SITES, Network
from ...nn.events import Layer
from ...program.replay import Values
from .. import budget
from .reading import Gaussian, Terms, X, unsound

_LINEAR = "linear latents "
_WITHOUT_GAPS = "Number any new groups from num_groups on, without gaps."


@dataclass(frozen=True)
class Weights:
    """A layer's, by group, member of its plates, output and feature, as a fit lays them out."""

    layer: Layer
    # Without the prior networks of a chosen basis.
    network: Network
    chosen: Chosen | None
    members: int
    groups: int

    @property
    def shape(self) -> tuple[int, int, int]:
        features = sum(self.network.widths) + sum(self.network.biased)
        return self.groups, self.members * (self.network.output_dim or 1), features

    @property
    def sites(self) -> list[str]:
        return self.layer.site_names(site for site in OUTPUT_SITES if site in self.network.shapes)

    @property
    def extras(self) -> list[int]:
        """The weights of each block's prior network that the draws hold."""
        basis = self.network.basis
        if isinstance(basis, ChosenBasis) and not self.layer.num_groups:
            return [part.prior_width for part in basis.parts]
        return [0] * len(basis.widths)

    def read(self, samples: Mapping[str, Tensor]) -> Tensor:
        """``(draws, weights)``."""
        pieces = self._pieces(samples)
        blocks = len(self.network.widths)
        fitted = torch.cat([*pieces[: 2 * blocks : 2], *pieces[2 * blocks :]], -2)
        return fitted.transpose(1, 2).mT.flatten(1)

    def write(self, vectors: Tensor, before: "Weights", samples: Mapping[str, Tensor]) -> Values:
        """The prior networks keep their weights, unless their widths have changed."""
        matrix = vectors.view(len(vectors), self.groups, self.members, -1, self.shape[-1])
        *fitted, bias = matrix.transpose(1, 2).mT.split(
            [*self.network.widths, sum(self.network.biased)], -2
        )
        pieces = []
        for own, old, width in zip(
            fitted, before._pieces(samples)[1::2], self.extras, strict=False
        ):
            shape = *own.shape[:-2], width, own.shape[-1]
            pieces += [own.to(old), old if old.shape == shape else old.new_empty(shape).normal_()]
        values, outputs = {}, self.network.shapes["output_weight"][1:]
        for name, value in zip(self.sites, (torch.cat(pieces, -2), bias), strict=False):
            batch = samples[name].shape[: -len(self.layer.shapes["output_weight"])]
            groups = [self.groups] * bool(self.layer.num_groups)
            values[name] = (
                value.to(samples[name]).reshape(*batch, *groups, -1, *outputs).contiguous()
            )
        return values

    def places_in(self, grown: "Weights") -> Tensor:
        """A block's new anchors follow its old ones, as new groups do."""
        widths, biases = grown.network.widths, sum(grown.network.biased)
        pairs = zip((*widths, biases), (*self.network.widths, biases), strict=True)
        is_old = torch.cat([torch.arange(new) < old for new, old in pairs])
        return torch.arange(math.prod(grown.shape)).view(grown.shape)[: self.groups, :, is_old]

    def anchored(self, channel: "_Channel", rows: int) -> "Weights":
        """With anchors for a channel's observations too. Its functions have seen ``rows``."""
        if not isinstance(basis := self.network.basis, ChosenBasis) or self.chosen is None:
            return self
        parts, states, is_seen = list(basis.parts), list(self.chosen.states), channel.slopes.any(0)
        x = channel.x.reshape(-1, *channel.x.shape[-2:])[0, channel.rows[is_seen]]
        most = 2 * budget.weights_of_a_group(self.groups) if self.layer.num_groups else math.inf
        for index in channel.result.blocks:
            if isinstance(part := parts[index], AnchoredBlock) and len(x):
                parts[index], missed = part.extended(
                    x,
                    channel.setting,
                    channel.slopes[:, is_seen].square(),
                    rows / self.groups,
                    most,
                )
                states[index] = {"anchors": parts[index].anchors}  # type: ignore[attr-defined]
                if missed > 1:
                    warn(
                        f"The new rows need more anchors than the groups of {self.layer.name!r} "
                        "leave room for, so its width limits the answer. Fit fewer at a time.",
                        PosteriorWarning,
                    )
        chosen = Chosen(states, self.chosen.held)
        network = chosen.network(self.network.architecture, self.network.output_dim)
        network.basis.parts = parts  # type: ignore[attr-defined]  # They keep their factors.
        return replace(self, chosen=chosen, network=network)

    def _pieces(self, samples: Mapping[str, Tensor]) -> list[Tensor]:
        """Each block's own weights and its prior network's, and then any biases."""
        shape = self.members, self.groups, -1, self.network.output_dim or 1
        weight, *bias = (samples[name].reshape(len(samples[name]), *shape) for name in self.sites)
        pairs = zip(self.network.widths, self.extras, strict=True)
        return [*weight.split([size for pair in pairs for size in pair], -2), *bias]


class _Channel(NamedTuple):
    result: Call
    # Among its layer's functions for one group.
    place: int
    x: Tensor
    setting: Setting
    # For each observation, its row and, in each set, its slope over its noise.
    rows: Tensor
    slopes: Tensor


@dataclass(frozen=True)
class Layout:
    """The layers' output weights, and then the linear latents in their priors' standard units."""

    layers: Mapping[str, Weights]
    num_linear: int
    blocked: list[str]

    @classmethod
    def of(cls, model: Gaussian, networks: Mapping[str, Network]) -> "Layout":
        layers, samples = {}, model.replay.samples
        for name, layer in model.example.layers.used.items():
            chosen, network = model.replay.bases.get(name), networks.get(name, layer.network)
            _check_is_linear(layer, chosen, samples)
            if chosen and name not in networks:
                network = Chosen(chosen.states).network(network.architecture, network.output_dim)
            weight = samples[layer.sites["output_weight"][-1]]
            members = weight.shape[1 : -len(layer.shapes["output_weight"])].numel()
            layers[name] = Weights(layer, network, chosen, members, layer.num_groups or 1)
        calls = [(result.event.layer.name, result.event.groups) for result in model.results]
        return cls(layers, sum(model.sizes), blocked_layers(calls))

    @cached_property
    def sizes(self) -> dict[str, int]:
        sizes = {name: math.prod(own.shape) for name, own in self.layers.items()}
        return sizes | {_LINEAR: self.num_linear}

    @property
    def size(self) -> int:
        return sum(self.sizes.values())

    @cached_property
    def arrow(self) -> Arrow:
        sizes = {name: (w.groups, math.prod(w.shape[1:])) for name, w in self.layers.items()}
        return Arrow(sizes | {_LINEAR: (1, self.num_linear)}, self.blocked)

    def grown(self, terms: Terms, rows: int, draws: int) -> "Layout":
        """With the groups and the anchors that these observations need."""
        layers = dict(self.layers)
        for channel in _channels(terms):
            own = layers[name := channel.result.event.layer.name]
            if (groups := channel.result.event.groups) and groups.has_new:
                if own.members > 1:
                    raise unsound(f"they hold new groups of {name!r}, which is in a plate")
                skipped = int(groups.index.max()) - own.groups - len(groups.index)
                what = f"The number of groups of {name!r} that the new rows skip"
                limits.SKIPPED_GROUPS.check(skipped, what, _WITHOUT_GAPS)
                own = replace(own, groups=max(own.groups, int(groups.index.max()) + 1))
            layers[name] = own.anchored(channel, rows)
        layout = replace(self, layers=layers)
        what = "The number of draws times the weights"
        limits.ARRAY.check(draws * layout.size, what, _WITHOUT_GAPS)
        return layout

    def places_in(self, grown: "Layout") -> Tensor:
        starts = torch.tensor([0, *grown.sizes.values()]).cumsum(0)
        places = [own.places_in(grown.layers[name]).flatten() for name, own in self.layers.items()]
        places.append(torch.arange(self.num_linear))
        return torch.cat([start + own for start, own in zip(starts, places, strict=False)])

    def design(self, terms: Terms, part: slice) -> tuple[Tensor, Tensor]:
        """For some observations, over their noise: ``(sets, them, columns)``, and their groups."""
        at_zero, arrow = terms.at_zero, self.arrow
        linear = terms.slopes[:, len(terms.rows) :, part] * at_zero.priors[:, 1, :, None]
        design = arrow.placed(_LINEAR, (linear * at_zero.weight[:, None, part]).mT, None)
        index = torch.full_like(terms.rows[0, part], -1)
        for result, place, x, setting, rows, slopes in _channels(terms):
            own = self.layers[name := result.event.layer.name]
            rows, slopes = rows[part].clamp_max(result.rows - 1), slopes[:, part]
            features = own.network.features(x[..., rows, :], setting, {}) * slopes[..., None]
            if result.event.is_split:
                features *= (own.network.column_blocks() == result.part).to(features)
            _, functions, width = own.shape
            groups = result.event.groups and Groups(result.event.groups.index[rows], own.groups)
            features = pad(features, (place * width, (functions - place - 1) * width))
            design += arrow.placed(name, features, groups)
            if groups and name in self.blocked:
                if (slopes.any(0) & (index >= 0) & (index != groups.index)).any():
                    raise unsound(f"unlike the fit's rows, some have two groups in {self.blocked}")
                index = groups.index.where(slopes.any(0), index)
        return design, index.clamp_min(0)


def _channels(terms: Terms) -> Iterator[_Channel]:
    own = zip(terms.rows, terms.slopes.unbind(1), strict=False)
    for result, call in zip(terms.results, terms.at_zero.calls, strict=True):
        architecture = result.event.layer.network.architecture
        ranks = {X: 2} | {name: value.ndim for name, value in architecture.defaults.items()}
        members = torch.arange(result.plates.numel()).view(result.plates).expand(result.batch)
        for member in product(*map(range, result.batch)):
            values = {name: _of_member(call[name], member, rank) for name, rank in ranks.items()}
            x, setting = values.pop(X).double(), architecture.setting(values)
            for output in range(result.outputs):
                place, (rows, slopes) = int(members[member]) * result.outputs + output, next(own)
                yield _Channel(result, place, x, setting, rows, slopes * terms.at_zero.weight)


def _of_member(value: Tensor, member: tuple[int, ...], rank: int) -> Tensor:
    """From ``(sets, *plates, ...)``. If the sets agree it has no axis for them, to share work."""
    sizes = value.shape[1 : value.ndim - rank]
    for index, size in zip(member[len(member) - len(sizes) :], sizes, strict=True):
        value = value[:, index % size]
    return value[0] if value.equal(value[:1].expand_as(value)) else value


def _check_is_linear(layer: Layer, chosen: Chosen | None, samples: Mapping[str, Tensor]) -> None:
    name = repr(layer.name)
    if not layer.is_frozen:
        raise unsound(
            f"the hidden layer of {name} was sampled or learned, and would have to move too",
            'Give it the width "auto" or freeze_hidden=True, or fit all the rows again.',
        )
    if chosen and any("frequencies" in state for state in chosen.states):
        raise unsound(f"{name} has a learned hidden layer, which would have to move too")
    sites = [layer.sites.get(site, ()) for site in layer.network.shapes]
    if not all(len(names) == 1 and names[0] in samples for names in sites):
        raise unsound(f"the output weights of {name} are fixed or reparameterised")
