"""The twins of ``models.counts``."""

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist

from . import gaussian
from .gaussian import Curve, half_normal, hyperparameters, matern32, matern52, normal, smooth


def _poisson(log_rate, y):
    numpyro.sample("y", dist.Poisson(jnp.exp(log_rate)), obs=y)


def _intercept(scale):
    return numpyro.sample("intercept", dist.Normal(0.0, scale))


def grouseticks(height, year, brood, location, y):
    """Large counts pin their effects and zeros do not, so neither plain form mixes."""
    f, by_year = smooth(matern52, height, log_lengthscale=0.5), normal("by_year", 3, 2.0)
    by_location = half_normal("location_scale") * normal("_location", 63)
    brood_scale, row_scale = half_normal("brood_scale"), half_normal("row_scale")
    shared = f + by_year[year] + by_location[location]
    rest, precision = np.log(y + 0.5) - shared, y / (1 + y * row_scale**2)
    sums = (jnp.bincount(brood, part, length=118) for part in (precision * rest, precision))
    by_brood = gaussian.informed_effects("_brood", brood_scale, *sums)
    by_row = gaussian.informed_effects("_row", row_scale, y * (rest - by_brood[brood]), y)
    _poisson(shared + by_brood[brood] + by_row, y)
    effects = {"by_brood": by_brood, "by_location": by_location, "by_row": by_row}
    return {"f": Curve(height, f), **effects}


def epilepsy(baseline, covariates, subject, y):
    f = smooth(matern52, baseline, log_lengthscale=1.0)
    by_subject = half_normal("subject_scale") * normal("subject_z", 59)
    by_row = half_normal("row_scale") * normal("row_z", len(y))
    _poisson(_intercept(3.0) + covariates @ normal("beta", 3) + f + by_subject[subject] + by_row, y)
    return {"f": Curve(baseline, f)}


def people_by_bins(time, y):
    f = smooth(matern52, time)
    _poisson(f + normal("person", len(y), half_normal("scale"))[:, None], y)
    return {"f": Curve(time, f)}


def tokyo_rainfall(season, years, y):
    """The kernel's Fourier series is exact to rounding error well before 30 harmonics."""
    scales = gaussian.periodic_scales(30, *hyperparameters())
    f = gaussian.fourier_basis(season, 30) @ (scales * normal("_f", len(scales)))
    numpyro.sample("y", dist.Binomial(years, logits=_intercept(2.0) + f), obs=y)
    return {"f": Curve(season, f)}


def coal(year, y):
    f = smooth(matern32, year)
    _poisson(_intercept(1.0) + f, y)
    return {"f": Curve(year, f)}


def scotland(outdoors, expected, adjacency, y):
    """One eigenbasis whitens the CAR field at every ``rho``."""
    root_degree = np.sqrt(adjacency.sum(1))
    values, vectors = np.linalg.eigh(adjacency / np.outer(root_degree, root_degree))
    rho = numpyro.sample("rho", dist.Uniform(0.0, 0.99))
    weights = half_normal("field_scale") * normal("_field", len(y)) / jnp.sqrt(1 - rho * values)
    field = vectors @ weights / root_degree
    region = half_normal("region_scale") * normal("_region", len(y))
    fixed = _intercept(1.0) + numpyro.sample("beta", dist.Normal(0.0, 1.0)) * outdoors
    _poisson(np.log(expected) + fixed + field + region, y)
    return {"field": field, "region": region}


def leukaemia(place, covariates, years, died):
    f, shape = smooth(matern32, place), numpyro.sample("shape", dist.LogNormal(0.0, 0.5))
    log_risk = _intercept(2.0) + covariates @ normal("beta", 4) + f
    log_hazard = log_risk + jnp.log(shape) + (shape - 1) * np.log(years)
    numpyro.factor("y", died * log_hazard - jnp.exp(log_risk + shape * np.log(years)))
    return {"f": Curve(place, f)}


def crossed_effects(x, user, item, y):
    """The basis is exact for lengthscales from 0.35 to 2.5."""
    sines, frequencies = gaussian.sine_basis(x, boundary=7.0, size=64)
    basis = np.column_stack([np.ones(len(x)), sines])
    scales = jnp.append(1.0, gaussian.rbf_scales(frequencies, *hyperparameters()))
    bins = np.digitize(x, np.linspace(-2, 2, 41)[1:-1])
    rate = (np.bincount(bins, y) / np.bincount(bins))[bins]
    weights = gaussian.informed_weights("_weights", scales, basis, np.log(rate), rate)
    by_user = normal("by_user", 1000, half_normal("user_scale"))
    by_item = normal("by_item", 300, half_normal("item_scale"))
    curve = basis @ weights
    _poisson(curve + by_user[user] + by_item[item], y)
    return {"intercept": weights[0], "f": Curve(x, curve - weights[0])}
