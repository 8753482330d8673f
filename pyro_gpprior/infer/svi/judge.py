"""Whether a finished fit is to be trusted: by its importance ratios, or by its calibration."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import pyro.distributions as dist
import torch
from pyro.ops.stats import fit_generalized_pareto
from torch import Tensor

from ..._util.pyro_compat import validation
from ..._util.random import seeded
from ...io.posterior import Fit
from ...network.chosen import Chosen
from ...program.arguments import Arguments, Model
from ...program.likelihood import likelihood_terms
from ...program.replay import Replay
from ...program.sites import Run, is_observation
from .conditional import AdaptiveGuide
from .feed import Feed
from .objective import Objective
from .realnvp import flows_in

logger = logging.getLogger("pyro_gpprior")

# With fewer steps and fewer draws, judging would cost as much as the fit.
SHORTEST_FIT = 100
# One in forty is then each tail of a 95% interval.
PREDICTIVE_DRAWS = 39

_STREAM = 2**20
_MOST_LATENTS = 64
_MOST_ROWS = 2000
# Draws in all, and the share of the tolerated spread under which a fit needs no more.
_STAGES = (32, 0.5), (128, 0.75), (512, 1.0)
# The draws are not reweighted, so the bar is finite variance, and not reweighting's 0.7.
_HIGHEST_K = 0.5
_FALSE_ALARM = 1e-3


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


def miscalibration(pit: Tensor, *, is_held_out: bool = True) -> str | None:
    """What is wrong with predictive intervals, from each value's predictive CDF, if anything is.

    A fault must be large, and beyond binomial error. Rows that a fit has seen lie closer to its
    predictions than new ones, so only held-out rows can show that intervals are too wide.
    """
    count, off_centre = pit.numel(), (pit - 0.5).abs()
    inside = int((off_centre <= 0.95 / 2).sum())
    if _at_most(inside, count, 0.9) < _FALSE_ALARM:
        return f"95% intervals are too narrow: they cover {inside / count:.0%} of {count} values"
    inside = int((off_centre <= 0.8 / 2).sum())
    if is_held_out and _at_most(count - inside, count, 0.05) < _FALSE_ALARM:
        return f"80% intervals are too wide: they cover {inside / count:.0%} of {count} values"
    return None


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
                ratios = self._log_ratios()
                found += [] if ratios is None else self._about_ratios(ratios)
                if ratios is None or self.held_out is not None:
                    pits = self._pits(draws())
        except (Exception, KeyboardInterrupt) as error:  # The fit is worth more than its verdict.
            logger.warning("run_svi could not judge its fit: %r", error)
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
        return summary.num_latents - (guide.weights.size if isinstance(guide, AdaptiveGuide) else 0)

    @property
    def _tolerated_spread(self) -> float:
        """What a shift of a quarter of an sd in each latent gives, or half of one in all."""
        return max(0.5, math.sqrt(self._size) / 4)

    def _log_ratios(self) -> Tensor | None:
        """As many as it takes to judge by, or ``None`` where they would say nothing."""
        is_batched = self.feed.is_split or self.objective.plan.program.summary.is_subsampled
        if is_batched or not (0 < self._size <= _MOST_LATENTS and self.objective.beta > 0):
            return None
        values: list[float] = []
        for count, share in _STAGES:
            values += [
                self.objective.log_ratio(self.feed.example) for _ in range(len(values), count)
            ]
            ratios = torch.tensor(values, dtype=torch.float64).nan_to_num(-1e30, 1e30, -1e30)
            if _spread(ratios) < share * self._tolerated_spread:
                break
        return ratios if len(set(values)) > 1 else None  # Or the guide is a point.

    def _about_ratios(self, ratios: Tensor) -> list[str]:
        excess, k = _spread(ratios) / self._tolerated_spread, pareto_k(ratios)
        # A guide that is far too wide has bounded ratios, and so a small k.
        if excess < (1 if k > _HIGHEST_K else 4):
            return []
        has_flow = flows_in(getattr(self.objective.plan.strategy, "guide", None))
        flow = "" if has_flow else " pass guide=AutoRealNVP(model) for skew and correlation,"
        return [
            "The guide is far from the posterior, so the latents' means and intervals are "
            f"unreliable: its importance ratios have a Pareto-k of {k:.2f}, and their logs an sd "
            f"of {_spread(ratios):.2g}. Raise num_steps,{flow} or use run_nuts."
        ]

    def _pits(self, fit: Fit) -> dict[str, Tensor]:
        rows, samples = self.feed.shown, fit.samples
        bases = {name: Chosen.from_tensors(own) for name, own in fit.bases.items()}
        if self.held_out is not None:
            rows = self._thinned(self.held_out)
            samples = {k: v for k, v in samples.items() if k not in fit.local_latents}

        def values(draws: list[int], redraw: bool) -> list[dict[str, Tensor]]:
            replay = Replay(self.model, samples, fit.params, redraw, fit.held, bases)
            return list(replay.values(rows, draws, plain_observations, most_rows=_MOST_ROWS))

        (observed,) = values([0], False)
        drawn = values(
            [i * fit.num_draws // PREDICTIVE_DRAWS for i in range(PREDICTIVE_DRAWS)], True
        )
        return ranks_among(observed, drawn)

    def _thinned(self, rows: Arguments) -> Arguments:
        if self.feed.batches is None:  # Only batches vouch that the rows can be split.
            return rows
        keys = self.feed.batches.keys
        return rows.take(keys, torch.randperm(len(rows.values[keys[0]]))[:_MOST_ROWS])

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


def ranks_among(observed: dict[str, Tensor], drawn: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Some observed values' ranks among predictive draws, as shares, with ties broken at random."""
    pits = {}
    for name, value in observed.items():
        below = sum((one[name] < value).cpu().double() for one in drawn)
        tied = sum((one[name] == value).cpu().double() for one in drawn)
        pit = (below + (tied + 1) * torch.rand(value.shape)) / (PREDICTIVE_DRAWS + 1)
        pit = pit[value.isfinite().cpu()]
        pits[name] = pit[torch.randperm(len(pit))[:_MOST_ROWS]]
    return pits


def plain_observations(run: Run) -> dict[str, Tensor]:
    """A mask or a factor may select rows by their values, whose ranks are then not uniform."""
    terms = likelihood_terms(run)
    sites = run.where(lambda site: is_observation(site) and len(terms[site["name"]]) == 1)
    return {
        name: torch.as_tensor(site["value"])
        for name, site in sites.items()
        if site["mask"] is None and not isinstance(site["fn"], dist.MaskedDistribution)
    }


def _spread(log_ratios: Tensor) -> float:
    """Their sd, but for the lowest: a few draws that the posterior rules out do little harm."""
    return float(log_ratios.clamp_min(log_ratios.quantile(0.1)).std())


def _at_most(hits: int, count: int, chance: float) -> float:
    """The binomial distribution's CDF."""
    binomial = torch.distributions.Binomial(count, torch.tensor(chance, dtype=torch.float64))
    return float(binomial.log_prob(torch.arange(hits + 1.0, dtype=torch.float64)).exp().sum())
