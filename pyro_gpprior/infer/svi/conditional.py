"""Guides whose output weights are the Laplace approximation given the other latents.

A guide with fixed parameters for those weights cannot follow the lengthscale or the hidden layer as
they vary, and ends up ignoring small data. These are exact for a Gaussian likelihood.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.runtime import get_plates
from torch import Tensor, nn

from ..._util.pyro_compat import private_param_store, validation
from ..._util.random import seeded
from ..._util.warnings import PosteriorWarning, warn
from ...io import checkpoint
from ...network.blocks import Values
from ...network.weights import Quadratic
from ...program.arguments import Arguments, Model
from ...program.parameters import ReplayParams
from ...program.summary import Program
from ..laplace.intercepts import Intercepts
from ..laplace.linearised import Linearisation
from ..laplace.mode import Mode, added

_MEMORY = 20
_MOST_GROWTH = 2.0  # Of the precision in one step, beside what it was.
LARGEST_MISFIT = 10.0  # In nats.


class AdaptiveGuide(nn.Module, ABC):
    r""":math:`q(\theta)\, q(w \mid \theta)`, whose second part learns by :meth:`adapt`.

    ``others`` is the guide of :math:`\theta`, if there is any. A call changes nothing: it leaves
    what it has learned in ``pending``, which the training loop averages over ranks and passes back.
    """

    # Whether its mean is the mode of the rows that it is checked on.
    is_at_mode = False

    def __init__(self, program: Program, mode: Mode, others: Model | None, beta: float) -> None:
        super().__init__()
        self.others, self.pending = others, list[Tensor]()
        self._model, self.data, self.weights = program.model, program.data, mode.weights
        self._beta, self._is_centred = beta, False
        self.fitted: Values = {}
        self._centre_on(mode.likelihood)

    @abstractmethod
    def conditional(self, others: Values, batch: Arguments | None) -> Quadratic:
        """The output weights' posterior. ``batch`` is the rows to learn from, during training."""

    @abstractmethod
    def adapt(self, pending: Sequence[Tensor], step: int, steps_past_half: int) -> None: ...

    def state(self) -> checkpoint.Laplace:
        return checkpoint.Laplace(self._likelihood.precision, self._likelihood.shift, [])

    def load(self, state: checkpoint.Laplace) -> None:
        parts = state.precision.to(self._mean), state.shift.to(self._mean)
        self._centre_on(self._likelihood.like(*parts))

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        if get_plates():
            raise ValueError(
                "This guide draws one sample at a time. Use Predictive(parallel=False), or pass "
                "posterior.samples to it instead of the guide."
            )
        others = {} if self.others is None else self.data.call(self.others)
        is_learning = self.training and torch.is_grad_enabled()
        return others | self.emit(
            *self.draw(others, Arguments.of(args, kwargs) if is_learning else None)
        )

    def draw(
        self, others: Values, batch: Arguments | None = None
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The output weights' values and their log density, without their sites."""
        with private_param_store() if self.fitted else nullcontext():
            posterior = self.conditional(others, batch)
        noise = torch.randn_like(posterior.mean) * (not self._is_centred)
        values = self.weights.unflatten(posterior.mean + posterior.deviation(noise))
        log_q = posterior.half_log_det() - (noise @ noise + len(noise) * math.log(math.tau)) / 2
        return values, log_q

    @contextmanager
    def centred(self) -> Iterator[None]:
        """With the weights at their mean, the ELBO's terms are those of Laplace's integral."""
        self._is_centred = True
        try:
            yield
        finally:
            self._is_centred = False

    def hold(self, params: Values) -> None:
        """Keep the model's fitted parameters, which no handler outside the guide can pass in."""
        self.eval()
        self.fitted, self._model = params, ReplayParams(params)(self._model)

    @torch.no_grad()
    def finish(self) -> bool:
        """Stop adapting. Whether the log density is near quadratic over the draws; warns if not."""
        self.eval()
        others = {} if self.others is None else self.data.call(self.others)
        posterior = self.conditional(others, None)
        mean, misfits = posterior.mean, []

        def about(vector: Tensor) -> Linearisation:
            with seeded(0):  # A model that subsamples itself must take the same rows each time.
                return Linearisation(self._model, self.data, self.weights, others, vector)

        with validation(False):
            centre = about(mean)
            here = centre.quadratic()
            for _ in range(9):
                # Opposite steps cancel the slope, and leave the curvature and what it misses.
                step = posterior.deviation(torch.randn_like(mean))
                ends = about(mean + step), about(mean - step)
                drop = centre.log_density - (ends[0].log_density + ends[1].log_density) / 2
                misfits.append((drop - step @ here.times(step) / 2).abs() / self._beta)
        # At a mode, a further Newton step goes nowhere.
        further = posterior.nats(here.tempered(self._beta).mean - mean)
        is_settled = not self.is_at_mode or further < LARGEST_MISFIT
        if not (suits := bool(is_settled and torch.stack(misfits).median() < LARGEST_MISFIT)):
            warn(
                "The Laplace approximation of the output weights suits this model poorly, so the "
                "posterior is unreliable. Use run_nuts.",
                PosteriorWarning,
            )
        return suits

    def _centre_on(self, likelihood: Quadratic) -> None:
        self._likelihood, self._posterior = likelihood, likelihood.tempered(self._beta)
        self._mean = self._posterior.mean

    def emit(self, values: dict[str, Tensor], log_q: Tensor) -> dict[str, Tensor]:
        for name, value in values.items():
            site = self.weights.sites[name]
            share = log_q.to(value.dtype) / (len(values) * math.prod(site["fn"].batch_shape))
            with ExitStack() as stack:
                for frame in site["cond_indep_stack"]:
                    if frame.vectorized:
                        with pyro.poutine.block():  # The other guide may have named it already.
                            plate = pyro.plate(frame.name, frame.size, dim=frame.dim)
                        stack.enter_context(plate)
                share = share.expand(torch.broadcast_shapes(share.shape, site["fn"].batch_shape))
                pyro.sample(name, dist.Delta(value, share, site["fn"].event_dim))
        return values


class ConditionalLaplace(AdaptiveGuide):
    """On all the rows: made anew for each draw, about function values that it learns."""

    is_at_mode = True

    def __init__(self, program: Program, mode: Mode, others: Model | None, beta: float) -> None:
        super().__init__(program, mode, others, beta)
        self._at, self._values_of = mode.function_values, mode.values_of
        self._intercepts = Intercepts(program, mode, beta)

    def conditional(self, others: Values, batch: Arguments | None) -> Quadratic:
        with torch.no_grad():
            offsets = self._values_of(self._intercepts.shift(self._intercepts.unconstrain(others)))
        near, *more = (
            Linearisation(self._model, self.data, self.weights, others, self._mean, at)
            for at in self._points(offsets)
        )
        posterior = near.quadratic(*more).tempered(self._beta)
        if batch is not None:
            mean = posterior.mean  # It is cached, and must keep its gradient.
            with torch.no_grad():
                values = added(near.function_values(mean), offsets, -1)
                self.pending = values + (near.sigma_steps(posterior) if more else [])
        return posterior

    @property
    def learned(self) -> list[Tensor]:
        """All that :meth:`adapt` changes."""
        return self._at

    def _points(self, offsets: Sequence[Tensor]) -> list[list[Tensor]]:
        return [added(self._at, offsets)]

    def adapt(self, pending: Sequence[Tensor], step: int, steps_past_half: int) -> None:
        self._at = [a.lerp(b, 0.2) for a, b in zip(self._at, pending, strict=True)]

    def state(self) -> checkpoint.Laplace:
        return checkpoint.Laplace(self._likelihood.precision, self._likelihood.shift, self._at)

    def load(self, state: checkpoint.Laplace) -> None:
        super().load(state)
        self._at = [a.to(b) for a, b in zip(state.function_values, self._at, strict=True)]


class ConditionalVariational(ConditionalLaplace):
    r"""The likelihood's slope and curvature are averaged over :math:`q`, not taken at its mode.

    That is a natural-gradient step, whose fixed point is the Gaussian with the highest ELBO. The
    average is over two sigma points a row, whose steps follow the function values in the state.
    """

    is_at_mode = False

    def __init__(self, program: Program, mode: Mode, others: Model | None, beta: float) -> None:
        super().__init__(program, mode, others, beta)
        self._at = self._at + list(mode.steps)

    def _points(self, offsets: Sequence[Tensor]) -> list[list[Tensor]]:
        centre, steps = added(self._at[: len(offsets)], offsets), self._at[len(offsets) :]
        return [added(centre, steps, sign) for sign in (1, -1)]


class RunningConditionalLaplace(AdaptiveGuide):
    """On minibatches: a running average of their quadratics."""

    def conditional(self, others: Values, batch: Arguments | None) -> Quadratic:
        if batch is not None:
            own = self._of_batch(others, batch, [self._mean])
            self.pending = [own.precision, own.shift]
        return self._posterior

    def adapt(self, pending: Sequence[Tensor], step: int, steps_past_half: int) -> None:
        # Forget quickly while the other latents move; weigh the second half's batches equally.
        rate, old = 1 / (min(step + 2, _MEMORY) + steps_past_half), self._likelihood
        rate = self._safe_rate(rate, pending[0])
        self._centre_on(
            old.like(old.precision.lerp(pending[0], rate), old.shift.lerp(pending[1], rate))
        )

    def _safe_rate(self, rate: float, precision: Tensor) -> float:
        return rate

    @torch.no_grad()
    def _of_batch(self, others: Values, batch: Arguments, points: Sequence[Tensor]) -> Quadratic:
        fixed = {name: value.detach() for name, value in others.items()}
        near, *more = (Linearisation(self._model, batch, self.weights, fixed, w) for w in points)
        return near.quadratic(*more)


class RunningConditionalVariational(RunningConditionalLaplace):
    """As :class:`ConditionalVariational` on minibatches, from two opposite draws a step.

    The running average is the likelihood's quadratic with the intercepts at their start.
    """

    def __init__(self, program: Program, mode: Mode, others: Model | None, beta: float) -> None:
        super().__init__(program, mode, others, beta)
        self._intercepts = Intercepts(program, mode, beta)

    def conditional(self, others: Values, batch: Arguments | None) -> Quadratic:
        moved, base = self._intercepts.shift(self._intercepts.unconstrain(others)), self._posterior
        posterior = base.like(base.precision, base.shift + base.times(moved))
        if batch is not None:
            mean = posterior.mean.detach()
            step = base.deviation(torch.randn_like(mean))
            own = self._of_batch(others, batch, [mean + step, mean - step])
            self.pending = [own.precision, own.shift - own.times(moved.detach())]
        return posterior

    def _safe_rate(self, rate: float, precision: Tensor) -> float:
        """A row far outside the noise has a vast curvature, which would take long to forget."""
        growth = self._posterior.growth(precision / self._beta)
        return rate / max(1.0, rate * growth / _MOST_GROWTH)
