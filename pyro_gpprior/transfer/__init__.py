"""Fitting a prior to a target: reading kernels, losses and optimisers."""
