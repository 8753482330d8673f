"""Fits of tables whose truth is known."""

import importlib
import pickle
import random
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyro
import pytest
import torch
from gpytorch import kernels
from scipy.special import softmax
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern
from sklearn.utils import get_tags

from pyro_gpprior.sklearn import GPPriorClassifier, GPPriorRegressor
from tests.helpers import with_values

NOISE, LEVEL = 0.2, 1e9


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


def assert_calibrated(estimator, X, y):
    """An sd from 50 rows or more is within 10%, and these bounds are three times that."""
    mean, sd = estimator.predict(X, return_std=True)
    assert 0.7 < rms((y - mean) / sd) < 1.4


@pytest.mark.parametrize("likelihood", ["normal", "poisson", "heteroscedastic"])
def test_predictions_are_the_moments_of_the_posteriors_own_draws(likelihood):
    rng, x, truth = curve(30)
    estimator, new = GPPriorRegressor(likelihood=likelihood), np.array([[0.0], [2.5], [9.0]])
    estimator.fit(x, rng.poisson(5, 30)).predict(new)  # A second fit must not find its work.
    model = estimator.fit(x, rng.poisson(20 * np.exp(truth / 2))).model_
    draws = estimator.posterior_.predict(estimator.model_inputs(new))["y"].numpy()
    draws = model.centre + model.unit * draws
    mean, sd = estimator.predict(new, return_std=True)
    np.testing.assert_allclose(estimator.predict(new), mean, rtol=1e-9)
    for found, each in ((mean, draws), (sd**2, (draws - mean) ** 2)):
        assert (abs(found - each.mean(0)) < 4.5 * each.std(0) * (3 / len(draws)) ** 0.5).all()


def shop(rows, seed, start):
    rng = np.random.default_rng(seed)
    days, kind = start + rng.integers(730, size=rows), rng.integers(3, size=rows)
    price, size = rng.normal(size=(2, rows))
    truth = days / 365 + np.sin(days * 2 * np.pi / 365.25) + (kind == 1) + price + size
    table = {
        "day": np.datetime64("2020-01-01", "s") + days.astype("m8[D]"),
        "kind": np.array(["a", "b", "c"])[kind],
        "price": 1e12 + price,
        "size": np.where(rng.random(rows) < 0.25, np.nan, size),
        "open": True,
        "notes": None,
    }
    return pd.DataFrame(table), LEVEL + truth + NOISE * rng.normal(size=rows)


def curve(rows, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-2, 2, (rows, 1))
    return rng, x, np.sin(2 * x[:, 0])


@pytest.fixture(scope="module")
def fitted():
    return GPPriorRegressor().fit(*shop(200, 0, 0))


def test_a_forecast_has_the_trend_and_the_season(fitted):
    X, y = shop(400, 1, 500)
    is_whole = X["size"].notna().to_numpy()
    assert rms((fitted.predict(X) - y)[is_whole]) < 1.5 * NOISE
    for rows in (is_whole, ~is_whole):
        assert_calibrated(fitted, X[rows], y[rows])


def test_what_the_fit_never_saw_gets_more_spread(fitted):
    X, y = shop(300, 1, 0)
    X, y = X[is_whole := X["size"].notna()], y[is_whole]
    _, usual = fitted.predict(X, return_std=True)
    for changed in (X.assign(kind="z"), X.assign(kind=None), X.assign(price=None)):
        ratios = fitted.predict(changed, return_std=True)[1] / usual
        assert ratios.min() > 1 and np.median(ratios) > 1.5
    assert_calibrated(fitted, X.assign(price=None), y)


def test_a_rows_prediction_is_its_own(fitted):
    X, _ = shop(6, 1, 0)
    X.loc[1, "price"] = np.nan
    expected = np.stack(fitted.predict(X, return_std=True)) - [[LEVEL], [0]]
    in_polars = pl.DataFrame({name: list(X[name]) for name in X}, strict=False)
    for estimator, table, rows in [
        (fitted, X[1:2], slice(1, 2)),
        (fitted, X.iloc[::-1, ::-1], slice(None, None, -1)),
        (pickle.loads(pickle.dumps(fitted)), in_polars, slice(None)),
    ]:
        found = np.stack(estimator.predict(table, return_std=True)) - [[LEVEL], [0]]
        np.testing.assert_allclose(found, expected[:, rows], atol=1e-6)
    with pytest.raises(ValueError, match="missing:\n- price"):
        fitted.predict(X.drop(columns="price"))


def test_the_model_and_the_posterior_are_ordinary(fitted):
    X, _ = shop(5, 1, 0)
    x, model = fitted.model_inputs(X), fitted.model_
    assert pyro.poutine.trace(model).get_trace(x).nodes["y"]["value"].shape == (5,)
    draws = model.centre + model.unit * fitted.posterior_.predict(x)["y"].numpy()
    mean, sd = fitted.predict(X, return_std=True)
    np.testing.assert_allclose((draws.mean(0) - mean) / sd, 0, atol=4 / len(draws) ** 0.5)
    np.testing.assert_allclose(draws.std(0), sd, rtol=4 / (2 * len(draws)) ** 0.5)


def test_a_frozen_kernel_gives_the_exact_gp():
    rng, x, truth = curve(40)
    y, new = 50 + 7 * (truth + NOISE * rng.normal(size=40)), np.linspace(-3, 3, 30)[:, None]
    kernel = kernels.ScaleKernel(with_values(kernels.MaternKernel(nu=2.5), lengthscale=0.8))
    kernel = with_values(kernel, outputscale=1.0).requires_grad_(False)
    ours = GPPriorRegressor(kernel).fit(x, y)
    noise = ours.posterior_.samples["noise"].square().mean().item()
    exact = GaussianProcessRegressor(
        Matern(0.8 * x.std(), "fixed", nu=2.5), alpha=noise, normalize_y=True
    )
    mean, sd = exact.fit(x, y).predict(new, return_std=True)
    found, sd = ours.predict(new, return_std=True), np.sqrt(sd**2 + noise * y.var())
    assert rms((found[0] - mean) / sd) < 0.1 and rms(found[1] / sd - 1) < 0.07


@pytest.mark.slow
def test_a_period_is_in_its_columns_units():
    rng = np.random.default_rng(0)
    month, kind = np.r_[rng.uniform(0, 120, 50), rng.uniform(120, 180, 50)], np.arange(100) % 2
    X, truth = pd.DataFrame({"kind": kind.astype(str), "month": month}), np.sin(month * np.pi / 6)
    kernel = with_values(kernels.PeriodicKernel(active_dims=[1]), period_length=12.0)
    y = truth[:50] + kind[:50] + 0.1 * rng.normal(size=50)
    estimator = GPPriorRegressor(kernels.ScaleKernel(kernel)).fit(X[:50], y)
    assert rms(estimator.predict(X[50:]) - (truth + kind)[50:]) < 0.15
    assert kernel.period_length.item() == pytest.approx(12)


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({"kernel": Matern()}, [0, 1], "not a GPyTorch kernel"),
        ({"kernel": kernels.RBFKernel(active_dims=[2])}, [0, 1], "X has only 2 column"),
        ({"kernel": kernels.IndexKernel(2)}, [0, 1], "categorical dtype"),
        ({"likelihood": "gamma"}, [0, 1], "likelihood must be"),
        ({"likelihood": "poisson"}, [0, -1], "needs counts"),
        ({}, [0, None], "y contains NaN in row 1"),
        ({}, np.ma.masked_all(2), "is masked"),
        ({}, np.array([0, 1], "M8[D]"), "y holds times"),
    ],
)
def test_refusals(options, y, message):
    with pytest.raises((ValueError, TypeError), match=message):
        GPPriorRegressor(**options).fit(np.eye(2), y)


def test_student_ignores_outliers():
    rng, x, truth = curve(60)
    y = truth + 0.1 * rng.normal(size=60) + 1000 * (np.arange(60) < 3)
    assert rms(GPPriorRegressor(likelihood="student").fit(x, y).predict(x) - truth) < 0.1


def test_poisson_takes_weights_as_exposures():
    rng, x, truth = curve(60)
    rate, exposure = 5 * np.exp(truth), rng.uniform(5, 50, 60)
    estimator = GPPriorRegressor(likelihood="poisson")
    estimator.fit(x, rng.poisson(rate * exposure) / exposure, exposure)
    mean, sd = estimator.predict(x, return_std=True)
    assert rms(mean / rate - 1) < 0.07 and rms(sd / np.sqrt(rate) - 1) < 0.07


@pytest.mark.slow
def test_heteroscedastic_noise_follows_the_columns():
    rng, x, truth = curve(100)
    noise = np.exp(x[:, 0] - 2)
    estimator = GPPriorRegressor(likelihood="heteroscedastic")
    _, sd = estimator.fit(x, truth + noise * rng.normal(size=100)).predict(x, return_std=True)
    assert rms(np.log(sd / noise)) < 0.4  # One sd for all the rows is 1.4 off.


@pytest.mark.slow
def test_more_columns_than_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 150))
    y = X[:, 77] + NOISE * rng.normal(size=300)
    estimator = GPPriorRegressor().fit(X[:60], y[:60])
    assert "anchors" in estimator.posterior_.method and "mode" in estimator.posterior_.method
    assert rms(estimator.predict(X[60:]) - y[60:]) < 1.5 * NOISE
    assert_calibrated(estimator, X[60:], y[60:])


def test_weights_do_not_prove_that_there_is_no_noise():
    rng, x, truth = curve(260)
    y = truth + NOISE * rng.normal(size=260)
    estimator = GPPriorRegressor().fit(x[:60], y[:60], rng.integers(2, 6, 60))
    assert_calibrated(estimator, x[60:], y[60:])


def test_a_constant_target_quietly_and_with_no_trace(capsys):
    def state():
        return pickle.dumps(
            (random.getstate(), np.random.get_state(), torch.get_rng_state().tolist())
        )

    before = state()
    mean, sd = GPPriorRegressor().fit([[0], [1]], [7, 7]).predict([[0.5]], return_std=True)
    assert mean == pytest.approx(7, abs=1e-4) and 0 < sd < 1e-4
    assert state() == before and not pyro.get_param_store() and capsys.readouterr() == ("", "")


def test_probabilities_of_named_rare_and_weightless_classes():
    rng, x, _ = curve(120)
    truth = softmax(np.c_[2 * x, -2 * x, 0 * x - 2], axis=1)
    y = np.array(["up", "down", "rare"])[(rng.random((120, 1)) > truth.cumsum(1)).sum(1)]
    estimator = GPPriorClassifier().fit(np.r_[x, [[0]]], [*y, "none"], [1] * 120 + [0])
    assert estimator.classes_.tolist() == ["down", "none", "rare", "up"]
    found = estimator.predict_proba(x)
    assert not found[:, 1].any() and abs(found[:, [3, 0, 2]] - truth).mean() < 0.05
    assert estimator.predict([[-2], [2]]).tolist() == ["down", "up"]


def test_without_scikit_learn_the_import_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.utils.validation", None)
    monkeypatch.delitem(sys.modules, "pyro_gpprior.sklearn")
    with pytest.raises(ImportError, match=r"pyro-gpprior\[sklearn\]"):
        importlib.import_module("pyro_gpprior.sklearn")


def test_repeated_rows_of_a_designed_experiment_keep_the_noise():
    rng, x = np.random.default_rng(0), np.indices((8, 8)).reshape(2, -1).T
    y, again = np.sin(x[:, 0] / 2) + x[:, 1] / 4 + rng.normal(0, 0.5, (2, 64))
    assert_calibrated(GPPriorRegressor().fit(np.r_[x, x[:20]], np.r_[y, y[:20]]), x, again)


def test_many_rows_that_agree_are_certain():
    X, kind = pd.DataFrame({"kind": list("abc") * 300}), np.arange(900) % 3
    assert GPPriorClassifier().fit(X, kind == 1).predict_proba(X[:3]).max(1).min() > 0.97
    mean, sd = GPPriorRegressor().fit(X, kind**2).predict(X[:3], return_std=True)
    assert mean == pytest.approx([0, 1, 4], abs=0.01) and sd.max() < 0.05


def test_noiseless_rows_with_repeats_give_no_false_alarm():
    x = curve(800)[1].round(2)
    assert rms(GPPriorRegressor().fit(x, np.sin(x[:, 0])).predict(x) - np.sin(x[:, 0])) < 0.01


def test_a_code_for_unknown_spoils_neither_the_curve_nor_the_noise():
    rng, x, truth = curve(400)
    y, x[::4] = truth + 0.1 * rng.normal(size=400), -999
    estimator = GPPriorRegressor().fit(x[:160], y[:160])
    for rows in (x[:, 0] > -999, x[:, 0] == -999):
        assert_calibrated(estimator, x[160:][rows[160:]], y[160:][rows[160:]])
    assert rms((estimator.predict(x) - truth)[x[:, 0] > -999]) < 0.07


def test_masked_targets_are_left_out_and_bare_codes_refused():
    rng, x, truth = curve(40)
    y = np.where(np.arange(40) < 5, -999, truth + NOISE * rng.normal(size=40))
    with pytest.raises(ValueError, match="y holds -999"):
        GPPriorRegressor().fit(x, y)
    masked, short = np.ma.masked_equal(y, -999), GPPriorRegressor().fit(x[5:], y[5:])
    found = GPPriorRegressor().fit(x, masked).score(x, masked)
    assert found == pytest.approx(short.score(x[5:], y[5:]), rel=1e-12) and found > 0.8
    labels = np.ma.masked_equal(np.where(y == -999, -1, y > 0), -1)
    assert GPPriorClassifier().fit(x, labels).classes_.tolist() == [0, 1]


def test_an_index_in_another_order_is_refused(fitted):
    X, y = shop(5, 0, 0)
    moved = pd.Series(y)[::-1]
    for call in (GPPriorRegressor().fit, fitted.score):
        for targets, weights in ((moved, None), (y, moved)):
            with pytest.raises(ValueError, match="same labels in another order"):
                call(X, targets, weights)


def test_only_counts_must_be_positive():
    for likelihood in ("poisson", "normal"):
        tags = get_tags(GPPriorRegressor(likelihood=likelihood))
        assert tags.target_tags.positive_only == (likelihood == "poisson")


def test_counts_of_ratings_give_no_false_alarm():
    rng = np.random.default_rng(0)
    x = rng.integers(18, 60, (2000, 1))
    y = np.round(3 + x[:, 0] / 50 + rng.normal(0, 0.8, 2000))
    assert_calibrated(GPPriorRegressor().fit(x[:1800], y[:1800]), x[1800:], y[1800:])


def test_a_column_that_is_mostly_outliers_keeps_its_signal_under_a_users_kernel():
    rng = np.random.default_rng(0)
    x = np.r_[usual := np.linspace(-2, 2, 30), rng.normal(0, 1e5, 40)]
    y = np.sin(2 * np.r_[usual, rng.uniform(-2, 2, 40)]) + 0.05 * rng.normal(size=70)
    fitted = GPPriorRegressor(kernels.RBFKernel(), num_samples=20).fit(x[:, None], y)
    assert rms(fitted.predict(usual[:, None]) - np.sin(2 * usual)) < 0.1
