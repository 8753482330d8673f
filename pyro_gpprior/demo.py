"""What ``python -m pyro_gpprior`` runs."""

from pathlib import Path
from typing import Any, Final

import pyro
import pyro.distributions as dist
from gpytorch.kernels import (
    AdditiveKernel,
    Kernel,
    PeriodicKernel,
    RBFKernel,
    RQKernel,
    ScaleKernel,
)
from torch import Tensor

from . import GPPriorBNN, datasets, metrics, run_svi, transfer_prior
from ._util.exact_gp import exact_posterior

FIRST_HELD_OUT_YEAR = 1997
NOISE_SCALE = 0.19
WIDTH: Final = "auto"
_BLUE, _ORANGE = "#0072B2", "#D55E00"


def mauna_loa_terms() -> dict[str, Kernel]:
    """Rasmussen and Williams's four parts, at the exact GP's best fit to the training years."""

    def part(kernel: Kernel, **values: float) -> Kernel:
        return kernel.double().initialize(**values)

    cycle = part(PeriodicKernel(), lengthscale=2.6, period_length=1.0)
    return {
        "trend": part(ScaleKernel(part(RBFKernel(), lengthscale=39.0)), outputscale=1016.0),
        "season": part(ScaleKernel(part(RBFKernel(), lengthscale=156.0) * cycle), outputscale=12.0),
        "medium_term": part(
            ScaleKernel(part(RQKernel(), lengthscale=1.0, alpha=4600.0)), outputscale=0.21
        ),
        "short_term": part(ScaleKernel(part(RBFKernel(), lengthscale=0.122)), outputscale=0.038),
    }


def run(output: Path, num_samples: int) -> None:
    year, co2 = datasets.mauna_loa()
    train = year < FIRST_HELD_OUT_YEAR
    level = co2[train].mean()
    print("Monthly CO2 at Mauna Loa (Keeling and Whorf, Scripps; public domain)")
    print(f"{train.sum()} months to train on, {(~train).sum()} held out\n")

    terms = mauna_loa_terms()
    prior = transfer_prior(terms, domain=year)
    print(prior.report, end="\n\n", flush=True)

    f = GPPriorBNN(prior, WIDTH, name="f")

    def model(x: Tensor, y: Tensor | None = None) -> None:
        noise = pyro.sample("noise", dist.HalfNormal(1.0))
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(level + f(x), noise), obs=y)

    posterior = run_svi(model, year[train], co2[train], num_samples=num_samples)
    print(f"{posterior.method}\n{posterior.summary().round(3).to_string()}\n")

    mean, sd = posterior.predict_moments(year)["y"]
    function = posterior.function("f")
    draws = {name: function.term(name)(year) for name in terms}
    # The data fix the sum's level, but not how the terms share it.
    parts = {name: one - one[:, train].mean(1, keepdim=True) for name, one in draws.items()}
    kernel = AdditiveKernel(*terms.values())
    gp_mean, gp_sd = exact_posterior(kernel, year[train], co2[train] - level, NOISE_SCALE, year)
    gp_mean, gp_sd = gp_mean + level, (gp_sd.square() + NOISE_SCALE**2).sqrt()
    print(f"{'Held out':<10}{'RMSE (ppm)':>12}{'NLL':>8}")
    for name, (m, s) in {"network": (mean, sd), "exact GP": (gp_mean, gp_sd)}.items():
        nll = -dist.Normal(m, s).log_prob(co2)[~train].mean()
        print(f"{name:<10}{metrics.rmse(m[~train], co2[~train]):>12.3f}{nll:>8.3f}")

    _plot(year, co2, (mean, sd), (gp_mean, gp_sd), parts).savefig(output, dpi=110)
    print(f"\nSaved {output}")


def _plot(
    year: Tensor,
    co2: Tensor,
    network: tuple[Tensor, Tensor],
    gp: tuple[Tensor, Tensor],
    parts: dict[str, Tensor],
) -> Any:
    from matplotlib.figure import Figure

    def band(axes: Any, rows: Tensor, mean: Tensor, sd: Tensor, **label: str) -> None:
        low, high = (mean - 2 * sd)[rows], (mean + 2 * sd)[rows]
        axes.fill_between(year[rows], low, high, color=_BLUE, alpha=0.25, linewidth=0)
        axes.plot(year[rows], mean[rows], color=_BLUE, linewidth=1.2, **label)

    figure = Figure(figsize=(10, 6), layout="constrained")
    panels = figure.subplot_mosaic([["forecast"] * 4, list(parts)], height_ratios=[2, 1])
    recent, top = year > FIRST_HELD_OUT_YEAR - 7, panels["forecast"]
    band(top, recent, *network, label="network, mean and 2 sd")
    for sign, label in ((1, "exact GP, 2 sd"), (-1, None)):
        edge = (gp[0] + 2 * sign * gp[1])[recent]
        top.plot(year[recent], edge, color=_ORANGE, linewidth=0.8, linestyle="--", label=label)
    top.plot(year[recent], co2[recent], "k.", markersize=3, label="measured")
    top.axvline(FIRST_HELD_OUT_YEAR, color="grey", linewidth=0.8)
    top.set(title=f"CO2 at Mauna Loa, held out from {FIRST_HELD_OUT_YEAR}", ylabel="ppm")
    top.legend(frameon=False, loc="upper left")
    for name, draws in parts.items():
        rows = year > 0 if name in ("trend", "medium_term") else recent
        band(panels[name], rows, draws.mean(0), draws.std(0))
        panels[name].set(title=name.replace("_", " "), xlabel="year")
    panels["trend"].set(ylabel="ppm, centred")
    return figure
