"""A given width: the best fit that it allows, and a warning if that is not the GP's."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import Predictive
from pyro.nn import PyroParam

from pyro_gpprior import GPPriorBNN, PosteriorWarning
from pyro_gpprior.infer.tracked import TRACKED_ROWS
from tests.helpers import (
    cached_transfer,
    gp_draw,
    marginal,
    matern,
    nuts,
    points,
    rbf,
    regression,
    rms,
    svi,
)

LIMITS = "width of 'f' limits this fit.*\"auto\""
FEW = {"num_steps": 3, "num_samples": 8}


def surface(rows):
    x, kernel = points(rows, 6, 2), matern(2.5, 2.0)
    return cached_transfer(kernel, 2 * torch.eye(6) - 1), x, gp_draw(kernel, x)


@pytest.mark.parametrize(("run", "form"), [(svi, regression), (svi, marginal), (nuts, marginal)])
def test_too_few_units_are_reported_and_enough_are_not(run, form):
    prior, x, truth = surface(150)
    y, options = truth + 0.1 * torch.randn(150), FEW if run is svi else {"num_samples": 4}
    with pytest.warns(PosteriorWarning, match=LIMITS):
        posterior = run(
            form(GPPriorBNN(prior, 32, name="f", freeze_hidden=True), 0.1), x, y, **options
        )
    with pytest.warns(PosteriorWarning) as caught:
        posterior.summary()
    assert any("width of 'f'" in str(one.message) for one in caught)
    run(form(GPPriorBNN(prior, 1024, name="f", freeze_hidden=True), 0.1), x, y, **options)


def test_it_is_reported_for_counts_and_for_a_long_series(rbf_prior):
    x, f = points(300, half=100), GPPriorBNN(rbf_prior, 32, name="f")

    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Poisson((2 + f(x)).exp()), obs=y)

    with pytest.warns(PosteriorWarning, match=LIMITS):
        svi(model, x, dist.Poisson((2 + gp_draw(rbf(), x)).exp()).sample(), **FEW)


def test_it_is_reported_when_the_noise_has_taken_up_what_the_layer_missed(rbf_prior):
    x = points(200)
    f = GPPriorBNN(
        rbf_prior, 6, name="f", freeze_hidden=True, lengthscale=PyroParam(torch.tensor(1.0))
    )
    y = gp_draw(rbf(0.2), x) + 0.1 * torch.randn(200)
    with pytest.warns(PosteriorWarning, match=LIMITS):
        svi(marginal(f, None), x, y, num_steps=200, num_samples=8)


def test_well_separated_classes_are_not_taken_for_a_pattern(rbf_prior):
    x, f = points(400), GPPriorBNN(rbf_prior, 32, name="f")

    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Bernoulli(logits=f(x)), obs=y)

    y = (x[:, 0].sin() > 0).double()
    posterior = svi(model, x, y, num_steps=100, num_samples=20)
    assert posterior.log_predictive(x, y).mean() > -0.15


def test_a_kernel_that_does_not_suit_the_data_is_not_blamed_on_the_width(rbf_prior):
    x = points(200)
    f, y = GPPriorBNN(rbf_prior, 64, name="f", freeze_hidden=True), (12 * x[:, 0]).sin()
    noise = svi(marginal(f, None), x, y, num_steps=150, num_samples=50).samples["noise"]
    assert abs(noise.mean() - rms(y)) < 0.1


@pytest.mark.parametrize("form", [dist.LogNormal(0.0, 1.0), PyroParam(torch.tensor(1.0))])
def test_lengthscales_are_learned_on_minibatches(form, rbf_prior):
    x = points(1500)
    y, f = (
        gp_draw(rbf(0.25), x) + 0.2 * torch.randn(1500),
        GPPriorBNN(rbf_prior, 96, name="f", lengthscale=form),
    )
    posterior = svi(regression(f), x, y, batch_size=256, num_steps=100, num_samples=50)
    found = (posterior.samples | posterior.params)["f.lengthscale"].median()
    assert abs(found / 0.25 - 1) < 0.2  # Twenty-four lengthscales of data say it to about 5%.


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The width of")
def test_the_hidden_layer_is_learned_where_that_beats_freezing_it():
    x, new = points(2500, 6, 2), points(300, 6, 2)
    prior = cached_transfer(matern(2.5, 2.0), 2 * torch.eye(6) - 1)

    def truth(x):
        return (x[:, 0] + x[:, 1] - x[:, 2]).sin() + (1.5 * x[:, 3] - x[:, 4]).cos()

    y, errors = truth(x) + 0.1 * torch.randn(2500), {}
    for freeze in (True, None):
        model = regression(GPPriorBNN(prior, 65, name="f", freeze_hidden=freeze), None)
        posterior = svi(model, x, y, num_steps=300, num_samples=40)
        errors[freeze] = rms(
            posterior.predict(new, disable_progbar=True)["mean"].mean(0) - truth(new)
        )
    assert "learned hidden layer" in posterior.method and errors[None] < min(0.05, errors[True] / 5)
    for options in (
        {"posterior_samples": posterior.samples},
        {"guide": posterior.guide, "num_samples": 9},
    ):
        draws = Predictive(model, **options, return_sites=["mean"])(new)["mean"].flatten(0, -2)
        assert rms(draws.mean(0) - truth(new)) < 0.05


def test_auto_batches_are_taken_only_where_they_pay_and_the_rows_are_independent():
    def sizes(rows, is_coupled):
        seen = set()

        def model(y):
            seen.add(len(y))
            mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
            with pyro.plate("data", len(y)):
                pyro.sample("y", dist.Normal(mu * (y.roll(1) if is_coupled else 1), 1.0), obs=y)

        posterior = svi(model, torch.randn(rows), batch_size="auto", **FEW)
        assert len(posterior.losses) == 3
        return seen - {TRACKED_ROWS}  # Those are the rows whose function values it keeps.

    assert min(sizes(3000, False)) == 3000 and max(sizes(20_000, False)) < 2000
    assert 20_000 in sizes(20_000, True)
