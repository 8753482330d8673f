"""The wide limit's kernels and anchors, against GPyTorch's matrices."""

import weakref

import pytest
import torch
from gpytorch import kernels

from pyro_gpprior.network.anchors import AnchoredBlock, choose_anchors
from pyro_gpprior.network.wide import WideKernel
from pyro_gpprior.prior.learned import architecture_of
from tests.helpers import cached_transfer, error, gram, matern, points, rbf


def wide(kernel, x, **values):
    architecture = architecture_of(cached_transfer(kernel, torch.eye(3)[:, : x.shape[1]] * 6 - 3))
    return WideKernel(architecture.blocks[0], architecture.setting(values))


@pytest.mark.parametrize("rows", [30, 200], ids=["plain", "in chunks"])
@pytest.mark.parametrize("kernel", [rbf(), matern(0.5), matern(1.5), matern(2.5)], ids=range(4))
def test_values_and_two_derivatives_are_gpytorchs(kernel, rows):
    x, other, weights = points(rows, 3), points(rows, 3), torch.randn(rows, rows).double()
    length = torch.tensor(1.3, dtype=torch.float64, requires_grad=True)
    found = []
    for matrix in (
        wide(kernel, x, lengthscale=length)(x, other),
        kernel(x / length, other / length).to_dense(),
    ):
        (slope,) = torch.autograd.grad(total := (weights * matrix).sum(), length, retain_graph=True)
        (again,) = torch.autograd.grad(total, length, create_graph=True)
        found.append(
            torch.stack([total, slope, again, *torch.autograd.grad(again, length)]).detach()
        )
    assert error(*found) < 1e-4


def test_a_product_with_a_wave_has_its_kernel():
    kernel, x = kernels.CosineKernel().double() * rbf(), points(30)
    assert error(wide(kernel, x)(x, x), gram(kernel, x)) < 2e-3


@pytest.mark.parametrize("noise", [0.5, 0.01])
def test_anchors_miss_little_beside_the_noise_or_say_that_they_ran_out(noise):
    x = points(600, 2)
    kernel, precision = wide(rbf(), x), torch.full((600,), noise**-2, dtype=torch.float64)
    anchors, excess = choose_anchors(kernel, x, precision, 600)
    features = AnchoredBlock(kernel.block, anchors).features(x, kernel.setting)
    assert excess <= 1 and len(anchors) < 250
    assert (kernel(x, x) - features @ features.T).abs().max() < 0.04 * noise**2
    few, excess = choose_anchors(kernel, x, precision, 10)
    assert len(few) == 10 and excess > 10


def test_blocks_on_the_same_anchors_factor_them_once_for_each_kernel(monkeypatch):
    x, factored = points(20, 2), []
    cholesky = torch.linalg.cholesky_ex
    for kernel in (matern(0.5), matern(2.5)):
        own = wide(kernel, x)
        with monkeypatch.context() as patch:
            patch.setattr(torch.linalg, "cholesky_ex", lambda a: factored.append(1) or cholesky(a))
            roots = [AnchoredBlock(own.block, x).root(own, x) for _ in range(3)]
        assert all(error(root @ root.T, gram(kernel, x)) < 1e-4 for root in roots)
    assert len(factored) == 2


def test_a_factor_is_freed_with_its_anchors():
    x = points(20, 2)
    kernel = wide(rbf(), x)
    root = weakref.ref(AnchoredBlock(kernel.block, x).root(kernel, x))
    assert root() is not None
    del x
    assert root() is None
