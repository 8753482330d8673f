import os
import subprocess
import sys
import threading

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroParam

from pyro_gpprior import GPPriorBNN
from pyro_gpprior.infer.mcmc import running, workers
from pyro_gpprior.network.chosen import Chosen
from tests.helpers import (
    NOISE,
    assert_matches,
    counts_with_a_level,
    gp_posterior,
    marginal,
    normal_mean,
    nuts,
    regression,
)

Y = torch.tensor([0.5, 1.5, 1.0])
SHORT = {"num_samples": 20, "warmup_steps": 20}
needs_cores = pytest.mark.skipif(workers.available_cores() < 2, reason="needs two cores")


def smallest_ess(posterior):
    return posterior.summary()[["ess_bulk", "ess_tail"]].min().min()


@pytest.mark.filterwarnings("ignore:R-hat|The effective")
@pytest.mark.slow
def test_a_linear_gaussian_model_gives_its_exact_posterior(rbf_prior, data):
    (x, y), f = data, GPPriorBNN(rbf_prior, 16, freeze_hidden=True)
    posterior = nuts(regression(f), x, y, num_samples=300, warmup_steps=100)
    new = torch.linspace(-4, 4, 9, dtype=torch.float64)
    mean, sd = gp_posterior(f.covariance(torch.cat([x, new])), y)
    assert smallest_ess(posterior) > 150
    assert_matches(posterior.predict(new)["mean"], mean, sd, ess=smallest_ess(posterior))
    assert posterior.to_arviz().sample_stats["n_steps"].mean() < 16  # Whitened, it is a sphere.


@pytest.mark.filterwarnings("ignore:R-hat|The effective")
# The evidence of so narrow a layer ripples with the lengthscale.
@pytest.mark.filterwarnings("ignore:[1-5] of 500 draws diverged")
@pytest.mark.parametrize("form", [regression, marginal])
@pytest.mark.slow
def test_a_sampled_lengthscale_matches_quadrature(rbf_prior, data, form):
    (x, y), prior = data, dist.LogNormal(0.0, 0.5)
    f = GPPriorBNN(rbf_prior, 12, name="f", freeze_hidden=True, lengthscale=prior)
    logs = torch.linspace(-1.5, 1.5, 300, dtype=torch.float64)
    noisy = [f.covariance(x, lengthscale=v) + NOISE**2 * torch.eye(len(x)) for v in logs.exp()]
    evidence = dist.MultivariateNormal(0 * y, torch.stack(noisy)).log_prob(y)
    weights = (evidence + prior.base_dist.log_prob(logs)).softmax(0)
    mean = weights @ logs
    posterior = nuts(form(f), x, y, num_samples=500, warmup_steps=80, num_chains=1)
    draws, ess = posterior.samples["f.lengthscale"].log(), smallest_ess(posterior)
    assert ess > 40
    assert_matches(draws, mean, (weights @ (logs - mean) ** 2).sqrt(), ess=ess)


@pytest.mark.filterwarnings("ignore:R-hat|The effective")
@pytest.mark.slow
def test_a_support_that_depends_on_another_latent():
    def model():
        top = pyro.sample("top", dist.Uniform(1.0, 3.0))
        pyro.sample("share", dist.Uniform(0.0, top))
        pyro.factor("flat", torch.zeros(()))

    posterior = nuts(model, num_samples=300, warmup_steps=100)
    share = posterior.samples["share"] / posterior.samples["top"]
    assert_matches(share, 0.5, 12**-0.5, ess=200)
    assert_matches(posterior.samples["top"], 2.0, 3**-0.5, ess=200)


@needs_cores
@pytest.mark.slow
def test_parallel_chains_are_distinct_and_equal_the_sequential_ones(rbf_prior, data, monkeypatch):
    monkeypatch.setattr(running, "_SECONDS_WORTH_A_PROCESS", 0.0)
    model = marginal(GPPriorBNN(rbf_prior, 8, freeze_hidden=True), noise=None)  # A closure.
    state, options = torch.get_rng_state(), {"num_chains": 3, **SHORT}
    parallel = nuts(model, *data, parallel=True, **options).samples["noise"].view(3, -1)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.allclose(parallel.flatten(), nuts(model, *data, **options).samples["noise"])
    assert not torch.isin(parallel[0], parallel[1:]).any()
    assert not torch.isin(parallel, nuts(model, *data, seed=1, **SHORT).samples["noise"]).any()


@needs_cores
@pytest.mark.slow
def test_a_worker_has_its_parents_modules_and_threads(tmp_path, monkeypatch):
    for name in ("signal", "sitecustomize", "torch"):
        (tmp_path / f"{name}.py").write_text("open('imported', 'w').close()")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", *sys.path])  # As in a notebook.
    monkeypatch.setenv("PYTHONPATH", ".")
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    monkeypatch.setattr(running, "_SECONDS_WORTH_A_PROCESS", 0.0)
    monkeypatch.setattr(workers, "available_cores", lambda: 16)

    def model(y):
        settings = f"{torch.get_num_threads()} {os.environ['OMP_NUM_THREADS']}"
        (tmp_path / f"{os.getpid()}.txt").write_text(settings)
        pyro.sample("y", dist.Normal(pyro.sample("mu", dist.Normal(0.0, 1.0)), 1.0), obs=y[0])

    nuts(model, Y, parallel=True, **SHORT)
    assert [file.read_text() for file in tmp_path.glob("*.txt")] == ["1 3"] * 3
    assert not (tmp_path / "imported").exists()


@needs_cores
def test_a_model_that_does_not_pickle_runs_in_turn(monkeypatch):
    monkeypatch.setattr(running, "_SECONDS_WORTH_A_PROCESS", 0.0)
    lock = threading.Lock()

    def model(y):
        with lock:
            normal_mean(y)

    with pytest.warns(UserWarning, match="one after another"):
        assert nuts(model, Y, parallel=True, **SHORT).samples["mu"].shape == (40,)


@needs_cores
@pytest.mark.slow
def test_a_script_needs_no_main_guard_and_a_changed_module_is_noticed(tmp_path):
    (tmp_path / "models.py").write_text(
        "import pyro, pyro.distributions as dist\n"
        "CENTRE = 0.0\n"
        "def model(y):\n"
        "    mu = pyro.sample('mu', dist.Normal(CENTRE, 0.1))\n"
        "    pyro.sample('y', dist.Normal(mu, 1.0), obs=y)\n"
    )
    (tmp_path / "script.py").write_text(
        "import models, torch, pyro_gpprior\n"
        "models.CENTRE = 50.0\n"
        "pyro_gpprior.infer.mcmc.running._SECONDS_WORTH_A_PROCESS = 0\n"
        "y, short = torch.tensor(50.0), {'num_samples': 20, 'warmup_steps': 20}\n"
        "fit = pyro_gpprior.run_nuts(models.model, y, jit_compile=False, **short)\n"
        "print(round(fit.samples['mu'].mean().item()))\n"
    )
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "50\n" and "another density" in done.stderr


def test_an_interrupt_returns_the_draws_so_far(monkeypatch):
    whole, transitions = nuts(normal_mean, Y, **SHORT), running._draws

    def interrupted(*args):
        for index, transition in transitions(*args):
            if (index, transition.step) == (1, 15):
                raise KeyboardInterrupt
            yield index, transition

    monkeypatch.setattr(running, "_draws", interrupted)
    with pytest.warns(UserWarning, match="keeping 15 draws from each of 2"):
        part = nuts(normal_mean, Y, **SHORT)
    assert torch.equal(part.samples["mu"].view(2, 15), whole.samples["mu"].view(2, 20)[:, :15])


def test_statistics_are_true():
    posterior = nuts(normal_mean, Y, num_samples=200, warmup_steps=150)
    stats, mu = posterior.to_arviz().sample_stats, posterior.samples["mu"]
    joint = dist.Normal(0.0, 1.0).log_prob(mu) + dist.Normal(mu[:, None], 1.0).log_prob(Y).sum(1)
    joint -= torch.tensor(1.0 + len(Y)).log() / 2  # The sampler sees mu in its posterior's sds.
    assert torch.allclose(torch.tensor(stats["lp"].values).flatten(), joint, atol=1e-4)
    kinetic = (stats["energy"] + stats["lp"]).values  # Half a chi-squared on average.
    assert kinetic.mean() == pytest.approx(0.5, abs=4.5 * 0.5**0.5 / 200**0.5)
    assert (stats["n_steps"] < 2.0 ** stats["tree_depth"]).all() and not stats["diverging"].any()
    assert 0.7 < stats["acceptance_rate"].mean() < 1


def test_summary_names_each_problem_and_its_remedy():
    def funnel():
        width = pyro.sample("width", dist.Normal(0.0, 3.0))
        pyro.sample("z", dist.Cauchy(torch.zeros(5), width.exp()).to_event(1))
        pyro.factor("wall", torch.where(width < 1, 0.0, -torch.inf))

    posterior = nuts(
        funnel, num_samples=60, warmup_steps=30, max_tree_depth=3, target_accept_prob=0.2
    )
    with pytest.warns(UserWarning) as caught:
        posterior.summary()
    text = " ".join(str(warning.message) for warning in caught)
    assert all(word in text for word in ("diverged", "largest tree", "R-hat", "ESS"))
    assert "raise its width" in text


@pytest.mark.parametrize(
    ("jit_compile", "remedy"), [(True, r"Install pyro-gpprior\[numpyro"), (False, "jit_compile")]
)
def test_a_slow_run_names_what_would_speed_it_up(monkeypatch, jit_compile, remedy):
    monkeypatch.setattr(running, "_SECONDS_BEFORE_ADVICE", 0.0)
    with pytest.warns(UserWarning, match=remedy):
        nuts(normal_mean, Y, num_samples=1, warmup_steps=0, jit_compile=jit_compile)


def test_params_are_held_fixed_with_a_warning(rbf_prior, data):
    f = GPPriorBNN(rbf_prior, 8, name="f", freeze_hidden=True, lengthscale=PyroParam(2.0))
    with pytest.warns(UserWarning, match=r"\['f.lengthscale'\] fixed"):
        posterior = nuts(marginal(f, noise=None), *data, **SHORT)
    assert posterior.params["f.lengthscale"] == pytest.approx(2.0) and not list(
        pyro.get_param_store()
    )


def test_a_plain_param_is_held_at_its_value_in_the_store():
    def model(y):
        scale = pyro.param("scale", torch.tensor(5.0))
        pyro.sample("y", dist.Normal(pyro.sample("mu", dist.Normal(0.0, 1.0)), scale), obs=y[1])

    pyro.param("scale", torch.tensor(0.01))
    with pytest.warns(UserWarning, match="fixed"):
        assert (nuts(model, Y, **SHORT).samples["mu"] - Y[1]).abs().max() < 0.05


def test_impossible_models_are_named():
    def discrete(y):
        pyro.sample("y", dist.Normal(pyro.sample("k", dist.Poisson(1.0)), 1.0), obs=y[0])

    def subsampled(y):
        with pyro.plate("data", 3, subsample=torch.arange(2)) as rows:
            pyro.sample("y", dist.Normal(0.0, 1.0), obs=y[rows])

    def counts(y):
        pyro.sample("y", dist.Poisson(pyro.sample("rate", dist.Gamma(1.0, 1.0))), obs=y[0])

    for model, message in ((discrete, "discrete"), (subsampled, "subsamples"), (counts, "support")):
        with pytest.raises(ValueError, match=message):
            nuts(model, Y)


@pytest.mark.slow
def test_an_intercept_beside_a_frozen_layer_mixes_in_short_trajectories(rbf_prior):
    model, data, mean, sd = counts_with_a_level(rbf_prior)
    posterior = nuts(model, *data, num_samples=300, warmup_steps=100, num_chains=1)
    assert_matches(posterior.samples["level"], mean, sd, ess=100)
    assert posterior.to_arviz().sample_stats["n_steps"].mean() < 16


def test_a_start_that_fails_to_factor_is_tried_again():
    def model(y):
        r = pyro.sample("r", dist.Uniform(-3.0, 1.0))  # The matrix needs more than -0.5.
        pyro.sample("y", dist.MultivariateNormal(0 * y, (1 - r) * torch.eye(3) + r), obs=y)

    posterior = nuts(model, Y, **SHORT)
    assert posterior.samples["r"].min() > -0.5 and "graph" in posterior.method


def test_too_few_anchors_are_found_out_and_the_chains_run_again(rbf_prior, data, monkeypatch):
    (x, y), few = data, {"f": Chosen([{"anchors": torch.tensor([[-2.0], [2.0]]).double()}])}
    monkeypatch.setattr("pyro_gpprior.infer.mcmc.fit.choose_bases", lambda *_: few)
    f = GPPriorBNN(rbf_prior, "auto", name="f", lengthscale=dist.LogNormal(0.0, 0.001))
    posterior = nuts(regression(f), x, y, num_samples=200, warmup_steps=100, num_chains=1)
    mean, sd = gp_posterior(f.covariance(torch.cat([x, x[::6]])), y)
    assert_matches(posterior.predict(x[::6])["mean"], mean, sd, ess=200)


def test_an_interrupt_while_the_draws_are_completed_keeps_them(monkeypatch):
    whole, values, calls = nuts(normal_mean, Y, **SHORT), running.Sampled.values, []

    def interrupted_once(*args):
        calls.append(args)
        if len(calls) == 1:
            raise KeyboardInterrupt
        return values(*args)

    monkeypatch.setattr(running.Sampled, "values", interrupted_once)
    with pytest.warns(UserWarning, match="Interrupted"):
        assert torch.equal(nuts(normal_mean, Y, **SHORT).samples["mu"], whole.samples["mu"])
