"""No call leaves a mark on the process, and a seed repeats a fit."""

import json
import subprocess
import sys
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroParam

from pyro_gpprior import AutoRealNVP, GPPriorBNN
from tests.helpers import marginal, nuts, regression, svi

SHORT_NUTS = {"num_samples": 4, "warmup_steps": 2, "max_tree_depth": 2}
SHORT_SVI = {"num_steps": 4, "num_samples": 4}


@pytest.mark.slow
def test_no_call_changes_global_state(tmp_path):
    """In a new process, where imports are still to happen."""
    command = [sys.executable, "-m", "tests.global_state_script", tmp_path]
    root = Path(__file__).parents[1]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    changes = json.loads(result.stdout)
    assert changes.pop("a control") == ["torch's random state"]
    assert len(changes) > 10 and not any(changes.values()), changes


def fits(prior):
    def layer():
        return GPPriorBNN(prior, 8, name="f", outputscale=PyroParam(torch.tensor(1.0)))

    plain, with_flow = marginal(GPPriorBNN(prior, 8, name="f"), None), regression(layer(), None)
    shared = regression(layer(), None)
    return {
        "nuts": lambda *data, seed: nuts(plain, *data, seed=seed, **SHORT_NUTS),
        "svi": lambda *data, seed: svi(shared, *data, batch_size=8, seed=seed, **SHORT_SVI),
        "flow": lambda *data, seed: svi(
            with_flow, *data, guide=AutoRealNVP(with_flow), seed=seed, **SHORT_SVI
        ),
    }


@pytest.mark.parametrize("name", ["nuts", "svi", "flow"])
@pytest.mark.filterwarnings("ignore:There are fewer than")
def test_a_seed_repeats_a_fit_whatever_ran_between(name, rbf_prior, data, either_param_mode):
    (x, y), fit = data, fits(rbf_prior)[name]
    first = fit(x, y, seed=1)
    before = first.predict(x)
    other_seed = fit(x, y, seed=2)
    fit(x, -y, seed=1)
    pyro.set_rng_seed(5)
    again = fit(x, y, seed=1)
    exactly = {"atol": 0, "rtol": 0}
    torch.testing.assert_close(
        (again.samples, again.params), (first.samples, first.params), **exactly
    )
    torch.testing.assert_close([first.predict(x), again.predict(x)], [before, before], **exactly)
    assert not torch.equal(other_seed.samples["noise"], first.samples["noise"])


@pytest.mark.parametrize("run", [nuts, svi])
def test_labels_are_checked_even_after_zuko_has_turned_checks_off(run, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)

    def model(y):
        logit = pyro.sample("logit", dist.Normal(0.0, 1.0))
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Bernoulli(logits=logit), obs=y)

    with pytest.raises(ValueError, match="support"):
        run(model, torch.tensor([1.0, 2.0]))
    assert not torch.distributions.Distribution._validate_args
