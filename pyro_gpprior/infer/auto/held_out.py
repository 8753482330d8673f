"""What held-out rows decide about a learned layer: its noise, its reach and a local correction."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from ...network.neighbours import LocalProcess, Neighbours
from .density import Pass
from .evidence import Evidence, Likelihood
from .optimise import Search
from .pilot import feature_columns, locations
from .solvers import Moments, Sites, Solver, times

_ROUNDS, _STEPS_A_ROUND, _ROWS_A_STEP, _LEARNING_RATE = 4, 50, 256, 0.12
# A correction must take this share off the root mean square error, on rows that did not fit it.
_LEAST_GAIN = 0.02
_DRAWS_TO_SCORE = 200


class RowSolver(Solver):
    """Each row's channels have a prior of their own, so the evidence is the predictive density."""

    def __init__(self, prior: Moments, run: Pass) -> None:
        self.prior = prior

    def solve(self, sites: Sites) -> Moments:
        mean, covariance, _ = self.prior
        system = torch.eye(mean.shape[1]).to(mean) + sites.precision @ covariance
        if not ((determinant := torch.linalg.det(system)) > 0).all():
            raise torch.linalg.LinAlgError("A row's posterior is not proper.")
        alpha = torch.linalg.solve(system, sites.shift - times(sites.precision, mean))
        step, narrowed = times(covariance, alpha), torch.linalg.solve(system.mT, covariance)
        kl = (alpha * step).sum() - (sites.precision * narrowed).sum() + determinant.log().sum()
        return Moments(mean + step, (narrowed + narrowed.mT) / 2, float(kl) / 2)

    def surrogate(self) -> Tensor:
        return torch.zeros(())


class Refit(NamedTuple):
    """``covariance`` is that of theta's free entries, and zero for the others."""

    theta: Tensor
    log_density: float
    covariance: Tensor


def refit(likelihood: Likelihood, theta: Tensor, predicted: Moments) -> Refit:
    """The scales, such as the noise, that predict these rows best."""
    is_free = ~feature_columns(likelihood, theta)
    is_free[locations(likelihood.density)] = False
    evidence = Evidence(likelihood, lambda run: RowSolver(predicted, run), is_free=is_free)
    search, kept = Search(theta, tqdm(disable=True)), torch.outer(is_free, is_free)
    if (here := evidence(theta)) is None:
        return Refit(theta, -math.inf, 0.0 * kept)
    here = search.climb(evidence, here, 30)
    covariance = search.measure(evidence, here, is_free.nonzero().flatten().tolist())
    return Refit(search.theta, here.value, covariance * kept)


@dataclass(frozen=True)
class Residuals:
    """Rows' coordinates, what a block would have to be to match their targets, and what it is."""

    z: Tensor
    targets: Tensor
    values: Tensor

    def __getitem__(self, rows: slice | Tensor) -> "Residuals":
        return Residuals(self.z[rows], self.targets[rows], self.values[rows])

    def errors(
        self, local: LocalProcess, known: "Residuals", near: Tensor
    ) -> tuple[Tensor, Tensor]:
        """With the correction from the rows ``near`` among those ``known``, and their variance."""
        others = known[near]
        residuals = others.targets - local.trust * others.values
        mean, variance = local.predict(others.z - self.z[:, None], residuals)
        return self.targets - local.trust * self.values - mean, variance


def fit_local(known: Residuals, held_out: Residuals) -> tuple[LocalProcess, float] | None:
    """The process and a noise variance to go with it, or ``None`` if it gains too little."""
    cut = 2 * len(held_out.z) // 3
    local, judged = _descend(known, held_out[:cut]), held_out[cut:]
    with torch.no_grad():
        errors, variance = judged.errors(
            local, known, Neighbours(known.z, local.metric).of(judged.z)
        )
    before = (judged.targets - judged.values).square().mean()
    is_better = errors.square().mean().sqrt() < (1 - _LEAST_GAIN) * before.sqrt()
    if not (is_better and _loss(errors, variance) < _loss(before.sqrt(), before)):
        return None
    # Predictions are mixtures over draws, which too small a noise would leave gaps between.
    draws = torch.randn(_DRAWS_TO_SCORE, 1).to(errors)

    def score(noise: Tensor) -> float:
        gaps = errors - draws * (variance - noise).clamp_min(0).sqrt()
        return float(((-gaps.square() / noise - noise.log()) / 2).logsumexp(0).mean())

    return local, float(max(variance.quantile(torch.arange(1, 9).to(errors) / 10), key=score))


@torch.enable_grad()
def _descend(known: Residuals, rows: Residuals) -> LocalProcess:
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
