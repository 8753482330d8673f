"""Sums, products and averages of curves under Gaussian noise."""

import pyro
import pyro.distributions as dist
import torch
from gpytorch.kernels import MaternKernel, PeriodicKernel, RBFKernel

from .layers import layer, smooth


def boston_additive(x, *_):
    smooths = [
        smooth(MaternKernel(nu=2.5), column, f"f{j}", log_lengthscale=0.5)
        for j, column in enumerate(x.T)
    ]

    def model(x, linear, y=None):
        intercept = pyro.sample("intercept", dist.Normal(0.0, 1.0))
        beta = pyro.sample("beta", dist.Normal(0.0, 1.0).expand([5]).to_event(1))
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("data", len(x)):
            curves = sum(f(x[:, j]) for j, f in enumerate(smooths))
            pyro.sample("y", dist.Normal(intercept + linear @ beta + curves, noise), obs=y)

    return model


def bin_averages(x, *_):
    f = layer(MaternKernel(nu=2.5), x, lengthscale=0.7)

    def model(x, weights, y=None):
        noise = pyro.sample("noise", dist.LogNormal(-3.0, 1.0))
        averages = weights @ f(x)
        with pyro.plate("bins", len(weights)):
            pyro.sample("y", dist.Normal(averages, noise), obs=y)

    return model


def births(time, *_):
    trend = smooth(RBFKernel(), time, "trend")
    yearly = smooth(PeriodicKernel(), time, "yearly", period_length=1.0)
    slow = smooth(RBFKernel(), time, "slow", log_lengthscale=2.0)

    def model(time, weekday, day, y=None):
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        day_scale = pyro.sample("day_scale", dist.HalfNormal(1.0))
        with pyro.plate("weekdays", 6):
            from_monday = pyro.sample("from_monday", dist.Normal(0.0, 1.0))
        by_weekday = torch.cat([torch.zeros(1), from_monday])
        with pyro.plate("days", 366):
            by_day = pyro.sample("by_day", dist.Normal(0.0, day_scale))
        with pyro.plate("data", len(time)):
            week = by_weekday[weekday] * slow(time).exp()
            mean = trend(time) + yearly(time) + week + by_day[day]
            pyro.sample("y", dist.Normal(mean, noise), obs=y)

    return model
