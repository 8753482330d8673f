"""Where nested inference is unsound, ``run_svi`` goes on with NUTS, or raises."""

import pickle
import signal

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch.kernels import RBFKernel

from pyro_gpprior import GPPriorBNN
from pyro_gpprior.infer import budget
from pyro_gpprior.infer.mcmc import compiling, running
from pyro_gpprior.infer.mcmc.engine import Engine
from pyro_gpprior.infer.mcmc.potential import Potential
from pyro_gpprior.infer.svi import mend
from pyro_gpprior.program.arguments import Arguments
from pyro_gpprior.program.start import measured_inputs
from pyro_gpprior.program.summary import Program
from tests.helpers import assert_matches, matern, regression, rms, svi
from tests.infer.auto_helpers import auto, values

ANGLES = torch.tensor([0.25, 0.33, 0.2, 0.3])
LEVELS = torch.tensor([0.3, -0.1, 0.5, 0.2])


@pytest.fixture(autouse=True)
def _short_chains(monkeypatch):
    sizes = {"_CHAINS": 2, "_WARMUP": 60, "_FEWEST_DRAWS": 250, "_WANTED_ESS": 100}
    for name, value in sizes.items():
        monkeypatch.setattr(mend, name, value)


def circular(y, sd=1.85):
    # With only a few values, the angle would be a hyperparameter, whose modes are found.
    pyro.sample("idle", dist.Normal(0.0, 1.0).expand([16]).to_event(1))
    direction = pyro.sample("mu", dist.Normal(0.0, sd))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.VonMises(direction, 2.0), obs=y)


def branching(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(mu if mu > 0 else 3 * mu, 1.0), obs=y)


def moments(grid, log_density):
    mean = (weights := log_density.softmax(0)) @ grid
    return mean, (weights @ (grid - mean) ** 2).sqrt()


def test_a_circular_likelihood_ends_in_nuts_which_gives_the_reason():
    y, grid = ANGLES, torch.linspace(-8, 8, 4000)
    posterior = svi(circular, y, num_samples=500)
    assert posterior.method.startswith("NUTS") and "several peaks" in posterior.method
    log_density = 2 * (y - grid[:, None]).cos().sum(1) - grid**2 / 1.85**2 / 2
    assert_matches(posterior.samples["mu"].sin(), *moments(grid.sin(), log_density), ess=100)


def test_an_angle_with_a_wide_prior_gets_each_of_its_turns():
    y, grid = 8 * ANGLES, torch.linspace(-16, 16, 8000)
    log_density = 2 * (y - grid[:, None]).cos().sum(1) - grid**2 / 18
    assert_matches(svi(circular, y, 3.0).samples["mu"], *moments(grid, log_density), ess=400)


def test_an_interrupt_in_warm_up_returns_the_approximation_and_says_so(monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(mend.NutsFit, "draws", interrupt)
    with pytest.warns(UserWarning, match="Interrupted.*unsound"):
        assert svi(circular, ANGLES, num_samples=5).method.endswith("(unfinished)")


@pytest.mark.filterwarnings("ignore:Interrupted")
def test_a_checkpoint_keeps_the_chains_which_go_on_to_the_same_draws(tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "has_jax", lambda: False)
    monkeypatch.setattr(running, "available_cores", lambda: 1)
    monkeypatch.setattr(mend, "_FEWEST_DRAWS", 30)
    monkeypatch.setattr(mend, "_diagnosed", lambda draws: (None, True))
    trajectory, calls = Engine.trajectory, []

    def fit(stop=None, **options):
        def counted(*args):
            calls.append(None)
            if len(calls) == stop:
                signal.raise_signal(signal.SIGINT)
            return trajectory(*args)

        calls.clear()
        monkeypatch.setattr(Engine, "trajectory", counted)
        return svi(circular, ANGLES, num_samples=60, **options), len(calls)

    whole, count = fit()
    assert "unfinished" in fit(count - 9, checkpoint=tmp_path / "fit")[0].method
    for left in 10, 0:
        resumed, count = fit(checkpoint=tmp_path / "fit")
        assert count == left and resumed.method == whole.method
        torch.testing.assert_close(resumed.samples, whole.samples, rtol=0, atol=0)
        assert resumed.to_arviz().sample_stats.equals(whole.to_arviz().sample_stats)


def test_a_branch_on_a_latent_is_not_taken_for_the_one_that_was_traced():
    posterior, grid = svi(branching, LEVELS, num_samples=500, seed=1), torch.linspace(-4, 4, 4000)
    assert posterior.method.startswith("NUTS") and "branches on a latent" in posterior.method
    misses = LEVELS - grid.where(grid > 0, 3 * grid)[:, None]
    wanted = moments(grid, -(misses.square().sum(1) + grid**2) / 2)
    assert_matches(posterior.samples["mu"], *wanted, ess=100)


def test_a_fit_that_cannot_afford_nuts_raises_with_a_rough_posterior(monkeypatch):
    monkeypatch.setattr(budget, "MENDING", 1.0)
    with pytest.raises(RuntimeError, match=r"several peaks.*too large for NUTS") as caught:
        svi(circular, ANGLES, num_samples=50)
    rough = caught.value.posterior
    assert rough.samples["mu"].shape == (50,) and rough.samples["mu"].isfinite().all()
    with pytest.warns(UserWarning, match="unsound, because a row's likelihood has several peaks"):
        rough.summary()
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_a_deep_layer_that_cannot_afford_nuts_keeps_a_stochastic_fit(rbf_prior, data, monkeypatch):
    monkeypatch.setattr(budget, "MENDING", 1.0)
    f, g = (GPPriorBNN(rbf_prior, 8, name=name) for name in "fg")
    with pytest.raises(RuntimeError, match="'f' feeds a layer") as caught:
        svi(regression(lambda x: g(f(x))), *data, num_steps=2, num_samples=5)
    assert caught.value.posterior.predict(data[0])["mean"].shape == (5, 30)


@pytest.mark.parametrize("seed", [1, 7])
def test_exact_targets_on_repeated_inputs_are_interpolated_without_nuts(seed):
    x = torch.from_numpy(np.random.default_rng(seed).uniform(-2, 2, 800).round(1))
    f = auto(matern(2.5), lengthscale=dist.LogNormal(0.0, 1.0))
    posterior = svi(regression(f, None), x, (2 * x).sin())
    assert posterior.method.startswith("SVI")
    assert (values(posterior, x[:20]) - (2 * x[:20]).sin()).abs().max() < 1e-5


def test_an_operation_that_cannot_be_batched_is_left_to_nuts():
    def model(y):
        shifted = pyro.sample("level", dist.Normal(0.0, 1.0)) + torch.zeros(2, 2)
        shifted.index_put_((shifted > 1e6,), torch.tensor(1.0), accumulate=True)
        pyro.sample("y", dist.Normal(shifted.flatten(), 1.0).to_event(1), obs=y)

    posterior = svi(model, LEVELS)
    assert "cannot batch" in posterior.method
    assert_matches(posterior.samples["level"], LEVELS.sum() / 5, 5**-0.5, 100)


@pytest.mark.parametrize("form", ["rows", "groups", "marginal", "hierarchical"])
def test_uncertain_inputs_start_where_they_were_measured(form):
    truth = torch.linspace(-2, 2, 12)
    measured, f = truth + 0.3 * torch.randn(12), auto(RBFKernel(), lengthscale=1.0)
    y = -truth + 0.05 * torch.randn(12)

    def model(y):
        spread = pyro.sample("spread", dist.LogNormal(0.0, 0.1)) if form == "hierarchical" else 1.0
        with pyro.plate("units", 12):
            x = pyro.sample("x", dist.Normal(0.0, spread))
            pyro.sample("measured", dist.Normal(x, 0.3), obs=measured)
            if form in ("rows", "hierarchical"):
                return pyro.sample("y", dist.Normal(f(x), 0.05), obs=y)
        if form == "marginal":
            return pyro.sample("y", f.marginal(x, 0.05), obs=y)
        with pyro.plate("data", 24):
            return pyro.sample("y", dist.Normal(f(x.repeat(2)), 0.05), obs=y.repeat(2))

    program = Program.start(model, Arguments.of((y,), None))
    # The conjugate mode, which shrinks by 8% at a spread of one.
    torch.testing.assert_close(measured_inputs(program)["x"], measured / 1.09, atol=0.03, rtol=0)
    potential = Potential(program)
    (start,) = potential.values(["x"], potential.random_position(), potential.first_reference)
    assert rms(start - measured / 1.09) < 0.3  # The starts' jitter is 0.1.


@pytest.mark.slow
def test_no_chain_turns_uncertain_inputs_about(xla):
    truth, index = torch.linspace(-2, 2, 12), torch.arange(12).repeat(2)
    measured, f = truth + 0.3 * torch.randn(12), auto(RBFKernel(), lengthscale=1.5)

    def model(index, y):
        with pyro.plate("units", 12):
            x = pyro.sample("x", dist.Normal(0.0, 1.0))
            pyro.sample("measured", dist.Normal(x, 0.3), obs=measured)
        with pyro.plate("data", len(index)):
            pyro.sample("y", dist.Normal(f(x[index]), 0.1), obs=y)

    posterior = svi(model, index, -0.7 * truth[index] + 0.1 * torch.randn(24))
    assert posterior.method.startswith("NUTS") and "uncertain inputs" in posterior.method
    assert rms(posterior.samples["x"].mean(0) - truth) < rms(measured - truth)
