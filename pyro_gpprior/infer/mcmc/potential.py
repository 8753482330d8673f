"""A model's negative log density as a function of one flat, unconstrained vector."""

from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from pyro.infer.autoguide.initialization import InitMessenger, init_to_median
from torch import Tensor

from ...latent.joint import Flat, Values, unconstrained
from ...network.bases import HIDDEN_SITES
from ...network.network import OUTPUT_SITES
from ...nn.tags import is_weight
from ...program.sites import Run, Site
from ...program.summary import Program
from .centring import Centring, location_and_scale
from .coordinates import Score
from .integrated import Collapsed, Integrated, Whitened

# The key of the whitened latents in a position. No site has it.
WHITE = ()
_MOST_DENSE = 100


class Potential:
    """In the coordinates that suit a sampler best. None of these choices changes the posterior.

    The Gaussian latents are :class:`Collapsed` or :class:`Whitened`. Other hierarchical sites are
    partly centred (:class:`Centring`), which depends on a ``reference``, a second flat vector.
    """

    def __init__(self, program: Program) -> None:
        self.program, run, self.integrated = program, program.run, Integrated.find(program)
        free, hidden = _coordinates(run), self.integrated.sites if self.integrated else []
        self.hierarchical = [name for name in _hierarchical(program, free) if name not in hidden]
        free = {name: value for name, value in free.items() if name not in hidden}
        # The smallest of the model's own sites come first, and share a dense metric.
        own = {name: v.numel() for name, v in free.items() if not is_weight(run.sites[name])}
        templates: dict[Any, Tensor] = {k: free[k] for k in sorted(own, key=own.__getitem__)} | free
        if isinstance(self.integrated, Whitened):
            templates[WHITE] = torch.zeros(self.integrated.size, dtype=torch.float64)
        self.position = Flat(templates)
        sizes = accumulate(sorted(own.values()), initial=0)
        self.num_dense = max(size for size in sizes if size <= _MOST_DENSE)
        self.exchangeable = _exchangeable(run, self.position)
        parts = ((name, part) for name in self.hierarchical for part in Centring._fields)
        self.reference = Flat({key: 0 * free[key[0]] for key in parts})

    @cached_property
    def first_reference(self) -> Tensor:
        return self.reference.join(self.reference.templates)

    @property
    def recentred(self) -> list[slice]:
        return [self.position.slices[name] for name in self.hierarchical]

    @property
    def is_on_cpu(self) -> bool:
        return all(site["value"].is_cpu for site in self.program.run.latents.values())

    @torch.no_grad()
    def random_position(self, *, is_central: bool = True) -> Tensor:
        """Near the priors' medians, or else anywhere in the priors. Weights are always drawn."""

        def initial_value(site: Site) -> Tensor:
            is_drawn = is_weight(site) or not is_central
            return site["fn"].sample() if is_drawn else init_to_median(site)

        run = Run.of(InitMessenger(initial_value)(self.program.model), self.program.data)
        free, templates = _coordinates(run), self.position.templates
        free |= {
            k: torch.randn_like(templates[k]) for k in (*self.hierarchical, WHITE) if k in templates
        }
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
        if isinstance(integrated := self.integrated, Collapsed) and not free.keys() >= set(names):
            weights = integrated.draw(integrated.point(self._others(free, centrings).unconstrained))
            score = self._score(free, centrings, weights, is_observed=False)
        elif isinstance(integrated, Whitened):
            score = self._whitened(integrated, free, centrings)[0]
        else:
            score = self._others(free, centrings)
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
        pairs = zip(self.hierarchical, map(Centring.fitted, measurements), strict=True)
        return self.reference.join(
            {(k, p): v for k, one in pairs for p, v in one._asdict().items()}
        )

    def _split(self, position: Tensor, reference: Tensor) -> tuple[Values, dict[str, Centring]]:
        given = self.reference.split(reference)
        centrings = {
            k: Centring(*(given[k, p] for p in Centring._fields)) for k in self.hierarchical
        }
        return self.position.split(position), centrings

    def _log_density(self, position: Tensor, reference: Tensor) -> Tensor:
        free, centrings = self._split(position, reference)
        if isinstance(integrated := self.integrated, Collapsed):
            score = self._others(free, centrings)
            likelihood = integrated.log_likelihood(integrated.point(score.unconstrained))
            return score.total(without=integrated.sites) + likelihood.cpu()
        if integrated is None:
            return Score(free, centrings).run(self.program).total()
        score, log_jacobian = self._whitened(integrated, free, centrings)
        return score.total() + torch.as_tensor(log_jacobian).cpu()

    def _whitened(
        self, whitened: Whitened, free: Values, centrings: dict[str, Centring]
    ) -> tuple[Score, Tensor | float]:
        others = self._others(free, centrings).unconstrained if centrings else free
        weights, log_jacobian = whitened.weights(others, free[WHITE])
        return self._score(free, centrings, weights), log_jacobian

    def _others(self, free: Values, centrings: dict[str, Centring]) -> Score:
        """A run for the latents that are not Gaussian, which do not depend on those that are."""
        if self.integrated is None:
            return Score(free, centrings, is_observed=False).run(self.program)
        return self._score(free, centrings, None, self.integrated.model.joint.layers, False)

    def _score(
        self,
        free: Values,
        centrings: dict[str, Centring],
        weights: Tensor | None,
        skipped: Collection[str] = (),
        is_observed: bool = True,
    ) -> Score:
        assert self.integrated is not None
        by_site, white = self.integrated.given(weights)
        return Score({**free, **by_site}, centrings, white, skipped, is_observed).run(self.program)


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


def _coordinates(run: Run) -> dict[Any, Tensor]:
    return {name: unconstrained(site) for name, site in run.latents.items()}
