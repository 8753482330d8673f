"""Stopping, resuming and failing."""

import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoDelta, AutoNormal, init_to_mean
from pyro.nn import PyroParam
from torch.utils.data import DataLoader, TensorDataset

from pyro_gpprior import AutoRealNVP, GPPriorBNN, Posterior
from pyro_gpprior.infer.data.feed import Feed
from pyro_gpprior.infer.data.ranks import Ranks
from pyro_gpprior.infer.nested.optimise import Search
from pyro_gpprior.infer.training.resume import checksum
from pyro_gpprior.program.arguments import Arguments
from tests.helpers import normal_mean, regression, slow, svi


class Crash(Exception):
    pass


def acting_at(count, action, model):
    """The model, which runs ``action`` once, in the ``count``-th training step of its process."""
    steps = []

    def wrapped(*args, **kwargs):
        frame = sys._getframe()
        while frame and frame.f_code.co_name != "_take_step":
            frame = frame.f_back
        if frame and frame not in steps[-1:]:
            steps.append(frame)
            if len(steps) == count:
                action()
        return model(*args, **kwargs)

    return wrapped


def crash():
    raise Crash


def interrupt():
    signal.raise_signal(signal.SIGINT)


def scheduler():
    options = {"optimizer": torch.optim.Adam, "optim_args": {"lr": 0.05}, "milestones": [5, 20]}
    return pyro.optim.MultiStepLR(options)


# The least that asks for stochastic gradients, with the runner's own guide and optimiser.
ADAM = {"anneal_steps": 1}
BY_EITHER_METHOD = pytest.mark.parametrize("options", [{}, ADAM], ids=["search", "Adam"])
CASES = {
    "conditional": lambda model, x, y: ((x, y), ADAM),
    "batches": lambda model, x, y: ((x, y), {"batch_size": 7, "anneal_steps": 20}),
    "flow": lambda model, x, y: ((x, y), {"batch_size": 7, "guide": AutoRealNVP(model)}),
    "scheduler": lambda model, x, y: ((x, y), {"guide": AutoNormal(model), "optim": scheduler()}),
    "validation": lambda model, x, y: ((x, y), ADAM | {"validation": (x, -y), "patience": 12}),
    "loader": lambda model, x, y: (
        (DataLoader(TensorDataset(x, y), 7, True, generator=torch.Generator().manual_seed(3)),),
        ADAM,
    ),
}


@pytest.mark.filterwarnings("ignore:There are fewer than")
@pytest.mark.parametrize("case", [slow(c) if c in ("conditional", "flow") else c for c in CASES])
def test_a_resumed_fit_reaches_the_same_result(rbf_prior, data, tmp_path, case):
    def fit(action=None, at=0, **options):
        f = GPPriorBNN(rbf_prior, 6, name="f", outputscale=PyroParam(2.0))
        model = regression(f, noise=None)
        args, own = CASES[case](model, *data)
        model = acting_at(at, action, model) if action else model
        return svi(model, *args, num_steps=24, num_samples=3, **own, **options)

    whole, saving = fit(), {"checkpoint": tmp_path / "fit", "checkpoint_every": 4}
    with pytest.raises(Crash):
        fit(crash, 7, **saving)
    with pytest.warns(UserWarning, match="Interrupted at step 9 of 24"):
        assert len(fit(interrupt, 5, **saving).losses) == 4 + 5
    for resumed in (fit(**saving), fit(crash, 1, **saving)):
        assert torch.equal(resumed.losses, whole.losses)
        assert resumed.validation_losses == whole.validation_losses
        assert torch.equal(resumed.params["f.outputscale"], whole.params["f.outputscale"])
        assert {"noise", "f.output_weight"} <= whole.samples.keys()
        torch.testing.assert_close(resumed.samples, whole.samples, rtol=0, atol=0)


def after_a_search_step(patch, action):
    update = Search._update
    patch.setattr(Search, "_update", lambda *args: (update(*args), action()))


@pytest.mark.parametrize("width", [None, 32])
def test_a_resumed_search_reaches_the_same_result(rbf_prior, data, tmp_path, monkeypatch, width):
    def fit(action=None, **options):
        f = GPPriorBNN(rbf_prior, width, name="f", outputscale=PyroParam(2.0))
        with monkeypatch.context() as patch:
            if action:
                after_a_search_step(patch, action)
            return svi(regression(f, noise=None), *data, num_samples=3, validation=data, **options)

    whole, saving = fit(), {"checkpoint": tmp_path / "fit"}
    with pytest.raises(Crash):
        fit(crash, **saving)
    with pytest.warns(UserWarning, match="Interrupted during the search"):
        unfinished = fit(interrupt, **saving)
    assert len(unfinished.losses) < len(whole.losses)
    assert unfinished.predict(data[0])["y"].isfinite().all() and "unfinished" not in whole.method
    for resumed in (fit(**saving), fit(crash, **saving)):
        assert torch.equal(resumed.losses, whole.losses)
        assert resumed.validation_losses == whole.validation_losses
        assert torch.equal(resumed.params["f.outputscale"], whole.params["f.outputscale"])
        assert {"noise", "f.output_weight"} <= whole.samples.keys()
        torch.testing.assert_close(resumed.samples, whole.samples, rtol=0, atol=0)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
@pytest.mark.parametrize(("name", "steps_kept"), [("SIGKILL", 10), ("SIGTERM", 14)])
@pytest.mark.slow
def test_a_killed_process_leaves_a_checkpoint(tmp_path, name, steps_kept):
    options = {"num_steps": 30, "batch_size": 4, "num_samples": 2, "checkpoint_every": 10}
    script = (
        "from tests.infer.test_training import *\n"
        f"model = acting_at(14, lambda: os.kill(os.getpid(), signal.{name}), normal_mean)\n"
        f"svi(model, torch.arange(9.0), checkpoint={str(tmp_path / 'fit')!r}, **{options})"
    )
    killed = subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2])
    assert killed.returncode == -getattr(signal, name)
    model = acting_at(30 - steps_kept + 1, crash, normal_mean)
    resumed = svi(model, torch.arange(9.0), checkpoint=tmp_path / "fit", seed=None, **options)
    assert torch.equal(resumed.losses, svi(normal_mean, torch.arange(9.0), **options).losses)


def wide_mean(y):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    with pyro.plate("rows", len(y)):
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)


CHANGES_UNDER_ANY_METHOD = [
    ({"beta": 0.5}, r"other beta \(1.0, not 0.5\)"),
    ({"seed": 1}, "other seed"),
    ({"y": torch.ones(6)}, "other rows"),
    ({"y": torch.ones(5).index_fill(0, torch.tensor(2), -1)}, "other data"),
    ({"model": wide_mean}, "another model at the site 'mu'"),
]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *CHANGES_UNDER_ANY_METHOD,
        ({"optim": pyro.optim.Adam({"lr": 0.2})}, "other optim"),
        ({"validation": (torch.zeros(2),)}, "other validation"),
        ({"guide": AutoDelta(normal_mean)}, "other guide"),
    ],
)
def test_another_fits_checkpoint_is_refused_and_kept(tmp_path, change, message):
    def fit(model=normal_mean, y=torch.ones(5), **options):  # noqa: B008
        usual = {"optim": pyro.optim.Adam({"lr": 0.1}), "validation": (torch.ones(2),)}
        saving = {"checkpoint": tmp_path / "fit", "num_steps": 2, "num_samples": 1}
        svi(model, y, batch_size=2, **saving, **usual | options)

    fit()
    before = (tmp_path / "fit").read_bytes()
    with pytest.raises(ValueError, match=message):
        fit(**change)
    assert (tmp_path / "fit").read_bytes() == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *CHANGES_UNDER_ANY_METHOD,
        ({"guide": AutoDelta(normal_mean)}, "other guide"),
    ],
)
def test_another_searchs_checkpoint_is_refused_and_kept(tmp_path, change, message):
    def fit(model=normal_mean, y=torch.ones(5), **options):  # noqa: B008
        svi(model, y, checkpoint=tmp_path / "fit", num_samples=1, **options)

    fit()
    before = (tmp_path / "fit").read_bytes()
    with pytest.raises(ValueError, match=message):
        fit(**change)
    assert (tmp_path / "fit").read_bytes() == before


def test_repeating_a_finished_call_with_the_same_objects_changes_nothing(tmp_path):
    def dropping(y):
        normal_mean(torch.nn.functional.dropout(y))

    options = {"guide": AutoNormal(dropping), "optim": pyro.optim.Adam({"lr": 0.1})}
    options |= {"checkpoint": tmp_path / "fit", "num_steps": 3, "num_samples": 2}
    first, again = (svi(dropping, torch.ones(50), **options).samples["mu"] for _ in range(2))
    assert torch.equal(first, again)


def test_the_checksum_ignores_the_order_of_the_rows_but_not_their_pairing():
    def of(x, y):
        return checksum(Feed(None, Arguments.of((x, y), None), None, None, Ranks()))

    x, y, order = torch.randn(20_000, 3), torch.randn(20_000).sign(), torch.randperm(20_000)
    assert of(x, y) == of(x[order], y[order])
    assert len({of(x, y), of(x, y[order]), of(x, -y), of(-x, -y), of(x.flip(1), y)}) == 5


@BY_EITHER_METHOD
def test_a_file_that_is_no_checkpoint_is_never_overwritten(tmp_path, options):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(ValueError, match="not a saved checkpoint"):
        svi(normal_mean, torch.ones(5), checkpoint=tmp_path / "notes", **options)
    assert (tmp_path / "notes").read_text() == "mine"
    with pytest.raises(FileNotFoundError, match="create the folder"):
        svi(
            acting_at(1, crash, normal_mean),
            torch.ones(5),
            checkpoint=tmp_path / "no" / "fit",
            **options,
        )


def descend(model, *args, rate=0.1, **options):
    """Plain gradient descent from mu = 0, whose path has a closed form."""

    def guide(*args):
        pyro.sample("mu", dist.Delta(pyro.param("centre", torch.zeros(()))))

    optim = pyro.optim.SGD({"lr": rate})
    return svi(model, *args, guide=guide, optim=optim, num_samples=1, **options)


def raise_interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(("action", "steps"), [(interrupt, 3), (raise_interrupt, 2)])
def test_an_interrupt_returns_the_fit_so_far(action, steps):
    with pytest.warns(UserWarning, match=f"Interrupted at step {steps} of 50"):
        posterior = descend(acting_at(3, action, normal_mean), torch.ones(1), num_steps=50)
    assert posterior.samples["mu"][0] == pytest.approx((1 - 0.8**steps) / 2)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_annealing_raises_the_weight_of_the_prior_from_zero():
    mu = 0.0
    for weight in (0, 0.125, 0.25, 0.375, 0.5, 0.5):
        mu -= 0.1 * (weight * mu + (mu - 1))
    posterior = descend(normal_mean, torch.ones(1), num_steps=6, beta=0.5, anneal_steps=4)
    assert posterior.params["centre"] == pytest.approx(mu)
    with pytest.raises(ValueError, match="anneal_steps must be below"):
        descend(normal_mean, torch.ones(1), num_steps=4, anneal_steps=4)


@pytest.mark.filterwarnings("ignore:Encountered")
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda mu: pyro.factor("wall", (0.3 - mu).log() * 0), "density of the site 'wall'"),
        (lambda mu: pyro.sample("z", dist.Normal((0.3 - mu).log() * 0, 1), obs=0 * mu), "'z'"),
        (lambda mu: pyro.factor("kink", (0.3 - mu).mul(mu < 0.3).sqrt() * 0), "gradient.*'kink'"),
        (lambda mu: torch.linalg.cholesky((0.3 - mu).view(1, 1)), "factorisation"),
    ],
)
def test_a_non_finite_step_names_its_site_and_keeps_the_last_good_state(spoil, message):
    def model(y):
        mu = pyro.sample("mu", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(mu, 1.0), obs=y)
        spoil(mu)

    with pytest.raises(FloatingPointError, match=message + ".*at step 5") as caught:
        descend(model, torch.ones(()), num_steps=50)
    assert caught.value.posterior.samples["mu"][0] == pytest.approx((1 - 0.8**4) / 2)


def test_early_stopping_returns_the_best_fit_on_the_validation_rows(tmp_path):
    held_out = torch.tensor([0.19, 0.21])
    posterior = descend(
        normal_mean, torch.ones(1), rate=0.01, num_steps=200, validation=(held_out,), patience=3
    )
    path = {step: (1 - 0.98**step) / 2 for step in range(0, 45, 5)}
    wanted = {k: -dist.Normal(mu, 1.0).log_prob(held_out).mean().item() for k, mu in path.items()}
    assert posterior.validation_losses == pytest.approx(wanted)
    assert len(posterior.losses) == 40 and posterior.samples["mu"][0] == pytest.approx(path[25])
    posterior.save(tmp_path / "posterior")
    loaded = Posterior.load(tmp_path / "posterior", normal_mean)
    assert loaded.validation_losses == posterior.validation_losses


def test_validation_rows_that_cannot_tell_states_apart_leave_the_last():
    options = {"rate": 0.01, "num_steps": 80, "patience": 40}
    noisy = descend(normal_mean, torch.ones(1), validation=(torch.tensor([-2.0, 2.0]),), **options)
    with pytest.warns(UserWarning, match="no finite loss"):
        far = descend(normal_mean, torch.ones(1), validation=(torch.tensor([1e30]),), **options)
    for posterior in (noisy, far):
        assert posterior.samples["mu"][0] == pytest.approx((1 - 0.98**80) / 2)


def test_a_scheduler_that_watches_the_loss_gets_it():
    options = {"optimizer": torch.optim.SGD, "optim_args": {"lr": 0.1}, "mode": "max"}
    optim = pyro.optim.ReduceLROnPlateau(options | {"patience": 0, "factor": 1e-6})
    guide = AutoDelta(normal_mean, init_loc_fn=init_to_mean)
    posterior = svi(
        normal_mean, torch.ones(1), guide=guide, optim=optim, num_steps=9, num_samples=1
    )
    assert posterior.samples["mu"][0] == pytest.approx((1 - 0.8**2) / 2, abs=1e-4)


@BY_EITHER_METHOD
def test_bad_validation_rows_raise_before_the_first_step(rbf_prior, data, monkeypatch, options):
    after_a_search_step(monkeypatch, crash)
    (x, y), model = data, acting_at(1, crash, regression(GPPriorBNN(rbf_prior, 4), noise=None))
    with pytest.raises(TypeError, match=r"as \(x, y\)"):
        svi(model, x, y, validation=x, **options)
    with pytest.raises(ValueError, match=r"no held-out rows for the model's arguments \[1\]"):
        svi(model, x, y, validation=(x,), **options)


@BY_EITHER_METHOD
def test_misshapen_validation_rows_cost_no_work(rbf_prior, data, options):
    (x, y), model = data, acting_at(1, crash, regression(GPPriorBNN(rbf_prior, 32)))
    with pytest.raises(ValueError, match="may broadcast") as caught:
        svi(model, x, y, validation=(x, y[:, None].repeat(1, 2)), num_samples=3, **options)
    assert not hasattr(caught.value, "posterior")


@BY_EITHER_METHOD
def test_a_fit_goes_on_until_it_settles(options):
    def model(y):
        with pyro.plate("data", len(y)):
            pyro.sample("y", dist.Normal(pyro.param("level", torch.zeros(())), 1.0), obs=y)

    with warnings.catch_warnings(action="error"):
        posterior = svi(model, torch.full((3,), 25.0), num_samples=1, **options)
    assert (len(posterior.losses) > 600) == bool(options)
    assert posterior.params["level"] == pytest.approx(25, abs=0.01)


def test_an_error_during_training_carries_the_fit_so_far(rbf_prior, data):
    def fail():
        raise OSError("The model's own fault.")

    with pytest.raises(OSError) as caught:
        svi(acting_at(5, fail, regression(GPPriorBNN(rbf_prior, 4))), *data, num_samples=3, **ADAM)
    assert len(caught.value.posterior.losses) == 4
