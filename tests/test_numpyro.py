import math
import subprocess
import sys
import warnings
from functools import cache, partial

import gpytorch.kernels as gk
import numpy as np
import pyro
import pytest
import torch
from pyro.nn import PyroParam

import pyro_gpprior
from pyro_gpprior.prior.registry import BY_NAME
from tests.helpers import slow

jax = pytest.importorskip("jax")
numpyro = pytest.importorskip("numpyro")

import jax.numpy as jnp  # noqa: E402
import numpyro.distributions as dist  # noqa: E402
from numpyro import handlers  # noqa: E402
from numpyro.diagnostics import effective_sample_size  # noqa: E402
from numpyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, autoguide  # noqa: E402

from pyro_gpprior.numpyro import GPPriorBNN  # noqa: E402
from pyro_gpprior.numpyro.backend import cos_of_turns  # noqa: E402
from pyro_gpprior.numpyro.marginal import MarginalNormal  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:This prior is not stationary")

X = np.linspace(-2, 2, 9)
Y = np.sin(2 * X) + 0.2 * np.cos(17 * X)
KEY = jax.random.key(0)


def every_factor():
    waves = gk.PeriodicKernel() * gk.CosineKernel(active_dims=[1]) * gk.LinearKernel()
    mixture = gk.SpectralMixtureKernel(num_mixtures=1, ard_num_dims=2)
    ard = gk.ScaleKernel(gk.MaternKernel(ard_num_dims=2))
    return ard + waves + mixture + gk.PolynomialKernel(power=2) + gk.ConstantKernel()


def rational_quadratic(alpha, lengthscale):
    kernel = gk.RQKernel()
    kernel.alpha, kernel.lengthscale = alpha, lengthscale
    return kernel


TARGETS = {
    "default": (gk.RBFKernel, {}),
    "every factor": (every_factor, {"input_dim": 2}),
    "folded biases": (lambda: gk.RBFKernel() * gk.PeriodicKernel(), {"activation": "tanh"}),
    "multitask": (lambda: gk.MultitaskKernel(gk.RBFKernel(), num_tasks=2), {}),
    "hypernetwork": (
        lambda: rational_quadratic,
        {"condition_on": {"alpha": (0.5, 5.0), "lengthscale": (0.5, 2.0)}},
    ),
    **{name: (gk.RBFKernel, {"activation": name}) for name in BY_NAME},
}


def quick_transfer(target, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The fit is poor")
        return pyro_gpprior.transfer_prior(
            target, (-2, 2), num_steps=5, num_points=8, num_restarts=0, **options
        )


@cache
def prior_for(case):
    target, options = TARGETS[case]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return quick_transfer(target(), disable_progbar=True, **options)


@pytest.fixture(autouse=True, scope="module")
def quick_compilation():
    """These programs are tiny, so compiling them takes nearly all of the time."""
    before = jax.config.read("jax_disable_most_optimizations")
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64(True):
        yield


def pyro_run(function):
    """The result of a Pyro program, and its draws."""
    trace = pyro.poutine.trace(pyro.poutine.seed(function, 0)).get_trace()
    sites = [s for s in trace.nodes.values() if s["type"] == "sample" and "." in s["name"]]
    draws = {s["name"]: s["value"].detach().numpy() for s in sites if s["value"].numel()}
    return trace.nodes["_RETURN"]["value"], draws


def numpyro_run(function, draws):
    """The result of a NumPyro program, which must have exactly these sites and shapes."""

    def run(draws):
        with handlers.trace() as trace, handlers.substitute(data=draws):
            result = function()
        shapes = {name: s["fn"].shape() for name, s in trace.items() if s["type"] == "sample"}
        assert shapes == {name: value.shape for name, value in draws.items()}
        return result

    return jax.jit(run)(draws)


def assert_equal(actual, expected):
    assert actual.shape == expected.shape
    np.testing.assert_allclose(actual, expected.detach(), rtol=1e-8, atol=1e-9)


LAYERS = [(case, False) for case in TARGETS if case != "periodic"]
LAYERS += [(case, True) for case in TARGETS if case not in BY_NAME or case == "tanh"]


@pytest.mark.parametrize(
    ("case", "frozen"), [slow(*layer) if "hypernetwork" in layer else layer for layer in LAYERS]
)
def test_equal_weights_give_equal_outputs_and_marginals(case, frozen):
    prior, rng = prior_for(case), np.random.default_rng(0)
    x = rng.uniform(-2, 2, (9, prior.input_dim))
    values = {k: v.numpy() * rng.uniform(0.8, 1.2) for k, v in prior.hyperparameters.items()}
    options = {"width": 27 if case == "every factor" else 7, "freeze_hidden": frozen, "seed": 3}
    theirs, ours = pyro_gpprior.GPPriorBNN(prior, **options).double(), GPPriorBNN(prior, **options)
    expected, draws = pyro_run(lambda: theirs.components(x, **values))
    actual = numpyro_run(lambda: ours.components(x, **values), draws)
    for pair in zip(actual, expected, strict=True):
        assert_equal(*pair)
    if case != "multitask":
        arguments = (x, np.linspace(0.1, 0.3, 9), 0.5)
        expected, draws = pyro_run(lambda: theirs.marginal(*arguments, **values))
        actual = numpyro_run(lambda: ours.marginal(*arguments, **values).log_prob(Y), draws)
        assert_equal(actual, expected.log_prob(torch.tensor(Y)))
    if frozen:
        assert_equal(ours.covariance(x, x[:2], **values), theirs.covariance(x, x[:2], **values))


@pytest.mark.parametrize("output_dim", [None, 2])
def test_plates_batch_the_weights_as_in_pyro(output_dim):
    def program(backend, layer, distributions):
        f = layer(
            prior_for("tanh"), 5, output_dim=output_dim, lengthscale=distributions.Gamma(3.0, 3.0)
        )
        with backend.plate("a", 2, dim=-3), backend.plate("b", 9, dim=-2), backend.plate("rows", 9):
            return f(X, outputscale=np.arange(1.0, 10.0)[:, None])

    expected, draws = pyro_run(lambda: program(pyro, pyro_gpprior.GPPriorBNN, pyro.distributions))
    assert_equal(numpyro_run(lambda: program(numpyro, GPPriorBNN, dist), draws), expected)


def test_weights_ignore_the_rows_subsampling_and_mask():
    f = GPPriorBNN(prior_for("default"), 4)
    with (
        handlers.trace() as trace,
        handlers.seed(rng_seed=0),
        numpyro.plate("rows", 9, subsample_size=3) as rows,
        handlers.mask(mask=np.array([True, False, True])),
        handlers.scale(scale=2.0),
    ):
        numpyro.sample("y", dist.Normal(f(X[rows])), obs=Y[rows])
    site = trace["bnn.output_weight"]
    assert (site["scale"], site["fn"].shape(), trace["y"]["scale"]) == (None, (4,), 6)


def test_cosine_is_exact_to_rounding():
    turns = np.linspace(-3, 3, 1001)
    value, slope = jax.jit(jax.vmap(jax.value_and_grad(cos_of_turns)))(turns)
    np.testing.assert_allclose(value, np.cos(math.tau * turns), atol=1e-14)
    np.testing.assert_allclose(slope, -math.tau * np.sin(math.tau * turns), atol=1e-13)


@pytest.mark.parametrize("width", [8, 64])
@pytest.mark.parametrize(("double", "tolerance"), [(True, 1e-6), (False, 1e-2)])
def test_marginal_and_its_gradient_match_pyro_at_low_noise(width, double, tolerance):
    rng, x = np.random.default_rng(0), np.linspace(-2, 2, 32)[:, None]
    features = np.cos(x * rng.normal(size=width) + rng.uniform(0, 6, width)) / math.sqrt(width)
    with jax.enable_x64(double):

        @jax.jit
        @partial(jax.value_and_grad, argnums=(0, 1, 2))
        def ours(features, noise, y):
            return MarginalNormal(features, noise, jnp.zeros(())).log_prob(y)

        for noise in (0.3, 0.02, 0.001):
            y = features @ rng.normal(size=width) + noise * rng.normal(size=32)
            inputs = [torch.tensor(np.array(v), requires_grad=True) for v in (features, noise, y)]
            expected = pyro_gpprior.distributions.MarginalNormal(*inputs[:2]).log_prob(inputs[2])
            value, slopes = ours(features, np.array(noise), y)
            assert float(value) == pytest.approx(expected.item(), abs=tolerance)
            for slope, exact in zip(slopes, torch.autograd.grad(expected, inputs), strict=True):
                assert np.linalg.norm(slope - exact.numpy()) < tolerance * exact.norm()


def test_float32_says_when_it_is_not_enough():
    f = GPPriorBNN(prior_for("default"), 16, freeze_hidden=True)
    with jax.enable_x64(False), pytest.warns(UserWarning, match="enable_x64"):
        jax.jit(lambda: f.marginal(X, 1e-6).log_prob(Y))()
        jax.effects_barrier()


def test_timestamps_warn_only_once_they_are_rounded():
    seconds = 1.7e9 + np.arange(10.0)
    prior = pyro_gpprior.transfer_prior(gk.RBFKernel(), seconds, disable_progbar=True)
    f = handlers.seed(GPPriorBNN(prior, 4), 0)
    with jax.enable_x64(False):
        with warnings.catch_warnings(action="error"):
            assert len(np.unique(f(seconds))) == 10
        with pytest.warns(UserWarning, match="Keep x in float64"):
            jax.jit(f)(seconds)
        with pytest.warns(UserWarning, match="enable_x64"):
            handlers.seed(GPPriorBNN(prior, 4), 0)(seconds + 1e6)


def test_output_weights_are_not_drawn_for_a_missing_target():
    f = GPPriorBNN(prior_for("default"), 4, freeze_hidden=True)

    def model(y):
        numpyro.sample("y", f.marginal(X, 0.1), obs=y)

    with pytest.raises(ValueError, match="'y' holds NaN"):
        f.with_output_weights(KEY, model, {}, np.append(Y[1:], np.nan), num_samples=2)


@pytest.mark.slow
def test_leaving_the_hypernetworks_range_warns_under_jit_vmap_and_grad():
    f = GPPriorBNN(prior_for("hypernetwork"), 4)
    slope = jax.jit(jax.vmap(jax.grad(lambda a: handlers.seed(f, 0)(X, alpha=a).sum())))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert np.all(slope(np.array([1.0, 2.0])) != 0)
        jax.effects_barrier()
    assert not caught
    with pytest.warns(UserWarning, match="alpha left the range"):
        slope(np.array([1.0, 9.0]))
        jax.effects_barrier()


def test_float32_inputs_serve_a_prior_whose_lengthscale_is_driven():
    prior = quick_transfer(
        lambda size: rational_quadratic(1.0, size), condition_on={"size": (1, 2)}
    )
    f = handlers.seed(GPPriorBNN(prior, 4), 0)
    wanted = handlers.seed(GPPriorBNN(prior, 4), 0)(X)
    np.testing.assert_allclose(f(X.astype(np.float32)), wanted, atol=1e-5)


def exact_posterior(f, x_new, noise):
    gain = np.linalg.solve(f.covariance(X) + noise**2 * np.eye(len(X)), f.covariance(X, x_new)).T
    return gain @ Y, np.diag(f.covariance(x_new) - gain @ f.covariance(X, x_new))


def assert_moments(values, mean, variance):
    values = np.asarray(values)
    squares = (values - mean) ** 2
    for draws, exact, spread in ((values, mean, variance), (squares, variance, 2 * variance**2)):
        # A chain that is stuck or wild would otherwise widen its own tolerance.
        ess = effective_sample_size(draws[None])
        assert ess.min() > 100
        assert np.all(np.abs(draws.mean(0) - exact) < 4 * np.sqrt(spread / ess))


def nuts_draws(model, warmup, count):
    """Under one ``jit``, since NumPyro's start otherwise compiles each operation apart."""

    def run(key):
        mcmc = MCMC(NUTS(model), num_warmup=warmup, num_samples=count, progress_bar=False)
        mcmc.run(key, X, Y)
        return mcmc.get_samples()

    return jax.jit(run)(KEY)


@pytest.mark.slow
def test_nuts_recovers_a_linear_gaussian_posterior():
    f, x_new = GPPriorBNN(prior_for("default"), 8, freeze_hidden=True), np.array([-1.2, 0.1, 3.0])

    def model(x, y=None):
        with numpyro.plate("rows", len(x)):
            numpyro.sample("y", dist.Normal(numpyro.deterministic("mean", f(x)), 0.3), obs=y)

    predictive = Predictive(model, nuts_draws(model, 150, 1000), parallel=True)
    values = jax.jit(lambda: predictive(KEY, x_new))()["mean"]
    assert_moments(values, *exact_posterior(f, x_new, 0.3))


def test_exact_output_weights_for_each_group_under_a_scope():
    f, x_new = GPPriorBNN(prior_for("tanh"), 8, freeze_hidden=True), np.array([-1.2, 0.1, 3.0])

    def model(x, y=None):
        with handlers.scope(prefix="s"), numpyro.plate("groups", 2, dim=-2):
            numpyro.sample("y", f.marginal(x, 0.3), obs=y)

    draws = f.with_output_weights(KEY, model, {}, X, np.stack([Y, -Y])[:, None], num_samples=2000)
    values = Predictive(model, draws)(KEY, x_new)["s/bnn.value"]
    mean, variance = exact_posterior(f, x_new, 0.3)
    assert_moments(values[:, 0], mean, variance)
    assert_moments(values[:, 1], -mean, variance)


@pytest.mark.slow
def test_marginal_under_nuts_in_float32_then_prediction():
    f = GPPriorBNN(prior_for("default"), 16, name="f", lengthscale=dist.LogNormal(0.0, 0.5))

    def model(x, y=None):
        # Without a floor, a warm-up step may try a noise that is too small for float32.
        noise = 0.03 + numpyro.sample("noise", dist.HalfNormal(0.3))
        numpyro.sample("y", f.marginal(x, noise), obs=y)

    with jax.enable_x64(False):
        samples = nuts_draws(model, 60, 40)
        assert set(samples) == {"noise", "f.lengthscale", "f.hidden_weight", "f.hidden_bias"}
        with pytest.raises(ValueError, match="with_output_weights"):
            Predictive(model, samples)(KEY, X)
        values = Predictive(model, f.with_output_weights(KEY, model, samples, X, Y))(KEY, X[:5])
        with pytest.raises(ValueError, match="neither observed nor in samples"):
            f.with_output_weights(KEY, model, samples, X)
    assert values["f.value"].dtype == np.float32
    assert np.abs(np.mean(np.asarray(values["f.value"]), 0) - Y[:5]).max() < 0.4


@pytest.mark.slow
def test_svi_with_vectorised_particles_optimises_a_param():
    f = GPPriorBNN(prior_for("default"), 8, freeze_hidden=True, outputscale=PyroParam(30.0))

    def model():
        numpyro.sample("y", f.marginal(X, numpyro.sample("noise", dist.HalfNormal(0.3))), obs=Y)

    svi = SVI(model, autoguide.AutoNormal(model), numpyro.optim.Adam(0.05), Trace_ELBO(9))
    with jax.enable_x64(False):
        params = jax.jit(lambda: svi.run(KEY, 200, progress_bar=False).params)()
    assert 0 < float(params["bnn.outputscale"]) < 10


def test_mistakes_name_their_fix():
    prior = prior_for("default")
    f = GPPriorBNN(prior, 4)
    with pytest.raises(TypeError, match="your own PyTorch module Softsign"):
        GPPriorBNN(quick_transfer(gk.RBFKernel(), activation=torch.nn.Softsign()))
    with pytest.raises(TypeError, match=r"numpyro\.distributions"):
        GPPriorBNN(prior, lengthscale=pyro.distributions.LogNormal(0.0, 1.0))
    with pytest.raises(ValueError, match="must be positive"):
        GPPriorBNN(prior, lengthscale=dist.Normal())
    with pytest.raises(RuntimeError, match=r"handlers\.seed"):
        f(X)
    with pytest.raises(TypeError, match="traced"):
        jax.jit(f.covariance)(X)
    with handlers.seed(rng_seed=0):
        with pytest.raises(ValueError, match="Unknown hyperparameter"):
            f(X, nu=1.0)
        with pytest.raises(ValueError, match="NaN"):
            f([0.0, math.nan])
        with pytest.raises(ValueError, match="Squeeze"):
            f.marginal(X, 0.1).log_prob(Y[:, None])
        with pytest.raises(ValueError, match="dim=-2"), numpyro.plate("groups", 3):
            f(X)
        with pytest.raises(ValueError, match="couples all the rows"), numpyro.plate("rows", 9):
            f.marginal(X, 0.1)
        with pytest.raises(RuntimeError, match="sample_function"), handlers.trace():
            f(X), f(X)


@pytest.mark.slow
def test_the_extra_is_optional():
    code = "import sys; sys.modules['jax'] = None; import pyro_gpprior; import pyro_gpprior.numpyro"
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "pip install numpyro" in result.stderr.splitlines()[-1]


@pytest.mark.slow
def test_a_numpyro_that_fails_to_import_is_not_called_missing(tmp_path):
    (tmp_path / "numpyro.py").write_text("from os import _renamed")
    check = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import pyro_gpprior.numpyro"
    result = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True)
    assert "_renamed" in result.stderr.splitlines()[-1] and "pip install" not in result.stderr
