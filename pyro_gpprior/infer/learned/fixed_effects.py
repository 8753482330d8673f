"""An intercept or some slopes beside a learned layer, with the spread that they have beside the GP.

Few of the learned waves are nearly constant or straight, so they would leave such effects far too
certain. The effects therefore take their Gaussian from the model as written, and all the other
weights keep their conditional given those.
"""

from collections.abc import Mapping
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ...gaussian.split_design import FEW_LEVELS
from ...latent.model import LatentModel
from ...network.chosen import Chosen
from ...network.neighbours import LocalProcess
from ...network.network import Network
from ..nested.plug_in import PlugIn


def fixed_effects(model: LatentModel) -> list[str]:
    return [name for name, one in model.joint.no_effects().items() if one.numel() <= FEW_LEVELS]


class Redrawn(NamedTuple):
    """The weights at ``places`` get this ``mean`` and ``root``, and the rest follow them.

    A draw goes back to their old ``centre`` by the ``regression``, and on from there by ``gains``.
    """

    places: Tensor
    centre: Tensor
    mean: Tensor
    root: Tensor
    regression: Tensor
    gains: Tensor

    @classmethod
    def of(cls, learned: PlugIn, bases: Mapping[str, Chosen], written: PlugIn) -> "Redrawn":
        """``bases`` are the learned ones, with any local correction."""
        (places, own), (others, theirs) = map(_covariances, (learned, written))
        regression = torch.linalg.solve(own[places], own.T)
        gains = regression.clone()
        for name, chosen in bases.items():
            blocks = cast(Network, learned.terms.networks[name]).column_blocks()
            for index, state in enumerate(chosen.states):
                if "local" in state:  # The correction keeps only a share of the layer.
                    trust = LocalProcess(state["metric"], state["local"]).trust
                    learned.terms.own(gains, name)[:, blocks == index] /= trust
        root = torch.linalg.cholesky(theirs[others])
        return cls(
            places, learned.mean[0, places], written.mean[0, others], root, regression, gains
        )

    def __call__(self, weights: Tensor) -> Tensor:
        """For ``(draws, weights)``."""
        new = self.mean + torch.randn_like(old := weights[:, self.places]) @ self.root.T
        return weights + (self.centre - old) @ self.regression + (new - self.centre) @ self.gains


def _covariances(found: PlugIn) -> tuple[Tensor, Tensor]:
    """The effects' places, and the covariance of every weight with them."""
    every = torch.arange(found.terms.size, device=found.mean.device)
    places = torch.cat([found.terms.own(every, k) for k in fixed_effects(found.terms.model)])
    return places, found.factor.covariance_with(places)
