"""The Pyro models. Each function here takes the data, transfers its priors and returns a model."""

import torch

from .. import datasets
from . import counts, curves, groups, nonlinear


def build(name, folder):
    """The model and its arguments, in torch's default precision."""
    arrays = getattr(datasets, name)(folder).values()
    args = [torch.tensor(array.tolist()) for array in arrays]
    (theme,) = (theme for theme in (counts, curves, groups, nonlinear) if hasattr(theme, name))
    return getattr(theme, name)(*args), args
