"""A torch network that feeds a layer under ``run_svi``, against an exact deep kernel GP."""

import copy

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from gpytorch.kernels import RBFKernel
from torch import nn

from pyro_gpprior import GPPriorBNN, run_svi, transfer_prior

from ..common import print_table
from .compare import cpu_timed

# The hidden widths for about 130, 1,000 and 5,000 parameters.
_NETWORKS = ((18,), (28, 28), (67, 67))
_INPUTS, _FEATURES, _ROWS = 4, 2, 300


def _rows():
    """A step and a wave along two hidden directions, as training rows and 1,000 test rows."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(_ROWS + 1000, _INPUTS))
    mean = np.tanh(4 * (x[:, 0] + x[:, 1])) + np.sin(x[:, 2] - x[:, 3]) / 2
    x, y = torch.tensor(x.tolist()), torch.tensor(rng.normal(mean, 0.15).tolist())
    return x[:_ROWS], y[:_ROWS], x[_ROWS:], y[_ROWS:]


def _network(widths):
    torch.manual_seed(0)
    layers = []
    for before, after in zip((_INPUTS, *widths), widths, strict=False):
        layers += [nn.Linear(before, after), nn.Tanh()]
    return nn.Sequential(*layers, nn.Linear(widths[-1], _FEATURES))


def _fit_layer(network, prior, x, y):
    """Like ``_fit_exact``, it returns ``x -> (mean, sd)`` of new targets."""
    f = GPPriorBNN(prior, "auto", name="f", lengthscale=1.0, outputscale=dist.LogNormal(0.0, 1.0))

    def model(x, y=None):
        pyro.module("network", network)
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(network(x)), noise), obs=y)

    pyro.clear_param_store()
    posterior = run_svi(model, x, y, disable_progbar=True)
    return lambda new: posterior.predict_moments(new, disable_progbar=True)["y"]


def _fit_exact(network, x, y, steps=500):
    """Adam on the marginal likelihood. The network's last layer stands for the lengthscale."""
    network, x, y = network.double(), x.double(), y.double()
    log_variance, log_noise = (nn.Parameter(x.new_tensor(value)) for value in (0.0, -1.0))

    def kernel(a, b):
        return (log_variance - torch.cdist(network(a), network(b)).square() / 2).exp()

    def marginal():
        root = torch.linalg.cholesky(kernel(x, x) + (2 * log_noise).exp() * torch.eye(len(x)))
        return dist.MultivariateNormal(torch.zeros_like(y), scale_tril=root, validate_args=False)

    optimiser = torch.optim.Adam([*network.parameters(), log_variance, log_noise], lr=0.01)
    for _ in range(steps):
        optimiser.zero_grad()
        (-marginal().log_prob(y)).backward()
        optimiser.step()

    @torch.no_grad()
    def predict(new):
        columns = torch.column_stack([y, kernel(x, new.double())])
        white = torch.linalg.solve_triangular(marginal().scale_tril, columns, upper=False)
        variance = log_variance.exp() + (2 * log_noise).exp() - white[:, 1:].square().sum(0)
        return white[:, 0] @ white[:, 1:], variance.sqrt()

    return predict


def _scores(mean, sd, y):
    return float((mean - y).square().mean().sqrt()), -float(
        dist.Normal(mean, sd).log_prob(y).mean()
    )


def print_comparison():
    x, y, new_x, new_y = _rows()
    prior = transfer_prior(RBFKernel(), (-3, 3), input_dim=_FEATURES, disable_progbar=True)
    _fit_exact(_network(_NETWORKS[0]), x, y, steps=1)  # Adam's first use imports much of torch.
    rows = []
    for widths in _NETWORKS:
        network = _network(widths)
        size = sum(parameter.numel() for parameter in network.parameters())
        exact, exact_seconds = cpu_timed(_fit_exact, copy.deepcopy(network), x, y)
        ours, seconds = cpu_timed(_fit_layer, network, prior, x, y)
        scores = *_scores(*ours(new_x), new_y), *_scores(*exact(new_x), new_y)
        rows.append([size, *scores, seconds, exact_seconds, seconds / exact_seconds])
    header = ["parameters", "RMSE", "NLL", "exact RMSE", "exact NLL", "seconds", "exact seconds"]
    print_table([*header, "ratio"], rows)
