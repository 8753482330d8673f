"""A model's negative log density as a function of one flat, unconstrained vector."""

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate

import torch
from pyro.infer.autoguide.initialization import InitMessenger, init_to_median
from torch import Tensor
from torch.distributions import biject_to

from ...network.bases import HIDDEN_SITES
from ...network.network import OUTPUT_SITES
from ...nn.tags import is_weight
from ...program.sites import Run, Site, is_unconstrained
from ...program.summary import Program
from ..laplace.mode import find_mode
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
        self.program, self.model, self.data, run = program, program.model, program.data, program.run
        free = {name: _unconstrained(site) for name, site in run.latents.items()}
        self.hierarchical = self._hierarchical(free, run)
        collapse = Collapse.find(program, free) if run.layers.evaluated else None
        if collapse and collapse.weights.size == program.summary.num_latents:
            collapse = None  # It would leave nothing to sample, and whitening is exact then.
        self.collapse = collapse
        if collapse:
            free = {name: one for name, one in free.items() if name not in collapse.weights.sites}
            starts = {name: site["value"] for name, site in run.latents.items()}
            starts |= collapse.draw(self._score(free, {}))[0]
            program = Program.start(
                self.model, self.data, {k: v.detach() for k, v in starts.items()}
            )
        # The smallest of the model's own sites come first, and share a dense metric.
        own = sorted(
            (k for k in free if not is_weight(run.sites[k])), key=lambda k: free[k].numel()
        )
        sizes = accumulate((free[name].numel() for name in own), initial=0)
        self.num_dense = max(size for size in sizes if size <= _MOST_DENSE)
        self.position = Flat({name: free[name] for name in own} | free)

        layers, gone = program.summary.layers, collapse.weights.slices if collapse else {}
        frozen = [k for k in program.summary.evaluated if layers[k].is_frozen and k not in gone]
        mode = find_mode(program, frozen)
        effects = [k for k in own if free[k].numel() > 1 and is_unconstrained(run.sites[k])]
        self.whitening = mode and Whitening(
            program, mode, len(free) > len(mode.weights.sites), effects
        )
        reference = {(k, part): 0 * free[k] for k in self.hierarchical for part in Centring._fields}
        self.result_keys = []
        if mode and self.follows:
            with torch.no_grad():
                starts = {name: _unconstrained(site) for name, site in program.run.latents.items()}
                results = results_of(Score(starts).run(self.program))
            self.result_keys = [key for key in results if key[0] in mode.weights.slices]
            reference |= {key: one for key, one in results.items() if key[0] in gone}
            reference |= zip(self.result_keys, mode.function_values, strict=True)
        self.reference = Flat(reference)
        self.held_keys = [key for key in reference if key[1] not in Centring._fields]
        self.exchangeable = _exchangeable(run, self.position)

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
            return (
                init_to_median(site) if is_central and not is_weight(site) else site["fn"].sample()
            )

        run = Run.of(InitMessenger(initial_value)(self.model), self.data)
        free = {name: _unconstrained(run.sites[name]) for name in self.position.templates}
        position = self.position.join(
            free | {k: torch.randn_like(free[k]) for k in self.hierarchical}
        )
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
            results = [results_of(score)[key] for key in self.result_keys]
            found |= zip(self.result_keys, self.whitening.moved(results, others, -1), strict=True)
        parts, marks = (
            [self.position.split(row) for row in slopes],
            [found[k] for k in self.held_keys],
        )
        for name, centring in score.centrings.items():
            fn, own = location_and_scale(score.sites[name]), torch.stack([p[name] for p in parts])
            marks.append(centring.measured(fn, score.free[name], own))
        return [mark.detach() for mark in marks]

    def recentre(self, landmarks: Sequence[Tensor]) -> Tensor:
        """One reference from the landmarks of some draws."""
        results, sites = landmarks[: len(self.held_keys)], landmarks[len(self.held_keys) :]
        found = {key: one.mean(0) for key, one in zip(self.held_keys, results, strict=True)}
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
        at = whitening.moved([given[key] for key in self.result_keys], others)
        held = Replace({key: given[key] for key in (self.collapse.zeros if self.collapse else ())})
        model = Constrain({**others, **unused})(held(self.model))
        weights, log_det = whitening.anew(white, model, at)
        return self._score({**free, **weights}, centrings), log_det, others

    def _score(self, free: Values, centrings: dict[str, Centring]) -> Score:
        if not (collapse := self.collapse):
            return Score(free, centrings).run(self.program)
        with torch.enable_grad():
            free = {**free, **collapse.free}
            return Score(free, centrings, collapse.leaves(), collapse.special).run(self.program)

    @torch.enable_grad()
    def _hierarchical(self, free: Values, run: Run) -> list[str]:
        """The sites whose scale is inferred, and which do not depend on a layer."""

        def moved_by(test: Callable[[Site], bool], parts: Sequence[str]) -> set[str]:
            leaves = {k: v.clone().requires_grad_(test(run.sites[k])) for k, v in free.items()}
            sites = Score(leaves).run(self.program).sites
            fns = {name: location_and_scale(sites[name]) for name in candidates}
            return {
                k
                for k, fn in fns.items()
                if fn and any(getattr(fn, p).requires_grad for p in parts)
            }

        candidates = [
            k for k, s in run.latents.items() if location_and_scale(s) and not is_weight(s)
        ]
        found = moved_by(lambda _: True, ["scale"]) if candidates else set()
        found -= moved_by(is_weight, ["loc", "scale"]) if found else set()
        return [name for name in candidates if name in found]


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


def _unconstrained(site: Site) -> Tensor:
    return biject_to(site["fn"].support).inv(site["value"]).detach()
