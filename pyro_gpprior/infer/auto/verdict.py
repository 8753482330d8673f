"""Whether a fit in the wide limit is to be trusted."""

import torch
from torch import Tensor

from ..._util.pyro_compat import validation
from ...program.sites import Run
from ..svi.judge import PREDICTIVE_DRAWS, miscalibration, pareto_k, plain_observations, ranks_among
from .evidence import Likelihood
from .pilot import Pilot
from .solvers import Moments, Sites, times

_FEWEST_RATIOS = 50
_HIGHEST_K = 0.7
# The share of the groups that untempered importance weights would leave in use.
_LOWEST_EFFICIENCY = 0.1


def left_out(sites: Sites, moments: Moments) -> Moments:
    """Each row's channels given all the other rows: its marginal, without its own site."""
    mean, covariance, _ = moments
    system = torch.eye(mean.shape[1]).to(mean) - covariance @ sites.precision
    widened = torch.linalg.solve_ex(system, covariance).result
    return Moments(mean - times(widened, sites.shift - times(sites.precision, mean)), widened)


def about_left_out_rows(pilot: Pilot) -> list[str]:
    predicted = left_out(pilot.here.sites, pilot.here.moments)
    return about_calibration(pilot.likelihood, pilot.search.theta, predicted)


@torch.no_grad()
def about_calibration(likelihood: Likelihood, theta: Tensor, predicted: Moments) -> list[str]:
    """``predicted`` is the channels at rows that it does not rest on."""
    values, vectors = torch.linalg.eigh(predicted.covariance.nan_to_num(0, 0, 0))
    root, draws = vectors * values.clamp_min(0).sqrt().unsqueeze(-2), []
    for _ in range(PREDICTIVE_DRAWS):
        channels = predicted.mean + times(root, torch.randn_like(predicted.mean))
        run = likelihood.density(theta, likelihood.data, channels)
        sites = plain_observations(Run(run.sites, likelihood.density.run.layers))
        try:
            with validation(False):
                draws.append({name: run.sites[name]["fn"].sample() for name in sites})
        except (NotImplementedError, RuntimeError):  # The likelihood cannot be drawn from.
            return []
    faults = {name: miscalibration(pit) for name, pit in ranks_among(sites, draws).items()}
    return [
        f"On held-out rows of {name!r}, the predictive {fault}. The model does not suit these "
        "rows. Give the noise and the kernel's scales priors, or choose another likelihood."
        for name, fault in faults.items()
        if fault
    ]


def about_ratios(log_ratios: Tensor) -> list[str]:
    efficiency = 1 / (log_ratios.softmax(0).square().sum() * len(log_ratios))
    is_doubtful = len(log_ratios) >= _FEWEST_RATIOS and efficiency < _LOWEST_EFFICIENCY
    if not is_doubtful or (k := pareto_k(log_ratios)) <= _HIGHEST_K:
        return []
    return [
        f"The hyperparameters' posterior is far from Gaussian (Pareto-k {k:.2f}), so their own "
        "intervals are rough. Predictions depend on them little. To infer them, use run_nuts."
    ]
