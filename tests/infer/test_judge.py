"""A fit's verdict on itself, where the truth is known."""

import math
from contextlib import nullcontext

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoDelta

from pyro_gpprior import PosteriorWarning
from pyro_gpprior.infer.calibration import miscalibration
from pyro_gpprior.infer.svi.judge import Judge, pareto_k
from tests.helpers import normal_mean, svi

JUDGED = {"num_steps": 1, "num_samples": 100}


@pytest.mark.parametrize("k", [0.2, 0.9])
def test_pareto_k_finds_the_shape_of_a_pareto_tail(k):
    log_ratios = 1000 - k * torch.rand(100_000, dtype=torch.float64).log()
    assert abs(pareto_k(log_ratios) - k) < 4 * (1 + k) / math.sqrt(3 * math.sqrt(100_000))


def test_pareto_k_at_its_edges():
    assert pareto_k(torch.zeros(100)) == -math.inf
    assert pareto_k(1e4 * torch.arange(100.0)) == math.inf
    with pytest.raises(ValueError, match="over 20 ratios"):
        pareto_k(torch.zeros(20))


@pytest.mark.parametrize(
    ("scale", "count", "is_held_out", "said"),
    [
        (1.0, 10**5, True, None),
        (1.1, 10**5, True, None),
        (2.0, 5, True, None),
        (2.0, 200, False, "too narrow"),
        (0.3, 300, True, "too wide"),
        (0.3, 300, False, None),
    ],
)
def test_miscalibration_must_be_large_and_beyond_chance(scale, count, is_held_out, said):
    pit = torch.special.ndtr(scale * torch.special.ndtri((torch.arange(count) + 0.5) / count))
    found = miscalibration(pit, is_held_out=is_held_out)
    assert found is None if said is None else said in found


def gaussian(size, correlation=0.0):
    """Its posterior is its prior."""
    covariance = torch.eye(size) * (1 - correlation) + correlation

    def model():
        pyro.sample("z", dist.MultivariateNormal(torch.zeros(size), covariance))
        pyro.sample("y", dist.Normal(0.0, 1.0), obs=torch.zeros(()))

    return model


def fixed(size, loc=0.0, scale=1.0):
    return lambda: pyro.sample("z", dist.Normal(loc, scale).expand([size]).to_event(1))


@pytest.mark.parametrize(
    ("model", "guide", "said"),
    [
        (gaussian(2), fixed(2, loc=2.0), "mean of 'z' is off"),
        (gaussian(1), fixed(1, scale=3.0), "spread of 'z' is too wide"),
        (
            gaussian(2, 0.99),
            fixed(2, scale=0.14),
            "spread of 'z' is too narrow",
        ),  # The ELBO's best.
        (gaussian(30), fixed(30, scale=0.3), "importance ratios have an sd"),
    ],
)
def test_a_poor_guide_is_named_and_the_summary_repeats_it(model, guide, said):
    with pytest.warns(PosteriorWarning, match=f"{said}.*Pareto-k.*run_nuts"):
        posterior = svi(model, guide=guide, **JUDGED)
    with pytest.warns(PosteriorWarning, match=said):
        posterior.summary()


@pytest.mark.parametrize(("size", "loc", "scale"), [(2, 0.0, 1.0), (2, 0.3, 0.85), (30, 0.1, 0.9)])
def test_a_close_guide_is_left_alone(size, loc, scale):
    svi(gaussian(size), guide=fixed(size, loc, scale), **JUDGED).summary()


def test_beta_changes_the_target():
    def guide(y):
        pyro.sample("mu", dist.Normal(0.0, 101**-0.5))

    svi(normal_mean, torch.zeros(10), guide=guide, beta=0.1, **JUDGED)
    with pytest.warns(PosteriorWarning, match="'mu' is too narrow"):
        svi(normal_mean, torch.zeros(10), guide=guide, **JUDGED)


def rows_of(likelihood, mask=None):
    def model(y):
        with (
            pyro.plate("data", len(y)),
            nullcontext() if mask is None else pyro.poutine.mask(mask=mask),
        ):
            pyro.sample("y", likelihood, obs=y)

    return model


@pytest.mark.parametrize(
    ("assumed", "actual"),
    [
        (dist.Normal(0.0, 1.0), dist.Normal(0.0, 2.0)),
        (dist.Poisson(1.0), dist.NegativeBinomial(0.5, 0.85)),
        (dist.Bernoulli(0.01), dist.Bernoulli(0.3)),
    ],
)
def test_calibration_on_batches(assumed, actual):
    svi(rows_of(assumed), assumed.sample((1000,)), batch_size=50, **JUDGED)
    with pytest.warns(PosteriorWarning, match="training rows of 'y'.*too narrow"):
        svi(rows_of(assumed), actual.sample((1000,)), batch_size=50, **JUDGED)


def test_validation_rows_are_preferred_and_a_point_guide_is_judged_by_them():
    y, options = torch.randn(400), JUDGED | {"guide": AutoDelta(normal_mean)}
    with pytest.warns(PosteriorWarning, match="validation rows of 'y'.*too wide"):
        svi(normal_mean, y, validation=(0.2 * y,), **options)
    with pytest.warns(PosteriorWarning, match="training rows of 'y'.*too narrow"):
        svi(normal_mean, 3 * y, **options)


def test_masked_rows_do_not_count():
    y = torch.cat([torch.randn(100), torch.full((100,), 99.0)])
    options = JUDGED | {"optim": pyro.optim.Adam({})}
    svi(rows_of(dist.Normal(0.0, 1.0), y < 99), y, **options)
    with pytest.warns(PosteriorWarning, match="training rows of 'y'.*too narrow"):
        svi(rows_of(dist.Normal(0.0, 1.0)), y, **options)


def test_rows_that_are_masked_beneath_to_event_do_not_count():
    y = torch.cat([torch.randn(100), torch.full((100,), 99.0)])[:, None]
    likelihood = dist.Normal(0.0, 1.0).mask(y < 99).to_event(1)
    svi(rows_of(likelihood), y, optim=pyro.optim.Adam({}), **JUDGED)  # A warning would fail it.


@pytest.mark.parametrize("failure", [RuntimeError, KeyboardInterrupt])
def test_a_judge_that_fails_loses_and_changes_nothing(failure, monkeypatch, caplog):
    def fail(self):
        raise failure

    judged = svi(gaussian(2), guide=fixed(2), **JUDGED)
    monkeypatch.setattr(Judge, "_about_ratios", fail)
    assert torch.equal(svi(gaussian(2), guide=fixed(2), **JUDGED).samples["z"], judged.samples["z"])
    assert ("could not judge" in caplog.text) == (failure is RuntimeError)
    caplog.clear()  # Any other logged error fails its test.
