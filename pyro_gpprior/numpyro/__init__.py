"""The layer for NumPyro. It needs the package's ``numpyro`` extra."""

try:
    import jax  # noqa: F401
    import numpyro  # noqa: F401
except ImportError as error:
    raise ImportError("pyro_gpprior.numpyro needs JAX and NumPyro: pip install numpyro.") from error

from .layer import GPPriorBNN

__all__ = ["GPPriorBNN"]
