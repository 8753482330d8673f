import copy
import pickle

import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch import kernels
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Trace_ELBO
from pyro.infer.autoguide import AutoNormal, init_to_sample
from pyro.nn import PyroModule, PyroParam, PyroSample
from pyro.optim import Adam

from pyro_gpprior import GPPriorBNN
from tests.helpers import (
    assert_covariance,
    cached_transfer,
    error,
    gram,
    latent_names,
    marginal,
    points,
    rbf,
    regression,
    rms,
    scaled,
    svi,
    with_values,
)

WEIGHTS = {"hidden_weight", "hidden_bias", "output_weight"}


def sites(model, *args):
    return latent_names(poutine.trace(model).get_trace(*args))


def test_site_names(rbf_prior):
    x, prior = points(3), dist.LogNormal(0.0, 1.0)
    assert sites(GPPriorBNN(rbf_prior), x) == {f"bnn.{site}" for site in WEIGHTS}
    frozen = GPPriorBNN(rbf_prior, name="f", freeze_hidden=True, lengthscale=prior)
    assert sites(frozen, x) == {"f.output_weight", "f.lengthscale"}
    heavy_tailed = cached_transfer(with_values(kernels.RQKernel(), alpha=0.2), (-3, 3))
    assert sites(GPPriorBNN(heavy_tailed, name="f"), x) == {
        f"f.{s}" for s in WEIGHTS | {"output_bias"}
    }


def test_a_parent_names_the_layer_and_shares_one_draw(rbf_prior):
    class Parent(PyroModule):
        def __init__(self):
            super().__init__()
            self.trend = GPPriorBNN(rbf_prior, name="unused")

        def forward(self, x):
            return self.trend(x), self.trend(x[:2])

    whole, part = Parent()(points(5))
    assert torch.allclose(whole[:2], part)
    assert sites(Parent(), points(5)) == {f"trend.{site}" for site in WEIGHTS}


def test_two_uses_need_two_names_or_sample_function(rbf_prior):
    f, g, x = GPPriorBNN(rbf_prior, name="f"), GPPriorBNN(rbf_prior, name="g"), points(4)
    assert len(sites(lambda: f(x) + g(x))) == 6
    with pytest.raises(RuntimeError, match="sample_function"):
        sites(lambda: f(x) + f(x))
    function = f.sample_function()
    assert torch.allclose(function(x)[:2], function(x[:2]))


def test_outputs_are_independent(rbf_prior):
    x = points(3)
    with pyro.plate("functions", 20_000, dim=-2):
        draws = GPPriorBNN(rbf_prior, 8, output_dim=2)(x)
    assert draws.shape == (20_000, 3, 2)
    assert_covariance(draws, torch.kron(gram(rbf(), x).contiguous(), torch.eye(2)))


@pytest.mark.parametrize(
    "form", [lambda v: v, PyroParam, lambda v: dist.Uniform(v, v + 1e-6), torch.nn.Parameter]
)
def test_every_form_of_hyperparameter_rescales(ard_prior, form):
    lengthscale, x = torch.tensor([2.0, 3.0, 4.0]), points(4, 3)
    f = GPPriorBNN(ard_prior, 8, lengthscale=form(lengthscale), outputscale=form(torch.tensor(9.0)))
    with pyro.plate("functions", 20_000, dim=-2), torch.no_grad():
        assert_covariance(f(x), gram(scaled(rbf(lengthscale, ard_num_dims=3), 9.0), x))


def test_a_scalar_prior_expands_and_a_call_overrides_it(ard_prior):
    f, x = GPPriorBNN(ard_prior, name="f", lengthscale=dist.LogNormal(0.0, 1.0)), points(4, 3)
    trace = poutine.trace(f).get_trace(x)
    lengthscale = trace.nodes["f.lengthscale"]["value"]
    assert lengthscale.unique().shape == (3,)
    again = poutine.trace(poutine.replay(f, trace)).get_trace(2 * x, lengthscale=2 * lengthscale)
    assert "f.lengthscale" not in again
    assert torch.allclose(again.nodes["_RETURN"]["value"], trace.nodes["_RETURN"]["value"])


def train(f, x, y, steps=5):
    model = regression(f)
    guide = AutoNormal(model, init_loc_fn=init_to_sample)
    if pyro.settings.get("module_local_params"):
        loss = Trace_ELBO().differentiable_loss(model, guide, x, y)
        optimiser = torch.optim.Adam(f.parameters(), 0.1)
        loss.backward()
        optimiser.step()
    else:
        svi = SVI(model, guide, Adam({"lr": 0.1}), Trace_ELBO())
        for _ in range(steps):
            svi.step(x, y)


def test_svi_trains_only_pyro_params(rbf_prior, data):
    f = GPPriorBNN(
        rbf_prior, 8, name="f", lengthscale=PyroParam(2.0), outputscale=torch.tensor(3.0)
    )
    train(f, *data)
    assert [name for name in pyro.get_param_store() if name.startswith("f.")] == ["f.lengthscale"]
    assert f.outputscale == 3 and 0 < f.lengthscale.item() != pytest.approx(2)


@pytest.mark.usefixtures("either_param_mode")
def test_a_second_layer_of_one_name_keeps_its_own_values(rbf_prior, data):
    first, second = (GPPriorBNN(rbf_prior, 8, lengthscale=PyroParam(v)) for v in (2.0, 0.5))
    train(first, *data)
    trained = first.lengthscale.item()
    assert trained != pytest.approx(2)
    second(data[0])
    assert second.lengthscale.item() == pytest.approx(0.5)
    train(second, *data)
    assert second.lengthscale.item() != pytest.approx(0.5) and first.lengthscale.item() == trained


def test_a_layer_built_inside_its_model_learns_through_the_store(rbf_prior, data):
    def build():
        return GPPriorBNN(rbf_prior, 16, name="f", freeze_hidden=True, lengthscale=PyroParam(3.0))

    models = marginal(build()), lambda x, y: marginal(build())(x, y)
    outside, inside = (svi(model, *data, num_steps=20, num_samples=1).params for model in models)
    assert inside["f.lengthscale"] == outside["f.lengthscale"] < 2.5


def test_hyperparameters_can_be_assigned(rbf_prior):
    f, x = GPPriorBNN(rbf_prior, 8, name="f", lengthscale=3.0), points(4)
    f.lengthscale = PyroSample(dist.LogNormal(0.0, 1.0))
    assert "f.lengthscale" in sites(f, x)
    f.lengthscale, f.outputscale = PyroParam(0.5), 4.0
    assert "f.lengthscale" not in sites(f, x)
    f.lengthscale = torch.tensor(2.0)
    assert error(f.covariance(x).detach(), 4 * gram(rbf(2.0), x)) < 1e-6
    assert [name for name, _ in f.named_parameters()] == ["lengthscale_unconstrained"]


@pytest.mark.parametrize("frozen", [False, True])
def test_forward_and_reverse_derivatives_agree(rbf_prior, frozen):
    function, x = GPPriorBNN(rbf_prior, 8, freeze_hidden=frozen).sample_function(), points(3)
    wanted = torch.autograd.functional.jacobian(function, x)
    for transform in (torch.func.jacfwd, torch.func.jacrev):
        assert torch.allclose(transform(function)(x), wanted)


def test_values_loaded_into_the_store_are_used(rbf_prior, data, tmp_path):
    first, second = (GPPriorBNN(rbf_prior, 8, lengthscale=PyroParam(2.0)) for _ in range(2))
    train(first, *data)
    state = copy.deepcopy(pyro.get_param_store().get_state())
    pyro.clear_param_store()
    pyro.get_param_store().set_state(state)
    second(data[0])
    assert second.lengthscale.item() == first.lengthscale.item() != pytest.approx(2)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda f: pickle.loads(pickle.dumps(f))])
@pytest.mark.parametrize("frozen", [False, True])
def test_copies_give_the_same_function(ard_prior, clone, frozen):
    hyperparameters = {"lengthscale": dist.Gamma(2.0, 1.0), "outputscale": PyroParam(2.0)}
    f, x = GPPriorBNN(ard_prior, 8, freeze_hidden=frozen, **hyperparameters), points(4, 3)
    trace = poutine.trace(f).get_trace(x)
    pyro.clear_param_store()
    assert torch.equal(poutine.replay(clone(f), trace)(x), trace.nodes["_RETURN"]["value"])


def test_to_moves_every_site(ard_prior, device):
    f = GPPriorBNN(ard_prior, 8, lengthscale=dist.LogNormal(0.0, 1.0), outputscale=PyroParam(2.0))
    x = points(4, 3).float()
    assert f(x).dtype == torch.float32
    pyro.clear_param_store()
    trace = poutine.trace(f.to(device, torch.float64)).get_trace(x.to(device))
    values = [site["value"] for site in trace.nodes.values() if "value" in site]
    assert {(value.dtype, value.device.type) for value in values} == {(torch.float64, device.type)}


@pytest.mark.parametrize("jit", [False, True])
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`torch.jit.trace` is deprecated")  # Pyro's jit_compile.
def test_stock_mcmc_fits_the_data(rbf_prior, data, jit):
    x, y = (part.float() for part in data)
    model = regression(GPPriorBNN(rbf_prior, 8, lengthscale=dist.LogNormal(0.0, 0.3)))
    # The tracer warns of every check of a shape or a value, in Pyro's code as in the layer's.
    kernel = NUTS(model, max_tree_depth=5, jit_compile=jit, ignore_jit_warnings=True)
    mcmc = MCMC(kernel, 10, 30, disable_progbar=True)
    mcmc.run(x, y)
    fitted = pyro.infer.Predictive(model, mcmc.get_samples())(x)["mean"].mean(0)
    assert rms(fitted - y) < 0.5 * y.std()


def test_render_model_draws_the_weights_outside_the_plate(rbf_prior, data):
    pytest.importorskip("graphviz")
    f = GPPriorBNN(rbf_prior, 8, name="f", lengthscale=dist.LogNormal(0.0, 1.0))
    relations = pyro.infer.inspect.get_model_relations(regression(f), data)
    assert set(relations["sample_sample"]["mean"]) == {f"f.{s}" for s in WEIGHTS | {"lengthscale"}}
    assert set(relations["plate_sample"]["data"]) == {"mean", "y"}
    assert "f.hidden_weight" in pyro.render_model(regression(f), data).source


def test_a_frozen_layer_is_stationary_seeded_and_close(matern_prior):
    f, x = GPPriorBNN(matern_prior, 256, freeze_hidden=True), points(50)
    assert error(f.covariance(x), matern_prior.covariance(x)) < 0.01
    assert error(f.covariance(x + 40), f.covariance(x)) < 1e-10
    same, other = (GPPriorBNN(matern_prior, 256, freeze_hidden=True, seed=s) for s in (0, 1))
    assert torch.equal(same.covariance(x), f.covariance(x))
    assert not torch.equal(other.covariance(x), f.covariance(x))
    odd = GPPriorBNN(matern_prior, 7, freeze_hidden=True).covariance(x)
    assert torch.allclose(odd.diagonal(), f.covariance(x).diagonal())


def test_many_rows_are_evaluated_in_chunks(rbf_prior, monkeypatch):
    function, x = GPPriorBNN(rbf_prior, 8).sample_function(), points(50)
    whole = function(x)
    monkeypatch.setattr("pyro_gpprior.network.backend._ELEMENTS_AT_ONCE", 100)
    assert torch.allclose(function(x), whole)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"width": 0}, "at least 1"),
        ({"width": 2.5}, "integer"),
        ({"width": [4, 4]}, "1 block"),
        ({"lenghtscale": 1.0}, "has lengthscale, outputscale"),
        ({"lengthscale": 0.0}, "positive"),
        ({"lengthscale": torch.ones(2)}, r"shape \(3,\)"),
        ({"lengthscale": dist.Normal(1.0, 1.0)}, "LogNormal"),
        ({"lengthscale": dist.LogNormal(torch.zeros(2), 1.0)}, r"shape \(3,\)"),
        ({"outputscale": torch.distributions.Gamma(1.0, 1.0)}, "pyro.distributions"),
        ({"outputscale": 2 * torch.ones((), requires_grad=True)}, "at the call"),
        ({"freeze_hidden": "yes"}, "True, False or None"),
    ],
)
def test_bad_options_are_named(ard_prior, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        GPPriorBNN(ard_prior, **options)
