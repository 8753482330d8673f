"""Rough functions on many rows, with the default run_svi on one thread.

The peers, GPBoost and celerite2, run if they are installed.
"""

import math
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from itertools import product

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from threadpoolctl import threadpool_limits

from benchmarks.common import matern, print_table, rms, run_chosen, transfer
from pyro_gpprior import GPPriorBNN, run_svi

QUIET = {"disable_progbar": True}
LIKELIHOODS = {
    "gaussian": lambda predictor, noise: dist.Normal(predictor, noise),
    "poisson": lambda predictor, _: dist.Poisson(predictor.exp()),
    "bernoulli": lambda predictor, _: dist.Bernoulli(logits=predictor),
}
NOISE, LEVEL_SD, NEW_ROWS = 0.3, 2.0, 300


def field_model(x, nu, lengthscale, likelihood="gaussian", slopes=False, infers=True):
    """A level, a Matérn field and, for Gaussian rows, noise."""
    priors = {
        "lengthscale": dist.LogNormal(math.log(lengthscale), 1.0),
        "outputscale": dist.LogNormal(0.0, 1.0),
    }
    f = GPPriorBNN(transfer(matern(nu, lengthscale), x), name="f", **(priors if infers else {}))

    def model(x, y=None):
        mean = pyro.sample("level", dist.Normal(0.0, LEVEL_SD))
        if slopes:
            mean = mean + x @ pyro.sample("slopes", dist.Normal(0 * x[0], 1.0).to_event(1))
        has_noise = infers and likelihood == "gaussian"
        noise = pyro.sample("noise", dist.HalfNormal(1.0)) if has_noise else NOISE
        with pyro.plate("data", len(x)):
            predictor = pyro.deterministic("predictor", mean + f(x), event_dim=0)
            pyro.sample("y", LIKELIHOODS[likelihood](predictor, noise), obs=y)

    return model


def timed(function, *args, **kwargs):
    start = time.process_time()
    return function(*args, **kwargs), time.process_time() - start


def gigabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def moments(posterior, x, site="predictor"):
    return posterior.predict_moments(x, return_sites=[site], **QUIET)[site]


def scores(mean, sd, truth):
    """The RMSE, the CRPS of a Gaussian, and the coverage of 95% intervals."""
    z, normal = (truth - mean) / sd, dist.Normal(0.0, 1.0)
    crps = sd * (z * (2 * normal.cdf(z) - 1) + 2 * normal.log_prob(z).exp() - math.pi**-0.5)
    return rms(truth - mean), crps.mean().item(), (z.abs() < 1.96).double().mean().item()


def satellite(data, peer=False):
    """Land temperatures under clouds, from the competition of Heaton et al. (2019)."""
    table = torch.tensor(pd.read_csv(data / "satellite.csv.gz").to_numpy())
    x, y, is_train = table[:, :2], table[:, 2], table[:, 3] == 1
    x, (unit, level) = x - x[is_train].mean(0), torch.std_mean(y[is_train])

    def ours():
        model = field_model(x[is_train].float(), 0.5, 0.5, slopes=True)
        posterior = run_svi(
            model, x[is_train].float(), ((y - level) / unit)[is_train].float(), **QUIET
        )
        print(posterior.method)
        mean, sd = moments(posterior, x[~is_train].float(), "y")
        return level + unit * mean, unit * sd

    def gpboost():
        from gpboost import GPModel

        design = np.column_stack([np.ones(len(x)), x])
        options = {"gp_approx": "vecchia", "num_neighbors": 20, "num_parallel_threads": 1}
        model = GPModel(gp_coords=x[is_train].numpy(), cov_function="exponential", **options)
        model.fit(y[is_train].numpy(), design[is_train])
        new = {"gp_coords_pred": x[~is_train].numpy(), "X_pred": design[~is_train]}
        found = model.predict(**new, predict_var=True)
        return torch.tensor(found["mu"]), torch.tensor(found["var"]).sqrt()

    rows = []
    for method in [ours, gpboost][: 1 + peer]:
        predicted, seconds = timed(method)
        rows.append([method.__name__, *scores(*predicted, y[~is_train]), seconds, gigabytes()])
    print_table(["method", "RMSE", "CRPS", "coverage", "seconds", "peak GB so far"], rows)


def trees(data):
    """A Cox process of the 3,604 trees of Hubbell and Foster, on 20,000 cells of 5 m."""
    points = pd.read_csv(data / "models" / "bei_points.csv").to_numpy()
    counts = np.histogram2d(*points.T, (200, 100), ((0, 1000), (0, 500)))[0]
    x = torch.cartesian_prod(torch.arange(200.0), torch.arange(100.0)) / 20
    model = field_model(x, 0.5, 1.0, "poisson")
    posterior, seconds = timed(run_svi, model, x, torch.tensor(counts).float().flatten(), **QUIET)
    print(posterior.method, posterior.summary(), f"{seconds:.1f} seconds", sep="\n")


def waves(x, nu, lengthscale, count=4000):
    """Nearly a draw of the Matérn GP, from random waves."""
    generator = torch.Generator().manual_seed(0)
    normal = torch.randn(count, x.shape[1] + round(2 * nu) + 1, generator=generator).double()
    frequencies, spread, weights = normal.split([x.shape[1], round(2 * nu), 1], 1)
    frequencies = frequencies / spread.square().mean(1, True).sqrt() / lengthscale
    phases = math.tau * torch.rand(count, generator=generator)
    values = torch.empty(len(x), 1, dtype=torch.float64)
    for some, part in zip(x.split(256), values.split(256), strict=True):
        torch.mm((some.double() @ frequencies.T + phases).cos_(), weights, out=part)
    return values[:, 0] * (2 / count) ** 0.5


def exact_posterior(x, y, new, nu, lengthscale, likelihood):
    """The predictor's mean and sd, by dense algebra and, unless it is Gaussian, by EP."""
    both, count = torch.cat([x, new]).double(), len(x)
    gram, y = matern(nu, lengthscale)(both).to_dense().detach() + LEVEL_SD**2, y.double()
    nodes, masses = map(torch.tensor, np.polynomial.hermite_e.hermegauss(100))
    noise, targets = torch.full_like(y, NOISE**2 if likelihood == "gaussian" else 2.0), y
    if likelihood == "poisson":
        noise, targets = 1 / (y + 0.5), (y + 0.5).log()
    for _ in range(0 if likelihood == "gaussian" else 6):
        inverse = torch.cholesky_inverse(torch.linalg.cholesky(gram[:count, :count] + noise.diag()))
        mean = targets - inverse @ targets / inverse.diagonal()
        variance = 1 / inverse.diagonal() - noise
        values = mean + variance.sqrt() * nodes[:, None]
        weights = (LIKELIHOODS[likelihood](values, 0).log_prob(y) + masses.log()[:, None]).softmax(
            0
        )
        tilted = (weights * values).sum(0)
        narrowed = (weights * (values - tilted).square()).sum(0)
        noise = 1 / (1 / narrowed - 1 / variance).clamp_min(1e-6)
        targets = noise * (tilted / narrowed - mean / variance)
    root = torch.linalg.cholesky(gram[:count, :count] + noise.diag())
    white = torch.column_stack([gram[:count, count:], targets])
    white = torch.linalg.solve_triangular(root, white, upper=False)
    variance = gram[count:, count:].diagonal() - white[:, :-1].square().sum(0)
    return white[:, :-1].T @ white[:, -1], variance.sqrt()


def errors(found, exact):
    """In the exact sds: the root mean square and the largest; and the range of the sds' ratios."""
    gaps, ratios = (found[0] - exact[0]) / exact[1], found[1] / exact[1]
    return rms(gaps), gaps.abs().max().item(), f"{ratios.min():.2f} to {ratios.max():.2f}"


# The inputs, Matérn's nu and the lengthscale.
CASES = [(1, 0.5, 0.01), (2, 0.5, 0.3), (2, 1.5, 0.15), (4, 0.5, 0.8), (10, 1.5, 3.0)]
ERRORS = ["mean error", "largest", "sd ratios"]


def exact(rows=5000, inputs="1,2,4,10", likelihoods="gaussian,poisson,bernoulli"):
    """Against the exact GP on its own draws, at the true hyperparameters."""
    cases, found = [case for case in CASES if str(case[0]) in inputs.split(",")], []
    for (size, nu, lengthscale), likelihood in product(cases, likelihoods.split(",")):
        pyro.set_rng_seed(0)
        x, new = (4 * torch.rand(rows + NEW_ROWS, size) - 2).split(rows)
        y = LIKELIHOODS[likelihood](waves(x, nu, lengthscale), NOISE).sample().float()
        model = field_model(x, nu, lengthscale, likelihood, infers=False)
        posterior, seconds = timed(run_svi, model, x, y, num_samples=4000, **QUIET)
        wanted = exact_posterior(x, y, new, nu, lengthscale, likelihood)
        basis = posterior.method.rpartition("with ")[2]
        found.append(
            [size, nu, likelihood, basis, seconds, *errors(moments(posterior, new), wanted)]
        )
        print(found[-1], flush=True)
    print_table(["inputs", "nu", "rows", "basis", "seconds", *ERRORS], found)


def exact_hyperparameters(x, y, nu, start):
    """The mean and sd of their logs, by Laplace's method and Newton's on dense algebra."""
    distances, y = (2 * nu) ** 0.5 * torch.cdist(x.double(), x.double()), y.double()
    theta = (start := torch.tensor(start).double().log()).clone()
    for _ in range(3):
        (lengthscale, variance, noise), slope = theta.exp(), start - theta
        r = distances / lengthscale
        kernel, change = (variance * (-r).exp() * v for v in ((1, r) if nu < 1 else (1 + r, r**2)))
        total = kernel + LEVEL_SD**2 + noise**2 * torch.eye(len(x))
        dual = (inverse := torch.linalg.cholesky(total).cholesky_inverse()) @ y
        pulls = torch.stack([change @ dual, kernel @ dual, 2 * noise**2 * dual])
        traces = (inverse * change).sum(), (inverse * kernel).sum(), 2 * noise**2 * inverse.trace()
        slope[2] = 1 - noise**2
        covariance = (pulls @ inverse @ pulls.T / 2 + torch.eye(3)).inverse()
        theta += covariance @ (slope + (pulls @ dual - torch.stack(traces)) / 2)
    return theta, covariance.diagonal().sqrt()


def hyperparameters(rows=5000, inputs="2,4,10"):
    """The lengthscale, variance and noise of Gaussian rows, against the exact GP's."""
    found = []
    for size, nu, lengthscale in (case for case in CASES if str(case[0]) in inputs.split(",")):
        pyro.set_rng_seed(0)
        x = 4 * torch.rand(rows, size) - 2
        y = waves(x, nu, lengthscale).float() + NOISE * torch.randn(rows)
        posterior, seconds = timed(run_svi, field_model(x, nu, lengthscale), x, y, **QUIET)
        draws = [
            posterior.samples[k].flatten() for k in ("f.lengthscale", "f.outputscale", "noise")
        ]
        sd, mean = torch.std_mean(torch.stack(draws).log(), 1)
        wanted = exact_hyperparameters(x, y, nu, [lengthscale, 1, NOISE])
        basis = posterior.method.rpartition("with ")[2]
        found.append([size, nu, basis, seconds, *errors((mean, sd), wanted)])
    print_table(["inputs", "nu", "basis", "seconds", *ERRORS], found)


def series(rows=100_000, lengthscales=5000):
    """A long series. The exact GP on a window of 3,000 rows stands for it in that window."""
    pyro.set_rng_seed(0)
    x = lengthscales * torch.rand(rows, 1, dtype=torch.float64).sort(0).values
    new = torch.linspace(x[rows // 2 - 500, 0], x[rows // 2 + 500, 0], NEW_ROWS).double()[:, None]
    truth, window, found = waves(x, 1.5, 1.0), slice(rows // 2 - 1500, rows // 2 + 1500), []
    for likelihood in ("gaussian", "poisson"):
        y = LIKELIHOODS[likelihood](truth, NOISE).sample()
        model = field_model(x, 1.5, 1.0, likelihood)
        posterior, seconds = timed(run_svi, model, x, y, **QUIET)
        print(
            posterior.method,
            {k: float(v.mean()) for k, v in posterior.samples.items() if v.ndim == 1},
        )
        wanted = exact_posterior(x[window], y[window], new, 1.5, 1.0, likelihood)
        found.append([likelihood, seconds, *errors(moments(posterior, new), wanted)])
        if likelihood == "gaussian" and find_spec("celerite2"):
            found.append(
                [
                    "celerite2, to the mode",
                    timed(celerite, x[:, 0].numpy(), y.numpy())[1],
                    "",
                    "",
                    "",
                ]
            )
    print_table(["rows", "seconds", *ERRORS], found)


def celerite(x, y):
    from celerite2 import GaussianProcess, terms
    from scipy.optimize import minimize

    def loss(logs):
        sigma, rho, noise = np.exp(logs)
        return -GaussianProcess(
            terms.Matern32Term(sigma=sigma, rho=rho), x, yerr=noise
        ).log_likelihood(y)

    return minimize(loss, np.zeros(3), method="L-BFGS-B")


def scaling(fewest=1000, most=1_024_000):
    """One Matérn 1/2 field in two inputs, at each doubling of the rows."""
    pyro.set_rng_seed(0)
    x = 4 * torch.rand(most + 2000, 2) - 2
    truth, found, rows = waves(x, 0.5, 0.5, 1000).float(), [], fewest
    y = truth + NOISE * torch.randn(len(x))
    while rows <= most:
        own = (part.numpy() for part in (x[:rows], y[:rows], x[most:], truth[most:]))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            found.append(pool.submit(fit_alone, *own).result())
        rows *= 2
    print_table(["rows", "seconds", "peak GB", "RMSE of f", "coverage of f"], found)


def fit_alone(*arrays):
    """In a process of its own, whose peak memory is then this fit's."""
    torch.set_num_threads(1)
    threadpool_limits(1)
    x, y, new, truth = map(torch.from_numpy, arrays)
    posterior, seconds = timed(run_svi, field_model(x, 0.5, 0.5), x, y, **QUIET)
    error, _, coverage = scores(*moments(posterior, new), truth)
    print(len(x), posterior.method, flush=True)
    return [len(x), seconds, gigabytes(), error, coverage]


def ranks(rows=250_000):
    """Such a field by one process and by two, in seconds of the clock. It needs two idle cores."""
    for count in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(fit_a_share, (count, rows, folder), count)


def fit_a_share(rank, count, rows, folder):
    torch.set_num_threads(1)
    threadpool_limits(1)
    torch.distributed.init_process_group(
        "gloo", f"file://{folder}/store", rank=rank, world_size=count
    )
    pyro.set_rng_seed(0)
    x = 4 * torch.rand(rows, 2) - 2
    y = waves(x, 0.5, 0.5, 1000).float() + NOISE * torch.randn(rows)
    model, start = field_model(x, 0.5, 0.5), time.perf_counter()
    run_svi(model, x[rank::count], y[rank::count], **QUIET)
    print(f"Rank {rank} of {count}: {time.perf_counter() - start:.1f} seconds")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    threadpool_limits(1)
    run_chosen(__doc__, [satellite, trees, exact, hyperparameters, series, scaling, ranks])
