"""Checks before a fit: of codes and columns, and of the data against the prior's scale."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from .._util.checks import base_constraint, has_positive_support, loses_spread
from .._util.random import trial
from .._util.warnings import InputWarning, warn
from ..network.coverage import Coverage
from ..nn.events import Layer
from .arguments import Arguments
from .codes import check_codes
from .sites import Run, Site, is_observation, unmasked_entries
from .summary import Program

_MOST_DRAWS = 24
# At a quantile of the rows, how many times as far out as a far draw the targets may lie.
# A fifth of them are a peak that the prior lacks, and fewer are outliers.
_TOO_FAR = {0.5: 2.0, 0.8: 4.0}
# Factors on those. With no function that the noise could swallow, a conflict does less harm.
_SLACK_WITHOUT_LAYERS, _SLACK_IN_LOGS = (3.0, math.inf), (1.5, 1.5)
_RUNS_FOR_A_TAIL, _MOST_PAIRS = 8, 256
_TOO_SMALL = 0.01
# Over the root of the rows, the correlation of neighbours that noise seldom exceeds.
_BY_CHANCE = 1.5
_REMEDY = "Standardise the targets, or set outputscale and the other priors in their units."
_REMEDY_UNDER_A_LINK = "Add an intercept or an offset, or raise outputscale."
_REMEDY_FOR_ROUNDING = "Subtract their level, or pass the inputs in float64."
_OF_PARAMETERS = " Parameters are judged at their starting values."


@torch.no_grad()
def warn_if_off_scale(program: Program, share: float = 1.0) -> None:
    """A complaint stands only if it holds after every one of some draws from the prior.

    ``share`` is the part of all the rows that the program's data holds. Raises if codes or columns
    would be misread, or the targets rounded.
    """
    model, data = program.model, program.data
    check_codes(model, data)
    for complaint in _about_inputs(program.run, partial(_off_columns, data)):
        raise ValueError(complaint)
    if program.run.params and not program.summary.layers:  # Parameters are held by no prior.
        return
    complaints, drawn = None, defaultdict[str, list[Tensor]](list)
    # A draw from far out in a prior's tail may upset the model, which is no matter here.
    with trial():
        for count in range(_MOST_DRAWS):
            with suppress(ValueError, RuntimeError):
                are_enough = count >= _MOST_DRAWS - _RUNS_FOR_A_TAIL
                runs = Run.of(model, data), Run.of(model, data)
                found = set(_complaints(*runs, share, drawn, are_enough))
                complaints = found if complaints is None else complaints & found
                if not complaints:
                    return
    for complaint in sorted(complaints or ()):
        if complaint.endswith(_REMEDY_FOR_ROUNDING):
            raise ValueError(complaint)
        warn(complaint, InputWarning)


def domain_complaints(run: Run) -> set[str]:
    return _about_inputs(run, lambda _, inputs: inputs.off_domain())


def _about_inputs(run: Run, judge: Callable[[Layer, Coverage], str | None]) -> set[str]:
    return {
        f"The inputs of {event.layer.name!r} {misfit}"
        for events in (run.layers.evaluated, run.layers.marginalised)
        for event in events
        if (misfit := judge(event.layer, event.coverage))
    }


def _off_domain_or_scale(share: float, layer: Layer, inputs: Coverage) -> str | None:
    # At the width "auto", the search also starts from the inputs' own scale.
    width = sum(layer.network.widths) if layer.learns_inputs and not layer.is_auto else None
    return inputs.off_domain() or inputs.off_scale(share, climbs_at=width)


def _off_columns(data: Arguments, _: Layer, inputs: Coverage) -> str | None:
    for key, value in data.tensors.items():
        if "" in data.columns.get(key, ()) and value.to(inputs.x).equal(inputs.x):
            return inputs.off_columns([column["name"] for column in data.columns[key][""]])
    return None


def _complaints(
    run: Run, other: Run, share: float, drawn: dict[str, list[Tensor]], are_enough: bool
) -> Iterator[str]:
    """``drawn`` gathers each site's values over the runs, until they ``are_enough`` for a tail."""
    yield from _about_inputs(run, partial(_off_domain_or_scale, share))
    note = _OF_PARAMETERS if run.params else ""
    # A prior that is masked is flat, whatever its draws are.
    is_flat = not all(unmasked_entries(site).any() for site in run.latents.values())
    for name, site in run.where(is_observation).items():
        if name not in other.sites or not _has_a_scale(site):
            continue
        draws = [one.sites[name]["fn"]() for one in (run, other)]
        counts, *values = torch.broadcast_tensors(unmasked_entries(site), site["value"], *draws)
        y, a, b = (value[counts].double() for value in values)
        drawn[name] += [a, b]
        is_count, dtype = site["fn"].support.is_discrete, draws[0].dtype
        if not is_count and site["value"].itemsize > dtype.itemsize and loses_spread(y, dtype):
            yield (
                f"The values of {name!r} need float64, but the model computes their distribution "
                f"in {dtype}. {_REMEDY_FOR_ROUNDING}"
            )
        # A vague prior on the user's own sites does no harm, so the layers must be too wide too.
        least_spread = _TOO_SMALL * a.std().clamp_max(_spread(run))
        is_positive, so_far = has_positive_support(site["fn"]), torch.stack(drawn[name])
        is_far = not is_flat and bool(run.layers.used or not is_positive)
        slack = (1.0, 1.0) if run.layers.used else _SLACK_WITHOUT_LAYERS
        is_far = is_far and _is_far(y, so_far, are_enough, slack, least=float(is_count))
        if is_far and is_positive:
            # Under a log link, a value that is usual for the prior can be many times most draws.
            is_far = _is_far(y.log1p(), so_far.log1p(), are_enough, _SLACK_IN_LOGS)
        if not (is_far or is_flat or is_positive or is_count or domain_complaints(run)):
            is_far = any(_has_far_signal(x, y, so_far, are_enough) for x in _rows_of(run, counts))
        remedy = (_REMEDY_UNDER_A_LINK if is_count or is_positive else _REMEDY) + note
        if is_far:
            yield f"The values of {name!r} lie far beyond what the prior can produce. {remedy}"
        if not is_count and len(y) > 2 and 0 < y.std() < least_spread:
            yield f"The values of {name!r} vary far less than any draw of the prior. {remedy}"


def _is_far(
    y: Tensor, draws: Tensor, are_enough: bool, slack: tuple[float, float], least: float = 0.0
) -> bool:
    """Whether the targets lie beyond all the draws, and far beyond once those ``are_enough``."""
    if not (is_known := y.isfinite()).any():
        return False
    distances = _from_centre(y, draws)[:, is_known].abs().sort().values
    quantiles = distances[:, [int(share * (distances.shape[1] - 1)) for share in _TOO_FAR]]
    bounds = _reach(quantiles[1:].clamp_min(least), [*_TOO_FAR.values()], are_enough)
    return bool((quantiles[0] > y.new_tensor(slack) * bounds).any())


def _has_far_signal(x: Tensor, y: Tensor, draws: Tensor, are_enough: bool) -> bool:
    """Whether neighbouring rows vary together far more than in the draws.

    A wide prior on the noise can reach their size, but only by taking their signal for noise.
    """
    rows = y.isfinite().nonzero()[:, 0]
    if len(rows := rows[:: len(rows) // _MOST_PAIRS + 1]) < 3:
        return False
    x, values = x[rows].double(), _from_centre(y[rows], draws[:, rows])
    x = (x - x.mean(0)) / x.std(0).clamp_min(1e-300)
    nearest = torch.cdist(x, x).fill_diagonal_(math.inf).argmin(1)
    size, values = values[1:].abs().median(), values - values.quantile(0.5, 1, keepdim=True)
    most = values.abs().quantile(max(_TOO_FAR), 1, keepdim=True)  # Any beyond may be outliers.
    values = values.clamp(-most, most)
    shared, whole = ((values * v).mean(1, keepdim=True) for v in (values[:, nearest], values))
    # On few rows, much of a large noise looks like a signal by chance.
    shared = shared.where(shared > _BY_CHANCE * whole / len(rows) ** 0.5, 0).sqrt()
    # Draws that are merely rougher or smoother than the targets are no conflict of size.
    least = values[1:].std(1).quantile(0.5).maximum(size)
    theirs = shared[1:].sort(0).values[:-1]  # One draw may still have that luck.
    return bool(shared[0] > _reach(theirs.maximum(least), [_TOO_FAR[0.5]], are_enough))


def _rows_of(run: Run, counts: Tensor) -> Iterator[Tensor]:
    """The inputs of each layer that has one row for each target, at those that count."""
    for events in (run.layers.evaluated, run.layers.marginalised):
        inputs = (event.coverage.x for event in events)
        yield from (x[counts] for x in inputs if x.shape[:-1] == counts.shape)


def _from_centre(y: Tensor, draws: Tensor) -> Tensor:
    """The targets and then the draws, less each row's median draw."""
    return torch.cat([y[None], draws]) - draws.sort(0).values[len(draws) // 2 - 1 :][:2].mean(0)


def _reach(theirs: Tensor, factors: list[float], are_enough: bool) -> Tensor:
    """The largest of each column, and once they ``are_enough``, ``factors`` times its far ones."""
    bounds = theirs.amax(0)
    if are_enough:
        # A prior with a heavy tail reaches as far again beyond its far draws.
        usual, far = theirs.quantile(theirs.new_tensor([0.5, 0.9]), 0)
        bounds = bounds.maximum(far * (far / usual).maximum(theirs.new_tensor(factors)))
    return bounds


def _spread(run: Run) -> float:
    """The most that a layer's values vary."""
    spreads = [part.std() for event in run.layers.evaluated for part in event.parts]
    spreads += [event.features.std(-2).norm(dim=-1).max() for event in run.layers.marginalised]
    return max(map(float, spreads), default=0.0)


def _has_a_scale(site: Site) -> bool:
    support = base_constraint(getattr(site["fn"], "support", None))
    is_unbounded = support is not None and not hasattr(support, "upper_bound")
    return is_unbounded and isinstance(site["value"], Tensor)
