"""The fit of many rows of a rough function: a learned hidden layer, tuned on held-out rows."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...network.chosen import Chosen
from ...network.neighbours import Neighbours, unexplained
from ...network.wide import WideKernel
from ...program.arguments import Arguments
from ..svi.feed import Feed
from .anchoring import networks_of
from .density import Pass
from .evidence import Likelihood
from .held import CHUNK, Held, Sweep
from .held_out import Refit, Residuals, fit_local, refit
from .pilot import Pilot
from .rows import Rows
from .solvers import Layout, Moments, WeightSolver
from .training import Counts, Learner, Recipe

# Where noise limits a fit, the frequencies need their prior. Where width does, they need freedom.
_RESTRAINED, _BETWEEN, _FREE = (
    Recipe(512, 5000, 1.0),
    Recipe(512, 5000, 0.3),
    Recipe(1024, 7000, 0.05),
)
_TRIAL_FREQUENCIES, _TRIAL_STEPS = 512, 1200
# In nats a held-out row: the lead that decides between the two trials.
_CLEAR_LEAD = 0.05
_HELD_OUT_SHARE, _MOST_HELD_OUT = 0.05, 10_000
# In multiplications. Past it, Adam's weights stay, and some rows stand for all in their spread.
_MOST_WORK, _ROWS_FOR_SPREAD = 4e11, 60_000
# The rows that a posterior keeps: to know where the data was, and for a local correction, whose
# searches are slow beyond a few coordinates.
_ROWS_FOR_REACH, _LOCAL_ROWS, _LOCAL_ROWS_IF_MANY_COORDINATES, _FEW_COORDINATES = (
    30_000,
    2_000_000,
    100_000,
    12,
)
# The held-out rows that are not taken to be away from the data.
_USUAL_QUANTILE = 0.95


class Learned(NamedTuple):
    """``predicted`` is the channels at the rows of ``held_out``, before the fit saw them."""

    bases: dict[str, Chosen]
    layout: Layout
    held: Held
    covariance: Tensor
    held_out: Likelihood
    predicted: Moments
    log_density: float


class Learning:
    def __init__(self, pilot: Pilot, rows: Rows, counts: Counts | None = None) -> None:
        """With ``counts`` of frequencies, for given widths, the draws must hold the whole layer."""
        self.pilot, self.counts = pilot, counts
        count = min(
            max(int(_HELD_OUT_SHARE * rows.total), min(1000, rows.total // 5)), _MOST_HELD_OUT
        )
        self.rows, self.spare = rows.split(count)
        self.held_out = replace(pilot.likelihood, data=self.spare.sample(self.spare.total))

    def learner(self, recipe: Recipe) -> Learner:
        return Learner(self.pilot, self.rows, recipe, self.counts)

    def recipe(self, feed: Feed, size: int, seed: int, steps: int | None, quiet: bool) -> Recipe:
        """From two short fits, with the frequencies' prior and almost without it."""
        scores, trial_steps = [], min(_TRIAL_STEPS, steps or _TRIAL_STEPS)
        for recipe in (_RESTRAINED, _FREE):
            learner = self.learner(Recipe(_TRIAL_FREQUENCIES, trial_steps, recipe.strength))
            (trainer := learner.trainer(feed, size, seed)).run(None, quiet)
            if not trainer.is_whole:
                raise KeyboardInterrupt
            scores.append(self.score(learner))
        lead = (scores[1] - scores[0]) / self.spare.total
        chosen = _FREE if lead > _CLEAR_LEAD else _BETWEEN if lead > -_CLEAR_LEAD else _RESTRAINED
        return Recipe(chosen.frequencies, steps or chosen.steps, chosen.strength)

    @torch.no_grad()
    def score(self, learner: Learner) -> float:
        """The held-out rows' log density at Adam's weights."""
        layout, theta = self._layout(learner.bases()), learner.theta.detach()
        chunks = self._solvers(layout, theta)
        mean = torch.cat([solver.values(learner.weights.detach()) for solver in chunks])
        return refit(self.held_out, theta, Moments(mean, torch.diag_embed(0 * mean))).log_density

    @torch.no_grad()
    def finish(self, learner: Learner) -> Learned:
        """Solve for the output weights, and let the held-out rows set what Adam would overfit."""
        theta, bases = learner.theta.detach(), learner.bases()
        layout, rows = self._layout(bases), self.rows
        most = _MOST_WORK / (self.pilot.here.run.shape[1] * layout.size**2)
        share = 1.0 if rows.total <= most else min(most, _ROWS_FOR_SPREAD) / rows.total
        sweep = Sweep.of(self.pilot, layout, theta, rows, share)
        held = sweep.solve(learner.weights.detach().double(), stays=share < 1)
        parts = [solver.moments(held.mean, held.weights) for solver in self._solvers(layout, theta)]
        predicted = Moments(
            torch.cat([p.mean for p in parts]), torch.cat([p.covariance for p in parts])
        )
        tuned = refit(self.held_out, theta, predicted)
        log_density = tuned.log_density
        if not self.counts and (corrected := self._corrected(bases, layout, held, tuned.theta)):
            bases, tuned, predicted = corrected
        elif share == 1:  # The held-out rows have done their work, and can join the others.
            spare = Sweep.of(self.pilot, layout, theta, self.spare).solve(held.mean, stays=True)
            weights = held.weights + spare.weights
            held = replace(held, mean=weights.mean, weights=weights)
        # What was not refitted keeps the pilot's spread.
        is_kept = tuned.covariance.diagonal() == 0
        covariance = tuned.covariance + self.pilot.search.spread * torch.outer(is_kept, is_kept)
        bases = bases if self.counts else self._with_reach(bases, tuned.theta)
        held = replace(held, theta=tuned.theta)
        return Learned(bases, layout, held, covariance, self.held_out, predicted, log_density)

    def _layout(self, bases: dict[str, Chosen]) -> Layout:
        density = self.held_out.density
        return Layout(density, networks_of(bases, density.layers))

    def _solvers(self, layout: Layout, theta: Tensor) -> Iterator[WeightSolver]:
        for chunk in _chunks(self.held_out.data, self.rows):
            yield WeightSolver(layout, self.held_out.density(theta, chunk))

    def _precision(self, theta: Tensor) -> Tensor:
        """Of a typical row, for each channel."""
        moments = self.pilot.here.moments
        precision = self.pilot.likelihood.expect(theta, moments).sites.precision
        return precision.diagonal(dim1=-2, dim2=-1).clamp_min(1e-12).mean(0)

    def _with_reach(self, bases: dict[str, Chosen], theta: Tensor) -> dict[str, Chosen]:
        """With training rows, from which a learned block tells how far from the data it is."""
        density, bases = self.held_out.density, dict(bases)
        runs = [
            density(theta, data) for data in (self.rows.sample(_ROWS_FOR_REACH), self.held_out.data)
        ]
        precisions = self._precision(theta).split([result.size for result in runs[0].results])
        by_layer = {r.event.layer.name: p.max() for r, p in zip(runs[0].results, precisions)}  # noqa: B905
        for name, chosen in bases.items():
            known, new = (_inputs(run, name) for run in runs)
            architecture, states = density.layers[name].network.architecture, []
            for block, state in zip(architecture.blocks, chosen.states, strict=True):
                if "frequencies" in state:
                    kernel = WideKernel(block, architecture.setting(chosen.held or {}))
                    identity = torch.eye(len(state["frequencies"])).to(known)
                    state = {
                        "rows": known,
                        "metric": identity,
                        **state,
                        "noise": 1 / by_layer[name],
                    }
                    state["low"], state["high"] = state["rows"].double().aminmax(dim=0)
                    # A local correction's rows end with the held-out ones.
                    rows = state["rows"][: -len(new)] if "residuals" in state else known
                    near = Neighbours(kernel.coordinates(rows), state["metric"])
                    x = new[:2000].double()
                    left = unexplained(
                        kernel, x, rows[near.of(kernel.coordinates(x))].double(), state["noise"]
                    )
                    state["usual"] = left.quantile(_USUAL_QUANTILE).clamp(0, 1 - 1e-6)
                states.append(state)
            bases[name] = Chosen(states, chosen.held)
        return bases

    def _corrected(
        self, bases: dict[str, Chosen], layout: Layout, held: Held, theta: Tensor
    ) -> tuple[dict[str, Chosen], Refit, Moments] | None:
        """With a local correction of the roughest block, for one function under Gaussian noise."""
        run = self.pilot.here.run
        if not (self.held_out.is_gaussian and run.shape[1] == 1 and len(bases) == 1):
            return None
        ((name, chosen),), network = bases.items(), layout.networks[next(iter(bases))]
        setting = network.basis.setting(run.results[0].event.setting)
        kernels = {
            index: WideKernel(network.architecture.blocks[index], setting)
            for index, state in enumerate(chosen.states)
            if "frequencies" in state
        }
        if not kernels:
            return None
        index = max(
            kernels, key=lambda i: float(kernels[i].coordinates(_inputs(run, name)).var(0).sum())
        )
        is_small = len(chosen.states[index]["frequencies"]) <= _FEW_COORDINATES
        data = self.rows.sample(_LOCAL_ROWS if is_small else _LOCAL_ROWS_IF_MANY_COORDINATES)
        weights = layout.by_layer(held.mean)[name]

        def residuals(data: Arguments) -> tuple[Tensor, Tensor, Residuals]:
            parts = []
            for chunk in _chunks(data, self.rows, 16 * CHUNK):
                x = _inputs(self.held_out.density(theta, chunk), name)
                blocks = network.components(x, setting, weights)
                mean = torch.stack(blocks).sum(0).double().view(-1, 1)
                moments = Moments(
                    mean, self.pilot.here.moments.covariance.mean().expand(len(x), 1, 1)
                )
                expected = replace(self.held_out, data=chunk).expect(theta, moments)
                gap = (expected.slope / expected.sites.precision[..., 0]).nan_to_num(0, 0, 0)
                own = blocks[index].flatten()
                parts.append(
                    (
                        x,
                        (mean + gap)[:, 0],
                        kernels[index].coordinates(x),
                        own + gap[:, 0].to(own),
                        own,
                    )
                )
            x, targets, *rest = map(torch.cat, zip(*parts, strict=True))
            return x, targets, Residuals(*rest)

        (x, _, known), (new_x, targets, new) = residuals(data), residuals(self.held_out.data)
        if (found := fit_local(known, new)) is None:
            return None
        local, noise = found
        # Whatever sets the model's noise is fitted to errors of just that size.
        at_noise = (targets + math.sqrt(noise))[:, None]
        tuned = refit(self.held_out, theta, Moments(at_noise, torch.diag_embed(0 * at_noise)))
        errors, variance = new.errors(local, known, Neighbours(known.z, local.metric).of(new.z))
        spread = (variance - 1 / self._precision(tuned.theta)).clamp_min(0)
        states = list(chosen.states)
        states[index] = dict(states[index]) | {
            "rows": torch.cat([x, new_x]),
            "residuals": torch.cat(
                [(r.targets - local.trust * r.values).to(x) for r in (known, new)]
            ),
            "metric": local.metric,
            "local": local.values,
        }
        predicted = Moments((targets - errors)[:, None], spread[:, None, None])
        return {name: Chosen(states, chosen.held)}, tuned, predicted


def _chunks(data: Arguments, rows: Rows, size: int = CHUNK) -> Iterator[Arguments]:
    for start in range(0, len(data.values[rows.keys[0]]), size):
        yield data.take(rows.keys, slice(start, start + size))


def _inputs(run: Pass, layer: str) -> Tensor:
    events = [result.event for result in run.results if result.part == 0]
    return torch.cat([e.x.detach().flatten(0, -2) for e in events if e.layer.name == layer])
