"""The twins of ``models.nonlinear``."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from . import gaussian
from .gaussian import Curve, normal, rbf


def _rbf_root(x, lengthscale):
    """A square root of a fixed kernel's matrix, without the eigenvalues that are only rounding."""
    values, vectors = np.linalg.eigh(np.exp(-((gaussian.distances(x) / lengthscale) ** 2) / 2))
    return vectors[:, values > 1e-10] * np.sqrt(values[values > 1e-10])


def bounded_tail(x, y):
    """The shape is measured from the least that the rows allow, so no step leaves the support."""
    root = _rbf_root(x, 1.5)
    f, proposal = root @ normal("_f", root.shape[1]), dist.HalfNormal(0.3)
    slack = numpyro.sample("_slack", proposal)
    shape = slack - (jnp.exp(f) / y).min()
    numpyro.factor("shape_prior", dist.Normal(0.1, 0.3).log_prob(shape) - proposal.log_prob(slack))
    numpyro.factor("y", -f - (1 + 1 / shape) * jnp.log1p(shape * y / jnp.exp(f)))
    return {"shape": shape, "f": Curve(x, f)}


def von_mises(x, y):
    """Its coordinates are about the unwrapped angles, so that no chain starts a turn away."""
    basis = np.column_stack([np.full(len(x), 0.5), 2**0.5 * _rbf_root(x, 1.5)])
    weights = gaussian.informed_weights("_f", np.ones(basis.shape[1]), basis, np.unwrap(y), 10.0)
    concentration = numpyro.sample("concentration", dist.LogNormal(1.0, 1.0))
    numpyro.sample("y", dist.VonMises(basis @ weights, concentration), obs=y)
    return {"level": 0.5 * weights[0], "f": Curve(x, basis[:, 1:] @ weights[1:])}


def measurement_error(seen, y):
    noise = numpyro.sample("noise", dist.HalfNormal(0.5))
    lengthscale = numpyro.sample("f.lengthscale", dist.LogNormal(0.0, 0.5))
    shrink = 1 / (1 + 0.3**2)  # The prior of x, given what was seen of it.
    x = numpyro.sample("x", dist.Normal(shrink * seen, 0.3 * shrink**0.5))
    grid = np.linspace(-2, 2, 21)
    both = jnp.append(x, grid)
    covariance = rbf((both[:, None] - both) / lengthscale)
    draw = gaussian.integrate_out(y, noise, (covariance, np.eye(len(x), len(both))))
    return lambda key: {"f": Curve(grid, draw(key)[0][len(x) :])}


def recursion(pushes, y):
    """The basis is exact to rounding error wherever the path can go."""
    grid = np.linspace(-1.2, 1.2, 25)
    on_grid, frequencies = gaussian.sine_basis(grid, boundary=6.0, size=28)
    weights = gaussian.rbf_scales(frequencies, 1.0, 1.0) * normal("_f", 28)

    def step(state, push):
        state += 0.4 * (gaussian.sine_basis(state, 6.0, 28)[0] @ weights + push)
        return state, state

    _, path = jax.lax.scan(step, jnp.zeros(()), pushes)
    numpyro.sample("y", dist.Normal(path, numpyro.sample("noise", dist.HalfNormal(0.3))), obs=y)
    return {"f": Curve(grid, on_grid @ weights)}
