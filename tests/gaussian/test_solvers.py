"""One contract for every solver, against dense algebra on all the rows and channels at once."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyro_gpprior.gaussian.blocks import Blocks
from pyro_gpprior.gaussian.design import Design, Part, Pattern
from pyro_gpprior.gaussian.function_space import KernelSolver
from pyro_gpprior.gaussian.missed import conditioned
from pyro_gpprior.gaussian.segments import Segments
from pyro_gpprior.gaussian.solver import PseudoLikelihood
from pyro_gpprior.gaussian.weight_space import WeightSolver

CPU = torch.device("cpu")


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


class Read(NamedTuple):
    """Each row of a channel reads one level of a term, with these coefficients."""

    term: int
    channel: int
    levels: torch.Tensor
    values: torch.Tensor


class Prior:
    """``shapes`` has each term's levels and width. A term is read once or twice in each row."""

    def __init__(self, batch, rows, channels, shapes):
        self.shapes, self.offset = shapes, randn(batch, rows, channels).requires_grad_()
        self.size = sum(count * width for count, width in shapes)
        parts = torch.arange(self.size).split([count * width for count, width in shapes])
        self.weights = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        self.reads = [
            Read(
                term,
                int(torch.randint(channels, ())),
                torch.randint(count, (rows,)),
                randn(batch if torch.rand(()) < 0.7 else 1, rows, width).requires_grad_(),
            )
            for term, (count, width) in enumerate(shapes)
            for _ in range(int(torch.randint(1, 3, ())))
        ]
        self.leaves = [self.offset, *(read.values for read in self.reads)]

    def matrix(self):
        total = torch.zeros(*self.offset.shape, self.size, dtype=torch.float64)
        for term, channel, levels, values in self.reads:
            for row, level in enumerate(levels):
                total[:, row, channel, self.weights[term][level]] += values[:, row]
        return total.flatten(1, 2)

    def by_weights(self, in_blocks=()):
        levels = {
            term: torch.stack([read.levels for read in self.reads if read.term == term], 1)
            for term in in_blocks
        }
        parts = [
            Part(channel, self.weights[t], Segments(index, self.shapes[t][0]), t in in_blocks)
            for t, channel, index, _ in self.reads
        ]
        pattern = Pattern(parts, Blocks.of(self.shapes, levels, CPU))
        return WeightSolver(Design(pattern, self.offset, self.leaves[1:]))

    def by_kernel(self):
        order = torch.randperm(self.offset.shape[1])
        matrix = self.matrix().unflatten(1, self.offset.shape[1:])[:, order].flatten(1, 2)
        return KernelSolver(self.offset, [order], [matrix @ matrix.mT])


SOLVERS = {
    "weights": Prior.by_weights,
    "blocks and a border": lambda prior: prior.by_weights([0]),
    "only blocks": lambda prior: prior.by_weights(range(len(prior.shapes))),
    "kernel": Prior.by_kernel,
}


def pseudo_likelihood(prior, upwards=0.0):
    """With ``upwards`` below one, some rows curve upwards, but less than the prior curves down."""
    shape = prior.offset.shape
    root, largest = randn(*shape, shape[-1]), prior.matrix().detach().square().sum((1, 2)).max()
    identity = torch.eye(shape[-1], dtype=torch.float64)
    is_up = (torch.rand(*shape[:2], 1, 1) < 0.3) & bool(upwards)
    precision = torch.where(is_up, -upwards / largest * identity, root @ root.mT + 0.05 * identity)
    return PseudoLikelihood(precision, randn(*shape))


def dense(prior, pseudo):
    """The predictors' mean and covariance, the log normaliser, and the log of t at that mean."""
    matrix, offset, shift = prior.matrix(), prior.offset.flatten(1)[..., None], pseudo.shift
    precision = torch.stack([torch.block_diag(*one) for one in pseudo.precision])
    shift = shift.flatten(1)[..., None]

    def log_t(at):
        return (shift.mT @ at - at.mT @ precision @ at / 2).flatten()

    system = torch.eye(prior.size) + matrix.mT @ precision @ matrix
    slope = matrix.mT @ (shift - precision @ offset)
    mean = offset + matrix @ (weights := system.inverse() @ slope)
    log_normaliser = log_t(offset) + ((slope.mT @ weights).flatten() - system.logdet()) / 2
    covariance = matrix @ system.inverse() @ matrix.mT
    return mean.view_as(prior.offset), covariance, log_normaliser, log_t(mean)


def assert_close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=1e-7, rtol=1e-7)


@pytest.mark.parametrize("kind", SOLVERS)
@settings(max_examples=20)
@given(
    seed=st.integers(0, 1000),
    batch=st.integers(1, 3),
    rows=st.integers(1, 7),
    channels=st.integers(1, 3),
    shapes=st.lists(st.tuples(st.integers(1, 5), st.integers(1, 3)), min_size=1, max_size=3),
    upwards=st.sampled_from([0.0, 0.5]),
)
def test_a_conditional_is_that_of_dense_algebra(kind, seed, batch, rows, channels, shapes, upwards):
    torch.manual_seed(seed)
    prior = Prior(batch, rows, channels, shapes)
    solver, pseudo = SOLVERS[kind](prior), pseudo_likelihood(prior, upwards)
    with torch.no_grad():
        found = solver.condition(pseudo)
    mean, covariance, log_normaliser, at_mean = dense(prior, pseudo)
    own = covariance.view(batch, rows, channels, rows, channels).diagonal(dim1=1, dim2=3)
    assert_close(found.mean, mean)
    assert_close(found.marginals.covariance, own.movedim(-1, 1))
    assert_close(found.complexity, at_mean - log_normaliser)
    assert_close(
        torch.autograd.grad(found.surrogate(), prior.leaves),
        torch.autograd.grad(log_normaliser.sum(), prior.leaves),
    )


@settings(max_examples=20)
@given(seed=st.integers(0, 1000), batch=st.integers(1, 2), channels=st.integers(1, 3))
def test_what_a_design_misses_counts_as_weights_of_each_rows_own(seed, batch, channels):
    torch.manual_seed(seed)
    prior = Prior(batch, rows := 5, channels, [(3, 2), (1, 2)])
    roots, known = randn(batch, rows, channels, channels).requires_grad_(), prior.matrix()
    solver = WeightSolver(replace(prior.by_weights([0]).design, missed=roots @ roots.mT))
    prior.matrix = lambda: torch.cat([known, torch.stack([torch.block_diag(*r) for r in roots])], 2)
    prior.size += rows * channels
    pseudo = pseudo_likelihood(prior, 0.5)
    with torch.no_grad():
        found = conditioned(solver, pseudo)
    mean, covariance, log_normaliser, at_mean = dense(prior, pseudo)
    own = covariance.view(batch, rows, channels, rows, channels).diagonal(dim1=1, dim2=3)
    assert_close(found.marginals, (mean, own.movedim(-1, 1)))
    assert_close(found.complexity, at_mean - log_normaliser)
    assert_close(
        torch.autograd.grad(found.surrogate(), [*prior.leaves, roots]),
        torch.autograd.grad(log_normaliser.sum(), [*prior.leaves, roots]),
    )


@pytest.mark.parametrize("kind", SOLVERS)
def test_an_improper_entry_is_nan_and_spares_the_rest_of_its_batch(kind):
    prior = Prior(2, 6, 1, [(3, 2), (1, 2)])
    pseudo = pseudo_likelihood(prior)
    pseudo.precision[0] = -10.0
    with torch.no_grad():
        found = SOLVERS[kind](prior).condition(pseudo)
    _, _, log_normaliser, at_mean = dense(prior, pseudo)
    assert found.complexity[0].isnan() and found.marginals.covariance[1].isfinite().all()
    assert_close(found.complexity[1], (at_mean - log_normaliser)[1])


@pytest.mark.parametrize("kind", ["weights", "blocks and a border", "only blocks"])
@torch.no_grad()
def test_draws_of_the_weights_have_the_conditionals_covariance(kind):
    prior, count = Prior(1, 6, 2, [(4, 2), (1, 3)]), 20_000
    found = SOLVERS[kind](prior).condition(pseudo := pseudo_likelihood(prior))
    mean, covariance, *_ = dense(prior, pseudo)
    steps = (prior.matrix() @ found.sample(count))[0] + (prior.offset - mean).view(-1, 1)
    variances = covariance[0].diagonal()
    error = ((variances.outer(variances) + covariance[0] ** 2) / count).sqrt()
    assert ((steps @ steps.T / count - covariance[0]).abs() <= 5 * error + 1e-12).all()


@torch.no_grad()
def test_a_cavity_is_the_marginal_without_that_row():
    prior = Prior(2, 5, 2, [(1, 4), (3, 1)])
    solver, pseudo = prior.by_weights(), pseudo_likelihood(prior)
    cavity = pseudo.cavity(solver.condition(pseudo).marginals)
    without = PseudoLikelihood(*(one.index_fill(1, torch.tensor(3), 0.0) for one in pseudo))
    mean, covariance, *_ = dense(prior, without)
    assert_close(cavity.mean[:, 3], mean[:, 3])
    assert_close(cavity.covariance[:, 3], covariance[:, 6:8, 6:8])


def test_a_dense_matrix_has_its_columns_in_the_weights_order():
    part = Part(0, torch.tensor([[2, 0, 1]]), Segments(torch.zeros(5).long(), 1), False)
    pattern = Pattern([part], Blocks.of([(1, 3)], {}, CPU))
    design = Design(pattern, randn(1, 5, 1), [values := randn(1, 5, 3)])
    assert design.dense().equal(values[..., [1, 2, 0]])
