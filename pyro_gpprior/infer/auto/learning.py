"""The fit of many rows of a rough function: a learned hidden layer, tuned on held-out rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...network.chosen import Chosen
from ...network.wide import WideKernel
from ..svi.feed import Feed
from .anchoring import Anchors, networks_of
from .correction import corrected
from .density import Pass
from .held import Held, Sweep
from .held_out import HeldOut
from .reach import with_reach
from .solvers import Layout, Moments
from .training import Counts, Learner, Recipe

# Where noise limits a fit, the frequencies need their prior. Where width does, they need freedom.
_RESTRAINED, _BETWEEN = Recipe(512, 5000, 1.0), Recipe(512, 5000, 0.3)
_FREE = Recipe(1024, 7000, 0.05)
_TRIAL_FREQUENCIES, _TRIAL_STEPS = 512, 1200
# In nats a held-out row: the lead that decides between the two trials.
_CLEAR_LEAD = 0.05
# In multiplications. Past it, Adam's weights stay, and some rows stand for all in their spread.
_MOST_WORK, _ROWS_FOR_SPREAD = 4e11, 60_000


class Learned(NamedTuple):
    """``predicted`` is the channels at the held-out rows, before the fit saw them.

    ``log_density`` is that of those rows under the layer alone.
    """

    bases: dict[str, Chosen]
    layout: Layout
    held: Held
    covariance: Tensor
    predicted: Moments
    log_density: float
    is_corrected: bool


@dataclass(frozen=True)
class Learning:
    """With ``counts`` of frequencies, for given widths, the draws must hold the whole layer."""

    held_out: HeldOut
    counts: Counts | None = None

    def learner(self, recipe: Recipe) -> Learner:
        return Learner(self.held_out.pilot, self.held_out.training, recipe, self.counts)

    def recipe(self, feed: Feed, size: int, seed: int, steps: int | None, quiet: bool) -> Recipe:
        """From two short fits, with the frequencies' prior and almost without it."""
        scores, trial_steps = [], min(_TRIAL_STEPS, steps or _TRIAL_STEPS)
        for recipe in (_RESTRAINED, _FREE):
            learner = self.learner(Recipe(_TRIAL_FREQUENCIES, trial_steps, recipe.strength))
            (trainer := learner.trainer(feed, size, seed)).run(None, quiet)
            if not trainer.is_whole:
                raise KeyboardInterrupt
            scores.append(self._score(learner))
        lead = (scores[1] - scores[0]) / self.held_out.spare.total
        chosen = _FREE if lead > _CLEAR_LEAD else _BETWEEN if lead > -_CLEAR_LEAD else _RESTRAINED
        return Recipe(chosen.frequencies, steps or chosen.steps, chosen.strength)

    @torch.no_grad()
    def finish(self, learner: Learner) -> Learned:
        """Solve for the output weights, and let the held-out rows set what Adam would overfit."""
        held_out, theta, bases = self.held_out, learner.theta.detach(), learner.bases()
        layout, pilot, rows = self._layout(bases), held_out.pilot, held_out.training
        most = _MOST_WORK / (pilot.here.run.shape[1] * layout.size**2)
        share = 1.0 if rows.total <= most else min(most, _ROWS_FOR_SPREAD) / rows.total
        sweep = Sweep.of(pilot, layout, theta, rows, share)
        held = sweep.solve(learner.weights.detach().double(), stays=share < 1)
        own = held_out.predicted(layout, theta, held.mean, held.weights)
        widening = 1 + _dimensions(pilot.here.run, layout) / 2
        predicted = Moments(own.mean, widening * own.covariance)
        alone = tuned = held_out.refit(theta, predicted)
        local = None if self.counts else corrected(held_out, bases, layout, held.mean, tuned.theta)
        if local:
            bases, tuned, predicted = local
        else:
            weights, mean = held.weights, held.mean
            if share == 1:  # The held-out rows have done their work, and can join the others.
                spare = Sweep.of(pilot, layout, theta, held_out.spare).solve(mean, stays=True)
                mean = (weights := weights + spare.weights).mean
            held = replace(held, mean=mean, weights=weights.tempered(widening))
        # What was not refitted keeps the pilot's spread.
        is_kept = tuned.covariance.diagonal() == 0
        covariance = tuned.covariance + pilot.search.spread * torch.outer(is_kept, is_kept)
        bases = bases if self.counts else with_reach(held_out, bases, tuned.theta, own)
        held = replace(held, theta=tuned.theta)
        return Learned(bases, layout, held, covariance, predicted, alone.log_density, bool(local))

    @torch.no_grad()
    def log_density(self, anchors: Anchors) -> float:
        """That of the held-out rows, under anchors in place of a learned layer."""
        held_out, pilot = self.held_out, self.held_out.pilot
        layout, theta = pilot.layout(anchors), pilot.search.theta
        held = Sweep.of(pilot, layout, theta, held_out.training).solve(Held.at(pilot, layout).mean)
        predicted = held_out.predicted(layout, theta, held.mean, held.weights)
        return held_out.refit(theta, predicted).log_density

    @torch.no_grad()
    def _score(self, learner: Learner) -> float:
        layout, theta = self._layout(learner.bases()), learner.theta.detach()
        predicted = self.held_out.predicted(layout, theta, learner.weights.detach(), None)
        return self.held_out.refit(theta, predicted).log_density

    def _layout(self, bases: dict[str, Chosen]) -> Layout:
        density = self.held_out.likelihood.density
        return Layout(density, networks_of(bases, density.layers))


def _dimensions(run: Pass, layout: Layout) -> float:
    """The number of coordinates that a layer's function depends on much.

    A frequency was fitted along each, beside its two weights, and draws must be as uncertain.
    """
    spreads = []
    for result in run.results:
        network, x = layout.networks[result.event.layer.name], result.event.x.flatten(0, -2)
        for block in network.architecture.blocks:
            z = WideKernel(block, result.event.setting).coordinates(x)
            spreads.append(z.flatten(0, -2).std(0))
    return max(float((s.sum().square() / s.square().sum()).nan_to_num(0)) for s in spreads)
