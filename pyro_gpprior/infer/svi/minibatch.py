"""A model rescaled for minibatches, and the proof that it can be fitted on them."""

from typing import Any

import torch
from pyro import poutine
from pyro.poutine.messenger import Messenger

from ...program.arguments import Model
from ...program.sites import Run, Site, has_density, is_subsampled, log_density
from .batches import Batches

_VALUES_AT_ONCE = 2**20


def rescaled(model: Model, batches: Batches, rows: int) -> Model:
    """The model with its likelihood scaled from whatever batch it is given to ``rows`` rows."""
    plates, key = _row_plates(model, batches), batches.keys[0]

    def scaled_model(*args: Any, **kwargs: Any) -> Any:
        size = len(args[key] if isinstance(key, int) else kwargs[key])
        with _ScaleRows(plates, rows / size):
            return model(*args, **kwargs)

    return scaled_model


def check_missing_values(model: Model, batches: Batches) -> None:
    """Find NaN now, not at some late step, unless the model masks it itself."""
    for key in batches.keys:
        column = batches.data.values[key]
        size = max(_VALUES_AT_ONCE // max(column[0].numel(), 1), 1)
        for start in range(0, len(column), size):
            found = (~column[start : start + size].isfinite()).nonzero()
            if not len(found):
                continue
            found[:, 0] += start
            try:
                Run.at_start(model, batches.data.take(batches.keys, found[: batches.size, 0]))
            except ValueError as error:
                raise ValueError(
                    f"The model's argument {key!r} holds NaN or infinity, first at index "
                    f"{found[0].tolist()}. Drop or fill those entries."
                ) from error
            break


def _row_plates(model: Model, batches: Batches) -> set[str]:
    """Compare two batch sizes: whatever changes depends on the rows."""
    first = Run.at_start(model, batches.spread(batches.size))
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
        second = Run.of(model, batches.spread(batches.size + 1))
    for name, site in first.latents.items():
        if name not in second.sites or site["value"].shape != second.sites[name]["value"].shape:
            raise ValueError(
                f"The latent site {name!r} has one value for each row, which minibatches "
                "would mix up. Move it out of the row plate, or drop batch_size."
            )
    values = {name: site["value"] for name, site in first.latents.items()}
    with torch.no_grad():
        second = Run.of(poutine.condition(model, values), batches.spread(batches.size + 1))
    plates = set()
    for name, site in first.where(has_density).items():
        other = second.sites.get(name, site)
        frames = zip(site["cond_indep_stack"], other["cond_indep_stack"], strict=True)
        changed = {a.name for a, b in frames if a.size != b.size or a.size == -1}
        plates |= changed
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
    return plates


class _ScaleRows(Messenger):
    def __init__(self, plates: set[str], scale: float) -> None:
        super().__init__()
        self.plates, self.scale = plates, scale

    def _pyro_sample(self, msg: Site) -> None:
        if msg["is_observed"] and any(f.name in self.plates for f in msg["cond_indep_stack"]):
            msg["scale"] = msg["scale"] * self.scale
