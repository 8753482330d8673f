"""Files of every format version must open whole and mean what they meant when written.

The files in tests/files are never rewritten. A new format version adds its own.
"""

import json
import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import safetensors.torch
import torch

from pyro_gpprior import AutoRealNVP, GPPriorBNN, LearnedPrior, Posterior
from pyro_gpprior.io import checkpoint, container
from tests.helpers import marginal, normal_mean, nuts, regression, svi
from tests.infer.test_training import ADAM, Crash, acting_at, crash

FILES = Path(__file__).parent / "files"
X = torch.tensor([-1.0, 0.3, 2.0], dtype=torch.float64)
FOUR_STEPS = {"num_steps": 4, "num_samples": 1} | ADAM


def model_for(prior):
    f = GPPriorBNN(prior, 24, name="f", freeze_hidden=True, alpha=dist.Uniform(1.0, 3.0))
    return marginal(f, noise=None)


@pytest.mark.parametrize("version", [1])
def test_old_files_give_the_recorded_values(version):
    recorded = json.loads((FILES / f"values_v{version}.json").read_text())
    prior = LearnedPrior.load(FILES / f"prior_v{version}.safetensors")
    posterior = Posterior.load(FILES / f"posterior_v{version}.safetensors", model_for(prior))
    found = {
        "covariance": prior.covariance(X, alpha=2.5),
        "function": prior.evaluate(X, torch.linspace(-1, 1, prior.weight_dist(4).event_shape[0])),
        "prediction": posterior.predict(X)["f.value"],
    }
    for name, value in found.items():
        assert torch.allclose(value, torch.tensor(recorded[name]).double(), atol=1e-5), name
    assert prior.report.relative_error == recorded["relative_error"]
    assert "diverging" in posterior.to_arviz().sample_stats


def checkpointed_fit(guide, path, action=None):
    """Twelve steps. The stored files were interrupted after six."""
    prior = LearnedPrior.load(FILES / "matern_v1.safetensors")
    model = regression(GPPriorBNN(prior, 6, name="f", freeze_hidden=True), noise=None)
    options = {"batch_size": 2, "validation": (X, X), "patience": 12}
    if guide == "flow":
        options["guide"] = AutoRealNVP(model, num_transforms=1, hidden_dim=2)
    model = acting_at(*action, model) if action else model
    return svi(model, X, X, num_steps=12, num_samples=2, checkpoint=path, **options)


def test_an_old_checkpoint_of_the_users_guide_resumes_where_it_stopped(tmp_path):
    recorded = json.loads((FILES / "values_v1.json").read_text())["flow losses"]
    path = shutil.copy(FILES / "checkpoint_flow_v1.safetensors", tmp_path)
    losses = checkpointed_fit("flow", path, action=(7, crash)).losses
    assert len(losses) == 12 and losses[:6].tolist() == recorded


def test_an_old_checkpoint_of_the_default_method_starts_todays(tmp_path, caplog):
    recorded = json.loads((FILES / "values_v1.json").read_text())["default losses"]
    path = shutil.copy(FILES / "checkpoint_default_v1.safetensors", tmp_path)
    assert checkpoint.read(path).training.losses.float().tolist() == recorded
    with caplog.at_level("INFO", "pyro_gpprior"):
        found = checkpointed_fit("default", path).samples
    assert "starts its present method" in caplog.text
    torch.testing.assert_close(found, checkpointed_fit("default", None).samples, rtol=0, atol=0)


def test_a_frozen_draw_never_moves():
    recorded = json.loads((FILES / "values_v1.json").read_text())["frozen"]
    f = GPPriorBNN(LearnedPrior.load(FILES / "matern_v1.safetensors"), 6, freeze_hidden=True)
    found = pyro.condition(f, {"bnn.output_weight": torch.linspace(-1, 1, 6)})(X)
    assert torch.allclose(found, torch.tensor(recorded).double(), atol=1e-5)


def predict_and_resume(folder, device="cpu", dtype=torch.float64):
    f = GPPriorBNN(LearnedPrior.load(folder / "prior"), 6, name="f", lengthscale=0.7)
    model = regression(f.to(device, dtype), noise=None)
    x = X.to(device, dtype)
    mean = Posterior.load(folder / "posterior", model, device=device).predict(x)["mean"]
    return mean, lambda: resumable(folder, acting_at(3, crash, normal_mean), x).losses


def resumable(folder, model, y):
    return svi(model, y, checkpoint=folder / "fit", checkpoint_every=2, **FOUR_STEPS)


@pytest.fixture
def expected(matern_prior, tmp_path):
    """Saves a file of each format, and gives what ``predict_and_resume`` should find in them."""
    matern_prior.save(tmp_path / "prior")
    model = regression(GPPriorBNN(matern_prior, 6, name="f", lengthscale=0.7).double(), noise=None)
    posterior = svi(model, X, X, num_steps=1, num_samples=2)
    posterior.save(tmp_path / "posterior")
    with pytest.raises(Crash):
        resumable(tmp_path, acting_at(4, crash, normal_mean), X)
    return posterior.predict(X)["mean"], svi(normal_mean, X, **FOUR_STEPS).losses


@pytest.mark.slow
def test_every_format_loads_in_a_new_process(expected, tmp_path):
    script = (
        "from tests.test_saved_files import *\n"
        "mean, resume = predict_and_resume(Path(sys.argv[1]))\n"
        "print(json.dumps([mean.tolist(), resume().tolist()]))"
    )
    command = [sys.executable, "-c", script, tmp_path]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[1])
    assert json.loads(printed) == [value.tolist() for value in expected]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_every_format_loads_on_another_device(expected, tmp_path):
    mean, resume = predict_and_resume(tmp_path, "cuda")
    assert mean.is_cuda and torch.allclose(mean.cpu(), expected[0], atol=1e-5)
    losses = resume()  # Another device draws other numbers from here on.
    assert len(losses) == 4 and torch.equal(losses[:2], expected[1][:2])


def test_every_format_loads_in_the_same_process(expected, tmp_path):
    mean, resume = predict_and_resume(tmp_path)
    assert torch.equal(mean, expected[0]) and torch.equal(resume(), expected[1])


def test_another_dtype_predicts_but_does_not_resume(expected, tmp_path):
    mean, _ = predict_and_resume(tmp_path, dtype=torch.float32)
    assert mean.dtype == torch.float32 and torch.allclose(mean.double(), expected[0], atol=1e-4)

    def in_double(y):
        mu = pyro.sample("mu", dist.Normal(y.new_zeros(()), 1.0))
        pyro.sample("y", dist.Normal(mu, 1.0).expand([3]).to_event(1), obs=y)

    with pytest.raises(ValueError, match=r"'mu' in torch.float32, not torch.float64"):
        resumable(tmp_path, in_double, X)


STORED = {"prior": "prior", "posterior": "posterior", "checkpoint": "checkpoint_default"}
GONE = object()


def load(kind, path, model=lambda *_: None):
    if kind == "checkpoint":
        return checkpoint.read(path)
    return LearnedPrior.load(path) if kind == "prior" else Posterior.load(path, model)


def content_of(kind):
    """A stored file as one tree, with the tensors that it names apart under ``tensors``."""
    with container.reading(FILES / f"{STORED[kind]}_v1.safetensors", kind, 1) as found:
        _, tree, tensors = found
        return (
            checkpoint.unpack(tree, tensors)
            if kind == "checkpoint"
            else tree | {"tensors": tensors}
        )


def edited(kind, changes, path):
    """A stored file with other values at some places, and a valid checksum."""
    tree = content_of(kind)
    for place, value in changes.items():
        *keys, last = [int(k) if k.isdigit() else k for k in place.split()]
        parent = tree
        for key in keys:
            parent = parent[key]
        if value is GONE:
            del parent[last]
        else:
            parent[last] = value
    tensors = tree.pop("tensors", {})
    container.write(
        path, kind, 1, checkpoint.pack(tree, tensors) if kind == "checkpoint" else tree, tensors
    )
    return path


def activation(name, **options):
    return {"units 0 activation": {"name": name, "options": options}}


HUGE, NAN = 10**12, torch.tensor(math.nan).double()
FACTOR, ADAM = "blocks 0 factors 0", "training optimiser AutoMultivariateNormal.loc"
MALFORMED = {
    "prior": [
        ({"input_dim": HUGE}, "<= 16777216.*input_dim"),
        ({"input_dim": "1"}, "`int`, got `str`.*input_dim"),
        ({"input_dim": True}, "`int`, got `bool`"),
        ({"units": GONE}, "missing .* `units`"),
        ({"extra": 1}, "unknown field `extra`"),
        (activation("periodic", num_terms=HUGE), "more parameters than are stored"),
        (activation("pwl", num_knots=HUGE), "more parameters"),
        (activation("rational", degrees=[1, HUGE]), "more parameters"),
        (activation("mlp", hidden_dims=[6, 6]), "more parameters"),
        (activation("mlp", hidden_dims=[1] * 9), "more parameters"),
        (activation("periodic", num_terms=5), "its options give"),
        (activation("relu", inplace=1), "has the options"),
        (activation("os.system", command="exit"), "no activation 'os.system'"),
        ({f"{FACTOR} unit": -1}, "units do not match"),
        ({f"{FACTOR} columns": [HUGE]}, "columns of RQ"),
        ({f"{FACTOR} kind": "other"}, "Unknown kind"),
        ({f"{FACTOR} centre": [math.nan]}, "not finite"),
        ({f"{FACTOR} spread": [0.0]}, "not finite"),
        ({f"{FACTOR} reach": math.nan}, "> 0.*reach"),
        ({f"{FACTOR} roles lengthscale name": "other"}, "'other' is missing"),
        ({"blocks 1 factors": content_of("prior")["blocks"][1]["factors"] * 2048}, "4097 factors"),
        ({"hypernetwork ranges 0 1": [3.0, 1.0]}, "ranges from 3.0 to 1.0"),
        ({"hypernetwork shaped 0 0": -1}, "unknown unit"),
        ({"report _divergences": []}, "report does not fit"),
        ({"tensors probe": GONE}, "'probe' is missing"),
        ({"tensors probe": torch.zeros(3, 23).double()}, "values differ"),
        ({"tensors shaped/0/1": torch.empty(0, HUGE)}, "finite real numbers"),
        ({"tensors shaped/0/1": torch.ones(3, 3)}, "cannot be multiplied"),
        ({"tensors shaped/0/1": torch.ones(2, 129, 32)}, "not a matrix"),
        ({"tensors hyperparameters/alpha": torch.ones(2)}, "not one number"),
        ({"tensors hyperparameters/outputscale": -torch.ones(())}, "variance of RQ"),
        ({"tensors hyperparameters/variance": torch.ones(2)}, "do not fit its 1 column"),
        ({"tensors units/1/hidden_weight": torch.ones(2, 1)}, "hidden_weight has shape"),
        ({"tensors units/1/hidden_weight": torch.ones(5)}, "do not fit its 1 column"),
        ({"tensors units/1/output_weight": NAN}, "finite real numbers"),
        ({"tensors task_root": torch.ones(9, 1)}, "not square"),
        ({"tensors other": torch.ones(1)}, "stray tensor"),
    ],
    "posterior": [
        ({"num_chains": HUGE}, "4 draws in 1000000000000 chain"),
        ({"num_chains": 3}, "4 draws in 3 chain"),
        ({"num_chains": GONE}, "missing .* `num_chains`"),
        ({"num_draws": HUGE}, "declares 1000000000000 draws"),
        ({"num_draws": 8}, "for 8 draws"),
        ({"fingerprints": ["f"]}, "got `array`.*fingerprints"),
        ({"local_latents": ["z"]}, "has no draws"),
        ({"validation_losses": [[1]]}, "of length 2.*validation_losses"),
        ({"skeleton 0 1 shape": [HUGE]}, "argument 0 is declared"),
        ({"skeleton 0 1 shape": [0, HUGE]}, "argument 0 is declared"),
        ({"skeleton 0 1 dtype": "onnx"}, "argument 0 is declared"),  # torch.onnx would be imported.
        ({"statistics 0": GONE, "tensors statistics/diverging": GONE}, "lacks NUTS statistics"),
        ({"samples 0": GONE}, "stray tensors"),
        ({"tensors samples/noise": GONE}, "'samples/noise' is missing"),
        ({"tensors samples/noise": NAN.expand(4)}, "'noise' holds NaN"),
    ],
    "checkpoint": [
        ({"settings seed": GONE}, "missing .* `seed`"),
        ({"probe latents noise": 1.0}, "`Tensor`, got `float`"),
        ({"training schedule end": HUGE}, "do not fit its Schedule"),
        ({"training schedule peak": math.nan}, "do not fit its Schedule"),
        ({"training losses": torch.empty(HUGE, 0)}, "do not fit its Schedule"),
        ({"training losses": NAN.expand(6)}, "losses hold NaN"),
        ({"training validation_losses": {}}, "has no score"),
        ({"training best laplace": None}, "lacks a Laplace state"),
        ({"training best parameters": {}}, "best state"),
        ({"training current laplace precision": torch.ones(1, 1)}, "precision is"),
        ({"training current parameters AutoMultivariateNormal.loc": NAN.expand(1)}, "holds NaN"),
        ({"training drift totals": {"AutoMultivariateNormal.loc": torch.ones(1)}}, "misshapen"),
        ({f"{ADAM} exp_avg": torch.empty(0)}, r"exp_avg is .* \(0,\), not .* \(1,\)"),
        ({f"{ADAM} exp_avg": GONE}, "missing .* `exp_avg`"),
    ],
}


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        pytest.param(kind, changes, cause, id=f"{kind} {next(iter(changes))}")
        for kind, cases in MALFORMED.items()
        for changes, cause in cases
    ],
)
def test_malformed_content_is_named(kind, changes, cause, tmp_path):
    with pytest.raises(ValueError, match=f"edited is not a valid {kind}: .*{cause}.*save it again"):
        load(kind, edited(kind, changes, tmp_path / "edited"))


@pytest.mark.parametrize("kind", STORED)
@pytest.mark.parametrize(
    "text", ["", "{", "null", "[]", "{}", pytest.param("[" * 10**5, id="deep")]
)
def test_a_description_of_nothing_is_named(kind, text, tmp_path):
    header = {
        "format": f"pyro_gpprior.{kind}",
        "version": "1",
        "sha256": container.digest(text, {}),
    }
    safetensors.torch.save_file({}, tmp_path / "edited", header | {"description": text})
    with pytest.raises(ValueError, match=f"edited is not a valid {kind}"):
        load(kind, tmp_path / "edited")


@pytest.mark.parametrize(
    ("argument", "runs"),
    [
        ({"shape": [1000, 8], "dtype": "int64"}, 1),
        ({"shape": [10**6], "dtype": "float32"}, 0),
        ({"shape": [10**4, 10**4], "dtype": "float32"}, 0),
        (HUGE, 0),
    ],
)
def test_loading_never_runs_the_model_on_large_arguments(argument, runs, tmp_path):
    calls, path = [], edited("posterior", {"skeleton 0 1": argument}, tmp_path / "edited")
    load("posterior", path, lambda *args: calls.append(None))
    assert len(calls) == runs


def test_a_posterior_that_would_not_load_is_not_saved(tmp_path):
    posterior = load("posterior", FILES / "posterior_v1.safetensors")
    posterior.samples["noise"][0] = math.nan
    with pytest.raises(ValueError, match="'noise' holds NaN"):
        posterior.save(tmp_path / "posterior")
    assert not list(tmp_path.iterdir())


def test_numpy_integers_serve_as_counts(tmp_path):
    two, y = np.int64(2), torch.ones(3)
    fits = [
        svi(normal_mean, y, num_steps=two, num_samples=two, checkpoint=tmp_path / "checkpoint"),
        svi(
            normal_mean,
            y,
            num_steps=two,
            batch_size=two,
            checkpoint=tmp_path / "of batches",
            num_samples=two,
        ),
        nuts(normal_mean, y, num_samples=two, warmup_steps=two, num_chains=two, max_tree_depth=two),
    ]
    for fit in fits:
        fit.save(tmp_path / "fit")
        loaded = Posterior.load(tmp_path / "fit", normal_mean)
        assert torch.equal(loaded.samples["mu"], fit.samples["mu"])
