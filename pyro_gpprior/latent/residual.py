"""A model in which one rough block has few anchors, and neighbours stand for what those leave."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from ..gaussian.blocks import Blocks
from ..gaussian.cells import Cells
from ..gaussian.neighbours import NeighbourSolver, Residual
from ..network.network import Network
from ..network.wide import WideKernel
from .kernels import kernel_rows
from .model import LatentModel, Point
from .terms import Terms


@dataclass(frozen=True, eq=False)
class RoughBlock:
    """The ``block`` of the call ``source``, of whose inputs each row ``reads`` one."""

    model: LatentModel
    source: int
    block: int
    channel: int
    reads: Tensor

    @classmethod
    def of(cls, model: LatentModel, layer: str, block: int) -> "RoughBlock | None":
        """``None`` unless it is one function, of which a row has one value in one channel."""
        for source, reads in (kernel_rows(model, [layer]) or {}).items():
            call, index = model.calls[source], model.reads[source].index
            channels = (index >= 0).any(0).any(1).nonzero().flatten().tolist()
            if block in call.blocks and call.size == len(channels) == 1 and not call.event.groups:
                return cls(model, source, block, channels[0], reads)
        return None

    @property
    def layer(self) -> str:
        return self.model.calls[self.source].layer

    def at(self, point: Point) -> tuple[WideKernel, Tensor, Tensor]:
        """Its kernel, and each row's input and coefficient."""
        x, setting, _ = self.model.setting(point, self.source, 0)
        network = self.model.joint.layers[self.layer].network
        kernel = WideKernel(network.architecture.blocks[self.block], setting)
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

    def columns(self, terms: Terms) -> slice:
        """Its own weights."""
        network = terms.networks[self.layer]
        assert network is not None
        start = terms.starts[self.layer] + sum(network.widths[: self.block])
        return slice(start, start + network.widths[self.block])

    def solver(self, terms: Terms, cells: Cells, point: Point) -> NeighbourSolver:
        kernel, x, coefficients = self.at(point)
        is_one = not coefficients.requires_grad and bool((coefficients.abs() == 1).all())
        is_one = is_one and bool((coefficients == coefficients[0]).all())

        def covariance(index: Tensor) -> Tensor:
            plain, factors = kernel(near := x[index], near), coefficients[index][..., None]
            return plain if is_one else plain * factors * factors.mT

        variance = float(kernel.variance(x[:1]).detach() * coefficients.detach().square().mean())
        own = Residual(self.channel, self.columns(terms), covariance, variance, point.theta)
        return NeighbourSolver(terms.design(point), own, cells, not self.model.is_conjugate)
