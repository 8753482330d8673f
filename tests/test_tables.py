"""A table means what its labels say, and an argument what it meant in the fit."""

import datetime as dt
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyro
import pyro.distributions as dist
import pytest
import torch
from torch.utils.data import DataLoader

from pyro_gpprior import GPPriorBNN, InputWarning, LearnedPrior, Posterior
from pyro_gpprior.infer.data.feed import read_rows
from pyro_gpprior.program.arguments import Arguments
from tests.helpers import marginal, nuts, rbf, svi, transfer
from tests.stored import FILES

X = np.random.default_rng(0).uniform(-2, 2, (12, 3))
Y = np.sin(X[:, 0])
LIBRARIES = pytest.mark.parametrize("library", [pd, pl], ids=["pandas", "polars"])


def frame(names, library=pd):
    return library.DataFrame({name: X[:, "abc".index(name)] for name in names})


def echo(read=lambda x: x):
    """A model that shows what it made of its first argument."""

    def model(x, y=None):
        seen = pyro.deterministic("seen", read(x))
        mean = pyro.param("level", torch.zeros(())) + seen.reshape(len(seen), -1)[:, 0]
        with pyro.plate("data", len(seen)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    return model


def fit(model, *args, **options):
    return svi(model, *args, num_steps=2, num_samples=1, **options)


def seen(posterior, *args, **options):
    return posterior.predict(*args, **options)["seen"][0].tolist()


@pytest.fixture
def both(tmp_path):
    """The posterior, and the same one loaded."""

    def fit_and_load(model, *args, **options):
        (posterior := fit(model, *args, **options)).save(tmp_path / "fit")
        return posterior, Posterior.load(tmp_path / "fit", model)

    return fit_and_load


@LIBRARIES
def test_columns_are_matched_by_name(library, both):
    for posterior in both(echo(), frame("abc", library), Y):
        for new in (frame("cab"), frame("bac", pl), X):
            assert seen(posterior, new) == X.tolist()
        assert seen(posterior, model_kwargs={"x": frame("cba")}) == X.tolist()


def test_a_layer_predicts_and_scores_alike_in_any_order(ard_prior):
    f = GPPriorBNN(ard_prior, 8, name="f", freeze_hidden=True)
    posterior = nuts(marginal(f), frame("abc"), Y, num_samples=2)
    assert posterior.log_predictive(frame("cab"), Y).equal(posterior.log_predictive(X, Y))
    a, b = (posterior.to_arviz(x, Y).log_likelihood["y"].values for x in (frame("cab"), X))
    assert (a == b).all()


def test_frames_in_keywords_and_containers_are_matched_too(both):
    def model(y=None, *, table, more):
        pyro.deterministic("nested", torch.tensor(more["tables"][0].to_numpy()))
        echo()(table, y)

    def given(names):
        return {"table": frame(names), "more": {"tables": [frame(names, pl)]}}

    for posterior in both(model, Y, model_kwargs=given("abc")):
        drawn = posterior.predict(model_kwargs=given("cab"))
        assert drawn["seen"][0].tolist() == drawn["nested"][0].tolist() == X.tolist()


@pytest.mark.parametrize("options", [{}, {"batch_size": 4}])
def test_validation_rows_are_matched(options):
    a, b = (fit(echo(), frame("abc"), Y, validation=(x, Y), **options) for x in (frame("cab"), X))
    assert a.validation_losses == b.validation_losses != {}
    assert seen(a, frame("bca")) == X.tolist()


def test_a_loaders_frames_take_the_first_ones_order():
    def fitted(second):
        batches = [(frame("abc"), Y), (frame(second), Y)]
        return fit(echo(), DataLoader(batches, batch_size=None))

    assert (posterior := fitted("cab")).losses.equal(fitted("abc").losses)
    assert seen(posterior, frame("bca")) == X.tolist()


@pytest.mark.parametrize(("fitted", "new"), [("abc", "bad"), ("aab", "aba")])
def test_names_that_contradict_their_positions_are_refused(fitted, new):
    posterior = fit(echo(), pd.DataFrame(X, columns=list(fitted)), Y)
    with pytest.raises(ValueError, match="neither names nor positions"):
        posterior.predict(pd.DataFrame(X, columns=list(new)))


@pytest.mark.parametrize(("fitted", "new"), [("abc", "abd"), ((0, 1, 2), "abc")], ids=str)
def test_other_names_are_read_by_position_with_a_warning(fitted, new, both):
    for posterior in both(echo(), pd.DataFrame(X, columns=list(fitted)), Y):
        assert seen(posterior, pd.DataFrame(X, columns=list(fitted))) == X.tolist()
        with pytest.warns(InputWarning, match=f"columns .*'{new[2]}'.*the fit's had"):
            assert seen(posterior, pd.DataFrame(X, columns=list(new))) == X.tolist()


@LIBRARIES
def test_a_series_of_another_name_warns(library):
    posterior = fit(echo(), frame("ab", library)["a"], Y)
    assert seen(posterior, library.Series(Y)) == Y.tolist()
    with pytest.warns(InputWarning, match=r"\['b'\], but the fit's had \['a'\]"):
        posterior.predict(frame("ab", library)["b"])


def test_the_same_index_in_another_order_is_refused():
    x, y = frame("abc"), pd.Series(Y)
    posterior = fit(echo(), x, y)
    for call in (
        lambda: fit(echo(), x, y.sort_values()),
        lambda: fit(echo(), x, y, validation=(x, y[::-1])),
        lambda: posterior.log_predictive(x, y[::-1]),
        lambda: fit(echo(), {"x": x, "z": y[::-1]}, Y),
    ):
        with pytest.raises(ValueError, match="indexes: the same labels in another order"):
            call()
    with pytest.warns(InputWarning, match="0 and 1 have different indexes"):
        fit(echo(), x[:-1], y[1:])


DAYS = np.datetime64("2024-03-01", "us") + np.arange(12) * np.timedelta64(1, "D")


@pytest.mark.parametrize(
    "x",
    [
        pd.DataFrame({"t": DAYS, "a": Y, "b": Y}),
        pl.DataFrame({"t": DAYS, "a": Y, "b": Y}),
        pl.DataFrame({"t": DAYS.astype("M8[D]"), "a": Y, "b": Y}),
        pl.DataFrame({"t": DAYS - DAYS[0], "a": Y, "b": Y}),
        pl.DataFrame({"t": [dt.time(3)], "a": [0.0], "b": [0.0]}),
        [[DAYS[0].astype("M8[ns]"), 0.0, 0.0]],
    ],
)
def test_a_layer_never_counts_dates_in_some_unit(x, ard_prior):
    for call in (ard_prior.covariance, lambda x: fit(marginal(GPPriorBNN(ard_prior, 4)), x, Y)):
        with pytest.raises(TypeError, match="Convert dates"):
            call(x)


ZONED = pd.Series(DAYS).dt.tz_localize("UTC")


@pytest.mark.parametrize(
    ("fitted", "new"),
    [
        (DAYS, DAYS.astype("M8[s]")),
        (pd.DatetimeIndex(DAYS), pd.DatetimeIndex(DAYS).as_unit("ns")),
        (ZONED, ZONED.dt.tz_convert("Asia/Tokyo").dt.as_unit("ms")),
        (pl.Series(DAYS), pl.Series(DAYS).dt.cast_time_unit("ns")),
        (pl.Series(DAYS - DAYS[0]), pl.Series(DAYS - DAYS[0]).dt.cast_time_unit("ms")),
    ],
)
def test_dates_that_the_model_counts_come_in_the_fits_unit_and_zone(fitted, new, both):
    def days(t):
        t = t.dt.tz_localize(None) if isinstance(t, pd.Series) else t
        counts = np.array(t).astype("int64")
        return torch.tensor(counts % 10**12 / 86_400e6)

    for posterior in both(echo(days), fitted, Y):
        assert seen(posterior, new) == days(fitted).tolist() != days(new).tolist()


@pytest.mark.parametrize(
    ("fitted", "new"),
    [
        (DAYS.astype("M8[D]"), DAYS + np.timedelta64(6, "h")),
        (pd.Series(DAYS).dt.as_unit("s"), pd.Series(DAYS + np.timedelta64(1, "ms"))),
        (
            pl.DataFrame({"t": DAYS.astype("M8[D]")}),
            pl.DataFrame({"t": DAYS + np.timedelta64(1, "h")}),
        ),
        (pd.DatetimeIndex(DAYS), pd.DatetimeIndex(DAYS + np.timedelta64(1, "ns"))),
    ],
)
def test_dates_that_cannot_be_the_fits_are_refused_if_the_model_counts_in_units(fitted, new):
    def days(t):
        return torch.tensor((np.array(t) - DAYS[0]) / np.timedelta64(1, "D"))

    def is_late(t):
        """It is true for every date in any finer unit."""
        return torch.tensor(1.0 * (np.array(t).astype(int) > np.array(fitted).astype(int)[5]))

    assert seen(fit(echo(days), fitted, Y), new) == days(new).tolist()
    with pytest.raises(ValueError, match="cannot be stated in the fit's"):
        fit(echo(is_late), fitted, Y).predict(new)


def test_a_zone_on_one_side_is_refused():
    posterior = fit(echo(lambda t: torch.zeros(len(t))), pd.Series(DAYS), Y)
    with pytest.raises(ValueError, match=r"'us UTC'.*a time zone, or neither"):
        posterior.predict(ZONED)


EFFECTS = torch.tensor([10.0, 20.0, 30.0])
GROUPS = list("abc") * 4


def effects(group):
    if isinstance(group, pd.DataFrame | pl.DataFrame):
        group = group["group"]
    if isinstance(group, pd.Series | pl.Series):
        group = group.cat.codes if isinstance(group, pd.Series) else group.to_physical()
        group = torch.tensor(group.to_list())
    return EFFECTS[group.long()]


@pytest.mark.parametrize(
    "held_as",
    [
        lambda names, order: pd.Series(pd.Categorical(names, order)),
        lambda names, order: pd.DataFrame({"x": 0.0, "group": pd.Categorical(names, order)}),
        lambda names, order: pl.Series(names, dtype=pl.Enum(order)),
        lambda names, order: pl.DataFrame({"group": pl.Series(names, dtype=pl.Enum(order))}),
    ],
)
def test_categories_keep_the_fits_codes(held_as, both):
    for posterior in both(echo(effects), held_as(GROUPS, list("abc")), Y):
        for order in ("bc", "cba", "zbc"):
            assert seen(posterior, held_as(list("cb"), list(order))) == [30, 20]
        with pytest.warns(InputWarning, match=r"categories \['z'\]"), pytest.raises(IndexError):
            posterior.predict(held_as(["z"], ["z"]))


def test_polars_own_numbering_is_kept():
    def column(names, scope):
        return pl.Series(names, dtype=pl.Categorical(pl.Categories(scope)))

    posterior = fit(echo(effects), column(GROUPS, "fit"), Y)
    assert seen(posterior, column(list("cb"), "later")) == [30, 20]


def test_bins_keep_their_codes():
    bins = pd.Series(pd.cut(np.arange(12), [-1, 3, 7, 11]))
    assert seen(fit(echo(effects), bins, Y), bins[-1:].cat.remove_unused_categories()) == [30]


@pytest.mark.parametrize("names", [[7, 8, 9], [0.5, 1.0, 2.0], ["1", "3.1", "3.10"]], ids=str)
@pytest.mark.parametrize(
    ("held_as", "codes"),
    [
        (pd.Categorical, lambda held: held.codes),
        (pd.CategoricalIndex, lambda held: held.codes),
        (lambda names: pd.Series(names, dtype="category"), lambda held: held.cat.codes),
        (lambda names: pd.DataFrame({"g": pd.Categorical(names)}), lambda held: held.g.cat.codes),
    ],
)
def test_labels_that_spell_numbers_stay_labels(names, held_as, codes):
    model = echo(lambda held: EFFECTS[codes(held).tolist()])
    assert seen(fit(model, held_as(names * 4), Y), held_as(names[:0:-1])) == [30, 20]


@pytest.mark.parametrize("held_as", [pd.Series, pl.Series, lambda text: np.array(text, object)])
def test_text_reaches_the_model_as_text(held_as):
    model = echo(lambda text: torch.tensor([float(len(one)) for one in text]))
    assert seen(fit(model, held_as(["3.1", "3.10"] * 6), Y), held_as(["3.10", "3.1"])) == [4, 3]


def test_whole_labels_are_the_same_as_floats_but_not_as_text():
    posterior = fit(echo(effects), pd.Series([7, 8, 9] * 4, dtype="category"), Y)
    assert seen(posterior, pd.Series([9.0, 8.0], dtype="category")) == [30, 20]
    with pytest.raises(ValueError, match="several categories that are spelled '7'"):
        fit(echo(effects), pd.Series([7, "7", 9] * 4, dtype="category"), Y)


@pytest.mark.parametrize(
    "groups",
    [pd.Series(GROUPS, dtype="category"), pl.Series(GROUPS, dtype=pl.Enum(["a", "b", "c"]))],
)
def test_a_table_of_labels_is_split_with_the_rows(groups):
    def model(x, group, y=None):
        echo(lambda x: x + effects(group))(x, y)

    posterior = fit(model, Y, groups, Y, batch_size=4)
    expected = Y + EFFECTS.repeat(4).numpy()
    assert seen(posterior, Y, groups, batch_size=5) == pytest.approx(expected)


def test_the_code_of_a_missing_category_is_refused_where_it_indexes():
    groups = pd.Series(GROUPS, dtype="category")
    gap = groups.where(groups.index != 5)
    posterior = fit(echo(effects), codes := groups.cat.codes, Y)
    for call in (
        lambda: fit(echo(effects), gap.cat.codes, Y),
        lambda: fit(echo(effects), gap.cat.codes, Y, batch_size=2),
        lambda: fit(echo(effects), gap, Y),
        lambda: fit(echo(effects), gap.cat.codes.astype(float), Y, batch_size=2),
        lambda: nuts(by_level(lambda g, level: level[g]), gap.cat.codes, Y),
        lambda: fit(echo(lambda g: pyro.param("own", torch.zeros(3))[g]), gap.cat.codes, Y),
        lambda: posterior.predict(gap.cat.codes, batch_size=2),
        lambda: posterior.predict(gap.cat.codes.astype(float)),
    ):
        with pytest.raises(ValueError, match=r"indexes with -1.*missing category"):
            call()
    assert seen(fit(echo(), codes - 1, Y), codes[:3] - 1) == [-1, 0, 1]


def by_level(read, is_masked=False):
    def model(codes, y=None):
        level = pyro.sample("level", dist.Normal(torch.zeros(3), 1.0).to_event(1))
        with pyro.plate("data", len(codes)), pyro.poutine.mask(mask=(codes >= 0) | (not is_masked)):
            pyro.sample("y", dist.Normal(read(codes, level), 1.0), obs=y)

    return model


@pytest.mark.parametrize(
    "model",
    [
        by_level(lambda g, level: level[g], is_masked=True),
        by_level(lambda g, level: level[g].where(g != -1, 0)),
        by_level(lambda g, level: level[g] * (g >= 0)),
        by_level(lambda g, level: level[g % 3]),
        by_level(lambda g, level: level[0] + torch.tensor(np.ones(3).cumsum()[g.numpy()]), True),
    ],
)
def test_a_missing_code_whose_entry_the_model_discards_is_taken(model):
    codes = np.arange(12) % 4 - 1
    assert fit(model, codes, Y, batch_size=4).predict(codes)["y"].shape == (1, 12)


@pytest.mark.parametrize(
    "read",
    [
        lambda g, level: level[torch.tensor(-1)] * g,
        lambda g, level: level[torch.tensor([0, -1])].sum() * g,
        lambda g, level: level[torch.arange(len(g)) % 3 - 1] * g,
        lambda g, level: level[g.abs()] - level[g.abs() - 1],
    ],
    ids=["last", "ends", "lag", "previous"],
)
def test_a_models_own_negative_index_is_no_missing_code(read):
    signs = np.arange(12) % 3 - 1
    assert fit(by_level(read), signs, Y).predict(signs)["y"].shape == (1, 12)


def test_a_missing_code_is_followed_through_the_models_steps():
    model = by_level(lambda g, level: level[torch.stack([g, g], 1).int()[:, 0].clone()])
    with pytest.raises(ValueError, match="indexes with -1"):
        fit(model, np.arange(12) % 3 - 1, Y)


def test_observed_categories_are_their_numbers_and_not_their_codes():
    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Bernoulli(logits=pyro.param("b", torch.zeros(())) + x), obs=y)

    plain = pd.Series((Y > 0).astype(int))
    labels = plain.astype(pd.CategoricalDtype([1, 0]))
    found = fit(model, Y, labels).log_predictive(Y, labels, batch_size=5)
    torch.testing.assert_close(found, fit(model, Y, plain).log_predictive(Y, plain))


@pytest.mark.parametrize("held_as", [pd.Series, pl.Series, lambda text: np.array(text, object)])
def test_a_layer_never_reads_text_as_numbers(held_as, rbf_prior):
    with pytest.raises(TypeError, match="must be numeric"):
        GPPriorBNN(rbf_prior, 4)(held_as(["3.1", "3.10"]))


def test_a_missing_code_late_in_a_loader_is_refused():
    batches = [(np.full(600, code), np.zeros(600)) for code in (0, 1, 2, 0, -1)]
    with pytest.raises(ValueError, match="indexes with -1"):
        svi(echo(effects), DataLoader(batches, batch_size=None), num_steps=6, num_samples=1)


@pytest.mark.parametrize("shapes", [[(-1,), (-1, 1)], [(-1, 1), (-1,)]])
def test_one_column_takes_the_fits_rank(shapes, both):
    fitted, new = (Y.reshape(shape) for shape in shapes)
    for posterior in both(echo(), fitted, Y):
        assert seen(posterior, new) == fitted.tolist()


@pytest.mark.parametrize("new", [X[0], X[:, :1], X[None]])
def test_another_shape_that_may_broadcast_is_refused(new):
    posterior = fit(echo(lambda x: x - torch.arange(3)), X, Y)
    with pytest.raises(ValueError, match=r"the fit's had \(12, 3\)"):
        posterior.predict(new)


def test_one_column_is_fine_where_the_model_takes_any_number():
    assert seen(fit(echo(lambda x: x.cumsum(1)), X, Y), X[:, :1]) == X[:, :1].tolist()


def test_another_dtype_is_converted_where_nothing_is_lost():
    halves = fit(echo(lambda x: x + x.new_tensor(0.5)), Y, Y)
    assert seen(halves, np.arange(2)) == [0.5, 1.5]
    flipped = fit(echo(lambda flag: (~flag).float()), Y > 0, Y)
    assert seen(flipped, np.array([0, 1])) == [1, 0]
    indexed = fit(echo(lambda code: EFFECTS[code]), np.arange(12) % 3, Y)
    assert seen(indexed, np.array([True, False, True])) == [20, 10, 20]
    assert seen(fit(echo(), np.arange(12), Y), np.array([0.25])) == [0.25]


def test_another_dtype_that_rounds_warns():
    with pytest.warns(InputWarning, match="rounds the fractions in its argument 'x'"):
        fit(echo(effects), np.arange(12) % 3, Y).predict(np.array([0.9]))
    posterior = fit(echo(lambda t: t - 1.7e9), seconds := 1.7e9 + np.arange(12), Y)
    with pytest.warns(InputWarning, match="float32, which has rounded"):
        posterior.predict(seconds.astype("float32"))


def test_targets_that_a_float32_mean_would_round_are_refused(rbf_prior):
    f = GPPriorBNN(rbf_prior, 4)
    with pytest.raises(ValueError, match="'y' need float64"):
        fit(echo(lambda x: 1e7 + f(x)), np.arange(12), 1e7 + Y)


def test_a_marginal_keeps_the_digits_of_its_loc(rbf_prior):
    f, x = GPPriorBNN(rbf_prior, 8, freeze_hidden=True), np.arange(12)
    level = f.marginal(x, 0.1, loc=1e7 + 0.4).log_prob(torch.tensor(1e7 + 0.4 + Y))
    assert level.item() == pytest.approx(f.marginal(x / 1, 0.1).log_prob(torch.tensor(Y)).item())


def test_columns_in_another_order_than_the_domains_are_refused(tmp_path):
    (prior := transfer(rbf(ard_num_dims=2), frame("ab"))).save(tmp_path / "prior")
    stored = LearnedPrior.load(FILES / "v3" / "prior_named.safetensors")
    for one in (prior, LearnedPrior.load(tmp_path / "prior"), stored):
        fit(model := marginal(GPPriorBNN(one, 4)), frame("ab"), Y)
        with pytest.raises(ValueError, match=r"domain of its prior had \['a', 'b'\]"):
            fit(model, frame("ba"), Y)


def test_a_further_column_that_shifts_the_fits_is_refused():
    posterior = fit(echo(lambda x: x[:, 0]), frame("ab"), Y)
    with pytest.raises(ValueError, match="neither names nor positions"):
        posterior.predict(frame("cab"))


def test_numpyros_layer_reads_frames_as_its_first(ard_prior):
    pytest.importorskip("numpyro")
    from pyro_gpprior.numpyro import GPPriorBNN

    f = GPPriorBNN(ard_prior, 4, freeze_hidden=True)

    def values(x):
        return f.marginal(x, 0.2).features.tolist()

    assert values(frame("abc")) == values(X)
    with pytest.warns(InputWarning, match="order of this layer's first frame"):
        assert values(frame("cab", pl)) == values(X)
    with pytest.raises(ValueError, match="float32 rounds"):
        (fn := f.marginal(X, 0.2, loc=1e7)).residual(1e7 + Y, fn.loc)


def test_a_shard_takes_the_first_ranks_order():
    ranks = SimpleNamespace(count=1, gather=lambda own: [Arguments.of([frame("abc")], {}).columns])
    data, _ = read_rows([frame("cab")], None, None, None, ranks)
    assert data.inputs.tolist() == X.tolist()
