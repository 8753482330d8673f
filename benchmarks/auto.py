"""Width "auto" against exact references, on few rows."""

import math
import time
from functools import partial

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
    rms,
    run_chosen,
    transfer,
)
from pyro_gpprior import GPPriorBNN
from pyro_gpprior._util.exact_gp import dense_matrix, exact_posterior

QUIET = {"disable_progbar": True}
run_svi, run_nuts = (partial(run, **QUIET) for run in (pyro_gpprior.run_svi, pyro_gpprior.run_nuts))


def cpu_timed(function, *args, **options):
    start = time.process_time()
    return function(*args, **options), f"{time.process_time() - start:.1f}"


def exact():
    """Fixed hyperparameters and 2,000 rows drawn from the GP, with a noise of 0.1."""
    # The kernel's smoothness, the inputs, and the side of their cube in lengthscales.
    cases = (
        (math.inf, 1, 500),
        (2.5, 1, 500),
        (1.5, 1, 6),
        (0.5, 1, 6),
        (2.5, 2, 6),
        (1.5, 8, 2),
        (math.inf, 30, 0.7),
    )
    rows = []
    for nu, inputs, side in cases:
        pyro.set_rng_seed(0)
        kernel = (rbf(1.0) if nu == math.inf else matern(nu)).requires_grad_(False)
        x, new = (side * torch.rand(2200, inputs, dtype=torch.float64)).split(2000)
        y = torch.linalg.cholesky(
            dense_matrix(kernel, x) + 0.01 * torch.eye(2000)
        ) @ torch.randn_like(x[:, 0])
        model = plain_model(GPPriorBNN(transfer(kernel, x), "auto", name="f"), 0.1)
        posterior, seconds = cpu_timed(run_svi, model, x, y, num_samples=4000)
        mean, sd = posterior.predict_moments(new, **QUIET)["mean"]
        exact_mean, exact_sd = exact_posterior(kernel, x, y, 0.1, new)
        errors = [f"{rms(one / exact_sd):.3f}" for one in (mean - exact_mean, sd - exact_sd)]
        name, anchors = "RBF" if nu == math.inf else f"Matérn {nu}", posterior.method.split()[-4]
        rows.append([name, inputs, side, anchors, *errors, seconds])
    print_table(
        ["kernel", "inputs", "side", "anchors", "mean's error", "sd's error", "CPU seconds"], rows
    )


def evidence():
    """A Matérn 3/2 field with its lengthscale and noise, against quadrature over the exact GP's."""
    prior, rows = dist.LogNormal(0.0, 1.0), []
    nodes, weights = map(torch.from_numpy, np.polynomial.hermite_e.hermegauss(5))
    nodes, weights = torch.cartesian_prod(nodes, nodes), torch.outer(weights, weights).flatten()
    for count, inputs, side in (100, 2, 6), (2000, 1, 6), (2000, 2, 12), (4000, 1, 6):
        pyro.set_rng_seed(0)
        x = side * torch.rand(count, inputs, dtype=torch.float64)
        distances = math.sqrt(3) * torch.cdist(x, x)

        def exact_gp(lengthscale, noise, distances=distances):
            t = distances / lengthscale
            total = (1 + t) * (-t).exp() + noise**2 * torch.eye(len(t))
            root = torch.linalg.cholesky(total)
            return dist.MultivariateNormal(0 * t[0], scale_tril=root, validate_args=False)

        y = exact_gp(1.0, 0.3).sample()
        f = GPPriorBNN(transfer(matern(1.5), x), "auto", name="f", lengthscale=prior)

        def model(x, y, f=f):
            noise = pyro.sample("noise", prior)
            with pyro.plate("data", len(x)):
                pyro.sample("y", dist.Normal(f(x), noise), obs=y)

        posterior = run_svi(model, x, y)
        logs = torch.stack([posterior.samples[k].flatten() for k in ("f.lengthscale", "noise")])
        logs = logs.double().log()
        root = torch.linalg.cholesky(logs.cov())
        points = logs.mean(1) + nodes @ root.T
        values = torch.stack([exact_gp(*point.exp()).log_prob(y) for point in points])
        values += prior.base_dist.log_prob(points).sum(1) + nodes.square().sum(1) / 2
        error = posterior.log_evidence() - (values + weights.log()).logsumexp(0) - root.logdet()
        rows.append([count, inputs, posterior.method, f"{error:+.2f}"])
    print_table(["rows", "inputs", "method", "error in nats"], rows)


def banana(data):
    """The mean class probability on a grid, against 1,500 draws of the GP."""
    (x, y), kernel = read_csv(data / "banana.csv"), matern().requires_grad_(False)
    axis = torch.linspace(-3.75, 3.75, 40, dtype=torch.float64)
    grid, f = torch.cartesian_prod(axis, axis), GPPriorBNN(transfer(kernel, x), "auto", name="f")

    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.deterministic("p", (logits := f(x)).sigmoid(), event_dim=0)
            pyro.sample("y", dist.Bernoulli(logits=logits), obs=y)

    reference, rows = gp_classifier(kernel, x, y, grid, 1500).mean(0), []
    for name, run in {"run_nuts": partial(run_nuts, parallel=False), "run_svi": run_svi}.items():
        posterior, seconds = cpu_timed(run, model, x, y)
        error = (posterior.predict_moments(grid, **QUIET)["p"][0] - reference).abs().mean()
        rows.append([name, f"{error:.4f}", seconds])
    print_table(["runner", "mean absolute error", "CPU seconds"], rows)


def mcycle(data):
    """A layer for the mean and one for the log noise, with every fourth row held out."""
    x, y = read_csv(data / "mcycle.csv")
    x, is_held = x[:, 0], torch.arange(len(y)) % 4 == 3
    scale = y[~is_held].std()
    x, y = ((one - one[~is_held].mean()) / one[~is_held].std() for one in (x, y))
    prior = transfer(matern(), x)
    f, g = (GPPriorBNN(prior, "auto", name=k, lengthscale=dist.LogNormal(0.0, 1.0)) for k in "fg")

    def model(x, y=None):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x), (level + g(x)).exp()), obs=y)

    posterior, seconds = cpu_timed(run_svi, model, x[~is_held], y[~is_held])
    loss = scale.log() - posterior.log_predictive(x[is_held], y[is_held], **QUIET).mean()
    ours, theirs = posterior.samples["level"], exact_level(x[~is_held].numpy(), y[~is_held].numpy())
    print(f"held-out NLL {loss:.2f}, in {seconds} CPU seconds")
    print(
        f"level {ours.mean():.2f} ± {ours.std():.2f}; NUTS {theirs.mean():.2f} ± {theirs.std():.2f}"
    )


def exact_level(x, y):
    """The same model as an exact GP in NumPyro, with the mean integrated out."""
    import jax
    import jax.numpy as jnp
    import numpyro
    from numpyro import distributions as theirs

    numpyro.enable_x64()

    def covariance(name):
        t = math.sqrt(5) * abs(x[:, None] - x) / numpyro.sample(name, theirs.LogNormal(0.0, 1.0))
        return (1 + t + t**2 / 3) * jnp.exp(-t) + 1e-8 * jnp.eye(len(x))

    def model():
        white = numpyro.sample("white", theirs.Normal().expand([len(x)]))
        log_noise = (
            numpyro.sample("level", theirs.Normal()) + jnp.linalg.cholesky(covariance("g")) @ white
        )
        total = covariance("f") + jnp.diag(jnp.exp(2 * log_noise))
        numpyro.sample("y", theirs.MultivariateNormal(0 * y, total), obs=y)

    chain = numpyro.infer.MCMC(
        numpyro.infer.NUTS(model), num_warmup=300, num_samples=1000, progress_bar=False
    )
    chain.run(jax.random.key(0))
    return chain.get_samples()["level"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    run_chosen(__doc__, [exact, evidence, banana, mcycle])
