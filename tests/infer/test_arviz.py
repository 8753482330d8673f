"""What ArviZ and xarray need of the names and the groups that they are given."""

import importlib
import os
from pathlib import Path

import arviz
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_gpprior import GPPriorBNN, Posterior
from pyro_gpprior.infer import budget
from tests.helpers import NOISE, assert_matches, gp_posterior, marginal, nuts, regression, svi

pytestmark = pytest.mark.filterwarnings("ignore::pyro_gpprior.PosteriorWarning")
QUICK = {"num_steps": 1, "num_samples": 4}


def test_a_marginals_predictive_draws_leave_their_row_out(rbf_prior, data):
    f, (x, y) = GPPriorBNN(rbf_prior, 16, name="f", freeze_hidden=True, lengthscale=0.2), data
    groups = nuts(marginal(f), x, y, num_samples=500).to_arviz(disable_progbar=True)
    draws = torch.from_numpy(groups.posterior_predictive["y"].values).flatten(0, 1)
    mean, sd = gp_posterior(f.covariance(x), y[:-1])
    assert_matches(draws[:, -1:], mean, (sd**2 + NOISE**2).sqrt(), len(draws))


@pytest.mark.parametrize("version", [arviz.__version__, "1.0.0"])
def test_every_site_is_kept_whatever_its_name(version, monkeypatch):
    names = ["chain", "draw", "draw_", "a/b", "a.b", "y_dim_0", "a.b_dim_0"]

    def model(y):
        total = sum(
            pyro.sample(name, dist.Normal(torch.zeros(2), 1.0).to_event()) for name in names
        )
        pyro.sample("y", dist.Normal(total, 1.0).to_event(), obs=y)

    posterior = svi(model, torch.zeros(2), **QUICK)
    monkeypatch.setattr(arviz, "__version__", version)
    found = posterior.to_arviz().posterior
    slashed = "a/b" if version.startswith("0.") else "a.b_"
    assert list(found.data_vars) == ["chain_", "draw__", "draw_", slashed, *names[4:]]
    for name, renamed in zip(names, found.data_vars, strict=True):
        assert (found[renamed].values[0] == posterior.samples[name].numpy()).all()


def test_a_site_named_like_a_function_hides_neither(rbf_prior, data):
    f = GPPriorBNN(rbf_prior, 8, name="f", freeze_hidden=True)

    def model(form, x, y):
        form(f, noise=pyro.sample("f.value", dist.LogNormal(0.0, 1.0)))(x, y)

    posterior = svi(lambda *args: model(regression, *args), *data, **QUICK)
    assert {"f.value", "f.value_ (30 values)"} <= set(posterior.summary(disable_progbar=True).index)
    with pytest.raises(ValueError, match=r"'f\.value'.*Rename"):
        svi(lambda *args: model(marginal, *args), *data, num_steps=10**9)


def linear(likelihood):
    def model(x, y=None, mask=True):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        with pyro.plate("rows", len(x)):
            pyro.deterministic("x", x + 0 * slope, event_dim=0)
            pyro.sample("y", likelihood(slope * x, mask), obs=y)

    return model


X = torch.linspace(-1, 1, 12).double()
IS_SEEN = torch.arange(12) % 3 > 0
POINTWISE = "log_likelihood", "posterior_predictive", "observed_data"


@pytest.mark.parametrize(
    ("likelihood", "gap"),
    [
        (lambda mean, _: dist.NanMaskedNormal(mean, 1.0), torch.nan),
        (lambda mean, mask: dist.Normal(mean, 1.0).mask(mask), 99.0),
    ],
)
def test_missing_rows_are_in_no_group_and_the_rest_keep_their_index(likelihood, gap):
    index = pd.date_range("2020-01-01", periods=12)
    x, y = (pd.Series(v.numpy(), index) for v in (X, X.where(IS_SEEN, gap)))
    posterior = svi(linear(likelihood), x, y, IS_SEEN, num_samples=5)
    for found in posterior.to_arviz(), posterior.to_arviz(x, y, IS_SEEN):
        for group in POINTWISE:
            assert found[group]["y"].indexes["y_dim_0"].equals(index[IS_SEEN.numpy()])
        assert found.posterior["x"].indexes["x_dim_0"].equals(index)
    wanted = dist.Normal(posterior.samples["slope"][:, None] * X, 1.0).log_prob(X)
    np.testing.assert_allclose(found.log_likelihood["y"][0], wanted[:, IS_SEEN], rtol=1e-6)


COVARIANCE = torch.tensor([[1.0, 0.8], [0.8, 1.0]]).double()
OUTPUTS = {
    "apart": lambda mean, mask: (
        dist.Normal(mean[:, None].expand(-1, 2), 1.0).mask(mask).to_event(1)
    ),
    "joint": lambda mean, _: dist.MultivariateNormal(mean[:, None].expand(-1, 2), COVARIANCE),
}


@pytest.mark.parametrize("kind", [*OUTPUTS, "gaps"])
def test_loo_pit_of_several_outputs(kind):
    x = torch.linspace(-1, 1, 100).double()
    y = x[:, None] + dist.MultivariateNormal(0 * x[:2], COVARIANCE).sample((100,))
    mask = torch.rand(100, 2) < (0.7 if kind == "gaps" else 1)
    posterior = svi(linear(OUTPUTS.get(kind, OUTPUTS["apart"])), x, y, mask)
    errors = y - posterior.samples["slope"].mean() * x[:, None]
    errors = (errors - 0.8 * errors.flip(1)) / 0.6 if kind == "joint" else errors
    pit = arviz.loo_pit(posterior.to_arviz(), y="y") if arviz.__version__ < "1" else pytest.skip()
    assert np.abs(np.ravel(pit) - torch.special.ndtr(errors)[mask].numpy()).mean() < 0.03


def test_an_output_is_scored_given_those_of_its_row_that_are_present():
    y = torch.stack([X, X.where(IS_SEEN, torch.nan)], 1)
    joint = lambda m, _: dist.NanMaskedMultivariateNormal(m[:, None].expand(-1, 2), COVARIANCE)  # noqa: E731
    posterior = svi(linear(joint), X, y, num_samples=2)
    found, mean = posterior.to_arviz().log_likelihood["y"][0, 0], posterior.samples["slope"][0] * X
    given, alone = dist.Normal(mean + 0.8 * (X - mean), 0.6), dist.Normal(mean, 1.0)
    wanted = given.log_prob(X).where(IS_SEEN, alone.log_prob(X))
    np.testing.assert_allclose(found, wanted.numpy()[found["y_dim_0"].values], rtol=1e-5)
    assert len(found) == 20


def test_only_the_axis_that_a_column_indexes_takes_its_categories():
    levels, season = ["north", "east", "south"], torch.arange(12) // 4
    table = pd.DataFrame({"region": pd.Categorical(levels * 4, levels), "x": X.numpy()})

    def model(table, y=None):
        a, b = (pyro.sample(k, dist.Normal(torch.zeros(3), 1.0).to_event()) for k in "ab")
        region = torch.tensor(table["region"].cat.codes.to_numpy()).long()
        pyro.sample("y", dist.Normal(a[region] + b[season], 1.0).to_event(), obs=y)

    found = svi(model, table, X.float(), num_samples=5).to_arviz().posterior
    assert list(found["a_dim_0"]) == levels and list(found["b_dim_0"]) == [0, 1, 2]


@pytest.mark.parametrize("way", ["whole", "many rows", "batches", "updated"])
def test_thinned_rows_keep_their_labels(way, rbf_prior, tmp_path, monkeypatch):
    f, rows = GPPriorBNN(rbf_prior, 8, name="f", freeze_hidden=True), torch.arange(4100.0).double()

    def model(row, y=None):
        pyro.deterministic("row", row)
        regression(f)(row / 4100, y)

    if way != "whole":
        monkeypatch.setattr(budget, "EXACT_ROWS", 3000)
    options = {"batch_size": 50, "anneal_steps": 1, "num_steps": 2} if way == "batches" else {}
    own = rows[:-7] if way == "updated" else rows[:1500] if way == "whole" else rows
    posterior = svi(model, own, 0 * own, num_samples=2, **options)
    (posterior.update(rows[-7:], 0 * rows[-7:]) if way == "updated" else posterior).save(
        tmp_path / "a"
    )
    found = Posterior.load(tmp_path / "a", model).to_arviz().posterior
    assert found["row"].shape[2] == 1000
    assert (found["row"][0, 0] == found["row_dim_0"]).all()
    assert (found["f.value_dim_0"].values == found["row_dim_0"].values).all()


def test_a_marginal_scores_other_rows_by_the_fit_and_not_by_each_other(rbf_prior, data):
    f, (x, y) = GPPriorBNN(rbf_prior, 16, name="f", freeze_hidden=True), data
    posterior = nuts(marginal(f), x, y, num_samples=5)
    scores = posterior.to_arviz(x[:4], y[:4] + 1).log_likelihood["y"].values.reshape(-1, 4)
    wanted = dist.Normal(posterior.predict(x[:4])["f.value"], NOISE).log_prob(y[:4] + 1)
    np.testing.assert_allclose(scores, wanted, rtol=1e-4)


def test_sample_stats_follow_the_schema():
    model = linear(lambda mean, _: dist.StudentT(4.0, mean, 1.0))
    options = {"num_samples": 30, "warmup_steps": 20, "max_tree_depth": 2, "num_chains": 1}
    stats = nuts(model, X, X, **options).to_arviz().sample_stats
    assert (stats["reached_max_treedepth"] == (stats["n_steps"] > 1)).all()
    jitter = stats["step_size"] / stats["step_size_nom"]
    assert len(np.unique(stats["step_size_nom"])) == 1 and 0.05 < abs(jitter - 1).max() < 0.151


def test_a_cache_that_cannot_be_written_is_replaced_for_the_import(monkeypatch, tmp_path):
    def import_module(name, real=importlib.import_module):
        if name == "arviz":
            Path(os.environ["XDG_CACHE_HOME"], name).mkdir()
        return real(name)

    def model(y):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)

    posterior = svi(model, torch.ones(()), **QUICK)
    (blocked := tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(blocked))
    monkeypatch.setattr(importlib, "import_module", import_module)
    assert "z" in posterior.to_arviz().posterior and os.environ["XDG_CACHE_HOME"] == str(blocked)
