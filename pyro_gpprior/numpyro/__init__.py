"""The layer for NumPyro. It needs the package's ``numpyro`` extra."""

from importlib.util import find_spec

if not (find_spec("jax") and find_spec("numpyro")):
    raise ImportError("pyro_gpprior.numpyro needs JAX and NumPyro: pip install numpyro.")

from .layer import GPPriorBNN

__all__ = ["GPPriorBNN"]
