"""A guide whose output weights are the Laplace approximation given the other latents.

A guide with fixed parameters for those weights cannot follow the lengthscale or the hidden layer as
they vary, and ends up ignoring small data. This one is exact for a Gaussian likelihood.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.runtime import get_plates
from torch import Tensor, nn

from ..._util.checks import warn
from ..._util.pyro_compat import validation
from ..._util.random import seeded
from ...program.arguments import Arguments, Model
from ...program.sites import Run
from ..laplace.intercepts import Intercepts
from ..laplace.linearised import Linearisation
from ..laplace.mode import Mode, colour, gaussian

_MEMORY = 20
LARGEST_MISFIT = 10.0  # In nats.


class ConditionalLaplace(nn.Module):
    """``others`` is the guide of every other latent, if there are any.

    With all the rows at each step, the approximation is made anew for each draw of those. With
    minibatches it is a running average over them. A call changes nothing: it leaves what it has
    learned in ``pending``, for the training loop to pass to :meth:`adapt`.
    """

    def __init__(
        self,
        model: Model,
        data: Arguments,
        run: Run,
        mode: Mode,
        others: nn.Module | None,
        beta: float,
        is_batched: bool,
    ) -> None:
        super().__init__()
        self.others = others
        self._problem = model, data, mode.weights
        self._beta, self._is_batched = beta, is_batched
        self._precision, self._shift, self._at = mode.precision, mode.shift, mode.function_values
        self._mean, self._root = gaussian(mode.precision, mode.shift, beta)
        self.pending: list[Tensor] = []
        if not is_batched:
            self._intercepts = Intercepts(model, data, run, mode, beta)
            self._values_of = mode.values_of

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        if get_plates():
            raise ValueError(
                "This guide draws one sample at a time. Use Predictive(parallel=False), or pass "
                "posterior.samples to it instead of the guide."
            )
        model, data, weights = self._problem
        others = {} if self.others is None else data.call(self.others)
        is_learning = self.training and torch.is_grad_enabled()
        if self._is_batched:
            mean, root = self._mean, self._root
            if is_learning:
                with torch.no_grad():
                    fixed = {name: value.detach() for name, value in others.items()}
                    near = Linearisation(model, Arguments.of(args, kwargs), weights, fixed, mean)
                    self.pending = list(near.quadratic())
        else:
            near, offsets = self._near_mode(others)
            mean, root = gaussian(*near.quadratic(), self._beta)
            if is_learning:
                values = near.function_values(mean.detach())
                self.pending = [a - b for a, b in zip(values, offsets, strict=True)]
        noise = torch.randn_like(mean)
        vector = colour(mean, root, noise)
        log_q = root.diagonal().log().sum() - (noise @ noise + len(mean) * math.log(math.tau)) / 2
        return others | self._emit(weights.unflatten(vector), log_q)

    def adapt(self, pending: Sequence[Tensor], step: int, steps_past_half: int) -> None:
        if not self._is_batched:
            self._at = [a.lerp(b, 0.2) for a, b in zip(self._at, pending, strict=True)]
            return
        # Forget quickly while the other latents move; weigh the second half's batches equally.
        rate = 1 / (min(step + 2, _MEMORY) + steps_past_half)
        self._precision = self._precision.lerp(pending[0], rate)
        self._shift = self._shift.lerp(pending[1], rate)
        self._mean, self._root = gaussian(self._precision, self._shift, self._beta)

    def state(self) -> dict[str, Any]:
        at = [] if self._is_batched else self._at
        return {"precision": self._precision, "shift": self._shift, "function_values": at}

    def load(self, state: Mapping[str, Any]) -> None:
        self._precision, self._shift = (state[k].to(self._shift) for k in ("precision", "shift"))
        self._mean, self._root = gaussian(self._precision, self._shift, self._beta)
        if not self._is_batched:
            self._at = [a.to(b) for a, b in zip(state["function_values"], self._at, strict=True)]

    @torch.no_grad()
    def finish(self) -> None:
        """Stop adapting, and warn if the log density is far from quadratic across the draws."""
        self.eval()
        model, data, weights = self._problem
        others = {} if self.others is None else data.call(self.others)
        mean, root = self._mean, self._root
        if not self._is_batched:
            mean, root = gaussian(*self._near_mode(others)[0].quadratic(), self._beta)

        def about(vector: Tensor) -> Linearisation:
            with seeded(0):  # A model that subsamples itself must take the same rows each time.
                return Linearisation(model, data, weights, others, vector)

        with validation(False):
            centre = about(mean)
            precision, shift = centre.quadratic()
            misfits = []
            for _ in range(9):
                # Opposite steps cancel the slope, and leave the curvature and what it misses.
                step = colour(0 * mean, root, torch.randn_like(mean))
                ends = about(mean + step), about(mean - step)
                drop = centre.log_density - (ends[0].log_density + ends[1].log_density) / 2
                misfits.append((drop - step @ precision @ step / 2).abs() / self._beta)
        # At a mode, a further Newton step goes nowhere. One batch's would be mostly noise.
        further = (gaussian(precision, shift, self._beta)[0] - mean) @ root
        is_at_mode = self._is_batched or further @ further / 2 < LARGEST_MISFIT
        if not (is_at_mode and torch.stack(misfits).median() < LARGEST_MISFIT):
            warn(
                "The Laplace approximation of the output weights suits this model poorly, so the "
                "posterior is unreliable. Use run_nuts."
            )

    def _near_mode(self, others: Mapping[str, Tensor]) -> tuple[Linearisation, list[Tensor]]:
        """The model about the function values that fit ``others``, and the intercepts' share."""
        model, data, weights = self._problem
        with torch.no_grad():
            shift = self._intercepts.shift(self._intercepts.unconstrain(others))
            offsets = self._values_of(shift)
        at = [a + b for a, b in zip(self._at, offsets, strict=True)]
        return Linearisation(model, data, weights, others, self._mean, at), offsets

    def _emit(self, values: dict[str, Tensor], log_q: Tensor) -> dict[str, Tensor]:
        for name, value in values.items():
            site = self._problem[2].sites[name]
            share = log_q.to(value.dtype) / (len(values) * math.prod(site["fn"].batch_shape))
            with ExitStack() as stack:
                for frame in site["cond_indep_stack"]:
                    if frame.vectorized:
                        with pyro.poutine.block():  # The other guide may have named it already.
                            plate = pyro.plate(frame.name, frame.size, dim=frame.dim)
                        stack.enter_context(plate)
                share = share.expand(site["fn"].batch_shape)
                pyro.sample(name, dist.Delta(value, share, site["fn"].event_dim))
        return values
