"""How fast and how right NUTS is."""

import logging.handlers
from functools import partial

import numpy as np
import pyro
import pyro.distributions as dist
import scipy.stats
import torch
from pyro.infer import MCMC, NUTS, Predictive
from pyro.ops.stats import effective_sample_size

import pyro_gpprior
from benchmarks.common import (
    marginal_model,
    plain_model,
    print_table,
    rbf,
    regression_1d,
    rms,
    run_chosen,
    timed,
    transfer,
    uci_split,
)
from pyro_gpprior import GPPriorBNN
from pyro_gpprior._util.heap import warm_heap

run_nuts = partial(pyro_gpprior.run_nuts, disable_progbar=True)
WARMUP, WIDTH = 200, 256


def stock_pyro(prior, x, y, new, *, draws):
    """A quarter of the others' warm-up and draws, which still takes it minutes."""
    pyro.set_rng_seed(0)
    warm_heap()  # As run_nuts does, so that the comparison is fair.
    model = plain_model(GPPriorBNN(prior, WIDTH))
    mcmc = MCMC(NUTS(model), draws // 4, WARMUP // 4, disable_progbar=True)
    mcmc.run(x, y)
    return Predictive(model, mcmc.get_samples(), parallel=True)(new)["mean"], 0.0


def ours(prior, x, y, new, *, draws, width=WIDTH, frozen=None):
    model = marginal_model(GPPriorBNN(prior, width, name="f", freeze_hidden=frozen))
    logger, log = logging.getLogger("pyro_gpprior"), logging.handlers.BufferingHandler(1000)
    logger.setLevel(logging.INFO)
    logger.addHandler(log)
    posterior = run_nuts(model, x, y, num_samples=draws, warmup_steps=WARMUP, num_chains=1)
    logger.removeHandler(log)
    compiling = sum(record.args[0] for record in log.buffer if record.msg.startswith("Compiling"))
    return posterior.predict(new, disable_progbar=True)["f.value"], compiling


def compare_samplers(x, y, new, lengthscale, basis_size, draws):
    from benchmarks import numpyro_peers

    kernel = rbf(lengthscale)
    problem = transfer(kernel, x), x.float(), y.float(), new.float()
    in_jax = partial(numpyro_peers.run, warmup=WARMUP)
    samplers = {
        "exact GP, NumPyro": partial(in_jax, numpyro_peers.exact_gp),
        "stock Pyro NUTS, plain model": stock_pyro,
        "`run_nuts`, `.marginal`": ours,
        "`run_nuts`, `.marginal`, frozen": partial(ours, frozen=True),
        '`run_nuts`, `.marginal`, `"auto"`': partial(ours, width="auto"),
        "NumPyro, `.marginal`": partial(in_jax, partial(numpyro_peers.network, WIDTH, False)),
        "NumPyro, `.marginal`, frozen": partial(
            in_jax, partial(numpyro_peers.network, WIDTH, True)
        ),
        f"`numpyro.contrib.hsgp`, {basis_size ** x.shape[1]} bases": partial(
            in_jax, partial(numpyro_peers.hsgp, basis_size)
        ),
    }
    results = {}
    for name, sampler in samplers.items():
        (values, compiling), seconds = timed(sampler, *problem, draws=draws)
        # Antithetic chains can report more effective draws than draws; that is not counted.
        size = min(effective_sample_size(values[None].double()).min().item(), len(values))
        results[name] = compiling, seconds - compiling, size, values.mean(0)
    (*_, exact_mean), (_, stock_seconds, stock_size, _), *_ = results.values()
    rows = [
        [
            name,
            f"{compiling:.1f}",
            f"{seconds:.2f}",
            round(size),
            f"{size / seconds / (stock_size / stock_seconds):.0f}",
            f"{rms(mean - exact_mean):.3f}",
        ]
        for name, (compiling, seconds, size, mean) in results.items()
    ]
    header = ["sampler", "compiling, s", "the rest, s", "ESS", "ESS/s over stock's"]
    print_table([*header, "RMS from the GP's mean"], rows)


def speed(data, draws=400):
    """The smallest effective sample size of the function's values a second, in one dimension."""
    compare_samplers(*regression_1d(data), lengthscale=0.6, basis_size=32, draws=draws)


def speed_8d(data, draws=400):
    """The same on 128 rows of the concrete data, which has eight inputs."""
    x, y, new, _, _ = uci_split(data, "concrete", 0)
    rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:128]
    compare_samplers(x[rows], y[rows], new, lengthscale=4.0, basis_size=3, draws=draws)


def calibration():
    """Simulation-based calibration: the truth's rank among the draws should be uniform."""
    x = torch.linspace(-2, 2, 12, dtype=torch.float64)
    new, runs, kept = torch.tensor([0.1, 2.8], dtype=torch.float64), 100, 19
    f = GPPriorBNN(transfer(rbf(), x), 16, name="f", lengthscale=dist.LogNormal(0.0, 0.4))
    ranks = []
    for seed in range(runs):
        pyro.set_rng_seed(seed)
        with pyro.poutine.trace() as tracer:
            function = f.sample_function()
        truth = torch.cat([tracer.trace.nodes["f.lengthscale"]["value"][None], function(new)])
        y = function(x) + 0.5 * torch.randn_like(x)
        options = {"num_samples": 5 * kept, "warmup_steps": 50, "num_chains": 1, "seed": seed}
        posterior = run_nuts(marginal_model(f, 0.5), x, y, **options)
        draws = posterior.predict(new, num_samples=kept, return_sites=["f.lengthscale", "f.value"])
        ranks.append((torch.column_stack(list(draws.values())) < truth).sum(0).numpy())
    rows = []
    for name, column in zip(
        ["lengthscale", "f among the rows", "f beyond them"], np.transpose(ranks), strict=True
    ):
        counts = np.bincount(column // 4, minlength=5)
        rows.append([name, *counts, f"{scipy.stats.chisquare(counts).pvalue:.2f}"])
    print_table(["rank of", "0-3", "4-7", "8-11", "12-15", "16-19", "chi-squared p"], rows)


if __name__ == "__main__":
    run_chosen(__doc__, [speed, speed_8d, calibration])
