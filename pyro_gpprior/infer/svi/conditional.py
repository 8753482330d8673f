"""A guide whose output weights are the Laplace approximation given the other latents.

A guide with fixed parameters for those weights cannot follow the lengthscale or the hidden layer as
they vary, and ends up ignoring small data. This one is exact for a Gaussian likelihood.
"""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from pyro.poutine.runtime import get_plates
from torch import Tensor, nn

from ..._checks import warn
from ..arguments import Arguments, Model
from ..laplace import Mode, colour, gaussian
from ..linearised import Linearisation

_MEMORY = 20
_LARGEST_MISFIT = 10.0  # In nats.


class ConditionalLaplace(nn.Module):
    """``others`` is the guide of every other latent, if there are any.

    With all the rows at each step, the approximation is made anew for each draw of those. With
    minibatches (``num_batches`` is then the length of the fit) it is a running average over them.
    """

    def __init__(
        self,
        model: Model,
        data: Arguments,
        mode: Mode,
        others: nn.Module | None,
        beta: float,
        num_batches: int | None,
    ) -> None:
        super().__init__()
        self.others = others
        self._problem = model, data, mode.weights
        self._beta, self._num_batches, self._step = beta, num_batches, 0
        self._precision, self._shift, self._at = mode.precision, mode.shift, mode.function_values
        self._mean, self._root = gaussian(mode.precision, mode.shift, beta)

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        if get_plates():
            raise ValueError(
                "This guide draws one sample at a time. Use Predictive(parallel=False), or pass "
                "posterior.samples to it instead of the guide."
            )
        model, data, weights = self._problem
        others = {} if self.others is None else data.call(self.others)
        if self._num_batches is None:
            near = Linearisation(model, data, weights, others, self._mean, self._at)
            mean, root = gaussian(*near.quadratic(), self._beta)
            if self.training:
                targets = near.function_values(mean.detach())
                self._at = [a.lerp(b, 0.2) for a, b in zip(self._at, targets, strict=True)]
        else:
            mean, root = self._mean, self._root
            if self.training:
                self._average_in(Arguments.of(args, kwargs), others)
        noise = torch.randn_like(mean)
        vector = colour(mean, root, noise)
        log_q = root.diagonal().log().sum() - (noise @ noise + len(mean) * math.log(math.tau)) / 2
        return others | self._emit(weights.unflatten(vector), log_q)

    @torch.no_grad()
    def finish(self) -> None:
        """Stop adapting, and warn if the log density is far from quadratic across the draws."""
        self.eval()
        model, data, weights = self._problem
        others = {} if self.others is None else data.call(self.others)
        mean, root = self._mean, self._root
        if self._num_batches is None:
            near = Linearisation(model, data, weights, others, mean, self._at)
            mean, root = gaussian(*near.quadratic(), self._beta)
        with pyro.validation_enabled(False):
            centre = Linearisation(model, data, weights, others, mean)
            precision, _ = centre.quadratic()
            misfits = []
            for _ in range(9):
                # Opposite steps cancel the slope, and leave the curvature and what it misses.
                step = colour(0 * mean, root, torch.randn_like(mean))
                ends = [
                    Linearisation(model, data, weights, others, mean + s) for s in (step, -step)
                ]
                drop = centre.log_density - (ends[0].log_density + ends[1].log_density) / 2
                misfits.append((drop - step @ precision @ step / 2).abs() / self._beta)
        if not torch.stack(misfits).median() < _LARGEST_MISFIT:
            warn(
                "The Laplace approximation of the output weights suits this model poorly, so the "
                "posterior's spread is unreliable. Use run_nuts."
            )

    def _emit(self, values: dict[str, Tensor], log_q: Tensor) -> dict[str, Tensor]:
        for name, value in values.items():
            site = self._problem[2].sites[name]
            share = log_q.to(value.dtype) / (len(values) * site["fn"].batch_shape.numel())
            with ExitStack() as stack:
                for frame in site["cond_indep_stack"]:
                    if frame.vectorized:
                        with pyro.poutine.block():  # The other guide may have named it already.
                            plate = pyro.plate(frame.name, frame.size, dim=frame.dim)
                        stack.enter_context(plate)
                share = share.expand(site["fn"].batch_shape)
                pyro.sample(name, dist.Delta(value, share, site["fn"].event_dim))
        return values

    @torch.no_grad()
    def _average_in(self, batch: Arguments, others: Mapping[str, Tensor]) -> None:
        model, _, weights = self._problem
        fixed = {name: value.detach() for name, value in others.items()}
        precision, shift = Linearisation(model, batch, weights, fixed, self._mean).quadratic()
        self._step += 1
        # Forget quickly while the other latents move; weigh the second half's batches equally.
        settled_for = max(0, self._step - (self._num_batches or 0) // 2)
        rate = 1 / (min(self._step + 1, _MEMORY) + settled_for)
        self._precision = self._precision.lerp(precision, rate)
        self._shift = self._shift.lerp(shift, rate)
        self._mean, self._root = gaussian(self._precision, self._shift, self._beta)
