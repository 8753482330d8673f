"""Figures 7 and 8: what must be learned for a network to match a kernel.

Every score is the paper's loss: the squared 2-Wasserstein distance per point, here on fresh points
and from the network's exact covariance.
"""

from functools import partial

import torch
from gpytorch.kernels import PeriodicKernel
from matplotlib.figure import Figure

from benchmarks.common import matern, print_table, transfer, with_values
from benchmarks.paper.deep_priors import matrix_root
from benchmarks.paper.keeping import kept
from pyro_gpprior import activations
from pyro_gpprior.transfer.losses import WassersteinLoss, squared_wasserstein

TRAINED = ["periodic", "mlp", "rational", "pwl"]
FIXED = ["relu", "tanh", "rbf", "matern"]
POINTS = 256
COLOURS = {"scales": "#E69F00", "activation": "#56B4E9", "bias": "#0072B2", "both": "#009E73"}


def uniform(count, half, size=1):
    return half * (2 * torch.rand(count, size, dtype=torch.float64) - 1)


def sampling_floor(covariance, draws=512):
    """What the paper's estimate of the loss gives for two sets of the GP's own draws."""
    first, second = torch.randn(2, draws, len(covariance)).double() @ matrix_root(covariance).T
    means = (first.mean(0) - second.mean(0)).square().mean().item()
    return means + squared_wasserstein(first.T.cov(), second.T.cov())


def loss_with_unit_bias(activation, kernel, size):
    """Refit an activation with all four variances at one, as Figure 7 holds them.

    ``transfer_prior`` drops the output bias instead, so it cannot do this.
    """

    def hidden_units(count):
        uniforms = torch.quasirandom.SobolEngine(size + 1, True, seed=count).draw(count)
        return torch.special.ndtri(uniforms.clamp(1e-6, 1 - 1e-6)).T

    def covariance(x, units):
        features = activation(x.float() @ units[1:] + units[0]).double()
        return 1 + features @ features.T / units.shape[1]

    torch.manual_seed(0)
    x, units = uniform(64, 3, size), hidden_units(2048)
    loss = WassersteinLoss(kernel(x).to_dense())
    parameters = activation.requires_grad_().parameters()
    optimiser = torch.optim.LBFGS(parameters, max_iter=50, line_search_fn="strong_wolfe")

    def closure():
        optimiser.zero_grad()
        (value := loss(covariance(x, units))).backward()
        return value

    optimiser.step(closure)
    with torch.no_grad():
        x = uniform(POINTS, 3, size)
        return squared_wasserstein(kernel(x).to_dense(), covariance(x, hidden_units(2**15)))


def matern_losses(size, name):
    """By what is learned, for one activation."""
    kernel = matern().requires_grad_(False)
    quick = {"num_steps": 80, "num_restarts": 1, "num_points": 64}
    fit = partial(transfer, kernel, (-3, 3), input_dim=size, activation=name, **quick)
    if name in FIXED:
        return {"scales": fit(learn=["scales"]).report.squared_wasserstein}
    alone = fit(learn=["activation"])
    return {
        "bias": loss_with_unit_bias(alone.activation, kernel, size),
        "activation": alone.report.squared_wasserstein,
        "both": fit().report.squared_wasserstein,
    }


def learning(plot=None, keep=""):
    """Figure 7: learning the scales, the activation or both, for Matérn 5/2 on [-3, 3]."""
    labels = {
        "scales": "scales",
        "bias": "activation, output bias 1",
        "activation": "activation, no output bias",
        "both": "both",
    }
    columns, floors, bounds = {}, [], []
    for size in (1, 16):
        losses = {
            name: kept(keep, f"learning, {size}, {name}", partial(matern_losses, size, name))
            for name in FIXED + TRAINED
        }
        columns[f"{size}-D"] = {
            (kind, name): row[kind]
            for kind in labels
            for name, row in losses.items()
            if kind in row
        }
        torch.manual_seed(0)
        covariance = matern()(uniform(POINTS, 3, size)).to_dense().detach()
        floors.append(sampling_floor(covariance))
        # A draw's average over the points has an sd of at least one under such a bias. The
        # distance between the two averages' distributions bounds that between the whole draws'.
        bounds.append((1 - covariance.mean().sqrt().item()) ** 2)
    rows = [
        [f"{labels[kind]}: {name}", *(column[kind, name] for column in columns.values())]
        for kind, name in columns["1-D"]
    ]
    rows += [["the least possible with output bias 1", *bounds], ["sampling floor", *floors]]
    print_table(["learned", *columns], rows)
    if plot:
        figure = Figure(figsize=(8, 4.2), layout="constrained")
        panels = figure.subplots(1, 2, sharex=True, sharey=True)
        for axes, (title, column), floor in zip(panels, columns.items(), floors, strict=True):
            colours = [COLOURS[kind] for kind, _ in column]
            axes.barh([row[0] for row in rows[:-2]], list(column.values()), color=colours)
            axes.axvline(floor, color="k", ls=":", label="sampling floor")
            axes.set(xscale="log", title=title, xlabel="squared W2 per point")
        axes.invert_yaxis()
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right")
        figure.savefig(plot, dpi=90)


class RawPeriodicKernel(PeriodicKernel):
    """A subclass is fitted on the raw inputs, as the paper fits this kernel."""


def periodic_fit(kernel, half, activation, **options):
    """The loss, and the covariance of the domain's middle with a grid."""
    prior = transfer(kernel, (-half, half), activation=activation, **options)
    grid = torch.linspace(-half, half, 201, dtype=torch.float64)
    return prior.report.squared_wasserstein, prior.covariance(grid[100:101], grid)[0]


def periodic(plot=None, steps=300, keep=""):
    """Figure 8: the periodic kernel on raw inputs, by the paper's estimator, on three domains."""
    values = {"lengthscale": 1.0, "period_length": 1.0}
    raw, usual = (with_values(kind(), **values) for kind in (RawPeriodicKernel, PeriodicKernel))
    torch.manual_seed(0)
    choices = {name: name for name in ("relu", "tanh", "rbf", "mlp")}
    choices["mlp, 1-10-10-1"] = activations.MLP(hidden_dims=(10, 10))
    choices["periodic"] = activations.Periodic(num_terms=10)
    papers = {"method": "monte_carlo", "num_steps": steps, "num_functions": 128, "width": 16}
    fits = {name: partial(periodic_fit, raw, activation=a, **papers) for name, a in choices.items()}
    fits["periodic, on the circle"] = partial(periodic_fit, usual, activation="periodic")
    halves = 0.5, 1.0, 3.0
    results = {
        name: [kept(keep, f"periodic, {steps}, {name}, {h}", partial(fit, h)) for h in halves]
        for name, fit in fits.items()
    }
    rows = [[name, *(loss for loss, _ in row)] for name, row in results.items()]
    torch.manual_seed(0)
    targets = [usual(uniform(POINTS, half)).to_dense().detach() for half in halves]
    rows.append(["sampling floor", *map(sampling_floor, targets)])
    print_table(["activation", *(f"[-{half:g}, {half:g}]" for half in halves)], rows)
    if plot:
        figure = Figure(figsize=(9, 3), layout="constrained")
        panels = figure.subplots(1, 3, sharey=True, width_ratios=[2, 3, 5])
        styles = {"periodic": "C0-", "mlp": "C1--", "periodic, on the circle": "k:"}
        for index, (axes, half) in enumerate(zip(panels, halves, strict=True)):
            grid = torch.linspace(-half, half, 201, dtype=torch.float64)
            exact = usual(grid[100:101], grid).to_dense().detach()[0]
            axes.plot(grid, exact, color="silver", lw=4, label="the kernel")
            for name, style in styles.items():
                axes.plot(grid, results[name][index][1], style, label=name)
            axes.set(xlabel="x")
        panels[0].set(ylabel="covariance of f(0) and f(x)")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
        figure.savefig(plot, dpi=90)
