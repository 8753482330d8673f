"""The solver by neighbours: exact where a halo has every earlier row, and consistent elsewhere."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyro_gpprior.gaussian import neighbours
from pyro_gpprior.gaussian.blocks import Blocks
from pyro_gpprior.gaussian.cells import Cells, dimension
from pyro_gpprior.gaussian.design import Design, Part, Pattern
from pyro_gpprior.gaussian.neighbours import NeighbourSolver, Residual
from pyro_gpprior.gaussian.segments import Segments
from pyro_gpprior.gaussian.solver import PseudoLikelihood
from tests.gaussian.test_solvers import CPU, randn

ANCHORS, OTHERS = 3, 2
SEEDED = settings(max_examples=24, deadline=None, derandomize=True)


class Problem:
    """Theta sets the kernel's lengthscale, the size of the other terms, and the offset."""

    def __init__(self, rows, channels, channel, levels=1):
        self.levels = Segments(torch.randint(levels, (rows,)), levels)
        self.x, self.channel = 3 * torch.rand(rows, 2, dtype=torch.float64), channel
        self.others, self.offset = randn(rows, channels, OTHERS), randn(1, rows, channels)
        root = randn(1, rows, channels, channels)
        self.pseudo = PseudoLikelihood(root @ root.mT + 0.1, randn(1, rows, channels))

    def parts(self, theta):
        kernel = (-(self.x[:, None] - self.x).norm(dim=-1) / theta[0]).exp()
        root = torch.linalg.cholesky(kernel[:ANCHORS, :ANCHORS])
        features = torch.linalg.solve_triangular(root, kernel[:ANCHORS], upper=False).T
        return kernel, features, theta[1] * self.others, theta[2] * self.offset

    def conditional(self, theta, cells):
        kernel, features, others, offset = self.parts(theta)
        everyone = Segments(torch.zeros(len(self.x)).long(), 1)
        weights = ANCHORS + torch.arange(self.levels.count * OTHERS).view(-1, OTHERS)
        parts = [Part(self.channel, torch.arange(ANCHORS)[None], everyone, False)]
        parts += [Part(c, weights, self.levels, False) for c in range(others.shape[1])]
        pattern = Pattern(parts, Blocks.of([(1, ANCHORS + weights.numel())], {}, CPU))
        design = Design(pattern, offset, [features[None], *others.transpose(0, 1)[:, None]])

        def of_cells(index):
            return kernel[index[..., None], index[:, None]]

        residual = Residual(self.channel, torch.arange(ANCHORS), of_cells, 1.0, theta)
        with torch.no_grad():
            return NeighbourSolver(design, residual, cells).condition(self.pseudo)

    def log_normaliser(self, conditional):
        mean, pseudo = conditional.mean, conditional.pseudo
        return (mean * (pseudo.shift + pseudo.gradient(mean))).sum() / 2 - conditional.complexity

    def dense(self, theta):
        kernel, _, others, offset = self.parts(theta)
        own = (torch.arange(others.shape[1]) == self.channel).double().diag()
        level = self.levels.index.repeat_interleave(others.shape[1])
        shared = (flat := others.flatten(0, 1)) @ flat.T * (level == level[:, None])
        prior = torch.kron(kernel, own) + shared
        precision, offset = torch.block_diag(*self.pseudo.precision[0]), offset.flatten()
        system = torch.eye(len(prior)) + prior @ precision
        covariance, shift = torch.linalg.solve(system, prior), self.pseudo.shift.flatten()
        step = covariance @ (gradient := shift - precision @ offset)
        value = (offset @ (shift + gradient) + gradient @ step - system.logdet()) / 2
        return value, offset + step, covariance


def theta():
    return torch.tensor([0.7, 0.5, 1.0], dtype=torch.float64, requires_grad=True)


@SEEDED
@given(st.integers(0, 999), st.integers(1, 3), st.integers(1, 9), st.sampled_from([1, 3, 70]))
def test_whole_halos_give_the_dense_posterior_and_its_gradient(seed, channels, size, levels):
    torch.manual_seed(seed)
    problem, rows = Problem(4 * size, channels, seed % channels, levels), torch.randperm(4 * size)
    halos = rows.where(torch.arange(4 * size) < size * torch.arange(4)[:, None], -1)
    cells = Cells(torch.cat([halos, rows.view(4, size)], 1), 4 * size)
    found = problem.conditional(at := theta(), cells)
    value, mean, covariance = problem.dense(at)
    blocks = covariance.view(4 * size, channels, 4 * size, channels).diagonal(dim1=0, dim2=2)
    torch.testing.assert_close(problem.log_normaliser(found), value[None])
    torch.testing.assert_close(found.mean.flatten(), mean)
    torch.testing.assert_close(found.marginals.covariance[0], blocks.movedim(-1, 0))
    torch.testing.assert_close(*(torch.autograd.grad(v, at) for v in (found.surrogate(), value)))


def test_a_sketch_of_many_levels_keeps_the_value_and_mean_and_nearly_the_variances(monkeypatch):
    problem = Problem(900, 1, 0, 300)
    cells, found = Cells.of(problem.x), []
    for values in (2**30, 0):
        monkeypatch.setattr(neighbours, "_SKETCHED_VALUES", values)
        found.append(problem.conditional(theta(), cells))
    whole, sketched = found
    assert sketched.spread.shape[1] < whole.spread.shape[1] / 10
    torch.testing.assert_close((sketched.complexity, sketched.mean), (whole.complexity, whole.mean))
    ratios = sketched.marginals.sd / whole.marginals.sd
    assert abs(ratios.mean() - 1) < 0.01 and ratios.std() < 0.05


def test_the_gradient_is_that_of_the_approximation_itself():
    problem = Problem(400, 2, 1)
    found = problem.conditional(at := theta(), cells := Cells.of(problem.x))
    ends = [
        [problem.log_normaliser(problem.conditional(at + h * axis, cells)) for h in (1e-5, -1e-5)]
        for axis in torch.eye(3)
    ]
    wanted = torch.cat([(up - down) / 2e-5 for up, down in ends])
    (gradient,) = torch.autograd.grad(found.surrogate(), at)
    torch.testing.assert_close(gradient, wanted, rtol=1e-4, atol=1e-4)
    assert cells.halo < 100 and (problem.log_normaliser(found) - problem.dense(at)[0]).abs() < 1


@SEEDED
@given(st.integers(0, 999), st.integers(70, 700), st.sampled_from([1, 2, 3, 12]))
def test_each_row_is_in_one_cell_and_in_only_later_halos(seed, rows, size):
    torch.manual_seed(seed)
    cells = Cells.of(randn(rows, size).round(decimals=1))
    halos, own = cells.index.tensor_split([cells.halo], 1)
    assert own[own >= 0].sort().values.equal(torch.arange(rows))
    cell = torch.empty(rows).long().index_put((own[own >= 0],), (own >= 0).nonzero()[:, 0])
    assert (cell[halos] < torch.arange(len(own))[:, None])[halos >= 0].all()
    assert all(len(one[one >= 0].unique()) == (one >= 0).sum() for one in halos)


def test_idle_coordinates_add_no_dimension():
    assert abs(dimension(randn(5000, 6) * torch.tensor([1, 1, 0, 0, 0, 1e-4])) - 2) < 0.3
