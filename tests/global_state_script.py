"""Prints, for each kind of public call, the global state that it changed."""

import importlib
import json
import logging
import random
import signal
import sys
import warnings
from pathlib import Path

import gpytorch
import numpy as np
import pyro
import pyro.distributions as dist
import scipy.optimize  # noqa: F401  It adds warning filters for its own classes.
import torch

changes = {}


def state():
    return {
        "torch's random state": torch.get_rng_state().tolist(),
        "NumPy's random state": str(np.random.get_state()[1:3]),
        "Python's random state": random.getstate(),
        "default dtype": torch.get_default_dtype(),
        "gradient mode": torch.is_grad_enabled(),
        "threads": torch.get_num_threads(),
        "parameter store": {k: v.tolist() for k, v in pyro.get_param_store().items()},
        "Pyro's settings": pyro.settings.get(),
        "distributions' checks": torch.distributions.Distribution._validate_args,
        "warning filters": list(warnings.filters),
        "NumPy's errors": np.geterr(),
        "log handlers": list(logging.root.handlers),
        "signal handlers": [signal.getsignal(s) for s in (signal.SIGINT, signal.SIGTERM)],
    }


def watch(name, function, /, *args, **kwargs):
    before, result = state(), function(*args, **kwargs)
    changes[name] = [key for key, value in state().items() if value != before[key]]
    return result


def main(folder):
    quiet = {"disable_progbar": True}
    torch.set_num_threads(1)
    pyro.param("f.lengthscale", torch.tensor(3.0))
    watch("a control", torch.rand, 1)
    gp = watch("import", importlib.import_module, "pyro_gpprior")
    x, kernel = torch.linspace(-3, 3, 12), gpytorch.kernels.RBFKernel()
    options = {"activation": "mlp", "method": "monte_carlo", "num_steps": 1, "num_points": 8}
    local = watch("transfer", gp.transfer_prior, kernel, x, **options, **quiet)
    watch("save a prior", local.save, folder / "prior")
    watch("load a prior", gp.LearnedPrior.load, folder / "prior")
    prior = gp.transfer_prior(kernel, x, **quiet)
    f = watch("layer", gp.GPPriorBNN, prior, 8, name="f", freeze_hidden=True)

    def model(x, y=None):
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        pyro.sample("y", f.marginal(x, noise), obs=y)

    options = {"num_steps": 2, "num_samples": 4, "checkpoint": folder / "checkpoint"}
    watch("svi", gp.run_svi, model, x, x.sin(), guide=gp.AutoRealNVP(model), **options, **quiet)
    options = {"num_samples": 4, "warmup_steps": 2, "max_tree_depth": 2, "parallel": False}
    posterior = watch("nuts", gp.run_nuts, model, x, x.sin(), seed=None, **options, **quiet)
    draws = watch("predict", posterior.predict, x)["y"]
    watch("summary", posterior.summary)
    watch("arviz", posterior.to_arviz)
    watch("save a posterior", posterior.save, folder / "posterior")
    watch("load a posterior", gp.Posterior.load, folder / "posterior", model)
    watch("metrics", gp.metrics.compare, draws, draws)
    watch("plots", gp.plots.prior_draws, prior, kernel, x)
    watch("data", gp.datasets.mauna_loa)
    print(json.dumps(changes))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
