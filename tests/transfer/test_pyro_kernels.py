"""The kernels of pyro.contrib.gp, against their own matrices."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.contrib import gp
from pyro.contrib.gp import kernels as pk
from pyro.nn import PyroSample

from pyro_gpprior import GPPriorBNN, LearnedPrior, PriorWarning, plots
from pyro_gpprior.distributions import HierarchicalGP
from tests.helpers import assert_matches, error, gp_posterior, marginal, points, svi, transfer
from tests.infer.auto_helpers import noisy, values

X = torch.rand(20, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 4 - 2


def built(kind, columns, /, **given):
    """The kernel as a function of a factor on all its values."""
    fixed = {name: given.pop(name) for name in ("degree", "scale_mixture") if name in given}

    def build(factor=1.0):
        own = {k: factor * torch.tensor(v).double() for k, v in given.items()}
        return kind(len(columns), active_dims=columns, **own, **fixed)

    return build


def matrix(kernel, x=X):
    pyro.clear_param_store()  # Or it would take another kernel's values from there.
    return kernel(x).detach()


ARD = {"variance": 2.0, "lengthscale": [0.8, 1.7]}
LEAVES = {
    "RBF": built(pk.RBF, [2, 0], **ARD),
    "Exponential": built(pk.Exponential, [2], variance=0.5, lengthscale=2.0),
    "Matern32": built(pk.Matern32, [0, 1], **ARD),
    "Matern52": built(pk.Matern52, [1], variance=[2.0], lengthscale=[0.8]),
    "RQ": built(pk.RationalQuadratic, [0, 1], scale_mixture=torch.tensor(2.5), **ARD),
    "Periodic": built(pk.Periodic, [0, 2], period=[1.5, 0.7], **ARD),
    "Cosine": built(pk.Cosine, [1], variance=2.0, lengthscale=0.6),
    "Linear": built(pk.Linear, [0, 1], variance=0.3),
    "Polynomial": built(pk.Polynomial, [1, 2], variance=0.3, bias=1.4, degree=3),
    "Constant": built(pk.Constant, [0], variance=1.7),
    "Coregionalize": built(pk.Coregionalize, [0, 1], components=[[1.0], [-0.5]], diagonal=[0.2, 1]),
}


@pytest.mark.parametrize("name", LEAVES)
def test_a_kernel_and_its_hyperparameters_mean_what_they_do_in_pyro(name, tmp_path):
    transfer(LEAVES[name](), X, relative_noise=0.3, num_steps=25).save(tmp_path / "prior")
    assert not pyro.get_param_store().keys()
    prior, other = LearnedPrior.load(tmp_path / "prior"), LEAVES[name](1.3)
    names = prior.hyperparameters.keys() - {"outputscale"}
    given = {k: getattr(other, k.replace("covar_factor", "components")).detach() for k in names}
    assert error(prior.covariance(X), matrix(LEAVES[name]())) < 0.01
    assert error(GPPriorBNN(prior, **given).covariance(X), matrix(other)) < 0.01


def composite(period=1.5):
    shared = pk.RBF(1, lengthscale=torch.tensor(2.0), active_dims=[1])
    wave = pk.Periodic(1, lengthscale=torch.tensor(1.4), period=torch.tensor(period))
    return pk.Sum(pk.Product(pk.Product(shared, wave), 3), pk.Sum(shared, 0.5)).double()


def test_sums_and_products_share_values_take_numbers_and_fit_as_the_exact_gp():
    x, prior, wanted = X[:, :2], transfer(composite(), (-2, 2)), matrix(composite(2.5))
    y = noisy(torch.linalg.cholesky(wanted + 1e-6 * torch.eye(20)) @ torch.randn(20).double())[:15]
    assert list(prior.hyperparameters) == [
        *("variance_0", "lengthscale_0", "variance_1", "lengthscale_1", "period"),
        *("constant_0", "constant_1", "outputscale"),
    ]
    f = GPPriorBNN(prior, "auto", name="f", period=2.5)
    assert error(f.covariance(x), wanted) < 0.002
    posterior = svi(marginal(f), x[:15], y, num_samples=300)
    assert_matches(values(posterior, x[15:]), *gp_posterior(wanted, y), 300)
    with pytest.raises(ValueError, match=r"Unknown hyperparameter 'period_length'.* period,"):
        GPPriorBNN(prior, period_length=2.5)


def test_a_models_kernel_and_the_store_stay_as_they_were():
    kernel, x = pk.RBF(1).double(), points(10)
    gp.models.GPRegression(x, None, kernel).double().model()
    pyro.param("kernel.lengthscale").unconstrained().data += 0.5
    before = {name: value.clone() for name, value in pyro.get_param_store().items()}
    prior = transfer(kernel, x)
    assert prior.hyperparameters["lengthscale"] == kernel.lengthscale != 1
    torch.testing.assert_close(dict(pyro.get_param_store().items()), before, rtol=0, atol=0)
    own, theirs = (plots.covariance(prior, kernel, x).lines[i].get_ydata() for i in (0, 3))
    assert abs(own - theirs).max() < 0.01


@pytest.mark.parametrize("guide", [None, dist.Delta, dist.Normal])
def test_a_sampled_value_is_read_at_its_median_with_a_warning(guide):
    kernel = pk.Sum(pk.Linear(1), pk.Linear(1))
    kernel.kern1.variance, wanted = PyroSample(dist.LogNormal(1.0, 0.1)), torch.e
    if guide:
        kernel.kern1.autoguide("variance", guide)
        kernel.set_mode("guide")
        wanted = 1.0
        for name, parameter in kernel.kern1.named_parameters():
            parameter.data.fill_(-2.3 if "scale" in name else 0.0)
        kernel(X.float())
    with pytest.warns(PriorWarning, match="samples variance_1,"):
        prior = transfer(kernel, (-1, 1))
    # The median of 501 draws has a relative error of 0.1 * 1.25 / 501**0.5.
    assert prior.hyperparameters["variance_1"].item() == pytest.approx(wanted, rel=0.025)


@pytest.mark.slow
def test_a_family_of_pyro_kernels_can_be_conditioned_on():
    def build(size):
        return pk.Cosine(1, lengthscale=torch.tensor(size)).double()

    prior = transfer(build, (-2, 2), condition_on={"size": (0.5, 2.0)})
    assert error(prior.covariance(X[:, 0], size=0.7), matrix(build(0.7))) < 0.002


@pytest.mark.parametrize(
    ("kernel", "cause"),
    [
        (pk.Sum(pk.RBF(1), pk.WhiteNoise(1)), "WhiteNoise is noise"),
        (pk.Brownian(1), "not stationary"),
        (pk.Exponent(pk.RBF(1)), "Sum and Product"),
        (pk.Warping(pk.RBF(1), torch.sin), r"f\(iwarping_fn\(x\)\)"),
        (pk.VerticalScaling(pk.RBF(1), torch.sin), r"vscaling_fn\(x\) \* f\(x\)"),
        (type("RBF", (pk.RBF,), {"__module__": __name__})(1), "may compute anything"),
        (pk.Cosine(2), "more than one column"),
        (pk.Product(pk.RBF(1), -1), "must be positive"),
        (pk.RBF(2, lengthscale=torch.ones(3)), "one for each of its 2"),
        (pk.Linear(2, variance=torch.ones(2)), "must be one number;"),
        (pk.RBF(1, active_dims=[3]), r"RBF has active_dims=\[3\]"),
        (pk.RBF(1, active_dims=[-1]), r"RBF has active_dims=\[-1\].*counted from 0"),
    ],
)
def test_the_rest_are_refused_with_the_cause(kernel, cause):
    with pytest.raises(ValueError, match=cause):
        transfer(kernel, X)


def test_a_hierarchical_gp_names_the_way_for_a_pyro_kernel():
    with pytest.raises(TypeError, match="distributions to the layer"):
        HierarchicalGP(pk.RBF(1))
