"""The paper's Table 3: prior draws against the target GP's, on the 1-D regression task.

Run as ``python -m benchmarks.prior_samples DATA_FOLDER``; the folder holds ``regression_1d.csv``.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pandas as pd
import torch
from gpytorch.kernels import Kernel, RBFKernel
from torch import Tensor

import pyro_gpprior
from benchmarks.common import print_table
from benchmarks.deep_priors import BASELINES, covariance_root, fit_deep_prior
from pyro_gpprior.metrics import compare

# The lengthscale and the domain are in standardised units.
LENGTHSCALE = 0.6
DOMAIN = (-4.17, 2.45)
NUM_POINTS = 100
NUM_DRAWS = 1024
NUM_SETS = 5
WIDTH = 128

# Each call gives a fresh set of draws, (NUM_DRAWS, NUM_POINTS).
Sampler = Callable[[], Tensor]


def exact_gp(kernel: Kernel, grid: Tensor) -> Sampler:
    root = covariance_root(kernel, grid)
    return lambda: torch.randn(NUM_DRAWS, len(grid), dtype=root.dtype) @ root.T


def deep_network(name: str, kernel: Kernel, grid: Tensor) -> Sampler:
    return partial(fit_deep_prior(name, kernel, DOMAIN), grid, NUM_DRAWS)


def transferred(activation: str, kernel: Kernel, grid: Tensor) -> Sampler:
    prior = pyro_gpprior.transfer_prior(
        kernel, DOMAIN, activation=activation, seed=0, disable_progbar=True
    )
    return partial(prior.function_dist(grid, WIDTH).sample, (NUM_DRAWS,))


PRIORS = {
    "sampling floor (exact GP)": exact_gp,
    **{f"Tran et al., {name}": partial(deep_network, name) for name in BASELINES},
    **{f"ours, {name}": partial(transferred, name) for name in ("periodic", "mlp")},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_folder", type=Path)
    path = parser.parse_args().data_folder / "regression_1d.csv"
    if not path.is_file():
        parser.error(f"{path} does not exist; pass the folder that holds {path.name}")
    y = pd.read_csv(path)["y"].to_numpy()

    def in_original_units(draws: Tensor) -> Tensor:
        return y.mean() + y.std() * draws.double()

    torch.set_num_threads(1)
    kernel = RBFKernel().double()
    kernel.lengthscale = LENGTHSCALE
    grid = torch.linspace(*DOMAIN, NUM_POINTS, dtype=torch.float64)
    torch.manual_seed(0)
    sample_target = exact_gp(kernel, grid)
    targets = [in_original_units(sample_target()) for _ in range(NUM_SETS)]

    rows = []
    for name, fit in PRIORS.items():
        start = time.perf_counter()
        sample = fit(kernel, grid)
        seconds = time.perf_counter() - start
        # A row's draws depend on neither the other rows nor the targets' seed.
        torch.manual_seed(1)
        scores = pd.DataFrame(compare(in_original_units(sample()), target) for target in targets)
        rows.append([name, *scores.mean().tolist(), seconds])
    print_table(["prior", *scores.columns, "fitting seconds"], rows)


if __name__ == "__main__":
    main()
