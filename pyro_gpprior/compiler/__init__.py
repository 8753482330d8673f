"""A function of tensors as a flat graph, to run in PyTorch or XLA. It knows no Pyro."""
