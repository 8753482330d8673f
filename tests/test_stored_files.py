"""What a release wrote, in tests/files/v<version>, must give the values that it gave then."""

import json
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
RECORDED = safetensors.torch.load_file(FOLDER / "values.safetensors")
RECORDED |= safetensors.torch.load_file(stored.FILES / "v2" / "values.safetensors")
# Their release predicted from the prior, so their values are not recorded.
MIGRATED = {"nuts_scoped_marginal", "nuts_two_marginals"}

pytestmark = pytest.mark.filterwarnings("ignore:This prior is not stationary")


def assert_recorded(file, found):
    wanted = {k.partition(" ")[2]: v for k, v in RECORDED.items() if k.startswith(f"{file} ")}
    assert wanted
    torch.testing.assert_close(found, wanted, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("name", stored.PRIORS | stored.NEWER_PRIORS)
def test_priors(name):
    assert_recorded(f"prior_{name}", stored.prior_values(name))


@pytest.mark.parametrize("name", sorted(stored.POSTERIORS.keys() - MIGRATED))
def test_posteriors(name):
    model = stored.POSTERIORS[name][1]()
    posterior = Posterior.load(FOLDER / f"posterior_{name}.safetensors", model)
    assert_recorded(f"posterior_{name}", stored.posterior_values(posterior))


@pytest.mark.filterwarnings(
    "ignore:There are fewer than|On minibatches|The Laplace approx|No sound"
)
@pytest.mark.parametrize("name", stored.CHECKPOINTS)
def test_checkpoints_resume_under_the_guide_that_wrote_them(name, tmp_path, caplog):
    path = shutil.copy(FOLDER / f"checkpoint_{name}.safetensors", tmp_path)
    with caplog.at_level("INFO", "pyro_gpprior"):
        losses = stored.checkpointed(name, path).losses
    assert "resumes from step 4" in caplog.text
    torch.testing.assert_close(losses, RECORDED[f"checkpoint_{name} losses"], rtol=1e-4, atol=0)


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
FILES = [p for p in stored.FILES.glob("v*/*_*") if p.stem.partition("_")[2] not in MIGRATED]


@pytest.mark.parametrize("path", sorted(FILES), ids=lambda path: path.stem)
def test_writing_a_file_again_changes_no_key_or_tensor(path, tmp_path):
    REWRITE[path.stem.partition("_")[0]](path, tmp_path / "copy")
    assert header(tmp_path / "copy") == header(path)
    old, new = map(safetensors.torch.load_file, (path, tmp_path / "copy"))
    # A prior's probe is computed when it is saved, and processors round it differently.
    torch.testing.assert_close(old.pop("probe", 0), new.pop("probe", 0), rtol=0, atol=1e-14)
    torch.testing.assert_close(old, new, rtol=0, atol=0)


def test_an_updated_posterior_knows_its_rows():
    path = stored.FILES / "v2" / "posterior_updated.safetensors"
    model = stored.NEWER_POSTERIORS["updated"][1]()
    assert_recorded(path.stem, stored.posterior_values(Posterior.load(path, model)))
    assert header(path)[1]["beta"] == 2
    with pytest.raises(ValueError, match="has seen 27 rows"):
        Posterior.load(path, model, stored.X, stored.Y)
