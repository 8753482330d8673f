"""Figure 3 and Table 6: class probabilities on the banana data against the exact GP's."""

from functools import partial

import pyro
import pyro.distributions as dist
import torch
from matplotlib.figure import Figure
from torch import nn

from benchmarks.common import gp_classifier, matern, print_table, read_csv, transfer
from benchmarks.paper.keeping import kept
from pyro_gpprior import GPPriorBNN, activations, metrics, run_nuts

EDGE, SIDE = 3.75, 100
CHAINS, DRAWS = 2, 300
KERNEL = matern().requires_grad_(False)
DROPOUT = 0.2


def by_nuts(x, y, grid, width, **options):
    """Draws of the class probability under a transferred prior, and the chains' diagnostics."""
    prior = transfer(KERNEL, (-EDGE, EDGE), input_dim=2, **options)
    f = GPPriorBNN(prior, width, name="f", freeze_hidden=False)
    # Scales that are not learned are one. The paper's output bias is among them, and ours is not.
    needs_bias = "output_bias" not in prior.scales and "scales" not in options.get(
        "learn", ["scales"]
    )

    def model(x, y=None):
        bias = pyro.sample("bias", dist.Normal(0.0, 1.0)) if needs_bias else 0.0
        with pyro.plate("data", len(x)):
            logits = f(x) + bias
            pyro.deterministic("p", logits.sigmoid(), event_dim=0)
            pyro.sample("y", dist.Bernoulli(logits=logits), obs=y)

    sizes = {"num_chains": CHAINS, "num_samples": DRAWS // CHAINS, "warmup_steps": 80}
    posterior = run_nuts(model, x, y, **sizes, max_tree_depth=6, disable_progbar=True)
    table = posterior.summary(disable_progbar=True)
    draws = posterior.predict(grid, return_sites=["p"], disable_progbar=True)["p"]
    return draws, [float(table["r_hat"].max()), round(table["ess_bulk"].min()), posterior.method]


def by_dropout(x, y, grid, width, num_steps=2000):
    """Meronen's activation, trained with dropout. Each draw keeps one mask over the whole grid."""
    torch.manual_seed(0)
    hidden = nn.Sequential(nn.Linear(2, width), activations.Matern(nu=2.5))
    output = nn.Linear(width, 1)
    optimiser = torch.optim.Adam([*hidden.parameters(), *output.parameters()], 0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, num_steps)
    for _ in range(num_steps):
        logits = output(nn.functional.dropout(hidden(x), DROPOUT))[:, 0]
        optimiser.zero_grad()
        nn.functional.binary_cross_entropy_with_logits(logits, y).backward()
        optimiser.step()
        schedule.step()
    with torch.no_grad():
        weights = nn.functional.dropout(output.weight.expand(DRAWS, -1), DROPOUT)
        return (weights @ hidden(grid).T + output.bias).sigmoid(), ["", "", "MC dropout"]


def banana(data, plot=None, width=256, keep=""):
    """Figure 3 and Table 6: learned activations against Meronen's, by NUTS and by MC dropout."""
    x, y = read_csv(data / "banana.csv")
    axis = torch.linspace(-EDGE, EDGE, SIDE, dtype=torch.float64)
    grid = torch.cartesian_prod(axis, axis)
    exact = kept(keep, "banana, GP", lambda: gp_classifier(KERNEL, x, y, grid, 2 * DRAWS).float())
    problem = x.float(), y.float(), grid.float()
    nuts = partial(by_nuts, *problem, width)
    methods = {
        "Meronen's, MC dropout, 50 units": partial(by_dropout, *problem, 50),
        "Meronen's, MC dropout": partial(by_dropout, *problem, width),
        "Meronen's, unit scales": partial(nuts, activation="matern", learn=["activation"]),
        "Meronen's, learned scales": partial(nuts, activation="matern", learn=["scales"]),
        "transferred, mlp": partial(nuts, activation="mlp"),
        "transferred, periodic": partial(nuts, activation="periodic"),
    }
    results = {"exact GP": (exact[:DRAWS], ["", "", "the sampling floor"])}
    results |= {name: kept(keep, f"banana, {width}, {name}", run) for name, run in methods.items()}
    rows = []
    for name, (draws, notes) in results.items():
        scores = metrics.compare(draws, exact[DRAWS:])
        rows.append([name, *scores.values(), *notes])
    print_table(["model", *scores, "R-hat", "ESS", "method"], rows)
    if plot:
        shown = ["exact GP", "transferred, mlp"]
        shown += ["Meronen's, MC dropout, 50 units", "Meronen's, learned scales"]
        draw({name: results[name][0] for name in shown}, x, y, plot)


def draw(probabilities, x, y, path):
    figure = Figure(figsize=(9.6, 6.6), layout="constrained")
    panels = figure.subplots(3, len(probabilities), sharex=True, sharey=True)
    # The variance of a label is p (1 - p) at the mean. That of p is its epistemic part.
    measures = {
        "class probability": (lambda p: p.mean(0), "RdBu_r", 1.0),
        "total variance": (lambda p: p.mean(0) * (1 - p.mean(0)), "viridis", 0.25),
        "epistemic variance": (lambda p: p.var(0), "viridis", 0.1),
    }
    for row, (label, (measure, colours, top)) in zip(panels, measures.items(), strict=True):
        for axes, draws in zip(row, probabilities.values(), strict=True):
            values = measure(draws).reshape(SIDE, SIDE).T
            image = axes.imshow(
                values, colours, vmin=0, vmax=top, origin="lower", extent=(-EDGE, EDGE) * 2
            )
        figure.colorbar(image, ax=row, label=label, extend="max" if top == 0.1 else "neither")
    for axes, name in zip(panels[0], probabilities, strict=True):
        axes.scatter(*x.T, s=2, c=["black" if label else "white" for label in y], linewidths=0)
        axes.set_title(name.replace(", ", ",\n", 1), fontsize=10)
    figure.savefig(path, dpi=85)
