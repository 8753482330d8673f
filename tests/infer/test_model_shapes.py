"""Models beyond plain regression: groups, latents by row, censoring, kinks and derivatives."""

import math

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.reparam import LocScaleReparam

from pyro_gpprior import GPPriorBNN
from tests.helpers import (
    NOISE,
    assert_matches,
    elliptical_slice,
    gp_posterior,
    nuts,
    regression,
    svi,
)

X = torch.linspace(-3, 3, 12).double()
NEW = torch.linspace(-2, 2, 5).double()


@pytest.fixture
def f(rbf_prior):
    return GPPriorBNN(rbf_prior, 12, name="f", freeze_hidden=True)


@pytest.mark.parametrize(("groups", "own_inputs"), [(12, False), (4, True)])
def test_groups_are_not_taken_for_rows(groups, own_inputs, f):
    def model(x, y=None):
        with pyro.plate("groups", groups, dim=-2):
            pyro.sample("level", dist.Normal(0.0, 1.0))
            with pyro.plate("data", x.shape[-2]):
                pyro.sample("y", dist.Normal(f(x), NOISE), obs=y)

    x, new = (v[:, None].expand(groups, -1, -1) if own_inputs else v[:, None] for v in (X, NEW))
    y = (X + torch.arange(groups)[:, None]).sin() + NOISE * torch.randn(groups, len(X))
    posterior = svi(model, x, y, num_samples=200)
    assert_matches(posterior.samples["level"], 0, 1, ess=200)
    draws = posterior.predict(new, return_sites=["f.value", "level"])
    assert torch.equal(draws["level"], posterior.samples["level"])
    mean, sd = gp_posterior(f.covariance(torch.cat([X, NEW])), y.T)
    assert_matches(draws["f.value"], mean.T, sd, ess=200)


def as_one_event(rows):
    return pyro.sample("z", dist.Normal(0.0, 1.0).expand([rows]).to_event(1))


def in_another_plate(rows):
    with pyro.plate("effects", rows):
        return pyro.sample("z", dist.Normal(0.0, 1.0))


@pytest.mark.parametrize("effects", [as_one_event, in_another_plate])
def test_a_latent_by_row_outside_the_row_plate_is_redrawn_for_new_rows(effects, f):
    def model(x, y=None):
        z = effects(len(x))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x) + z, NOISE), obs=y)

    posterior, identity = svi(model, X, X.sin(), num_samples=200), torch.eye(len(X))
    joint = identity.repeat(2, 2) + torch.block_diag(f.covariance(X), 0 * identity)
    assert_matches(posterior.samples["z"], *gp_posterior(joint, X.sin()), ess=200)
    assert torch.equal(posterior.predict(X, return_sites=["z"])["z"], posterior.samples["z"])
    with pytest.warns(UserWarning, match="not the training inputs"):
        assert_matches(posterior.predict(X + 0.01, return_sites=["z"])["z"], 0, 1, ess=200)
    assert posterior.predict(NEW, num_samples=7)["y"].shape == (7, len(NEW))


def test_a_model_of_a_fixed_size_shows_its_row_latents_by_their_plate(f):
    def model(x, y=None):
        with pyro.plate("data", len(X)):
            z = pyro.sample("z", dist.Normal(0.0, 1.0))
            pyro.sample("y", dist.Normal(f(x) + z, NOISE), obs=y)

    with pytest.warns(UserWarning, match=r"\['z'\], which have one value for each"):
        svi(model, X, X.sin(), num_samples=2).predict(X + 0.01)


@pytest.mark.parametrize("observes", [True, False], ids=["beside obs", "factors alone"])
def test_censored_rows_count_in_every_score(observes, f):
    def model(x, time=None, is_event=None):
        with pyro.plate("groups", 2):
            pyro.factor("penalty", -pyro.sample("a", dist.Normal(0.0, 1.0)).square())
        with pyro.plate("data", len(x)):
            rate = f(x).exp()
            if observes:
                pyro.sample("y", dist.Exponential(rate).mask(is_event), obs=time)
                pyro.factor("censored", -rate * time * ~is_event)
            else:
                pyro.factor("y", is_event * rate.log() - rate * time)

    data = X, X.exp(), torch.arange(12) % 3 > 0
    posterior = svi(model, *data, num_samples=20, validation=data)
    log_rate = posterior.predict(*data, return_sites=["f.value"])["f.value"]
    exact = data[2] * log_rate - log_rate.exp() * data[1]
    torch.testing.assert_close(posterior.log_predictive(*data), exact.logsumexp(0) - math.log(20))
    log_likelihood = posterior.to_arviz().log_likelihood
    assert list(log_likelihood.data_vars) == ["y"]
    np.testing.assert_allclose(log_likelihood["y"].values[0], exact)
    censored = svi(model, *data, validation=(X, X.exp(), X > 9), num_samples=2)
    assert min(censored.validation_losses.values()) > 0


def test_scores_without_the_targets_are_refused(f):
    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.factor("soft", -(value := f(x)).square())
            pyro.sample("y", dist.Normal(value, NOISE), obs=y)

    posterior = svi(model, X, X.sin(), num_samples=2)
    for method in (posterior.log_predictive, posterior.to_arviz):
        with pytest.raises(ValueError, match="needs the targets"):
            method(X)


def test_a_kink_beside_a_curved_term_matches_elliptical_slice_sampling(f):
    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.factor("soft", -0.01 * (value := f(x)).square())
            pyro.sample("y", dist.Laplace(value, NOISE), obs=y)

    def log_likelihood(values):
        return -(0.01 * values.square() + (values - y).abs() / NOISE).sum(1)

    x = torch.linspace(-3, 3, 60).double()
    y = x.sin()
    draws = svi(model, x, y, num_samples=100).predict(x, return_sites=["f.value"])["f.value"]
    chains = elliptical_slice(f.marginal(x, 1.0).features, log_likelihood, 100, warmup=1200)
    assert_matches(draws, chains.mean(0), chains.std(0), ess=80)
    assert (draws.mean(0) - y).abs().max() < NOISE


@pytest.mark.slow
def test_observed_slopes_give_the_exact_posterior(f):
    def model(x, y=None):
        with torch.enable_grad():
            x = x.clone().requires_grad_()
            (slope,) = torch.autograd.grad((x + f(x)).sum(), x, create_graph=True)
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(slope, 1.0), obs=y)

    above, below = (f.marginal(X + step, 1.0).features for step in (1e-5, -1e-5))
    design, y = (above - below) / 2e-5, 1 + X.cos()
    covariance = torch.linalg.inv(design.T @ design + torch.eye(design.shape[1]))
    posterior = nuts(model, X, y, num_samples=200, warmup_steps=100, num_chains=1)
    mean, sd = covariance @ design.T @ (y - 1), covariance.diagonal().sqrt()
    assert_matches(posterior.samples["f.output_weight"], mean, sd, ess=80)


def test_a_likelihood_that_masks_nan_itself(f):
    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.NanMaskedNormal(f(x), NOISE), obs=y)

    y = torch.where(X < 1, X.sin(), torch.nan)
    draws = svi(model, X, y, num_samples=200).predict(NEW, return_sites=["f.value"])
    exact = gp_posterior(f.covariance(torch.cat([X[X < 1], NEW])), y[X < 1])
    assert_matches(draws["f.value"], *exact, ess=200)


def test_a_reparameterised_site_is_not_data(f):
    @pyro.poutine.reparam(config={"a": LocScaleReparam(0.0)})
    def model(x, y=None):
        a = pyro.sample("a", dist.Normal(1.0, 2.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(a + f(x), NOISE), obs=y)

    posterior = svi(model, X, X.sin(), num_samples=8)
    groups = posterior.to_arviz()
    assert posterior.log_predictive(X, X.sin()).shape == X.shape
    assert list(groups.observed_data.data_vars) == ["y"]
    exact = 1 + 2 * posterior.samples["a_decentered"]
    np.testing.assert_allclose(groups.posterior["a"].values[0], exact, rtol=1e-6)


@pytest.mark.parametrize("run", [svi, nuts])
def test_inference_mode_changes_nothing(run, f):
    options = {"num_steps": 2} if run is svi else {"warmup_steps": 2, "num_chains": 1}
    wanted = run(regression(f, None), X, X.sin(), num_samples=3, **options)
    with torch.inference_mode():
        got = run(regression(f, None), X + 0, X.sin(), num_samples=3, **options)
    torch.testing.assert_close(got.samples, wanted.samples)
