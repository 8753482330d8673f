"""Pyro's No-U-Turn sampler, and what it learns in warm-up: a step size and a mass matrix."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from pyro.infer.mcmc.adaptation import BlockMassMatrix
from torch import Tensor

from ..._util.pyro_compat import RecordingNUTS
from .sampler import Sampler, Target, Transition

# The name of the one flat vector that the sampler moves.
_LATENTS = "latents"


@dataclass(frozen=True)
class NUTS(Sampler):
    r"""Leapfrog on :math:`U(q) + p^\top M^{-1} p / 2`, doubling the path until it turns."""

    target_accept_prob: float = 0.8
    max_tree_depth: int = 10

    def run(self, target: Target, start: Tensor) -> Iterator[Transition]:
        kernel = RecordingNUTS(
            potential_fn=lambda state: _or_divergent(target.potential, state[_LATENTS]),
            target_accept_prob=self.target_accept_prob,
            max_tree_depth=self.max_tree_depth,
        )
        kernel.mass_matrix_adapter = MassMatrix(target.exchangeable)
        kernel.adapt_step_size_with(StepSizeSearch())
        state = kernel.initial_params = {_LATENTS: start.clone()}
        kernel.setup(self.warmup_steps)
        for step in range(-self.warmup_steps, self.num_samples):
            state = kernel.sample(state)
            yield Transition(step, state[_LATENTS].detach(), kernel.statistics)


class StepSizeSearch:
    """Stands in for Pyro's dual averaging, with a gain that falls as the error changes sign.

    Dual averaging swings so widely in a short window that it wastes long trajectories on tiny
    steps, and ends on a step well below the one that the target acceptance allows.
    """

    def __init__(self) -> None:
        self.prox_center = 0.0  # Pyro sets this to the log of ten times a first guess.
        self.reset()

    def reset(self) -> None:
        self.log_step = self.average = self.prox_center - math.log(10)
        self.last_shortfall, self.crossings, self.count = 0.0, 0, 0

    def step(self, shortfall: float) -> None:
        """``shortfall`` is the target acceptance less the last draw's."""
        self.crossings += shortfall * self.last_shortfall < 0
        self.last_shortfall, self.count = shortfall, self.count + 1
        self.log_step -= 2 * shortfall / (1 + self.crossings) ** 0.5
        self.average += (self.log_step - self.average) * self.count**-0.6

    def get_state(self) -> tuple[float, float]:
        return self.log_step, self.average


class MassMatrix(BlockMassMatrix):
    """Starts at the prior's scale, and adapts to the spread of the draws over the gradients'.

    That ratio is exact for an independent Gaussian from a few draws. Units that can trade places
    share one value, as what is narrow now will be wide later.
    """

    def __init__(self, exchangeable: Sequence[slice]) -> None:
        super().__init__()
        self.exchangeable = exchangeable
        self.window: list[Tensor] = []

    def update(self, z: dict[str, Tensor], z_grad: dict[str, Tensor]) -> None:
        self.window.append(torch.stack([z[_LATENTS], z_grad[_LATENTS]]).detach())

    def end_adaptation(self) -> None:
        window, self.window = torch.stack(self.window), []
        draws, slopes = window.var(0)
        for part in self.exchangeable:
            draws[part], slopes[part] = window[:, 0, part].square().mean(), slopes[part].mean()
        estimate = (draws / slopes).sqrt()
        previous = self.inverse_mass_matrix[(_LATENTS,)]
        usable = estimate.isfinite() & (estimate > 0)
        self.inverse_mass_matrix = {(_LATENTS,): torch.where(usable, estimate, previous)}


def _or_divergent(function: Callable[[Tensor], Tensor], vector: Tensor) -> Tensor:
    """A distribution built outside the model keeps its checks, which a wild trial can fail."""
    try:
        return function(vector)
    except ValueError as error:
        if "but found invalid values" not in str(error):
            raise
        return vector.sum() * torch.nan
