"""The way in for a user's kernel: what is refused, and a copy that is safe to change."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

from gpytorch import kernels as gk
from gpytorch.constraints import Positive
from torch import Tensor

from .sklearn_kernels import equivalent

_OTHER_LIBRARIES = {
    "pyro.contrib.gp.kernels.": "Pass it to transfer_prior, and any distributions to the layer.",
    "pyro.contrib.gp.": "Pass the model's kernel.",
    "sklearn.gaussian_process.": "Pass the model's kernel_ to see its equivalent.",
    "gpytorch.models.": "Pass the model's covar_module.",
}


class KernelFailed(ValueError):
    """A kernel's own code raised."""


def refuse_other_libraries(value: Any) -> None:
    """Their kernels and models are callable, and so look like a function that draws."""
    for kind, (module, advice) in product(type(value).__mro__, _OTHER_LIBRARIES.items()):
        if kind.__module__.startswith(module):
            if kind.__module__ == "sklearn.gaussian_process.kernels":
                advice = equivalent(value)
            raise TypeError(f"{kind.__module__}.{kind.__name__} is not a GPyTorch kernel. {advice}")


def working_copy(kernel: Any) -> gk.Kernel:
    """In float64 on the CPU, with no gradients."""
    refuse_other_libraries(kernel)
    if not isinstance(kernel, gk.Kernel):
        raise TypeError(f"kernel must be a GPyTorch kernel, got {type(kernel).__name__}.")
    if kernel.batch_shape:
        raise ValueError(
            f"The kernel has batch shape {tuple(kernel.batch_shape)}. Build it again with no batch "
            "shape, set one member's values on that, and use output_dim or a plate for several "
            "functions. Do not index it: GPyTorch would index its active_dims too."
        )
    for part in kernel.modules():
        if isinstance(part, gk.InducingPointKernel):  # Its copies share the user's likelihood.
            raise ValueError("InducingPointKernel approximates its base_kernel. Pass that instead.")
    with blamed(kernel):
        return copy.deepcopy(kernel).cpu().double().requires_grad_(False)


def set_past_constraint(kernel: Any, name: str, value: Tensor) -> None:
    """A constraint bounds GPyTorch's optimiser, and says nothing of where the kernel holds."""
    if kernel.constraint_for_parameter_name(f"raw_{name}") is not None:
        kernel.register_constraint(f"raw_{name}", Positive(transform=None))
    setattr(kernel, name, value)


@contextmanager
def blamed(kernel: Any) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AttributeError, IndexError) as error:
        advice = "Check that it takes float64 inputs with these columns, all over the domain."
        for part in kernel.modules():
            if isinstance(part, gk.GridKernel | gk.MultiDeviceKernel):
                advice = f"In place of the {type(part).__name__}, pass its base_kernel."
        raise KernelFailed(f"{type(kernel).__name__} failed with {error!r}. {advice}") from error
