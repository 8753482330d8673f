"""The Gaussian latents' other modes, as where two layers multiply, or a curve can follow either of
two clusters.

Each is another fixed point of the inner loop. It is sought from draws of the prior, and from mirror
images of the known ones. The posterior is then a mixture with a term for each, weighted by its
Laplace approximation (Gelman and others 2013, "Bayesian data analysis", section 13.3).
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import cast

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ..._util.random import seeded
from ...gaussian.solver import Marginals, PseudoLikelihood
from ...gaussian.weight_space import WeightConditional
from ...latent.marginal import Solution
from ...latent.model import LatentModel
from .. import budget
from .mode import MOST_STEPS, Mode, new_search
from .rivals import HOPELESS

_MOST_MODES, _DRAWS, _DRAWS_AMONG_PEAKS, _MOST_IMAGES = 8, 6, 96, 7
# The values that a start costs, and its precision in those of the prior.
_VALUES_A_START, _NARROW = 8, 16
# Two Gaussians are apart where their means differ by this times the sum of their sds.
_APART = 1.5
_LEAST_SHARE = 0.01


def latent_modes(first: Mode, has_peaks: bool) -> list[Mode]:
    """Those that matter, from the greatest. That of ``first`` must be in weight space.

    If a row's likelihood ``has_peaks`` to choose from, there are many more starts.
    """
    starts, modes = int(budget.OTHER_MODES / _VALUES_A_START / first.objective.work), [first]

    def seek(mode: Mode, *others: PseudoLikelihood) -> None:
        """Depth first, so that a mode comes with its mirror image even if there are too many."""
        trials = tree_map(lambda *own: torch.cat(own)[:starts], _mirror_images(mode.here), *others)
        for end in _ends(mode, trials, matters):
            search = new_search(mode.model, mode.theta, mode.search.bar, mode.search.is_free)
            search.measured, search.rivals = mode.search.covariance, mode.search.rivals
            if matters(here := search.settle(mode.objective, end, MOST_STEPS), 0):
                modes.append(found := replace(mode, search=search, here=here))
                if len(modes) > _MOST_MODES:
                    del modes[1 + int(heights()[1:].argmin())]
                seek(found)

    def heights() -> Tensor:
        return torch.cat([_height(first.model, one.here) for one in modes])

    def matters(found: Solution, slack: float) -> Tensor:
        """Whether each is new, and high enough but for some ``slack``."""
        known, own = heights(), _height(first.model, found)
        least = known.max() - HOPELESS - slack
        if len(modes) == _MOST_MODES:
            least = least.maximum(known[1:].min() + 1)
        are_apart = [_is_apart(found.conditional.marginals, one.here) for one in modes]
        # From a wild start, EP can stop at a value that its own mean does not bear out.
        is_sound = found.value - own < first.here.value - known[0] + 2 * HOPELESS + slack
        return torch.stack(are_apart).all(0).cpu() & (own > least) & is_sound

    if not starts or first.model.is_conjugate or first.model.is_log_concave:
        return modes
    with seeded(0):  # A search that finds nothing leaves the draws as they were.
        if has_peaks or first.here.is_settled:
            seek(first, _about_prior_draws(first.here, _DRAWS_AMONG_PEAKS if has_peaks else _DRAWS))
    sizes, order = shares(modes).sort(descending=True, stable=True)
    return [modes[index] for index in order[sizes >= _LEAST_SHARE]]


def shares(modes: Sequence[Mode]) -> Tensor:
    masses = [mode.here.value + mode.search.covariance.logdet() / 2 for mode in modes]
    return torch.cat(masses).softmax(0)


def _ends(
    mode: Mode, starts: PseudoLikelihood, matters: Callable[[Solution, float], Tensor]
) -> Iterator[Solution]:
    """The fixed points that matter, from the starts that seem to after a few updates."""
    marginal, theta = mode.objective.marginal, mode.theta
    for some in torch.arange(len(starts.shift)).split(min(mode.objective.at_once, 2 * _DRAWS)):
        mode.search.bar.update(len(some))
        with suppress(torch.linalg.LinAlgError, ValueError):
            found = marginal(theta.expand(len(some), -1), _taken(starts, some), is_rough=True)
            for entry in found.value.argsort(descending=True)[:, None]:
                if matters(found, HOPELESS)[entry]:
                    end = marginal(
                        theta[None], _taken(found.conditional.pseudo, entry), with_gradient=True
                    )
                    if end.is_settled and matters(end, 0):
                        yield end


def _height(model: LatentModel, found: Solution) -> Tensor:
    """Laplace's value, with the likelihood at the mean."""
    point, conditional = found.point, found.conditional
    fit = model.log_likelihoods(point, conditional.mean[:, None]).sum((1, 2))
    return (fit + point.log_prior + point.log_rest - conditional.complexity).cpu()


def _mirror_images(here: Solution) -> PseudoLikelihood:
    """With some channels reflected in their prior mean, which leaves the prior as it is."""
    (precision, _), mean, offset = here.conditional.pseudo, here.conditional.mean, here.point.offset
    channels = torch.arange(mean.shape[-1])
    # Counting down, the first reflects them all.
    bits = -torch.arange(1, min(2 ** len(channels), _MOST_IMAGES + 1))[:, None] >> channels
    signs = (1 - 2 * (bits % 2)).to(mean)[:, None]
    return PseudoLikelihood.about(
        offset + signs * (mean - offset),
        signs * here.conditional.pseudo.gradient(mean),
        signs[..., None] * precision * signs[..., None, :],
    )


def _about_prior_draws(here: Solution, count: int) -> PseudoLikelihood:
    conditional = cast(WeightConditional, here.conditional)
    white = conditional.weights.new_empty(*conditional.weights.shape, count).normal_()
    steps = conditional.design.times(white)[0].movedim(-1, 0)
    precision = (_NARROW / steps.square().mean((0, 1)).clamp_min(1e-12)).expand_as(steps)
    return PseudoLikelihood(precision.diag_embed(), precision * (here.point.offset + steps))


def _is_apart(marginals: Marginals, known: Solution) -> Tensor:
    other = known.conditional.marginals
    gaps = (marginals.mean - other.mean).abs() - _APART * (marginals.sd + other.sd)
    return (gaps > 1e-9).flatten(1).any(1)


def _taken(pseudo: PseudoLikelihood, entries: Tensor) -> PseudoLikelihood:
    return PseudoLikelihood(*(one[entries] for one in pseudo))
