"""``with_inducing_points``, against the exact GP, in Pyro and in NumPyro."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch import kernels as gk
from pyro.infer import Predictive
from pyro.nn import PyroParam

from pyro_gpprior import GPPriorBNN
from tests.helpers import (
    NOISE,
    assert_covariance,
    assert_matches,
    cached_transfer,
    gp_posterior,
    gram,
    matern,
    points,
    rbf,
    regression,
    svi,
)

X = torch.linspace(-2, 2, 150, dtype=torch.float64)
Y = (2 * X).sin() + NOISE * torch.randn(150, generator=torch.Generator().manual_seed(0))
# Among the rows, at their edge, and far away.
NEW = torch.tensor([0.01, 1.5, 2.4, 3.0, 30.0], dtype=torch.float64)
SPREAD = 0.0, 0.4


@pytest.fixture(scope="module")
def f(matern_prior):
    layer = GPPriorBNN(matern_prior, name="f", lengthscale=dist.LogNormal(*SPREAD), amplitude=1.5)
    return layer.with_inducing_points(X)


def covariance(lengthscale, x):
    return 1.5**2 * gram(matern(lengthscale=lengthscale), x)


def exact_draws(features, count):
    """Of the weights, given the rows."""
    precision = torch.eye(features.shape[1]) + features.T @ features / NOISE**2
    mean = torch.linalg.solve(precision, features.T @ Y / NOISE**2)
    return dist.MultivariateNormal(mean, precision_matrix=precision).sample((count,))


def test_the_sites_are_the_hyperparameters_and_few_weights(f):
    nodes = pyro.poutine.trace(f).get_trace(X).nodes
    shapes = {name: site["value"].shape for name, site in nodes.items() if name.startswith("f.")}
    assert shapes.keys() == {"f.lengthscale", "f.output_weight"}
    assert shapes["f.output_weight"][0] < len(X) / 2


@pytest.mark.parametrize("lengthscale", [0.45, 1.0, 3.0])
def test_the_evidence_is_the_exact_gps_over_the_hyperprior(f, lengthscale):
    exact = covariance(lengthscale, X) + NOISE**2 * torch.eye(len(X))
    found = f.marginal(X, NOISE, lengthscale=lengthscale).log_prob(Y)
    assert abs(found - dist.MultivariateNormal(0 * Y, exact).log_prob(Y)) < 0.2


@pytest.mark.parametrize("parallel", [False, True])
def test_predictive_is_the_exact_gps_and_so_the_prior_far_away(f, parallel):
    def fitted(weight):
        return pyro.condition(f, {"f.output_weight": weight})(X, lengthscale=0.7)

    count, zero = 400 if parallel else 60, torch.zeros_like(f.output_weight).double()
    draws = {"f.output_weight": exact_draws(torch.func.jacrev(fitted)(zero), count)}
    draws["f.lengthscale"] = torch.full((count,), 0.7)
    found = Predictive(regression(f), draws, parallel=parallel)(NEW)["mean"].reshape(count, -1)
    mean, sd = gp_posterior(covariance(0.7, torch.cat([X, NEW])), Y)
    assert_matches(found, mean, sd, ess=count)


def test_sums_and_tasks_keep_their_covariance_away_from_the_points():
    kernel = gk.MultitaskKernel(rbf(2.0) + gk.LinearKernel() + gk.ConstantKernel(), 2).double()
    kernel.task_covar_module.initialize(covar_factor=torch.tensor([[1.0], [-0.7]]))
    kernel.task_covar_module.var = torch.tensor([0.2, 0.5])
    f = GPPriorBNN(cached_transfer(kernel, (-3, 3))).with_inducing_points(X)
    x = torch.tensor([[0.0], [5.0], [6.0]], dtype=torch.float64)
    with pyro.plate("draws", 4000, dim=-2):
        assert_covariance(f(x), gram(kernel, x))


def test_a_fit_is_repeatable_and_refuses_rows_that_the_points_miss(f):
    weight = torch.randn_like(f.output_weight).requires_grad_()
    fitting = pyro.condition(f, {"f.output_weight": weight, "f.lengthscale": torch.tensor(1.0)})
    assert fitting(X + 0.01).equal(fitting(X + 0.01))
    with pytest.raises(ValueError, match="3 of these rows are too far"):
        fitting(NEW)


def test_the_runners_choose_their_own_basis(matern_prior):
    f = GPPriorBNN(matern_prior, amplitude=1.5)
    layers = f, f.with_inducing_points(X)
    plain, posterior = (svi(regression(one), X, Y, num_samples=400) for one in layers)
    assert posterior.method == plain.method
    mean, sd = gp_posterior(covariance(1.0, torch.cat([X, NEW])), Y)
    assert_matches(posterior.predict(NEW)["mean"], mean, sd, ess=400)


def test_what_the_points_cannot_serve_is_refused(f, rbf_prior, ard_prior):
    fixed = GPPriorBNN(rbf_prior).with_inducing_points(X)
    for call, message in (
        (lambda: GPPriorBNN(ard_prior).with_inducing_points(points(1050, 3, 50.0)), "run_svi or"),
        (lambda: fixed(X, lengthscale=0.1), "range of lengthscale"),
        (
            lambda: GPPriorBNN(rbf_prior, lengthscale=PyroParam(1.0)).with_inducing_points(X),
            "range",
        ),
        (lambda: setattr(f, "lengthscale", 0.1), "before with_inducing_points"),
        (lambda: GPPriorBNN(rbf_prior, num_groups=2).with_inducing_points(X), "num_groups"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_numpyros_density_and_predictions_are_the_exact_gps(matern_prior):
    jax, numpyro = map(pytest.importorskip, ("jax", "numpyro"))
    from pyro_gpprior.numpyro import GPPriorBNN

    spread = numpyro.distributions.LogNormal(*SPREAD)
    f = GPPriorBNN(matern_prior, name="f", lengthscale=spread, amplitude=1.5)
    f, x, key = f.with_inducing_points(X), X.numpy(), jax.random.key(0)
    zero = jax.eval_shape(
        lambda: numpyro.handlers.trace(numpyro.handlers.seed(f, key)).get_trace(x)[
            "f.output_weight"
        ]["value"]
    )
    zero = np.zeros(zero.shape, zero.dtype)

    def fitted(weight, lengthscale, x):
        values = {"f.output_weight": weight, "f.lengthscale": lengthscale}
        return numpyro.handlers.substitute(f, values)(x)

    def features_and_slopes(x):
        return jax.jvp(lambda scale: jax.jacfwd(fitted)(zero, scale, x), (0.7,), (1.0,))

    # Known rows are tabulated, and traced ones are not.
    tabulated, direct = jax.jit(lambda: features_and_slopes(x))(), jax.jit(features_and_slopes)(x)
    for found, wanted, share in zip(tabulated, direct, (0.002, 0.05), strict=True):
        assert np.linalg.norm(found - wanted) < share * np.linalg.norm(wanted)
    weights = exact_draws(torch.tensor(np.array(tabulated[0], float)), 400).numpy()
    draws = {"f.output_weight": weights, "f.lengthscale": np.full(400, 0.7)}
    predictive = numpyro.infer.Predictive(lambda x: numpyro.deterministic("f", f(x)), draws)
    found = torch.tensor(np.array(jax.jit(lambda: predictive(key, NEW.numpy())["f"])()))
    assert_matches(found, *gp_posterior(covariance(0.7, torch.cat([X, NEW])), Y), ess=400)
    with pytest.raises(ValueError, match="too far"):
        jax.eval_shape(lambda: fitted(zero, 0.7, NEW.numpy()))
