"""``predict_moments`` beside Pyro's ``Predictive``, each in a process of its own."""

import argparse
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

QUIET = {"disable_progbar": True}
FROZEN, SAMPLED = {"freeze_hidden": True}, {"freeze_hidden": False}
SCALE = dist.LogNormal(0.0, 0.3)
# The layer's options, the rows and the draws.
CASES = {
    "frozen": (FROZEN, 100_000, 1000),
    "frozen, sampled lengthscale": (FROZEN | {"lengthscale": SCALE}, 1000, 1000),
    "sampled": (SAMPLED, 1000, 1000),
}


def ours(model, posterior, new):
    posterior.predict_moments(new, **QUIET)


def by_pyro(model, posterior, new):
    """All the draws at once, which is its fastest way."""
    torch.std_mean(pyro.infer.Predictive(model, posterior.samples, parallel=True)(new)["y"], 0)


def measure(case, method, source=None):
    """CPU seconds on one thread, and the process's peak in gigabytes."""
    sys.path[:0] = [source] if source else []
    from pyro_gpprior import GPPriorBNN, run_svi, transfer_prior

    options, rows, draws = CASES[case]
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    x = torch.randn(50, 4)
    prior = transfer_prior(ScaleKernel(MaternKernel(ard_num_dims=4)), (-3, 3), **QUIET)
    f = GPPriorBNN(prior, 256, name="f", **options)

    def model(x, y=None):
        noise = pyro.sample("noise", dist.LogNormal(-1.0, 0.3))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x), noise), obs=y)

    guide = pyro.infer.autoguide.AutoNormal(model)
    posterior = run_svi(model, x, x[:, 0], guide=guide, num_steps=5, num_samples=draws, **QUIET)
    new, start = torch.randn(rows, 4), time.process_time()
    with torch.no_grad():
        method(model, posterior, new)
    return time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def main():
    from benchmarks.common import print_table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", help="a checkout of an earlier version, to compare with")
    release, rows = parser.parse_args().release, []
    methods = {"ours": (ours,), "Predictive": (by_pyro,)}
    methods |= {"the release": (ours, release)} if release else {}
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for case, (_, *sizes) in CASES.items():
            costs = {k: pool.submit(measure, case, *how).result() for k, how in methods.items()}
            for name, (seconds, peak) in costs.items():
                rows.append([case, *sizes, name, seconds, seconds / costs["ours"][0], peak])
    print_table(["layer", "rows", "draws", "method", "seconds", "over ours", "peak GB"], rows)


if __name__ == "__main__":
    main()
