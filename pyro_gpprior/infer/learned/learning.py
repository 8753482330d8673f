"""The fit of many rows of a rough function: a learned hidden layer, tuned on held-out rows."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from ...gaussian.solver import Marginals
from ...latent.terms import Terms
from ...network.chosen import Chosen
from ...network.wide import WideKernel
from .. import budget
from ..data.feed import Feed
from ..nested.anchors import Anchors, terms_on
from ..nested.mode import Mode
from ..nested.plug_in import PlugIn, Sweep
from .correction import corrected
from .held_out import HeldOut, Refit, exactly
from .learner import Counts, Learner, Recipe
from .reversion import with_reversion

# Where noise limits a fit, the frequencies need their prior. Where width does, they need freedom.
_RESTRAINED, _BETWEEN = Recipe(512, 5000, 1.0), Recipe(512, 5000, 0.3)
_FREE = Recipe(1024, 7000, 0.05)
_TRIAL_FREQUENCIES, _TRIAL_STEPS = 512, 1200
# In nats a held-out row: the lead that decides between the two trials.
_CLEAR_LEAD = 0.05
# The same: what a learned layer must gain over the model as written, and what a trial may lack.
_WORTH_LEARNING, _WITHIN_REACH = 0.01, 0.1


class Learned(NamedTuple):
    """``predicted`` is the predictors at the held-out rows, before the fit saw them.

    ``log_density`` is that of those rows under the layer alone.
    """

    bases: dict[str, Chosen]
    found: PlugIn
    tuned: Refit
    predicted: Marginals
    log_density: float
    is_corrected: bool


@dataclass(frozen=True)
class Learning:
    """With ``counts`` of frequencies, for given widths, the draws must hold the whole layer."""

    held_out: HeldOut
    counts: Counts | None = None

    def learner(self, recipe: Recipe) -> Learner:
        return Learner(self.held_out.mode, self.held_out.training, recipe, self.counts)

    def recipe(
        self, feed: Feed, size: int, seed: int, steps: int | None, quiet: bool, rival: float
    ) -> Recipe:
        """From two short fits, with the frequencies' prior and almost without it.

        It has no steps if they fall far short of a ``rival`` log density of the held-out rows.
        """
        scores, trial_steps = [], min(_TRIAL_STEPS, steps or _TRIAL_STEPS)
        for recipe in (_RESTRAINED, _FREE):
            learner = self.learner(Recipe(_TRIAL_FREQUENCIES, trial_steps, recipe.strength))
            (trainer := learner.trainer(feed, size, seed)).run(None, quiet)
            if not trainer.is_whole:
                raise KeyboardInterrupt
            scores.append(self._score(learner))
        if max(scores) < rival - _WITHIN_REACH * self.held_out.spare.total:
            return Recipe(0, 0, 0.0)
        lead = (scores[1] - scores[0]) / self.held_out.spare.total
        chosen = _FREE if lead > _CLEAR_LEAD else _BETWEEN if lead > -_CLEAR_LEAD else _RESTRAINED
        return Recipe(chosen.frequencies, steps or chosen.steps, chosen.strength)

    def leads(self, log_density: float, rival: float) -> bool:
        """Clearly, on the held-out rows."""
        return log_density >= rival + _WORTH_LEARNING * self.held_out.spare.total

    @torch.no_grad()
    def finish(self, learner: Learner) -> Learned:
        """Solve for the output weights, and let the held-out rows set what Adam would overfit."""
        held_out, theta, bases = self.held_out, learner.theta.detach(), learner.bases()
        mode, rows, terms = held_out.mode, held_out.training, terms_on(held_out.model, bases)
        columns = sum(part.weights.shape[1] for part in terms.pattern.parts)
        most = budget.LEARNED_SOLVE / columns**2
        share = 1.0 if rows.total <= most else min(most, budget.ROWS_FOR_SPREAD) / rows.total
        weights = learner.weights.detach().double()[None]
        found = Sweep.of(mode, terms, theta, rows, share).solve(weights, stays=share < 1)
        own, widening = found.marginals(terms), 1 + _dimensions(mode) / 2
        predicted = Marginals(own.mean, widening * own.covariance)
        alone = tuned = held_out.refit(theta, predicted)
        local = None if self.counts else corrected(held_out, bases, terms, found.mean, tuned.theta)
        if local:
            bases, tuned, predicted = local
        else:
            if share == 1:  # The held-out rows have done their work, and can join the others.
                spare = Sweep.of(mode, terms, theta, held_out.spare, blocks=found.terms.blocks)
                found = found.joined(spare.solve(found.mean, stays=True))
            found = found.widened(widening)
        bases = bases if self.counts else with_reversion(held_out, bases, tuned.theta, own)
        found = found.but(theta=tuned.theta, centre=found.mean)
        return Learned(bases, found, tuned, predicted, alone.log_density, bool(local))

    @torch.no_grad()
    def log_density(self, anchors: Anchors) -> float:
        """That of the held-out rows, under anchors in place of a learned layer."""
        held_out, mode = self.held_out, self.held_out.mode
        first = PlugIn.at(mode, terms := mode.terms(anchors), mode.here.conditional.pseudo)
        found = Sweep.of(mode, terms, mode.theta, held_out.training).solve(first.mean)
        predicted = found.marginals(Terms(held_out.model, terms.networks))
        return held_out.refit(mode.theta, predicted).log_density

    @torch.no_grad()
    def _score(self, learner: Learner) -> float:
        terms, theta = terms_on(self.held_out.model, learner.bases()), learner.theta.detach()
        design = terms.design(terms.model.at(theta[None]))
        mean = design.predictors(learner.weights.detach().double()[None])
        return self.held_out.refit(theta, exactly(mean)).log_density


def _dimensions(mode: Mode) -> float:
    """The number of coordinates that a layer's function depends on much.

    A frequency was fitted along each, beside its two weights, and draws must be as uncertain.
    """
    spreads = []
    for source, call in enumerate(mode.model.calls):
        x, setting, _ = mode.model.setting(mode.here.point, source, 0)
        for block in call.event.layer.network.architecture.blocks:
            spreads.append(WideKernel(block, setting).coordinates(x).flatten(0, -2).std(0))
    return max(float((s.sum().square() / s.square().sum()).nan_to_num(0)) for s in spreads)
