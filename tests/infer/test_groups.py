"""A function for each group, beside a shared one, against the exact GP with that covariance."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch import kernels
from pyro.optim import Adam

from pyro_gpprior import GPPriorBNN, Posterior, PosteriorWarning
from pyro_gpprior.infer import budget
from tests.helpers import (
    NOISE,
    assert_covariance,
    assert_matches,
    cached_transfer,
    elliptical_slice,
    gp_posterior,
    gram,
    matern,
    nuts,
    points,
    rbf,
    slow,
    svi,
)
from tests.infer.auto_helpers import QUIET, auto, noisy

COUNT, DRAWS = 6, 400
# Among the rows and beyond them: a large group, a small one, one with no rows, and two new ones.
NEW = torch.tensor([0.3, 4.0, 0.3, -1.0, 0.3, 0.3, 0.3]).double()
NEW_INDEX = torch.tensor([0, 0, 1, 3, 5, 6, 10**9])
OWN = matern(lengthscale=2.0)


def covariance(x, index, own=OWN):
    return gram(rbf(), x) + gram(own, x) * (index[:, None] == index)


def ragged(sizes=(25, 3, 8, 1, 13)):
    index = torch.repeat_interleave(torch.tensor(sizes))[torch.randperm(sum(sizes))]
    x = points(len(index))[:, 0]
    root = torch.linalg.cholesky(covariance(x, index) + 1e-8 * torch.eye(len(x)))
    return x, index, root @ torch.randn_like(x)


def curves(width="auto", count=COUNT, likelihood=None, own=OWN, **options):
    shared, prior = (cached_transfer(kernel, (-6, 6)) for kernel in (rbf(), own))
    frozen = {} if width == "auto" else {"freeze_hidden": True}
    f = GPPriorBNN(shared, width, name="f", **frozen)
    g = GPPriorBNN(prior, width, name="g", num_groups=count, **frozen, **options)

    def model(x, index, y=None):
        fn = likelihood() if likelihood else lambda mean: dist.Normal(mean, NOISE)
        with pyro.plate("data", len(x)):
            mean = pyro.deterministic("mean", f(x) + g(x, group=index), event_dim=0)
            pyro.sample("y", fn(mean), obs=y)

    return model


def means(posterior, x=NEW, index=NEW_INDEX, **options):
    return posterior.predict(x, index, return_sites=["mean"], **options, **QUIET)["mean"].double()


def exact(x, index, y, own=OWN):
    return gp_posterior(covariance(torch.cat([x, NEW]), torch.cat([index, NEW_INDEX]), own), y)


def almost_known_noise():
    noise = pyro.sample("noise", dist.Uniform(0.199, 0.201))
    return lambda mean: dist.Normal(mean, noise)


@pytest.mark.parametrize("how", ["auto", "width", "optimiser", "batches", "nuts", "collapsed"])
def test_each_method_gives_the_exact_posterior(how):
    x, index, truth = ragged()
    y, own = noisy(truth), rbf(2.0) if how == "width" else OWN
    if how in ("nuts", "collapsed"):
        model = curves(likelihood=almost_known_noise if how == "collapsed" else None)
        posterior = nuts(model, x, index, y, num_chains=1, warmup_steps=40, num_samples=200)
    else:
        options = {"optim": Adam({}), "num_steps": 30} if how in ("optimiser", "batches") else {}
        options |= {"batch_size": 25, "num_steps": 150} if how == "batches" else {}
        model = curves(64 if how == "width" else "auto", own=own)
        posterior = svi(model, x, index, y, num_samples=DRAWS, **options)
    assert_matches(means(posterior), *exact(x, index, y, own), len(means(posterior)) / 2)


@pytest.mark.parametrize("rows", ["cells", "sampled"])
def test_many_groups_find_their_hyperparameters(rows, monkeypatch):
    if rows == "sampled":
        monkeypatch.setattr(budget, "EXACT_ROWS", 400)
        monkeypatch.setattr(budget, "SAMPLED_ROWS", 300)
    x, index, truth = ragged([6, 10] * 40)
    y, scale = noisy(truth), dist.LogNormal(0.0, 1.0)
    posterior = svi(curves(count=80, lengthscale=scale), x, index, y, num_samples=DRAWS)

    def log_density(lengthscale):
        joint = covariance(x, index, matern(lengthscale=lengthscale)) + NOISE**2 * torch.eye(len(x))
        return dist.MultivariateNormal(0 * y, joint).log_prob(y) - lengthscale.log() ** 2 / 2

    grid = torch.logspace(0.15, 0.45, 13).double()
    weights = torch.stack([log_density(one) for one in grid]).softmax(0)
    mean, found = weights @ grid, posterior.samples["g.lengthscale"]
    sd = (weights @ (grid - mean) ** 2).sqrt()
    assert abs(found.mean() - mean) < 0.3 * sd and abs(found.std() / sd - 1) < 0.2
    new = NEW_INDEX.where(NEW_INDEX < COUNT, NEW_INDEX + 80)
    joint = covariance(torch.cat([x, NEW]), torch.cat([index, new]), matern(lengthscale=mean))
    assert_matches(means(posterior, index=new), *gp_posterior(joint, y), DRAWS / 2)


@pytest.mark.parametrize("runner", ["svi", slow("nuts")])
def test_counts_agree_with_a_slice_sampler(runner):
    x, index, truth = ragged((9, 3, 5, 1, 6))
    y = torch.poisson(truth.exp())
    joint = covariance(torch.cat([x, NEW]), torch.cat([index, NEW_INDEX])) + 1e-8 * torch.eye(31)
    wanted = elliptical_slice(
        torch.linalg.cholesky(joint),
        lambda f: dist.Poisson(f[:, :24].exp()).log_prob(y).sum(1),
        200,
        warmup=400,
    )[:, 24:]
    model = curves(likelihood=lambda: lambda mean: dist.Poisson(mean.exp()))
    if runner == "svi":
        posterior = svi(model, x, index, y, num_samples=DRAWS)
    else:
        posterior = nuts(model, x, index, y, num_chains=1, warmup_steps=100, num_samples=DRAWS)
    assert_matches(means(posterior), wanted.mean(0), wanted.std(0), 150)


@pytest.mark.parametrize("form", ["crossed", "same index", "one layer twice", "outputs in a plate"])
@pytest.mark.parametrize("guide", ["own", "laplace"])
def test_other_designs_give_the_exact_posterior(form, guide):
    x, index = points(47)[:, 0], torch.randint(4, (47,))
    other = index if form == "same index" else torch.randint(4, (47,))
    level = kernels.ConstantKernel().initialize(constant=torch.tensor(1.0)).double()
    is_plated = form == "outputs in a plate"
    g = auto(rbf(2.0), name="g", num_groups=4, output_dim=2 if is_plated else None)
    h = auto(level, name="h", num_groups=4)

    def model(x, index, other, y=None):
        with pyro.plate_stack("arms", [2] * is_plated, -2), pyro.plate("data", len(x)):
            function = g.sample_function()
            mean = function(x, group=index)
            if is_plated:
                mean = mean[..., 0] - 0.5 * mean[..., 1]
            else:
                mean = mean - (function if form == "one layer twice" else h)(x, group=other)
            pyro.sample("y", dist.Normal(pyro.deterministic("mean", mean, 0), NOISE), obs=y)

    a, b = (torch.eye(4).double()[one] for one in (index, other))
    joint = gram(rbf(2.0), x) * ((a - b) @ (a - b).T if form == "one layer twice" else a @ a.T)
    joint = 1.25 * joint if is_plated else joint + b @ b.T * (form != "one layer twice")
    y = noisy(torch.linalg.cholesky(joint + 1e-8 * torch.eye(47))[:40] @ torch.randn_like(x))
    y = torch.stack([-y, y]) if is_plated else y
    options = {"optim": Adam({}), "num_steps": 5} if guide == "laplace" else {}
    posterior = svi(model, x[:40], index[:40], other[:40], y, num_samples=DRAWS, **options)
    draws = posterior.predict(x[40:], index[40:], other[40:], **QUIET)["mean"].view(DRAWS, -1, 7)
    mean, sd = gp_posterior(joint, y.view(-1, 40)[-1])
    assert_matches(draws[:, -1][:, sd > 0], mean[sd > 0], sd[sd > 0], DRAWS)


@pytest.fixture(scope="module")
def fitted():
    torch.manual_seed(0)
    x, index, truth = ragged()
    return svi(curves(), x, index, noisy(truth), num_samples=1500)


def test_a_new_group_is_one_function_of_the_prior_for_each_index(fitted):
    x, index = torch.tensor([0.0, 1.0, 0.0, 5.0, 0.0]).double(), torch.tensor([6, 6, 7, 7, 5])
    draws = fitted.predict(x, index, return_sites=["g.value"], **QUIET)["g.value"]
    assert_covariance(draws, gram(OWN, x) * (index[:, None] == index))


def test_a_draw_is_the_same_in_any_batch_order_or_file(fitted, tmp_path):
    whole, order = means(fitted), torch.randperm(len(NEW))
    fitted.save(tmp_path / "fit")
    for found in (
        means(fitted, batch_size=2),
        means(fitted, NEW[order], NEW_INDEX[order])[:, order.argsort()],
        means(Posterior.load(tmp_path / "fit", curves())),
    ):
        torch.testing.assert_close(found, whole, atol=1e-4, rtol=0)
    assert (whole - means(fitted, num_samples=1)).abs().amax(1).min() < 1e-4
    assert not any("seed" in name for name in fitted.summary(**QUIET).index)
    with pytest.raises(ValueError, match="another prior, width"):
        Posterior.load(tmp_path / "fit", curves(count=7))


@pytest.mark.parametrize("how", ["svi", "nuts", "many rows"])
def test_a_fit_refuses_an_index_beyond_its_groups(how, monkeypatch):
    x, index = points(500)[:, 0], torch.arange(500) % COUNT
    index[7] = COUNT
    if how == "many rows":
        monkeypatch.setattr(budget, "EXACT_ROWS", 100)
        monkeypatch.setattr(budget, "SAMPLED_ROWS", 20)
    with pytest.raises(ValueError, match=r"'g' has num_groups=6.*from 0 to 5"):
        (nuts if how == "nuts" else svi)(curves(), x, index, x)


def test_held_out_rows_may_be_of_new_groups():
    x, index, truth = ragged()
    posterior = svi(curves(), x, index, y := noisy(truth), validation=(NEW, NEW_INDEX, 0 * NEW))
    mean, sd = exact(x, index, y)
    wanted = -dist.Normal(mean, (sd**2 + NOISE**2).sqrt()).log_prob(0 * NEW).mean()
    assert abs(next(iter(posterior.validation_losses.values())) - wanted) < 0.5


def test_too_narrow_a_width_for_the_groups_is_noticed():
    x, index = points(300)[:, 0], torch.arange(300) % 3
    g = GPPriorBNN(cached_transfer(rbf(0.3), (-3, 3)), 6, name="g", num_groups=3)

    def model(x, index, y):
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(g(x, group=index), noise), obs=y)

    with pytest.warns(PosteriorWarning, match="The width of 'g' limits"):
        svi(model, x, index, noisy((4 * x + 2 * index).sin(), 0.05), num_samples=50)


@pytest.mark.slow
def test_xla_compiles_the_groups(xla):
    x, index, truth = ragged()
    model = curves(outputscale=dist.Uniform(0.99, 1.01))
    posterior = nuts(model, x, index, y := noisy(truth), num_chains=1, num_samples=300)
    assert "XLA" in posterior.method
    assert_matches(means(posterior), *exact(x, index, y), 150)
