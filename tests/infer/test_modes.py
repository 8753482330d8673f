"""Hyperparameters with several modes, against an exact GP on a grid."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from tqdm.auto import tqdm

from pyro_gpprior.infer import budget
from pyro_gpprior.infer.nested import integrate, rivals
from pyro_gpprior.infer.nested.mode import Mode, new_search
from pyro_gpprior.latent.model import LatentModel
from pyro_gpprior.program.arguments import Arguments
from pyro_gpprior.program.summary import Program
from tests.helpers import assert_matches, rbf, regression
from tests.infer.auto_helpers import auto, svi, values
from tests.infer.test_effects import ZERO, axis, exact, moments, nested, normal, observe

# The design has 50 points, so a mode's share is known to a fiftieth.
ESS = 50
X = axis(-3, 3, 30)
T = (2.7 * torch.arange(30.0).double()).sin() * 2
WIDE = dist.LogNormal(ZERO, 1.0)


def kernels(lengthscales):
    return (-((X[:, None] - X) / lengthscales[:, None, None]).square() / 2).exp()


def test_a_fine_pattern_is_not_left_as_noise():
    y = (0.7 * X).sin() + 0.3 * (6 * X).sin() + 0.02 * torch.randn_like(X)
    f, noise_prior = auto(rbf(), lengthscale=WIDE), dist.LogNormal(ZERO - 1, 1.0)

    def model(x, y=None):
        observe(dist.Normal(f(x), pyro.sample("noise", noise_prior)), y)

    grid = torch.cartesian_prod(axis(-2.5, 2.5, 80), axis(-6, 0, 60))
    total = kernels(grid[:, 0].exp()) + (2 * grid[:, 1, None, None]).exp() * torch.eye(len(X))
    prior = -(grid - torch.tensor([0, -1.0])).square().sum(1) / 2
    weights = (prior + dist.MultivariateNormal(0 * y, total).log_prob(y)).softmax(0)
    samples = nested(model, X, y).samples
    draws = torch.stack([samples["f.lengthscale"], samples["noise"]], 1).log()
    assert_matches(draws, *moments(weights, grid), ESS)


def test_two_terms_with_one_prior_can_swap():
    y = 2 * (0.6 * X).sin() + 0.5 * (4 * X).sin() + 0.05 * torch.randn_like(X)
    f, g = (auto(rbf(), name=name, lengthscale=WIDE) for name in "fg")

    def model(x, y=None):
        observe(dist.Normal(f(x) + g(x), 0.05), y)

    grid = torch.cartesian_prod(axis(-3, 3, 70), axis(-3, 3, 70))
    both = kernels(grid[:, 0].exp()) + kernels(grid[:, 1].exp())
    weights, _ = exact(-grid.square().sum(1) / 2, both, 0.05, y)
    posterior = nested(model, X, y)
    draws = torch.stack([posterior.samples[f"{name}.lengthscale"] for name in "fg"], 1).log()
    assert_matches(draws, *moments(weights, grid), ESS)
    # The fine pattern is in either term, half the time.
    gap = values(posterior, X, y) - values(posterior, X, y, name="g")
    assert (gap.mean(0).abs() < 4.5 * gap.std(0) / ESS**0.5).all()


EFFECTS = {
    "square": (lambda b: b**2 * T, 1.0),
    "wave": (lambda b: (3 * b * T).cos(), 1.4),
    "bumps": (lambda b: (-((T - b) ** 2) / 0.1).exp(), 1.2),
}


def with_effect(effect):
    f = auto(rbf())

    def model(x, y=None):
        observe(dist.Normal(f(x) + effect(pyro.sample("b", dist.Normal(ZERO + 0.3, 1.0))), 0.2), y)

    return model


@pytest.mark.parametrize("name", EFFECTS)
def test_every_peak_of_a_users_parameter_has_its_share(name):
    effect, truth = EFFECTS[name]
    y = X.sin() + effect(truth) + 0.2 * torch.randn_like(X)
    grid = axis(-4, 4, 4000)[:, None]
    total = kernels(ZERO[None] + 1)[0] + 0.04 * torch.eye(len(X))
    likelihood = dist.MultivariateNormal(effect(grid), total).log_prob(y)
    weights = (likelihood - (grid[:, 0] - 0.3) ** 2 / 2).softmax(0)
    draws = nested(with_effect(effect), X, y).samples["b"][:, None]
    assert_matches(draws, *moments(weights, grid), ESS)


def test_a_weak_change_point_keeps_its_wide_low_shoulder():
    pyro.set_rng_seed(2)
    t = torch.rand(100, dtype=torch.float64)
    y = 0.4 * (t > 0.6) + 0.5 * torch.randn_like(t)

    def model(y):
        at, level = pyro.sample("at", dist.Uniform(ZERO, 1.0)), normal("level", 2, scale=1.0)
        noise = pyro.sample("noise", dist.HalfNormal(ZERO + 1))
        observe(dist.Normal(level[0] + level[1] * torch.sigmoid(25 * (t - at)), noise), y)

    grid = torch.cartesian_prod(axis(0.0025, 0.9975, 200), axis(0.35, 0.75, 30))
    steps = torch.sigmoid(25 * (t - grid[:, :1]))
    factor, noise = torch.stack([torch.ones_like(steps), steps], 2), grid[:, 1:].expand_as(steps)
    evidence = dist.LowRankMultivariateNormal(0 * y, factor, noise**2).log_prob(y)
    wanted = moments((evidence - grid[:, 1] ** 2 / 2).softmax(0), grid[:, :1])
    for seed in range(4):
        assert_matches(svi(model, y, seed=seed).samples["at"][:, None], *wanted, ess=250)


@pytest.mark.parametrize("rise", [torch.inf, rivals.HOPELESS])
def test_the_sample_finds_a_shoulder_but_no_breakdown_of_the_density(rise):
    """A tenth of the mass is as wide as the prior, a hundred of the mode's sds."""
    both = dist.Normal(ZERO, torch.tensor([0.01, 1.0]).double())

    def log_density(points):
        first = (both.log_prob(points[:, :1]) + torch.tensor([0.9, 0.1]).log()).logsumexp(1)
        wild = 1e6 * (points[:, 1] > 0.5) * (rise < torch.inf)
        return first - (points[:, 1:] / 0.01).square().sum(1) / 2 + wild

    mode = integrate.Proposal(torch.zeros(4).double(), 0.01 * torch.eye(4).double())
    defence = integrate.Defence.of(mode, torch.randn(256, 4).double(), 8192)._replace(rise=rise)
    sample = integrate.importance_sample(log_density, [mode], 256, 8192, 8192, torch.clone, defence)
    # Some hundred points fall on the shoulder, and their mean square has an error of 15%.
    assert abs(sample.weights() @ sample.points[:, 0] ** 2 / 0.1 - 1) < 0.5


def test_a_quadrature_that_suits_only_the_mode_makes_no_second_one():
    """With an effect for each row, either label has a half at any scale, which keeps its prior."""

    def model(y):
        scale = pyro.sample("scale", dist.LogNormal(ZERO - 0.5, 2.0))
        with pyro.plate("data", len(y)):
            effect = pyro.sample("effect", dist.Normal(ZERO, scale))
            pyro.sample("y", dist.Bernoulli(logits=effect), obs=y)

    draws = nested(model, torch.arange(60).double() % 2).samples["scale"]
    assert_matches(draws.log(), -0.5, 2.0, ess=250)


def test_counts_keep_both_signs():
    y = dist.Poisson((1 + 0.6 * T).exp()).sample()

    def model(y):
        b = pyro.sample("b", dist.Normal(ZERO + 0.3, 1.0))
        observe(dist.Poisson((pyro.sample("a", dist.Normal(ZERO, 2.0)) + b**2 * T).exp()), y)

    grid = torch.cartesian_prod(axis(-2, 2, 400), axis(0, 2, 100))
    b, a = grid.T[..., None]
    joint = dist.Poisson((a + b**2 * T).exp()).log_prob(y).sum(1, True)
    weights = (joint - (b - 0.3) ** 2 / 2 - a**2 / 8)[:, 0].softmax(0)
    samples = nested(model, y).samples
    assert_matches(torch.stack([samples["b"], samples["a"]], 1), *moments(weights, grid), ESS)


def test_a_checkpoint_keeps_every_mode(tmp_path):
    model, y = with_effect(EFFECTS["square"][0]), X.sin() + T + 0.2 * torch.randn_like(X)
    first, resumed = (svi(model, X, y, checkpoint=tmp_path / "fit").samples["b"] for _ in range(2))
    assert first.min() < -0.5 and first.max() > 0.5
    assert resumed.equal(first)


def two_clusters(mu):
    return dist.MixtureSameFamily(
        dist.Categorical(axis(0.45, 0.55, 2).expand_as(mu)), dist.Normal(mu, 1.0)
    )


@pytest.mark.parametrize("size", [1, 2])
def test_a_normal_prior_hides_no_mode_of_a_heavy_tail_or_a_mixture(size):
    y = torch.cat([axis(-4.2, -3.8, 6), axis(3.8, 4.2, 6)])
    family = two_clusters if size == 2 else lambda mu: dist.Cauchy(mu[..., 0], 0.3)

    def model(y):
        observe(family(normal("mu", size, scale=5.0)), y)

    grid = torch.cartesian_prod(*[axis(-7, 7, 280)] * size).view(-1, size)
    weights = (family(grid[:, None]).log_prob(y).sum(1) - grid.square().sum(1) / 50).softmax(0)
    assert_matches(nested(model, y).samples["mu"], *moments(weights, grid), ESS)


def test_modes_are_weighed_on_all_the_rows_together_and_not_in_cells(monkeypatch):
    monkeypatch.setattr(budget, "FIRST_CELL", 8)
    y, f = X.sin(), auto(rbf(), lengthscale=WIDE)
    program = Program.start(regression(f, 0.1), Arguments.of((X, y), None))
    model, logs = LatentModel.find(program, wide=["f"]), axis(-2, 0.5, 2)
    modes = [Mode.at(model, new_search(model, one[None], tqdm(disable=True))) for one in logs]
    exact = dist.MultivariateNormal(0 * y, kernels(logs.exp()) + 0.01 * torch.eye(len(X)))
    wanted = exact.log_prob(y) - logs**2 / 2
    torch.testing.assert_close(rivals._masses(modes).diff(), wanted.diff(), rtol=0, atol=0.1)
