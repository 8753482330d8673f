"""Prediction is of the model that was fitted, on all the rows, or it says that it is not."""

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_gpprior import InputWarning
from tests.helpers import svi

pytestmark = pytest.mark.filterwarnings("ignore::pyro_gpprior.PosteriorWarning")
QUICK = {"num_steps": 1, "num_samples": 3}


def through(feature):
    """Only the observations' distribution shows what it does with the rows."""

    def model(x, y=None):
        mean = pyro.sample("slope", dist.Normal(0.0, 1.0)) * feature(x)
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(mean, 1.0), obs=y)

    return model


@pytest.mark.parametrize("rows", [12, 1000])
@pytest.mark.parametrize(
    "feature", [lambda x: x - x.mean(), lambda x: x.cumsum(0), lambda x: x.roll(1), len]
)
def test_batches_refuse_a_model_that_couples_its_rows(feature, rows):
    x = torch.linspace(0, 1, rows)
    posterior = svi(through(feature), x, x, **QUICK)
    with pytest.raises(ValueError, match=r"couples its rows.*Leave out batch_size"):
        posterior.predict(x, batch_size=5)
    with pytest.raises(ValueError, match="couples its rows"):
        posterior.log_predictive(x, x, batch_size=5)


def test_batches_accept_noise_of_the_models_own():
    x = torch.linspace(0, 1, 12)
    posterior = svi(through(torch.nn.Dropout()), x, x, **QUICK)
    assert posterior.predict(x, batch_size=5)["y"].shape == (3, 12)


def looked_up(kind, table, y=None):
    base = pyro.sample("base", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(kind)):
        mean = pyro.deterministic("mean", base + table[kind])
        pyro.sample("y", dist.Normal(mean, 1.0), obs=y)


@pytest.mark.parametrize("kinds", [2, 8])
def test_a_table_as_long_as_the_rows_is_not_sliced(kinds):
    kind, table = torch.arange(20) % 8, torch.arange(8.0)
    posterior, new = svi(looked_up, kind, table, table[kind], **QUICK), torch.arange(8) % kinds
    wanted = posterior.samples["base"][:, None] + table[new]
    torch.testing.assert_close(posterior.predict(new, table, batch_size=4)["mean"], wanted)
    with pytest.raises(ValueError, match=r"table.*Leave out batch_size"):  # The fit had no such.
        posterior.predict(kind[:10] % kinds, torch.arange(10.0), batch_size=5)


def test_a_latent_without_draws_is_named():
    def model(x, y=None, drifts=False):
        drift = pyro.sample("drift", dist.Normal(0.0, 1.0)) if drifts else 0.0
        through(lambda x: x + drift)(x, y)

    posterior = svi(model, x := torch.ones(6), x, **QUICK)
    with pytest.warns(InputWarning, match=r"no draws of \['drift'\]"):
        posterior.predict(x, None, True)
    with pytest.raises(ValueError, match="batch_size"):  # Each batch would get its own drift.
        posterior.predict(x, None, True, batch_size=2)


@pytest.mark.parametrize("feature", [lambda x: x - x.mean(), lambda x: x.cumsum(0), len])
def test_minibatches_refuse_to_fit_a_model_that_couples_its_rows(feature):
    x = torch.linspace(0, 1, 40)
    with pytest.raises(ValueError, match=r"'y' depends on the rows beside it.*drop batch_size"):
        svi(through(feature), x, x, batch_size=10, **QUICK)
    assert len(svi(through(feature), x, x, batch_size=40, **QUICK).losses) == 1


@pytest.mark.parametrize("module", [torch.nn.BatchNorm1d(1), torch.nn.AlphaDropout()])
def test_minibatches_accept_what_is_meant_to_act_on_a_batch(module):
    x, model = torch.linspace(0, 1, 40), through(lambda x: module(x[:, None])[:, 0])
    assert len(svi(model, x, x, batch_size=10, **QUICK).losses) == 1


def lagged(x):
    return torch.cat([torch.zeros(365), x])[: len(x)]


@pytest.mark.parametrize(
    ("feature", "rows", "size"),
    [(lambda x: x / x.abs().max(), 600, 100), (lagged, 600, 100), (lagged, 40_000, 300)],
)
def test_batches_refuse_a_coupling_that_a_few_rows_hide(feature, rows, size):
    x = torch.linspace(-2, 2, rows)
    posterior = svi(through(feature), x[:20], x[:20], **QUICK)
    with pytest.raises(ValueError, match="couples its rows"):
        posterior.predict(x, batch_size=size)


def test_batches_refuse_a_maximum_that_changes_far_into_the_rows():
    x = torch.ones(40_000).index_fill(0, torch.tensor(33_333), 2.0)
    posterior = svi(through(lambda x: x / x.max()), x[:20], x[:20], **QUICK)
    with pytest.raises(ValueError, match="couples its rows"):
        posterior.predict(x, batch_size=10_000)


def test_the_comparison_of_batches_spares_the_memory():
    lengths = []

    def costly(x):
        lengths.append(len(x))
        return x.diag().sum(0)

    x = torch.linspace(0, 1, 5000)
    posterior = svi(through(costly), x[:20], x[:20], **QUICK)
    assert posterior.predict(x, batch_size=500)["y"].shape == (3, 5000)
    assert max(lengths) < 5000


def test_a_parameter_without_a_value_is_named():
    def model(x, y=None, name="level"):
        through(lambda x: x + (pyro.param(name, torch.zeros(())) if name else 0))(x, y)

    posterior = svi(model, x := torch.ones(6), x, **QUICK)
    with pytest.warns(InputWarning, match=r"no values of the parameters \['offset'\]"):
        posterior.predict(x, None, "offset")
    posterior.predict(x, None, "")  # One that goes unused gets no warning.


def test_an_argument_may_be_sparse():
    def model(x, matrix, y=None):
        through(lambda x: pyro.deterministic("sum", x + matrix.sum()))(x, y)

    posterior = svi(model, x := torch.ones(6), matrix := torch.eye(3).to_sparse(), x, **QUICK)
    for size in None, 4:
        assert posterior.predict(x, matrix, batch_size=size)["sum"].unique().tolist() == [4]
