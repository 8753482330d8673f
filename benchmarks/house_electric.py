"""SVI on all of HouseElectric's training rows, scored on all its test rows."""

import itertools
import resource
import time
import warnings
from collections import defaultdict
from functools import partial

from pyro.nn import PyroParam

from benchmarks import svgp
from benchmarks.common import matern, print_table, run_chosen, timed, transfer
from benchmarks.house_models import (
    additive_model,
    fit,
    load,
    readme_model,
    regression,
    scores,
)
from pyro_gpprior import AutoRealNVP, GPPriorBNN, activations

HEADER = ["RMSE", "NLL", "seconds"]
SHORT_FIT = 1500


def flow(model, **size):
    return {"guide": AutoRealNVP(model, **size)}


def measure(model, rows, **options):
    x, y, x_test, y_test = rows
    posterior, seconds = timed(fit, model, x, y, **options)
    rmse, nll = scores(posterior, x_test, y_test)
    return [f"{rmse:.4f}", f"{nll:.3f}", round(seconds), len(posterior.losses)]


def report(name, build, data, seed, device, options=lambda model: {}):
    rows = load(data, seed, device)
    model = build(rows[0])
    result = measure(model, rows, seed=seed, **options(model))
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print_table(["model", "seed", *HEADER, "steps", "peak GB"], [[name, seed, *result, gigabytes]])


def default(data, seed=0, device="cpu"):
    """The README's model, with nothing set but the batch size."""
    report("default", readme_model, data, seed, device)


def realnvp(data, seed=0, device="cpu"):
    """The same model under the flow."""
    report("AutoRealNVP", readme_model, data, seed, device, lambda m: flow(m) | {"num_steps": 8000})


def best(data, seed=0, device="cpu", width=1024, varying_noise=False):
    """Two additive blocks."""
    build = partial(additive_model, width=width, varying_noise=varying_noise)
    report(f"additive, width 64 + {width}", build, data, seed, device)


def variations(data):
    """Table 2 and Figure 6, at the paper's width of 128 and 1,500 steps."""
    warnings.filterwarnings("ignore", "SVI has not converged")
    rows = load(data, 0)
    x, y = rows[:2]

    def layer(prior, **hyperparameters):
        return regression(GPPriorBNN(prior, 128, name="f", **hyperparameters))

    prior = transfer(matern(1.5), x)
    search = fit(layer(prior, lengthscale=PyroParam(4.0)), x, y, num_steps=SHORT_FIT)
    learned = search.params["f.lengthscale"].item()
    conditioned = transfer(
        lambda lengthscale: matern(1.5, lengthscale), x, condition_on={"lengthscale": (0.4, 40.0)}
    )
    network = transfer(matern(1.5, learned), x, activation=activations.MLP(hidden_dims=(10, 10)))
    base = layer(prior, lengthscale=learned)
    models = {
        f"learned lengthscale, {learned:.1f}": (base, {}),
        "`beta` 0.4": (base, {"beta": 0.4}),
        "lengthscale times 0.1": (layer(prior, lengthscale=learned / 10), {}),
        "lengthscale times 10": (layer(prior, lengthscale=learned * 10), {}),
        "hypernetwork": (layer(conditioned, lengthscale=PyroParam(4.0)), {}),
        "1-10-10-1 activation": (layer(network), {}),
    }
    run, table = partial(measure, rows=rows, num_steps=SHORT_FIT), []
    for name, (model, options) in models.items():
        table.append([name, *run(model, **options)[:3], *run(model, **flow(model), **options)[:3]])
    guides = [f"{guide} {score}" for guide in ("mean-field", "flow") for score in HEADER]
    print_table(["variation", *guides], table)
    table = []
    for count, size in [(2, 8), (8, 32), (4, 128)]:
        table.append(
            [count, size, *run(base, **flow(base, num_transforms=count, hidden_dim=size))[:3]]
        )
    print_table(["couplings", "hidden units", *HEADER], table)


def race(data, plot=None, seconds=600):
    """Test error against time, beside GPyTorch's SVGP. Each of our points is a whole fit."""
    warnings.filterwarnings("ignore", "SVI has not converged")
    x, y, x_test, y_test = load(data, 0)
    checks = [seconds * share for share in (1 / 20, 1 / 5, 1 / 2, 1)]
    curves = defaultdict(list)

    def record(name, spent, rmse, nll):
        curves[name].append((spent, rmse, nll))
        print(f"| {name} | {spent:.0f} | {rmse:.4f} | {nll:.3f} |", flush=True)

    print("| model | seconds | RMSE | NLL |\n| --- | --- | --- | --- |")
    ours = {"Matérn, width 256": readme_model, "additive": partial(additive_model, width=512)}
    for (name, build), steps in itertools.product(ours.items(), (1000, 2000, 4000)):
        start = time.perf_counter()
        posterior = fit(build(x), x, y, num_steps=steps)
        record(name, time.perf_counter() - start, *scores(posterior, x_test, y_test))
    for size, tuned in svgp.TUNED.items():
        for check, one in zip(
            checks, svgp.train(x, y, size, seconds, checks, **tuned), strict=True
        ):
            record(f"SVGP, {size} points", check, *svgp.scores(*one, x_test, y_test))
    if plot:
        draw_race(curves, plot)


def draw_race(curves, path):
    import matplotlib.pyplot as plt

    plt.style.use("tableau-colorblind10")
    figure, axes = plt.subplots(figsize=(6.5, 3.8), layout="constrained")
    for (name, points), marker in zip(curves.items(), "s^oD", strict=True):
        spent, rmse, _ = zip(*points, strict=True)
        axes.plot(spent, rmse, marker=marker, linestyle="--" if "SVGP" in name else "-", label=name)
    axes.set(xscale="log", xlabel="seconds of fitting", ylabel="test RMSE", ylim=(None, 0.065))
    axes.minorticks_off()
    axes.set_xticks(ticks := [10, 30, 100, 300, 600], map(str, ticks))
    figure.legend(loc="outside upper center", ncols=2)
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    run_chosen(__doc__, [default, realnvp, best, variations, race])
