"""How close and how fast a transfer is."""

import statistics
import warnings
from functools import partial

import torch
from gpytorch import kernels
from matplotlib.figure import Figure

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
from pyro_gpprior.transfer.losses import squared_wasserstein

GRID = torch.linspace(-3, 3, 256, dtype=torch.float64)[:, None]
TRAINED = ["periodic", "mlp", "rational", "pwl"]
FIXED = ["relu", "tanh", "rbf", "swish", "matern"]


def activations():
    """Matérn 5/2 on [-3, 3] with each trained activation, worst of five seeds."""
    rows = []
    for name in TRAINED:
        fits = [timed(transfer, matern(), (-3, 3), activation=name, seed=s) for s in range(5)]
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
    """The default against the paper's estimator and setting, whose steps are timed and scaled."""
    prior, seconds = timed(transfer, matern(), (-3, 3))
    rows = [["default", f"{seconds:.2f}", 1, f"{covariance_error(prior, matern(), GRID):.2%}"]]
    paper = partial(transfer, method="monte_carlo", num_points=512, num_functions=512, width=128)
    for name in ("periodic", "mlp"):
        short, long = (
            timed(paper, matern(), (-3, 3), activation=name, num_steps=n)[1] for n in (1, 5)
        )
        total = (long - short) / 4 * 2001
        rows.append(
            [f"paper's setting, {name}", f"{total:.0f}", f"{total / seconds:.0f}", "not run"]
        )
        small, taken = timed(transfer, matern(), (-3, 3), activation=name, method="monte_carlo")
        error = f"{covariance_error(small, matern(), GRID):.2%}"
        rows.append(
            [f"monte_carlo defaults, {name}", f"{taken:.0f}", f"{taken / seconds:.0f}", error]
        )
    print_table(["method", "seconds", "times the default", "relative error"], rows)


def shift(plot):
    """Figure 4: the error as the inputs move away from the fitted domain."""
    shifts, rows = [0, 1, 2, 5, 10, 20, 40, 80], []
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.subplots()
    exact = matern()(GRID).to_dense().detach()
    for name, style in (("periodic", "o-"), ("mlp", "s--")):
        prior = transfer(matern(), (-3, 3), activation=name)
        errors = [covariance_error(prior, matern(), GRID + s) for s in shifts]
        distances = [squared_wasserstein(exact, prior.covariance(GRID + s)) for s in shifts]
        rows.append([f"{name}, relative error", *(f"{error:.2%}" for error in errors)])
        rows.append([f"{name}, squared W2", *(f"{distance:.2g}" for distance in distances)])
        axes.semilogy(shifts, errors, style, label=name)
    print_table(["shift", *shifts], rows)
    axes.set(xlabel="shift of [-3, 3]", ylabel="relative covariance error")
    axes.legend(title="activation")
    if plot:
        figure.savefig(plot, dpi=90)


class RawPeriodicKernel(kernels.PeriodicKernel):
    """A subclass is fitted on the raw inputs, as the paper fits this kernel."""


def learning(plot):
    """Figures 7 and 8: learning the scales, the activation or both. Median of three seeds."""
    periodic = {"lengthscale": 1.0, "period_length": 1.0}
    problems = {
        "Matérn, 1-D": (matern(), (-3, 3)),
        "Matérn, 16-D": (matern(), ([-0.625] * 16, [0.625] * 16)),
        "periodic, raw inputs": (with_values(RawPeriodicKernel(), **periodic), (-3, 3)),
        "periodic, on the circle": (
            with_values(kernels.PeriodicKernel(), **periodic),
            (-3, 3),
        ),
    }
    settings = {f"scales, {name}": (name, ("scales",)) for name in FIXED}
    settings |= {f"activation, {name}": (name, ("activation",)) for name in TRAINED}
    settings |= {f"both, {name}": (name, ("scales", "activation")) for name in TRAINED}
    quick = partial(transfer, num_steps=80, num_restarts=1, num_points=64)
    errors = {
        label: [
            statistics.median(
                quick(*problem, activation=name, learn=learn, seed=seed).report.relative_error
                for seed in range(3)
            )
            for problem in problems.values()
        ]
        for label, (name, learn) in settings.items()
    }
    rows = [[label, *(f"{error:.1%}" for error in row)] for label, row in errors.items()]
    print_table(["learned, activation", *problems], rows)
    figure = Figure(figsize=(11, 4), layout="constrained")
    colours = {"scales": "#E69F00", "activation": "#56B4E9", "both": "#009E73"}
    for column, (axes, title) in enumerate(
        zip(figure.subplots(1, 4, sharey=True), problems, strict=True)
    ):
        values = [max(row[column], 2e-4) for row in errors.values()]
        axes.barh(list(errors), values, color=[colours[label.split(",")[0]] for label in errors])
        axes.set(xscale="log", xlim=(1e-4, 3), title=title, xlabel="relative covariance error")
    axes.invert_yaxis()
    if plot:
        figure.savefig(plot, dpi=90)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "The fit is poor")
    run_chosen(__doc__, [activations, dimensions, speed, shift, learning])
