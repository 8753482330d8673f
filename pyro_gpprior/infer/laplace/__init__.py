"""The Laplace approximation of the output weights, given a model's other latents."""
