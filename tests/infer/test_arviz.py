"""What ArviZ and xarray need of the names and the groups that they are given."""

import importlib
import os
from pathlib import Path

import arviz
import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_gpprior import GPPriorBNN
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
