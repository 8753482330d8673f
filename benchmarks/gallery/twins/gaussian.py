"""Kernels in GPyTorch's conventions, and ways to sample or integrate out Gaussian latents."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.linalg import cho_solve, solve_triangular


class Curve(NamedTuple):
    """A layer's values at fixed inputs."""

    x: np.ndarray
    values: Any
    group: np.ndarray | None = None


def rbf(r):
    return jnp.exp(-(r**2) / 2)


def matern32(r):
    return (1 + 3**0.5 * r) * jnp.exp(-(3**0.5) * r)


def matern52(r):
    return (1 + 5**0.5 * r + 5 * r**2 / 3) * jnp.exp(-(5**0.5) * r)


def distances(x):
    x = x.reshape(len(x), -1)
    return np.linalg.norm(x[:, None] - x, axis=-1)


def cholesky(covariance):
    jitter = 1e-9 * jnp.diagonal(covariance).mean()
    return jnp.linalg.cholesky(covariance + jitter * jnp.eye(len(covariance)))


def half_normal(name):
    return numpyro.sample(name, dist.HalfNormal(1.0))


def normal(name, size, scale=1.0):
    return numpyro.sample(name, dist.Normal(0.0, scale).expand([size]))


def hyperparameters(name="f", log_lengthscale=0.0):
    """The lengthscale and the variance, with the priors of ``models.layers.smooth``."""
    return (
        numpyro.sample(f"{name}.lengthscale", dist.LogNormal(log_lengthscale, 0.7)),
        numpyro.sample(f"{name}.outputscale", dist.LogNormal(-1.0, 1.0)),
    )


def smooth_covariance(kernel, x, name="f", log_lengthscale=0.0):
    lengthscale, variance = hyperparameters(name, log_lengthscale)
    return variance * kernel(distances(x) / lengthscale)


def smooth(kernel, x, log_lengthscale=0.0):
    """A whitened GP on the distinct inputs, read at every row."""
    distinct, index = np.unique(x, axis=0, return_inverse=True)
    root = cholesky(smooth_covariance(kernel, distinct, "f", log_lengthscale))
    return (root @ normal("_f", len(distinct)))[index.ravel()]


def sine_basis(x, boundary, size):
    """The Laplacian's eigenfunctions on [-boundary, boundary], and their frequencies."""
    frequencies = np.pi * np.arange(1, size + 1) / (2 * boundary)
    sin = np.sin if isinstance(x, np.ndarray) else jnp.sin
    return sin((x[..., None] + boundary) * frequencies) / boundary**0.5, frequencies


def rbf_scales(frequencies, lengthscale, variance):
    """The sds of the weights of ``sine_basis``: the root of the spectral density."""
    height = jnp.sqrt(variance * lengthscale * (2 * np.pi) ** 0.5)
    return height * jnp.exp(-((lengthscale * frequencies) ** 2) / 4)


def fourier_basis(x, harmonics):
    """A constant, and the cosines and sines of period one."""
    angles = 2 * np.pi * x[:, None] * np.arange(1, harmonics + 1)
    return np.column_stack([np.ones(len(x)), np.cos(angles), np.sin(angles)])


def periodic_scales(harmonics, lengthscale, variance):
    """The sds of the weights of ``fourier_basis``. GPyTorch does not square this lengthscale."""
    lags = np.arange(4 * harmonics) / (4 * harmonics)
    kernel = jnp.exp(-2 * np.sin(np.pi * lags) ** 2 / lengthscale)
    cosines = fourier_basis(lags, harmonics)[:, : harmonics + 1]
    power = jnp.maximum(kernel @ cosines / len(lags), 1e-13)
    return jnp.sqrt(variance * jnp.concatenate([power[:1], 2 * power[1:], 2 * power[1:]]))


def informed_weights(name, scales, basis, guess, precision):
    """Weights with the prior Normal(0, scales), in coordinates that suit informative rows.

    The coordinates would be white if each row saw ``basis @ weights`` as ``guess``, with that
    precision. It is only a change of variables, so a poor guess costs time and not accuracy.
    """
    gram, score = (basis.T * precision) @ basis, (basis.T * precision) @ guess
    root = jnp.linalg.cholesky(jnp.eye(len(gram)) + scales[:, None] * gram * scales)
    z = normal(name, len(gram))
    white = solve_triangular(root.T, z + solve_triangular(root, scales * score, lower=True))
    numpyro.factor(f"{name}_prior", (z @ z - white @ white) / 2 - jnp.log(root.diagonal()).sum())
    return scales * white


def informed_effects(name, scale, score, precision):
    """``informed_weights`` for effects that share no rows. A score is a precision times a guess."""
    root, z = jnp.sqrt(1 + scale**2 * precision), normal(name, len(score))
    white = (z + scale * score / root) / root
    numpyro.factor(f"{name}_prior", (z**2 - white**2) / 2 - jnp.log(root))
    return scale * white


def integrate_out(y, noise, *terms):
    """Observe a sum of Gaussian terms under noise, and return ``key -> their values given y``.

    A term is a covariance and the matrix by which rows read it, or ``None`` for the identity.
    """

    def read(design, values):
        return values if design is None else design @ values

    total = sum(read(design, read(design, covariance).T) for covariance, design in terms)
    root = jnp.linalg.cholesky(total + noise**2 * jnp.eye(len(y)))
    numpyro.sample("y", dist.MultivariateNormal(jnp.zeros(len(y)), scale_tril=root), obs=y)

    def draw(key):  # Matheron's rule.
        key, *keys = jax.random.split(key, len(terms) + 1)
        residual, priors = y - noise * jax.random.normal(key, y.shape), []
        for key, (covariance, design) in zip(keys, terms, strict=True):
            priors.append(cholesky(covariance) @ jax.random.normal(key, (len(covariance),)))
            residual -= read(design, priors[-1])
        solved = cho_solve((root, True), residual)
        return [
            prior + solved @ read(design, covariance)
            for prior, (covariance, design) in zip(priors, terms, strict=True)
        ]

    return draw
