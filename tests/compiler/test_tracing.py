"""A graph traced at one point, against the function itself at another."""

import numpy as np
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import biject_to
from torch.nn import functional

from pyro_gpprior._util.pyro_compat import validation
from pyro_gpprior.compiler.tracing import Untraceable, trace
from pyro_gpprior.network.cosine_sum import cosine_sum
from tests.helpers import skip_if_solve_factors_the_transpose

GENERATOR = torch.Generator().manual_seed(0)
HERE, THERE, *ROWS = 0.5 * torch.randn(8, 6, generator=GENERATOR, dtype=torch.float64)
HERE, THERE, MATRIX = HERE.clone(), THERE.clone(), torch.stack(ROWS)
WIDE = torch.randn(150, 6, generator=GENERATOR, dtype=torch.float64)
SHARES, CODES = torch.linspace(0.1, 0.9, 6).double(), torch.tensor([0, 1, 2, 1, 0, 2])


def covariance(z, rows=MATRIX):
    return (rows * z) @ (rows * z).T + torch.eye(len(rows))


def constrained(z, support):
    value = (transform := biject_to(support))(z)
    return value.square().sum() + transform.log_abs_det_jacobian(z, value).sum()


def written(z):
    table = torch.zeros(3, 6, dtype=z.dtype)
    column = table[:, 1]  # A view from before the writes.
    table[0] = z
    table[1, 2:] += z[:4].exp()
    table.diagonal().add_(z[:3])
    kept = z.clone()
    kept[kept < 0] = 0.5
    return table.sin().sum() + column.square().sum() + kept.square().sum()


FUNCTIONS = {
    "likelihoods": lambda z: [
        dist.StudentT(1 + z.exp(), z, 2.0).log_prob(SHARES),
        dist.Beta(z.exp(), z.flip(0).exp()).log_prob(SHARES),
        dist.Bernoulli(logits=z).log_prob(SHARES.round()),
        dist.NegativeBinomial(z.exp(), logits=z).log_prob(CODES.double()),
        dist.ZeroInflatedPoisson(z.exp(), gate=z.sigmoid()).log_prob(CODES.double()),
        dist.Categorical(logits=z * MATRIX).log_prob(CODES),
        dist.OrderedLogistic(z, z[:2].exp().cumsum(0)).log_prob(CODES),
    ],
    "constraints": lambda z: [
        constrained(z, dist.constraints.simplex),
        constrained(z, dist.constraints.corr_cholesky),
        constrained(z, dist.constraints.interval(-1.0, 2.0)),
    ],
    "matrices": lambda z: [
        dist.MultivariateNormal(z, covariance(z)).log_prob(MATRIX),
        torch.linalg.solve(covariance(z) + z, z).square(),
        covariance(z).logdet() + covariance(z).inverse().sum(),
        (covariance(z) + z).T.contiguous().det() + (covariance(z) + z).T.det().log(),
        torch.cholesky_inverse(torch.linalg.cholesky(covariance(z, WIDE))) @ WIDE,
        torch.cdist((MATRIX * z)[:3], MATRIX[3:]),
    ],
    "indices": lambda z: [
        written(z),
        z[CODES] * z[CODES > 0].sum() + z[1::2].prod() + z[-1] * z.roll(1),
        torch.zeros(3).double().index_add(0, CODES, z).exp(),
        z.gather(0, CODES) * z.sort()[0] + z.max() + z.unfold(0, 2, 1).prod(1).sum(),
        functional.pad(z, (1, 2)).diff().square(),
    ],
    "known indices": lambda z: [
        (z * MATRIX)[CODES].exp() + (z * MATRIX)[:, CODES.flip(0)].sin(),
        z[torch.tensor([0] * 30 + [-1])] * WIDE[:31, 0],  # Too uneven to pad.
        (z * MATRIX).index_put((torch.tensor([4, 1]),), z.exp()).square(),
        MATRIX.scatter_add(0, CODES[:, None].expand(6, 6), z * MATRIX).exp(),
        z.index_put((CODES[:0],), z[:0]).exp() + z[z.argsort()] * SHARES,
        (z * MATRIX)[CODES, CODES.flip(0)].exp() + z.relu(),
    ],
    "small matrices": lambda z: [
        torch.linalg.cholesky(covariance(z, WIDE[:3]), upper=True).exp(),
        *(
            torch.linalg.solve_triangular(
                3 * torch.eye(3) + z[:3] * WIDE[:3].view(2, 3, 3),
                z[3:] * MATRIX[:3, :3],
                upper=upper,
                left=left,
            ).exp()
            for upper in (False, True)
            for left in (False, True)
        ),
    ],
    "activations": lambda z: [
        functional.gelu(z) + functional.softplus(z) + functional.layer_norm(z, (6,)) * SHARES,
        (1000 * z).cos() / 1000 + z.sin() + z.clamp(-0.3, 0.3) + z.exp() ** z,
        cosine_sum(z, *ROWS[:3]) + torch.special.log_ndtr(z),
    ],
}


def with_gradient(function):
    def both(z):
        z = z.detach().requires_grad_()
        with validation(False):
            terms = [term.sum() for term in function(z)]
        return [torch.stack(terms).detach(), *torch.autograd.grad(sum(terms), z)]

    return both


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_the_graph_equals_the_function_elsewhere(kind):
    function = with_gradient(FUNCTIONS[kind])
    outputs, failed = trace(function, HERE.clone())(THERE)
    assert failed is None
    torch.testing.assert_close(outputs, function(THERE))


@pytest.mark.parametrize("kind", FUNCTIONS)
def test_so_does_its_form_in_jax(kind, xla):
    import jax

    from pyro_gpprior.compiler.xla import evaluate

    if kind == "matrices":
        skip_if_solve_factors_the_transpose()
    function = with_gradient(FUNCTIONS[kind])
    graph = trace(function, HERE.clone())
    with jax.enable_x64(True):
        outputs, holds = jax.jit(lambda z: evaluate(graph, {graph.inputs[0]: z}))(THERE.numpy())
    assert holds
    for got, wanted in zip(outputs, function(THERE), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-8)


SLICES = st.tuples(*[st.slices(4).filter(lambda part: (part.step or 1) > 0)] * 2)


@given(st.lists(st.tuples(SLICES, st.booleans()), min_size=1, max_size=4), SLICES)
def test_any_writes_show_in_any_view(writes, read):
    def function(z):
        table = MATRIX[:4, :4].clone()
        view = table.T[read]
        for entry, (part, adds) in zip(z, writes, strict=False):
            table[part].add_(entry) if adds else table.T[part].copy_(entry)
        return [view * 2, table]

    torch.testing.assert_close(trace(function, HERE.clone())(THERE)[0], function(THERE))


def test_more_precision_flips_no_vector():
    x = torch.tensor([0.3, 1.4, 2.4, 2.9, 4.0])

    def function(scale):
        matrix = (-(x[:, None] - x).abs() / scale).exp()
        values, vectors = torch.linalg.eigh(matrix)
        return [vectors * values, torch.linalg.svd(matrix)[2]]

    graph = trace(function, torch.ones(())).in_float64(torch.device("cpu"))
    for scale in torch.linspace(0.5, 9, 200):
        wanted = [one.double() for one in function(scale)]
        torch.testing.assert_close(graph(scale.double())[0], wanted, atol=1e-5, rtol=0)


def test_work_on_the_data_alone_is_done_once():
    graph = trace(lambda z: [z @ MATRIX.inverse().exp() + z @ MATRIX.inverse().exp()], HERE.clone())
    assert len([node for node in graph.nodes if "mm" in str(node.op)]) == 1
    assert not any("exp" in str(node.op) or "inv" in str(node.op) for node in graph.nodes)


def if_it_factors(z):
    try:
        torch.linalg.cholesky(z.diag())
    except torch.linalg.LinAlgError:
        return 0 * z
    return z


@pytest.mark.parametrize(
    "function",
    [
        if_it_factors,
        lambda z: z.exp() if z[0] > 0 else z,
        lambda z: z * max(z[0].item(), 0),
        lambda z: z[z > 0].sum(),
        lambda z: z * torch.equal(z > 0, torch.ones(6, dtype=torch.bool)),
        lambda z: z * len(z.relu().nonzero()),
    ],
)
def test_a_value_that_python_reads_is_guarded(function):
    graph = trace(lambda z: [function(z)], SHARES.clone())
    assert graph(SHARES)[1] is None and graph(-SHARES)[1].startswith("test_tracing.py, line")


def test_what_a_graph_cannot_repeat_is_refused():
    count = torch.zeros(())
    with pytest.raises(Untraceable, match="out of PyTorch"):
        trace(lambda z: [torch.tensor(np.exp(z.numpy()))], HERE.clone())
    for make in (torch.tensor, torch.as_tensor, torch.Tensor, HERE.new_tensor):
        with pytest.raises(Untraceable, match="out of PyTorch"):
            trace(lambda z, make=make: [make([[z[0], z[1]], [1.0, 0.0]])], HERE.clone())
    with pytest.raises(Untraceable, match="catches an error"):
        trace(lambda z: [if_it_factors(z)], -SHARES)
    with pytest.raises(Untraceable, match="outlives"):
        trace(lambda z: [z + count.add_(1)], HERE.clone())


def test_random_draws_follow_the_generator():
    def function(z):
        return [dist.Normal(z, 1.0).rsample() * torch.randn(6)]

    graph = trace(function, HERE.clone())
    outputs = [(torch.manual_seed(1), one(THERE))[1] for one in (graph, function)]
    assert torch.equal(outputs[0][0][0], outputs[1][0])
    (draws,), holds = graph.mapped(THERE.expand(50, 6))
    assert holds and len(draws.unique()) == 300
