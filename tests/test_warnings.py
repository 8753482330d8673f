import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoDelta

import pyro_gpprior
from pyro_gpprior import GPPriorBNN
from tests.helpers import normal_mean, rbf, regression, svi, transfer


def test_warnings_can_be_told_apart_by_class(rbf_prior, data):
    f = GPPriorBNN(rbf_prior, 4, lengthscale=dist.LogNormal(0.0, 1.0))
    quick = {"num_steps": 1, "num_samples": 1}
    with pytest.warns(UserWarning) as caught:
        transfer(rbf(), (-3, 3), activation="relu", num_steps=1)
        svi(regression(f), data[0], 1e4 + data[1], batch_size=10, **quick)
        svi(regression(GPPriorBNN(rbf_prior, 2)), *data, **quick)
        svi(normal_mean, torch.zeros(100_001), guide=AutoDelta(normal_mean), **quick)
    found = {str(one.message)[:13]: one.category for one in caught}
    assert found["The fit is po"] is pyro_gpprior.PriorWarning
    assert found["The values of"] is pyro_gpprior.InputWarning
    assert found["The width of "] is pyro_gpprior.PosteriorWarning
    assert found["Every step wi"] is pyro_gpprior.PerformanceWarning
    assert {one.filename for one in caught} == {__file__}
    assert all(issubclass(category, pyro_gpprior.GPPriorWarning) for category in found.values())


def test_warnings_point_at_the_users_line_through_pyro_and_progress_bars(data):
    with pytest.warns(pyro_gpprior.PriorWarning, match="poor"):
        prior = transfer(rbf(), (-3, 3), activation="tanh", num_steps=1)
    f = GPPriorBNN(prior, 64)
    posterior = svi(regression(f), *data, num_steps=1, num_samples=1)
    with pytest.warns(pyro_gpprior.PriorWarning) as caught:
        f(data[0], lengthscale=2.0)
        posterior.predict(data[0] + 20)
    assert [one.filename for one in caught] == [__file__] * 2
