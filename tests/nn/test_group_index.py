"""A layer with ``num_groups``, under stock Pyro."""

import numpy as np
import pandas as pd
import polars as pl
import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch import kernels
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal

from pyro_gpprior import GPPriorBNN
from tests.helpers import assert_covariance, cached_transfer, gram, rbf

X = torch.tensor([-1.0, 0.0, -1.0, 0.5, -1.0, 0.0])


def test_groups_old_and_new_are_independent_draws_of_the_prior(rbf_prior):
    f, index = GPPriorBNN(rbf_prior, 32, num_groups=2), torch.tensor([1, 1, 0, 900, 900, 2])
    with pyro.plate("draws", 6000, dim=-2):
        draws = f(X, group=index)
    assert_covariance(draws, gram(rbf(), X.double()) * (index[:, None] == index))


@given(
    st.lists(st.integers(0, 2), min_size=6, max_size=6),
    st.sampled_from([None, 2]),
    st.sampled_from([(), (4,)]),
    st.booleans(),
)
@settings(max_examples=16)
def test_each_row_is_a_plain_layer_with_its_groups_weights(index, outputs, plates, is_frozen):
    prior = cached_transfer(rbf() + kernels.ConstantKernel() + kernels.LinearKernel(), (-3, 3))
    options = {"output_dim": outputs, "freeze_hidden": is_frozen, "name": "f"}
    grouped, plain = (
        GPPriorBNN(prior, 12, num_groups=3, **options),
        GPPriorBNN(prior, 12, **options),
    )

    def parts(f, **group):
        with pyro.plate_stack("plates", plates, -2):
            return torch.stack(f.components(X, **group))

    trace = poutine.trace(parts).get_trace(grouped, group=index)
    sites = {k: s["value"] for k, s in trace.nodes.items() if k.startswith("f.")}
    axis = -2 if outputs else -1
    for row, group in enumerate(index):
        own = {k: v.select(axis - 1, group) if "output" in k else v for k, v in sites.items()}
        wanted = poutine.condition(parts, own)(plain).select(axis, row)
        torch.testing.assert_close(trace.nodes["_RETURN"]["value"].select(axis, row), wanted)


CODES = [2, 0, 1, 1, 0, 2]


@pytest.mark.parametrize(
    "index",
    [
        np.array(CODES, dtype="int8"),
        torch.tensor(CODES, dtype=torch.uint8),
        torch.tensor(CODES).double()[:, None],
        pd.Series(CODES, dtype="Int64"),
        pd.Series(list("cabbac"), dtype="category").cat.codes,
        pl.Series(CODES, dtype=pl.UInt32),
    ],
)
def test_an_index_may_come_in_any_container(rbf_prior, index):
    f = GPPriorBNN(rbf_prior, 8, num_groups=3).sample_function()
    wanted = torch.stack([f(X, group=group)[row] for row, group in enumerate(CODES)])
    assert f(X, group=index).equal(wanted)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (None, r"num_groups=3.*group=index"),
        ([0, 1, -1, 0, 0, 0], "is -1 in row 2"),
        ([0, 1.5, 1, 0, 0, 0], "is 1.5 in row 1"),
        (pd.Series([0, 1, None, 0, 0, 0], dtype="Int64"), "is nan in row 2"),
        ([0, 1, float("inf"), 0, 0, 0], "is inf in row 2"),
        (list("abcabc"), "must hold integers.*cat.codes"),
        (pd.Series(list("abcabc")), "must hold integers.*cat.codes"),
        ([0, 1], r"shape \(2,\), but x has 6 rows"),
    ],
)
def test_a_bad_index_is_refused(rbf_prior, index, message):
    with pytest.raises((ValueError, TypeError), match=message):
        GPPriorBNN(rbf_prior, 8, num_groups=3)(X, group=index)


def test_groups_are_refused_where_they_mean_nothing(rbf_prior):
    with pytest.raises(ValueError, match="num_groups=k"):
        GPPriorBNN(rbf_prior, 8)(X, group=CODES)
    with pytest.raises(ValueError, match="marginal does not take groups"):
        GPPriorBNN(rbf_prior, 8, num_groups=3).marginal(X, 0.1, group=CODES)
    with pytest.raises(ValueError, match="num_groups must be at least 1"):
        GPPriorBNN(rbf_prior, num_groups=0)
    with pytest.raises(ValueError, match="over the limit"):
        GPPriorBNN(rbf_prior, num_groups=10**9)


@pytest.mark.parametrize("parallel", [False, True])
def test_stock_pyro_predicts_a_new_group_but_does_not_fit_one(rbf_prior, parallel):
    f = GPPriorBNN(rbf_prior, 16, num_groups=2, freeze_hidden=True)

    def model(x, index, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x, group=index), 0.01), obs=y)

    svi = SVI(model, guide := AutoNormal(model), pyro.optim.Adam({}), Trace_ELBO())
    with pytest.raises(ValueError, match="num_groups=2, but is being fitted to the group 2"):
        svi.step(X, CODES, X)
    predictive = Predictive(model, guide=guide, num_samples=300, parallel=parallel)
    old, new, again = predictive(torch.zeros(3), torch.tensor([0, 5, 5]))["y"].view(300, 3).T
    assert old.std() < 0.3 and abs(new.std() - 1) < 0.2 and (new - again).std() < 0.03
