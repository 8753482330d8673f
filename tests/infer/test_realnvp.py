import copy
import math

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import init_to_mean
from pyro.optim import Adam

from pyro_gpprior import AutoRealNVP
from tests.helpers import assert_matches, normal_mean, svi

DESIGN = torch.tensor([[2.0, 2.0, 0.0], [0.0, 2.0, 2.0]])
Y = torch.tensor([1.0, -2.0])


def linear(y=Y):
    z = pyro.sample("z", dist.Normal(torch.zeros(3), 1.0).to_event(1))
    pyro.sample("y", dist.Normal(z @ DESIGN.T, 1.0).to_event(1), obs=y)


@pytest.mark.slow
def test_recovers_a_correlated_gaussian_and_its_evidence():
    guide = AutoRealNVP(linear, num_transforms=3, hidden_dim=16)
    optim = pyro.optim.ClippedAdam({"lr": 0.02, "lrd": 0.994})
    fit = SVI(linear, guide, optim, Trace_ELBO(num_particles=64, vectorize_particles=True))
    for _ in range(500):
        fit.step()
    covariance = (torch.eye(3) + DESIGN.T @ DESIGN).inverse()
    draws = Predictive(linear, guide=guide, num_samples=2000, parallel=True)()["z"]
    assert_matches(draws, covariance @ DESIGN.T @ Y, covariance.diagonal().sqrt(), ess=2000)
    evidence = dist.MultivariateNormal(0 * Y, DESIGN @ DESIGN.T + torch.eye(2)).log_prob(Y)
    loss = Trace_ELBO(num_particles=4000, vectorize_particles=True).loss(linear, guide)
    assert abs(loss + evidence) < 0.05  # The best mean-field guide is 0.8 nats short.
    spread = guide.quantiles([0.159, 0.841])["z"].diff(dim=0)[0] / 2
    assert torch.allclose(spread, covariance.diagonal().sqrt(), rtol=0.12)


@pytest.mark.parametrize("size", [1, 2, 1000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_starts_as_the_identity_in_the_models_dtype(size, dtype, device):
    loc = torch.zeros(size, dtype=dtype, device=device)
    guide = AutoRealNVP(lambda: pyro.sample("z", dist.Normal(loc, 1.0).to_event(1)), init_scale=0.5)
    z = guide()["z"]
    assert (z.dtype, z.device) == (dtype, loc.device)
    wanted = dist.Normal(guide.loc, 0.5).log_prob(z).sum()
    assert torch.allclose(guide.get_posterior().log_prob(z), wanted)


def test_the_kept_density_equals_the_inverse_pass():
    guide = AutoRealNVP(linear)
    guide()
    for parameter in guide.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    posterior = guide.get_posterior()
    z = posterior.rsample((5,))
    assert torch.allclose(posterior.log_prob(z), posterior.log_prob(z.clone()), atol=1e-3)


def test_constrained_sites_in_plates():
    def model():
        with pyro.plate("groups", 2):
            pyro.sample("p", dist.Dirichlet(torch.ones(3)))

    guide = AutoRealNVP(model)
    assert torch.allclose(guide()["p"].sum(-1), torch.ones(2)) and guide.median()["p"].shape == (
        2,
        3,
    )


@pytest.mark.usefixtures("either_param_mode")
def test_a_second_guide_starts_afresh_and_trains():
    def step(guide):
        if not pyro.settings.get("module_local_params"):
            return SVI(linear, guide, Adam({"lr": 0.1}), Trace_ELBO()).step()
        Trace_ELBO().differentiable_loss(linear, guide).backward()
        return torch.optim.Adam(guide.parameters(), 0.1).step()

    first, second = AutoRealNVP(linear), AutoRealNVP(linear)
    step(first)
    kept = copy.deepcopy(first.state_dict())
    second()
    assert torch.allclose(second.log_scale, torch.tensor(math.log(0.1)))
    step(second)
    assert second.flow[0].hyper[-1].bias.abs().min() > 0
    assert kept
    torch.testing.assert_close(first.state_dict(), kept, rtol=0, atol=0)


def test_copies_and_state_dicts():
    guide = svi(linear, guide=AutoRealNVP(linear), num_steps=20, num_samples=1).guide
    clone, fresh = copy.deepcopy(guide), AutoRealNVP(linear)
    fresh.load_state_dict(guide.state_dict())
    draws = [
        poutine.seed(one, 0)()["z"] if one.prototype_trace else one()
        for one in (guide, clone, fresh)
    ]
    assert guide.model is not None and clone.model is not None
    assert torch.equal(draws[0], draws[1]) and torch.equal(draws[0], poutine.seed(fresh, 0)()["z"])
    other = AutoRealNVP(normal_mean)
    other.load_state_dict(guide.state_dict())
    with pytest.raises(ValueError, match="3 latent values"):
        other(Y)


@pytest.mark.parametrize("size", [1, 5])
def test_sticking_the_landing_gives_the_path_gradient_of_the_inverse_pass(size):
    zeros = torch.zeros(size, dtype=torch.float64)
    guide = AutoRealNVP(lambda: pyro.sample("z", dist.Normal(zeros, 1.0).to_event(1)))
    guide()
    for parameter in guide.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    posterior = guide.get_posterior()
    z = posterior.rsample((4,))
    fixed = z.detach().requires_grad_()
    (score,) = torch.autograd.grad(posterior.log_prob(fixed).sum(), fixed, retain_graph=True)
    wanted = torch.autograd.grad(z, list(guide.parameters()), score, retain_graph=True)
    found = torch.autograd.grad(posterior.log_prob(z).sum(), list(guide.parameters()))
    torch.testing.assert_close(found, wanted)


@pytest.mark.parametrize("sticks", [True, False])
def test_a_perfect_fit_has_a_gradient_only_without_sticking_the_landing(sticks):
    def model():
        pyro.sample("z", dist.Normal(torch.zeros(4), 0.1).to_event(1))

    guide = AutoRealNVP(model, init_loc_fn=init_to_mean, stick_the_landing=sticks)
    Trace_ELBO().loss_and_grads(model, guide)
    assert (max(parameter.grad.abs().max() for parameter in guide.parameters()) < 1e-4) == sticks


@pytest.mark.slow
def test_beats_mean_field_on_a_funnel():
    def funnel():
        width = pyro.sample("log_width", dist.Normal(0.0, 1.5)).exp()
        pyro.sample("z", dist.Normal(torch.zeros(3), width[..., None]).to_event(1))

    guide = AutoRealNVP(funnel, num_transforms=3, hidden_dim=16)
    optim = pyro.optim.ClippedAdam({"lr": 0.04, "lrd": 0.993})
    fit = SVI(funnel, guide, optim, Trace_ELBO(num_particles=64, vectorize_particles=True))
    for _ in range(400):
        fit.step()
    # The evidence is one, so the loss is the KL divergence. Mean-field's least is in closed form.
    least_for_mean_field = math.log(1 + 2 * 3 * 1.5**2) / 2
    loss = Trace_ELBO(num_particles=4000, vectorize_particles=True).loss(funnel, guide)
    assert loss < least_for_mean_field / 4


def test_a_deeper_flow_takes_no_larger_steps():
    def first_move(num_transforms):
        guide = AutoRealNVP(linear, num_transforms=num_transforms)
        svi(linear, guide=guide, num_steps=1, num_samples=1)
        # Each coupling's last bias starts at zero, and their shifts add up.
        return sum(coupling.hyper[-1].bias.detach().abs().max() for coupling in guide.flow)

    assert 0 < first_move(16) < 1.1 * first_move(4)
