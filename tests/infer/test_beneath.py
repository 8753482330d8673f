"""AutoRealNVP over output weights that are integrated out, against closed forms and quadrature."""

import copy
import io
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.nn import PyroParam

from pyro_gpprior import AutoRealNVP, GPPriorBNN
from tests.helpers import NOISE, assert_matches, gp_posterior, marginal, regression, svi

X = torch.linspace(-3, 3, 50).double()
Y = (2 * X).sin() + 0.1 * torch.randn(50, generator=torch.Generator().manual_seed(0))
LENGTHSCALE = dist.LogNormal(0.0, 1.0)
SHORT = {"num_steps": 10, "num_samples": 2}


def layer(prior, width=8, **options):
    return GPPriorBNN(prior, width, name="f", freeze_hidden=True, **options)


def assert_exact_weights(prior, draws, **fixed):
    """Each draw's weights, whitened by the closed form at its own noise and lengthscale."""
    f, white, names = layer(prior), [], ("f.lengthscale", "noise", "f.output_weight")
    for lengthscale, noise, weights in zip(*(draws[name] for name in names), strict=True):
        given = [poutine.condition(f, {names[2]: unit}) for unit in torch.eye(8).double()]
        design = torch.stack([g(X, lengthscale=lengthscale.item(), **fixed) for g in given], 1)
        precision = torch.eye(8) + design.T @ design / noise.item() ** 2
        mean = torch.linalg.solve(precision, design.T @ Y / noise.item() ** 2)
        white.append((weights.flatten() - mean) @ torch.linalg.cholesky(precision))
    assert_matches(torch.cat(white), 0.0, 1.0, ess=8 * len(white))


@pytest.fixture(scope="module")
def fitted(rbf_prior):
    f = layer(rbf_prior, lengthscale=LENGTHSCALE, outputscale=PyroParam(0.05))
    model = regression(f, noise=None)
    guide = AutoRealNVP(model, num_transforms=2, init_scale=0.5)
    posterior = svi(model, X, Y, guide=guide, **SHORT)
    assert posterior.guide is guide and "output weights" in posterior.method
    return model, guide, posterior.params["f.outputscale"]


@pytest.mark.parametrize("parallel", [False, True])
def test_stock_predictive_pairs_each_draw_with_its_own_weights(rbf_prior, fitted, parallel):
    model, guide, outputscale = fitted
    draws = Predictive(model, guide=guide, num_samples=25, parallel=parallel)(X[:3])
    assert draws["y"].shape == (25, 3)
    assert_exact_weights(rbf_prior, draws, outputscale=outputscale)


def test_copies_state_dicts_and_pickles_draw_alike(fitted):
    model, guide, _ = fitted
    torch.save(guide.state_dict(), file := io.BytesIO())
    fresh, used = (AutoRealNVP(model, num_transforms=2) for _ in range(2))
    used(X, Y)
    for one in (fresh, used):
        one.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        one(X[:3])
    wanted = poutine.seed(guide, 0)(X)
    assert wanted.keys() == {"noise", "f.lengthscale", "f.output_weight"}
    for one in (fresh, used, copy.deepcopy(guide), pickle.loads(pickle.dumps(guide))):
        torch.testing.assert_close(poutine.seed(one, 0)(X), wanted)


def test_it_trains_on_under_stock_svi_and_under_run_svi(fitted):
    model, guide = fitted[0], copy.deepcopy(fitted[1])
    starts = [guide.loc.detach().clone()]
    elbo = Trace_ELBO(num_particles=2, vectorize_particles=True, max_plate_nesting=1)
    SVI(poutine.block(model, hide_types=["param"]), guide, pyro.optim.Adam({}), elbo).step(X, Y)
    starts.append(guide.loc.detach().clone())
    svi(model, X, Y, guide=guide, num_steps=1, num_samples=1)
    # Adam's first step is its learning rate.
    assert torch.allclose((starts[1] - starts[0]).abs(), 1e-3 + 0 * starts[0], rtol=0.01)
    assert torch.allclose((guide.loc - starts[1]).abs(), 0.05 + 0 * starts[0], rtol=0.01)
    with pytest.warns(UserWarning, match="falsely narrow"):  # Batches need it to cover them all.
        svi(model, X, Y, guide=guide, batch_size=10, num_steps=1, num_samples=1)
    assert len(guide.loc) == 10 and len(fitted[1].loc) == 2


def test_with_no_other_latent_the_quantiles_are_exact(rbf_prior):
    f = layer(rbf_prior)
    guide = svi(regression(f), X, Y, guide=AutoRealNVP(regression(f)), **SHORT).guide
    low, middle, high = guide.quantiles([0.159, 0.5, 0.841])["f.output_weight"]
    units = torch.eye(8).double()
    design = torch.stack([poutine.condition(f, {"f.output_weight": w})(X) for w in units], 1)
    both = torch.cat([design, units])
    mean, sd = gp_posterior(both @ both.T, Y)
    # A quantile of 401 draws has a standard error of under 0.08 sd.
    for found, z in ((low, -1), (middle, 0), (high, 1)):
        assert ((found - mean - z * sd).abs() < 4 * 0.08 * sd).all()


def test_sampled_hidden_weights_and_groups_keep_every_site(rbf_prior):
    f = GPPriorBNN(rbf_prior, 3, name="f")

    def model(x, y=None):
        with pyro.plate("groups", 2, dim=-2), pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x), NOISE), obs=y)

    x, y = X[::5], torch.stack([Y[::5], -Y[::5]])
    posterior = svi(model, x, y, guide=AutoRealNVP(model, num_transforms=1), **SHORT)
    shapes = {name: value.shape[1:] for name, value in posterior.samples.items()}
    assert {name: value.shape for name, value in posterior.guide.median().items()} == shapes
    assert shapes["f.hidden_weight"] == (2, 1, 3)
    draws = Predictive(model, guide=posterior.guide, num_samples=5, parallel=True)(x)
    assert draws["y"].shape == (5, 2, 10)


def test_the_default_guide_keeps_the_fitted_parameters_too(rbf_prior):
    model = regression(layer(rbf_prior, lengthscale=LENGTHSCALE, outputscale=PyroParam(0.01)), None)
    posterior = svi(model, X, Y, num_samples=400)
    draws = Predictive(posterior.guide, num_samples=25)(X)
    assert_exact_weights(rbf_prior, draws, outputscale=posterior.params["f.outputscale"])


@pytest.mark.slow
@pytest.mark.parametrize("form", [marginal, regression])
def test_the_hyperparameters_agree_with_quadrature(matern_prior, form):
    f = layer(matern_prior, 128, lengthscale=LENGTHSCALE)  # A narrower one's evidence ripples.
    logs = torch.linspace(-1.5, 1.5, 40).double(), torch.linspace(-3.2, -1.2, 40).double()
    densities, noise = [], logs[1].exp()
    for log in logs[0]:
        covariance = (
            f.covariance(X, lengthscale=log.exp()) + torch.eye(50) * noise[:, None, None] ** 2
        )
        evidence = dist.MultivariateNormal(0 * Y, covariance).log_prob(Y)
        densities.append(evidence - log**2 / 2 - noise**2 / 2 + logs[1])
    weights, grid = torch.cat(densities).softmax(0), torch.cartesian_prod(*logs)
    mean = weights @ grid
    model = form(f, noise=None)
    samples = svi(
        model, X, Y, guide=AutoRealNVP(model), num_steps=400, num_samples=300, seed=1
    ).samples
    draws = torch.stack([samples["f.lengthscale"].flatten(), samples["noise"]], 1).log()
    # The last steps' gradients leave an error like that of a few hundred draws.
    assert_matches(draws, mean, (weights @ (grid - mean) ** 2).sqrt(), ess=150)
