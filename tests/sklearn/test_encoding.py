"""From a table to a layer's inputs, with no fit."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import pdist

from pyro_gpprior import InputWarning
from pyro_gpprior.sklearn.columns import Column, split
from pyro_gpprior.sklearn.features import Encoding
from pyro_gpprior.sklearn.strays import refuse_codes
from pyro_gpprior.sklearn.weights import Sample, read_weights

DAYS = pd.Series(pd.date_range("1970-01-02", periods=3))


def read(fitted, new=None):
    columns = list(map(Column.of, split(fitted)))
    pairs = zip(columns, split(fitted if new is None else new), strict=True)
    return np.column_stack([column.read(values) for column, values in pairs])


def encoded(fitted, new=None):
    encoding = Encoding.of(list(map(Column.of, split(fitted))), read(fitted), is_plain=False)
    return [feature.role for feature in encoding.features], encoding(read(fitted, new))


def frame(values, dtype=None):
    return pd.DataFrame({"c": pd.Series(values, dtype=dtype)})


@pytest.mark.parametrize(
    "table",
    [
        [[1], [None], [3.0]],
        np.array([[1], [np.nan], [3]], np.float32),
        np.ma.masked_equal([[1], [-9], [3]], -9),
        np.array([["1"], ["nan"], ["3"]]),
        frame([1, None, 3], "Int8"),
        frame([Decimal(1), pd.NA, Decimal(3)], object),
        frame([True, None, 3.0], object),
        pl.DataFrame({"c": [1, None, 3]}),
        *(frame(DAYS.where([True, False, True]), f"M8[{unit}]") for unit in ("s", "ns")),
        frame(["1970-01-02", None, "1970-01-04 00:00"]),
        frame([dt.date(1970, 1, 2), None, dt.date(1970, 1, 4)], object),
        frame(["1970-01-02", None, "1970-01-04"], "period[D]"),
        frame(["1970-01-02T01:00+01:00", None, "1970-01-04T02:00+02:00"]),
        np.array([[1], ["NaT"], [3]], object).astype("M8[D]"),
        pl.DataFrame({"c": [1, None, 3]}, {"c": pl.Date}),
        pl.DataFrame(
            {"c": [86_400_000, None, 259_200_000]}, {"c": pl.Datetime("ms", "Asia/Tokyo")}
        ),
        frame(np.array([24 * 3600, "NaT", 72 * 3600], "m8[s]")),
        pl.DataFrame({"c": [dt.timedelta(1), None, dt.timedelta(3)]}),
    ],
)
def test_numbers_and_times_in_any_form(table):
    np.testing.assert_array_equal(read(table)[:, 0], [1, np.nan, 3])


def test_a_time_of_day_is_a_duration():
    assert read(pl.DataFrame({"c": [dt.time(6), dt.time(18)]})).tolist() == [[0.25], [0.75]]


@pytest.mark.parametrize(
    "new",
    [
        frame(["2", "9", None, "1"]),
        frame([2.0, 9.0, None, 1.0]),
        frame([2, 9, None, 1], pd.CategoricalDtype([9, 2, 1])),
        pl.DataFrame({"c": ["2", "9", None, "1"]}, {"c": pl.Categorical}),
        [[2], ["9"], [None], ["1"]],
    ],
)
def test_categories_are_matched_by_their_labels(new):
    assert read(frame([2, 1], "category"), new)[:, 0].tolist() == [1, -2, -1, 0]


def test_a_new_category_is_as_far_from_each_as_they_are_from_each_other():
    _, x = encoded(frame(list("aabc")), frame(list("abcz")))
    np.testing.assert_allclose(pdist(x), 2**0.5)


def test_an_order_is_kept_for_a_level_without_rows():
    levels = ["low", "middle", "high", "top"]
    fitted = pl.DataFrame({"c": ["low", "high", "top"]}, {"c": pl.Enum(levels)})
    roles, x = encoded(fitted, frame(levels))
    assert roles == ["rank", "category"]
    np.testing.assert_allclose(np.diff(x[:, 0]), 1 / np.std([0, 2, 3]))


def test_the_rarest_of_very_many_levels_share_an_input():
    _, x = encoded(
        frame([*map("n{}".format, range(1100)), "n999"]), frame(["n999", "n997", "n998", "new"])
    )
    assert x.shape == (4, 1025) and x.argmax(1).tolist() == [0, 1023, 1023, 1024]


def test_an_identifier_is_ignored_aloud():
    with pytest.warns(InputWarning, match="Column 'c' has another category in each row"):
        assert not encoded(frame([f"row {i}" for i in range(40)]))[1].any()


@pytest.mark.parametrize(
    ("step", "count", "seasons"),
    [("D", 5, []), ("7D", 60, ["year"]), ("D", 400, ["year", "week"]), ("h", 200, ["week", "day"])],
)
def test_seasons_are_those_that_the_dates_show(step, count, seasons):
    roles, _ = encoded(frame(pd.date_range("2020-01-01", periods=count, freq=step)))
    assert roles == ["trend", *(f"time of {season}" for season in seasons)]


def test_a_day_follows_the_fits_clocks():
    fitted = frame(pd.date_range("2021-01-01", periods=72, freq="h", tz="Europe/Paris"))
    noons = pd.to_datetime(["2021-01-15 11:00", "2021-07-15 10:00"], utc=True)
    np.testing.assert_allclose(encoded(fitted, frame(noons))[1][:, 1:], [[-1, 0]] * 2, atol=1e-9)


@pytest.mark.parametrize("sign", [1, -1])
def test_a_long_tail_gets_its_logarithm_too(sign):
    logarithm = 2 * np.random.default_rng(0).normal(size=300)
    roles, x = encoded(frame(1e6 + sign * np.exp(logarithm)))
    assert roles == ["value", "logarithm"]
    assert sign * np.corrcoef(x[:, 1], logarithm)[0, 1] > 0.97


@pytest.mark.parametrize(
    ("fitted", "new", "message"),
    [
        ([1.0, 2.0], [np.inf], "holds infinity"),
        ([1.0, 2.0], ["one"], "held numbers in the fit, but now holds categories, such as 'one'"),
        ([1.0, 2.0], DAYS, "held numbers"),
        (DAYS, [1.0], "held dates"),
        (DAYS, DAYS.dt.tz_localize("UTC"), "had the time zone None"),
        (["2020-02-31"], None, "holds a date that is invalid"),
        ([1.5, "?"], None, r"holds \['float', 'str'\]"),
        ([1j, 2j], None, r"holds \['complex'\]"),
        ([[1], [2]], None, r"holds \['list'\]"),
    ],
)
def test_an_error_names_the_column(fitted, new, message):
    with pytest.raises((ValueError, TypeError), match=f"Column 'c' {message}"):
        read(frame(fitted), None if new is None else frame(new))


CELLS = st.lists(st.none() | st.floats(-1e300, 1e300), min_size=1, max_size=30)


@settings(max_examples=40)
@given(CELLS, CELLS)
def test_any_numbers_give_finite_inputs_row_by_row(fitted, new):
    _, x = encoded(frame(fitted, float), frame(new, float))
    assert len(x) == len(new) and np.isfinite(x).all()
    np.testing.assert_allclose(x[-1:], encoded(frame(fitted, float), frame(new[-1:], float))[1])
    assert abs(encoded(frame(fitted, float))[1]).max() < 6  # At most the root of the rows.


ROWS = np.arange(100.0)
FINE = np.random.default_rng(0).normal(size=(100, 2))


@pytest.mark.parametrize(
    ("x", "y", "weight", "is_label", "total"),
    [
        (FINE, ROWS, 500, False, 100),
        (FINE, ROWS % 2, 5, False, 100),
        (ROWS, FINE[:, 0], 20, False, 100),  # As daily means with their counts.
        (ROWS % 2, ROWS, 20, True, 100),
        (ROWS // 2, ROWS % 2, 2.5, False, 100),
        (ROWS // 2, ROWS % 2, 2, False, 200),
        (ROWS, ROWS // 50, 5, False, 500),
        (ROWS, FINE[:, 0], 5, True, 500),
        (np.c_[ROWS // 10, ROWS % 10], FINE[:, 0], 5, False, 500),
        (FINE[:3], ROWS[:3], 50, False, 150),
    ],
)
def test_repeats_are_data_unless_they_must_be_copies(x, y, weight, is_label, total):
    sample = Sample(x.reshape(len(y), -1), y, np.full(len(y), float(weight)))
    found = sample.without_copies([is_label] * sample.table.shape[1])
    assert found.weights.sum() == pytest.approx(total)


def test_few_repeats_among_many_rows_stay_rows():
    y = np.r_[np.arange(10_001.0), 5]
    rows = Sample(y[:, None], y, np.ones(len(y))).merged().spelled_out()
    assert np.array_equal(np.sort(rows.y), np.sort(y)) and (rows.weights == 1).all()


@pytest.mark.parametrize(
    "weights", [[1, -1], [0, 0], [1, np.nan], [1], [[1, 1]], np.ma.masked_equal([1, 2], 2)]
)
def test_bad_weights(weights):
    with pytest.raises(ValueError, match="sample_weight"):
        read_weights(weights, 2)


@pytest.mark.parametrize(
    ("text", "clean"),
    [
        (["2015-03-01", " ", "2015-05-01 "], pd.to_datetime(["2015-03-01", None, "2015-05-01"])),
        (["2015-03", "2015-05", None], pd.to_datetime(["2015-03-01", "2015-05-01", None])),
        (["1.5", "", " 2"], [1.5, np.nan, 2.0]),
    ],
)
def test_text_that_spells_dates_or_numbers_is_read_as_those(text, clean):
    text, clean = pd.DataFrame({"a": text}), pd.DataFrame({"a": clean})
    np.testing.assert_equal(read(text), read(clean))
    np.testing.assert_equal(read(clean, text[2:]), read(clean)[2:])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (["2015-03-01", "2015-03-02", "unknown"], "'a' holds dates.*'unknown'"),
        (["3/1/2015", "3/2/2015"], "'a' holds dates.*'3/1/2015'.*to_datetime"),
        (["1.5", "2.5", "n/a"], "'a' holds numbers.*'n/a'"),
        (["3.9", "3.10", "3.11"], "'a' holds numbers.*'3.10'"),
        (["1.1", "01.1"], "'a' holds numbers.*'01.1'"),
        *(
            ([form.format(count) for count in (4, 7, 12)], "'a' holds text.*an amount")
            for form in (
                *("${}", "-£{}.50", "{},20 €", "R$ {}", "USD {}", "(${},000.00)", "{}%", "{},5"),
                *(
                    "{} kg",
                    "{}.2kg",
                    "{} m2",
                    "{}°C",
                    "{} km/h",
                    "{}'000",
                    "1.{:03},5",
                    "about {}.2",
                ),
            )
        ),
        *(
            (text, "'a' holds text.*an amount")
            for text in (
                list(map(str, range(40))),
                ["5 kg", "700 g"],
                ["2 L", "330ml", "75 cl"],
                ["1 day", "2 weeks", "3 Months"],
                ["1h 30min", "2h 5min", "45min"],
                ["5'11\"", "6'2\""],
            )
        ),
    ],
)
def test_text_that_almost_does_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        read(pd.DataFrame({"a": text}))
    assert len(np.unique(read(pd.DataFrame({"a": text}, dtype="category")))) == len(text)


@pytest.mark.parametrize(
    "text",
    [
        ["1", "2", "01"],
        ["1st", "2nd", "4th", "5th"],
        ["v1.1", "v1.2", "v1.10"],
        ["1.2.3", "1.2.4", "2.0.0"],
        ["1A", "2A", "1B"],
        ["2G", "3G", "4G"],
        ["1 poor", "2 fair", "3 good"],
        ["18-24", "25-64", "65+"],
        ["1 - poor", "2 - fair", "3 - good"],
        ["shop 1", "shop 2", "Europe 3"],
        [f"{code:05}" for code in range(40)],
    ],
)
def test_labels_with_digits_stay_categories(text):
    assert Column.of(pd.Series(text)).levels == tuple(sorted(text))


def test_labels_never_merge():
    versions, ids = ["3.1", "3.10"], [2**60, 2**60 + 1]
    assert read(pl.DataFrame({"c": versions}, {"c": pl.Categorical})).tolist() == [[0], [1]]
    assert read(frame(ids, "category"), pl.DataFrame({"c": ids})).tolist() == [[0], [1]]
    for table in (np.array(versions)[:, None], frame([1, "1"], "category")):
        with pytest.raises(ValueError, match=r"'3\.10'|spelled '1'"):
            read(table)


@pytest.mark.parametrize(
    "strays",
    [[-9999] * 30, [-9999] * 500, [1e9], [-999] * 20 + [999] * 20, np.arange(1, 60) * 1e3],
)
@pytest.mark.parametrize("usual", [np.linspace(-2, 2, 150), np.arange(150.0) % 3])
@pytest.mark.parametrize("is_plain", [False, True])
def test_stray_values_leave_an_input_that_resolves_the_others(usual, strays, is_plain):
    if len(set(strays)) > len(set(usual)):
        strays = strays[:1]
    table = np.r_[usual, strays][:, None]
    x = Encoding.of([Column("c", "numbers")], table, is_plain=is_plain)(table)[:150]
    best = x[:, x.std(0).argmax()]
    assert best.std() > 0.25 and abs(np.corrcoef(best, usual)[0, 1]) > 0.999


@pytest.mark.parametrize("count", [150, 300])
@pytest.mark.parametrize("is_plain", [False, True])
def test_scattered_outliers_may_be_most_of_a_column(count, is_plain):
    usual = np.linspace(-2, 2, 150)
    table = np.r_[usual, np.random.default_rng(0).normal(0, 1e5, count)][:, None]
    x = (encoding := Encoding.of([Column("c", "numbers")], table, is_plain=is_plain))(table)
    best = x[:150, 0 if is_plain else x[:150].std(0).argmax()]
    assert best.std() > (0.9 if is_plain else 0.25) and np.corrcoef(best, usual)[0, 1] > 0.999
    assert x[:, encoding.inputs_of("missing")].T.tolist() == [[0] * 150 + [1] * count]


def test_a_long_tail_keeps_its_unit_under_a_users_kernel_and_gets_its_logarithm():
    table = np.random.default_rng(0).lognormal(0, 2.5, (200, 1))
    x = Encoding.of([Column("c", "numbers")], table, is_plain=True)(table)
    np.testing.assert_allclose(x[:, :1], (table - table.mean()) / table.std(), atol=1e-9)
    assert np.corrcoef(x[:, 1], np.log(table[:, 0]))[0, 1] > 0.95


@pytest.mark.parametrize(
    "codes", [[9999], [-999, 999], [-99.9], [99], [-32768], [-7777, -8888], [65535] * 3, [1e20]]
)
@pytest.mark.parametrize("usual", [np.linspace(-2, 2, 30), np.arange(50.0) % 5])
def test_a_code_among_the_targets_is_refused_at_either_end(usual, codes):
    refuse_codes(np.r_[np.linspace(-1, 1, 20) * abs(codes[0]) / 2, codes])
    with pytest.raises(ValueError, match="looks like a code"):
        refuse_codes(np.r_[usual, codes])


def test_honest_targets_are_not_taken_for_codes():
    random = np.random.default_rng(0)
    for size in (20, 200) * 20:
        refuse_codes(random.standard_cauchy(size))
        refuse_codes(random.lognormal(3, 2, size).round(2))
        refuse_codes(random.negative_binomial(0.1, 0.01, size) / 1)
        refuse_codes(random.normal(1000, 20, size).round() * random.integers(2, size=size))
    refuse_codes(np.repeat([5.0, 10, 500], 50))
    refuse_codes(np.repeat([0, 9.99, 19.99, 99.99], 25))
