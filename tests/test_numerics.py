"""Extreme values give a right answer or a clear message, and large requests are refused."""

import math
import warnings

import pytest
import torch
from gpytorch import kernels

from pyro_gpprior import GPPriorBNN, metrics
from pyro_gpprior.distributions import HierarchicalGP, MarginalNormal
from tests.helpers import (
    error,
    gram,
    marginal,
    nuts,
    rbf,
    regression,
    rms,
    svi,
    transfer,
    with_values,
)

LINE = torch.linspace(-3, 3, 25).double()


@pytest.mark.parametrize("width", [16, 64])
def test_the_marginal_is_exact_at_a_millionth_of_the_signal(width, rbf_prior):
    noise, x = 1e-6, torch.cat([LINE, LINE[:5]])
    features = GPPriorBNN(rbf_prior, width, freeze_hidden=True).marginal(x, 1.0).features
    y = features @ torch.randn(width).double() + noise * torch.randn(len(x))
    vectors, values, _ = torch.linalg.svd(features)
    variances = torch.nn.functional.pad(values, (0, len(x) - len(values))) ** 2 + noise**2
    exact = -((vectors.T @ y) ** 2 / variances + (math.tau * variances).log()).sum() / 2
    fn = MarginalNormal(features, noise)
    assert abs(fn.log_prob(y) - exact) < 0.01
    assert rms(fn.sample_weights(y, (50,)) @ features.T - y) < 2 * noise


@pytest.mark.parametrize("run", [svi, nuts])
@pytest.mark.parametrize("model", [marginal, regression])
def test_noise_below_what_float64_resolves_is_refused(run, model, rbf_prior):
    f = GPPriorBNN(rbf_prior, 32, freeze_hidden=True)
    with pytest.raises(torch.linalg.LinAlgError, match="Raise the noise"):
        run(model(f, 1e-9), LINE, LINE.sin())


def test_the_only_jitter_is_stated_and_is_that_large():
    target = HierarchicalGP(rbf())
    assert "jitter=1e-08" in repr(target)
    draws = target(torch.zeros(2).double(), 4000)
    assert abs(rms(draws.diff()) ** 2 / (2 * target.jitter) - 1) < 5 * math.sqrt(2 / 4000)


FAR = [
    rbf(),
    with_values(kernels.PeriodicKernel(), period_length=2.0),
    with_values(kernels.CosineKernel(), period_length=2.0),
    kernels.SpectralMixtureKernel(1).double(),
]


@pytest.mark.parametrize("kernel", FAR, ids=lambda kernel: type(kernel).__name__)
def test_float32_a_million_lengthscales_from_the_origin(kernel):
    x = (LINE + 1e6).float()
    near, far = transfer(kernel, (-3, 3)), transfer(kernel, x)
    weights = far.weight_dist(64).sample()
    with pytest.warns(UserWarning, match="Keep x in float64"):
        rounded = far.evaluate(x, weights)
    with warnings.catch_warnings(action="error"):
        assert error(rounded, far.evaluate(x.double(), weights)) < 1e-4
        for prior in (near, far):
            assert error(prior.covariance(x), gram(kernel, LINE[:, None])) < 0.01
        GPPriorBNN(near, 8)(x.double())
    for freeze_hidden in (True, False):
        with pytest.warns(UserWarning, match="Keep x in float64"):
            GPPriorBNN(near, 8, freeze_hidden=freeze_hidden)(x)


@pytest.mark.parametrize(
    ("x", "scale"), [(torch.linspace(1958, 2020, 50), 1.0), (738_000 + torch.arange(50), 7.0)]
)
def test_years_and_whole_days_in_float32_are_fine(x, scale):
    prior = transfer(rbf(scale) + with_values(kernels.PeriodicKernel(), period_length=scale), x)
    weights = prior.weight_dist(64).sample()
    assert error(prior.evaluate(x, weights), prior.evaluate(x.double(), weights)) < 1e-3


def test_a_covariance_in_chunks_is_the_kernels(rbf_prior):
    x = torch.linspace(-3, 3, 1500).double()
    got = rbf_prior.covariance(x, x.flip(0))
    assert (got - torch.exp(-((x[:, None] - x.flip(0)) ** 2) / 2)).abs().max() < 1e-4


MANY = torch.zeros(()).expand(1_100_000, 1)


@pytest.mark.parametrize(
    ("request_", "alternative"),
    [
        (lambda prior: prior.covariance(MANY), "a block at a time"),
        (lambda prior: prior.as_kernel()(MANY).to_dense(), "a block at a time"),
        (lambda prior: GPPriorBNN(prior, freeze_hidden=True).covariance(MANY), "a block at a time"),
        (lambda prior: GPPriorBNN(prior).marginal(MANY, 1.0), "batch_size"),
        (lambda prior: HierarchicalGP(rbf())(MANY, 1), "fewer rows"),
        (lambda prior: transfer(rbf(), (0, 1), num_points=10**6), "The default serves"),
        (lambda prior: metrics.wasserstein(MANY, MANY, order=1), "a few thousand draws"),
        (lambda prior: metrics.mmd(MANY, MANY[:2], kernel="rbf"), "a few thousand draws"),
    ],
)
def test_a_huge_matrix_is_refused_with_the_alternative(request_, alternative, rbf_prior):
    with pytest.raises(ValueError, match=alternative):
        request_(rbf_prior)
