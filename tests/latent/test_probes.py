"""What is proved or probed of a function, against autograd's derivatives of it."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.autograd.functional import jacobian

from pyro_gpprior.compiler.degrees import degrees
from pyro_gpprior.compiler.tracing import trace
from pyro_gpprior.latent.joint import Unsuited
from pyro_gpprior.latent.reads import Reads
from pyro_gpprior.latent.rows import Rows

SEEDS = st.integers(0, 1000)
MATRIX = torch.arange(16.0, dtype=torch.float64).view(4, 4).sin()
INDEX = torch.tensor([2, 0, 0, 3])


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64)


# Of the value so far, the variable and another input, each of four entries.
AFFINE = {
    "shift": lambda v, u, t: v + t.exp(),
    "scale": lambda v, u, t: v * t.sin(),
    "divide": lambda v, u, t: v / (2 + t.tanh()),
    "add again": lambda v, u, t: v - 0.3 * u,
    "index": lambda v, u, t: v[INDEX],
    "running sum": lambda v, u, t: v.cumsum(0),
    "centre": lambda v, u, t: v - v.mean(),
    "matrix": lambda v, u, t: (MATRIX * t) @ v,
    "linear": lambda v, u, t: torch.nn.functional.linear(v[None], MATRIX, t)[0],
    "mask": lambda v, u, t: v.where(INDEX > 0, t),
    "join": lambda v, u, t: torch.cat([v[1:], t[:1]]),
    "add at": lambda v, u, t: t.index_add(0, INDEX, v),
    "solve": lambda v, u, t: torch.linalg.solve(MATRIX + t.exp().diag() + 4 * torch.eye(4), v),
}
OTHERS = {
    "square": lambda v, u, t: v**2,
    "product": lambda v, u, t: v * u,
    "dot": lambda v, u, t: t * (v @ u),
    "reciprocal": lambda v, u, t: t / (2 + v**2),
    "sine": lambda v, u, t: v.sin(),
    "kink": lambda v, u, t: v.abs(),
    "choice": lambda v, u, t: v.where(u > 0, t),
    "floor": lambda v, u, t: v.div(0.7, rounding_mode="floor"),
    "integer": lambda v, u, t: v.long() + t,
    "sort": lambda v, u, t: v.sort().values,
    "as the matrix": lambda v, u, t: torch.linalg.solve((v**2).diag() + torch.eye(4), t),
}


def composed(names):
    def function(u, t):
        value = u
        for name in names:
            value = (AFFINE | OTHERS)[name](value, u, t)
        return value

    return function


def degree_of(function):
    graph = trace(lambda u, t: [function(u, t)], randn(4), randn(4))
    return degrees(graph, graph.inputs[:1])[graph.outputs[0]]


@settings(max_examples=60)
@given(st.lists(st.sampled_from([*AFFINE, *OTHERS]), min_size=1, max_size=4), SEEDS)
def test_a_degree_is_never_too_low_and_affine_steps_keep_it(names, seed):
    torch.manual_seed(seed)
    function, t, (a, b) = composed(names), randn(4), 2 * randn(2, 4)
    degree = degree_of(function)
    assert (degree == 1) == (set(names) <= AFFINE.keys())
    if degree <= 2:  # The trapezoid rule is exact for the slope of a quadratic.
        slopes = [jacobian(lambda u: function(u, t), at) for at in (a, b)]
        torch.testing.assert_close(function(b, t) - function(a, t), sum(slopes) @ (b - a) / 2)
        assert degree == 2 or slopes[0].allclose(slopes[1])


@pytest.mark.parametrize("name", OTHERS)
def test_only_products_are_quadratic(name):
    wanted = 2 if name in ("square", "product", "dot") else math.inf
    assert degree_of(composed(["scale", name, "shift"])) == wanted


def linear_map(kind, size, rows):
    """From ``(size, 3)`` to ``(rows, 2)``, and the most colours that it should take."""
    index, other = torch.randint(size, (2, rows))
    scale, matrix = randn(rows, 2) * (torch.rand(rows, 2) < 0.8), randn(rows, size)
    start = index.clamp_max(size - 2)
    return {
        "one entry": (lambda u: scale * u[index, :2], 1),
        "a level's entries": (lambda u: scale * u[index].cumsum(1)[:, 1:], 3),
        "a window": (lambda u: scale * (u[start + 1, :2] - 0.5 * u[start, :2]), 3 * size),
        "two levels": (lambda u: scale * (u[index, :2] - u[other, 1:]), 3 * size),
        "every level": (lambda u: matrix @ u[:, :2], 3 * size),
    }[kind]


@pytest.mark.parametrize(
    "kind", ["one entry", "a level's entries", "a window", "two levels", "every level"]
)
@settings(max_examples=10)
@given(size=st.integers(2, 80), rows=st.integers(1, 12), seed=SEEDS)
def test_reads_give_the_jacobian(kind, size, rows, seed):
    torch.manual_seed(seed)
    (function, colours), like = linear_map(kind, size, rows), randn(size, 3)
    apply = torch.vmap(function, out_dims=-1)
    reads = Reads.of(apply, like, "u")
    index = reads.index.expand(rows, 2, -1)
    found = like.new_zeros(rows, 2, 3 * size + 1).scatter_add(2, index + 1, apply(reads.seeds))
    torch.testing.assert_close(found[..., 1:], jacobian(function, like).flatten(2))
    assert len(reads.seeds) <= colours


# Of two predictors, (n, k) and (n,): the terms, and then the rows and channels that they have.
LIKELIHOODS = {
    "entry by entry": (lambda a, b: [a.exp(), b.exp()], lambda n, k: (n * k + n, 1)),
    "softmax": (lambda a, b: [a.logsumexp(1), b.exp()], lambda n, k: (2 * n, k)),
    "a scale for each row": (lambda a, b: [a**2 * b[:, None].exp()], lambda n, k: (n, k + 1)),
    "by columns": (lambda a, b: [a.logsumexp(0), b.exp()], lambda n, k: (n + k, n)),
    "shuffled": (lambda a, b: [a.logsumexp(1) * b.flip(0).exp()], lambda n, k: (n, k + 1)),
    "all together": (lambda a, b: [a.exp(), b.logsumexp(0)], lambda n, k: (n * k + 1, n)),
}


@pytest.mark.parametrize("kind", LIKELIHOODS)
@settings(max_examples=8)
@given(n=st.integers(2, 9), k=st.integers(2, 4), seed=SEEDS)
def test_each_row_reads_only_its_own_predictors(kind, n, k, seed):
    torch.manual_seed(seed)
    (likelihood, shape), offsets = LIKELIHOODS[kind], [randn(n, k), randn(n)]

    def terms(predictors):
        return torch.cat([one.flatten() for one in likelihood(*predictors)])

    rows = Rows.of([terms], offsets)
    assert (rows.count, rows.channels) == shape(n, k)
    torch.testing.assert_close(rows.predictors(arranged := rows.arranged(offsets)), offsets)
    torch.testing.assert_close(rows.totals(terms(offsets)).sum(), terms(offsets).sum())
    slopes = jacobian(lambda one: rows.totals(terms(rows.predictors(one))), arranged)
    assert (slopes != 0).any(-1).equal(torch.eye(rows.count, dtype=torch.bool))


def test_a_likelihood_that_couples_many_rows_is_refused():
    with pytest.raises(Unsuited, match="couples the rows"):
        Rows.of([lambda predictors: predictors[0].logsumexp(0, True)], [randn(200)])
