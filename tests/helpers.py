"""References that share no code with the package."""

import io
import pickle
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch import kernels

import pyro_gpprior

NOISE = 0.2

transfer = partial(pyro_gpprior.transfer_prior, disable_progbar=True)
svi = partial(pyro_gpprior.run_svi, disable_progbar=True)
nuts = partial(pyro_gpprior.run_nuts, disable_progbar=True, parallel=False)


def slow(*values):
    """One case of a test, for the slow tier."""
    return pytest.param(*values, marks=pytest.mark.slow)


class _ByValue(pickle.Pickler):
    """Leaves out tensors' addresses and hooks' serial numbers, in which equal kernels differ."""

    def reducer_override(self, value):
        if isinstance(value, torch.Tensor):
            return tuple, ((value.dtype, tuple(value.shape), value.tolist()),)
        if isinstance(value, torch.nn.Module):
            return type(value), (), {k: v for k, v in vars(value).items() if "hooks" not in k}
        return NotImplemented


_PRIORS = {}


def cached_transfer(*args, **options):
    """For a test of the prior, which is immutable. A test of the call itself needs ``transfer``."""
    call = io.BytesIO()
    _ByValue(call).dump((args, options))
    if (key := call.getvalue()) not in _PRIORS:
        _PRIORS[key] = transfer(*args, **options)
    return _PRIORS[key]


def with_values(kernel, **values):
    kernel = kernel.double()
    for name, value in values.items():
        setattr(kernel, name, value)
    return kernel


def rbf(lengthscale=1.0, **options):
    return with_values(kernels.RBFKernel(**options), lengthscale=lengthscale)


def matern(nu=2.5, lengthscale=1.0, **options):
    return with_values(kernels.MaternKernel(**options), nu=nu, lengthscale=lengthscale)


def scaled(kernel, outputscale):
    return with_values(kernels.ScaleKernel(kernel), outputscale=outputscale)


def points(count, dim=1, half=3.0):
    return half * (2 * torch.rand(count, dim, dtype=torch.float64) - 1)


@torch.no_grad()
def gram(kernel, x):
    """GPyTorch's own matrix. The extra row keeps products off its inexact low-rank path."""
    matrix = kernel(x, torch.cat([x, x[:1]])).to_dense()
    return matrix[:, : len(matrix)]


def error(got, wanted):
    return float((got - wanted).norm() / wanted.norm())


def rms(residuals):
    """Unlike their standard deviation, this counts a bias."""
    return float((residuals**2).mean() ** 0.5)


def assert_covariance(draws, covariance, sigmas=5):
    """Every entry within Monte Carlo error, which is estimated from the draws' own products."""
    draws = draws.double().flatten(1)
    mean = draws.T @ draws / len(draws)
    variance = draws.square().T @ draws.square() / len(draws) - mean.square()
    assert mean.numel() and mean.shape == covariance.shape
    standard_error = (variance / len(draws)).sqrt()
    # One wild draw would otherwise widen the tolerance enough to excuse itself.
    assert (standard_error.diagonal() < 0.1 * covariance.diagonal()).all()
    assert ((mean - covariance).abs() <= sigmas * standard_error + 1e-9).all()


def gp_posterior(joint, y, noise=NOISE):
    """The mean and sd at the points after the first ``len(y)`` of a joint covariance."""
    n = len(y)
    gain = joint[n:, :n] @ torch.linalg.inv(joint[:n, :n] + noise**2 * torch.eye(n))
    return gain @ y, (joint[n:, n:] - gain @ joint[:n, n:]).diagonal().sqrt()


def assert_matches(draws, mean, sd, ess, sigmas=4.5):
    """A Gaussian's mean and sd, to within the errors of ``ess`` independent draws."""
    assert draws.numel() and ess >= 25  # With fewer, the tolerance nears a whole sd.
    assert ((draws.mean(0) - mean).abs() <= sigmas * sd / ess**0.5).all()
    assert ((draws.std(0) / sd - 1).abs() <= sigmas / (2 * ess) ** 0.5).all()


def assert_finds_the_noise(draws, added):
    """Draws of a noise scale, against the noise that was added. Its prior is far wider."""
    # The fitted function uses up some of the rows, so this counts only half of them.
    sd = rms(added) / len(added) ** 0.5
    assert abs(draws.mean() - rms(added)) < 3 * sd and 0.5 * sd < draws.std() < 1.5 * sd


def regression(f, noise=NOISE):
    """The usual model. ``noise=None`` samples it."""

    def model(x, y=None):
        scale = pyro.sample("noise", dist.HalfNormal(1.0)) if noise is None else noise
        with pyro.plate("data", len(x)):
            mean = pyro.deterministic("mean", f(x), event_dim=0)
            pyro.sample("y", dist.Normal(mean, scale), obs=y)

    return model


def marginal(f, noise=NOISE):
    def model(x, y=None):
        scale = pyro.sample("noise", dist.HalfNormal(1.0)) if noise is None else noise
        pyro.sample("y", f.marginal(x, scale), obs=y)

    return model


def normal_mean(y=None, rows=None):
    """A conjugate model: the posterior is N(sum(y) / (n + 1), 1 / (n + 1))."""
    zero = torch.zeros((), device=None if y is None else y.device)
    mu = pyro.sample("mu", dist.Normal(zero, 1.0))
    with pyro.plate("data", rows or len(y)):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def counts_with_a_level(prior, beta=1.0):
    """Counts so large that their logs are Gaussian, and the exact posterior of the intercept."""
    x, f = (
        torch.linspace(-3, 3, 20).double(),
        pyro_gpprior.GPPriorBNN(prior, 16, freeze_hidden=True),
    )
    y = (6 + x.sin()).exp().round()

    def model(x, y=None):
        level = pyro.sample("level", dist.Normal(6.0, 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Poisson((level + f(x)).exp()), obs=y)

    weights = torch.linalg.solve(f.covariance(x) + torch.diag(beta / y), torch.ones_like(y))
    precision = 1 + weights.sum()
    return model, (x, y), (6 + weights @ y.log()) / precision, precision**-0.5


def latent_names(trace):
    return {
        name
        for name in trace.stochastic_nodes
        if not pyro.poutine.util.site_is_subsample(trace.nodes[name])
    }


class Wiggle(torch.nn.Module):
    """A user's activation."""

    def __init__(self, size=2):
        super().__init__()
        self.rates = torch.nn.Parameter(torch.linspace(0.5, 1.5, size))

    def forward(self, u):
        return torch.sin(u[..., None] * self.rates + 0.5).sum(-1)


def elliptical_slice(root, log_likelihood, count, chains=64, warmup=200):
    """Draws of ``root @ white`` under a likelihood, by Murray et al.'s sampler on many chains."""

    def prior():
        return torch.randn(chains, root.shape[1], dtype=root.dtype) @ root.T

    f, draws = 0.1 * prior(), []
    for _ in range(warmup + count):
        other, bar = prior(), log_likelihood(f) + torch.rand(chains).log()
        angle = 2 * torch.pi * torch.rand(chains)
        low, high, is_open = angle - 2 * torch.pi, angle, torch.ones(chains, dtype=torch.bool)
        while is_open.any():
            trial = f * angle.cos()[:, None] + other * angle.sin()[:, None]
            is_taken = is_open & (log_likelihood(trial) > bar)
            f, is_open = torch.where(is_taken[:, None], trial, f), is_open & ~is_taken
            low, high = torch.where(angle < 0, angle, low), torch.where(angle < 0, high, angle)
            angle = low + (high - low) * torch.rand(chains)
        draws.append(f)
    return torch.cat(draws[warmup:])


def gp_draw(kernel, x):
    covariance = gram(kernel, x) + 1e-8 * torch.eye(len(x))
    return torch.linalg.cholesky(covariance) @ torch.randn(len(x), dtype=torch.float64)


def skip_if_solve_factors_the_transpose():
    """As an old torch does. The runners' check of the gradient then rejects the form in XLA."""
    a = torch.tensor([[2.0, 1.0], [0.0, 3.0]])
    if not torch.ops.aten._linalg_solve_ex(a, a)[1].equal(torch.linalg.lu_factor(a)[0]):
        pytest.skip("This torch's solve keeps the LU factors of the transpose.")
