"""The latents that set the spread of others."""

from contextlib import suppress

import torch
from pyro import poutine
from torch import Tensor

from .._util.checks import has_positive_support
from .._util.pyro_compat import validation
from .._util.random import seeded
from ..nn.tags import is_weight, role_of
from .sites import Run, log_density
from .summary import Program

_MOST_TRIED = 8


@torch.no_grad()
def hierarchical_scales(program: Program) -> list[str]:
    """The user's positive latents on which the prior of several other values depends."""
    latents = program.run.latents
    start = {name: site["value"] for name, site in latents.items()}
    members = [
        k for k, site in latents.items() if site["value"].numel() > 1 and not is_weight(site)
    ]
    scales = [
        k for k, site in latents.items() if not role_of(site) and has_positive_support(site["fn"])
    ]

    def densities(moved: dict[str, Tensor]) -> dict[str, Tensor]:
        sites = Run.of(poutine.condition(program.model, start | moved), program.data).sites
        return {name: log_density(sites[name]) for name in members}

    found = []
    for name in scales[:_MOST_TRIED] if members else ():
        with seeded(0), validation(False), suppress(ValueError, RuntimeError, KeyError):
            before, after = densities({}), densities({name: 0.9 * start[name]})
            if any(before[key] != after[key] for key in members if key != name):
                found.append(name)
    return found
