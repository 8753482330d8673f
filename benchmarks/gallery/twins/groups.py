"""The twins of ``models.groups``."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from .gaussian import Curve, half_normal, integrate_out, matern52, normal, rbf, smooth_covariance


def _one_hot(index):
    return np.eye(index.max() + 1)[index]


def eight_schools(error, y):
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    theta = mu + numpyro.sample("tau", dist.HalfCauchy(5.0)) * normal("_theta", len(y))
    numpyro.sample("y", dist.Normal(theta, error), obs=y)
    return {"theta": theta}


def _intercepts(x, group, y):
    noise, scale = half_normal("noise"), half_normal("scale")
    levels = scale**2 * jnp.eye(30), _one_hot(group)
    draw = integrate_out(y, noise, (smooth_covariance(rbf, x), None), levels)

    def latents(key):
        f, level = draw(key)
        return Curve(x, f), level, level / scale

    return latents


def centred_intercepts(x, group, y):
    draw = _intercepts(x, group, y)

    def latents(key):
        f, level, _ = draw(key)
        return {"f": f, "level": level}

    return latents


def noncentred_intercepts(x, group, y):
    draw = _intercepts(x, group, y)

    def latents(key):
        f, _, z = draw(key)
        return {"f": f, "z": z}

    return latents


def nested_effects(x, classroom, school_of_class, y):
    distinct, index = np.unique(x, return_inverse=True)
    draw = integrate_out(
        y,
        half_normal("noise"),
        (smooth_covariance(matern52, distinct), _one_hot(index)),
        (half_normal("school_scale") ** 2 * jnp.eye(12), _one_hot(school_of_class[classroom])),
        (half_normal("class_scale") ** 2 * jnp.eye(48), _one_hot(classroom)),
    )

    def latents(key):
        f, school, own = draw(key)
        return {"f": Curve(distinct, f), "school": school, "level": school[school_of_class] + own}

    return latents


def sleepstudy(days, subject, y):
    scales = numpyro.sample("scales", dist.HalfNormal(1.0).expand([2]))
    root = scales[:, None] * numpyro.sample("correlation", dist.LKJCholesky(2, 2.0))
    lines = np.stack([_one_hot(subject), _one_hot(subject) * days[:, None]], -1)
    distinct, index = np.unique(days, return_inverse=True)
    draw = integrate_out(
        y,
        half_normal("noise"),
        (smooth_covariance(matern52, distinct, log_lengthscale=1.0), _one_hot(index)),
        (jnp.kron(jnp.eye(18), root @ root.T), lines.reshape(len(y), -1)),
    )

    def latents(key):
        f, own = draw(key)
        return {"f": Curve(distinct, f), "own": own}

    return latents


def binary_pairs(group, y):
    intercept = numpyro.sample("intercept", dist.Normal(0.0, 2.0))
    level = numpyro.sample("scale", dist.LogNormal(0.5, 1.0)) * normal("_level", 1000)
    numpyro.sample("y", dist.Bernoulli(logits=intercept + level[group]), obs=y)
    return {"level": level}


def binary_pairs_layer(x, group, y):
    variance = numpyro.sample("level.outputscale", dist.LogNormal(1.0, 2.0))
    level = jnp.sqrt(variance) * normal("_level", 1000)[group]
    numpyro.sample("y", dist.Bernoulli(logits=level), obs=y)
    return {"level": Curve(x, level, group)}
