"""Draws as ArviZ data, and the table that judges them."""

import importlib
import os
import warnings
from collections.abc import Collection, Mapping
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor

from .._util.progress import progress
from .._util.warnings import PosteriorWarning, warn
from ..io.posterior import Fit

if TYPE_CHECKING:
    import pandas
    import xarray

_HIGHEST_R_HAT = 1.05
_LOWEST_ESS = 100
_LARGEST_SITE_IN_FULL = 16
_DRAW_DIMS = "chain", "draw"
_CACHE = "XDG_CACHE_HOME"


def to_arviz(
    groups: Mapping[str, Mapping[str, Tensor]], observed: Mapping[str, Tensor], num_chains: int
) -> Any:
    """An ``InferenceData`` for ArviZ 0.x, and a ``DataTree`` from 1.0 on."""
    import xarray

    arviz, groups = _import_arviz(), {**groups, "observed_data": observed}
    is_tree = not arviz.__version__.startswith("0.")
    sites = dict.fromkeys(name for group in groups.values() for name in group)
    taken, names = {*sites, *_DRAW_DIMS}, {}
    for site in sites:
        name = site.replace("/", ".") if is_tree else site  # A tree reads a slash as a path.
        names[site] = name if name == site and name not in _DRAW_DIMS else _unused(name, taken)
        taken.add(names[site])
    datasets = {}
    for title, group in groups.items():
        if values := {names[site]: value for site, value in group.items()}:
            datasets[title] = _to_dataset(values, None if group is observed else num_chains, taken)
    return xarray.DataTree.from_dict(datasets) if is_tree else arviz.InferenceData(**datasets)


def _to_dataset(
    values: Mapping[str, Tensor], num_chains: int | None, taken: Collection[str] = ()
) -> "xarray.Dataset":
    """``num_chains=None`` is for data, which has no draws. No axis gets a name that is taken."""
    import xarray

    variables = {}
    coords: dict[str, np.ndarray] = {}
    for name, value in values.items():
        array, dims = value.detach().cpu().numpy(), []
        if num_chains is not None:
            array, dims = array.reshape(num_chains, -1, *array.shape[1:]), list(_DRAW_DIMS)
        dims += [_unused(f"{name}_dim_{axis}", taken) for axis in range(array.ndim - len(dims))]
        variables[name] = dims, array
        coords |= {dim: np.arange(size) for dim, size in zip(dims, array.shape, strict=True)}
    return xarray.Dataset(variables, coords)


def _unused(name: str, taken: Collection[str]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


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
    arviz = _import_arviz()
    # R-hat needs two chains. The halves of one still show whether it drifts.
    compared = draws if num_chains > 1 else draws[: len(draws) // 2 * 2]
    dataset = _to_dataset({"x": draws}, num_chains)
    with np.errstate(all="ignore"):
        return {
            "ess_bulk": arviz.ess(dataset, method="bulk")["x"].values,
            "ess_tail": arviz.ess(dataset, method="tail", prob=(0.05, 0.95))["x"].values,
            "r_hat": arviz.rhat(_to_dataset({"x": compared}, max(num_chains, 2)))["x"].values,
        }


def _import_arviz() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # 0.23 announces 1.0 on import.
        try:
            return importlib.import_module("arviz")
        except OSError:  # It notes the day of that in the user's cache, which may be read-only.
            before = os.environ.get(_CACHE)
            try:
                with TemporaryDirectory() as os.environ[_CACHE]:
                    return importlib.import_module("arviz")
            except OSError as error:
                error.add_note(f"ArviZ needs a cache: set HOME or {_CACHE} to a writable folder.")
                raise
            finally:
                os.environ.pop(_CACHE, None)
                os.environ.update({} if before is None else {_CACHE: before})
