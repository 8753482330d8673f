import logging

import pyro
import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.helpers import matern, rbf, transfer

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _clean_state():
    pyro.set_rng_seed(0)
    pyro.clear_param_store()


@pytest.fixture(autouse=True)
def _without_xla(request, monkeypatch):
    """Compiling takes longer than most tests' whole chains."""
    if "xla" not in request.fixturenames:
        monkeypatch.setattr("pyro_gpprior.infer.mcmc.compiling.has_jax", lambda: False)


@pytest.fixture(autouse=True)
def _no_check_crashes(caplog):
    """A fit outlives a check that crashes, and only logs it."""
    yield
    assert not [one.message for one in caplog.get_records("call") if one.levelno >= logging.ERROR]


@pytest.fixture
def few_sets(monkeypatch):
    """Each point of the hyperparameters takes a solve."""
    monkeypatch.setattr("pyro_gpprior.infer.nested.draws._POINTS", 12)


@pytest.fixture
def xla():
    pytest.importorskip("numpyro")


@pytest.fixture(scope="session")
def rbf_prior():
    return transfer(rbf(), (-3, 3))


@pytest.fixture(scope="session")
def matern_prior():
    return transfer(matern(), (-3, 3))


@pytest.fixture(scope="session")
def ard_prior():
    return transfer(rbf(torch.tensor([0.5, 1.0, 2.0]), ard_num_dims=3), (-3, 3))


@pytest.fixture
def data():
    """Thirty rows with a gap in the middle."""
    generator = torch.Generator().manual_seed(1)
    x = torch.cat([torch.linspace(-3, -1, 15), torch.linspace(1, 3, 15)]).double()
    return x, torch.sin(1.5 * x) + 0.2 * torch.randn(30, generator=generator, dtype=torch.float64)


@pytest.fixture(params=[False, True], ids=["global params", "local params"])
def either_param_mode(request):
    with pyro.settings.context(module_local_params=request.param):
        yield


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device(request.param)
