"""What NUTS learns during warm-up: its step size and its mass matrix."""

import math

import torch
from pyro.infer.mcmc.adaptation import BlockMassMatrix
from torch import Tensor

# The name of the one flat vector that the sampler moves.
LATENTS = "latents"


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

    def __init__(self, exchangeable: list[slice]) -> None:
        super().__init__()
        self.exchangeable = exchangeable
        self.window: list[Tensor] = []

    def update(self, z: dict[str, Tensor], z_grad: dict[str, Tensor]) -> None:
        self.window.append(torch.stack([z[LATENTS], z_grad[LATENTS]]).detach())

    def end_adaptation(self) -> None:
        window, self.window = torch.stack(self.window), []
        draws, slopes = window.var(0)
        for part in self.exchangeable:
            draws[part], slopes[part] = window[:, 0, part].square().mean(), slopes[part].mean()
        estimate = (draws / slopes).sqrt()
        previous = self.inverse_mass_matrix[(LATENTS,)]
        usable = estimate.isfinite() & (estimate > 0)
        self.inverse_mass_matrix = {(LATENTS,): torch.where(usable, estimate, previous)}
