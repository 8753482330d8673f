"""How the output weights' mode follows the latents that a function can stand in for."""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor
from torch.distributions import biject_to

from ..._util.pyro_compat import validation
from ...nn.tags import role_of
from ...program.summary import Program
from .mode import Mode, newton

_MOST_VALUES = 64
_MOST_WORK = 5e10


class Intercepts:
    """The latents, such as an intercept or a slope, that move the mode in a straight line.

    They are measured without their constraints, so a factor before an exponential link counts too.
    The ``known`` ones count by their slope alone: one group's effect bends the mode, but a change
    in all of them does not.
    """

    @torch.no_grad()
    def __init__(
        self, program: Program, mode: Mode, beta: float, known: Collection[str] = ()
    ) -> None:
        others, sites = dict(mode.others), program.run.sites
        self.transforms = {name: biject_to(sites[name]["fn"].support) for name in others}
        self.starts: dict[str, Tensor] = {}
        self.slopes: dict[str, Tensor] = {}
        self.zero = torch.zeros_like(mode.vector)

        def slope(name: str, start: Tensor, step: Tensor) -> Tensor:
            ends = [others | {name: self.transforms[name](start + s)} for s in (step, -step)]
            up, down = (
                newton(program, mode.weights, end, mode.vector, beta, mode.steps)[0] for end in ends
            )
            is_straight = (up + down - 2 * mode.vector).norm() < 0.1 * (up - down).norm()
            return (up - down) / (2 * step.sum()) if is_straight or name in known else self.zero

        budget = min(_MOST_VALUES, _MOST_WORK / mode.work)
        for name, value in others.items():
            start = self.transforms[name].inv(value)
            if role_of(sites[name]) or not 0 < start.numel() <= budget:
                continue
            budget -= start.numel()
            steps = torch.eye(start.numel()).to(start).view(-1, *start.shape)
            steps = steps / (10 if name in known else 2)
            with validation(False):
                slopes = torch.stack([slope(name, start, step) for step in steps], 1)
            if slopes.any():
                self.starts[name], self.slopes[name] = start, slopes

    def shift(self, unconstrained: Mapping[str, Tensor]) -> Tensor:
        """How far the mode has moved from where it was found."""
        moves = ((name, unconstrained[name] - start) for name, start in self.starts.items())
        return sum((self.slopes[name] @ move.flatten().double() for name, move in moves), self.zero)

    def unconstrain(self, values: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: self.transforms[name].inv(values[name]) for name in self.starts}
