"""Coordinates for a site whose scale is inferred, centred only as far as the data pin it down.

A funnel opens in the site's own values where the data say little, and in its standardised values
where they say much. These coordinates move between the two, entry by entry.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Laplace, LogNormal, Normal, StudentT

from ...latent.joint import has_density_of, is_whole, without_events
from ...program.sites import Site

_FAMILIES = Normal, LogNormal, StudentT, Laplace


class Centring(NamedTuple):
    r"""The rest of the model, as a quadratic in each entry :math:`z` with prior mean :math:`\mu`.

    Its slope is ``pull - precision * (z - mu) - shared * mu``. ``shared`` is the curvature when all
    the entries move together, which is less if a layer can take up their level. With all three at
    zero, the coordinates are the standardised values.
    """

    precision: Tensor
    shared: Tensor
    pull: Tensor

    def standardised(self, fn: Any, free: Tensor) -> tuple[Tensor, Tensor]:
        """``(z - fn.loc) / fn.scale`` at the coordinates ``free``, and its slope by them."""
        share = 1 / (1 + self.precision * fn.scale**2)
        mean = fn.scale * share * (self.pull - self.shared * fn.loc)
        return mean + (sd := share.sqrt()) * free, sd.expand_as(free)

    def measured(self, fn: Any, free: Tensor, slopes: Tensor) -> Tensor:
        """What one point says, given the potential's slope and its two curvatures in ``free``."""
        standard, sd = self.standardised(fn, free)
        slope, *curvatures = slopes
        precisions = [(curvature / sd**2 - 1) / fn.scale**2 for curvature in curvatures]
        pull = (standard - slope / sd) / fn.scale
        return torch.stack([*precisions, pull, fn.scale * standard, fn.loc.expand_as(free)])

    @classmethod
    def fitted(cls, measurements: Tensor) -> "Centring":
        """From those of several points."""
        precisions, shared, pulls, deviations, means = measurements.unbind(1)
        precision = _typical(precisions).clamp_min(0)
        shared = _typical(shared).clamp_min(0).minimum(precision)
        pull = _typical(pulls + precision * deviations + shared * means)
        return cls(precision, shared, pull * (precision > 0))


def location_and_scale(site: Site) -> Any:
    """The site's distribution, if it has those two in its unconstrained form."""
    fn = without_events(site["fn"])
    return fn if has_density_of(fn, *_FAMILIES) and is_whole(site) else None


def standard_log_prob(fn: Any, standard: Tensor) -> Tensor:
    """From the site's own value, a small scale would leave it nothing but rounding."""
    zero, one = standard.new_zeros(()), standard.new_ones(())
    if isinstance(fn, StudentT):
        return StudentT(fn.df, zero, one, validate_args=False).log_prob(standard)
    family = Laplace if isinstance(fn, Laplace) else Normal
    return family(zero, one, validate_args=False).log_prob(standard)


def _typical(values: Tensor) -> Tensor:
    return values.nanmedian(0).values.nan_to_num(0.0, 0.0, 0.0)
