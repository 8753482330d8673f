"""How close and how fast a transfer is."""

from functools import partial

import torch
from gpytorch import kernels

from benchmarks.common import (
    covariance_error,
    matern,
    print_table,
    rbf,
    run_chosen,
    timed,
    transfer,
    with_values,
)

GRID = torch.linspace(-3, 3, 256, dtype=torch.float64)[:, None]
TRAINED = ["periodic", "mlp", "rational", "pwl"]


def activations():
    """Matérn 5/2 on [-3, 3] with each trained activation, worst of three seeds."""
    rows = []
    for name in TRAINED:
        fits = [timed(transfer, matern(), (-3, 3), activation=name, seed=s) for s in range(3)]
        error = max(covariance_error(prior, matern(), GRID) for prior, _ in fits)
        rows.append([name, f"{error:.2%}", f"{max(seconds for _, seconds in fits):.1f}"])
    print_table(["activation", "relative error", "seconds"], rows)


def dimensions():
    """The periodic activation for each kernel in 1 to 64 dimensions."""
    torch.manual_seed(0)
    targets = {"RBF": rbf(), **{f"Matérn {2 * nu:g}/2": matern(nu) for nu in (2.5, 1.5, 0.5)}}
    targets["rational quadratic"] = with_values(kernels.RQKernel(), lengthscale=1.0, alpha=1.0)
    sizes, rows = (1, 2, 16, 64), []
    for name, kernel in targets.items():
        errors = []
        for size in sizes:
            half = (
                3.0 if size == 1 else 2.5 / size**0.5
            )  # Typical pairs are two lengthscales apart.
            prior = transfer(kernel, (-half, half), input_dim=size)
            x = half * (2 * torch.rand(256, size, dtype=torch.float64) - 1)
            errors.append(f"{covariance_error(prior, kernel, x):.2%}")
        rows.append([name, *errors, prior.activation.num_terms])
    print_table(["kernel", *(f"{size}-D" for size in sizes), "terms"], rows)


def speed():
    """The default against 4,000 steps of the paper's estimator, of which a few are timed."""
    prior, seconds = timed(transfer, matern(), (-3, 3))
    rows = [["default", f"{seconds:.2f}", 1, f"{covariance_error(prior, matern(), GRID):.2%}"]]
    paper = partial(transfer, method="monte_carlo", num_points=512, num_functions=128, width=128)
    short, long = (timed(paper, matern(), (-3, 3), num_steps=steps)[1] for steps in (1, 21))
    total = (long - short) / 20 * 4000
    rows.append(["the paper's setting", f"{total:.0f}", f"{total / seconds:.0f}", "not run"])
    small, taken = timed(transfer, matern(), (-3, 3), method="monte_carlo")
    error = f"{covariance_error(small, matern(), GRID):.2%}"
    rows.append(["monte_carlo's defaults", f"{taken:.0f}", f"{taken / seconds:.0f}", error])
    print_table(["method", "seconds", "times the default", "relative error"], rows)


def algebra():
    """Each kernel against GPyTorch's own matrix, on fresh points in two dimensions."""
    torch.manual_seed(0)
    x = 6 * torch.rand(256, 2, dtype=torch.float64) - 3
    targets = {
        "RBF, ARD": kernels.RBFKernel(ard_num_dims=2),
        "Matérn 5/2": matern(2.5),
        "Matérn 3/2": matern(1.5),
        "Matérn 1/2": matern(0.5),
        "rational quadratic": kernels.RQKernel(),
        "periodic": kernels.PeriodicKernel(),
        "cosine": kernels.CosineKernel(active_dims=[0]),
        "spectral mixture": kernels.SpectralMixtureKernel(3, ard_num_dims=2),
        "linear": kernels.LinearKernel(),
        "polynomial, cubic": kernels.PolynomialKernel(3),
        "constant": kernels.ConstantKernel(),
        "(linear + RBF) * Matérn 3/2": (kernels.LinearKernel() + rbf())
        * matern(1.5, active_dims=[1]),
        "multitask Matérn 5/2": kernels.MultitaskKernel(matern(), num_tasks=3),
    }
    rows = []
    for name, kernel in targets.items():
        prior = transfer(kernel.double(), (-3, 3), input_dim=2)
        rows.append([name, len(prior.report.blocks), f"{covariance_error(prior, kernel, x):.2%}"])
    print_table(["kernel", "blocks", "relative error"], rows)


if __name__ == "__main__":
    run_chosen(__doc__, [activations, dimensions, algebra, speed])
