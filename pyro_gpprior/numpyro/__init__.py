"""The layer for NumPyro. It needs the extra: ``pip install 'pyro-gpprior[numpyro]'``."""

try:
    import jax  # noqa: F401
    import numpyro  # noqa: F401
except ImportError as error:
    raise ImportError(
        "pyro_gpprior.numpyro needs JAX and NumPyro: pip install 'pyro-gpprior[numpyro]'."
    ) from error

from .layer import GPPriorBNN

__all__ = ["GPPriorBNN"]
