import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch import kernels
from pyro.nn import PyroParam

from pyro_gpprior import GPPriorBNN
from tests.helpers import (
    NOISE,
    assert_covariance,
    error,
    gram,
    marginal,
    matern,
    points,
    rbf,
    svi,
    transfer,
    with_values,
)


def rq(alpha):
    return with_values(kernels.RQKernel(), lengthscale=1.0, alpha=alpha)


@pytest.fixture(scope="module")
def by_nu():
    return transfer(matern, (-3, 3), condition_on={"nu": (1.5, 5.0)}, num_steps=40)


@pytest.fixture(scope="module")
def by_lengthscale():
    return transfer(rbf, (-3, 3), condition_on={"lengthscale": (0.01, 10.0)})


def test_continuous_nu(by_nu):
    x = points(60)
    for nu in (1.5, 2.5):
        assert error(by_nu.covariance(x, nu=nu), gram(matern(nu), x)) < 0.01
    t = 7**0.5 * (x - x.T).abs()
    assert (
        error(by_nu.covariance(x, nu=3.5), (1 + t + 0.4 * t**2 + t**3 / 15) * torch.exp(-t)) < 0.01
    )
    assert error(by_nu.covariance(x, nu=1.5, lengthscale=2.0), gram(matern(1.5, 2.0), x)) < 0.01


@pytest.mark.slow
def test_alpha():
    prior, x = transfer(rq, (-3, 3), condition_on={"alpha": (0.5, 5.0)}, num_steps=40), points(60)
    assert max(error(prior.covariance(x, alpha=a), gram(rq(a), x)) for a in (0.5, 1.3, 5.0)) < 0.01


@pytest.mark.parametrize("value", [0.01, 0.37, 10.0])
def test_lengthscale(by_lengthscale, value):
    x = value * points(60)
    assert error(by_lengthscale.covariance(x, lengthscale=value), gram(rbf(value), x)) < 0.005


def test_a_name_may_drive_hyperparameters_through_any_function():
    def build(t):
        return rbf(1.2 + t**2)

    prior, x = transfer(build, (-3, 3), condition_on={"t": (-1.0, 1.0)}), points(60)
    assert list(prior.hyperparameters) == ["outputscale", "t"]
    assert error(prior.covariance(x, t=-0.6), gram(build(-0.6), x)) < 0.01


@pytest.mark.parametrize("frozen", [False, True])
def test_a_sampled_shape_is_batched_and_differentiable(by_nu, frozen):
    f, x = GPPriorBNN(by_nu, 32, freeze_hidden=frozen), points(4, half=0.5)
    nu = torch.tensor([[1.5], [5.0]], dtype=torch.float64, requires_grad=True)
    with pyro.plate("functions", 10_000, dim=-3), pyro.plate("shapes", 2, dim=-2):
        draws = f(x, nu=nu)
    for index in range(2):
        one, wanted = draws[:, index].detach(), f.covariance(x, nu=nu[index].detach())
        assert_covariance(one, wanted)
        # The two shapes' covariances lie within that tolerance. Their increments' do not.
        assert_covariance(one.diff(), wanted.diff(dim=0).diff(dim=1))
    assert torch.autograd.gradcheck(
        lambda nu: f.covariance(x, nu=nu), (nu[0].detach().add(1).requires_grad_(),)
    )


@pytest.mark.slow
def test_a_free_activation_is_conditioned_too():
    options = {"activation": "pwl", "num_steps": 80, "num_restarts": 1, "num_points": 24}
    prior = transfer(rq, (-2, 2), condition_on={"alpha": (0.3, 5.0)}, **options)
    x = points(4, half=2)
    assert error(gram(rq(0.3), x), gram(rq(5.0), x)) > 0.15 > 3 * prior.report.relative_error
    with pyro.plate("functions", 5000, dim=-3), pyro.plate("shapes", 2, dim=-2):
        draws = GPPriorBNN(prior, 16)(x, alpha=torch.tensor([[0.3], [5.0]]))
    for index, alpha in enumerate((0.3, 5.0)):
        assert_covariance(draws[:, index], prior.covariance(x, alpha=alpha))


def test_leaving_the_range_warns(by_nu):
    with pytest.warns(UserWarning, match="nu left the range 1.5 to 5"):
        by_nu.covariance(points(3), nu=6.0)
    with pytest.warns(UserWarning, match="nu left the range"):
        GPPriorBNN(by_nu, 8, nu=dist.Uniform(8.0, 9.0))(points(3))


@pytest.mark.parametrize("fixture", ["rbf_prior", "by_lengthscale"])
def test_evidence_finds_the_exact_gps_lengthscale(request, fixture, data):
    x, y = data
    grid = torch.linspace(0.5, 2.5, 201).tolist()
    noisy = (gram(rbf(value), x) + NOISE**2 * torch.eye(len(x)) for value in grid)
    best = grid[
        torch.stack([dist.MultivariateNormal(0 * y, c).log_prob(y) for c in noisy]).argmax()
    ]
    prior = request.getfixturevalue(fixture)
    f = GPPriorBNN(prior, 64, name="f", freeze_hidden=True, lengthscale=PyroParam(0.4))
    found = svi(marginal(f), x, y, num_steps=200, num_samples=1).params["f.lengthscale"]
    assert found.item() == pytest.approx(best, rel=0.02)


@pytest.mark.parametrize(
    ("target", "ranges", "message"),
    [
        (rbf(), {"lengthscale": (1, 2)}, "must be a function"),
        (rbf, {"lengthscale": (2, 1)}, "low < high"),
        (
            lambda lengthscale: kernels.RBFKernel(lengthscale=lengthscale),
            {"lengthscale": (1, 2)},
            "ignore",
        ),
        (lambda a, b: rbf(a), {"a": (1, 2), "b": (1, 2)}, "does not change with b"),
        (lambda a: rbf() if a < 1.5 else rbf() + rbf(), {"a": (1, 2)}, "same parts"),
    ],
)
def test_bad_families_are_named(target, ranges, message):
    with pytest.raises((ValueError, TypeError), match=message):
        transfer(target, (-3, 3), condition_on=ranges)
