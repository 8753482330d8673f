"""The output weights of frozen layers, in coordinates that their Laplace approximation makes round.

That is only a change of variables, so it alters the speed and never the posterior.
"""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from ...program.arguments import Model
from ...program.sites import is_unconstrained
from ...program.summary import Program
from ..laplace.intercepts import Intercepts
from ..laplace.linearised import Linearisation
from ..laplace.mode import Mode, added, find_mode
from .coordinates import Values

# In multiplications a step: where a lengthscale is sampled, and where it only saves some steps.
_MOST_WORK, _MOST_WORK_FOR_FIXED_FEATURES = 1e9, 3e6
_LARGEST_FACTOR = 600


class Whitening:
    """Its centre follows any intercept. If it ``follows``, it is made anew at each evaluation.

    No one whitening serves every lengthscale. It is then linearised at function values that a
    chain's warm-up chooses.
    """

    def __init__(
        self, program: Program, mode: Mode, has_others: bool, effects: Sequence[str]
    ) -> None:
        self.data, self.mode, self.weights = program.data, mode, mode.weights
        self.intercepts = Intercepts(program, mode, 1.0, effects)
        values, size = sum(result.leaf.numel() for result in mode.results), mode.weights.size
        self.by_rows, smaller = values < size, min(values, size)
        work = float(values * size * smaller)
        if arrow := mode.weights.arrow:
            self.by_rows, smaller, work = False, arrow.columns, arrow.work(values)
        moves = any(program.summary.layers[name].learns_inputs for name in mode.weights.slices)
        most = _MOST_WORK if moves else _MOST_WORK_FOR_FIXED_FEATURES
        self.follows = has_others and work <= most and smaller <= _LARGEST_FACTOR
        if not self.follows and not arrow:
            # In the eigenbasis, a diagonal metric can still correct for another noise level.
            eigenvalues, vectors = torch.linalg.eigh(mode.likelihood.precision)
            self.basis = vectors * (1 + eigenvalues.clamp_min(0)).rsqrt()

    @classmethod
    def find(
        cls, program: Program, skipped: Collection[str], own: Mapping[str, int]
    ) -> "Whitening | None":
        """Of the layers not ``skipped``. ``own`` has the size of each latent that is no weight."""
        layers, sites = program.summary.layers, program.run.sites
        frozen = [k for k in program.summary.evaluated if layers[k].is_frozen and k not in skipped]
        if (mode := find_mode(program, frozen)) is None:
            return None
        effects = [name for name, size in own.items() if size > 1 and is_unconstrained(sites[name])]
        return cls(program, mode, bool(own), effects)

    def fixed(self, white: Tensor, others: Values) -> dict[str, Tensor]:
        centre = self.mode.vector + self.intercepts.shift(others)
        step = self.mode.likelihood.deviation(white) if self.weights.arrow else self.basis @ white
        return self.weights.unflatten(centre + step)

    def moved(self, values: Sequence[Tensor], others: Values, sign: int = 1) -> list[Tensor]:
        """Function values, as they would be at these unconstrained latents, not the mode's."""
        if not self.intercepts.slopes:
            return list(values)
        return added(values, self.mode.values_of(self.intercepts.shift(others)), sign)

    def anew(self, white: Tensor, model: Model, at: Sequence[Tensor]) -> tuple[Values, Tensor]:
        """The weights and the log Jacobian, for a ``model`` whose other latents are given."""
        near = Linearisation(model, self.data, self.weights, {}, self.mode.vector, at)
        if not self.by_rows:
            posterior = near.quadratic()
            vector = posterior.mean + posterior.deviation(white)
            return self.weights.unflatten(vector), -posterior.half_log_det()
        # With L L' = I + A A', the covariance has the root I - A' L^-T (L + I)^-1 A.
        factor, shift = near.factored()
        identity = torch.eye(len(factor)).to(factor)
        root = torch.linalg.cholesky(factor @ factor.T + identity)
        pairs = (root, shift), (root + identity, white)
        half = sum(
            torch.linalg.solve_triangular(a, factor @ b[:, None], upper=False) for a, b in pairs
        )
        vector = (
            shift + white - torch.linalg.solve_triangular(root.T, half, upper=True)[:, 0] @ factor
        )
        return self.weights.unflatten(vector), -root.diagonal().log().sum()
