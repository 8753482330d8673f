"""A model's negative log density as a function of one flat, unconstrained vector."""

from itertools import accumulate, pairwise

import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import biject_to

from ...network.bases import HIDDEN_SITES
from ...network.network import OUTPUT_SITES
from ...program.sites import Run, Site, is_latent, is_likelihood, log_density
from ...program.summary import Program
from ..laplace.intercepts import Intercepts
from ..laplace.linearised import Linearisation
from ..laplace.mode import find_mode

_MOST_WORK_AT_EACH_STEP = 1e9
_MOST_WEIGHTS_AT_EACH_STEP = 600


class Potential:
    """The output weights of frozen layers are whitened by their Laplace approximation.

    That is only a change of variables, so it alters the speed and never the posterior. Its centre
    follows any intercept. Where a lengthscale is sampled, no one whitening serves, and it is made
    anew at every evaluation.
    """

    def __init__(self, program: Program) -> None:
        self.model, self.data, run = program.model, program.data, program.run
        self.templates = {name: _unconstrained(site) for name, site in run.latents.items()}
        values = [site["value"] for site in run.where(is_likelihood).values()]
        tensors = [*self.templates.values(), *filter(torch.is_tensor, values)]
        is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
        self.dtype = torch.float64 if is_double else torch.float32

        self.exchangeable = _exchangeable(run, self.templates)
        used = program.summary.layers
        frozen = [name for name in program.summary.evaluated if used[name].is_frozen]
        self.mode = mode = find_mode(program, frozen)
        self.basis = None
        if mode is not None and not (
            any(used[name].learns_inputs for name in frozen)
            and mode.work <= _MOST_WORK_AT_EACH_STEP
            and mode.weights.size <= _MOST_WEIGHTS_AT_EACH_STEP
        ):
            # In the eigenbasis, a diagonal mass matrix can still correct for another noise level.
            eigenvalues, vectors = torch.linalg.eigh(mode.likelihood.precision)
            self.basis = vectors * (1 + eigenvalues.clamp_min(0)).rsqrt()
            self.intercepts = Intercepts(program, mode, beta=1.0)

    def flatten(self, run: Run) -> Tensor:
        parts = [_unconstrained(run.sites[name]).flatten() for name in self.templates]
        return torch.cat([part.to(self.dtype) for part in parts])

    def __call__(self, vector: Tensor) -> Tensor:
        return self.evaluate(vector)[0]

    def evaluate(self, vector: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """The potential, and the latents' values in the model's own terms."""
        parts = vector.split([template.numel() for template in self.templates.values()])
        pairs = zip(self.templates.items(), parts, strict=True)
        free = {name: part.view_as(template).to(template.dtype) for (name, template), part in pairs}
        weights, log_det = self._unwhiten(free)
        handler = _Score(free | weights)
        with poutine.block(), handler:
            self.data.call(self.model)
        return -(handler.total + log_det).to(self.dtype), handler.values

    def _unwhiten(self, free: dict[str, Tensor]) -> tuple[dict[str, Tensor], Tensor | float]:
        if (mode := self.mode) is None:
            return {}, 0.0
        white = torch.cat([free[name].flatten() for name in mode.weights.sites]).double()
        if self.basis is not None:
            centre = mode.vector + self.intercepts.shift(free)
            return mode.weights.unflatten(centre + self.basis @ white), 0.0
        model = _Constrain(free)(self.model)
        near = Linearisation(model, self.data, mode.weights, {}, mode.vector, mode.function_values)
        posterior = near.quadratic()
        vector = posterior.mean + posterior.deviation(white)
        return mode.weights.unflatten(vector), -posterior.half_log_det()


class _Constrain(Messenger):
    """Constrains each latent at its site, so that its support may depend on the others."""

    def __init__(self, free: dict[str, Tensor]) -> None:
        super().__init__()
        self.free = free

    def _pyro_sample(self, msg: Site) -> None:
        if not is_latent(msg):
            return
        if msg["name"] not in self.free:
            raise ValueError(
                f"The model samples {msg['name']!r} only in some runs. NUTS needs the same latent "
                "sites in every run."
            )
        msg["value"] = biject_to(msg["fn"].support)(self.free[msg["name"]])


class _Score(_Constrain):
    def __init__(self, free: dict[str, Tensor]) -> None:
        super().__init__(free)
        self.values: dict[str, Tensor] = {}
        self.total = torch.zeros((), dtype=torch.float64)

    def _pyro_post_sample(self, msg: Site) -> None:
        if is_latent(msg):
            free, value = self.free[msg["name"]], msg["value"]
            self.values[msg["name"]] = value
            if value is not free:
                jacobian = biject_to(msg["fn"].support).log_abs_det_jacobian(free, value)
                self.total = self.total + jacobian.sum().double()
        if is_latent(msg) or is_likelihood(msg):
            self.total = self.total + log_density(msg).double()


def _exchangeable(run: Run, templates: dict[str, Tensor]) -> list[slice]:
    """The weights of layers whose hidden units can trade places."""
    layers = [a for a in run.layers.used.values() if templates.keys() & a.site_names(HIDDEN_SITES)]
    names = {name for layer in layers for name in layer.site_names(HIDDEN_SITES + OUTPUT_SITES)}
    edges = pairwise(accumulate((template.numel() for template in templates.values()), initial=0))
    return [slice(*ends) for name, ends in zip(templates, edges, strict=True) if name in names]


def _unconstrained(site: Site) -> Tensor:
    return biject_to(site["fn"].support).inv(site["value"]).detach()
