"""Prediction runs the model on many draws at once, with the result of one draw at a time."""

import random

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch import kernels
from pyro.infer.autoguide import AutoNormal

from pyro_gpprior import AutoRealNVP, GPPriorBNN
from pyro_gpprior.infer import predictor
from pyro_gpprior.network.frozen import FrozenBasis
from pyro_gpprior.program import replay, sharing
from tests.helpers import NOISE, cached_transfer, marginal, rbf, regression, scaled, svi

pytestmark = pytest.mark.filterwarnings("ignore::pyro_gpprior.PosteriorWarning")
DRAWS, POSITIVE = 30, dist.LogNormal(0.0, 0.5)


class Counted:
    def __init__(self, model):
        self.model, self.runs = model, 0

    def __call__(self, *args):
        self.runs += 1
        return self.model(*args)


def fitted(model, *data, num_samples=DRAWS):
    guide = AutoNormal(model, init_scale=0.5)
    return svi(model, *data, guide=guide, num_steps=1, num_samples=num_samples)


def one_at_a_time(model, posterior, x, site="mean"):
    draws = ({k: v[i] for k, v in posterior.samples.items()} for i in range(DRAWS))
    traces = (pyro.poutine.trace(pyro.condition(model, one)).get_trace(x) for one in draws)
    return torch.stack([trace.nodes[site]["value"] for trace in traces])


def in_groups(f, x, value):
    with pyro.plate("groups", 2, dim=-2):
        return f(x).sum(0)


def twice(f, x, value):
    function = f.sample_function()
    return function(x) * function(-x)


def two_blocks():
    return cached_transfer(scaled(rbf(), 2.0) + scaled(rbf(3.0), 0.5), (-3, 3))


def two_tasks():
    return cached_transfer(kernels.MultitaskKernel(rbf(), num_tasks=2).double(), (-3, 3))


USES = {
    "plain": ({}, lambda f, x, value: f(x)),
    "sampled hidden layer": ({"freeze_hidden": False}, lambda f, x, value: f(x)),
    "sampled lengthscale": ({"lengthscale": POSITIVE}, lambda f, x, value: f(x)),
    "given lengthscale": ({}, lambda f, x, value: f(x, lengthscale=value)),
    "moving inputs": ({}, lambda f, x, value: f(x + value)),
    "inputs that seldom move": ({}, lambda f, x, value: f(x + (value > 2))),
    "called twice": ({}, twice),
    "groups": ({"outputscale": POSITIVE}, in_groups),
    "groups of lengthscales": ({"lengthscale": POSITIVE}, in_groups),
    "outputs": ({"output_dim": 2, "outputscale": POSITIVE}, lambda f, x, value: f(x).prod(-1)),
    "tasks": ({"prior": two_tasks}, lambda f, x, value: f(x).prod(-1)),
    "components": ({"prior": two_blocks}, lambda f, x, value: torch.sub(*f.components(x))),
    "changed in place": ({}, lambda f, x, value: f(x).mul_(2)),
    "a branch that no draw takes": ({}, lambda f, x, value: -x if value < 0 else f(x)),
}


@pytest.mark.parametrize("use", USES)
def test_draws_in_one_run_are_what_pyro_computes_one_at_a_time(use, data, monkeypatch):
    monkeypatch.setattr(replay, "_VALUES_AT_ONCE", 2**11)  # Several runs, and several chunks.
    monkeypatch.setattr("pyro_gpprior.network.backend._ELEMENTS_AT_ONCE", 2**8)
    monkeypatch.setattr(sharing, "_MANY_DRAWS", DRAWS)
    options, call = {"freeze_hidden": True} | USES[use][0], USES[use][1]
    prior = options.pop("prior", lambda: cached_transfer(scaled(rbf(), 2.0), (-3, 3)))()
    f = GPPriorBNN(prior, 8, name="f", **options)

    @Counted
    def model(x, y=None):
        mean = pyro.deterministic("mean", call(f, x, pyro.sample("value", POSITIVE)))
        pyro.sample("y", dist.Normal(mean, NOISE).to_event(1), obs=y)

    posterior, model.runs = fitted(model, *data), 0
    found = posterior.predict(data[0])["mean"]
    assert model.runs < DRAWS / 2
    torch.testing.assert_close(found, one_at_a_time(model, posterior, data[0]), atol=1e-5, rtol=0)


def with_seed_of_its_own(value):
    return value + torch.randn((), generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    "change", [lambda v: v if v > 1 else -v, lambda v: v.item(), with_seed_of_its_own]
)
def test_a_model_that_cannot_be_batched_goes_draw_by_draw(change, rbf_prior, data):
    f = GPPriorBNN(rbf_prior, 8, freeze_hidden=True)

    def model(x, y=None):
        value = change(pyro.sample("value", POSITIVE))
        regression(lambda x: f(x) * value)(x, y)

    posterior = fitted(model, *data)
    wanted = one_at_a_time(model, posterior, data[0])
    torch.testing.assert_close(posterior.predict(data[0])["mean"], wanted)


@pytest.mark.parametrize("noise", [random.random, np.random.rand, np.random.default_rng(0).random])
def test_noise_from_another_library_is_fresh_for_each_draw(noise):
    def model(y=None):
        pyro.deterministic("noise", torch.tensor(noise()))
        pyro.sample("y", dist.Normal(pyro.sample("mean", POSITIVE), 1.0), obs=y)

    assert len(fitted(model, torch.ones(())).predict()["noise"].unique()) == DRAWS


@pytest.mark.parametrize(
    "likelihood",
    [dist.Poisson, dist.Exponential, lambda v: dist.StudentT(9, v), lambda v: dist.Laplace(v, 1)],
)
def test_each_draw_gets_noise_of_its_own(likelihood):
    @Counted
    def model(x, y=None):
        pyro.sample("unused", POSITIVE)
        with pyro.plate("data", len(x)):
            pyro.sample("y", likelihood(x), obs=y)

    x, count = torch.tensor([1.0, 3.0]), 4000
    posterior, model.runs = fitted(model, x, x), 0
    mean, sd = posterior.predict_moments(x, num_samples=count)["y"]
    wanted = likelihood(x)
    assert model.runs < 10 and ((mean - wanted.mean).abs() < 4.5 * sd / count**0.5).all()
    # The exponential's kurtosis of nine is the largest.
    assert ((sd / wanted.stddev - 1).abs() < 4.5 * (2 / count) ** 0.5).all()


def test_features_are_computed_once_whatever_the_outputscale(data, monkeypatch):
    prior = cached_transfer(scaled(rbf(), 2.0), (-3, 3))
    f = GPPriorBNN(prior, 8, freeze_hidden=True, outputscale=POSITIVE)
    posterior, calls, blocks = fitted(regression(f), *data), [], FrozenBasis.blocks
    monkeypatch.setattr(FrozenBasis, "blocks", lambda *args: calls.append(0) or blocks(*args))
    monkeypatch.setattr(replay, "_VALUES_AT_ONCE", 2**10)
    posterior.predict_moments(data[0])
    assert len(calls) == 1 + 1  # The second is the check on one draw.


@pytest.mark.parametrize("guide", [AutoNormal, AutoRealNVP])
def test_a_marginals_weights_are_drawn_together_and_exactly(guide, rbf_prior, data):
    f = GPPriorBNN(rbf_prior, 8, name="f", freeze_hidden=True, lengthscale=POSITIVE)
    (x, y), model, count = data, Counted(marginal(f)), 99
    posterior = svi(model, x, y, guide=guide(model), num_steps=1, num_samples=count, beta=0)
    assert model.runs < count / 2
    values, white = posterior.predict(x[:1])["f.value"][:, 0], []
    for value, lengthscale in zip(values, posterior.samples["f.lengthscale"], strict=True):
        joint = f.covariance(x, lengthscale=lengthscale)
        gain = torch.linalg.solve(joint + NOISE**2 * torch.eye(len(x)), joint[0])
        white.append((value - gain @ y) / (joint[0, 0] - gain @ joint[0]).sqrt())
    sd, mean = torch.std_mean(torch.stack(white))
    assert abs(mean) < 4.5 / count**0.5 and abs(sd - 1) < 4.5 / (2 * count) ** 0.5


def test_draws_beyond_the_memory_are_refused_before_any_is_made(rbf_prior, data, monkeypatch):
    model = Counted(regression(GPPriorBNN(rbf_prior, 8, freeze_hidden=True)))
    posterior, x = fitted(model, *data), data[0]
    with pytest.raises(ValueError, match=r"predict_moments.*num_samples"):
        posterior.predict(x, num_samples=10**13)
    monkeypatch.setattr(predictor, "total_memory", lambda device: DRAWS * x.nbytes)
    for size in (None, 4):
        with pytest.raises(ValueError, match=r"predict_moments.*num_samples=1\d "):
            posterior.predict(x, batch_size=size)
    assert posterior.predict_moments(x)["y"][0].shape == x.shape


def test_an_error_that_the_model_catches_concerns_only_the_draws_that_cause_it():
    def model(y):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        try:
            root = torch.linalg.cholesky((1.5 + level).view(1, 1))[0, 0]
        except torch.linalg.LinAlgError:
            root = torch.tensor(-1.0)
        pyro.deterministic("root", root)
        pyro.sample("y", dist.Normal(level, 10.0), obs=y)

    def guide(y):
        pyro.sample("level", dist.Normal(0.0, 1.0))

    posterior = svi(model, torch.tensor(0.0), guide=guide, num_samples=200, num_steps=1)
    wanted = (1.5 + posterior.samples["level"]).sqrt().nan_to_num(-1.0)
    assert 0 < (wanted < 0).sum() < 30
    torch.testing.assert_close(posterior.predict(None)["root"], wanted)
