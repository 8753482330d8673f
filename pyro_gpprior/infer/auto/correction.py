"""A local correction of a learned layer, for what is too fine for its frequencies."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...network.chosen import Chosen
from ...network.neighbours import LocalProcess, Neighbours
from ...network.wide import WideKernel
from ...program.arguments import Arguments
from .held_out import HeldOut, Refit, exactly
from .solvers import Layout, Moments

_ROUNDS, _STEPS_A_ROUND, _ROWS_A_STEP, _LEARNING_RATE = 4, 50, 256, 0.12
# A correction must take this share off the root mean square error, on rows that did not fit it.
_LEAST_GAIN = 0.02
_DRAWS_TO_SCORE = 200
# The rows that it keeps. Searching them is slow beyond a few coordinates.
_MOST_ROWS, _MOST_ROWS_OTHERWISE, _FEW_COORDINATES = 2_000_000, 100_000, 12
_ROWS_AT_ONCE = 2**15


class Corrected(NamedTuple):
    bases: dict[str, Chosen]
    tuned: Refit
    predicted: Moments


def corrected(
    held_out: HeldOut, bases: dict[str, Chosen], layout: Layout, weights: Tensor, theta: Tensor
) -> Corrected | None:
    """For the roughest block of one function under one Gaussian noise, if it gains enough."""
    precisions = held_out.precisions(theta)
    is_plain = precisions.shape[1] == len(bases) == 1 and precisions.min() > 0.9 * precisions.max()
    if not (is_plain and held_out.likelihood.is_gaussian):
        return None
    ((name, chosen),), run = bases.items(), held_out.pilot.here.run
    architecture = layout.networks[name].architecture
    kernels = {
        index: WideKernel(architecture.blocks[index], architecture.setting(chosen.held or {}))
        for index, state in enumerate(chosen.states)
        if "frequencies" in state
    }
    if not kernels:
        return None
    index = max(kernels, key=lambda i: float(kernels[i].coordinates(run.inputs(name)).var(0).sum()))
    block = _Block(held_out, layout, name, index, kernels[index], weights, theta)
    is_small = len(chosen.states[index]["frequencies"]) <= _FEW_COORDINATES
    x, _, known = block.at(
        held_out.training.sample(_MOST_ROWS if is_small else _MOST_ROWS_OTHERWISE)
    )
    new_x, targets, new = block.at(held_out.likelihood.data)
    if (found := _fit_local(known, new)) is None:
        return None
    local, noise = found
    # Whatever sets the model's noise is fitted to errors of just that size.
    tuned = held_out.refit(theta, exactly((targets + math.sqrt(noise))[:, None]))
    errors, variance = new.errors(local, known, Neighbours(known.z, local.metric).of(new.z))
    spread = (variance - 1 / held_out.precisions(tuned.theta).mean()).clamp_min(0)
    residuals = torch.cat([one.targets - local.trust * one.values for one in (known, new)])
    states = [dict(state) for state in chosen.states]
    states[index] |= {"rows": torch.cat([x, new_x]), "residuals": residuals.to(x)}
    states[index] |= {"metric": local.metric, "local": local.values}
    predicted = Moments((targets - errors)[:, None], spread[:, None, None])
    return Corrected({name: Chosen(states, chosen.held)}, tuned, predicted)


@dataclass(frozen=True)
class _Block:
    held_out: HeldOut
    layout: Layout
    layer: str
    index: int
    kernel: WideKernel
    weights: Tensor
    theta: Tensor

    def at(self, data: Arguments) -> tuple[Tensor, Tensor, "_Residuals"]:
        """The inputs, the whole function at which it would match the targets, and the rest."""
        parts = map(self._chunk, self.held_out.chunks(data, _ROWS_AT_ONCE))
        x, targets, *rest = map(torch.cat, zip(*parts, strict=True))
        return x, targets, _Residuals(*rest)

    def _chunk(self, data: Arguments) -> tuple[Tensor, ...]:
        likelihood, network = (
            replace(self.held_out.likelihood, data=data),
            self.layout.networks[self.layer],
        )
        x = likelihood.density(self.theta, data).inputs(self.layer)
        weights = self.layout.by_layer(self.weights)[self.layer]
        blocks = network.components(x, self.kernel.setting, weights)
        mean, own = torch.stack(blocks).sum(0).double().view(-1, 1), blocks[self.index].flatten()
        spread = self.held_out.pilot.here.moments.covariance.mean().expand(len(x), 1, 1)
        expected = likelihood.expect(self.theta, Moments(mean, spread))
        gap = (expected.slope / expected.sites.precision[..., 0]).nan_to_num(0, 0, 0)[:, 0]
        return x, mean[:, 0] + gap, self.kernel.coordinates(x), own + gap.to(own), own


@dataclass(frozen=True)
class _Residuals:
    """Rows' coordinates, what a block would have to be to match their targets, and what it is."""

    z: Tensor
    targets: Tensor
    values: Tensor

    def __getitem__(self, rows: slice | Tensor) -> "_Residuals":
        return _Residuals(self.z[rows], self.targets[rows], self.values[rows])

    def errors(
        self, local: LocalProcess, known: "_Residuals", near: Tensor
    ) -> tuple[Tensor, Tensor]:
        """With the correction from the rows ``near`` among those ``known``, and their variance."""
        others = known[near]
        residuals = others.targets - local.trust * others.values
        mean, variance = local.predict(others.z - self.z[:, None], residuals)
        return self.targets - local.trust * self.values - mean, variance


def _fit_local(known: _Residuals, held_out: _Residuals) -> tuple[LocalProcess, float] | None:
    """The process and a noise variance to go with it, or ``None`` if it gains too little."""
    # The rows are in the table's order, which may be that of time or of the target.
    is_judged = torch.arange(len(held_out.z)) % 3 == 0
    local, judged = _descend(known, held_out[~is_judged]), held_out[is_judged]
    with torch.no_grad():
        errors, variance = judged.errors(
            local, known, Neighbours(known.z, local.metric).of(judged.z)
        )
    before = (judged.targets - judged.values).square().mean()
    if not errors.square().mean().sqrt() < (1 - _LEAST_GAIN) * before.sqrt():
        return None
    # Predictions are mixtures over draws, which too small a noise would leave gaps between.
    draws = torch.randn(_DRAWS_TO_SCORE, 1).to(errors)

    def score(noise: Tensor) -> float:
        gaps = errors - draws * (variance - noise).clamp_min(0).sqrt()
        return float(((-gaps.square() / noise - noise.log()) / 2).logsumexp(0).mean())

    noise = max(variance.quantile(torch.arange(1, 9).to(errors) / 10), key=score)
    is_likelier = score(noise) - math.log(_DRAWS_TO_SCORE) > -_loss(before.sqrt(), before)
    return (local, float(noise)) if is_likelier else None


@torch.enable_grad()
def _descend(known: _Residuals, rows: _Residuals) -> LocalProcess:
    size, scale = known.z.shape[1], (rows.targets - rows.values).square().mean().sqrt()
    share = float(scale / known.targets.std())
    # A full metric only where there are rows enough for its entries.
    mixing = 0.3 * (10 * size**2 <= len(rows.z))
    leaves = [rows.z.new_zeros(shape, requires_grad=True) for shape in ((size, size), size, 6)]

    def process() -> LocalProcess:
        mix, each, (overall, shrink, sd, noise, freedom, factor) = leaves[0], leaves[1], leaves[2]
        metric = (torch.eye(size).to(mix) + mixing * mix) * (-overall - each).exp()
        variance = (0.7 * scale * sd.exp()).square()
        nugget = (0.5 * scale * noise.exp()).square() + 1e-4 * variance
        values = 1 - shrink * share / 2, variance, nugget, (2 + freedom).exp(), factor.exp()
        return LocalProcess(metric, torch.stack([value.double() for value in values]))

    adam = torch.optim.Adam(leaves, betas=(0.8, 0.99))
    for step in range(steps := _ROUNDS * _STEPS_A_ROUND):
        if step % _STEPS_A_ROUND == 0:
            near = Neighbours(known.z, process().metric).of(rows.z)
        adam.param_groups[0]["lr"] = _LEARNING_RATE * (1 - step / steps)
        chosen = torch.randint(len(rows.z), (_ROWS_A_STEP,))
        errors, variance = rows[chosen].errors(process(), known, near[chosen])
        adam.zero_grad()
        # The density alone would neglect the rows that it can call noisy.
        (_loss(errors, variance) + errors.square().mean().log() / 2).backward()
        if torch.nn.utils.clip_grad_norm_(leaves, 1.0).isfinite():
            adam.step()
    return LocalProcess(*(one.detach() for one in process()))


def _loss(errors: Tensor, variance: Tensor) -> Tensor:
    return (errors.square() / variance + variance.log()).mean() / 2
