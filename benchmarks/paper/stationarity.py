"""Figure 4: a prior's error as the inputs move away from the fitted domain."""

import torch
from matplotlib.figure import Figure

from benchmarks.common import matern, print_table, transfer
from pyro_gpprior.transfer.losses import squared_wasserstein

SHIFTS = [0, 1, 2, 5, 10, 20, 40, 80]


def shift(plot=None):
    """Figure 4: the paper's loss on shifted inputs, for the periodic activation and a network."""
    grid, losses = torch.linspace(-3, 3, 128, dtype=torch.float64)[:, None], {}
    exact = matern()(grid).to_dense().detach()
    for name in ("periodic", "mlp"):
        prior = transfer(matern(), (-3, 3), activation=name)
        losses[name] = [squared_wasserstein(exact, prior.covariance(grid + s)) for s in SHIFTS]
    print_table(["shift", *SHIFTS], [[name, *row] for name, row in losses.items()])
    if plot:
        figure = Figure(figsize=(6, 3), layout="constrained")
        axes = figure.subplots()
        for (name, row), style in zip(losses.items(), ("o-", "s--"), strict=True):
            axes.semilogy(SHIFTS, row, style, label=name)
        axes.set(xlabel="shift of [-3, 3]", ylabel="squared W2 per point")
        axes.legend(title="activation")
        figure.savefig(plot, dpi=90)
