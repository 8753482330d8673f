"""From unconstrained coordinates to a model's latents, with the log density there."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Normal, biject_to

from ...latent.joint import Values, coloured
from ...nn.events import LayerEvaluated, ZeroResults
from ...program.sites import Site, is_latent, is_likelihood, log_density
from ...program.summary import Program
from .centring import Centring, location_and_scale, standard_log_prob


@dataclass(eq=False)
class Score(ZeroResults):
    """Runs a model at the ``free`` coordinates, and adds up its log density there.

    Each latent is constrained at its site, so that its support may depend on the others. A
    Gaussian site may be given by its ``white`` noise. Where some layers are ``skipped``, their
    results are zero. The likelihood is left out unless it ``is_observed``.
    """

    free: Values
    centrings: Mapping[str, Centring] = field(default_factory=dict)
    white: Values = field(default_factory=dict)
    skipped: Collection[str] = ()
    is_observed: bool = True

    def __post_init__(self) -> None:
        super().__init__()
        self.unconstrained: dict[str, Tensor] = {}
        self.sites: dict[str, Site] = {}
        self.terms: dict[Any, Tensor] = {}

    def run(self, program: Program) -> "Score":
        with poutine.block(), self:
            program.data.call(program.model)
        return self

    def total(self, without: Collection[str] = ()) -> Tensor:
        terms = (term.double().cpu() for name, term in self.terms.items() if name not in without)
        return sum(terms, torch.zeros((), dtype=torch.float64))

    def on_evaluated(self, event: LayerEvaluated) -> None:
        if event.layer.name in self.skipped:
            event.parts = self.zeros(event)

    def _pyro_sample(self, msg: Site) -> None:
        if not is_latent(msg):
            return
        if (name := msg["name"]) in self.white:
            msg["value"] = coloured(msg["fn"], white := self.white[name])
            self.terms[name] = Normal(0.0, 1.0, validate_args=False).log_prob(white).sum()
            return
        if name not in self.free:
            raise ValueError(
                f"The model samples {name!r} only in some runs. NUTS needs the same latent "
                "sites in every run."
            )
        free, transform = self.free[name], biject_to(msg["fn"].support)
        if name in self.centrings and (fn := location_and_scale(msg)):
            standard, sd = self.centrings[name].standardised(fn, free)
            self.terms[name] = (standard_log_prob(fn, standard) + sd.log()).sum()
            free = (fn.loc + fn.scale * standard).to(free.dtype)
        self.unconstrained[name], msg["value"] = free, transform(free)

    def _pyro_post_sample(self, msg: Site) -> None:
        if is_latent(msg) or (is_likelihood(msg) and self.is_observed):
            self.sites[name := msg["name"]] = msg
            if name not in self.terms:
                self.terms[name] = log_density(msg)
                if (free := self.unconstrained.get(name, msg["value"])) is not msg["value"]:
                    change = biject_to(msg["fn"].support).log_abs_det_jacobian(free, msg["value"])
                    self.terms[name] = self.terms[name] + change.sum()
