"""The Pyro layer."""
