"""A posterior knows the rows that it was fitted on, and leaves the user's modules alone."""

import copy
from contextlib import nullcontext
from functools import partial

import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import safetensors.torch
import torch
from torch import nn

from pyro_gpprior import GPPriorBNN, InputWarning, Posterior
from pyro_gpprior.infer.update import seen
from pyro_gpprior.io import container
from tests.helpers import NOISE, nuts, regression, svi
from tests.test_as_fitted import Centre
from tests.test_stored_files import header

pytestmark = pytest.mark.filterwarnings("ignore::pyro_gpprior.PosteriorWarning")
X = torch.linspace(-2, 2, 10).double()
DOSE, Y = X.cos(), X.sin()


def with_own_latents(x, dose, y=None):
    dose = torch.tensor(dose["mg"].to_numpy()) if isinstance(dose, pd.DataFrame) else dose
    with pyro.plate("rows", len(x)):
        pyro.sample(
            "y", dist.Normal(dose + pyro.sample("own", dist.Normal(0 * x, 1.0)), NOISE), obs=y
        )


@pytest.mark.parametrize(
    "form",
    [lambda v: v, lambda v: float(v[0]), lambda v: pd.DataFrame({"mg": v.numpy(), "unit": "mg"})],
    ids=["tensor", "number", "frame"],
)
def test_a_rows_latent_belongs_to_all_its_arguments(form, tmp_path):
    live = svi(with_own_latents, X, form(DOSE), Y, num_samples=5)
    live.save(tmp_path / "fit")
    for posterior in live, Posterior.load(tmp_path / "fit", with_own_latents):
        for y in None, Y, 0 * Y:
            keywords = {"y": y, "dose": form(DOSE.clone())}
            own = posterior.predict(X, model_kwargs=keywords, return_sites="own")["own"]
            assert own.equal(live.samples["own"])
        with pytest.warns(InputWarning, match=r"\['dose'\] differ"):
            own = posterior.predict(X, form(DOSE + 1), return_sites="own")["own"]
        assert not own.equal(live.samples["own"])
        with pytest.warns(InputWarning, match=r"\['y'\] differ"):
            posterior.log_predictive(X, form(DOSE), -Y)


@pytest.fixture
def model(rbf_prior):
    return regression(GPPriorBNN(rbf_prior, "auto", name="f"))


@pytest.mark.parametrize("is_updated", [False, True])
def test_load_takes_the_rows_in_any_order_and_no_others(is_updated, model, tmp_path):
    end, path = 7 if is_updated else 10, tmp_path / "fit"
    posterior = svi(model, X[:end].float(), Y[:end].float(), num_samples=5)
    (posterior.update(X[end:], Y[end:]) if is_updated else posterior).save(path)
    Posterior.load(path, model, X.numpy(), model_kwargs={"y": Y})
    Posterior.load(path, model, X.flip(0), Y.flip(0))
    for others in (X, 2 * Y), (X + 1, Y), (X, Y.flip(0)), (Y, X), (X,):
        with pytest.raises(ValueError, match="not the posterior's rows"):
            Posterior.load(path, model, *others)


def test_load_takes_the_rows_in_single_precision(model, tmp_path):
    (live := svi(model, X, Y, num_samples=5)).save(path := tmp_path / "fit")
    loaded = Posterior.load(path, model, X.float(), Y)
    found, expected = (one.update(DOSE, Y).predict_moments(X)["mean"] for one in (loaded, live))
    torch.testing.assert_close(found[0], expected[0], atol=5 * NOISE, rtol=0)
    for others in (X.float(), 2 * Y), (X + 1e-12, Y):
        with pytest.raises(ValueError, match="not the posterior's rows"):
            Posterior.load(path, model, *others)


def test_exported_function_values_keep_their_rows_in_any_order(model, tmp_path):
    x, y = (pd.Series(v.numpy(), index=[3, 1, 4, 0, 5, 9, 2, 6, 8, 7]) for v in (X, Y))
    (live := svi(model, x, y, num_samples=5)).save(tmp_path / "fit")
    rows, expected = (x.sort_index(), y.sort_index()), live.predict(x)["mean"].mean(0)
    loaded = Posterior.load(tmp_path / "fit", model, *rows)
    for groups in loaded.to_arviz(), live.to_arviz(*rows), live.to_arviz(x[:4], y[:4]):
        found = groups.posterior["f.value"].mean(["chain", "draw"]).to_series()[x.index]
        assert found.to_numpy() == pytest.approx(expected.numpy())


def test_an_edit_of_the_users_tensor_changes_nothing(model):
    posterior = svi(model, X, y := Y.clone(), num_samples=5)
    y[3] = 9.0
    assert (posterior.to_arviz().observed_data["y"].values == Y.numpy()).all()


def test_an_edit_of_rows_too_many_to_copy_is_refused(model, monkeypatch, tmp_path):
    monkeypatch.setattr(seen, "_MOST_VALUES_COPIED", 5)
    posterior = svi(model, X, y := Y.clone(), num_samples=5)
    y[3] += 1e-9
    for use in posterior.to_arviz, lambda: posterior.update(X + 1, Y):
        with pytest.raises(ValueError, match="changed in place"):
            use()
    posterior.save(tmp_path / "fit")
    Posterior.load(tmp_path / "fit", model, X, Y).update(X + 1, Y)


@pytest.mark.parametrize("width", [10**10, 5000, -1])
def test_a_declared_width_must_be_that_of_the_weights(width, model, tmp_path):
    svi(model, X, Y, num_samples=2).save(path := tmp_path / "fit")
    tensors, description = safetensors.torch.load_file(path), header(path)[1]
    del tensors["bases/0/0/anchors"]
    names = [name.replace("anchors", "width") for name in description["bases"]["f"]]
    tensors["bases/0/0/width"] = torch.tensor(width)
    container.write(
        tmp_path / "edited", "posterior", 3, description | {"bases": {"f": names}}, tensors
    )
    with pytest.raises(ValueError, match="not a valid posterior: the basis of 'f'"):
        Posterior.load(tmp_path / "edited", model)


@pytest.mark.parametrize("fails", [False, True])
@pytest.mark.parametrize("fit", [partial(svi, num_steps=3), partial(nuts, warmup_steps=2)])
def test_a_fit_leaves_modules_as_they_were(fails, fit):
    net = nn.Sequential(Centre(), nn.Linear(1, 1), nn.BatchNorm1d(1))
    table, before = nn.Embedding(1, 3, max_norm=0.01), copy.deepcopy(net.state_dict())
    weight = table.weight.detach().clone()

    def model(x, y):
        mean = net(x[:, None])[:, 0] + table(torch.tensor(0)).sum()
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(level + mean, 1.0).to_event(), obs=y)

    with pytest.raises(ValueError, match="shape") if fails else nullcontext():
        fit(model, X.float(), Y.float()[fails:], num_samples=2)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert table.weight.equal(weight) and all(one.grad is None for one in net.parameters())
