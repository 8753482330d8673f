"""Which latents have one value for each row, and so mean nothing for other rows."""

import warnings

import torch
from torch import Tensor

from .._util.random import seeded
from ..distributions import MarginalNormal
from .arguments import Arguments, Model
from .sites import Run, is_likelihood, row_plate


def row_latents(model: Model, data: Arguments, run: Run) -> list[str]:
    """Those whose shape changes when the data gains a row. A layer's own sites never count."""
    layers = tuple(f"{name}." for name in run.layers.used)
    latents = {name: site for name, site in run.latents.items() if not name.startswith(layers)}
    if not latents or not data.inputs.numel():
        return []
    has_groups = _has_inputs_for_each_group(data, run)
    rows = data.inputs.shape[-2 if has_groups else 0]
    longer = {key: _lengthened(value, rows, has_groups) for key, value in data.tensors.items()}
    if any(value is data.inputs for value in data.tensors.values()):
        try:
            with seeded(0), warnings.catch_warnings(action="ignore"):
                sites = Run.of(model, data.replace(longer)).sites
            return [
                name
                for name, site in latents.items()
                if name in sites and sites[name]["fn"].shape() != site["fn"].shape()
            ]
        except Exception:  # The model has a fixed size, so only its plates can tell.
            pass
    frames = filter(None, map(row_plate, run.where(is_likelihood).values()))
    plates = {frame.name for frame in frames if frame.size == rows}
    return [
        name
        for name, site in latents.items()
        if isinstance(site["fn"], MarginalNormal)
        or any(frame.name in plates for frame in site["cond_indep_stack"])
    ]


def _has_inputs_for_each_group(data: Arguments, run: Run) -> bool:
    """Whether the inputs are ``(groups, rows, columns)``, and not, say, images."""
    seen = [event.coverage.x for event in run.layers.evaluated]
    seen += [event.coverage.x for event in run.layers.marginalised]
    return data.inputs.ndim > 2 and any(x.shape[:-1] == data.inputs.shape[:-1] for x in seen)


def _lengthened(value: Tensor, rows: int, by_last_axis: bool) -> Tensor:
    axes = [axis for axis, size in enumerate(value.shape) if size == rows]
    if not axes:
        return value
    axis = axes[-1 if by_last_axis else 0]
    return torch.cat([value, value.narrow(axis, rows - 1, 1)], axis)
