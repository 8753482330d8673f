"""Composite kernels and inferred hyperparameters."""

from functools import partial

import pyro
import pyro.distributions as dist
import scipy.special
import torch
from gpytorch import kernels as gk
from pyro.nn import PyroParam

from benchmarks.common import (
    covariance_error,
    matern,
    maximise_evidence,
    print_table,
    rbf,
    regression_1d,
    rms,
    run_chosen,
    timed,
    transfer,
)
from pyro_gpprior import GPPriorBNN, datasets, demo, run_svi
from pyro_gpprior._util.exact_gp import exact_posterior


def algebra():
    """Each kernel against GPyTorch's own matrix, on fresh points in two dimensions."""
    torch.manual_seed(0)
    x = 6 * torch.rand(256, 2, dtype=torch.float64) - 3
    targets = {
        "RBF, ARD": gk.RBFKernel(ard_num_dims=2),
        "Matérn 5/2": matern(2.5),
        "Matérn 3/2": matern(1.5),
        "Matérn 1/2": matern(0.5),
        "rational quadratic": gk.RQKernel(),
        "periodic": gk.PeriodicKernel(),
        "cosine": gk.CosineKernel(active_dims=[0]),
        "spectral mixture": gk.SpectralMixtureKernel(3, ard_num_dims=2),
        "linear": gk.LinearKernel(),
        "polynomial, cubic": gk.PolynomialKernel(3),
        "constant": gk.ConstantKernel(),
        "(linear + RBF) * Matérn 3/2": (gk.LinearKernel() + rbf()) * matern(1.5, active_dims=[1]),
        "multitask Matérn 5/2": gk.MultitaskKernel(matern(), num_tasks=3),
    }
    rows = []
    for name, kernel in targets.items():
        prior = transfer(kernel.double(), (-3, 3), input_dim=2)
        rows.append([name, len(prior.report.blocks), f"{covariance_error(prior, kernel, x):.2%}"])
    print_table(["kernel", "blocks", "relative error"], rows)


def mauna_loa():
    """The frozen network's exact posterior against the GP's, worst of five frozen draws."""
    year, co2 = datasets.mauna_loa()
    train = year < demo.FIRST_HELD_OUT_YEAR
    kernel, noise = demo.mauna_loa_kernel(), demo.NOISE_SCALE
    fit = partial(exact_posterior, x=year[train], y=co2[train] - co2[train].mean(), x_new=year)
    mean, sd = fit(kernel, noise_scale=noise)
    prior, rows = transfer(kernel, year), []
    for width in (prior.split_width(1024, year[train], noise), 1024, 2048):
        layers = [GPPriorBNN(prior, width, freeze_hidden=True, seed=seed) for seed in range(5)]
        fits = [fit(layer.covariance, noise_scale=noise) for layer in layers]
        errors = torch.stack([(m - mean) / sd for m, _ in fits])
        ratios = torch.stack([s / sd for _, s in fits])
        rows.append(
            [
                width,
                f"{max(map(rms, errors[:, ~train])):.2f}",
                f"{errors[:, ~train].abs().max():.2f}",
                f"{max(map(rms, errors[:, train])):.2f}",
                f"{ratios.min():.2f} to {ratios.max():.2f}",
            ]
        )
    print_table(["width", "held out, RMS", "held out, largest", "training, RMS", "sd ratio"], rows)


def lengthscale_prior(domain):
    ranges = {"lengthscale": (0.01, 10.0)}
    return transfer(lambda lengthscale: matern(2.5, lengthscale), domain, condition_on=ranges)


def hypernetwork():
    """The worst error over 25 values of the conditioned hyperparameter."""
    x = torch.linspace(-3, 3, 256, dtype=torch.float64)[:, None]
    prior, seconds = timed(lengthscale_prior, (-3, 3))
    error = max(
        covariance_error(prior, matern(2.5, value), x * value, lengthscale=value)
        for value in torch.logspace(-2, 1, 25, dtype=torch.float64).tolist()
    )
    rows = [["Matérn 5/2 lengthscale, 0.01 to 10", f"{error:.2%}", f"{seconds:.0f}"]]

    def bessel_matern(nu, r):
        t = (2 * nu) ** 0.5 * r.clamp_min(1e-12)
        return (
            2
            * (t / 2) ** nu
            * torch.tensor(scipy.special.kv(nu, t.numpy()))
            / scipy.special.gamma(nu)
        )

    families = {
        "nu": (matern, bessel_matern, (1.5, 5.0)),
        "alpha": (
            lambda alpha: gk.RQKernel().initialize(lengthscale=1.0, alpha=alpha),
            lambda alpha, r: (1 + r**2 / (2 * alpha)) ** -alpha,
            (0.5, 5.0),
        ),
    }
    for name, (build, formula, ends) in families.items():
        prior, seconds = timed(transfer, build, (-3, 3), condition_on={name: ends})
        errors = []
        for value in torch.linspace(*ends, 25).tolist():
            exact = formula(value, (x - x.T).abs())
            errors.append(
                float((prior.covariance(x, **{name: value}) - exact).norm() / exact.norm())
            )
        rows.append([f"{name}, {ends[0]:g} to {ends[1]:g}", f"{max(errors):.2%}", f"{seconds:.0f}"])
    print_table(["conditioned on", "relative error", "seconds"], rows)


def evidence(data):
    """The Matérn 5/2 lengthscale that maximises the evidence, at noise variance 0.1."""
    x, y, _ = regression_1d(data)
    kernel, noise = matern(), 0.1**0.5
    maximise_evidence(kernel, x, y, noise)
    best = kernel.lengthscale.item()
    rows = [["exact GP", best, ""]]
    priors = {"rescaling": transfer(matern(), x), "hypernetwork": lengthscale_prior(x)}
    for name, prior in priors.items():
        f = GPPriorBNN(prior, 512, name="f", freeze_hidden=True, lengthscale=PyroParam(1.0))

        def model(x, y, f=f):
            pyro.sample("y", f.marginal(x, noise), obs=y)

        found = run_svi(model, x, y, num_samples=1, disable_progbar=True).params["f.lengthscale"]
        rows.append([f"{name}, width 512", found.item(), f"{abs(found.item() / best - 1):.1%}"])
    print_table(["model", "lengthscale", "off by"], rows)


def multiclass():
    """Three classes drawn from softmax GPs, so the best possible scores are known."""
    torch.manual_seed(0)
    x = 6 * torch.rand(1400, 2, dtype=torch.float64) - 3
    kernel = gk.ScaleKernel(rbf(1.5)).double().initialize(outputscale=9.0)
    root = torch.linalg.cholesky(kernel(x).to_dense().detach() + 1e-6 * torch.eye(len(x)))
    truth = dist.Categorical(logits=root @ torch.randn(len(x), 3, dtype=torch.float64))
    y = truth.sample()
    f = GPPriorBNN(transfer(kernel, x), 128, name="f", output_dim=3)

    def model(x, y=None):
        with pyro.plate("data", len(x)):
            logits = f(x)
            pyro.deterministic("p", logits.softmax(-1), event_dim=1)
            pyro.sample("y", dist.Categorical(logits=logits), obs=y)

    posterior = run_svi(
        model, x[:400], y[:400], num_steps=50, num_samples=300, disable_progbar=True
    )
    fitted = posterior.predict_moments(x[400:])["p"][0]
    rows = [
        [
            name,
            (p.argmax(-1) == y[400:]).double().mean().item(),
            -p[range(1000), y[400:]].log().mean().item(),
        ]
        for name, p in (
            ("network, 400 rows", fitted),
            ("the true probabilities", truth.probs[400:]),
        )
    ]
    print_table(["on 1,000 test rows", "accuracy", "NLL"], rows)


if __name__ == "__main__":
    run_chosen(__doc__, [algebra, mauna_loa, hypernetwork, evidence, multiclass])
