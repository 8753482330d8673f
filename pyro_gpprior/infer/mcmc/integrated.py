"""What the sampler sees of the Gaussian latents. Neither choice changes the posterior.

Under a Gaussian likelihood it sees none of them: they are integrated out, and drawn afterwards.
Otherwise it sees their distance, in sds, from their approximate conditional given the other latents
(Christensen, Roberts and Sköld 2006, "Robust Markov chain Monte Carlo methods for spatial
generalized linear mixed models"). The density is then the model's own. Where they have several
modes, each gives such coordinates, and the sampler jumps between those (Andricioaei, Straub and
Voter 2001, "Smart darting Monte Carlo").
"""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from ..._util.random import seeded
from ...gaussian.evidence import Spectrum, by_covariance
from ...gaussian.missed import blurred, conditioned
from ...gaussian.solver import PseudoLikelihood, eigh
from ...gaussian.weight_space import Factor
from ...gaussian.weights import LogEvidence, TooPrecise
from ...latent import rules
from ...latent.joint import Unsuited, Values
from ...latent.kernels import Kernels
from ...latent.model import LatentModel, Point
from ...latent.terms import Terms
from ...network.anchors import AnchoredBlock
from ...program.summary import Program
from .. import budget
from ..nested.checks import has_rival_peaks
from ..nested.latent_modes import latent_modes
from ..nested.mode import Mode, rough_mode
from ..nested.solvers import Costed
from .transport import Transport

logger = logging.getLogger("pyro_gpprior")

# A masked row has none.
_LEAST_PRECISION = 1e-30
_MOST_SLOWDOWN = 2.0


class Integrated:
    """The Gaussian latents of a model, as one vector."""

    def __init__(self, model: LatentModel) -> None:
        self.model, self.terms, joint = model, Terms(model, {}), model.joint
        self.size, self._parameters = self.terms.size, joint.start[joint.latents.size :]
        rows, columns = math.prod(model.shape), self.terms.blocks.size
        self.is_by_rows = rows < columns and not self.terms.blocks.terms
        by_weights = self.terms.pattern.work(model.shape[0])
        self.work = rows**2 * columns if self.is_by_rows else by_weights
        traced = (value for inputs in model.structure.inputs for value in inputs.values())
        self.is_moving = any(model.is_scaled) or any(value.constant is None for value in traced)
        self._zeros = torch.zeros(self.size, dtype=torch.float64, device=model.structure.device)
        self.sites = [*self.terms.weight_sites(self._zeros), *joint.effects]

    @staticmethod
    def find(program: Program) -> "Collapsed | Whitened | None":
        """``None`` leaves the sampler the model's own coordinates."""
        try:
            with seeded(0):
                return _best(program)
        except TooPrecise:
            raise
        except (Unsuited, ValueError, torch.linalg.LinAlgError) as error:
            logger.info("NUTS samples the Gaussian latents as they are written: %s", error)
            return None

    def point(self, free: Values) -> Point:
        """At the other latents' unconstrained values."""
        theta = torch.cat([self.model.joint.latents.join(free), self._parameters])
        return self.model.at(theta[None])

    def given(self, weights: Tensor | None = None) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """The layers' weights by site, and the effects' white noise. By default they are zero."""
        weights = self._zeros if weights is None else weights
        return self.terms.weight_sites(weights), self.terms.white(weights)

    def conditional(
        self, pseudo: PseudoLikelihood, point: Point, white: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The weights that are ``white`` sds from their mean, and the log Jacobian of that map."""
        solver, white = self.terms.solver(point), white.to(point.offset)
        pseudo = blurred(pseudo, solver.missed)
        if not self.is_by_rows:
            gram, shift = solver.statistics(pseudo)
            factor = Factor(self.terms.blocks, gram)
            return factor.solve(shift, white[None, :, None])[0, :, 0], -factor.half_log_det[0]
        # With L L' = I + A A', the covariance has the root I - A' L^-T (L + I)^-1 A.
        design, (values, vectors) = solver.design.dense()[0], eigh(pseudo.precision[0])
        roots = values.clamp_min(_LEAST_PRECISION).sqrt()[..., None] * vectors.mT
        scaled = (roots[..., None] * design.view(len(roots), 1, -1, self.size)).sum(2).flatten(0, 1)
        shift = pseudo.gradient(point.offset).flatten() @ design
        identity = torch.eye(len(scaled)).to(scaled)
        root = torch.linalg.cholesky(scaled @ scaled.T + identity)
        pairs = (root, shift), (root + identity, white)
        half = sum(solve_triangular(a, scaled @ b[:, None], upper=False) for a, b in pairs)
        step = solve_triangular(root.T, half, upper=True)[:, 0] @ scaled
        return shift + white - step, -root.diagonal().log().sum()


class Collapsed(Integrated):
    """Under a Gaussian likelihood."""

    @torch.no_grad()
    def __init__(self, model: LatentModel) -> None:
        super().__init__(model)
        start = model.joint.start
        point = model.at(torch.cat([start[None], start + 0.3 * torch.randn(2, len(start))]))
        precision, shift = (one.flatten(1) for one in rules.conjugate(model, point)[0])
        self._is_plain = model.shape[1] == 1 and bool(
            ((precision > 0) | ((precision == 0) & (shift == 0))).all()
        )
        layers, point = model.joint.layers.items(), model.at(start[None])
        anchored = [name for name, layer in layers if _is_anchored(layer.network.basis)]
        # Features take two factors, and several solves and products. A kernel takes one.
        cells = Costed.in_function_space(model, point, model.shape[0], anchored)
        self._kernels = self._spectrum = None
        self._missed = 0.0
        cells = cells if self._is_plain else None
        if anchored and cells and cells.work < 2 * Costed.in_weight_space(self.terms).work:
            rows = torch.arange(model.shape[0], device=point.offset.device)
            self._kernels = Kernels(model, anchored, [rows])
            self.work = min(self.work, cells.work)
        self._roots = precision[0].clamp_min(0).sqrt()
        shares = precision / precision.sum(1, True)
        is_even = self._is_plain and shares.allclose(shares[:1], 1e-8, 0) and not self.is_moving
        if is_even and self.work <= budget.COLLAPSE and not self.terms.blocks.terms:
            self._spectrum = self._fixed_spectrum(point)

    @property
    def is_worthwhile(self) -> bool:
        """A fixed whitening serves almost as well while the design stays the same."""
        most = budget.COLLAPSE if self.is_moving else budget.CONVENIENCE
        return bool(self._spectrum) or self.work <= most

    def log_likelihood(self, point: Point) -> Tensor:
        pseudo, at_zero = rules.conjugate(self.model, point)
        if not self._is_plain or (self.terms.blocks.terms and not self._kernels):
            found = conditioned(self.terms.solver(point), pseudo)
            at_mean = ((pseudo.shift + pseudo.gradient(found.mean)) * found.mean).sum() / 2
            return (point.log_rest + at_zero.sum() + at_mean - found.complexity)[0]
        precision = pseudo.precision.flatten().clamp_min(_LEAST_PRECISION)
        shift = pseudo.shift.flatten()
        residual = shift / precision - point.offset.flatten()
        rest = point.log_rest[0] + (at_zero + shift.square() / precision / 2).sum()
        if self._spectrum:
            noise = (self._roots.square().sum() / precision.sum()).sqrt()
            widened = (noise.square() + self._missed).sqrt()
            evidence = self._spectrum.log_evidence(widened, self._roots * residual)
            return rest + evidence + len(residual) * (noise.log() + math.log(math.tau) / 2)
        noise = precision.rsqrt()
        if self._kernels:
            evidence = by_covariance(self._kernels.covariances(point)[0][0], noise, residual)
        else:
            missed = (design := self.terms.design(point)).missed
            widened = noise if missed is None else (noise.square() + missed.flatten()).sqrt()
            evidence = LogEvidence.apply(design.dense()[0], widened, residual)
        return rest + evidence + (noise.log() + math.log(math.tau) / 2).sum()

    def weights(self, free: Values, white: Any, mode: Any) -> tuple[Tensor, Tensor]:
        """A draw of them."""
        pseudo = rules.conjugate(self.model, point := self.point(free))[0]
        return self.conditional(pseudo, point, torch.randn_like(self._zeros))

    def _fixed_spectrum(self, point: Point) -> Spectrum:
        if self._kernels:
            covariance = self._kernels.covariances(point)[0][0]
            return Spectrum.of_covariance(self._roots[:, None] * covariance * self._roots)
        if (design := self.terms.design(point)).missed is not None:  # A spectrum needs it even.
            self._missed = float((self._roots.square() * design.missed.flatten()).mean())
        return Spectrum.of_features(self._roots[:, None] * design.dense()[0])


class Chart(NamedTuple):
    """The coordinates about one mode. With their ``signs``, mirror images share their noise."""

    weights: Callable[[Point, Tensor], tuple[Tensor, Tensor]]
    signs: Tensor


class Whitened(Integrated):
    """By the pseudo-likelihood at the other latents' mode, for each mode of their own.

    No one whitening serves every lengthscale or scale. A :class:`Transport` follows them cheaply.
    Where it does so poorly and the problem is small, each step conditions anew. ``sds`` has the
    other latents' own at the first mode, up to one.
    """

    def __init__(self, model: LatentModel) -> None:
        super().__init__(model)
        modes = [rough_mode(model, moves_parameters=False)]
        if first := not model.is_log_concave and modes[0].in_weights(
            self.terms, with_gradient=True
        ):
            modes = latent_modes(first, has_rival_peaks(first.objective.marginal, first.here))
        self.charts = [Chart(self._map(one), self._signs(one, modes[0])) for one in modes]
        search, sds = modes[0].search, torch.ones_like(modes[0].theta)
        sds[list(search.axes)] = search.posterior_covariance(modes[0].here).diagonal().sqrt()
        self.sds = model.joint.latents.split(sds.clamp_max(1)[: model.joint.latents.size])

    def weights(self, free: Values, white: Any, mode: Any) -> tuple[Tensor, Tensor]:
        """With the log Jacobian. Among several modes, ``mode`` has a one for that to take."""
        point = self.point(free)
        if mode is None:
            return self.charts[0].weights(point, white)
        found = (chart.weights(point, chart.signs * white) for chart in self.charts)
        weights, log_jacobians = map(torch.stack, zip(*found, strict=True))
        return mode.to(weights) @ weights, mode.to(weights) @ log_jacobians

    def _map(self, mode: Mode) -> Callable[[Point, Tensor], tuple[Tensor, Tensor]]:
        near, is_small = mode.here.conditional, self.is_moving and self.work <= budget.WHITENING
        pseudo = near.pseudo.log_concave(near.mean)
        # The second is worth a try while it costs well under what conditioning anew does.
        sizes = 0, min(self.work / 4, budget.WHITENING) ** (1 / 3)
        for most in () if is_small and self.is_by_rows else sizes:
            if (transport := Transport(mode, self.terms, pseudo, most)).slowdown <= _MOST_SLOWDOWN:
                return transport
        return partial(self.conditional, pseudo) if is_small else transport

    def _signs(self, mode: Mode, first: Mode) -> Tensor:
        """Minus one for each level of a term that points away from the ``first`` mode's."""
        if mode is first:
            return torch.ones(self.size, dtype=torch.float64)
        products = mode.here.conditional.weights[0] * first.here.conditional.weights[0]  # type: ignore[attr-defined]
        levels = (self.terms.own(products, k).view(shape) for k, shape in self.terms.shapes.items())
        sums = torch.cat([one.sum(1).repeat_interleave(one.shape[1]) for one in levels])
        return torch.ones_like(sums).copysign(sums).cpu()


def _best(program: Program) -> Collapsed | Whitened | None:
    summary = program.summary
    model = LatentModel.find(program)
    if not model.reads:
        return None
    is_proved = model.is_conjugate and model.joint.latents.size and not model.structure.guards
    if is_proved and ((collapsed := Collapsed(model)).is_worthwhile or summary.has_marginal):
        return collapsed
    frozen = [name for name in summary.evaluated if summary.layers[name].is_frozen]
    if not set(frozen) >= model.joint.layers.keys():
        model = LatentModel.find(program, layers=frozen)
    # Among a layer's weights, the search would find no mode for the effects.
    is_alone = model.joint.layers or not summary.layers
    if not (model.reads and is_alone) or Integrated(model).work > budget.SOLVE_ON_MANY_ROWS:
        return None
    return Whitened(model)


def _is_anchored(basis: object) -> bool:
    return all(isinstance(part, AnchoredBlock) for part in getattr(basis, "parts", [None]))
