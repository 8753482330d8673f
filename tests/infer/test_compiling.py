"""Which form a model runs in, and that each form gives the model's own posterior."""

import subprocess
import sys
from types import ModuleType

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch.kernels import ScaleKernel

from pyro_gpprior import GPPriorBNN
from pyro_gpprior.activations import MLP
from pyro_gpprior.compiler.tracing import trace
from tests.helpers import (
    assert_matches,
    cached_transfer,
    marginal,
    normal_mean,
    nuts,
    points,
    rbf,
    transfer,
)

Y = torch.tensor([0.5, 1.5, 1.0])
SHORT = {"num_samples": 20, "warmup_steps": 20}


def with_factor(function):
    def model():
        pyro.factor("extra", function(pyro.sample("z", dist.Normal(0.0, 1.0))))

    return model


def test_counts_match_their_reference_posterior_under_xla(xla):
    """The reference is the exact GP's: posteriordb's gp_pois_regr."""
    import jax

    x, y = torch.linspace(-10, 10, 11), torch.tensor([40, 37, 29, 12, 4, 3, 9, 19, 77, 82, 33])
    prior = transfer(ScaleKernel(rbf(6.0)), x)
    f = GPPriorBNN(prior, "auto", name="f", lengthscale=dist.Gamma(25.0, 4.0))

    def model(x, y):
        sd = pyro.sample("sd", dist.HalfNormal(2.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Poisson(f(x, outputscale=sd**2).exp()), obs=y)

    settings = dict(jax.config.values)
    posterior = nuts(model, x, y, num_samples=1000, parallel=True)
    assert posterior.method.startswith("NUTS compiled by XLA,") and jax.config.values == settings
    assert_matches(posterior.samples["f.lengthscale"], 5.67, 0.68, ess=500)
    assert_matches(posterior.samples["sd"], 2.92, 0.79, ess=500)


@pytest.mark.filterwarnings("ignore:.* draws diverged")
@pytest.mark.parametrize(
    "counts", [dist.Poisson, lambda mean: dist.GammaPoisson(3.0, 3 / mean)], ids=["plain", "spread"]
)
def test_counts_of_zero_leave_their_rate_free_to_underflow(counts, xla):
    """In float32 that is below exp(-104). The slope of its inverse overflows below exp(-44)."""

    def model(y):
        rate = pyro.sample("level", dist.Normal(0.0, 100.0)).exp()
        with pyro.plate("data", len(y)):
            pyro.sample("y", counts(rate), obs=y)

    grid = torch.linspace(-600, 10, 6101).double()
    weights = (30 * counts(grid.exp()).log_prob(0 * grid) - (grid / 100) ** 2 / 2).softmax(0)
    mean, posterior = weights @ grid, nuts(model, torch.zeros(30), num_samples=2000)
    assert posterior.method.startswith("NUTS compiled by XLA")
    assert_matches(posterior.samples["level"], mean, (weights @ (grid - mean) ** 2).sqrt(), ess=300)


def test_threads_give_the_draws_of_one_chain_after_another(xla):
    draws = [nuts(normal_mean, Y, parallel=one, num_chains=3, **SHORT) for one in (True, False)]
    assert torch.equal(*(one.samples["mu"] for one in draws))
    assert len(draws[0].samples["mu"].view(3, -1).sum(1).unique()) == 3


def test_an_operation_without_a_form_in_jax_is_named(xla):
    model = with_factor(lambda z: -torch.matrix_exp(z * torch.eye(2)).sum())
    assert "torch graph (the operation linalg_matrix_exp" in nuts(model, **SHORT).method


def test_an_index_that_leaves_its_range_raises_as_in_the_model(xla):
    table = torch.zeros(2)
    model = with_factor(lambda z: 0 * z + table[(z > 1.5).long()[None] * 2].sum())
    with pytest.raises(IndexError, match="out of bounds"):
        nuts(model, num_samples=300, warmup_steps=50, num_chains=1)


def test_a_selection_by_a_known_mask_is_compiled(xla):
    model = with_factor(lambda z: -(z * Y).masked_select(Y > 0.7).square().sum())
    assert nuts(model, **SHORT).method.startswith("NUTS compiled by XLA")


def test_a_name_that_a_library_has_dropped_is_no_missing_extra(xla, monkeypatch):
    for module in ("compiler.xla", "infer.mcmc.xla"):
        monkeypatch.delitem(sys.modules, f"pyro_gpprior.{module}", raising=False)
    monkeypatch.setitem(sys.modules, "torch._decomp", ModuleType("torch._decomp"))
    method = nuts(normal_mean, Y, **SHORT).method
    assert "torch graph" in method and "decomposition_table" in method and "install" not in method


@pytest.mark.parametrize("form", ["graph", "xla"])
def test_a_branch_that_the_starts_miss_is_found_in_the_run(form, request, monkeypatch):
    if form == "xla":
        request.getfixturevalue("xla")
        monkeypatch.undo()
    model = with_factor(lambda z: 0 * z if z < 1.5 else 0 * z + np.log(3))
    posterior = nuts(model, num_samples=600, warmup_steps=50, num_chains=1)
    assert "eagerly (the model branches on a latent's value (test_compiling.py" in posterior.method
    tail = 3 * 0.0668 / (1 + 2 * 0.0668)
    share = (posterior.samples["z"] > 1.5).float().mean()
    assert share == pytest.approx(tail, abs=4 * (tail * (1 - tail) / 100) ** 0.5) and share > 0


def test_a_branch_that_is_never_taken_costs_nothing():
    assert "graph" in nuts(with_factor(lambda z: -z * z if z < 50 else z), **SHORT).method


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda z: z * torch.tensor(z.detach().numpy()).cos(), "out of PyTorch"),
        (lambda z: z + 1e-3 * torch.rand(()), "random numbers"),
        (lambda z: z * (np.random.random() + 1), "differs from its trace"),
    ],
)
def test_a_model_that_no_graph_can_stand_for_runs_eagerly(function, reason):
    method = nuts(with_factor(function), num_samples=2, warmup_steps=0, max_tree_depth=2).method
    assert "eagerly" in method and reason in method


@pytest.mark.slow
def test_importing_the_package_does_not_import_jax():
    check = "import sys, pyro_gpprior; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0


def test_a_fixed_kernel_with_nearly_an_anchor_a_row_stays_compiled():
    x = points(128, 4, 2)
    f = GPPriorBNN(cached_transfer(rbf(3.0), (-2, 2), input_dim=4), "auto")
    y = x[:, 0] + 0.4 * torch.randn(128)
    posterior = nuts(marginal(f, None), x, y, num_chains=1, warmup_steps=20, num_samples=8)
    assert "flat torch graph" in posterior.method


@pytest.mark.parametrize("nonlinearity", ["silu", "relu"])
def test_a_small_network_is_traced_without_matrix_products(nonlinearity):
    torch.manual_seed(0)
    activation, (u, other) = MLP(nonlinearity=nonlinearity), torch.randn(2, 7, 3)
    graph = trace(lambda u: [activation.requires_grad_(False)(u)], u)
    assert not any("mm" in node.op.__name__ for node in graph.nodes)
    torch.testing.assert_close(graph(other)[0][0], activation(other))
