"""From unconstrained coordinates to a model's latents, with the log density there."""

from collections.abc import Callable, Mapping
from itertools import accumulate, pairwise
from typing import Any

import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import biject_to

from ...distributions import MarginalNormal
from ...nn.events import LayerEvaluated, LayerListener
from ...program.sites import Site, is_latent, is_likelihood, log_density
from ...program.summary import Program
from .centring import Centring, location_and_scale, standard_log_prob
from .gaussian import Term, log_evidence

Values = Mapping[Any, Tensor]


class Flat:
    """Named tensors, like the ``templates``, as one float64 vector."""

    def __init__(self, templates: Values) -> None:
        self.templates = {name: template.detach() for name, template in templates.items()}
        edges = pairwise(accumulate((one.numel() for one in templates.values()), initial=0))
        self.slices = {name: slice(*ends) for name, ends in zip(templates, edges, strict=True)}

    def join(self, values: Values) -> Tensor:
        parts = [values[name].double().flatten().cpu() for name in self.templates]
        return torch.cat([*parts, torch.empty(0, dtype=torch.float64, device="cpu")])

    def split(self, vector: Tensor) -> dict[Any, Tensor]:
        sizes = [template.numel() for template in self.templates.values()]
        pairs = zip(self.templates.items(), vector.split(sizes) if sizes else (), strict=True)
        return {name: part.view_as(template).to(template) for (name, template), part in pairs}


class Replace(LayerListener):
    """Gives the results of some layers, each by the layer's name and its turn, in their place."""

    def __init__(self, results: Values) -> None:
        super().__init__()
        self.results = results

    def __enter__(self) -> Any:
        self.evaluated, self.turns = [], dict[Any, tuple[LayerEvaluated, int]]()
        return super().__enter__()

    def on_evaluated(self, event: LayerEvaluated) -> None:
        first = sum(name == event.layer.name for name, _ in self.turns)
        count = len(event.layer.network.widths) if event.is_split else 1
        keys = [(event.layer.name, first + part) for part in range(count)]
        self.turns |= {key: (event, part) for part, key in enumerate(keys)}
        if keys[0] in self.results:
            event.parts = [self.results[key] for key in keys]
        super().on_evaluated(event)


class Constrain(Messenger):
    """Gives each latent the value of its coordinates, and scores nothing."""

    def __init__(self, free: Values) -> None:
        super().__init__()
        self.free = free

    def _pyro_sample(self, msg: Site) -> None:
        if is_latent(msg):
            msg["value"] = biject_to(msg["fn"].support)(self.free[msg["name"]])


class Score(Replace):
    """Runs a model at the ``free`` coordinates, and adds up its log density there.

    Each latent is constrained at its site, so that its support may depend on the others. A site
    among the ``special`` ones gets its density from that function.
    """

    def __init__(
        self,
        free: Values,
        centrings: Mapping[str, Centring] | None = None,
        results: Values | None = None,
        special: Mapping[str, Callable[[Site, "Score"], Tensor | float]] | None = None,
    ) -> None:
        super().__init__(results or {})
        self.free, self.centrings, self.special = free, centrings or {}, special or {}
        self.unconstrained: dict[str, Tensor] = {}
        self.sites: dict[str, Site] = {}
        self.scored: set[str] = set()
        self.total = torch.zeros((), dtype=torch.float64)

    def run(self, program: Program) -> "Score":
        with poutine.block(), self:
            program.data.call(program.model)
        return self

    def _pyro_sample(self, msg: Site) -> None:
        if not is_latent(msg):
            return
        if (name := msg["name"]) not in self.free:
            raise ValueError(
                f"The model samples {name!r} only in some runs. NUTS needs the same latent "
                "sites in every run."
            )
        free, transform = self.free[name], biject_to(msg["fn"].support)
        if name in self.centrings and (fn := location_and_scale(msg)):
            standard, sd = self.centrings[name].standardised(fn, free)
            self._add((standard_log_prob(fn, standard) + sd.log()).sum())
            self.scored.add(name)
            free = (fn.loc + fn.scale * standard).to(free.dtype)
        self.unconstrained[name], msg["value"] = free, transform(free)
        if msg["value"] is not free and name not in self.scored:
            self._add(transform.log_abs_det_jacobian(free, msg["value"]).sum())

    def _pyro_post_sample(self, msg: Site) -> None:
        if is_latent(msg) or is_likelihood(msg):
            self.sites[msg["name"]] = msg
            if msg["name"] not in self.scored:
                self._add(self.special.get(msg["name"], _log_density)(msg, self))

    def _add(self, term: Tensor | float) -> None:
        self.total = self.total + (term.double() if isinstance(term, Tensor) else term)


def _log_density(site: Site, score: Score) -> Tensor:
    fn = site["fn"]
    if isinstance(fn, MarginalNormal) and site["is_observed"] and site["value"].shape == fn.shape():
        for event in score.marginalised:
            if event.features is fn.features and fn.features.ndim == 2 and not fn.batch_shape:
                network, coverage = event.layer.network, event.coverage
                setting = network.architecture.setting(coverage.values)
                term = Term(fn.features, network, setting, coverage.x)
                return log_evidence([term], fn.noise_scale, site["value"].double() - fn.loc)
    return log_density(site)
