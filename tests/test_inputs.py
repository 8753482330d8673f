"""Data as users hold it gives the result of clean tensors, and mistakes name their cause."""

import warnings

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from gpytorch.kernels import LinearKernel, PeriodicKernel

from pyro_gpprior import AutoRealNVP, GPPriorBNN, activations
from pyro_gpprior.distributions import HierarchicalGP, MarginalNormal
from tests.helpers import (
    assert_matches,
    cached_transfer,
    gp_posterior,
    gram,
    marginal,
    nuts,
    rbf,
    regression,
    scaled,
    svi,
    transfer,
)

# Whole numbers, so that every container holds the same values.
X = np.array([[-2, 1, 0], [-1, 0, 2], [0, 2, 1], [1, -1, -2], [2, 0, 1], [0, -2, -1]], float)
Y = np.array([1, 0, 0, 1, 1, 0], float)


def frame(a):
    index = np.arange(len(a))[::-1]
    return pd.Series(a, index) if a.ndim == 1 else pd.DataFrame(a, index, list("abc"))


def read_only(a):
    a = a.copy()
    a.flags.writeable = False
    return a


HELD_AS = {
    "array": np.array,
    "float32": lambda a: a.astype("float32"),
    "int8": lambda a: a.astype("int8"),
    "big-endian": lambda a: a.astype(">f8"),
    "objects": lambda a: a.astype(object),
    "column-major": np.asfortranarray,
    "reversed view": lambda a: a[::-1].copy()[::-1],
    "read-only": read_only,
    "masked array": np.ma.masked_invalid,
    "frame": frame,
    "nullable frame": lambda a: frame(a).astype("Int64"),
    "mixed frame": lambda a: frame(a).astype({"a": int, "b": "Float32"} if a.ndim > 1 else bool),
    "integer tensor": lambda a: torch.tensor(a).long(),
    "strided tensor": lambda a: torch.tensor(a).repeat_interleave(2, 0)[::2],
    "tensor with a history": lambda a: torch.tensor(a, requires_grad=True) * 1,
}


def quick_svi(model, *args, **options):
    return svi(model, *args, **{"num_steps": 2, "num_samples": 3} | options)


def quick_nuts(model, *args):
    options = {"num_samples": 2, "warmup_steps": 0, "num_chains": 1, "max_tree_depth": 1}
    return nuts(model, *args, jit_compile=False, **options)


def classifier(f):
    def model(x, y=None):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Bernoulli(logits=f(x)), obs=y)

    return model


def results(prior, x, y):
    f = GPPriorBNN(prior, 8, name="f", freeze_hidden=True)
    weights = torch.linspace(-1, 1, prior.weight_dist(4).event_shape[0])
    values = [prior.covariance(x), prior.evaluate(x, weights), f.covariance(x)]
    for posterior in (
        quick_svi(marginal(f, None), x, y),
        quick_svi(classifier(f), x, y, batch_size=4),
        quick_nuts(classifier(f), x, y),
    ):
        values += [
            posterior.predict(x, return_sites=["f.value"])["f.value"],
            posterior.log_predictive(x, y),
        ]
    return values


@pytest.fixture(scope="module")
def from_clean_tensors(ard_prior):
    """Random numbers differ by dtype, so there is one for each."""
    x, y = torch.tensor(X), torch.tensor(Y)
    return {t: results(ard_prior, x.to(t), y.to(t)) for t in (torch.float32, torch.float64)}


@pytest.mark.parametrize("kind", HELD_AS)
def test_every_container_gives_the_result_of_clean_tensors(kind, ard_prior, from_clean_tensors):
    got = results(ard_prior, HELD_AS[kind](X), HELD_AS[kind](Y))
    torch.testing.assert_close(got, from_clean_tensors[got[0].dtype], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["int8", "frame", "read-only", "tensor with a history"])
def test_a_domain_in_any_container_gives_the_same_prior(kind):
    kernel, x = rbf(ard_num_dims=3) * LinearKernel(), torch.tensor(X)
    got, wanted = transfer(kernel, HELD_AS[kind](X)), cached_transfer(kernel, x)
    weights = wanted.weight_dist(4).sample()
    assert torch.equal(got.evaluate(x, weights), wanted.evaluate(x, weights))


def test_category_codes_still_index():
    def model(group, y):
        level = pyro.sample("level", dist.Normal(0.0, 10.0).expand([2]).to_event(1))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(level[group], 1.0), obs=y)

    codes = pd.Series(list("abbaab"), dtype="category").cat.codes
    got, wanted = (quick_nuts(model, g, Y) for g in (codes, torch.tensor([0, 1, 1, 0, 0, 1])))
    assert torch.equal(got.samples["level"], wanted.samples["level"])


@pytest.mark.parametrize(
    "rows", [X[:1], X[[0, 0, 0, 1]], X * [1, 0, 1] + [0, 7, 0]], ids=["one", "repeated", "constant"]
)
def test_degenerate_rows_give_the_exact_gps_posterior(rows):
    x, y = torch.tensor(rows), torch.tensor(Y[: len(rows)])
    kernel, new = rbf(2.0, ard_num_dims=3), x[:1] + torch.tensor([[0.0, 0, 0], [1, 0, 0]])
    f = GPPriorBNN(transfer(kernel, x), 1024, name="f", freeze_hidden=True)
    draws = nuts(marginal(f), x, y, num_samples=100).predict(new)["f.value"]
    assert_matches(draws, *gp_posterior(gram(kernel, torch.cat([x, new])), y), ess=200)


def with_gap(a, value=np.nan):
    a = a.copy()
    a[2] = value
    return a


@pytest.mark.parametrize(
    ("x", "y", "error", "message"),
    [
        (with_gap(X), Y, ValueError, r"NaN or infinity, first at index \[2, 0\]"),
        (X, with_gap(Y, np.inf), ValueError, r"NaN or infinity, first at index \[2\]"),
        (frame(with_gap(X)).astype("Int64"), Y, ValueError, "NaN or infinity"),
        (X, np.ma.masked_equal(with_gap(Y, -999), -999), ValueError, "NaN or infinity"),
        (X[:0], Y[:0], ValueError, "is empty"),
        (X[:, :2], Y, ValueError, r"x has shape \(\d, 2\); expected \(rows, 3\)"),
        (X, Y[:5], ValueError, "same number of rows"),
        (X, Y[:1], ValueError, "same number of rows"),
        (X, Y[:, None], ValueError, r"squeeze a \(rows, 1\) column"),
        (X, pd.DataFrame(Y), ValueError, r"squeeze a \(rows, 1\) column"),
        (X, list(Y), TypeError, "'y' observes a list"),
        (X, pd.Series(list("abbaab")), TypeError, "convert dates and categories"),
        (frame(X).assign(c=pd.Timestamp("2020")), Y, TypeError, r"x must be numeric.*\['c'\]"),
        (X, None, ValueError, "Pass the targets too"),
    ],
)
def test_mistakes_in_the_data_name_their_cause(x, y, error, message, ard_prior):
    f = GPPriorBNN(ard_prior, 8, name="f", freeze_hidden=True)
    fits = [(run, model, {}) for run in (svi, nuts) for model in (regression(f), marginal(f))]
    if error is ValueError:
        fits.append((svi, regression(f), {"batch_size": 4}))
    for run, model, options in fits:
        with pytest.raises(error, match=message):
            run(model, x, y, **options)


@pytest.mark.parametrize(
    ("x", "message"), [(with_gap(X), "NaN"), (X[:0], "is empty"), (X.T, r"expected \(rows, 3\)")]
)
def test_prediction_checks_its_inputs_too(x, message, ard_prior):
    posterior = quick_nuts(regression(GPPriorBNN(ard_prior, 4)), X, Y)
    for method in (posterior.predict, posterior.predict_moments):
        with pytest.raises(ValueError, match=message):
            method(x)


def test_a_parameter_without_a_start_says_so():
    pyro.param("level", torch.zeros(()))

    def model(y):
        pyro.sample("y", dist.Normal(pyro.param("level"), 1.0).expand([6]).to_event(1), obs=y)

    with pytest.raises(ValueError, match=r"Write pyro.param\('level', start\)"):
        svi(model, Y)


LINE = torch.linspace(-3, 3, 30).double()


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (LINE, 350 + LINE.sin(), "'y' lie far beyond"),
        (LINE, 100 * LINE.sin(), "'y' lie far beyond"),
        (LINE, 7 * (2 * LINE).sin(), "'y' lie far beyond"),
        (LINE, 100 * (LINE.abs() < 1.0).double(), "'y' lie far beyond"),
        (LINE, 1e-4 * LINE.sin(), "'y' vary far less"),
        (1e4 * LINE, LINE.sin(), "inputs of 'f' are many lengthscales apart"),
        (500 * LINE, LINE.sin(), "inputs of 'f' are many lengthscales apart, so a fit at"),
        (1e-6 * LINE, LINE.sin(), "inputs of 'f' span a tiny part"),
        (1e-3 * LINE, LINE.sin(), "inputs of 'f' span a tiny part"),
    ],
)
# A prior that far from the targets also predicts them badly.
@pytest.mark.filterwarnings("ignore:On held-out rows of 'y'.*too narrow")
@pytest.mark.filterwarnings("ignore:The width of 'f' limits this fit")
def test_data_far_off_the_priors_scale_warns(x, y, message, rbf_prior):
    f = GPPriorBNN(rbf_prior, 8, name="f", lengthscale=dist.LogNormal(0.0, 1.0))
    for run, model in ((quick_nuts, regression(f, None)), (quick_svi, marginal(f, None))):
        with pytest.warns(UserWarning, match=message):
            run(model, x, y)


@pytest.mark.parametrize("likelihood", [lambda mean: dist.Gamma(5.0, 5.0 / mean), dist.Poisson])
def test_raw_targets_under_a_log_link_warn_only_beyond_the_prior(likelihood, rbf_prior):
    f = GPPriorBNN(rbf_prior, 8, freeze_hidden=True)

    def fit(log_level, sd, link=torch.exp):
        def model(x, y):
            level = pyro.sample("level", dist.Normal(0.0, sd))
            pyro.sample("y", likelihood(link(level + f(x))).to_event(1), obs=y)

        torch.manual_seed(0)
        quick_nuts(model, LINE, likelihood((log_level + LINE.sin()).exp()).sample())

    for sd in (2.0, 3.0, 5.0):  # The level is three of the prior's sds out.
        fit(3 * sd, sd)
    for link in (torch.exp, torch.nn.functional.softplus):
        with pytest.warns(UserWarning, match="'y' lie far beyond.*intercept"):
            fit(12.0, 1.0, link)


@pytest.mark.parametrize("form", [regression, marginal])
def test_a_signal_that_only_the_noise_can_reach_warns(form, rbf_prior):
    f = GPPriorBNN(rbf_prior, 32, lengthscale=dist.LogNormal(0.0, 1.0), freeze_hidden=True)
    model, x = form(f, None), torch.linspace(-3, 3, 20).double()
    with pytest.warns(UserWarning, match="'y' lie far beyond.*Standardise"):
        quick_nuts(model, x, 4 * (2 * x).sin())
    # Noise of that size is within its prior, and two neighbouring outliers are no signal.
    quick_nuts(model, x, 1.5 * (-1) ** torch.arange(20).double())
    quick_nuts(model, x, 2 * (2 * x).sin() + 100 * (x.abs() < 0.2))


def test_a_signal_on_few_rows_warns_although_the_noise_has_a_heavy_tail(rbf_prior):
    f, x = GPPriorBNN(rbf_prior, 32, freeze_hidden=True), torch.linspace(-3, 3, 8).double()

    def model(x, y):
        noise = pyro.sample("noise", dist.HalfCauchy(1.0))
        pyro.sample("y", dist.Normal(f(x), noise).to_event(1), obs=y)

    with pytest.warns(UserWarning, match="'y' lie far beyond"):
        quick_nuts(model, x, 2 * x)
    quick_nuts(model, x, 2 * x[[3, 7, 1, 4, 6, 0, 5, 2]])


def test_a_model_without_layers_is_told_of_a_plain_conflict_too():
    def fit(prior, level):
        def model(y):
            pyro.sample(
                "y", dist.Normal(pyro.sample("m", prior), 1.0).expand([30]).to_event(), obs=y
            )

        quick_nuts(model, level + LINE)

    fit(dist.Normal(0.0, 1.0), 4)
    fit(dist.Normal(0.0, 1.0).mask(False), 100)
    with pytest.warns(UserWarning, match="'y' lie far beyond"):
        fit(dist.Normal(0.0, 1.0), 100)


def test_a_distributions_own_mask_hides_only_its_rows_from_the_check_of_scale(rbf_prior):
    f = GPPriorBNN(rbf_prior, 8, freeze_hidden=True)

    def model(x, y):
        pyro.sample("y", dist.Normal(f(x), 1.0).mask(x > 1).to_event(1), obs=y)

    quick_nuts(model, LINE, torch.where(LINE > 1, LINE.sin(), -1e9))
    with pytest.warns(UserWarning, match="'y' lie far beyond"):
        quick_nuts(model, LINE, 350 + LINE.sin())


@pytest.mark.filterwarnings("ignore:The fit is poor")
def test_inputs_off_a_local_priors_domain_warn(rbf_prior):
    local = transfer(rbf(), (-3, 3), activation="rbf", num_steps=1)
    with pytest.warns(UserWarning, match="far outside the domain"):
        quick_nuts(regression(GPPriorBNN(local, 8)), LINE + 20, LINE.sin())
    with warnings.catch_warnings(action="error"):
        posterior = quick_nuts(regression(GPPriorBNN(local, 8)), LINE + 1, LINE.sin())
        posterior.predict(LINE)
        quick_nuts(regression(GPPriorBNN(rbf_prior, 8)), LINE + 20, LINE.sin()).predict(LINE + 50)
    with pytest.warns(UserWarning, match="far outside the domain") as caught:
        posterior.predict(torch.cat([LINE, LINE[:1] + 20]), batch_size=8)
    assert len(caught) == 1


def test_a_prior_in_the_datas_units_does_not_warn():
    x, y = 1e4 * LINE, 100 * LINE.sin()
    for kernel in (rbf(1e4), rbf(1e4) + rbf(1.0), rbf(1e9) * PeriodicKernel()):
        f = GPPriorBNN(transfer(scaled(kernel, 1e4), x), 8)
        quick_nuts(regression(f), x, y)

    def with_a_level_and_placeholders(x, y):
        level = pyro.sample("level", dist.Normal(0.0, 1e4))
        with pyro.plate("data", len(x)), pyro.poutine.mask(mask=x > 0):
            pyro.sample("y", dist.Normal(level + f(x), 1.0), obs=y)

    quick_nuts(with_a_level_and_placeholders, x, torch.where(x > 0, y + 5000, -1e9))


@pytest.mark.filterwarnings("ignore:The width of")
def test_long_series_clusters_and_vague_effects_do_not_warn(rbf_prior):
    f, series = GPPriorBNN(rbf_prior, 8, freeze_hidden=True), torch.arange(60_000).double() / 10
    quick_svi(regression(f), series, series.sin(), batch_size=256)
    visits = (30 * torch.arange(600)[:, None] + 0.3 * torch.arange(5)).double().flatten()
    quick_svi(marginal(f), visits, visits.sin())

    def with_vague_effects(x, y):
        effect = pyro.sample("effect", dist.Normal(0.0, 1000.0).expand([5]).to_event(1))
        pyro.sample("y", f.marginal(x, 0.2, effect[torch.arange(len(x)) % 5]), obs=y)

    quick_svi(with_vague_effects, LINE, LINE.sin())


def test_sparse_rows_warn_under_batches_too(rbf_prior):
    x = 100 * torch.arange(20_000).double()
    with pytest.warns(UserWarning, match="many lengthscales apart"):
        quick_svi(regression(GPPriorBNN(rbf_prior, 8)), x, x.sin(), batch_size=256)


def test_integer_timestamps_keep_their_digits_in_the_model(rbf_prior):
    seconds = pd.Series(1_700_000_000 + 10 * np.arange(30))
    f = GPPriorBNN(rbf_prior, 8, freeze_hidden=True)

    def model(t, y=None):
        pyro.sample("y", f.marginal(pyro.deterministic("z", (t - 1.7e9) / 100), 0.2), obs=y)

    z = quick_svi(model, seconds, LINE.sin()).predict(seconds)["z"][0]
    torch.testing.assert_close(z, torch.arange(30).double() / 10)


def test_a_rows_latent_is_not_reused_for_the_next_timestamps():
    def model(t, y=None):
        with pyro.plate("data", len(t)):
            pyro.sample("y", dist.Normal(pyro.sample("shock", dist.Normal(0.0, 1.0)), 0.1), obs=y)

    seconds = 1.7e9 + np.arange(6)
    posterior = quick_nuts(model, seconds, Y)
    with pytest.warns(UserWarning, match="not the training inputs"):
        shocks = posterior.predict(seconds + 6, return_sites=["shock"], num_samples=400)["shock"]
    assert abs(shocks.std() - 1) < 5 / (2 * shocks.numel()) ** 0.5
    assert abs(shocks.mean()) < 5 / shocks.numel() ** 0.5


@pytest.mark.parametrize(
    ("read", "x", "hint"),
    [
        (lambda x: x["a"], frame(X), "without their column names"),
        (lambda x: x["a"], pd.DataFrame({"a": Y}), "without their column names"),
        (lambda x: torch.ones(2)[x], pd.Series(list("abbaab"), dtype="category"), "cat.codes"),
        (lambda x: x @ torch.ones(3), X, "set_default_dtype"),
        (lambda x: torch.ones(()).expand(2**25)[x], np.full(6, 2**24 + 1), "pass it as a tensor"),
    ],
)
@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
def test_pytorchs_errors_on_converted_arguments_get_a_remedy(read, x, hint):
    def model(x, y):
        pyro.sample("y", dist.Normal(read(x), 1.0).to_event(1), obs=y)

    with pytest.raises((TypeError, IndexError, RuntimeError), match=hint):
        quick_svi(model, x, Y)


def test_labels_that_start_at_one_are_named(ard_prior):
    f = GPPriorBNN(ard_prior, 4, output_dim=2)

    def model(x, y):
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Categorical(logits=f(x)), obs=y)

    with pytest.raises(ValueError, match=r"from 1 to 2, but its classes are .* 0 to 1"):
        quick_svi(model, X, Y.astype(int) + 1)


@pytest.mark.parametrize("batch_size", [None, 3])
def test_a_likelihood_whose_shape_is_a_plain_tuple(batch_size, ard_prior):
    """With its gate at zero, this one is a Poisson."""
    f, gate = GPPriorBNN(ard_prior, 8, name="f"), torch.tensor(1e-12).double()

    def fit(likelihood):
        def model(x, y=None):
            with pyro.plate("data", len(x)):
                pyro.sample("y", likelihood(f(x).exp()), obs=y)

        return quick_svi(model, X, Y, batch_size=batch_size).log_predictive(X, Y)

    inflated = fit(lambda rate: dist.ZeroInflatedPoisson(rate, gate=gate))
    torch.testing.assert_close(inflated, fit(dist.Poisson), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "uint16", "int64"])
def test_a_memory_map_of_codes_still_indexes(dtype, tmp_path):
    def model(group, y):
        level = pyro.sample("level", dist.Normal(0.0, 10.0).expand([2]).to_event(1))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(level[group], 1.0), obs=y)

    np.save(tmp_path / "codes.npy", Y.astype(dtype))
    codes = np.load(tmp_path / "codes.npy", mmap_mode="r"), torch.tensor(Y).long()
    got, wanted = (quick_svi(model, group, Y, batch_size=4).samples for group in codes)
    assert torch.equal(got["level"], wanted["level"])


def test_nanoseconds_that_float64_merges_are_refused():
    def model(t, y):
        pyro.sample("y", dist.Normal((t - t[0]) / 500, 1.0).to_event(1), obs=y)

    with pytest.raises(ValueError, match="float64 merges some"):
        quick_svi(model, 17 * 10**17 + 100 * np.arange(6), Y)


def layer(prior, **options):
    return GPPriorBNN(prior, 4, **options)


def fit(prior, **options):
    return quick_svi(regression(layer(prior)), LINE, LINE.sin(), **options)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda _: activations.MLP(hidden_dims=5), "hidden_dims must be a list"),
        (lambda _: activations.Rational(degrees=3), "degrees must be a list"),
        (lambda _: transfer(rbf(), (0, 1), learn=None), "learn must be a list"),
        (lambda _: HierarchicalGP(None), "kernel must be a GPyTorch"),
        (lambda _: HierarchicalGP(rbf(), lengthscale=dist.Normal(0.0, 1.0)), "needs a positive"),
        (lambda _: HierarchicalGP(rbf(), lengthscale=dist.Chi2(torch.ones(3))), "fits the shape"),
        (lambda _: MarginalNormal(torch.ones(3, 2), torch.ones(4)), r"noise_scale .* broadcast"),
        (lambda _: AutoRealNVP(print, init_loc_fn="a"), "init_loc_fn must be a function"),
        (lambda _: AutoRealNVP(print).quantiles([1.5]), "between 0 and 1"),
        (lambda prior: layer(prior, lengthscale=dist.Poisson(1.0)), "lengthscale is continuous"),
        (lambda prior: fit(prior, batch_size=4, row_args=0), "row_args must be a list"),
        (lambda prior: fit(prior, model_kwargs=[1]), "model_kwargs must be a dictionary"),
        (lambda prior: fit(prior, checkpoint=True), "checkpoint must be the path"),
        (lambda prior: fit(prior).predict(LINE, return_sites=3), "return_sites must be a list"),
    ],
)
def test_an_impossible_option_is_named(mistake, message, rbf_prior):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake(rbf_prior)


def test_integer_features_do_not_round_the_noise():
    assert MarginalNormal(torch.ones(1, 2, dtype=torch.int64), 1.5).variance.item() == 2 + 1.5**2


def test_a_prior_that_cannot_be_drawn_from_is_named():
    def model(y):
        level = pyro.sample("level", dist.ImproperUniform(dist.constraints.real, (), ()))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(level, 1.0), obs=y)

    for run in (quick_svi, quick_nuts):
        with pytest.raises(ValueError, match=r"'level' cannot be drawn from.*mask"):
            run(model, LINE)
