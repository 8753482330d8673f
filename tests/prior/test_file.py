import pytest
import safetensors.torch
import torch
from gpytorch import kernels

from pyro_gpprior import LearnedPrior, _files
from tests.helpers import matern, points, rbf, scaled, transfer


@pytest.fixture
def saved(rbf_prior, tmp_path):
    rbf_prior.save(tmp_path / "prior")
    return tmp_path / "prior"


@pytest.mark.parametrize(
    ("target", "options"),
    [
        (scaled(rbf(), 2.0) * kernels.PeriodicKernel() + kernels.SpectralMixtureKernel(2), {}),
        (kernels.MultitaskKernel(kernels.PolynomialKernel(2), 2), {}),
        (
            lambda nu, size: matern(nu, size),
            {"condition_on": {"nu": (2.5, 4.0), "size": (0.5, 2.0)}, "num_steps": 10},
        ),
    ],
)
def test_round_trip(target, options, tmp_path):
    prior, x = transfer(target, (-3, 3), **options), points(8)
    prior.save(tmp_path / "prior")
    state = torch.get_rng_state()
    loaded = LearnedPrior.load(tmp_path / "prior")
    assert torch.equal(state, torch.get_rng_state())
    changed = {name: 1.1 * value for name, value in prior.hyperparameters.items()}
    assert torch.equal(loaded.covariance(x, **changed), prior.covariance(x, **changed))
    assert loaded.report == prior.report
    assert list(loaded.hyperparameters) == list(prior.hyperparameters)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-9], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: b"\xff" * 8 + data[8:], "cut short"),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
        (lambda data: data.replace(b'"version":"1"', b'"version":"9"'), "Upgrade"),
        (lambda data: safetensors.torch.save({"a": torch.ones(1)}), "another program"),
    ],
)
def test_damaged_files_are_named(saved, damage, message):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(ValueError, match=message):
        LearnedPrior.load(saved)


def test_a_failed_save_keeps_the_old_file(saved, matern_prior, monkeypatch):
    def disk_full(_):
        raise OSError("disk full")

    before = saved.read_bytes()
    monkeypatch.setattr(_files.os, "fsync", disk_full)
    with pytest.raises(OSError, match="disk full"):
        matern_prior.save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]
