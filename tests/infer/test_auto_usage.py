"""Width "auto" with guides, stock Pyro, files, interrupts and unusual input."""

import pickle
from contextlib import nullcontext

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.infer import Predictive
from pyro.infer.autoguide import AutoNormal

from pyro_gpprior import AutoRealNVP, GPPriorBNN, Posterior, PosteriorWarning
from pyro_gpprior.infer.nested.optimise import Search
from tests.helpers import (
    NOISE,
    assert_matches,
    cached_transfer,
    gram,
    marginal,
    matern,
    points,
    rbf,
    regression,
    rms,
)
from tests.infer.auto_helpers import GRID, QUIET, auto, noisy, svi, values


@pytest.mark.slow
@pytest.mark.parametrize(("guide", "form"), [(AutoNormal, marginal), (AutoRealNVP, regression)])
def test_a_users_guide_sees_the_basis(guide, form, data):
    x, y = data
    model = form(auto(matern()), None)
    posterior = svi(model, x, y, guide=guide(model), num_steps=300, num_samples=100)
    assert (
        posterior.method.startswith(f"SVI with {guide.__name__}") and "anchors" in posterior.method
    )
    draws = svi(model, x, y).samples["noise"].log()
    assert_matches(posterior.samples["noise"].log(), draws.mean(), draws.std(), 50)


def test_stock_pyro_sees_the_default_width_and_refuses_a_runners_draws(matern_prior, data):
    (x, y), draws = data, []
    for width in ("auto", 256):
        model = regression(GPPriorBNN(matern_prior, width, name="f"))
        with pyro.poutine.seed(rng_seed=0):
            draws.append(Predictive(model, num_samples=3)(x))
    assert draws[0].keys() == draws[1].keys()
    assert all(torch.equal(draws[0][name], draws[1][name]) for name in draws[0])
    for form in (regression, marginal):
        posterior = svi(model := form(auto(matern())), x, y, num_samples=3)
        with pytest.raises(ValueError, match=r"Use posterior\.predict"):
            Predictive(model, posterior.samples)(x)
        with pytest.raises(ValueError, match=r"Use posterior\.predict"):
            Predictive(model, guide=posterior.guide, num_samples=2)(x)


def test_a_saved_or_pickled_posterior_predicts_the_same_and_knows_its_layer(data, tmp_path):
    x, y = data
    model = marginal(auto(matern(), lengthscale=dist.LogNormal(0.0, 1.0)), None)
    (posterior := svi(model, x, y, num_samples=40)).save(path := tmp_path / "fit")
    loaded = Posterior.load(path, model)
    assert torch.equal(values(loaded, GRID), values(posterior, GRID))
    assert list(loaded.summary().index) == ["noise", "f.lengthscale", "f.value (30 values)"]
    assert (
        pickle.loads(pickle.dumps(posterior._predictor.bases))["f"].description in posterior.method
    )
    given = GPPriorBNN(
        cached_transfer(matern(), (-6, 6)), 256, name="f", lengthscale=dist.LogNormal(0, 1)
    )
    with pytest.raises(ValueError, match="another prior, width"):
        Posterior.load(path, marginal(given, None))


def test_arviz_gets_the_exact_leave_one_out_density_of_a_marginal(data):
    x, y = data
    found = svi(marginal(auto(matern())), x, y, num_samples=4).to_arviz().log_likelihood["y"]
    precision = (gram(matern(), x) + NOISE**2 * torch.eye(30)).inverse()
    variance = 1 / precision.diagonal()
    exact = dist.Normal(variance * (precision @ y), variance.sqrt()).log_prob(0 * y)
    assert (torch.tensor(found.values[0, 0]) - exact).abs().max() < 0.05


def test_a_checkpoint_skips_the_search_and_refuses_other_data(data, tmp_path, monkeypatch):
    (x, y), climbs, climb = data, [], Search.climb
    model = regression(auto(matern(), lengthscale=dist.LogNormal(0.0, 1.0)), None)

    def counted(*args):
        climbs[-1] += 1
        return climb(*args)

    def fit(y):
        climbs.append(0)
        return svi(model, x, y, checkpoint=tmp_path / "state", num_samples=20)

    monkeypatch.setattr(Search, "climb", counted)
    first, again = fit(y), fit(y)
    assert all(torch.equal(first.samples[name], again.samples[name]) for name in first.samples)
    assert climbs[0] > climbs[1] == 0 and torch.equal(first.losses, again.losses)
    with pytest.raises(ValueError, match="other data"):
        fit(y + 1)


def test_an_interrupt_in_the_search_returns_the_fit_so_far(data, monkeypatch):
    (x, y), climb = data, Search.climb
    model = regression(auto(matern(), lengthscale=dist.LogNormal(0.0, 1.0)), None)

    def interrupted(search, evidence, here, most_steps):
        climb(search, evidence, here, 3)
        raise KeyboardInterrupt

    monkeypatch.setattr(Search, "climb", interrupted)
    with pytest.warns(PosteriorWarning, match="Interrupted"):
        posterior = svi(model, x, y, num_samples=20)
    assert rms(values(posterior, x).mean(0) - y) < 2 * NOISE


def test_a_model_that_does_not_suit_its_rows_is_reported():
    x = points(200)
    with pytest.warns(PosteriorWarning, match="held-out rows of 'y'.*too narrow"):
        posterior = svi(regression(auto(rbf()), 0.05), x, noisy(x[:, 0].sin()), num_samples=20)
    with pytest.warns(PosteriorWarning, match="too narrow"):
        posterior.summary()


def test_a_width_is_a_number_or_auto(matern_prior):
    with pytest.raises(TypeError, match="integer or 'auto'"):
        GPPriorBNN(matern_prior, "wide")
    with pytest.raises(ValueError, match="Give a width, or drop freeze_hidden"):
        GPPriorBNN(matern_prior, "auto", freeze_hidden=False)


@settings(max_examples=12)
@given(
    st.integers(1, 5),
    st.sampled_from([None, 1, 3]),
    st.sampled_from([None, 2]),
    st.sampled_from([torch.float32, torch.float64]),
    st.booleans(),
)
@pytest.mark.filterwarnings("ignore::pyro_gpprior.GPPriorWarning")
def test_any_rows_outputs_and_groups_keep_their_shapes(rows, outputs, groups, dtype, is_repeated):
    f = auto(rbf(), output_dim=outputs)
    x = (torch.zeros(rows) if is_repeated else torch.linspace(-1, 1, rows)).to(dtype)
    shape = [size for size in (groups, rows, outputs) if size]

    def model(x, y=None):
        outer = pyro.plate("groups", groups, dim=-2) if groups else nullcontext()
        with outer, pyro.plate("data", len(x), dim=-1):
            pyro.sample("y", dist.Normal(f(x), 1.0).to_event(outputs is not None), obs=y)

    draws = svi(model, x, torch.ones(shape, dtype=dtype), num_samples=3).predict(x, **QUIET)["y"]
    assert draws.shape == (3, *shape) and draws.dtype == dtype and draws.isfinite().all()
