"""A Pyro model as a latent Gaussian model, with its Gaussian latents integrated out."""
