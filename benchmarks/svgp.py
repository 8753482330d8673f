"""GPyTorch's sparse variational GP, a peer in ``tables``."""

import math
import time

import gpytorch
import torch
from gpytorch import variational

# From a search on held-out training rows over both rates and the batch size.
HOUSE_ELECTRIC = {"rate": 0.05, "natural_rate": 0.01, "batch_size": 1024}


class SVGP(gpytorch.models.ApproximateGP):
    def __init__(self, inducing, lengthscale):
        guide = variational.NaturalVariationalDistribution(len(inducing))
        super().__init__(variational.VariationalStrategy(self, inducing, guide))
        matern = gpytorch.kernels.MaternKernel(nu=1.5, ard_num_dims=inducing.shape[1])
        matern.lengthscale = lengthscale
        self.kernel = gpytorch.kernels.ScaleKernel(matern)

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(0 * x[:, 0], self.kernel(x))


def train(
    x,
    y,
    size,
    seconds,
    *,
    rate,
    natural_rate,
    batch_size,
    lengthscale=10.0,
    noise=0.01,
):
    """The model and its likelihood after ``seconds`` of CPU time.

    Natural gradients move the inducing values, and Adam the rest. Both decay over ``seconds``.
    The starting ``lengthscale`` and ``noise`` variance suit HouseElectric unless they are given.
    """
    torch.manual_seed(0)
    model = SVGP(x[:size].clone(), lengthscale)
    likelihood = gpytorch.likelihoods.GaussianLikelihood()
    likelihood.noise = noise
    elbo = gpytorch.mlls.VariationalELBO(likelihood, model, len(x))
    optimisers = {
        gpytorch.optim.NGD(model.variational_parameters(), len(x)): natural_rate,
        torch.optim.Adam([*model.hyperparameters(), *likelihood.parameters()]): rate,
    }
    start = time.process_time()
    while (spent := time.process_time() - start) < seconds:
        rows = torch.randint(len(x), (batch_size,))
        (-elbo(model(x[rows]), y[rows])).backward()
        for optimiser, peak in optimisers.items():
            optimiser.param_groups[0]["lr"] = peak * (1 + math.cos(math.pi * spent / seconds)) / 2
            optimiser.step()
            optimiser.zero_grad()
    return model.eval(), likelihood


@torch.no_grad()
def moments(model, likelihood, x):
    parts = []
    for part in x.split(4096):
        predictive = likelihood(model(part))
        parts.append(torch.stack([predictive.mean, predictive.stddev]))
    return torch.cat(parts, 1)
