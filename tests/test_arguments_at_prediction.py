"""Options, lookup tables, codes, dates and masks mean at prediction what they meant in the fit."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.utils.data import DataLoader

from pyro_gpprior import InputWarning
from tests.helpers import svi
from tests.test_tables import DAYS, EFFECTS, Y, both, echo, fit, seen  # noqa: F401

CODES = np.arange(12) % 3


def test_editing_an_option_after_the_fit_changes_nothing(both):  # noqa: F811
    def model(x, y=None, config=None):
        echo(lambda x: x * config["scale"] * config["more"][0] * config["more"][1])(x, y)

    config = {"scale": 2.0, "more": [3.0, torch.ones(())]}
    posteriors = both(model, Y, Y, model_kwargs={"config": config})
    config["scale"] = config["more"][0] = config["more"][1].zero_()
    assert [seen(posterior, np.ones(1)) for posterior in posteriors] == [[6], [6]]


def test_a_namespace_and_its_arrays_are_copied():
    def model(x, y=None, config=None):
        echo(lambda x: x * config.scale[0])(x, y)

    config = SimpleNamespace(scale=np.array([2.0]))
    posterior = fit(model, Y, Y, model_kwargs={"config": config})
    config.scale *= 0
    assert seen(posterior, np.ones(1)) == [2]


@pytest.mark.parametrize("options", [{}, {"batch_size": 3}])
def test_a_lookup_in_another_order_is_refused_but_rows_may_move(options, both):  # noqa: F811
    def model(codes, price, y=None):
        echo(lambda codes: price[codes])(codes, y)

    codes, price = pd.Series(CODES), pd.Series([1.0, 2.0, 3.0], list("uvw"))
    for posterior in both(model, codes, price, Y, **options):
        assert seen(posterior, codes[::-1], price * 2) == [6, 4, 2] * 4
        for moved in (price[::-1], price[1:]):
            with pytest.raises(ValueError, match=r"'price' has '.' in its index where .* 'u'"):
                posterior.predict(codes[:1], model_kwargs={"price": moved})


def test_validation_and_loaders_refuse_a_lookup_in_another_order():
    def model(codes, y, price):
        echo(lambda codes: price[codes])(codes, y)

    def loader(*prices):
        parts = enumerate((slice(6), slice(6, 12)))
        return DataLoader([(codes[r], y[r], *prices[i : i + 1]) for i, r in parts], batch_size=None)

    codes, y, price = pd.Series(CODES), pd.Series(Y), pd.Series([1.0, 2.0, 3.0], list("uvw"))
    for options in ({}, {"batch_size": 4}):
        fit(model, codes, y, price, validation=(codes[::-1], y[::-1], price), **options)
        with pytest.raises(ValueError, match="in its index where"):
            fit(model, codes, y, price, validation=(codes, y, price[::-1]), **options)
    with pytest.raises(ValueError, match="in its index where"):
        fit(model, loader(price, price[::-1]))
    posteriors = fit(model, loader(price, price)), fit(model, loader(), price)
    for posterior in posteriors:
        assert seen(posterior, codes[::-1], None, price) == [3, 2, 1] * 4
        with pytest.raises(ValueError, match="in its index where"):
            posterior.predict(codes, None, price[::-1])


@pytest.mark.parametrize("held_as", [np.array, list])
@pytest.mark.parametrize(
    "read",
    [
        lambda codes: EFFECTS[codes],
        lambda codes: torch.tensor(EFFECTS.numpy()[np.asarray(codes)]),
        lambda codes: torch.tensor([[10.0, 20.0, 30.0][code] for code in codes]),
    ],
)
def test_minus_one_is_refused_whatever_it_indexes(read, held_as):
    with pytest.raises(ValueError, match="indexes with -1"):
        fit(echo(read), CODES, Y).predict(held_as([2, -1]))


def test_minus_one_that_the_model_handles_is_quiet():
    posterior = fit(echo(lambda g: torch.tensor(np.arange(4.0)[np.asarray(g) + 1])), CODES, Y)
    assert seen(posterior, np.array([2, -1])) == seen(posterior, [2, -1]) == [3, 0]


@pytest.mark.parametrize("read", [lambda codes: EFFECTS[codes], lambda g: EFFECTS[g.long()]])
def test_a_null_code_names_its_argument(read):
    posterior, values = fit(echo(read), CODES, Y), [*CODES[:-1].tolist(), None]
    for codes in (pd.Series(values, dtype="Int64"), pl.Series(values)):
        with pytest.raises(ValueError, match="argument 0 has missing values"):
            fit(echo(read), codes, Y)
        with pytest.raises(ValueError, match="argument 0 has missing values"):
            posterior.predict(codes, batch_size=4)


@pytest.mark.parametrize(
    "fitted",
    [
        pd.Series(DAYS).dt.as_unit("s"),
        DAYS.astype("M8[ms]"),
        DAYS.astype("M8[h]"),
        pl.Series(DAYS.astype("M8[D]")),
    ],
)
def test_dates_take_the_fits_unit_from_any_library(fitted):
    def counted(t):
        return torch.tensor(np.array(t).astype("int64") % 1009 / 1)

    posterior = fit(echo(counted), fitted, Y)
    for new in (DAYS, pd.Series(DAYS), pd.DatetimeIndex(DAYS), pl.Series(DAYS)):
        assert seen(posterior, new) == counted(fitted).tolist() != counted(new).tolist()


@pytest.mark.parametrize("is_handler", [True, False])
@pytest.mark.parametrize("is_negated", [True, False])
def test_a_mask_may_be_left_out_but_a_covariate_may_not(is_handler, is_negated, both):  # noqa: F811
    def model(x, y=None, flags=not is_negated, z=0.0):
        keep = torch.as_tensor(flags) != is_negated
        fn = dist.Normal(pyro.param("level", torch.zeros(())) + x + z, 1.0)
        with pyro.plate("data", len(x)), pyro.poutine.mask(mask=keep if is_handler else True):
            pyro.sample("y", fn if is_handler else fn.mask(keep), obs=y)

    for posterior in both(model, Y + 1, Y, CODES > 0, CODES / 2):
        with pytest.warns(InputWarning, match=r"had the arguments \['z'\]"):
            posterior.predict(Y[:3])


def test_a_covariate_is_missed_even_if_no_argument_is_plainly_the_target():
    def model(x, logs=None, z=0.0):
        echo()(x + z, None if logs is None else logs.exp())

    with pytest.warns(InputWarning, match=r"had the arguments \['z'\]"):
        fit(model, Y, Y, CODES / 2).predict(Y[:3])


def test_weights_inside_the_plate_are_not_missed_at_prediction():
    def model(x, y=None, weight=None):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)), pyro.poutine.scale(scale=1.0 if y is None else weight):
            pyro.sample("y", dist.Normal(level, 1.0), obs=y)

    x = torch.randn(37)
    posterior = svi(model, x, x, torch.rand(37) + 0.5, num_steps=100, num_samples=20)
    assert posterior.predict(x[:5])["y"].shape == (20, 5)  # A warning would fail it.
