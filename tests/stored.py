"""The priors and fits behind the files in ``tests/files/v<version>``, and what is read from each.

``python -m tests.stored <version>`` writes the files that the folder lacks, with their values.
Only the writers lower the thresholds of their release. What reads a file is a user's program.
"""

import shutil
import sys
import tempfile
import warnings
from contextlib import ExitStack, contextmanager, nullcontext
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
from pyro_gpprior import AutoRealNVP, GPPriorBNN, LearnedPrior, Posterior
from pyro_gpprior.io import checkpoint

FILES = Path(__file__).parent / "files"
# Files know their rows to the last bit, and processors round a sine differently. With t from -2
# to 2, x is (t, cos 3t) and y is sin 1.5t + 0.2 cos 17t.
ROWS = safetensors.torch.load_file(FILES / "rows.safetensors")
X, Y = ROWS["x"], ROWS["y"]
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
THIRD_PRIORS = {"terms": (lambda: {"line": gk.LinearKernel(), "curve": gk.RBFKernel()}, {})}


def prior_named(name):
    folder = "v3" if name in THIRD_PRIORS else "v2" if name in NEWER_PRIORS else "v1"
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


def svi(model, repeats=1, x=X, y=Y, **options):
    options = {"num_steps": 8, "num_samples": 3} | options
    return pyro_gpprior.run_svi(model, x.repeat(repeats, 1), y.repeat(repeats), **options, **QUIET)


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


@contextmanager
def lowered_thresholds(frequencies=8):
    """So that a few hundred rows get a learned layer, of few frequencies."""
    from pyro_gpprior.infer.learned.learner import Recipe

    lowered = {
        "budget.EXACT_ROWS": 300,
        "budget.SAMPLED_ROWS": 200,
        "learned.learning._RESTRAINED": Recipe(frequencies, 5, 1.0),
        "learned.learning._BETWEEN": Recipe(frequencies, 5, 0.3),
        "learned.learning._FREE": Recipe(frequencies, 5, 0.0),
        "budget.ANCHORS_ON_MANY_ROWS": 2,
        "svi.given._FEWEST_ROWS_TO_LEARN": 200,
    }
    with ExitStack() as stack:
        for name, value in lowered.items():
            stack.enter_context(mock.patch(f"pyro_gpprior.infer.{name}", value))
        yield


def as_if_many_rows(model):
    """A learned layer with a local correction, from few rows and few frequencies."""
    x = 4 * torch.rand(500, 2, dtype=torch.float64) - 2
    with lowered_thresholds():
        posterior = svi(model, x=x, y=(3 * x).sin().sum(1) + 0.05 * torch.randn(500), num_steps=5)
    assert "local correction" in posterior.method
    return posterior


def waves(count):
    """Up to 400 rows that fill a square. ``y`` is the sum of sin 2x, with errors of up to 0.2."""
    return {name: ROWS[f"waves/{name}"][:count] for name in "xy"}


def too_narrow_to_freeze(model):
    with lowered_thresholds():
        posterior = svi(model, **waves(290), num_steps=150)
    assert "a learned hidden layer" in posterior.method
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


def no_width(**options):
    return GPPriorBNN(prior_named("plain"), name="f", **options)


def with_random_effects():
    f = layer("plain", "auto")

    def function(x):
        scale = pyro.sample("scale", dist.HalfNormal(0.5))
        effects = pyro.sample("effects", dist.Normal(scale.new_zeros(4), scale).to_event(1))
        return f(x) + effects[(x[:, 0] + 2).long().clamp(0, 3)]

    def model(x, y=None):
        mean = function(x)
        observed(lambda _: mean)(x, y)

    return model


def with_latent_inputs():
    """No anchors can be chosen for ``f``, whose inputs another layer moves."""
    f, g = layer("plain", "auto"), GPPriorBNN(prior_named("plain"), "auto", name="g")
    return observed(lambda x: f(x + g(x)[:, None]))


def with_a_layer_in_the_noise():
    """Its rows have saddles, so the output weights got natural gradients."""
    f = frozen_layer(outputscale=SCALE)
    g = GPPriorBNN(prior_named("plain"), 4, name="g", seed=1, **FROZEN)

    def model(x, y=None):
        noise = pyro.sample("noise", dist.LogNormal(-1.0, 0.3))
        with pyro.plate("data", len(x)):
            mean = pyro.deterministic("mean", f(x), 0)
            pyro.sample("y", dist.Normal(mean, noise * (0.3 * g(x)).exp()), obs=y)

    return model


def with_enough_draws(model):
    return svi(model, num_steps=60, num_samples=12)


NEWER_POSTERIORS = {
    "groups": (svi, with_groups),
    "updated": (tempered_and_updated, lambda: observed(layer("plain", **FROZEN))),
    "as_fitted": (on_frames, with_a_module_and_options),
    "own_site": (svi, with_a_site_named_like_a_weight),
    "anchors": (nuts, lambda: marginal(layer("algebra", "auto", lengthscale_0=SCALE))),
    "learned": (as_if_many_rows, lambda: observed(layer("plain", "auto", lengthscale=SCALE))),
}
# A layer with no width had 256 units, and a hierarchical model took a stochastic guide.
LATER_POSTERIORS = {
    "svi_no_width": (svi, lambda: observed(no_width(lengthscale=SCALE))),
    "svi_no_width_marginal": (svi, lambda: marginal(no_width())),
    "nuts_no_width": (nuts, lambda: observed(no_width(lengthscale=SCALE))),
    "svi_auto": (svi, lambda: observed(layer("plain", "auto", lengthscale=SCALE))),
    "nuts_auto": (nuts, lambda: observed(layer("plain", "auto", lengthscale=SCALE))),
    "random_effects": (svi, with_random_effects),
    "latent_inputs": (svi, with_latent_inputs),
    "learned_given_width": (too_narrow_to_freeze, lambda: observed(layer("plain", 8))),
    "to_update_auto": (with_enough_draws, lambda: observed(layer("plain", "auto"))),
    "to_update_frozen": (with_enough_draws, lambda: observed(layer("plain", 12, **FROZEN))),
}


def by_neighbours(model):
    with mock.patch("pyro_gpprior.infer.budget.ROWS_FOR_NEIGHBOURS", 100):
        posterior = svi(model, **waves(150))
    assert "neighbours" in posterior.method
    return posterior


def rough_with_a_level():
    f = layer("plain", "auto", lengthscale=0.3)
    return observed(lambda x: f(x) + pyro.sample("level", dist.Normal(0.0, 1.0)))


def rough_with_many_levels():
    f = layer("plain", "auto", lengthscale=0.3)

    def model(x, y=None):
        levels = pyro.sample("levels", dist.Normal(0.0, 0.3).expand([40]).to_event(1))
        return observed(lambda x: f(x) + levels[(97 * x[:, 0]).round().long() % 40])(x, y)

    return model


def with_own_anchors(model):
    posterior = svi(model)
    assert "own anchors" in posterior.method
    return posterior


def in_many_groups():
    f = layer("plain", "auto", num_groups=12, lengthscale=0.3)
    return observed(lambda x: f(x, group=torch.arange(len(x)) % 12))


def by_all_the_rows(model):
    """As if neighbours were too few for the mean."""
    with (
        lowered_thresholds(),
        mock.patch.multiple("pyro_gpprior.infer.budget", EXACT_ROWS=140, SAMPLED_ROWS=130),
        mock.patch("pyro_gpprior.infer.nested.local_draws.LocalSolution.neighbours", None),
        mock.patch("pyro_gpprior.infer.budget.ROWS_FOR_NEIGHBOURS", 100),
        mock.patch("pyro_gpprior.infer.learned.learning.Learning.leads", return_value=False),
    ):
        posterior = svi(model, **waves(150))
    assert "96 neighbours" in posterior.method
    return posterior


THIRD_POSTERIORS = {
    "all_the_rows": (by_all_the_rows, lambda: observed(layer("plain", "auto", lengthscale=0.3))),
    "own_anchors": (with_own_anchors, in_many_groups),
    "levels": (by_neighbours, rough_with_many_levels),
    "neighbours": (by_neighbours, rough_with_a_level),
    "seeded": (lambda model: svi(model, **waves(20)), rough_with_a_level),
}
# One for each guide that run_svi chose, and one of the user's.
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


def flow(model):
    return AutoRealNVP(model, num_transforms=2, hidden_dim=4)


def guided(model, guide, **options):
    return model, {"guide": guide(model), **options}


def frozen_layer(**options):
    return layer("plain", 12, **FROZEN, **options)


# These take enough steps to end near the posterior. All but the finished ones are kept halfway.
STEPS, DRAWS = 80, 100
NEWER_CHECKPOINTS = {
    "auto_finished": lambda: (observed(layer("plain", "auto", lengthscale=SCALE)), {}),
    "groups_finished": lambda: (with_groups(), {}),
    "learned": lambda: (observed(layer("plain", "auto")), waves(400)),
    "no_width": lambda: (observed(no_width()), {}),
    "no_width_marginal": lambda: (marginal(no_width()), {}),
    "no_width_marginal_finished": lambda: (marginal(no_width()), {}),
    "variational": lambda: (with_a_layer_in_the_noise(), {}),
    "running_variational": lambda: (with_a_layer_in_the_noise(), {"batch_size": 12}),
    "random_effects": lambda: (with_random_effects(), {}),
    "flow_over_laplace": lambda: guided(observed(frozen_layer(outputscale=SCALE)), flow),
    "flow_over_variational": lambda: guided(with_a_layer_in_the_noise(), flow),
    "auto_users": lambda: guided(
        observed(layer("plain", "auto")), AutoNormal, optim=pyro.optim.Adam({"lr": 0.05})
    ),
}
USERS_GUIDES = {"users", "auto_users", "flow_over_laplace", "flow_over_variational"}
# The state_dict of a flow that leaves the output weights to the guide beneath it.
GUIDES = ["flow_over_laplace", "flow_over_variational"]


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


def moments(draws):
    return {"mean": draws.mean(0), "sd": draws.std(0)}


def function_at(posterior, x):
    """The draws of the observations' mean, whatever the model calls it."""
    drawn = posterior.predict(x, **QUIET)
    return next(v for end in ("mean", "f.value") for k, v in drawn.items() if k.endswith(end))


def updated_values(posterior):
    """The new targets are far from the old function, so that they move it."""
    return moments(function_at(posterior.update(NEW, Y[::8] + 2, **QUIET), NEW))


def guide_values(guide):
    """Of the flow alone, and so free of random numbers."""
    posterior = guide.get_posterior()
    point = posterior.transform(torch.linspace(-1, 1, len(guide.loc)).to(guide.loc))
    return {"point": point.detach(), "log density": posterior.log_prob(point).detach()}


def guide_draws(guide):
    with torch.no_grad():
        return moments(torch.stack([guide(X)["f.output_weight"] for _ in range(DRAWS)]))


def checkpointed(name, path, **changes):
    model, options = (CHECKPOINTS | NEWER_CHECKPOINTS)[name]()
    steps = 8 if name in CHECKPOINTS else STEPS
    options |= {"num_steps": steps, "checkpoint_every": steps // 2, "num_samples": DRAWS}
    return svi(model, checkpoint=path, **options | changes)


def write_prior(name, path):
    target, options = (PRIORS | NEWER_PRIORS | THIRD_PRIORS)[name]
    quick = {"num_steps": 5, "num_points": 8, "num_restarts": 0}
    pyro_gpprior.transfer_prior(target(), coded(X, name), **quick, **options, **QUIET).save(path)
    return prior_values(name)


def write_posterior(name, path):
    fit, build = (POSTERIORS | NEWER_POSTERIORS | LATER_POSTERIORS | THIRD_POSTERIORS)[name]
    fit(build()).save(path)
    values = posterior_values(Posterior.load(path, build()))
    if name.startswith("to_update"):
        updated = updated_values(Posterior.load(path, build(), X, Y))
        values |= {f"updated/{key}": value for key, value in updated.items()}
    return values


def write_checkpoint(name, path):
    """Keeps the first file that holds any steps, or else the last."""
    replace = Path.replace

    def keeping(source, target):
        is_kept = path.exists() and len(checkpoint.read(path).training.losses)
        if name.endswith("finished") or not is_kept:
            shutil.copy(source, path)
        return replace(source, target)

    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(Path, "replace", keeping),
        lowered_thresholds(32) if name == "learned" else nullcontext(),
    ):
        posterior = checkpointed(name, Path(folder, "fit"))
    if name in CHECKPOINTS:
        return {"losses": posterior.losses}
    losses = {"losses": posterior.losses} if name in USERS_GUIDES else {}
    return losses | moments(function_at(posterior, X))


def write_guide(name, path):
    model, options = NEWER_CHECKPOINTS[name]()
    guide = svi(model, num_steps=STEPS, **options).guide
    state = {key: value.contiguous().clone() for key, value in guide.state_dict().items()}
    safetensors.torch.save_file(state, path)
    return guide_values(guide) | {f"weights/{k}": v for k, v in guide_draws(guide).items()}


RECORDS = {
    "v1/values.safetensors": [
        ("prior", PRIORS, write_prior),
        ("posterior", POSTERIORS, write_posterior),
        ("checkpoint", CHECKPOINTS, write_checkpoint),
    ],
    "v2/values.safetensors": [
        ("prior", NEWER_PRIORS, write_prior),
        ("posterior", NEWER_POSTERIORS, write_posterior),
    ],
    "v2/later-values.safetensors": [
        ("posterior", LATER_POSTERIORS, write_posterior),
        ("checkpoint", NEWER_CHECKPOINTS, write_checkpoint),
        ("guide", GUIDES, write_guide),
    ],
    "v3/values.safetensors": [("posterior", THIRD_POSTERIORS, write_posterior)],
    "v3/prior-values.safetensors": [("prior", THIRD_PRIORS, write_prior)],
}


def write_missing(record, kinds):
    recorded = safetensors.torch.load(record.read_bytes()) if record.exists() else {}
    record.parent.mkdir(exist_ok=True)
    for kind, names, write in kinds:
        for name in names:
            if not (path := record.with_name(f"{kind}_{name}.safetensors")).exists():
                pyro.set_rng_seed(0)
                recorded |= {f"{path.stem} {k}": v.clone() for k, v in write(name, path).items()}
                safetensors.torch.save_file(
                    {k: v.contiguous() for k, v in recorded.items()}, record
                )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for record, kinds in RECORDS.items():
        if record.startswith(f"v{sys.argv[1]}/"):
            write_missing(FILES / record, kinds)
