"""A posterior as ArviZ data. ArviZ and xarray are imported only when this is used."""

import importlib
import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .._util.random import trial
from .._util.tables import columns_by_name, columns_of
from .._util.warnings import PerformanceWarning, warn
from ..io.posterior import Fit
from ..nn.tags import is_weight
from ..program.arguments import Arguments, nested_values
from ..program.identity import changed
from ..program.likelihood import (
    entrywise_log_likelihood,
    left_out_draws,
    observed_entries,
    pointwise_log_likelihood,
    present_entries,
)
from ..program.replay import Replay, Values
from ..program.sites import Run, has_density, is_observation, redrawn
from .predictor import Predictor
from .update.api import unlike

if TYPE_CHECKING:
    import xarray

_MOST_POINTWISE_VALUES = 50_000_000
# Each draw takes a factorisation, which at width "auto" is cubic in the rows.
_MOST_ROWS_LEFT_OUT_EXACTLY = 500
_DRAW_DIMS = "chain", "draw"
_CACHE = "XDG_CACHE_HOME"


@dataclass
class Variable:
    """``labels`` are by axis, after the draws. Only the entries that ``is_kept`` are exported."""

    value: Tensor
    labels: Mapping[int, np.ndarray] = field(default_factory=dict)
    is_kept: Tensor | None = None


Groups = dict[str, dict[str, Variable]]


def exported(
    predictor: Predictor, own: Arguments | None, data: Arguments | None, weights: bool, quiet: bool
) -> Any:
    """With the pointwise groups of any ``data``. ``own`` is the rows that the posterior holds."""
    fit, model = predictor.fit, predictor.model
    is_own = data is not None and (data is own or not unlike(fit, model, data))
    groups = {} if data is None else _of_rows(predictor, data, is_own, quiet)
    own = data if is_own else own if own and not unlike(fit, model, own) else None
    if own and fit.row_sum and (not fit.digests or changed(fit, model, own)):
        fit = predictor.tracked_at(own, quiet)  # They may be in another order.
    with predictor.replaying(own or Arguments({})) as replay:
        return _to_arviz(_of_draws(fit, fit.diagnosed(weights), own, replay) | groups, fit)


def _of_draws(fit: Fit, values: Values, data: Arguments | None, replay: Replay) -> Groups:
    """The groups of the draws themselves. ``data`` is the fit's rows, if they are at hand."""
    variables, index = {}, _row_labels(data)
    levels = _levels(data, replay, values) if data else {}
    for name, value in values.items():
        labels, sizes = levels.get(name, {}), fit.whole_shapes.get(name, value.shape[1:])
        has_rows = name in fit.tracked or name in fit.local_latents
        for axis, (size, kept) in enumerate(zip(sizes, value.shape[1:], strict=True)):
            places = torch.linspace(0, size - 1, kept, dtype=torch.float64).round().long().numpy()
            labels.setdefault(axis, index[places] if has_rows and len(index) == size else places)
        variables[name] = Variable(value, labels)
    statistics = dict(fit.statistics)
    if statistics:
        statistics["reached_max_treedepth"] = statistics["tree_depth"] == (fit.max_tree_depth or 0)
    if "step_size" in statistics and "step_size_nom" not in statistics:  # As older files have it.
        statistics["step_size_nom"] = statistics.pop("step_size")
    return {"posterior": variables, "sample_stats": {k: Variable(v) for k, v in statistics.items()}}


def _of_rows(predictor: Predictor, data: Arguments, are_fitted: bool, quiet: bool) -> Groups:
    """The log-likelihood, the predictive draws and the observed data."""
    fit, size = predictor.fit, max(map(len, data.tensors.values()), default=1)
    if size * fit.num_draws > _MOST_POINTWISE_VALUES:
        warn(
            f"{size} rows are too many for the log-likelihood and predictive groups, which "
            "are left out. Pass a subset of the rows: posterior.to_arviz(x[:n], y[:n]).",
            PerformanceWarning,
        )
        return {}

    def reduced(read: Callable[[Run], dict[str, Values]], **options: Any) -> dict[str, Values]:
        """Several kinds of values from the same runs, whose layers are costly."""

        def flat(run: Run) -> Values:
            predictor.check_targets(run, "to_arviz")
            return {f"{kind}:{k}": v for kind, own in read(run).items() for k, v in own.items()}

        found = defaultdict[str, Values](dict)
        for key, value in predictor.reduced(data, flat, disable_progbar=quiet, **options).items():
            kind, _, name = key.partition(":")
            found[kind][name] = value
        return found

    def described(run: Run) -> dict[str, Values]:
        exact = {k: s["value"] for k, s in run.where(is_weight).items() if not has_density(s)}
        return {"observed": _observations(run, True), "seen": observed_entries(run), "exact": exact}

    def scored(run: Run) -> dict[str, Values]:
        # ArviZ's loo_pit needs the draws of the very densities that it reweights by.
        drawn = left_out_draws(run)
        if len(observed) == 1 and not drawn:
            drawn = {name: redrawn(site) for name, site in run.where(is_observation).items()}
        return {"scores": entrywise_log_likelihood(run, is_seen), "drawn": drawn}

    first, index = reduced(described, num_samples=1, redraw=False), _row_labels(data)
    observed = {name: value[0] for name, value in first["observed"].items()}
    is_seen = {name: seen[0].cpu() for name, seen in first["seen"].items() if seen.any()}
    # Without its output weights, a marginal gives each row's density given the others. That is
    # the posterior's only if those others are the fit's.
    is_exact = are_fitted and not (fit.bases and size > _MOST_ROWS_LEFT_OUT_EXACTLY)
    found = reduced(scored, redraw=False, without=list(first["exact"]) if is_exact else [])
    scores, predictive = found["scores"], found["drawn"]
    if len(observed) > 1:  # A site may read another's value, which must then be redrawn first.
        predictive = reduced(lambda run: {"": _observations(run)})[""] | predictive
    groups: Groups = {"log_likelihood": {}, "posterior_predictive": {}, "observed_data": {}}
    for name, seen in is_seen.items():
        labels = {axis: index for axis, size in enumerate(seen.shape) if size == len(index)}
        variable = partial(Variable, labels=labels, is_kept=seen)
        groups["log_likelihood"][name] = variable(scores[name].reshape((-1, *seen.shape)))
        if (value := observed.get(name)) is not None:
            groups["observed_data"][name] = variable(value)
            drawn = predictive[name].reshape((-1, *value.shape))
            groups["posterior_predictive"][name] = variable(drawn)
    return groups


def _observations(run: Run, hides: bool = False) -> Values:
    """If it ``hides``, masked values are NaN. Some remain in rows that are otherwise observed."""
    found = {}
    for name, site in run.where(is_observation).items():
        found[name] = value = torch.as_tensor(site["value"])
        if hides and value.is_floating_point():
            found[name] = value.where(present_entries(site), torch.nan)
    return found


def _row_labels(data: Arguments | None) -> np.ndarray:
    """The index of the first table of rows, unless that repeats a label."""
    for own in data.indexes.values() if data else ():
        for index in own.values():
            if data and len(index) == len(data.inputs) and index.is_unique:
                return _as_labels(index)
    return np.empty(0)


def _as_labels(index: Any) -> np.ndarray:
    """NetCDF holds no objects."""
    labels = index.to_numpy()
    return np.array([str(label) for label in labels]) if labels.dtype == object else labels


def _levels(data: Arguments, replay: Replay, values: Values) -> dict[str, dict[int, np.ndarray]]:
    """The axes that have an entry for each category of a column, which just its rows read."""
    rows, found = len(data.inputs), dict[str, dict[int, np.ndarray]]()

    def scores(name: str, value: Tensor) -> np.ndarray:
        parts = pointwise_log_likelihood(replay.run(data, 0, {name: value})).values()
        by_row = [v.movedim(v.shape.index(rows), 0) for v in parts if rows in v.shape]
        return np.hstack([v.reshape(rows, -1).nan_to_num().cpu().numpy() for v in by_row])

    def is_read_by(codes: np.ndarray, name: str, axis: int) -> bool:
        """Halves of the entries take another draw's values, until each has been told apart."""
        first, last = (values[name][draw].movedim(axis, -1) for draw in (0, -1))
        before, size, is_read = scores(name, values[name][0]), first.shape[-1], False
        for bit, side in product(range((size - 1).bit_length()), (0, 1)):
            half = np.arange(size) >> bit & 1 == side
            mixed = last.where(torch.as_tensor(half, device=last.device), first)
            has_moved = (scores(name, mixed.movedim(-1, axis)) != before).any(1)
            if not half[codes[has_moved & (codes >= 0)]].all():
                return False
            is_read |= has_moved.any()
        return is_read

    for (labels, codes), (name, value) in product(_categories(data), values.items()):
        for axis in (axis for axis, size in enumerate(value.shape[1:]) if size == len(labels)):
            # A mixture of two draws may be outside the site's support.
            with suppress(ValueError, RuntimeError, IndexError), trial():
                if is_read_by(codes, name, axis):
                    found.setdefault(name, {})[axis] = np.array(labels)
    return found


def _categories(data: Arguments) -> Iterator[tuple[list[str], np.ndarray]]:
    """Those of each categorical column, with its rows' codes."""
    for table in (one for one in nested_values(data.values) if hasattr(one, "to_numpy")):
        every = list(columns_by_name(table).values()) or [table]
        for column, series in zip(columns_of(table, False), every, strict=False):
            if codes := {label: code for code, label in enumerate(column.get("categories", ()))}:
                yield list(codes), np.array([codes.get(str(one), -1) for one in series])


def _to_arviz(groups: Groups, fit: Fit) -> Any:
    """An ``InferenceData`` for ArviZ 0.x, and a ``DataTree`` from 1.0 on."""
    import xarray

    arviz = import_arviz()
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
            chains = None if title == "observed_data" else fit.num_chains
            datasets[title] = to_dataset(values, chains, taken).assign_attrs(
                inference_library="pyro_gpprior", method=fit.method
            )
    return xarray.DataTree.from_dict(datasets) if is_tree else arviz.InferenceData(**datasets)


def to_dataset(
    variables: Mapping[str, Variable], num_chains: int | None, taken: Collection[str] = ()
) -> "xarray.Dataset":
    """``num_chains=None`` is for data, which has no draws. No axis gets a name that is taken."""
    import xarray

    arrays = {}
    for name, one in variables.items():
        array, first = one.value.detach().cpu().numpy(), []
        if num_chains is not None:
            array = array.reshape(num_chains, len(array) // num_chains, *array.shape[1:])
            first = list(_DRAW_DIMS)
        own = [_unused(f"{name}_dim_{axis}", taken) for axis in range(array.ndim - len(first))]
        coords = dict(zip(first + own, map(np.arange, array.shape), strict=True))
        coords |= {own[axis]: labels for axis, labels in one.labels.items()}
        arrays[name] = xarray.DataArray(array, coords, first + own)
        if one.is_kept is not None and not one.is_kept.all():
            joint = _unused(f"{name}_observation", taken)
            arrays[name] = _only(arrays[name], one.is_kept.numpy(), own, joint)
    return xarray.Dataset(arrays)


def _only(array: Any, is_kept: np.ndarray, dims: Sequence[str], joint: str) -> Any:
    """Entries that form no grid lie along a ``joint`` axis, with the others as coordinates."""
    import xarray

    places = dict(zip(dims, is_kept.nonzero(), strict=False))
    grid = {dim: np.unique(own) for dim, own in places.items()}
    if is_kept[np.ix_(*grid.values())].all():
        return array.isel(grid)
    found = array.isel({dim: xarray.DataArray(own, dims=joint) for dim, own in places.items()})
    return found.assign_coords({joint: np.flatnonzero(is_kept)})


def _unused(name: str, taken: Collection[str]) -> str:
    return _unused(f"{name}_", taken) if name in taken else name


def import_arviz() -> Any:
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
