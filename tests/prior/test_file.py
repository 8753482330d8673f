import os

import pytest
import safetensors.torch
import torch
from gpytorch import kernels

from pyro_gpprior import LearnedPrior
from pyro_gpprior.io import container
from tests.helpers import Wiggle, matern, points, rbf, scaled, slow, transfer


@pytest.fixture
def saved(rbf_prior, tmp_path):
    rbf_prior.save(tmp_path / "prior")
    return tmp_path / "prior"


@pytest.mark.parametrize(
    ("target", "options"),
    [
        (scaled(rbf(), 2.0) * kernels.PeriodicKernel() + kernels.SpectralMixtureKernel(2), {}),
        (kernels.MultitaskKernel(kernels.PolynomialKernel(2), 2), {}),
        slow(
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
        (lambda data: data.replace(b'"version":"2"', b'"version":"9"'), "Upgrade"),
        (lambda data: data.replace(b'"version":"2"', b'"version":"0"'), "corrupt: '0' is no"),
        (lambda data: data.replace(b'"version":"2"', b'"version":"x"'), "corrupt: 'x' is no"),
        (lambda data: safetensors.torch.save({"a": torch.ones(1)}), "another program"),
    ],
)
def test_damaged_files_are_named(saved, damage, message):
    saved.write_bytes(damage(saved.read_bytes()))
    with pytest.raises(ValueError, match=message):
        LearnedPrior.load(saved)


@pytest.mark.parametrize(("step", "error"), [("fsync", OSError), ("replace", KeyboardInterrupt)])
def test_a_failed_save_keeps_the_old_file(saved, matern_prior, monkeypatch, step, error):
    def fail(*_):
        raise error

    before = saved.read_bytes()
    monkeypatch.setattr(container.os, step, fail)
    with pytest.raises(error):
        matern_prior.save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_a_folder_is_not_a_file(rbf_prior, tmp_path):
    for use in (rbf_prior.save, LearnedPrior.load):
        with pytest.raises(IsADirectoryError, match="Add the name of a file"):
            use(tmp_path)


@pytest.mark.skipif(os.name != "posix", reason="needs links, modes and pipes")
def test_saving_keeps_links_modes_and_special_files(saved, matern_prior, tmp_path):
    saved.chmod(0o600)
    (link := tmp_path / "latest").symlink_to(saved.name)
    matern_prior.save(link)
    assert link.is_symlink() and LearnedPrior.load(saved).report == matern_prior.report
    assert saved.stat().st_mode & 0o777 == 0o600
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="not a regular file"):
        matern_prior.save(tmp_path / "pipe")


@pytest.mark.parametrize("name", ["prior", pytest.param("p" * 250, id="long")])
def test_a_tilde_is_the_home_folder(rbf_prior, tmp_path, monkeypatch, name):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    rbf_prior.save(f"~/{name}")
    assert (tmp_path / name).exists() and LearnedPrior.load(f"~/{name}").report == rbf_prior.report


class Sinc(Wiggle):
    """Keeps an infinity, and is NaN at one point of the saved grid."""

    def __init__(self, size):
        super().__init__(size)
        self.register_buffer("bound", torch.tensor(torch.inf))

    def forward(self, u):
        return super().forward(u.clamp(max=self.bound)) * (u - 5).sin() / (u - 5)


@pytest.mark.filterwarnings("ignore:The fit is poor")
def test_a_users_activation_is_not_blamed_on_the_file(tmp_path):
    prior = transfer(rbf(), (-1, 1), activation=Sinc(1), learn=())
    prior.save(tmp_path / "prior")
    assert LearnedPrior.load(tmp_path / "prior", activation=Sinc(1)).report == prior.report
    for wrong in (None, Sinc, Sinc(2)):
        with pytest.raises(ValueError, match=r"^Th.*(Supply it|same arguments)"):
            LearnedPrior.load(tmp_path / "prior", activation=wrong)
