"""What the benchmarks share: arguments, data, an exact GP, timing and tables."""

import argparse
import time
from pathlib import Path

import numpy as np
import torch
from gpytorch import kernels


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


def read_csv(path):
    table = torch.tensor(np.loadtxt(path, delimiter=",", skiprows=1))
    return table[:, :-1], table[:, -1]


def regression_1d(folder):
    """The standardised rows, and the grid on which the paper compares functions."""
    x, y = read_csv(folder / "regression_1d.csv")
    grid = torch.linspace(-4.17, 2.45, 100, dtype=torch.float64)[:, None]
    return (x - x.mean()) / x.std(), (y - y.mean()) / y.std(), grid


def with_values(kernel, **values):
    """GPyTorch's constructors ignore values, so set them afterwards."""
    for name, value in values.items():
        setattr(kernel, name, value)
    return kernel


def matern(nu=2.5, lengthscale=1.0, **options):
    return with_values(kernels.MaternKernel(nu=nu, **options).double(), lengthscale=lengthscale)


def rbf(lengthscale=1.0, **options):
    return with_values(kernels.RBFKernel(**options).double(), lengthscale=lengthscale)


@torch.no_grad()
def covariance_error(prior, kernel, x, **hyperparameters):
    exact = kernel(x).to_dense()
    return float((prior.covariance(x, **hyperparameters) - exact).norm() / exact.norm())


def timed(function, *args, **kwargs):
    start = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - start
