"""A model in which the rough blocks of a layer have few anchors, and neighbours do the rest."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..gaussian.blocks import Blocks
from ..gaussian.cells import Cells
from ..gaussian.neighbours import NeighbourSolver, Residual
from ..network.network import Network
from ..network.wide import WideKernel, WideSum
from .kernels import kernel_rows
from .model import LatentModel, Point
from .terms import Terms

# A draw holds the square of their number.
_MOST_OUTPUTS = 8


@dataclass(frozen=True, eq=False)
class Rough:
    """Some ``blocks`` of the call ``source``. A row ``reads`` one input of one function.

    ``outputs`` numbers those functions, one for each group and output of the layer.
    """

    model: LatentModel
    source: int
    blocks: Sequence[int]
    channel: int
    reads: Tensor
    outputs: Tensor

    @classmethod
    def of(cls, model: LatentModel, layer: str, blocks: Sequence[int]) -> "Rough | None":
        """``None`` unless a row has one value of their sum, in one channel."""
        found = kernel_rows(model, [layer]) or {}
        if not (sources := [s for s in found if set(blocks) & set(model.calls[s].blocks)]):
            return None
        call, index = model.calls[source := sources[0]], model.reads[source].index
        channels = (index >= 0).any(0).any(1).nonzero().flatten().tolist()
        entries = index.amax((1, 2), True)
        terms = Terms(model, {})
        is_plain = call.size == call.outputs and terms.shapes[layer][0] <= _MOST_OUTPUTS
        if not (is_plain and len(channels) == 1 and ((index == entries) | (index < 0)).all()):
            return None
        if not all(_are_added(model, source, other) for other in sources[1:]):
            return None
        outputs = terms.located(source, entries.flatten())[0].clamp_min(0)
        return cls(model, source, blocks, channels[0], found[source], outputs)

    @property
    def layer(self) -> str:
        return self.model.calls[self.source].layer

    def is_added_to(self, layer: str) -> bool:
        """Whether its channel reads that layer too, so that either can take the other's detail."""
        pairs = zip(self.model.structure.names, self.model.reads, strict=True)
        return any((one.index[:, self.channel] >= 0).any() for name, one in pairs if name == layer)

    def at(self, point: Point) -> tuple[WideSum, Tensor, Tensor]:
        """Its kernel, and each row's input and coefficient."""
        x, setting, _ = self.model.setting(point, self.source, 0)
        blocks = self.model.joint.layers[self.layer].network.architecture.blocks
        kernel = WideSum([WideKernel(blocks[index], setting) for index in self.blocks])
        coefficients = point.coefficients[self.source][0, :, self.channel].sum(-1)
        return kernel, x.flatten(0, -2)[self.reads], coefficients

    @torch.no_grad()
    def coordinates(self, theta: Tensor) -> Tensor:
        kernel, x, _ = self.at(self.model.at(theta[None]))
        return kernel.coordinates(x)

    def terms(self, networks: Mapping[str, Network | None]) -> Terms:
        """Without blocks, since neighbours join the levels of any effect."""
        shapes = list(Terms(self.model, networks).shapes.values())
        return Terms(self.model, networks, Blocks.of(shapes, {}, self.model.structure.device))

    def columns(self, terms: Terms) -> Tensor:
        """Its own weights, by output."""
        network = terms.networks[self.layer]
        assert network is not None
        places = terms.own(torch.arange(terms.size), self.layer).view(terms.shapes[self.layer])
        parts = places[:, : sum(network.widths)].split(network.widths, 1)
        return torch.cat([parts[index] for index in self.blocks], 1)

    def solver(self, terms: Terms, cells: Cells, point: Point) -> NeighbourSolver:
        kernel, x, coefficients = self.at(point)
        is_one = not coefficients.requires_grad and bool((coefficients.abs() == 1).all())
        is_one = is_one and bool((coefficients == coefficients[0]).all())

        def covariance(index: Tensor) -> Tensor:
            plain, factors = kernel(near := x[index], near), coefficients[index][..., None]
            return plain if is_one else plain * factors * factors.mT

        variance = float(kernel.variance(x[:1]).detach() * coefficients.detach().square().mean())
        own = Residual(
            self.channel, self.columns(terms).flatten(), covariance, variance, point.theta
        )
        design = terms.design(point)
        return NeighbourSolver(design, own, cells, not self.model.is_conjugate, design.missed)


@torch.no_grad()
def _are_added(model: LatentModel, first: int, second: int) -> bool:
    """Whether the rows read only the sum of two components of one call."""
    start = model.joint.start
    coefficients = model.at((start + torch.linspace(0.1, 0.2, len(start)))[None]).coefficients
    return (
        model.calls[first].event is model.calls[second].event
        and model.reads[first].index.equal(model.reads[second].index)
        and coefficients[first].allclose(coefficients[second])
    )
