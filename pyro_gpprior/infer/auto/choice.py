"""Bases fixed before NUTS or a stochastic guide starts, since a change would move the density."""

import warnings
from collections.abc import Mapping
from contextlib import suppress

import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import biject_to
from tqdm.auto import tqdm

from ..._util.pyro_compat import validation
from ..._util.random import seeded
from ...network.chosen import Chosen
from ...network.coverage import Coverage
from ...nn.tags import Role
from ...program.hierarchy import hierarchical_scales
from ...program.parameters import leaf_of, restored
from ...program.sites import Run
from ...program.summary import Program
from .anchoring import Anchors, Call, most_weights_of_a_group
from .evidence import Likelihood
from .mixture import proposals
from .optimise import Search
from .pilot import MOST_VALUES, Pilot, columns_of

_STREAM = 2**21
_TRIALS = 8
# A sampler visits shorter lengthscales than a Gaussian at the mode would.
_WIDENING = 2.0
# With no pilot to say how precise the rows are, they are taken to be this much more than the prior.
_ASSUMED_PRECISION = 300.0
# For a block whose inputs are not known in advance. It is not the default width, by design.
_FROZEN_WIDTH = 384
_MOST_WEIGHTS = 2000
# A few more anchors would only take an error from a fiftieth of an sd to less.
_GROWTH_THAT_MATTERS = 1.25


def choose_bases(program: Program, work: float, repeats: float = 1.0) -> dict[str, Chosen]:
    """A Gram matrix of the features may take ``work`` multiplications.

    Each of the program's rows stands for ``repeats``.
    """
    leaves = [leaf_of(site) for site in program.run.params.values()]
    with seeded(0, _STREAM), restored(leaves), warnings.catch_warnings(action="ignore"):
        likelihood = Likelihood.of(_without_funnels(program), 1.0)
        if likelihood is not None and len(likelihood.density.start) <= MOST_VALUES:
            pilot = Pilot.start(likelihood, tqdm(disable=True))
            pilot.climb(is_rough=True)
            most = _most_anchors(pilot, program, work)
            return pilot.anchors(most, proposals(pilot, _TRIALS, _WIDENING)[0], repeats).bases()
        return _from_the_prior(program, work)


def larger_bases(
    program: Program, bases: Mapping[str, Chosen], draws: Mapping[str, Tensor], work: float
) -> dict[str, Chosen] | None:
    """With more anchors, if those of ``bases`` fall well short where the ``draws`` have been."""
    if not all("anchors" in state for basis in bases.values() for state in basis.states):
        return None
    anchors = Anchors({k: [state["anchors"] for state in v.states] for k, v in bases.items()})
    with seeded(0, _STREAM), warnings.catch_warnings(action="ignore"):
        if (likelihood := Likelihood.of(program, 1.0)) is None or not likelihood.density.latents:
            return None
        density, sites = likelihood.density, program.run.sites
        free = [biject_to(sites[k]["fn"].support).inv(draws[k]) for k in density.latents]
        thetas = torch.cat([one.reshape(len(one), -1).double().cpu() for one in free], 1)
        thetas = torch.cat([thetas, density.start[density.num_latents :].repeat(len(thetas), 1)], 1)
        # From nearly the shortest lengthscales to the middle ones.
        thetas = thetas[thetas[:, columns_of(density, Role.INPUT_SCALE)].sum(1).argsort()]
        *others, middle = (thetas[int(share * len(thetas))] for share in (0.02, 0.1, 0.25, 0.5))
        try:
            pilot = Pilot.at(likelihood, Search(middle, tqdm(disable=True)))
        except (FloatingPointError, ValueError, torch.linalg.LinAlgError):
            return None
        most = _most_anchors(pilot, program, work)
        needed = pilot.anchors(most, [middle, *others], start=anchors)
    return needed.bases() if needed.count > _GROWTH_THAT_MATTERS * anchors.count else None


def _most_anchors(pilot: Pilot, program: Program, work: float) -> int:
    most, layers = pilot.most_anchors(work), pilot.likelihood.density.layers
    if program.summary.has_marginal:
        return most
    return min(most, _MOST_WEIGHTS // sum(map(pilot.copies, layers)))


def _without_funnels(program: Program) -> Program:
    """A hierarchical scale has its mode at zero, far from the posterior, so it is held."""
    starts = {name: site["value"] for name, site in program.run.latents.items()}
    if not (held := {name: starts[name] for name in hierarchical_scales(program)}):
        return program
    return Program.start(
        poutine.block(poutine.condition(program.model, held), hide=list(held)), program.data, starts
    )


@torch.no_grad()
def _from_the_prior(program: Program, work: float) -> dict[str, Chosen]:
    runs = [_calls(program.run)]
    for _ in range(_TRIALS):
        with suppress(ValueError, RuntimeError), validation(False):
            runs.append(_calls(Run.of(program.model, program.data)))
    bases = {}
    layers = program.run.layers.used
    for name, layer in layers.items():
        if not layer.is_auto:
            continue
        blocks, first = layer.network.architecture.blocks, runs[0].get(name, [])
        others = [run.get(name, []) for run in runs[1:]]
        pairs = [pair for calls in others for pair in zip(first, calls, strict=False)]
        is_known = first and not program.run.params and not program.summary.is_subsampled
        if not (is_known and all(a.x.equal(b.x) for a, b in pairs)):
            width = max(_FROZEN_WIDTH // len(blocks), 130)
            if layer.num_groups and (room := most_weights_of_a_group(layer.num_groups)) < 256:
                width = max(room // len(blocks), 2)
            bases[name] = Chosen([{"width": torch.tensor(width)} for _ in blocks])
            continue
        copies = len(layers) * len(blocks) * (layer.network.output_dim or 1)
        rows = sum(call.x[..., 0].numel() for call in first)
        most, anchors = int(min((work / rows) ** 0.5, _MOST_WEIGHTS) / copies) + 1, Anchors()
        if layer.num_groups:
            most = min(most, most_weights_of_a_group(layer.num_groups) // copies + 1)
        for calls in filter(None, (first, *others)):
            with suppress(ValueError, RuntimeError):
                anchors = anchors.extended({name: [Call(c, _precision(c)) for c in calls]}, most)
        bases |= anchors.bases()
    return bases


def _calls(run: Run) -> dict[str, list[Coverage]]:
    calls: dict[str, list[Coverage]] = {}
    for events in (run.layers.evaluated, run.layers.marginalised):
        for event in events:
            calls.setdefault(event.layer.name, []).append(event.coverage)
    return calls


def _precision(call: Coverage) -> torch.Tensor:
    point = call.x[..., :1, :].double()
    variance = call.architecture.covariance(point, point, call.architecture.setting(call.values))
    return (_ASSUMED_PRECISION / variance.max().clamp_min(1e-12)).expand(call.x.shape[-2])
