import pyro
import pytest
import torch
from gpytorch import kernels as gk
from hypothesis import given, settings
from hypothesis import strategies as st

from pyro_gpprior import GPPriorBNN
from pyro_gpprior.activations import Periodic
from tests.helpers import (
    assert_covariance,
    cached_transfer,
    error,
    gram,
    matern,
    points,
    rbf,
    scaled,
    transfer,
    with_values,
)

LEAVES = {
    "rbf": lambda: gk.RBFKernel(ard_num_dims=2),
    "matern 5/2": lambda: gk.MaternKernel(2.5),
    "matern 3/2": lambda: gk.MaternKernel(1.5, active_dims=[1]),
    "matern 1/2": lambda: gk.MaternKernel(0.5),
    "rq": gk.RQKernel,
    "periodic": lambda: gk.PeriodicKernel(ard_num_dims=2),
    "cosine": lambda: gk.CosineKernel(active_dims=[0]),
    "spectral": lambda: gk.SpectralMixtureKernel(2, ard_num_dims=2),
    "linear": lambda: gk.LinearKernel(ard_num_dims=2),
    "polynomial": lambda: gk.PolynomialKernel(2),
    "constant": gk.ConstantKernel,
}

TREES = st.recursive(
    st.sampled_from(list(LEAVES)),
    lambda parts: (
        st.tuples(st.sampled_from("+*"), parts, parts) | st.tuples(st.just("scale"), parts)
    ),
    max_leaves=4,
)


def build(tree):
    if isinstance(tree, str):
        return LEAVES[tree]()
    operation, *parts = tree
    a, *b = map(build, parts)
    return gk.ScaleKernel(a) if operation == "scale" else a + b[0] if operation == "+" else a * b[0]


def randomised(kernel):
    for name, parameter in kernel.double().named_parameters():
        if "alpha" not in name:
            parameter.data.uniform_(-0.5, 1.5)
    return kernel


def check_against_gpytorch(kernel):
    prior, x = cached_transfer(kernel, (-2, 2), input_dim=2), points(60, 2, half=2)
    assert error(prior.covariance(x), gram(kernel, x)) < 0.01
    assert max(prior.report.block_errors) < 0.01
    draws = prior.function_dist(x[:4], 4 * len(prior.report.blocks)).sample((20_000,))
    assert_covariance(draws, prior.covariance(x[:4]), sigmas=6)
    return prior


@pytest.mark.parametrize("name", LEAVES)
def test_each_kernel_and_each_of_its_hyperparameters(name):
    kernel, x = randomised(LEAVES[name]()), points(60, 2, half=2)
    prior = check_against_gpytorch(kernel)
    randomised(kernel)
    values = {k: getattr(kernel, k).detach() for k in prior.hyperparameters if k != "outputscale"}
    assert error(prior.covariance(x, **values), gram(kernel, x)) < 0.01


@settings(max_examples=20)
@given(
    tree=TREES.filter(lambda tree: not isinstance(tree, str) and str(tree).count("spectral") < 3)
)
@pytest.mark.slow
def test_random_compositions(tree):
    torch.manual_seed(0)
    check_against_gpytorch(randomised(build(tree)))


@pytest.mark.parametrize(
    "tree",
    [
        *LEAVES,
        ("*", "cosine", "cosine"),
        ("*", "rq", "periodic"),
        ("*", "linear", "matern 3/2"),
        ("+", "constant", ("scale", "rbf")),
    ],
    ids=str,
)
def test_a_frozen_layer_approaches_the_prior(tree):
    kernel, x = randomised(build(tree)), points(40, 2, half=1)
    f = GPPriorBNN(cached_transfer(kernel, (-2, 2), input_dim=2), 8192, freeze_hidden=True)
    # Independent units would leave about 1 / sqrt(width), or 1.1%, of the variance in each entry.
    wanted = gram(kernel, x)
    assert (f.covariance(x) - wanted).square().mean().sqrt() < 0.02 * wanted.diagonal().mean()


@pytest.mark.parametrize("seed", range(4))
def test_a_frozen_polynomial_is_close_at_the_usual_width(seed):
    kernel, x = gk.PolynomialKernel(3).double(), points(20)
    f = GPPriorBNN(cached_transfer(kernel, (-3, 3)), 256, freeze_hidden=True, seed=seed)
    assert error(f.covariance(x), gram(kernel, x)) < 0.02


def test_repeated_names_are_numbered_depth_first_and_a_shared_kernel_is_tied():
    shared = rbf(3.0)
    kernel = scaled(scaled(matern(2.5, 2.0), 5.0) + shared * shared, 7.0) + gk.PeriodicKernel()
    prior = transfer(with_values(kernel), (-3, 3))
    read = {name: round(float(value), 3) for name, value in prior.hyperparameters.items()}
    assert read == {
        "outputscale_0": 7.0,
        "outputscale_1": 5.0,
        "lengthscale_0": 2.0,
        "lengthscale_1": 3.0,
        "lengthscale_2": 0.693,
        "period_length": 0.693,
    }
    shared.lengthscale, x = 0.8, points(40)
    assert error(prior.covariance(x, lengthscale_1=0.8), gram(kernel, x)) < 0.005


def test_nested_active_dims_follow_gpytorch():
    inner = rbf(active_dims=[1]) + gk.ScaleKernel(gk.LinearKernel(active_dims=[0]))
    inner.active_dims = torch.tensor([2, 0])
    kernel, x = with_values(inner * matern(active_dims=[1])), points(40, 3)
    assert error(transfer(kernel, x).covariance(x), gram(kernel, x)) < 0.005


def test_a_small_block_is_scored_alone():
    kernel = scaled(rbf(), 1e4) + scaled(matern(0.5), 1e-2)
    with pytest.warns(UserWarning, match=r"% off for the block Matern\(nu=0.5\)"):
        report = transfer(kernel, (-3, 3), activation=Periodic(num_terms=1)).report
    assert report.relative_error < 1e-5 and report.block_errors[1] > 0.1


def test_components_have_their_blocks_covariances():
    parts = [scaled(rbf(2.0), 4.0), with_values(gk.RQKernel(), alpha=0.2)]
    prior, x = transfer(parts[0] + parts[1], (-3, 3)), points(4)
    with pyro.plate("functions", 20_000, dim=-2):
        function = GPPriorBNN(prior, [6, 10]).sample_function()
    components = function.components(x)
    assert torch.allclose(sum(components), function(x))
    assert_covariance(torch.cat(components, -1), torch.block_diag(*(gram(k, x) for k in parts)))


def test_the_report_shows_the_covariance_of_the_tasks():
    kernel = gk.MultitaskKernel(rbf(), num_tasks=2)
    root, variances = torch.tensor([[1.0], [-0.5]]), torch.tensor([0.5, 0.5])
    kernel.task_covar_module.initialize(covar_factor=root, var=variances)
    assert "[[1.5, -0.5], [-0.5, 0.75]]" in repr(transfer(kernel, (-3, 3)).report)


def test_multitask_outputs_are_correlated_as_in_gpytorch():
    kernel, x = scaled(gk.MultitaskKernel(rbf(), num_tasks=3, rank=2), 2.0), points(3)
    prior = transfer(kernel, (-3, 3))
    assert error(prior.covariance(x), gram(kernel, x)) < 1e-6
    assert error(prior.as_kernel()(x).to_dense(), gram(kernel, x)) < 1e-6
    with pyro.plate("functions", 20_000, dim=-2):
        draws = GPPriorBNN(prior, 16)(x)
    assert draws.shape == (20_000, 3, 3)
    assert_covariance(draws, gram(kernel, x))


class Cauchy(gk.RBFKernel):
    """A subclass that computes something else than its parent."""

    def forward(self, x1, x2, **params):
        return 3 / (1 + torch.cdist(x1 / self.lengthscale, x2 / self.lengthscale) ** 2)


class Brownian(gk.Kernel):
    def forward(self, x1, x2, **params):
        return torch.minimum(x1, x2.mT)


class Box(gk.Kernel):
    def forward(self, x1, x2, **params):
        return (torch.cdist(x1, x2) < 1).double()


class RawPeriodic(gk.PeriodicKernel):
    pass


def test_an_unknown_stationary_kernel_keeps_its_lengthscale():
    kernel, x = (
        with_values(Cauchy(ard_num_dims=2), lengthscale=torch.tensor([1.0, 3.0])),
        points(50, 2),
    )
    prior = transfer(kernel, (-3, 3))
    assert error(prior.covariance(x + 50), gram(kernel, x)) < 0.005
    kernel.lengthscale = 0.7
    assert error(prior.covariance(x, lengthscale=0.7), gram(kernel, x)) < 0.005


@pytest.mark.slow
def test_an_unknown_kernel_is_fitted_on_the_domain():
    prior, x = transfer(Brownian(), (0, 10), num_steps=40, num_restarts=1), 5 + points(50, half=5)
    assert error(prior.covariance(x), gram(Brownian(), x)) < 0.05
    assert not prior.report.stationary


def test_an_unreachable_kernel_warns_with_the_size_of_the_error():
    with pytest.warns(UserWarning, match=r"\d+\.\d% off for the block RawPeriodic"):
        transfer(RawPeriodic(), (-2, 2), num_steps=5, num_restarts=0)


@pytest.mark.parametrize(
    ("kernel", "dim", "message"),
    [
        (gk.RBFKernel(batch_shape=torch.Size([2])), 1, "batch shape"),
        (Box(), 1, "positive semi-definite"),
        (gk.CosineKernel(), 2, "positive semi-definite"),
        (gk.SpectralMixtureKernel(3, ard_num_dims=4), 4, "limit is 64 blocks"),
        (gk.PolynomialKernel(13), 1, "limit is 64 blocks of 12"),
        (gk.MultitaskKernel(rbf(), 2) + gk.MultitaskKernel(rbf(), 2), 1, "several outputs"),
    ],
)
def test_impossible_kernels_are_named(kernel, dim, message):
    with pytest.raises(ValueError, match=message):
        transfer(kernel, (-3, 3), input_dim=dim)
