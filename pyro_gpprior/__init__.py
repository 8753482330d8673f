"""Gaussian process priors for Bayesian neural networks in Pyro."""
