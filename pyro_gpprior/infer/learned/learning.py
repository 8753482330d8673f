"""The fit of many rows of a rough function: a learned hidden layer, tuned on held-out rows."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...gaussian.solver import Marginals
from ...latent.model import LatentModel
from ...latent.terms import Terms
from ...network.chosen import Chosen
from ...network.wide import WideKernel
from .. import budget
from ..data.feed import Feed
from ..nested.anchors import Anchors, terms_on
from ..nested.mirrors import mirrors
from ..nested.mode import Mode
from ..nested.plug_in import PlugIn, Sweep
from .correction import corrected
from .held_out import HeldOut, Refit, exactly
from .learner import BATCH_SIZE, Counts, Learner, Recipe
from .reversion import with_reversion

# Where noise limits a fit, the frequencies need their prior. Where width does, they need freedom.
_RESTRAINED, _BETWEEN = Recipe(512, 1600, 1.0), Recipe(512, 2500, 0.3)
_FREE = Recipe(1024, 2500, 0.05)
_TRIAL_FREQUENCIES, _TRIAL_STEPS, _NARROWINGS = 512, 500, 7
# In nats a held-out row: the lead that decides between the two trials.
_CLEAR_LEAD = 0.05
# The same: what a learned layer must gain over the model as written, and what a trial may lack.
_WORTH_LEARNING, _WITHIN_REACH = 0.01, 0.1


class Learned(NamedTuple):
    """``predicted`` is the predictors at the held-out rows, before the fit saw them.

    ``log_density`` is that of those rows under the layer alone, and ``in_regions`` that of others.
    """

    bases: dict[str, Chosen]
    found: PlugIn
    tuned: Refit
    predicted: Marginals
    log_density: float
    in_regions: float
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
        longer = min(max(BATCH_SIZE / size, 1), 3)
        scores, trial_steps = [], int(min(longer * _TRIAL_STEPS, steps or math.inf))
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
        return Recipe(chosen.frequencies, steps or int(longer * chosen.steps), chosen.strength)

    def leads(self, log_density: float, rival: float) -> bool:
        """Clearly, on the held-out rows."""
        return log_density >= rival + _WORTH_LEARNING * self.held_out.spare.total

    @torch.no_grad()
    def finish(self, learner: Learner) -> Learned:
        """Solve for the output weights, and let the held-out rows set what Adam would overfit."""
        held_out, theta, bases = self.held_out, learner.theta.detach(), learner.bases()
        mode, rows, terms = held_out.mode, held_out.training, terms_on(held_out.model, bases)
        work = terms.pattern.work(held_out.spare.total) / held_out.spare.total
        most = budget.LEARNED_SOLVE / work
        share = 1.0 if rows.total <= most else min(most, budget.ROWS_FOR_SPREAD) / rows.total
        weights = learner.weights.detach().double()[None]
        stays = share < 1 or mode.model.is_factorised
        found = Sweep.of(mode, terms, theta, rows, share).solve(weights, stays=stays)
        widening = self._widening(theta, own := found.marginals(terms))
        local, missed = None, 0.0

        def predict(model: LatentModel) -> Marginals:
            mean, spread = (
                own if model is held_out.model else found.marginals(terms_on(model, bases))
            )
            prior = _prior_covariance(model, theta, bases)
            return Marginals(mean, widening * spread + missed * prior)

        if not self.counts:
            is_odd = any(mirrors(mode.model, theta))  # A correction could not change its sign.
            local = None if is_odd else corrected(held_out, bases, terms, found.mean, theta)
            scales = (local.tuned if local else mode).theta
            prior = _prior_covariance(held_out.model, theta, bases)
            missed = held_out.missed(theta, scales, predict(held_out.model), prior)
        tuned = held_out.refit(theta, predicted := predict(held_out.model))
        regions = (part.refit(theta, predict(part.model)) for part in held_out.parts[1:])
        scores = tuned.log_density, sum(one.log_density for one in regions)
        if local and local.predicted:
            bases, tuned, predicted = local.bases, local.tuned, local.predicted
        else:
            if not stays:  # The held-out rows have done their work, and can join the others.
                spare = Sweep.of(mode, terms, theta, held_out.spare, blocks=found.terms.blocks)
                found = found.joined(spare.solve(found.mean, stays=True))
            found = found.widened(widening)
        bases = bases if self.counts else with_reversion(held_out, bases, tuned.theta, own, missed)
        found = found.but(theta=tuned.theta, centre=found.mean)
        return Learned(bases, found, tuned, predicted, *scores, bool(local and local.predicted))

    @torch.no_grad()
    def log_density(self, anchors: Anchors) -> float:
        """That of the held-out rows, under anchors in place of a learned layer."""
        held_out, mode = self.held_out, self.held_out.mode
        first = PlugIn.at(mode, terms := mode.terms(anchors), mode.here.conditional.pseudo)
        found = Sweep.of(mode, terms, mode.theta, held_out.training).solve(first.mean)
        predicted = found.marginals(Terms(held_out.model, terms.networks))
        return held_out.refit(mode.theta, predicted).log_density

    def _widening(self, theta: Tensor, own: Marginals) -> float:
        """Of the weights' covariance: for the fitted frequencies, unless held-out rows refute it.

        They do where a class's logit is far below the others, which a Gaussian leaves free to rise.
        """
        factors = (1 + _dimensions(self.held_out.mode) / 2) / 3 ** torch.arange(_NARROWINGS)
        if self.held_out.model.is_conjugate:  # The noise is refitted instead.
            return float(factors[0])
        trials = (Marginals(own.mean, factor * own.covariance) for factor in factors)
        scores = [self.held_out.refit(theta, trial).log_density for trial in trials]
        pairs = zip(factors.tolist(), scores, strict=True)
        return next((k for k, score in pairs if not self.leads(max(scores), score)), 1.0)

    @torch.no_grad()
    def _score(self, learner: Learner) -> float:
        terms, theta = terms_on(self.held_out.model, learner.bases()), learner.theta.detach()
        design = terms.design(terms.model.at(theta[None]))
        mean = design.predictors(learner.weights.detach().double()[None])
        return self.held_out.refit(theta, exactly(mean)).log_density


def _prior_covariance(model: LatentModel, theta: Tensor, bases: dict[str, Chosen]) -> Tensor:
    """What the learned blocks give each row's predictors, taking them to be independent."""
    point = model.at(theta[None])
    total = torch.zeros_like(point.offset)
    for source, call in enumerate(model.calls):
        x, setting, _ = model.setting(point, source, 0)
        blocks = call.event.layer.network.architecture.blocks
        for index in call.blocks if call.layer in bases else ():
            if "frequencies" in bases[call.layer].states[index]:
                variance = WideKernel(blocks[index], setting).variance(x.flatten(0, -2)).mean()
                total += variance * point.coefficients[source].square().sum(-1)
    return total.diag_embed()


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
