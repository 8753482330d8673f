"""The hyperparameters' posterior as a weighted sample, and as a design of few equal points.

The sample is by adaptive multiple importance sampling (Cornuet, Marin, Mira and Robert 2012), from
Student's t at each mode. A wide, low shoulder is out of their reach, so defensive components each
spread one axis as its prior does. The design matches the sample's moments, by herding (Welling
2009), as the central composite design of INLA matches a Gaussian's.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import scipy
import torch
from torch import Tensor

from ..._util.random import fresh_seed, sobol_normal, sobol_uniform

# Of the sample's effective size: with less, the weights are tempered.
FEWEST_EFFECTIVE = 40
_CANDIDATES, _SWEEPS = 1024, 2
_MOST_FOR_CROSS_MOMENTS = 10
# The variance of a standardised square that asks for no larger sample. A Gaussian has two.
_MILD_TAIL, _MOST_PENALTY = 3, 2.5
# A defensive component's first points, and by how much its prior must be wider than the mode.
_PROBES, _WIDER = 16, 2
# In sds: differences over this stride are a Gaussian's averages.
AVERAGING = 1.4


class Proposal(NamedTuple):
    """A Gaussian's mean, and the root of its covariance."""

    mean: Tensor
    root: Tensor

    @property
    def freedom(self) -> float:
        """Of the t that stands for it. Heavy tails waste more draws in more dimensions."""
        return 4 + len(self.mean) / 2

    def gaussian(self, count: int) -> Tensor:
        """Opposite pairs."""
        half = sobol_normal(-(-count // 2), len(self.mean), fresh_seed())
        return self.mean + torch.stack([half, -half], 1).flatten(0, 1)[:count] @ self.root.T

    def star(self, stride: float) -> Tensor:
        """The mean, and a step of so many sds each way along each axis."""
        return self.mean + stride * torch.cat([0 * self.root.T[:1], self.root.T, -self.root.T])

    def sample(self, count: int) -> Tensor:
        uniform, shape = sobol_uniform(count, len(self.mean) + 1, fresh_seed()), self.freedom / 2
        mixing = torch.from_numpy(scipy.special.gammaincinv(shape, uniform[:, -1:].numpy())) / shape
        return self.mean + torch.special.ndtri(uniform[:, :-1]) * mixing.rsqrt() @ self.root.T

    def log_density(self, points: Tensor) -> Tensor:
        white = torch.linalg.solve_triangular(self.root, (points - self.mean).T, upper=False)
        tail = (white.square().sum(0) / self.freedom).log1p() * (self.freedom + len(self.mean)) / 2
        size, half = len(self.mean), self.freedom / 2
        constant = math.lgamma(half + size / 2) - math.lgamma(half) - size / 2 * math.log(half)
        return constant - tail - self.log_volume

    @property
    def log_volume(self) -> float:
        """The Gaussian's mass over its height."""
        return float(self.root.diagonal().log().sum()) + len(self.mean) / 2 * math.log(2 * math.pi)

    def adapted(self, sample: "Sample") -> "Proposal":
        """Toward the sample's moments, as far as its size allows."""
        points, size = sample.points, len(self.mean)
        weights = sample.weights(min(3 * size + 8, len(points) / 4))
        share, mean = 1 / (1 + size / _effective_size(weights)), weights @ points
        spread = (points - mean).T * weights @ (points - mean)
        # A few points know the variances better than the correlations.
        before = self.root @ self.root.T
        scales = (spread.diagonal() / before.diagonal()).sqrt().clamp_min(0.3)
        covariance = share * spread + (1 - share) * scales[:, None] * before * scales
        return Proposal(mean, torch.linalg.cholesky(covariance))


class Quadratic(NamedTuple):
    """A log density's slope and downward curvature in a Gaussian's sds, over some ``stride``."""

    slope: Tensor
    bend: Tensor
    stride: float = 0.1

    @classmethod
    def standard(cls, gaussian: Proposal) -> "Quadratic":
        """That Gaussian's own."""
        return cls(0 * gaussian.mean, torch.eye(len(gaussian.mean)).to(gaussian.mean))

    @classmethod
    def of(cls, slopes: Tensor, stride: float) -> "Quadratic":
        """From the slopes on a star. A short stride gives those of its centre."""
        centre, ahead, behind = slopes.split([1, *[slopes.shape[1]] * 2])
        slope = centre[0] + (ahead + behind - 2 * centre).sum(0) / (2 * AVERAGING**2)
        bend = ((behind - ahead) / (2 * stride)).nan_to_num(0, 0, 0)
        return cls(slope.nan_to_num(0, 0, 0), (bend + bend.T) / 2, stride)

    @property
    def is_near(self) -> bool:
        """Whether it is within an sd of the Gaussian, and nowhere much wider."""
        return bool(self.slope.norm() < 1 and torch.linalg.eigvalsh(self.bend)[0] > 0.5)

    def newton(self, gaussian: Proposal) -> Proposal:
        """A bounded step toward its own Gaussian."""
        sizes, axes = torch.linalg.eigh(self.bend)
        root = gaussian.root @ (white := axes / sizes.clamp(0.25, 4).sqrt())
        mean = gaussian.mean + root @ (self.slope @ white).clamp(-2, 2)
        return Proposal(mean, torch.linalg.cholesky(root @ root.T))


class Defence(NamedTuple):
    """``priors`` has a centre and a spread by axis. Each component starts with ``probes`` points.

    Such a point is evaluated only if it ``has_hope``, and counts only if it is at most ``rise``
    nats above the best of the modes' own.
    """

    priors: dict[int, tuple[Tensor, Tensor]]
    probes: int = 0
    rise: float = math.inf
    has_hope: Callable[[Tensor], Tensor] | None = None

    @classmethod
    def of(cls, mode: Proposal, draws: Tensor, most: int) -> "Defence | None":
        """From ``draws`` of the prior, if a small share of the ``most`` points is enough."""
        centre, spread = centre_and_spread(draws)
        axes = (spread > _WIDER * mode.root.norm(dim=1)).nonzero().flatten().tolist()
        probes = min(_PROBES, most // _PROBES // len(axes)) if axes else 0
        return cls({k: (centre[k], spread[k]) for k in axes}, probes) if probes else None

    def about(self, mode: Proposal) -> Iterator[Proposal]:
        for axis, (centre, spread) in self.priors.items():
            mean, covariance = mode.mean.clone(), mode.root @ mode.root.T
            covariance[axis] = covariance[:, axis] = 0
            mean[axis], covariance[axis, axis] = centre, spread**2
            yield Proposal(mean, torch.linalg.cholesky(covariance))


class Sample(NamedTuple):
    """``log_ratios`` are of the posterior to what drew the ``points``, and sum to its mass."""

    points: Tensor
    log_ratios: Tensor

    @classmethod
    def of_gaussian(cls, proposal: Proposal, log_mass: float = 0.0) -> "Sample":
        points = proposal.gaussian(_CANDIDATES)
        return cls(points, points.new_full((len(points),), log_mass - math.log(len(points))))

    @property
    def effective_size(self) -> float:
        return _effective_size(self.log_ratios.softmax(0))

    def penalty(self, values: Tensor) -> float:
        """By how much a long tail makes an sd of the ``values`` less known than its mean."""
        weights = self.log_ratios.softmax(0)
        values, weights = (one[weights > 1e-30] for one in (values, weights))  # Some overflow.
        errors = weights.square() @ (_standardised(values, weights).square() - 1).square()
        return float((errors.max() / weights.square().sum() / _MILD_TAIL).clamp(1, _MOST_PENALTY))

    def weights(self, least: float = FEWEST_EFFECTIVE) -> Tensor:
        """To the highest power that leaves the sample an effective size of ``least``."""
        for power in 0.8 ** torch.arange(200.0):
            if _effective_size(weights := (power * self.log_ratios).softmax(0)) >= least:
                break
        return weights


def importance_sample(
    log_density: Callable[[Tensor], Tensor],
    modes: Sequence[Proposal],
    wanted: float,
    most: int,
    longest: int,
    constrained: Callable[[Tensor], Tensor],
    defence: Defence | None = None,
) -> Sample:
    """Until its effective size is ``wanted``, or it has ``most`` points.

    It goes on to the ``longest`` sample while under a third of that size. A long tail of the
    ``constrained`` values asks for more.
    """
    count = min(2 ** math.ceil(math.log2(max(64 * len(modes), wanted / 2))), most)
    defence, own = defence or Defence({}), len(modes)
    proposals = latest = [*modes, *defence.about(modes[0])]
    counts = first = [-(-count // own)] * own + [defence.probes] * len(defence.priors)

    def drawn(sources: list[Proposal], sizes: list[int]) -> tuple[Tensor, Tensor]:
        """The far points have their own batch, since a batch takes as long as its slowest."""
        new = torch.cat([one.sample(n) for one, n in zip(sources, sizes, strict=True) if n])
        near = log_density(new[: sum(sizes[:own])])
        far = near.new_full((len(others := new[len(near) :]),), -math.inf)
        is_tried = defence.has_hope(others) if defence.has_hope and len(far) else far < 0
        if is_tried.any():
            far[is_tried] = log_density(others[is_tried])
        return new, torch.cat([near, far.where(far <= near.max() + defence.rise, -math.inf)])

    points, values = drawn(latest, first)
    while True:
        mixture = [
            one.log_density(points) + math.log(n) for one, n in zip(proposals, counts, strict=True)
        ]
        sample = Sample(points, values - torch.stack(mixture).logsumexp(0))
        effective = sample.effective_size if values.isfinite().any() else 0
        # Where the weights are nearly equal, Sobol's points do far better than their number says.
        is_ample = effective > min(wanted / 3, max(len(points) / 2, FEWEST_EFFECTIVE))
        left = (most if is_ample else longest) - len(points)
        effective = effective and effective / sample.penalty(constrained(points))
        if effective >= wanted or left < count // 4 or not effective:
            return sample
        lacking = (wanted / effective - 1) * len(points)
        more = min(max(count // 4, int(min(lacking, len(points) / 2))), left)
        densities = torch.stack([one.log_density(points) for one in latest])
        masses = points.new_tensor(first)
        for _ in range(3):  # Steps of EM, so that a component which others cover draws no more.
            owned = sample.log_ratios + (densities + masses.log()[:, None]).log_softmax(0)
            masses = owned.logsumexp(1).softmax(0).clamp_min(1e-30)
        latest = [latest[k].adapted(Sample(points, owned[k])) for k in range(own)]
        latest += defence.about(latest[0])
        added = [max(round(more * float(m)), int(k < own)) for k, m in enumerate(masses)]
        new, found = drawn(latest, added)
        proposals, counts = [*proposals, *compress(latest, added)], [*counts, *filter(None, added)]
        points, values = torch.cat([points, new]), torch.cat([values, found])


def design(sample: Sample, count: int, constrained: Callable[[Tensor], Tensor]) -> Tensor:
    """``count`` points with the sample's first two moments, as they are and ``constrained``."""
    points, weights = sample.points, sample.weights()
    marks = (torch.arange(max(_CANDIDATES, 4 * count)) + 0.5).double()
    rows = torch.searchsorted(weights.cumsum(0), marks / len(marks)).clamp_max(len(points) - 1)
    rows, repeats = rows.unique(return_counts=True)
    points, weights = points[rows], repeats / repeats.sum().double()
    plain, own = (_standardised(one, weights) for one in (points, constrained(points)))
    features = [plain, own, plain.square() / 2, own.square() / 2]
    if points.shape[1] <= _MOST_FOR_CROSS_MOMENTS:
        features.append(plain[:, torch.combinations(torch.arange(points.shape[1]))].prod(2) / 3)
    joined = torch.cat(features, 1)
    joined, step = joined - weights @ joined, len(marks) / count
    # Herding alone would repeat a few points, so each has a stratum of its own to choose from.
    members = torch.repeat_interleave(repeats)
    strata = [members[round(i * step) : round((i + 1) * step)].unique() for i in range(count)]
    chosen = [int(one[len(one) // 2]) for one in strata]
    excess = joined[chosen].sum(0)
    for index in [*range(count)] * _SWEEPS:
        trials = excess - joined[chosen[index]] + joined[strata[index]]
        best = int(trials.square().sum(1).argmin())
        chosen[index], excess = int(strata[index][best]), trials[best]
    found = points[chosen]
    if count < 3 * points.shape[1]:  # Too few to choose well, so each axis is bent to fit.
        mean, equal = weights @ points, weights.new_full((count,), 1 / count)
        found = _standardised(found, equal)
        for _ in range(_SWEEPS + 1):  # By Cornish and Fisher's term for the skewness.
            lacking = (weights @ plain**3 - equal @ found**3).clamp(-1, 1)
            found = _standardised(found + lacking / 6 * found.square(), equal)
        found = mean + found * (weights @ (points - mean).square()).sqrt()
    return found


def centre_and_spread(draws: Tensor) -> tuple[Tensor, Tensor]:
    """By quantiles, since a prior may have no moments."""
    low, centre, high = draws.quantile(draws.new_tensor([0.16, 0.5, 0.84]), 0)
    return centre, (high - low) / 2


def _standardised(values: Tensor, weights: Tensor) -> Tensor:
    centred = values - weights @ values
    return (centred / (weights @ centred.square()).sqrt()).nan_to_num(0, 0, 0)


def _effective_size(weights: Tensor) -> float:
    return float(1 / weights.square().sum())
