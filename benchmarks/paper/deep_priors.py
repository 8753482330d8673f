"""The deep-network priors of Tran et al. (2022), written from their published description.

Each is a network whose layers compute ``h W / sqrt(fan_in) + b``, with a learned prior on every
``W`` and ``b``. Their randomness is in Pyro sites, so that NUTS can sample their posteriors.

They are fitted by the closed-form 2-Wasserstein distance on sample moments, not by the original
1-Wasserstein dual, whose critic needs far more steps.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import pyro
import pyro.distributions as dist
import torch
from gpytorch.kernels import Kernel
from torch import Tensor, nn

from benchmarks.common import rbf
from benchmarks.paper.keeping import kept

# The 1-D task's target, in standardised units.
KERNEL = rbf(0.6).requires_grad_(False)
DOMAIN = (-4.17, 2.45)


class GaussianWeights(nn.Module):
    """Independent zero-mean normals that share one learned scale."""

    num_steps, learning_rate = 200, 0.1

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

    num_steps, learning_rate = 300, 0.05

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
        u, w = self.u / math.sqrt(self.size), self.w / math.sqrt(self.size)
        slope = (u * w).sum(1, keepdim=True)
        # The flow is invertible while u . w > -1.
        u = u + (nn.functional.elu(slope) - slope) * w / w.square().sum(1, keepdim=True)
        # A flow sees the earlier ones only through u . w, so z is read once for all of them.
        start, effects = torch.addmm(self.b, z, w.T), (u @ w.T).triu(1)
        gates = start.tanh()
        for _ in range(len(u) - 1):
            gates = torch.addmm(start, gates, effects).tanh()
        z, scale = torch.addmm(z, gates, u), self.log_scale.exp()
        return torch.addcmul(scale * self.loc, z, scale * self.log_relative_scale.exp())


# A "cold flow" starts at about standard normals. Its means are then at a saddle point, which a
# deep network leaves only slowly. A "flow" starts near one random network.
FAMILIES = {
    "Gaussian": GaussianWeights,
    "hierarchical": HierarchicalWeights,
    "flow": FlowWeights,
    "cold flow": FlowWeights,
}
ACTIVATIONS = {
    "tanh": torch.tanh,
    "rbf": lambda u: torch.exp(-u.square()),
    "relu": torch.relu,
}


class Design(NamedTuple):
    """``depth`` counts the hidden layers."""

    family: str
    depth: int
    activation: str = "tanh"
    width: int = 50

    def __str__(self) -> str:
        return f"{self.family}, {self.activation}, {self.depth} x {self.width}"


# Those of Figure 1 and of Tables 3 and 4.
BASELINES = [Design("Gaussian", 3), Design("hierarchical", 3), Design("flow", 2)]


class DeepPrior(nn.Module):
    """A distribution over networks with one input and one output."""

    def __init__(self, design: Design) -> None:
        super().__init__()
        family, self.activation = FAMILIES[design.family], ACTIVATIONS[design.activation]
        layers = list(enumerate(pairwise([1, *[design.width] * design.depth, 1])))
        self.weights = nn.ModuleList(family(f"weight_{i}", m * n) for i, (m, n) in layers)
        self.biases = nn.ModuleList(family(f"bias_{i}", n) for i, (_, n) in layers)
        if design.family == "flow":
            for hidden in (*self.weights[:-1], *self.biases[:-1]):
                nn.init.normal_(hidden.loc)
                nn.init.constant_(hidden.log_relative_scale, math.log(0.1))

    def forward(self, x: Tensor, num_draws: int) -> Tensor:
        """Function draws, ``(num_draws, points)``, at inputs ``(points, 1)``."""
        h = x.float().expand(num_draws, -1, -1)
        for layer, (weight, bias) in enumerate(zip(self.weights, self.biases, strict=True)):
            fan_in = h.shape[-1]
            h = torch.baddbmm(
                bias(num_draws)[:, None],
                self.activation(h) if layer else h,
                weight(num_draws).view(num_draws, fan_in, -1),
                alpha=fan_in**-0.5,
            )
        return h.squeeze(-1)


def matrix_root(covariance: Tensor) -> Tensor:
    """A dense ``R`` with ``R R^T = covariance``; a smooth kernel is too singular for Cholesky."""
    values, vectors = torch.linalg.eigh(covariance)
    return vectors * values.clamp(min=0).sqrt()


def squared_wasserstein(draws: Tensor, root: Tensor) -> Tensor:
    """Squared 2-Wasserstein distance from the draws' Gaussian fit to ``N(0, root root^T)``."""
    mean = draws.mean(0)
    centred = (draws - mean) / math.sqrt(len(draws) - 1)
    # The nuclear norm is the trace of the matrix root, with finite gradients at low rank.
    overlap = torch.linalg.svdvals(centred @ root).sum()
    return mean.square().sum() + centred.square().sum() + root.square().sum() - 2 * overlap


def fit(prior: DeepPrior, kernel: Kernel, num_draws: int = 128, num_points: int = 24) -> None:
    """Fit it to the zero-mean GP of a float64 kernel on ``DOMAIN``."""
    (low, high), family = DOMAIN, prior.weights[0]
    optimiser = torch.optim.Adam(prior.parameters(), family.learning_rate, (0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, family.num_steps)
    for _ in range(family.num_steps):
        # One point in each of equal bins covers the domain with few points.
        shares = (torch.arange(num_points) + torch.rand(num_points)) / num_points
        x = (low + (high - low) * shares.double())[:, None]
        loss = squared_wasserstein(prior(x, num_draws).double(), matrix_root(kernel.forward(x, x)))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()


def deep_prior(design: Design, keep: str = "") -> DeepPrior:
    """The prior of that design, fitted to the 1-D task's GP."""

    def fitted_values():
        with pyro.validation_enabled(False):
            fit(prior, KERNEL)
        return prior.state_dict()

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        prior = DeepPrior(design)
        prior.load_state_dict(kept(keep, f"prior of {design}", fitted_values))
    return prior.requires_grad_(False)
