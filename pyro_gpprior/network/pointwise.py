"""An anchored block that is right at each row by itself, at a small part of the cost."""

import torch
from torch import Tensor

from .anchors import AnchoredBlock
from .architecture import Setting
from .chunks import Function
from .wide import WideKernel


class PointwiseBlock:
    r""":math:`f(x) = v(x) w + \sqrt{k(x, x) - |v(x)|^2}\, \epsilon`, for anchored features v.

    What the anchors miss is Gaussian with that variance, so one last weight :math:`\epsilon` does
    for a whole prior network. Every row's marginal is exact, but no two rows' joint distribution.
    """

    prior_width = 0

    def __init__(self, anchored: AnchoredBlock) -> None:
        self.anchored, self.size = anchored, anchored.size + 1

    def features(self, x: Tensor, setting: Setting) -> Tensor:
        kernel, known = WideKernel(self.anchored.block, setting), self.anchored.features(x, setting)
        return torch.cat([known, _sd_of_the_rest(kernel, x.double(), known)], -1)

    def function(self, setting: Setting, weight: Tensor, prior: Function | None) -> Function:
        kernel = WideKernel(self.anchored.block, setting)
        z = self.anchored.anchors.to(weight.device)
        white, noise = weight.double().split([self.anchored.size, 1], -2)
        upper = self.anchored.root(kernel, z).mT
        if not noise.any():  # As in the mean of the draws. No row then takes a solve.
            coefficients = torch.linalg.solve_triangular(upper, white, upper=True)
            return lambda x: kernel(x.double(), z) @ coefficients

        def function(x: Tensor) -> Tensor:
            across = kernel(x := x.double(), z)
            known = torch.linalg.solve_triangular(upper, across, upper=True, left=False)
            return (known @ white).addcmul_(_sd_of_the_rest(kernel, x, known), noise)

        return function


def _sd_of_the_rest(kernel: WideKernel, x: Tensor, known: Tensor) -> Tensor:
    variance = kernel.variance(x[(None,) * (known.ndim - x.ndim)])
    return (variance - known.square().sum(-1)).clamp_min(0).sqrt()[..., None]
