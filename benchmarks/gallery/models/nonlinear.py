"""Models far from a Gaussian: a bounded support, a circle, and latent inputs."""

import pyro
import pyro.distributions as dist
import torch
from gpytorch.kernels import RBFKernel

from .layers import layer


def bounded_tail(x, *_):
    f = layer(RBFKernel(), x, lengthscale=1.5)

    def model(x, y=None):
        shape = pyro.sample("shape", dist.Normal(0.1, 0.3))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.GeneralizedPareto(0.0, f(x).exp(), shape), obs=y)

    return model


def von_mises(x, *_):
    f = layer(RBFKernel(), x, lengthscale=1.5, outputscale=2.0)

    def model(x, y=None):
        # A wider prior would put real mass a whole turn away, where no chain could measure it.
        level = pyro.sample("level", dist.Normal(0.0, 0.5))
        concentration = pyro.sample("concentration", dist.LogNormal(1.0, 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.VonMises(level + f(x), concentration), obs=y)

    return model


def measurement_error(*_):
    f = layer(RBFKernel(), (-3, 3), lengthscale=dist.LogNormal(0.0, 0.5))

    def model(seen, y=None):
        noise = pyro.sample("noise", dist.HalfNormal(0.5))
        with pyro.plate("data", len(seen)):
            x = pyro.sample("x", dist.Normal(0.0, 1.0))
            pyro.sample("seen", dist.Normal(x, 0.3), obs=seen)
            pyro.sample("y", dist.Normal(f(x), noise), obs=y)

    return model


def recursion(*_):
    f = layer(RBFKernel(), (-3, 3), lengthscale=1.0)

    def model(pushes, y=None):
        noise = pyro.sample("noise", dist.HalfNormal(0.3))
        drift, path = f.sample_function(), [torch.zeros(1)]
        for push in pushes:
            path.append(path[-1] + 0.4 * (drift(path[-1]) + push))
        with pyro.plate("steps", len(pushes)):
            pyro.sample("y", dist.Normal(torch.cat(path[1:], -1), noise), obs=y)

    return model
