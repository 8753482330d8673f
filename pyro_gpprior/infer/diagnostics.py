"""The table that judges a fit's draws."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from .._util.progress import progress
from .._util.warnings import PosteriorWarning, warn
from ..io.posterior import Fit
from ..nn.tags import site_of
from .export import Variable, import_arviz, to_dataset

if TYPE_CHECKING:
    import pandas

_HIGHEST_R_HAT = 1.05
_LOWEST_ESS = 100
_LARGEST_SITE_IN_FULL = 16


def summarise(values: Mapping[str, Tensor], fit: Fit, quiet: bool) -> "pandas.DataFrame":
    import pandas

    is_mcmc, rows = fit.losses is None, {}
    for name, value in progress(values.items(), desc="Summary", quiet=quiet, leave=False, delay=2):
        draws = value.detach().cpu().double().reshape(len(value), -1)
        low, high = np.quantile(draws.numpy(), [0.05, 0.95], axis=0)
        table = pandas.DataFrame({"mean": draws.mean(0), "sd": draws.numpy().std(0), "5%": low})
        table["95%"] = high
        if is_mcmc:
            table = table.assign(**_convergence(draws, fit.num_chains))
        for layer, freedom in fit.degrees_of_freedom.items():
            # A layer's values have its scope only if another shares its name.
            if f"/{site_of(layer, 'value')}".endswith(f"/{name}"):
                table["edf"] = freedom
        if len(table) > _LARGEST_SITE_IN_FULL:
            worst = {"ess_bulk": "min", "ess_tail": "min", "r_hat": "max"}
            rows[f"{name} ({len(table)} values)"] = table.agg(
                {c: worst.get(c, "mean") for c in table}
            )
        else:
            for index, (_, row) in zip(np.ndindex(value.shape[1:]), table.iterrows(), strict=True):
                rows[f"{name}{list(index) if index else ''}"] = row
    return pandas.DataFrame.from_dict(rows, orient="index")


def warn_about_sampling(table: "pandas.DataFrame", fit: Fit) -> None:
    for caveat in fit.caveats:
        warn(caveat, PosteriorWarning)
    if not fit.statistics:
        return
    if divergences := int(fit.statistics["diverging"].sum()):
        warn(
            f"{divergences} of {fit.num_draws} draws diverged, so the posterior may be biased. "
            "Raise target_accept_prob, or tighten the priors of the noise and the lengthscales. "
            "If a frozen layer's lengthscale is sampled, raise its width.",
            PosteriorWarning,
        )
    saturated = int((fit.statistics["tree_depth"] == (fit.max_tree_depth or 0)).sum())
    if saturated > 0.1 * fit.num_draws:
        warn(
            f"{saturated} of {fit.num_draws} draws reached the largest tree, so the sampler is "
            "moving slowly. Use f.marginal or freeze_hidden=True, or raise max_tree_depth.",
            PosteriorWarning,
        )
    if table["r_hat"].max() > _HIGHEST_R_HAT:
        warn(
            f"R-hat is {table['r_hat'].max():.2f} for {table['r_hat'].idxmax()}: the chains "
            "disagree, so do not trust these draws yet. Raise warmup_steps and num_samples.",
            PosteriorWarning,
        )
    ess = table[["ess_bulk", "ess_tail"]].min(axis=1)
    if ess.min() < _LOWEST_ESS:
        warn(
            f"The effective sample size (ESS) is only {ess.min():.0f} for {ess.idxmin()}, so its "
            "mean and intervals are rough. Raise num_samples.",
            PosteriorWarning,
        )


def _convergence(draws: Tensor, num_chains: int) -> dict[str, np.ndarray]:
    arviz = import_arviz()
    # R-hat needs two chains. The halves of one still show whether it drifts.
    compared = draws if num_chains > 1 else draws[: len(draws) // 2 * 2]
    dataset = to_dataset({"x": Variable(draws)}, num_chains)
    chains = to_dataset({"x": Variable(compared)}, max(num_chains, 2))
    with np.errstate(all="ignore"):
        return {
            "ess_bulk": arviz.ess(dataset, method="bulk")["x"].values,
            "ess_tail": arviz.ess(dataset, method="tail", prob=(0.05, 0.95))["x"].values,
            "r_hat": arviz.rhat(chains)["x"].values,
        }
