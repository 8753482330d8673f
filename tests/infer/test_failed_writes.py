"""A checkpoint that cannot be written costs a warning, and never the fit."""

import errno
import os
import shutil

import pytest
import torch

from pyro_gpprior import GPPriorBNN, PerformanceWarning
from tests.helpers import marginal, normal_mean, svi
from tests.infer.test_training import ADAM, acting_at

Y = torch.arange(5.0)
OPTIONS = {"num_steps": 10, "num_samples": 2, "checkpoint_every": 4} | ADAM


def fail_writes(monkeypatch, failing, error=None):
    """Fail each write whose number, from one, is in ``failing``."""
    count = iter(range(1, 100))

    def fsync(_):
        if next(count) in failing:
            raise error or OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fsync)


@pytest.fixture(scope="module")
def losses():
    return svi(normal_mean, Y, **OPTIONS).losses


@pytest.mark.parametrize(("failing", "step"), [({2}, 4), ({3, 4}, 8), ({4}, 10)])
def test_a_full_disk_leaves_the_fit_and_the_last_file(tmp_path, monkeypatch, losses, failing, step):
    path = tmp_path / "fit"
    fail_writes(monkeypatch, failing)
    with pytest.warns(PerformanceWarning, match=f"at step {step}: .*No space") as said:
        assert svi(normal_mean, Y, checkpoint=path, **OPTIONS).losses.equal(losses)
    assert len(said) == 1 and list(tmp_path.iterdir()) == [path]
    assert svi(normal_mean, Y, checkpoint=path, **OPTIONS).losses.equal(losses)


def test_a_folder_may_vanish(tmp_path, losses):
    (folder := tmp_path / "scratch").mkdir()
    model = acting_at(2, lambda: shutil.rmtree(folder), normal_mean)
    with pytest.warns(PerformanceWarning, match="Could not write the checkpoint"):
        assert svi(model, Y, checkpoint=folder / "fit", **OPTIONS).losses.equal(losses)


def test_a_finished_fit_opens_from_a_read_only_folder(tmp_path, monkeypatch, losses):
    svi(normal_mean, Y, checkpoint=tmp_path / "fit", **OPTIONS)
    fail_writes(monkeypatch, {1}, OSError(errno.EROFS, os.strerror(errno.EROFS)))
    with pytest.warns(PerformanceWarning, match="Read-only"):
        assert svi(normal_mean, Y, checkpoint=tmp_path / "fit", **OPTIONS).losses.equal(losses)


def test_an_interrupt_in_the_last_write_leaves_the_fit(tmp_path, monkeypatch, losses):
    fail_writes(monkeypatch, {4}, KeyboardInterrupt)
    assert svi(normal_mean, Y, checkpoint=tmp_path / "fit", **OPTIONS).losses.equal(losses)


def test_an_interrupt_in_the_write_after_a_search_leaves_the_fit(tmp_path, monkeypatch):
    whole = svi(normal_mean, Y, num_samples=2)
    fail_writes(monkeypatch, {2}, KeyboardInterrupt)
    posterior = svi(normal_mean, Y, num_samples=2, checkpoint=tmp_path / "fit")
    assert posterior.samples["mu"].equal(whole.samples["mu"])


def test_the_width_auto_outlives_its_file_too(rbf_prior, data, tmp_path, monkeypatch):
    model = marginal(GPPriorBNN(rbf_prior, "auto"))
    fail_writes(monkeypatch, {1, 3})
    with pytest.raises(OSError, match="No space"):  # Before any work, it is the user's to fix.
        svi(model, *data, checkpoint=tmp_path / "fit", num_samples=2)
    with pytest.warns(PerformanceWarning, match="No space"):
        assert svi(model, *data, checkpoint=tmp_path / "fit", num_samples=2).samples
