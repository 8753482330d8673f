"""Many small rough groups, whose own rows are their anchors, against each one's exact GP."""

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_gpprior import Posterior
from pyro_gpprior.infer import budget
from tests.helpers import (
    NOISE,
    assert_covariance,
    assert_matches,
    elliptical_slice,
    gp_posterior,
    gram,
    matern,
    nuts,
    points,
    rbf,
    slow,
)
from tests.infer.auto_helpers import DRAWS, QUIET, auto, noisy, svi

ROUGH, COUNT = matern(0.5, 1.5), 41
# The last group has no rows.
SIZES = [1, 4, 9, 10] * 10
# Among the rows and beyond them, in the group without rows, and in a new one.
NEW = torch.tensor([0.3, -1.0, 0.3, 5.0, 0.3, 0.3]).double()
NEW_INDEX = torch.tensor([0, 2, 3, 3, COUNT - 1, COUNT])


def covariance(x, index):
    return gram(rbf(), x) + gram(ROUGH, x) * (index[:, None] == index)


def rows(sizes=SIZES):
    index = torch.repeat_interleave(torch.tensor(sizes))[torch.randperm(sum(sizes))]
    x = points(len(index))[:, 0]
    return x, index, torch.linalg.cholesky(covariance(x, index)) @ torch.randn_like(x)


def curves(likelihood=lambda mean: dist.Normal(mean, NOISE), **options):
    f, g = auto(rbf()), auto(ROUGH, name="g", num_groups=COUNT, **options)

    def model(x, index, y=None):
        with pyro.plate("data", len(x)):
            mean = pyro.deterministic("mean", f(x) + g(x, group=index), event_dim=0)
            pyro.sample("y", likelihood(mean), obs=y)

    return model


def means(posterior, x=NEW, index=NEW_INDEX):
    return posterior.predict(x, index, return_sites=["mean"], **QUIET)["mean"]


def exact(x, index, y, new=NEW, new_index=NEW_INDEX):
    return gp_posterior(covariance(torch.cat([x, new]), torch.cat([index, new_index])), y)


@pytest.fixture(scope="module")
def fitted():
    torch.manual_seed(0)
    x, index, truth = rows()
    return svi(curves(), x, index, y := noisy(truth)), x, index, y


def test_it_is_the_exact_gp_at_the_rows_and_elsewhere(fitted):
    posterior, x, index, y = fitted
    assert "10 own anchors for 'g'" in posterior.method
    assert_matches(means(posterior), *exact(x, index, y), DRAWS)
    assert_matches(means(posterior, x, index), *exact(x, index, y, x, index), DRAWS)
    mean, sd = posterior.predict_moments(NEW, NEW_INDEX, return_sites=["mean"], **QUIET)["mean"]
    assert_matches(
        torch.stack([mean - sd / 2**0.5, mean + sd / 2**0.5]), *exact(x, index, y), DRAWS
    )
    marginal = dist.MultivariateNormal(0 * y, covariance(x, index) + NOISE**2 * torch.eye(len(x)))
    assert abs(posterior.log_evidence() - marginal.log_prob(y)) < 0.1


def test_a_draw_is_one_function_in_any_batch_or_file(fitted, tmp_path):
    posterior, x, index, _ = fitted
    posterior.save(tmp_path / "fit")
    both = means(Posterior.load(tmp_path / "fit", curves()), x[:9].repeat(2), index[:9].repeat(2))
    beside = means(posterior, torch.cat([x[:9], NEW]), torch.cat([index[:9], NEW_INDEX]))
    torch.testing.assert_close(both[:, 9:], beside[:, :9], atol=1e-4, rtol=0)
    g = posterior.function("g")
    whole = posterior.function("f")(NEW) + g(NEW, group=NEW_INDEX)
    torch.testing.assert_close(whole, beside[:, 9:], atol=1e-4, rtol=0)
    assert_covariance(g(NEW[:4], group=torch.full((4,), COUNT + 5)), gram(ROUGH, NEW[:4]))


def test_a_slope_at_a_fitted_row_is_that_beside_it(fitted):
    posterior, x, index, _ = fitted
    g, at, step = posterior.function("g"), x[:3].clone().requires_grad_(), 1e-7
    (slope,) = torch.autograd.grad(g(at, group=index[:3])[0].sum(), at)
    ends = (g(x[:3] + sign * step, group=index[:3])[0] for sign in (1, -1))
    torch.testing.assert_close(slope, torch.sub(*ends) / (2 * step), atol=0.02, rtol=0.01)


def test_an_update_takes_rows_of_old_empty_and_new_groups(fitted):
    posterior, x, index, y = fitted
    for more in torch.tensor([0, 0, 3, 3, COUNT - 1, COUNT, COUNT]), torch.tensor([0, COUNT]):
        at, seen = points(len(more), 1, 1)[:, 0], torch.randn(len(more)).double()
        posterior = posterior.update(at, more, seen)
        x, index, y = (torch.cat(pair) for pair in [(x, at), (index, more), (y, seen)])
        assert_matches(means(posterior), *exact(x, index, y), DRAWS)
    assert "12 own anchors" in posterior.method


@pytest.mark.parametrize("how", ["svi", "many rows", "one large group", slow("nuts")])
def test_the_noise_is_not_given_what_shared_anchors_would_miss(how, monkeypatch):
    monkeypatch.setattr(budget, "GROUPED_ENTRIES", 8 * COUNT * 24**2)
    if how == "many rows":
        monkeypatch.setattr(budget, "EXACT_ROWS", 200)
        monkeypatch.setattr(budget, "SAMPLED_ROWS", 150)
    x, index, truth = rows([26, *SIZES[1:]] if how == "one large group" else SIZES)
    y = noisy(truth)

    f, g = auto(rbf()), auto(ROUGH, name="g", num_groups=COUNT)

    def model(x, index, y=None):
        noise = pyro.sample("noise", dist.Uniform(0.05, 0.5))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x) + g(x, group=index), noise), obs=y)

    options = {"num_chains": 1, "warmup_steps": 100, "num_samples": DRAWS}
    posterior = nuts(model, x, index, y, **options) if how == "nuts" else svi(model, x, index, y)
    assert "own anchors" in posterior.method
    grid, known = torch.linspace(0.05, 0.5, 46).double(), covariance(x, index)
    densities = (dist.MultivariateNormal(0 * y, known + s**2 * torch.eye(len(y))) for s in grid)
    weights = torch.stack([one.log_prob(y) for one in densities]).softmax(0)
    mean = weights @ grid
    assert_matches(posterior.samples["noise"], mean, (weights @ (grid - mean) ** 2).sqrt(), 100)


@pytest.mark.parametrize("runner", ["svi", slow("nuts")])
def test_counts_agree_with_a_slice_sampler(runner, xla):
    x, index, truth = rows([3] * 10)
    y, joint = (
        torch.poisson(truth.exp()),
        covariance(torch.cat([x, NEW]), torch.cat([index, NEW_INDEX])),
    )
    wanted = elliptical_slice(
        torch.linalg.cholesky(joint),
        lambda f: dist.Poisson(f[:, : len(x)].exp()).log_prob(y).sum(1),
        200,
        warmup=600,
    )[:, len(x) :]
    model = curves(lambda mean: dist.Poisson(mean.exp()), lengthscale=dist.Uniform(1.49, 1.51))
    if runner == "svi":
        posterior = svi(model, x, index, y)
    else:
        posterior = nuts(model, x, index, y, num_chains=1, warmup_steps=100, num_samples=DRAWS)
    assert "own anchors" in posterior.method and (runner == "svi" or "XLA" in posterior.method)
    assert_matches(means(posterior), wanted.mean(0), wanted.std(0), 130)
