"""First steps: transfer a prior, fit it with NUTS, and compare the result with an exact GP."""

import pyro
import pyro.distributions as dist
import torch
from gpytorch.kernels import MaternKernel

from pyro_gpprior import GPPriorBNN, run_nuts, transfer_prior

# Forty noisy rows, with a gap in the middle.
torch.manual_seed(0)
x = torch.cat([torch.linspace(-3, -1, 20), torch.linspace(1, 3, 20)])
y = torch.sin(1.5 * x) + 0.2 * torch.randn(40)

# The kernel says what the function should look like. The report says how well the network agrees.
kernel = MaternKernel(nu=2.5)
kernel.lengthscale = 1.0
prior = transfer_prior(kernel, domain=x)
print(prior.report)

# With one input and few rows, a frozen hidden layer is both the fastest and the closest.
f = GPPriorBNN(prior, width=128, name="f", freeze_hidden=True)


def model(x, y=None):
    noise = pyro.sample("noise", dist.HalfNormal(1.0))
    pyro.sample("y", f.marginal(x, noise), obs=y)


posterior = run_nuts(model, x, y)
print(posterior.summary())

# Prediction runs the same model at new inputs.
x_new = torch.linspace(-4, 4, 9)
mean, sd = posterior.predict_moments(x_new)["f.value"]

# The exact GP at the same noise, for comparison.
with torch.no_grad():
    noisy = kernel(x).to_dense() + posterior.samples["noise"].mean() ** 2 * torch.eye(len(x))
    cross = kernel(x, x_new).to_dense()
    gain = torch.linalg.solve(noisy, cross)
    gp_mean, gp_sd = gain.T @ y, (1 - (cross * gain).sum(0)).sqrt()

print(f"{'x':>5} {'network':>15} {'exact GP':>15}")
for row in zip(x_new, mean, sd, gp_mean, gp_sd, strict=True):
    print("{:5.1f} {:7.2f} +- {:4.2f} {:7.2f} +- {:4.2f}".format(*row))
