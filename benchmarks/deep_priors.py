"""The deep-network priors of Tran et al. (2022), written from their published description.

Each is a tanh network whose layers compute ``h W / sqrt(fan_in) + b``, with a learned prior on
every ``W`` and ``b``. Their randomness is in Pyro sites, so that NUTS can sample their posteriors.

They are fitted by the closed-form 2-Wasserstein distance on sample moments, not by the original
1-Wasserstein dual. In a minute on one thread, a critic with a gradient penalty left the flow prior
far from the target. For the other two it traded about 1% lower transport distances for less
variance and a higher RBF MMD.
"""

import math
from collections.abc import Callable
from itertools import pairwise

import pyro
import pyro.distributions as dist
import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn


class GaussianWeights(nn.Module):
    """Independent zero-mean normals that share one learned scale."""

    def __init__(self, name: str, size: int) -> None:
        super().__init__()
        self.name, self.size = name, size
        self.log_scale = nn.Parameter(torch.zeros(()))

    def forward(self, num_draws: int) -> Tensor:
        return self.log_scale.exp() * self.standard(num_draws)

    def standard(self, num_draws: int) -> Tensor:
        return pyro.sample(
            self.name, dist.Normal(0.0, 1.0).expand([num_draws, self.size]).to_event()
        )


class HierarchicalWeights(GaussianWeights):
    """Normals that share an inverse-gamma variance, redrawn for each network.

    The rate is ``shape * scale ** 2``, so that the shape can move without changing the scale.
    """

    def __init__(self, name: str, size: int) -> None:
        super().__init__(name, size)
        self.log_shape = nn.Parameter(torch.tensor(math.log(10.0)))

    def forward(self, num_draws: int) -> Tensor:
        shape = self.log_shape.exp()
        precision = dist.Gamma(shape, shape).expand([num_draws, 1]).to_event()
        return super().forward(num_draws) * pyro.sample(f"{self.name}_precision", precision).rsqrt()


class FlowWeights(GaussianWeights):
    """Normals through planar flows, ``z + u tanh(w . z + b)``, then an affine map per weight."""

    def __init__(self, name: str, size: int, num_flows: int = 4) -> None:
        super().__init__(name, size)
        self.u = nn.Parameter(0.1 * torch.randn(num_flows, size))
        self.w = nn.Parameter(torch.randn(num_flows, size))
        self.b = nn.Parameter(torch.zeros(num_flows))
        self.loc = nn.Parameter(torch.zeros(size))
        self.log_relative_scale = nn.Parameter(torch.zeros(size))

    def forward(self, num_draws: int) -> Tensor:
        z = self.standard(num_draws)
        # Dividing by the root of the size lets one learning rate serve every layer.
        root = math.sqrt(self.size)
        for u, w, b in zip(self.u / root, self.w / root, self.b, strict=True):
            slope = u @ w
            # The flow is invertible while u . w > -1.
            u = u + (nn.functional.elu(slope) - slope) * w / (w @ w)
            z = torch.addr(z, torch.tanh(z @ w + b), u)
        scale = self.log_scale.exp()
        return torch.addcmul(scale * self.loc, z, scale * self.log_relative_scale.exp())


class DeepPrior(nn.Module):
    """A distribution over tanh networks with one input and one output."""

    def __init__(
        self, family: Callable[[str, int], nn.Module], depth: int, width: int = 50
    ) -> None:
        super().__init__()
        layers = list(enumerate(pairwise([1, *[width] * depth, 1])))
        self.weights = nn.ModuleList(family(f"weight_{i}", m * n) for i, (m, n) in layers)
        self.biases = nn.ModuleList(family(f"bias_{i}", n) for i, (_, n) in layers)

    def forward(self, x: Tensor, num_draws: int) -> Tensor:
        """Function draws, ``(num_draws, points)``, at inputs ``(points,)``."""
        h = x.float()[:, None].expand(num_draws, -1, -1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            fan_in = h.shape[-1]
            h = torch.baddbmm(
                bias(num_draws)[:, None],
                h.tanh() if layer else h,
                weight(num_draws).view(num_draws, fan_in, -1),
                alpha=fan_in**-0.5,
            )
        return h.squeeze(-1)


# Name to the family of weight priors and the number of hidden layers.
BASELINES = {
    "Gaussian": (GaussianWeights, 3),
    "hierarchical": (HierarchicalWeights, 3),
    "normalising flow": (FlowWeights, 2),
}


@torch.no_grad()
def covariance_root(kernel: Kernel, x: Tensor) -> Tensor:
    """A dense ``R`` with ``R R^T = kernel(x)``; a smooth kernel is too singular for Cholesky."""
    values, vectors = torch.linalg.eigh(kernel(x.double()).to_dense())
    return vectors * values.clamp(min=0).sqrt()


def squared_wasserstein(draws: Tensor, root: Tensor) -> Tensor:
    """Squared 2-Wasserstein distance from the draws' Gaussian fit to ``N(0, root root^T)``."""
    mean = draws.mean(0)
    centred = (draws - mean) / math.sqrt(len(draws) - 1)
    # The nuclear norm is the trace of the matrix root, with finite gradients at low rank.
    overlap = torch.linalg.svdvals(centred @ root).sum()
    return mean.square().sum() + centred.square().sum() + root.square().sum() - 2 * overlap


def fit_deep_prior(
    name: str,
    kernel: Kernel,
    domain: tuple[float, float],
    *,
    num_steps: int = 1500,
    num_draws: int = 256,
    num_points: int = 32,
    learning_rate: float = 0.08,
    seed: int = 0,
) -> DeepPrior:
    """Fit one of ``BASELINES`` to the zero-mean GP of a float64 kernel on ``(low, high)``."""
    low, high = domain
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        prior = DeepPrior(*BASELINES[name])
        optimiser = torch.optim.Adam(prior.parameters(), learning_rate, betas=(0.9, 0.99))
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, num_steps)
        for _ in range(num_steps):
            # One point in each of equal bins covers the domain with few points.
            x = (
                low
                + (high - low) * (torch.arange(num_points) + torch.rand(num_points)) / num_points
            )
            loss = squared_wasserstein(prior(x, num_draws).double(), covariance_root(kernel, x))
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
    return prior.requires_grad_(False)
