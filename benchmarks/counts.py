"""Eleven Poisson counts under a GP: effective draws a second, each sampler in a fresh process.

The time runs from the model's definition to its draws. It includes importing JAX and compiling.
"""

import argparse
import json
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import arviz
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from gpytorch.kernels import RBFKernel, ScaleKernel

X, COUNTS = np.linspace(-10, 10, 11), np.array([40, 37, 29, 12, 4, 3, 9, 19, 77, 82, 33])
CHAINS, WARMUP, DRAWS = 2, 300, 1000
FROZEN = {"width": 64, "freeze_hidden": True}


def ours(source, **layer):
    sys.path.insert(0, source)
    os.chdir(source)  # The chains' processes import from there.
    from pyro_gpprior import GPPriorBNN, run_nuts, transfer_prior

    kernel, x, y = ScaleKernel(RBFKernel()), *torch.tensor(np.array([X, COUNTS])).float()
    kernel.base_kernel.lengthscale = 6.0
    prior, began = transfer_prior(kernel, x), time.perf_counter()
    f = GPPriorBNN(prior, name="f", lengthscale=dist.Gamma(25.0, 4.0), **layer)

    def model(x, y=None):
        sd = pyro.sample("sd", dist.HalfNormal(2.0))
        with pyro.plate("data", len(x)):
            log_rate = pyro.deterministic("log_rate", f(x, outputscale=sd**2), event_dim=0)
            pyro.sample("y", dist.Poisson(log_rate.exp()), obs=y)

    options = {"num_chains": CHAINS, "warmup_steps": WARMUP, "num_samples": DRAWS}
    posterior = run_nuts(model, x, y, disable_progbar=True, **options)
    seconds, draws = time.perf_counter() - began, posterior.samples
    values = posterior.predict(x, disable_progbar=True)["log_rate"]
    return seconds, torch.column_stack([draws["f.lengthscale"], draws["sd"], values]).numpy()


def without_jax(source, **layer):
    sys.modules["jax"] = None  # As if it were not installed.
    return ours(source, **layer)


def exact_gp(source):
    """Not centred, in float64, with a device for each chain."""
    began = time.perf_counter()
    import jax
    import jax.numpy as jnp
    import numpyro
    from numpyro import distributions as theirs

    numpyro.set_host_device_count(CHAINS)
    numpyro.enable_x64()

    def model():
        lengthscale = numpyro.sample("lengthscale", theirs.Gamma(25.0, 4.0))
        sd = numpyro.sample("sd", theirs.HalfNormal(2.0))
        kernel = sd**2 * jnp.exp(-(((X[:, None] - X) / lengthscale) ** 2) / 2) + 1e-10 * np.eye(11)
        white = numpyro.sample("white", theirs.Normal().expand([11]))
        log_rate = numpyro.deterministic("log_rate", jnp.linalg.cholesky(kernel) @ white)
        numpyro.sample("y", theirs.Poisson(jnp.exp(log_rate)), obs=COUNTS)

    options = {"num_chains": CHAINS, "num_warmup": WARMUP, "num_samples": DRAWS}
    kernel = numpyro.infer.NUTS(model, dense_mass=True)
    chains = numpyro.infer.MCMC(kernel, progress_bar=False, **options)
    chains.run(jax.random.key(0))
    draws = np.column_stack([chains.get_samples()[k] for k in ("lengthscale", "sd", "log_rate")])
    return time.perf_counter() - began, draws


def measure(name, source, layer):
    seconds, draws = globals()[name](source, **layer)
    chains = draws.reshape(CHAINS, DRAWS, -1).transpose(2, 0, 1)
    sizes = [arviz.ess(one, method=how) for one in chains for how in ("bulk", "tail")]
    moments = [f"{one.mean():.2f} ± {one.std():.2f}" for one in chains[:2]]
    print(json.dumps([seconds, float(min(sizes)), *moments]))


def main():
    from benchmarks.common import print_table

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", help="a checkout of an earlier version, to compare with")
    release, here = parser.parse_args().release, str(Path(__file__).parents[1])
    samplers = {
        "exact GP, NumPyro": ("exact_gp", here, {}),
        '`run_nuts`, `"auto"`': ("ours", here, {"width": "auto"}),
        "`run_nuts`, 64 frozen units": ("ours", here, FROZEN),
        "the same without JAX": ("without_jax", here, FROZEN),
    } | ({"the same in the release": ("ours", release, FROZEN)} if release else {})
    rows = []
    for label, arguments in samplers.items():
        command = [sys.executable, "-P", __file__, "--measure", json.dumps(arguments)]
        output = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
        seconds, size, *moments = json.loads(output)
        rows.append([label, f"{seconds:.1f}", round(size), f"{size / seconds:.3g}", *moments])
    print_table(["sampler", "seconds", "ESS", "ESS/s", "lengthscale", "output sd"], rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    measure(*json.loads(sys.argv[2])) if sys.argv[1:2] == ["--measure"] else main()
