"""A local correction of a learned layer, for what is too fine for its frequencies."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ...gaussian.solver import Marginals
from ...latent import rules
from ...latent.terms import Terms
from ...network.chosen import Chosen
from ...network.neighbours import LocalProcess, Neighbours
from ...network.wide import WideKernel
from ...program.arguments import Arguments
from .held_out import HeldOut, Refit, exactly

_ROUNDS, _STEPS_A_ROUND, _ROWS_A_STEP, _LEARNING_RATE = 4, 50, 256, 0.12
# A correction must take this share off the root mean square error, on rows that did not fit it.
_LEAST_GAIN = 0.02
# The draws that score a noise, and the nats a row that a smaller one may lose.
_DRAWS_TO_SCORE, _NEGLIGIBLE = 400, 0.03
# The rows that it keeps. Searching them is slow beyond a few coordinates.
_MOST_ROWS, _MOST_ROWS_OTHERWISE, _FEW_COORDINATES = 2_000_000, 100_000, 12
_ROWS_AT_ONCE = 2**17


class Corrected(NamedTuple):
    """If the correction gains too little, there is only the noise that it has ``tuned``."""

    bases: dict[str, Chosen]
    tuned: Refit
    predicted: Marginals | None


def corrected(
    held_out: HeldOut, bases: dict[str, Chosen], terms: Terms, weights: Tensor, theta: Tensor
) -> Corrected | None:
    """For the roughest block of one function under one Gaussian noise."""
    model, precisions = held_out.model, held_out.precisions(theta, 0)
    is_plain = len(model.calls) == len(bases) == 1 and precisions.min() > 0.9 * precisions.max()
    own_rows = torch.arange(model.calls[0].rows * model.calls[0].size).view(-1, 1, 1)
    if not (is_plain and model.is_conjugate and model.reads[0].index.cpu().equal(own_rows)):
        return None
    ((name, chosen),) = bases.items()
    inputs = model.setting(point := model.at(theta[None]), 0, 0)[0]
    architecture = model.joint.layers[name].network.architecture
    kernels = {
        index: WideKernel(architecture.blocks[index], architecture.setting(chosen.held or {}))
        for index, state in enumerate(chosen.states)
        if "frequencies" in state
    }
    if not kernels:
        return None
    index = max(kernels, key=lambda i: float(kernels[i].coordinates(inputs).var(0).sum()))
    block = _Block(held_out, terms, name, index, kernels[index], weights, theta)
    is_small = len(chosen.states[index]["frequencies"]) <= _FEW_COORDINATES
    x, _, known = block.at(
        held_out.training.sample(_MOST_ROWS if is_small else _MOST_ROWS_OTHERWISE)
    )
    new_x, targets, new = block.at(model.data)
    local, (noise, least, _), gains = _fit_local(
        known, new, 1 / held_out.precisions(held_out.mode.theta, 0).mean()
    )
    # Whatever sets the model's noise is fitted to errors of just that size.
    slope = point.coefficients[0][..., 0]
    tuned = held_out.refit(theta, exactly(targets[None, :, None] + slope * math.sqrt(noise)))
    if not gains:
        return Corrected(bases, tuned, None)
    errors, variance = new.errors(local, known, Neighbours(known.z, local.metric).of(new.z))
    spread = (variance.clamp_min(least) - 1 / held_out.precisions(tuned.theta, 0).mean()).clamp_min(
        0
    )
    residuals = torch.cat([one.targets - local.trust * one.values for one in (known, new)])
    states = [dict(state) for state in chosen.states]
    states[index] |= {"rows": torch.cat([x, new_x]), "residuals": residuals.to(x)}
    states[index] |= {"metric": local.metric, "local": local.values, "least": torch.tensor(least)}
    predicted = Marginals(
        targets[:, None] - slope * errors[:, None], (slope**2 * spread[:, None])[..., None]
    )
    return Corrected({name: Chosen(states, chosen.held)}, tuned, predicted)


@dataclass(frozen=True)
class _Block:
    held_out: HeldOut
    terms: Terms
    layer: str
    index: int
    kernel: WideKernel
    weights: Tensor
    theta: Tensor

    def at(self, data: Arguments) -> tuple[Tensor, Tensor, "_Residuals"]:
        """The inputs, the predictor at which each row would match its target, and the rest."""
        keys, starts = self.held_out.spare.keys, range(0, len(data.inputs), _ROWS_AT_ONCE)
        parts = (self._chunk(data.take(keys, slice(i, i + _ROWS_AT_ONCE))) for i in starts)
        x, targets, *rest = map(torch.cat, zip(*parts, strict=True))
        return x, targets, _Residuals(*rest)

    def _chunk(self, data: Arguments) -> tuple[Tensor, ...]:
        model, network = self.terms.model.on(data), self.terms.networks[self.layer]
        point = model.at(self.theta[None])
        (weights,) = self.terms.by_layer(self.weights[0]).values()
        x = model.setting(point, 0, 0)[0].to(model.calls[0].event.x)
        assert network is not None
        blocks = network.components(x, self.kernel.setting, weights)
        slope = point.coefficients[0].flatten()
        effects = Terms(model, {}, only=range(1, len(model.reads))).design(point)
        rest = effects.predictors(
            self.weights[:, self.terms.size - effects.pattern.blocks.place.numel() :]
        )
        pseudo, own = rules.conjugate(model, point)[0], blocks[self.index].flatten()
        targets = (pseudo.shift.flatten() / pseudo.precision.flatten()).nan_to_num(0, 0, 0)
        gap = (
            (targets - rest.flatten()) / slope - torch.stack(blocks).sum(0).flatten()
        ).nan_to_num(0, 0, 0)
        return x, targets, self.kernel.coordinates(x), own + gap.to(own), own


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


def _fit_local(
    known: _Residuals, held_out: _Residuals, written: Tensor
) -> tuple[LocalProcess, "_Noise", bool]:
    """The process, a noise variance to go with it, and whether it gains enough.

    Any error beyond its own noise and that of the model as ``written`` is the function's.
    """
    # The rows are in the table's order, which may be that of time or of the target.
    is_judged = torch.arange(len(held_out.z)) % 3 == 0
    local, judged = _descend(known, held_out[~is_judged]), held_out[is_judged]
    with torch.no_grad():
        errors, variance = judged.errors(
            local, known, Neighbours(known.z, local.metric).of(judged.z)
        )
    plain, most = judged.targets - judged.values, written.maximum(local.noise)
    before = plain.square().mean()
    noise = _noise(errors, variance, most)
    is_closer = errors.square().mean() < (1 - _LEAST_GAIN) ** 2 * before
    if is_closer and noise.score > -_loss(before.sqrt(), before):
        return local, noise, True
    return local, _noise(plain, before.expand_as(plain), most), False


class _Noise(NamedTuple):
    """With the ``least`` that any row's whole variance should be, and the mean log density."""

    variance: float
    least: float
    score: float


def _noise(errors: Tensor, variance: Tensor, most: Tensor) -> _Noise:
    """The noise's share of each row's ``variance``.

    Predictions are mixtures over draws, which too small a noise would leave gaps between. So it
    comes down toward the ``most`` only as far as costs next to nothing.
    """
    draws = torch.randn(_DRAWS_TO_SCORE, 1).to(errors)

    def score(noise: Tensor) -> float:
        gaps = errors - draws * (variance - noise).clamp_min(0).sqrt()
        total = ((-gaps.square() / noise - noise.log()) / 2).logsumexp(0).mean()
        return float(total) - math.log(_DRAWS_TO_SCORE)

    shares = torch.linspace(0, 1, 11).to(errors)
    best = max(variance.quantile(shares[1:9]), key=score)
    variance = variance.maximum(best)
    ways, enough = best * (most / best).clamp_max(1) ** shares.flip(0), score(best) - _NEGLIGIBLE
    noise = next((one for one in ways if score(one) >= enough), best)
    return _Noise(float(noise), float(best), score(noise))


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
