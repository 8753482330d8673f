"""Guides, runners and their result. Knows models and layers, but no kernels."""
