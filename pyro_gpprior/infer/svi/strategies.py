"""One class for each guide that ``run_svi`` can fit."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeGuard

from pyro import poutine
from pyro.infer.autoguide import AutoDiagonalNormal, AutoMultivariateNormal
from pyro.infer.autoguide.initialization import init_to_value
from torch import Tensor

from ..._util.random import seeded
from ..._util.warnings import PosteriorWarning, warn
from ...program.summary import Program
from ..laplace.mode import Mode, find_mode
from . import conditional, realnvp
from .beneath import mode_for, recipe_for
from .realnvp import NARROW_START, WIDE_START

# With fewer observations for each weight, a guide over sampled hidden weights ignores the data.
ROWS_PER_WEIGHT = 20
_MOST_FOR_FULL_RANK = 64


@dataclass(frozen=True)
class Strategy(ABC):
    r"""A family :math:`q(z)`, and how to maximise :math:`E_q[\log p(y, z) - \log q(z)]` over it.

    ``warnings`` are given if it is used, and ``caveats`` by the posterior's summary. A checkpoint
    knows it by ``key``, which therefore never changes; ``description`` is for people.
    """

    key: ClassVar[str]
    description: ClassVar[str]

    num_steps: int
    learning_rate: float
    warnings: Sequence[str] = ()
    caveats: Sequence[str] = ()

    @abstractmethod
    def build(self, program: Program) -> Any:
        """The guide, or ``None`` if the model proves unsuited to it."""

    def slow_parameters(self) -> dict[Tensor, float]:
        """Those that need a far lower learning rate, with their shares of it."""
        return {}


class MaximumLikelihood(Strategy):
    """No latents, and so no guide."""

    key, description = "maximum_likelihood", "maximum likelihood"

    def build(self, program: Program) -> Any:
        return _no_latents


class FullRank(Strategy):
    r""":math:`q = N(\mu, L L^\top)` over the unconstrained latents."""

    key, description = "full_rank", "a full-rank Gaussian"

    def build(self, program: Program) -> Any:
        return self.guide(program, (), program.summary.num_latents)

    @classmethod
    def guide(cls, program: Program, hidden: Collection[str], size: int) -> Any:
        """For the ``size`` latent values that are not among the ``hidden`` sites."""
        model = poutine.block(program.model, hide=list(hidden)) if hidden else program.model
        start = init_to_value(values={k: site["value"] for k, site in program.run.latents.items()})
        if cls is FullRank:
            return AutoMultivariateNormal(model, start, 0.05)
        is_narrow = program.summary.num_observations >= ROWS_PER_WEIGHT * size
        return AutoDiagonalNormal(model, start, NARROW_START if is_narrow else WIDE_START)


class MeanField(FullRank):
    r""":math:`q = N(\mu, \mathrm{diag}(\sigma^2))` over the unconstrained latents."""

    key, description = "mean_field", "a mean-field Gaussian"


@dataclass(frozen=True, kw_only=True)
class Laplace(Strategy):
    r""":math:`q(\theta)\, q(w \mid \theta)`: a Gaussian, and under it the Laplace approximation.

    :math:`w` is the output weights of ``layers``, and :math:`\theta` every other latent.
    """

    key, description = "laplace", "Laplace for the output weights given the other latents"
    beneath: ClassVar[Any] = conditional.ConditionalLaplace

    layers: Sequence[str]
    beta: float

    def build(self, program: Program) -> Any:
        if not self.accepts(mode := self.mode(program)):
            return None
        size = program.summary.num_latents - mode.weights.size
        others = gaussian_for(size).guide(program, mode.weights.sites, size) if size else None
        return self.beneath(program, mode, others, self.beta)

    def accepts(self, mode: Mode | None) -> TypeGuard[Mode]:
        if mode is None or not mode.overshoot < conditional.LARGEST_MISFIT:
            return False
        if mode.feeding:
            warn(
                f"The result of {listed(mode.feeding)} feeds another layer. SVI tends to be "
                "overconfident about such a layer; check the fit with run_nuts.",
                PosteriorWarning,
            )
        return True

    def mode(self, program: Program) -> Mode | None:
        return find_mode(program, self.layers, self.beta)


class RunningLaplace(Laplace):
    """As :class:`Laplace`, with the likelihood's quadratic averaged over minibatches."""

    key, description = "running_laplace", f"Running {Laplace.description}"
    beneath = conditional.RunningConditionalLaplace


class Variational(Laplace):
    """As :class:`Laplace`, with the ELBO's best Gaussian, for a mode that is far from the mass."""

    key = "variational"
    description = "natural gradients for the output weights given the other latents"
    beneath: ClassVar[Any] = conditional.ConditionalVariational

    def mode(self, program: Program) -> Mode | None:
        with seeded(0):  # A resume skips this trial, and must find the same random state after it.
            return find_mode(program, self.layers, self.beta, smoothed=True)


class RunningVariational(Variational):
    """As :class:`Variational`, averaged over minibatches."""

    key, description = "running_variational", f"running {Variational.description}"
    beneath = conditional.RunningConditionalVariational


@dataclass(frozen=True, kw_only=True)
class FlowOverLaplace(Laplace):
    r"""As :class:`Laplace`, with the user's flow as :math:`q(\theta)`."""

    key, description = "flow_over_laplace", f"AutoRealNVP, and {Laplace.description}"

    guide: Any

    def build(self, program: Program) -> Any:
        smoothed = self.beneath is conditional.ConditionalVariational
        recipe = recipe_for(program, self.layers, self.beta, smoothed)
        if recipe is None or not self.accepts(mode := mode_for(program, recipe)):
            return None
        realnvp.rest_on(self.guide, guide := self.beneath(program, mode, None, self.beta), recipe)
        return guide

    def slow_parameters(self) -> dict[Tensor, float]:
        return realnvp.slow_rates([self.guide])


class FlowOverVariational(FlowOverLaplace):
    """As :class:`Variational`, with the user's flow."""

    key, description = "flow_over_variational", f"AutoRealNVP, and {Variational.description}"
    beneath: ClassVar[Any] = conditional.ConditionalVariational


@dataclass(frozen=True, kw_only=True)
class UsersGuide(Strategy):
    """How any flow in ``guide`` starts, and whether its couplings learn slowly."""

    guide: Any
    is_narrow: bool
    is_slow: bool

    @property
    def key(self) -> str:  # type: ignore[override]
        return getattr(self.guide, "__name__", type(self.guide).__name__)

    description = key

    def build(self, program: Program) -> Any:
        for flow in realnvp.flows_in(self.guide):
            realnvp.stand_alone(flow)
            if self.is_narrow:
                realnvp.start_narrow(flow)
        return self.guide

    def slow_parameters(self) -> dict[Tensor, float]:
        return realnvp.slow_rates(realnvp.flows_in(self.guide) if self.is_slow else [])


def gaussian_for(size: int) -> type[FullRank]:
    return FullRank if size <= _MOST_FOR_FULL_RANK else MeanField


def listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names))


def _no_latents(*args: Any, **kwargs: Any) -> dict[str, Any]:
    return {}
