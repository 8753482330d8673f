"""Each Pyro model's posterior, written for NumPyro's NUTS on an exact GP.

A twin's sites have the Pyro model's names, but for those that start with an underscore, which are
its own coordinates. It returns the model's other latents and a ``Curve`` for each layer. Where it
has integrated those out, it returns a function that draws them from a key.
"""

from functools import partial

from .. import datasets
from . import counts, curves, groups, nonlinear


def build(name, folder):
    """The twin, with its data bound."""
    (theme,) = (theme for theme in (counts, curves, groups, nonlinear) if hasattr(theme, name))
    return partial(getattr(theme, name), **getattr(datasets, name)(folder))
