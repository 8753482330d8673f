"""If one of these fails, Pyro has changed a private name: update _util/pyro_compat.py."""

import inspect

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import NUTS, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoContinuous
from pyro.nn import PyroModule

from pyro_gpprior._util import pyro_compat as compat


@pytest.mark.parametrize(
    ("owner", "names"),
    [
        (PyroModule(), ["_pyro_name"]),
        (pyro.get_param_store(), ["_params", "_param_to_name", "_constraints"]),
        (pyro.plate, ["_subsample"]),
        (pyro.poutine.runtime, ["_PYRO_STACK"]),
        (AutoContinuous(print), ["_model", "_unpack_latent", "_setup_prototype", "_init_loc"]),
        (
            NUTS(print),
            ["_build_basetree", "_fetch_from_cache", "_adapter", "_sample_r", "_is_turning"],
        ),
        (
            NUTS(print)._adapter,
            ["_adapt_start_buffer", "_adapt_initial_window", "_adapt_end_buffer"],
        ),
        (NUTS(print)._adapter, ["_step_size_adapt_scheme"]),
    ],
)
def test_private_names_exist(owner, names):
    assert [name for name in names if not hasattr(owner, name)] == []


def test_the_direction_and_energy_are_the_last_arguments_of_a_leapfrog():
    names = list(inspect.signature(NUTS._build_basetree).parameters)
    assert names[-2:] == ["direction", "energy_current"]


def test_pyros_vectorising_plates_have_the_known_names():
    seen = set()

    def model():
        seen.update(frame.name for frame in pyro.poutine.runtime.get_plates())
        pyro.sample("z", dist.Normal(0.0, 1.0))

    Predictive(model, num_samples=2, parallel=True)()
    assert seen == {compat.PREDICTIVE_PLATE}
    Trace_ELBO(num_particles=2, vectorize_particles=True).loss(model, model)
    assert seen == set(compat.VECTORISING_PLATES)


def test_deterministic_sites_are_recognised():
    with pyro.poutine.trace() as tracer:
        pyro.deterministic("a", torch.ones(()))
        pyro.sample("b", dist.Normal(0.0, 1.0), obs=torch.ones(()))
    assert [compat.is_deterministic(site) for site in tracer.trace.nodes.values()] == [True, False]
