"""The time and peak memory of prediction, by the public API alone, so that any release runs it.

``python benchmarks/prediction.py [case ...]`` gives each case a process of its own.
"""

import resource
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pyro
import pyro.distributions as dist
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel

from pyro_gpprior import GPPriorBNN, run_svi, transfer_prior

QUIET = {"disable_progbar": True}
FROZEN, SAMPLED = {"freeze_hidden": True}, {"freeze_hidden": False}
SCALE = dist.LogNormal(0.0, 0.3)
# The layer's options, the rows and the draws.
CASES = {
    "shared": (FROZEN, 100_000, 1000),
    "sampled-outputscale": (FROZEN | {"outputscale": SCALE}, 100_000, 1000),
    "shared-few-rows": (FROZEN, 100, 1000),
    "sampled-lengthscale": (FROZEN | {"lengthscale": SCALE}, 100_000, 50),
    "sampled-lengthscale-few-rows": (FROZEN | {"lengthscale": SCALE}, 100, 1000),
    "sampled-hidden": (SAMPLED, 10_000, 100),
    "sampled-hidden-few-rows": (SAMPLED, 100, 1000),
    "branching": (FROZEN | {"lengthscale": SCALE}, 100, 1000),
}


def measure(case):
    """CPU seconds of ``predict_moments`` on one thread, and the process's peak in megabytes."""
    options, rows, draws = CASES[case]
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    x = torch.randn(50, 4)
    prior = transfer_prior(ScaleKernel(MaternKernel(ard_num_dims=4)), (-3, 3), **QUIET)
    f = GPPriorBNN(prior, 256, name="f", **options)

    def model(x, y=None):
        noise = pyro.sample("noise", dist.LogNormal(-1.0, 0.3))
        scale = noise.item() if case == "branching" else noise
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x), scale), obs=y)

    guide = pyro.infer.autoguide.AutoNormal(model)
    posterior = run_svi(model, x, x[:, 0], guide=guide, num_steps=5, num_samples=draws, **QUIET)
    new, start = torch.randn(rows, 4), time.process_time()
    posterior.predict_moments(new, **QUIET)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


if __name__ == "__main__":
    print("| Case | Rows | Draws | Seconds | Peak MB |\n|---|---|---|---|---|")
    for case in sys.argv[1:] or CASES:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            seconds, peak = pool.submit(measure, case).result()
        _, rows, draws = CASES[case]
        print(f"| {case} | {rows:,} | {draws:,} | {seconds:.2f} | {peak:.0f} |", flush=True)
