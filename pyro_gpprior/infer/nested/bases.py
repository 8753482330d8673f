"""Bases fixed before NUTS or a stochastic guide starts, since a change would move the density."""

import warnings
from collections.abc import Collection, Mapping
from contextlib import suppress

import torch
from torch import Tensor
from torch.distributions import biject_to
from tqdm.auto import tqdm

from ..._util.pyro_compat import validation
from ..._util.random import seeded
from ...latent.joint import Unsuited
from ...latent.model import LatentModel
from ...network.chosen import Chosen
from ...network.coverage import Coverage
from ...program.sites import Run, is_discrete_latent
from ...program.summary import Program
from .. import budget
from . import starts
from .anchors import Anchors, Demand, copies, most_anchors
from .mode import Mode, new_search, rough_mode
from .weighing import Weighing

_STREAM = 2**21
_TRIALS = 8
# A sampler visits shorter lengthscales than a Gaussian at the mode would.
_WIDENING = 2.0
# With no search to say how precise the rows are, they are taken to be this much over the prior.
_ASSUMED_PRECISION = 300.0
# For a block whose inputs are not known in advance. It is not the default width, by design.
_FROZEN_WIDTH = 384
_MOST_WEIGHTS = 2000
# A few more anchors would only take an error from a fiftieth of an sd to less.
_GROWTH_THAT_MATTERS = 1.25


class TooRough(RuntimeError):
    def __str__(self) -> str:
        return (
            f"NUTS has room for far fewer anchors than {list(self.args[0])} needs, so the draws "
            "would be too smooth. Use run_svi, which has more ways to fit a rough function, or "
            "take a smoother kernel or fewer rows."
        )


def choose_bases(
    program: Program,
    layers: Collection[str],
    work: float,
    repeats: float = 1.0,
    *,
    is_for_a_guide: bool = False,
) -> dict[str, Chosen]:
    """For these wide layers. A Gram matrix of their features may take ``work`` multiplications.

    Each of the program's rows stands for ``repeats``. A guide is trained as asked, on whatever
    there is room for. Otherwise, far too few anchors raise.
    """
    with seeded(0, _STREAM), warnings.catch_warnings(action="ignore"):
        with suppress(Unsuited):
            model = _with_known_inputs(program, layers)
            mode = rough_mode(model)
            most, trials = _most_anchors(model, work), Weighing(mode).trials
            anchors = mode.anchors(most, trials(_TRIALS, _WIDENING), repeats)
            if mode.shapes_inputs and not is_for_a_guide:
                anchors = mode.wider_anchors(anchors, most, lambda share: trials(_TRIALS, share))
            if anchors.lacking and not is_for_a_guide:
                raise TooRough(anchors.lacking)
            return (Anchors(anchors.rows) if is_for_a_guide else anchors).bases()
        return _from_the_prior(program, layers, work)


def larger_bases(
    program: Program, bases: Mapping[str, Chosen], draws: Mapping[str, Tensor], work: float
) -> dict[str, Chosen] | None:
    """With more anchors, if those of ``bases`` fall well short where the ``draws`` have been."""
    if not all("anchors" in state for basis in bases.values() for state in basis.states):
        return None
    anchors = Anchors({k: [state["anchors"] for state in v.states] for k, v in bases.items()})
    with seeded(0, _STREAM), warnings.catch_warnings(action="ignore"), suppress(Unsuited):
        model, sites = _with_known_inputs(program, bases), program.run.sites
        free = [biject_to(sites[k]["fn"].support).inv(draws[k]) for k in model.joint.latents.slices]
        if not free:
            return None
        thetas = torch.cat([one.reshape(len(one), -1).double().cpu() for one in free], 1)
        thetas = torch.cat([thetas, model.joint.start[thetas.shape[1] :].repeat(len(thetas), 1)], 1)
        # From nearly the shortest lengthscales to the middle ones.
        thetas = thetas[thetas[:, starts.lengthscales(model, ())].sum(1).argsort()]
        *others, middle = (thetas[int(share * len(thetas))] for share in (0.02, 0.1, 0.25, 0.5))
        mode = Mode.at(model, new_search(model, middle, tqdm(disable=True)))
        needed = mode.anchors(_most_anchors(model, work), [middle, *others], start=anchors)
        return needed.bases() if needed.count > _GROWTH_THAT_MATTERS * anchors.count else None
    return None


def _with_known_inputs(program: Program, layers: Collection[str]) -> LatentModel:
    if program.run.where(is_discrete_latent):
        raise Unsuited("it has discrete latents")
    model = LatentModel.find(program, wide=layers)
    if not model.joint.layers.keys() >= set(layers):
        raise Unsuited("a layer feeds another")
    return model


def _most_anchors(model: LatentModel, work: float) -> int:
    most = most_anchors(model, work)
    return (
        most
        if model.joint.program.summary.has_marginal
        else min(most, _MOST_WEIGHTS // copies(model))
    )


@torch.no_grad()
def _from_the_prior(program: Program, wide: Collection[str], work: float) -> dict[str, Chosen]:
    runs = [_calls(program.run)]
    for _ in range(_TRIALS):
        with suppress(ValueError, RuntimeError), validation(False):
            runs.append(_calls(Run.of(program.model, program.data)))
    bases = {}
    layers = program.run.layers.used
    for name, layer in layers.items():
        if name not in wide:
            continue
        blocks, first = layer.network.architecture.blocks, runs[0].get(name, [])
        others = [run.get(name, []) for run in runs[1:]]
        pairs = [pair for calls in others for pair in zip(first, calls, strict=False)]
        if program.run.params or not (first and all(a.x.equal(b.x) for a, b in pairs)):
            width = max(_FROZEN_WIDTH // len(blocks), 130)
            if layer.num_groups and (room := budget.weights_of_a_group(layer.num_groups)) < 256:
                width = max(room // len(blocks), 2)
            bases[name] = Chosen([{"width": torch.tensor(width)} for _ in blocks])
            continue
        shares = len(layers) * len(blocks) * (layer.network.output_dim or 1)
        rows = sum(call.x[..., 0].numel() for call in first)
        most, anchors = int(min((work / rows) ** 0.5, _MOST_WEIGHTS) / shares) + 1, Anchors()
        if layer.num_groups:
            most = min(most, budget.weights_of_a_group(layer.num_groups) // shares + 1)
        for calls in filter(None, (first, *others)):
            with suppress(ValueError, RuntimeError):
                anchors = anchors.extended({name: [Demand(c, _precision(c)) for c in calls]}, most)
        bases |= Anchors(anchors.rows).bases()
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
