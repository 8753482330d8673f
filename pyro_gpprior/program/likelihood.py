"""The log-likelihood of each row, or of each entry that was observed."""

from collections.abc import Collection, Mapping
from functools import reduce

import torch
from pyro.distributions import NanMaskedMultivariateNormal
from pyro.distributions.util import scale_and_mask
from pyro.poutine.util import site_is_factor
from torch import Tensor
from torch.distributions import Independent, LowRankMultivariateNormal, MultivariateNormal, Normal

from ..distributions import MarginalNormal
from ..gaussian.weights import LinearGaussian
from .sites import Run, Site, is_observation, row_plate, unmasked_entries, unwrapped


def pointwise_log_likelihood(run: Run) -> dict[str, Tensor]:
    terms = likelihood_terms(run).items()
    return {name: reduce(torch.add, map(_pointwise, sites)) for name, sites in terms}


def with_residuals(run: Run, scores: Mapping[str, Tensor]) -> Tensor:
    """The sum of these sites' scores, stacked with a lone Gaussian's residuals and scales."""
    (name, *others), total = scores, reduce(torch.add, scores.values())
    site, *factors = likelihood_terms(run)[name]
    fn = unwrapped(site)[0]
    if others or factors or type(fn).log_prob is not Normal.log_prob:
        return total[None]
    residuals, scales = torch.broadcast_tensors(site["value"] - fn.loc, fn.scale)
    parts = [total, residuals.to(total), scales.to(total)]
    return torch.stack(parts) if residuals.shape == total.shape else total[None]


def present_entries(site: Site) -> Tensor:
    """Those of its value that are not missing, masked or of weight zero."""
    value, has_weight = torch.as_tensor(site["value"]), torch.as_tensor(site["scale"]) != 0
    counts = (
        unmasked_entries(site) & has_weight.to(value.device)[(..., *[None] * site["fn"].event_dim)]
    )
    return (counts & ~value.isnan()).reshape(value.shape) if value.numel() else ~value.isnan()


def observed_entries(run: Run) -> dict[str, Tensor]:
    """Which of the values of :func:`entrywise_log_likelihood` are of an observation."""
    found = {}
    for name, (site, *factors) in likelihood_terms(run).items():
        is_seen, base = present_entries(site), unwrapped(site)[0]
        if site_is_factor(site):
            factors, is_seen = [site, *factors], torch.tensor(False)
        elif factors or not (isinstance(base, MarginalNormal) or _is_joint_normal(base)):
            for _ in range((site["fn"] if factors else base).event_dim):
                is_seen = is_seen.any(-1)
        # A factor that is masked, or multiplied by zero, says nothing of its row.
        found[name] = reduce(torch.logical_or, (_pointwise(f) != 0 for f in factors), is_seen)
    return found


def entrywise_log_likelihood(run: Run, names: Collection[str]) -> dict[str, Tensor]:
    """Each output of a row counts apart, given the others, wherever its distribution allows."""
    found, terms = {}, likelihood_terms(run)
    for name in names:
        base, value = unwrapped(site := terms[name][0])[0], torch.as_tensor(site["value"])
        if terms[name][1:] or site_is_factor(site) or isinstance(base, MarginalNormal):
            found[name] = reduce(torch.add, map(_pointwise, terms[name]))
        elif _is_joint_normal(base):
            found[name] = _given_the_others(base, value).log_prob(value.nan_to_num())
        else:
            found[name] = base.log_prob(value)
    return found


def _is_joint_normal(fn: object) -> bool:
    """A subclass may have a density of its own."""
    known = MultivariateNormal, LowRankMultivariateNormal, NanMaskedMultivariateNormal
    return any(getattr(type(fn), "log_prob", None) is one.log_prob for one in known)


def _given_the_others(fn: MultivariateNormal, value: Tensor) -> Normal:
    """Those that are not NaN."""
    is_seen, value = ~value.isnan(), value.nan_to_num()
    both, identity = is_seen[..., None] & is_seen[..., None, :], torch.eye(value.shape[-1])
    precision = fn.covariance_matrix.double().where(both, identity.to(value.device)).inverse()
    own, pull = precision.diagonal(0, -2, -1), (precision * (value - fn.loc)[..., None, :]).sum(-1)
    return Normal((value - pull / own).to(fn.loc), own.rsqrt().to(fn.loc))


def left_out_draws(run: Run) -> dict[str, Tensor]:
    """For each observed marginal or multivariate normal, a draw of each entry given the others."""
    draws = {}
    for name, site in run.where(is_observation).items():
        if isinstance(fn := site["fn"], MarginalNormal):
            value = torch.as_tensor(site["value"]).double()
            system = LinearGaussian(fn.features, fn.noise_scale, value - fn.loc)
            precision, misfit = system.precision_diagonal(), system.best_fit[1]
            step = torch.randn_like(misfit) / precision.sqrt() - misfit / precision
            draws[name] = (value + (system.noise * step).squeeze(-1)).to(fn.loc.dtype)
        elif _is_joint_normal(base := unwrapped(site)[0]):
            draws[name] = _given_the_others(base, site["value"]).sample()
    return draws


def likelihood_terms(run: Run) -> dict[str, list[Site]]:
    """The observed sites, and the factors that have one value a row, as for censored rows.

    A factor joins the observed site of its plate, if there is just one.
    """
    observed = run.where(is_observation)
    terms = {name: [site] for name, site in observed.items()}
    for name, factor in run.where(site_is_factor).items():
        if (plate := row_plate(factor)) is None:
            continue
        beside = [key for key, site in observed.items() if _is_in(site, plate.name)]
        if len(beside) == 1 and observed[beside[0]]["fn"].batch_shape == factor["fn"].batch_shape:
            terms[beside[0]].append(factor)
        # In a plate of latents alone, a factor is part of their prior.
        elif beside or not any(_is_in(site, plate.name) for site in run.latents.values()):
            terms[name] = [factor]
    return terms


def _is_in(site: Site, plate: str) -> bool:
    return any(frame.name == plate for frame in site["cond_indep_stack"])


def _pointwise(site: Site) -> Tensor:
    fn, value = site["fn"], torch.as_tensor(site["value"])
    if isinstance(fn, MarginalNormal):
        return _without_row_slot(fn.leave_one_out_log_prob(value), fn.batch_shape)
    if row_plate(site) or not isinstance(fn, Independent) or site["mask"] is not None:
        return scale_and_mask(fn.log_prob(value), mask=site["mask"])
    # Outside a row plate, the rows are the first of the dimensions that to_event joined.
    by_row = Independent(fn.base_dist, fn.reinterpreted_batch_ndims - 1)
    return _without_row_slot(by_row.log_prob(value), fn.batch_shape)


def _without_row_slot(log_prob: Tensor, batch_shape: torch.Size) -> Tensor:
    return log_prob.squeeze(-2) if batch_shape[-1:] == (1,) else log_prob
