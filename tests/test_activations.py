"""One contract for every activation, and the periodic one's fast path."""

import math

import pyro
import pytest
import torch
from torch import nn

from pyro_gpprior import GPPriorBNN, LearnedPrior, activations
from pyro_gpprior.network import cosine_sum
from tests.helpers import Wiggle, assert_covariance, matern, points, slow, transfer

pytestmark = pytest.mark.filterwarnings("ignore:The fit is poor")

MODULES = {
    "deep relu": lambda: activations.MLP(hidden_dims=(4, 3, 4), nonlinearity="relu"),
    "two terms": lambda: activations.Periodic(num_terms=2),
    "user's": Wiggle,
    "user's columns": lambda: nn.Sequential(nn.Linear(1, 4), nn.Tanh(), nn.Linear(4, 1)),
}
NAMES = ["periodic", "mlp", "rational", "pwl", "relu", "tanh", "rbf", "swish", "matern"]


@pytest.fixture(scope="module", params=[*NAMES, *(slow(m) if "deep" in m else m for m in MODULES)])
def case(request):
    torch.manual_seed(0)
    build = MODULES.get(request.param, lambda: request.param)
    prior = transfer(matern(), (-2, 2), activation=build(), num_steps=5, num_restarts=0)
    return prior, build() if "user" in request.param else None


def test_draws_have_the_stated_covariance(case):
    prior, x = case[0], points(5, half=2)
    assert_covariance(prior.function_dist(x, 16).sample((20_000,)), prior.covariance(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_follows_shape_dtype_and_device(case, dtype, device):
    prior, x = case[0], points(7).to(device, dtype)
    values = prior.evaluate(x, prior.weight_dist(5).sample((2, 3)))
    assert (values.shape, values.dtype, values.device) == ((2, 3, 7), dtype, x.device)
    assert prior.covariance(x).dtype == dtype


def test_gradients_match_finite_differences(case):
    prior, x = case[0], points(3).requires_grad_()
    weights = prior.weight_dist(3).sample().double().requires_grad_()
    assert torch.autograd.gradcheck(prior.evaluate, (x, weights), atol=1e-4)


def test_has_no_poles(case):
    u = torch.cat([torch.linspace(-50, 50, 100_001), torch.tensor([0.0, 1e4, -1e4])])[:, None]
    value = case[0].activation(u.requires_grad_())
    (slope,) = torch.autograd.grad(value.sum(), u)
    assert value.isfinite().all() and slope.isfinite().all()
    assert value[:100_001].diff(dim=0).abs().max() < 0.05 * value[:100_001].abs().max()


@pytest.mark.parametrize("frozen", [False, True])
def test_works_in_the_layer(case, frozen):
    f, x = GPPriorBNN(case[0], 32, freeze_hidden=frozen), points(4, half=2)
    with torch.no_grad(), pyro.plate("functions", 10_000, dim=-2):
        assert_covariance(f(x), f.covariance(x))
    assert not list(f.parameters())


def test_survives_saving(case, tmp_path):
    (prior, module), x = case, points(6)
    prior.save(tmp_path / "prior")
    loaded = LearnedPrior.load(tmp_path / "prior", activation=module)
    weights = prior.weight_dist(8).sample()
    assert torch.equal(loaded.evaluate(x, weights), prior.evaluate(x, weights))
    if module is not None:
        with pytest.raises(ValueError, match=f"activation={type(module).__name__}"):
            LearnedPrior.load(tmp_path / "prior")


def test_a_users_module_is_copied_and_checked(tmp_path):
    module = Wiggle()
    prior = transfer(matern(), (-2, 2), activation=module, num_steps=5, num_restarts=0)
    assert torch.equal(module.rates, Wiggle().rates)
    assert not torch.allclose(prior.activation.rates, module.rates)
    prior.save(tmp_path / "prior")
    assert LearnedPrior.load(tmp_path / "prior", activation=Wiggle).report == prior.report
    with pytest.raises(ValueError, match="same arguments"):
        LearnedPrior.load(tmp_path / "prior", activation=Wiggle(3))
    transfer(matern(), (-2, 2), activation=nn.LeakyReLU(0.5), learn=()).save(tmp_path / "prior")
    with pytest.raises(ValueError, match="other values"):
        LearnedPrior.load(tmp_path / "prior", activation=nn.LeakyReLU)
    with pytest.raises(ValueError, match="independently"):
        transfer(matern(), (-2, 2), activation=nn.Softmax(-1))


@pytest.mark.parametrize("with_numpy", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-13)])
def test_one_pass_equals_the_plain_sum(monkeypatch, with_numpy, dtype, tolerance):
    monkeypatch.setattr(cosine_sum, "_NUMPY_IS_FASTER", with_numpy)
    monkeypatch.setattr(cosine_sum, "_CHUNK", 1000)
    c, o, t = torch.tensor([[1.0, -0.3], [1.0, 2.5], [0.0, -0.7]], dtype=dtype)
    u = 5 * torch.randn(70, 50, dtype=dtype).T
    u[0, :3] = torch.tensor([0, torch.pi, -torch.pi])  # The tangent's poles.
    value = cosine_sum.cosine_sum(u.requires_grad_(), c, o, t)
    angle = u.detach().double()[..., None] * o - t
    assert (value - (c * angle.cos()).sum(-1)).abs().max() < tolerance
    (slope,) = torch.autograd.grad(value.sum(), u)
    assert (slope + (c * o * angle.sin()).sum(-1)).abs().max() < tolerance


@pytest.mark.parametrize("with_numpy", [False, True])
def test_fast_paths_have_second_derivatives(monkeypatch, with_numpy):
    monkeypatch.setattr(cosine_sum, "_NUMPY_IS_FASTER", with_numpy)
    u = torch.randn(3, 2, dtype=torch.float64, requires_grad=True)
    terms = torch.randn(3, 2, dtype=torch.float64)
    assert torch.autograd.gradgradcheck(lambda u: cosine_sum.cosine_sum(u, *terms), (u,))
    assert torch.autograd.gradgradcheck(cosine_sum.cos_and_sin, (u,))
    assert torch.allclose(torch.stack(cosine_sum.cos_and_sin(u)), torch.stack([u.cos(), u.sin()]))


def test_matern_activation_has_the_kernel_as_its_autocorrelation():
    u, phi = torch.linspace(-1, 20, 21_001, dtype=torch.float64), activations.Matern(nu=1.5)
    expected = (1 + 3**0.5 * 0.8) * math.exp(-(3**0.5) * 0.8)
    assert torch.trapezoid(phi(u) * phi(u + 0.8), u).item() == pytest.approx(expected, rel=1e-4)
