"""Width "auto" on few rows under Gaussian noise: the exact GP's answer."""

from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch import kernels
from pyro.nn import PyroParam

from pyro_gpprior import GPPriorBNN, PriorWarning
from tests.helpers import (
    NOISE,
    assert_finds_the_noise,
    assert_matches,
    gp_draw,
    gp_posterior,
    gram,
    marginal,
    matern,
    nuts,
    points,
    rbf,
    regression,
    scaled,
    slow,
    transfer,
    with_values,
)
from tests.infer.auto_helpers import DRAWS, GRID, QUIET, auto, noisy, svi, values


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


@pytest.mark.parametrize("units", [[1e-3], [1e-3, 100.0], [30.0] * 3, [0.03] * 3], ids=str)
def test_the_function_is_found_in_units_far_from_its_priors(units):
    x = points(100, len(units))
    truth = (2 * x[:, 0]).sin()
    y, kernel = noisy(truth), kernels.MaternKernel(ard_num_dims=len(units))
    f = auto(kernel, len(units), lengthscale=dist.LogNormal(0.0, 1.0))
    posterior = svi(regression(f, None), x * torch.tensor(units), y)
    assert_finds_the_noise(posterior.samples["noise"], y - truth)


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
    posterior = svi(regression(lambda x: f(x) * g(x), None), x, y, num_samples=40)
    assert_finds_the_noise(posterior.samples["noise"], added)


@pytest.mark.slow
def test_a_period_is_found_among_the_many_peaks_of_its_evidence():
    x, f = points(100, half=10), auto(periodic(), period_length=dist.LogNormal(0.0, 0.5))
    y = noisy((2 * torch.pi * x[:, 0] / 1.7).sin())
    draws = svi(regression(f, None), x, y, num_samples=100).samples["f.period_length"]
    assert abs(draws.mean() - 1.7) < 4 * draws.std() < 0.02


@pytest.mark.parametrize("runner", [svi, nuts])
def test_a_plates_subsample_size_hides_no_rows(runner):
    f, x = auto(rbf()), torch.linspace(-3, 3, 60).double()
    y = noisy(x.sin())

    def model(x, y=None):
        with pyro.plate("data", len(x), subsample_size=10) as rows:
            pyro.sample("y", dist.Normal(f(x[rows]), NOISE), obs=None if y is None else y[rows])

    posterior = runner(model, x, y, num_samples=DRAWS)
    wanted = gp_posterior(gram(rbf(), torch.cat([x, GRID])[:, None]), y)
    assert_matches(values(posterior, GRID), *wanted, DRAWS)
    # Stock Pyro subsamples as before.
    assert pyro.poutine.trace(model).get_trace(x, y).nodes["y"]["value"].shape == (10,)


@pytest.mark.parametrize("batch_size", [None, 64])
@pytest.mark.parametrize("noise", [0.1, 1e-4])
def test_the_predictive_density_is_the_exact_gps_however_small_the_noise(noise, batch_size):
    x, kernel = torch.cat([points(10), 1.5 * points(200)]), matern(1.5, 0.5)
    covariance = gram(kernel, x)
    y = torch.linalg.cholesky(covariance + noise**2 * torch.eye(210)) @ torch.randn(210).double()
    posterior = svi(regression(auto(kernel), noise), x[:10], y[:10])
    mean, sd = gp_posterior(covariance, y[:10], noise)
    wanted = dist.Normal(mean, (sd**2 + noise**2).sqrt()).log_prob(y[10:])
    errors = posterior.log_predictive(x[10:], y[10:], batch_size=batch_size) - wanted
    # The draws that count for a target, under a kernel of a twentieth of an sd.
    effective = DRAWS * 2 * torch.pi**0.5 * sd / 20 * wanted.exp()
    assert errors.median().abs() < 0.1 and (errors * effective.sqrt()).abs().quantile(0.8) < 2
