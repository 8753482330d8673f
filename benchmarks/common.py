"""What the benchmarks share: arguments, data, kernels, timing and tables."""

import argparse
import inspect
import time
from functools import partial
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from gpytorch import kernels

from pyro_gpprior import transfer_prior
from pyro_gpprior._util.exact_gp import dense_matrix

transfer = partial(transfer_prior, disable_progbar=True)
# Repeated rows would drive it to zero.
SMALLEST_NOISE = 0.01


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
        for name, parameter in inspect.signature(table).parameters.items():
            flag, default = f"--{name.replace('_', '-')}", parameter.default
            if name == "data":
                command.add_argument(name, type=Path, help="the folder that holds the data sets")
            elif name == "plot":
                command.add_argument(flag, type=Path, help="where to save the figure")
            elif default is False:
                command.add_argument(flag, action="store_true")
            else:
                command.add_argument(flag, type=type(default), default=default)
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


def plain_model(f, noise=None):
    def model(x, y=None):
        scale = noise or pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("data", len(x)):
            mean = pyro.deterministic("mean", f(x), event_dim=0)
            pyro.sample("y", dist.Normal(mean, scale), obs=y)

    return model


def marginal_model(f, noise=None):
    def model(x, y=None):
        scale = noise or pyro.sample("noise", dist.HalfNormal(1.0))
        pyro.sample("y", f.marginal(x, scale), obs=y)

    return model


@torch.no_grad()
def covariance_error(prior, kernel, x, **hyperparameters):
    exact = dense_matrix(kernel, x)
    return float((prior.covariance(x, **hyperparameters) - exact).norm() / exact.norm())


def maximise_evidence(kernel, x, y, noise_scale=None):
    """Fit an exact GP's hyperparameters in place, and its noise too unless that is given.

    Any priors that the kernel has count too.
    """
    raw_noise = torch.tensor(-1.5, dtype=torch.float64, requires_grad=True)
    optimiser = torch.optim.LBFGS(
        [*kernel.parameters(), raw_noise],
        max_iter=60,
        tolerance_change=1e-3,
        line_search_fn="strong_wolfe",
    )

    def noise():
        return noise_scale or SMALLEST_NOISE + raw_noise.exp()

    def loss():
        optimiser.zero_grad()
        covariance = kernel(x).to_dense() + noise() ** 2 * torch.eye(len(x))
        with torch.no_grad():
            root, failed = torch.linalg.cholesky_ex(covariance)
            if failed:
                return torch.tensor(1e6)  # The line search has gone too far.
            precision = torch.cholesky_inverse(root)
            solved = precision @ y
        priors = [prior.log_prob(get(part)) for _, part, prior, get, _ in kernel.named_priors()]
        penalty = -sum(log_prob.sum() for log_prob in priors)
        ((covariance * (precision - solved.outer(solved))).sum() / 2 + penalty).backward()
        return (y @ solved / 2 + root.diagonal().log().sum() + penalty).detach()

    optimiser.step(loss)
    return noise_scale or noise().item()


def gp_classifier(kernel, x, y, new, count):
    """Class probabilities under the exact GP, by elliptical slice sampling."""
    torch.manual_seed(0)
    root = torch.linalg.cholesky(kernel(x).to_dense() + 1e-8 * torch.eye(len(x)))
    f, kept, thinning = torch.zeros_like(y), [], 100

    def log_likelihood(f):
        return torch.nn.functional.logsigmoid((2 * y - 1) * f).sum()

    for step in range(-20 * thinning, count * thinning):
        other, level = root @ torch.randn_like(y), log_likelihood(f) + torch.rand(()).log()
        angle = 2 * torch.pi * torch.rand(())
        low, high = angle - 2 * torch.pi, angle
        while log_likelihood(proposal := f * angle.cos() + other * angle.sin()) <= level:
            low, high = (angle, high) if angle < 0 else (low, angle)
            angle = low + (high - low) * torch.rand(())
        f = proposal
        if step >= 0 and step % thinning == 0:
            kept.append(f)
    cross = torch.linalg.solve_triangular(root, kernel(x, new).to_dense(), upper=False)
    mean = torch.linalg.solve_triangular(root, torch.stack(kept).T, upper=False).T @ cross
    rest = kernel(new).to_dense() - cross.T @ cross + 1e-6 * torch.eye(len(new))
    return (mean + torch.randn_like(mean) @ torch.linalg.cholesky(rest).T).sigmoid()


def rms(values):
    return float(values.square().mean().sqrt())


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start
