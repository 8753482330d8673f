"""Every rule against ATen's own operator, on seeded values of which half are awkward."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from torch import linalg, special
from torch.nn import functional

from pyro_gpprior.compiler.graph import CannotLower, name_of
from pyro_gpprior.compiler.tracing import trace
from pyro_gpprior.network.cosine_sum import cosine_sum
from tests.helpers import skip_if_solve_factors_the_transpose

jax = pytest.importorskip("jax")

from pyro_gpprior.compiler.domains import DOMAINS  # noqa: E402
from pyro_gpprior.compiler.rules import RULES  # noqa: E402
from pyro_gpprior.compiler.xla import evaluate  # noqa: E402

aten = torch.ops.aten
TIES = [0.0, 1.0, -1.0, 2.0, -2.0, 0.5, -0.5, 2.5, 0.1, 3.0, 49.0, -49.0]
WILD = [*TIES, -0.0, 800.0, -800.0, math.inf, -math.inf, math.nan]
REPEATS, MASK = torch.tensor([2, 0, 2, 3]), torch.tensor([True, False, True, True])
DRAWS = 150


def each(names, call, module=torch):
    return {name: partial(call, getattr(module, name)) for name in names.split()}


def whole(a):
    return (3 * a).clamp(-99, 99).long()


def definite(a, size=4):
    return a[:size] @ a[:size].T + torch.eye(size)


def written(a, b):
    result, place = a.clone(), whole(a[0, 0]).remainder(4)[None]
    result[place] = b[0]
    result[b > 0] = 0.5
    return result, a.float().add_(b), (a + b).zero_()


def slope(function):
    def run(a, b):
        value = function(a := a.detach().requires_grad_(), b)
        weights = torch.arange(1, value.numel() + 1).view(value.shape).to(value)
        return value.detach(), *torch.autograd.grad(value, a, weights)

    return run


UNARY = """abs acos acosh asin asinh atan atanh ceil cosh exp exp2 expm1 floor isinf isnan log log10
log1p log2 logical_not reciprocal round sign sgn signbit sinh sqrt tan tanh trunc neg rsqrt lgamma
erf erfc erfinv cos sin sigmoid relu tril triu t"""
BINARY = """atan2 fmod hypot logaddexp logical_and logical_or logical_xor maximum minimum remainder
eq ne lt le gt ge mul add sub rsub div pow floor_divide xlogy clamp_min clamp_max"""
# Each takes two matrices of four by four, in which any number may stand.
ANYWHERE = {
    **each(UNARY, lambda f, a, b: f(a)),
    **each(BINARY, lambda f, a, b: f(a, b)),
    **each("log_ndtr ndtri i0e i1e", lambda f, a, b: f(a), special),
    **each(
        "sum mean amax amin logsumexp var", lambda f, a, b: (f(a, -1), f(a, (0, 1), keepdim=True))
    ),
    **each("prod all any argmax argmin", lambda f, a, b: (f(a), f(a, 0, True))),
    **each("max min", lambda f, a, b: (f(a), *f(a, 1))),
    **each("cumsum cumprod logcumsumexp", lambda f, a, b: f(a, -1)),
    "xlog1py": special.xlog1py,
    "polygamma": lambda a, b: [a.abs().clamp(0.1, 999).polygamma(n) for n in (0, 1, 2)],
    "digamma": lambda a, b: (a + 0.25).digamma(),
    **each("igamma igammac", lambda f, a, b: f(a.nan_to_num(1, 1, 1).abs() + 0.1, b)),
    "powers": lambda a, b: (a**2, a**-3, a**0, a**0.5, a**-0.5, a**1.7, 2**a),
    "rounded quotients": lambda a, b: [
        a.div(by, rounding_mode=mode) for by in (b, 0.1, 49) for mode in ("floor", "trunc")
    ],
    "scaled": lambda a, b: (a.add(b, alpha=2), a.sub(b, alpha=-3), a.addcmul(a, b, value=2)),
    "clamp": lambda a, b: (a.clamp(-1, 0.5), a.clamp(b, b.T), a.clamp(max=1)),
    "choices": lambda a, b: (a.where(b > 0, 1), a.masked_fill(b[0] > 0, b[1, 1])),
    "switches": lambda a, b: ((b > 0) * a, (b > 0).double() * a, a * torch.zeros(4), a * MASK),
    "checks": lambda a, b: ((a > -9)._is_all_true(), (a > 9)._is_any_true()),
    "entropy": lambda a, b: functional.binary_cross_entropy_with_logits(
        a.clamp(-900, 900), b.sigmoid(), reduction="none"
    ),
    "sort": lambda a, b: (*a.sort(0), *a.sort(descending=True)),
    "precisions": lambda a, b: (a.float() <= b[0, 0], a.float() == b[0, 0], a.float() * b),
}
# These take finite numbers.
FINITE = {
    **each("bitwise_and bitwise_or bitwise_xor", lambda f, a, b: f(whole(a), whole(b))),
    "writes": written,
    "whole numbers": lambda a, b: (
        *(~whole(a), whole(a) ** 2, whole(a) / 7, whole(a).sum(0), (a > 0).cumsum(1)),
        *(whole(a).char().cumsum(0), a.cumsum(0, dtype=torch.long), whole(a).sign()),
        *((whole(a) + 2**60).div(-7, rounding_mode=mode) for mode in ("floor", "trunc")),
    ),
    "products": lambda a, b: (a @ b, a[:, :2] @ b[:2], a @ b[0], a[0] @ b[0], a[None].bmm(b[None])),
    "cosines": lambda a, b: cosine_sum(a, *torch.tensor([[1, 0.5], [2, 3], [0, 1]]).double()),
    "searches": lambda a, b: [
        torch.searchsorted(a[0].sort()[0], b, right=r) for r in (False, True)
    ],
    **{
        f"distances {p}": slope(lambda a, b, p=p: torch.cdist(a[:, :2], b[:3, :2], p))
        for p in (0, 0.5, 1, 1.5, 2, 3, math.inf)
    },
    "shapes": lambda a, b: (
        *(a.permute(1, 0), a.transpose(0, -1), a.flip(1), a.repeat(2, 1, 2), aten.alias(a[1:])),
        *(a.roll(1), a.roll((1, -2), (0, 1)), functional.pad(a, (1, -2, 0, 1), value=3)),
        *(*a.split(3, 1), *a.split([1, 3]), *a.unbind(1), a.tril(-1), a.triu(2)),
        *(torch.cat([a, b[:0], b]), torch.stack([a, b], -1), a.diag_embed(-1, 2, 0)),
        a.diagonal_scatter(b[0, :3], 1, 1, 0),
    ),
    "parts": slope(lambda a, b: torch.cat([a[-1, 1::2], a[-9:3, 0], a.diagonal(-1)])),
    "gradients of parts": lambda a, b: (
        aten.select_backward(a, (4, 3, 4), 1, -2),
        aten.diagonal_backward(a[0, :3], (4, 5), 2, 0, 1),
        aten._index_put_impl(a, [None, REPEATS], b, True),
    ),
    "known indices": lambda a, b: (
        *(a[REPEATS - 2], a[:, MASK], a.index_select(1, REPEATS), a.gather(0, REPEATS[None])),
        *(a.index_put((REPEATS,), b, adds) for adds in (False, True)),
        *(a.index_add(1, REPEATS, b, alpha=2), a.scatter_add(0, REPEATS.expand(3, 4), b)),
        *(a.scatter(1, REPEATS[None], b), a.scatter(0, REPEATS[None], 2.0)),
    ),
    "masks": slope(lambda a, b: a.masked_select(MASK) + b.masked_scatter(MASK, a)[:3].flatten()),
}
# These take numbers without ties, whose matrices are regular.
REGULAR = {
    **{
        f"factors {size} {upper}": lambda a, b, size=size, upper=upper: (
            root := linalg.cholesky(definite(a, size), upper=upper),
            torch.cholesky_solve(b[:size], root, upper),
            torch.cholesky_inverse(root, upper),
            *(
                linalg.solve_triangular(
                    a[:size, :size], b[:size, :size], upper=upper, left=left, unitriangular=unit
                )
                for left, unit in ((True, False), (False, False), (True, True))
            ),
        )
        for size in (2, 4)
        for upper in (False, True)
    },
    **each("inv det", lambda f, a, b: slope(lambda a, b: f(a))(a, b), linalg),
    "slogdet": slope(lambda a, b: torch.mul(*linalg.slogdet(a))),
    "solve": slope(lambda a, b: linalg.solve(a, b) + linalg.solve(a.T, b[0])),
    "solve from the right": slope(partial(linalg.solve, left=False)),
}
# These have no result for some numbers.
PARTIAL = {
    "index": lambda a, b: a[MASK][:, whole(b[0, :2])],
    "index_put": slope(lambda a, b: a[whole(b[0, :2])]),
    "index_select": slope(lambda a, b: a.index_select(1, whole(b[0, :1]))),
    "gather": slope(lambda a, b: a.gather(1, whole(b[:1, :1]))),
    "scatter": lambda a, b: a.scatter(1, whole(b[:1, :1]), b),
    "index_copy": lambda a, b: a.index_copy(0, whole(b[0, :1]), b[:1]),
    "take": lambda a, b: a.take(whole(b[0, :2])),
    "embedding": lambda a, b: functional.embedding(whole(b[0, :1]), a),
    **each("floor_divide remainder fmod", lambda f, a, b: f(whole(a), whole(b[0, 0]))),
    "div": lambda a, b: whole(a).div(whole(b[0, 0]), rounding_mode="trunc"),
}
GROUPS = {"any": (ANYWHERE, WILD), "finite": (FINITE, TIES), "regular": (REGULAR, [])}
GROUPS["partial"] = PARTIAL, TIES


def traced(function):
    def flat(a, b):
        return [result] if torch.is_tensor(result := function(a, b)) else list(result)

    example = torch.linspace(0.4, 0.6, 16).double().view(4, 4) + 0.3 * torch.eye(4)
    return flat, trace(flat, example.clone(), example.clone())


def lowered(graph):
    compiled = jax.jit(lambda *xs: evaluate(graph, dict(zip(graph.inputs, xs, strict=True))))

    def run(*tensors):
        with jax.enable_x64(True):
            return compiled(*(one.numpy() for one in tensors))

    return run


@pytest.mark.parametrize(
    ("group", "name"), [(group, name) for group, (cases, _) in GROUPS.items() for name in cases]
)
def test_a_rule_gives_its_operators_result_or_says_that_there_is_none(group, name):
    if name.startswith("solve"):
        skip_if_solve_factors_the_transpose()
    (cases, awkward), rng, refused = GROUPS[group], np.random.default_rng(0), 0
    function, graph = traced(cases[name])
    run = lowered(graph)
    for _ in range(DRAWS):
        values = rng.normal(size=(2, 4, 4)) * rng.choice([1, 10])
        if awkward:
            values = np.where(rng.random((2, 4, 4)) < 0.5, rng.choice(awkward, (2, 4, 4)), values)
        results, holds = run(*(inputs := torch.tensor(values)))
        try:
            wanted = function(*inputs)
        except (IndexError, RuntimeError):
            refused += 1
            assert not holds
            continue
        assert holds
        for got, one in zip(results, wanted, strict=True):
            assert got.dtype == one.numpy().dtype
            rtol = {torch.float64: 1e-7, torch.float32: 1e-5}.get(one.dtype)
            if rtol:
                np.testing.assert_allclose(got, one, rtol, rtol / 10, err_msg=str(values))
            else:
                np.testing.assert_array_equal(got, one, err_msg=str(values))
    assert 0 < refused < DRAWS if group == "partial" else not refused


def test_every_rule_has_a_case():
    graphs = (traced(case)[1] for cases, _ in GROUPS.values() for case in cases.values())
    seen = {name_of(node.op) for graph in graphs for node in graph.nodes}
    assert {*RULES, *DOMAINS} - seen == {"alias", "detach"}  # A trace drops those.


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: torch.searchsorted(a[0, 1:], b),
        lambda a, b: a.byte(),
        lambda a, b: (a + 1).digamma(),
        lambda a, b: whole(b) ** whole(a),
    ],
)
def test_no_result_is_made_up_where_the_libraries_differ(function):
    run, rising = lowered(traced(function)[1]), torch.arange(16.0).double().view(4, 4)
    assert run(rising, rising)[1] and not run(-rising, rising)[1]


@pytest.mark.parametrize("function", [linalg.eigh, linalg.svd, linalg.qr])
def test_vectors_whose_signs_are_a_librarys_choice_stay_in_pytorch(function):
    with pytest.raises(CannotLower):
        lowered(traced(lambda a, b: function(a))[1])(*torch.ones(2, 4, 4).double())
