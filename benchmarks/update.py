"""The cost of ``posterior.update`` for ten new rows, as a share of a refit of all the rows.

python -m benchmarks.update [--rows 5000] [--cases 0 1]
"""

import argparse
import statistics
import time

import pyro
import pyro.distributions as dist
import torch
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel

from pyro_gpprior import GPPriorBNN, run_svi, transfer_prior

QUIET = {"disable_progbar": True}
NEW_ROWS, UPDATES = 10, 5
ALL = ("noise", "lengthscale", "outputscale")
# The kernel, the number of inputs, and what is sampled.
CASES = [
    (RBFKernel, 1, ()),
    (RBFKernel, 1, ALL),
    (MaternKernel, 2, ALL),
    (MaternKernel, 2, (*ALL, "intercept")),
    (MaternKernel, 6, ALL),
]


def build(kernel, x, sampled):
    priors = {name: dist.LogNormal(0.0, 1.0) for name in ALL[1:] if name in sampled}
    f = GPPriorBNN(transfer_prior(ScaleKernel(kernel()), x, **QUIET), "auto", name="f", **priors)

    def model(x, y=None):
        noise = pyro.sample("noise", dist.HalfNormal(1.0)) if "noise" in sampled else 0.2
        level = pyro.sample("intercept", dist.Normal(0.0, 3.0)) if "intercept" in sampled else 0.0
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(level + f(x), noise), obs=y)

    return model


def timed(function, *args, **options):
    start = time.process_time()
    return function(*args, **options), time.process_time() - start


def compare(kernel, inputs, sampled, rows):
    """Each update's rows reach further out than all before them, so that it must add anchors."""
    torch.manual_seed(0)
    x = 6 * torch.rand(rows + UPDATES * NEW_ROWS, inputs) - 3
    x[rows:] *= 1.2 ** (1 + torch.arange(UPDATES).repeat_interleave(NEW_ROWS)[:, None])
    y = (2 * x).sin().sum(1) / inputs**0.5 + 0.2 * torch.randn(len(x))
    model = build(kernel, x, sampled)
    fitted = posterior = run_svi(model, x[:rows], y[:rows], **QUIET)
    _, refit = timed(run_svi, model, x[: rows + NEW_ROWS], y[: rows + NEW_ROWS], **QUIET)
    seconds = []
    for new in zip(x[rows:].split(NEW_ROWS), y[rows:].split(NEW_ROWS), strict=True):
        posterior, taken = timed(posterior.update, *new)
        seconds.append(taken)
    first, later = seconds[0], statistics.median(seconds[1:])
    print(
        f"| {kernel.__name__} | {inputs} | {', '.join(sampled) or 'nothing'} "
        f"| {fitted.method.split()[-4]} | {refit:.1f} | {first:.3f} | {refit / first:.0f} "
        f"| {refit / later:.0f} |",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)))
    options = parser.parse_args()
    print("| Kernel | Inputs | Sampled | Anchors | Refit, s | Update, s | Ratio | Later updates |")
    print("|---" * 8 + "|")
    for case in options.cases:
        compare(*CASES[case], options.rows)
