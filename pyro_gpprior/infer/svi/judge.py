"""Whether a finished fit is to be trusted: by its importance ratios, or by its calibration."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor
from torch.distributions import biject_to

from ..._util.pyro_compat import validation
from ..._util.random import seeded
from ...io.posterior import Fit
from ...program.arguments import Arguments, Model
from ...program.replay import Replay
from ...program.sites import Site
from ..calibration import (
    MOST_ROWS,
    PREDICTIVE_DRAWS,
    miscalibration,
    plain_observations,
    ranks_among,
)
from ..data.feed import Feed
from .conditional import ConditionalGuide
from .objective import Objective
from .realnvp import flows_in

logger = logging.getLogger("pyro_gpprior")

# With fewer steps and fewer draws, judging would cost as much as the fit.
SHORTEST_FIT = 100

_STREAM = 2**20
_MOST_LATENTS = 64
# Only a fit that is still in doubt takes the next number of draws.
_STAGES = 32, 128, 512
_HARMLESS_SPREAD = 0.3
_HIGHEST_K = 0.7
# A quadratic in more latents has too many terms for the draws.
_MOST_FOR_A_QUADRATIC = 10
# In the posterior's sds, and as a factor on them.
_LARGEST_SHIFT, _LARGEST_STRETCH = 1.0, 1.6
# The lowest ratios: a few draws that the posterior rules out do little harm.
_IGNORED_SHARE = 0.1


def pareto_k(log_ratios: Tensor) -> float:
    """The shape of the upper tail of importance ratios. It is ``-inf`` if they have no tail."""
    ordered = log_ratios.detach().double().flatten().cpu().sort().values
    size = math.ceil(min(len(ordered) / 5, 3 * math.sqrt(len(ordered))))
    if size < 5:
        raise ValueError(f"Pareto-k needs over 20 ratios, got {len(ordered)}.")
    tail = ordered[-size - 1 :] - ordered[-1]
    if not tail[0] > math.log(torch.finfo(tail.dtype).tiny):
        return math.inf  # A few ratios dwarf the rest beyond the range of floats.
    excess = tail[1:].exp() - tail[0].exp()
    excess = excess[excess > 0]
    return float(fit_generalized_pareto(excess)[0]) if len(excess) >= 5 else -math.inf


@dataclass(frozen=True)
class Judge:
    """``model`` is the user's own, and ``held_out`` this rank's validation rows."""

    model: Model
    objective: Objective
    feed: Feed
    held_out: Arguments | None
    seed: int

    def complaints(self, draws: Callable[[], Fit]) -> list[str]:
        """The same on every rank, all of which must ask. ``draws`` is called only if needed."""
        found, pits = list[str](), dict[str, Tensor]()
        try:
            with seeded(self.seed, _STREAM), validation(False), torch.no_grad():
                found += (by_ratios := self._about_ratios()) or []
                if by_ratios is None or self.held_out is not None:
                    pits = self._pits(draws())
        except KeyboardInterrupt:
            pass
        except Exception:  # The fit is worth more than its verdict.
            logger.exception("run_svi could not judge its fit.")
        # Ranks with the same rows have the same values, which must count once.
        shards = self.feed.ranks.gather(pits)
        for name in dict.fromkeys(name for shard in shards for name in shard):
            distinct = {tuple(shard[name].tolist()) for shard in shards if name in shard}
            found += self._about_pits(name, torch.tensor([p for one in distinct for p in one]))
        return found

    @property
    def _size(self) -> int:
        """The latent values that are not integrated out."""
        guide, summary = self.objective.plan.guide, self.objective.plan.program.summary
        return summary.num_latents - (guide.size if isinstance(guide, ConditionalGuide) else 0)

    def _about_ratios(self) -> list[str] | None:
        """``None`` where the importance ratios would say nothing."""
        is_batched = self.feed.is_split or self.objective.plan.program.summary.is_subsampled
        if is_batched or not (0 < self._size <= _MOST_LATENTS and self.objective.beta > 0):
            return None
        guide = self.objective.plan.guide
        if isinstance(guide, ConditionalGuide) and not guide.is_exact:
            return None  # The weights' own ratios would drown those of the other latents.
        values, draws, fault = list[float](), list[dict[str, Tensor]](), None
        for count in _STAGES:
            while len(values) < count:
                value, sites = self.objective.log_ratio(self.feed.example)
                values.append(value)
                draws.append(_unconstrained(sites))
            if len(set(values)) == 1 and _are_alike(draws):
                return None  # The guide is a point.
            ratios = torch.tensor(values, dtype=torch.float64).nan_to_num(-1e30, 1e30, -1e30)
            if _spread(ratios) < _HARMLESS_SPREAD:
                return []
            if count > _STAGES[0] and (fault := _fault(ratios, draws, self._size)) is None:
                return []
        has_flow = self.objective.plan.flow or flows_in(guide)
        flow = "" if has_flow else " pass guide=AutoRealNVP(model) for skew and correlation,"
        return [
            f"The guide is far from the posterior: {fault} (Pareto-k {pareto_k(ratios):.2f}). "
            f"Raise num_steps,{flow} or use run_nuts."
        ]

    def _pits(self, fit: Fit) -> dict[str, Tensor]:
        rows, samples = self.feed.shown, fit.samples
        if self.held_out is not None:
            rows = self._thinned(self.held_out)
            samples = {k: v for k, v in samples.items() if k not in fit.local_latents}

        def values(draws: list[int], redraw: bool) -> list[dict[str, Tensor]]:
            replay = Replay.of(self.model, fit).on_few_rows(MOST_ROWS)
            replay = replace(replay, samples=samples, redraw=redraw)
            return replay.values(rows, draws, plain_observations)

        (observed,) = values([0], False)
        drawn = values(
            [i * fit.num_draws // PREDICTIVE_DRAWS for i in range(PREDICTIVE_DRAWS)], True
        )
        return ranks_among(observed, drawn)

    def _thinned(self, rows: Arguments) -> Arguments:
        if self.feed.batches is None:  # Only batches vouch that the rows can be split.
            return rows
        keys = self.feed.batches.keys
        return rows.take(keys, torch.randperm(len(rows.values[keys[0]]))[:MOST_ROWS])

    def _about_pits(self, site: str, pit: Tensor) -> list[str]:
        is_held_out = self.held_out is not None
        if (fault := miscalibration(pit, is_held_out=is_held_out)) is None:
            return []
        rows = "validation" if is_held_out else "training"
        return [
            f"On the {rows} rows of {site!r}, the predictive {fault}. The fit is unfinished, or "
            "the model does not suit these rows. Raise num_steps, give the noise a prior, or "
            "choose a likelihood with the data's spread."
        ]


def _fault(log_ratios: Tensor, draws: Sequence[Mapping[str, Tensor]], size: int) -> str | None:
    """Pareto-k alone is often above 0.7 for a close fit, and small for one that is too wide."""
    names = [name for name, value in draws[0].items() for _ in value]
    if 0 < len(names) <= _MOST_FOR_A_QUADRATIC:
        points = torch.stack([torch.cat([draw[name] for name in draws[0]]) for draw in draws])
        moves = (points != points[0]).any(0) & points.isfinite().all(0)
        errors = _implied_errors(points[:, moves], log_ratios) if moves.any() else ((), ())
        for name, shift, stretch in zip(compress(names, moves), *errors, strict=True):
            if shift > _LARGEST_SHIFT:
                return f"the mean of {name!r} is off by more than its sd"
            if max(stretch, 1 / stretch) > _LARGEST_STRETCH:
                return f"the spread of {name!r} is too {'narrow' if stretch > 1 else 'wide'}"
    # Pareto-k alone is often high for a close fit, and low for one that is too wide.
    # The spread that comes of a third of an sd of error in each latent, or of 1.5 in all.
    spread, tolerated = _spread(log_ratios), max(1.5, math.sqrt(size) / 3)
    if spread > tolerated * (1 if pareto_k(log_ratios) > _HIGHEST_K else 2):
        return f"the logs of its importance ratios have an sd of {spread:.2g}"
    return None


def _implied_errors(points: Tensor, log_ratios: Tensor) -> tuple[Tensor, Tensor]:
    """How far each mean moves, and by what factor each sd grows, under a quadratic in the ratios.

    Reweighting would say the same if it could reach beyond the draws.
    """
    centred = points - points.mean(0)
    white, root = torch.linalg.qr(centred)
    white, root = white * math.sqrt(len(points)), root.T / math.sqrt(len(points))
    size, is_kept = len(root), log_ratios >= log_ratios.quantile(_IGNORED_SHARE)
    i, j = torch.triu_indices(size, size)
    design = torch.cat([white, white[:, i] * white[:, j], torch.ones_like(white[:, :1])], 1)
    terms = torch.linalg.pinv(design[is_kept]) @ log_ratios[is_kept]
    upper = torch.zeros_like(root).index_put((i, j), terms[size:-1])
    precisions, axes = torch.linalg.eigh(torch.eye(size) - upper - upper.T)
    covariance = axes / precisions.clamp_min(0.01) @ axes.T
    sd = (root @ covariance @ root.T).diagonal().sqrt()
    return (root @ covariance @ terms[:size]).abs() / sd, sd / root.norm(dim=1)


def _unconstrained(sites: Mapping[str, Site]) -> dict[str, Tensor]:
    return {
        name: biject_to(site["fn"].support).inv(site["value"]).double().flatten().cpu()
        for name, site in sites.items()
        if not site["fn"].support.is_discrete
    }


def _are_alike(draws: Sequence[Mapping[str, Tensor]]) -> bool:
    return all(torch.equal(value, draws[-1][name]) for name, value in draws[0].items())


def _spread(log_ratios: Tensor) -> float:
    return float(log_ratios.clamp_min(log_ratios.quantile(_IGNORED_SHARE)).std())
