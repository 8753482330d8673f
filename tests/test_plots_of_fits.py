"""plots.effect and plots.calibration."""

import datetime

import matplotlib
import numpy as np
import pandas as pd
import polars as pl
import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch import kernels as gk
from matplotlib import pyplot as plt
from scipy import stats

from pyro_gpprior import GPPriorBNN, plots
from tests.helpers import (
    NOISE,
    cached_transfer,
    gp_posterior,
    gram,
    marginal,
    points,
    rbf,
    regression,
    svi,
)
from tests.test_plots import band_edges, curves
from tests.transfer.test_categories import index, table

matplotlib.use("agg")
pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant|On held-out rows|SVI has not conv")

NAMES = ["$a_$", "kind"]
START = datetime.datetime(2020, 1, 1)


def fitted(kernel, model, *data, **options):
    f = GPPriorBNN(cached_transfer(kernel, (-3, 3)), "auto", name="f", **options)
    return svi(model(f), *data, num_samples=200)


@pytest.fixture(scope="module")
def mixed():
    with pyro.poutine.seed(rng_seed=0):
        kernel, x = index() * rbf(2.0, active_dims=[0]), table(30)
        y = x[:, 0].sin() * x[:, 1] / 2
        return kernel, x, y, fitted(kernel, marginal, pd.DataFrame(x.numpy(), columns=NAMES), y)


@pytest.mark.parametrize("column", [0, 1])
def test_an_effect_is_the_exact_gps_average_over_the_rows(mixed, column):
    kernel, x, y, posterior = mixed
    ax = plots.effect(posterior, "f", x[:10], column, prob=0.8)
    (line,) = ax.lines
    if column == 0:
        at, mean = line.get_xydata()[::15].T
        edges = band_edges(ax)[:, ::15]
    else:
        at, mean = [float(tick.get_text()) for tick in ax.get_xticklabels()], line.get_ydata()
        edges = np.array(ax.collections[0].get_segments())[..., 1].T
    for value, found, (low, high) in zip(at, mean, edges.T, strict=True):
        moved = x[:10].index_fill(1, torch.tensor(column), value)
        average = torch.block_diag(torch.eye(30), torch.full((1, 10), 0.1)).double()
        wanted, sd = gp_posterior(average @ gram(kernel, torch.cat([x, moved])) @ average.T, y)
        assert abs(found - wanted) < 4.5 * sd / 200**0.5
        # The width's relative error is about 0.067 on 200 draws.
        assert abs((high - low) / (2 * 1.2816 * sd) - 1) < 0.27


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_a_frames_columns_go_by_name_and_stay_text(mixed, frame):
    _, x, _, posterior = mixed
    swapped = frame({"kind": x[:10, 1].long().numpy(), NAMES[0]: x[:10, 0].numpy()})
    wanted = curves(plots.effect(posterior, "f", x[:10], 0, num_samples=3))
    given = plt.subplots()[1]
    for column in (NAMES[0], -1):
        given.clear()
        assert plots.effect(posterior, "f", swapped, column, num_samples=3, ax=given) is given
        np.testing.assert_allclose(curves(given), wanted)
    given.figure.canvas.draw()
    assert given.get_xlabel() == NAMES[0]
    for column in ("age", 2):
        with pytest.raises(ValueError, match=r"Pass one of \['kind'"):
            plots.effect(posterior, "f", swapped, column)


def test_each_output_of_a_line_gets_its_curve_from_few_of_many_rows():
    x, slopes = points(20, 2), torch.tensor([[1.0, -1.0], [2.0, 0.5]]).double()

    def model(f):
        return lambda x, y: pyro.sample("y", dist.Normal(f(x), 0.01).to_event(2), obs=y)

    posterior = fitted(gk.LinearKernel(active_dims=[0, 1]), model, x, x @ slopes, output_dim=2)
    many = points(1000, 2) + 1
    ax = plots.effect(posterior, "f", many, 0)
    grid = torch.tensor(ax.lines[0].get_xdata())
    wanted = torch.stack([grid, many[:, 1].mean().expand_as(grid)], 1) @ slopes
    np.testing.assert_allclose(curves(ax), wanted.T, atol=0.02)
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["output 0", "output 1"]


def test_a_group_is_passed_on():
    x, group = points(20), torch.arange(20) % 2

    def model(f):
        return lambda x, group, y: regression(lambda x: f(x, group=group), 0.01)(x, y)

    posterior = fitted(gk.LinearKernel(), model, x, group, x[:, 0] * (0.5 + group), num_groups=2)
    for given, slope in ((1, 1.5), (group.numpy(), 1)):
        at, mean = plots.effect(posterior, "f", x, 0, group=given).lines[0].get_xydata().T
        np.testing.assert_allclose(mean, slope * at, atol=0.02)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_dates_and_named_categories_go_through_the_model(library):
    days, shops = [START + datetime.timedelta(day) for day in range(20)], ["$b$", "a"] * 10
    rows = pd.DataFrame({"day": days, "shop": pd.Categorical(shops, ["a", "$b$"])})
    if library == "polars":
        rows = pl.DataFrame({"day": days, "shop": pl.Series(shops, dtype=pl.Enum(["a", "$b$"]))})

    def inputs(rows):
        day = (rows["day"].to_numpy() - np.datetime64(START)) / np.timedelta64(10, "D")
        return torch.tensor(np.c_[day, (rows["shop"] == "a").to_numpy()])

    def model(f):
        return lambda rows, y=None: regression(f, 0.01)(inputs(rows), y)

    posterior = fitted(gk.LinearKernel(active_dims=[0, 1]), model, rows, inputs(rows).sum(1))
    ax = plots.effect(posterior, "f", rows, "day")
    at, mean = ax.lines[0].get_xydata().T
    np.testing.assert_allclose(mean, (at - matplotlib.dates.date2num(START)) / 10 + 0.5, atol=0.02)
    assert ax.get_xticklabels()[0].get_text() == "Jan" and ax.get_xlabel() == "day"
    some = rows[:3]  # Centring weighs dates and categories by their rows.
    ax_of = {
        column: plots.effect(posterior, "f", some, column, centre=True) for column in rows.columns
    }
    np.testing.assert_allclose(curves(ax_of["day"])[0][[0, -1]], [-0.1, 0.1], atol=0.005)
    np.testing.assert_allclose(curves(ax_of["shop"]), [[2 / 3, -1 / 3]], atol=0.02)
    ax = plots.effect(posterior, "f", rows, "shop")
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["a", "$b$"]
    np.testing.assert_allclose(curves(ax), [[1.95, 0.95]], atol=0.02)


def effect_of(monkeypatch, posterior, formula, x, **options):
    """The curve, if the posterior's only draw were that formula."""
    draw = lambda x: torch.tensor(formula(*x.T))[None]  # noqa: E731
    monkeypatch.setattr(type(posterior), "function", lambda *_, **__: draw)
    return plots.effect(posterior, "f", x, 0, **options).lines[0].get_xydata().T


@pytest.mark.parametrize("rows", [30, 400, 50_000])
@pytest.mark.parametrize("slope", [0, 1])
def test_centring_takes_the_mean_at_the_rows_however_coarse_the_grid(
    mixed, monkeypatch, rows, slope
):
    x = np.c_[(1.5 * torch.randn(rows)).exp(), np.arange(rows) % 2]

    def formula(a, b):
        return np.cos(1.5 * a) * (1 + slope * b) + 10 * b

    at, curve = effect_of(monkeypatch, mixed[-1], formula, x, centre=True, num_points=5)
    shape = np.cos(1.5 * at) - np.cos(1.5 * x[:, 0]).mean()
    # The rows that are moved may hold a share of ones that is not quite a half.
    gain = np.ptp(curve) / np.ptp(shape)
    assert abs(gain - 1 - slope / 2) < 0.1 * slope + 1e-9
    # Four standard errors, were the 4,096 values or pairs taken at random.
    np.testing.assert_allclose(curve, gain * shape, atol=0.045 if slope or rows > 400 else 1e-9)


@pytest.mark.parametrize("days", [8, 330, 1317, 7 * 3008 + 1])
def test_the_grid_follows_a_cycle_with_which_it_would_keep_in_step(mixed, monkeypatch, days):
    x = np.c_[np.arange(days), torch.randn(days)]
    at, curve = effect_of(monkeypatch, mixed[-1], lambda t, _: np.cos(2 * np.pi * t / 7), x)
    assert np.ptp(curve) > 1.98 and len(at) <= max(48, 8 * days)
    if days < 2000:
        wanted = np.cos(2 * np.pi * x[:, 0] / 7)
        np.testing.assert_allclose(np.interp(x[:, 0], at, curve), wanted, atol=0.03)


def known(likelihood, x, y, mask=True):
    """The posterior of a model whose one parameter does nothing."""

    def model(x, y=None):
        x = x + 0 * pyro.param("idle", torch.zeros(()))
        with pyro.plate("data", len(x)), pyro.poutine.mask(mask=mask):
            pyro.sample("y", likelihood(x), obs=y)

    return svi(model, x, y, num_steps=1, num_samples=100)


LIKELIHOODS = {
    "numbers": lambda x: dist.Normal(x[:, 0], x[:, 1].exp()),
    "counts": lambda x: dist.Poisson((x[:, 0] / 2 - 1).exp()),
    "labels": lambda x: dist.Bernoulli(logits=x[:, 0]),
    "classes": lambda x: dist.Categorical(logits=x),
    "marks": lambda x: dist.OneHotCategorical(logits=x),
}
# Four binomial standard errors on 2,000 rows.
ERROR = 4 * 0.5 / 2000**0.5


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_a_right_model_lies_on_the_diagonal_and_a_bold_one_below(name):
    x, likelihood = points(2000, 3), LIKELIHOODS[name]
    y = likelihood(x).sample()
    posterior = known(likelihood, x[:5], y[:5])
    nominal, observed = plots.calibration(posterior, x, y).lines[0].get_xydata().T
    np.testing.assert_allclose(observed, nominal, atol=ERROR)
    nominal, observed = plots.calibration(posterior, x.flip(0), y).lines[0].get_xydata().T
    assert (nominal - observed).max() > 2 * ERROR


def test_each_named_target_has_the_coverage_of_its_own_noise():
    x, sds = torch.zeros(2000, 2), [2.0, 0.5]
    y = pd.DataFrame(torch.randn(2000, 2).numpy() * sds, columns=["_$wide", "narrow"])
    posterior = known(lambda x: dist.Normal(x, 1.0).to_event(1), x[:5], y[:5])
    ax = plots.calibration(posterior, x, y)
    ax.figure.canvas.draw()
    assert [text.get_text() for text in ax.get_legend().get_texts()][:2] == list(y.columns)
    for line, sd in zip(ax.lines, sds, strict=False):
        nominal, observed = line.get_xydata().T
        wanted = 2 * stats.norm.cdf(stats.norm.ppf((1 + nominal) / 2) / sd) - 1
        # 100 draws cannot place the far tails.
        np.testing.assert_allclose(observed[:-3], wanted[:-3], atol=ERROR)
    with pytest.raises(ValueError, match="needs the targets"):
        plots.calibration(posterior, x)


@pytest.mark.parametrize("is_own", [False, True])
def test_masked_rows_do_not_count(is_own):
    x, is_seen = torch.zeros(50), torch.arange(50) < 20
    y = torch.randn(50).where(is_seen, 99.0)
    masks = (is_seen, True) if is_own else (True, is_seen)
    posterior = known(lambda x: dist.Normal(x, 1.0).mask(masks[0]), x, y, masks[1])
    ax = plots.calibration(posterior, x, y)
    assert "on 20 values" in ax.get_legend().get_texts()[-1].get_text()
    assert ax.lines[0].get_ydata()[-3] > 0.7


def test_a_marginal_is_calibrated_on_new_rows(mixed):
    _, x, y, posterior = mixed
    new = x.repeat(20, 1)
    mean, sd = posterior.predict_moments(new)["y"]
    assert sd.min() > 0.9 * NOISE and len(y) == len(x)
    ax = plots.calibration(posterior, new, torch.normal(mean, sd))
    np.testing.assert_allclose(*ax.lines[0].get_xydata().T, atol=4 * 0.5 / 600**0.5)
