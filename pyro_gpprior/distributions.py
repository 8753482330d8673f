"""Distributions over function values."""

import copy
import math
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn

import torch
from gpytorch.kernels import Kernel
from pyro.distributions import TorchDistribution, constraints
from torch import Tensor
from torch.distributions import Distribution

from ._util import checks, limits
from ._util.checks import as_rows, as_tensor, broadcasts_to, has_positive_support
from ._util.exact_gp import dense_matrix
from ._util.host import own_turn
from ._util.users_kernels import blamed, set_past_constraint, working_copy
from .gaussian.weights import LinearGaussian, LogEvidence

__all__ = ["FunctionDistribution", "HierarchicalGP", "MarginalNormal"]

_ELEMENTS_AT_ONCE = 2**22


class FunctionDistribution(TorchDistribution):
    """The values of a random network at fixed inputs. It can be sampled, but has no density.

    Get one from :meth:`~pyro_gpprior.LearnedPrior.function_dist`.
    """

    arg_constraints: ClassVar[dict[str, Any]] = {}
    has_rsample = True

    def __init__(
        self,
        weight_dist: TorchDistribution,
        evaluate: Callable[[Tensor], Tensor],
        event_shape: tuple[int, ...],
    ) -> None:
        self._weight_dist, self._evaluate = weight_dist, evaluate
        super().__init__(weight_dist.batch_shape, torch.Size(event_shape), validate_args=False)

    @property
    def support(self) -> Any:
        return constraints.independent(constraints.real, self.event_dim)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "FunctionDistribution":
        weight_dist = self._weight_dist.expand(batch_shape)
        return FunctionDistribution(weight_dist, self._evaluate, self.event_shape)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        each = max(self._weight_dist.shape().numel(), self.shape().numel())
        _check_draws(math.prod(sample_shape) * each)
        return self._evaluate(self._weight_dist.rsample(torch.Size(sample_shape)))

    def log_prob(self, value: Tensor) -> NoReturn:
        raise NotImplementedError(
            "A network's function values have no density. For inference, sample the weights from "
            "prior.weight_dist(width) and pass them to prior.evaluate, or use GPPriorBNN."
        )


class MarginalNormal(TorchDistribution):
    r"""Gaussian observations of a linear model, with its standard normal weights integrated out.

    .. math:: y \sim N(m, \Phi \Phi^\top + \mathrm{diag}(\sigma^2))

    ``features`` is ``(..., rows, weights)``; ``noise_scale`` and ``loc`` broadcast to
    ``(..., rows)``. The work is done in float64, on the smaller of the rows-by-rows and
    weights-by-weights systems, without jitter.

    >>> MarginalNormal(torch.ones(1, 3), torch.tensor(1.0)).variance
    tensor([4.])
    """

    arg_constraints: ClassVar[dict[str, Any]] = {
        "noise_scale": constraints.independent(constraints.positive, 1),
        "loc": constraints.real_vector,
    }
    support = constraints.real_vector
    has_rsample = True

    def __init__(
        self,
        features: Tensor,
        noise_scale: Tensor | float,
        loc: Tensor | float = 0.0,
        *,
        validate_args: bool | None = None,
    ) -> None:
        self.features = features = as_tensor(features, "features")
        like: dict[str, Any] = {"dtype": features.dtype, "device": features.device}
        scale, mean = torch.as_tensor(noise_scale, **like), torch.as_tensor(loc, **like)
        try:
            self.noise_scale, self.loc, _ = torch.broadcast_tensors(scale, mean, features[..., 0])
        except RuntimeError as error:
            raise ValueError(
                f"noise_scale {tuple(scale.shape)} and loc {tuple(mean.shape)} must broadcast "
                f"with the rows of features, {tuple(features.shape[:-1])}."
            ) from error
        super().__init__(self.loc.shape[:-1], self.loc.shape[-1:], validate_args=validate_args)

    def expand(self, batch_shape: Any, _instance: Any = None) -> "MarginalNormal":
        loc = self.loc.expand(*batch_shape, -1)
        return MarginalNormal(self.features, self.noise_scale, loc, validate_args=False)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self.features.square().sum(-1) + self.noise_scale.square()

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        shape = self._extended_shape(torch.Size(sample_shape))
        weights = self.loc.new_empty(*shape[:-1], self.features.shape[-1]).normal_()
        noise = self.noise_scale * self.loc.new_empty(shape).normal_()
        return self.loc + torch.einsum("...nk,...k->...n", self.features, weights) + noise

    def log_prob(self, value: Tensor) -> Tensor:
        return LogEvidence.apply(*self._system(value)).to(self.loc.dtype)

    def sample_weights(self, value: Tensor, sample_shape: Any = ()) -> Tensor:
        """Exact draws of the weights given the observations, ``(*sample_shape, ..., weights)``."""
        draws = LinearGaussian(*self._system(value)).sample(math.prod(sample_shape))
        return draws.reshape(*sample_shape, *draws.shape[1:]).to(self.loc.dtype)

    def leave_one_out_log_prob(self, value: Tensor) -> Tensor:
        """Each row's log density given all the others, ``(..., rows)``."""
        return LinearGaussian(*self._system(value)).leave_one_out_log_prob().to(self.loc.dtype)

    def _system(self, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        checks.check_observed_rows(value.shape, self.batch_shape, self.event_shape[0])
        if self._validate_args:
            self._validate_sample(value)
        return self.features, self.noise_scale, value.double() - self.loc


class HierarchicalGP:
    """A target for ``transfer_prior``: a GP whose hyperparameters are redrawn for each function.

    Each keyword names a hyperparameter of exactly one part of the GPyTorch ``kernel`` and gives
    its distribution, which replaces any constraint. A scalar one is drawn independently for each
    ARD dimension. So that a smooth kernel can be factored, each draw has white noise of ``jitter``
    times its largest variance.

    >>> from gpytorch.kernels import RBFKernel
    >>> from pyro.distributions import LogNormal
    >>> target = HierarchicalGP(RBFKernel(), lengthscale=LogNormal(0.0, 1.0))
    >>> target(torch.linspace(0, 1, 5), 3).shape
    torch.Size([3, 5])
    """

    jitter: ClassVar[float] = 1e-8

    def __init__(self, kernel: Kernel, **priors: Distribution) -> None:
        self._kernel = working_copy(kernel)
        self._priors = priors
        for name, prior in priors.items():
            shape = getattr(_owner(self._kernel, name), f"raw_{name}").shape
            if not isinstance(prior, Distribution):
                raise TypeError(f"{name} must be a distribution; set fixed values on the kernel.")
            drawn = prior.batch_shape + prior.event_shape
            if not (has_positive_support(prior) and broadcasts_to(drawn, shape)):
                raise ValueError(
                    f"{name} needs a positive distribution, such as LogNormal, that is scalar or "
                    f"fits the shape {tuple(shape)}; got {prior}."
                )

    @own_turn()
    def __call__(self, x: Any, num_samples: int) -> Tensor:
        """Function draws, ``(num_samples, rows)``."""
        x = as_rows(x, None)
        checks.check_matrix_size(len(x) ** 2, "The GP's covariance", "Pass fewer rows.")
        _check_draws(checks.check_count(num_samples, "num_samples") * len(x))
        batches = torch.arange(num_samples).split(max(1, _ELEMENTS_AT_ONCE // len(x) ** 2))
        return torch.cat([self._draw(x.cpu().double(), len(batch)) for batch in batches]).to(x)

    def __repr__(self) -> str:
        priors = "".join(f"{name}={prior}, " for name, prior in self._priors.items())
        return f"HierarchicalGP({type(self._kernel).__name__}, {priors}jitter={self.jitter:g})"

    def _draw(self, x: Tensor, count: int) -> Tensor:
        # GPyTorch's own expand_batch breaks sums, products and active_dims.
        kernel = copy.deepcopy(self._kernel)
        for part in kernel.modules():
            if isinstance(part, Kernel):
                part.batch_shape = torch.Size([count])
                for raw in part.parameters(recurse=False):
                    raw.data = raw.data.expand(count, *raw.shape).clone()
        for name, prior in self._priors.items():
            owner = _owner(kernel, name)
            raw = getattr(owner, f"raw_{name}")
            shape = raw.shape[: raw.ndim - len(prior.event_shape)]
            set_past_constraint(owner, name, prior.expand(shape).sample().to(raw))
        with blamed(kernel):
            if kernel.num_outputs_per_input(x, x) != 1:
                raise ValueError("HierarchicalGP needs a kernel with one output for each input.")
            covariance = dense_matrix(kernel, x)
            diagonal = covariance.diagonal(dim1=-2, dim2=-1)
            diagonal += self.jitter * diagonal.amax(-1, keepdim=True)
            root = torch.linalg.cholesky(covariance)
        return (root @ torch.randn(count, len(x), 1, dtype=x.dtype)).squeeze(-1)


def _check_draws(values: int) -> None:
    limits.ARRAY.check(values, "The number of values in these draws", "Draw fewer at a time.")


def _owner(kernel: torch.nn.Module, name: str) -> torch.nn.Module:
    owners = [part for part in kernel.modules() if hasattr(part, f"raw_{name}")]
    if len(owners) != 1:
        raise ValueError(
            f"{len(owners)} parts of the kernel have a hyperparameter {name!r}; exactly one must. "
            "For anything else, write a function target(x, num_samples)."
        )
    return owners[0]
