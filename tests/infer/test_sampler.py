"""The sampler alone, on flat densities whose moments are known."""

import torch

from pyro_gpprior.infer.mcmc.nuts import NUTS
from pyro_gpprior.infer.mcmc.sampler import Target
from tests.helpers import assert_matches

MEAN = torch.tensor([1.0, -20.0, 0.0], dtype=torch.float64)
SD = torch.tensor([0.05, 10.0, 1.0], dtype=torch.float64)


def kept(potential, start, count=400):
    chain = list(NUTS(count, warmup_steps=100).run(Target(potential), start))
    assert [one.step for one in chain] == list(range(-100, count))
    statistics = {
        k: torch.tensor([t.statistics[k] for t in chain[100:]]) for k in chain[0].statistics
    }
    return torch.stack([one.position for one in chain[100:]]), statistics


def test_it_adapts_to_scales_far_apart():
    draws, statistics = kept(lambda q: ((q - MEAN) / SD).square().sum() / 2, 0 * MEAN)
    assert_matches(draws, MEAN, SD, ess=150)
    assert statistics["n_steps"].float().mean() < 8 and not statistics["diverging"].any()
    energies = ((draws - MEAN) / SD).square().sum(1) / 2
    assert torch.allclose(statistics["lp"].double(), -energies, atol=1e-5)


def test_it_follows_a_correlation():
    root = torch.tensor([[1.0, 0.0], [0.9, 0.19**0.5]], dtype=torch.float64)
    whiten = root.inverse()
    draws, _ = kept(lambda q: (whiten @ q).square().sum() / 2, MEAN[:2] / 10)
    assert_matches(draws @ whiten.T, 0.0, 1.0, ess=100)


def test_a_failed_check_is_a_divergence():
    def half_normal(q):
        torch.distributions.Exponential(q, validate_args=True)
        return q @ q / 2

    draws, statistics = kept(half_normal, MEAN[:1], count=100)
    assert draws.min() > 0 and draws.std() > 0.3 and statistics["diverging"].any()
