"""From unconstrained coordinates to a model's latents, with the log density there."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from pyro import poutine
from torch import Tensor
from torch.distributions import Laplace, LogNormal, Normal, StudentT, biject_to
from torch.overrides import TorchFunctionMode

from ...latent.joint import Values, coloured, has_density_of, is_whole, without_events
from ...nn.events import LayerEvaluated, ZeroResults
from ...program.sites import Site, is_latent, is_likelihood, log_density
from ...program.summary import Program

_FAMILIES = Normal, LogNormal, StudentT, Laplace
_XLOGY = torch.xlogy, Tensor.xlogy, torch.special.xlogy


class Centring(NamedTuple):
    r"""Coordinates for a site whose scale is inferred, centred as far as the data pin it down.

    A funnel opens in the site's own values where the data say little, and in its standardised
    values where they say much. These coordinates move between the two, entry by entry.

    The rest of the model is taken as a quadratic in each entry :math:`z` with prior mean ``mu``.
    Its slope is ``pull - precision * (z - mu) - shared * mu``. ``shared`` is the curvature when all
    the entries move together, which is less if a layer can take up their level. With all three at
    zero, the coordinates are the standardised values.
    """

    precision: Tensor
    shared: Tensor
    pull: Tensor

    def standardised(self, fn: Any, free: Tensor) -> tuple[Tensor, Tensor]:
        """``(z - fn.loc) / fn.scale`` at the coordinates ``free``, and its slope by them."""
        share = 1 / (1 + self.precision * fn.scale**2)
        mean = fn.scale * share * (self.pull - self.shared * fn.loc)
        return mean + (sd := share.sqrt()) * free, sd.expand_as(free)

    def measured(self, fn: Any, free: Tensor, slopes: Tensor) -> Tensor:
        """What one point says, given the potential's slope and its two curvatures in ``free``."""
        standard, sd = self.standardised(fn, free)
        slope, *curvatures = slopes
        precisions = [(curvature / sd**2 - 1) / fn.scale**2 for curvature in curvatures]
        pull = (standard - slope / sd) / fn.scale
        return torch.stack([*precisions, pull, fn.scale * standard, fn.loc.expand_as(free)])

    @classmethod
    def fitted(cls, measurements: Tensor) -> "Centring":
        """From those of several points."""
        precisions, shared, pulls, deviations, means = measurements.unbind(1)
        precision = _typical(precisions).clamp_min(0)
        shared = _typical(shared).clamp_min(0).minimum(precision)
        pull = _typical(pulls + precision * deviations + shared * means)
        return cls(precision, shared, pull * (precision > 0))


def location_and_scale(site: Site) -> Any:
    """The site's distribution, if it has those two in its unconstrained form."""
    fn = without_events(site["fn"])
    return fn if has_density_of(fn, *_FAMILIES) and is_whole(site) else None


def standard_log_prob(fn: Any, standard: Tensor) -> Tensor:
    """From the site's own value, a small scale would leave it nothing but rounding."""
    zero, one = standard.new_zeros(()), standard.new_ones(())
    if isinstance(fn, StudentT):
        return StudentT(fn.df, zero, one, validate_args=False).log_prob(standard)
    family = Laplace if isinstance(fn, Laplace) else Normal
    return family(zero, one, validate_args=False).log_prob(standard)


def _typical(values: Tensor) -> Tensor:
    return values.nanmedian(0).values.nan_to_num(0.0, 0.0, 0.0)


class _ZeroCounts(TorchFunctionMode):
    """A count of zero is likely where its rate underflows, but PyTorch's slope there is 0 / 0."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_xlogy = func in _XLOGY and len(args) == 2 and all(map(torch.is_tensor, args))
        if is_xlogy and not args[0].requires_grad:
            args = args[0], args[1].where((args[0] != 0) | (args[1] != 0), 1)
        return func(*args, **(kwargs or {}))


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
                with _ZeroCounts():
                    self.terms[name] = log_density(msg)
                if (free := self.unconstrained.get(name, msg["value"])) is not msg["value"]:
                    change = biject_to(msg["fn"].support).log_abs_det_jacobian(free, msg["value"])
                    self.terms[name] = self.terms[name] + change.sum()
