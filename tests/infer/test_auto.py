"""Width "auto" on few rows: the exact GP's answer, whatever the model around it."""

import pickle
from contextlib import nullcontext
from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch import kernels
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.contrib.autoname import scope
from pyro.infer import Predictive
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroParam

from pyro_gpprior import AutoRealNVP, GPPriorBNN, Posterior, PosteriorWarning, PriorWarning
from pyro_gpprior.infer.auto.optimise import Search
from tests import helpers
from tests.helpers import (
    NOISE,
    assert_finds_the_noise,
    assert_matches,
    cached_transfer,
    elliptical_slice,
    gp_draw,
    gp_posterior,
    gram,
    marginal,
    matern,
    nuts,
    points,
    rbf,
    regression,
    rms,
    scaled,
    slow,
    transfer,
    with_values,
)

QUIET = {"disable_progbar": True}
DRAWS = 400
svi = partial(helpers.svi, num_samples=DRAWS)
GRID = torch.linspace(-4, 4, 17).double()


def auto(kernel, dim=1, name="f", **options):
    domain = (-6, 6) if dim == 1 else torch.tensor([[-6.0], [6.0]]).expand(2, dim).clone()
    return GPPriorBNN(cached_transfer(kernel, domain), "auto", name=name, **options)


def values(posterior, *args, name="f"):
    site = f"{name}.value"
    return posterior.predict(*args, return_sites=[site], **QUIET)[site].double()


def noisy(truth, noise=NOISE):
    return truth + noise * torch.randn_like(truth)


def periodic():
    return with_values(kernels.PeriodicKernel(), period_length=1.3, lengthscale=2.0)


KERNELS = {
    "smooth": (rbf(0.7), 1, 3, 60),
    "rough": (matern(1.5, 2.0), 8, 2, 300),
    "dense and rough": (matern(1.5, 6.0), 1, 3, 1000),
    "nowhere smooth": (matern(0.5), 1, 3, 300),
    "thirty inputs": (rbf(6.0), 30, 2, 200),
    "long series": (matern(2.5, 0.04), 1, 3, 500),
    "sum and product": (scaled(rbf(3.0) * periodic(), 0.5) + matern(2.5), 1, 3, 80),
    "linear": (kernels.LinearKernel().double() + rbf(), 2, 3, 80),
    "heavy tail": (kernels.RQKernel().double(), 2, 3, 80),
}


@pytest.mark.parametrize("case", KERNELS)
def test_fixed_hyperparameters_give_the_exact_posterior_near_the_data_and_far_from_it(case):
    kernel, dim, half, rows = KERNELS[case]
    x, new = points(rows, dim, half), torch.cat([points(30, dim, half), points(10, dim, 2 * half)])
    y = noisy(gp_draw(kernel, x))
    posterior = svi(marginal(auto(kernel, dim)), x, y, num_samples=800)
    mean, sd = gp_posterior(gram(kernel, torch.cat([x, new])), y)
    assert_matches(values(posterior, new), mean, sd, 800)
    assert "anchors for 'f'" in posterior.method


def test_a_smooth_curve_takes_few_anchors_and_a_rough_surface_all_its_rows():
    def anchors(kernel, dim):
        x = points(300, dim)
        posterior = svi(regression(auto(kernel, dim)), x, noisy(gp_draw(kernel, x)), num_samples=2)
        return int(posterior.method.split(" anchors")[0].split()[-1])

    assert anchors(rbf(), 1) < 20 and anchors(matern(1.5), 4) == 300


def test_an_activation_without_a_closed_form_gives_its_own_priors_posterior(data):
    x, y = data
    with pytest.warns(PriorWarning):
        prior = transfer(rbf(), (-4, 4), activation="tanh", num_steps=5)
    posterior = svi(regression(GPPriorBNN(prior, "auto", name="f")), x, y)
    mean, sd = gp_posterior(prior.covariance(torch.cat([x, GRID])), y)
    assert_matches(values(posterior, GRID), mean, sd, DRAWS)


@pytest.mark.parametrize(
    ("run", "form", "ess"),
    [(svi, marginal, DRAWS), (nuts, marginal, 1000), slow(nuts, regression, 200)],
)
def test_both_runners_and_marginal_agree_with_the_exact_gp(run, form, ess, data):
    x, y = data
    options = {"warmup_steps": 60, "num_samples": 150} if ess < DRAWS else {}
    posterior = run(form(auto(matern())), x, y, **options)
    mean, sd = gp_posterior(gram(matern(), torch.cat([x, GRID])), y)
    assert_matches(values(posterior, GRID), mean, sd, ess)
    assert "anchors for 'f'" in posterior.method


def by_quadrature(x, y):
    """Log lengthscales and log noises on a grid, with their posterior weights and predictions."""
    grid = torch.cartesian_prod(
        torch.linspace(-1.5, 2, 36), torch.linspace(-2.8, -0.5, 36)
    ).double()
    grams = {
        float(a): gram(matern(2.5, a.exp()), torch.cat([x, GRID])) for a in grid[:, 0].unique()
    }
    logs, moments = [], []
    for a, b in grid:
        joint, noise = grams[float(a)], b.exp()
        covariance = joint[: len(x), : len(x)] + noise**2 * torch.eye(len(x))
        evidence = dist.MultivariateNormal(0 * y, covariance).log_prob(y)
        logs.append(evidence - a**2 / 2 - noise**2 / 2 + b)
        moments.append(torch.stack(gp_posterior(joint, y, noise)))
    weights, (means, sds) = torch.stack(logs).softmax(0), torch.stack(moments).unbind(1)
    centre, mean = weights @ grid, weights @ means
    spread = (weights @ (grid - centre) ** 2).sqrt()
    return (centre, spread), (mean, (weights @ (sds**2 + (means - mean) ** 2)).sqrt())


@pytest.mark.parametrize("run", ["default", slow("by the model"), slow("nuts")])
def test_inferred_hyperparameters_match_quadrature(run, data):
    x, y = data
    f, site = auto(matern(), lengthscale=dist.LogNormal(0.0, 1.0)), "f.lengthscale"
    if run == "by the model":
        plain, site = auto(matern()), "length"

        def model(x, y=None):
            length = pyro.sample(site, dist.LogNormal(0.0, 1.0))
            regression(partial(plain, lengthscale=length), None)(x, y)

    else:
        model = (marginal if run == "nuts" else regression)(f, None)
    posterior = (
        nuts(model, x, y, warmup_steps=100, num_samples=300) if run == "nuts" else svi(model, x, y)
    )
    draws = torch.stack([posterior.samples[k].flatten().log() for k in (site, "noise")], 1)
    hyperparameters, function = by_quadrature(x, y)
    assert_matches(draws, *hyperparameters, 200)
    assert_matches(values(posterior, GRID), *function, 200)


def test_a_parameter_goes_to_the_top_of_the_evidence_and_the_layer_keeps_its_own(data):
    x, y = data
    f = auto(matern(), lengthscale=PyroParam(torch.tensor(3.0)))
    found = svi(regression(f), x, y, num_samples=10).params["f.lengthscale"]
    grid = torch.linspace(0.5, 3, 101)
    covariances = (gram(matern(2.5, a), x) + NOISE**2 * torch.eye(30) for a in grid)
    evidence = torch.stack([dist.MultivariateNormal(0 * y, c).log_prob(y) for c in covariances])
    assert abs(
        found / grid[evidence.argmax()] - 1
    ) < 0.04 and f.lengthscale.item() == pytest.approx(3)


@pytest.mark.parametrize("rows", [40, 700], ids=["groups", "held"])
def test_the_function_follows_an_intercept_that_is_far_from_zero(rows):
    kernel, x = matern(1.5, 0.5), points(rows, 2)
    y, f = 300 + noisy(gp_draw(kernel, x)), auto(kernel, 2)

    def model(x, y=None):
        level = pyro.sample("level", dist.Normal(250.0, 20.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(pyro.deterministic("mean", level + f(x), 0), NOISE), obs=y)

    posterior, new = svi(model, x, y), points(20, 2)
    mean, sd = gp_posterior(gram(kernel, torch.cat([x, new])) + 400, y - 250)
    assert_matches(posterior.predict(new, **QUIET)["mean"] - 250, mean, sd, DRAWS)
    solved = torch.linalg.solve(gram(kernel, x) + NOISE**2 * torch.eye(rows), torch.ones_like(y))
    assert_matches(posterior.samples["level"], solved @ y / solved.sum(), solved.sum() ** -0.5, 300)


@pytest.mark.parametrize("is_count", [False, True])
def test_an_intercept_keeps_its_spread_under_precise_float32_rows(is_count):
    x, f = points(200).float(), auto(matern())
    observe = (lambda f: dist.Poisson(f.exp())) if is_count else (lambda f: dist.Normal(f, 0.001))
    y = observe(8 + x[:, 0].sin()).sample()

    def model(x, y=None):
        level = pyro.sample("level", dist.Normal(0.0, 100.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", observe(level + f(x)), obs=y)

    # So many counts make their logs Gaussian.
    target, variance = (y.log(), 1 / y) if is_count else (y, 1e-6 + 0 * y)
    solved = torch.linalg.solve(
        gram(matern(), x.double()) + variance.diag(), torch.ones(200).double()
    )
    draws = svi(model, x, y, num_samples=400).samples["level"]
    assert_matches(draws, solved @ target.double() / solved.sum(), solved.sum() ** -0.5, 400)


def test_nearly_noiseless_rows_keep_the_exact_spread():
    x, new = points(100), points(30)
    y = noisy(gp_draw(matern(), x), 1e-4)
    covariance = gram(matern(), torch.cat([x, new]))
    white = torch.linalg.solve_triangular(
        torch.linalg.cholesky(covariance[:100, :100] + 1e-8 * torch.eye(100).double()),
        torch.cat([covariance[:100, 100:], y[:, None]], 1),
        upper=False,
    )
    exact = white[:, -1] @ white[:, :-1], (1 - white[:, :-1].square().sum(0)).sqrt()
    assert_matches(values(svi(regression(auto(matern()), 1e-4), x, y), new), *exact, DRAWS)


@pytest.mark.slow
def test_layers_that_multiply_leave_the_saddle_at_zero():
    x, f, g = points(80), auto(rbf()), auto(rbf(3.0), name="g")
    added = 0.1 * torch.randn(80).double()
    y = (2 * x[:, 0]).sin() * (1 + x[:, 0] / 4) + added
    posterior = svi(regression(lambda x: f(x) * g(x), None), x, y, num_samples=100)
    assert_finds_the_noise(posterior.samples["noise"], added)


@pytest.mark.slow
def test_a_period_is_found_among_the_many_peaks_of_its_evidence():
    x, f = points(100, half=10), auto(periodic(), period_length=dist.LogNormal(0.0, 0.5))
    y = noisy((2 * torch.pi * x[:, 0] / 1.7).sin())
    draws = svi(regression(f, None), x, y, num_samples=100).samples["f.period_length"]
    assert abs(draws.mean() - 1.7) < 4 * draws.std() < 0.02


def test_a_model_that_subsamples_itself_is_told_not_to(data):
    f = auto(rbf())

    def model(x, y):
        with pyro.plate("data", len(x), subsample_size=10) as rows:
            pyro.sample("y", dist.Normal(f(x[rows]), NOISE), obs=y[rows])

    with pytest.warns(PosteriorWarning) as caught:
        svi(model, *data, num_steps=1, num_samples=1)
    assert "subsamples its own rows" in str(caught[0].message)


LIKELIHOODS = {
    "classes": lambda f: dist.Bernoulli(logits=2 * f),
    "counts": lambda f: dist.Poisson((1 + f).exp()),
    "outliers": lambda f: dist.StudentT(3.0, f, 0.5),
    "a kink": lambda f: dist.Laplace(f, 0.5),
}


@pytest.mark.parametrize("case", LIKELIHOODS)
def test_other_likelihoods_match_elliptical_slice_sampling(case):
    x, f, observe = points(40), auto(matern()), LIKELIHOODS[case]
    y = observe(gp_draw(matern(), x)).sample()

    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", observe(f(x)), obs=y)

    joint = gram(matern(), torch.cat([x, GRID[:, None]]))
    root = torch.linalg.cholesky(joint + 1e-8 * torch.eye(len(joint)))
    chains = elliptical_slice(root, lambda f: observe(f[:, :40]).log_prob(y).sum(1), 300)[:, 40:]
    # The chains are correlated, and their error adds to that of the draws.
    assert_matches(values(svi(model, x, y), GRID), chains.mean(0), chains.std(0), 200)


def test_added_layers_and_components_each_get_their_own_posterior(data):
    (x, y), parts = data, (scaled(rbf(3.0), 0.5), matern(2.5, 0.7))
    f, g, both = auto(parts[0]), auto(parts[1], name="g"), auto(parts[0] + parts[1])

    def model(x, y=None, split=False):
        a, b = both.components(x) if split else (f(x), g(x))
        pyro.deterministic("first", a)
        pyro.sample("y", dist.Normal(a + b, NOISE).to_event(1), obs=y)

    joint = gram(parts[0], torch.cat([x, GRID]))
    joint[:30, :30] += gram(parts[1], x)
    for split in (False, True):
        options = {"model_kwargs": {"split": split}}
        draws = svi(model, x, y, **options).predict(GRID, **options, **QUIET)["first"]
        assert_matches(draws, *gp_posterior(joint, y), DRAWS)


def test_correlated_outputs_inform_each_other():
    kernel = kernels.MultitaskKernel(matern(), num_tasks=2, rank=1).double()
    x, f = points(25), auto(kernel)
    joint = gram(kernel, torch.cat([x, GRID[:, None]]))
    y = noisy(
        torch.linalg.cholesky(joint[:50, :50] + 1e-8 * torch.eye(50)) @ torch.randn(50).double()
    )

    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x), NOISE).to_event(1), obs=y)

    draws = values(svi(model, x, y.view(25, 2)), GRID)
    assert_matches(draws.flatten(1), *gp_posterior(joint, y), DRAWS)


def test_groups_and_scopes_each_get_their_own_function(data):
    (x, y), f = data, auto(matern())
    joint = gram(matern(), torch.cat([x, GRID]))

    def grouped(x, y=None):
        with pyro.plate("groups", 2, dim=-2), pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x), NOISE), obs=y)

    def scoped(arms):
        for name, rows in arms.items():
            with scope(prefix=name):
                regression(f)(*rows)

    draws = values(svi(grouped, x, torch.stack([y, -y])), GRID)
    assert_matches(draws[:, 1], *gp_posterior(joint, -y), DRAWS)
    posterior = svi(scoped, {"a": (x[:9], y[:9]), "b": (x, -y)})
    draws = posterior.predict({"b": (GRID,)}, **QUIET)["b/mean"]
    assert_matches(draws, *gp_posterior(joint, -y), DRAWS)


def test_one_draw_on_two_sets_of_rows_is_one_function(data):
    (x, y), f = data, auto(matern())

    def model(x, y, other_x, other_y):
        function = f.sample_function()
        pyro.sample("y", dist.Normal(function(x), NOISE).to_event(1), obs=y)
        pyro.sample("other", dist.Normal(function(other_x), NOISE).to_event(1), obs=other_y)

    posterior = svi(model, x[:11], y[:11], x[11:], y[11:])
    mean, sd = gp_posterior(gram(matern(), torch.cat([x, GRID])), y)
    assert_matches(values(posterior, GRID, None, GRID, None), mean, sd, DRAWS)


def test_a_layer_of_a_given_width_can_stand_beside_it(data):
    (x, y), f = data, auto(matern())
    g = GPPriorBNN(cached_transfer(rbf(), (-6, 6)), 32, name="g")
    posterior = svi(regression(lambda x: f(x) + g(x)), x, y)
    mean, sd = gp_posterior(gram(matern() + rbf(), torch.cat([x, GRID])), y)
    assert_matches(posterior.predict(GRID, **QUIET)["mean"], mean, sd, DRAWS)


@pytest.mark.slow
def test_a_layer_in_the_noise_matches_elliptical_slice_sampling():
    x, f, g = torch.linspace(-3, 3, 60).double(), auto(rbf(1.5)), auto(rbf(3.0), name="g")
    y = x.sin() + (0.3 * x - 1).exp() * torch.randn(60)

    def model(x, y=None):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x), (level + g(x)).exp()), obs=y)

    # With the mean integrated out, the chains move only the log noise. Its level follows exactly.
    def log_likelihood(v):
        return dist.MultivariateNormal(0 * y, covariance + (2 * v).exp().diag_embed()).log_prob(y)

    covariance, prior = gram(rbf(1.5), x), 1 + gram(rbf(3.0), x) + 1e-8 * torch.eye(60)
    total = elliptical_slice(torch.linalg.cholesky(prior), log_likelihood, 150, 16, 80)
    shares = torch.linalg.solve(prior, torch.ones_like(x))
    level = (total @ shares + (1 - shares.sum()).sqrt() * torch.randn(len(total)))[:, None]
    chains = torch.cat([level, total - level], 1)
    posterior = svi(model, x, y)
    draws = torch.cat([posterior.samples["level"][:, None], values(posterior, x, name="g")], 1)
    assert_matches(draws, chains.mean(0), chains.std(0), 100)


def test_beta_tempers_the_likelihood(data):
    x, y = data
    posterior = svi(regression(auto(matern())), x, y, beta=2.25)
    mean, sd = gp_posterior(gram(matern(), torch.cat([x, GRID])), y, 1.5 * NOISE)
    assert_matches(values(posterior, GRID), mean, sd, DRAWS)


@pytest.mark.slow
def test_a_hierarchical_model_gets_a_stochastic_guide_on_anchors(data):
    (x, y), f = data, auto(matern())

    def model(x, y=None):
        level = pyro.sample("level", dist.Normal(pyro.sample("centre", dist.Normal(0.0, 0.6)), 0.8))
        regression(lambda x: level + f(x))(x, y)

    posterior = svi(model, x, y, num_steps=200, num_samples=300)
    assert "Laplace" in posterior.method and "anchors for 'f'" in posterior.method
    mean, sd = gp_posterior(gram(matern(), torch.cat([x, GRID])) + 1, y)
    assert_matches(posterior.predict(GRID, **QUIET)["mean"], mean, sd, 300)


@pytest.mark.slow
def test_a_layer_that_another_feeds_gets_frozen_units(data):
    (x, y), f, g = data, auto(rbf(2.0)), auto(rbf(), name="g")
    with pytest.warns(PosteriorWarning):
        posterior = svi(regression(lambda x: g(x + f(x))), x, y, num_steps=150, num_samples=50)
    assert "anchors for 'f'" in posterior.method and "frozen units for 'g'" in posterior.method
    assert rms(posterior.predict_moments(x, **QUIET)["mean"][0] - (1.5 * x).sin()) < NOISE


@pytest.mark.slow
@pytest.mark.parametrize(("guide", "form"), [(AutoNormal, marginal), (AutoRealNVP, regression)])
def test_a_users_guide_sees_the_basis(guide, form, data):
    x, y = data
    model = form(auto(matern()), None)
    posterior = svi(model, x, y, guide=guide(model), num_steps=300, num_samples=100)
    assert (
        posterior.method.startswith(f"SVI with {guide.__name__}") and "anchors" in posterior.method
    )
    draws = svi(model, x, y).samples["noise"].log()
    assert_matches(posterior.samples["noise"].log(), draws.mean(), draws.std(), 50)


def test_stock_pyro_sees_the_default_width_and_refuses_a_runners_draws(matern_prior, data):
    (x, y), draws = data, []
    for width in ("auto", 256):
        model = regression(GPPriorBNN(matern_prior, width, name="f"))
        with pyro.poutine.seed(rng_seed=0):
            draws.append(Predictive(model, num_samples=3)(x))
    assert draws[0].keys() == draws[1].keys()
    assert all(torch.equal(draws[0][name], draws[1][name]) for name in draws[0])
    for form in (regression, marginal):
        posterior = svi(model := form(auto(matern())), x, y, num_samples=3)
        with pytest.raises(ValueError, match=r"Use posterior\.predict"):
            Predictive(model, posterior.samples)(x)
        with pytest.raises(ValueError, match=r"Use posterior\.predict"):
            Predictive(model, guide=posterior.guide, num_samples=2)(x)


def test_a_saved_or_pickled_posterior_predicts_the_same_and_knows_its_layer(data, tmp_path):
    x, y = data
    model = marginal(auto(matern(), lengthscale=dist.LogNormal(0.0, 1.0)), None)
    (posterior := svi(model, x, y, num_samples=40)).save(path := tmp_path / "fit")
    loaded = Posterior.load(path, model)
    assert torch.equal(values(loaded, GRID), values(posterior, GRID))
    assert list(loaded.summary().index) == ["noise", "f.lengthscale", "f.value (30 values)"]
    assert pickle.loads(pickle.dumps(posterior._bases))["f"].description in posterior.method
    given = GPPriorBNN(
        cached_transfer(matern(), (-6, 6)), name="f", lengthscale=dist.LogNormal(0, 1)
    )
    with pytest.raises(ValueError, match="another prior, width"):
        Posterior.load(path, marginal(given, None))


def test_arviz_gets_the_exact_leave_one_out_density_of_a_marginal(data):
    x, y = data
    found = svi(marginal(auto(matern())), x, y, num_samples=4).to_arviz().log_likelihood["y"]
    precision = (gram(matern(), x) + NOISE**2 * torch.eye(30)).inverse()
    variance = 1 / precision.diagonal()
    exact = dist.Normal(variance * (precision @ y), variance.sqrt()).log_prob(0 * y)
    assert (torch.tensor(found.values[0, 0]) - exact).abs().max() < 0.05


def test_a_checkpoint_skips_the_search_and_refuses_other_data(data, tmp_path):
    (x, y), runs = data, []
    inner = regression(auto(matern(), lengthscale=dist.LogNormal(0.0, 1.0)), None)

    def fit(y):
        runs.append(0)

        def model(x, y=None):
            runs[-1] += 1
            inner(x, y)

        return svi(model, x, y, checkpoint=tmp_path / "state", num_samples=20)

    first, again = fit(y), fit(y)
    assert all(torch.equal(first.samples[name], again.samples[name]) for name in first.samples)
    assert runs[1] < runs[0] - 20 and torch.equal(first.losses, again.losses)
    with pytest.raises(ValueError, match="other data"):
        fit(y + 1)


def test_an_interrupt_in_the_search_returns_the_fit_so_far(data, monkeypatch):
    (x, y), climb = data, Search.climb
    model = regression(auto(matern(), lengthscale=dist.LogNormal(0.0, 1.0)), None)

    def interrupted(search, evidence, here, most_steps):
        climb(search, evidence, here, 3)
        raise KeyboardInterrupt

    monkeypatch.setattr(Search, "climb", interrupted)
    with pytest.warns(PosteriorWarning, match="Interrupted"):
        posterior = svi(model, x, y, num_samples=20)
    assert rms(values(posterior, x).mean(0) - y) < 2 * NOISE


def test_a_model_that_does_not_suit_its_rows_is_reported():
    x = points(200)
    with pytest.warns(PosteriorWarning, match="held-out rows of 'y'.*too narrow"):
        posterior = svi(regression(auto(rbf()), 0.05), x, noisy(x[:, 0].sin()), num_samples=20)
    with pytest.warns(PosteriorWarning, match="too narrow"):
        posterior.summary()


def test_a_width_is_a_number_or_auto(matern_prior):
    with pytest.raises(TypeError, match="integer or 'auto'"):
        GPPriorBNN(matern_prior, "wide")
    with pytest.raises(ValueError, match="Give a width, or drop freeze_hidden"):
        GPPriorBNN(matern_prior, "auto", freeze_hidden=False)


@settings(max_examples=12)
@given(
    st.integers(1, 5),
    st.sampled_from([None, 1, 3]),
    st.sampled_from([None, 2]),
    st.sampled_from([torch.float32, torch.float64]),
    st.booleans(),
)
@pytest.mark.filterwarnings("ignore::pyro_gpprior.GPPriorWarning")
def test_any_rows_outputs_and_groups_keep_their_shapes(rows, outputs, groups, dtype, is_repeated):
    f = auto(rbf(), output_dim=outputs)
    x = (torch.zeros(rows) if is_repeated else torch.linspace(-1, 1, rows)).to(dtype)
    shape = [size for size in (groups, rows, outputs) if size]

    def model(x, y=None):
        outer = pyro.plate("groups", groups, dim=-2) if groups else nullcontext()
        with outer, pyro.plate("data", len(x), dim=-1):
            pyro.sample("y", dist.Normal(f(x), 1.0).to_event(outputs is not None), obs=y)

    draws = svi(model, x, torch.ones(shape, dtype=dtype), num_samples=3).predict(x, **QUIET)["y"]
    assert draws.shape == (3, *shape) and draws.dtype == dtype and draws.isfinite().all()
