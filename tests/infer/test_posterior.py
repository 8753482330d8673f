import html

import arviz
import matplotlib
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.nn import PyroParam

from pyro_gpprior import GPPriorBNN, LearnedPrior, Posterior
from pyro_gpprior.infer.posterior import fit_of
from tests.helpers import NOISE, gp_posterior, marginal, nuts, points, regression, svi

pytestmark = pytest.mark.filterwarnings("ignore:R-hat|The effective")
QUICK = {"num_steps": 3, "num_samples": 20}


@pytest.fixture(scope="module")
def rows():
    torch.manual_seed(0)
    x = points(25)[:, 0]
    return x, x.sin() + NOISE * torch.randn_like(x)


@pytest.fixture(scope="module")
def fitted(rbf_prior, rows):
    f = GPPriorBNN(rbf_prior, 8, name="f", lengthscale=PyroParam(2.0))
    return svi(regression(f, noise=None), *rows, **QUICK)


@pytest.fixture(scope="module")
def sampled(rbf_prior, rows):
    f = GPPriorBNN(rbf_prior, 16, name="f", freeze_hidden=True)
    return f, nuts(marginal(f, noise=None), *rows, num_samples=100, warmup_steps=50)


@settings(max_examples=15)
@given(count=st.integers(1, 30), size=st.integers(1, 21), batch_size=st.integers(1, 8))
def test_every_row_in_order_whatever_the_batch(fitted, count, size, batch_size):
    x = torch.linspace(-3, 3, size, dtype=torch.float64)
    whole, split = (fitted.predict(x, num_samples=count, batch_size=b) for b in (None, batch_size))
    assert {name: value.shape for name, value in split.items()} == dict.fromkeys(
        ["mean", "y"], (count, size)
    )
    assert torch.allclose(split["mean"], whole["mean"])


@pytest.mark.parametrize("derive", [lambda v: v.repeat(2), torch.diff, lambda v: v.outer(v)])
def test_batches_refuse_a_site_that_they_would_cut(rows, derive):
    def model(x, y=None):
        mean = pyro.sample("slope", dist.Normal(0.0, 1.0)) * x
        pyro.deterministic("derived", derive(mean))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    x, posterior = rows[0], svi(model, *rows, **QUICK)
    assert posterior.predict(x)["derived"].shape[1:] == derive(x).shape
    with pytest.raises(ValueError, match=r"'derived' has no single axis.*leave out batch_size"):
        posterior.predict(x, batch_size=4)


def test_observed_sites_are_redrawn_under_the_seed(fitted, rows):
    state, drawn = torch.get_rng_state(), fitted.predict(*rows)["y"]
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(drawn, fitted.predict(rows[0])["y"])
    assert not torch.equal(drawn, fitted.predict(rows[0], seed=1)["y"])


def test_moments_and_density_follow_from_the_draws(fitted, rows):
    (x, y), draws = rows, fitted.predict(rows[0])
    mean, sd = fitted.predict_moments(x)["y"]
    assert torch.allclose(mean, draws["y"].mean(0)) and torch.allclose(sd, draws["y"].std(0))
    density = dist.Normal(draws["mean"], fitted.samples["noise"][:, None]).log_prob(y).exp()
    assert torch.allclose(fitted.log_predictive(x, y, batch_size=7), density.mean(0).log())
    with pytest.raises(ValueError, match="needs the targets"):
        fitted.log_predictive(x)
    with pytest.raises(ValueError, match="squeeze"):
        fitted.log_predictive(x, y[:, None])


def test_return_sites(fitted, rows):
    draws = fitted.predict(rows[0], return_sites=["noise", "f.value", "mean"])
    assert torch.equal(draws["noise"], fitted.samples["noise"])
    assert torch.equal(draws["f.value"], draws["mean"])
    with pytest.raises(ValueError, match="choices here"):
        fitted.predict(rows[0], return_sites=["maen"])


def test_arrays_and_frames_equal_tensors(fitted, rows):
    x, y = rows
    wanted = fitted.log_predictive(x, y)
    assert torch.equal(fitted.log_predictive(pd.DataFrame({"x": x}), pd.Series(y)), wanted)
    assert torch.allclose(fitted.log_predictive(x.numpy()[::-1], y.numpy()[::-1]), wanted.flip(0))


@pytest.mark.parametrize("size", [3, 10, 25])
def test_a_model_that_subsamples_and_omits_event_dim(rbf_prior, rows, size):
    f = GPPriorBNN(rbf_prior, 8, name="f", freeze_hidden=True)

    def model(x, y=None):
        with pyro.plate("data", len(x), subsample_size=10) as index:
            mean = pyro.deterministic("mean", f(x[index]))
            pyro.sample("y", dist.Normal(mean, NOISE), obs=None if y is None else y[index])

    posterior, x = svi(model, *rows, num_particles=2, **QUICK), rows[0][:size]
    wanted = pyro.infer.Predictive(regression(f), posterior.samples)(x)["mean"]
    draws = posterior.predict(x)
    assert torch.allclose(draws["mean"], wanted) and draws["y"].shape == (20, size)
    assert posterior.log_predictive(x, rows[1][:size]).shape == (size,)


def test_row_latents_are_reused_only_for_the_training_inputs():
    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(x, 1.0)), 0.1), obs=y)

    x = torch.zeros(4)
    posterior = svi(model, x, x + 3, num_steps=300, num_samples=400)
    assert (posterior.predict(x)["y"].mean(0) - 3).abs().max() < 0.2
    assert (posterior.predict(x.double())["y"].mean(0) - 3).abs().max() < 0.2
    with pytest.warns(UserWarning, match="drawn from their prior"):
        assert (posterior.predict(x - 1)["y"].mean(0) + 1).abs().max() < 4.5 / 20


def test_group_latents_hold_for_new_rows():
    def model(group, y=None, groups=2):
        with pyro.plate("groups", groups):
            effect = pyro.sample("effect", dist.Normal(0.0, 3.0))
            pyro.sample("survey", dist.Normal(effect, 3.0), obs=torch.zeros(groups))
        with pyro.plate("data", len(group)):
            pyro.sample("y", dist.Normal(effect[group], 0.1), obs=y)

    group = torch.arange(10) % 2
    posterior = svi(model, group, 4.0 * group - 2, num_steps=200, num_samples=100)
    assert torch.allclose(
        posterior.predict(group[1:3])["y"].mean(0), torch.tensor([2.0, -2.0]), atol=0.1
    )
    with pytest.raises(ValueError, match="Keep its plates"):
        posterior.predict(group, model_kwargs={"groups": 3})


def test_conditioned_hyperparameters_are_held_and_conditioned_data_is_redrawn(rbf_prior, rows):
    x, y = rows
    f = GPPriorBNN(rbf_prior, 8, name="f", lengthscale=dist.LogNormal(0.0, 1.0))
    given = {"f.lengthscale": torch.tensor(1.5), "noise": torch.tensor(NOISE), "y": y}
    held = svi(pyro.condition(regression(f, noise=None), given), x, **QUICK)
    fixed = regression(GPPriorBNN(rbf_prior, 8, name="f", lengthscale=1.5))
    draws = held.predict(x)
    assert set(draws) == {"mean", "y"} and draws["y"].std(0).min() > NOISE / 2
    assert torch.allclose(draws["mean"], pyro.infer.Predictive(fixed, held.samples)(x)["mean"])
    assert held.log_predictive(x).shape == (25,)


def test_partly_observed_targets_are_predicted():
    def model(x, y=None, seen=None):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y, obs_mask=seen)

    posterior = svi(model, torch.zeros(4), torch.ones(4), torch.arange(4) > 0, **QUICK)
    assert posterior.predict(torch.zeros(7))["y"].shape == (20, 7)


def test_summary_judges_functions_and_gives_weights_on_request(sampled):
    _, posterior = sampled
    table = posterior.summary()
    assert list(table.index) == ["noise", "f.value (25 values)"]
    noise = posterior.samples["noise"].view(2, -1).double().numpy()
    assert table.loc["noise", "mean"] == pytest.approx(noise.mean())
    assert table.loc["noise", "r_hat"] == pytest.approx(float(arviz.rhat(noise)))
    assert "f.output_weight[0]" in posterior.summary(weights=True).index


def test_arviz_groups_and_the_leave_one_out_density(sampled, rows):
    (f, posterior), (x, y) = sampled, rows
    data = posterior.to_arviz()
    assert set(data.posterior.data_vars) == {"noise", "f.value"}
    assert list(data.observed_data.data_vars) == ["y"]
    assert data.posterior_predictive["y"].shape == data.log_likelihood["y"].shape == (2, 100, 25)
    noise = posterior.samples["noise"][0].item()
    mean, sd = gp_posterior(f.covariance(x), y[:-1], noise)
    wanted = dist.Normal(mean, (sd**2 + noise**2).sqrt()).log_prob(y[-1]).item()
    assert data.log_likelihood["y"][0, 0, -1] == pytest.approx(wanted, abs=1e-5)


@pytest.mark.slow
def test_arviz_compares_and_plots(sampled, rbf_prior, rows):
    matplotlib.use("Agg")
    flat = GPPriorBNN(rbf_prior, 8, name="f", freeze_hidden=True, lengthscale=100.0)
    good, poor = (
        sampled[1].to_arviz(),
        nuts(marginal(flat, noise=None), *rows, num_samples=100, warmup_steps=50).to_arviz(),
    )
    assert list(arviz.compare({"poor": poor, "good": good}).index) == ["good", "poor"]
    assert np.isfinite(arviz.loo(good).se) and len(arviz.summary(good)) == 26
    plot_predictive = getattr(arviz, "plot_ppc_dist", None) or arviz.plot_ppc
    for plot in (
        arviz.plot_energy,
        plot_predictive,
        lambda d: arviz.plot_trace(d, var_names=["noise"]),
    ):
        assert plot(good) is not None


def test_saved_posteriors_predict_the_same(fitted, sampled, rbf_prior, rows, tmp_path):
    rbf_prior.save(tmp_path / "prior")
    prior, path = LearnedPrior.load(tmp_path / "prior"), tmp_path / "posterior"
    rebuilt = [
        regression(GPPriorBNN(prior, 8, name="f", lengthscale=PyroParam(0.1)), noise=None),
        marginal(GPPriorBNN(prior, 16, name="f", freeze_hidden=True), noise=None),
    ]
    for posterior, model in zip((fitted, sampled[1]), rebuilt, strict=True):
        posterior.save(path)
        loaded = Posterior.load(path, model)
        assert torch.equal(loaded.predict(rows[0])["y"], posterior.predict(rows[0])["y"])
        assert loaded.summary().equals(posterior.summary())
        assert (
            loaded.to_arviz(*rows)
            .log_likelihood["y"]
            .equals(posterior.to_arviz().log_likelihood["y"])
        )
    with pytest.raises(ValueError, match="not a saved posterior"):
        Posterior.load(tmp_path / "prior", model)


@pytest.mark.parametrize(
    "change",
    [{"width": 18}, {"seed": 1}, {"lengthscale": 2.0}, {"name": "g"}, {"prior": "matern_prior"}],
)
def test_another_layer_is_refused(request, sampled, change, tmp_path):
    sampled[1].save(tmp_path / "posterior")
    options = {"prior": "rbf_prior", "width": 16, "name": "f", "freeze_hidden": True} | change
    layer = GPPriorBNN(request.getfixturevalue(options.pop("prior")), **options)
    with pytest.raises(ValueError, match="layer"):
        Posterior.load(tmp_path / "posterior", marginal(layer, noise=None))


def test_a_notebook_shows_the_method_and_the_sites(rbf_prior, data):
    model = regression(GPPriorBNN(rbf_prior, 8, name="<f>", freeze_hidden=True))
    posterior = svi(model, *data, num_samples=3)
    shown = posterior._repr_html_()
    assert html.escape(posterior.method) in shown and "&lt;f&gt;.output_weight (8,)" in shown


@pytest.mark.parametrize("work", [torch.sin, lambda v: v.cumsum(0), lambda v: v - v.mean()])
def test_the_kept_values_of_many_rows_are_those_among_all_the_rows(rbf_prior, work):
    f, x = GPPriorBNN(rbf_prior, 32, name="f", freeze_hidden=True), torch.linspace(-3, 3, 1999)

    def model(x, y=None):
        pyro.deterministic("derived", work(mean := f(x)), event_dim=0)
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, NOISE), obs=y)

    posterior = svi(model, x, x.sin() + NOISE * torch.randn(len(x)), num_samples=3)
    wanted = posterior.predict(x)["derived"][:, ::2]
    torch.testing.assert_close(fit_of(posterior).tracked["derived"], wanted, rtol=1e-3, atol=1e-3)
