"""A model's negative log density as a function of one flat, unconstrained vector."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from pyro.infer.autoguide.initialization import InitMessenger, init_to_median
from torch import Tensor

from ...latent.joint import Flat, Values, unconstrained
from ...network.bases import HIDDEN_SITES
from ...network.network import OUTPUT_SITES
from ...nn.tags import is_weight
from ...program.sites import Run, Site
from ...program.start import measured_inputs
from ...program.summary import Program
from .coordinates import Centring, Score, location_and_scale
from .integrated import Collapsed, Integrated, Whitened

# The keys of the whitened latents, and of the mode that they are about. No site has either.
WHITE, MODE = (), 0
Centrings = dict[str, Centring]
# The axes of a metric, which every step multiplies by, have about this many entries.
_METRIC_ENTRIES, _LEAST_RANK = 2**14, 8


class Potential:
    """In the coordinates that suit a sampler best. None of these choices changes the posterior.

    The Gaussian latents are :class:`Collapsed` or :class:`Whitened`. Other hierarchical sites are
    partly centred (:class:`Centring`), which depends on a ``reference``, a second flat vector.
    Its entries ``modes`` choose among those of the whitened latents, if they have several.
    """

    def __init__(self, program: Program) -> None:
        self.program, run, self.integrated = program, program.run, Integrated.find(program)
        free, hidden = _coordinates(run), self.integrated.sites if self.integrated else []
        self.hierarchical = [name for name in _hierarchical(program, free) if name not in hidden]
        templates: dict[Any, Tensor] = {k: v for k, v in free.items() if k not in hidden}
        if isinstance(self.integrated, Whitened):
            templates[WHITE] = torch.zeros(self.integrated.size, dtype=torch.float64)
        self.position = Flat(templates)
        self.exchangeable, size = _exchangeable(run, self.position), self.position.size
        own = size - sum(part.stop - part.start for part in self.exchangeable)
        self.rank = min(own, max(_METRIC_ENTRIES // size, _LEAST_RANK))
        first: dict[Any, Tensor] = {k: 0 * torch.stack([free[k]] * 3) for k in self.hierarchical}
        if isinstance(self.integrated, Whitened) and (count := len(self.integrated.charts)) > 1:
            first[MODE] = torch.eye(count, dtype=torch.float64)[0]
        self.reference = Flat(first)
        self.modes = self.reference.slices.get(MODE, slice(0))
        self.first_reference = self.reference.join(self.reference.templates)
        self.recentred = [self.position.slices[name] for name in self.hierarchical]
        sds = self.integrated.sds if isinstance(self.integrated, Whitened) else {}
        sds = {name: sd for name, sd in sds.items() if name not in self.hierarchical}
        ones = {key: torch.ones_like(one) for key, one in templates.items()}
        self.scales = self.position.join(ones | sds)
        self._measured = measured_inputs(program)
        self.is_on_cpu = all(site["value"].is_cpu for site in run.latents.values())

    @torch.no_grad()
    def random_position(self, *, is_central: bool = True) -> Tensor:
        """Near the priors' medians, or else anywhere in the priors. Weights are always drawn."""
        measured = self._measured if is_central else {}

        def initial_value(site: Site) -> Tensor:
            if site["name"] in measured:
                return measured[site["name"]]
            is_drawn = is_weight(site) or not is_central
            return site["fn"].sample() if is_drawn else init_to_median(site)

        run = Run.of(InitMessenger(initial_value)(self.program.model), self.program.data)
        free, templates = _coordinates(run), self.position.templates
        drawn = (key for key in (*self.hierarchical, WHITE) if key in templates)
        free |= {key: torch.randn_like(templates[key]) for key in drawn}
        for name in measured.keys() & self.hierarchical:
            fn = location_and_scale(site := run.sites[name])
            free[name] = (unconstrained(site) - fn.loc) / fn.scale
        position = self.position.join(free)
        return position + 0.1 * torch.randn_like(position)

    @torch.enable_grad()
    def with_gradient(self, position: Tensor, reference: Tensor) -> list[Tensor]:
        energy = -self._log_density(position := _as_trial(position), reference)
        if not energy.requires_grad:
            return [energy, torch.zeros_like(position)]
        (slope,) = torch.autograd.grad(energy, position, materialize_grads=True)
        return [energy.detach(), slope.detach()]

    @torch.enable_grad()
    def values(self, names: Sequence[str], position: Tensor, reference: Tensor) -> list[Tensor]:
        """Those latents, with a draw of any that were integrated out."""
        free, centrings = self._split(_as_trial(position), reference)
        is_given = free.keys() >= set(names)
        score = (self._others if is_given else self._whole)(free, centrings)
        return [score.sites[name]["value"].detach() for name in names]

    @torch.enable_grad()
    def measurements(self, point: Tensor, reference: Tensor) -> list[Tensor]:
        """What a point says of each hierarchical site's :class:`Centring`.

        Its rows are a position, the gradient there, and the two curvatures.
        """
        position, *slopes = point
        score = self._others(*self._split(_as_trial(position), reference))
        parts, found = [self.position.split(row) for row in slopes], []
        for name, centring in score.centrings.items():
            fn, own = location_and_scale(score.sites[name]), torch.stack([p[name] for p in parts])
            found.append(centring.measured(fn, score.free[name], own).detach())
        return found

    def recentre(self, measurements: Sequence[Tensor]) -> Tensor:
        """One reference from those of some draws."""
        fitted = (torch.stack(Centring.fitted(one)) for one in measurements)
        found = dict(zip(self.hierarchical, fitted, strict=True))
        return self.reference.join(self.reference.templates | found)

    def _split(self, position: Tensor, reference: Tensor) -> tuple[Values, Centrings]:
        given = self.reference.split(reference)
        centrings = {name: Centring(*given.pop(name)) for name in self.hierarchical}
        return self.position.split(position) | given, centrings

    def _log_density(self, position: Tensor, reference: Tensor) -> Tensor:
        free, centrings = self._split(position, reference)
        if isinstance(integrated := self.integrated, Collapsed):
            score = self._others(free, centrings)
            likelihood = integrated.log_likelihood(integrated.point(score.unconstrained))
            return score.total(without=integrated.sites) + likelihood.cpu()
        return self._whole(free, centrings, is_observed=True).total()

    def _whole(self, free: Values, centrings: Centrings, *, is_observed: bool = False) -> Score:
        """A run with every latent."""
        if (integrated := self.integrated) is None:
            return Score(free, centrings, is_observed=is_observed).run(self.program)
        others = self._others(free, centrings).unconstrained if centrings else free
        weights, log_jacobian = integrated.weights(others, free.get(WHITE), free.get(MODE))
        by_site, white = integrated.given(weights)
        score = Score({**free, **by_site}, centrings, white, (), is_observed).run(self.program)
        score.terms[WHITE] = log_jacobian
        return score

    def _others(self, free: Values, centrings: Centrings) -> Score:
        """A run for the latents that are not Gaussian, which do not depend on those that are."""
        if self.integrated is None:
            return self._whole(free, centrings)
        (by_site, white), layers = self.integrated.given(), self.integrated.model.joint.layers
        return Score({**free, **by_site}, centrings, white, layers, False).run(self.program)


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
    layers = [v for v in run.layers.used.values() if slices.keys() & v.site_names(HIDDEN_SITES)]
    names = {name for layer in layers for name in layer.site_names(HIDDEN_SITES + OUTPUT_SITES)}
    return [part for name, part in slices.items() if name in names]


def _as_trial(position: Tensor) -> Tensor:
    """A layer does not check what has a gradient, as inference may try wild values."""
    return position.detach().requires_grad_()


def _coordinates(run: Run) -> dict[Any, Tensor]:
    return {name: unconstrained(site) for name, site in run.latents.items()}
