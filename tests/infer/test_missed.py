"""Where there is room for too few anchors, what they miss must not be taken for noise."""

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_gpprior.infer import budget
from tests.helpers import gram, matern, nuts, points, regression, slow
from tests.infer.auto_helpers import auto, svi

KERNEL, COUNT, ROWS, NOISE = matern(0.5, 8.0), 30, 150, 0.38


@pytest.fixture
def rows(monkeypatch):
    """Groups that have room for a fifth of their rows, and the noise's exact posterior."""
    monkeypatch.setattr(budget, "GROUPED_ENTRIES", 8 * COUNT * 32**2)
    monkeypatch.setattr("pyro_gpprior.infer.nested.anchors._TOLERABLE", 100)
    x = points(COUNT * ROWS).view(COUNT, ROWS)
    values, axes = torch.linalg.eigh(torch.stack([gram(KERNEL, one) for one in x]))
    along = (values + NOISE**2).sqrt() * torch.randn_like(values)
    grid = torch.linspace(0.33, 0.43, 101).double()
    densities = dist.Normal(0.0, (values + grid[:, None, None] ** 2).sqrt()).log_prob(along)
    weights, y = densities.sum((1, 2)).softmax(0), (axes @ along[..., None]).flatten()
    sd = (weights @ (grid - weights @ grid) ** 2).sqrt()
    return x.flatten(), torch.arange(COUNT).repeat_interleave(ROWS), y, weights @ grid, sd


@pytest.mark.parametrize("how", ["swept", slow("whole"), slow("not conjugate"), slow("nuts")])
def test_the_noise_is_near_the_exact_gps(how, rows, monkeypatch):
    x, index, y, mean, sd = rows
    f = auto(KERNEL, num_groups=COUNT, lengthscale=dist.Uniform(7.9, 8.1))
    monkeypatch.setattr("pyro_gpprior.infer.nested.solvers.kernel_rows", lambda *_: None)
    if how == "swept":
        monkeypatch.setattr(budget, "EXACT_ROWS", 4450)
        monkeypatch.setattr(budget, "SAMPLED_ROWS", 4440)
        monkeypatch.setattr(budget, "SEARCH_ON_MORE_ROWS", 0)

    def model(x, index, y=None):
        noise = pyro.sample("noise", dist.Uniform(0.1, 1.0))
        with pyro.plate("data", len(x)):
            loc = f(x, group=index)
            fn = (
                dist.StudentT(1e4, loc, noise)
                if how == "not conjugate"
                else dist.Normal(loc, noise)
            )
            pyro.sample("y", fn, obs=y)

    options = {"num_chains": 1, "warmup_steps": 40, "num_samples": 120, "max_tree_depth": 2}
    posterior = nuts(model, x, index, y, **options) if how == "nuts" else svi(model, x, index, y)
    assert "32 anchors" in posterior.method
    noise = posterior.samples["noise"]
    # Ignored, what they miss puts it 1.7 sds high. Its correlations leave 0.7 the other way.
    assert abs(noise.mean() - mean) < sd and abs(noise.std() / sd - 1) < 0.3


def test_nuts_refuses_at_once_a_function_that_needs_far_more_anchors(monkeypatch):
    monkeypatch.setattr(budget, "NUTS_STEP", 300 * 10**2)
    x = points(300)
    with pytest.raises(RuntimeError, match=r"far fewer anchors than \['f'\].*run_svi"):
        nuts(regression(auto(matern(0.5, 0.3)), 0.1), x, x[:, 0].sin())
