"""What a release wrote, in tests/files/v<version>, must give the values that it gave then."""

import json
import math
import shutil

import pandas as pd
import pyro
import pytest
import safetensors.torch
import torch

from pyro_gpprior import GPPriorBNN, InputWarning, LearnedPrior, Posterior
from pyro_gpprior.io import checkpoint
from tests import stored

FOLDER = stored.FILES / "v1"
NEWER = stored.FILES / "v2"
RECORDED = {
    key: value
    for record in stored.RECORDS
    for key, value in safetensors.torch.load_file(stored.FILES / record).items()
}
# Their release predicted from the prior, so their values are not recorded.
MIGRATED = {"nuts_scoped_marginal", "nuts_two_marginals"}

pytestmark = pytest.mark.filterwarnings("ignore:This prior is not stationary")


SHORT_FITS = pytest.mark.filterwarnings("ignore::pyro_gpprior.PosteriorWarning")


def recorded(file, group=""):
    """A group's values are named ``<group>/<name>``."""
    own = {k.partition(" ")[2]: v for k, v in RECORDED.items() if k.startswith(f"{file} ")}
    found = {k.rpartition("/")[2]: v for k, v in own.items() if k.rpartition("/")[0] == group}
    assert found
    return found


def assert_recorded(file, found):
    wanted = {k.partition(" ")[2]: v for k, v in RECORDED.items() if k.startswith(f"{file} ")}
    wanted = {k: v for k, v in wanted.items() if not k.startswith(("updated/", "weights/"))}
    assert wanted
    torch.testing.assert_close(found, wanted, rtol=1e-6, atol=1e-7)


def rms(values):
    return float(values.square().mean().sqrt())


def assert_near(found, wanted, draws, bias=0.0, factor=1.0):
    """Two sets of ``draws``, whose means may also differ by ``bias`` sds, and sds by ``factor``.

    By chance, their means differ by sqrt(2 / draws) sds, and their log sds by sqrt(1 / draws).
    Three times that is allowed.
    """
    assert rms((found["mean"] - wanted["mean"]) / wanted["sd"]) < bias + 3 * (2 / draws) ** 0.5
    assert rms((found["sd"] / wanted["sd"]).log()) < math.log(factor) + 3 / draws**0.5


def exact_moments(covariances):
    """Of the function at the rows, over equally likely covariances and a half-normal noise."""
    noise = torch.linspace(0.02, 2, 100, dtype=torch.float64)
    covariance = torch.stack(covariances).detach()[:, None]
    spread = covariance + noise[:, None, None] ** 2 * torch.eye(len(stored.X))
    evidence = torch.distributions.MultivariateNormal(0 * stored.Y, spread).log_prob(stored.Y)
    weights = (evidence - noise**2 / 2).flatten().softmax(0)
    gain = torch.linalg.solve(spread, covariance.expand_as(spread)).mT
    means = (gain @ stored.Y).flatten(0, 1)
    variances = (covariance - gain @ covariance).diagonal(0, -2, -1).flatten(0, 1)
    mean = weights @ means
    return {"mean": mean, "sd": (weights @ (variances + (means - mean) ** 2)).sqrt()}


def copied(name, tmp_path):
    folder = FOLDER if name in stored.CHECKPOINTS else NEWER
    return shutil.copy(folder / f"checkpoint_{name}.safetensors", tmp_path)


def resumed_moments(name, tmp_path):
    posterior = stored.checkpointed(name, copied(name, tmp_path))
    assert posterior.losses.isfinite().all()
    return stored.moments(stored.function_at(posterior, stored.X))


@pytest.mark.parametrize("name", stored.PRIORS | stored.NEWER_PRIORS)
def test_priors(name):
    assert_recorded(f"prior_{name}", stored.prior_values(name))


@pytest.mark.parametrize("name", sorted(stored.POSTERIORS.keys() - MIGRATED))
def test_posteriors(name):
    model = stored.POSTERIORS[name][1]()
    posterior = Posterior.load(FOLDER / f"posterior_{name}.safetensors", model)
    assert_recorded(f"posterior_{name}", stored.posterior_values(posterior))


@pytest.mark.parametrize("name", stored.LATER_POSTERIORS)
def test_later_posteriors(name):
    model = stored.LATER_POSTERIORS[name][1]()
    posterior = Posterior.load(NEWER / f"posterior_{name}.safetensors", model)
    assert_recorded(f"posterior_{name}", stored.posterior_values(posterior))


def test_a_prior_of_named_terms():
    assert header(stored.FILES / "v3" / "prior_terms.safetensors")[0] == "3"
    assert_recorded("prior_terms", stored.prior_values("terms"))
    assert GPPriorBNN(stored.prior_named("terms")).components(stored.X)._fields == ("line", "curve")


@pytest.mark.parametrize("name", stored.THIRD_POSTERIORS)
def test_posteriors_of_version_3(name):
    model = stored.THIRD_POSTERIORS[name][1]()
    posterior = Posterior.load(stored.FILES / "v3" / f"posterior_{name}.safetensors", model)
    assert_recorded(f"posterior_{name}", stored.posterior_values(posterior))


@pytest.mark.parametrize("form", [stored.observed, stored.marginal])
def test_a_new_posterior_of_no_width_loads_but_not_under_the_former_default(form, tmp_path):
    posterior = stored.svi(form(stored.no_width(lengthscale=stored.SCALE)))
    posterior.save(path := tmp_path / "posterior")
    loaded = Posterior.load(path, form(stored.no_width(lengthscale=stored.SCALE)))
    found, wanted = map(stored.posterior_values, (loaded, posterior))
    assert "f.value" in wanted
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    with pytest.raises(ValueError, match="layer"):
        Posterior.load(path, form(stored.layer("plain", 256, lengthscale=stored.SCALE)))


@pytest.mark.parametrize("name", ["to_update_auto", "to_update_frozen"])
def test_a_loaded_posterior_takes_new_rows(name):
    path, model = NEWER / f"posterior_{name}.safetensors", stored.LATER_POSTERIORS[name][1]()
    posterior = Posterior.load(path, model, stored.X, stored.Y)
    wanted, before = recorded(path.stem, "updated"), stored.function_at(posterior, stored.NEW)
    assert_near(stored.updated_values(posterior), wanted, len(before))
    with pytest.raises(AssertionError):
        assert_near(stored.moments(before), wanted, len(before))


@SHORT_FITS
@pytest.mark.parametrize("name", sorted(stored.USERS_GUIDES))
def test_a_checkpoint_of_the_users_guide_repeats_its_losses(name, tmp_path, caplog):
    wanted = RECORDED[f"checkpoint_{name} losses"]
    with caplog.at_level("INFO", "pyro_gpprior"):
        losses = stored.checkpointed(name, copied(name, tmp_path)).losses
    assert f"resumes from step {len(wanted) // 2}" in caplog.text
    # The guide beneath this flow is now another approximation, so only the stored half repeats.
    steps = len(wanted) // 2 if name == "flow_over_variational" else len(wanted)
    assert len(losses) == len(wanted)
    torch.testing.assert_close(losses[:steps], wanted[:steps], rtol=1e-4, atol=0)


@SHORT_FITS
@pytest.mark.parametrize("name", stored.NEWER_CHECKPOINTS)
def test_a_checkpoint_ends_near_the_posterior_that_it_gave(name, tmp_path):
    """Another approximation may differ from the recorded one, by less than its uncertainty."""
    found, wanted = resumed_moments(name, tmp_path), recorded(f"checkpoint_{name}")
    if name == "learned":
        # It was written under lowered thresholds, so the call now takes another method. The
        # function behind the rows is the judge: the error is below the noise, and near the sd.
        truth = (2 * stored.X).sin().sum(1)
        assert rms(found["mean"] - truth) < 0.2 / 2**0.5
        assert 1 / 3 < rms((found["mean"] - truth) / found["sd"]) < 3
    else:
        assert_near(found, wanted, stored.DRAWS, bias=0.5, factor=1.25)


@SHORT_FITS
@pytest.mark.parametrize("name", ["laplace", "running_laplace", "full_rank", "scoped"])
def test_a_checkpoint_of_eight_steps_ends_near_the_exact_posterior(name, tmp_path):
    """The call now takes nested inference, with the layer frozen."""
    scales = stored.SCALE.icdf((torch.arange(40.0).double() + 0.5) / 40)
    changes = [{"lengthscale": scale} for scale in scales] if name == "laplace" else [{}]
    f = stored.layer("plain", **stored.FROZEN)
    wanted = exact_moments([f.covariance(stored.X, **change) for change in changes])
    assert_near(resumed_moments(name, tmp_path), wanted, stored.DRAWS, bias=0.5, factor=1.5)


@SHORT_FITS
def test_a_checkpoint_of_sampled_hidden_weights_halves_the_priors_error(tmp_path):
    """Eight steps of a plain Gaussian guide end too far from the posterior to ask for more."""
    assert rms(resumed_moments("mean_field", tmp_path)["mean"] - stored.Y) < rms(stored.Y) / 2


@SHORT_FITS
def test_a_checkpoint_without_latents_ends_nearer_the_least_squares_slope(tmp_path):
    path, x = copied("likelihood", tmp_path), stored.X[:, 0]
    best, halfway = x @ stored.Y / (x @ x), checkpoint.read(path).training.current.parameters
    slope = stored.checkpointed("likelihood", path).params["slope"]
    assert (slope - best).abs() < (halfway["slope"] - best).abs()


@SHORT_FITS
@pytest.mark.parametrize("name", stored.CHECKPOINTS | stored.NEWER_CHECKPOINTS)
def test_a_checkpoint_still_knows_its_data(name, tmp_path):
    """A fit that ignored the file would end as soundly."""
    y = stored.waves(400)["y"] if name == "learned" else stored.Y
    with pytest.raises(ValueError, match="other data"):
        stored.checkpointed(name, copied(name, tmp_path), y=y + 0.01)


@pytest.mark.parametrize("name", stored.GUIDES)
def test_a_flows_state_dict_brings_the_guide_beneath_it(name):
    path, guide = NEWER / f"guide_{name}.safetensors", stored.NEWER_CHECKPOINTS[name]()[1]["guide"]
    guide.load_state_dict(safetensors.torch.load_file(path))
    assert_near(stored.guide_draws(guide), recorded(path.stem, "weights"), stored.DRAWS)
    assert_recorded(path.stem, stored.guide_values(guide))


def test_a_marginals_weights_that_were_saved_without_their_scope_are_found():
    path, prior = FOLDER / "posterior_nuts_scoped_marginal.safetensors", stored.prior_named("plain")
    weights = safetensors.torch.load_file(path)["samples/f.output_weight"]
    f = GPPriorBNN(prior, 6, **stored.FROZEN)
    wanted = torch.stack([pyro.condition(f, {"bnn.output_weight": w})(stored.NEW) for w in weights])
    posterior = Posterior.load(path, stored.POSTERIORS["nuts_scoped_marginal"][1]())
    torch.testing.assert_close(posterior.predict(stored.NEW)["arm/f.value"], wanted)


def test_a_scope_whose_weights_were_never_saved_says_so():
    path = FOLDER / "posterior_nuts_two_marginals.safetensors"
    with pytest.warns(UserWarning, match="'a/f'") as caught:
        drawn = Posterior.load(path, stored.POSTERIORS["nuts_two_marginals"][1]()).predict(stored.X)
    assert "ignore the data" in str(caught[-1].message) and "a/f.value" not in drawn
    assert (drawn["b/f.value"].mean(0) - stored.Y).square().mean() < stored.Y.var() / 2


def test_a_posterior_of_version_2():
    path = stored.FILES / "v2" / "posterior_own_site.safetensors"
    posterior = Posterior.load(path, stored.with_a_site_named_like_a_weight())
    assert header(path)[0] == "2" and "f.hidden_bias (24 values)" in posterior.summary().index
    assert_recorded(path.stem, stored.posterior_values(posterior))


def test_a_posterior_with_labels_options_and_modules():
    path = stored.FILES / "v2" / "posterior_as_fitted.safetensors"
    posterior = Posterior.load(path, stored.with_a_module_and_options())
    with pytest.warns(InputWarning, match=r"arguments \['group'\]"):
        assert_recorded(path.stem, stored.posterior_values(posterior))
    swapped = pd.DataFrame(stored.NEW.flip(1), columns=["b", "a"])
    found = posterior.predict(swapped, model_kwargs={"group": None})["mean"]
    torch.testing.assert_close(found, RECORDED[f"{path.stem} mean"])


def header(path):
    with safetensors.safe_open(path, "pt") as file:
        return file.metadata()["version"], json.loads(file.metadata()["description"])


REWRITE = {
    "prior": lambda path, copy: LearnedPrior.load(path).save(copy),
    "posterior": lambda path, copy: Posterior.load(path, print).save(copy),
    "checkpoint": lambda path, copy: checkpoint.write(copy, checkpoint.read(path)),
}
FILES = [
    path
    for kind in REWRITE
    for path in stored.FILES.glob(f"v*/{kind}_*")
    if path.stem.partition("_")[2] not in MIGRATED
]


@pytest.mark.parametrize("path", sorted(FILES), ids=lambda path: path.stem)
def test_writing_a_file_again_loses_no_key_or_tensor(path, tmp_path):
    """The copy may be of a later version, which adds to them."""
    REWRITE[path.stem.partition("_")[0]](path, tmp_path / "copy")
    old, new = header(path)[1], header(tmp_path / "copy")[1]
    if path.stem.startswith("checkpoint"):
        old, new = (dict(one["dict"]) for one in (old, new))
    assert {key: new[key] for key in old} == old
    old, new = map(safetensors.torch.load_file, (path, tmp_path / "copy"))
    # A prior's probe is computed when it is saved, and processors round it differently.
    torch.testing.assert_close(old.pop("probe", 0), new.pop("probe", 0), rtol=0, atol=1e-14)
    torch.testing.assert_close({key: new[key] for key in old}, old, rtol=0, atol=0)


def test_an_updated_posterior_knows_its_rows():
    path = stored.FILES / "v2" / "posterior_updated.safetensors"
    model = stored.NEWER_POSTERIORS["updated"][1]()
    assert_recorded(path.stem, stored.posterior_values(Posterior.load(path, model)))
    assert header(path)[1]["beta"] == 2
    with pytest.raises(ValueError, match="has seen 27 rows"):
        Posterior.load(path, model, stored.X, stored.Y)
