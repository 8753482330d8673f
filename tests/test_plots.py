import subprocess
import sys
import xml.etree.ElementTree as ET
from dataclasses import replace

import matplotlib
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch import kernels
from matplotlib import pyplot as plt
from scipy import stats

from pyro_gpprior import GPPriorBNN, plots
from tests.helpers import assert_covariance, marginal, matern, nuts, rbf, scaled, svi, transfer

matplotlib.use("agg")

X = np.linspace(-2, 2, 9)
GRID = torch.cartesian_prod(torch.linspace(0, 1, 21), torch.linspace(0, 1, 21))


def gaussian(a, b, lengthscale=1.0):
    return np.exp(-0.5 * (np.subtract.outer(a, b) / lengthscale) ** 2)


def curves(ax):
    return np.array([line.get_ydata() for line in ax.lines], dtype=float)


def band_edges(ax):
    vertices = pd.DataFrame(ax.collections[0].get_paths()[0].vertices).groupby(0)[1]
    return np.array([vertices.min(), vertices.max()])


def normal_mean(y):
    pyro.sample("y", dist.Normal(pyro.sample("loc", dist.Normal(0.0, 1.0)), 1.0), obs=y)


@pytest.mark.slow
def test_importing_the_package_leaves_the_heavy_ones_alone():
    heavy = {"matplotlib", "pandas", "arviz", "sympy", "scipy.linalg", "scipy.special"}
    code = f"import sys, pyro_gpprior; sys.exit(any({heavy} & {{*sys.modules}}))"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_each_panel_of_draws_has_its_own_covariance(rbf_prior):
    network, gp = plots.prior_draws(
        rbf_prior, scaled(rbf(0.5), 4.0), X[::-1], width=64, num_samples=600
    )
    assert_covariance(torch.tensor(curves(network)), torch.tensor(gaussian(X, X)))
    assert_covariance(torch.tensor(curves(gp)), torch.tensor(4 * gaussian(X, X, 0.5)))
    np.testing.assert_allclose(band_edges(network)[1], 2, rtol=1e-3)
    np.testing.assert_allclose(band_edges(gp)[1], 4)
    np.testing.assert_array_equal(gp.lines[0].get_xdata(), X)


def test_draws_follow_the_seed_and_change_nothing(rbf_prior):
    kernel, state = kernels.RBFKernel(), torch.get_rng_state()
    a, b, c = (curves(plots.prior_draws(rbf_prior, kernel, X, seed=s)[0]) for s in (1, 1, 2))
    assert (a == b).all() and (a != c).all()
    assert torch.equal(state, torch.get_rng_state()) and kernel.lengthscale.dtype == torch.float32


def test_covariance_curves_tell_the_network_from_the_kernel(rbf_prior):
    ax = plots.covariance(rbf_prior, rbf(0.5), pd.Series(X[::-1]))
    np.testing.assert_allclose(curves(ax)[:3], gaussian([-1, 0, 1], X), atol=1e-3)
    np.testing.assert_allclose(curves(ax)[3:], gaussian([-1, 0, 1], X, 0.5), atol=1e-6)
    assert [ax.lines[i].get_label() for i in (0, 3)] == ["network", "kernel"]
    assert ax.get_title().endswith("-1, 0, 1")
    for x, anchors in ((X - 1e-8, "-1, 0, 1"), (X / 4 + 2000, "1999.75, 2000, 2000.25")):
        assert plots.covariance(rbf_prior, rbf(), x).get_title().endswith(f"= {anchors}")


def test_covariance_of_a_frozen_layer_is_that_of_its_draws(rbf_prior):
    f = GPPriorBNN(rbf_prior, 2, freeze_hidden=True)
    with pyro.plate("draws", 20_000, dim=-2):
        sampled = np.cov(f(torch.tensor(X)).T)[[2, 4, 6]]
    assert abs(sampled - gaussian([-1, 0, 1], X)).max() > 0.2
    np.testing.assert_allclose(curves(plots.covariance(f, rbf(), X))[:3], sampled, atol=0.06)


def test_covariance_of_several_inputs_is_a_scatter(ard_prior):
    x = torch.randn(6, 3).double().numpy()
    squares = (x[:, None] - x)[np.triu_indices(6)] ** 2
    points = plots.covariance(ard_prior, rbf(), pd.DataFrame(x)).lines[0]
    np.testing.assert_allclose(points.get_xdata(), np.exp(-squares.sum(1) / 2), atol=1e-6)
    np.testing.assert_allclose(points.get_ydata(), np.exp(-squares @ [2, 0.5, 0.125]), atol=1e-3)
    many = plots.covariance(ard_prior, rbf(), torch.randn(50_000, 3)).lines[0]
    assert len(many.get_xdata()) == 100 * 101 // 2


@pytest.mark.filterwarnings("ignore:The fit is poor")
def test_activation_draws_the_function():
    prior = transfer(rbf(), (-3, 3), activation="tanh", num_steps=1, num_points=8)
    u, values = plots.activation(prior).lines[0].get_data()
    np.testing.assert_allclose(np.ravel(values), np.tanh(np.asarray(u)), atol=1e-6)
    np.testing.assert_allclose(curves(plots.activation(prior, u=X))[0], np.tanh(X), atol=1e-6)


def test_activation_draws_each_part():
    ax = plots.activation(transfer(rbf() + kernels.LinearKernel(), (-3, 3)), u=X)
    assert len(ax.lines) == len(ax.get_legend().texts) == 2
    np.testing.assert_allclose(curves(ax)[1], X)


def test_losses(matern_prior):
    ax = plots.losses(matern_prior)
    assert tuple(curves(ax)[0]) == matern_prior.report.losses and ax.get_yscale() == "log"
    posterior = svi(normal_mean, torch.tensor(3.0), num_steps=40, num_samples=2, anneal_steps=1)
    ax = plots.losses(posterior)
    np.testing.assert_array_equal(curves(ax)[0], posterior.losses)
    low, high = ax.get_ylim()
    assert ((low < posterior.losses) & (posterior.losses <= high)).sum() == 38


def test_losses_of_a_search(matern_prior, data):
    posterior = svi(marginal(GPPriorBNN(matern_prior), noise=None), *data, num_samples=2)
    assert len(posterior.losses) > 1
    np.testing.assert_array_equal(curves(plots.losses(posterior))[0], posterior.losses)


def test_losses_after_nuts_points_to_the_summary():
    posterior = nuts(normal_mean, torch.tensor(3.0), num_samples=2, warmup_steps=0, num_chains=1)
    with pytest.raises(ValueError, match="summary"):
        plots.losses(posterior)


def test_bands_are_the_quantiles_of_skewed_draws_in_the_order_of_x():
    x = np.array([3.0, 1.0, 2.0])
    draws = stats.expon.ppf((np.arange(4000) + 0.5) / 4000)[:, None] * x
    ax = plots.posterior_bands(x, draws, prob=0.8, data=([1, 2], [5, 6]))
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[1, 1], [2, 2], [3, 3]], rtol=1e-3)
    np.testing.assert_allclose(band_edges(ax), -np.outer(np.log([0.9, 0.1]), [1, 2, 3]), rtol=2e-3)
    assert ax.lines[1].get_xydata().tolist() == [[1, 5], [2, 6]]
    assert "80%" in ax.lines[0].get_label()


def test_moments_and_the_reference_give_gaussian_bands():
    mean = torch.tensor(X**3, requires_grad=True)
    ax = plots.posterior_bands(-X, (mean, 1 + X**2), reference=(X, pd.Series(np.ones(9))))
    np.testing.assert_allclose(band_edges(ax), stats.norm.interval(0.95, -(X**3), 1 + X**2))
    np.testing.assert_allclose(curves(ax)[1:], [-X, *stats.norm.interval(0.95, -X)])


def test_bands_take_dates_and_the_names_of_columns():
    days = pd.Series(pd.date_range("2020-01-01", periods=9), name="day")
    ax = plots.posterior_bands(days, (X, X**2), data=(days[:2], pd.Series([1, 2], name="$_$")))
    ax.figure.canvas.draw()
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("day", "$_$")
    assert matplotlib.dates.num2date(ax.lines[1].get_xdata()[1]).day == 2
    assert ax.get_xticklabels()[0].get_text() == "Jan"


def test_validation_losses_have_their_own_scale():
    def model(y):
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(pyro.param("loc", torch.zeros(())), 1.0), obs=y)

    y = torch.linspace(-1.5, 1.5, 5)
    posterior = svi(model, y, validation=(y[:3],), num_steps=20, num_samples=5)
    (line,) = plots.losses(posterior).figure.axes[1].lines
    assert dict(line.get_xydata()) == posterior.validation_losses != {}


def test_class_maps_split_the_variance():
    # An even mixture of p = x1 and p = x1 * x2, whose moments are known at every point.
    axes = plots.class_uncertainty(
        GRID, torch.stack([GRID[:, 0], GRID.prod(1)]), data=(GRID[:3], [True, False, True])
    )
    for a, b in [(0.93, 0.11), (0.31, 0.62), (0.82, 0.87), (0.58, 0.23)]:
        mean = a * (1 + b) / 2
        for ax, wanted in zip(axes, (mean, mean * (1 - mean), (a * (1 - b) / 2) ** 2), strict=True):
            filled = ax.collections[0]
            inside = [
                sum(matplotlib.path.Path(ring).contains_point((a, b)) for ring in rings) % 2
                for rings in ([r for r in level if len(r) > 2] for level in filled.allsegs)
            ]
            level = inside.index(1)
            assert filled.levels[level] - 1e-3 <= wanted <= filled.levels[level + 1] + 1e-3
    np.testing.assert_allclose(axes[0].collections[2].get_offsets(), GRID[[0, 2]])


def test_class_maps_of_one_certain_draw():
    assert len(plots.class_uncertainty(GRID, torch.ones(1, len(GRID)))) == 3


@pytest.mark.parametrize("name", sorted({*plots.__all__} - {"effect", "calibration"}))
def test_each_picture_is_labelled_on_the_given_axes(name, matern_prior):
    count, arguments = {
        "activation": (1, [matern_prior]),
        "class_uncertainty": (3, [GRID, torch.rand(4, len(GRID))]),
        "covariance": (1, [matern_prior, matern(), X]),
        "losses": (1, [matern_prior]),
        "posterior_bands": (1, [X, torch.randn(4, 9)]),
        "prior_draws": (2, [matern_prior, matern(), X]),
    }[name]
    figure, given = plt.subplots(1, count)
    axes = np.ravel(getattr(plots, name)(*arguments, ax=given))
    assert list(axes) == list(np.ravel(given)) and len(plt.get_fignums()) == 1
    assert axes[0].get_ylabel() and all(ax.get_xlabel() and ax.has_data() for ax in axes)
    figure.canvas.draw()
    with pytest.raises(ValueError, match=f"ax must be {count} "):
        getattr(plots, name)(*arguments, ax=plt.subplots(1, count + 1)[1])


DRAWS, P = np.zeros((4, 9)), np.full((4, len(GRID)), 0.5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plots.posterior_bands(X, DRAWS.T), r"expected \(draws, 9\)"),
        (lambda: plots.posterior_bands(X, DRAWS[0]), r"expected \(draws, 9\)"),
        (lambda: plots.posterior_bands(X, DRAWS[None]), "one group"),
        (lambda: plots.posterior_bands(X, DRAWS + np.nan), "NaN"),
        (lambda: plots.posterior_bands(GRID, P), r"expected \(rows,\)"),
        (lambda: plots.posterior_bands(X, DRAWS, prob=95), "below 1"),
        (lambda: plots.posterior_bands(X, DRAWS, data=X), "pair"),
        (lambda: plots.posterior_bands(X, DRAWS, data=(X, X[1:])), r"expected \(9,\)"),
        (lambda: plots.posterior_bands(X, DRAWS, reference=(X**2, X)), "negative"),
        (lambda: plots.class_uncertainty(X, DRAWS), r"expected \(rows, 2\)"),
        (lambda: plots.class_uncertainty(np.c_[X, X], DRAWS), "one line"),
        (lambda: plots.class_uncertainty(GRID, P - 1), "sigmoid"),
        (lambda: plots.class_uncertainty(GRID, np.stack([P, P], -1)), "class k"),
        (lambda: plots.class_uncertainty(GRID, P, data=(GRID[:2], [-1, 1])), "0 or 1"),
    ],
)
def test_wrong_numbers_raise_before_a_figure_opens(call, message):
    with pytest.raises(ValueError, match=message):
        call()
    assert not plt.get_fignums()


def test_wrong_objects_raise(rbf_prior, ard_prior):
    with pytest.raises(TypeError, match="prior must be a LearnedPrior"):
        plots.covariance(rbf(), rbf_prior, X)
    with pytest.raises(TypeError, match=r"Choose one of \['y'\]"):
        plots.posterior_bands(X, {"y": DRAWS})
    with pytest.raises(ValueError, match="one input"):
        plots.prior_draws(ard_prior, rbf(), X)
    with pytest.raises(ValueError, match="one output"):
        plots.covariance(rbf_prior, kernels.MultitaskKernel(rbf(), 2), X)


def test_a_notebook_shows_the_printed_report_as_an_escaped_table(rbf_prior):
    block = replace(rbf_prior.report.blocks[0], label="A<b>&")
    prior = replace(rbf_prior, report=replace(rbf_prior.report, blocks=(block,)))
    printed = [" ".join(line.split()) for line in repr(prior.report).splitlines()]
    assert "A<b>&" in printed[-1]
    for shown, title in ((prior.report, printed[0]), (prior, repr(prior))):
        rows = ET.fromstring(shown._repr_html_()).iter("tr")
        assert [" ".join(row.itertext()) for row in rows] == [title, *printed[1:]]
