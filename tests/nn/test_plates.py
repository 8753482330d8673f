import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoDelta, AutoNormal, init_to_sample

from pyro_gpprior import AutoRealNVP, GPPriorBNN
from tests.helpers import latent_names, points, regression

ROWS, WIDTH, GROUPS = 5, 4, 2


def layouts(prior, one_input):
    """Models that use the layer in every relation to the plates."""
    positive = dist.LogNormal(0.0, 0.3)
    f = GPPriorBNN(prior, WIDTH, name="f", lengthscale=positive, outputscale=positive)
    wide = GPPriorBNN(prior, WIDTH, name="wide", output_dim=3, freeze_hidden=True)
    top = GPPriorBNN(one_input, WIDTH, name="top")

    def observe(mean, event_dim=0):
        pyro.deterministic("mean", mean, event_dim=event_dim)
        pyro.sample("y", dist.Normal(mean, 1.0).to_event(event_dim), obs=torch.zeros(()))

    def inside(x):
        with pyro.plate("data", ROWS):
            observe(f(x))

    def outside(x):
        mean = f(x)
        with pyro.plate("data", ROWS):
            observe(mean)

    def no_plate(x):
        mean = pyro.deterministic("mean", f(x), event_dim=1)
        pyro.sample("y", dist.Normal(mean, 1.0).to_event(1), obs=torch.zeros(ROWS))

    def grouped(x):
        with pyro.plate("groups", GROUPS, dim=-2), pyro.plate("data", ROWS):
            observe(f(x))

    def shared_by_groups(x):
        mean = f(x)
        with pyro.plate("groups", GROUPS, dim=-2), pyro.plate("data", ROWS):
            observe(mean + torch.zeros(GROUPS, 1))

    def computed(x):
        lengthscale = pyro.sample("l", positive.expand([3]).to_event(1))
        amplitude = pyro.sample("a", positive)
        with pyro.plate("data", ROWS):
            observe(f(x, lengthscale=lengthscale, outputscale=amplitude**2))

    def outputs(x):
        with pyro.plate("data", ROWS):
            observe(wide(x).sum(-1))

    def deep(x):
        with pyro.plate("data", ROWS):
            observe(top(f(x)))

    models = [inside, outside, no_plate, grouped, shared_by_groups, computed, outputs, deep]
    return {model.__name__: model for model in models}


@pytest.fixture(
    params=[
        "inside",
        "outside",
        "no_plate",
        "grouped",
        "shared_by_groups",
        "computed",
        "outputs",
        "deep",
    ]
)
def model(request, ard_prior, rbf_prior):
    return layouts(ard_prior, rbf_prior)[request.param]


@pytest.mark.parametrize("count", [1, GROUPS, 3, WIDTH, ROWS])
def test_parallel_prediction_equals_one_draw_at_a_time(model, count):
    x = points(ROWS, 3).float()
    traces = [poutine.trace(model).get_trace(x) for _ in range(count)]
    stacked = {
        n: torch.stack([t.nodes[n]["value"] for t in traces]) for n in latent_names(traces[0])
    }
    wanted = torch.stack([trace.nodes["mean"]["value"] for trace in traces])
    for parallel in (False, True):
        got = Predictive(model, stacked, return_sites=["mean"], parallel=parallel)(x)["mean"]
        assert torch.allclose(got.reshape(wanted.shape), wanted, atol=1e-5)


@pytest.mark.parametrize("particles", [GROUPS, 3, WIDTH, ROWS])
def test_vectorised_particles_give_the_same_loss(model, particles):
    x, guide = points(ROWS, 3).float(), AutoDelta(model, init_loc_fn=init_to_sample)
    wanted = Trace_ELBO().loss(model, guide, x)
    got = Trace_ELBO(num_particles=particles, vectorize_particles=True).loss(model, guide, x)
    assert got == pytest.approx(wanted, rel=1e-5)


@pytest.mark.parametrize("guide_class", [AutoNormal, AutoRealNVP])
def test_prediction_through_a_guide(model, guide_class):
    x, guide = (
        points(ROWS, 3).float(),
        guide_class(model, init_loc_fn=init_to_sample, init_scale=1e-7),
    )
    wanted = poutine.trace(poutine.condition(model, guide(x))).get_trace(x).nodes["mean"]["value"]
    for parallel in (False, True):
        got = Predictive(model, guide=guide, num_samples=ROWS, parallel=parallel)(x)["mean"]
        assert torch.allclose(got.reshape(ROWS, *wanted.shape), wanted, atol=1e-3)
    loss = Trace_ELBO(num_particles=ROWS, vectorize_particles=True).loss(model, guide, x)
    assert loss == pytest.approx(Trace_ELBO(num_particles=ROWS).loss(model, guide, x), rel=0.05)


def test_all_rows_share_one_function_and_groups_do_not(rbf_prior):
    with pyro.plate("groups", 3, dim=-2), pyro.plate("data", 4):
        values = GPPriorBNN(rbf_prior)(torch.ones(4))
    assert torch.allclose(values, values[:, :1], atol=1e-6) and len(values[:, 0].unique()) == 3


def test_subsampling_masks_and_scales_of_rows_leave_the_prior_alone(rbf_prior):
    f, x, by_row = GPPriorBNN(rbf_prior, 4, name="f"), points(100), torch.rand(10) + 0.5

    def model():
        with (
            pyro.plate("data", 100, subsample_size=10) as rows,
            poutine.mask(mask=by_row > 1),
            poutine.scale(scale=by_row),
            poutine.scale(scale=50.0),
        ):
            f(x[rows])

    trace = poutine.trace(model).get_trace()
    weights = torch.cat([trace.nodes[name]["value"] for name in latent_names(trace)])
    assert torch.allclose(trace.log_prob_sum(), dist.Normal(0.0, 1.0).log_prob(weights).sum())


def test_a_plate_of_groups_on_the_row_dimension_is_refused(rbf_prior):
    with pytest.raises(ValueError, match="dim=-2"), pyro.plate("groups", 3):
        GPPriorBNN(rbf_prior)(points(5))


def test_draws_of_another_width_are_refused(rbf_prior):
    draws = Predictive(regression(GPPriorBNN(rbf_prior, 4)), num_samples=2)(points(3))
    with pytest.raises(ValueError, match="same prior and width"):
        Predictive(regression(GPPriorBNN(rbf_prior, 8)), draws)(points(3))
