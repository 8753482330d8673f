"""Where each observed value lies in its predictive distribution."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch import distributions as td

from ..program.replay import Values
from ..program.sites import Run, check_observations, is_observation, unmasked_entries, unwrapped
from .posterior import Keywords, Posterior, mean_over_draws

_PARTS = ("value", "below", "at most", "classes")


class Place(NamedTuple):
    """A right model makes a point drawn between ``low`` and ``high`` uniform on 0 to 1.

    Numbers are ordered by size, and classes from the likeliest. A masked ``value`` is NaN.
    """

    value: Tensor
    low: Tensor
    high: Tensor
    is_class: bool

    def take(self, index: Any) -> "Place":
        """The values there that were observed."""
        is_seen = ~self.value[index].isnan()
        value, low, high = (one[index][is_seen] for one in (self.value, self.low, self.high))
        return Place(value, low, high, self.is_class)

    def coverage(self, level: float) -> float:
        start = 0.0 if self.is_class else (1 - level) / 2
        width = (self.high - self.low).clamp_min(1e-12)
        first, last = (((edge - self.low) / width).clamp(0, 1) for edge in (start, start + level))
        return 1.0 if level == 1 else float((last - first).mean())


def places(
    posterior: Posterior,
    args: Sequence[Any],
    model_kwargs: Keywords,
    num_samples: int | None,
    seed: int | None,
) -> dict[str, Place]:
    means, count = mean_over_draws(posterior, _read, args, model_kwargs, num_samples, seed)
    found = {}
    for site in dict.fromkeys(key.partition(":")[2] for key in means):
        value, below, at_most, classes = (means.get(f"{part}:{site}") for part in _PARTS)
        assert value is not None
        if below is not None and at_most is not None:
            # The value is one more among the draws, and takes any rank between its equals.
            low, high = count * below / (count + 1), (count * at_most + 1) / (count + 1)
        elif classes is not None:
            own = classes.gather(-1, value.nan_to_num().long()[..., None])
            low, high = ((classes * more).sum(-1) for more in (classes > own, classes >= own))
        found[site] = Place(value.cpu(), low.cpu(), high.cpu(), classes is not None)
    return found


def _read(run: Run) -> Values:
    check_observations(run)
    if not (sites := run.where(is_observation)):
        raise ValueError("calibration needs the targets too, as in calibration(posterior, x, y).")
    found = {}
    for name, site in sites.items():
        base, value = unwrapped(site)[0], torch.as_tensor(site["value"])
        is_seen = unmasked_entries(site)
        if isinstance(base, td.OneHotCategorical):
            value, is_seen = value.argmax(-1), is_seen.all(-1)
        if isinstance(base, td.Bernoulli | td.Categorical | td.OneHotCategorical):
            p = base.probs.double()
            p = torch.stack([1 - p, p], -1) if isinstance(base, td.Bernoulli) else p
            p = found[f"classes:{name}"] = p + p.new_zeros(*value.shape, 1)
            like = p[..., 0]
        else:
            drawn = site["fn"].expand(_batch_shape(site["fn"], value)).sample()
            like = found[f"below:{name}"] = (drawn < value).double()
            found[f"at most:{name}"] = (drawn <= value).double()
        found[f"value:{name}"] = value.double().where(is_seen, torch.nan).expand_as(like)
    return found


def _batch_shape(fn: Any, value: Tensor) -> torch.Size:
    """Without a plate, one distribution may stand for all the rows."""
    return torch.broadcast_shapes(fn.batch_shape, value.shape[: value.ndim - fn.event_dim])
