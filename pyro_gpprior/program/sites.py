"""What one run of a model shows about its sites and layers."""

import numbers
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro import poutine
from pyro.distributions.torch_distribution import ExpandedDistribution
from pyro.distributions.util import scale_and_mask
from pyro.infer.autoguide.initialization import InitMessenger, init_to_median
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_factor, site_is_subsample
from torch import Tensor
from torch.distributions import Distribution, Independent, biject_to

from .._util import limits
from .._util.checks import base_constraint, check_finite
from .._util.pyro_compat import SUBSAMPLES, is_deterministic, mask_of
from ..distributions import MarginalNormal
from ..nn.events import LayerEvaluated, LayerListener, LayerMarginalised
from ..nn.tags import Role, is_weight, role_of
from .arguments import Arguments, Model, explained
from .starting_values import ProtectStarts

Site = Any  # Pyro's own Message type marks every field as optional.

# Marks a site that is observed only to fix its value, as pyro.condition does to a hyperparameter.
HELD = "gpprior_held"
_FAR_OUT = 8.0
_VALUES_FOR_A_MEDIAN = 2**25


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"] and not site_is_subsample(site)


def is_discrete_latent(site: Site) -> bool:
    return is_latent(site) and site["fn"].support.is_discrete


def is_unconstrained(site: Site) -> bool:
    return base_constraint(site["fn"].support) is dist.constraints.real


def is_likelihood(site: Site) -> bool:
    """An observation or a factor."""
    return site["type"] == "sample" and site["is_observed"] and not is_deterministic(site)


def has_density(site: Site) -> bool:
    return is_latent(site) or is_likelihood(site)


def is_observation(site: Site) -> bool:
    return is_likelihood(site) and not site_is_factor(site) and not site["infer"].get(HELD)


def is_off_support(site: Site) -> bool:
    """A value outside a likelihood's support, such as a label of 2, can have a finite density."""
    if is_observation(site) and isinstance(site["value"], Tensor):
        with suppress(AttributeError, NotImplementedError, ValueError):  # It states no support.
            return not site["fn"].support.check(site["value"]).all()
    return False


def log_density(site: Site) -> Tensor:
    log_prob = site["fn"].log_prob(site["value"])
    return scale_and_mask(log_prob, site["scale"], site["mask"]).sum()


def redrawn(site: Site) -> Tensor:
    """A fresh value of an observed site. Without a plate, one distribution may serve many rows."""
    fn, shape = site["fn"], torch.as_tensor(site["value"]).shape
    return fn.sample(shape[: max(0, len(shape) - len(fn.shape()))])


def unwrapped(site: Site) -> tuple[Any, list[tuple[Any, int]]]:
    """The distribution beneath any ``expand``, ``to_event`` and ``mask``, and the site's masks.

    Each mask comes with the number of the value's last dimensions that it does not reach.
    """
    fn = site["fn"]
    masks = [] if site["mask"] is None else [(site["mask"], fn.event_dim)]
    while isinstance(fn, Independent | ExpandedDistribution | dist.MaskedDistribution):
        if isinstance(fn, dist.MaskedDistribution):
            masks.append((mask_of(fn), fn.event_dim))
        fn = fn.base_dist
    return fn, masks


def unmasked_entries(site: Site) -> Tensor:
    """Those of the value that count in the density, as booleans that broadcast against it."""
    counts = torch.tensor(True, device=torch.as_tensor(site["value"]).device)
    for mask, event_dim in unwrapped(site)[1]:
        counts = counts & torch.as_tensor(mask).to(counts)[(..., *[None] * event_dim)]
    return counts


def row_plate(site: Site) -> Any:
    """The frame of the site's plate at ``dim=-1``, if it has one."""
    return next((frame for frame in site["cond_indep_stack"] if frame.dim == -1), None)


def is_subsampled(site: Site) -> bool:
    """Whether a plate around it was given the indices of some of its rows."""
    return any(frame.full_size not in (None, frame.size) for frame in site["cond_indep_stack"])


def init_for_networks(site: Site | None = None) -> Any:
    """Hidden units start as a draw from the prior, since at its median they would all be alike."""
    if site is None:
        return init_for_networks
    size = _checked_size(site)
    if is_weight(site):
        return site["fn"].sample() * (1.0 if role_of(site) is Role.HIDDEN_WEIGHTS else 0.1)
    count = min(101, max(3, _VALUES_FOR_A_MEDIAN // max(size, 1)))
    try:
        median = init_to_median(site, num_samples=count)
    except NotImplementedError as error:
        raise ValueError(
            f"The prior of {site['name']!r} cannot be drawn from, which a start needs. For a flat "
            "prior, mask one with the right support, as in dist.Normal(0.0, 1.0).mask(False)."
        ) from error
    # Zero itself would be a saddle for a factor.
    return median if is_unconstrained(site) else _unless_far_out(site["fn"], median)


def _unless_far_out(fn: Any, median: Tensor) -> Tensor:
    """That of a vague prior such as Gamma(0.01, 0.01) is 1e-28, but its log peaks at 0."""
    with suppress(NotImplementedError, ValueError):
        link = biject_to(fn.support)
        if not ((free := link.inv(median)).abs() <= _FAR_OUT).all():
            far, near = (
                fn.log_prob(link(one)).sum() + link.log_abs_det_jacobian(one, link(one)).sum()
                for one in (free, torch.zeros_like(free))
            )
            if near.isfinite() and not far >= near:
                return link(torch.zeros_like(free))
    return median


def _checked_size(site: Site) -> int:
    size = site["fn"].shape().numel()
    remedy = "Lower the width, or the sizes of the plates around it."
    limits.MATRIX.check(size, f"The size of the site {site['name']!r}", remedy)
    return size


class LimitLatents(Messenger):
    """For a trial run that draws from the prior, before ``Run.at_start`` has checked the sizes."""

    def _pyro_sample(self, msg: Site) -> None:
        if is_latent(msg) and msg["value"] is None and isinstance(msg["fn"], Distribution):
            _checked_size(msg)


@dataclass(frozen=True)
class Run:
    """One traced run of a model."""

    sites: Mapping[str, Site]
    layers: LayerListener

    @classmethod
    def of(cls, model: Model, arguments: Arguments, layers: LayerListener | None = None) -> "Run":
        layers = layers or LayerListener()
        with poutine.block(), ProtectStarts(), layers, poutine.trace() as tracer:
            arguments.call(model)
        return cls(tracer.trace.nodes, layers)

    def in_subsample(self, site: Site) -> bool:
        """Whether a step of stock SVI would see only a part of the site."""
        plates = (self.sites.get(frame.name) for frame in site["cond_indep_stack"])
        return is_subsampled(site) or any(one and SUBSAMPLES in one["infer"] for one in plates)

    @classmethod
    def at_start(
        cls, model: Model, arguments: Arguments, starts: Mapping[str, Tensor] | None = None
    ) -> "Run":
        """A run at the latents' initial values, checked for mistakes that would be silent."""
        if not callable(model):
            raise TypeError(f"model must be a Pyro model, a callable; got {type(model).__name__}.")

        def start(shrink: float) -> Run:
            initial = InitMessenger(partial(_initial_value, starts or {}, shrink))
            return cls.of(_RequireStart()(initial(model)), arguments, _CheckCalls())

        with torch.no_grad(), explained():
            try:
                run = start(1.0)
            except ValueError:  # A slope near zero, times a raw covariate, can overflow a link.
                run = start(0.0)
        check_observations(run)
        if not run.where(is_likelihood):
            raise ValueError(
                "The model observes nothing with these arguments, so the posterior would be the "
                "prior. Pass the targets too, as in run_nuts(model, x, y)."
            )
        for fn, value in map(run.marginal_site, run.layers.marginalised):
            fn.log_prob(value)  # Says now if the noise is too small, and not as a failed step.
        return run

    def where(self, test: Any) -> dict[str, Site]:
        return {name: site for name, site in self.sites.items() if test(site)}

    @cached_property
    def latents(self) -> dict[str, Site]:
        return self.where(is_latent)

    @property
    def params(self) -> dict[str, Site]:
        return self.where(lambda site: site["type"] == "param")

    def marginal_site(self, event: LayerMarginalised) -> tuple[MarginalNormal, Tensor]:
        """The distribution and value of the site that a layer's ``marginal`` went to."""
        for site in self.where(lambda site: site["type"] == "sample").values():
            fn = site["fn"].base_dist if isinstance(site["fn"], Independent) else site["fn"]
            untouched = site["mask"] is None and (torch.as_tensor(site["scale"]) == 1).all()
            if isinstance(fn, MarginalNormal) and fn.features is event.features and untouched:
                return fn, site["value"]
        raise ValueError(
            f"The marginal of {event.layer.name!r} must go straight into pyro.sample, with no "
            "mask, scale or transform, or its output weights cannot be drawn. Drop or transform "
            "the rows beforehand."
        )

    def check_continuous(self, advice: str) -> None:
        for name in self.where(is_discrete_latent):
            raise ValueError(f"The latent site {name!r} is discrete. {advice}")


class _CheckCalls(LayerListener):
    def on_evaluated(self, event: LayerEvaluated) -> None:
        if event.groups:
            event.groups.check_fitted(event.layer.name)
        # A gradient keeps every hidden unit's value at every row.
        limits.ARRAY.check(
            event.x.shape[:-1].numel() * sum(event.layer.network.widths),
            f"The number of rows in one step times the width of {event.layer.name!r}",
            "Fit with run_svi(..., batch_size=1024), or lower the width.",
        )
        super().on_evaluated(event)


class _RequireStart(Messenger):
    def _pyro_param(self, msg: Site) -> None:
        has_start = any(not isinstance(v, str | None) for v in (*msg["args"], msg["value"]))
        store = pyro.get_param_store()
        # With module_local_params, a module's parameters do not ask the store.
        if msg["fn"] == store.get_param and not has_start and msg["name"] not in store:
            raise ValueError(
                f"The parameter {msg['name']!r} has no starting value, and a fit has a parameter "
                f"store of its own. Write pyro.param({msg['name']!r}, start)."
            )


def _initial_value(starts: Mapping[str, Tensor], shrink: float, site: Site) -> Tensor | None:
    if site["name"] in starts:
        return starts[site["name"]]
    if site["fn"].support.is_discrete:
        return None
    value = init_for_networks(site)
    return shrink * value if is_unconstrained(site) and not is_weight(site) else value


def check_observations(run: Run) -> None:
    for site in run.where(is_observation).values():
        _check_observation(site)


def _check_observation(site: Site) -> None:
    name, value, fn = site["name"], site["value"], site["fn"]
    if not isinstance(value, Tensor):
        if isinstance(fn, Distribution) and not isinstance(value, numbers.Number):
            raise TypeError(
                f"The site {name!r} observes a {type(value).__name__}. Pass the targets as a "
                "numeric tensor or array, in an argument of their own; convert dates and "
                "categories to numbers first."
            )
        return
    if not value.isfinite().all():
        _check_gaps(site)
    is_label = site["mask"] is None and isinstance(fn, torch.distributions.Categorical)
    if is_label and not fn.support.check(value).all():
        raise ValueError(
            f"The site {name!r} observes labels from {value.min()} to {value.max()}, but its "
            f"classes are the whole numbers 0 to {fn.support.upper_bound}. Renumber them."
        )
    try:
        size = torch.broadcast_shapes(value.shape, fn.shape()).numel()
    except RuntimeError:
        size = -1
    if size != value.numel():
        raise ValueError(
            f"The site {name!r} observes a value of shape {tuple(value.shape)}, but its "
            f"distribution has shape {tuple(fn.shape())}. Give the inputs and targets the same "
            "number of rows, and squeeze a (rows, 1) column to (rows,). With batch_size, the rows "
            "must be each argument's first dimension."
        )


def _check_gaps(site: Site) -> None:
    """Only a distribution that skips NaN itself can observe it, as NanMaskedNormal does."""
    name, value, (base, masks) = site["name"], site["value"].detach(), unwrapped(site)
    with suppress(ValueError, RuntimeError):
        if any(mask is False for mask, _ in masks) or base.log_prob(value).isfinite().all():
            return
    if masks:
        raise ValueError(
            f"The observed site {name!r} holds NaN or infinity, which a mask hides from the "
            "density but not from its gradient. Keep the mask, and fill those entries with any "
            "valid value, as obs=y.nan_to_num(1.0)."
        )
    check_finite(value, f"The observed site {name!r}")
