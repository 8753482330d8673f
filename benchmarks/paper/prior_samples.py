"""Table 3: prior draws against the target GP's, on the 1-D regression task."""

from functools import cache, partial

import pandas as pd
import torch

from benchmarks.common import print_table, read_csv, regression_1d, transfer
from benchmarks.paper.deep_priors import BASELINES, DOMAIN, KERNEL, deep_prior, matrix_root
from pyro_gpprior.metrics import compare

NUM_DRAWS = 1024
NUM_SETS = 3
WIDTH = 128


@cache
def transferred(activation):
    return transfer(KERNEL, DOMAIN, activation=activation)


def table_3(data, keep=""):
    """Table 3: draws of each prior against the GP's, in the data's units."""
    grid, y = regression_1d(data)[2], read_csv(data / "regression_1d.csv")[1]
    root = matrix_root(KERNEL(grid).to_dense())

    def exact_gp():
        return torch.randn(NUM_DRAWS, len(grid), dtype=root.dtype) @ root.T

    def in_original_units(draws):
        return y.mean() + y.std() * draws.double()

    samplers = {"sampling floor (exact GP)": exact_gp}
    for design in BASELINES:
        samplers[f"Tran et al., {design}"] = partial(deep_prior(design, keep), grid, NUM_DRAWS)
    for name in ("mlp", "periodic"):
        functions = transferred(name).function_dist(grid.float(), WIDTH)
        samplers[f"transferred, {name}"] = partial(functions.sample, (NUM_DRAWS,))

    torch.manual_seed(0)
    targets, rows = [in_original_units(exact_gp()) for _ in range(NUM_SETS)], []
    for name, sample in samplers.items():
        # A row's draws depend on neither the other rows nor the targets' seed.
        torch.manual_seed(1)
        scores = pd.DataFrame(compare(in_original_units(sample()), target) for target in targets)
        rows.append([name, *scores.mean().tolist()])
    print_table(["prior", *scores.columns], rows)
