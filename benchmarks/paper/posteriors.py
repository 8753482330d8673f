"""Figure 2, Appendix C and Table 4: posteriors on the 1-D task, deep priors against ours."""

import math
import sys
from functools import partial

import pyro
import pyro.distributions as dist
import torch
from matplotlib.figure import Figure
from pyro.ops.stats import split_gelman_rubin

from benchmarks.common import marginal_model, print_table, read_csv, regression_1d, rms
from benchmarks.paper.deep_priors import (
    ACTIVATIONS,
    BASELINES,
    KERNEL,
    Design,
    deep_prior,
    matrix_root,
)
from benchmarks.paper.keeping import kept
from benchmarks.paper.prior_samples import transferred
from pyro_gpprior import GPPriorBNN, metrics, run_nuts

NOISE = 0.1**0.5
CHAINS, DRAWS = 2, 100
DEPTHS = (1, 2, 3, 5)
# Activations and widths.
LAYERS = [("mlp", 128), ("periodic", 128), ("periodic", 1024)]
OURS = {f"transferred, {name}, {width}": (name, width) for name, width in LAYERS}


def deep_model(design, keep):
    network = deep_prior(design, keep)

    def model(x, y=None):
        mean = pyro.deterministic("f.value", network(x, 1)[0])
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, NOISE), obs=y)

    return model


def our_model(activation, width):
    return marginal_model(GPPriorBNN(transferred(activation), width, name="f"), NOISE)


def by_nuts(build, x, y, new):
    """Draws of the function at ``new``, chain after chain."""
    options = {"num_chains": CHAINS, "num_samples": DRAWS, "warmup_steps": 80, "max_tree_depth": 7}
    posterior = run_nuts(build(), x.float(), y.float(), **options, disable_progbar=True)
    print(posterior.method, file=sys.stderr)
    draws = posterior.predict(new.float(), return_sites=["f.value"], disable_progbar=True)
    return draws["f.value"].double()


def exactly(x, y, new, seed):
    """As many draws of the exact GP's posterior."""
    cross = KERNEL(x, new).to_dense()
    solved = torch.linalg.solve(KERNEL(x).to_dense() + NOISE**2 * torch.eye(len(x)), cross)
    root = matrix_root(KERNEL(new).to_dense() - cross.T @ solved)
    generator = torch.Generator().manual_seed(seed)
    return y @ solved + torch.randn(CHAINS * DRAWS, len(new), generator=generator).double() @ root.T


def samplers(designs, keep):
    """By name, a function from training rows and new inputs to posterior draws there."""
    builds = {name: partial(our_model, *layer) for name, layer in OURS.items()}
    builds |= {str(design): partial(deep_model, design, keep) for design in designs}
    by_name = {name: partial(by_nuts, build) for name, build in builds.items()}
    return {"exact GP": partial(exactly, seed=0)} | by_name


def on_all_rows(data, name, sampler, keep):
    """Draws on the grid and at the rows, given all the rows."""
    x, y, grid = regression_1d(data)
    draws = kept(keep, f"posterior of {name}", partial(sampler, x, y, torch.cat([grid, x])))
    return draws.split([len(grid), len(x)], 1)


def unit_of(data):
    return read_csv(data / "regression_1d.csv")[1].std().item()


def rmse_and_nll(draws, y, unit):
    log_density = dist.Normal(draws, NOISE).log_prob(y).logsumexp(0) - math.log(len(draws))
    return [unit * rms(draws.mean(0) - y), math.log(unit) - log_density.mean().item()]


def table_4(data, folds=0, keep=""):
    """Table 4, on the training rows. With folds, on held-out rows too."""
    (x, y, _), unit, rows = regression_1d(data), unit_of(data), []
    for name, sampler in samplers(BASELINES, keep).items():
        rows.append([name, *rmse_and_nll(on_all_rows(data, name, sampler, keep)[1], y, unit)])
        draws = torch.empty(CHAINS * DRAWS, len(x), dtype=y.dtype)
        for fold in range(folds):
            held = torch.arange(len(x)) % folds == fold
            predict = partial(sampler, x[~held], y[~held], x[held])
            draws[:, held] = kept(keep, f"fold {fold} of {folds} of {name}", predict)
        if folds:
            rows[-1] += rmse_and_nll(draws, y, unit)
    print_table(["prior", "RMSE", "NLL", *["held-out RMSE", "held-out NLL"] * bool(folds)], rows)


def depth(data, plot=None, keep=""):
    """Figure 2 and Appendix C: the posterior against the GP's, by depth and width."""
    (x, y, grid), unit = regression_1d(data), unit_of(data)
    ordered = x.flatten().sort().values
    widest = ordered.diff().argmax()
    gap = (grid[:, 0] > ordered[widest]) & (grid[:, 0] < ordered[widest + 1])
    targets = [unit * exactly(x, y, grid, seed) for seed in range(1, 6)]

    def distance(draws, points):
        pairs = [(unit * draws[:, points], target[:, points]) for target in targets]
        return sum(metrics.wasserstein(*pair, order=1) for pair in pairs) / len(pairs)

    families = "Gaussian", "flow"
    designs = [Design(f, d, a) for a in ACTIVATIONS for f in families for d in DEPTHS]
    designs += [Design("cold flow", d) for d in DEPTHS]
    designs += [Design(family, 1, width=1024) for family in (*families, "cold flow")]
    scores = {}
    for name, sampler in samplers(designs, keep).items():
        on_grid, at_rows = on_all_rows(data, name, sampler, keep)
        r_hat = split_gelman_rubin(on_grid.reshape(CHAINS, DRAWS, -1)).max().item()
        distances = distance(on_grid, gap), distance(on_grid, slice(None))
        scores[name] = [*distances, *rmse_and_nll(at_rows, y, unit), r_hat]
    header = ["prior", "W1 in the gap", "W1 on the grid", "RMSE", "NLL", "R-hat"]
    print_table(header, [[name, *row] for name, row in scores.items()])
    if plot:
        draw_depths(scores, families, plot)


def draw_depths(scores, families, path):
    figure = Figure(figsize=(9, 5.6), layout="constrained")
    panels = figure.subplots(2, 2, sharex=True, sharey="col")
    columns = {"W1 in the gap": 0, "training RMSE": 2}
    looks = [("#0072B2", "o"), ("#009E73", "s"), ("#D55E00", "^")]
    for family, row in zip(families, panels, strict=True):
        for axes, (title, column) in zip(row, columns.items(), strict=True):
            for activation, (colour, marker) in zip(ACTIVATIONS, looks, strict=True):
                values = [scores[str(Design(family, d, activation))][column] for d in DEPTHS]
                axes.plot(DEPTHS, values, color=colour, marker=marker, label=activation)
            if family == "flow":
                values = [scores[str(Design("cold flow", d))][column] for d in DEPTHS]
                axes.plot(
                    DEPTHS, values, "o--", color=looks[0][0], mfc="w", label="tanh, cold start"
                )
            for name, style in (
                ("transferred, mlp, 128", "--"),
                ("transferred, periodic, 1024", "-"),
            ):
                axes.axhline(scores[name][column], color="k", ls=style, lw=1, label=name)
            floor = scores["exact GP"][column]
            axes.axhline(floor, color="grey", ls=":", label="exact GP")
            axes.set(title=f"{family} prior", ylabel=title, xticks=DEPTHS)
    for axes in panels[1]:
        axes.set_xlabel("hidden layers")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(path, dpi=90)
