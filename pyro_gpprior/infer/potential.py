"""A model's negative log density as a function of one flat, unconstrained vector."""

import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import biject_to

from .arguments import Arguments, Model
from .sites import Run, Site, is_latent, is_likelihood, log_density


class Potential:
    def __init__(self, model: Model, data: Arguments, run: Run) -> None:
        self.model, self.data = model, data
        self.templates = {name: _unconstrained(site) for name, site in run.latents.items()}
        values = [site["value"] for site in run.where(is_likelihood).values()]
        tensors = [*self.templates.values(), *filter(torch.is_tensor, values)]
        is_double = any(tensor.dtype == torch.float64 for tensor in tensors)
        self.dtype = torch.float64 if is_double else torch.float32

    def flatten(self, run: Run) -> Tensor:
        parts = [_unconstrained(run.sites[name]).flatten() for name in self.templates]
        return torch.cat([part.to(self.dtype) for part in parts])

    def __call__(self, vector: Tensor) -> Tensor:
        return -self._run(vector).total.to(self.dtype)

    def constrain(self, vector: Tensor) -> dict[str, Tensor]:
        return self._run(vector, score=False).values

    def _run(self, vector: Tensor, score: bool = True) -> "_Score":
        parts = vector.split([template.numel() for template in self.templates.values()])
        pairs = zip(self.templates.items(), parts, strict=True)
        handler = _Score({name: part.view_as(t).to(t.dtype) for (name, t), part in pairs}, score)
        with poutine.block(), handler:
            self.data.call(self.model)
        return handler


class _Score(Messenger):
    """Constrains each latent at its site, so that its support may depend on the others."""

    def __init__(self, unconstrained: dict[str, Tensor], score: bool) -> None:
        super().__init__()
        self.unconstrained, self.score = unconstrained, score
        self.values: dict[str, Tensor] = {}
        self.total = torch.zeros((), dtype=torch.float64)

    def _pyro_sample(self, msg: Site) -> None:
        if not is_latent(msg):
            return
        name = msg["name"]
        if name not in self.unconstrained:
            raise ValueError(
                f"The model samples {name!r} only in some runs. NUTS needs the same latent sites "
                "in every run."
            )
        free, transform = self.unconstrained[name], biject_to(msg["fn"].support)
        self.values[name] = msg["value"] = transform(free)
        if msg["value"] is not free:
            self._add(transform.log_abs_det_jacobian(free, msg["value"]).sum())

    def _pyro_post_sample(self, msg: Site) -> None:
        if self.score and (is_latent(msg) or is_likelihood(msg)):
            self._add(log_density(msg))

    def _add(self, term: Tensor) -> None:
        self.total = self.total + term.double()


def _unconstrained(site: Site) -> Tensor:
    return biject_to(site["fn"].support).inv(site["value"]).detach()
