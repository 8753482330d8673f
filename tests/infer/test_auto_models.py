"""Width "auto" in larger models: other likelihoods, and several layers or outputs."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch import kernels
from pyro.contrib.autoname import scope

from pyro_gpprior import GPPriorBNN
from tests.helpers import (
    NOISE,
    assert_matches,
    cached_transfer,
    elliptical_slice,
    gp_draw,
    gp_posterior,
    gram,
    matern,
    points,
    rbf,
    regression,
    rms,
    scaled,
)
from tests.infer.auto_helpers import DRAWS, GRID, QUIET, auto, noisy, svi, values

LIKELIHOODS = {
    "classes": lambda f: dist.Bernoulli(logits=2 * f),
    "counts": lambda f: dist.Poisson((1 + f).exp()),
    "outliers": lambda f: dist.StudentT(3.0, f, 0.5),
    "a kink": lambda f: dist.Laplace(f, 0.5),
}


@pytest.mark.parametrize("case", LIKELIHOODS)
def test_other_likelihoods_match_elliptical_slice_sampling(case):
    x, f, observe = points(40), auto(matern()), LIKELIHOODS[case]
    y = observe(gp_draw(matern(), x)).sample()

    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", observe(f(x)), obs=y)

    joint = gram(matern(), torch.cat([x, GRID[:, None]]))
    root = torch.linalg.cholesky(joint + 1e-8 * torch.eye(len(joint)))
    chains = elliptical_slice(root, lambda f: observe(f[:, :40]).log_prob(y).sum(1), 300)[:, 40:]
    # The chains are correlated, and their error adds to that of the draws.
    assert_matches(values(svi(model, x, y), GRID), chains.mean(0), chains.std(0), 200)


def test_added_layers_and_components_each_get_their_own_posterior(data):
    (x, y), parts = data, (scaled(rbf(3.0), 0.5), matern(2.5, 0.7))
    f, g, both = auto(parts[0]), auto(parts[1], name="g"), auto(parts[0] + parts[1])

    def model(x, y=None, split=False):
        a, b = both.components(x) if split else (f(x), g(x))
        pyro.deterministic("first", a)
        pyro.sample("y", dist.Normal(a + b, NOISE).to_event(1), obs=y)

    joint = gram(parts[0], torch.cat([x, GRID]))
    joint[:30, :30] += gram(parts[1], x)
    for split in (False, True):
        options = {"model_kwargs": {"split": split}}
        draws = svi(model, x, y, **options).predict(GRID, **options, **QUIET)["first"]
        assert_matches(draws, *gp_posterior(joint, y), DRAWS)


def test_correlated_outputs_inform_each_other():
    kernel = kernels.MultitaskKernel(matern(), num_tasks=2, rank=1).double()
    x, f = points(25), auto(kernel)
    joint = gram(kernel, torch.cat([x, GRID[:, None]]))
    y = noisy(
        torch.linalg.cholesky(joint[:50, :50] + 1e-8 * torch.eye(50)) @ torch.randn(50).double()
    )

    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x), NOISE).to_event(1), obs=y)

    draws = values(svi(model, x, y.view(25, 2)), GRID)
    assert_matches(draws.flatten(1), *gp_posterior(joint, y), DRAWS)


def test_groups_and_scopes_each_get_their_own_function(data):
    (x, y), f = data, auto(matern())
    joint = gram(matern(), torch.cat([x, GRID]))

    def grouped(x, y=None):
        with pyro.plate("groups", 2, dim=-2), pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x), NOISE), obs=y)

    def scoped(arms):
        for name, rows in arms.items():
            with scope(prefix=name):
                regression(f)(*rows)

    draws = values(svi(grouped, x, torch.stack([y, -y])), GRID)
    assert_matches(draws[:, 1], *gp_posterior(joint, -y), DRAWS)
    posterior = svi(scoped, {"a": (x[:9], y[:9]), "b": (x, -y)})
    draws = posterior.predict({"b": (GRID,)}, **QUIET)["b/mean"]
    assert_matches(draws, *gp_posterior(joint, -y), DRAWS)


def test_one_draw_on_two_sets_of_rows_is_one_function(data):
    (x, y), f = data, auto(matern())

    def model(x, y, other_x, other_y):
        function = f.sample_function()
        pyro.sample("y", dist.Normal(function(x), NOISE).to_event(1), obs=y)
        pyro.sample("other", dist.Normal(function(other_x), NOISE).to_event(1), obs=other_y)

    posterior = svi(model, x[:11], y[:11], x[11:], y[11:])
    mean, sd = gp_posterior(gram(matern(), torch.cat([x, GRID])), y)
    assert_matches(values(posterior, GRID, None, GRID, None), mean, sd, DRAWS)


def test_a_layer_of_a_given_width_can_stand_beside_it(data):
    (x, y), f = data, auto(matern())
    g = GPPriorBNN(cached_transfer(rbf(), (-6, 6)), 32, name="g")
    posterior = svi(regression(lambda x: f(x) + g(x)), x, y)
    mean, sd = gp_posterior(gram(matern() + rbf(), torch.cat([x, GRID])), y)
    assert_matches(posterior.predict(GRID, **QUIET)["mean"], mean, sd, DRAWS)


@pytest.mark.slow
def test_a_layer_in_the_noise_matches_elliptical_slice_sampling():
    x, f, g = torch.linspace(-3, 3, 60).double(), auto(rbf(1.5)), auto(rbf(3.0), name="g")
    y = x.sin() + (0.3 * x - 1).exp() * torch.randn(60)

    def model(x, y=None):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x), (level + g(x)).exp()), obs=y)

    # With the mean integrated out, the chains move only the log noise. Its level follows exactly.
    def log_likelihood(v):
        return dist.MultivariateNormal(0 * y, covariance + (2 * v).exp().diag_embed()).log_prob(y)

    covariance, prior = gram(rbf(1.5), x), 1 + gram(rbf(3.0), x) + 1e-8 * torch.eye(60)
    total = elliptical_slice(torch.linalg.cholesky(prior), log_likelihood, 150, 16, 80)
    shares = torch.linalg.solve(prior, torch.ones_like(x))
    level = (total @ shares + (1 - shares.sum()).sqrt() * torch.randn(len(total)))[:, None]
    chains = torch.cat([level, total - level], 1)
    posterior = svi(model, x, y)
    draws = torch.cat([posterior.samples["level"][:, None], values(posterior, x, name="g")], 1)
    assert_matches(draws, chains.mean(0), chains.std(0), 100)


def test_beta_tempers_the_likelihood(data):
    x, y = data
    posterior = svi(regression(auto(matern())), x, y, beta=2.25)
    mean, sd = gp_posterior(gram(matern(), torch.cat([x, GRID])), y, 1.5 * NOISE)
    assert_matches(values(posterior, GRID), mean, sd, DRAWS)


def test_a_hierarchy_of_intercepts_is_integrated_out_with_the_layer(data):
    (x, y), f = data, auto(matern())

    def model(x, y=None):
        level = pyro.sample("level", dist.Normal(pyro.sample("centre", dist.Normal(0.0, 0.6)), 0.8))
        regression(lambda x: level + f(x))(x, y)

    posterior = svi(model, x, y, num_samples=300)
    assert posterior.method.startswith("SVI") and "anchors for 'f'" in posterior.method
    mean, sd = gp_posterior(gram(matern(), torch.cat([x, GRID])) + 1, y)
    assert_matches(posterior.predict(GRID, **QUIET)["mean"], mean, sd, 300)


@pytest.mark.slow
def test_a_layer_that_another_feeds_gets_frozen_units(data, xla):
    (x, y), f, g = data, auto(rbf(2.0)), auto(rbf(), name="g")
    posterior = svi(regression(lambda x: g(x + f(x))), x, y, num_samples=50)
    assert posterior.method.startswith("NUTS") and "'f' feeds a layer" in posterior.method
    assert "anchors for 'f'" in posterior.method and "frozen units for 'g'" in posterior.method
    assert rms(posterior.predict_moments(x, **QUIET)["mean"][0] - (1.5 * x).sin()) < NOISE
