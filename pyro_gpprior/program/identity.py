"""What tells one fit from another, so that the two do not share their noise."""

from contextlib import suppress
from typing import overload

import torch

from .._util.pyro_compat import validation
from .._util.random import seed_for
from .sites import has_density, is_observation, log_density
from .summary import Program


@overload
def fit_seed(seed: int, program: Program) -> int: ...
@overload
def fit_seed(seed: None, program: Program) -> None: ...


@torch.no_grad()
def fit_seed(seed: int | None, program: Program) -> int | None:
    """From the user's seed, the data and the model. Names do not count, nor small rounding."""
    sites = program.run.where(has_density).values()
    observed = [site["value"] for site in sites if is_observation(site)]
    densities = []
    for site in sites:
        with validation(False), suppress(NotImplementedError, ValueError):  # The fit will say so.
            densities.append(f"{float(log_density(site)):.3g}")
    return seed_for(seed, program.data.values, observed, densities)
