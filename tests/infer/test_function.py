"""``posterior.function``: the draws of ``predict``, with the exact GP's derivatives."""

from functools import partial

import pandas
import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch import kernels
from hypothesis import given, settings
from hypothesis import strategies as st
from pyro.contrib.autoname import scope
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroParam

from pyro_gpprior import GPPriorBNN, InputWarning, Posterior
from tests import helpers, stored
from tests.helpers import NOISE, cached_transfer, marginal, matern, points, rbf, regression, scaled

pytestmark = [
    pytest.mark.filterwarnings("ignore::pyro_gpprior.PosteriorWarning"),
    pytest.mark.usefixtures("few_sets"),
]

svi = partial(helpers.svi, num_samples=24)
briefly = partial(svi, num_steps=2)
POSITIVE = dist.LogNormal(0.0, 0.3)
GRID = torch.linspace(-4, 4, 7).double()


def layer(width="auto", kernel=None, dim=1, name="f", **options):
    domain = torch.tensor([[-6.0], [6.0]]).expand(2, dim).clone()
    prior = cached_transfer(kernel or scaled(rbf(), 1.0), domain)
    return GPPriorBNN(prior, width, name=name, **options)


def predicted(posterior, x, name="f", **options):
    return posterior.predict(x, return_sites=[f"{name}.value"], **options)[f"{name}.value"]


def computed(f):
    def model(x, y=None):
        rate = pyro.sample("rate", POSITIVE)
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x, lengthscale=1 / rate), NOISE), obs=y)

    return model


def in_groups(f):
    def model(x, y=None):
        with pyro.plate("groups", 2, dim=-2), pyro.plate("data", x.shape[-1]):
            y = None if y is None else torch.stack([y, -y])
            pyro.sample("y", dist.Normal(f(x), NOISE), obs=y)

    return model


def summed(f):
    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(f(x).sum(-1), NOISE), obs=y)

    return model


def tasks():
    return kernels.MultitaskKernel(rbf(), num_tasks=2).double()


def sampling(model, *args):
    return svi(model, *args, guide=AutoNormal(model), num_steps=1, num_samples=13)


FITS = {
    "sampled": lambda: (regression(layer(8, freeze_hidden=False, lengthscale=POSITIVE)), sampling),
    "optimised": lambda: (marginal(layer(lengthscale=PyroParam(torch.tensor(2.0)))), briefly),
    "anchors": lambda: (marginal(layer(lengthscale=POSITIVE, outputscale=POSITIVE)), svi),
    "computed": lambda: (computed(layer()), svi),
    "sum": lambda: (regression(layer(kernel=rbf() + kernels.PolynomialKernel(2).double())), svi),
    "groups": lambda: (in_groups(layer(outputscale=POSITIVE)), briefly),
    "tasks": lambda: (summed(layer(kernel=tasks())), svi),
}


@pytest.mark.filterwarnings("ignore::pyro_gpprior.GPPriorWarning")
@pytest.mark.parametrize("kind", FITS)
def test_it_gives_the_draws_of_predict(kind, data, tmp_path):
    model, fit = FITS[kind]()
    posterior = fit(model, *data)
    posterior.save(tmp_path / "fit")
    for one, options in (
        (posterior, {}),
        (Posterior.load(tmp_path / "fit", model), {"num_samples": 5, "seed": 3}),
    ):
        function = one.function("f", **options)
        torch.testing.assert_close(
            function(GRID), predicted(posterior, GRID, **options), atol=1e-5, rtol=1e-5
        )
    assert torch.autograd.gradcheck(function, GRID[2:4].clone().requires_grad_(), fast_mode=True)


@pytest.mark.filterwarnings("ignore:This prior is not stationary")
@pytest.mark.parametrize(
    "file", ["v1/nuts_marginal", "v1/nuts_scoped", "v1/svi_sampled", "v1/svi_frozen", "v2/learned"]
)
def test_stored_fits_give_their_draws(file):
    folder, name = file.split("/")
    model = (stored.POSTERIORS | stored.NEWER_POSTERIORS)[name][1]()
    posterior = Posterior.load(stored.FILES / folder / f"posterior_{name}.safetensors", model)
    with torch.inference_mode():
        function = posterior.function("f")
        torch.testing.assert_close(function(stored.NEW), predicted(posterior, stored.NEW))
    assert torch.autograd.gradcheck(function, stored.NEW.clone().requires_grad_(), fast_mode=True)


def test_groups_old_and_new(data):
    f, index = layer(num_groups=3, outputscale=POSITIVE), torch.tensor([2, 9, 0, 9, 1, 2, 10**6])

    def model(x, index, y=None):
        regression(partial(f, group=index))(x, y)

    posterior = svi(model, data[0], torch.arange(30) % 3, data[1])
    function = partial(posterior.function("f"), group=index)
    wanted = posterior.predict(GRID, index)["mean"]
    torch.testing.assert_close(function(GRID), wanted, atol=1e-5, rtol=1e-5)
    assert torch.autograd.gradcheck(function, GRID.clone().requires_grad_(), fast_mode=True)
    with pytest.raises(ValueError, match="num_groups=3"):
        function(GRID, group=None)


def closed_form(nu, a, b):
    r = (a[:, None] - b).square().sum(-1).clamp_min(1e-300).sqrt()
    if nu is None:
        return (-r.square() / 2).exp()
    t = (2 * nu) ** 0.5 * r
    return (1 + t + (t.square() / 3 if nu == 2.5 else 0)) * (-t).exp()


@pytest.mark.parametrize(("nu", "variance", "dim"), [(None, 1, 3), (2.5, 5 / 3, 3), (1.5, 3, 1)])
def test_derivatives_are_the_exact_gps(nu, variance, dim):
    x = points(60, dim, 2.0)
    y = x.sum(1).sin() + NOISE * torch.randn(60)
    f = layer(kernel=rbf() if nu is None else matern(nu), dim=dim)
    # With so many draws, the Monte Carlo error is under a fifth of the tolerance.
    function = svi(regression(f), x, y, num_samples=3000).function("f")
    at = torch.cat([x[:6], points(10, dim, 4.0)])
    along = torch.eye(dim).double()[0].expand_as(at)
    slopes = torch.func.jvp(function, (at,), (along,))[1]

    step = 1e-5 * along
    across = (closed_form(nu, at + step, x) - closed_form(nu, at - step, x)) / 2e-5
    gain = across @ torch.linalg.inv(closed_form(nu, x, x) + NOISE**2 * torch.eye(60))
    mean, sd = gain @ y, (variance - (gain * across).sum(1)).sqrt()
    assert ((slopes.mean(0) - mean).abs() < 0.1 * sd).all()
    assert ((slopes.std(0) - sd).abs() < 0.1 * sd).all()


@pytest.fixture(scope="module")
def surface():
    torch.manual_seed(0)
    x = pandas.DataFrame(points(25, 3).numpy(), columns=["a", "b", "c"])
    model = regression(layer(kernel=matern(2.5, 2.0), dim=3))
    return svi(model, x, x["a"].to_numpy(), num_samples=4), x


def test_every_way_to_differentiate_agrees_with_differences_at_an_anchor(surface):
    function, at = surface[0].function("f"), torch.tensor(surface[1].to_numpy()[:1])
    steps = 1e-6 * torch.eye(3).double()

    def differences(of):
        return torch.stack([(of(at + step) - of(at - step)) / 2e-6 for step in steps], -1)

    slopes = differences(function)[:, :, None]
    for way in (torch.func.jacrev, torch.func.jacfwd):
        torch.testing.assert_close(way(function)(at), slopes, atol=1e-6, rtol=1e-6)
    curvature = differences(torch.func.jacrev(function))[:, :, :, :, None]
    torch.testing.assert_close(torch.func.hessian(function)(at), curvature, atol=1e-3, rtol=1e-3)
    twice = torch.autograd.functional.hessian(lambda x: function(x)[1, 0], at)
    torch.testing.assert_close(twice, curvature[1, 0], atol=1e-3, rtol=1e-3)


def forward(function):
    return lambda x: torch.func.jvp(function, (x,), (torch.ones_like(x),))[1]


def reverse(function):
    return lambda x: torch.func.jacrev(lambda at: function(at).sum(1))(x)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_derivatives_nest_in_any_order_and_mode(mode, data):
    with mode():
        if not forward(torch.sin)(torch.zeros(1)):
            pytest.skip("In this mode, an old torch.func gives zero for any function.")
    function, at = svi(regression(layer(kernel=matern())), *data).function("f"), data[0][3:6]
    for ways in ([forward] * 4, [reverse, forward, reverse], [forward, reverse]):
        lower = function
        for way in ways:
            wanted, lower = (lower(at + 1e-5) - lower(at - 1e-5)) / 2e-5, way(lower)
            with mode():
                assert helpers.error(lower(at.clone()), wanted) < 1e-3


def test_a_vectorised_hessian_is_the_slope_of_the_gradient(surface):
    function, x = surface[0].function("f"), points(2, 3)

    def total(x):
        return function(x).square().sum()

    slope, step = torch.func.grad(total), 1e-5 * points(2, 3)
    found = torch.autograd.functional.hessian(total, x, vectorize=True)
    assert helpers.error((found * step).sum((2, 3)), (slope(x + step) - slope(x - step)) / 2) < 1e-3


@settings(max_examples=10)
@given(st.lists(st.integers(1, 3), max_size=2), st.integers(1, 4))
def test_further_axes_and_vmap_are_more_rows(surface, batch, rows):
    function, x = surface[0].function("f"), torch.randn(*batch, rows, 3).double()
    wanted = function(x.view(-1, 3)).view(4, *batch, rows)
    torch.testing.assert_close(function(x), wanted)
    torch.testing.assert_close(torch.vmap(function, -3, -2)(x[..., None, :])[..., 0], wanted)


def test_a_graph_holds_only_the_inputs(surface):
    function, x, saved = surface[0].function("f"), points(1200, 3).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda v: saved.append(v) or v, lambda v: v):
        value = function(x)
    assert {one.shape for one in saved} == {x.shape}
    (slopes,) = torch.autograd.grad(value[2].sum(), x)
    torch.testing.assert_close(slopes[-1], torch.func.grad(lambda z: function(z)[2, 0])(x[-1:])[0])


def test_a_frames_columns_are_matched_by_name(surface):
    function, x = surface[0].function("f"), surface[1]
    torch.testing.assert_close(function(x[["c", "a", "b"]]), function(x.to_numpy()))
    with pytest.warns(InputWarning, match="read by position"):
        function(x.rename(columns={"a": "z"}))


@pytest.mark.parametrize(
    ("x", "message"),
    [(torch.ones(2, 2), "expected"), (torch.ones(0, 3), "empty"), ([[0, 1, torch.nan]], "NaN")],
)
def test_bad_inputs_are_named(surface, x, message):
    with pytest.raises(ValueError, match=message):
        surface[0].function("f")(x)


def test_dates_go_through_the_model(data, tmp_path):
    start, day, inner = (
        pandas.Timestamp("2020-01-01"),
        pandas.Timedelta(days=1),
        regression(layer()),
    )

    def model(when, y=None):
        inner(torch.tensor(((when - start) / day).to_numpy()), y)

    dates = pandas.Series(start + day * data[0].numpy(), name="when")
    posterior = svi(model, dates, data[1])
    posterior.save(tmp_path / "fit")
    for one in (posterior, Posterior.load(tmp_path / "fit", model)):
        function = one.function("f")
        torch.testing.assert_close(function(dates[:4]), predicted(posterior, dates[:4]))
        torch.testing.assert_close(function(data[0][:4]), function(dates[:4]))


def test_scopes_have_a_function_each(data):
    f = layer()

    def model(x, y=None):
        for prefix, sign in (("up", 1), ("down", -1)):
            scope(regression(f), prefix=prefix)(x, None if y is None else sign * y)

    posterior = svi(model, *data)
    for name in ("up/f", "down/f"):
        torch.testing.assert_close(posterior.function(name)(GRID), predicted(posterior, GRID, name))
    with pytest.raises(ValueError, match=r"the layers are \['up/f', 'down/f'\]"):
        posterior.function("f")


def test_hyperparameters_from_the_data_and_other_layers_are_the_fits(data, tmp_path):
    f, g = layer(16), layer(16, name="g")

    def model(x, y=None):
        scale = x.std() * g(torch.zeros(1)).exp()[0]
        pyro.sample("y", dist.Normal(f(x, lengthscale=scale), NOISE).to_event(1), obs=y)

    posterior, x = sampling(model, *data), data[0]
    torch.testing.assert_close(posterior.function("f")(x[:3]), predicted(posterior, x)[:, :3])
    posterior.save(tmp_path / "fit")
    with pytest.raises(ValueError, match=r"computes hyperparameters .* Posterior.load"):
        Posterior.load(tmp_path / "fit", model).function("f")
    given = Posterior.load(tmp_path / "fit", model, *data).function("f")
    torch.testing.assert_close(given(x[:3]), posterior.function("f")(x[:3]))
