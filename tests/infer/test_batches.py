import itertools

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pyro.infer.autoguide import AutoDelta
from torch.utils import data as loading

from pyro_gpprior import GPPriorBNN
from pyro_gpprior._util.random import seeded
from pyro_gpprior.infer.data.batches import Batches, LoaderBatches, Shuffle
from pyro_gpprior.program.arguments import Arguments
from tests.helpers import normal_mean, svi


def drawn(rows, size, count, first_step=0):
    stream = Batches(Arguments.of([torch.arange(rows)], None), size, None).stream(7, first_step)
    return torch.stack([next(stream).inputs for _ in range(count)])


@given(rows=st.integers(2, 300), data=st.data())
def test_each_pass_visits_every_row_once_from_any_step(rows, data):
    size = data.draw(st.integers(1, rows))
    count = 2 * rows // size + 2
    batches = drawn(rows, size, count)
    for one_pass in batches.flatten()[: 2 * rows].view(2, rows):
        assert sorted(one_pass.tolist()) == list(range(rows))
    first_step = data.draw(st.integers(0, count - 1))
    assert torch.equal(drawn(rows, size, count - first_step, first_step), batches[first_step:])


def test_a_batch_of_a_trillion_rows_varies_as_a_random_sample_does():
    rows, size, count = 10**12, 1024, 200
    means = (Shuffle(rows, (0, 0))(np.arange(size * count)) / rows).reshape(count, size).mean(1)
    scores = (means - 0.5) * (12 * size) ** 0.5
    assert abs(scores.mean()) < 4 / count**0.5 and abs(scores.std() - 1) < 4 / (2 * count) ** 0.5


def test_a_memory_map_is_read_in_place_and_fits_as_its_tensor_does(tmp_path):
    table = np.random.default_rng(0).normal(size=(50, 2)).astype(np.float32)
    np.save(tmp_path / "table.npy", table)
    column = np.load(tmp_path / "table.npy", mmap_mode="r")[:, 1]
    assert Arguments.of([column], None).inputs.data_ptr() == column.ctypes.data
    mapped, held = (
        svi(normal_mean, y, batch_size=8, num_steps=20, num_samples=2)
        for y in (column, torch.tensor(table[:, 1]))
    )
    assert torch.equal(mapped.losses, held.losses)


def test_a_missing_value_far_into_the_data_is_found_before_the_fit():
    y = torch.zeros(2**20 + 10).index_fill(0, torch.tensor(2**20 + 3), torch.nan)
    with pytest.raises(ValueError, match=rf"NaN.*\[{2**20 + 3}\]"):
        svi(normal_mean, y, batch_size=8)


def test_a_label_outside_the_support_raises_at_whatever_step_it_comes():
    def model(y):
        logit = pyro.sample("logit", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Bernoulli(logits=logit), obs=y)

    late_row = Shuffle(400, (0, 0))(np.array([25 * 4]))[0]
    y = torch.zeros(400).index_fill(0, torch.tensor(late_row), 2.0)
    svi(model, y, batch_size=4, num_steps=25, num_samples=1)
    with pytest.raises(ValueError, match="support"):
        svi(model, y, batch_size=4, num_steps=26, num_samples=1)


class Chunks(loading.IterableDataset):
    def __iter__(self):
        return iter(torch.ones(23).split(5))


ONES = loading.TensorDataset(torch.ones(23))
SOME = loading.SubsetRandomSampler(range(11))


@pytest.mark.parametrize(
    ("loader", "rows"),
    [
        (loading.DataLoader(ONES, 5, shuffle=True), 23),
        (loading.DataLoader(ONES, 5, shuffle=True, drop_last=True), 23),
        (loading.DataLoader(ONES, 5, sampler=SOME), 11),
        (loading.DataLoader(ONES, None, sampler=loading.BatchSampler(SOME, 5, False)), 11),
        (loading.DataLoader(ONES, 5, sampler=loading.DistributedSampler(ONES, 2, 0)), 12),
        (loading.DataLoader([{"y": torch.ones(())}] * 23, 5, shuffle=True), 23),
        (loading.DataLoader(Chunks(), None), 23),
    ],
)
def test_every_batch_of_a_loader_stands_for_all_its_rows(loader, rows):
    frozen = pyro.optim.SGD({"lr": 0.0})
    posterior = svi(
        normal_mean, loader, guide=AutoDelta(normal_mean), optim=frozen, num_steps=7, num_samples=1
    )
    mu = posterior.samples["mu"][0]
    log_joint = dist.Normal(0.0, 1.0).log_prob(mu) + rows * dist.Normal(mu, 1.0).log_prob(
        1 + 0 * mu
    )
    assert torch.allclose(posterior.losses, -log_joint)


def test_a_loader_takes_the_place_of_its_tensors_among_the_arguments():
    def line(x, y, noise):
        slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(slope * x, noise), obs=y)

    x = torch.randn(40)
    loader = loading.DataLoader(loading.TensorDataset(x, 2 * x), 10, shuffle=True)
    posterior = svi(line, loader, 3.0, guide=AutoDelta(line), num_steps=600, num_samples=1)
    wanted = 2 * (x @ x) / (x @ x + 9)
    assert posterior.samples["slope"].item() == pytest.approx(wanted.item(), abs=0.03)
    assert posterior.predict(x[:3], None, 3.0)["y"].shape == (1, 3)


def test_a_loaders_short_last_batch_joins_the_next():
    batches = LoaderBatches(loading.DataLoader(ONES, 11, shuffle=True), Arguments({}))
    with seeded(0):
        sizes = [len(batch.inputs) for batch in itertools.islice(batches.stream(0, 0), 5)]
    assert sizes == [11, 11, 12, 11, 12]


def test_a_loader_that_is_read_whole_need_not_shuffle(rbf_prior):
    x, f = torch.linspace(-3, 3, 60), GPPriorBNN(rbf_prior, "auto", name="f")

    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x), 0.1), obs=y)

    posterior = svi(model, loading.DataLoader(loading.TensorDataset(x, x.sin()), 16))
    mean, _ = posterior.predict_moments(x, return_sites=["f.value"])["f.value"]
    assert (mean - x.sin()).abs().max() < 0.1


@pytest.mark.parametrize("has_own_batches", [False, True])
def test_a_loader_in_order_is_shuffled_for_the_steps_and_left_as_it_was(has_own_batches):
    rows = torch.arange(20)
    in_order = loading.BatchSampler(loading.SequentialSampler(rows), 5, drop_last=False)
    loader = loading.DataLoader(rows, *([None, None, in_order] if has_own_batches else [5]))
    with seeded(0):
        stream = LoaderBatches(loader, Arguments({})).stream(0, 0)
        one_pass = torch.cat([next(stream).inputs for _ in range(4)])
    assert not one_pass.equal(rows) and one_pass.sort().values.equal(rows)
    assert torch.cat(list(loader)).equal(rows)


def test_loaders_that_would_mislead_are_named():
    weighted = loading.WeightedRandomSampler(range(1, 24), 23)
    with pytest.raises(ValueError, match="posterior of other data"):
        svi(normal_mean, loading.DataLoader(ONES, 5, sampler=weighted))
    with pytest.raises(ValueError, match="makes its own batches"):
        svi(normal_mean, loading.DataLoader(ONES, 5, shuffle=True), batch_size=5)
    with pytest.raises(ValueError, match="no batches"):
        svi(normal_mean, loading.DataLoader(ONES, 50, drop_last=True))


def test_many_rows_without_batches_get_advice():
    with pytest.warns(UserWarning, match="Pass batch_size"):
        svi(
            normal_mean,
            torch.zeros(100_001),
            guide=AutoDelta(normal_mean),
            num_steps=1,
            num_samples=1,
        )
