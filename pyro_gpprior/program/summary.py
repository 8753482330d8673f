"""A model with its data, and the one summary of it that a fit works from."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property

import torch

from .._util import limits
from ..network.bases import HIDDEN_SITES
from ..network.network import OUTPUT_SITES
from ..nn.events import Layer
from ..nn.tags import is_weight
from .arguments import Arguments, Model
from .rows import row_latents
from .sites import Run, is_likelihood


@dataclass(frozen=True)
class LayerSummary:
    """A layer's number of latent values, and what a runner may do with it."""

    num_latents: int
    is_frozen: bool = False
    may_freeze: bool = False
    learns_inputs: bool = False
    samples_inputs: bool = False


@dataclass(frozen=True)
class ModelSummary:
    """What there is to know of a model to choose a method, as plain numbers and names."""

    num_observations: float
    # The latent values: all of them, and those that are a layer's weights.
    num_latents: int
    num_weights: int
    layers: Mapping[str, LayerSummary]
    # The layers whose results the model takes, in that order, and whether any gives a marginal.
    evaluated: tuple[str, ...] = ()
    has_marginal: bool = False
    is_subsampled: bool = False


@dataclass(frozen=True)
class Program:
    """A model, the arguments of one step, and its run at the latents' starting values."""

    model: Model
    data: Arguments
    run: Run
    # Latents that start elsewhere than at their prior's median.
    starts: Mapping[str, torch.Tensor] | None = None

    @classmethod
    def start(
        cls, model: Model, data: Arguments, starts: Mapping[str, torch.Tensor] | None = None
    ) -> "Program":
        return cls(model, data, Run.at_start(model, data, starts), starts)

    @cached_property
    def summary(self) -> ModelSummary:
        run, observed = self.run, self.run.where(is_likelihood).values()
        return ModelSummary(
            num_observations=sum(
                max(torch.as_tensor(site["value"]).numel(), math.prod(site["fn"].batch_shape))
                * float(torch.as_tensor(site["scale"], dtype=torch.float64).mean())
                for site in observed
            ),
            num_latents=self._count(run.latents),
            num_weights=self._count(run.where(is_weight)),
            layers={name: self._summarise(layer) for name, layer in run.layers.used.items()},
            evaluated=tuple(dict.fromkeys(event.layer.name for event in run.layers.evaluated)),
            has_marginal=bool(run.layers.marginalised),
            is_subsampled=any(map(run.in_subsample, observed)),
        )

    @cached_property
    def row_latents(self) -> list[str]:
        """The user's latents that have one value a row, and so mean nothing for other rows."""
        return row_latents(self.model, self.data, self.run)

    def check_draws(self, count: int) -> None:
        """Refuse now, and not once the fit is over, draws that a posterior could not hold."""
        remedy = "Lower num_samples or the width."
        limits.DRAWS.check(count, "The number of draws", remedy)
        # A marginal's output weights are drawn afterwards.
        later = sum(event.features[..., 0, :].numel() for event in self.run.layers.marginalised)
        # The groups of an "auto" layer get only as many weights as there is room for.
        flexible = [a for a in self.run.layers.used.values() if a.is_auto and a.num_groups]
        spared = self._count([name for a in flexible for name in a.site_names(OUTPUT_SITES)])
        size = count * (self.summary.num_latents + later - spared + spared // 32)
        limits.ARRAY.check(size, "The number of draws times that of the latent values", remedy)

    def _summarise(self, layer: Layer) -> LayerSummary:
        hidden = layer.site_names(HIDDEN_SITES)
        # Hidden weights that the user has fixed or reparameterised are not the runner's to drop.
        is_free = len(hidden) == len(HIDDEN_SITES) and set(hidden) <= self.run.latents.keys()
        return LayerSummary(
            self._count({name for names in layer.sites.values() for name in names}),
            layer.is_frozen,
            layer.may_freeze and is_free,
            layer.learns_inputs,
            layer.samples_inputs,
        )

    def _count(self, names: Collection[str]) -> int:
        return sum(s["value"].numel() for name, s in self.run.latents.items() if name in names)
