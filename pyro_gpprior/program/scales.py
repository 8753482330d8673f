"""Warn if the data is far off the scale of the prior, outside its domain, or lacks a code."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from .._util.checks import base_constraint, has_positive_support, is_coarse
from .._util.random import trial
from .._util.warnings import InputWarning, warn
from ..network.coverage import Coverage
from ..nn.events import Layer
from .arguments import Arguments
from .codes import warn_of_missing_codes
from .sites import Run, Site, is_observation, unmasked_entries
from .summary import Program

_MOST_DRAWS = 24
_TOO_LARGE, _TOO_LARGE_IN_LOGS = 4.0, 2.0
_TOO_SMALL = 0.01
_REMEDY = "Standardise the targets, or set outputscale and the noise's prior in their units."
_REMEDY_UNDER_A_LINK = "Add an intercept or an offset, or raise outputscale."
_OF_PARAMETERS = " Parameters are judged at their starting values."


@torch.no_grad()
def warn_if_off_scale(program: Program, share: float = 1.0) -> None:
    """A complaint stands only if it holds at every one of some draws from the prior.

    ``share`` is the part of all the rows that the program's data holds.
    """
    model, data = program.model, program.data
    warn_of_missing_codes(model, data)
    if not program.summary.layers:
        return
    complaints = None
    # A draw from far out in a prior's tail may upset the model, which is no matter here.
    with trial():
        for _ in range(_MOST_DRAWS):
            with suppress(ValueError, RuntimeError):
                found = set(_complaints(run := Run.of(model, data), Run.of(model, data), share))
                found |= _about_inputs(run, partial(_off_columns, data))
                complaints = found if complaints is None else complaints & found
                if not complaints:
                    return
    for complaint in sorted(complaints or ()):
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


def _complaints(run: Run, other: Run, share: float) -> Iterator[str]:
    yield from _about_inputs(run, partial(_off_domain_or_scale, share))
    note = _OF_PARAMETERS if run.params else ""
    for name, site in run.where(is_observation).items():
        if name not in other.sites or not _has_a_scale(site):
            continue
        draws = [one.sites[name]["fn"]() for one in (run, other)]
        counts, *values = torch.broadcast_tensors(unmasked_entries(site), site["value"], *draws)
        y, a, b = (value[counts].double() for value in values)
        is_count, dtype = site["fn"].support.is_discrete, draws[0].dtype
        if not is_count and site["value"].itemsize > dtype.itemsize and is_coarse(y, dtype):
            yield (
                f"The values of {name!r} need float64, but the model computes their distribution "
                f"in {dtype}. Subtract their level, or pass the inputs in float64."
            )
        # A vague prior on the user's own sites does no harm, so the layers must be too wide too.
        least_spread = _TOO_SMALL * a.std().clamp_max(_spread(run))
        is_far = _is_far(y, a, b, _TOO_LARGE, least=float(is_count))
        if is_positive := has_positive_support(site["fn"]):
            # Under a log link, a value that is usual for the prior can be many times most draws.
            is_far = is_far and _is_far(y.log1p(), a.log1p(), b.log1p(), _TOO_LARGE_IN_LOGS)
        remedy = (_REMEDY_UNDER_A_LINK if is_count or is_positive else _REMEDY) + note
        if is_far:
            yield f"The values of {name!r} lie far beyond what the prior can produce. {remedy}"
        elif not is_count and len(y) > 2 and 0 < y.std() < least_spread:
            yield f"The values of {name!r} vary far less than any draw of the prior. {remedy}"


def _is_far(y: Tensor, a: Tensor, b: Tensor, times: float, least: float = 0.0) -> bool:
    """Whether the targets are that many ``times`` as far from the draw ``a`` as another draw is."""
    return bool((y - a).abs().median() > times * (a - b).abs().median().clamp_min(least))


def _spread(run: Run) -> float:
    """The most that a layer's values vary."""
    spreads = [part.std() for event in run.layers.evaluated for part in event.parts]
    spreads += [event.features.std(-2).norm(dim=-1).max() for event in run.layers.marginalised]
    return max(map(float, spreads), default=0.0)


def _has_a_scale(site: Site) -> bool:
    support = base_constraint(getattr(site["fn"], "support", None))
    is_unbounded = support is not None and not hasattr(support, "upper_bound")
    return is_unbounded and isinstance(site["value"], Tensor)
