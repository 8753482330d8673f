"""Whatever goes wrong once training has ended, the user gets the posterior."""

import copy
import pickle
import warnings
from functools import partial
from itertools import islice

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal

from pyro_gpprior import AutoRealNVP, GPPriorBNN, Posterior, PosteriorWarning
from pyro_gpprior.infer.mcmc.sampler import NUTS
from pyro_gpprior.infer.svi.nested_fit import NestedFit
from pyro_gpprior.infer.training.trainer import Trainer
from tests.helpers import NOISE, gp_posterior, marginal, nuts, regression, svi
from tests.infer.test_training import (
    ADAM,
    BY_EITHER_METHOD,
    acting_at,
    after_a_search_step,
    interrupt,
)

pytestmark = pytest.mark.filterwarnings("ignore::pyro_gpprior.PosteriorWarning")
QUICK = {"num_steps": 2, "num_samples": 20}
FITS = [(8, regression), (8, marginal), ("auto", regression)]


@pytest.fixture
def failing(monkeypatch):
    """Makes a model raise in its first runs after the training, or the search, has ended."""

    def wrapped(model, error, times):
        left = []

        def arming(method, *args):
            found = method(*args)
            left.extend([error] * times)
            return found

        def fails(*args):
            if left:
                raise left.pop()
            return model(*args)

        for owner, name in (Trainer, "run"), (NestedFit, "search"):
            method = partial(arming, getattr(owner, name))
            monkeypatch.setattr(owner, name, lambda *args, method=method: method(*args))
        return fails

    return wrapped


@BY_EITHER_METHOD
@pytest.mark.parametrize("width, form", FITS)
def test_an_interrupt_returns_a_posterior_that_predicts(
    width, form, failing, rbf_prior, data, options
):
    f, (x, y) = GPPriorBNN(rbf_prior, 32 if width == 8 else width, name="f"), data
    with pytest.warns(PosteriorWarning, match="Interrupted.*unchecked"):
        posterior = svi(
            failing(form(f), KeyboardInterrupt, 1), x, y, num_steps=2, num_samples=50, **options
        )
    draws = posterior.predict(x[:3], return_sites=["f.value"])["f.value"]
    if form is regression or not options:  # Two steps do not fit a marginal's hidden layer.
        mean, sd = gp_posterior(rbf_prior.covariance(torch.cat([x, x[:3]])), y)
        assert ((draws.mean(0) - mean).abs() < sd).all()
    assert draws.std(0).max() < 2 * NOISE


@BY_EITHER_METHOD
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("width, form", FITS)
def test_a_model_that_fails_for_good_leaves_the_rest(
    width, form, error, failing, rbf_prior, data, options
):
    f = GPPriorBNN(rbf_prior, width, name="f")
    try:
        posterior = svi(failing(form(f, noise=None), error, 1000), *data, **QUICK, **options)
    except ZeroDivisionError as raised:
        posterior = raised.posterior
    assert posterior.samples["noise"].shape == (20,) and len(posterior.losses)
    # The engine draws the weights from its trace of the model, where a fit has one.
    has_weights = not options or form is regression
    assert ("f.output_weight" in posterior.samples) == has_weights
    said = "no function values.$" if has_weights else r"no draws of \[.*'f.output_weight'"
    with pytest.warns(PosteriorWarning, match=said):
        posterior.summary()


@BY_EITHER_METHOD
def test_a_warning_that_is_an_error_carries_the_posterior(rbf_prior, data, options):
    model = regression(GPPriorBNN(rbf_prior, 2, name="f", freeze_hidden=True))
    with pytest.raises(PosteriorWarning, match="width") as raised, warnings.catch_warnings():
        warnings.filterwarnings("error", "The width")
        svi(model, *data, **QUICK, **options)
    assert raised.value.posterior.samples["f.output_weight"].shape == (20, 2)


@pytest.mark.parametrize("stage", ["search", "Adam", "NUTS"])
def test_an_unfinished_posterior_says_so_for_good(stage, rbf_prior, data, tmp_path, monkeypatch):
    model = regression(GPPriorBNN(rbf_prior, 8, name="f", freeze_hidden=True), noise=None)

    def cut_short(*args, run=NUTS.run):
        yield from islice(run(*args), 15)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        if stage == "search":
            after_a_search_step(patch, interrupt)
            posterior = svi(model, *data, num_samples=20)
        elif stage == "Adam":
            posterior = svi(acting_at(3, interrupt, model), *data, num_samples=20, **ADAM)
        else:
            patch.setattr(NUTS, "run", cut_short)
            posterior = nuts(model, *data, warmup_steps=5, num_samples=50, parallel=False)
    posterior.update(data[0][:2] + 0.1, data[1][:2]).save(tmp_path / "fit")
    with pytest.warns(PosteriorWarning, match="unfinished"):
        loaded = Posterior.load(tmp_path / "fit", model)
    with pytest.warns(PosteriorWarning, match="unfinished"):
        loaded.summary()
    assert "unfinished" in repr(posterior) and "unfinished" in loaded.method


class Regression:
    def __init__(self, layer):
        self.layer = layer

    def __call__(self, x, y=None, link=None):
        regression(self.layer, noise=None)(x, y)


def by_hand(model):
    def guide(*args):
        pyro.sample("noise", dist.Delta(pyro.param("scale", torch.ones(()))))
        pyro.sample("f.output_weight", dist.Normal(torch.zeros(8), 1.0).to_event(1))

    return guide


@pytest.mark.parametrize(
    "width, guide, options",
    [
        (8, None, {"batch_size": 10}),
        (8, None, {"model_kwargs": {"link": lambda value: value}}),
        (8, None, ADAM | {"batch_size": 10}),
        (8, None, ADAM | {"model_kwargs": {"link": lambda value: value}}),
        (8, AutoNormal, {}),
        (8, AutoRealNVP, {}),
        (8, by_hand, {}),
        ("auto", None, {}),
    ],
)
def test_a_posterior_pickles_if_its_model_does(width, guide, options, rbf_prior, data):
    model = Regression(GPPriorBNN(rbf_prior, width, name="f", freeze_hidden=True))
    posterior = svi(model, *data, guide=guide and guide(model), **QUICK, **options)
    again = pickle.loads(pickle.dumps(posterior))
    assert again.predict(*data, None)["y"].equal(posterior.predict(*data, None)["y"])
    assert (again.guide is None) == (guide is by_hand or {"model_kwargs", *ADAM} <= set(options))
    assert copy.copy(posterior).guide is posterior.guide


@pytest.mark.parametrize("width, form", FITS)
def test_constant_targets_drive_the_noise_too_low_and_still_predict(width, form, rbf_prior, data):
    f, x = GPPriorBNN(rbf_prior, width, name="f", freeze_hidden=True), data[0]
    fit = partial(svi, form(f, noise=None), x, torch.zeros_like(x), num_samples=50)
    if width == "auto":
        posterior = fit()
    else:
        with pytest.raises(FloatingPointError, match="noise is so small") as raised:
            fit(optim=pyro.optim.SGD({"lr": 0.01}))
        posterior = raised.value.posterior
    assert posterior.predict(x)["y"].abs().max() < 1e-3
