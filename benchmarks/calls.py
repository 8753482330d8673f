"""Every public call beside its peer: CPU seconds on one thread, and the process's peak memory.

Each case has a process of its own. With ``--rows 100000``, a fit can take a minute or more.
"""

import argparse
import subprocess
import sys
import tempfile
import threading
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import psutil
import pyro
import pyro.distributions as dist
import torch
from gpytorch.kernels import MaternKernel
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoIAFNormal, AutoNormal
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor, kernels

from benchmarks.common import print_table, transfer
from pyro_gpprior import AutoRealNVP, GPPriorBNN, Posterior, plots, run_nuts, run_svi
from pyro_gpprior.sklearn import GPPriorClassifier, GPPriorRegressor

QUIET = {"disable_progbar": True}
WIDTH, MANY, DRAWS = 256, 10_000, 1000
# Beyond these rows, an exact GP takes minutes to fit, or to solve at all.
MOST_FITTED_EXACTLY, MOST_SOLVED_EXACTLY = 500, 3000
EXACT = "scikit-learn's exact GP"
IMPORT = """import time, torch, pyro, gpytorch
start = time.process_time()
import pyro_gpprior
print(start, time.process_time() - start)"""


def cost(call, is_repeated):
    """A call that ``is_repeated`` is timed from its second time on, unless it takes a second."""
    process, done = psutil.Process(), threading.Event()
    sizes, seconds = [process.memory_info().rss], []

    def watch():
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    while not seconds or (is_repeated and seconds[0] < 1 and sum(seconds[1:]) < 0.1):
        start, result = time.process_time(), call()
        seconds.append(time.process_time() - start)
    done.set()
    return result, seconds[0], torch.tensor(seconds[1:] or seconds).median().item(), max(sizes)


class Table(list):
    def time(self, name, call, peers=None, *, is_repeated=True):
        """Adds a row with the fastest of the ``peers``, and returns the call's result."""
        result, first, seconds, peak = cost(call, is_repeated)
        others = [(cost(peer, is_repeated)[2], title) for title, peer in (peers or {}).items()]
        theirs, title = min(others, default=("", ""))
        self.append([name, first, seconds, peak / 1e9, title, theirs, theirs and seconds / theirs])
        return result


def inputs(rows, size):
    return 6 * torch.rand(rows, size) - 3


def data(rows, size, likelihood="gaussian"):
    truth = (2 * (x := inputs(rows, size))).sin().mean(1)
    is_gaussian = likelihood == "gaussian"
    return x, truth + 0.1 * torch.randn(rows) if is_gaussian else torch.poisson(truth.exp())


def matern(size):
    return MaternKernel(nu=2.5, ard_num_dims=size)


def model_of(f, likelihood="gaussian"):
    def model(x, y=None):
        noise = pyro.sample("noise", dist.HalfNormal(1.0)) if likelihood == "gaussian" else None
        with pyro.plate("data", len(x)):
            rows = dist.Poisson(f(x).exp()) if noise is None else dist.Normal(f(x), noise)
            pyro.sample("y", rows, obs=y)

    return model


def exact_gp(x, y, nu=2.5, **options):
    kernel = 1.0 * kernels.Matern([1.0] * x.shape[1], nu=nu) + kernels.WhiteKernel(0.01)
    return GaussianProcessRegressor(kernel, **options).fit(x, y)


def stock(model, posterior, x):
    """All the draws at once, which is its fastest way."""
    with torch.no_grad():
        return Predictive(model, posterior.samples, parallel=True)(x)["y"]


def posterior_calls(table, size, rows, likelihood, width):
    (x, y), is_gaussian = data(rows, size, likelihood), likelihood == "gaussian"
    prior, lengthscale = transfer(matern(size), x), dist.LogNormal(0.0, 1.0)
    model = model_of(GPPriorBNN(prior, width, name="f", lengthscale=lengthscale), likelihood)
    peers = {EXACT: partial(exact_gp, x, y)} if is_gaussian and rows <= MOST_FITTED_EXACTLY else {}
    # A sampled hidden layer on many rows needs minibatches. Nested inference ignores them.
    fit = partial(run_svi, model, x, y, batch_size="auto", **QUIET)
    posterior = table.time("run_svi", fit, peers, is_repeated=False)
    if rows <= MOST_FITTED_EXACTLY:
        fit = partial(run_nuts, model, x, y, num_samples=50, warmup_steps=50, num_chains=1, **QUIET)
        table.time("run_nuts, 100 steps", fit, is_repeated=False)
    gp = exact_gp(x, y, optimizer=None) if is_gaussian and rows <= MOST_SOLVED_EXACTLY else None

    def predictions(name, count, reduce, exact):
        new = partial(data, count, size, likelihood)
        peers = {EXACT: lambda: exact(new()[0])} if gp and exact else {}
        if width != "auto" and reduce and count < MANY:
            peers["Predictive"] = lambda: reduce(stock(model, posterior, new()[0]))
        call = getattr(posterior, name)
        table.time(f"{name}, {count:,} rows", lambda: call(*new(), **QUIET), peers)

    for count in (1, MANY):
        moments = partial(torch.std_mean, dim=0)
        predictions("predict_moments", count, moments, lambda x: gp.predict(x, return_std=True))
    predictions("predict", 200, lambda draws: draws, lambda x: gp.sample_y(x, DRAWS))
    predictions("log_predictive", 200, None, lambda x: gp.predict(x, return_std=True))
    f = table.time("function", partial(posterior.function, "f"))
    table.time("its values, 200 rows", lambda: f(inputs(200, size)))
    table.time("its gradient", lambda: f(inputs(200, size).requires_grad_()).sum().backward())
    if is_gaussian:
        peers = {EXACT: partial(exact_gp, x, y, optimizer=None)} if gp else {}
        with suppress(ValueError):  # A sampled hidden layer has no update.
            table.time("update, 10 rows", lambda: posterior.update(*data(10, size), **QUIET), peers)
    table.time("summary", partial(posterior.summary, **QUIET))
    table.time("to_arviz", partial(posterior.to_arviz, **QUIET))
    with tempfile.TemporaryDirectory() as folder:
        path, other = Path(folder, "ours"), Path(folder, "theirs")
        peers = {"torch.save": partial(torch.save, posterior.samples, other)}
        table.time("save", partial(posterior.save, path), peers)
        table[-1][0] += f", {path.stat().st_size / 1e6:.2f} MB"
        peers = {"torch.load": partial(torch.load, other)}
        table.time("load", partial(Posterior.load, path, model), peers)
    if width != "auto":
        stock_steps(table, prior, x, y, likelihood)


def stock_steps(table, prior, x, y, likelihood):
    def step(guide):
        model = model_of(GPPriorBNN(prior, WIDTH, name="f"), likelihood)
        return partial(SVI(model, guide(model), pyro.optim.Adam({}), Trace_ELBO()).step, x, y)

    peers = {"AutoIAFNormal": step(AutoIAFNormal)}
    table.time("a step of Pyro's SVI with AutoRealNVP", step(AutoRealNVP), peers)
    try:
        from benchmarks.numpyro_peers import leapfrog, network_and_hsgp
    except ImportError:  # It is an extra.
        return
    ours, peer = (leapfrog(f, y, likelihood) for f in network_and_hsgp(prior, WIDTH, x))
    table.time("a gradient for NumPyro's NUTS", ours, {"NumPyro's HSGP": peer})


def estimators(table, size, rows):
    x, y = (one.double().numpy() for one in data(rows, size))
    is_small = rows <= MOST_FITTED_EXACTLY
    peers = {EXACT: partial(exact_gp, x, y, 1.5)} if is_small else {}
    ours = table.time("fit", partial(GPPriorRegressor().fit, x, y), peers, is_repeated=False)
    gp = exact_gp(x, y, 1.5, optimizer=None) if rows <= MOST_SOLVED_EXACTLY else None

    def on(count, method, **options):
        return lambda: method(inputs(count, size).double().numpy(), **options)

    for count, std in product((1, MANY), (False, True)):
        peers = {EXACT: on(count, gp.predict, return_std=std)} if gp else {}
        name = f"predict, {count:,} rows" + ", with sd" * std
        table.time(name, on(count, ours.predict, return_std=std), peers)
    if is_small:
        gp = GaussianProcessClassifier(1.0 * kernels.Matern([1.0] * size))
        fit, peer = (partial(one.fit, x, y > 0) for one in (GPPriorClassifier(), gp))
        ours = table.time("the classifier's fit", fit, {EXACT: peer}, is_repeated=False)
        for count in (1, MANY):
            peers = {EXACT: on(count, gp.predict_proba)}
            table.time(f"predict_proba, {count:,} rows", on(count, ours.predict_proba), peers)


def hidden_layers(table, size):
    """``predict_moments`` of the draws that a guide gives."""
    (x, y), prior = data(50, size), transfer(matern(size), (-3, 3))
    cases = {
        "frozen": (5 * MANY, {"freeze_hidden": True}),
        "frozen, with a lengthscale": (
            1000,
            {"freeze_hidden": True, "lengthscale": dist.LogNormal(0.0, 0.3)},
        ),
        "sampled": (500, {"freeze_hidden": False}),
    }
    for name, (most, options) in cases.items():
        model = model_of(GPPriorBNN(prior, WIDTH, name="f", **options))
        posterior = run_svi(model, x, y, guide=AutoNormal(model), num_steps=5, **QUIET)
        for new in (inputs(1, size), inputs(most, size)):
            peers = {"Predictive": partial(stock, model, posterior, new)}
            call = partial(posterior.predict_moments, new, **QUIET)
            table.time(f"{name}, {len(new):,} rows", call, peers)


def import_transfer_and_plots(table, size):
    from matplotlib import pyplot

    found = subprocess.run([sys.executable, "-Pc", IMPORT], capture_output=True, check=True)
    theirs, ours = map(float, found.stdout.split())
    table.append(["import", ours, ours, "", "torch, Pyro and GPyTorch", theirs, ours / theirs])
    (x, y), kernel, grid = data(100, 1), matern(1), torch.linspace(-3, 3, 100)
    table.time("transfer_prior", lambda: transfer(matern(size), inputs(100, size)))
    prior, plane = transfer(kernel, x), torch.cartesian_prod(grid[::5], grid[::5])
    posterior = run_svi(model_of(GPPriorBNN(prior, "auto", name="f")), x, y, **QUIET)
    arguments = {
        "activation": [prior],
        "calibration": [posterior, x, y],
        "class_uncertainty": [plane, torch.rand(DRAWS, len(plane))],
        "covariance": [prior, kernel, grid],
        "effect": [posterior, "f", x, 0],
        "losses": [prior],
        "posterior_bands": [grid, posterior.predict(grid)["y"]],
        "prior_draws": [prior, kernel, grid],
    }
    pyplot.switch_backend("agg")
    for name in plots.__all__:
        table.time(f"plots.{name}", partial(getattr(plots, name), *arguments[name]))
        pyplot.close("all")


def measured(case, *arguments):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    pyro.set_rng_seed(0)
    case(table := Table(), *arguments)
    return list(table)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, default=1)
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 3000])
    parser.add_argument("--only", default="", help="a part of the titles of the cases to run")
    options = parser.parse_args()
    kinds = product(options.rows, ("gaussian", "poisson"), ("auto", WIDTH))
    cases = [(import_transfer_and_plots,), (hidden_layers,)]
    cases += [(posterior_calls, *kind) for kind in kinds] + [(estimators, n) for n in options.rows]
    header = ["call", "first time", "seconds", "peak GB", "peer", "its seconds", "ours over its"]
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for case, *arguments in cases:
            if options.only in (title := " ".join(map(str, [case.__name__, *arguments]))):
                print(title, end="\n\n")
                print_table(
                    header, pool.submit(measured, case, options.inputs, *arguments).result()
                )


if __name__ == "__main__":
    main()
