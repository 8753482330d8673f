"""The default fit where latents multiply, a prior is vague, or a network could overfit."""

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_gpprior import GPPriorBNN
from pyro_gpprior.infer import budget
from tests.helpers import NOISE, assert_matches, points, rbf, regression, rms
from tests.infer.auto_helpers import auto, noisy
from tests.infer.test_effects import ESS, SCALE, ZERO, axis, moments, nested, normal, observe


def grid_moments(log_density, *axes):
    grid = torch.cartesian_prod(*axes)
    return moments(log_density(*grid.T[..., None]).sum(1).softmax(0), grid)


@pytest.mark.parametrize("has_a_hyperparameter", [True, False])
def test_factors_of_a_total_keep_their_spread(has_a_hyperparameter):
    """Each of 20 alike groups lies on the curve exp(a) b = 1."""
    y = torch.ones(20, dtype=torch.float64)

    def model(y):
        if has_a_hyperparameter:
            pyro.sample("idle", SCALE)
        observe(dist.Normal(normal("a", 20, scale=0.5).exp() * normal("b", 20), 0.15), y)

    def log_density(a, b):
        return dist.Normal(a.exp() * b, 0.15).log_prob(y[0]) - 2 * a**2 - b**2 / 2

    wanted = grid_moments(log_density, axis(-2, 2.5, 300), axis(-1, 5, 600))
    samples = nested(model, y).samples
    draws = torch.stack([samples["a"].flatten(), samples["b"].flatten()], 1)
    assert_matches(draws, *wanted, 4 * ESS)


def test_ordered_classes():
    y = torch.tensor([0] * 10 + [1] * 25 + [2] * 15)

    def cut(level, gap):
        return dist.OrderedLogistic(level, torch.stack([0 * gap, gap], -1))

    def model(y):
        observe(cut(normal("level"), pyro.sample("gap", SCALE)), y)

    def log_density(level, gap):
        prior = SCALE.log_prob(gap) - level**2 / 2
        return torch.cat([cut(level, gap).log_prob(y), prior], 1)

    wanted = grid_moments(log_density, axis(-1, 3.5, 60), axis(0.5, 4.5, 60))
    samples = nested(model, y).samples
    assert_matches(torch.stack([samples["level"], samples["gap"]], 1), *wanted, ESS)


def test_ordered_classes_of_a_slope_have_one_predictor_and_so_an_evidence():
    x, cuts = (1.3 * torch.arange(60.0).double()).sin(), axis(-2, 2, 6)
    y = dist.OrderedLogistic(x, cuts).sample()

    def model(y):
        observe(dist.OrderedLogistic(normal("slope") * x, cuts), y)

    slopes = axis(-3, 4, 200)
    logs = dist.OrderedLogistic(slopes[:, None] * x, cuts).log_prob(y).sum(1)
    logs += dist.Normal(0, 1).log_prob(slopes) + slopes.diff()[0].log()
    posterior = nested(model, y)
    assert_matches(posterior.samples["slope"], *moments(logs.softmax(0), slopes), 4 * ESS)
    assert posterior.log_evidence() == pytest.approx(float(logs.logsumexp(0)), abs=0.05)


@pytest.mark.parametrize("sd", [3.0, 10.0])
@pytest.mark.parametrize(
    "likelihood", [lambda v: dist.Poisson(v.exp()), lambda v: dist.Bernoulli(logits=v)], ids=[0, 1]
)
def test_a_level_without_events_keeps_its_long_tail(likelihood, sd):
    level = torch.arange(300) % 10
    y = likelihood(torch.zeros(300).double()).sample() * (level > 0)

    def model(y):
        observe(likelihood(normal("b", 10, scale=sd)[level]), y)

    grid = axis(-6 * sd, 3, 2000)
    weights = (30 * likelihood(grid).log_prob(ZERO) - (grid / sd) ** 2 / 2).softmax(0)
    assert_matches(nested(model, y).samples["b"][:, 0], *moments(weights, grid), 4 * ESS)


def test_a_vague_gamma_prior_starts_near_one():
    x = 4e4 + 1e4 * (1.3 * torch.arange(100.0, dtype=torch.float64)).sin()
    y, vague = dist.Gamma(8, 8 / (1e-5 * x).exp()).sample(), dist.Gamma(ZERO + 0.01, 0.01)

    def likelihood(slope, shape):
        return dist.Gamma(shape, shape / (slope * x).exp())

    def model(y):
        observe(likelihood(normal("slope"), pyro.sample("shape", vague)), y)

    def log_density(slope, shape):
        return torch.cat([likelihood(slope, shape).log_prob(y), vague.log_prob(shape)], 1)

    wanted = grid_moments(log_density, axis(0, 2e-5, 80), axis(2, 20, 80))
    samples = nested(model, y).samples
    assert_matches(torch.stack([samples["slope"], samples["shape"]], 1), *wanted, ESS)


def test_a_large_network_stops_before_it_learns_the_noise(rbf_prior):
    layers = [torch.nn.Linear(3, 200), torch.nn.Tanh(), torch.nn.Linear(200, 1)]
    network, f = torch.nn.Sequential(*layers).double(), GPPriorBNN(rbf_prior, name="f")
    truth = ((x := points(600, 3, 1.5))[:, 0] - x[:, 1]).sin()

    def model(x, y=None):
        regression(f, noise=None)(pyro.module("network", network)(x), y)

    posterior = nested(model, x[:150], noisy(truth[:150]))
    mean, _ = posterior.predict_moments(x[150:], disable_progbar=True)["y"]
    assert rms(mean - truth[150:]) < 0.7 * NOISE and posterior.samples["noise"].mean() > 0.7 * NOISE


def test_a_curved_ridge_that_can_afford_only_a_gaussian_says_so(monkeypatch):
    monkeypatch.setattr(budget, "LONG_IMPORTANCE", 1.0)

    def model(y):
        total = pyro.sample("p", dist.Gamma(ZERO + 2, 1.0).expand([2]).to_event(1)).sum()
        mean = total + normal("a", 20, scale=0.1)
        observe(dist.Normal(mean, normal("b", 20, scale=0.1).exp()), y)

    with pytest.warns(UserWarning, match="far from Gaussian"):
        nested(model, axis(3, 5, 20)).summary()


def test_a_layer_in_a_tiny_noise_is_found():
    x, prior = torch.rand(300) * 4 - 2, dist.LogNormal(0.0, 0.7)
    f, g = (auto(rbf(), name=name, lengthscale=prior) for name in "fg")

    def model(x, y=None):
        logs = pyro.deterministic("logs", g(x) + pyro.sample("level", dist.Normal(0.0, 5.0)))
        observe(dist.Normal(f(x), logs.exp()), y)

    posterior = nested(model, x, y := (2 * x).sin() + (0.8 * x - 7).exp() * torch.randn(300))
    logs = posterior.predict(x, y, return_sites=["logs"], disable_progbar=True)["logs"]
    assert ((logs.mean(0) - 0.8 * x + 7).abs() < 4.5 * logs.std(0)).all() and logs.std(
        0
    ).mean() < 0.2
