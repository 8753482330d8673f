"""A finished fit as a latent Gaussian model: each of its draws as a theta and a vector of weights.

Here theta holds the latents' own values and not unconstrained ones, since a draw's are known
and a support may depend on another latent.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from ..._util.pyro_compat import is_deterministic
from ...latent.model import LatentModel
from ...latent.terms import Terms
from ...network.chosen import ChosenBasis
from ...network.network import Network
from ...nn.auto import WithBases
from ...nn.events import Layer, LayerEvaluated, ZeroResults
from ...nn.tags import is_weight
from ...program.arguments import Arguments
from ...program.parameters import ReplayParams
from ...program.replay import Replay, Values
from ...program.sites import Run, Site, is_latent, is_unconstrained
from ...program.summary import Program


@dataclass(frozen=True)
class Fitted:
    """A fit's model on one batch of rows. Use it with validation off, and without gradients."""

    replay: Replay
    data: Arguments

    @cached_property
    def example(self) -> Run:
        """At the first draw, with every layer's result at one."""
        return self.replay.run(self.data, 0, layers=_Ones())

    @cached_property
    def program(self) -> Program:
        """For the engine to trace. Its parameters are constants."""
        replay, sites = self.replay, self.example.where(lambda site: site["type"] == "sample")
        handler = _AtDraw({name: value[0] for name, value in replay.samples.items()})
        model = WithBases(replay.model, replay.bases) if replay.bases else replay.model
        run = Run({k: handler.read(dict(site)) for k, site in sites.items()}, self.example.layers)
        return Program(ReplayParams(replay.params)(handler(model)), self.data, run)

    @property
    def networks(self) -> dict[str, Network]:
        """The chosen bases as they were in the fit, without their prior networks."""
        used, bases = self.example.layers.used, self.replay.bases
        owns = {name: used[name].network for name in bases if name in used}
        return {
            name: replace(bases[name], is_complete=False).network(own.architecture, own.output_dim)
            for name, own in owns.items()
        }


def thetas_of(names: Iterable[str], samples: Mapping[str, Tensor], count: int) -> Tensor:
    """``(count, theta)``, for a joint density's latents."""
    parts = (samples[name].reshape(count, -1).double().cpu() for name in names)
    return torch.cat([torch.empty(count, 0, dtype=torch.float64, device="cpu"), *parts], 1)


def fitted_weights(terms: Terms, samples: Mapping[str, Tensor]) -> Iterator[tuple[Tensor, Tensor]]:
    """For each site of output weights, their places among ``terms``, and their draws.

    A block that has gained anchors since has its old ones first.
    """
    joint = terms.model.joint
    everywhere = torch.arange(terms.size, device=terms.model.structure.device)
    for name, by_site in terms.by_layer(everywhere).items():
        layer, network = joint.layers[name], terms.networks[name]
        for attribute, places in by_site.items():
            value = samples[layer.sites[attribute][-1]]
            if attribute == "output_weight" and network:
                axis, kept = _axis(layer), _pieces(layer, value)[::2]
                pairs = zip(places.split(list(network.widths), axis), kept, strict=True)
                places = torch.cat([a.narrow(axis, 0, b.shape[axis]) for a, b in pairs], axis)
                value = torch.cat(kept, axis)
            yield places.flatten(), value.flatten(1)


def weight_sites(terms: Terms, vectors: Tensor, samples: Mapping[str, Tensor]) -> Values:
    """With the prior networks, which keep their draws unless their widths have changed."""
    values = terms.weight_sites(vectors)
    for name, layer in terms.model.joint.layers.items():
        network, site, pieces = terms.networks[name], layer.sites["output_weight"][-1], []
        if network and isinstance(network.basis, ChosenBasis) and not layer.num_groups:
            fitted = values[site].split(list(network.widths), axis := _axis(layer))
            priors = _pieces(layer, samples[site])[1::2]
            for part, own, prior in zip(network.basis.parts, fitted, priors, strict=True):
                shape = list(prior.shape)
                is_kept, shape[axis] = shape[axis] == part.prior_width, part.prior_width
                pieces += [own, prior if is_kept else prior.new_empty(shape).normal_()]
            values[site] = torch.cat(pieces, axis)
    return values


def inputs_read(model: LatentModel, source: int) -> Tensor:
    """The rows of a call's inputs that each predictor reads, ``(rows, reads)``, or -1 for none."""
    index = model.reads[source].index.flatten(1) // model.calls[source].size
    return index.expand(model.shape[0], -1)


def reads_one_input(model: LatentModel, source: int) -> bool:
    rows = inputs_read(model, source)
    return bool(((rows == rows.amax(1, True)) | (rows < 0)).all())


def _axis(layer: Layer) -> int:
    """That of the features, in its output weights."""
    return -len(layer.network.shapes["output_weight"])


def _pieces(layer: Layer, weight: Tensor) -> tuple[Tensor, ...]:
    """Each block's fitted weights and then its prior network's, which groups do not store."""
    pairs = zip(layer.network.basis.fitted, layer.network.widths, strict=True)
    sizes = [n for own, width in pairs for n in (own, 0 if layer.num_groups else width - own)]
    return weight.split(sizes, _axis(layer))


class _Ones(ZeroResults):
    @staticmethod
    def zeros(event: LayerEvaluated) -> list[Tensor]:
        return [part + 1 for part in ZeroResults.zeros(event)]


class _Real(dist.MaskedDistribution):
    """The same density, with no change of variables."""

    support = dist.constraints.real


class _AtDraw(Messenger):
    def __init__(self, values: Values) -> None:
        super().__init__()
        self.values = values

    def read(self, site: Site) -> Site:
        """Gives a site its value, and the form that the engine should see."""
        if (value := self.values.get(site["name"])) is None:
            return site
        site["value"] = value
        if not value.numel():  # It only says that a hidden layer is frozen.
            site.update(is_observed=True, fn=dist.Delta(value, event_dim=value.ndim).mask(False))
            site["infer"] = site["infer"] | {"_deterministic": True}
        elif is_weight(site) and is_deterministic(site):  # A marginal's output weights.
            standard = dist.Normal(value.new_zeros(()), 1.0).expand(site["fn"].batch_shape)
            site.update(is_observed=False, fn=standard)
        elif is_latent(site) and not is_unconstrained(site):
            site["fn"] = _Real(site["fn"], True)
        return site

    def _pyro_sample(self, msg: Site) -> None:
        self.read(msg)

    def _pyro_gpprior_seed(self, msg: Site) -> None:
        msg["value"] = self.values.get(*msg["args"])
