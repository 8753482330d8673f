"""Whether inputs are on the scale, and in the place, that a prior was made for."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .architecture import Architecture
from .blocks import Factor, Values

_MOST_ROWS = 200
_MOST_NEIGHBOURS = 10_000
# In lengthscales.
_WIDEST_GAP = 10.0
_NARROWEST_SPAN, _NARROWEST_TO_CLIMB_FROM = 1e-3, 0.1
_WIDEST_GAP_TO_CLIMB_FROM, _WIDE_SPAN, _UNITS_FOR_EACH = 0.2, 50.0, 4
_REMEDY = "Standardise x, or set the kernel's lengthscale, or the prior on it, in x's units."


@dataclass(frozen=True)
class Coverage:
    """Each method says what is wrong with ``x``, and the remedy, or returns ``None``."""

    architecture: Architecture
    values: Values
    x: Tensor

    def off_domain(self) -> str | None:
        architecture = self.architecture
        local = [f for f in architecture.factors if not architecture.units[f.unit].is_global]
        columns = [column for f in local if f.map.measures_distance for column in f.columns]
        if not (architecture.bounds and columns):
            return None
        low, high = self.x.new_tensor(architecture.bounds).view(2, -1)
        beyond = torch.maximum(low - self.x, self.x - high) > (high - low) / 2
        if not beyond[..., columns].any():
            return None
        return (
            "reach far outside the domain of its prior, which holds only there. Transfer the prior "
            "with a domain that covers them."
        )

    def off_columns(self, names: list[str]) -> str | None:
        own = list(self.architecture.column_names)
        if any(name != other and name in own for name, other in zip(names, own, strict=False)):
            return (
                f"have the columns {names}, but the domain of its prior had {own}, and they are "
                "read by position. Put them in the domain's order."
            )
        return None

    def off_scale(self, share: float, *, climbs_at: int | None = None) -> str | None:
        """``share`` is the part of the data's rows that ``x`` holds.

        ``climbs_at`` is the width of a layer whose lengthscales must climb from their prior.
        That needs a slope to follow.
        """
        x = self.x.detach().reshape(-1, self.x.shape[-1])
        stride = -(-len(x) // _MOST_NEIGHBOURS)
        x = x[::stride].double().unique(dim=0)
        if len(x) < 3:
            return None
        blocks = [[self._spacing(f, x) for f in b.factors] for b in self.architecture.blocks]
        # The rows that are left out would narrow the gaps, most of all along a line.
        blocks = [[(gap * share / stride, span) for gap, span in block] for block in blocks]
        widest = max(_WIDE_SPAN, climbs_at / _UNITS_FOR_EACH) if climbs_at else torch.inf

        def is_sparse(gap: float, span: float) -> bool:
            return gap > _WIDEST_GAP or (gap > _WIDEST_GAP_TO_CLIMB_FROM and span > widest)

        if all(any(is_sparse(*spacing) for spacing in block) for block in blocks):
            harm = "its prior treats them as unrelated"
            harm = "a fit at this width may miss their pattern" if climbs_at else harm
            return f"are many lengthscales apart, so {harm}. {_REMEDY}"
        narrowest = _NARROWEST_TO_CLIMB_FROM if climbs_at else _NARROWEST_SPAN
        if all(span < narrowest for block in blocks for _, span in block):
            return f"span a tiny part of a lengthscale, so its prior makes it constant. {_REMEDY}"
        return None

    def _spacing(self, factor: Factor, x: Tensor) -> tuple[float, float]:
        """In lengthscales, a typical row's distance to its nearest other and the largest one."""
        if not (factor.map.measures_distance and factor.roles):
            return 0.0, torch.inf
        z = factor.points(x, self.values).z.detach()
        z = z.reshape(-1, *z.shape[-2:])[0]
        some = z[:: -(-len(z) // _MOST_ROWS)]
        distances = torch.cdist(some, z, compute_mode="donot_use_mm_for_euclid_dist")
        nearest_other = distances.topk(2, largest=False).values[:, 1]
        return nearest_other.median().item(), distances.max().item()
