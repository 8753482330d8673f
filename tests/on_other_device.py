"""Every solver and entry point on a GPU, or else on a simulated one.

test_devices.py runs these in a process of their own.
"""

import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch import kernels
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroParam

import pyro_gpprior as gp
from pyro_gpprior.infer import budget
from tests.helpers import cached_transfer, marginal, matern, nuts, points, rbf, regression, svi

if torch.cuda.is_available():
    CPU, DEVICE = torch.device("cpu"), torch.device("cuda", 0)
else:
    from tests.other_device import CPU, DEVICE

pytestmark = [
    pytest.mark.filterwarnings("ignore::pyro_gpprior.GPPriorWarning"),
    pytest.mark.usefixtures("few_sets"),
]
SHORT = {"num_samples": 6, "warmup_steps": 20, "max_tree_depth": 2, "num_chains": 1}
MANY = {"EXACT_ROWS": 150, "SAMPLED_ROWS": 120, "ROWS_FOR_NEIGHBOURS": 10**9}
FACTORED = {
    "EXACT_ROWS": 600,
    "SAMPLED_ROWS": 500,
    "ROWS_FOR_NEIGHBOURS": 200,
    "ANCHORS_ON_MANY_ROWS": 10,
}


@pytest.fixture(autouse=True)
def _cpu_by_default_afterwards():
    yield
    torch.set_default_device(None)


def layer(width="auto", kernel=None, dim=1, **options):
    prior = cached_transfer(kernel or matern(), (-3, 3), input_dim=dim)
    return gp.GPPriorBNN(prior, width, name="f", **options)


def inferred(width="auto"):
    return layer(width, lengthscale=dist.LogNormal(0.0, 1.0))


def in_groups(f):
    return regression(lambda x: f(x, group=torch.arange(len(x)) % 3), None)


def in_many_groups(f):
    return regression(lambda x: f(x, group=(97 * x[:, 0]).long() % 12), None)


def counts(f):
    def model(x, y=None):
        spread = pyro.sample("spread", dist.HalfNormal(1.0))
        with pyro.plate("shops", 3):
            effects = pyro.sample("effects", dist.Normal(0.0, spread))
        with pyro.plate("data", len(x)):
            mean = pyro.deterministic("mean", f(x) + effects[torch.arange(len(x)) % 3], 0)
            pyro.sample("y", dist.Poisson(mean.exp()), obs=y if y is None else y.exp().round())

    return model


def with_many_levels(f):
    def model(x, y=None):
        spread = pyro.sample("spread", dist.HalfNormal(0.1))
        effects = pyro.sample("effects", dist.Normal(0.0, spread).expand([40]).to_event(1))
        regression(lambda x: f(x) + effects[(97 * x[:, 1]).long() % 40], None)(x, y)

    return model


def briefly(guide=None, **options):
    def fit(model, *data):
        own = guide and guide(model)
        return svi(model, *data, guide=own, num_steps=3, num_samples=10, **options)

    return fit


def nested(model, *data):
    return svi(model, *data, num_samples=10)


def sampled(model, *data):
    return nuts(model, *data, **SHORT)


# The model, its runner, the inputs' shape, any lower budgets, and a part of the method's name.
CASES = {
    "anchors": (lambda: regression(inferred(), None), nested, (30, 1), {}, "integrated"),
    "frozen": (lambda: regression(layer(16), None), nested, (30, 1), {}, "integrated"),
    "marginal": (lambda: marginal(inferred(), None), nested, (30, 1), {}, "integrated"),
    "a row an anchor": (
        lambda: regression(layer(kernel=matern(0.5), lengthscale=PyroParam(torch.ones(())))),
        *(nested, (30, 1), {}, ""),
    ),
    "groups": (lambda: in_groups(layer(num_groups=3)), nested, (30, 1), {}, "integrated"),
    "own anchors": (
        lambda: in_many_groups(layer(kernel=matern(0.5), num_groups=12)),
        *(nested, (36, 1), {}, "own anchors"),
    ),
    "too few anchors": (
        lambda: regression(layer(kernel=matern(0.5, 20.0)), 0.3),
        *(nested, (300, 1), {"SOLVE": 300 * 40**2, "SMALLEST_DESIGN": 0}, "40 anchors"),
    ),
    "factored": (
        lambda: regression(layer(kernel=rbf(3.0), dim=8), None),
        *(briefly(), (700, 8), FACTORED, "96 neighbours"),
    ),
    "counts": (lambda: counts(layer()), nested, (30, 1), {}, ""),
    "neighbours": (
        lambda: with_many_levels(layer(kernel=matern(0.5, 0.7), dim=2)),
        *(nested, (400, 2), {"ROWS_FOR_NEIGHBOURS": 200}, "neighbours"),
    ),
    "sweep": (lambda: regression(layer(kernel=rbf()), None), nested, (400, 1), MANY, ""),
    "learned": (
        lambda: regression(layer(kernel=matern(1.5), dim=3), None),
        *(briefly(), (400, 3), MANY | {"ANCHORS_ON_MANY_ROWS": 10}, "learned"),
    ),
    "own guide": (lambda: regression(inferred(8), None), briefly(AutoNormal), (30, 1), {}, "Auto"),
    "flow": (lambda: regression(inferred(8), None), briefly(gp.AutoRealNVP), (30, 1), {}, "NVP"),
    "minibatches": (
        lambda: regression(inferred(8), None),
        *(briefly(batch_size=10, anneal_steps=1), (30, 1), {}, ""),
    ),
    "collapsed": (lambda: regression(inferred(), None), sampled, (30, 1), {}, "graph"),
    "whitened": (lambda: counts(inferred()), sampled, (30, 1), {}, "graph"),
    "hidden": (lambda: regression(layer(4, freeze_hidden=False)), sampled, (30, 1), {}, "graph"),
}


@pytest.mark.parametrize(
    ("case", "default", "device"),
    [
        *((case, None, DEVICE) for case in CASES),
        ("anchors", DEVICE, DEVICE),
        ("anchors", DEVICE, CPU),
        ("flow", DEVICE, DEVICE),
    ],
    ids=str,
)
def test_a_fit_follows_its_inputs(case, default, device, monkeypatch, tmp_path):
    build, fit, shape, budgets, method = CASES[case]
    for name, value in budgets.items():
        monkeypatch.setattr(budget, name, value)
    truth = (x := points(*shape))[:, 0].sin()
    x, y = x.to(device), (truth + 0.2 * torch.randn(len(x))).to(device)
    model = build()
    torch.set_default_device(default)
    posterior = fit(model, x, y)
    assert method in posterior.method
    posterior.save(tmp_path / "fit")
    loaded = gp.Posterior.load(tmp_path / "fit", model, device=device)
    values = [
        one.predict(x[:9], return_sites=["f.value"])["f.value"] for one in (posterior, loaded)
    ]
    assert {one.device for one in (*values, *posterior.samples.values()) if one.numel()} == {device}
    torch.testing.assert_close(*(one.cpu() for one in values), atol=1e-4, rtol=1e-4)
    if fit is nested and case != "counts":
        assert (values[0].mean(0).cpu() - truth[:9]).abs().mean() < 0.3
    posterior.summary()
    posterior.to_arviz()
    assert posterior.log_predictive(x, y, batch_size=len(x) // 2).isfinite().all()
    options = {"group": [0, 1, 15]} if case in ("groups", "own anchors") else {}
    at = x[:3].clone().requires_grad_()
    posterior.function("f")(at, **options).sum().backward()
    assert at.grad.isfinite().all()
    if case == "own anchors":
        posterior.update(x[:4] + 0.1, y[:4]).predict_moments(x)
    if case in ("anchors", "frozen"):
        assert posterior.update(x[:4] + 0.1, y[:4]).predict_moments(x)["y"][0].device == device
        gp.plots.calibration(posterior, x, y)
        gp.plots.effect(posterior, "f", x, 0)


@pytest.mark.parametrize("device", [CPU, DEVICE], ids=str)
def test_the_rest_works_under_another_default(device):
    kernel = kernels.MaternKernel()
    x = torch.linspace(-3, 3, 12).to(device)
    wanted = gp.transfer_prior(kernel, x.cpu()).covariance(x.cpu())
    torch.set_default_device(DEVICE)
    prior = gp.transfer_prior(kernels.MaternKernel(), x)
    assert torch.allclose(prior.covariance(x).cpu(), wanted, atol=1e-4)
    f = gp.GPPriorBNN(prior, 16, freeze_hidden=True, lengthscale=dist.LogNormal(0.0, 1.0))
    draws = prior.function_dist(x, 16).sample((20,))
    others = gp.distributions.HierarchicalGP(kernel, lengthscale=dist.Gamma(2.0, 2.0))(x, 20)
    results = f(x), *f.components(x), f.covariance(x), f.marginal(x, 0.1).sample(), draws, others
    assert {one.device for one in results} == {device}
    gp.metrics.compare(draws, others)
    gp.plots.prior_draws(prior, kernel, x)
    gp.plots.covariance(prior, kernel, x)
    gp.plots.activation(prior)
    gp.plots.losses(prior)
    gp.plots.posterior_bands(x, draws)
    gp.datasets.mauna_loa()
    assert torch.zeros(()).device == DEVICE


def test_an_estimator_works_under_another_default():
    estimators = pytest.importorskip("pyro_gpprior.sklearn")
    table = points(30).numpy()
    torch.set_default_device(DEVICE)
    fitted = estimators.GPPriorRegressor(num_samples=20).fit(table, table[:, 0])
    assert fitted.score(table, table[:, 0]) > 0.9


def test_a_model_without_arguments_takes_the_default():
    model, x = regression(inferred(), None), points(20).to(DEVICE)
    torch.set_default_device(DEVICE)
    assert nested(lambda: model(x, x[:, 0].sin())).samples["noise"].device == DEVICE


@pytest.mark.parametrize("fit", [nested, sampled])
def test_a_device_without_float64_is_refused_before_the_model_runs(fit, monkeypatch):
    def empty(*size, dtype=None, device=None, real=torch.empty):
        if (dtype, device) == (torch.float64, DEVICE):
            raise TypeError("This framework doesn't support float64.")
        return real(*size, dtype=dtype, device=device)

    monkeypatch.setattr(torch, "empty", empty)
    with pytest.raises(TypeError, match=f"{DEVICE} has no float64"):
        fit(lambda x: pytest.fail("It ran."), torch.ones(3).to(DEVICE))
