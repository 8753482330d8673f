"""Latents that multiply, or have several modes, against quadrature."""

from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_gpprior import GPPriorBNN
from pyro_gpprior.infer import budget
from tests.helpers import assert_matches, gram, matern, nuts, rbf, rms, slow, svi
from tests.infer.auto_helpers import auto
from tests.infer.test_effects import ESS, SCALE, axis, moments, nested, normal, observe

AT = torch.zeros(1, 1, dtype=torch.float64)


def product_model(f, g, link, noise, has_a_hyperparameter=False):
    """Every row reads the layers at one place, where each is a standard normal."""

    def model(x, y):
        if has_a_hyperparameter:
            pyro.sample("idle", SCALE)
        observe(dist.Normal(link(f(x)) * g(x), noise), y)

    return model


def factors(posterior):
    return torch.cat([posterior.function(name)(AT) for name in "fg"], 1)


def along_the_ridge(link, grid, total, noise):
    """The moments of both factors, with the second integrated out exactly."""
    gain = link(grid)
    variance = gain**2 + noise**2
    weights = (-(grid**2 + total**2 / variance + variance.log()) / 2).softmax(0)
    mean, sd = moments(weights, torch.stack([grid, gain * total / variance], 1))
    return mean, (sd**2 + torch.tensor([0, 1]) * (weights @ (noise**2 / variance))).sqrt()


@pytest.fixture
def layers(rbf_prior):
    return [GPPriorBNN(rbf_prior, name=name) for name in "fg"]


@pytest.mark.parametrize("has_a_hyperparameter", [True, False])
def test_factors_keep_their_spread_however_well_the_rows_know_their_product(
    layers, has_a_hyperparameter
):
    x, y = AT.expand(9, 1), 1 + 0.03 * torch.randn(9, dtype=torch.float64)
    posterior = nested(product_model(*layers, torch.exp, 0.03, has_a_hyperparameter), x, y)
    wanted = along_the_ridge(torch.exp, axis(-4, 5, 500), y.mean(), 0.01)
    assert_matches(factors(posterior), *wanted, ESS)


def test_so_they_do_on_rows_that_are_read_in_chunks(layers, monkeypatch):
    for name, value in ("EXACT_ROWS", 200), ("SAMPLED_ROWS", 100), ("SEARCH_ON_MORE_ROWS", 1):
        monkeypatch.setattr(budget, name, value)
    x, y = AT.expand(3000, 1), 1 + 0.2 * torch.randn(3000, dtype=torch.float64)
    draws = factors(nested(product_model(*layers, torch.exp, 0.2), x, y))
    error = 0.2 / 3000**0.5
    assert_matches(draws, *along_the_ridge(torch.exp, axis(-4, 5, 500), y.mean(), error), ESS)
    assert_matches(draws[:, 0].exp() * draws[:, 1], y.mean(), error, ESS)


@pytest.mark.parametrize("run", [nested, slow(partial(nuts, num_samples=600, warmup_steps=100))])
def test_factors_that_can_both_change_sign_do(layers, run):
    x, y = AT.expand(20, 1), 3 + 0.2 * torch.randn(20, dtype=torch.float64)
    draws = factors(run(product_model(*layers, torch.positive, 0.2), x, y))
    wanted = along_the_ridge(torch.positive, axis(0, 6, 500), y.mean(), 0.2 / 20**0.5)
    assert_matches(draws.abs(), *wanted, ESS)
    assert (draws.prod(1) > 0).all() and abs((draws[:, 0] > 0).double().mean() - 0.5) < (
        0.03 if run is nested else 4.5 * 0.5 / len(draws) ** 0.5
    )
    # Any run of the draws has both.
    assert 0.1 < (draws[: len(draws) // 2, 0] > 0).double().mean() < 0.9


@pytest.mark.parametrize(("extra", "run"), [(0, nested), (1, nested), slow(1, nuts)])
def test_a_function_follows_each_of_two_clusters_as_often_as_it_should(layers, extra, run):
    y = torch.tensor([1.2] * 6 + [-0.6] * (6 + extra), dtype=torch.float64)

    def likelihood(mean):
        both = dist.Normal(torch.stack([mean, 0 * mean], -1), torch.tensor([0.1, 2.0]).double())
        return dist.MixtureSameFamily(dist.Categorical(torch.ones(2).double()), both)

    posterior = run(lambda x, y: observe(likelihood(layers[0](x)), y), AT.expand(len(y), 1), y)
    grid = axis(-3, 3, 1200)[:, None]
    weights = (likelihood(grid).log_prob(y).sum(1) - grid[:, 0] ** 2 / 2).softmax(0)
    assert_matches(posterior.function("f")(AT), *moments(weights, grid), ESS)


@pytest.mark.parametrize("link", [torch.abs, torch.square])
def test_a_function_whose_sign_is_hidden_crosses_zero_where_that_is_smoother(layers, link):
    x = axis(-2, 2, 40)
    y = link(truth := (1.5 * x).sin() + 0.3) + 0.1 * torch.randn(40)
    posterior = nested(lambda x, y: observe(dist.Normal(link(layers[0](x)), 0.1), y), x, y)
    draws = posterior.function("f")(x)
    assert abs((signs := draws[:, 30, None].sign()).mean()) < 0.1
    assert rms((signs * draws).mean(0) - truth) < 0.1


def test_a_ridge_that_is_too_costly_to_follow_raises(layers, monkeypatch):
    monkeypatch.setattr(budget, "RIDGES", 0)
    monkeypatch.setattr(budget, "MENDING", 0)
    with pytest.raises(RuntimeError, match="only their product") as caught:
        nested(product_model(*layers, torch.exp, 0.02), AT, torch.tensor([2.0]).double())
    f, g = factors(caught.value.posterior).T
    assert abs((f.exp() * g).median() - 2) < 0.05


@pytest.mark.parametrize("kind", ["two smooth factors", "an amplitude", "two peaks"])
def test_so_does_what_one_solve_by_neighbours_cannot_follow(kind, monkeypatch):
    monkeypatch.setattr(budget, "ROWS_FOR_NEIGHBOURS", 100)
    monkeypatch.setattr(budget, "MENDING", 0)
    x, scale = axis(-2, 2, 200), {"outputscale": SCALE} if kind == "an amplitude" else {}
    f = auto(matern(0.5, 0.2), **scale)
    g, h = (auto(matern(2.5, 20.0), name=name) for name in "gh")
    mean = {
        "two smooth factors": lambda x: 0.2 * f(x) + g(x).exp() * h(x),
        "an amplitude": lambda x: f(x) * g(x).exp(),
        "two peaks": lambda x: f(x).abs(),
    }[kind]
    y = 1 + 0.3 * (9 * x).sin() + 0.1 * torch.randn(200)
    with pytest.raises(RuntimeError, match=r"only their product|several peaks") as caught:
        svi(lambda x, y: observe(dist.Normal(mean(x), 0.1), y), x, y, num_samples=20)
    assert "neighbours" in caught.value.posterior.method


def test_loadings_that_can_rotate_go_all_the_way_round(rbf_prior):
    f, y = GPPriorBNN(rbf_prior, name="f", output_dim=2), 2 + 0.1 * torch.randn(4).double()

    def model(x, y):
        observe(dist.Normal(f(x) @ normal("loadings", 2), 0.1), y)

    # Given its length r, the loadings make the rows' mean a Gaussian.
    r, variance = (r := axis(0, 7, 700)), r**2 + 0.1**2 / 4
    weights = (r.log() - (r**2 + y.mean() ** 2 / variance + variance.log()) / 2).softmax(0)
    loadings = nested(model, AT.expand(4, 1), y).samples["loadings"]
    assert_matches(loadings.norm(dim=1), *moments(weights, r), ESS)
    assert_matches(loadings, torch.zeros(2), (weights @ r**2 / 2).sqrt(), ESS)


def factor_model(f):
    def model(x, y):
        mean = f(x) @ normal("loadings", 2, 3)
        observe(dist.Normal(mean, 0.3).to_event(1), y)

    return model


def test_so_do_those_of_fewer_factors_than_outputs(rbf_prior):
    x = axis(-2, 2, 12)
    y = torch.stack([x.sin(), x.cos(), x.sin() - x.cos()], 1) + 0.3 * torch.randn(12, 3)
    posterior = nested(factor_model(GPPriorBNN(rbf_prior, name="f", output_dim=2)), x, y)
    # In the eigenvectors of both the kernel and the loadings' square, the rows are independent.
    sizes, axes = torch.linalg.eigh(gram(rbf(), x))
    trials = torch.randn(100_000, 2, 3, dtype=torch.float64)
    own, turns = torch.linalg.eigh(squares := trials.mT @ trials)
    sds = (sizes[:, None] * own[:, None] + 0.3**2).sqrt()
    weights = dist.Normal(0, sds).log_prob(axes.T @ y @ turns).sum((1, 2)).softmax(0)
    ess = 1 / (weights.square().sum() + 1 / ESS)
    draws, (mean, sd) = posterior.samples["loadings"], moments(weights, squares.flatten(1))
    assert_matches((draws.mT @ draws).flatten(1), mean, sd, ess)
    assert_matches(draws, torch.zeros(2, 3), (mean[::4] / 2).sqrt(), ESS)
    assert abs(draws[..., :2].det().sign().mean()) < 4.5 / ESS**0.5


def test_one_solve_cannot_go_round_and_raises(monkeypatch):
    for name in "SMALLEST_DESIGN", "MENDING":
        monkeypatch.setattr(budget, name, 0)
    x, f = axis(-2, 2, 60), auto(matern(0.5), output_dim=2)
    with pytest.raises(RuntimeError, match="can rotate"):
        svi(factor_model(f), x, torch.stack([x.sin(), x.cos(), x], 1))


def test_loadings_that_are_broadcast_give_what_a_matrix_product_does(layers):
    x = axis(-2, 2, 130)
    y = x.sin()[:, None] * torch.tensor([1, -0.5]) + 0.3 * torch.randn(130, 2)

    def fit(times):
        def model(x, y):
            mean = times(layers[0](x)[:, None], normal("loadings", 2)[None])
            observe(dist.Normal(mean, 0.3).to_event(1), y)

        return nested(model, x, y).samples["loadings"]

    found, wanted = fit(torch.mul), fit(torch.mm)
    assert_matches(found, torch.zeros(2), wanted.square().mean(0).sqrt(), ESS)
    assert (found.prod(1) < 0).all()
