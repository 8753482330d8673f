"""SVI with its defaults on small data, and its cost as the data grows."""

import multiprocessing
import tempfile
import threading
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import torch

import pyro_gpprior
from benchmarks.common import (
    gp_classifier,
    matern,
    plain_model,
    print_table,
    rbf,
    read_csv,
    regression_1d,
    rms,
    run_chosen,
    timed,
    transfer,
)
from benchmarks.house_models import fit, readme_model
from pyro_gpprior import AutoRealNVP, GPPriorBNN
from pyro_gpprior._util.exact_gp import exact_posterior

run_svi = partial(pyro_gpprior.run_svi, disable_progbar=True)


def small(data):
    """The default guide against an exact GP, on 64 rows of regression and on banana."""
    (x, y, grid), kernel, noise = regression_1d(data), rbf(0.6), 0.1**0.5
    f = GPPriorBNN(transfer(kernel, x), name="f")
    posterior, seconds = timed(run_svi, plain_model(f, noise), x, y)
    mean, sd = posterior.predict_moments(grid, disable_progbar=True)["mean"]
    exact_mean, exact_sd = exact_posterior(kernel, x, y, noise, grid)
    ratios = f"{(sd / exact_sd).min():.2f} to {(sd / exact_sd).max():.2f}"
    rows = [["regression_1d", f"{rms(mean - exact_mean):.3f}", ratios, round(seconds)]]

    (x, y), kernel = read_csv(data / "banana.csv"), matern().requires_grad_(False)
    axis = torch.linspace(-3.75, 3.75, 40, dtype=torch.float64)
    grid, g = torch.cartesian_prod(axis, axis), GPPriorBNN(transfer(kernel, x), name="g")

    def classification(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.deterministic("p", (logits := g(x)).sigmoid(), event_dim=0)
            pyro.sample("y", dist.Bernoulli(logits=logits), obs=y)

    posterior, seconds = timed(run_svi, classification, x, y)
    mean, _ = posterior.predict_moments(grid, disable_progbar=True)["p"]
    error = rms(mean - gp_classifier(kernel, x, y, grid, 1000).mean(0))
    rows.append(["banana", f"{error:.3f}", "", round(seconds)])
    print_table(["data", "RMS error of the mean", "sd ratio", "seconds"], rows)


def own_megabytes():
    """Resident memory without a map's pages, which the system drops whenever it needs them."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1e3


def measure_step(path, is_mapped):
    table = np.load(path, mmap_mode="r")
    table = table if is_mapped else torch.from_numpy(np.array(table))
    x, y = table[:, :8], table[:, 8]
    model, peak = readme_model(torch.tensor(np.asarray(x[:10_000]))), [0.0]

    def watch():
        while True:
            peak[0] = max(peak[0], own_megabytes())
            time.sleep(0.02)

    warnings.simplefilter("ignore")  # These fits are too short to converge.
    threading.Thread(target=watch, daemon=True).start()
    fit(model, x, y, num_steps=20)
    short, long = (timed(fit, model, x, y, num_steps=steps)[1] for steps in (20, 1020))
    return f"{long - short:.1f}", f"{short:.1f}", round(peak[0])


def scale():
    """The README's model on made-up rows, in a fresh process for each size. Needs Linux."""
    random, rows = np.random.default_rng(0), []
    for count, is_mapped in [(200_000, False), (2_000_000, False), (20_000_000, True)]:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "rows.npy"
            table = np.lib.format.open_memmap(path, "w+", np.float32, (count, 9))
            for part in np.split(table, 100):
                part[:] = random.standard_normal(part.shape, np.float32)
                part[:, 8] = np.sin(part[:, 0]) + 0.1 * part[:, 8]
            table.flush()
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                result = pool.apply(measure_step, (path, is_mapped))
        rows.append([f"{count:,}", "memory map" if is_mapped else "tensor", *result])
    print_table(["rows", "held as", "ms a step", "seconds for the rest", "peak MB"], rows)


def flow_build():
    """The time to build ``AutoRealNVP`` and take its first draw."""
    rows = []
    for size in (100, 10_000, 100_000):
        prior = dist.Normal(torch.zeros(size), 1.0).to_event(1)
        rows.append([size, f"{timed(AutoRealNVP(partial(pyro.sample, 'z', prior)))[1]:.2f}"])
        pyro.clear_param_store()
    print_table(["latents", "seconds"], rows)


if __name__ == "__main__":
    run_chosen(__doc__, [small, scale, flow_build])
