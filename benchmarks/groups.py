"""A shared curve and one for each group, at the width "auto"."""

import resource
import shutil
import subprocess
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from gpytorch.kernels import ScaleKernel

from benchmarks.common import matern, print_table, rbf, rms, run_chosen, timed, transfer
from pyro_gpprior import GPPriorBNN, run_svi

QUIET = {"disable_progbar": True}
MGCV = """
suppressMessages(library(mgcv))
rows <- read.csv(file("stdin"))
rows$chick <- factor(rows$chick)
train <- rows[rows$held == 0, ]
test <- rows[rows$held == 1, ]
formula <- y ~ s(x) + s(x, chick, bs = "fs", k = 5)
seconds <- system.time(fit <- bam(formula, data = train, drop.unused.levels = FALSE))[[3]]
guess <- predict(fit, test, se.fit = TRUE)
densities <- dnorm(test$y, guess$fit, sqrt(guess$se.fit^2 + fit$sig2), log = TRUE)
cat(sqrt(mean((guess$fit - test$y)^2)), -mean(densities), seconds)
"""


def fit(kernel, x, index, y, count):
    prior = transfer(ScaleKernel(kernel), x)
    scales = {"lengthscale": dist.LogNormal(0.0, 1.0), "outputscale": dist.LogNormal(-1.0, 1.5)}
    shared = GPPriorBNN(prior, "auto", name="shared", **scales)
    own = GPPriorBNN(prior, "auto", name="own", num_groups=count, **scales)

    def model(x, index, y=None):
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(shared(x) + own(x, group=index), noise), obs=y)

    return run_svi(model, x, index, y, **QUIET)


def by_mgcv(day, chick, log_weight, held):
    """RMSE, NLL and seconds of a shared smooth and a factor smooth, in R."""
    rows = pd.DataFrame({"x": day, "chick": chick, "y": log_weight, "held": held.int()})
    command = ["Rscript", "-e", MGCV]
    printed = subprocess.check_output(command, input=rows.to_csv(index=False), text=True)
    return map(float, printed.split())


def chicks(data):
    """Log weight on time. Our time includes the transfer. mgcv runs if R is installed."""
    table = pd.read_csv(data / "chick_weight.csv").rename(columns=str.lower)
    day, chick, weight = (torch.tensor(table[k].values) for k in ("time", "chick", "weight"))
    splits = {
        "days after 12 of chicks 5, 15, ...": (chick % 10 == 5) & (day > 12),
        "chicks 10, 20, ... whole": chick % 10 == 0,
    }
    rows, day, log_weight = [], day.float(), weight.float().log()
    for name, held in splits.items():
        x, y = ((one - one[~held].mean()) / one[~held].std() for one in (day, log_weight))
        posterior, seconds = timed(fit, matern(), x[~held], chick[~held] - 1, y[~held], 50)
        test, unit = (x[held], chick[held] - 1, y[held]), log_weight[~held].std()
        mean, _ = posterior.predict_moments(*test, **QUIET)["y"]
        nll = unit.log() - posterior.log_predictive(*test, **QUIET).mean()
        rows.append([name, "ours", float(unit * rms(mean - y[held])), float(nll), seconds])
        if shutil.which("Rscript"):
            rows.append([name, "mgcv", *by_mgcv(day, chick, log_weight, held)])
    print_table(["held out", "method", "RMSE", "NLL", "seconds"], rows)


def _synthetic(count):
    torch.manual_seed(0)
    x, index = 4 * torch.rand(21 * count) - 2, torch.arange(count).repeat(21)
    frequencies, phases, weights = torch.randn(3, count, 30)
    waves = weights[index] * (x[:, None] * frequencies[index] + 100 * phases[index]).cos()
    y = (2 * x).sin() + waves.sum(1) / 8 + 0.1 * torch.randn_like(x)
    posterior, seconds = timed(fit, rbf(), x[count:], index[count:], y[count:], count)
    mean, sd = posterior.predict_moments(x[:count], index[:count], **QUIET)["y"]
    covered = float(((mean - y[:count]).abs() < 1.96 * sd).float().mean())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return [count, f"{seconds:.0f}", f"{peak:.1f}", f"{covered:.1%}"]


def scaling():
    """Groups of 20 rows, and one held-out row of each. Each size has a process of its own."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        rows = list(pool.map(_synthetic, (500, 5000)))
    print_table(["groups", "seconds", "peak GB", "95% coverage"], rows)


if __name__ == "__main__":
    run_chosen(__doc__, [chicks, scaling])
