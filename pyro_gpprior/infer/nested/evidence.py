"""What models are compared by: the evidence, and each layer's effective degrees of freedom."""

from typing import Any

import torch
from pyro.distributions import ImproperUniform, MaskedDistribution

from ...gaussian.weight_space import Factor
from ...latent import rules
from ...latent.joint import MOST_HYPERPARAMETERS
from ...latent.terms import Terms
from .early_stopping import before_layers
from .weighing import Weighing


def has_evidence(weighing: Weighing) -> bool:
    """A lower bound is not one, and a sample may have seen one or both of two mirror images.

    A network that was trained on the evidence inflates it, by tens of nats even on pure noise.
    """
    model = weighing.mode.model
    if len(weighing.mode.theta) > MOST_HYPERPARAMETERS or before_layers(weighing.mode).any():
        return False
    is_proper = not any(_is_flat(site["fn"]) for site in model.joint.program.run.latents.values())
    is_close = model.is_conjugate or rules.matches_moments(model)
    return is_proper and is_close and model.beta == 1 and not weighing.symmetries.places


@torch.no_grad()
def degrees_of_freedom(terms: Terms, factor: Factor) -> dict[str, float]:
    """By layer, the prior variance that its white weights lose (Hastie and Tibshirani 1990)."""
    blocks = factor.blocks
    columns = blocks.column(torch.arange(terms.size).to(blocks.place))
    lost = 1 - factor.covariance()[0, blocks.place, columns]
    return {name: float(terms.own(lost, name).sum()) for name in terms.model.joint.layers}


def _is_flat(fn: Any) -> bool:
    is_flat = isinstance(fn, ImproperUniform | MaskedDistribution)
    return is_flat or (hasattr(fn, "base_dist") and _is_flat(fn.base_dist))
