"""Counts and survival times."""

import pyro
import pyro.distributions as dist
import torch
from gpytorch.kernels import MaternKernel, PeriodicKernel, RBFKernel

from .layers import smooth


def grouseticks(height, *_):
    f = smooth(MaternKernel(nu=2.5), height, log_lengthscale=0.5)

    def model(height, year, brood, location, y=None):
        brood_scale = pyro.sample("brood_scale", dist.HalfNormal(1.0))
        location_scale = pyro.sample("location_scale", dist.HalfNormal(1.0))
        row_scale = pyro.sample("row_scale", dist.HalfNormal(1.0))
        with pyro.plate("years", 3):
            by_year = pyro.sample("by_year", dist.Normal(0.0, 2.0))
        with pyro.plate("broods", 118):
            by_brood = pyro.sample("by_brood", dist.Normal(0.0, brood_scale))
        with pyro.plate("locations", 63):
            by_location = pyro.sample("by_location", dist.Normal(0.0, location_scale))
        with pyro.plate("data", len(height)):
            by_row = pyro.sample("by_row", dist.Normal(0.0, row_scale))
            effects = by_year[year] + by_brood[brood] + by_location[location] + by_row
            pyro.sample("y", dist.Poisson((f(height) + effects).exp()), obs=y)

    return model


def epilepsy(baseline, *_):
    f = smooth(MaternKernel(nu=2.5), baseline, log_lengthscale=1.0)

    def model(baseline, covariates, subject, y=None):
        intercept = pyro.sample("intercept", dist.Normal(0.0, 3.0))
        beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([3]).to_event(1))
        subject_scale = pyro.sample("subject_scale", dist.HalfNormal(1.0))
        row_scale = pyro.sample("row_scale", dist.HalfNormal(1.0))
        with pyro.plate("subjects", 59):
            subject_z = pyro.sample("subject_z", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(baseline)):
            row_z = pyro.sample("row_z", dist.Normal(0.0, 1.0))
            effects = subject_scale * subject_z[subject] + row_scale * row_z
            log_rate = intercept + covariates @ beta + f(baseline) + effects
            pyro.sample("y", dist.Poisson(log_rate.exp()), obs=y)

    return model


def people_by_bins(time, *_):
    f = smooth(MaternKernel(nu=2.5), time)

    def model(time, y=None):
        scale = pyro.sample("scale", dist.HalfNormal(1.0))
        people, bins = pyro.plate("people", 40, dim=-2), pyro.plate("bins", len(time), dim=-1)
        with bins:
            curve = f(time)
        with people:
            person = pyro.sample("person", dist.Normal(0.0, scale))
        with people, bins:
            pyro.sample("y", dist.Poisson((curve + person).exp()), obs=y)

    return model


def tokyo_rainfall(season, *_):
    f = smooth(PeriodicKernel(), season, period_length=1.0)

    def model(season, years, y=None):
        intercept = pyro.sample("intercept", dist.Normal(0.0, 2.0))
        with pyro.plate("days", len(season)):
            pyro.sample("y", dist.Binomial(years, logits=intercept + f(season)), obs=y)

    return model


def coal(year, *_):
    f = smooth(MaternKernel(nu=1.5), year)

    def model(year, y=None):
        intercept = pyro.sample("intercept", dist.Normal(0.0, 1.0))
        with pyro.plate("bins", len(year)):
            pyro.sample("y", dist.Poisson((intercept + f(year)).exp()), obs=y)

    return model


def scotland(*_):
    def model(outdoors, expected, adjacency, y=None):
        intercept = pyro.sample("intercept", dist.Normal(0.0, 1.0))
        beta = pyro.sample("beta", dist.Normal(0.0, 1.0))
        rho = pyro.sample("rho", dist.Uniform(0.0, 0.99))
        field_scale = pyro.sample("field_scale", dist.HalfNormal(1.0))
        region_scale = pyro.sample("region_scale", dist.HalfNormal(1.0))
        precision = (adjacency.sum(1).diag() - rho * adjacency) / field_scale**2
        car = dist.MultivariateNormal(torch.zeros(len(adjacency)), precision_matrix=precision)
        field = pyro.sample("field", car)
        with pyro.plate("regions", len(expected)):
            region = pyro.sample("region", dist.Normal(0.0, region_scale))
            risk = (intercept + beta * outdoors + field + region).exp()
            pyro.sample("y", dist.Poisson(expected * risk), obs=y)

    return model


def leukaemia(place, *_):
    f = smooth(MaternKernel(nu=1.5), place)

    def model(place, covariates, years, died):
        intercept = pyro.sample("intercept", dist.Normal(0.0, 2.0))
        beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([4]).to_event(1))
        shape = pyro.sample("shape", dist.LogNormal(0.0, 0.5))
        with pyro.plate("patients", len(place)):
            log_risk = intercept + covariates @ beta + f(place)
            log_hazard = log_risk + shape.log() + (shape - 1) * years.log()
            pyro.factor("y", died * log_hazard - log_risk.exp() * years**shape)

    return model


def crossed_effects(x, *_):
    f = smooth(RBFKernel(), x)

    def model(x, user, item, y=None):
        intercept = pyro.sample("intercept", dist.Normal(0.0, 1.0))
        user_scale = pyro.sample("user_scale", dist.HalfNormal(1.0))
        item_scale = pyro.sample("item_scale", dist.HalfNormal(1.0))
        with pyro.plate("users", 1000):
            by_user = pyro.sample("by_user", dist.Normal(0.0, user_scale))
        with pyro.plate("items", 300):
            by_item = pyro.sample("by_item", dist.Normal(0.0, item_scale))
        with pyro.plate("data", len(x)):
            log_rate = intercept + f(x) + by_user[user] + by_item[item]
            pyro.sample("y", dist.Poisson(log_rate.exp()), obs=y)

    return model
