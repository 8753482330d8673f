"""What the benchmarks share: arguments, data, kernels, timing and tables."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from gpytorch import kernels

from pyro_gpprior._exact_gp import dense_matrix


def print_table(header, rows):
    def cell(value):
        return f"{value:.4g}" if isinstance(value, float) else str(value)

    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(cell, row)) + " |")
    print(flush=True)


def data_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    return parser


def run_chosen(description, tables):
    """A command line with one subcommand for each function in ``tables``."""
    parser = argparse.ArgumentParser(description=description)
    commands = parser.add_subparsers(required=True)
    for table in tables:
        command = commands.add_parser(table.__name__, help=table.__doc__)
        names = table.__code__.co_varnames[: table.__code__.co_argcount]
        if "data" in names:
            command.add_argument("data", type=Path, help="the folder that holds the data sets")
        if "plot" in names:
            command.add_argument("--plot", type=Path, help="where to save the figure")
        command.set_defaults(table=table)
    arguments = vars(parser.parse_args())
    arguments.pop("table")(**arguments)


def read_csv(path):
    table = torch.tensor(np.loadtxt(path, delimiter=",", skiprows=1))
    return table[:, :-1], table[:, -1]


def regression_1d(folder):
    """The standardised rows, and the grid on which the paper compares functions."""
    x, y = read_csv(folder / "regression_1d.csv")
    grid = torch.linspace(-4.17, 2.45, 100, dtype=torch.float64)[:, None]
    return (x - x.mean()) / x.std(), (y - y.mean()) / y.std(), grid


def uci_split(folder, name, split):
    """Training and test rows, standardised on the former, and the target's unit."""
    x, y = read_csv(folder / "uci" / name / "data.csv")
    line = (folder / "uci" / name / "test_rows.txt").read_text().splitlines()[split]
    train = torch.ones(len(x), dtype=torch.bool)
    train[[int(row) for row in line.replace(",", " ").split()]] = False
    unit = y[train].std()
    x, y = (x - x[train].mean(0)) / x[train].std(0), (y - y[train].mean()) / unit
    return x[train], y[train], x[~train], y[~train], unit.item()


def with_values(kernel, **values):
    """GPyTorch's constructors ignore values, so set them afterwards."""
    kernel = kernel.double()
    for name, value in values.items():
        setattr(kernel, name, value)
    return kernel


def matern(nu=2.5, lengthscale=1.0, **options):
    return with_values(kernels.MaternKernel(**options), nu=nu, lengthscale=lengthscale)


def rbf(lengthscale=1.0, **options):
    return with_values(kernels.RBFKernel(**options), lengthscale=lengthscale)


@torch.no_grad()
def covariance_error(prior, kernel, x, **hyperparameters):
    exact = dense_matrix(kernel, x)
    return float((prior.covariance(x, **hyperparameters) - exact).norm() / exact.norm())


def maximise_evidence(kernel, x, y, noise_scale=None):
    """Fit an exact GP's hyperparameters in place, and its noise too unless that is given."""
    log_noise = torch.tensor(noise_scale or 0.3, dtype=torch.float64).log()
    free = [*kernel.parameters(), *([] if noise_scale else [log_noise.requires_grad_()])]
    optimiser = torch.optim.LBFGS(free, max_iter=100, line_search_fn="strong_wolfe")

    def loss():
        optimiser.zero_grad()
        covariance = kernel(x).to_dense() + (2 * log_noise).exp() * torch.eye(len(x))
        root = torch.linalg.cholesky(covariance)
        value = -torch.distributions.MultivariateNormal(0 * y, scale_tril=root).log_prob(y)
        value.backward()
        return value

    optimiser.step(loss)
    return log_noise.exp().item()


def rms(values):
    return float(values.square().mean().sqrt())


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start
