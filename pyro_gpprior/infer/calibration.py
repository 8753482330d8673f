"""Whether predictive intervals cover what they claim, by the probability integral transform.

Dawid (1984), "Statistical theory: the prequential approach".
"""

import scipy
import torch
from torch import Tensor

from ..program.likelihood import likelihood_terms
from ..program.sites import Run, is_observation, unwrapped

# One in forty is then each tail of a 95% interval.
PREDICTIVE_DRAWS = 39
MOST_ROWS = 2000
_FALSE_ALARM = 1e-3
# A predictive sd that is too small to be too wide, in that of the observed values.
_NEGLIGIBLE = 0.01


def miscalibration(pit: Tensor, *, is_held_out: bool = True) -> str | None:
    """What is wrong with predictive intervals, from each value's predictive CDF, if anything is.

    A fault must be large, and beyond binomial error. Rows that a fit has seen lie closer to its
    predictions than new ones, so only held-out rows can show that intervals are too wide.
    """
    # bdtr is the binomial distribution's CDF.
    count, off_centre = pit.numel(), (pit - 0.5).abs()
    inside = int((off_centre <= 0.95 / 2).sum())
    if scipy.special.bdtr(inside, count, 0.9) < _FALSE_ALARM:
        return f"95% intervals are too narrow: they cover {inside / count:.0%} of {count} values"
    inside = int((off_centre <= 0.8 / 2).sum())
    if is_held_out and scipy.special.bdtr(count - inside, count, 0.05) < _FALSE_ALARM:
        return f"80% intervals are too wide: they cover {inside / count:.0%} of {count} values"
    return None


def ranks_among(observed: dict[str, Tensor], drawn: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Some observed values' ranks among predictive draws, as shares, with ties broken at random.

    Noiseless values lie at the very centre of their intervals, however tiny those are. So a value
    inside a negligible 95% interval ties with all of it.
    """
    pits = {}
    for name, value in observed.items():
        draws = torch.stack(torch.broadcast_tensors(value, *(one[name] for one in drawn)))
        value, draws = draws[0].cpu().double(), draws[1:].cpu().double()
        if (known := value.isfinite()).sum() < 2:
            continue
        chance = torch.rand(value.shape, device="cpu")
        pit = ((draws < value).sum(0) + ((draws == value).sum(0) + 1) * chance) / (len(draws) + 1)
        is_exact = (draws.std(0) < _NEGLIGIBLE * value[known].std()) & ((pit - 0.5).abs() < 0.475)
        pit = pit.where(~is_exact, 0.5 + 0.95 * (chance - 0.5))[known]
        pits[name] = pit[torch.randperm(len(pit))[:MOST_ROWS]]
    return pits


def plain_observations(run: Run) -> dict[str, Tensor]:
    """A mask, a weight or a factor may select rows by their values, and so skew their ranks."""
    terms = likelihood_terms(run)
    sites = run.where(lambda site: is_observation(site) and len(terms[site["name"]]) == 1)
    return {
        name: torch.as_tensor(site["value"])
        for name, site in sites.items()
        if not unwrapped(site)[1]
        if not _has_repeats(torch.as_tensor(site["scale"]), torch.as_tensor(site["value"]))
    }


def _has_repeats(scale: Tensor, value: Tensor) -> bool:
    """Whether rows of a few values have unequal weights, which may count how often each occurs."""
    return bool(scale.max() > 1.01 * scale.min()) and 2 * len(value.unique()) <= value.numel()
