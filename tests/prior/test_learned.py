import copy
import dataclasses
import pickle

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from gpytorch import kernels
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import assert_covariance, error, gram, matern, points, rbf, scaled, transfer


@pytest.mark.parametrize("width", [1, 64])
@pytest.mark.parametrize("shift", [0, 80])
def test_closed_form_matches_real_networks_at_any_width(matern_prior, width, shift):
    x = points(6) + shift
    assert_covariance(
        matern_prior.function_dist(x, width).sample((40_000,)), matern_prior.covariance(x)
    )


def test_covariance_is_the_networks_own_even_when_the_fit_is_poor():
    with pytest.warns(UserWarning, match="fit is poor"):
        prior = transfer(matern(), (-3, 3), activation="relu", learn=())
    x = points(6, half=0.5)
    assert error(prior.covariance(x), gram(matern(), x)) > 0.1
    assert_covariance(prior.function_dist(x, 8).sample((60_000,)), prior.covariance(x))


def test_evaluate_is_the_documented_formula(matern_prior):
    x, weights = points(5), matern_prior.weight_dist(4).sample().double()
    (w, b, v), s = weights.view(3, 4), matern_prior.scales
    u = s["hidden_weight"] * x * w + s["hidden_bias"] * b
    expected = s["output_weight"] / 2 * matern_prior.activation.double()(u) @ v
    assert torch.allclose(matern_prior.evaluate(x, weights), expected, atol=1e-5)


def test_hyperparameters_rescale_exactly(ard_prior):
    x, lengthscale = points(30, 3), torch.tensor([3.0, 0.7, 1.1])
    wanted = gram(scaled(rbf(lengthscale, ard_num_dims=3), 4.0), x)
    assert error(ard_prior.covariance(x, lengthscale=lengthscale, outputscale=4.0), wanted) < 1e-6
    assert error(ard_prior.covariance(x[:7], x, lengthscale=2.0), gram(rbf(2.0), x)[:7]) < 1e-6


def test_as_kernel_is_a_working_gpytorch_kernel(matern_prior):
    x, kernel = points(12), matern_prior.as_kernel()
    wanted = matern_prior.covariance(x)
    assert torch.allclose(kernel(x).to_dense(), wanted)
    assert torch.allclose(kernel(x, diag=True), wanted.diagonal())
    assert torch.allclose(kernel(x.view(3, 4, 1)).to_dense()[1], wanted[4:8, 4:8])
    assert torch.allclose(scaled(kernel, 2.0)(x).to_dense(), 2 * wanted)
    assert error(transfer(kernel, (-3, 3)).covariance(x), wanted) < 0.005


def test_function_dist_samples_in_plates_but_has_no_density(rbf_prior):
    functions = rbf_prior.function_dist(points(5), 8)
    with pyro.plate("groups", 3):
        values = pyro.sample("f", functions)
    assert values.shape == (3, 5) and not torch.equal(values[0], values[1])
    with pytest.raises(NotImplementedError, match="weight_dist"):
        functions.log_prob(values)


def test_is_immutable(matern_prior):
    x = points(4)
    before = matern_prior.covariance(x)
    matern_prior.hyperparameters["lengthscale"].mul_(2)
    matern_prior.scales["output_weight"].mul_(2)
    matern_prior.activation.amplitude.mul_(2)
    with pytest.raises(TypeError):
        matern_prior.scales["output_weight"] = 1.0
    with pytest.raises(dataclasses.FrozenInstanceError):
        matern_prior.report = None
    for prior in (
        matern_prior,
        copy.deepcopy(matern_prior),
        pickle.loads(pickle.dumps(matern_prior)),
    ):
        assert torch.equal(prior.covariance(x), before)


def test_report_states_the_scores_of_an_independent_computation():
    with pytest.warns(UserWarning, match="fit is poor"):
        prior = transfer(matern(0.5), (-3, 3), activation="rbf")
    x, report = torch.linspace(-3, 3, 256, dtype=torch.float64), prior.report
    wanted, got = gram(matern(0.5), x), prior.covariance(x)
    assert report.relative_error == pytest.approx(error(got, wanted), rel=0.02)
    noisy = (
        torch.distributions.MultivariateNormal(0 * x, c + 0.09 * torch.eye(256))
        for c in (wanted, got)
    )
    assert report.kl(0.3) == pytest.approx(
        torch.distributions.kl_divergence(*noisy).item() / 256, rel=0.05
    )
    overlap = torch.linalg.eigvals(wanted @ got).real.clamp_min(0).sqrt().sum()
    distance = (wanted.trace() + got.trace() - 2 * overlap) / 256
    assert report.squared_wasserstein == pytest.approx(distance.item(), rel=0.05)
    assert report.losses[-1] < report.losses[0]
    assert "lengthscale=1" in str(report) and "nu=0.5" in str(report)


def test_split_width_favours_the_rough_block():
    prior = transfer(scaled(rbf(5.0), 100.0) + scaled(rbf(0.1), 0.1), (-3, 3))
    smooth, rough = prior.split_width(101, points(200), 0.05)
    assert smooth + rough == 101 and rough > 2 * smooth >= 4


@given(
    rows=st.integers(1, 5), width=st.integers(2, 9), batch=st.lists(st.integers(1, 3), max_size=2)
)
def test_shapes(composite, rows, width, batch):
    x, weights = points(rows, 2), composite.weight_dist(width).sample(tuple(batch))
    values = composite.evaluate(x, weights)
    assert values.shape == (*batch, rows)
    first = (0,) * len(batch)
    assert torch.allclose(values[first], composite.evaluate(x, weights[first], width=width))


@pytest.fixture(scope="module")
def composite():
    kernel = rbf() * kernels.LinearKernel() + kernels.RQKernel(active_dims=[1])
    return transfer(kernel, ([0, 0], [1, 1]), num_steps=5)


@given(
    convert=st.sampled_from(
        [
            np.array,
            pd.DataFrame,
            lambda a: a.tolist(),
            lambda a: torch.tensor(a.T.copy()).T,
            np.float32,
        ]
    )
)
def test_inputs_as_users_hold_them(ard_prior, convert):
    x = np.array([[0, 1, 2], [2, 1, 0], [0, 1, 2]])
    wanted = ard_prior.covariance(torch.tensor(x).double())
    assert torch.allclose(ard_prior.covariance(convert(x)).double(), wanted, atol=1e-6)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (torch.zeros(4, 2), {}, r"expected \(rows, 3\)"),
        (torch.zeros(3), {}, r"expected \(rows, 3\)"),
        (torch.zeros(0, 3), {}, "empty"),
        (torch.full((2, 3), torch.nan), {}, "NaN"),
        (torch.zeros(2, 3), {"nu": 1.0}, "has lengthscale, outputscale"),
        (torch.zeros(2, 3), {"lengthscale": -1.0}, "positive"),
        (torch.zeros(2, 3), {"lengthscale": torch.ones(2)}, r"shape \(3,\)"),
    ],
)
def test_bad_input_is_named(ard_prior, x, options, message):
    with pytest.raises(ValueError, match=message):
        ard_prior.covariance(x, **options)


def test_weights_of_no_width_are_refused(ard_prior):
    with pytest.raises(ValueError, match="weight_dist"):
        ard_prior.evaluate(points(2, 3), torch.zeros(11))
