"""Where the rows are in a model's sites: in whatever changes when the data gains one."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .._util.random import trial
from ..distributions import MarginalNormal
from ..nn.tags import role_of
from .arguments import Arguments, Model
from .sites import Run, Site, is_likelihood, row_plate


def grown_latents(shorter: Run, longer: Run) -> list[str]:
    pairs = ((name, site, longer.sites.get(name, site)) for name, site in shorter.latents.items())
    return [name for name, a, b in pairs if a["fn"].shape() != b["fn"].shape()]


def grown_plates(shorter: Site, longer: Site) -> set[str]:
    frames = zip(shorter["cond_indep_stack"], longer["cond_indep_stack"], strict=True)
    return {a.name for a, b in frames if a.size != b.size or a.size == -1}


def grown_axes(
    shorter: Mapping[str, Tensor], longer: Mapping[str, Tensor], rows: int
) -> dict[str, int]:
    """From the right, each value's axis that has an entry for each of the shorter's ``rows``."""
    axes = {}
    for name, value in shorter.items():
        changed = [a for a in range(value.ndim) if value.shape[a] != longer[name].shape[a]]
        if [value.shape[a] for a in changed] not in ([], [rows]):
            raise ValueError(
                f"The site {name!r} has no single axis with one entry for each row, so "
                "batch_size cannot split it. Give it such an axis, or leave out batch_size."
            )
        if changed:
            axes[name] = changed[0] - value.ndim
    return axes


def row_latents(model: Model, data: Arguments, run: Run) -> list[str]:
    """Those whose shape changes when the data gains a row. A layer's own sites never count."""
    latents = {name: site for name, site in run.latents.items() if not role_of(site)}
    if not latents or not data.inputs.numel():
        return []
    has_groups = _has_inputs_for_each_group(data, run)
    rows = data.inputs.shape[-2 if has_groups else 0]
    longer = {key: _lengthened(value, rows, has_groups) for key, value in data.tensors.items()}
    if any(value is data.inputs for value in data.tensors.values()):
        try:
            with trial():
                grown = grown_latents(run, Run.of(model, data.replace(longer)))
            return [name for name in grown if name in latents]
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
