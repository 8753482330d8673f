"""Named terms and amplitudes, from the transfer to a fit's pictures."""

import matplotlib
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch import kernels as gk
from pyro.contrib.gp import kernels as pk

from pyro_gpprior import GPPriorBNN, Posterior, plots
from tests.helpers import (
    NOISE,
    assert_matches,
    error,
    gram,
    rbf,
    regression,
    scaled,
    svi,
    transfer,
)
from tests.test_plots import band_edges

matplotlib.use("agg")

# Most rows are on the left, so a mean over them is not one over a grid.
X = 6 * torch.linspace(0, 1, 25, dtype=torch.float64) ** 2 - 3
Y = 0.5 * X + (2 * X).sin()


def trend():
    return rbf(4.0) + gk.LinearKernel().double()


@pytest.fixture(scope="module")
def prior():
    return transfer({"trend": trend(), "wiggle": scaled(rbf(0.7), 0.5)}, (-3, 3))


def test_each_term_has_its_own_hyperparameters(prior):
    names = (
        "trend_lengthscale trend_variance trend_outputscale wiggle_outputscale wiggle_lengthscale"
    )
    assert list(prior.hyperparameters) == names.split()
    assert [b.label for b in prior.report.blocks] == ["trend: RBF", "trend: Linear", "wiggle: RBF"]
    wanted = 9 * gram(trend(), X) + 4 * gram(rbf(0.3), X)
    found = prior.covariance(X, trend_amplitude=3.0, wiggle_outputscale=4.0, wiggle_lengthscale=0.3)
    assert error(found, wanted) < 1e-3


def test_terms_may_be_pyros_and_may_be_conditioned():
    def terms(scale):
        return {"a": pk.Linear(1), "b": scaled(gk.LinearKernel(), scale)}

    prior = transfer(terms, (-3, 3), condition_on={"scale": (1, 4)})
    wanted = X.outer(X) * (4 + 3 * gk.LinearKernel().variance.item())
    assert error(prior.covariance(X, a_amplitude=2.0, scale=3.0), wanted) < 1e-5


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({}, "empty"),
        *(({name: rbf()}, "cannot be named") for name in ("a b", "_a", "class", "hidden", 0)),
        ({"a": {"b": rbf()}}, "'a' must be a GPyTorch or Pyro kernel"),
        ({"a": gk.MultitaskKernel(rbf(), 2)}, "of one output"),
    ],
)
def test_bad_terms_are_named(terms, message):
    with pytest.raises((TypeError, ValueError), match=message):
        transfer(terms, (-3, 3))


def test_an_amplitude_is_a_site_whose_square_is_the_variance(prior):
    f = GPPriorBNN(prior, 12, name="f", wiggle_amplitude=dist.HalfNormal(1.0))
    trace = pyro.poutine.trace(f.components).get_trace(X)
    parts, amplitude = (trace.nodes[k]["value"] for k in ("_RETURN", "f.wiggle_amplitude"))
    plain = pyro.poutine.replay(GPPriorBNN(prior, 12, name="f"), trace)
    assert parts._fields == ("trend", "wiggle")
    torch.testing.assert_close(parts.trend, plain(X, wiggle_outputscale=0.0))
    torch.testing.assert_close(sum(parts), plain(X, wiggle_outputscale=amplitude.double() ** 2))


def test_an_amplitude_beside_its_outputscale_raises(rbf_prior):
    f = GPPriorBNN(rbf_prior, 4, outputscale=2.0)
    for call in (
        lambda: GPPriorBNN(rbf_prior, amplitude=1.0, outputscale=1.0),
        lambda: f(X, amplitude=1.0),
        lambda: setattr(f, "amplitude", 1.0),
        lambda: rbf_prior.covariance(X, amplitude=1.0, outputscale=1.0),
    ):
        with pytest.raises(ValueError, match="amplitude, the sd, or outputscale, the variance"):
            call()
    with pytest.raises(ValueError, match="amplitude must be positive"):
        GPPriorBNN(rbf_prior, amplitude=dist.Normal(0.0, 1.0))


def test_numpyro_has_the_same_terms_and_amplitudes(prior):
    jax, numpyro = map(pytest.importorskip, ("jax", "numpyro"))
    from pyro_gpprior.numpyro import GPPriorBNN as JaxLayer

    f = GPPriorBNN(prior, 6, freeze_hidden=True, wiggle_amplitude=dist.HalfNormal(1.0))
    nodes = pyro.poutine.trace(f.components).get_trace(X).nodes
    values = {k: v["value"].numpy() for k, v in nodes.items() if v["type"] == "sample"}
    g = JaxLayer(prior, 6, freeze_hidden=True, wiggle_amplitude=numpyro.distributions.HalfNormal())
    found = jax.jit(lambda: numpyro.handlers.substitute(g.components, values)(X.numpy()))()
    for name, wanted in nodes["_RETURN"]["value"]._asdict().items():
        np.testing.assert_allclose(getattr(found, name), wanted, atol=1e-4)


@pytest.fixture(scope="module")
def fit(prior):
    """With the exact GP's posterior of the wiggle at the rows, by quadrature over its amplitude."""
    model = regression(GPPriorBNN(prior, name="f", wiggle_amplitude=dist.HalfNormal(1.0)))
    amplitudes = torch.linspace(0.02, 5, 250, dtype=torch.float64)
    own = amplitudes[:, None, None] ** 2 * gram(rbf(0.7), X)
    whole = own + gram(trend(), X) + NOISE**2 * torch.eye(len(X))
    weights = (dist.MultivariateNormal(0 * Y, whole).log_prob(Y) - amplitudes**2 / 2).softmax(0)
    gains = torch.linalg.solve(whole, own).mT
    mean = weights @ (means := gains @ Y)
    spread = own - gains @ own + (means - mean)[:, None] * (means - mean)[..., None]
    return model, svi(model, X, Y), mean, torch.tensordot(weights, spread, 1)


def test_a_terms_posterior_is_the_exact_gps_also_from_a_file(fit, tmp_path):
    model, posterior, mean, covariance = fit
    assert "f.wiggle_amplitude" in posterior.summary().index
    posterior.save(tmp_path / "fit")
    function = Posterior.load(tmp_path / "fit", model).function("f")
    assert_matches(function.term("wiggle")(X), mean, covariance.diagonal().sqrt(), ess=500)
    torch.testing.assert_close(function.term("wiggle")(X) + function.term("trend")(X), function(X))
    with pytest.raises(ValueError, match=r"has the terms \['trend', 'wiggle'\]"):
        function.term("season")


def test_a_centred_effect_is_the_exact_gps_less_its_mean_over_the_rows(fit):
    _, posterior, mean, covariance = fit
    centring = torch.eye(len(X)).double() - 1 / len(X)
    sd = (centring @ covariance @ centring).diagonal().sqrt().numpy()
    assert (sd < 0.6 * covariance.diagonal().sqrt().numpy()).any()
    ax = plots.effect(posterior, "f", X, 0, term="wiggle", centre=True, prob=0.8, num_samples=400)
    grid, curve = ax.lines[0].get_xydata().T
    wiggle = posterior.function("f", num_samples=400).term("wiggle")
    np.testing.assert_allclose(curve, wiggle(grid).mean(0) - wiggle(X).mean(), atol=1e-9)
    curve, low, high = (np.interp(X, grid, one) for one in (curve, *band_edges(ax)))
    assert ax.get_ylabel().startswith("f: wiggle, centred")
    assert (abs(curve - (centring @ mean).numpy()) < 4.5 * sd / 400**0.5).all()
    # The width's relative error is about 0.047 on 400 draws.
    assert (abs((high - low) / (2 * 1.2816 * sd) - 1) < 0.21).all()
