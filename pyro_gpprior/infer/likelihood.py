"""The log-likelihood of each row."""

import torch
from pyro.distributions.util import scale_and_mask
from torch import Tensor
from torch.distributions import Independent

from ..distributions import MarginalNormal
from .sites import Run, Site, is_observation


def pointwise_log_likelihood(run: Run) -> dict[str, Tensor]:
    return {name: _pointwise(site) for name, site in run.where(is_observation).items()}


def _pointwise(site: Site) -> Tensor:
    fn, value = site["fn"], torch.as_tensor(site["value"])
    in_row_plate = any(frame.dim == -1 for frame in site["cond_indep_stack"])
    if isinstance(fn, MarginalNormal):
        return _without_row_slot(fn.leave_one_out_log_prob(value), fn.batch_shape)
    if in_row_plate or not isinstance(fn, Independent) or site["mask"] is not None:
        return scale_and_mask(fn.log_prob(value), mask=site["mask"])
    # Outside a row plate, the rows are the first of the dimensions that to_event joined.
    by_row = Independent(fn.base_dist, fn.reinterpreted_batch_ndims - 1)
    return _without_row_slot(by_row.log_prob(value), fn.batch_shape)


def _without_row_slot(log_prob: Tensor, batch_shape: torch.Size) -> Tensor:
    return log_prob.squeeze(-2) if batch_shape[-1:] == (1,) else log_prob
