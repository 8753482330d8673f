"""The sampler alone, on flat densities whose moments are known."""

import numpy as np
import pytest
import torch
from scipy.stats import gamma, kstest

from pyro_gpprior.compiler.tracing import trace
from pyro_gpprior.infer.mcmc.engine import Engine
from pyro_gpprior.infer.mcmc.sampler import NUTS, Target
from pyro_gpprior.infer.mcmc.trees import Metric
from tests.helpers import assert_matches

MEAN, SD = np.array([1.0, -20.0, 0.0]), np.array([0.05, 10.0, 1.0])


def kept(engine, start, count=1000, rank=0):
    target = Target(engine, rank=rank)
    chain = list(NUTS(count, warmup_steps=200).run(target, start, np.random.default_rng(0)))
    assert [one.step for one in chain] == list(range(-200, count))
    trajectories = [one.trajectory for one in chain[200:]]
    draws = torch.tensor(np.array([one.point.position for one in trajectories]))
    return draws, np.mean([one.num_steps for one in trajectories]), trajectories


def gaussian(mean, precision):
    return Engine(lambda q, _: ((q - mean) @ precision @ (q - mean) / 2, precision @ (q - mean)))


def test_it_adapts_to_scales_far_apart():
    draws, steps, trajectories = kept(gaussian(MEAN, np.diag(SD**-2)), 0 * MEAN)
    assert_matches(draws, torch.tensor(MEAN), torch.tensor(SD), ess=400)
    assert steps < 8 and not any(one.is_divergent for one in trajectories)


def test_a_dense_metric_takes_a_correlation_out():
    whiten = np.linalg.inv([[1.0, 0.0], [0.999, 0.002**0.5]])
    engine = gaussian(np.zeros(2), whiten.T @ whiten)
    draws, steps, _ = kept(engine, MEAN[:2] / 10, rank=2)
    assert_matches(draws @ torch.tensor(whiten.T), 0.0, 1.0, ess=400)
    assert steps < 6 < 15 < kept(engine, MEAN[:2] / 10, count=100)[1]


def test_on_a_sphere_spreads_converge_as_well_as_means():
    draws = kept(gaussian(np.zeros(50), np.eye(50)), np.zeros(50))[0]
    squares = draws.square() - 1
    assert (squares[1:] * squares[:-1]).mean() / 2 < 0.4  # Whole trajectories give about 0.55.
    assert_matches(draws, 0.0, 1.0, ess=400)


def test_a_wall_is_a_divergence():
    engine = Engine(lambda q, _: (q @ q / 2 if q[0] > 0 else np.nan, q))
    draws, _, trajectories = kept(engine, MEAN[:1], count=4000)
    assert_matches(draws, (2 / np.pi) ** 0.5, (1 - 2 / np.pi) ** 0.5, ess=300)
    assert all(one.end.position[0] <= 0 for one in trajectories if one.is_divergent)
    assert any(one.is_divergent for one in trajectories)


def test_divergences_in_warm_up_shorten_the_step():
    """A barrier, as at the edge of a likelihood's support. The density is that of Gamma(3)."""
    engine = Engine(lambda q, _: (q[0] - 2 * np.log(q[0]), 1 - 2 / q))
    chain = list(NUTS(3000, 300, 0.6).run(Target(engine), np.ones(1), np.random.default_rng(0)))
    late, draws = ([one.trajectory for one in part] for part in (chain[150:300], chain[300:]))
    before, after = (np.mean([one.is_divergent for one in part]) for part in (late, draws))
    assert after < before / 2
    assert_matches(torch.tensor([one.point.position[0] for one in draws]), 3.0, 3**0.5, ess=400)


@pytest.fixture
def python():
    pass


@pytest.mark.parametrize("kind", ["python", "xla"])
def test_a_skewed_density(kind, request):
    """The logarithms of two Gamma(2) variables, mixed so that the dense metric matters."""
    request.getfixturevalue(kind)
    mixing = torch.tensor([[1.0, 0.0], [3.0, 0.5]], dtype=torch.float64)

    def function(q, _):
        z = mixing @ torch.as_tensor(q)
        return [(z.exp() - 2 * z).sum(), (z.exp() - 2) @ mixing]

    engine = Engine(lambda *args: [one.numpy() for one in function(*args)])
    if kind == "xla":
        from pyro_gpprior.infer.mcmc.xla import XlaEngine

        engine = XlaEngine(trace(function, torch.zeros(2).double(), torch.empty(0).double()), 2, 10)
    draws = kept(engine, np.zeros(2), count=4000, rank=2)[0] @ mixing.T
    two = torch.tensor(2.0)
    assert_matches(draws, two.digamma(), two.polygamma(1).sqrt(), ess=800)


def test_a_few_axes_take_out_the_stiff_directions_among_many():
    rows = 10 * np.random.default_rng(1).standard_normal((4, 200))
    precision = np.eye(200) + rows.T @ rows
    draws, steps, _ = kept(gaussian(np.zeros(200), precision), np.zeros(200), rank=8)
    directions = torch.tensor(np.concatenate([rows, np.eye(4, 200)]))
    sd = (directions @ torch.tensor(precision).inverse() @ directions.T).diag().sqrt()
    assert_matches(draws @ directions.T, 0.0, sd, ess=300)
    assert steps <= 31  # A depth of four or five, by the seed. A diagonal takes hundreds.


@pytest.mark.parametrize(("work", "is_thinned"), [(1.0, True), (1e9, False)])
def test_a_slow_chain_is_thinned_where_that_is_cheap(work, is_thinned):
    target = Target(gaussian(np.zeros(1), np.eye(1)), work=work)
    sampler = NUTS(1000, warmup_steps=300, max_tree_depth=1)
    chain = list(sampler.run(target, np.zeros(1), np.random.default_rng(0)))[300:]
    draws = [one for one in chain if one.is_kept]
    assert [one.step for one in draws] == list(range(1000))
    draws = torch.tensor([one.trajectory.point.position[0] for one in draws])
    assert (len(chain) > 1000) == is_thinned == ((draws[1:] * draws[:-1]).mean() < 0.35)
    assert_matches(draws, 0.0, 1.0, ess=200)


@pytest.mark.parametrize("kind", ["python", "xla"])
def test_one_transition_keeps_exact_draws_exact(kind, request):
    """With a poor metric and long steps, so that the choice among the leaves matters."""
    request.getfixturevalue(kind)
    engine = Engine(lambda q, _: ((np.exp(q) - 2 * q).sum(), np.exp(q) - 2))
    if kind == "xla":
        from pyro_gpprior.infer.mcmc.xla import XlaEngine

        examples = torch.zeros(2).double(), torch.empty(0).double()
        graph = trace(lambda q, _: [(q.exp() - 2 * q).sum(), q.exp() - 2], *examples)
        engine = XlaEngine(graph, 1, 10)
    rng, none = np.random.default_rng(0), np.empty(0)
    metric = Metric(np.array([1.0, 0.2]), np.array([[0.6, 0.8]]), np.array([0.5]))
    starts = [engine.at(one, none) for one in np.log(rng.gamma(2.0, size=(4000, 2)))]
    ends = np.array([engine.trajectory(p, none, metric, 0.8, 10, rng).point[0] for p in starts])
    assert np.mean([(p.position != end).all() for p, end in zip(starts, ends, strict=True)]) > 0.7
    assert all(kstest(np.exp(column), gamma(2).cdf).pvalue > 0.01 for column in ends.T)
