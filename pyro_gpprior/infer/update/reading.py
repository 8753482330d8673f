"""What an update needs of a model, and the reason where a model lacks it."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import pyro.distributions as dist
import torch
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch.distributions import Independent, Normal
from torch.utils._pytree import tree_leaves

from ...latent.joint import Joint, gaussian_sites, linear_layers
from ...latent.model import LatentModel
from ...latent.split import Split
from ...latent.structure import Structure
from ...nn.events import Layer, ZeroResults
from ...program.sites import Run, Site, is_likelihood, is_observation, is_subsampled
from .fitted import Fitted, reads_one_input

_NOT_LINEAR = "the mean is not linear in the layers' values, one row at a time"


def unsound(cause: str, remedy: str = "Fit all the rows again.") -> ValueError:
    return ValueError(f"update cannot take these rows: {cause}. {remedy}")


def observations(run: Run) -> dict[str, Sequence[Tensor]]:
    """Each observed site's mean, value and one over its noise, in float64 and in one shape."""
    found = {}
    for name, site in run.where(is_observation).items():
        *wrappers, fn = _unwrapped(site)
        if type(fn) not in (Normal, dist.Normal, dist.NanMaskedNormal):
            family = type(fn).__name__
            raise unsound(f"it needs independent Gaussian noise, and the site {name!r} is {family}")
        if is_subsampled(site):
            raise unsound("the model subsamples its own rows", "Write pyro.plate(name, len(x)).")
        value = torch.as_tensor(site["value"]).to(fn.loc.device)
        share = torch.as_tensor(site["scale"]) * (True if site["mask"] is None else site["mask"])
        if any(isinstance(one, dist.MaskedDistribution) for one in wrappers):
            share = share * (site["fn"].log_prob(value) != 0)  # Its mask is private.
        share = share.to(value.device)[(..., *[None] * site["fn"].event_dim)] * ~value.isnan()
        parts = fn.loc, value.nan_to_num(), share.double().sqrt() / fn.scale
        found[name] = torch.broadcast_tensors(*(part.double() for part in parts))
    return found


def conjugate_model(
    first: Fitted, new: Fitted, beta: float, effects: Sequence[str] | None
) -> LatentModel:
    """On the ``new`` rows, with those ``effects``, by default of all, that the mean is linear in.

    ``first`` has the fit's own rows, and so all of its latents.
    """
    run, layers = first.program.run, _linear_layers(first)
    if effects is None:
        effects = [name for name in gaussian_sites(run) if run.sites[name]["mask"] is None]
    structure = Structure.of(Joint(first.program, layers, (), effects), new.data)
    if cause := _fault(structure, layers, new):
        before, after = map(observations, (new.example, _at_zero(new)))
        is_in_noise = any(not before[name][2].equal(after[name][2]) for name in before)
        raise unsound("the noise depends on a layer" if is_in_noise else cause)
    chosen = list(layers)
    for name in effects:
        chosen += [] if _fault(structure, [*chosen, name], new) else [name]
    return checked(LatentModel(structure.with_effects(chosen[len(layers) :]), beta))


def checked(model: LatentModel) -> LatentModel:
    """Raises unless each row is Gaussian about one input of each layer."""
    is_plain = model.is_conjugate and model.shape[1] == 1
    if not (is_plain and all(reads_one_input(model, s) for s in range(len(model.calls)))):
        raise unsound(_NOT_LINEAR)
    return model


def _fault(structure: Structure, names: Collection[str], new: Fitted) -> str | None:
    """Why these layers and effects are not Gaussian given the other latents, if they are not."""
    pairs = zip(structure.sources, structure.names, strict=True)
    sources = [value for value, name in pairs if name in names]
    split = Split.of(structure.graph, sources, structure.log_likelihoods)
    sites = zip(structure.log_likelihoods, new.example.where(is_likelihood).values(), strict=True)
    priors = [structure.log_prior, *(value for value, site in sites if not is_observation(site))]
    if set(names) <= structure.joint.layers.keys():
        priors += structure.values.values()
    if split.moves(tree_leaves(structure.inputs)):
        return "a layer's inputs or hyperparameters depend on another layer"
    if split.moves(priors):
        return "a factor, or a latent's prior, depends on a layer"
    is_linear = split.is_conjugate and not split.moves([one.holds for one in structure.guards])
    return None if is_linear else _NOT_LINEAR


def _at_zero(rows: Fitted) -> Run:
    return rows.replay.run(rows.data, 0, layers=ZeroResults())


def _linear_layers(first: Fitted) -> dict[str, Layer]:
    layers, bases = linear_layers(first.program.run), first.replay.bases
    for name, layer in first.example.layers.used.items():
        if not layer.is_frozen:
            raise unsound(
                f"the hidden layer of {name!r} was sampled or learned, and would have to move too",
                'Give it the width "auto" or freeze_hidden=True, or fit all the rows again.',
            )
        if name in bases and any("frequencies" in state for state in bases[name].states):
            raise unsound(f"{name!r} has a learned hidden layer, which would have to move too")
        if name not in layers:
            raise unsound(f"the output weights of {name!r} are fixed or reparameterised")
    return layers


def _unwrapped(site: Site) -> Iterator[Any]:
    yield (fn := site["fn"])
    while isinstance(fn, Independent | ExpandedDistribution | dist.MaskedDistribution):
        yield (fn := fn.base_dist)
