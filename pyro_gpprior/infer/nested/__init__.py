"""Nested inference: a few points of the hyperparameters, and the Gaussian latents given each."""
