"""A model rescaled for minibatches, and the proof that it can be fitted on them."""

from collections.abc import Sequence
from typing import Any

import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger

from .arguments import Arguments, Key, Model
from .rows import grown_latents, grown_plates
from .sites import Run, Site, has_density, is_subsampled, log_density

_VALUES_AT_ONCE = 2**20


def rescaled(model: Model, batch: Arguments, longer: Arguments, key: Key, rows: int) -> Model:
    """The model with its likelihood scaled from whatever batch it is given to ``rows`` rows.

    ``longer`` has one row more than ``batch``, and the argument ``key`` holds rows.
    """
    plates, exempt = _row_plates(model, batch, longer)

    def scaled_model(*args: Any, **kwargs: Any) -> Any:
        size = len(args[key] if isinstance(key, int) else kwargs[key])
        with _ScaleRows(plates, exempt, rows / size):
            return model(*args, **kwargs)

    return scaled_model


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
