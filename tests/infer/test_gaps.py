"""Targets with gaps, in each of Pyro's ways to leave them out."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoDelta, init_to_mean

from tests.helpers import nuts, svi

Y = torch.tensor([[0.4, torch.nan], [0.2, -0.6], [0.6, torch.nan]])
SEEN = ~Y.isnan()


class SkipsGaps(dist.Normal):
    def log_prob(self, value):
        return super().log_prob(value.nan_to_num()) * ~value.isnan()


def observing(likelihood, mask=True, **options):
    def model(y):
        mu = pyro.sample("mu", dist.Normal(torch.zeros(2), 1.0).to_event(1))
        with pyro.plate("data", len(y)), pyro.poutine.mask(mask=mask):
            pyro.sample("y", likelihood(mu), obs=y, **options)

    return model


@pytest.mark.parametrize(
    ("likelihood", "counts"),
    [
        (lambda mu: dist.NanMaskedNormal(mu, 1.0).to_event(1), True),
        (lambda mu: dist.NanMaskedNormal(mu, 1.0).mask(SEEN).to_event(1), True),
        (lambda mu: SkipsGaps(mu, 1.0).to_event(1), True),
        (lambda mu: dist.Normal(mu, 1.0).mask(False).to_event(1), False),
    ],
)
def test_a_distribution_that_skips_gaps_gives_the_mode_of_the_rest(likelihood, counts):
    model = observing(likelihood)
    guide = AutoDelta(model, init_to_mean)
    mode = svi(model, Y, guide=guide, num_steps=150, num_samples=1).samples["mu"][0]
    torch.testing.assert_close(mode, counts * Y.nansum(0) / (SEEN.sum(0) + 1), rtol=0, atol=0.01)


def unchecked(mu):
    return dist.Normal(mu, 1.0, validate_args=False)


@pytest.mark.parametrize("run", [svi, nuts])
@pytest.mark.parametrize(
    "model",
    [
        observing(lambda mu: unchecked(mu).mask(SEEN).to_event(1)),
        observing(lambda mu: dist.Normal(mu, 1.0).mask(SEEN).to_event(1)),
        observing(lambda mu: unchecked(mu).to_event(1), mask=SEEN.all(1)),
        observing(lambda mu: unchecked(mu).to_event(1), obs_mask=SEEN.all(1)),
    ],
)
def test_nan_behind_a_mask_is_refused_since_its_gradient_is_nan(run, model):
    with pytest.raises(ValueError, match="Keep the mask, and fill"):
        run(model, Y)
