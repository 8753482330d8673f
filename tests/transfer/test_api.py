import copy
import random

import gpytorch
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import scipy.stats
import torch
from gpytorch import kernels

from pyro_gpprior import activations
from pyro_gpprior.transfer import losses
from pyro_gpprior.transfer.domain import read_domain
from tests.helpers import (
    error,
    gram,
    matern,
    points,
    rbf,
    scaled,
    slow,
    transfer,
    with_values,
)

GRID = torch.linspace(-3, 3, 100, dtype=torch.float64)[:, None]


def gp_draws(kernel, tails=None):
    def target(x, count):
        root = torch.linalg.cholesky(gram(kernel, x) + 1e-8 * torch.eye(len(x)))
        draws = torch.randn(count, len(x), dtype=x.dtype) @ root.T
        return draws if tails is None else draws * tails.sample((count, 1))

    return target


@pytest.mark.parametrize("dim", [1, 16])
@pytest.mark.parametrize(
    ("kernel", "limit"),
    [
        (rbf(), 1e-6),
        (matern(2.5), 0.005),
        (matern(1.5), 0.005),
        (matern(0.5), 0.02),
        (with_values(kernels.RQKernel(), lengthscale=1.0, alpha=0.3), 0.005),
    ],
)
def test_stationary_kernels_hold_far_from_the_domain(kernel, limit, dim):
    half = 3 / dim**0.5
    prior, x = transfer(kernel, (-half, half), input_dim=dim), points(100, dim, half)
    for shift in (0, 20, 80):
        assert error(prior.covariance(x + shift), gram(kernel, x + shift)) < limit
    assert prior.report.stationary and prior.report.shifted_error < limit


def test_uses_no_more_terms_than_it_needs(rbf_prior, matern_prior):
    assert rbf_prior.activation.num_terms == 1 and matern_prior.activation.num_terms == 4
    assert matern_prior.scales["hidden_bias"] < 3.5
    assert transfer(with_values(kernels.RQKernel(), alpha=1e7), (-3, 3)).activation.num_terms == 1


def test_a_tighter_fit_serves_lower_noise(matern_prior):
    tight = transfer(matern(), (-3, 3), relative_noise=0.003)
    assert tight.report.kl(0.003) < 0.01 < matern_prior.report.kl(0.003) / 10


@pytest.mark.parametrize("name", ["mlp", "rational", "pwl"])
@pytest.mark.slow
def test_trained_activations_fit_the_domain_and_say_that_they_fail_beyond(name):
    prior = transfer(matern(), (-3, 3), activation=name, num_steps=80)
    assert error(prior.covariance(GRID), gram(matern(), GRID)) < 0.05
    assert not prior.report.stationary and prior.report.shifted_error > 0.5
    with pytest.warns(UserWarning, match="not stationary"):
        prior.covariance(GRID, lengthscale=0.5)


@pytest.mark.filterwarnings("ignore:The fit is poor")
def test_learn_trains_only_what_it_names():
    start = activations.PiecewiseLinear()
    options = {"activation": start, "num_steps": 10, "num_restarts": 0}
    scales, shape = (
        transfer(matern(), (-3, 3), learn=p, **options) for p in ("scales", "activation")
    )
    assert torch.equal(scales.activation.bends, start.bends) and scales.scales["hidden_bias"] != 1
    assert not torch.allclose(shape.activation.bends, start.bends)
    assert dict(shape.scales) == {"hidden_weight": 1, "hidden_bias": 1, "output_weight": 1}


@pytest.mark.slow
def test_restarts_rescue_a_dead_start():
    dead = activations.MLP(hidden_dims=(6,))
    dead.weights[1].data *= 1e-3
    dead.biases[0].data -= 60
    with pytest.warns(UserWarning, match="fit is poor"):
        transfer(matern(), (-3, 3), activation=dead, num_steps=40, num_restarts=0)
    assert transfer(matern(), (-3, 3), activation=dead, num_steps=40).report.relative_error < 0.05


@pytest.mark.parametrize("options", [{}, slow({"activation": "pwl", "num_steps": 60})])
def test_raw_units_fit_as_well_as_standardised_ones(options):
    kernel, x = scaled(matern(2.5, 500.0), 1e6), 1.7e9 + 500 * GRID
    prior = transfer(kernel, x, **options)
    assert error(prior.covariance(x), 1e6 * gram(matern(), GRID)) < (0.04 if options else 0.005)


def test_monte_carlo_reaches_the_kernel_from_a_poor_start():
    options = {"activation": activations.Periodic(num_terms=2), "num_points": 24, "width": 16}
    with pytest.warns(UserWarning, match="fit is poor"):
        start = transfer(rbf(), (-3, 3), method="monte_carlo", num_steps=1, **options)
    prior = transfer(rbf(), (-3, 3), method="monte_carlo", num_steps=150, **options)
    assert error(prior.covariance(GRID), gram(rbf(), GRID)) < 0.05 < start.report.relative_error


def test_chunked_networks_give_the_same_fit(monkeypatch):
    options = {"method": "monte_carlo", "num_steps": 3, "num_points": 8, "num_functions": 16}
    with pytest.warns(UserWarning, match="fit is poor"):
        whole = transfer(rbf(), (-3, 3), **options)
        monkeypatch.setattr("pyro_gpprior.transfer.sampled._ELEMENTS_AT_ONCE", 2000)
        chunked = transfer(rbf(), (-3, 3), **options)
    assert error(chunked.covariance(GRID), whole.covariance(GRID)) < 1e-4


@pytest.mark.filterwarnings("ignore:The fit is poor")
@pytest.mark.slow
def test_critic_matches_the_bulk_of_a_heavy_tailed_target():
    # Matching the covariance gives the scale's RMS, 1.43. The 1-Wasserstein optimum is its median.
    target = gp_draws(rbf(), tails=dist.LogNormal(0.0, 0.6))
    options = {"activation": activations.Periodic(num_terms=1), "num_points": 8, "width": 32}
    gaussian, critic = (transfer(target, (-2, 2), method=m, **options) for m in ("auto", "critic"))
    sd = [prior.covariance(GRID).diagonal().mean().sqrt() for prior in (gaussian, critic)]
    assert sd[0] == pytest.approx(1.43, rel=0.1) and 0.8 < sd[1] < 1.2


def test_moment_penalty_follows_its_definition():
    a, b = torch.randn(5, 30).double().exp(), torch.randn(7, 30).double()
    moments = [np.var, scipy.stats.skew, scipy.stats.kurtosis]
    wanted = sum((m(a.numpy(), axis=1).mean() - m(b.numpy(), axis=1).mean()) ** 2 for m in moments)
    assert losses.moment_penalty(a, b).item() == pytest.approx(wanted)


def test_moment_penalty_changes_the_fit_but_keeps_it_close(rbf_prior):
    prior = transfer(rbf(), (-3, 3), moment_penalty=1.0, num_steps=30)
    assert 1e-5 < error(prior.covariance(GRID), rbf_prior.covariance(GRID)) < 0.05


@pytest.mark.slow
def test_a_pyro_model_is_a_target():
    def model(x):
        weights = pyro.sample("w", dist.Normal(torch.zeros(200), 0.1).to_event(1))
        frequencies = pyro.sample("o", dist.Normal(torch.zeros(1, 200), 2.0).to_event(2))
        angle = x @ frequencies
        pyro.deterministic("f", ((angle.cos() + angle.sin()) @ weights[..., None])[..., 0] / 2**0.5)

    def target(x, count):
        return pyro.infer.Predictive(model, num_samples=count, parallel=True)(x)["f"]

    prior = transfer(target, (-1, 1), num_functions=4096, num_points=32)
    assert (
        error(prior.covariance(GRID / 3), gram(rbf(0.5), GRID / 3))
        < 3 * prior.report.sampling_floor
    )
    assert prior.report.sampling_floor < 0.06 and prior.report.shifted_error is None


def test_draws_far_rougher_than_the_domain_are_resolved():
    prior, x = transfer(gp_draws(rbf(0.01)), (0, 60), activation="periodic"), 30 + GRID / 100
    assert error(prior.covariance(x), gram(rbf(0.01), x)) < 0.1


def test_a_slow_tail_holds_for_shorter_lengthscales_and_then_warns():
    kernel = with_values(kernels.RQKernel(), lengthscale=1.0, alpha=0.5)
    prior = transfer(kernel, (-3, 3))
    kernel.lengthscale = 0.2
    assert error(prior.covariance(GRID, lengthscale=0.2), gram(kernel, GRID)) < 0.01
    with pytest.warns(UserWarning, match="slow tail"):
        prior.covariance(GRID, lengthscale=0.05)


def test_a_target_with_a_mean_warns_and_transfers_the_rest():
    with pytest.warns(UserWarning, match="subtract the mean"):
        prior = transfer(lambda x, n: gp_draws(rbf())(x, n) + 5, (-3, 3), num_points=32)
    assert error(prior.covariance(GRID), gram(rbf(), GRID)) < 3 * prior.report.sampling_floor
    assert prior.report.sampling_floor < 0.06


@pytest.mark.parametrize(("measure_on", "from_rows"), [("rows", 100), ("mix", 70), ("bounds", 0)])
def test_measurement_sets(measure_on, from_rows):
    rows = points(400, 2)
    x, fresh = (part.sample(100) for part in read_domain(rows, None, 1, measure_on).split())
    assert torch.isin(x[:, 0], rows[:, 0]).sum() == from_rows
    assert not torch.isin(x[:, 0], fresh[:, 0]).any()
    assert ((x >= rows.amin(0)) & (x <= rows.amax(0))).all()


@pytest.mark.parametrize("other", [torch.zeros(4, 4), torch.eye(4), torch.ones(4, 4)])
@pytest.mark.parametrize("target", [torch.eye(4), torch.ones(4, 4)])
def test_wasserstein_gradient_is_finite_on_singular_and_repeated_spectra(target, other):
    other = other.double().requires_grad_()
    (gradient,) = torch.autograd.grad(losses.WassersteinLoss(target.double())(other), other)
    assert gradient.isfinite().all()


def test_wasserstein_between_commuting_covariances():
    a, b = torch.tensor([[1.0, 4.0, 1.0], [9.0, 4.0, 0.25]], dtype=torch.float64)
    wanted = (a.sqrt() - b.sqrt()).square().mean().item()
    assert losses.squared_wasserstein(a.diag(), b.diag()) == pytest.approx(wanted)
    assert losses.WassersteinLoss(a.diag())(b.diag()).item() == pytest.approx(wanted / 2, rel=1e-3)


@pytest.mark.filterwarnings("ignore:The fit is poor")
def test_leaves_the_kernel_and_random_state_alone_and_repeats():
    kernel = kernels.ScaleKernel(kernels.MaternKernel())
    before = copy.deepcopy(kernel.state_dict())
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    options = {"activation": "pwl", "num_steps": 3, "num_restarts": 1, "num_points": 16, "seed": 3}
    with torch.no_grad():
        first = transfer(kernel, (-3, 3), **options)
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[2]
    assert (np.random.get_state()[1] == states[1]).all()
    for name, value in kernel.named_parameters():
        assert value.requires_grad and value.dtype == torch.float32 and value == before[name]
    assert transfer(kernel, (-3, 3), **options).report == first.report
    kernel.outputscale = 100.0
    assert first.hyperparameters["outputscale"] == pytest.approx(0.693, abs=1e-3)


def test_a_repeated_transfer_fits_nothing_and_gives_the_same_prior(monkeypatch):
    def call(alpha=1.25, **options):
        kernel = kernels.RQKernel().double().initialize(alpha=alpha)
        return transfer(kernel, (-3, 3), num_steps=2, **options)

    first = call()
    monkeypatch.setattr("pyro_gpprior.transfer.fitting.fit_radial", lambda *_: 1 / 0)
    assert call().report == first.report and first.report.losses
    for other in ({"alpha": 1.2500001}, {"relative_noise": 0.02}):
        with pytest.raises(ZeroDivisionError):
            call(**other)


def test_priors_on_the_kernel_warn():
    kernel = kernels.RBFKernel(lengthscale_prior=gpytorch.priors.GammaPrior(2.0, 1.0))
    with pytest.warns(UserWarning, match="lengthscale_prior.*ignored"):
        transfer(kernel, (-1, 1))


@pytest.mark.parametrize("rows", [torch.zeros(1, 2), torch.tensor([[0, 5], [1, 5], [1, 5]])])
def test_degenerate_rows_are_a_domain(rows):
    x = points(20, 2)
    assert error(transfer(rbf(), rows).covariance(x), gram(rbf(), x)) < 1e-6


@pytest.mark.parametrize(
    ("target", "domain", "options", "message"),
    [
        (rbf(), (3, -3), {}, "low < high"),
        (rbf(), (0, 1, 2), {}, r"\(low, high\)"),
        (rbf(), ([0, 0], [1, 1, 1]), {}, "one number for each input"),
        (rbf(), (0, float("inf")), {}, "infinity"),
        (rbf(), torch.zeros(0, 2), {}, "empty"),
        (rbf(), "wide", {}, "numeric"),
        (rbf(), torch.zeros(4, 2), {"input_dim": 3}, r"expected \(rows, 3\)"),
        (rbf(ard_num_dims=2), torch.zeros(4, 3), {}, "ard_num_dims=2"),
        (rbf(active_dims=[4]), torch.zeros(4, 3), {}, "active_dims"),
        (kernels.RBFKernel, (0, 1), {}, r"RBFKernel\(\)"),
        (lambda x, n: torch.randn(len(x), n), (0, 1), {}, "one function a row"),
        (rbf(), (0, 1), {"activation": "sine"}, "'periodic'"),
        (rbf(), (0, 1), {"method": "exact"}, "'critic'"),
        (rbf(), (0, 1), {"learn": ["weights"]}, "'scales'"),
        (rbf(), (0, 1), {"num_steps": 0}, "at least 1"),
    ],
)
def test_bad_input_is_named(target, domain, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        transfer(target, domain, **options)
