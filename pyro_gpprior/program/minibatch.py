"""A model rescaled for minibatches, and the proof that it can be fitted on them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from pyro import poutine
from pyro.distributions.util import scale_and_mask
from pyro.poutine.messenger import Messenger
from torch import Tensor
from torch.distributions import biject_to
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._util.pyro_compat import validation, whole_plates
from .._util.random import seeded
from ..network.network import OUTPUT_SITES
from ..nn.tags import is_weight
from .arguments import Arguments, Key, Model
from .rows import grown_latents, grown_plates
from .sites import Run, Site, has_density, is_subsampled, log_density

_VALUES_AT_ONCE = 2**20
_PROBED_ROWS = 97
_MOST_ROUNDING = 1e-4


def rescaled(model: Model, batch: Arguments, longer: Arguments, key: Key, rows: int) -> Model:
    """The model with its likelihood scaled from whatever batch it is given to ``rows`` rows.

    ``longer`` has one row more than ``batch``, and the argument ``key`` holds rows.
    """
    plates, exempt = _row_plates(model, batch, longer)
    if len(batch.values[key]) < rows:
        keys = [k for k, value in longer.tensors.items() if len(value) != len(batch.values[k])]
        _check_uncoupled(model, longer, keys, exempt)
    return partial(_run_scaled, model, plates, exempt, key, rows)


def _run_scaled(
    model: Model,
    plates: set[str],
    exempt: set[str],
    key: Key,
    rows: int,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    size = len(args[key] if isinstance(key, int) else kwargs[key])
    with _ScaleRows(plates, exempt, rows / size), whole_plates():
        return model(*args, **kwargs)


@torch.no_grad()
def rows_are_separate(model: Model, data: Arguments, keys: Sequence[Key]) -> bool:
    """Whether the model treats a row the same among any others, and gives its layers just the rows.

    It does not if it standardises a column, counts the rows or takes a lag, say.
    """
    try:
        given, runs = _whole_and_parts(model, data, keys)
        for name, site in runs[0].where(has_density).items():
            total, a, b = (log_density(run.sites[name]).double() for run in runs)
            slack = 1e-5 * (a.abs() + b.abs())
            is_shared = name in given or a == b
            if is_subsampled(site) or not ((a if is_shared else a + b) - total).abs() <= slack:
                return False
        calls = zip(*(run.layers.evaluated for run in runs), strict=True)
        return all(x.x.allclose(torch.cat([a.x, b.x], -2), 1e-5, 1e-6) for x, a, b in calls)
    except (ValueError, RuntimeError, IndexError, KeyError):
        return False


def _whole_and_parts(
    model: Model, data: Arguments, keys: Sequence[Key]
) -> tuple[dict[str, Tensor], list[Run]]:
    """Values for the latents, and at them the runs on some rows and on two parts of those."""
    rows = torch.linspace(0, len(data.values[keys[0]]) - 1, _PROBED_ROWS).round().long()
    parts = rows, *rows.tensor_split([_PROBED_ROWS // 3])
    with seeded(0), validation(False):
        given = _away_from_zero(Run.at_start(model, data.take(keys, rows)))
        model = poutine.condition(model, given)
        return given, [Run.of(model, data.take(keys, part)) for part in parts]


@torch.no_grad()
def _check_uncoupled(model: Model, data: Arguments, keys: Sequence[Key], exempt: set[str]) -> None:
    """Refuses only on proof, where :func:`rows_are_separate` also answers no in doubt."""
    try:
        with _WithoutRegularisers():
            given, (whole, *parts) = _whole_and_parts(model, data, keys)
            with validation(False), seeded(0):
                a, b = (Run.of(poutine.condition(model, given), data) for _ in range(2))
        names = whole.where(has_density).keys() - given.keys() - exempt
        gaps = {}
        for name in sorted(names):
            site, apart = whole.sites[name], sum(log_density(run.sites[name]) for run in parts)
            terms = scale_and_mask(site["fn"].log_prob(site["value"]), site["scale"], site["mask"])
            if log_density(a.sites[name]) == log_density(b.sites[name]):  # Or it has noise.
                gaps[name] = (terms.sum() - apart).abs() / (terms.abs().sum() + _PROBED_ROWS)
    except (ValueError, RuntimeError, IndexError, KeyError):  # It may need batches of one size.
        return
    for name in (name for name, gap in gaps.items() if gap > _MOST_ROUNDING):
        raise ValueError(
            f"A row's density at {name!r} depends on the rows beside it, so batch_size or shards "
            "would fit another model. Standardise, count or take lags before the fit, leave any "
            "lookup table out of row_args, or drop batch_size."
        )


class _WithoutRegularisers(TorchFunctionMode):
    """Batch normalisation and dropout are meant to act on a batch."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_skipped = func in (functional.batch_norm, functional.dropout)
        return args[0] if is_skipped else func(*args, **kwargs or {})


def _away_from_zero(run: Run) -> dict[str, Tensor]:
    """Values for the latents, at which every term of the model counts, and a marginal's weights."""
    values = {}
    for name, site in run.latents.items():
        if site["fn"].support.is_discrete or is_weight(site):
            values[name] = site["fn"].sample()
        else:
            to_support = biject_to(site["fn"].support)
            values[name] = to_support(to_support.inv(site["value"]) + 0.3)
    for layer in (event.layer for event in run.layers.marginalised):
        for attribute in OUTPUT_SITES & layer.network.shapes.keys():
            values[layer.sites[attribute][-1]] = torch.randn(layer.network.shapes[attribute])
    return values


def check_missing_values(model: Model, data: Arguments, keys: Sequence[Key], most: int) -> None:
    """Find NaN now, not at some late step, unless the model masks it itself."""
    for key in keys:
        column = data.values[key]
        size = max(_VALUES_AT_ONCE // max(column[0].numel(), 1), 1)
        for start in range(0, len(column), size):
            found = (~column[start : start + size].isfinite()).nonzero()
            if not len(found):
                continue
            found[:, 0] += start
            try:
                Run.at_start(model, data.take(keys, found[:most, 0]))
            except ValueError as error:
                raise ValueError(
                    f"The model's argument {key!r} holds NaN or infinity, first at index "
                    f"{found[0].tolist()}. Drop or fill those entries."
                ) from error
            break


def _row_plates(model: Model, batch: Arguments, longer: Arguments) -> tuple[set[str], set[str]]:
    """The plates over the rows, and the sites outside them, whatever their own plates are named."""
    first = Run.at_start(model, batch)
    if first.layers.marginalised:
        raise ValueError(
            "marginal couples all the rows, so it cannot be used with batch_size or shards. Pass "
            "all the rows, or observe Normal(f(x), noise) inside a plate over them."
        )
    for name, site in first.sites.items():
        if site["type"] == "sample" and is_subsampled(site):
            raise ValueError(
                f"The plate around {name!r} subsamples itself, so batch_size would subsample "
                "twice. Write pyro.plate(name, len(x)), or drop batch_size."
            )
    with torch.no_grad():
        second = Run.of(model, longer)
    for name in (*grown_latents(first, second), *(first.latents.keys() - second.sites.keys())):
        raise ValueError(
            f"The latent site {name!r} has one value for each row, which minibatches "
            "would mix up. Move it out of the row plate, or drop batch_size."
        )
    values = {name: site["value"] for name, site in first.latents.items()}
    with torch.no_grad():
        second = Run.of(poutine.condition(model, values), longer)
    plates, exempt = set[str](), set[str]()
    for name, site in first.where(has_density).items():
        other = second.sites.get(name, site)
        plates |= (changed := grown_plates(site, other))
        if name in second.sites and not changed:
            exempt.add(name)
        scales = [torch.as_tensor(one["scale"]) for one in (site, other)]
        if scales[0].ndim == scales[1].ndim == 0 and scales[0] != scales[1]:
            raise ValueError(
                f"The model scales {name!r} by the size of its batch, as run_svi also does. Remove "
                "that scale."
            )
        if not changed and not torch.allclose(log_density(site), log_density(other), rtol=1e-6):
            raise ValueError(
                f"The site {name!r} depends on the rows but is outside their plate, so "
                "batch_size cannot rescale it. Put it in pyro.plate(name, len(x))."
            )
    if not plates:
        raise ValueError(
            "No observed site is in a plate over the rows, so batch_size has nothing to "
            "rescale. Observe inside pyro.plate(name, len(x)), and check row_args."
        )
    return plates, exempt


class _ScaleRows(Messenger):
    def __init__(self, plates: set[str], exempt: set[str], scale: float) -> None:
        super().__init__()
        self.plates, self.exempt, self.scale = plates, exempt, scale

    def _pyro_sample(self, msg: Site) -> None:
        is_in_rows = any(frame.name in self.plates for frame in msg["cond_indep_stack"])
        if is_in_rows and msg["is_observed"] and msg["name"] not in self.exempt:
            msg["scale"] = msg["scale"] * self.scale
