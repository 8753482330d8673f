"""No name that a user picks, for a site, a layer, a plate or a scope, changes a result."""

import gpytorch.kernels as gk
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.contrib.autoname import name_count, scope
from pyro.infer import Predictive

from pyro_gpprior import AutoRealNVP, GPPriorBNN, InputWarning, Posterior
from pyro_gpprior.nn.tags import Role, role_of
from tests.helpers import NOISE, marginal, nuts, regression, svi, transfer

SCALE = dist.LogNormal(0.0, 0.5)
STEPS = {"num_steps": 3, "num_samples": 4}
RUNNERS = {
    "svi": lambda model, *data: svi(model, *data, **STEPS),
    "nuts": lambda model, *data: nuts(
        model,
        *data,
        num_samples=4,
        warmup_steps=3,
        num_chains=1,
        max_tree_depth=2,
        jit_compile=False,
    ),
}

pytestmark = pytest.mark.filterwarnings("ignore:.*(R-hat|sample size|largest tree|diverged)")


def assert_same(a, b):
    """Equal values in the same order, whatever their names."""
    assert len(a) == len(b) > 0
    torch.testing.assert_close(list(a.values()), list(b.values()), rtol=0, atol=0)


def assert_same_fit(models, fit, data, folder):
    fits = [fit(model, *data) for model in models]
    fits[1].save(folder / "fit")
    for other in (fits[1], Posterior.load(folder / "fit", models[1])):
        assert_same(fits[0].samples, other.samples)
        assert_same(fits[0].predict(*data), other.predict(*data))
        assert torch.equal(fits[0].log_predictive(*data), other.log_predictive(*data))
        assert sorted(fits[0].summary()["mean"]) == sorted(other.summary()["mean"])
    return fits[1]


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("form", [regression, marginal])
@pytest.mark.parametrize("freeze_hidden", [None, True])
def test_a_scope(rbf_prior, data, runner, form, freeze_hidden, tmp_path):
    f = GPPriorBNN(rbf_prior, 8, name="f", freeze_hidden=freeze_hidden, lengthscale=SCALE)
    scoped = scope(scope(model := form(f, noise=None), prefix="b.c"), prefix="a")
    posterior = assert_same_fit([model, scoped], RUNNERS[runner], data, tmp_path)
    values = posterior.predict(data[0], return_sites=["f.value", "a/b.c/f.value"])
    stock = Predictive(scoped, posterior.samples)(data[0])
    name = "a/b.c/mean" if form is regression else "a/b.c/f.value"
    assert all(torch.allclose(value, stock[name].view_as(value)) for value in values.values())


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("handler", ["scope", "name_count"])
def test_layers_that_share_a_name_stay_apart(rbf_prior, data, runner, handler, tmp_path):
    def layers(*names):
        return [GPPriorBNN(rbf_prior, 6, name=name, seed=i) for i, name in enumerate(names)]

    (f, g), (first, second) = layers("f", "g"), layers("f", "f")
    twice = name_count(regression(lambda x: first(x) + x * second(x)))
    if handler == "scope":
        twice = regression(lambda x: scope(first, "a")(x) + x * scope(second, "b")(x))
    assert_same_fit([regression(lambda x: f(x) + x * g(x)), twice], RUNNERS[runner], data, tmp_path)


def named_model(prior, layer, other, noise, level, per_row, y):
    f = GPPriorBNN(prior, 6, name=layer, freeze_hidden=True)
    g = GPPriorBNN(prior, 4, name=other)

    def model(x, targets=None):
        scale = pyro.sample(noise, dist.HalfNormal(1.0))
        mean = pyro.sample(level, dist.Normal(0.0, 10.0)) + f(x) + g(x)
        with pyro.plate("data", len(x)):
            mean = mean + pyro.sample(per_row, dist.Normal(0.0, 0.1))
            pyro.sample(y, dist.Normal(mean, scale), obs=targets)

    return model


@pytest.mark.parametrize("runner", [*RUNNERS, "flow"])
@pytest.mark.parametrize(
    "names",
    [
        ("f", "g", "f.noise", "g.level", "f.z", "g.obs"),
        ("f", "f.g", "f.hidden_bias", "f.output_bias", "my.hidden_weight", "f.hidden_weight"),
    ],
)
@pytest.mark.filterwarnings("ignore:There are fewer than")
def test_own_sites_named_like_a_layers(rbf_prior, data, runner, names, tmp_path):
    def flow(model, *data):
        return svi(model, *data, guide=AutoRealNVP(model, num_transforms=1), **STEPS)

    models = [named_model(rbf_prior, *one) for one in ("abcdef", names)]
    x, y = data[0][::3], data[1][::3] + 20
    with pytest.warns(InputWarning, match="drawn from their prior"):
        assert_same_fit(models, RUNNERS.get(runner, flow), (x, y), tmp_path).predict(x + 1)


def test_an_own_latent_named_like_the_value_is_summarised(rbf_prior, data):
    f = GPPriorBNN(rbf_prior, 6, name="f")
    model = regression(lambda x: f(x) + pyro.sample("f.value", dist.Normal(0.0, 1.0)))
    posterior = svi(model, *data, **STEPS)
    wanted = posterior.samples["f.value"].double().mean().item()
    assert posterior.summary().loc["f.value (30 values)", "mean"] == pytest.approx(wanted)


def test_a_new_scope_is_drawn_from_the_prior_with_a_warning(rbf_prior, data):
    f = GPPriorBNN(rbf_prior, 8, name="f", freeze_hidden=True)

    def model(x, y=None, arm="a"):
        scope(regression(f), prefix=arm)(x, y)

    posterior = svi(model, *data, num_steps=1, num_samples=200)
    with pytest.warns(InputWarning, match=r"no scope 'b/f'.*\['a/f'\]"):
        _, sd = posterior.predict_moments(data[0], model_kwargs={"arm": "b"})["b/mean"]
    assert sd.min() > 0.75


def test_batches_rescale_only_the_plate_of_the_rows_whatever_its_name():
    def part(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(mu, 1.0), obs=y)

    def model(y):
        scope(part, prefix="rows")(y)
        scope(part, prefix="side")(torch.ones(3))

    guide = pyro.infer.autoguide.AutoDelta(model)
    samples = svi(
        model, torch.ones(39), guide=guide, batch_size=4, num_steps=300, num_samples=1
    ).samples
    assert samples["rows/mu"].item() == pytest.approx(39 / 40, abs=0.01)
    assert samples["side/mu"].item() == pytest.approx(3 / 4, abs=0.01)


def test_a_subsampling_plate_under_a_scope_predicts_every_row():
    def model(x, y=None):
        slopes = pyro.sample("slopes", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        with pyro.plate("data", len(x), subsample_size=2) as rows:
            mean = pyro.deterministic("mean", x[rows, None] * slopes, event_dim=1)
            pyro.sample("y", dist.Normal(mean.sum(-1), NOISE), obs=y if y is None else y[rows])

    x = torch.arange(5.0)
    posterior = svi(scope(model, prefix="a"), x, x, **STEPS)
    wanted = x[:, None] * posterior.samples["a/slopes"][:, None]
    assert torch.equal(posterior.predict(x)["a/mean"], wanted)


def test_sites_carry_their_role_whatever_a_hyperparameter_is_called():
    def kernel(outputscale_of_x):
        return gk.ScaleKernel(gk.RBFKernel().initialize(lengthscale=outputscale_of_x))

    prior = transfer(kernel, (-1, 1), condition_on={"outputscale_of_x": (0.5, 2.0)})
    f = GPPriorBNN(prior, 4, outputscale_of_x=dist.Uniform(0.5, 2.0), outputscale=SCALE)
    first = pyro.poutine.trace(scope(f, "a")).get_trace(torch.zeros(1))
    again = pyro.poutine.trace(pyro.poutine.replay(scope(f, "a"), first)).get_trace(torch.zeros(1))
    roles = [Role.INPUT_SCALE, Role.OUTPUT_SCALE, *[Role.HIDDEN_WEIGHTS] * 2, Role.OUTPUT_WEIGHTS]
    assert [role_of(site) for _, site in again.iter_stochastic_nodes()] == roles


def test_hidden_weights_that_the_user_has_fixed_are_kept(rbf_prior, data):
    f, (x, y) = GPPriorBNN(rbf_prior, 6, name="f"), data
    fixed = {"a/f.hidden_weight": torch.randn(6), "a/f.hidden_bias": torch.randn(6)}
    both = regression(lambda x: scope(f, "b")(x) + scope(f, "a")(x) + scope(f, "c")(x))
    posterior = svi(pyro.condition(both, fixed), x, y, **STEPS)
    assert posterior.method.endswith("'b/f', 'c/f' frozen")
    weights = torch.cat([*fixed.values(), posterior.samples["a/f.output_weight"][0]])
    values = posterior.predict(x, return_sites=["a/f.value"])["a/f.value"]
    assert torch.allclose(values[0], rbf_prior.evaluate(x, weights))


@pytest.mark.parametrize("runner", RUNNERS)
@pytest.mark.parametrize("handler", [pyro.condition, pyro.do])
def test_output_weights_that_the_user_has_fixed_are_kept(rbf_prior, data, runner, handler):
    f, g = (GPPriorBNN(rbf_prior, 4, name=name, freeze_hidden=True) for name in "fg")
    fixed = {"f.output_weight": torch.randn(4)}
    posterior = RUNNERS[runner](handler(regression(lambda x: f(x) + g(x)), fixed), *data)
    values = posterior.predict(data[0], return_sites=["f.value"])["f.value"]
    assert torch.allclose(values, pyro.condition(f, fixed)(data[0]))


def test_a_checkpoint_tells_layers_of_one_name_apart(rbf_prior, data, tmp_path):
    def fit(lengthscale):
        first, second = (GPPriorBNN(rbf_prior, 4, lengthscale=one) for one in (lengthscale, 1.0))
        model = regression(lambda x: scope(first, "a")(x) + scope(second, "b")(x))
        svi(model, *data, checkpoint=tmp_path / "fit", **STEPS)

    fit(1.0)
    with pytest.raises(ValueError, match="other layers"):
        fit(0.5)
