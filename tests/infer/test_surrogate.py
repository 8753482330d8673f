"""Hyperparameters whose density is too costly for an importance sample, against quadrature."""

import pyro.distributions as dist
import pytest
import torch

from pyro_gpprior.infer import budget
from tests.helpers import assert_matches, rbf, regression, scaled
from tests.infer.auto_helpers import auto
from tests.infer.test_effects import ZERO, axis, moments, nested, normal, observe

# The design has the sample's moments, and that has hundreds of effective points.
ESS = 300


def test_a_skewed_lengthscale_and_variance_keep_their_tails(monkeypatch):
    monkeypatch.setattr(budget, "LONG_IMPORTANCE", 0)
    x, wide = axis(-3, 3, 10), dist.LogNormal(ZERO, 1.5)
    y, f = 0.4 * x.sin() + 0.3 * torch.randn_like(x), auto(rbf(), lengthscale=wide, amplitude=wide)
    grid = torch.cartesian_prod(axis(-6, 6, 90), axis(-6, 4, 80))
    lengths, sds = grid.exp().T[..., None, None]
    total = sds**2 * (-(((x[:, None] - x) / lengths) ** 2) / 2).exp() + 0.09 * torch.eye(len(x))
    weights = dist.MultivariateNormal(0 * y, total).log_prob(y) - (grid / 1.5).square().sum(1) / 2
    samples = nested(regression(f, 0.3), x, y).samples
    draws = torch.stack([samples["f.lengthscale"], samples["f.amplitude"]], 1).log()
    assert_matches(draws, *moments(weights.softmax(0), grid), ESS)


@pytest.mark.parametrize("work", [0, budget.LONG_IMPORTANCE], ids=["surrogate", "own density"])
def test_a_factor_of_several_values_fills_its_cone(work, monkeypatch):
    """Every row reads the layer at one place, where its sd is 0.3."""
    monkeypatch.setattr(budget, "LONG_IMPORTANCE", work)
    group, f = torch.arange(240) % 6, auto(scaled(rbf(), 0.09))
    x, y = torch.zeros(240).double(), axis(-1, 1, 6)[group] + 0.1 * torch.randn(240)

    def model(x, y):
        observe(dist.Normal(normal("factor", 6)[group] * f(x).exp(), 0.1), y)

    level, means = axis(-2, 2, 400)[:, None], y.view(40, 6).mean(0)
    weights = dist.Normal(0.0, ((2 * level).exp() + 0.01 / 40).sqrt()).log_prob(means).sum(1)
    weights = (weights - (level[:, 0] / 0.3) ** 2 / 2).softmax(0)
    posterior = nested(model, x, y)
    assert_matches(posterior.function("f")(x[:1]), *moments(weights, level), ESS)
