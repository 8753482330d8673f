"""Random effects, under Gaussian noise or on binary rows."""

import pyro
import pyro.distributions as dist
import torch
from gpytorch.kernels import ConstantKernel, MaternKernel, RBFKernel

from .layers import layer, smooth


def eight_schools(*_):
    def model(error, y=None):
        mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
        tau = pyro.sample("tau", dist.HalfCauchy(5.0))
        with pyro.plate("schools", len(error)):
            theta = pyro.sample("theta", dist.Normal(mu, tau))
            pyro.sample("y", dist.Normal(theta, error), obs=y)

    return model


def centred_intercepts(x, *_):
    f = smooth(RBFKernel(), x)

    def model(x, group, y=None):
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        scale = pyro.sample("scale", dist.HalfNormal(1.0))
        with pyro.plate("groups", 30):
            level = pyro.sample("level", dist.Normal(0.0, scale))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x) + level[group], noise), obs=y)

    return model


def noncentred_intercepts(x, *_):
    f = smooth(RBFKernel(), x)

    def model(x, group, y=None):
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        scale = pyro.sample("scale", dist.HalfNormal(1.0))
        with pyro.plate("groups", 30):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x) + scale * z[group], noise), obs=y)

    return model


def nested_effects(x, *_):
    f = smooth(MaternKernel(nu=2.5), x)

    def model(x, classroom, school_of_class, y=None):
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        school_scale = pyro.sample("school_scale", dist.HalfNormal(1.0))
        class_scale = pyro.sample("class_scale", dist.HalfNormal(1.0))
        with pyro.plate("schools", 12):
            school = pyro.sample("school", dist.Normal(0.0, school_scale))
        with pyro.plate("classes", len(school_of_class)):
            level = pyro.sample("level", dist.Normal(school[school_of_class], class_scale))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x) + level[classroom], noise), obs=y)

    return model


def sleepstudy(days, *_):
    f = smooth(MaternKernel(nu=2.5), days, log_lengthscale=1.0)

    def model(days, subject, y=None):
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        scales = pyro.sample("scales", dist.HalfNormal(1.0).expand([2]).to_event(1))
        correlation = pyro.sample("correlation", dist.LKJCholesky(2, 2.0))
        line = dist.MultivariateNormal(torch.zeros(2), scale_tril=scales[:, None] * correlation)
        with pyro.plate("subjects", 18):
            own = pyro.sample("own", line)
        with pyro.plate("data", len(days)):
            mean = f(days) + own[subject, 0] + own[subject, 1] * days
            pyro.sample("y", dist.Normal(mean, noise), obs=y)

    return model


def binary_pairs(*_):
    def model(group, y=None):
        intercept = pyro.sample("intercept", dist.Normal(0.0, 2.0))
        scale = pyro.sample("scale", dist.LogNormal(0.5, 1.0))
        with pyro.plate("groups", 1000):
            level = pyro.sample("level", dist.Normal(0.0, scale))
        with pyro.plate("data", len(group)):
            pyro.sample("y", dist.Bernoulli(logits=intercept + level[group]), obs=y)

    return model


def binary_pairs_layer(x, *_):
    variance = dist.LogNormal(1.0, 2.0)
    level = layer(ConstantKernel(), x, "level", num_groups=1000, constant=1.0, outputscale=variance)

    def model(x, group, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Bernoulli(logits=level(x, group=group)), obs=y)

    return model
