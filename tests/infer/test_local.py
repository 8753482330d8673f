"""A rough function by anchors plus neighbours, against the exact GP. Fewer rows count as many."""

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_gpprior import Posterior
from pyro_gpprior.gaussian import neighbours
from pyro_gpprior.infer import budget
from tests.helpers import (
    assert_matches,
    elliptical_slice,
    gp_posterior,
    gram,
    marginal,
    matern,
    points,
    rbf,
    regression,
    rms,
    scaled,
)
from tests.infer.auto_helpers import DRAWS, QUIET, auto, svi, values
from tests.infer.test_effects import ZERO, axis, moments, normal, same

ROWS, NEW, NOISE = 600, 40, 0.2
KERNEL = matern(0.5, 0.7)


@pytest.fixture(autouse=True)
def _few_rows_are_many(monkeypatch):
    monkeypatch.setattr(budget, "ROWS_FOR_NEIGHBOURS", 300)


def field(rows=ROWS, kernel=KERNEL):
    """Inputs, the last of which are new, their covariance, and a draw."""
    covariance = gram(kernel, x := points(rows + NEW, 2, 2))
    return x, covariance, torch.linalg.cholesky(covariance) @ torch.randn(len(x)).double()


def observed(truth):
    return truth[:-NEW] + NOISE * torch.randn(len(truth) - NEW)


def local(model, *args, **options):
    posterior = svi(model, *args, **options)
    assert "neighbours for 'f'" in posterior.method
    return posterior


def means(posterior, *args):
    return posterior.predict(*args, return_sites=["mean"], **QUIET)["mean"]


@pytest.fixture(scope="module")
def plain():
    with pytest.MonkeyPatch.context() as patch, pyro.poutine.seed(rng_seed=0):
        _few_rows_are_many.__wrapped__(patch)
        (x, covariance, truth), model = field(), regression(auto(KERNEL, 2), NOISE)
        return model, x, covariance, (y := observed(truth)), local(model, x[:ROWS], y)


def test_it_is_the_exact_gp_among_the_rows_and_the_prior_far_away(plain):
    _, x, covariance, y, posterior = plain
    assert_matches(values(posterior, x[ROWS:]), *gp_posterior(covariance, y, NOISE), DRAWS)
    assert_matches(values(posterior, 50 + x[:5]), torch.zeros(5), torch.ones(5), DRAWS)


def test_it_gives_no_evidence_since_that_is_off_by_nats(plain):
    with pytest.raises(ValueError, match="has no log evidence"):
        plain[-1].log_evidence()


def test_an_average_over_close_points_has_the_exact_gps_spread(plain):
    _, x, _, y, posterior = plain
    joint = gram(KERNEL, torch.cat([x[:ROWS], close := 0.1 * points(30, 2, 1)]))
    summing = torch.block_diag(torch.eye(ROWS), torch.full((1, 30), 1 / 30)).double()
    wanted = gp_posterior(summing @ joint @ summing.T, y, NOISE)
    assert_matches(values(posterior, close).mean(1, True), *wanted, DRAWS / 2)


def test_a_draw_has_no_steps_where_the_neighbours_change():
    (x, _, truth), along = field(kernel=matern(1.5, 0.3)), axis(0, 0.1, 1000)
    model = with_effects(auto(matern(1.5, 0.3), 2), 0.1, 60)
    posterior = local(model, x[:ROWS], torch.arange(ROWS) % 60, observed(truth))
    function = posterior.function("f", num_samples=3)
    line = torch.stack([along, 0.3 + 0 * along], 1).requires_grad_()
    (slopes,) = torch.autograd.grad((found := function(line))[0].sum(), line)
    integral = torch.cumulative_trapezoid(slopes[:, 0], along)
    # The trapezoids' own error is a tenth of this, and plain kriging's steps ten times it.
    assert (found[0, 1:] - found[0, 0] - integral).abs().max() < 2e-5


def test_it_is_saved_whole_and_predicts_the_same_in_batches(plain, tmp_path):
    model, x, _, _, posterior = plain
    posterior.save(tmp_path / "fit")
    draws = Posterior.load(tmp_path / "fit", model).predict(x[ROWS:], batch_size=16, **QUIET)
    torch.testing.assert_close(draws["mean"], means(posterior, x[ROWS:]))


def with_effects(f, group_sd=0.5, count=6):
    def model(x, group, y=None):
        scale = pyro.sample("scale", group_sd) if callable(group_sd) else group_sd
        rest = normal("level", scale=2.0) + scale * normal("z", count)[group]
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(pyro.deterministic("mean", rest + f(x), 0), NOISE), obs=y)

    return model


@pytest.mark.parametrize("count", [6, 60])
def test_effects_and_a_smooth_term_are_fitted_and_updated_with_it(count):
    kernel = scaled(rbf(2.0), 0.5) + KERNEL
    (x, covariance, truth), group = (
        field(kernel=kernel),
        torch.arange(ROWS + NEW) * count // (ROWS + NEW),
    )
    y, first = observed(truth + 1 + 0.5 * torch.randn(count)[group]), slice(500)
    posterior = local(with_effects(auto(kernel, 2), count=count), x[first], group[first], y[first])
    posterior = posterior.update(x[500:ROWS], group[500:ROWS], y[500:], **QUIET)
    wanted = gp_posterior(covariance + 4 + 0.25 * same(group), y, NOISE)
    assert_matches(means(posterior, x[ROWS:], group[ROWS:]), *wanted, DRAWS)


def test_effects_of_many_levels_take_no_columns_and_give_the_exact_posterior(monkeypatch, tmp_path):
    monkeypatch.setattr(budget, "DENSE_ENTRIES", 150 * ROWS)
    monkeypatch.setattr(neighbours, "_SKETCHED_VALUES", 0)
    (x, _, _), f, grid = field(), auto(KERNEL, 2), axis(-1.5, 0, 20)
    x[500:ROWS] = x[:10].repeat(10, 1)  # Some places are visited by many groups.
    group, z = torch.randint(200, (ROWS + NEW,)), torch.randn(ROWS + NEW).double()
    rest = gram(KERNEL, x) + 4 + 0.09 * same(group) * z * z[:, None]
    covariances = rest + (2 * grid).exp()[:, None, None] * same(group)
    noisy = covariances[:, :ROWS, :ROWS] + NOISE**2 * torch.eye(ROWS)
    y = torch.linalg.cholesky(noisy[10]) @ torch.randn(ROWS).double()

    def model(x, z, group, y=None):
        scale = pyro.sample("scale", dist.LogNormal(ZERO, 1.0))
        own = scale * normal("a", 200)[group] + 0.3 * z * normal("b", 200)[group]
        mean = pyro.deterministic("mean", normal("level", scale=2.0) + own + f(x), 0)
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, NOISE), obs=y)

    local(model, x[:ROWS], z[:ROWS], group[:ROWS], y).save(tmp_path / "fit")
    posterior = Posterior.load(tmp_path / "fit", model)
    weights = (dist.MultivariateNormal(0 * y, noisy).log_prob(y) - grid**2 / 2).softmax(0)
    assert_matches(posterior.samples["scale"].log(), *moments(weights, grid), 100)
    # At training rows, the draws of the field and of the effects must cancel.
    rows = torch.cat([torch.arange(ROWS), torch.arange(ROWS - 20, ROWS + NEW)])
    each = [torch.stack(gp_posterior(one[rows][:, rows], y, NOISE)) for one in covariances]
    mean, sd = torch.stack(each).unbind(1)
    draws = means(posterior, *(one[rows[ROWS:]] for one in (x, z, group)))
    assert_matches(draws, *moments(weights, mean, sd**2), DRAWS / 2)


def test_more_small_groups_than_neighbours_serve_are_refused_with_a_rough_fit(monkeypatch):
    sizes = {"EXACT_ROWS": 500, "SAMPLED_ROWS": 400, "ANCHORS_ON_MANY_ROWS": 100}
    for name, size in (sizes | {"WEIGHTS_BY_NEIGHBOURS": 200, "MENDING": 0}).items():
        monkeypatch.setattr(budget, name, size)
    (x, _, truth), f, group = field(), auto(KERNEL, 2), torch.arange(ROWS) % 300

    def model(x, group, y=None):
        own = normal("z", 300, scale=0.1)[group]
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(own + f(x), NOISE), obs=y)

    with pytest.raises(RuntimeError, match="300 levels of few rows") as caught:
        svi(model, x[:ROWS], group, observed(truth), num_steps=2, num_samples=10)
    assert caught.value.posterior.samples["z"].shape == (10, 300)


@pytest.mark.parametrize("is_split", [False, True])
def test_two_rough_terms_are_each_the_exact_gps(is_split):
    short, long = scaled(matern(1.5, 0.15), 0.4), scaled(matern(0.5, 1.5), 1.0)
    (x, covariance, truth), f = field(kernel=short + long), auto(short + long, 2)

    def model(x, y=None):
        mean = (
            pyro.deterministic("parts", torch.stack(f.components(x))).sum(0) if is_split else f(x)
        )
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, NOISE), obs=y)

    posterior = local(model, x[:ROWS], y := observed(truth))
    assert posterior.method.count("neighbours") == 2
    assert_matches(values(posterior, x[ROWS:]), *gp_posterior(covariance, y, NOISE), DRAWS / 2)
    if is_split:
        draws = posterior.predict(x[ROWS:], return_sites=["parts"], **QUIET)["parts"]
        covariance[ROWS:], covariance[:, ROWS:] = (own := gram(short, x))[ROWS:], own[:, ROWS:]
        assert_matches(draws[:, 0], *gp_posterior(covariance, y, NOISE), DRAWS / 4)


def test_each_output_is_the_exact_gp_of_its_own_rows_and_noise(tmp_path):
    (x, covariance, _), f = field(), auto(KERNEL, 2, output_dim=3)
    noise = torch.tensor([0.1, 0.3, 0.6])
    y = torch.linalg.cholesky(covariance[:ROWS, :ROWS]) @ torch.randn(ROWS, 3).double()
    y = y + torch.arange(3) + noise * torch.randn(ROWS, 3)
    y[:200, 0] = torch.nan

    def model(x, y=None):
        mean = pyro.deterministic("mean", normal("level", 3, scale=2.0) + f(x))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.NanMaskedNormal(mean, noise).to_event(1), obs=y)

    local(model, x[:500], y[:500]).update(x[500:ROWS], y[500:], **QUIET).save(tmp_path / "fit")
    draws = means(Posterior.load(tmp_path / "fit", model), x[ROWS:])
    for output, first in enumerate([200, 0, 0]):
        wanted = gp_posterior(4 + covariance[first:, first:], y[first:, output], noise[output])
        assert_matches(draws[..., output], *wanted, DRAWS)


def test_each_of_a_few_groups_is_its_own_exact_gp_and_a_new_one_the_prior():
    (x, covariance, _), f = field(1500), auto(KERNEL, 2, num_groups=2)
    covariance, rows = covariance * same(group := torch.arange(len(x)) % 2), slice(1400)
    y = observed(torch.linalg.cholesky(covariance) @ torch.randn(len(x)).double())

    def model(x, group, y=None):
        mean = pyro.deterministic("mean", f(x, group=group))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, NOISE), obs=y)

    posterior = local(model, x[rows], group[rows], y[rows])
    posterior = posterior.update(x[1400:1500], group[1400:1500], y[1400:], **QUIET)
    draws = means(posterior, x[1500:], group[1500:])
    assert_matches(draws, *gp_posterior(covariance, y, NOISE), DRAWS)
    assert_matches(means(posterior, x[:5], 2 + group[:5]), torch.zeros(5), torch.ones(5), DRAWS)


def test_a_smooth_function_of_each_group_is_fitted_beside_it():
    (x, covariance, _), kernel = field(), scaled(rbf(4.0), 0.3)
    f, g = auto(KERNEL, 2), auto(kernel, 2, name="g", num_groups=10)
    covariance = covariance + gram(kernel, x) * same(group := torch.arange(len(x)) % 10)
    y = observed(torch.linalg.cholesky(covariance) @ torch.randn(len(x)).double())

    def model(x, group, y=None):
        mean = pyro.deterministic("mean", f(x) + g(x, group=group))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, NOISE), obs=y)

    draws = means(local(model, x[:ROWS], group[:ROWS], y), x[ROWS:], group[ROWS:])
    assert_matches(draws, *gp_posterior(covariance, y, NOISE), DRAWS)


def test_where_neighbours_are_too_few_the_mean_comes_from_all_the_rows(monkeypatch):
    monkeypatch.setattr(budget, "EXACT_ROWS", 600)
    monkeypatch.setattr(budget, "SAMPLED_ROWS", 500)
    monkeypatch.setattr(budget, "ANCHORS_ON_MANY_ROWS", 100)
    x, kernel, group = points(2000 + NEW, 10, 2), matern(1.5, 4.0), torch.arange(2000 + NEW) % 60
    covariance = gram(kernel, x) + 4 + 0.25 * same(group)
    y = observed(torch.linalg.cholesky(covariance) @ torch.randn(len(x)).double())
    posterior = local(
        with_effects(auto(kernel, 10), count=60), x[:2000], group[:2000], y, num_steps=2
    )
    draws, (mean, sd) = means(posterior, x[2000:], group[2000:]), gp_posterior(covariance, y, NOISE)
    assert rms((draws.mean(0) - mean) / sd) < 1.6 / DRAWS**0.5
    assert abs((draws.std(0) / sd).mean() - 1) < 0.025
    level = torch.full((2001, 2001), 4.0).double()
    level[:2000, :2000] = covariance[:2000, :2000]
    assert_matches(posterior.samples["level"][:, None], *gp_posterior(level, y, NOISE), DRAWS)


def test_where_many_neighbours_are_needed_the_level_is_the_exact_gps():
    x, kernel, group = points(1000, 4, 2), matern(1.5, 1.5), torch.arange(1000) % 6
    joint = torch.full((1001, 1001), 4.0).double()
    joint[:-1, :-1] += gram(kernel, x) + 0.25 * same(group)
    y = torch.linalg.cholesky(joint[:-1, :-1]) @ torch.randn(1000).double()
    y += NOISE * torch.randn(1000)
    posterior = local(with_effects(auto(kernel, 4)), x, group, y, num_samples=4000)
    assert "96 neighbours" in posterior.method
    assert_matches(posterior.samples["level"][:, None], *gp_posterior(joint, y, NOISE), 4000)


def test_draws_of_the_function_follow_a_level_and_a_scale_that_are_hyperparameters():
    (x, covariance, truth), group = field(), torch.arange(ROWS + NEW) % 6
    f, y = auto(KERNEL, 2), observed(truth + 1 + 0.5 * torch.randn(6)[group])
    inner = with_effects(f, dist.LogNormal(ZERO - 0.7, 0.2))

    def model(x, group, y=None):
        level = pyro.sample("wide", dist.StudentT(1e4, ZERO, 3.0))
        return inner(x, group, None if y is None else y - level)

    posterior = local(model, x[:ROWS], group[:ROWS], y)
    draws = means(posterior, x[ROWS:], group[ROWS:]) + posterior.samples["wide"][:, None]
    assert_matches(draws, *gp_posterior(covariance + 13 + 0.25 * same(group), y, NOISE), DRAWS)


@pytest.mark.parametrize("is_large", [False, True])
def test_the_hyperparameters_are_those_of_the_exact_gp(is_large, monkeypatch):
    if is_large:
        monkeypatch.setattr(budget, "EXACT_ROWS", 500)
        monkeypatch.setattr(budget, "SAMPLED_ROWS", 400)
    x, _, truth = field()
    x, y, logs = x[:ROWS], observed(truth), axis(-1.2, 0.5, 30)
    covariances = (-torch.cdist(x, x) / logs.exp()[:, None, None]).exp() + NOISE**2 * torch.eye(
        ROWS
    )
    weights = (dist.MultivariateNormal(0 * y, covariances).log_prob(y) - logs**2 / 2).softmax(0)
    f = auto(KERNEL, 2, lengthscale=dist.LogNormal(ZERO, 1.0))
    draws = local(marginal(f, NOISE), x, y).samples["f.lengthscale"].log()
    assert_matches(draws, *moments(weights, logs), 100)


def test_a_rough_function_hardly_depends_on_its_hyperparameters_uncertainty():
    x, covariance, truth = field()
    y, distances, logs, moments_of = observed(truth), torch.cdist(x, x), [], []
    for a, b in torch.cartesian_prod(axis(-1.4, 1.2, 14), axis(-0.4, 0.4, 9)):
        # The rows fix little but the ratio of the variance to the lengthscale.
        covariance = (a + b + 0.36 - distances / a.exp()).exp()
        noisy = covariance[:ROWS, :ROWS] + NOISE**2 * torch.eye(ROWS)
        prior = (a**2 + (a + b + 0.36) ** 2) / 2
        logs.append(dist.MultivariateNormal(0 * y, noisy).log_prob(y) - prior)
        moments_of.append(torch.stack(gp_posterior(covariance, y, NOISE)))
    weights, (mean, sd) = torch.stack(logs).softmax(0), torch.stack(moments_of).unbind(1)
    sd = (weights @ (sd**2 + mean**2) - (weights @ mean) ** 2).sqrt()
    f = auto(KERNEL, 2, **dict.fromkeys(["lengthscale", "outputscale"], dist.LogNormal(ZERO, 1.0)))
    posterior = local(regression(f, NOISE), x[:ROWS], y)
    assert_matches(values(posterior, x[ROWS:]), weights @ mean, sd, DRAWS)


def test_a_smooth_term_beside_it_carries_the_uncertainty_of_its_scale():
    x, covariance, truth = field()
    smooth, grid = gram(rbf(1.5), x), axis(-7, 3, 50)
    f, g = auto(KERNEL, 2), auto(rbf(1.5), 2, "g", outputscale=dist.LogNormal(ZERO - 2, 1.5))
    posterior = local(regression(lambda x: f(x) + g(x), NOISE), x[:ROWS], y := observed(truth))
    # The smooth term has a low rank, so one solve by the rest serves every scale.
    sizes, axes = (one[..., -40:] for one in torch.linalg.eigh(smooth))
    features = axes * sizes.sqrt()
    own = torch.linalg.solve(covariance[:ROWS, :ROWS] + NOISE**2 * torch.eye(ROWS), features[:ROWS])
    spreads = (features[:ROWS].T @ own + (-grid).exp()[:, None, None] * torch.eye(40)).inverse()
    centres = spreads @ (y @ own)
    evidence = centres @ (y @ own) + spreads.logdet() - 40 * grid
    weights, new = (evidence / 2 - (grid + 2) ** 2 / 4.5).softmax(0), features[ROWS:]
    wanted = moments(weights, centres @ new.T, (new @ spreads * new).sum(2))
    assert_matches(values(posterior, x[ROWS:], name="g"), *wanted, DRAWS)
    assert_matches(posterior.samples["g.outputscale"].log(), *moments(weights, grid), 150)


def test_repeated_and_missing_rows_count_as_they_should():
    x, covariance, truth = field(500)
    rows = torch.cat([torch.arange(500), torch.zeros(300).long(), torch.arange(500, 500 + NEW)])
    y, f = observed(truth[rows]), auto(KERNEL, 2)
    is_kept = (x[rows].norm(dim=1) > 1.2) | (rows == 0)  # A hole of more rows than neighbours.
    is_kept[-NEW:] = True

    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.NanMaskedNormal(f(x), NOISE), obs=y)

    posterior = local(model, x[rows[:-NEW]], y.where(is_kept[:-NEW], torch.nan))
    kept = torch.cat([rows[is_kept], rows[:1]])
    wanted = gp_posterior(covariance[kept][:, kept], y[is_kept[:-NEW]], NOISE)
    assert_matches(values(posterior, x[kept[-NEW - 1 :]]), *wanted, DRAWS)


@pytest.mark.slow
def test_counts_match_elliptical_slice_sampling():
    kernel = scaled(matern(0.5, 0.3), 0.3)
    (x, covariance, truth), f = field(320, kernel), auto(kernel, 2)
    y = dist.Poisson(truth[:-NEW].exp()).sample()

    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Poisson(f(x).exp()), obs=y)

    def log_likelihood(draws):
        return (y * draws[..., :-NEW] - draws[..., :-NEW].exp()).sum(-1)

    chains = elliptical_slice(torch.linalg.cholesky(covariance), log_likelihood, 600, warmup=600)
    draws = values(local(model, x[:-NEW], y), x[-NEW:])
    assert_matches(draws, chains.mean(0)[-NEW:], chains.std(0)[-NEW:], DRAWS / 2)


def test_a_layer_in_the_noise_is_fitted_beside_it():
    (x, covariance, truth), f, g = field(), auto(KERNEL, 2), auto(rbf(3.0), 2, name="g")
    noise = (x[:ROWS, 0] / 2 - 1).exp()
    y = truth[:ROWS] + noise * torch.randn(ROWS)

    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x), (g(x) - 1).exp()), obs=y)

    posterior = local(model, x[:ROWS], y)
    logs = values(posterior, x[ROWS:], name="g")
    root = torch.linalg.cholesky(gram(rbf(3.0), x) + 1e-9 * torch.eye(len(x)))[:, :16]

    def loss(white):
        noise = (2 * root[:ROWS] @ white - 2).exp().diag()
        exact = dist.MultivariateNormal(0 * y, covariance[:ROWS, :ROWS] + noise)
        return white.square().sum() / 2 - exact.log_prob(y)

    white = torch.linalg.lstsq(root[ROWS:], logs.mean(0), rcond=1e-3).solution
    spread = torch.autograd.functional.hessian(loss, white).inverse()
    white = white - spread @ torch.autograd.functional.jacobian(loss, white)
    proposal = dist.MultivariateNormal(white, (spread + spread.T) / 2)
    draws = torch.cat([half := proposal.sample((100,)), 2 * white - half])
    weights = (-torch.stack([loss(one) for one in draws]) - proposal.log_prob(draws)).softmax(0)
    ess = 1 / (weights.square().sum() + 1 / DRAWS)
    assert_matches(logs, *moments(weights, draws @ root[ROWS:].T), ess)
    fitted = (values(posterior, x[:ROWS], name="g").mean(0) - 1).exp()
    assert_matches(values(posterior, x[ROWS:]), *gp_posterior(covariance, y, fitted), DRAWS / 2)


def test_the_noise_of_each_group_is_as_uncertain_as_the_function_leaves_it():
    (x, covariance, truth), f, group = field(), auto(KERNEL, 2), torch.arange(ROWS) % 20
    y = observed(truth)

    def model(x, group, y=None):
        noise = pyro.sample("noise", dist.LogNormal(ZERO - 1.6, 0.5).expand([20]).to_event(1))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x), noise[group]), obs=y)

    def loss(logs):
        exact = dist.MultivariateNormal(
            0 * y, covariance[:ROWS, :ROWS] + (2 * logs[group]).exp().diag()
        )
        return 2 * (logs + 1.6).square().sum() - exact.log_prob(y)

    draws = local(model, x[:ROWS], group, y).samples["noise"].log()
    sd = torch.autograd.functional.hessian(loss, draws.mean(0)).inverse().diagonal().sqrt()
    assert ((draws.std(0) / sd - 1).abs() < 4.5 / (2 * DRAWS) ** 0.5).all()


@pytest.mark.filterwarnings("ignore:On held-out rows")
def test_repeated_rows_without_noise_are_interpolated():
    x, covariance, truth = field()
    rows = torch.arange(ROWS + 50) % ROWS
    posterior = local(regression(auto(KERNEL, 2), None), x[rows], truth[rows])
    wanted = gp_posterior(covariance, truth[:ROWS], 1e-6)
    assert_matches(values(posterior, x[ROWS:]), *wanted, DRAWS)


def test_a_finished_search_resumes_to_the_same_fit(plain, tmp_path):
    _, x, _, y, _ = plain
    model, options = regression(auto(KERNEL, 2), None), {"num_samples": 5}
    first, again = (local(model, x[:ROWS], y, checkpoint=tmp_path / "fit", **options) for _ in "ab")
    assert all(value.equal(again.samples[name]) for name, value in first.samples.items())


@pytest.mark.slow
def test_in_many_dimensions_it_stands_unless_a_learned_layer_beats_it(monkeypatch):
    monkeypatch.setattr(budget, "EXACT_ROWS", 600)
    monkeypatch.setattr(budget, "SAMPLED_ROWS", 500)
    monkeypatch.setattr(budget, "ANCHORS_ON_MANY_ROWS", 100)
    x, kernel = points(1800, 6, 2), matern(0.5, 2.0)
    model, options = regression(auto(kernel, 6), None), {"num_steps": 150, "num_samples": 20}
    noise = 0.1 * torch.randn(len(x))
    local(
        model,
        x,
        torch.linalg.cholesky(gram(kernel, x)) @ torch.randn(len(x)).double() + noise,
        **options,
    )
    assert "learned" in svi(model, x, x.sum(1).div(2).sin() + noise, **options).method


def test_slopes_at_the_anchors_are_those_beside_them():
    x, _, truth = field(kernel=(kernel := matern(1.5, 0.3)))
    function = local(regression(auto(kernel, 2), NOISE), x[:ROWS], observed(truth)).function("f")
    at, beside = (torch.func.jvp(function, (z,), (x[:40],))[1] for z in (x[:40], x[:40] + 1e-3))
    assert 0.8 < at.std() / beside.std() < 1.25


@pytest.mark.slow
def test_a_rough_noise_beside_a_rough_function_beats_one_noise(monkeypatch):
    monkeypatch.setattr(budget, "EXACT_ROWS", 300)
    monkeypatch.setattr(budget, "SAMPLED_ROWS", 300)
    monkeypatch.setattr(budget, "ANCHORS_ON_MANY_ROWS", 100)
    x, covariance, truth = field()
    f, g = auto(KERNEL, 2), auto(matern(0.5, 3.0), 2, name="g", outputscale=2.0)
    noise = (x[:, 0].sin() - 1.2).exp()
    y = truth + noise * torch.randn_like(noise)

    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x), (g(x) - 1.2).exp()), obs=y)

    posterior = local(model, x[:ROWS], y[:ROWS], num_steps=2)
    assert "128 anchors for 'g'" in posterior.method
    mean, sd = posterior.predict_moments(x[ROWS:], **QUIET)["y"]
    assert abs(rms((y[ROWS:] - mean) / sd) - 1) < 3 / (2 * NEW) ** 0.5
    one = gp_posterior(covariance, y[:ROWS], rms(noise))
    plain = dist.Normal(one[0], (one[1] ** 2 + rms(noise) ** 2).sqrt()).log_prob(y[ROWS:])
    assert dist.Normal(mean, sd).log_prob(y[ROWS:]).mean() > plain.mean() + 0.05
    # What its anchors miss keeps its prior.
    assert abs(values(posterior, x[:1] + 50, name="g").var() / 2 - 1) < 5 * (2 / DRAWS) ** 0.5


@pytest.mark.parametrize("kernel", [KERNEL, rbf()], ids=["neighbours", "a sweep"])
def test_a_loading_has_both_signs_after_one_solve_and_an_update(kernel, monkeypatch):
    if kernel is not KERNEL:
        monkeypatch.setattr(budget, "EXACT_ROWS", 300)
        monkeypatch.setattr(budget, "SAMPLED_ROWS", 300)
        monkeypatch.setattr(budget, "SEARCH_ON_MORE_ROWS", 0)
    x, f = points(ROWS + NEW, 2, 2), auto(kernel, 2)
    covariance = gram(kernel, x) + 1e-8 * torch.eye(len(x))
    y = observed(torch.linalg.cholesky(covariance) @ torch.randn(len(x)).double())

    def model(x, y=None):
        # Two narrow peaks, so that the product is a GP of variance one.
        loading = pyro.sample("loading", dist.Normal(ZERO, 10.0))
        pyro.factor("size", -(((loading**2 - 1) / 0.04) ** 2))
        regression(lambda x: loading * f(x), NOISE)(x, y)

    first = svi(model, x[: ROWS - 9], y[:-9])
    assert "at the hyperparameters' mode" in first.method
    for posterior, rows in (first, ROWS - 9), (first.update(x[ROWS - 9 : ROWS], y[-9:]), ROWS):
        kept = [*range(rows), *range(ROWS, len(x))]
        wanted = gp_posterior(covariance[kept][:, kept], y[:rows], NOISE)
        assert_matches(means(posterior, x[ROWS:]), *wanted, DRAWS)
        assert abs(posterior.samples["loading"].sign().mean()) < 4 / DRAWS**0.5


def two_rough_layers(x):
    f, g = auto(KERNEL, 2), auto(kernel := matern(1.5, 0.05), name="g")
    covariances = gram(KERNEL, x[:, :2]), gram(kernel, x[:, 2:])
    y = observed(torch.linalg.cholesky(sum(covariances)) @ torch.randn(len(x)).double())
    return regression(lambda x: f(x[:, :2]) + g(x[:, 2:]), NOISE), covariances, y


def test_a_second_rough_layer_gets_the_anchors_that_it_needs(monkeypatch):
    monkeypatch.setattr("pyro_gpprior.infer.nested.local._MOST_ANCHORS", 130)
    model, (first, second), y = two_rough_layers(x := points(ROWS + NEW, 3, 2))
    second[:ROWS, :ROWS] += first[:ROWS, :ROWS]
    draws = values(local(model, x[:ROWS], y), x[ROWS:], name="g")
    assert_matches(draws, *gp_posterior(second, y, NOISE), DRAWS)


def test_a_second_rough_layer_without_room_is_refused_with_a_rough_fit(monkeypatch):
    monkeypatch.setattr("pyro_gpprior.infer.nested.local._MOST_ANCHORS", 130)
    for name, size in {"EXACT_ROWS": 500, "SAMPLED_ROWS": 500, "ANCHORS_ON_MANY_ROWS": 100}.items():
        monkeypatch.setattr(budget, name, size)
    model, _, y = two_rough_layers(x := points(ROWS + NEW, 3, 2))
    with pytest.raises(
        RuntimeError, match=r"'g' needs far more anchors.*a sum of kernels"
    ) as caught:
        svi(model, x[:ROWS], y, num_steps=2, num_samples=10)
    assert "128 anchors for 'g'" in caught.value.posterior.method


@pytest.mark.slow
def test_an_intercept_and_a_slope_beside_a_learned_layer_are_the_exact_gps(monkeypatch):
    for name, size in {"EXACT_ROWS": 600, "SAMPLED_ROWS": 500, "ANCHORS_ON_MANY_ROWS": 100}.items():
        monkeypatch.setattr(budget, name, size)
    x, f = points(1800 + NEW, 6, 2), auto(kernel := matern(0.5, 2.0), 6)
    truth, columns = 1 + x.sum(1).div(2).sin(), torch.column_stack([1 + 0 * x[:, 0], x[:, 0]])

    def model(x, y=None):
        level, slope = normal("effects", 2, scale=2.0)
        regression(lambda x: level + slope * x[:, 0] + f(x), NOISE)(x, y)

    y = observed(truth)
    posterior = svi(model, x[:-NEW], y, num_steps=150)
    assert "learned" in posterior.method
    both = torch.cat([columns[:-NEW], torch.eye(2)])
    covariance = 4 * both @ both.T + torch.block_diag(gram(kernel, x[:-NEW]), torch.zeros(2, 2))
    assert_matches(posterior.samples["effects"], *gp_posterior(covariance, y, NOISE), DRAWS / 2)
    draws = means(posterior, x[-NEW:])
    assert rms(draws - truth[-NEW:]) < 1.5 * NOISE
