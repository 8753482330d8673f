import warnings

import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch import kernels
from pyro.infer import Predictive
from pyro.infer.autoguide import AutoDelta, AutoNormal, AutoNormalMessenger
from pyro.nn import PyroModule, PyroParam

from pyro_gpprior import AutoRealNVP, GPPriorBNN
from tests.helpers import (
    NOISE,
    assert_matches,
    counts_with_a_level,
    elliptical_slice,
    gp_posterior,
    gram,
    normal_mean,
    points,
    rbf,
    regression,
    rms,
    slow,
    svi,
    transfer,
)

NEW = torch.linspace(-4, 4, 9, dtype=torch.float64)


@pytest.mark.parametrize(
    ("batch_size", "beta"), [slow(None, 1.0), slow(10, 1.0), slow(None, 0.25), (10, 0.25)]
)
def test_minibatches_and_beta_give_the_conjugate_posterior(batch_size, beta):
    y = 1 + 0.2 * torch.randn(40)
    posterior = svi(
        normal_mean, y, batch_size=batch_size, beta=beta, num_steps=400, num_particles=4
    )
    precision = 1 + len(y) / beta
    # The last steps' gradients leave an error like that of a few hundred draws.
    assert_matches(posterior.samples["mu"], y.sum() / beta / precision, precision**-0.5, ess=300)


@pytest.mark.parametrize("options", [{}, {"batch_size": 10}])
def test_the_default_on_small_data_is_the_exact_gp(rbf_prior, data, options):
    (x, y), model = data, regression(GPPriorBNN(rbf_prior, 64, name="f"))
    posterior = svi(model, x, y, **options)
    assert "frozen" in posterior.method
    draws = posterior.predict(NEW)["mean"]
    assert_matches(draws, *gp_posterior(gram(rbf(), torch.cat([x, NEW])), y), ess=1000)
    assert torch.allclose(Predictive(model, posterior.samples, parallel=True)(NEW)["mean"], draws)
    through_guide = Predictive(model, guide=posterior.guide, num_samples=100, return_sites=["mean"])
    assert_matches(through_guide(NEW)["mean"], draws.mean(0), draws.std(0), ess=90)


@pytest.mark.slow
def test_a_sampled_lengthscale_keeps_its_width(rbf_prior, data):
    (x, y), prior = data, dist.LogNormal(0.0, 0.5)
    logs = torch.linspace(-1.5, 1.5, 150, dtype=torch.float64)
    noisy = [gram(rbf(v), x) + NOISE**2 * torch.eye(len(x)) for v in logs.exp().tolist()]
    evidence = dist.MultivariateNormal(0 * y, torch.stack(noisy)).log_prob(y)
    weights = (evidence + prior.base_dist.log_prob(logs)).softmax(0)
    mean = weights @ logs
    f = GPPriorBNN(rbf_prior, 48, name="f", lengthscale=prior)
    draws = svi(regression(f), x, y, num_samples=400).samples["f.lengthscale"].log()
    assert_matches(draws, mean, (weights @ (logs - mean) ** 2).sqrt(), ess=100)


@pytest.mark.slow
def test_groups_outputs_and_sums_of_layers_are_exact_together(rbf_prior, data):
    x, y = data
    tasks = kernels.MultitaskKernel(rbf(), 2).double()
    shared = GPPriorBNN(transfer(tasks, (-3, 3)), 12, name="shared", freeze_hidden=True)
    own = GPPriorBNN(rbf_prior, 8, name="own", freeze_hidden=True, output_dim=2, outputscale=0.3)
    targets = torch.stack([torch.stack([y, -y], -1), torch.stack([y + 1, x / 3], -1)])

    def model(x, y=None):
        common = shared(x)
        with pyro.plate("groups", 2, dim=-2), pyro.plate("data", len(x)):
            mean = pyro.deterministic("mean", common + own(x), event_dim=1)
            pyro.sample("y", dist.Normal(mean, NOISE).to_event(1), obs=y)

    prior = torch.kron(torch.ones(2, 2), shared.covariance(x)) + torch.kron(
        torch.eye(2), torch.kron(own.covariance(x), torch.eye(2))
    )
    draws = svi(model, x, targets, num_samples=400).predict(x)["mean"]
    assert_matches(draws.flatten(1), *gp_posterior(prior.repeat(2, 2), targets.flatten()), ess=400)


def test_large_counts_do_not_overflow_the_link(rbf_prior):
    x, f = points(60), GPPriorBNN(rbf_prior, 32, outputscale=9.0)
    log_rate = 5 + x[:, 0].sin()

    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Poisson(pyro.deterministic("f", f(x), 0).exp()), obs=y)

    posterior = svi(model, x, torch.poisson(log_rate.exp()), num_samples=200)
    mean, sd = posterior.predict_moments(x)["f"]
    assert ((mean - log_rate).abs() < 4.5 * sd).all() and sd.mean() < 0.05


@pytest.mark.slow
def test_a_far_intercept_is_reached_or_the_fit_says_that_it_was_not():
    def model(y):
        level = pyro.sample("level", dist.Normal(0.0, 100.0))
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(level, noise), obs=y)

    y = 50 + torch.randn(100)
    with warnings.catch_warnings(action="error"):
        level = svi(model, y).samples["level"]
    assert_matches(level, y.mean(), y.std() / 10, ess=100)
    with pytest.warns(UserWarning, match="not converged"):
        svi(model, y, guide=AutoNormal(model), num_steps=200, num_samples=1)


def test_a_hierarchical_scale_fills_its_funnel():
    def model(y):
        spread = pyro.sample("log_spread", dist.Normal(0.0, 3.0)).exp()
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, spread)), 1.0), obs=y)

    y, logs = 0.5 * torch.randn(20), torch.linspace(-15, 3, 500)
    evidence = dist.Normal(0.0, (1 + (2 * logs[:, None]).exp()).sqrt()).log_prob(y).sum(1)
    weights = (evidence - logs**2 / 18).softmax(0)
    mean = weights @ logs
    draws = svi(model, y, num_samples=400).samples["log_spread"]
    assert_matches(draws, mean, (weights @ (logs - mean) ** 2).sqrt(), ess=150)
    # Stochastic gradients must not start in its neck, where the joint density peaks.
    first = svi(model, y, optim=pyro.optim.Adam({}), num_steps=1, num_samples=10)
    assert first.samples["log_spread"].mean().abs() < 2


@pytest.mark.slow
def test_groups_with_their_own_lengthscales(rbf_prior, data):
    (x, y), f = data, GPPriorBNN(rbf_prior, 16, name="f", lengthscale=dist.LogNormal(0.0, 1.0))

    def model(x, y=None):
        with pyro.plate("groups", 2, dim=-2), pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x), NOISE), obs=y)

    posterior = svi(model, x, torch.stack([y, 0 * y + 1]), num_samples=50)
    wavy, flat = posterior.samples["f.lengthscale"].median(0).values
    assert wavy < 2 < flat


def test_two_fitted_guides_of_one_name_stay_apart():
    fits = [
        svi(normal_mean, y, guide=AutoDelta(normal_mean), num_steps=100, num_samples=1)
        for y in (torch.ones(3), -torch.ones(3))
    ]
    assert fits[0].samples["mu"] > fits[1].samples["mu"] + 0.5
    for fit in (*fits, *fits):
        assert fit.guide(torch.ones(3))["mu"] == fit.samples["mu"][0]


def test_targets_that_the_model_masks_may_be_missing():
    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(y)), pyro.poutine.mask(mask=~y.isnan()):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y.nan_to_num())

    y = torch.tensor([1.0] * 19 + [torch.nan] * 5)
    posterior = svi(model, y, guide=AutoDelta(model), batch_size=6, num_steps=600, num_samples=1)
    assert posterior.samples["mu"].item() == pytest.approx(19 / 20, abs=0.01)


@pytest.mark.slow
def test_a_product_of_layers_leaves_the_saddle_at_zero(rbf_prior, data):
    (x, y), (f, g) = data, (GPPriorBNN(rbf_prior, 8, name=name) for name in "fg")
    posterior = svi(regression(lambda x: f(x) * g(x)), x, y, num_samples=100)
    mean, sd = posterior.predict_moments(x)["mean"]
    assert ((mean - torch.sin(1.5 * x)).abs() < 4.5 * sd).all() and sd.mean() < NOISE


def test_three_classes(rbf_prior):
    x, f = points(90), GPPriorBNN(rbf_prior, 24, output_dim=3, outputscale=16.0)

    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Categorical(logits=f(x)), obs=y)

    posterior = svi(model, x, ((x[:, 0] + 3) // 2).long(), num_samples=200)
    assert posterior.log_predictive(torch.tensor([-2.0, 0.0, 2.0]), torch.arange(3)).min() > -0.3


@pytest.mark.parametrize("guide_class", [None, AutoRealNVP])
@pytest.mark.slow
# The predictions settle in these few steps, but the mean-field guide's scales do not.
@pytest.mark.filterwarnings("ignore:SVI has not converged. AutoDiagonalNormal.scale")
def test_with_many_rows_the_hidden_layer_is_learned(rbf_prior, guide_class):
    x = points(5000).float()
    model = regression(GPPriorBNN(rbf_prior, 24, name="f"), noise=None)
    guide = guide_class and guide_class(model)
    y = torch.sin(2 * x[:, 0]) + 0.1 * torch.randn(5000)
    posterior = svi(model, x, y, guide=guide, batch_size=256, num_steps=800, num_samples=50)
    assert 0.095 < posterior.samples["noise"].mean() < 0.105  # A guide left too wide inflates it.
    assert posterior.samples["f.hidden_weight"].shape == (50, 24) and len(posterior.losses) == 800
    assert rms(posterior.predict(x[:200])["mean"].mean(0) - torch.sin(2 * x[:200, 0])) < 0.04


def test_unsound_fits_warn_with_the_remedy(rbf_prior, data):
    quick = {"num_steps": 1, "num_samples": 1}
    f = GPPriorBNN(rbf_prior, 8, name="f")

    def subsampling(x, y):
        with pyro.plate("data", len(x), subsample_size=10) as rows:
            pyro.sample("y", dist.Normal(f(x[rows]), NOISE), obs=y[rows])

    with pytest.warns(UserWarning, match="ignore the data. Leave out guide="):
        svi(regression(f), *data, guide=AutoNormal(regression(f)), **quick)
    with pytest.warns(UserWarning, match="can be far off. Leave the method to run_svi"):
        svi(subsampling, *data, anneal_steps=1, num_steps=2, num_samples=1)
    frozen = GPPriorBNN(rbf_prior, 8, freeze_hidden=True, lengthscale=dist.LogNormal(0.0, 1.0))
    with pytest.warns(UserWarning, match="falsely narrow. Leave out guide="):
        svi(regression(frozen), *data, guide=AutoNormal(regression(frozen)), **quick)
    sampled = GPPriorBNN(rbf_prior, 8, lengthscale=dist.LogNormal(0.0, 1.0))
    many = svi(regression(sampled), *(part.repeat(30) for part in data), batch_size=10, **quick)
    with pytest.warns(UserWarning, match="lengthscales of 'bnn' is too narrow"):
        many.summary()


def test_rows_that_share_an_average_of_a_layer_are_exact(rbf_prior, data):
    (x, y), f = data, GPPriorBNN(rbf_prior, 8, name="f", freeze_hidden=True)
    averages = torch.block_diag(*[torch.ones(3, 3).double() / 3] * 10)
    model = regression(lambda x: f(x).view(-1, 3).mean(1).repeat_interleave(3))
    draws = svi(model, x, y, num_samples=200).predict(x)["mean"]
    joint = (averages @ f.covariance(x) @ averages).repeat(2, 2)
    assert_matches(draws, *gp_posterior(joint, y), ess=200)


def test_a_flat_likelihood_matches_elliptical_slice_sampling(rbf_prior, data):
    x, f = data[0], GPPriorBNN(rbf_prior, 8, name="f", freeze_hidden=True)
    posterior = svi(regression(lambda x: f(x) ** 3, noise=0.01), x, 0 * x, num_samples=200)
    features = f.marginal(x, 1.0).features
    chains = elliptical_slice(features, lambda v: -(v**6).sum(1) / (2 * 0.01**2), 100)
    assert_matches(posterior.function("f")(x), chains.mean(0), chains.std(0), ess=150)


def test_a_batch_size_on_few_rows_leaves_a_lengthscale_its_whole_spread(rbf_prior, data):
    model = regression(GPPriorBNN(rbf_prior, 8, lengthscale=dist.LogNormal(0.0, 1.0)))
    whole, batched = (svi(model, *data, batch_size=n, num_samples=200) for n in (None, 10))
    wanted = whole.samples["bnn.lengthscale"].log()
    assert_matches(batched.samples["bnn.lengthscale"].log(), wanted.mean(), wanted.std(), ess=50)


@pytest.mark.usefixtures("either_param_mode")
def test_maximum_likelihood_is_replayed_and_leaves_the_model_alone():
    class Line(PyroModule):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(1, 1, bias=False)
            self.offset = torch.nn.Parameter(torch.zeros(()))
            self.noise = PyroParam(torch.tensor(1.0), dist.constraints.positive)

        def forward(self, x, y=None):
            with pyro.plate("data", len(x)):
                mean = pyro.deterministic("mean", self.linear(x)[:, 0] + self.offset, 0)
                pyro.sample("y", dist.Normal(mean, self.noise), obs=y)

    model, x = Line(), points(50).float()
    y = 2 * x[:, 0] + 1 + 0.3 * torch.randn(50)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    posterior = svi(model, x, y, num_samples=2)
    design = torch.cat([x, torch.ones_like(x)], 1)
    fitted = design @ torch.linalg.lstsq(design, y[:, None]).solution[:, 0]
    assert torch.allclose(posterior.predict(x)["mean"], fitted, atol=1e-2)
    assert torch.allclose(posterior.params["noise"], (y - fitted).std(correction=0), rtol=0.01)
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert not list(pyro.get_param_store())


@pytest.mark.parametrize("options", [{}, {"anneal_steps": 1, "num_steps": 5}], ids=["own", "Adam"])
def test_fits_repeat_and_change_no_global_state(rbf_prior, data, options):
    model = regression(GPPriorBNN(rbf_prior, 8, name="f", lengthscale=PyroParam(2.0)), noise=None)
    kept = pyro.param("f.lengthscale", torch.tensor(7.0))
    state = torch.get_rng_state()
    first, again, other = (svi(model, *data, num_samples=3, seed=s, **options) for s in (1, 1, 2))
    assert torch.equal(state, torch.get_rng_state())
    assert dict(pyro.get_param_store().items()) == {"f.lengthscale": kept} and kept == 7
    assert torch.equal(first.losses, again.losses) and not torch.equal(first.losses, other.losses)
    torch.testing.assert_close(first.samples, again.samples, rtol=0, atol=0)
    low, high = (1.5, 2) if options else (0.5, 1.5)  # Five steps, or the top of the evidence.
    assert low < first.params["f.lengthscale"] < high


def test_a_handwritten_guide_and_optimiser():
    def guide(y):
        pyro.sample("mu", dist.Delta(pyro.param("centre", torch.zeros(()))))

    y = torch.ones(9)
    optim = pyro.optim.SGD({"lr": 0.1})
    posterior = svi(normal_mean, y, guide=guide, optim=optim, num_steps=3, num_samples=1)
    assert posterior.params["centre"] == pytest.approx(0.9)
    assert pyro.poutine.trace(posterior.guide).get_trace(y).nodes["mu"]["value"] == pytest.approx(
        0.9
    )
    with pytest.raises(ValueError, match=r"does not sample \['mu'\]"):
        svi(normal_mean, y, guide=lambda y: None)


def test_row_args_and_factors():
    def model(table, *, y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        assert len(table) == 20
        with pyro.plate("data", len(y)):
            pyro.factor("fit", -((y - mu) ** 2) / 2)

    options = {"model_kwargs": {"y": torch.ones(20)}, "row_args": ["y"], "batch_size": 5}
    options |= {"num_steps": 500, "num_samples": 1}
    posterior = svi(model, torch.zeros(20), guide=AutoDelta(model), **options)
    assert posterior.samples["mu"][0] == pytest.approx(20 / 21, abs=0.01)


def local_latent(y):
    with pyro.plate("data", len(y)):
        pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(0.0, 1.0)), 1.0), obs=y)


def own_subsample(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(y), subsample=torch.arange(2)) as rows:
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y[rows])


def own_scale(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    with pyro.plate("data", len(y)), pyro.poutine.scale(scale=20 / len(y)):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


def no_plate(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
    pyro.sample("y", dist.Normal(mu, 1.0).expand(y.shape).to_event(1), obs=y)


def summed_factor(y):
    normal_mean(y)
    pyro.factor("extra", -y.square().sum())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (local_latent, "one value for each row"),
        (own_subsample, "subsamples itself"),
        (own_scale, "scales 'y' by the size of its batch"),
        (no_plate, "'y' depends on the rows"),
        (summed_factor, "'extra' depends on the rows"),
    ],
)
def test_models_that_minibatches_would_get_wrong_are_refused(model, message):
    with pytest.raises(ValueError, match=message):
        svi(model, torch.randn(20), batch_size=5)


@pytest.mark.parametrize("batch_size", [None, 10])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda y: y[:, None], "squeeze"),
        (lambda y: y[:-1], "same number of rows"),
        (lambda y: y.index_fill(0, torch.tensor(17), torch.nan), r"NaN.*\[17\]"),
        (lambda y: None, "observes nothing"),
    ],
)
def test_bad_targets_are_named(rbf_prior, data, spoil, message, batch_size):
    with pytest.raises(ValueError, match=message):
        svi(regression(GPPriorBNN(rbf_prior, 8)), data[0], spoil(data[1]), batch_size=batch_size)


@pytest.mark.parametrize("batch_size", [None, 10])
def test_a_moved_layer_fits_and_resumes(rbf_prior, data, device, batch_size, tmp_path):
    """On a CPU the dtype stands in for the device, since one call moves both."""
    x, y = (part.to(device) for part in data)
    exact = gp_posterior(gram(rbf(), data[0].repeat(2)), data[1])
    model = regression(GPPriorBNN(rbf_prior, 32).to(device, torch.float64))
    options = {"batch_size": batch_size, "validation": (x, y), "checkpoint": tmp_path / "fit"}
    for _ in range(2):
        posterior = svi(model, x, y, num_samples=100, **options)
        mean = posterior.predict(x)["mean"]
        for value in (mean, posterior.samples["bnn.output_weight"]):
            assert (value.dtype, value.device) == (torch.float64, x.device)
        assert_matches(mean.cpu(), *exact, ess=100)


@pytest.mark.parametrize("beta", [1.0, 0.4])
@pytest.mark.slow
def test_an_intercept_beside_a_layer_keeps_its_width(rbf_prior, beta):
    model, data, mean, sd = counts_with_a_level(rbf_prior, beta)
    posterior = svi(model, *data, beta=beta, num_samples=400)
    assert_matches(posterior.samples["level"], mean, sd, ess=150)


@pytest.mark.parametrize("options", [{"batch_size": 2}, {"beta": 0.5}, {"anneal_steps": 1}])
def test_a_guide_that_runs_the_model_itself_cannot_be_rescaled(options):
    with pytest.raises(ValueError, match="runs the model itself"):
        svi(normal_mean, torch.ones(4), guide=AutoNormalMessenger(normal_mean), **options)


def test_two_parameters_of_one_name_are_refused():
    with pyro.settings.context(module_local_params=True):
        first, second = (PyroModule[torch.nn.Linear](1, 1) for _ in range(2))
        model = regression(lambda x: (first(x) + second(x))[:, 0])
        with pytest.raises(ValueError, match="Two parameters are named 'weight'"):
            svi(model, torch.ones(3, 1), torch.ones(3))


@pytest.mark.parametrize("is_hierarchical", [True, False])
def test_a_scale_of_other_latents_is_right_and_raises_no_doubt(is_hierarchical):
    def model(y):
        scale = pyro.sample("scale", dist.HalfNormal(1.0))
        with pyro.plate("groups", 5):
            effect = pyro.sample("effect", dist.Normal(0.0, scale if is_hierarchical else 1.0))
            pyro.sample("y", dist.Normal(effect, scale), obs=y)

    y, grid = torch.randn(5), torch.linspace(0.005, 5, 500)
    sds = (grid**2 + (grid**2 if is_hierarchical else 1)).sqrt()
    weights = (dist.Normal(0.0, sds[:, None]).log_prob(y).sum(1) - grid**2 / 2).softmax(0)
    mean, posterior = weights @ grid, svi(model, y, num_samples=400)
    assert_matches(posterior.samples["scale"], mean, (weights @ (grid - mean) ** 2).sqrt(), ess=150)
    with warnings.catch_warnings(action="error"):
        posterior.summary()
