"""The methods that ``benchmarks.tables`` compares, each with one setting for every data set.

Each takes shuffled, standardised rows and returns a function from test inputs and targets to the
predictive mean, sd and log density. The sd includes the noise.
"""

import math

import gpytorch
import pyro
import pyro.distributions as dist
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from gpytorch.priors import LogNormalPrior
from sklearn.ensemble import HistGradientBoostingRegressor

from benchmarks import svgp
from benchmarks.common import rms, transfer
from pyro_gpprior import GPPriorBNN, run_svi

QUIET = {"disable_progbar": True}
# Above this many rows, an exact gradient costs too much for a line search.
LBFGS_ROWS = 2000


def gaussian(mean, sd, y):
    return mean, sd, dist.Normal(mean, sd).log_prob(y)


def our_model(x, width="auto"):
    columns = x.shape[1]
    f = GPPriorBNN(
        transfer(ScaleKernel(MaternKernel(nu=1.5, ard_num_dims=columns)), x),
        width,
        name="f",
        lengthscale=dist.LogNormal(math.log(columns) / 2, 1.0),
        outputscale=dist.LogNormal(0.0, 1.0),
    )

    def model(x, y=None):
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x), noise), obs=y)

    return model


def ours(x, y, width="auto"):
    """The public API with its defaults."""
    posterior = run_svi(our_model(x.float(), width), x.float(), y.float(), **QUIET)

    def predict(x, y):
        mean, sd = posterior.predict_moments(x.float(), return_sites=["y"], **QUIET)["y"]
        return mean, sd, posterior.log_predictive(x.float(), y.float(), **QUIET)

    return predict


class ExactGP(gpytorch.models.ExactGP):
    """The kernel of ``ours``, under the same priors."""

    def __init__(self, x, y):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        columns = x.shape[1]
        prior = LogNormalPrior(math.log(columns) / 2, 1.0)
        matern = MaternKernel(nu=1.5, ard_num_dims=columns, lengthscale_prior=prior)
        matern.lengthscale, self.likelihood.noise = math.sqrt(columns), 0.1
        self.kernel = ScaleKernel(matern, outputscale_prior=LogNormalPrior(0.0, 1.0))

    def forward(self, x):
        return gpytorch.distributions.MultivariateNormal(0 * x[:, 0], self.kernel(x))

    def loss_and_gradient(self):
        self.zero_grad()
        evidence = gpytorch.mlls.ExactMarginalLogLikelihood(self.likelihood, self)
        loss = -evidence(self(*self.train_inputs), self.train_targets)
        loss.backward()
        return loss.detach()


def descend(model, patience=10, most_steps=200):
    """Adam, with GPyTorch's own choice of solver, until the loss stops falling."""
    optimiser, losses = torch.optim.Adam(model.parameters(), 0.1), []
    while len(losses) < most_steps:
        losses.append(optimiser.step(model.loss_and_gradient).item())
        if len(losses) > patience and min(losses[-patience:]) > min(losses[:-patience]) - 1e-3:
            return


def exact_gp(x, y):
    """L-BFGS to convergence. On many rows that fits a subset, and Adam goes on with them all."""
    x, y = x.double(), y.double()
    model = ExactGP(x[:LBFGS_ROWS], y[:LBFGS_ROWS]).double()
    optimiser = torch.optim.LBFGS(
        model.parameters(), max_iter=200, tolerance_change=1e-6, line_search_fn="strong_wolfe"
    )
    with gpytorch.settings.max_cholesky_size(LBFGS_ROWS):
        optimiser.step(model.loss_and_gradient)
    if len(x) > LBFGS_ROWS:
        model.set_train_data(x, y, strict=False)
        descend(model)
    model.eval()

    @torch.no_grad()
    def predict(new, y):
        with gpytorch.settings.max_cholesky_size(len(x)):
            predictive = model.likelihood(model(new.double()))
            return gaussian(predictive.mean, predictive.stddev, y)

    # GPyTorch solves for the weights at its first prediction, and that is part of the fit.
    predict(x[:1], y[:1])
    return predict


def sparse_gp(x, y, seconds=60.0):
    """An SVGP that trains for ``seconds`` of CPU time, or for less below 6,000 rows."""
    x, y, seconds = x.float(), y.float(), seconds * min(1, len(x) / 6000)
    if len(x) > 1_000_000:
        size, tuned = 256, svgp.HOUSE_ELECTRIC
    else:
        # From a search on held-out training rows of kin40k and elevators, at 20 seconds a fit.
        size = min(len(x) // 2, max(128, round(64 * math.sqrt(seconds))))
        tuned = {"rate": 0.1, "natural_rate": 0.3, "batch_size": min(len(x), 1024)}
        tuned |= {"lengthscale": math.sqrt(x.shape[1]), "noise": 0.1}
    fitted = svgp.train(x, y, size, seconds, **tuned)
    return lambda x, y: gaussian(*svgp.moments(*fitted, x.float()), y)


def trees(x, y):
    """Boosted trees. Held-out rows stop them, and give one sd for every prediction."""
    held = min(len(x) // 10, 50_000)
    model = HistGradientBoostingRegressor(
        max_iter=10_000, early_stopping=True, n_iter_no_change=50, random_state=0
    )
    model.fit(x[held:].numpy(), y[held:].numpy(), X_val=x[:held].numpy(), y_val=y[:held].numpy())

    def mean(x):
        return torch.from_numpy(model.predict(x.numpy()))

    sd = rms(mean(x[:held]) - y[:held])
    return lambda x, y: gaussian(mean(x), sd, y)
