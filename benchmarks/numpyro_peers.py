"""The NumPyro models of ``benchmarks.nuts`` and ``benchmarks.calls``."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import torch
from numpyro.contrib.hsgp.approximation import hsgp_squared_exponential
from numpyro.infer import MCMC, NUTS, Predictive
from numpyro.infer.util import initialize_model

from benchmarks.common import timed
from pyro_gpprior.numpyro import GPPriorBNN


def run(build, prior, x, y, new, *, warmup, draws):
    """One chain, compiled whole, which is NumPyro's fastest way. Also its seconds of compiling."""
    jax.clear_caches()
    model, predict = build(prior, x.numpy(), y.numpy(), new.numpy())

    @jax.jit
    def sample(key):
        first, second = jax.random.split(key)
        mcmc = MCMC(NUTS(model), num_warmup=warmup, num_samples=draws, progress_bar=False)
        mcmc.run(first)
        return predict(second, mcmc.get_samples())

    compiled, seconds = timed(lambda: sample.lower(jax.random.key(0)).compile())
    return torch.tensor(np.array(compiled(jax.random.key(0)))), seconds


def sample_noise():
    return numpyro.sample("noise", dist.HalfNormal(1.0))


def network(width, frozen, prior, x, y, new, noise=None):
    f = GPPriorBNN(prior, width, name="f", freeze_hidden=frozen)

    def model(x=x, y=y):
        numpyro.sample("y", f.marginal(x, noise or sample_noise()), obs=y)

    def predict(key, samples):
        first, second = jax.random.split(key)
        samples = f.with_output_weights(first, model, samples)
        return Predictive(model, samples)(second, new, None)["f.value"]

    return model, predict


def hsgp(basis_size, prior, x, y, new):
    both, lengthscale = np.concatenate([x, new]), float(prior.hyperparameters["lengthscale"])
    both = both - (both.min(0) + both.max(0)) / 2
    # Farther walls cut the spectrum shorter, so with few bases they must stay closer.
    walls = (np.abs(both).max(0) + (3.0 if basis_size > 8 else 1.5) * lengthscale).tolist()

    def model():
        f = hsgp_squared_exponential(both, 1.0, lengthscale, walls, basis_size)
        numpyro.deterministic("f", f[len(x) :])
        numpyro.sample("y", dist.Normal(f[: len(x)], sample_noise()), obs=y)

    return model, lambda key, samples: samples["f"]


def exact_gp(prior, x, y, new):
    z = np.concatenate([x, new]).astype(float) / float(prior.hyperparameters["lengthscale"])
    joint, n = np.exp(-np.square(z[:, None] - z).sum(-1) / 2), len(x)
    # With the kernel fixed, one eigendecomposition serves every noise level.
    values, vectors = np.linalg.eigh(joint[:n, :n])
    values, rotated, cross = values.clip(0), vectors.T @ y, joint[n:, :n] @ vectors

    def model():
        numpyro.sample("y", dist.Normal(0.0, jnp.sqrt(values + sample_noise() ** 2)), obs=rotated)

    def predict(key, samples):
        precision = 1 / (values + samples["noise"][:, None] ** 2)
        mean = (precision * rotated) @ cross.T
        sd = jnp.sqrt(jnp.clip(1 - precision @ np.square(cross).T, 0))
        return mean + sd * jax.random.normal(key, mean.shape)

    return model, predict


def network_and_hsgp(prior, width, x):
    """Two functions of that many weights, as parts of a model."""
    x, each = x.numpy(), round(width ** (1 / x.shape[1]))
    f = GPPriorBNN(prior, width, name="f", freeze_hidden=True)
    return lambda: f(x), lambda: hsgp_squared_exponential(x, 1.0, 1.0, 5.0, each)


def leapfrog(f, y, likelihood):
    """The compiled gradient, which is the work of a step of NUTS."""

    def model():
        is_gaussian = likelihood == "gaussian"
        rows = dist.Normal(f(), sample_noise()) if is_gaussian else dist.Poisson(jnp.exp(f()))
        numpyro.sample("y", rows, obs=y.numpy())

    start, potential, *_ = initialize_model(jax.random.key(0), model)
    gradient = jax.jit(jax.grad(potential))
    return lambda: jax.block_until_ready(gradient(start.z))
