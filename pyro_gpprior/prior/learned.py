"""The public face of a transferred prior."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType
from typing import Any

import pyro.distributions as dist
import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from .._util import limits
from .._util.checks import as_rows, as_tensor, broadcasts_to, check_count, check_positive
from .._util.host import own_turn
from ..distributions import FunctionDistribution
from ..io import prior as saved
from ..io.container import PathLike
from ..network.architecture import Architecture, Setting
from ..network.bases import SampledBasis
from ..network.network import Network, split_width
from ..network.units import Unit
from . import codec
from .kernel import NetworkKernel
from .registry import Columnwise
from .report import Report, report_table

Width = int | Sequence[int]

_MOST_ROWS_FOR_FREEDOM = 1500


@dataclass(frozen=True, eq=False, repr=False)
class LearnedPrior:
    """Weight scales and activations that give a one-hidden-layer network a GP's prior.

    Made by :func:`~pyro_gpprior.transfer_prior` or :meth:`load`. It is immutable and serves any
    width. Methods that take ``x`` follow its dtype and device, and take other values of the
    :attr:`hyperparameters` as keywords.

    >>> from gpytorch.kernels import RBFKernel
    >>> from pyro_gpprior import transfer_prior
    >>> prior = transfer_prior(RBFKernel(), (-3, 3), disable_progbar=True)
    >>> prior.covariance(torch.tensor([0.0, 2.0]), lengthscale=2.0)
    tensor([[1.0000, 0.6065],
            [0.6065, 1.0000]])
    >>> prior.function_dist(torch.linspace(-3, 3, 50), 128).sample((4,)).shape
    torch.Size([4, 50])
    """

    _architecture: Architecture
    report: Report

    @property
    def input_dim(self) -> int:
        """The number of columns of ``x``."""
        return self._architecture.input_dim

    @property
    def hyperparameters(self) -> Mapping[str, Tensor]:
        """The values read from the kernel, under its library's names and in its units."""
        return _read_only(self._architecture.defaults)

    @property
    @own_turn()
    def activation(self) -> Any:
        """A copy of the learned activation; for a composite kernel, a tuple with each part's."""
        return _one_or_all([_activation_copy(unit) for unit in self._setting({}).units])

    @property
    def scales(self) -> Any:
        """The learned standard deviations by site; for a composite kernel, each part's.

        They apply to inputs in lengthscales and to an output scale of one.
        """
        return _one_or_all([_read_only(unit.scales) for unit in self._setting({}).units])

    @own_turn()
    def covariance(self, x1: Any, x2: Any = None, **hyperparameters: Any) -> Tensor:
        """The network's own covariance, ``(rows1, rows2)``, which is the same at every width."""
        x1 = as_rows(x1, self.input_dim, "x1")
        a = x1.double()
        b = a if x2 is None else as_rows(x2, self.input_dim, "x2").to(a)
        covariance = self._architecture.covariance(a, b, self._setting(hyperparameters))
        return self._architecture.across_tasks(covariance).to(x1.dtype)

    def weight_dist(self, width: Width) -> dist.TorchDistribution:
        """The standard normal distribution of one flat vector that holds every weight."""
        return _standard_normal(self._network(width), torch.zeros(()))

    @own_turn()
    def evaluate(
        self, x: Any, weights: Any, *, width: Width | None = None, **hyperparameters: Any
    ) -> Tensor:
        """The function that ``weights`` of shape ``(..., count)`` give, ``(..., rows)``.

        The width follows from the count, unless it was given as one number for each block.
        """
        x, weights = as_rows(x, self.input_dim), as_tensor(weights, "weights")
        count = weights.shape[-1] if weights.ndim else 0
        network = self._network(self._width_of(count) if width is None else width)
        if network.num_weights != count:
            raise ValueError(
                f"weights has {count} entries in its last dimension, which does not fit the width. "
                "Draw them from prior.weight_dist(width); if width is a list, pass it here too."
            )
        values = {}
        for name, given in hyperparameters.items():
            value, batch = self._architecture.hyperparameter(name, given)
            if batch.numel() == 1:
                value = value.reshape(value.shape[len(batch) :])
            elif len(batch) >= weights.ndim or not broadcasts_to(batch, weights.shape[:-1]):
                raise self._architecture.shape_error(name, as_tensor(given, name).shape)
            values[name] = value
        self._architecture.warn_if_rescaled_beyond_fit(values)
        return network.evaluate(x, self._architecture.setting(values), network.unflatten(weights))

    @own_turn()
    def function_dist(self, x: Any, width: Width, **hyperparameters: Any) -> FunctionDistribution:
        """The distribution of the function's values at ``x``, for sampling only."""
        x, network = as_rows(x, self.input_dim), self._network(width)
        if x.ndim > 2:
            raise ValueError(f"x must be (rows, {self.input_dim}), got shape {tuple(x.shape)}.")
        values = self._architecture.single_values(hyperparameters)
        evaluate = partial(self.evaluate, x, width=width, **values)
        event_shape = (len(x), *network.shapes["output_weight"][1:])
        return FunctionDistribution(_standard_normal(network, x), evaluate, event_shape)

    @own_turn()
    def split_width(self, width: int, x: Any, noise_scale: float) -> list[int]:
        """Share ``width`` among a sum's blocks by what each needs to fit data at ``x``.

        A block's share follows the root of its degrees of freedom under that noise. Pass the
        result as a layer's ``width``.
        """
        x, blocks = as_rows(x, self.input_dim).detach().cpu().double(), self._architecture.blocks
        spare_pairs = check_count(width, "width", minimum=2 * len(blocks)) // 2 - len(blocks)
        stride = -(-len(x) // _MOST_ROWS_FOR_FREEDOM)
        x, noise = x[::stride], check_positive(noise_scale, "noise_scale") ** 2 / stride
        covariances = [block.covariance(x, x, *self._setting({})) for block in blocks]
        spectra = torch.linalg.eigvalsh(torch.stack(covariances)).clamp_min(0)
        needs = (spectra / (spectra + noise)).sum(1).sqrt()
        edges = (spare_pairs * needs.cumsum(0) / needs.sum()).round().long()
        widths = (2 + 2 * edges.diff(prepend=edges.new_zeros(1))).tolist()
        widths[-1] += width % 2
        return widths

    @own_turn()
    def as_kernel(self, **hyperparameters: Any) -> Kernel:
        """The network's covariance as a GPyTorch kernel."""
        return NetworkKernel(self._architecture, self._setting(hyperparameters))

    @own_turn()
    def save(self, path: PathLike) -> None:
        """Write tensors and JSON, atomically and without pickle."""
        saved.write(path, *codec.encode(self._architecture, self.report))

    @classmethod
    @own_turn()
    def load(
        cls, path: PathLike, *, activation: nn.Module | type[nn.Module] | None = None
    ) -> "LearnedPrior":
        """Read a saved prior. If its activation is your own, pass that class or an instance."""
        with saved.reading(path) as (prior, tensors):
            return cls(*codec.decode(prior, tensors, activation))

    def __repr__(self) -> str:
        kernel = " + ".join(block.label for block in self.report.blocks)
        error = self.report.relative_error
        return f"LearnedPrior({kernel}, input_dim={self.input_dim}, relative_error={error:.3%})"

    def _repr_html_(self) -> str:
        return report_table(self.report, repr(self))

    def _setting(self, hyperparameters: Mapping[str, Any]) -> Setting:
        values = self._architecture.single_values(hyperparameters)
        self._architecture.warn_if_rescaled_beyond_fit(values)
        return self._architecture.setting(values)

    def _network(self, width: Width) -> Network:
        widths = split_width(width, len(self._architecture.blocks))
        limits.check_network(sum(widths), self.input_dim, self._architecture.num_tasks or 1)
        return Network(SampledBasis(self._architecture, widths))

    def _width_of(self, count: int) -> int:
        blocks = len(self._architecture.blocks)
        first, second = (self._network(n * blocks).num_weights for n in (1, 2))
        width = blocks * (1 + max(count - first, 0) // (second - first))
        while self._network(width).num_weights < count:
            width += 1
        return width


def architecture_of(prior: LearnedPrior) -> Architecture:
    """For the layers. Users never see an architecture."""
    return prior._architecture


def _standard_normal(network: Network, like: Tensor) -> dist.TorchDistribution:
    return dist.Normal(like.new_zeros(()), 1.0).expand([network.num_weights]).to_event(1)


def _read_only(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    return MappingProxyType({name: tensor.clone() for name, tensor in tensors.items()})


def _one_or_all(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else tuple(items)


def _activation_copy(unit: Unit) -> nn.Module:
    activation = copy.deepcopy(unit.activation).requires_grad_(False)
    activation.load_state_dict(unit.state)
    if isinstance(activation, Columnwise):
        activation = activation.module
    return activation.to(torch.get_default_dtype())
