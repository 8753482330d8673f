"""A seed repeats a call, but no two fits or predictions share their noise."""

import pyro
import pyro.distributions as dist
import pytest
import torch

from pyro_gpprior import GPPriorBNN
from tests.helpers import NOISE, marginal, regression, svi
from tests.infer.test_training import BY_EITHER_METHOD

pytestmark = pytest.mark.filterwarnings("ignore::pyro_gpprior.PosteriorWarning")
COUNT = 99  # Too few for a fit to judge itself, which takes seconds.


def assert_unrelated(a, b):
    correlation = torch.corrcoef(torch.stack([a, b]).double())[0, 1]
    assert abs(correlation) < 4.5 / len(a) ** 0.5


@BY_EITHER_METHOD
@pytest.mark.parametrize("width, form", [(8, regression), (8, marginal), ("auto", regression)])
def test_fits_to_other_targets_draw_other_noise(width, form, rbf_prior, data, options):
    (x, y), model = data, form(GPPriorBNN(rbf_prior, width, name="f"))
    a, again, b = (
        svi(model, x, one, num_steps=2, num_samples=COUNT, **options) for one in (y, y.clone(), -y)
    )
    a, again, b = (one.samples["f.output_weight"][:, 0] for one in (a, again, b))
    assert a.equal(again)
    assert_unrelated(a, b)


@BY_EITHER_METHOD
def test_fits_of_another_model_draw_other_noise(options):
    def draws(centre):
        def model():
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(centre, 1.0)), 1.0), obs=y)

        return svi(model, num_steps=2, num_samples=COUNT, **options).samples["z"]

    y = torch.ones(())
    assert_unrelated(draws(0.0), draws(0.5))


def shifted(x, shift, y=None):
    mean = pyro.deterministic("mean", pyro.sample("slope", dist.Normal(0.0, 1.0)) * x + shift)
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(mean, NOISE), obs=y)


@pytest.fixture(scope="module")
def fits():
    x = torch.ones(3)
    return [svi(shifted, x, 0.0, y, num_steps=1, num_samples=COUNT) for y in (x, -x)]


def test_predictions_draw_other_noise_for_other_arguments_or_fits(fits):
    def noise(posterior, *args):
        draws = posterior.predict(*args)
        return (draws["y"] - draws["mean"])[:, 0]

    first = noise(fits[0], x := torch.ones(2), 0.0)
    assert first.equal(noise(fits[0], x.clone(), 0.0))
    for other in noise(fits[0], 2 * x, 0.0), noise(fits[0], x, 1.0), noise(fits[1], x, 0.0):
        assert_unrelated(first, other)


def test_the_seed_chooses_the_draws_whatever_the_inputs(fits):
    def chosen(x, count, seed):
        options = {"num_samples": count, "seed": seed, "return_sites": ["slope"]}
        slopes = fits[0].predict(x, 0.0, **options)["slope"]
        return (slopes[:, None] == fits[0].samples["slope"]).long().argmax(1)

    x, seeds = torch.ones(2), 60
    places = torch.cat([chosen(x, 1, seed) for seed in range(seeds)]) / COUNT
    assert len(places.unique()) > seeds / 2
    assert abs(places.mean() - 0.5) < 4.5 / (12 * seeds) ** 0.5
    assert chosen(x, 7, 1).equal(chosen(torch.zeros(5), 7, 1))
    assert len(chosen(x, COUNT - 1, 1).unique()) == COUNT - 1
