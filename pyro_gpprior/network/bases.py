"""What turns inputs into features, and the plainest way to: a hidden layer that is sampled."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence

from torch import Tensor

from .architecture import Architecture, Setting
from .backend import backend_of, product
from .blocks import Factor, Values

HIDDEN_SITES = ("hidden_weight", "hidden_bias")
# Among a draw's weights, those for what inducing points miss. No site holds them.
RESIDUAL = "residual_weight"
# Among a setting's values, where the features differ by group.
GROUP_INDEX = "group index"

Weights = Mapping[str, Tensor]


class Basis(ABC):
    r"""Features :math:`\Phi(x)` with :math:`E[\Phi(x) \Phi(x')^\top] \approx k(x, x')`.

    The function is :math:`\Phi(x) w` for standard normal output weights :math:`w`. ``widths`` has
    the number of features of each block, and ``seed`` decides anything that is drawn only once.
    ``shapes`` has the standard normal weights that the features themselves take, by site.
    """

    # Hyperparameters that the features keep, whatever the model's are.
    held: Values | None = None
    # The blocks whose fitted features hold the training rows, and are all of a fitted draw.
    local: frozenset[int] = frozenset()
    # Whether it stands for the wide limit, but misses enough of it for a fit to allow for.
    is_short: bool = False
    # The anchors that each group has for itself.
    own_anchors: int = 0

    def __init__(self, architecture: Architecture, widths: tuple[int, ...], seed: int = 0) -> None:
        self.architecture, self.widths, self.seed = architecture, widths, seed
        self.shapes: dict[str, tuple[int, ...]] = {}
        # Of each block's features, the first ones, whose weights the data can inform.
        self.fitted = widths

    @abstractmethod
    def blocks(
        self, x: Tensor, setting: Setting, weights: Weights
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Each block's units, ``(..., rows, width)``, and their gain, ``(..., 1, width or 1)``.

        The gain stays apart so that it can scale the output weights, which are far fewer.
        """

    def setting(self, models: Setting) -> Setting:
        return models if self.held is None else self.architecture.setting(self.held)

    def in_groups(self, setting: Setting, index: Tensor) -> Setting:
        """For rows of these groups."""
        if not self.own_anchors:
            return setting
        return Setting({**setting.values, GROUP_INDEX: index}, setting.units)

    def functions(
        self, setting: Setting, weights: Weights, outputs: Sequence[Tensor]
    ) -> Callable[[Tensor], list[Tensor]]:
        """From ``x`` to each block's features times its ``outputs``, ``(..., width, columns)``."""

        def functions(x: Tensor) -> list[Tensor]:
            pairs = zip(self.blocks(x, setting, weights), outputs, strict=True)
            return [units @ (gain.mT * weight) for (units, gain), weight in pairs]

        return functions


class SampledBasis(Basis):
    r"""The paper's: :math:`\Phi_j(x) = s_w H^{-1/2} \phi(s_{w0} w_j z(x) + s_{b0} b_j)`.

    Every :math:`w_j` and :math:`b_j` is latent, so the covariance is exact at any width.
    """

    def __init__(self, architecture: Architecture, widths: tuple[int, ...], seed: int = 0) -> None:
        super().__init__(architecture, widths)
        blocks, units = architecture.blocks, architecture.units
        weights = [[factor.size for factor in block.factors] for block in blocks]
        biases = [[block.num_biases(factor, units) for factor in block.factors] for block in blocks]
        # By site, block and factor, the values that one unit takes.
        self._per_unit = dict(zip(HIDDEN_SITES, (weights, biases), strict=True))
        self.shapes = {site: (sum(self._per_block(site)),) for site in HIDDEN_SITES}

    def blocks(
        self, x: Tensor, setting: Setting, weights: Weights
    ) -> Iterator[tuple[Tensor, Tensor]]:
        pairs = zip(*(self._by_factor(site, weights[site]) for site in HIDDEN_SITES), strict=True)
        for block, width, draws in zip(self.architecture.blocks, self.widths, pairs, strict=True):
            gain = block.amplitude(setting.values, x) / math.sqrt(width)
            parts, gain = factor_units(block.factors, x, setting, draws[0], draws[1], gain)
            yield product(parts), gain

    def _per_block(self, site: str) -> list[int]:
        return [sum(n) * width for n, width in zip(self._per_unit[site], self.widths, strict=True)]

    def _by_factor(self, site: str, flat: Tensor) -> Iterator[Sequence[Tensor]]:
        xp = backend_of(flat)
        parts = xp.split(flat, self._per_block(site), -1)
        for part, sizes, width in zip(parts, self._per_unit[site], self.widths, strict=True):
            yield xp.split(part.reshape(*part.shape[:-1], -1, width), sizes, -2)


def factor_units(
    factors: Sequence[Factor],
    x: Tensor,
    setting: Setting,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    gain: Tensor,
) -> tuple[list[Tensor], Tensor]:
    """Each factor's units, and ``gain`` times theirs. A second row of bias is a folded one."""
    parts = []
    for factor, weight, bias in zip(factors, weights, biases, strict=True):
        unit = setting.units[factor.unit]
        hidden = unit.hidden(factor.points(x, setting.values), weight, bias[..., :1, :])
        scale = unit.scale("output_weight", hidden)
        if bias.shape[-2] == 1:
            gain = gain * scale
        else:
            hidden = scale * hidden + unit.scale("output_bias", hidden) * bias[..., 1:, :]
        parts.append(hidden)
    return parts, gain
