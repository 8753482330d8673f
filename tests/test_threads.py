"""Calls from several threads give what they give one after another."""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroParam
from pyro.poutine.runtime import am_i_wrapped

from pyro_gpprior import GPPriorBNN
from pyro_gpprior._util.pyro_compat import whole_plates
from tests.helpers import nuts, rbf, regression, svi, transfer


@pytest.fixture(autouse=True)
def _frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.filterwarnings("ignore::pyro_gpprior.PosteriorWarning")
def test_fits_and_predictions_share_a_model_across_threads(rbf_prior, data, few_sets):
    (x, y), f = data, GPPriorBNN(rbf_prior, "auto", name="f", lengthscale=dist.LogNormal(0.0, 1.0))
    model, short = regression(f, None), {"num_samples": 4, "warmup_steps": 4, "max_tree_depth": 2}
    posterior = svi(model, x, y, num_samples=20)
    function = posterior.function("f")

    def slopes():
        at = x.clone().requires_grad_()
        return torch.autograd.grad(function(at).sum(), at)

    def new_layer():
        own = GPPriorBNN(rbf_prior, 8, freeze_hidden=True, lengthscale=PyroParam(torch.ones(())))
        return svi(regression(own), x, y, num_samples=5).params

    calls = [
        lambda: svi(model, x, -y, num_samples=20).samples,
        lambda: nuts(model, x, y, **short).samples,
        lambda: transfer(rbf(), (-2, 2)).covariance(x),
        lambda: posterior.update(x + 0.1, y).samples,
        new_layer,
        *[lambda: posterior.predict(x), lambda: posterior.log_predictive(x, y), slopes] * 3,
        *[lambda: torch.tensor(f(x).shape)] * 3,
    ]
    wanted, filters = [call() for call in calls], list(warnings.filters)
    with ThreadPoolExecutor(6) as pool:
        torch.testing.assert_close(list(pool.map(lambda call: call(), calls)), wanted)
    assert warnings.filters == filters and not am_i_wrapped()


def test_another_threads_plate_still_subsamples():
    def rows():
        return len(pyro.plate("data", 10, subsample_size=3).indices)

    with ThreadPoolExecutor(1) as pool, whole_plates():
        assert (rows(), pool.submit(rows).result()) == (10, 3)
