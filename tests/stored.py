"""The priors and fits behind the files in ``tests/files/v<version>``, and what is read from each.

``python -m tests.stored <version>`` writes the files that the folder lacks, with their values.
"""

import shutil
import sys
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import gpytorch.kernels as gk
import pandas as pd
import pyro
import pyro.distributions as dist
import safetensors.torch
import torch
from pyro.contrib.autoname import scope
from pyro.contrib.gp import kernels as pk
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroParam

import pyro_gpprior
from pyro_gpprior import GPPriorBNN, LearnedPrior, Posterior
from pyro_gpprior.infer.auto import fit as auto_fit
from pyro_gpprior.infer.auto import learning, problem
from pyro_gpprior.infer.auto.training import Recipe

FILES = Path(__file__).parent / "files"
ROWS = torch.linspace(-2, 2, 24, dtype=torch.float64)
X = torch.stack([ROWS, (3 * ROWS).cos()], 1)
Y = (1.5 * ROWS).sin() + 0.2 * (17 * ROWS).cos()
NEW = X[::8] + 0.1
QUIET = {"disable_progbar": True}


def algebra():
    waves = gk.PeriodicKernel(active_dims=[0]) * gk.CosineKernel(active_dims=[1])
    mixture = gk.SpectralMixtureKernel(num_mixtures=1, ard_num_dims=2)
    ard = gk.ScaleKernel(gk.MaternKernel(ard_num_dims=2))
    polynomials = gk.PolynomialKernel(power=2) + gk.ConstantKernel()
    return ard + waves * gk.LinearKernel() + mixture + gk.RQKernel() * gk.RBFKernel() + polynomials


def rational_quadratic(alpha, lengthscale):
    return gk.RQKernel().initialize(alpha=alpha, lengthscale=lengthscale)


RANGES = {"alpha": (0.5, 5.0), "lengthscale": (0.5, 2.0)}
PRIORS = {
    "plain": (gk.MaternKernel, {}),
    "algebra": (algebra, {}),
    "folded": (lambda: gk.RBFKernel() * gk.PeriodicKernel(), {"activation": "tanh"}),
    "multitask": (lambda: gk.MultitaskKernel(gk.RBFKernel(), num_tasks=2), {"activation": "mlp"}),
    "hypernetwork": (lambda: rational_quadratic, {"condition_on": RANGES}),
}


def categories():
    index = gk.IndexKernel(3, rank=2, active_dims=[1])
    return index + index * gk.MaternKernel(active_dims=[0])


def pyros():
    return pk.Sum(pk.Product(pk.Periodic(2), pk.Cosine(1)), pk.Coregionalize(2, rank=1))


NEWER_PRIORS = {"categories": (categories, {}), "pyros": (pyros, {})}


def prior_named(name):
    folder = "v2" if name in NEWER_PRIORS else "v1"
    return LearnedPrior.load(FILES / folder / f"prior_{name}.safetensors")


def coded(x, name):
    return torch.stack([x[:, 0], torch.arange(len(x)) % 3], 1) if name == "categories" else x


def layer(prior, width=6, **options):
    return GPPriorBNN(prior_named(prior), width, name="f", **options)


def observed(f):
    def model(x, y=None):
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("data", len(x)):
            value = f(x)
            mean = pyro.deterministic("mean", value if value.ndim == 1 else value.sum(-1), 0)
            pyro.sample("y", dist.Normal(mean, noise), obs=y)

    return model


def marginal(f):
    def model(x, y=None):
        pyro.sample("y", f.marginal(x, pyro.sample("noise", dist.HalfNormal(1.0))), obs=y)

    return model


def twice(model):
    return lambda *data: [scope(model, prefix=arm)(*data) for arm in "ab"]


def likelihood_only(x, y=None):
    with pyro.plate("data", len(x)):
        pyro.sample("y", dist.Normal(pyro.param("slope", torch.ones(())) * x[:, 0], 1.0), obs=y)


def nuts(model):
    options = {"num_samples": 2, "warmup_steps": 4, "max_tree_depth": 3, "parallel": False}
    return pyro_gpprior.run_nuts(model, X, Y, **options, **QUIET)


def svi(model, repeats=1, **options):
    x, y = X.repeat(repeats, 1), Y.repeat(repeats)
    return pyro_gpprior.run_svi(model, x, y, num_steps=8, num_samples=3, **options, **QUIET)


SCALE, FROZEN = dist.LogNormal(0.0, 0.5), {"freeze_hidden": True}
POSTERIORS = {
    "nuts_sampled": (nuts, lambda: observed(layer("algebra", 12, lengthscale_0=SCALE))),
    "nuts_frozen": (nuts, lambda: observed(layer("algebra", 25, seed=2, offset=0.5, **FROZEN))),
    "nuts_marginal": (nuts, lambda: marginal(layer("hypernetwork", alpha=dist.Uniform(1.0, 3.0)))),
    "nuts_scoped": (nuts, lambda: scope(observed(layer("plain", **FROZEN)), prefix="arm")),
    "svi_sampled": (svi, lambda: observed(layer("multitask", freeze_hidden=False))),
    "svi_frozen": (svi, lambda: observed(layer("folded", outputscale=PyroParam(2.0), **FROZEN))),
    "svi_frozen_by_runner": (svi, lambda: observed(layer("hypernetwork", lengthscale=SCALE))),
    "svi_marginal": (svi, lambda: marginal(layer("plain"))),
    "nuts_scoped_marginal": (nuts, lambda: scope(marginal(layer("plain", **FROZEN)), prefix="arm")),
    "nuts_two_marginals": (nuts, lambda: twice(marginal(layer("plain", **FROZEN)))),
}


def with_a_site_named_like_a_weight():
    f = layer("plain", **FROZEN)
    return observed(lambda x: f(x) + pyro.sample("f.hidden_bias", dist.Normal(0.0, 1.0)))


def as_if_many_rows(model):
    """A learned layer with a local correction, from few rows and few frequencies."""
    x = 4 * torch.rand(500, 2, dtype=torch.float64) - 2
    small = {
        "_RESTRAINED": Recipe(8, 5, 1.0),
        "_BETWEEN": Recipe(8, 5, 0.3),
        "_FREE": Recipe(8, 5, 0.0),
    }
    with (
        mock.patch.multiple(problem, MOST_EXACT_ROWS=300, _SAMPLED_ROWS=200),
        mock.patch.multiple(learning, **small),
        mock.patch.object(auto_fit, "_MOST_ANCHORS_ON_MANY_ROWS", 2),
    ):
        y = (3 * x).sin().sum(1) + 0.05 * torch.randn(500)
        posterior = pyro_gpprior.run_svi(model, x, y, num_steps=5, num_samples=3, **QUIET)
    assert "local correction" in posterior.method
    return posterior


def with_a_module_and_options():
    f, net = (
        layer("plain", **FROZEN),
        torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)),
    )

    def model(x, y=None, shift=0.0, group=None):
        observed(lambda x: f(net.double()(x + shift)))(x, y)

    return model


def on_frames(model):
    x, group = pd.DataFrame(X, columns=["a", "b"]), pd.Series(["u", "v"] * 12, dtype="category")
    return pyro_gpprior.run_svi(model, x, Y, X[0], group, num_steps=8, num_samples=3, **QUIET)


def tempered_and_updated(model):
    return svi(model, beta=2.0).update(NEW, Y[::8])


def with_groups():
    """The first of the new rows is in a new group."""
    f = layer("plain", "auto", num_groups=2)
    return observed(lambda x: f(x, group=(x[:, 0] > 0) + 7 * x[:, 0].isclose(NEW[0, 0].to(x))))


NEWER_POSTERIORS = {
    "groups": (svi, with_groups),
    "updated": (tempered_and_updated, lambda: observed(layer("plain", **FROZEN))),
    "as_fitted": (on_frames, with_a_module_and_options),
    "own_site": (svi, with_a_site_named_like_a_weight),
    "anchors": (nuts, lambda: marginal(layer("algebra", "auto", lengthscale_0=SCALE))),
    "learned": (as_if_many_rows, lambda: observed(layer("plain", "auto", lengthscale=SCALE))),
}
# One for each guide that run_svi chooses, and one of the user's.
CHECKPOINTS = {
    "laplace": lambda: (observed(layer("plain", lengthscale=SCALE)), {}),
    "running_laplace": lambda: (observed(layer("plain")), {"batch_size": 8}),
    "full_rank": lambda: (marginal(layer("plain")), {}),
    "mean_field": lambda: (
        scope(observed(layer("plain", 20)), prefix="arm"),
        {"repeats": 80, "batch_size": 16},
    ),
    "scoped": lambda: (scope(observed(layer("plain")), prefix="arm"), {}),
    "likelihood": lambda: (likelihood_only, {}),
    "users": lambda: (
        model := observed(layer("plain", **FROZEN)),
        {"guide": AutoNormal(model), "optim": pyro.optim.Adam({"lr": 0.01})},
    ),
}


def prior_values(name):
    prior, new = prior_named(name), coded(NEW, name)
    changed = {key: 1.1 * value for key, value in prior.hyperparameters.items()}
    weights = torch.linspace(-1, 1, prior.weight_dist(12).event_shape[0], dtype=torch.float64)
    frozen = GPPriorBNN(prior, 171 if name in NEWER_PRIORS else 25, seed=1, **FROZEN)
    return {
        "covariance": prior.covariance(new, **changed),
        "function": prior.evaluate(new, weights, width=12, **changed),
        "frozen covariance": frozen.covariance(new, **changed),
        "kl": torch.tensor(prior.report.kl(0.1)),
    }


def posterior_values(posterior):
    drawn = posterior.predict(NEW, **QUIET)
    values = {name: value for name, value in drawn.items() if not name.endswith("y")}
    values |= posterior.predict(NEW, return_sites=["f.value"], **QUIET) if values else {}
    return values | {"log predictive": posterior.log_predictive(NEW, Y[::8], **QUIET)}


def checkpointed(name, path):
    model, options = CHECKPOINTS[name]()
    return svi(model, checkpoint=path, checkpoint_every=4, **options)


def write_prior(name, path):
    target, options = (PRIORS | NEWER_PRIORS)[name]
    quick = {"num_steps": 5, "num_points": 8, "num_restarts": 0}
    pyro_gpprior.transfer_prior(target(), coded(X, name), **quick, **options, **QUIET).save(path)
    return prior_values(name)


def write_posterior(name, path):
    fit, build = (POSTERIORS | NEWER_POSTERIORS)[name]
    fit(build()).save(path)
    return posterior_values(Posterior.load(path, build()))


def write_checkpoint(name, path):
    """Keeps the file as it stands halfway, which the third rename would replace."""
    with tempfile.TemporaryDirectory() as folder:
        running, replace, saves = Path(folder, "fit"), Path.replace, []

        def keeping(source, target):
            saves.append(target)
            if len(saves) == 3:
                shutil.copy(target, path)
            return replace(source, target)

        Path.replace = keeping
        try:
            return {"losses": checkpointed(name, running).losses}
        finally:
            Path.replace = replace


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder = FILES / f"v{sys.argv[1]}"
    record = folder / "values.safetensors"
    recorded = safetensors.torch.load(record.read_bytes()) if record.exists() else {}
    folder.mkdir(exist_ok=True)
    for kind, names, write in {
        "v1": [
            ("prior", PRIORS, write_prior),
            ("posterior", POSTERIORS, write_posterior),
            ("checkpoint", CHECKPOINTS, write_checkpoint),
        ],
        "v2": [
            ("prior", NEWER_PRIORS, write_prior),
            ("posterior", NEWER_POSTERIORS, write_posterior),
        ],
    }[folder.name]:
        for name in names:
            if not (path := folder / f"{kind}_{name}.safetensors").exists():
                pyro.set_rng_seed(0)
                recorded |= {f"{path.stem} {k}": v.clone() for k, v in write(name, path).items()}
                safetensors.torch.save_file(
                    {k: v.contiguous() for k, v in recorded.items()}, record
                )
