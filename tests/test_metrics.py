import itertools
import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from scipy.stats import wasserstein_distance

from pyro_gpprior import metrics
from pyro_gpprior.metrics import compare, curve_distance, mmd, rmse, wasserstein

RBF_SCALES = 10.0 ** np.arange(-2, 3)
KERNELS = {
    "linear": lambda x, y: x @ y,
    "polynomial": lambda x, y: (x @ y + 2) ** 2,
    "rbf": lambda x, y: np.exp(-0.5 * (math.dist(x, y) / RBF_SCALES) ** 2).sum(),
}
MEASURES = [
    partial(wasserstein, order=1),
    partial(mmd, kernel="rbf"),
    partial(curve_distance, statistic="mean", norm="l1"),
    compare,
]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def draws(rng):
    return rng.normal(size=(12, 3)), rng.normal(0.5, 2.0, size=(8, 3))


def assert_mean_within_monte_carlo_error(estimates, expected):
    standard_error = np.std(estimates, ddof=1) / math.sqrt(len(estimates))
    assert 4 * standard_error < expected / 2  # So that zero would fail.
    assert np.mean(estimates) == pytest.approx(expected, abs=4 * standard_error)


@pytest.mark.parametrize("order", [1, 2])
def test_wasserstein_is_the_best_assignment(draws, order):
    a, b = draws
    # Repeating draws up to a common count turns transport into assignment.
    cost = cdist(a.repeat(2, axis=0), b.repeat(3, axis=0)) ** order
    expected = cost[linear_sum_assignment(cost)].mean() ** (1 / order)
    assert wasserstein(a, b, order=order) == pytest.approx(expected, rel=1e-10)


def test_wasserstein_at_one_point_matches_scipy(rng):
    a, b = rng.normal(size=101), rng.exponential(size=67)
    assert wasserstein(a[:, None], b[:, None], order=1) == pytest.approx(wasserstein_distance(a, b))


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize(("unit", "offset"), [(1e-12, 0.0), (1e12, 0.0), (1.0, 1e8)])
def test_wasserstein_follows_the_units(draws, order, unit, offset):
    moved = wasserstein(*(unit * x + offset for x in draws), order=order)
    assert moved / unit == pytest.approx(wasserstein(*draws, order=order))


def test_wasserstein_to_the_same_draws_is_zero(rng):
    a = rng.normal(size=(30, 100))
    assert wasserstein(a, a[::-1], order=1) == pytest.approx(0, abs=1e-12)
    assert wasserstein(np.ones((3, 2)), np.ones((4, 2)), order=2) == 0


@pytest.mark.filterwarnings("ignore:numItermax")
def test_wasserstein_raises_at_the_iteration_limit(draws, monkeypatch):
    monkeypatch.setattr(metrics, "_MAX_TRANSPORT_ITERATIONS", 2)
    with pytest.raises(RuntimeError, match="before the optimum"):
        wasserstein(*draws, order=1)


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("unit", [0.01, 1.0])
def test_mmd_matches_a_loop_over_pairs(draws, kernel, unit):
    a, b = (unit * x for x in draws)

    def mean(pairs):
        return np.mean([KERNELS[kernel](x, y) for x, y in pairs])

    def within(x):
        return mean(itertools.product(x, x) if kernel == "rbf" else itertools.combinations(x, 2))

    expected = within(a) + within(b) - 2 * mean(itertools.product(a, b))
    assert mmd(a, b, kernel=kernel) == pytest.approx(expected)


@pytest.mark.parametrize("kernel", ["linear", "polynomial"])
def test_mmd_is_unbiased(rng, kernel):
    shift = np.array([0.3, -0.4])
    # The polynomial kernel adds the squared gap between the second moments.
    linear = shift @ shift
    expected = linear if kernel == "linear" else 4 * linear + linear**2
    estimates = [
        mmd(rng.normal(size=(10, 2)), shift + rng.normal(size=(15, 2)), kernel=kernel)
        for _ in range(1000)
    ]
    assert_mean_within_monte_carlo_error(estimates, expected)


def test_rbf_mmd_floor_matches_its_closed_form(rng):
    n, m, points = 20, 30, 4
    mean_kernel = (1 + 2 / RBF_SCALES**2) ** (-points / 2)
    estimates = [
        mmd(rng.normal(size=(n, points)), rng.normal(size=(m, points)), kernel="rbf")
        for _ in range(300)
    ]
    assert_mean_within_monte_carlo_error(estimates, (1 / n + 1 / m) * (1 - mean_kernel).sum())


@pytest.mark.parametrize(
    ("statistic", "l1", "mse"), [("mean", (4 + 2) / 2, (16 + 4) / 2), ("median", 1.5, 2.5)]
)
def test_curve_distance_on_a_worked_example(statistic, l1, mse):
    a = [[0, 0], [2, -1], [13, -2]]  # means (5, -1), medians (2, -1)
    b = [[0, 0], [2, 2]]  # both (1, 1)
    for norm, expected in {"l1": l1, "mse": mse, "l2": math.sqrt(mse)}.items():
        assert curve_distance(a, b, statistic=statistic, norm=norm) == pytest.approx(expected)


def test_compare_names_each_measure_and_is_symmetric(draws):
    expected = {f"wasserstein_{order}": wasserstein(*draws, order=order) for order in (1, 2)}
    expected |= {f"mmd_{kernel}": mmd(*draws, kernel=kernel) for kernel in KERNELS}
    for statistic, norm in itertools.product(["mean", "median"], ["mse", "l2", "l1"]):
        expected[f"{statistic}_{norm}"] = curve_distance(*draws, statistic=statistic, norm=norm)
    assert list(compare(*draws).items()) == list(expected.items())
    assert compare(*draws[::-1]) == pytest.approx(expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_tensors_are_scored_in_float64_and_left_alone(draws, dtype):
    a = torch.tensor(draws[0], dtype=dtype, requires_grad=True)
    original = a.detach().double().numpy().copy()
    scores = compare(a, draws[1])
    assert scores == pytest.approx(compare(original, draws[1]), rel=1e-12)
    assert all(type(score) is float for score in scores.values())
    np.testing.assert_array_equal(a.detach().double(), original)


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.full((4, 3), np.nan), "NaN or infinity"),
        (torch.full((4, 3), torch.inf), "NaN or infinity"),
        (np.zeros(3), r"not \(draws, points\)"),
        (np.zeros((4, 3, 1)), r"not \(draws, points\)"),
        (np.zeros((4, 2)), "same inputs"),
        (np.zeros((0, 3)), "empty"),
        ([[1.0, 2.0, 3.0], [1.0]], "equally long"),
        (torch.ones(4, 3, dtype=torch.complex64), "must be real"),
        (None, "must be numeric"),
    ],
)
def test_bad_draws_are_refused(draws, measure, bad, message):
    for pair in [(bad, draws[1]), (draws[0], bad)]:
        with pytest.raises((TypeError, ValueError), match=message):
            measure(*pair)


@pytest.mark.parametrize(
    "measure",
    [
        partial(wasserstein, order=3),
        partial(mmd, kernel="poly"),
        partial(curve_distance, statistic="mode", norm="l1"),
        partial(curve_distance, statistic="mean", norm="max"),
    ],
)
def test_unknown_options_list_the_choices(draws, measure):
    with pytest.raises(ValueError, match=r"must be (one of|1 or 2)"):
        measure(*draws)


def test_unbiased_mmd_needs_two_draws(draws):
    with pytest.raises(ValueError, match="at least 2 draws"):
        mmd(draws[0][:1], draws[1], kernel="linear")


def test_rmse_matches_torch(rng):
    prediction, target = torch.tensor(rng.normal(size=(2, 7, 3)))
    expected = torch.nn.functional.mse_loss(prediction, target).sqrt().item()
    assert rmse(prediction, target.numpy()) == pytest.approx(expected)


@pytest.mark.parametrize("shape", [(5, 1), (1, 5), (3, 5), (1,), ()])
def test_rmse_refuses_to_broadcast(shape):
    with pytest.raises(ValueError, match="Make them equal"):
        rmse(torch.zeros(shape), torch.zeros(5))


def test_rmse_refuses_nan():
    with pytest.raises(ValueError, match="target holds NaN"):
        rmse([0.0, 1.0], [0.0, math.nan])
