from functools import partial

import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch import kernels
from gpytorch.kernels import AdditiveKernel
from pyro import poutine
from pyro.infer import Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoDelta, init_to_sample

from pyro_gpprior import GPPriorBNN, datasets, demo
from tests.helpers import (
    NOISE,
    assert_matches,
    cached_transfer,
    gp_posterior,
    gram,
    marginal,
    matern,
    nuts,
    points,
    rbf,
    rms,
    slow,
    svi,
    transfer,
    with_values,
)

NEW = torch.linspace(-4, 4, 9, dtype=torch.float64)


def test_evidence_is_the_exact_gps(rbf_prior, data):
    x, y = data
    exact = dist.MultivariateNormal(x, gram(rbf(), x) + NOISE**2 * torch.eye(len(x))).log_prob(y)
    f = GPPriorBNN(rbf_prior, 256, freeze_hidden=True)
    assert f.marginal(x, NOISE, loc=x).log_prob(y).item() == pytest.approx(exact.item(), rel=1e-3)


def test_width_smooths_the_evidence_over_the_lengthscale(matern_prior):
    """NUTS diverges on a narrow layer's ripples, and the warning's remedy is width."""
    x = torch.linspace(-3, 3, 50, dtype=torch.float64)
    y = torch.sin(2 * x) + 0.1 * torch.randn_like(x)
    lengthscales = torch.logspace(-0.4, 0.2, 40).tolist()

    def exact(lengthscale):
        covariance = gram(matern(lengthscale=lengthscale), x) + 0.1**2 * torch.eye(len(x))
        return dist.MultivariateNormal(0 * x, covariance).log_prob(y)

    def ripple(width):
        layer = partial(GPPriorBNN, matern_prior, width, freeze_hidden=True)
        gaps = [layer(lengthscale=s).marginal(x, 0.1).log_prob(y) - exact(s) for s in lengthscales]
        return torch.stack(gaps).diff().abs().max().item()

    assert ripple(512) < 0.1 < ripple(64)


@pytest.mark.parametrize("run", [slow(nuts), partial(svi, num_steps=1)], ids=["nuts", "svi"])
def test_runners_draw_the_output_weights_and_bias_exactly(run, data):
    x, y = data
    prior = cached_transfer(with_values(kernels.RQKernel(), alpha=0.2), (-3, 3))
    f = GPPriorBNN(prior, 24, name="f", freeze_hidden=True)
    posterior = run(marginal(f), x, y)
    assert set(posterior.samples) == {"f.output_weight", "f.output_bias"}
    mean, sd = gp_posterior(f.covariance(torch.cat([x, NEW])), y)
    draws = posterior.predict(NEW)
    assert_matches(draws["f.value"], mean, sd, ess=1000)
    assert_matches(draws["y"], mean, (sd**2 + NOISE**2).sqrt(), ess=1000)
    first = {name: value[:50] for name, value in posterior.samples.items()}
    for parallel in (False, True):
        stock = Predictive(marginal(f), first, parallel=parallel)(NEW)
        assert torch.allclose(stock["f.value"], draws["f.value"][:50])


@pytest.mark.parametrize("particles", [3, 30])
def test_vectorised_particles(rbf_prior, data, particles):
    model = marginal(GPPriorBNN(rbf_prior, 8, lengthscale=dist.LogNormal(0.0, 1.0)), noise=None)
    guide = AutoDelta(model, init_loc_fn=init_to_sample)
    wanted = Trace_ELBO().loss(model, guide, *data)
    got = Trace_ELBO(num_particles=particles, vectorize_particles=True).loss(model, guide, *data)
    assert got == pytest.approx(wanted, rel=1e-5)


def test_one_function_a_group(rbf_prior, data):
    (x, y), f = data, GPPriorBNN(rbf_prior, 16, name="f", freeze_hidden=True)

    def model(x, y=None):
        with pyro.plate("groups", 2, dim=-2):
            pyro.sample("y", f.marginal(x, NOISE), obs=y)

    both = torch.stack([y, -y])
    posterior = nuts(model, x, both.unsqueeze(-2), num_samples=200)
    mean, sd = gp_posterior(f.covariance(torch.cat([x, NEW])), y)
    assert_matches(posterior.predict(NEW)["f.value"], torch.stack([mean, -mean]), sd, ess=400)
    assert posterior.log_predictive(x, both.unsqueeze(-2)).shape == (2, 30)
    with pytest.raises(ValueError, match=r"Pass y\[\.\.\., None, :\]"):
        poutine.trace(model).get_trace(x, both).log_prob_sum()


def test_a_batch_size_does_not_split_a_marginal_of_few_rows(rbf_prior, data):
    (x, y), f = data, GPPriorBNN(rbf_prior, 8, name="f", freeze_hidden=True)
    draws = svi(marginal(f), x, y, batch_size=10, num_samples=200).predict(NEW)["f.value"]
    assert_matches(draws, *gp_posterior(f.covariance(torch.cat([x, NEW])), y), ess=200)


def test_misuse_is_refused(rbf_prior, data):
    (x, y), f = data, GPPriorBNN(rbf_prior, 8)
    with pytest.raises(ValueError, match="inside the plate"), pyro.plate("data", len(x)):
        f.marginal(x, NOISE)
    with pytest.raises(ValueError, match="Drop the rows"), poutine.mask(mask=x > 0):
        f.marginal(x, NOISE)
    with pytest.raises(ValueError, match="batch_size"):
        svi(marginal(f), x, y, batch_size=10, guide=pyro.infer.autoguide.AutoNormal(marginal(f)))
    with pytest.raises(ValueError, match="no mask, scale"):
        nuts(poutine.scale(marginal(f), 0.5), x, y)
    with pytest.raises(ValueError, match="noise_scale has shape"):
        f.marginal(x, torch.ones(30, 1))
    with pytest.raises(ValueError, match="ignore the data"):
        Predictive(marginal(f, noise=None), {"noise": torch.ones(2)})(x)
    of_prior = pyro.condition(marginal(f, noise=None), {"noise": torch.tensor(1.0)})
    assert Predictive(of_prior, num_samples=2)(x)["y"].isfinite().all()


def test_the_posterior_approaches_the_gps_as_the_width_grows(data):
    (x, y), kernel = data, kernels.MaternKernel(1.5).double()
    prior, both = transfer(kernel, (-4, 4)), torch.cat([x, points(50)[:, 0]])
    exact, _ = gp_posterior(gram(kernel, both), y)
    layers = [GPPriorBNN(prior, width, freeze_hidden=True) for width in (32, 128, 512)]
    errors = [rms(gp_posterior(f.covariance(both), y)[0] - exact) for f in layers]
    assert errors[2] < errors[1] / 2 < errors[0] / 4  # At least the Monte Carlo rate.


def test_mauna_loa_matches_the_exact_gp():
    year, co2 = datasets.mauna_loa()
    kernel, noise, y = (
        AdditiveKernel(*demo.mauna_loa_terms().values()),
        demo.NOISE_SCALE,
        co2[year < 1997] - 337,
    )
    prior = transfer(kernel, year)
    f = GPPriorBNN(prior, prior.split_width(1024, year[: len(y)], noise), freeze_hidden=True)
    (mean, sd), (got, got_sd) = (
        gp_posterior(c, y, noise) for c in (gram(kernel, year), f.covariance(year))
    )
    assert ((got - mean) / sd).abs().max() < 0.2 and (got_sd / sd - 1).abs().max() < 0.1
