"""The layer that most of the models use."""

import pyro.distributions as dist

from pyro_gpprior import GPPriorBNN, transfer_prior


def layer(kernel, domain, name="f", **options):
    prior = transfer_prior(kernel, domain, disable_progbar=True)
    return GPPriorBNN(prior, "auto", name=name, **options)


def smooth(kernel, domain, name="f", log_lengthscale=0.0, **options):
    """A layer with an inferred lengthscale and variance."""
    lengthscale, variance = dist.LogNormal(log_lengthscale, 0.7), dist.LogNormal(-1.0, 1.0)
    return layer(kernel, domain, name, lengthscale=lengthscale, outputscale=variance, **options)
