"""``GPPriorModel`` under BoTorch's own acquisition functions, against the exact GP."""

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_gpprior import GPPriorBNN
from tests.helpers import NOISE, assert_matches, gp_posterior, gram, rbf, regression, svi

pytest.importorskip("botorch")

from botorch import acquisition, sampling
from botorch.acquisition.multi_objective import qNoisyExpectedHypervolumeImprovement
from botorch.acquisition.objective import ScalarizedPosteriorTransform
from botorch.exceptions import UnsupportedError
from botorch.optim import optimize_acqf

from pyro_gpprior.botorch import GPPriorModel

X = torch.tensor([[-2.5], [-1.5], [0.0], [2.0]], dtype=torch.float64)
Y, GRID = X[:, 0].sin(), torch.linspace(-3, 3, 61, dtype=torch.float64)[:, None]
COUNT = 1000


def exact(x, y, new):
    return gp_posterior(gram(rbf(), torch.cat([x, new])), y)


@pytest.fixture(scope="module")
def model(rbf_prior):
    return GPPriorModel(svi(regression(GPPriorBNN(rbf_prior)), X, Y), "bnn", num_samples=None)


@pytest.mark.parametrize("sampler", [None, sampling.SobolQMCNormalSampler(torch.Size([1024]), 0)])
def test_expected_improvement_is_the_closed_form_and_is_maximised(model, sampler):
    mean, sd = exact(X, Y, GRID)
    z, normal = (mean - 0.9) / sd, dist.Normal(0.0, 1.0)
    wanted = sd * (z * normal.cdf(z) + normal.log_prob(z).exp())
    log_ei = acquisition.qLogExpectedImprovement(model, 0.9, sampler)
    found = log_ei(GRID[:, None]).exp()
    # An improvement varies less than the function, and the default sampler takes 512 draws.
    assert ((found - wanted).abs() < 2 * sd / 512**0.5).all()
    torch.testing.assert_close(log_ei(GRID[40:41, None]).exp(), found[40:41])
    best, value = optimize_acqf(log_ei, GRID[[0, -1]], q=1, num_restarts=2, raw_samples=16)
    assert abs(best - GRID[wanted.argmax()]) < 0.15 and value.exp() >= found.max() - 1e-6


def test_repeated_rows_each_get_their_own_gradient(rbf_prior, few_sets, monkeypatch):
    monkeypatch.setattr("pyro_gpprior.network.draws._FEATURES_AT_ONCE", 2000)  # Several pieces.
    f = GPPriorBNN(rbf_prior, lengthscale=dist.LogNormal(0.0, 0.3))
    model = GPPriorModel(svi(regression(f), X, Y, num_samples=48), "bnn", num_samples=None)
    noisy_ei = acquisition.qLogNoisyExpectedImprovement(model, X)
    batches = torch.tensor([[1.0, 2.8], [1.0, 1.4]], dtype=torch.float64)[..., None]
    assert torch.autograd.gradcheck(noisy_ei, batches.requires_grad_(), atol=1e-4)


def test_conditioning_gives_the_exact_gp_of_all_the_rows(model):
    x, y = torch.tensor([[1.0]]).double(), torch.tensor([[-1.0]]).double()
    found = model.condition_on_observations(x, y).posterior(GRID[::10])
    wanted = exact(torch.cat([X, x]), torch.cat([Y, y[0]]), GRID[::10])
    assert_matches(found.values[..., 0], *wanted, ess=COUNT)
    assert_matches(found.rsample(torch.Size([COUNT]))[..., 0], *wanted, ess=COUNT / 2)


# The acquisition function in logs that this recommends would first compile C++.
@pytest.mark.filterwarnings("ignore::botorch.exceptions.warnings.NumericsWarning")
def test_several_outputs(rbf_prior):
    f, both = GPPriorBNN(rbf_prior, output_dim=2), torch.stack([Y, X[:, 0].cos()], 1)

    def two(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x), NOISE).to_event(1), obs=y)

    model = GPPriorModel(svi(two, X[:3], both[:3]), "bnn").condition_on_observations(
        X[3:], both[3:]
    )
    batches = GRID[:60:10].view(3, 2, 1)
    (first, sd), (second, _) = (exact(X, y, batches.view(-1, 1)) for y in both.T)
    difference = ScalarizedPosteriorTransform(torch.tensor([1.0, -1.0]).double())
    for options, wanted in (
        ({"output_indices": [1]}, (second, sd)),
        ({"posterior_transform": difference}, (first - second, 2**0.5 * sd)),
    ):
        values = model.posterior(batches, **options).values
        assert_matches(values.movedim(1, 0).flatten(1), *wanted, ess=512)
    sampler = sampling.SobolQMCNormalSampler(torch.Size([16]), 0)
    volume = qNoisyExpectedHypervolumeImprovement(model, [-2.0, -2.0], X, sampler)
    # The front runs from 0 to pi / 2, and the first point is dominated.
    dominated, on_the_front = volume(torch.tensor([-2.0, 0.8]).double().view(2, 1, 1))
    assert on_the_front > 5 * dominated >= 0


def test_what_it_cannot_do_raises(model):
    for call, message in (
        (lambda: model.posterior(X, observation_noise=True), "observation_noise"),
        (lambda: model.condition_on_observations(X[None], Y[None, :, None]), "fantasies"),
        (lambda: acquisition.qKnowledgeGradient(model, num_fantasies=1)(X[None, :2]), "fantasies"),
        (lambda: model.condition_on_observations(X, Y[:, None], noise=Y), "noise"),
    ):
        with pytest.raises(UnsupportedError, match=message):
            call()
