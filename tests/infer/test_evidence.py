"""The log evidence and the degrees of freedom, against closed forms and quadrature."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.contrib.autoname import scope

from pyro_gpprior import GPPriorBNN, Posterior
from pyro_gpprior.infer import budget
from tests.helpers import NOISE, assert_matches, gram, matern, nuts, points, rbf, regression, svi
from tests.infer.auto_helpers import auto, noisy
from tests.infer.test_effects import (
    ESS,
    GROUP,
    SCALE,
    ZERO,
    X,
    axis,
    moments,
    normal,
    observe,
    same,
)

# In nats. An importance sample that is worth 150 draws errs by 0.08 at most.
CLOSE = 0.2


def log_marginal(covariances, y):
    total = covariances + NOISE**2 * torch.eye(len(y))
    return dist.MultivariateNormal(0 * y, total).log_prob(y)


def integrated(values, logs):
    """Over an even grid of the logs of a scale with the prior ``SCALE``."""
    return float((values + SCALE.base_dist.log_prob(logs)).logsumexp(0) + (logs[1] - logs[0]).log())


@pytest.fixture
def plain(rbf_prior):
    return regression(GPPriorBNN(rbf_prior, name="f")), X, noisy((2 * X).sin())


def test_a_plain_gp_has_its_closed_form_and_keeps_it_in_a_file(plain, tmp_path):
    svi(*plain).save(tmp_path / "fit")
    loaded = Posterior.load(tmp_path / "fit", plain[0])
    wanted = float(log_marginal(gram(rbf(), X), plain[2]))
    assert loaded.log_evidence() == pytest.approx(wanted, abs=0.05)


@pytest.mark.parametrize("nu", [1.5, 2.5])
def test_a_matern_gp_with_nothing_else_to_infer_has_its_closed_form(nu):
    x = points(300)
    posterior = svi(regression(auto(matern(nu))), x, y := noisy((2 * x[:, 0]).sin()))
    wanted = float(log_marginal(gram(matern(nu), x), y))
    assert posterior.log_evidence() == pytest.approx(wanted, abs=0.05)


@pytest.mark.parametrize("spare", ["", "IMPORTANCE LONG_IMPORTANCE", "SMALLEST_DESIGN"])
def test_a_scale_is_integrated_out_on_any_budget(rbf_prior, monkeypatch, spare):
    for name in spare.split():
        monkeypatch.setattr(budget, name, 0)
    f, rows = GPPriorBNN(rbf_prior, name="f"), torch.arange(160)
    x, group = (1.3 * rows.double()).sin(), rows // 2

    def model(x, y):
        effects = normal("z", 80, scale=pyro.sample("sd", SCALE))
        observe(dist.Normal(f(x) + effects[group], NOISE), y)

    y, logs = noisy(x + torch.randn(80)[group]), axis(-1, 1, 41)
    values = log_marginal(gram(rbf(), x) + (2 * logs).exp()[:, None, None] * same(group), y)
    assert svi(model, x, y).log_evidence() == pytest.approx(integrated(values, logs), abs=CLOSE)


def test_rows_of_five_outputs_with_correlated_noise_are_exact(rbf_prior):
    f, x, logs = GPPriorBNN(rbf_prior, name="f", output_dim=5), X[:10], axis(-2, 0.5, 60)
    shape = 0.3 * torch.eye(5).double() + 0.7

    def model(x, y):
        observe(dist.MultivariateNormal(f(x), pyro.sample("sd", SCALE) ** 2 * shape), y)

    y = x[:, None] + 0.4 * dist.MultivariateNormal(0 * shape[0], shape).sample((10,))
    noises = (2 * logs).exp()[:, None, None] * torch.eye(10).kron(shape)
    total = gram(rbf(), x).contiguous().kron(torch.eye(5)) + noises
    values = dist.MultivariateNormal(0 * y.flatten(), total).log_prob(y.flatten())
    weights = (values + SCALE.base_dist.log_prob(logs)).softmax(0)
    posterior = svi(model, x, y, num_samples=400)
    assert_matches(posterior.samples["sd"].log(), *moments(weights, logs), ESS)
    assert posterior.log_evidence() == pytest.approx(integrated(values, logs), abs=CLOSE)


def test_so_is_a_lengthscale(rbf_prior):
    model = regression(GPPriorBNN(rbf_prior, name="f", lengthscale=SCALE))
    y, logs = noisy((3 * X).sin()), axis(-2.5, 2, 60)
    values = log_marginal(torch.stack([gram(rbf(float(v.exp())), X) for v in logs]), y)
    assert svi(model, X, y).log_evidence() == pytest.approx(integrated(values, logs), abs=CLOSE)


@pytest.mark.parametrize("is_known", [False, True])
@pytest.mark.parametrize(
    "likelihood", [lambda z: dist.Poisson(z.exp()), lambda z: dist.Bernoulli(logits=z)]
)
def test_so_it_is_for_groups_of_counts_and_of_binary_pairs(likelihood, is_known):
    group = torch.arange(120) // 2

    def model(y):
        sd = ZERO.exp().exp() if is_known else pyro.sample("sd", SCALE)
        observe(likelihood(normal("z", 60, scale=sd)[group]), y)

    y = likelihood(1.5 * torch.randn(60, dtype=torch.float64)[group]).sample()
    z, logs = axis(-20, 20, 2001), axis(1, 1, 1) if is_known else axis(-2, 2.5, 46)
    pairs = likelihood(z[:, None]).log_prob(y).unflatten(1, (60, 2)).sum(2)
    masses = dist.Normal(ZERO, logs.exp()[:, None]).log_prob(z).log_softmax(1)
    values = (masses[..., None] + pairs).logsumexp(1).sum(1)
    wanted = float(values) if is_known else integrated(values, logs)
    assert svi(model, y).log_evidence() == pytest.approx(wanted, abs=CLOSE)


@pytest.mark.parametrize("prefix", [None, "site"])
@pytest.mark.parametrize("is_known", [False, True])
def test_a_layer_has_its_share_of_the_smoother_s_trace(rbf_prior, prefix, is_known):
    f = GPPriorBNN(rbf_prior, name="f")

    def model(x, y):
        if not is_known:
            pyro.sample("idle", SCALE)
        observe(dist.Normal(f(x) + normal("z", 6)[GROUP], NOISE), y)

    own = gram(rbf(), X)
    wanted = torch.linalg.solve(own + same(GROUP) + NOISE**2 * torch.eye(48), own).trace()
    table = svi(scope(model, prefix) if prefix else model, X, noisy(X)).summary()
    assert table["edf"].dropna().to_dict() == {
        "f.value (48 values)": pytest.approx(float(wanted), 0.01)
    }


def test_fits_that_give_no_sound_estimate_refuse(plain):
    def flat(y):
        level = pyro.sample("level", dist.Normal(ZERO, 1.0).mask(False))
        observe(dist.Normal(level, NOISE), y)

    def mirrored(x, y):
        observe(dist.Normal(pyro.sample("a", dist.Normal(ZERO, 1.0)) * normal("z", 6)[GROUP], 1), y)

    model, x, y = plain
    fits = [
        svi(*plain, beta=2.0),
        svi(model, x[:24], y[:24]).update(x[24:], y[24:]),
        nuts(*plain, num_samples=4, warmup_steps=4, num_chains=1, jit_compile=False),
        svi(flat, y),
        svi(mirrored, x, y),
    ]
    for posterior in fits:
        with pytest.raises(ValueError, match="has no log evidence"):
            posterior.log_evidence()
