"""``num_groups`` in the NumPyro layer."""

import numpy as np
import pyro
import pytest
import torch

import pyro_gpprior
from tests.helpers import NOISE, assert_covariance, gram, rbf

jax = pytest.importorskip("jax")
numpyro = pytest.importorskip("numpyro")

from numpyro import handlers  # noqa: E402
from numpyro.infer import Predictive  # noqa: E402

from pyro_gpprior.numpyro import GPPriorBNN  # noqa: E402

X, INDEX = np.array([-1.0, 0.0, -1.0, 0.5, -1.0, 0.0]), np.array([1, 1, 0, 2, 2, 0])
KEY = jax.random.key(0)


def model_of(f):
    def model(x, index, y=None):
        with numpyro.plate("data", len(x)):
            mean = numpyro.deterministic("mean", f(x, group=index))
            numpyro.sample("y", numpyro.distributions.Normal(mean, NOISE), obs=y)

    return model


def tensor(array):
    return torch.tensor(np.array(array)).double()


def test_equal_weights_give_the_pyro_layers_values_and_gradients(rbf_prior):
    options = {"num_groups": 3, "output_dim": 2, "freeze_hidden": True}
    theirs, ours = (kind(rbf_prior, 8, **options) for kind in (pyro_gpprior.GPPriorBNN, GPPriorBNN))
    weight = torch.randn(3, 8, 2, requires_grad=True)
    total = pyro.condition(theirs, {"bnn.output_weight": weight})(X, group=INDEX).sin().sum()

    @jax.value_and_grad
    def found(weight, index):
        f = handlers.seed(handlers.substitute(ours, {"bnn.output_weight": weight}), 0)
        return jax.numpy.sin(f(X, group=index)).sum()

    wanted, array = (total.detach(), *torch.autograd.grad(total, weight)), weight.detach().numpy()
    for pair in (jax.jit(lambda w: found(w, INDEX))(array), jax.jit(found)(array, INDEX)):
        torch.testing.assert_close(
            [*map(tensor, pair)], wanted, atol=1e-4, rtol=0, check_dtype=False
        )


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["known index", "traced index"])
def test_new_groups_are_independent_draws_of_the_prior(rbf_prior, wrap):
    predictive = Predictive(model_of(GPPriorBNN(rbf_prior, 32, num_groups=1)), num_samples=4000)
    draws = wrap(lambda index: predictive(KEY, X, index))(INDEX)["mean"]
    assert_covariance(tensor(draws), gram(rbf(), tensor(X)) * tensor(INDEX[:, None] == INDEX))


def test_a_fit_does_not_take_an_index_beyond_its_groups(rbf_prior):
    f = GPPriorBNN(rbf_prior, 8, name="f", num_groups=2, freeze_hidden=True)

    def total(weight, index):
        with handlers.seed(rng_seed=0), handlers.substitute(data={"f.output_weight": weight}):
            return f(X, group=index).sum()

    with pytest.raises(ValueError, match="num_groups=2, but is being fitted to the group 2"):
        jax.grad(total)(np.ones((2, 8)), INDEX)
    with pytest.warns(pyro_gpprior.InputWarning, match="from 0 to 1"):
        assert np.isnan(jax.jit(jax.value_and_grad(total))(np.ones((2, 8)), INDEX)[0])
        jax.effects_barrier()
