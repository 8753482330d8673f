"""A sampler's coordinates, against the model's own density and the Jacobian that autograd finds."""

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_gpprior import GPPriorBNN
from pyro_gpprior._util.pyro_compat import validation
from pyro_gpprior.compiler.tracing import trace
from pyro_gpprior.infer.mcmc import integrated
from pyro_gpprior.infer.mcmc.integrated import Collapsed, Whitened
from pyro_gpprior.infer.mcmc.potential import Potential
from pyro_gpprior.infer.mcmc.transport import Transport
from pyro_gpprior.infer.nested.bases import choose_bases
from pyro_gpprior.infer.nested.mode import rough_mode
from pyro_gpprior.nn.auto import WithBases
from pyro_gpprior.program.arguments import Arguments
from pyro_gpprior.program.summary import Program
from tests.helpers import assert_matches, nuts

X = torch.linspace(-2, 2, 8, dtype=torch.float64)
Y, GROUP = X.sin() + 0.1 * (7 * X).cos(), torch.arange(8) % 3
ONE = torch.ones((), dtype=torch.float64)
SPREAD = dist.LogNormal(0 * ONE, 0.3)


def layer(prior, width, name="f"):
    return GPPriorBNN(prior, width, name=name, freeze_hidden=True, lengthscale=SPREAD).double()


def potential_of(model):
    program = Program.start(model, data := Arguments.of((X, Y), None))
    if wide := [name for name, one in program.run.layers.used.items() if one.is_auto]:
        program = Program.start(WithBases(model, choose_bases(program, wide, 1e9)), data)
    with validation(False):
        return Potential(program)


def somewhere(potential):
    """Any reference must do, though a precision is never negative."""
    reference = potential.first_reference
    return 0.3 * potential.random_position(), reference + torch.rand_like(reference)


def effects(f, family=dist.Normal):
    def model(x, y):
        level, spread = pyro.sample("level", dist.Normal(0 * ONE, 1.0)), pyro.sample("sd", SPREAD)
        effect = pyro.sample("effect", family(level, spread).expand([3]).to_event(1))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Bernoulli(logits=effect[GROUP] + f(x)), obs=(y > 0).double())

    return model


def two_layers(f, g):
    def model(x, y):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.StudentT(4.0, f(x), g(x).exp()), obs=y)

    return model


MODELS = {
    "by weights": lambda prior: effects(layer(prior, 4)),
    "by rows": lambda prior: effects(layer(prior, 16), dist.LogNormal),
    "heavy tails": lambda prior: effects(layer(prior, 4), lambda *a: dist.StudentT(3 * ONE, *a)),
    "two channels by rows": lambda prior: two_layers(layer(prior, 12), layer(prior, 12, "g")),
}


@pytest.mark.parametrize("kind", MODELS)
def test_whitening_and_centring_are_a_change_of_variables(rbf_prior, kind, monkeypatch):
    monkeypatch.setattr(integrated, "_MOST_SLOWDOWN", 0.0)
    potential = potential_of(model := MODELS[kind](rbf_prior))
    assert isinstance(whitened := potential.integrated, Whitened)
    assert not isinstance(whitened.charts[0].weights, Transport)
    assert whitened.is_by_rows == ("rows" in kind)
    assert_changes_variables(potential, model)


@pytest.mark.parametrize("most", [0, 5, 100], ids=["a layer", "and a level", "every term"])
@pytest.mark.parametrize("is_fixed", [False, True])
def test_so_is_a_transport(rbf_prior, most, is_fixed):
    fixed = GPPriorBNN(rbf_prior, 4, name="f", freeze_hidden=True).double()
    potential = potential_of(model := effects(fixed if is_fixed else layer(rbf_prior, 4)))
    transport = transport_of(whitened := potential.integrated, most)[0]
    whitened.charts = [whitened.charts[0]._replace(weights=transport)]
    assert_changes_variables(potential, model)


def transport_of(whitened, most):
    with validation(False):
        mode = rough_mode(whitened.model)
    near = mode.here.conditional
    pseudo = near.pseudo.log_concave(near.mean)
    return Transport(mode, whitened.terms, pseudo, most), mode, pseudo


@pytest.mark.parametrize("kind", ["lengthscale", "scale"])
def test_a_transport_follows_the_conditional_away_from_the_mode(rbf_prior, kind):
    f = GPPriorBNN(rbf_prior, "auto", name="f", lengthscale=SPREAD).double()

    def model(x, y):
        if kind == "scale":
            fn = dist.Normal(0 * ONE, pyro.sample("sd", SPREAD)).expand([3]).to_event(1)
        value = f(x) if kind == "lengthscale" else pyro.sample("effect", fn)[GROUP]
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Poisson(50 * value.exp()), obs=(50 * y.exp()).round())

    transport, mode, pseudo = transport_of(whitened := potential_of(model).integrated, 0)
    point, zeros = whitened.model.at(mode.theta[None] - 0.5), torch.zeros(whitened.size).double()
    design, identity = whitened.terms.design(point).dense()[0], torch.eye(whitened.size).double()
    precision = identity + design.T @ (pseudo.precision.view(-1, 1) * design)
    error = transport(point, zeros)[0] - precision.inverse() @ (pseudo.shift.flatten() @ design)
    root = torch.autograd.functional.jacobian(lambda white: transport(point, white)[0], zeros)
    assert error @ precision @ error < 0.01 and transport.slowdown < 1.01
    torch.testing.assert_close(root.T @ precision @ root, identity, atol=0.05, rtol=0)


def assert_changes_variables(potential, model):
    (point, reference), names = somewhere(potential), list(potential.program.run.latents)

    def flat(function, point):
        return torch.cat([one.flatten() for one in function(point, reference)])

    def slopes(function):
        steps = 1e-5 * torch.eye(len(point), dtype=torch.float64)
        return (
            torch.stack([flat(function, point + s) - flat(function, point - s) for s in steps])
            / 2e-5
        )

    values = trace(lambda *args: potential.values(names, *args), point.clone(), reference.clone())
    volume = slopes(lambda *args: values(*args)[0]).slogdet().logabsdet
    given = dict(zip(names, potential.values(names, point, reference), strict=True))
    joint = pyro.poutine.trace(pyro.poutine.condition(model, given)).get_trace(X, Y).log_prob_sum()
    energy, slope = potential.with_gradient(point, reference)
    assert abs(energy + joint + volume) < 1e-5
    graph = trace(potential.with_gradient, point.clone(), reference.clone())
    assert torch.allclose(slope, slopes(lambda *args: graph(*args)[0][:1])[:, 0], atol=1e-5)


def gaussian(f, mean, extra=lambda value: None):
    def model(x, y):
        gain, noise = pyro.sample("gain", SPREAD), pyro.sample("noise", SPREAD)
        with pyro.plate("data", len(x)):
            extra(value := f(x))
            pyro.sample("y", dist.Normal(mean(value, gain), noise), obs=y)

    return model


@pytest.mark.parametrize("width", [4, 16, "auto"])
@pytest.mark.parametrize("is_fixed", [False, True])
def test_integrated_weights_leave_the_gaussian_evidence(rbf_prior, width, is_fixed):
    f = (
        GPPriorBNN(rbf_prior, width, name="f", freeze_hidden=True)
        if is_fixed
        else layer(rbf_prior, width)
    )
    slope = (lambda gain: 1 + X) if is_fixed else (lambda gain: gain * (1 + X))
    potential = potential_of(gaussian(f, lambda value, gain: gain + slope(gain) * value))
    point, reference = somewhere(potential)
    graph = trace(potential.with_gradient, point.clone() / 2, reference)
    logs = potential.position.split(point.requires_grad_())
    assert "f.output_weight" not in logs
    gain, noise = logs["gain"].exp(), logs["noise"].exp()
    kernel = f.covariance(X, **({} if is_fixed else {"lengthscale": logs["f.lengthscale"].exp()}))
    covariance = kernel * slope(gain).outer(slope(gain)) + noise**2 * torch.eye(8)
    wanted = -dist.MultivariateNormal(gain.expand(8), covariance).log_prob(Y)
    wanted = wanted - SPREAD.base_dist.log_prob(point).sum()
    wanted = [wanted.detach(), *torch.autograd.grad(wanted, point)]
    for found in (graph(point, reference)[0], potential.with_gradient(point, reference)):
        # The wide limit is within the transfer's 0.1% of the prior's covariance.
        torch.testing.assert_close(found, wanted, atol=0.02 if width == "auto" else 1e-6, rtol=0)


@pytest.mark.parametrize(
    "linear",
    [lambda value: value - value.mean(0), lambda value: value + value.detach()],
    ids=["coupled rows", "a detach"],
)
def test_weights_are_integrated_out_through_any_linear_map(rbf_prior, linear):
    f = GPPriorBNN(rbf_prior, 4, name="f", freeze_hidden=True).double()
    potential = potential_of(gaussian(f, lambda value, gain: gain * linear(value)))
    point, reference = somewhere(potential)
    logs, matrix = potential.position.split(point), linear(torch.eye(8, dtype=torch.float64))
    covariance = (2 * logs["gain"]).exp() * matrix @ f.covariance(X) @ matrix.T
    fn = dist.MultivariateNormal(0 * Y, covariance + (2 * logs["noise"]).exp() * torch.eye(8))
    wanted = fn.log_prob(Y) + SPREAD.base_dist.log_prob(point).sum()
    assert abs(potential.with_gradient(point, reference)[0] + wanted) < 1e-6


@pytest.mark.parametrize(
    "parts",
    [
        (lambda value, gain: value.clamp(-50, 50),),
        (lambda value, gain: value if gain < 50 else value.square(),),
        (lambda value, gain: value, lambda value: pyro.factor("wall", -1e3 * (value > 50))),
    ],
    ids=["a far kink", "a far branch", "a far wall"],
)
def test_weights_are_not_integrated_where_that_could_be_wrong(rbf_prior, parts):
    potential = potential_of(gaussian(layer(rbf_prior, 4), *parts))
    assert not isinstance(potential.integrated, Collapsed)


@pytest.mark.parametrize("noise", [10.0, 0.1], ids=["weak data", "strong data"])
def test_a_hierarchy_mixes_in_short_trajectories(noise):
    y = torch.tensor([9.0, 3.0, -2.0, 4.0, 0.0, 1.0, 7.0, 5.0])

    def model(y):
        spread = pyro.sample("spread", dist.HalfNormal(5.0))
        with pyro.plate("groups", 8):
            effect = pyro.sample("effect", dist.Normal(3.0, spread))
            pyro.sample("y", dist.Normal(effect, noise), obs=y)

    grid = torch.linspace(0.005, 30, 3000)
    evidence = dist.Normal(3.0, (grid[:, None] ** 2 + noise**2).sqrt()).log_prob(y).sum(1)
    weights = (evidence + dist.HalfNormal(5.0).log_prob(grid)).softmax(0)
    mean = weights @ grid
    posterior = nuts(model, y, num_samples=600, warmup_steps=200, num_chains=1)
    assert_matches(
        posterior.samples["spread"], mean, (weights @ (grid - mean) ** 2).sqrt(), ess=200
    )
    stats = posterior.to_arviz().sample_stats
    assert stats["n_steps"].mean() < 10 and stats["diverging"].sum() <= 1
