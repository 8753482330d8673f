"""Width "auto" past the rows that can all be anchors. That limit is lowered here, for speed."""

from types import SimpleNamespace

import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from pyro_gpprior import Posterior, PosteriorWarning
from pyro_gpprior.infer import budget
from pyro_gpprior.infer.data.ranks import Ranks
from pyro_gpprior.infer.data.rows import Rows
from pyro_gpprior.infer.learned.held_out import HeldOut
from pyro_gpprior.network.learned import waves
from pyro_gpprior.program.arguments import Arguments
from tests.helpers import (
    NOISE,
    assert_finds_the_noise,
    assert_matches,
    gp_posterior,
    gram,
    marginal,
    matern,
    points,
    rbf,
    regression,
    rms,
    svi,
)
from tests.infer.auto_helpers import GRID, QUIET, auto, noisy, values

LENGTHSCALE = dist.LogNormal(0.0, 1.0)


@pytest.fixture(autouse=True)
def _few_rows_are_many(monkeypatch):
    monkeypatch.setattr(budget, "EXACT_ROWS", 600)
    monkeypatch.setattr(budget, "SAMPLED_ROWS", 500)
    monkeypatch.setattr(budget, "ROWS_FOR_NEIGHBOURS", 10**9)
    monkeypatch.setattr(budget, "ANCHORS_ON_MANY_ROWS", 100)


def ripples(x):
    return torch.sin(2 * x[:, 0] + x[:, 1]) * torch.cos(x[:, 2])


def rough(rows=4000, noise=0.1):
    x = points(rows, 3, 2).float()
    return x, noisy(ripples(x), noise)


@pytest.mark.parametrize("form", ["plate", "marginal", "loader"])
def test_a_smooth_curve_gets_the_exact_posterior_of_all_its_rows(form):
    x = points(2000)
    y, model = noisy(x[:, 0].sin()), (marginal if form == "marginal" else regression)(auto(rbf()))
    rows = (DataLoader(TensorDataset(x, y), 256, shuffle=True),) if form == "loader" else (x, y)
    mean, sd = gp_posterior(gram(rbf(), torch.cat([x, GRID[:, None]])), y)
    assert_matches(values(svi(model, *rows, num_samples=400), GRID), mean, sd, 400)


@pytest.mark.parametrize("work", ["standardising", "counting"])
def test_a_model_that_works_across_its_rows_keeps_them_whole(work):
    x, f = torch.linspace(-3, 3, 2500).double(), auto(rbf())
    y = noisy(x.sin() + torch.linspace(0, 1, 2500) * (work == "counting"))

    def mean(x):
        if work == "counting":
            return f(x) + torch.linspace(0, 1, len(x))
        return f(1.7 * (x - x.mean()) / x.std())

    found, sd = svi(regression(mean), x, y, num_samples=100).predict_moments(x, **QUIET)["mean"]
    assert (
        rms(found - x.sin() - torch.linspace(0, 1, 2500) * (work == "counting"))
        < 2 * rms(sd)
        < 0.05
    )


def test_counts_on_many_rows_reach_the_mode_with_their_intercept():
    x, f = points(3000), auto(rbf())
    y = dist.Poisson((3 + x[:, 0].sin()).exp()).sample()

    def model(x, y=None):
        level = pyro.sample("level", dist.Normal(0.0, 3.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Poisson(pyro.deterministic("log", level + f(x), 0).exp()), obs=y)

    # Newton's method on the exact kernel. So many counts leave the posterior Gaussian.
    joint, log_rate = gram(rbf(), torch.cat([x, GRID[2:-2, None]])) + 9, 3 + x[:, 0].sin()
    for _ in range(2):
        system = joint[:3000, :3000] + torch.diag(1 / log_rate.exp())
        solved = torch.linalg.solve(
            system,
            torch.cat([joint[:3000, 3000:], (log_rate + y / log_rate.exp() - 1)[:, None]], 1),
        )
        log_rate, mean = (joint[:, :3000] @ solved[:, -1]).split(3000)
    sd = (joint[3000:, 3000:] - joint[3000:, :3000] @ solved[:, :-1]).diagonal().sqrt()
    draws = svi(model, x, y, num_samples=400).predict(GRID[2:-2], **QUIET)["log"]
    assert_matches(draws, mean, sd, 400)


def test_lengthscales_are_learned_whatever_the_batch_size():
    x = points(3000, 2)
    added = NOISE * torch.randn(3000).double()
    f = auto(rbf(torch.ones(2), ard_num_dims=2), 2, lengthscale=LENGTHSCALE)
    posterior = svi(
        regression(f, None), x, (4 * x[:, 0]).sin() + added, batch_size=64, num_samples=200
    )
    short, long = posterior.samples["f.lengthscale"].median(0).values
    assert 0.4 < short < 0.9 and long > 15
    assert_finds_the_noise(posterior.samples["noise"], added)


@pytest.fixture(scope="module")
def learned():
    with pytest.MonkeyPatch.context() as patch, pyro.poutine.seed(rng_seed=0):
        _few_rows_are_many.__wrapped__(patch)
        model = regression(auto(matern(1.5), 3, lengthscale=LENGTHSCALE), None)
        return model, svi(model, *rough(), num_steps=300, num_samples=200)


def test_a_learned_layer_beats_the_exact_gp_and_is_calibrated(learned):
    _, posterior = learned
    (x, y), (new, target) = rough(1500), rough(2000)
    exact = gp_posterior(
        gram(matern(1.5, 2.0), torch.cat([x, new[:300]]).double()), y.double(), 0.1
    )[0]
    moments = posterior.predict_moments(new, **QUIET)
    assert "learned frequencies for 'f'" in posterior.method
    assert rms(moments["mean"][0] - ripples(new)) < rms(exact - ripples(new[:300]))
    assert 0.5 < rms(moments["mean"][0] - ripples(new)) / rms(moments["mean"][1]) < 1.5
    mean, sd = moments["y"]
    # The noise comes from 800 held-out rows, whose error adds to the binomial one.
    assert abs(((target - mean).abs() < 1.96 * sd).double().mean() - 0.95) < 0.025


def test_a_learned_layer_returns_to_the_prior_far_from_the_data(learned):
    far = torch.cat(
        [40 + points(5, 3), points(5, 3) * torch.tensor([0.1, 0.1, 0]) - torch.tensor([0, 0, 50])]
    )
    assert_matches(values(learned[1], far.float()), torch.zeros(10), torch.ones(10), 200)


def test_a_learned_layer_is_saved_whole_and_predicts_the_same_in_batches(learned, tmp_path):
    (model, posterior), new = learned, points(50, 3).float()
    posterior.save(tmp_path / "fit")
    loaded = Posterior.load(tmp_path / "fit", model)
    draws = loaded.predict(new, batch_size=16, **QUIET)["mean"]
    torch.testing.assert_close(draws, posterior.predict(new, **QUIET)["mean"], atol=1e-4, rtol=0)
    assert "f.value (1000 values)" in loaded.summary().index


@pytest.mark.slow
def test_neighbours_correct_what_is_too_fine_for_the_layer(tmp_path, monkeypatch):
    """The layer must also make up for each draw of an intercept, which neighbours give."""
    monkeypatch.setattr(budget, "ROWS_FOR_NEIGHBOURS", 300)
    monkeypatch.setattr(budget, "ROWS_FOR_A_CONTEST", 2000)
    monkeypatch.setattr("pyro_gpprior.infer.svi.scaling.FEW_DIMENSIONS", 0)
    levels, f = torch.randn(40, 40), auto(matern(1.5), 2, lengthscale=LENGTHSCALE)

    def table(rows):
        x = points(rows, 2, 2).float()
        return x, noisy(levels[*((x + 2) * 10).long().clamp_max(39).T], 0.05)

    def model(x, y=None):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        regression(lambda x: level + f(x), None)(x, y)

    svi(model, *table(30_000), num_steps=200, num_samples=200).save(tmp_path / "fit")
    posterior, (new, target) = Posterior.load(tmp_path / "fit", model), table(2000)
    mean, sd = posterior.predict_moments(new, **QUIET)["y"]
    # The table has more cells than the layer has weights.
    assert "local correction" in posterior.method and rms(mean - target) < 0.45
    assert abs(((target - mean).abs() < 1.96 * sd).double().mean() - 0.95) < 0.025


@pytest.mark.slow
@pytest.mark.parametrize("joint", [0, 10**9])
def test_a_learned_layer_serves_classes(monkeypatch, joint):
    monkeypatch.setattr(budget, "JOINT_PREDICTORS", joint)
    monkeypatch.setattr(budget, "SAMPLED_ROWS", 1500)
    x, f = points(6000, 3, 2).float(), auto(matern(1.5), 3, output_dim=3, lengthscale=LENGTHSCALE)

    def logits(x):
        return 4 * torch.stack([ripples(x), -ripples(x), x[:, 0] / 4], -1)

    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Categorical(logits=4 * f(x)), obs=y)

    y, new = dist.Categorical(logits=logits(x)).sample(), points(2000, 3, 2).float()
    posterior, truth = svi(model, x, y, num_steps=300, num_samples=300), logits(new).softmax(-1)
    predicted = (4 * values(posterior, new)).softmax(-1).mean(0)
    assert "learned" in posterior.method
    assert (truth * (truth / predicted).log()).sum(-1).mean() < 0.06


@pytest.mark.slow
def test_an_interrupted_layer_resumes_to_the_same_fit(tmp_path):
    data, inner = rough(), regression(auto(matern(1.5), 3, lengthscale=LENGTHSCALE), None)
    options, batches = {"num_steps": 60, "num_samples": 5, "batch_size": 100}, []

    def model(x, y=None):
        batches.extend([0] * (len(x) == 100))
        if len(batches) == 150 and len(x) == 100:
            raise KeyboardInterrupt
        inner(x, y)

    with pytest.warns(PosteriorWarning, match="Interrupted at step"):
        svi(model, *data, checkpoint=tmp_path / "state", **options)
    resumed = svi(model, *data, checkpoint=tmp_path / "state", **options)
    assert len(batches) < 190  # Neither the two trials nor the first steps ran again.
    whole = svi(inner, *data, **options)
    assert all(torch.equal(value, resumed.samples[name]) for name, value in whole.samples.items())


def test_the_fast_gradient_of_the_waves_is_the_true_one():
    z, leaves = points(7, 3), (points(3, 5).requires_grad_(), points(10, 2).requires_grad_())
    assert torch.autograd.gradcheck(lambda *given: waves(z, *given), leaves)


@pytest.mark.parametrize("is_counted", [False, True])
def test_a_function_of_streamed_rows_carries_its_hyperparameters_uncertainty(
    monkeypatch, is_counted
):
    x, beyond = torch.rand(3000).double() * 4 - 2, torch.tensor([0.0, 2.3, 2.8, 4.0]).double()
    likelihood = (
        (lambda f: dist.Poisson(f.exp())) if is_counted else (lambda f: dist.Normal(f, 0.3))
    )
    y, prior = likelihood((2 * x).sin()).sample(), dist.LogNormal(0.0, 0.5)
    f = auto(rbf(), lengthscale=prior, outputscale=prior)

    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", likelihood(f(x)), obs=y)

    whole = values(svi(model, x, y, num_samples=4000), beyond)
    monkeypatch.setattr(budget, "EXACT_ROWS", 2000)
    monkeypatch.setattr(budget, "SAMPLED_ROWS", 2000)
    monkeypatch.setattr(budget, "SEARCH_ON_MORE_ROWS", 0)
    streamed = svi(model, x, y, num_samples=4000)
    assert "points of the hyperparameters" in streamed.method
    assert_matches(draws := values(streamed, beyond), whole.mean(0), whole.std(0), 400)
    logs = streamed.samples["f.outputscale"].log()
    far = values(streamed, 50 + beyond).square().mean(1).log()
    assert len(draws) == 4000 and torch.corrcoef(torch.stack([logs, far]))[0, 1] > 0.1


@pytest.mark.parametrize("columns", [1, 3])
def test_trained_waves_have_the_plain_formulas_gradient(columns):
    z, frequencies = torch.randn(7, 2).double(), torch.randn(2, 5).double().requires_grad_()
    weight = torch.randn(10, columns).double().requires_grad_()
    plain = torch.cat([(z @ frequencies).cos(), (z @ frequencies).sin()], 1) @ weight
    torch.testing.assert_close(waves(z, frequencies, weight), plain)
    assert torch.autograd.gradcheck(lambda *leaves: waves(z, *leaves), (frequencies, weight))


def test_held_out_regions_are_patches_that_training_never_sees():
    rows = Rows.of(Arguments.of((z := torch.rand(6000, 2),), {}), None, Ranks(), 0)
    mode = SimpleNamespace(model=SimpleNamespace(on=lambda data: data.args[0]))
    held_out = HeldOut.of(mode, rows, z)
    every = torch.cat([held_out.training.members, held_out.spare.members])
    assert every.sort().values.equal(torch.arange(6000))
    gaps = (
        torch.cdist(one, z[held_out.training.members]).amin(1).mean()
        for one in (held_out.model, held_out.regions)
    )
    assert 1.8 * next(gaps) < next(gaps)


@pytest.mark.slow
@pytest.mark.parametrize("is_corrected", [True, False])
def test_what_a_learned_layer_misses_is_in_its_intervals_and_not_the_noise(
    is_corrected, monkeypatch
):
    if not is_corrected:
        monkeypatch.setattr("pyro_gpprior.infer.learned.learning.corrected", lambda *_: None)
    monkeypatch.setattr(budget, "SAMPLED_ROWS", 2500)
    monkeypatch.setattr(budget, "ANCHORS_ON_MANY_ROWS", 10)
    x, kernel = points(3300, 2, 2), matern(0.5, 1.0)
    truth = torch.linalg.cholesky(gram(kernel, x)) @ torch.randn(3300, dtype=torch.float64)
    model = regression(auto(kernel, 2), None)
    posterior = svi(model, x[:3000], noisy(truth[:3000], 0.2), num_steps=100, num_samples=200)
    assert "learned" in posterior.method and ("correction" in posterior.method) == is_corrected
    draws = values(posterior, x[3000:])
    assert abs(rms((truth[3000:] - draws.mean(0)) / draws.std(0)) - 1) < 0.2
    assert abs(posterior.samples["noise"].mean() / 0.2 - 1) < 0.2
