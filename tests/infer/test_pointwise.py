"""Moments need no prior network where the model keeps a layer's rows apart, and only there."""

import copy

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_gpprior import GPPriorBNN, Posterior
from pyro_gpprior.network.frozen import FrozenBlock
from tests.helpers import cached_transfer, rbf, scaled, svi

DRAWS, NOISE = 400, 0.3
X = torch.linspace(-1, 1, 8, dtype=torch.float64)
# The last ones are too far for the anchors to say anything.
NEW = torch.tensor([0.1, 1.5, 2.5, 6.0, 9.0, 12.0], dtype=torch.float64)


class Model:
    """What it ``derives`` can change after the fit."""

    def __init__(self, **hyperparameters):
        prior = cached_transfer(scaled(rbf(), 2.0), (-3, 3))
        self.f, self.derives = GPPriorBNN(prior, "auto", name="f", **hyperparameters), None

    def __call__(self, x, y=None):
        level, f = pyro.sample("level", dist.Normal(0.0, 0.5)), self.f.sample_function()
        if self.derives:
            pyro.deterministic("derived", self.derives(f, x, level))
        else:
            with pyro.plate("data", len(x)):
                pyro.sample("y", dist.Normal(level + f(x), NOISE), obs=y)


def fitted(**hyperparameters):
    return (model := Model(**hyperparameters)), svi(model, X, X.sin(), num_samples=DRAWS)


@pytest.fixture(scope="module")
def inferred():
    return fitted(lengthscale=dist.LogNormal(0.0, 0.3), outputscale=dist.LogNormal(0.0, 0.3))


def test_moments_are_the_exact_gps_without_a_prior_network(monkeypatch):
    _, posterior = fitted()
    monkeypatch.delattr(FrozenBlock, "hidden")
    both = torch.cat([X, NEW])
    joint = 2 * (-((both[:, None] - both) ** 2) / 2).exp() + 0.5**2 + NOISE**2 * torch.eye(14)
    gain = torch.linalg.solve(joint[:8, :8], joint[:8, 8:]).T
    exact = dist.Normal(gain @ X.sin(), (joint[8:, 8:] - gain @ joint[:8, 8:]).diag().sqrt())
    mean, sd = posterior.predict_moments(NEW)["y"]
    assert ((mean - exact.mean).abs() < 4.5 * sd / DRAWS**0.5).all()
    assert ((sd / exact.stddev - 1).abs() < 4.5 / (2 * DRAWS) ** 0.5).all()


def in_place(f, x, level):
    value = f(x)
    value[1:].sub_(value[:-1].clone())
    return value


APART = {
    "a link": lambda f, x, level: (level + f(x)).sigmoid(),
    "classes": lambda f, x, level: torch.stack([f(x), level + 0 * x], -1).softmax(-1)[:, 0],
    "another order": lambda f, x, level: f(x)[[5, 5, 0]],
    "noise": lambda f, x, level: pyro.sample("count", dist.Poisson(f(x).sigmoid())),
}
JOINED = {
    "a sum": lambda f, x, level: f(x).sum(),
    "differences": lambda f, x, level: f(x).diff(),
    "a transpose": lambda f, x, level: (value := f(x)) * value[:, None],
    "a product with a matrix": lambda f, x, level: x.outer(x) @ f(x),
    "in place": in_place,
    "two calls": lambda f, x, level: f(x) - f(x + 3),
    "a batch of inputs": lambda f, x, level: f(torch.stack([x, x + 3])[..., None]).diff(dim=0),
    "through NumPy": lambda f, x, level: torch.tensor(f(x).numpy().cumsum()),
    "a derivative": lambda f, x, level: torch.func.jvp(f, (x,), (torch.ones_like(x),))[1],
}


@pytest.mark.filterwarnings("ignore:The posterior has no draws")
@pytest.mark.parametrize("name", APART)
def test_rows_that_stay_apart_have_the_moments_of_whole_functions(name, inferred, monkeypatch):
    model, posterior = inferred
    monkeypatch.setattr(model, "derives", APART[name])
    draws = posterior.predict(NEW)["derived"]
    monkeypatch.delattr(FrozenBlock, "hidden")
    mean, sd = posterior.predict_moments(NEW)["derived"]
    squares = (draws - draws.mean(0)) ** 2
    # Both have an error, and one has twice the variance, since its draws come in pairs.
    for found, each in ((mean, draws), (sd**2, squares)):
        assert ((found - each.mean(0)).abs() < 4.5 * each.std(0) * (3 / DRAWS) ** 0.5).all()


def in_a_plate(f, x):
    with pyro.plate("members", 2, dim=-2):
        return f(x)[1:].T


LAYOUTS = {
    "outputs": ({"output_dim": 2}, lambda f, x: f(x)),
    "a plate": ({}, in_a_plate),
    # The far rows are of a new group.
    "groups": ({"num_groups": 2}, lambda f, x: f(x, group=(x > 0).long() + (x > 7))[:, None]),
    "blocks": ({}, lambda f, x: torch.stack(f.components(x), -1)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_each_function_of_a_layer_misses_a_part_of_its_own(name, monkeypatch):
    options, call = LAYOUTS[name]
    prior = cached_transfer(scaled(rbf(), 2.0) + scaled(rbf(3.0), 0.5), (-3, 3))
    f = GPPriorBNN(prior, "auto", name="f", **options)

    def model(x, y=None):
        total = pyro.deterministic("total", call(f, x).sum(-1))
        pyro.sample("y", dist.Normal(total, NOISE).to_event(1), obs=y)

    posterior = svi(model, X, X.sin(), num_samples=DRAWS)
    wanted_sd, wanted = torch.std_mean(posterior.predict(NEW)["total"], 0)
    monkeypatch.delattr(FrozenBlock, "hidden")
    mean, sd = posterior.predict_moments(NEW)["total"]
    assert ((mean - wanted).abs() < 4.5 * sd / DRAWS**0.5).all()
    assert ((sd / wanted_sd - 1).abs() < 4.5 / DRAWS**0.5).all()


def assert_moments_are_of_the_draws(posterior, site="derived", count=12):
    options = {"num_samples": count, "return_sites": [site]}
    wanted = torch.std_mean(posterior.predict(NEW, **options)[site], 0)[::-1]
    torch.testing.assert_close(posterior.predict_moments(NEW, **options)[site], wanted)


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("name", JOINED)
def test_a_model_that_has_come_to_join_its_rows_gets_whole_functions(name, inferred, monkeypatch):
    model, posterior = inferred
    posterior.predict_moments(NEW, num_samples=12)
    monkeypatch.setattr(model, "derives", JOINED[name])
    assert_moments_are_of_the_draws(posterior)


def test_a_branch_that_the_first_draw_does_not_take_may_join_the_rows(inferred, monkeypatch):
    model, posterior = inferred
    first = posterior.samples["level"][0]
    monkeypatch.setattr(model, "derives", lambda f, x, v: f(x) if v == first else f(x).cumsum(0))
    assert_moments_are_of_the_draws(posterior)


def test_the_weights_that_are_asked_for_are_the_posteriors_own(inferred):
    assert_moments_are_of_the_draws(inferred[1], "f.output_weight")


@pytest.mark.parametrize("site", ["f.output_weight", "f.lengthscale"])
def test_draws_that_are_edited_after_a_prediction_are_solved_anew(site, inferred):
    posterior = copy.deepcopy(inferred[1])
    before = posterior.predict(NEW, return_sites=["f.value"])["f.value"]
    posterior.samples[site].view(DRAWS, -1)[:, -1] *= 2
    found, wanted = (
        one.predict(NEW, return_sites=["f.value"])["f.value"]
        for one in (posterior, copy.copy(posterior))
    )
    assert found.equal(wanted) and not found.equal(before)


def test_a_file_holds_a_seed_for_the_prior_network_unless_it_has_changed(inferred, tmp_path):
    model, posterior = inferred
    sizes = []
    for one in (posterior, posterior.update(NEW, NEW.sin())):
        one.save(path := tmp_path / "posterior")
        torch.testing.assert_close(Posterior.load(path, model).samples, one.samples, rtol=0, atol=0)
        sizes.append(path.stat().st_size)
    assert sizes[0] < posterior.samples["f.output_weight"].nbytes / 4
