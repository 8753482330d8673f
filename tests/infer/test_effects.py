"""The default fit of the user's own Gaussian latents, against closed forms and quadrature."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal

from pyro_gpprior import GPPriorBNN
from pyro_gpprior.infer import budget
from tests.helpers import (
    NOISE,
    assert_matches,
    gp_posterior,
    gram,
    nuts,
    points,
    rbf,
    regression,
    rms,
)
from tests.infer.auto_helpers import DRAWS, GRID, auto, noisy, svi, values

# What the importance sample of the hyperparameters is worth, at least.
ESS = 150
ROWS = torch.arange(48)
X, GROUP = (1.3 * ROWS.double()).sin(), ROWS % 6
ZERO = torch.zeros((), dtype=torch.float64)
SCALE = dist.LogNormal(ZERO, 1.0)


def nested(model, *args, **options):
    posterior = svi(model, *args, **options)
    assert posterior.method.startswith("SVI with") and "Auto" not in posterior.method
    return posterior


def normal(name, *shape, loc=ZERO, scale=1.0):
    return pyro.sample(name, dist.Normal(loc, scale).expand(shape).to_event())


def observe(fn, y):
    with pyro.plate("data", len(y)):
        pyro.sample("y", fn, obs=y)


def axis(low, high, count):
    return torch.linspace(low, high, count, dtype=torch.float64)


def moments(weights, means, variances=0.0):
    """The mean and sd of a mixture over a grid."""
    mean = weights @ means
    return mean, (weights @ (variances + (means - mean) ** 2)).sqrt()


def exact(log_prior, covariances, noise, y):
    """For a grid of the predictors' covariances: its weights, and the predictors' moments."""
    total = covariances + (noise**2 * torch.ones_like(y)).diag()
    weights = (log_prior + dist.MultivariateNormal(0 * y, total).log_prob(y)).softmax(0)
    gain = torch.linalg.solve(total, covariances).mT
    variances = (covariances - gain @ covariances).diagonal(dim1=1, dim2=2)
    return weights, moments(weights, gain @ y, variances)


def same(index):
    return (index[:, None] == index).double()


def centred(sd):
    with pyro.plate("groups", 6):
        return pyro.sample("z", dist.Normal(ZERO, sd))[GROUP]


def within(sd):
    outer = normal("outer", 3)
    return normal("z", 6, loc=outer[torch.arange(6) % 3], scale=sd)[GROUP]


ROOT = torch.tensor([[1.0, 0.0], [0.6, 0.8]]).double()
SLOPES = torch.stack([1 + 0 * X, X], 1)
CHAIN = 2.1 * torch.eye(6).double() - torch.ones(5).diag(1) - torch.ones(5).diag(-1)


def correlated(sd):
    with pyro.plate("groups", 6):
        z = pyro.sample("z", dist.MultivariateNormal(ZERO.expand(2), scale_tril=sd * ROOT))
    return z[GROUP, 0] + z[GROUP, 1] * X


def by_precision(sd):
    fn = dist.MultivariateNormal(ZERO.expand(6), precision_matrix=CHAIN / sd**2)
    return pyro.sample("z", fn)[GROUP]


# The predictors given an sd, and their covariance: what that sd scales, and the rest.
EFFECTS = {
    "centred": (centred, same(GROUP), 0),
    "non-centred": (lambda sd: sd * normal("z", 6)[GROUP], same(GROUP), 0),
    "nested": (within, same(GROUP), same(GROUP % 3)),
    "crossed": (
        lambda sd: centred(sd) + normal("other", 8)[ROWS // 6],
        same(GROUP),
        same(ROWS // 6),
    ),
    "correlated": (correlated, same(GROUP) * (SLOPES @ ROOT @ ROOT.T @ SLOPES.T), 0),
    "one a row": (
        lambda sd: normal("z", 48, scale=sd) + normal("slope") * X,
        same(ROWS),
        X.outer(X),
    ),
    "a precision matrix": (by_precision, CHAIN.inverse()[GROUP][:, GROUP], 0),
}


@pytest.mark.parametrize("case", EFFECTS)
def test_effects_and_their_scale_match_quadrature(case):
    (effects, scaled, rest), logs = EFFECTS[case], axis(-3, 3, 120)

    def model(y):
        mean = pyro.deterministic("mean", effects(pyro.sample("sd", SCALE)))
        observe(dist.Normal(mean, 0.5), y)

    y = dist.MultivariateNormal(0 * X, scaled + rest + 0.25 * same(ROWS)).sample()
    covariances = (2 * logs).exp()[:, None, None] * scaled + rest
    weights, predictors = exact(-(logs**2) / 2, covariances, 0.5, y)
    posterior = nested(model, y)
    assert_matches(posterior.samples["sd"].log(), *moments(weights, logs), ESS)
    draws = posterior.predict(y, return_sites=["mean"], disable_progbar=True)["mean"]
    assert_matches(draws.view(DRAWS, -1), *predictors, DRAWS)


def test_eight_schools():
    y = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12]).double()
    noise = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18]).double()

    def model(y):
        level, spread = normal("level", scale=5.0), pyro.sample("sd", dist.HalfCauchy(5 + ZERO))
        observe(dist.Normal(normal("z", 8, loc=level, scale=spread), noise), y)

    sds = axis(0.01, 80, 4000)
    covariances = 25 + sds[:, None, None] ** 2 * torch.eye(8)
    weights, schools = exact(dist.HalfCauchy(5.0).log_prob(sds), covariances, noise, y)
    samples = nested(model, y).samples
    assert_matches(samples["sd"].sqrt(), *moments(weights, sds.sqrt()), ESS)
    assert_matches(samples["z"], *schools, ESS)


@pytest.mark.parametrize("search", ["on all the rows", "on a sample"])
def test_effects_on_many_rows(search, monkeypatch):
    if search == "on a sample":
        monkeypatch.setattr(budget, "SEARCH_ON_MORE_ROWS", 0)
    monkeypatch.setattr(budget, "EXACT_ROWS", 500)
    monkeypatch.setattr(budget, "SAMPLED_ROWS", 400)
    group, logs = torch.arange(3000) % 30, axis(-2, 2, 200)
    y = noisy(0.5 * torch.randn(30).double()[group], 1.0)

    def model(group, y):
        observe(dist.Normal(normal("z", 30, scale=pyro.sample("sd", SCALE))[group], 1.0), y)

    covariances = (2 * logs).exp()[:, None, None] * torch.eye(30)
    weights, effects = exact(-(logs**2) / 2, covariances, 0.1, y.view(100, 30).mean(0))
    posterior, (mean, sd) = nested(model, group, y), moments(weights, logs)
    assert_matches(posterior.samples["z"], *effects, DRAWS)
    draws = posterior.samples["sd"].log()
    if search == "on all the rows":
        assert_matches(draws, mean, sd, ESS)
    else:
        assert abs(draws.mean() - mean) < 3 * draws.std() and sd < draws.std()
        with pytest.warns(UserWarning, match="fitted on 400 of the rows"):
            posterior.summary()


def test_binary_pairs_keep_their_wide_scale():
    group, logs = torch.arange(1000) // 2, axis(0, 2.5, 200)
    y = dist.Bernoulli(logits=3 * torch.randn(500).double()[group]).sample()

    def model(y):
        observe(dist.Bernoulli(logits=pyro.sample("sd", SCALE) * normal("z", 500)[group]), y)

    white = axis(-7, 7, 1000)
    chances, masses = (logs.exp()[:, None] * white).sigmoid(), (-(white**2) / 2).softmax(0)
    pairs = torch.stack([chances**k * (1 - chances) ** (2 - k) @ masses for k in range(3)], 1)
    counts = y.view(500, 2).sum(1).long().bincount().double()
    weights = (pairs.log() @ counts - logs**2 / 2).softmax(0)
    assert_matches(nested(model, y).samples["sd"].log(), *moments(weights, logs), ESS)


def pareto(y, log_scale, shape):
    """The log density of a generalised Pareto, whose support ends if its shape is negative."""
    inside = 1 + shape * y / log_scale.exp()
    value = -log_scale - (1 / shape + 1) * inside.clamp_min(1e-30).log()
    return value.where(inside > 0, -torch.inf)


def test_the_shape_of_a_bounded_tail():
    side = torch.arange(200) % 2
    y = (0.5 * side).exp() * (1 - torch.rand(200).double() ** 0.3) / 0.3

    def model(y):
        shape, z = pyro.sample("shape", dist.Uniform(ZERO - 0.8, 0.5)), normal("z", 2)
        with pyro.plate("data", len(y)):
            pyro.factor("y", pareto(y, z[side], shape))

    shapes, logs = axis(-0.795, 0.495, 130), axis(-0.7, 1.3, 200)
    terms = pareto(y, logs[:, None], shapes[:, None, None]).view(130, 200, 100, 2).sum(2)
    weights = (terms - logs[:, None] ** 2 / 2).logsumexp(1).sum(1).softmax(0)
    assert_matches(nested(model, y).samples["shape"], *moments(weights, shapes), ESS)


def linear_posterior(x, matrix, y, extra=0.0):
    """Of the function on the grid, where ``y`` is ``matrix @ f(x)`` and ``extra`` covariance."""
    reads = torch.block_diag(matrix, torch.eye(len(GRID)).double())
    joint = reads @ gram(rbf(), torch.cat([x, GRID])) @ reads.T
    joint[: len(y), : len(y)] += extra
    return gp_posterior(joint, y)


def test_rows_that_average_a_layer_over_bins(rbf_prior):
    x, f = axis(-3, 3, 60), GPPriorBNN(rbf_prior, name="f")
    bins = torch.eye(12).double().repeat_interleave(5, 1) / 5

    def model(x, y):
        observe(dist.Normal(f(x).view(12, 5).mean(1), NOISE), y)

    posterior = nested(model, x, y := noisy(bins @ x.sin()))
    assert_matches(posterior.function("f")(GRID), *linear_posterior(x, bins, y), DRAWS)


def test_a_matrix_of_people_by_times(rbf_prior):
    x, f = axis(-3, 3, 10), GPPriorBNN(rbf_prior, name="f")
    y = noisy(x.sin() + torch.randn(5, 1))

    def model(x, y):
        curve = f(x)
        with pyro.plate("people", 5, dim=-2):
            own = pyro.sample("own", dist.Normal(ZERO, 1.0))
            with pyro.plate("times", len(x), dim=-1):
                pyro.sample("y", dist.Normal(own + curve, NOISE), obs=y)

    times, people = torch.eye(10).double().repeat(5, 1), same(torch.arange(50) // 10)
    wanted = linear_posterior(x, times, y.flatten(), people)
    assert_matches(nested(model, x, y).function("f")(GRID), *wanted, DRAWS)


def test_a_factor_that_has_summed_its_rows(rbf_prior, data):
    (x, y), f = data, GPPriorBNN(rbf_prior, name="f")

    def model(x, y):
        pyro.factor("fit", -(y - f(x)).square().sum() / (2 * NOISE**2))

    wanted = gp_posterior(gram(rbf(), torch.cat([x, GRID])), y)
    assert_matches(nested(model, x, y).function("f")(GRID), *wanted, DRAWS)


def test_functions_on_thousands_of_rows_carry_the_hyperparameters_uncertainty(rbf_prior):
    """The rows repeat a few inputs, so their means give the exact answer."""
    places, logs = axis(-1, 1, 10), axis(-9, 7, 200)
    x, f = places.repeat(300), GPPriorBNN(rbf_prior, name="f", outputscale=dist.LogNormal(0.0, 2.0))
    y = noisy(0.3 * x.sin())
    means, noise = y.view(300, 10).mean(0), NOISE / 300**0.5
    joints = logs.exp()[:, None, None] * gram(rbf(), torch.cat([places, GRID]))
    weights, _ = exact(-(logs**2) / 8, joints[:, :10, :10], noise, means)
    mean, sd = torch.stack([torch.stack(gp_posterior(k, means, noise)) for k in joints]).unbind(1)
    wanted = moments(weights, mean, sd**2)
    # Far from the rows, the mode's own sd would fail.
    assert (wanted[1] / sd[weights.argmax()]).max() > 1.2
    posterior = nested(regression(f), x, y, num_samples=2000)
    assert_matches(posterior.samples["f.outputscale"].log(), *moments(weights, logs), ESS)
    assert_matches(values(posterior, GRID), *wanted, 600)


def test_a_layer_after_a_network_is_exact_given_that_networks_parameters(rbf_prior):
    network = torch.nn.Sequential(torch.nn.Linear(3, 26), torch.nn.Tanh(), torch.nn.Linear(26, 1))
    network, f, x = network.double(), GPPriorBNN(rbf_prior, name="f"), points(250, 3, 1.5)
    truth = (x[:, 0] - x[:, 1]).sin()
    assert sum(one.numel() for one in network.parameters()) > 130

    def model(x, y=None):
        inputs = pyro.deterministic("inputs", pyro.module("network", network)(x))
        regression(f)(inputs, y)

    posterior = nested(model, x[:200], y := noisy(truth[:200]))
    found = posterior.predict(x, return_sites=["inputs", "mean"], disable_progbar=True)
    wanted = gp_posterior(gram(rbf(), found["inputs"][0].view(250, 1)), y)
    assert_matches(found["mean"][:, 200:], *wanted, DRAWS)
    assert rms(wanted[0] - truth[200:]) < NOISE


def test_a_small_network_does_not_interpolate_noise():
    x, y = torch.randn(600, 10).double(), torch.randn(600).double()
    network = torch.nn.Linear(10, 2).double()
    f = auto(rbf(), 2, amplitude=dist.HalfNormal(1.0))

    def model(x, y=None):
        regression(f, None)(pyro.module("network", network)(x), y)

    posterior = svi(model, x[:100], y[:100])
    scores = posterior.log_predictive(x[100:], y[100:], disable_progbar=True)
    # At its mode the network loses whole nats a row. A wrong noise costs about 1 / 100.
    assert scores.mean() > dist.Normal(0.0, 1.0).log_prob(y[100:]).mean() - 0.1
    with pytest.raises(ValueError, match="no trained network"):
        posterior.log_evidence()


@pytest.mark.parametrize("run", [svi, nuts])
def test_a_layer_with_no_width_is_the_exact_gp_under_the_runners(rbf_prior, data, run):
    (x, y), options = data, {"num_samples": DRAWS} | ({"num_chains": 1} if run is nuts else {})
    model = regression(GPPriorBNN(rbf_prior, name="f"))
    posterior = run(model, x, y, **options, **({"warmup_steps": 30} if run is nuts else {}))
    assert "anchors for 'f'" in posterior.method
    assert_matches(
        values(posterior, GRID), *gp_posterior(gram(rbf(), torch.cat([x, GRID])), y), ESS
    )


def test_a_layer_with_no_width_has_256_units_under_a_guide_and_stock_pyro(rbf_prior, data):
    model = regression(GPPriorBNN(rbf_prior, name="f"))
    with pytest.warns(UserWarning, match="Leave out guide="):
        posterior = svi(model, *data, guide=AutoNormal(model), num_steps=1, num_samples=2)
    stock = pyro.poutine.trace(model).get_trace(*data).nodes
    for name in "f.hidden_weight", "f.output_weight":
        assert posterior.samples[name].shape == (2, 256) and stock[name]["value"].shape == (256,)


@pytest.mark.parametrize("form", ["log_normal", "link_then_index"])
def test_a_positive_effect_of_each_group_is_integrated_out(form):
    count = 120  # Too many to be hyperparameters.
    group = torch.arange(3 * count) % count
    y = dist.Poisson(4 * (0.6 * torch.randn(count).double()).exp()[group]).sample()

    def model(group, y):
        scale = pyro.sample("scale", SCALE)
        if form == "log_normal":
            frailty = pyro.sample("z", dist.LogNormal(ZERO, scale).expand([count]).to_event(1))
        else:
            frailty = (scale * normal("z", count)).exp()
        observe(dist.Poisson(4 * frailty[group]), y)

    logs, z = axis(-1.2, 0.2, 100), axis(-4, 4, 400)
    rows = dist.Poisson(4 * z.exp()[:, None]).log_prob(y).view(-1, 3, count).sum(1)
    priors = dist.Normal(0, logs.exp()[:, None, None]).log_prob(z[:, None])
    weights = ((priors + rows).logsumexp(1).sum(1) - logs**2 / 2).softmax(0)
    draws = nested(model, group, y).samples["scale"].log()
    assert_matches(draws, *moments(weights, logs), ESS)
