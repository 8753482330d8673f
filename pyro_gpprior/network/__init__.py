"""The network as pure functions of arrays, for PyTorch and JAX alike. Nothing here knows Pyro."""
