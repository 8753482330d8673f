r"""Inducing points that are fixed before any inference, for a range of hyperparameters.

A block is :math:`f(x) = k(x, Z) L^{-\top} Q w` with :math:`k(Z, Z) = L L^\top`: the whitened
Nyström approximation (Hensman et al. 2015, "MCMC for variationally sparse Gaussian processes").
The rotation :math:`Q` makes the features nearly orthogonal over the rows, which suits a diagonal
mass matrix or guide. A prediction adds what the points miss, as an ``AnchoredBlock`` does.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import scipy
import torch
from torch import Tensor

from .._util.checks import as_tensor
from .anchors import AnchoredBlock, choose_anchors
from .architecture import Architecture, Setting
from .backend import backend_of
from .bases import RESIDUAL, Basis, Weights
from .blocks import Block, Values
from .chosen import FinitePart
from .chunks import Function
from .wide import WideKernel

NUM_TRIALS = 256
# The trials that the points must serve, from the roughest: down to the hyperpriors' last 2%.
_RANKS = (128, 32, 7, 6, 5, 4)
_MOST_POINTS, _MOST_ENTRIES, _ROWS_RANKED = 1000, 2**26, 64
# As shares of the largest variance, in float64 and in float32.
_JITTER, _SINGLE_JITTER = 1e-10, 4e-5


@dataclass(eq=False)
class InducingBlock:
    """One block of an ``architecture``. ``typical`` has the hyperpriors' medians.

    ``noise`` is the smallest noise variance that its ``points`` serve, over its own variance.
    """

    architecture: Architecture
    index: int
    points: Tensor
    rotation: Tensor
    typical: Setting
    noise: float

    @cached_property
    def shape(self) -> Block:
        """Without its variances, which only scale it."""
        return replace(self.architecture.blocks[self.index], variances=())

    @cached_property
    def anchored(self) -> AnchoredBlock:
        return AnchoredBlock(self.shape, self.points)

    @cached_property
    def prior(self) -> FinitePart:
        return FinitePart(self.architecture, self.shape, self.anchored.prior_width, self.index)

    def function(
        self, setting: Setting, weight: Tensor, residual: Tensor | None, is_single: bool = False
    ) -> Function:
        """At amplitude one, for weights ``(..., points, columns)`` and any of the prior network.

        ``is_single`` gives the function that float32 would.
        """
        xp, kernel = backend_of(weight), WideKernel(self.shape, setting)
        gram = kernel(z := xp.known(self.points, weight), z)
        jitter = _SINGLE_JITTER if is_single or gram.dtype == xp.float32 else _JITTER
        if jitter > self.noise:
            raise ValueError(
                f"Rounding hides noise as small as {self.noise**0.5:.1g} of the sd of "
                f"{self.shape.label}. {xp.more_precision}, or raise relative_noise."
            )
        largest = xp.amax(gram, (-2, -1))[..., None, None]
        # A constant's block has no variance but its bias, and must still factor.
        nugget = (jitter * largest + (largest == 0)) * xp.cast(torch.eye(len(z)), gram)
        root = xp.linalg.cholesky(gram + nugget)
        white = xp.cast(self.rotation, gram) @ xp.cast(weight, gram)

        def prior(x: Tensor) -> Tensor:
            assert residual is not None
            own, size = xp.cast(residual, gram), residual[..., 0].reshape(-1).shape[0]
            return xp.by_chunks(lambda x: [self.prior.features(x, setting) @ own], x, size, 1)[0]

        if residual is not None:
            white = white - xp.solve_triangular(root, prior(z), upper=False)
        coefficients = xp.solve_triangular(root.mT, white, upper=True)

        def function(x: Tensor) -> Tensor:
            value = kernel(x := xp.known(x, gram), z) @ coefficients
            return value if residual is None else value + prior(x)

        return function

    @torch.no_grad()
    def check_covers(self, x: Any) -> None:
        rows = as_tensor(x, "x").double().flatten(0, -2)
        variance = WideKernel(self.shape, self.typical).variance(rows)
        missed = variance - self.anchored.features(rows, self.typical).square().sum(-1)
        if (count := int((missed > self.noise * variance.max()).sum())) > 0:
            raise ValueError(
                f"{count:,} of these rows are too far from the layer's inducing points to be "
                "fitted. Pass them to with_inducing_points too. To predict there, use Predictive."
            )


class InducingBasis(Basis):
    """``trials`` has draws of the hyperparameters that vary and can change the features."""

    def __init__(self, parts: Sequence[InducingBlock], trials: Values) -> None:
        super().__init__(parts[0].architecture, tuple(len(part.points) for part in parts))
        self.parts, self.trials = parts, trials
        self.residual_widths = [part.anchored.prior_width for part in parts]

    def blocks(
        self, x: Tensor, setting: Setting, weights: Weights
    ) -> Iterator[tuple[Tensor, Tensor]]:
        xp = backend_of(x)
        identities = [xp.cast(torch.eye(width), x) for width in self.widths]
        for features in self.functions(setting, {}, identities)(x):
            yield features, xp.cast(torch.ones(1, 1), x)

    def functions(
        self, setting: Setting, weights: Weights, outputs: Sequence[Tensor]
    ) -> Callable[[Tensor], list[Tensor]]:
        xp, residuals = backend_of(outputs[0]), [None] * len(outputs)
        if RESIDUAL in weights:
            residuals = xp.split(weights[RESIDUAL], self.residual_widths, -2)  # type: ignore[assignment]
        pairs = zip(self.parts, outputs, residuals, strict=True)
        shapes = [part.function(setting, own, residual) for part, own, residual in pairs]

        def functions(x: Tensor) -> list[Tensor]:
            for part in () if RESIDUAL in weights or xp.is_trial(x) else self.parts:
                part.check_covers(x)
            pairs = zip(self.architecture.blocks, shapes, strict=True)
            return [block.amplitude(setting.values, x) * xp.cast(f(x), x) for block, f in pairs]

        return functions

    def residual_shape(self, weight: Tensor, output_dim: int | None) -> tuple[int, ...]:
        """Of the prior networks' weights, to go with a draw of the output weights."""
        shape = list(weight.shape)
        shape[-2 if output_dim else -1] = sum(self.residual_widths)
        return tuple(shape)


def check_planned(architecture: Architecture, varied: Collection[str], planned: Values) -> None:
    for name in sorted(architecture.input_scales.intersection(varied) - planned.keys()):
        raise ValueError(
            f"Inducing points are chosen for the range of {name}, so it cannot change unless the "
            "layer has a distribution for it. Give it one, and then call with_inducing_points."
        )


@torch.no_grad()
def choose_points(
    architecture: Architecture, x: Tensor, fixed: Values, draws: Values, relative_noise: float
) -> InducingBasis:
    """For the rows ``x``, and ``NUM_TRIALS`` draws of each hyperparameter that is not ``fixed``."""
    centre = {**fixed, **{name: value.median(0).values for name, value in draws.items()}}
    trials = {name: v for name, v in draws.items() if name in architecture.input_scales}
    typical, (x, counts) = architecture.setting(centre), x.unique(dim=0, return_counts=True)
    variances = [float(WideKernel(b, typical).variance(x).mean()) for b in architecture.blocks]
    noise = relative_noise**2 * min((v for v in variances if v > 0), default=1.0)
    most, parts = max(min(_MOST_POINTS, _MOST_ENTRIES // len(x)), 1), []
    for index, (block, variance) in enumerate(zip(architecture.blocks, variances, strict=True)):
        shape, share, points = replace(block, variances=()), noise / max(variance, noise), None
        some = x[torch.randperm(len(x))[:_ROWS_RANKED]]
        grams = WideKernel(shape, architecture.setting({**centre, **trials}))(some, some)
        # The rougher the function, the less its rows are correlated.
        order = (grams.square().mean((-2, -1)) / grams.amax((-2, -1)) ** 2).reshape(-1).argsort()
        for trial in order[list(_RANKS)] if len(order) > 1 else order:
            own = architecture.setting(centre | {k: v[trial] for k, v in trials.items()})
            # A quarter of the precision still leaves the mean off by only a twenty-fifth of an sd.
            precision = counts / (4 * share * (kernel := WideKernel(shape, own)).variance(x).mean())
            points, excess = choose_anchors(kernel, x, precision, most, points)
            if excess > 1:
                raise ValueError(
                    f"{block.label} needs over {most:,} inducing points on these {len(x):,} rows. "
                    "Fit the Pyro layer with run_svi or run_nuts, which choose a basis from the "
                    "data. Or keep the lengthscale's prior from short values, or raise "
                    "relative_noise."
                )
        assert points is not None
        # In the order of a pivoted Cholesky factor, the weights run from coarse to fine.
        points = points[scipy.linalg.lapack.dpstrf(kernel(points, points), lower=1, tol=0.0)[1] - 1]
        features = AnchoredBlock(shape, points).features(x, typical)
        rotation = torch.linalg.eigh(features.T @ (counts[:, None] * features))[1].flip(1)
        # Its signs are arbitrary, and draws must mean the same on any machine.
        rotation = rotation * rotation.gather(0, rotation.abs().argmax(0, keepdim=True)).sign()
        parts.append(InducingBlock(architecture, index, points, rotation, typical, share))
    return InducingBasis(parts, trials)
