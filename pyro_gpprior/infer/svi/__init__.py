"""Variational inference: the guides, and the loop that fits them."""
