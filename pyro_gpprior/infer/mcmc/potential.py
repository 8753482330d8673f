"""A model's negative log density as a function of one flat, unconstrained vector."""

from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from pyro.infer.autoguide.initialization import InitMessenger, init_to_median
from torch import Tensor
from torch.distributions import biject_to

from ...network.bases import HIDDEN_SITES
from ...network.network import OUTPUT_SITES
from ...nn.tags import is_weight
from ...program.sites import Run, Site
from ...program.summary import Program
from .centring import Centring, location_and_scale
from .collapse import Collapse, results_of
from .coordinates import Constrain, Flat, Replace, Score, Values
from .whitening import Whitening

_MOST_DENSE = 100


class Potential:
    """In the coordinates that suit a sampler best. None of these choices changes the posterior.

    Output weights are integrated out (:class:`Collapse`) or else whitened (:class:`Whitening`), and
    hierarchical sites are partly centred (:class:`Centring`). The last two depend on a
    ``reference``, a second flat vector.
    """

    def __init__(self, program: Program) -> None:
        self.program, run = program, program.run
        free = _coordinates(run)
        self.hierarchical = _hierarchical(program, free)
        self.collapse = Collapse.find(program, free)
        if self.collapse:
            free = {k: v for k, v in free.items() if k not in self.collapse.weights.sites}
            # The other layers are whitened where these fit the data.
            drawn, _ = self.collapse.draw(self._score(free, {}))
            starts = {name: site["value"] for name, site in run.latents.items()}
            starts |= {name: value.detach() for name, value in drawn.items()}
            program = Program.start(program.model, program.data, starts)

        # The smallest of the model's own sites come first, and share a dense metric.
        own = {name: v.numel() for name, v in free.items() if not is_weight(run.sites[name])}
        self.position = Flat({name: free[name] for name in sorted(own, key=own.__getitem__)} | free)
        sizes = accumulate(sorted(own.values()), initial=0)
        self.num_dense = max(size for size in sizes if size <= _MOST_DENSE)
        self.exchangeable = _exchangeable(run, self.position)

        collapsed = self.collapse.weights.slices.keys() if self.collapse else set()
        self.whitening = Whitening.find(program, collapsed, own)
        results = self._first_results(program) if self.follows else {}
        self.result_keys = list(results)
        self.whitened_keys = [key for key in results if key[0] not in collapsed]
        centrings = {(k, part): 0 * free[k] for k in self.hierarchical for part in Centring._fields}
        self.reference = Flat(results | centrings)

    @property
    def follows(self) -> bool:
        return bool(self.whitening and self.whitening.follows)

    @cached_property
    def first_reference(self) -> Tensor:
        return self.reference.join(self.reference.templates)

    @property
    def recentred(self) -> list[slice]:
        whitened = self.whitening.weights.sites if self.whitening and self.follows else ()
        return [self.position.slices[name] for name in (*self.hierarchical, *whitened)]

    @torch.no_grad()
    def random_position(self, *, is_central: bool = True) -> Tensor:
        """Near the priors' medians, or else anywhere in the priors. Weights are always drawn."""

        def initial_value(site: Site) -> Tensor:
            is_drawn = is_weight(site) or not is_central
            return site["fn"].sample() if is_drawn else init_to_median(site)

        run = Run.of(InitMessenger(initial_value)(self.program.model), self.program.data)
        free = _coordinates(run)
        free |= {name: torch.randn_like(free[name]) for name in self.hierarchical}
        position = self.position.join(free)
        return position + 0.1 * torch.randn_like(position)

    @torch.enable_grad()
    def with_gradient(self, position: Tensor, reference: Tensor) -> list[Tensor]:
        score, log_det, _ = self._evaluate(position := _as_trial(position), reference)
        energy = -(score.total + log_det).cpu()
        if not energy.requires_grad:
            return [energy, torch.zeros_like(position)]
        (slope,) = torch.autograd.grad(energy, position, materialize_grads=True)
        return [energy.detach(), slope.detach()]

    @torch.enable_grad()
    def values(self, names: Sequence[str], position: Tensor, reference: Tensor) -> list[Tensor]:
        """Those latents, with a draw of any that were integrated out."""
        score, *_ = self._evaluate(_as_trial(position), reference)
        is_drawn = not self.position.slices.keys() >= set(names)
        drawn = self.collapse.draw(score)[0] if self.collapse and is_drawn else {}
        return [drawn.get(name, score.sites[name]["value"]).detach() for name in names]

    @torch.enable_grad()
    def landmarks(self, point: Tensor, reference: Tensor) -> list[Tensor]:
        """What a point says of the reference: of the results in it, then of each hierarchical site.

        Its rows are a position, the slope there, and the curvatures of :class:`Centring`.
        """
        position, *slopes = point
        score, _, others = self._evaluate(_as_trial(position), reference)
        found = self.collapse.draw(score)[1] if self.collapse and self.follows else {}
        if self.whitening and self.follows:
            results = [results_of(score)[key] for key in self.whitened_keys]
            found |= zip(self.whitened_keys, self.whitening.moved(results, others, -1), strict=True)
        parts = [self.position.split(row) for row in slopes]
        marks = [found[key] for key in self.result_keys]
        for name, centring in score.centrings.items():
            fn, own = location_and_scale(score.sites[name]), torch.stack([p[name] for p in parts])
            marks.append(centring.measured(fn, score.free[name], own))
        return [mark.detach() for mark in marks]

    def recentre(self, landmarks: Sequence[Tensor]) -> Tensor:
        """One reference from the landmarks of some draws."""
        results, sites = landmarks[: len(self.result_keys)], landmarks[len(self.result_keys) :]
        found = {key: one.mean(0) for key, one in zip(self.result_keys, results, strict=True)}
        for name, one in zip(self.hierarchical, sites, strict=True):
            found |= {(name, k): v for k, v in Centring.fitted(one)._asdict().items()}
        return self.reference.join(found)

    def _evaluate(
        self, position: Tensor, reference: Tensor
    ) -> tuple[Score, Tensor | float, Values]:
        """A finished run, the whitening's log Jacobian, and the latents that it was made for."""
        free, given = self.position.split(position), self.reference.split(reference)
        centrings = {
            k: Centring(*(given[k, p] for p in Centring._fields)) for k in self.hierarchical
        }
        if not (whitening := self.whitening):
            return self._score(free, centrings), 0.0, free
        white = torch.cat([free[name].flatten() for name in whitening.weights.sites]).double()
        # The whitening must not depend on the weights, or its Jacobian would have further terms.
        unused = whitening.weights.unflatten(whitening.mode.vector)
        unused |= self.collapse.free if self.collapse else {}
        others: Values = free
        if centrings:
            others = Score(free | unused, centrings, given).run(self.program).unconstrained
        if not whitening.follows:
            return self._score(free | whitening.fixed(white, others), centrings), 0.0, others
        at = whitening.moved([given[key] for key in self.whitened_keys], others)
        held = Replace({key: given[key] for key in (self.collapse.zeros if self.collapse else ())})
        model = Constrain({**others, **unused})(held(self.program.model))
        weights, log_det = whitening.anew(white, model, at)
        return self._score({**free, **weights}, centrings), log_det, others

    def _score(self, free: Values, centrings: dict[str, Centring]) -> Score:
        if not (collapse := self.collapse):
            return Score(free, centrings).run(self.program)
        with torch.enable_grad():
            free = {**free, **collapse.free}
            return Score(free, centrings, collapse.leaves(), collapse.special).run(self.program)

    @torch.no_grad()
    def _first_results(self, program: Program) -> dict[Any, Tensor]:
        """Of the whitened layers at their mode, and of the collapsed ones at the start."""
        assert self.whitening is not None
        results = results_of(Score(_coordinates(program.run)).run(program))
        whitened = [key for key in results if key[0] in self.whitening.weights.slices]
        held = {key: results[key] for key in (self.collapse.zeros if self.collapse else ())}
        return held | dict(zip(whitened, self.whitening.mode.function_values, strict=True))


@torch.enable_grad()
def _hierarchical(program: Program, free: Values) -> list[str]:
    """The sites whose scale is inferred, and which do not depend on a layer."""
    latents = program.run.latents

    def moved(by: Collection[str], parts: Sequence[str]) -> set[str]:
        leaves = {name: value.clone().requires_grad_(name in by) for name, value in free.items()}
        sites = Score(leaves).run(program).sites
        fns = ((name, location_and_scale(sites[name])) for name in latents.keys() & sites)
        return {k for k, fn in fns if fn and any(getattr(fn, p).requires_grad for p in parts)}

    found = moved(latents, ["scale"])
    found -= moved(program.run.where(is_weight), ["loc", "scale"]) if found else set()
    return [name for name, site in latents.items() if name in found and not is_weight(site)]


def _exchangeable(run: Run, position: Flat) -> list[slice]:
    """The weights of layers whose hidden units can trade places."""
    slices = position.slices
    layers = [
        one for one in run.layers.used.values() if slices.keys() & one.site_names(HIDDEN_SITES)
    ]
    names = {name for layer in layers for name in layer.site_names(HIDDEN_SITES + OUTPUT_SITES)}
    return [part for name, part in slices.items() if name in names]


def _as_trial(position: Tensor) -> Tensor:
    """A layer does not check what has a gradient, as inference may try wild values."""
    return position.detach().requires_grad_()


def _coordinates(run: Run) -> dict[str, Tensor]:
    sites = run.latents.items()
    return {k: biject_to(site["fn"].support).inv(site["value"]).detach() for k, site in sites}
