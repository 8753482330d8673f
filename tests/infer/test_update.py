"""``posterior.update``: the exact GP of all the rows, or an error that says why not."""

import pickle
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import pandas
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pyro_gpprior import GPPriorBNN, InputWarning, Posterior
from pyro_gpprior.infer.nested import integrate
from tests import helpers, stored
from tests.helpers import (
    NOISE,
    assert_matches,
    cached_transfer,
    gp_posterior,
    gram,
    marginal,
    matern,
    points,
    rbf,
    regression,
    scaled,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore::pyro_gpprior.PosteriorWarning"),
    pytest.mark.usefixtures("few_sets"),
]

DRAWS = 600
svi, nuts = (partial(fit, num_samples=DRAWS) for fit in (helpers.svi, helpers.nuts))
GRID = torch.linspace(-5, 7, 13).double()
OLD, NEW = slice(30), slice(30, None)


def layer(width="auto", kernel=None, name="f", **options):
    prior = cached_transfer(kernel or scaled(rbf(), 1.0), torch.tensor([[-6.0], [6.0]]))
    return GPPriorBNN(prior, width, name=name, **options)


def covariance(x, lengthscale=1.0):
    return (-((x[:, None] - x) / lengthscale).square() / 2).exp()


def exact(joint, y, noise=NOISE):
    """For a noise in each row too."""
    noise = torch.as_tensor(noise).expand(len(y))
    return gp_posterior(joint + pad_diagonal(noise.square(), len(joint)), y, 0.0)


def pad_diagonal(values, size):
    return torch.diag(torch.cat([values, values.new_zeros(size - len(values))]))


def mean_of(posterior, *args):
    return posterior.predict(*args, return_sites=["mean"])["mean"].double()


def observing(mean, noise=NOISE):
    def model(x, y=None):
        value = pyro.deterministic("mean", mean(x))
        pyro.sample("y", dist.Normal(value, noise).to_event(value.ndim), obs=y)

    return model


@pytest.fixture
def rows():
    """Thirty rows, and then some among them, at their edge and far beyond."""
    x = torch.cat([points(30, 1, 2.0)[:, 0], torch.tensor([0.1, -0.7, 2.3, 2.9, 5.0, 5.5, -4.0])])
    return x, (1.5 * x).sin() + 0.3 * x + NOISE * torch.randn(len(x))


def updated(model, *rows, fit=svi):
    return fit(model, *(one[OLD] for one in rows)).update(*(one[NEW] for one in rows))


@pytest.mark.parametrize(
    ("build", "fit"),
    [
        (lambda: regression(layer()), svi),
        (lambda: marginal(layer()), nuts),
        (lambda: marginal(layer(128, freeze_hidden=True)), nuts),
    ],
    ids=["svi", "nuts", "frozen"],
)
def test_it_is_the_exact_gp_of_all_the_rows(rows, build, fit):
    x, y = rows
    old = fit(build(), x[OLD], y[OLD])
    before = old.function("f")(GRID)
    new = old.update(x[NEW], y[NEW])
    assert_matches(new.function("f")(GRID), *exact(covariance(torch.cat([x, GRID])), y), DRAWS)
    assert old.function("f")(GRID).equal(before) and "updated to 37 rows" in new.method


@pytest.mark.parametrize(("kernel", "noise"), [(rbf(), 1e-3), (matern(), NOISE)])
def test_many_updates_in_a_row(kernel, noise):
    x = torch.cat([points(4, 1, 1.0), points(7, 1, 5.0), 1.2 + 0.02 * points(9)])[:, 0]
    y = x.sin() + noise * torch.randn(len(x))
    posterior = svi(regression(layer(kernel=kernel), noise), x[:4], y[:4])
    for row in range(4, len(x)):
        posterior = posterior.update(x[row : row + 1], y[row : row + 1])
    at = torch.cat([GRID, x[-2:]])
    wanted = exact(gram(kernel, torch.cat([x, at])), y, noise)
    assert_matches(posterior.function("f")(at), *wanted, DRAWS)


def test_layers_slopes_known_noise_and_masks_together(rows):
    (x, y), f, g = rows, layer(), layer(name="g", lengthscale=3.0)
    noise, keep = 0.1 + 0.3 * torch.rand(len(x)), torch.arange(len(x)) % 8 > 0

    def model(x, noise, keep, y=None):
        line = pyro.sample("line", dist.Normal(torch.tensor([1.0, 0.0]), 2.0).to_event(1))
        with pyro.plate("data", len(x)):
            mean = pyro.deterministic("mean", line[0] + line[1] * x + f(x) + x.cos() * g(x), 0)
            with pyro.poutine.mask(mask=keep):
                pyro.sample("y", dist.Normal(mean, noise), obs=y)

    data = x, noise, keep, y
    posterior = svi(model, *(one[OLD] for one in data))
    for part in (slice(30, 34), slice(34, None)):
        posterior = posterior.update(*(one[part] for one in data))
    at = torch.cat([x[keep], GRID])
    joint = covariance(at) + torch.outer(at.cos(), at.cos()) * covariance(at, 3.0)
    mean, sd = exact(joint + 4 * (1 + torch.outer(at, at)), y[keep] - 1, noise[keep])
    found = mean_of(posterior, GRID, torch.ones(13), torch.ones(13).bool())
    assert_matches(found, mean + 1, sd, DRAWS)


def test_outputs_components_and_plates(rows):
    (x, y), f = rows, layer(kernel=rbf() + rbf(3.0), output_dim=2)

    def model(x, y=None):
        with pyro.plate("arms", 2, dim=-2), pyro.plate("data", len(x)):
            short, long = f.components(x)
            mean = pyro.deterministic("mean", short + 2 * long, 1)
            pyro.sample("y", dist.Normal(mean, NOISE).to_event(1), obs=y)

    signs = torch.tensor([[1.0, -1.0], [0.5, 0.0]])[:, None]
    y = y[:, None] * signs
    posterior = svi(model, x[OLD], y[:, OLD]).update(x[NEW], y[:, NEW])
    at = torch.cat([x, GRID])
    mean, sd = exact(covariance(at) + 4 * covariance(at, 3.0), y[0, :, 0])
    assert_matches(mean_of(posterior, GRID), mean[:, None] * signs, sd[:, None], DRAWS)


def sampled_hyperparameters():
    f = layer(lengthscale=dist.LogNormal(0.0, 0.3), outputscale=dist.LogNormal(0.0, 0.5))

    def model(x, y=None):
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        level = pyro.sample("level", dist.Laplace(0.0, 1.0))
        pyro.sample("y", f.marginal(x, noise, level), obs=y)

    return model


@pytest.mark.parametrize("work", [3e11, 0], ids=["in sets", "at the mode"])
def test_each_draw_is_of_the_gp_at_its_own_hyperparameters(work, monkeypatch):
    monkeypatch.setattr("pyro_gpprior.infer.budget.SMALLEST_DESIGN", work)
    count = 30 if work else 120
    x = torch.cat([points(count, 1, 2.0)[:, 0], torch.tensor([0.1, 2.5, 4.0, 4.2])])
    y = (1.5 * x).sin() + NOISE * torch.randn(len(x))
    old = svi(sampled_hyperparameters(), x[:count], y[:count], num_samples=200)
    held = {name: value for name, value in old.samples.items() if name != "f.output_weight"}
    # Without the fit's factors, as after a pickle, an update starts from the rows.
    for start in (old, Posterior(*old.__reduce__()[1][:3])):
        new = start.update(x[count:], y[count:])
        assert all(new.samples[name].equal(value) for name, value in held.items())
        at, scores = torch.tensor([0.1, 2.5, 4.1, 7.0]).double(), []
        for draw, value in enumerate(new.function("f")(at)):
            names = "f.outputscale", "f.lengthscale", "noise", "level"
            scale, length, noise, level = (held[name][draw].item() for name in names)
            mean, sd = exact(scale * covariance(torch.cat([x, at]), length), y - level, noise)
            scores.append((value - mean) / sd)
        assert_matches(torch.stack(scores), 0.0, 1.0, len(scores))


def hierarchical(is_centred, count):
    f = layer()

    def model(x, index, y=None):
        level = pyro.sample("level", dist.Normal(1.0, 2.0))
        # This support depends on another latent.
        scale = pyro.sample("scale", dist.Uniform(0.1, pyro.sample("top", dist.Uniform(1.0, 2.0))))
        with pyro.plate("groups", count):
            z = pyro.sample("z", dist.Normal(level, scale) if is_centred else dist.Normal(0.0, 1.0))
        effects = pyro.deterministic("effects", z if is_centred else level + scale * z)
        observing(lambda x: f(x) + effects[index])(x, y)

    return model


@pytest.mark.parametrize("is_centred", [True, False])
@pytest.mark.parametrize("count", [1, 5], ids=["dense", "blocks"])
def test_hierarchical_effects_move_to_their_closed_form(rows, is_centred, count):
    """The last group has only new rows."""
    (x, y), groups = rows, torch.arange(count)
    index = torch.cat([torch.arange(30) % max(count - 1, 1), groups[-1].expand(7)])
    y = y + 1.5 * (index == count - 1)
    old = svi(hierarchical(is_centred, count), x[OLD], index[OLD], y[OLD], num_samples=300)
    assert old.samples["scale"].std() > 0.05
    at, members = torch.cat([x, 0 * groups]), torch.cat([index, groups])
    is_row = torch.arange(len(at)) < len(x)
    for new in (old, Posterior(*old.__reduce__()[1][:3])):
        for part in (slice(30, 34), slice(34, None)):
            new = new.update(x[part], index[part], y[part])
        assert new.samples["scale"].equal(old.samples["scale"])
        assert new.method.endswith("holding ['top', 'scale']")
        found, scores = new.predict(x, index, return_sites=["effects"])["effects"], []
        for value, scale in zip(found, old.samples["scale"].double(), strict=True):
            joint = 4 + scale**2 * (members[:, None] == members)
            mean, sd = exact(joint + covariance(at) * torch.outer(is_row, is_row), y - 1)
            scores.append((value - 1 - mean) / sd)
        assert_matches(torch.stack(scores), 0.0, 1.0, len(scores))


def test_an_intercept_and_a_repeated_point_cost_nothing_for_the_earlier_rows(rows, monkeypatch):
    (x, y), f = rows, layer()
    design = integrate.design
    monkeypatch.setattr(integrate, "design", lambda *args: design(*args)[[0, *range(11)]])
    monkeypatch.setattr("pyro_gpprior.infer.update.api._chunks", None)
    monkeypatch.setattr("pyro_gpprior.infer.nested.draws._POINTS_WITHOUT_FEATURES", 12)

    def model(x, y=None):
        level = pyro.sample("level", dist.Normal(3.0, 0.5))
        noise = pyro.sample("noise", dist.Uniform(0.999 * NOISE, 1.001 * NOISE))
        observing(lambda x: level + f(x), noise)(x, y)

    mean, sd = exact(0.25 + covariance(torch.cat([x, GRID])), y - 3)
    assert_matches(mean_of(updated(model, x, y), GRID), mean + 3, sd, DRAWS)


def test_many_rows_are_solved_for_in_chunks(rows, monkeypatch):
    (x, y), model = rows, regression(layer(128, freeze_hidden=True))
    old = svi(model, x[OLD], y[OLD])
    fit = replace(old.__reduce__()[1][1], row_args=[0, 1])
    monkeypatch.setattr("pyro_gpprior.infer.budget.CHUNK", 128 * 12)
    new = Posterior(model, fit, old.__reduce__()[1][2]).update(x[NEW], y[NEW])
    assert_matches(mean_of(new, GRID), *exact(covariance(torch.cat([x, GRID])), y), DRAWS)


def test_old_and_new_groups(rows, tmp_path):
    (x, y), f, g = rows, layer(), layer(name="g", num_groups=3, outputscale=0.5)
    index = torch.cat([torch.arange(30) % 3, torch.tensor([0, 3, 3, 1, 5, 2, 5])])

    def model(x, index, y=None):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        observing(lambda x: level + f(x) + g(x, group=index))(x, y)

    data = x, index, y + 0.5 * (index % 2)
    posterior = svi(model, *(one[OLD] for one in data))
    for part in (slice(30, 34), slice(34, None)):
        posterior = posterior.update(*(one[part] for one in data))
    posterior.save(tmp_path / "fit")
    posterior = Posterior.load(tmp_path / "fit", model)
    grid, groups = GRID[2::2].repeat(7), torch.arange(7).repeat_interleave(6)
    at, members = torch.cat([x, grid]), torch.cat([index, groups])
    joint = 1 + covariance(at) * (1 + 0.5 * (members[:, None] == members))
    found = mean_of(posterior, grid, groups)
    assert_matches(found, *exact(joint, data[2]), DRAWS)
    parts = posterior.function("f")(grid) + posterior.function("g")(grid, group=groups)
    assert (parts + posterior.samples["level"][:, None] - found).abs().max() < 1e-4


def test_new_labels_become_groups_and_keep_their_codes(rows):
    (x, y), g = rows, layer(name="g", num_groups=2)

    def model(table, y=None):
        inputs = torch.tensor(table.x.to_numpy())
        observing(lambda x: g(x, group=table.who.cat.codes))(inputs, y)

    def table(x, labels):
        return pandas.DataFrame({"x": x, "who": pandas.Categorical(list(labels))})

    posterior = svi(model, table(x[OLD], "ab" * 15), y[OLD])
    with pytest.warns(InputWarning, match="'z'"):
        posterior = posterior.update(table([0.0], "z"), torch.tensor([2.0]).double())
    with pytest.warns(InputWarning, match="'q'"):
        draws = posterior.function("g")(table([0.0, 0.0], "zq")).double()
    assert_matches(
        draws, *exact(torch.eye(2).double()[[0, 0, 1]][:, [0, 0, 1]], 2 + 0 * y[:1]), DRAWS
    )
    with pytest.raises(ValueError, match="without gaps"):
        model = lambda x, index, y: observing(lambda x: g(x, group=index))(x, y)  # noqa: E731
        svi(model, x[:2], torch.arange(2), y[:2]).update(x[:1], torch.tensor([10**5]), y[:1])


@pytest.mark.parametrize("is_copied", [True, False])
def test_the_fits_rows_may_be_changed_afterwards(rows, is_copied, monkeypatch):
    (x, y), f = rows, layer()
    if not is_copied:
        monkeypatch.setattr("pyro_gpprior.infer.update.seen._MOST_VALUES_COPIED", 0)

    def model(x, y=None):
        level = pyro.sample("level", dist.Normal(0.0, 1.0))
        observing(lambda x: level + f(x))(x, y)

    posterior = svi(model, x[OLD], targets := y[OLD].clone())
    targets += 5
    with nullcontext() if is_copied else pytest.raises(ValueError, match="changed in place"):
        found = mean_of(posterior.update(x[30:31], float(y[30])), GRID)
        assert_matches(found, *exact(1 + covariance(torch.cat([x[:31], GRID])), y[:31]), DRAWS)


def test_a_tempered_fit_stays_tempered(rows, tmp_path):
    (x, y), model = rows, regression(layer())
    svi(model, x[OLD], y[OLD], beta=4.0).save(tmp_path / "fit")
    new = Posterior.load(tmp_path / "fit", model, x[OLD], y[OLD]).update(x[NEW], y[NEW])
    wanted = exact(covariance(torch.cat([x, GRID])), y, 2 * NOISE)
    assert_matches(mean_of(new, GRID), *wanted, DRAWS)


class Model:
    """One that pickles."""

    def __init__(self):
        self.f = layer()

    def __call__(self, x, y=None):
        regression(self.f)(x, y)


@pytest.fixture(scope="module")
def small():
    x = torch.linspace(-2, 2, 12).double()
    return svi(model := Model(), x, x.sin(), num_samples=20), model, x


def test_the_result_is_a_posterior_like_any_other(small, tmp_path):
    old, model, x = small
    every = torch.cat([x, x[:3] - 3]), torch.cat([x.sin(), x[:3]])
    new = old.update(*(one[12:] for one in every))
    copies = [pickle.loads(pickle.dumps(new))]
    assert "f.value[14]" in new.summary().index
    assert new.to_arviz().log_likelihood["y"].shape == (1, 20, 15)
    new.save(path := tmp_path / "fit")
    for copy in (*copies, Posterior.load(path, model, *every)):
        torch.testing.assert_close(mean_of(copy, GRID), mean_of(new, GRID))
        assert copy.summary().equals(new.summary())
        assert copy.update(x[:1], x[:1]).method.count("updated to 16 rows") == 1
    with pytest.raises(ValueError, match=r"Posterior.load\(path, model, x, y\)"):
        Posterior.load(path, model).update(x[:1], x[:1])
    with pytest.raises(ValueError, match="has seen 15 rows, but these arguments have 12"):
        Posterior.load(path, model, x, x.sin())


@settings(max_examples=6)
@given(st.integers(1, 14), st.sampled_from([torch.Tensor.float, torch.Tensor.numpy, pandas.Series]))
def test_any_number_of_rows_in_any_container(small, count, kind):
    old, x = small[0], 5 + torch.arange(count).double()
    new = old.update(kind(x), model_kwargs={"y": kind(0 * x + 1)})
    assert f"updated to {12 + count} rows" in new.method
    assert (mean_of(new, x).mean(0) - 1).abs().max() < 2 * NOISE


def test_mistakes_in_the_rows_are_named(small):
    old, _, x = small
    for args, message in (((x,), "needs the targets"), ((x, x / 0), "NaN"), ((x, x[:3]), "shape")):
        with pytest.raises(ValueError, match=message):
            old.update(*args)
    with pytest.raises(ValueError, match="count twice"):
        old.update(x, x.sin())


def test_tables_with_dates_join_and_options_may_change(rows):
    (x, y), f, start = rows, layer(), pandas.Timestamp("2020-01-01")
    frame = pandas.DataFrame({"when": start + pandas.to_timedelta(x.numpy(), "D"), "other": 0.0})

    def model(frame, y=None, noise=NOISE):
        days = (frame["when"] - start) / pandas.Timedelta(days=1)
        observing(f, noise)(torch.tensor(days.to_numpy()), y)

    posterior = svi(model, frame[OLD], y[OLD]).update(frame[30:34][["other", "when"]], y[30:34])
    assert posterior.to_arviz().observed_data["y"].shape == (34,)
    with pytest.raises(ValueError, match="positive noise"):
        posterior.update(frame[34:], y[34:], 0.0)
    posterior = posterior.update(frame[34:], y[34:], 1.0)
    wanted = exact(covariance(torch.cat([x, GRID])), y, torch.tensor([NOISE] * 34 + [1.0] * 3))
    assert_matches(posterior.function("f")(GRID), *wanted, DRAWS)


def with_site(f, site):
    return lambda x, y=None: pyro.sample("y", site(f(x)).to_event(1), obs=y)


def with_a_factor(f):
    def mean(x):
        pyro.factor("smooth", -(value := f(x)).square().sum())
        return value

    return observing(mean)


def with_row_latents(f):
    return observing(lambda x: f(x) + pyro.sample("u", dist.Normal(0 * x, 0.1).to_event(1)))


UNSOUND = {
    "the site 'y' is StudentT": lambda f: with_site(f, lambda v: dist.StudentT(4.0, v, NOISE)),
    "not linear": lambda f: observing(lambda x: f(x).relu()),
    "noise depends on a layer": lambda f: with_site(f, lambda v: dist.Normal(0.0, v.exp())),
    "couples its rows": lambda f: observing(lambda x: f(x - x.mean())),
    "one row at a time": lambda f: observing(lambda x: (value := f(x)) - 0.5 * value.roll(1)),
    "a factor": with_a_factor,
    "a latent's prior": lambda f: observing(
        lambda x: (value := f(x)) + pyro.sample("u", dist.Normal(value[0], 1.0))
    ),
    "cannot serve the model": lambda f: observing(
        lambda x: f(x) + pyro.sample("u", dist.Normal(0.0, 1.0)).detach().numpy().item()
    ),
    "each training row": with_row_latents,
    "depend on another layer": lambda f: observing(
        lambda x, g=layer(4, name="g", freeze_hidden=True): g(f(x))  # noqa: B008
    ),
    "was sampled": lambda _: observing(layer(4, freeze_hidden=False)),
}


@pytest.mark.filterwarnings("ignore::pyro_gpprior.GPPriorWarning")
@pytest.mark.parametrize("cause", UNSOUND)
def test_it_refuses_what_is_not_sound(rows, cause):
    model = UNSOUND[cause](layer(4, freeze_hidden=True))
    guide = pyro.infer.autoguide.AutoNormal(model)
    with pytest.raises(ValueError, match=cause):
        updated(model, *rows, fit=partial(svi, guide=guide, num_steps=1, num_samples=2))


def test_it_refuses_a_learned_layer():
    path, x = stored.FILES / "v2" / "posterior_learned.safetensors", points(500, 2)
    posterior = Posterior.load(path, stored.NEWER_POSTERIORS["learned"][1](), x, x[:, 0])
    with pytest.raises(ValueError, match="learned hidden layer"):
        posterior.update(stored.X, stored.Y)
