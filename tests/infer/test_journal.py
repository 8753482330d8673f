"""A search that was stopped goes on from where it was, to the very same result."""

import signal
from contextlib import suppress

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_gpprior import GPPriorBNN
from pyro_gpprior.infer.svi.nested_fit import NestedFit
from pyro_gpprior.latent.marginal import Marginal
from tests.helpers import svi

pytestmark = pytest.mark.filterwarnings("ignore::pyro_gpprior.PosteriorWarning")


@pytest.mark.parametrize(
    "likelihood", [lambda f: dist.Normal(f, 0.5), lambda f: dist.Poisson(f.exp())]
)
def test_a_resume_repeats_few_evaluations(likelihood, rbf_prior, data, tmp_path, monkeypatch):
    scale = dist.LogNormal(0.0, 0.5)
    f = GPPriorBNN(rbf_prior, "auto", name="f", lengthscale=scale, outputscale=scale)
    evaluate, search, state = Marginal.__call__, NestedFit.search, {}

    def model(x, y):
        with pyro.plate("rows", len(x)):
            pyro.sample("y", likelihood(f(x)), obs=y)

    def counted(*args, **kwargs):
        state["count"] += 1
        if state["count"] == state["stop"]:
            signal.raise_signal(signal.SIGINT)
        return evaluate(*args, **kwargs)

    def searched(*args):
        found, state["searched"] = search(*args), state["count"]
        return found

    def fit(stop=None, **options):
        state.update(count=0, stop=stop)
        posterior = svi(model, data[0], (2 * data[1]).exp().round(), num_samples=20, **options)
        return posterior, state["searched"]

    monkeypatch.setattr(Marginal, "__call__", counted)
    monkeypatch.setattr(NestedFit, "search", searched)
    whole, count = fit()
    for stop in count - 2, 3:  # The second falls while it is catching up.
        with suppress(KeyboardInterrupt):
            assert "unfinished" in fit(stop, checkpoint=tmp_path / "fit")[0].method
    resumed, rest = fit(checkpoint=tmp_path / "fit")
    assert rest < count / 2 and resumed.method == whole.method
    torch.testing.assert_close(resumed.samples, whole.samples, rtol=0, atol=0)
