"""Figure 5 and Section 4.5: priors conditioned on a hyperparameter, and model selection."""

import scipy.special
import torch
from gpytorch.kernels import RQKernel
from pyro.nn import PyroParam

from benchmarks.common import (
    covariance_error,
    marginal_model,
    matern,
    maximise_evidence,
    print_table,
    regression_1d,
    transfer,
)
from pyro_gpprior import GPPriorBNN, run_svi


def lengthscale_prior(domain):
    ranges = {"lengthscale": (0.01, 10.0)}
    return transfer(lambda lengthscale: matern(2.5, lengthscale), domain, condition_on=ranges)


def bessel_matern(nu, r):
    t = (2 * nu) ** 0.5 * r.clamp_min(1e-12)
    bessel = torch.tensor(scipy.special.kv(nu, t.numpy()))
    return 2 * (t / 2) ** nu * bessel / scipy.special.gamma(nu)


def hypernetwork():
    """Figure 5: the worst error over 25 values of the conditioned hyperparameter."""
    x = torch.linspace(-3, 3, 128, dtype=torch.float64)[:, None]
    prior = lengthscale_prior((-3, 3))
    error = max(
        covariance_error(prior, matern(2.5, value), x * value, lengthscale=value)
        for value in torch.logspace(-2, 1, 25, dtype=torch.float64).tolist()
    )
    rows = [["Matérn 5/2 lengthscale, 0.01 to 10", f"{error:.2%}"]]
    families = {
        "nu": (matern, bessel_matern, (1.5, 5.0)),
        "alpha": (
            lambda alpha: RQKernel().initialize(lengthscale=1.0, alpha=alpha),
            lambda alpha, r: (1 + r**2 / (2 * alpha)) ** -alpha,
            (0.5, 5.0),
        ),
    }
    for name, (build, formula, ends) in families.items():
        prior, errors = transfer(build, (-3, 3), condition_on={name: ends}), []
        for value in torch.linspace(*ends, 25).tolist():
            exact = formula(value, (x - x.T).abs())
            errors.append((prior.covariance(x, **{name: value}) - exact).norm() / exact.norm())
        rows.append([f"{name}, {ends[0]:g} to {ends[1]:g}", f"{max(errors):.2%}"])
    print_table(["conditioned on", "relative error"], rows)


def evidence(data):
    """Section 4.5: the Matérn 5/2 lengthscale that maximises the evidence."""
    x, y, _ = regression_1d(data)
    kernel, noise = matern(), 0.1**0.5
    maximise_evidence(kernel, x, y, noise)
    best = kernel.lengthscale.item()
    rows = [["exact GP", best, ""]]
    priors = {"rescaling": transfer(matern(), x), "hypernetwork": lengthscale_prior(x)}
    for name, prior in priors.items():
        f = GPPriorBNN(prior, 512, name="f", freeze_hidden=True, lengthscale=PyroParam(1.0))
        posterior = run_svi(marginal_model(f, noise), x, y, num_samples=1, disable_progbar=True)
        found = posterior.params["f.lengthscale"].item()
        rows.append([f"{name}, width 512", found, f"{abs(found / best - 1):.1%}"])
    print_table(["model", "lengthscale", "off by"], rows)
