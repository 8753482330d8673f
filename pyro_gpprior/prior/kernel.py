"""From network back to GP."""

from typing import Any

import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._util.host import own_turn
from ..network.architecture import Architecture, Setting


class NetworkKernel(Kernel):
    """The covariance of a prior's infinitely wide network. It has no trainable parameters."""

    def __init__(self, architecture: Architecture, setting: Setting) -> None:
        super().__init__()
        self._architecture, self._setting = architecture, setting

    def num_outputs_per_input(self, x1: Tensor, x2: Tensor) -> int:
        return self._architecture.num_tasks or 1

    @own_turn()
    def forward(self, x1: Tensor, x2: Tensor, diag: bool = False, **params: Any) -> Tensor:
        architecture = self._architecture
        if x1.shape[-1] != architecture.input_dim:
            raise ValueError(
                f"The inputs have {x1.shape[-1]} columns; this prior has {architecture.input_dim}."
            )
        a, b = x1.double(), x2.double()
        if diag:
            a, b = a.unsqueeze(-2), b.unsqueeze(-2)
        covariance = architecture.across_tasks(architecture.covariance(a, b, self._setting))
        if diag:
            covariance = torch.diagonal(covariance, dim1=-2, dim2=-1).flatten(-2)
        return covariance.to(x1.dtype)
