"""The NumPyro layer of width "auto", against GPyTorch's matrices and the exact GP."""

import warnings

import gpytorch.kernels as gk
import numpy as np
import pytest
import torch
from pyro.nn import PyroParam
from scipy.stats import multivariate_normal

from tests.helpers import (
    NOISE,
    assert_covariance,
    assert_matches,
    cached_transfer,
    gp_posterior,
    gram,
    matern,
    rbf,
    scaled,
    slow,
)

pytest.importorskip("numpyro")

from tests.test_numpyro import (  # noqa: F401 (the fixtures)
    KEY,
    X,
    Y,
    nuts_draws,
    prior_for,
    quick_compilation,
    x64,
)

# isort: split
import jax
import numpyro
import numpyro.distributions as dist
from numpyro import handlers
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import Predictive

from pyro_gpprior.numpyro import GPPriorBNN

pytestmark = pytest.mark.filterwarnings("ignore:This prior is not stationary")

NEW = np.array([-1.2, 0.1, 2.5, 30.0])
JOINT = np.concatenate([X, NEW])


def tensor(value):
    return torch.tensor(np.array(value), dtype=torch.float64)


def regression(f):
    return lambda x, y=None: numpyro.sample("y", f.marginal(x, NOISE), obs=y)


def predict(model, draws, x):
    return jax.jit(lambda draws, x: Predictive(model, draws)(KEY, x))(draws, x)


def test_the_marginal_of_sums_and_products_is_gpytorchs():
    ard = scaled(rbf(torch.tensor([0.7, 1.0, 2.0]), ard_num_dims=3), 2.0)
    waves = rbf(1.5, active_dims=[0]) * gk.CosineKernel(active_dims=[1])
    kernel = (ard + waves + gk.LinearKernel()).double()
    f = GPPriorBNN(cached_transfer(kernel, (-1, 3), input_dim=3), "auto")
    x, noise = np.random.default_rng(0).uniform(-1, 3, (9, 3)), np.linspace(0.1, 0.3, 9)

    @jax.jit
    def ours(x):
        with handlers.trace() as trace:
            marginal = f.marginal(x, noise, X)
        assert not trace
        return marginal.log_prob(Y), marginal.variance, marginal.sample(KEY, (4000,))

    log_prob, variance, draws = ours(x)
    covariance = gram(kernel, tensor(x)) + tensor(noise**2).diag()
    assert log_prob == pytest.approx(multivariate_normal(X, covariance).logpdf(Y), abs=0.01)
    np.testing.assert_allclose(variance, covariance.diagonal(), rtol=1e-3)
    assert_covariance(tensor(draws - X), covariance)


@pytest.mark.parametrize("case", ["tanh", slow("hypernetwork")])
def test_the_marginal_has_the_priors_covariance(case):
    prior = prior_for(case)
    values = {name: 1.2 * value.numpy() for name, value in prior.hyperparameters.items()}
    f = GPPriorBNN(prior, "auto")
    actual = jax.jit(lambda values: f.marginal(X, NOISE, **values).gram)(values)
    wanted = np.array(f.covariance(X, **values))
    # Without a closed form, the kernel is an average over 2,048 evenly spread units.
    np.testing.assert_allclose(actual, wanted, atol=0.01 * wanted.max())


def test_a_params_gradient_is_gpytorchs_over_several_chunks_of_rows(rbf_prior):
    f = GPPriorBNN(rbf_prior, "auto", lengthscale=PyroParam(1.0))
    x = np.linspace(-3, 3, 300)
    y, kernel = np.sin(4 * x), rbf(0.7)
    covariance = kernel(tensor(x)).to_dense() + NOISE**2 * torch.eye(300)
    wanted = torch.distributions.MultivariateNormal(0 * tensor(y), covariance).log_prob(tensor(y))
    wanted.backward()

    def log_prob(raw):
        with handlers.substitute(data={"bnn.lengthscale": jax.nn.softplus(raw)}):
            return f.marginal(x, NOISE).log_prob(y)

    value, slope = jax.jit(jax.value_and_grad(log_prob))(kernel.raw_lengthscale.item())
    assert float(value) == pytest.approx(wanted.item(), abs=0.05)
    assert float(slope) == pytest.approx(kernel.raw_lengthscale.grad.item(), rel=0.01)


def test_float32_is_accurate_for_a_rough_kernel():
    """Distances from products would lose the digits that a rough kernel in 3-D depends on."""
    f = GPPriorBNN(cached_transfer(matern(0.5), (-30, 30), input_dim=3), "auto")
    rng = np.random.default_rng(0)
    x = rng.uniform(-30, 30, (4, 1, 3)) + 0.01 * rng.normal(size=(4, 8, 3))
    x, y = x.reshape(32, 3), 0.1 * rng.normal(size=32)
    log_prob = jax.jit(lambda: f.marginal(x, 0.05).log_prob(y))
    wanted = float(log_prob())
    with jax.enable_x64(False):
        assert float(log_prob()) == pytest.approx(wanted, abs=0.01)


def test_float32_warns_unless_a_sampler_would_reject_the_noise(rbf_prior):
    f, x = GPPriorBNN(rbf_prior, "auto"), np.linspace(-3, 3, 64)
    log_prob = jax.jit(lambda noise, y: f.marginal(x, noise).log_prob(y))
    with jax.enable_x64(False):
        assert np.isfinite([log_prob(0.05, np.sin(x)), log_prob(0.002, np.sin(40 * x))]).all()
        jax.effects_barrier()
        with pytest.warns(UserWarning, match="enable_x64"):
            log_prob(0.002, np.sin(x))
            jax.effects_barrier()


def test_draws_are_the_exact_gps_for_each_group_under_a_scope(matern_prior):
    f, sizes = GPPriorBNN(matern_prior, "auto"), np.array([[0.6], [1.5]])

    def model(x, y=None):
        with handlers.scope(prefix="s"), numpyro.plate("groups", 2, dim=-2):
            numpyro.sample("y", f.marginal(x, NOISE, 3.0, lengthscale=sizes), obs=y)

    y = np.stack([Y, -Y])
    draws = f.with_output_weights(KEY, model, {}, X, 3 + y[:, None], num_samples=1000)
    predicted = predict(model, draws, NEW)
    for group, size in enumerate(sizes[:, 0]):
        mean, sd = gp_posterior(gram(matern(2.5, size), tensor(JOINT)), tensor(y[group]))
        assert_matches(tensor(predicted["s/bnn.value"][:, group]), mean, sd, 1000)
        observed = tensor(predicted["s/y"][:, group, 0])
        assert_matches(observed, 3 + mean, (sd**2 + NOISE**2).sqrt(), 1000)


def test_a_completed_draw_is_one_function_with_exact_components():
    kernels = [rbf(0.8), gk.LinearKernel().double()]
    f = GPPriorBNN(cached_transfer(kernels[0] + kernels[1], (-3, 3)), "auto")
    draws = f.with_output_weights(KEY, regression(f), {}, X, Y + X, num_samples=1000)

    def model(x):
        with numpyro.plate("rows", len(x)):
            function = f.sample_function()
        numpyro.deterministic("parts", jax.numpy.stack(function.components(x)))
        numpyro.deterministic("some", function(x[1:3]))

    predicted = predict(model, draws, NEW)
    np.testing.assert_allclose(predicted["some"], predicted["parts"].sum(1)[:, 1:3], atol=1e-9)
    for index, kernel in enumerate(kernels):
        joint = gram(kernel, tensor(JOINT))
        joint[:9, :9] += gram(kernels[1 - index], tensor(X))
        mean, sd = gp_posterior(joint, tensor(Y + X))
        assert_matches(tensor(predicted["parts"][:, index]), mean, sd, 1000)


@pytest.mark.slow
def test_draws_with_an_output_bias_and_no_closed_form():
    f = GPPriorBNN(prior_for("tanh"), "auto")
    draws = f.with_output_weights(KEY, regression(f), {}, X, Y + 2, num_samples=500)
    assert "bnn.output_bias" in draws
    values = predict(lambda x: numpyro.deterministic("f", f(x)), draws, NEW[:3])["f"]
    mean, sd = gp_posterior(tensor(f.covariance(JOINT[:-1])), tensor(Y + 2))
    assert_matches(tensor(values), mean, sd, 500)


@pytest.mark.slow
def test_timestamps_survive_in_float32_draws():
    f = GPPriorBNN(cached_transfer(rbf(), 1.7e9 + X), "auto")
    with jax.enable_x64(False):
        draws = f.with_output_weights(KEY, regression(f), {}, 1.7e9 + X, Y, num_samples=500)
        values = jax.jit(lambda: Predictive(regression(f), draws)(KEY, 1.7e9 + NEW))()["bnn.value"]
    assert values.dtype == np.float32
    assert_matches(tensor(values), *gp_posterior(gram(rbf(), tensor(JOINT)), tensor(Y)), 500)


@pytest.mark.slow
def test_nuts_moves_only_the_hyperparameter_and_matches_quadrature(rbf_prior):
    f = GPPriorBNN(rbf_prior, "auto", lengthscale=dist.LogNormal(0.0, 0.5))
    with jax.enable_x64(False):
        samples = nuts_draws(regression(f), 100, 600)
    assert set(samples) == {"bnn.lengthscale"}
    grid = np.linspace(-2.5, 1.5, 81)
    grams = (gram(rbf(size), tensor(X)) + NOISE**2 * torch.eye(9) for size in np.exp(grid))
    weights = np.exp([multivariate_normal(cov=k).logpdf(Y) for k in grams] - 2 * grid**2)
    mean = np.average(grid, weights=weights)
    logs = np.log(np.array(samples["bnn.lengthscale"], float))
    for draws, exact in ((logs, mean), (logs**2, np.average(grid**2, weights=weights))):
        ess = effective_sample_size(draws[None])
        assert ess > 100 and abs(draws.mean() - exact) < 4 * draws.std() / ess**0.5


def test_a_plain_call_is_the_sampled_layer_of_the_default_width(rbf_prior):
    auto, default = GPPriorBNN(rbf_prior, "auto"), GPPriorBNN(rbf_prior)
    run = jax.jit(lambda: [handlers.seed(f, 0)(X) for f in (auto, default)])
    np.testing.assert_array_equal(*run())


def test_incomplete_draws_never_ignore_the_data_silently(rbf_prior):
    f = GPPriorBNN(rbf_prior, "auto", lengthscale=dist.LogNormal(0.0, 0.5))
    samples = {"bnn.lengthscale": np.ones(2)}

    def trace(model, draws):
        jax.eval_shape(lambda draws: Predictive(model, draws)(KEY, NEW), draws)

    draws = jax.eval_shape(lambda: f.with_output_weights(KEY, regression(f), samples, X, Y))
    for model in (regression(f), f, f.components):
        with pytest.raises(ValueError, match="ignore the data"):
            trace(model, samples)
        for site in ("inputs", "coefficients", "output_weight"):
            with pytest.raises(ValueError, match="Give all of"):
                trace(model, {k: v for k, v in draws.items() if k != f"bnn.{site}"})
        with pytest.raises(ValueError, match="same prior and width"):
            trace(model, {"bnn.output_weight": draws["bnn.output_weight"]})
    with warnings.catch_warnings(action="error"):
        trace(f, {"bnn.lengthscale": np.ones(2), "bnn.output_weight": np.ones((2, 256))})


def test_too_many_rows_are_refused(rbf_prior):
    f = GPPriorBNN(rbf_prior, "auto")
    assert jax.eval_shape(lambda: f.marginal(np.zeros(5000), NOISE).mean).shape == (5000,)
    with pytest.raises(ValueError, match=r"5,000 rows.*Give the layer a width"):
        f.marginal(np.zeros(5001), NOISE)
    with pytest.raises(ValueError, match="4 group"), numpyro.plate("groups", 4, dim=-2):
        f.marginal(np.zeros(2501), NOISE)
