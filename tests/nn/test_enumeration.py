"""Enumeration must give the mixture of the evidences that each choice gives alone."""

import itertools

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import TraceEnum_ELBO, config_enumerate

from pyro_gpprior import GPPriorBNN, InputWarning

X = torch.linspace(-3, 3, 5, dtype=torch.float64)
Y = X.sin() + 0.3 * (7 * X).cos()
TWO, THREE = X.new_tensor([0.2, 0.6]), X.new_tensor([0.5, 1.0, 2.0])
USES = {
    "noise": lambda f, a, b: f.marginal(X, TWO[a]),
    "the second site alone": lambda f, a, b: f.marginal(X, THREE[b]),
    "both sites": lambda f, a, b: f.marginal(X, TWO[a] * THREE[b]),
    "beside noise for each row": lambda f, a, b: f.marginal(X, 0.2 + X.abs(), TWO[a]),
    "hyperparameters": lambda f, a, b: f.marginal(X, TWO[a], lengthscale=THREE[b]),
    "both for the features": lambda f, a, b: f.marginal(
        X, 0.3, lengthscale=TWO[a], outputscale=THREE[b]
    ),
}


def choices():
    return [pyro.sample(f"of {n}", dist.Categorical(X.new_ones(n))) for n in (2, 3)]


@pytest.mark.parametrize("nesting", [0, 1, 2])
@pytest.mark.parametrize("use", USES)
def test_a_marginal_is_summed_over_the_choices(rbf_prior, use, nesting):
    f = GPPriorBNN(rbf_prior, 8, freeze_hidden=True)

    @config_enumerate
    def model():
        pyro.sample("y", USES[use](f, *choices()), obs=Y)

    each = torch.stack([USES[use](f, *c).log_prob(Y) for c in itertools.product((0, 1), (0, 1, 2))])
    elbo = TraceEnum_ELBO(max_plate_nesting=nesting)
    assert elbo.loss(model, lambda: None) == pytest.approx(-each.exp().mean().log().item())
    assert elbo.loss(model, config_enumerate(choices)) == pytest.approx(-each.mean().item())


def test_each_row_may_choose_its_own_noise(rbf_prior):
    f = GPPriorBNN(rbf_prior, 8, freeze_hidden=True)
    weights = pyro.poutine.trace(f).get_trace(X)
    mean, prior = weights.nodes["_RETURN"]["value"], weights.log_prob_sum()
    given = {name: weights.nodes[name]["value"] for name in weights.stochastic_nodes}

    @config_enumerate
    def model():
        with pyro.plate("data", len(X)):
            scale = TWO[pyro.sample("choice", dist.Categorical(X.new_ones(2)))]
            pyro.sample("y", dist.Normal(f(X), scale), obs=Y)

    wanted = prior + dist.Normal(mean, TWO[:, None]).log_prob(Y).exp().mean(0).log().sum()
    loss = TraceEnum_ELBO(max_plate_nesting=1).loss(pyro.condition(model, given), lambda: None)
    assert loss == pytest.approx(-wanted.item())


def test_as_many_choices_as_rows_is_not_guessed_in_silence(rbf_prior):
    f = GPPriorBNN(rbf_prior, 8, freeze_hidden=True)

    @config_enumerate
    def model():
        pyro.sample("y", f.marginal(X[:2], TWO[choices()[0]]), obs=Y[:2])

    with pytest.warns(InputWarning, match="max_plate_nesting=1"):
        TraceEnum_ELBO(max_plate_nesting=0).loss(model, lambda: None)
