"""Columns of codes, through GPyTorch's IndexKernel."""

import pyro.distributions as dist
import pytest
import torch
from gpytorch import kernels as gk
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.nn import PyroParam

from pyro_gpprior import GPPriorBNN, LearnedPrior
from pyro_gpprior.infer import budget
from pyro_gpprior.infer.learned import learning
from pyro_gpprior.infer.learned.learner import Recipe
from pyro_gpprior.network.learned import LearnedBasis
from pyro_gpprior.network.network import Network
from pyro_gpprior.prior.learned import architecture_of
from tests.helpers import (
    NOISE,
    assert_covariance,
    assert_matches,
    cached_transfer,
    error,
    gp_draw,
    gp_posterior,
    gram,
    marginal,
    matern,
    nuts,
    points,
    rbf,
    regression,
    rms,
    scaled,
    svi,
    transfer,
)
from tests.infer.auto_helpers import noisy, values

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")

FACTOR = torch.tensor([[0.9, 0.2], [0.7, -0.4], [-0.8, 0.1], [0.3, 0.6]]).double()
VAR = torch.tensor([0.2, 0.5, 0.3, 0.8]).double()


def index(factor=FACTOR, var=VAR, column=1):
    kernel = gk.IndexKernel(*factor.shape, active_dims=[column]).double()
    return kernel.initialize(covar_factor=factor, var=var)


def table(rows, count=4, inputs=1):
    return torch.cat([points(rows, inputs), torch.randint(count, (rows, 1))], 1)


def mixed(**given):
    return rbf(2.0, active_dims=[0]) + index(**given) * rbf(1.5, active_dims=[0])


KERNELS = {
    "alone": index,
    "sum": lambda: scaled(index(), 2.0) + rbf(active_dims=[0]),
    "product": mixed,
    "slopes": lambda: index() * gk.LinearKernel(active_dims=[0]).double(),
}
NEW = torch.cartesian_prod(torch.tensor([-2.0, 0.5, 3.5]), torch.arange(4.0)).double()


def prior_of(kernel):
    return cached_transfer(kernel, (-3, 3))


def problem_of(kernel, rows=40):
    """Rows that lack the last category, and the exact posterior at ``NEW``."""
    y = noisy(gp_draw(kernel, x := table(rows, 3)))
    return x, y, gp_posterior(gram(kernel, torch.cat([x, NEW])), y)


@pytest.mark.parametrize("name", KERNELS)
def test_the_prior_its_file_and_its_layers_have_gpytorchs_matrix(name, tmp_path):
    prior_of(kernel := KERNELS[name]()).save(tmp_path / "prior")
    prior, wanted = LearnedPrior.load(tmp_path / "prior"), gram(kernel, NEW)
    assert error(prior.covariance(NEW), wanted) < 0.002 and prior.report.relative_error < 0.002
    assert_covariance(prior.function_dist(NEW, 16).sample((4000,)), wanted)
    frozen = GPPriorBNN(prior, 7 if name == "alone" else 1024, freeze_hidden=True)
    assert error(frozen.covariance(NEW), wanted) < (1e-12 if name == "alone" else 0.03)


@settings(max_examples=6)
@given(st.integers(1, 40), st.integers(0, 2), st.integers(0, 2))
def test_any_size_takes_other_values_of_its_hyperparameters(count, rank, column):
    shape, x = (count, min(rank, count)), points(9, 3)
    x[:, column] = torch.randint(count, (9,))
    prior = transfer(index(torch.ones(shape).double(), torch.ones(count).double(), column), x)
    factor, var = torch.randn(shape).double(), torch.rand(count).double() + 0.1
    given = {"var": var} | ({"covar_factor": factor} if rank else {})
    assert error(prior.covariance(x, **given), gram(index(factor, var, column), x)) < 1e-12


@pytest.mark.parametrize(
    ("name", "width"), [*((name, "auto") for name in KERNELS), ("alone", 8), ("product", 300)]
)
def test_a_fit_is_the_exact_gps_with_a_category_that_it_never_saw(name, width):
    x, y, exact = problem_of(kernel := KERNELS[name]())
    f = GPPriorBNN(prior_of(kernel), width, name="f", freeze_hidden=True)
    posterior = svi(marginal(f), x, y, num_samples=300, num_steps=1)
    assert_matches(values(posterior, NEW), *exact, 300)


@pytest.mark.slow
def test_xla_compiles_a_layer_whose_categories_are_inferred(xla):
    x, y, exact = problem_of(index(), 12)
    f = GPPriorBNN(prior_of(index()), "auto", name="f", var=dist.LogNormal(VAR.log(), 0.01))
    posterior = nuts(marginal(f), x, y, num_samples=100, warmup_steps=50, num_chains=1)
    assert "XLA" in posterior.method
    assert_matches(values(posterior, NEW), *exact, 100)


@pytest.mark.parametrize("form", [dist.Normal(0.0, 1.0), PyroParam(torch.ones(3, 1))])
def test_a_fit_finds_which_categories_move_together(form):
    x, signs = table(90, 3), torch.tensor([1.0, 1.0, -1.0]).double()
    y = noisy((2 * x[:, 0]).sin() * signs[x[:, 1].long()])
    kernel = index(torch.ones(3, 1).double(), 0.01 + 0 * signs) * rbf(active_dims=[0])
    f = GPPriorBNN(prior_of(kernel), "auto", name="f", covar_factor=form)
    posterior = svi(marginal(f), x, y, num_samples=50)
    found = (posterior.samples | posterior.params)["f.covar_factor"].reshape(-1, 3)
    assert ((found * found[:, :1]).sign() == signs).all()


@pytest.mark.parametrize("code", [0.5, -1.0, 4.0])
def test_a_wrong_code_is_named(code):
    x, prior = torch.tensor([[0.0, 1.0], [0.3, code]]), prior_of(mixed())
    for use in (
        lambda: transfer(mixed(), x),
        lambda: prior.covariance(x),
        lambda: GPPriorBNN(prior, 8)(x),
        lambda: GPPriorBNN(prior, 8, freeze_hidden=True)(x),
        lambda: svi(regression(GPPriorBNN(prior, "auto")), x, x[:, 0]),
    ):
        with pytest.raises(ValueError, match=f"Got {code:g}. Column 1 .* from 0 to 3"):
            use()


def test_a_posteriors_function_checks_codes_under_vmap_and_has_a_slope():
    x, y, _ = problem_of(kernel := KERNELS["slopes"](), 10)
    posterior = svi(marginal(GPPriorBNN(prior_of(kernel), "auto")), x, y, num_samples=2)
    function = posterior.function("bnn")
    slopes = torch.vmap(torch.func.jacrev(function))(NEW[:, None])[:, :, 0, 0]
    torch.testing.assert_close(slopes[..., 0].T * NEW[:, 0], function(NEW))
    assert not slopes[..., 1].any()
    with pytest.raises(ValueError, match="Got 4"):
        torch.vmap(function)(NEW[:, None] + 1)


def test_what_an_index_kernel_cannot_be_is_refused():
    subclass = type("Mine", (gk.IndexKernel,), {})
    for kernel, cause in (
        (gk.IndexKernel(3), "one column of codes"),
        (subclass(3, active_dims=[0]), "subclass of IndexKernel"),
        (gk.IndexKernel(5000, active_dims=[0]), "num_groups"),
    ):
        with pytest.raises(ValueError, match=cause):
            transfer(kernel, (0, 2), input_dim=2)


@pytest.mark.parametrize("width", [8, "auto"])
def test_numpyro_has_the_same_density_and_errors(width):
    jax = pytest.importorskip("jax")
    from pyro_gpprior.numpyro import GPPriorBNN as JaxLayer

    # The second kernel centres the column of codes.
    kernel = index() if width == 8 else index() * rbf()
    x, y, _ = problem_of(kernel, 12)
    f = JaxLayer(cached_transfer(kernel, x), width, freeze_hidden=True)
    exact = dist.MultivariateNormal(0 * y, gram(kernel, x) + NOISE**2 * torch.eye(12))
    density = jax.jit(lambda x: f.marginal(x, NOISE).log_prob(y.numpy()))
    assert float(density(x.numpy())) == pytest.approx(float(exact.log_prob(y)), abs=0.02)
    with pytest.raises(ValueError, match="from 0 to 3"):
        f.marginal(x.numpy() + 0.5, NOISE)


def test_a_learned_layer_of_a_given_width_has_each_categorys_variance():
    architecture = architecture_of(prior_of(mixed()))
    network = Network(LearnedBasis(architecture, (4, 6)))
    weights = {"hidden_weight": torch.randn(network.shapes["hidden_weight"])}
    features = network.features(NEW, architecture.setting({}), weights)
    assert error(features.square().sum(1), gram(mixed(), NEW).diagonal()) < 1e-3


@pytest.fixture
def _few_rows_are_many(monkeypatch):
    monkeypatch.setattr(budget, "EXACT_ROWS", 300)
    monkeypatch.setattr(budget, "SAMPLED_ROWS", 200)


@pytest.mark.usefixtures("_few_rows_are_many")
def test_on_many_rows_a_category_that_the_search_missed_is_fitted():
    x = table(1500, 3)
    x[:2, 1], kernel = 3, KERNELS["sum"]()
    y = noisy(x[:, 0].sin() + x[:, 1])
    posterior = svi(
        regression(GPPriorBNN(prior_of(kernel), "auto", name="f")), x, y, num_samples=200
    )
    exact = gp_posterior(gram(kernel, torch.cat([x, NEW])), y)
    assert_matches(values(posterior, NEW), *exact, 200)


@pytest.mark.slow
@pytest.mark.usefixtures("_few_rows_are_many")
@pytest.mark.parametrize("basis", ["learned frequencies", "neighbours"])
def test_many_rough_rows_give_each_category_its_own_surface(monkeypatch, basis):
    if basis != "neighbours":
        monkeypatch.setattr(budget, "ROWS_FOR_NEIGHBOURS", 10**9)
    monkeypatch.setattr(budget, "ANCHORS_ON_MANY_ROWS", 20)
    monkeypatch.setattr(learning.Learning, "recipe", lambda *_: Recipe(128, 200, 1.0))
    monkeypatch.setattr(learning, "corrected", lambda *_: None)

    def truth(x):
        return torch.sin(x[:, 0] + 2 * x[:, 2]) * torch.cos(x[:, 1]) + x[:, 2]

    var = torch.ones(4).double()
    tasks = index(0 * FACTOR, var, 2)
    kernel = tasks * matern(1.5, 2.0, active_dims=[0, 1]) + tasks
    x, new = table(3000, 3, 2).float(), table(400, 4, 2).float()
    model = regression(GPPriorBNN(prior_of(kernel), "auto", name="f"), None)
    posterior = svi(model, x, noisy(truth(x)), num_samples=100)
    draws, is_seen = values(posterior, new), new[:, 2] < 3
    assert basis in posterior.method
    assert rms((draws.mean(0) - truth(new))[is_seen]) < NOISE / 2
    assert_matches(draws[:, ~is_seen][:, :10], 0.0, 2**0.5, 100)
