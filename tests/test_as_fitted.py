"""Prediction runs the model that was fitted, from a live posterior and from a loaded one."""

import copy
import enum
import threading

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.contrib.autoname import scope
from pyro.nn import PyroModule
from torch import nn

from pyro_gpprior import GPPriorBNN, InputWarning, Posterior
from tests.helpers import marginal, nuts, svi
from tests.test_stored_files import header
from tests.test_tables import both, echo, fit, seen  # noqa: F401

X = torch.linspace(2, 12, 10)
Y = X.sin()
ONE = torch.ones(1)


def with_option(read=lambda factor: factor, default=1.0):
    def model(x, y=None, factor=default):
        echo(lambda x: x * (1.0 if factor is None else read(factor)))(x, y)

    return model


class Kind(enum.IntEnum):
    TRIPLE = 3


@pytest.mark.parametrize(
    ("value", "read"),
    [
        (3, float),
        ("3", float),
        (np.float32(3), float),
        (torch.tensor(3.0), float),
        (np.array([1.0, 2.0]), sum),
        ({"parts": (1, torch.tensor(2.0))}, lambda value: sum(value["parts"])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_an_option_that_is_left_out_has_the_fits_value(value, read, both):  # noqa: F811
    model = with_option(read)
    for posterior in (
        *both(model, X, Y, value),
        *both(model, X, Y, model_kwargs={"factor": value}),
    ):
        assert seen(posterior, ONE) == seen(posterior, ONE, ONE) == [3]
        assert seen(posterior, ONE, None, None) == [1]
        assert seen(posterior, ONE, model_kwargs={"factor": None}) == [1]


def test_none_is_an_option_too(both):  # noqa: F811
    for posterior in both(with_option(default=5.0), X, Y, None):
        assert seen(posterior, ONE) == [1]


def test_options_pass_through_handlers_and_open_signatures():
    scoped = fit(scope(with_option(), prefix="a"), X, Y, 3.0)
    assert scoped.predict(ONE)["a/seen"].item() == 3
    assert scoped.predict(ONE, None, 2.0)["a/seen"].item() == 2
    posterior = fit(lambda *a, **k: with_option()(*a, **k), X, Y, model_kwargs={"factor": 3.0})
    assert seen(posterior, ONE) == [3]
    with pytest.warns(InputWarning, match="factor"):
        assert seen(posterior, ONE, None, 2.0) == [2]


@pytest.mark.parametrize(
    ("value", "read"),
    [
        (lambda: 3, lambda function: function()),
        (dist.Normal(3.0, 1.0), lambda prior: prior.mean),
        (np.timedelta64(3, "ns"), lambda span: span / np.timedelta64(1, "ns")),
        (Kind.TRIPLE, int),
    ],
)
def test_an_option_that_no_file_can_hold_is_asked_for(value, read, both):  # noqa: F811
    live, loaded = both(with_option(read, None), X, Y, value)
    assert seen(live, ONE) == seen(loaded, ONE, None, value) == [3]
    with pytest.raises(ValueError, match=r"'factor'.*model_kwargs"):
        loaded.predict(ONE)


@pytest.mark.parametrize("transform", [lambda y: y, lambda y: y if y is None else 2 * y])
def test_rows_that_are_left_out_warn_unless_they_are_targets(transform, both, tmp_path):  # noqa: F811
    def model(x, offset=None, y=None):
        echo(lambda x: x if offset is None else x + offset)(x, transform(y))

    for posterior in both(model, X, model_kwargs={"offset": -X, "y": Y}):
        assert seen(posterior, ONE, ONE) == [2]
        with pytest.warns(InputWarning, match=r"arguments \['offset'\]"):
            assert seen(posterior, ONE) == [1]
    assert "options" not in header(tmp_path / "fit")[1]


def test_a_count_of_the_training_rows_is_not_reused():
    def model(x, y=None, rows=None):
        echo(lambda x: x.expand(rows or len(x)))(x, y)

    assert seen(fit(model, X, Y, len(X)), ONE) == [1]


def test_plain_options_are_saved_in_the_skeleton_alone(both, tmp_path):  # noqa: F811
    both(with_option(), X, Y, 3.0)
    assert "options" not in header(tmp_path / "fit")[1]


class Wrapper(PyroModule):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, y=None):
        echo(lambda x: self.net(x[:, None]))(x, y)


REACHED_BY = {
    "closure": lambda net: echo(lambda x: net(x[:, None])),
    "pyro.module": lambda net: echo(lambda x: pyro.module("net", net)(x[:, None])),
    "PyroModule": Wrapper,
    "method": lambda net: Wrapper(net).forward,
}


def network():
    return nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))


@pytest.mark.parametrize("way", REACHED_BY)
@pytest.mark.parametrize("is_training", [True, False])
def test_a_rebuilt_module_predicts_as_the_fitted_one_and_stays_as_it_is(way, is_training, tmp_path):
    net, rebuilt = network(), network().train(is_training)
    (posterior := fit(REACHED_BY[way](net), X, Y)).save(tmp_path / "fit")
    wanted = seen(posterior, X[:3])
    before = copy.deepcopy(rebuilt.state_dict())
    loaded = Posterior.load(tmp_path / "fit", REACHED_BY[way](rebuilt))
    assert seen(loaded, X[:3]) == wanted
    torch.testing.assert_close(rebuilt.state_dict(), before, rtol=0, atol=0)
    assert rebuilt[1].training is is_training


@pytest.mark.parametrize("is_tracking", [True, False])
def test_new_rows_are_normalised_by_the_training_rows(is_tracking):
    norm = nn.BatchNorm1d(1, affine=False, track_running_stats=is_tracking)
    posterior = fit(model := REACHED_BY["closure"](norm), X, Y)
    fit(model, 5 * X, Y)
    wanted = (X[:1] - X.mean()) / X.std(correction=0)
    torch.testing.assert_close(posterior.predict(X[:1])["seen"].flatten(), wanted)


def test_statistics_that_differ_by_draw_are_not_held():
    norm = nn.BatchNorm1d(1, affine=False)
    model = echo(lambda x: norm(x[:, None] * pyro.sample("scale", dist.LogNormal(0.0, 1.0))))
    posterior = svi(model, X, Y, num_steps=2, num_samples=3)
    with pytest.warns(InputWarning, match="BatchNorm1d.* depends on the other rows"):
        drawn = posterior.predict(X)["seen"]
    torch.testing.assert_close(drawn.std(1, correction=0), torch.ones(3, 1), atol=1e-3, rtol=0)


def test_a_module_that_was_fitted_in_eval_mode_predicts_in_it():
    dropout = nn.Dropout().eval()
    posterior = fit(echo(dropout), X, Y)
    dropout.train()
    assert seen(posterior, X) == X.tolist() and dropout.training


def test_what_the_model_sets_in_each_run_is_left_to_it():
    linear = nn.Linear(1, 1, bias=False).requires_grad_(False)

    def read(x):
        linear.weight.data = pyro.sample("slope", dist.Normal(0.0, 1.0)).reshape(1, 1)
        return linear(x[:, None])

    posterior = svi(echo(read), X, Y, num_steps=2, num_samples=3)
    assert posterior.predict(ONE)["seen"].flatten().equal(posterior.samples["slope"])


class Centre(nn.Module):
    """Takes its centre from the first rows that it sees."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", None)

    def forward(self, x):
        self.centre = x.mean() if self.centre is None else self.centre
        return x - self.centre


def test_a_buffer_that_the_first_run_fills_is_kept(tmp_path):
    fit(echo(Centre()), X, Y).save(tmp_path / "fit")
    assert seen(Posterior.load(tmp_path / "fit", echo(Centre())), ONE) == pytest.approx([-6])


def test_modules_that_cannot_be_told_apart_warn():
    first, second = Centre(), Centre()
    posterior = fit(lambda x, y=None: echo(second)(x, y if y is None else first(y)), X, Y)
    with pytest.warns(InputWarning, match="fewer modules Centre"):
        posterior.predict(X)


def test_a_module_of_another_class_warns(tmp_path):
    class Renamed(Centre):
        pass

    fit(echo(Centre()), X, Y).save(tmp_path / "fit")
    with pytest.warns(InputWarning, match="modules .*Centre.* calls .*Renamed"):
        Posterior.load(tmp_path / "fit", echo(Renamed())).predict(X)


def test_another_threads_module_is_not_the_models(both, tmp_path):  # noqa: F811
    def read(x):
        (thread := threading.Thread(target=Centre(), args=[x])).start()
        thread.join()
        return x

    both(echo(lambda x: read(x).clone()), X, Y)
    assert "modules" not in header(tmp_path / "fit")[1]


def test_exact_draws_are_saved(rbf_prior, tmp_path):
    model = marginal(GPPriorBNN(rbf_prior, 8, name="f", freeze_hidden=True))
    (posterior := nuts(model, X, Y, num_samples=4)).save(tmp_path / "fit")
    loaded = Posterior.load(tmp_path / "fit", model)
    torch.testing.assert_close(loaded.predict(X), posterior.predict(X), rtol=0, atol=0)
    assert loaded.summary().equals(posterior.summary())


def test_unusual_values_are_saved(both):  # noqa: F811
    def model(x, y=None, huge=0, label=""):
        pyro.deterministic("wave", torch.fft.fft(x.double())[:1].conj().expand(len(x)))
        pyro.deterministic("none", x[:0])
        table = pyro.param("table", torch.tensor([2.0, torch.nan]))
        echo(lambda x: table[0] * x)(x, y)

    rows = {"batch_size": 5, "row_args": np.arange(2)}
    live, loaded = both(model, X, Y, 10**30, np.str_("é"), **rows)
    torch.testing.assert_close(loaded.predict(X), live.predict(X), rtol=0, atol=0)
