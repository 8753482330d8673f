"""What is found of small models: which latents are Gaussian, and how the rows read them."""

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_gpprior import GPPriorBNN
from pyro_gpprior.latent.joint import Unsuited
from pyro_gpprior.latent.model import LatentModel
from pyro_gpprior.program.arguments import Arguments
from pyro_gpprior.program.summary import Program

X, GROUP = torch.linspace(-2, 2, 12), torch.arange(12) % 4
Y = X.sin()
LABELS = (Y > 0).float()


def normal(name, *shape, loc=0.0, scale=1.0):
    return pyro.sample(name, dist.Normal(loc, scale).expand(shape).to_event())


def positive(name):
    return pyro.sample(name, dist.HalfNormal(1.0))


def observe(fn, value=Y, name="y"):
    pyro.sample(name, fn.to_event(), obs=value)


def gaussian(mean, value=Y):
    observe(dist.Normal(mean, positive("noise")), value)


def find(prior, body):
    """``body`` takes the results of two layers, as functions of nothing or of other inputs."""
    f, g = (GPPriorBNN(prior, 4, name=name, freeze_hidden=True) for name in "fg")
    program = Program.start(lambda x, y: body(f, g), Arguments.of((X, Y), None))
    return LatentModel.find(program)


# The effects that are taken, the rows and the channels, and whether it is conjugate.
SUITED = {
    "regression": (lambda f, g: gaussian(f(X)), "", (12, 1), True),
    "a sum": (lambda f, g: gaussian(normal("a") + f(X) + X * g(X)), "a", (12, 1), True),
    "centred groups": (
        lambda f, g: gaussian(normal("z", 4, loc=normal("a"), scale=positive("sd"))[GROUP] + f(X)),
        "a z",
        (12, 1),
        True,
    ),
    "non-centred groups": (
        lambda f, g: gaussian(positive("sd") * normal("z", 4)[GROUP]),
        "z",
        (12, 1),
        True,
    ),
    "a random walk": (lambda f, g: gaussian(normal("z", 12).cumsum(0)), "z", (12, 1), True),
    "a Gaussian log scale": (
        lambda f, g: gaussian(normal("z", 4, scale=normal("s").exp())[GROUP] + f(X)),
        "z",
        (12, 1),
        True,
    ),
    "a Gaussian gain": (lambda f, g: gaussian(normal("gain") * f(X)), "", (12, 1), True),
    "heavy-tailed groups": (
        lambda f, g: gaussian(
            pyro.sample("z", dist.StudentT(3.0).expand([4]).to_event())[GROUP] + f(X)
        ),
        "",
        (12, 1),
        True,
    ),
    "bin averages": (lambda f, g: gaussian(f(X).view(4, 3).mean(1), Y[:4]), "", (4, 1), True),
    "a summed factor": (
        lambda f, g: pyro.factor("fit", -(Y - f(X)).square().sum() / 2),
        "",
        (12, 1),
        True,
    ),
    "a matrix of counts": (
        lambda f, g: observe(dist.Poisson((normal("z", 3, 1) + f(X)).exp()), LABELS.expand(3, 12)),
        "z",
        (36, 1),
        False,
    ),
    "ordered classes": (
        lambda f, g: observe(
            dist.OrderedLogistic(f(X), normal("cut") + torch.arange(4)), LABELS.long()
        ),
        "",
        (12, 1),
        False,
    ),
    "labels": (
        lambda f, g: observe(dist.Bernoulli(logits=normal("a") + f(X)), LABELS),
        "a",
        (12, 1),
        False,
    ),
    "a far kink": (lambda f, g: gaussian(f(X).clamp(-50, 50)), "", (12, 1), False),
    "a noise layer": (lambda f, g: observe(dist.Normal(f(X), g(X).exp())), "", (12, 2), False),
    "a product": (lambda f, g: gaussian(f(X) * g(X)), "", (12, 2), False),
    "classes": (
        lambda f, g: observe(dist.Categorical(logits=X[:, None] * normal("b", 4)), GROUP),
        "b",
        (12, 4),
        False,
    ),
}


@pytest.mark.parametrize("case", SUITED)
def test_the_form_of_a_model(rbf_prior, case):
    body, effects, shape, is_conjugate = SUITED[case]
    model = find(rbf_prior, body)
    assert sorted(model.joint.effects) == effects.split()
    assert (model.shape, model.is_conjugate) == (shape, is_conjugate)


def test_a_layer_that_feeds_another_stays_among_the_hyperparameters(rbf_prior):
    model = find(rbf_prior, lambda f, g: gaussian(g(f(X))))
    assert list(model.joint.layers) == ["g"] and "f.output_weight" in model.joint.latents.slices


UNSUITED = {
    "draws random numbers": lambda f, g: gaussian(f(X) + torch.randn(12)),
    "couples the rows": lambda f, g: pyro.factor("fit", f(X.repeat(20)).logsumexp(0)),
    "a latent chooses": lambda f, g: gaussian(f(X)[(GROUP + positive("lag")).long() % 12]),
}


@pytest.mark.parametrize("reason", UNSUITED)
def test_a_model_of_another_form_is_refused_with_the_reason(rbf_prior, reason):
    with pytest.raises(Unsuited, match=reason):
        find(rbf_prior, UNSUITED[reason])
