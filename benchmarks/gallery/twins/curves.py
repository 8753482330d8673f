"""The twins of ``models.curves``."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.linalg import solve_triangular

from . import gaussian
from .gaussian import Curve, half_normal, hyperparameters, integrate_out, matern52, normal


def boston_additive(x, linear, y):
    smooths = [
        (gaussian.smooth_covariance(matern52, column, f"f{j}", log_lengthscale=0.5), None)
        for j, column in enumerate(x.T)
    ]
    fixed = np.eye(6), np.column_stack([np.ones(len(y)), linear])
    draw = integrate_out(y, half_normal("noise"), fixed, *smooths)

    def latents(key):
        weights, *values = draw(key)
        curves = {f"f{j}": Curve(x[:, j], f) for j, f in enumerate(values)}
        return {"intercept": weights[0], "beta": weights[1:], **curves}

    return latents


def bin_averages(x, weights, y):
    noise = numpyro.sample("noise", dist.LogNormal(-3.0, 1.0))
    with jax.ensure_compile_time_eval():
        covariance = matern52(gaussian.distances(x) / 0.7)
    draw = integrate_out(y, noise, (covariance, weights))
    return lambda key: {"f": Curve(x, draw(key)[0])}


def _weekly_term(time, weekday, y):
    """The weekday effects, and the log of the slow curve that multiplies them."""
    swing = y - np.convolve(y, np.ones(7) / 7, "same")
    pattern = (np.bincount(weekday, swing) / np.bincount(weekday))[weekday]
    precision = pattern**2 / np.var(swing - pattern)
    basis, frequencies = gaussian.sine_basis(time, boundary=40.0, size=100)
    # The rows see only the product of the effects and the curve's level, so sample that product.
    centre = basis.mean(0)
    scales = gaussian.rbf_scales(frequencies, *hyperparameters("slow", 2.0))
    guess = swing / pattern - 1
    weights = gaussian.informed_weights("_slow", scales, basis - centre, guess, precision)
    level = jnp.exp(centre @ weights)
    return normal("_from_monday", 6, level) / level, basis @ weights


def births(time, weekday, day, y):
    """The trend, the yearly curve and the day effects are integrated out, in weight space."""
    noise, day_scale = half_normal("noise"), half_normal("day_scale")
    from_monday, slow = _weekly_term(time, weekday, y)
    rest = y - jnp.append(0.0, from_monday)[weekday] * jnp.exp(slow)

    sines, frequencies = gaussian.sine_basis(time, boundary=12.0, size=200)
    waves = gaussian.fourier_basis(time, 20)
    basis = np.column_stack([sines, waves])
    scales = jnp.append(
        gaussian.rbf_scales(frequencies, *hyperparameters("trend")),
        gaussian.periodic_scales(20, *hyperparameters("yearly")),
    )
    # The days' block of the precision is diagonal, so they are eliminated first.
    counts, sums = np.bincount(day), np.eye(366)[day].T @ basis
    day_precision = counts / noise**2 + day_scale**-2
    day_score = jax.ops.segment_sum(rest, day, 366) / noise**2
    cross, gram = sums / noise**2, basis.T @ basis / noise**2
    for count in np.unique(counts):
        alike = sums[counts == count]
        gram -= alike.T @ alike / (count * noise**2 + noise**4 / day_scale**2)
    root = jnp.linalg.cholesky(jnp.eye(len(gram)) + scales[:, None] * gram * scales)
    score = rest @ basis / noise**2 - (day_score / day_precision) @ sums / noise**2
    white = solve_triangular(root, scales * score, lower=True)
    explained = white @ white + day_score @ (day_score / day_precision)
    log_root = jnp.log(root.diagonal()).sum() + jnp.log(day_precision * day_scale**2).sum() / 2
    numpyro.factor("y", dist.Normal(0.0, noise).log_prob(rest).sum() + explained / 2 - log_root)

    def latents(key):
        z, day_z = jnp.split(jax.random.normal(key, (len(white) + 366,)), [len(white)])
        weights = scales * solve_triangular(root.T, white + z)
        return {
            "from_monday": from_monday,
            "by_day": (day_score - cross @ weights) / day_precision + day_z / day_precision**0.5,
            "trend": Curve(time, sines @ weights[: len(frequencies)]),
            "yearly": Curve(time, waves @ weights[len(frequencies) :]),
            "slow": Curve(time, slow),
        }

    return latents
