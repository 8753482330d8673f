"""How closely a learned prior matches its target."""

import math
from dataclasses import dataclass

import numpy as np

from .._util.checks import check_positive
from .._util.display import html_table


@dataclass(frozen=True)
class BlockReport:
    """One term of the kernel's sum, scored alone so that a large block cannot hide it."""

    label: str
    variance: float
    relative_error: float
    activation: str


@dataclass(frozen=True, repr=False)
class Report:
    """The fit's scores, on points and hidden units that the fit never saw.

    For a prior with ``condition_on``, each is the worst over fresh values in the ranges.

    Attributes:
        relative_error: The Frobenius norm of the covariance's error over that of the target's.
        squared_wasserstein: The squared 2-Wasserstein distance between the two, per point.
        blocks: The label, variance and relative error of each term of a sum.
        stationary: Whether the network's covariance is unchanged by a shift of the inputs.
        shifted_error: The worst relative error one, 4 and 16 domain widths away. ``None`` for a
            target known only by draws, which is never called outside its domain.
        sampling_floor: The relative error that the target's draws alone would cause, or zero.
        losses: The loss at each step, for each fitted unit in turn.
    """

    relative_error: float
    squared_wasserstein: float
    blocks: tuple[BlockReport, ...]
    stationary: bool
    shifted_error: float | None
    sampling_floor: float
    losses: tuple[float, ...]
    # The hyperparameters as text, and the curve that ``kl`` reads.
    _values_read: str
    _noise_scales: tuple[float, ...]
    _divergences: tuple[float, ...]

    @property
    def block_errors(self) -> tuple[float, ...]:
        return tuple(block.relative_error for block in self.blocks)

    def kl(self, noise_scale: float) -> float:
        """KL(target, network) per row, once both have Gaussian noise of this standard deviation.

        At 0.005 or less, an infinitely wide network's posterior is close to the exact GP's.
        """
        noise = check_positive(noise_scale, "noise_scale")
        lowest, highest = self._noise_scales[0], self._noise_scales[-1]
        if noise < lowest:
            raise ValueError(f"Below noise_scale={lowest:.2g}, rounding decides the KL divergence.")
        logs = np.log(self._noise_scales), np.log(self._divergences)
        return math.exp(np.interp(math.log(noise), *logs)) * min(1, highest / noise) ** 4

    def __repr__(self) -> str:
        return "\n".join(["Prior report", *(f"  {k:<20} {v}" for k, v in self._lines().items())])

    def _repr_html_(self) -> str:
        return report_table(self, "Prior report")

    def _lines(self) -> dict[str, str]:
        smallest = math.sqrt(min(block.variance for block in self.blocks))
        signal = max(smallest, 200 * self._noise_scales[0])
        noises = [float(f"{signal * share:.1g}") for share in (0.1, 0.01)]
        error = f"{self.relative_error:.3%}"
        if self.sampling_floor:
            error += f" (the target's draws alone cause {self.sampling_floor:.1%})"
        outside = "not checked" if self.shifted_error is None else f"{self.shifted_error:.3%} error"
        lines = {
            "relative error": error,
            "squared Wasserstein": f"{self.squared_wasserstein:.2g} per point",
            "KL per row": ", ".join(f"{self.kl(n):.2g} at noise {n:g}" for n in noises),
            "stationary": "yes" if self.stationary else "no",
            "outside the domain": outside,
            "hyperparameters": self._values_read,
        }
        for index, block in enumerate(self.blocks):
            lines[f"block {index}"] = (
                f"{block.label}: variance {block.variance:.3g}, "
                f"error {block.relative_error:.3%}, {block.activation}"
            )
        return lines


def report_table(report: Report, title: str) -> str:
    return html_table(title, report._lines())
