"""GPyTorch's wrappers and constraints, and scikit-learn's kernels."""

import pyro.distributions as dist
import pytest
import torch
from gpytorch import kernels as gk
from gpytorch.constraints import GreaterThan, Interval, Positive
from gpytorch.likelihoods import GaussianLikelihood
from sklearn.gaussian_process import kernels as sk

from pyro_gpprior import plots
from pyro_gpprior.distributions import HierarchicalGP
from pyro_gpprior.transfer.profiles import AnyMaternKernel
from tests.helpers import assert_covariance, error, gram, points, rbf, transfer, with_values

X = torch.linspace(-1, 1, 9, dtype=torch.float64)[:, None]


def after_a_prediction(kernel):
    kernel.eval()(X.float()).to_dense()
    return kernel


@pytest.mark.filterwarnings("ignore::UserWarning:linear_operator")
@pytest.mark.parametrize(
    ("build", "remedy"),
    [
        (lambda: gk.RFFKernel(8), "Pass an RBFKernel"),
        (lambda: gk.GridInterpolationKernel(rbf(), 20, grid_bounds=[(0, 1)]), "its base_kernel"),
        (
            lambda: after_a_prediction(gk.GridInterpolationKernel(gk.RBFKernel(), 20, 1)),
            "its base_kernel",
        ),
        (lambda: gk.HammingIMQKernel(3), "HammingIMQKernel failed.*these columns"),
        (lambda: gk.RBFKernel(batch_shape=torch.Size([2])), "Do not index it"),
        (lambda: gk.RQKernel(alpha_constraint=Positive(None)), "alpha must be positive"),
        (lambda: gk.RBFKernel(lengthscale_constraint=Positive(None)), "lengthscale must be pos"),
    ],
)
def test_a_kernel_that_cannot_be_read_names_its_remedy(build, remedy):
    with pytest.raises(ValueError, match=remedy):
        transfer(build(), (-1, 1))


def test_a_sparse_kernel_is_refused_with_its_likelihood_untouched():
    likelihood = GaussianLikelihood()
    kernel = gk.ScaleKernel(gk.InducingPointKernel(rbf(), X, likelihood))
    with pytest.raises(ValueError, match="base_kernel"):
        transfer(kernel, (-1, 1))
    assert likelihood.raw_noise.requires_grad and likelihood.raw_noise.dtype == torch.float32


@pytest.mark.filterwarnings("ignore::UserWarning:linear_operator")
def test_a_kernel_need_not_be_defined_outside_the_domain():
    kernel = gk.GridInterpolationKernel(rbf(), 50, grid_bounds=[(-1.2, 1.2)])
    prior = transfer(kernel, (-1, 1), activation="periodic", num_steps=20)
    assert error(prior.covariance(X), gram(rbf(), X)) < 0.02
    assert prior.report.shifted_error is None


@pytest.mark.filterwarnings("ignore:KeOps is not installed")
def test_a_keops_kernel_is_read_as_the_plain_one():
    values = {"lengthscale": 2.0, "period_length": 0.7}
    prior = transfer(with_values(gk.keops.PeriodicKernel(), **values), (-1, 1))
    assert error(prior.covariance(X), gram(with_values(gk.PeriodicKernel(), **values), X)) < 0.005


def test_a_constraint_does_not_hide_a_lengthscale():
    kernel = gk.PiecewisePolynomialKernel(lengthscale_constraint=Interval(1.0, 2.0))
    prior = transfer(with_values(kernel, lengthscale=1.9), (-1, 1), num_steps=20)
    wanted = gram(with_values(gk.PiecewisePolynomialKernel(), lengthscale=3.0), X)
    assert error(prior.covariance(X, lengthscale=3.0), wanted) < 0.02


def test_a_hyperparameters_distribution_replaces_its_constraint():
    kernel, x = gk.RBFKernel(lengthscale_constraint=GreaterThan(2.0)), points(3, half=0.5)
    target = HierarchicalGP(kernel, lengthscale=dist.Uniform(0.4999, 0.5001))
    assert_covariance(target(x, 2000), gram(rbf(0.5), x))
    assert kernel.lengthscale > 2


def test_a_range_outside_a_constraint_is_named():
    def build(size):
        return with_values(gk.RBFKernel(lengthscale_constraint=GreaterThan(2.0)), lengthscale=size)

    with pytest.raises(ValueError, match=r"'size'.*inside the kernel's constraints"):
        transfer(build, (-1, 1), condition_on={"size": (0.5, 1.5)})


@pytest.mark.parametrize(
    ("kernel", "columns"),
    [
        (2 * sk.RBF([0.5, 2.0]) + sk.WhiteKernel(0.04), 2),
        ((sk.Matern(0.7, nu=2.5) + 0.3) * sk.RationalQuadratic(1.3, 2.0) * 1.5, 2),
        (sk.Matern(0.7, nu=3.2) + sk.Matern(2.0, nu=float("inf")), 1),
        (sk.ExpSineSquared(1.5, 0.7) ** 2 + sk.DotProduct(0.5) ** 3 + sk.DotProduct(0), 1),
    ],
)
def test_a_scikit_learn_kernel_is_refused_with_code_that_gives_its_matrix(kernel, columns):
    with pytest.raises(TypeError, match="not a GPyTorch kernel") as caught:
        transfer(kernel, (-1, 1))
    _, code, *notes = str(caught.value).split("\n")
    x, written = points(9, columns), eval(code, vars(gk) | {"torch": torch})
    for part in written.modules():
        part.__class__ = AnyMaternKernel if getattr(part, "nu", 0) == 3.2 else type(part)
    assert error(gram(written.double(), x), torch.tensor(kernel(x.numpy(), x.numpy()))) < 1e-5
    assert ("a noise of sd 0.2" in "".join(notes)) == ("White" in repr(kernel))


@pytest.mark.parametrize(
    ("kernel", "advice"),
    [(sk.RBF(), "RBFKernel"), (sk.PairwiseKernel(), "no equivalent"), (sk.WhiteKernel(), "noise")],
)
def test_every_way_in_refuses_a_scikit_learn_kernel(rbf_prior, kernel, advice):
    for use in (
        lambda: transfer(lambda a: kernel, (-1, 1), condition_on={"a": (1, 2)}),
        lambda: HierarchicalGP(kernel),
        lambda: plots.covariance(rbf_prior, kernel, X),
    ):
        with pytest.raises(TypeError, match=f"(?s)not a GPyTorch kernel.*{advice}"):
            use()
