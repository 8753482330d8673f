"""A fitted layer as a model for BoTorch. It needs the package's ``botorch`` extra."""

from importlib.util import find_spec

if not find_spec("botorch"):
    raise ImportError("pyro_gpprior.botorch needs BoTorch: pip install botorch.")

from .model import GPPriorModel

__all__ = ["GPPriorModel"]
