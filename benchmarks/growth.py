"""How time and memory grow when a job is made ten times as large."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks.common import matern, plain_model, print_table, timed, transfer
from pyro_gpprior import GPPriorBNN, run_svi

QUIET = {"disable_progbar": True}


def transfer_on_rows(prior, x):
    return lambda: transfer(matern(ard_num_dims=4), x)


def covariance(prior, x):
    return lambda: prior.covariance(x)


def function_draws(prior, x):
    return lambda: prior.function_dist(x, 256).sample((10,))


def marginal_gradient(prior, x):
    f, noise = GPPriorBNN(prior), torch.tensor(0.1, requires_grad=True)
    return lambda: f.marginal(x, noise).log_prob(x[:, 0].sin()).backward()


def predict_moments(prior, x):
    model = plain_model(GPPriorBNN(prior, freeze_hidden=False))
    posterior = run_svi(model, x[:100], x[:100, 0], num_steps=1, num_samples=10, **QUIET)
    return lambda: posterior.predict_moments(x, **QUIET)


# Each job's usual rows, and the power of the rows that its work follows.
JOBS = {
    transfer_on_rows: (100_000, 0),
    covariance: (1_000, 2),
    function_draws: (50_000, 1),
    marginal_gradient: (10_000, 1),
    predict_moments: (50_000, 1),
}


def megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1e3


def measure(job, rows):
    """Seconds, and the megabytes by which the job raises a fresh process's memory at its peak."""
    torch.manual_seed(0)
    prior = transfer(matern(ard_num_dims=4), (-3, 3))
    job(prior, torch.randn(200, 4))()
    run = job(prior, torch.randn(rows, 4))
    Path("/proc/self/clear_refs").write_text("5")  # Linux then forgets the peak so far.
    before = megabytes("VmRSS")
    _, seconds = timed(run)
    return seconds, megabytes("VmHWM") - before


def main():
    table = []
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for job, (rows, power) in JOBS.items():
            usual, large = (pool.submit(measure, job, n).result() for n in (rows, 10 * rows))
            seconds, memory = f"{usual[0]:.2f}, {large[0]:.2f}", f"{usual[1]:.0f}, {large[1]:.0f}"
            table.append([job.__name__, f"{rows:,}", 10**power, seconds, memory])
    print_table(["job", "usual rows", "times the work", "seconds", "added peak MB"], table)


if __name__ == "__main__":
    main()
