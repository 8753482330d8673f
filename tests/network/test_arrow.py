"""The parts beneath grouped layers, each against plain dense algebra."""

import scipy.stats
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from pyro_gpprior._util.random import keyed_normal
from pyro_gpprior.gaussian.segments import Segments
from pyro_gpprior.network.arrow import Arrow
from pyro_gpprior.network.groups import Groups

INDEXES = st.lists(st.sampled_from([0, 0, 0, 1, 3, 4]), min_size=1, max_size=20).map(torch.tensor)


def normal(*shape):
    return torch.randn(*shape, dtype=torch.float64)


@given(INDEXES)
@settings(max_examples=30)
def test_segments_multiply_each_row_by_its_groups_matrix(index):
    rows, matrices, segments = normal(len(index), 2), normal(3, 5, 2, 4), Segments(index, 5)
    assert_close(segments.times(rows, matrices), (rows[:, None] @ matrices[:, index])[..., 0, :])
    grams = [rows[index == group].T @ rows[index == group] for group in range(5)]
    assert_close(segments.gram(rows, rows), torch.stack(grams))


@given(INDEXES, st.sampled_from([["b", "d"], ["d"], []]), st.integers(1, 2))
@settings(max_examples=30)
def test_an_arrow_is_the_dense_gaussian(index, blocked, channels):
    sizes, rows = {"a": (1, 2), "b": (5, 3), "c": (1, 1), "d": (5, 2)}, len(index)
    arrow, dense, compact = Arrow(sizes, blocked), [], 0
    calls = [(name, Groups(index, 5) if count > 1 else None) for name, (count, _) in sizes.items()]
    for name, groups in calls:
        features = normal(channels, rows, sizes[name][1])
        compact = compact + arrow.placed(name, features, groups)
        dense += [features * (index == g)[:, None] for g in range(5)] if groups else [features]
    design = torch.cat(dense, -1).transpose(0, 1)
    grouped = arrow.rows(compact.transpose(0, 1).contiguous(), calls)
    root, shift = normal(rows, channels, channels), normal(rows, channels)
    posterior, identity = grouped.quadratic(root @ root.mT, shift), torch.eye(28).double()
    precision = (design.mT @ root @ root.mT @ design).sum(0)
    covariance, vector = torch.linalg.inv(identity + precision), normal(28)

    assert_close(posterior.mean, covariance @ (design.mT @ shift[..., None]).sum(0)[:, 0])
    assert_close(posterior.half_log_det(), -covariance.logdet() / 2)
    assert_close(posterior.times(vector), precision @ vector)
    assert_close((steps := posterior.deviations(identity)) @ steps.T, covariance)
    assert_close(grouped.values(vector), design @ vector)
    white = grouped.whitened(posterior)
    assert_close(white @ white.mT, design @ covariance @ design.mT)
    assert_close(grouped.unwhitened(posterior, white) @ grouped.design.mT, white @ white.mT)


def test_keyed_normals_are_independent_and_depend_on_the_key_alone():
    seeds = torch.arange(4000)
    draws = keyed_normal(seeds, torch.tensor([0, 1, 2**40]), 9)
    assert draws[:, 1].equal(keyed_normal(seeds, torch.tensor([7, 1]), 9)[:, 1])
    assert scipy.stats.kstest(draws.flatten(), "norm").pvalue > 1e-3
    # Beside each other, by place, key and seed.
    columns = torch.cat([draws[::2].flatten(1), draws[1::2].flatten(1)], 1)
    assert (columns.T.cov() - torch.eye(54)).abs().max() < 5 * (2 / 2000) ** 0.5
