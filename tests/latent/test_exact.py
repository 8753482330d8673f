"""The exact GP by panels, against autograd through one dense covariance."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyro_gpprior.gaussian.panels import Panels
from pyro_gpprior.infer import budget
from pyro_gpprior.latent import exact
from pyro_gpprior.latent.model import LatentModel
from pyro_gpprior.program.arguments import Arguments
from pyro_gpprior.program.summary import Program
from tests.helpers import assert_matches, gram, matern, points, rbf, regression
from tests.infer.auto_helpers import auto, svi

ONE = torch.ones((), dtype=torch.float64)


@settings(max_examples=20)
@given(seed=st.integers(0, 1000), size=st.integers(1, 9), panel=st.integers(1, 4))
def test_panels_are_the_cholesky_factor(seed, size, panel):
    torch.manual_seed(seed)
    half, columns = (torch.randn(size, n, dtype=torch.float64) for n in (size + 2, 3))
    matrix = half @ half.T
    rows = torch.arange(size).split(panel)
    found, root = (
        Panels(matrix[some, : some[-1] + 1] for some in rows),
        torch.linalg.cholesky(matrix),
    )
    torch.testing.assert_close(found.whitened(columns), root.inverse() @ columns)
    torch.testing.assert_close(found.deviations(columns), root.inverse().T @ columns)
    torch.testing.assert_close(found.half_log_det, matrix.logdet() / 2)


def test_the_score_is_that_of_a_dense_gaussian(monkeypatch):
    for name, size in {"_PANEL": 16, "_TILE": 5 * 13**2, "_PROBES": 20_000}.items():
        monkeypatch.setattr(exact, name, size)
    x, y, group = points(50), torch.randn(50).double(), torch.arange(50) % 7
    is_seen, f = torch.rand(50) < 0.8, auto(matern(0.5), lengthscale=dist.LogNormal(0 * ONE, 1))

    def model(x, y):
        noise, spread = (pyro.sample(k, dist.LogNormal(0 * ONE, 1)) for k in ("noise", "spread"))
        level = pyro.sample("level", dist.Laplace(ONE, 1))
        effects = pyro.sample("effects", dist.Normal(0, spread).expand([7]).to_event(1))
        with pyro.plate("data", len(x)), pyro.poutine.mask(mask=is_seen):
            mean = level + effects[group] + x[:, 0] * f(x)
            pyro.sample("y", dist.Normal(mean, noise * (1 + x[:, 0] ** 2)), obs=y)

    found = LatentModel.find(Program.start(model, Arguments.of((x, y), None)), wide=["f"])
    names = ["noise", "spread", "level", "f.lengthscale"]
    assert list(found.joint.latents.slices) == names

    def moments(theta):
        noise, spread, _, lengthscale = theta.exp()
        covariance = x * x.T * (-(x - x.T).abs() / lengthscale).exp()
        covariance = covariance + spread**2 * (group[:, None] == group)
        covariance = covariance + (noise * (1 + x[:, 0] ** 2)).square().diag()
        return theta[2].expand(int(is_seen.sum())), covariance[is_seen][:, is_seen]

    theta = torch.tensor([-0.7, -0.3, 0.4, 0.2]).double().requires_grad_()
    prior = dist.Normal(0 * ONE, 1).log_prob(theta[[0, 1, 3]]).sum()
    prior = prior + dist.Laplace(ONE, 1).log_prob(theta[2])
    gaussian = dist.MultivariateNormal(*moments(theta))
    value = prior + gaussian.log_prob(y[is_seen])
    scored = exact.scored(found, theta.detach(), 1e-5 * torch.eye(4).double())
    torch.testing.assert_close(scored.value, value.detach())
    moves, changes = torch.autograd.functional.jacobian(moments, theta)
    precision = gaussian.precision_matrix.detach()
    pulls = changes.transpose(1, 2) @ (precision @ (y[is_seen] - 0.4))
    information = pulls.T @ precision @ pulls / 2 + moves.T @ precision @ moves
    torch.testing.assert_close(scored.information / 1e-10, information, rtol=1e-3, atol=1e-3)
    errors = scored.gradient / 1e-5 - torch.autograd.grad(value, theta)[0]
    # Each probe is as noisy as a data set.
    assert (errors.abs() < 5 * (information.diagonal() / 20_000).sqrt() + 1e-3).all()


@pytest.mark.parametrize("method", ["anchors", "neighbours"])
def test_a_smooth_function_of_many_inputs_has_the_exact_hyperparameters(method, monkeypatch):
    for name, size in {"LARGEST_CELL": 256, "SMALLEST_DESIGN": 0}.items():
        monkeypatch.setattr(budget, name, size)
    if method == "neighbours":
        lowered = {"EXACT_ROWS": 900, "SAMPLED_ROWS": 800, "ROWS_FOR_NEIGHBOURS": 300}
        for name, size in (lowered | {"ANCHORS_ON_MANY_ROWS": 100}).items():
            monkeypatch.setattr(budget, name, size)
    x, f = points(1200, 6, 1.7), auto(rbf(1.5), 6)
    values, axes = torch.linalg.eigh((-torch.cdist(x, x).square() / 2 / 1.5**2).exp())
    along = (values + 0.05**2).sqrt() * torch.randn_like(values)
    posterior = svi(regression(f, None), x, axes @ along, num_steps=2)
    assert posterior.method.endswith(f"{method} for 'f'") and "at the hyper" in posterior.method
    grid = torch.linspace(0.03, 0.08, 200).double()
    densities = dist.Normal(0.0, (values + grid[:, None] ** 2).sqrt()).log_prob(along)
    mean = (weights := densities.sum(1).softmax(0)) @ grid
    assert_matches(posterior.samples["noise"], mean, (weights @ (grid - mean) ** 2).sqrt(), 200)


def test_a_scale_whose_mode_is_near_zero_keeps_its_spread(monkeypatch):
    for name, size in {"LARGEST_CELL": 256, "SMALLEST_DESIGN": 0}.items():
        monkeypatch.setattr(budget, name, size)
    x, f, group = points(700, 6, 1.7), auto(kernel := rbf(1.5), 6), torch.arange(700) % 50
    known, same = gram(kernel, x) + 0.1**2 * torch.eye(700), (group[:, None] == group).double()
    y = torch.linalg.cholesky(known) @ torch.randn(700).double()
    # With what the groups could explain taken out, the likelihood is highest at no effects.
    members, precision = same[:, :50], known.inverse()
    y -= members @ torch.linalg.solve(members.T @ precision @ members, members.T @ precision @ y)

    def model(x, y=None):
        spread = pyro.sample("spread", dist.HalfNormal(ONE))
        effects = spread * pyro.sample("z", dist.Normal(0 * ONE, 1).expand([50]).to_event(1))
        regression(lambda x: f(x) + effects[group], 0.1)(x, y)

    grid = torch.linspace(0.0005, 0.0495, 25).double()
    densities = (dist.MultivariateNormal(0 * y, known + s**2 * same).log_prob(y) for s in grid)
    mean = torch.stack(list(densities)).softmax(0) @ grid
    # A Gaussian in its logarithm is all that one solve has, and that overshoots such a mean.
    assert 0.5 < svi(model, x, y).samples["spread"].mean() / mean < 2
