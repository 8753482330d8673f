"""A layer in the noise, against importance sampling that integrates the mean's layer out."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.optimize import minimize

from pyro_gpprior import AutoRealNVP, GPPriorBNN
from tests.helpers import assert_matches, svi
from tests.infer.test_training import acting_at, interrupt

X = torch.linspace(-3, 3, 60).double()
Y = X.sin() + (0.6 * X - 1.5).exp() * torch.randn(60, generator=torch.Generator().manual_seed(0))


def layers(prior):
    return [GPPriorBNN(prior, 12, name=name, freeze_hidden=True) for name in "fg"]


def noisy(f, g, level=None):
    def model(x, y=None):
        c = pyro.sample("c", dist.Normal(0.0, 1.0)) if level is None else level
        with pyro.plate("data", len(x)):
            log_noise = pyro.deterministic("log_noise", c + g(x), 0)
            pyro.sample("y", dist.Normal(f(x), log_noise.exp()), obs=y)

    return model


def importance_sampled(f, g, level):
    """The means and sds of the intercept and then the log noise."""
    kernel, (values, axes) = f.covariance(X), torch.linalg.eigh(g.covariance(X))
    root = torch.block_diag(torch.ones(1, 1), axes[:, -12:] * values[-12:].clamp_min(0).sqrt())
    root[:, 0], centre = float(level is None), level or 0.0

    def log_density(z):
        variances = (2 * (centre + z @ root[1:].T)).exp()
        evidence = dist.MultivariateNormal(0 * Y, kernel + variances.diag_embed()).log_prob(Y)
        return evidence - z.square().sum(-1) / 2

    def loss(z):
        z = torch.tensor(z, requires_grad=True)
        (value := -log_density(z)).backward()
        return value.item(), z.grad.numpy()

    found = minimize(loss, 0 * root[0].numpy(), jac=True)
    mode = torch.tensor(found.x)
    precision = -torch.autograd.functional.hessian(log_density, mode)
    proposal = dist.MultivariateStudentT(10.0, mode, torch.linalg.cholesky(precision.inverse()))
    z = proposal.sample((2000,))
    weights, draws = (log_density(z) - proposal.log_prob(z)).softmax(0), centre + z @ root.T
    assert 1 / weights.square().sum() > 500
    return weights @ draws, (weights @ (draws - weights @ draws) ** 2).sqrt()


@pytest.mark.parametrize(
    ("level", "options"),
    [(-1.5, {}), (None, {}), (None, {"batch_size": 15})],
)
def test_the_noise_agrees_with_importance_sampling(rbf_prior, level, options):
    f, g = layers(rbf_prior)
    posterior = svi(noisy(f, g, level), X, Y, num_samples=99, **options)
    assert posterior.method.startswith("SVI with a Gaussian at the")
    mean, sd = importance_sampled(f, g, level)
    # The reference's error leaves 99 draws worth about 70.
    assert_matches(posterior.predict(X)["log_noise"], mean[1:], sd[1:], ess=70)
    if level is None:
        assert_matches(posterior.samples["c"], mean[0], sd[0], ess=70)


@pytest.mark.filterwarnings("ignore:Interrupted at step")
@pytest.mark.parametrize("case", ["gaussian", "flow"])
def test_it_resumes_exactly(rbf_prior, case, tmp_path):
    def fit(stop=-1, **options):
        model = noisy(*layers(rbf_prior))
        options |= {"anneal_steps": 1} if case == "gaussian" else {"guide": AutoRealNVP(model)}
        model = acting_at(stop, interrupt, model)
        return svi(model, X[::3], Y[::3], num_steps=4, num_samples=2, **options)

    assert len(fit(2, checkpoint=tmp_path / "fit").losses) == 2
    whole, resumed = fit(), fit(checkpoint=tmp_path / "fit")
    assert "the output weights integrated out" in resumed.method
    torch.testing.assert_close(resumed.samples, whole.samples, rtol=0, atol=0)
