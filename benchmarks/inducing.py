"""``with_inducing_points`` under NumPyro's own NUTS, beside HSGP and an exact GP.

Every model has an intercept, an amplitude and lengthscales. Times are CPU seconds. The reference
is the exact GP's posterior by importance sampling, and shares no code with the samplers.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import torch
from gpytorch import kernels
from numpyro.contrib.hsgp.approximation import hsgp_matern, hsgp_squared_exponential
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from scipy import special, stats

from benchmarks.common import data_parser, print_table, transfer, with_values
from pyro_gpprior.numpyro import GPPriorBNN

INTERCEPT_SD, LOG_AMPLITUDE = 2.0, (-0.5, 0.5)


class Case(NamedTuple):
    """Poisson counts, or Binomial ones of so many ``trials``. ``gram`` takes NumPy or JAX."""

    x: np.ndarray
    y: np.ndarray
    trials: np.ndarray | None
    kernel: kernels.Kernel
    gram: Callable
    log_lengthscale: tuple
    hsgps: dict
    draws: int


def coal(folder):
    dates = np.loadtxt(folder / "models" / "coal.csv", skiprows=1)
    y, edges = np.histogram(dates, np.arange(1851, 1964))
    x = (edges[:-1] - edges[:-1].mean()) / edges[:-1].std()

    def gram(xp, lengthscale):
        t = 3**0.5 * np.abs(x[:, None] - x) / lengthscale
        return (1 + t) * xp.exp(-t)

    def hsgp(size):
        return lambda sd, lengthscale: hsgp_matern(x, 1.5, sd**2, lengthscale, 5.0, size)

    hsgps = {size: hsgp(size) for size in (40, 80)}
    return Case(x, y, None, kernels.MaternKernel(1.5), gram, (0.0, 0.7), hsgps, 4000)


def tokyo_rainfall(folder):
    y, trials, day = np.loadtxt(
        folder / "models" / "tokyo_rainfall.csv", delimiter=",", skiprows=1, unpack=True
    )
    x = day / 366

    def gram(xp, lengthscale):
        return xp.exp(-2 * np.sin(np.pi * (x[:, None] - x)) ** 2 / lengthscale)

    def series(sd, lengthscale, size=10):
        """NumPyro's own scales each wave by its variance, and not its sd."""
        j, k = np.arange(size)[:, None], np.arange(32)
        logs = -(2 * k + j) * jnp.log(2 * lengthscale) - special.gammaln(k + 1)
        bessel = jax.nn.logsumexp(logs - special.gammaln(k + j + 1), 1) - 1 / lengthscale
        sds = sd * jnp.exp(bessel / 2) * np.where(j[:, 0] > 0, 2**0.5, 1)
        waves = np.concatenate([np.cos(2 * np.pi * j * x), np.sin(2 * np.pi * j[1:] * x)]).T
        white = numpyro.sample("white", dist.Normal().expand([2 * size - 1]))
        return waves @ (jnp.concatenate([sds, sds[1:]]) * white)

    kernel = with_values(kernels.PeriodicKernel(), period_length=1.0)
    return Case(x, y, trials, kernel, gram, (0.0, 0.7), {19: series}, 4000)


def four_inputs(_):
    """Counts from a draw of the prior, on 400 random rows."""
    generator = np.random.default_rng(0)
    x = generator.uniform(-0.5, 0.5, (400, 4))

    def gram(xp, lengthscale):
        z = x / lengthscale
        squares = (z**2).sum(1)
        return xp.exp(z @ z.T - squares[:, None] / 2 - squares / 2)

    def hsgp(sd, lengthscale):
        return hsgp_squared_exponential(x, sd**2, lengthscale, 2.5, 6)

    root = np.linalg.cholesky(gram(np, np.array([0.6, 0.8, 1.0, 1.4])) + 1e-8 * np.eye(len(x)))
    y = generator.poisson(np.exp(1 + root @ generator.normal(size=len(x))))
    kernel = kernels.RBFKernel(ard_num_dims=4)
    return Case(x, y, None, kernel, gram, (np.zeros(4), 0.3), {6**4: hsgp}, 300)


def by_hand(case, function):
    def f():
        lengthscale = dist.LogNormal(*case.log_lengthscale).to_event()
        amplitude = numpyro.sample("f.amplitude", dist.LogNormal(*LOG_AMPLITUDE))
        return function(amplitude, numpyro.sample("f.lengthscale", lengthscale))

    return f


def exact(case):
    def function(sd, lengthscale):
        root = jnp.linalg.cholesky(case.gram(jnp, lengthscale) + 1e-4 * np.eye(len(case.x)))
        return sd * root @ numpyro.sample("white", dist.Normal().expand([len(case.x)]))

    return by_hand(case, function)


def sample(case, f):
    """The draws of one chain that is compiled whole, and its seconds to compile and to run."""

    def model():
        eta = numpyro.sample("intercept", dist.Normal(0.0, INTERCEPT_SD)) + f()
        numpyro.deterministic("eta", eta)
        is_poisson = case.trials is None
        counts = (
            dist.Poisson(jnp.exp(eta)) if is_poisson else dist.Binomial(case.trials, logits=eta)
        )
        numpyro.sample("y", counts, obs=case.y)

    @jax.jit
    def chain(key):
        warmup = min(case.draws // 2, 1000)
        kernel = NUTS(model, max_tree_depth=(6, 10))
        mcmc = MCMC(kernel, num_warmup=warmup, num_samples=case.draws, progress_bar=False)
        mcmc.run(key)
        return mcmc.get_samples()

    start = time.process_time()
    compiled, middle = chain.lower(jax.random.key(0)).compile(), time.process_time()
    draws = jax.tree.map(np.asarray, compiled(jax.random.key(0)))
    logs = [np.log(draws[f"f.{name}"]) for name in ("amplitude", "lengthscale")]
    table = np.column_stack([*logs, draws["eta"]]).astype(float)
    return table, middle - start, time.process_time() - middle


def reference(case, near, points=256, each=64):
    """Means and sds of the log hyperparameters and the predictor, with Laplace proposals."""
    size, y = 1 + np.size(case.log_lengthscale[0]), case.y
    proposal = stats.multivariate_normal(near[:, :size].mean(0), 1.7 * np.cov(near[:, :size].T))
    thetas = stats.qmc.MultivariateNormalQMC(proposal.mean, proposal.cov, seed=0).random(points)
    generator, values, logs = np.random.default_rng(0), [], []

    def cumulants(eta):
        if case.trials is None:
            return [np.exp(eta)] * 3
        p = special.expit(eta)
        return case.trials * np.logaddexp(0, eta), case.trials * p, case.trials * p * (1 - p)

    for theta in thetas:
        gram = np.exp(2 * theta[0]) * case.gram(np, np.exp(theta[1:])) + INTERCEPT_SD**2
        variances, vectors = np.linalg.eigh(gram)
        root = vectors[:, variances > 1e-8] * np.sqrt(variances[variances > 1e-8])
        eta = np.log(y + 0.5) if case.trials is None else 0.0 * y
        for _ in range(6):
            _, mean, curvature = cumulants(eta)
            precision = np.eye(root.shape[1]) + root.T @ (curvature[:, None] * root)
            mode = np.linalg.solve(precision, root.T @ (curvature * eta + y - mean))
            eta = root @ mode
        factor, noise = np.linalg.cholesky(precision), generator.normal(size=(each // 2, len(mode)))
        noise = np.concatenate([noise, -noise])
        white = mode + np.linalg.solve(factor.T, noise.T).T
        eta = white @ root.T
        prior = stats.norm.logpdf(theta[0], *LOG_AMPLITUDE) - proposal.logpdf(theta)
        prior += stats.norm.logpdf(theta[1:], *case.log_lengthscale).sum()
        ratio = (noise**2 - white**2).sum(1) / 2 - np.log(factor.diagonal()).sum()
        logs.append(prior + ratio + (y * eta - cumulants(eta)[0]).sum(1))
        values.append(np.column_stack([np.tile(theta, (each, 1)), eta]))
    weights, values = special.softmax(np.concatenate(logs)), np.concatenate(values)
    return weights @ values, np.sqrt(weights @ (values - weights @ values) ** 2)


def compare(name, case, with_exact):
    start = time.process_time()
    priors = {
        "amplitude": dist.LogNormal(*LOG_AMPLITUDE),
        "lengthscale": dist.LogNormal(*case.log_lengthscale),
    }
    prior = transfer(case.kernel, torch.tensor(case.x))
    f = GPPriorBNN(prior, name="f", **priors).with_inducing_points(case.x)
    print(f"{name}: {f}, made in {time.process_time() - start:.1f} s\n")
    functions = {"inducing points": lambda: f(case.x)}
    functions |= {f"HSGP, {size}": by_hand(case, one) for size, one in case.hsgps.items()}
    functions |= {"exact GP": exact(case)} if with_exact else {}
    runs = {label: sample(case, function) for label, function in functions.items()}
    mean, sd = reference(case, runs["inducing points"][0])
    rows = []
    for label, (draws, compiling, seconds) in runs.items():
        ess = float(effective_sample_size(draws[None]).min())
        errors = np.abs(draws.mean(0) - mean) / sd, np.abs(draws.std(0) / sd - 1)
        rows.append(
            [label, *(float(e.max()) for e in errors), ess, compiling, seconds, ess / seconds]
        )
    header = "worst mean, in sds", "worst sd", "least ESS", "compiling", "sampling", "ESS a second"
    print_table(["", *header], rows)


if __name__ == "__main__":
    cases = {case.__name__: case for case in (coal, tokyo_rainfall, four_inputs)}
    parser = data_parser(__doc__)
    parser.add_argument("--cases", nargs="+", choices=cases, default=list(cases))
    arguments = parser.parse_args()
    for name in arguments.cases:
        compare(name, cases[name](arguments.data), with_exact=name == "four_inputs")
