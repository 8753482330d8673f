"""Places to start from at which a model has a density. A failed one is replaced by another."""

import torch

from ..._util.pyro_compat import validation
from ...nn.tags import is_weight
from ...program.arguments import Arguments, Model
from ...program.sites import Run
from ...program.summary import Program
from .chains import as_in_a_chain
from .compiling import noting_wild
from .engine import Vector
from .potential import Potential

_ATTEMPTS = 100


def started(model: Model, data: Arguments) -> Program:
    """At the priors' medians, or if a matrix fails to factor there, at a draw of the priors."""
    failures: list[Exception] = []
    with noting_wild(failures):
        return Program.start(model, data)
    for _ in range(_ATTEMPTS):
        with noting_wild(failures):
            with torch.no_grad(), validation(False):
                sites = Run.of(model, data).latents
            draws = {name: site["value"] for name, site in sites.items() if not is_weight(site)}
            return Program.start(model, data, draws)
    raise failures[0]


def random_starts(potential: Potential, count: int) -> list[Vector]:
    """Each has a finite density and gradient."""
    starts, failures = [], list[Exception]()
    for attempt in range(count * _ATTEMPTS):
        with as_in_a_chain(), noting_wild(failures):
            position = potential.random_position(is_central=attempt < 10 * count)
            energy, slope = potential.with_gradient(position, potential.first_reference)
            # A chain cannot leave a cliff on which rounding alone changes the energy by a nat.
            is_steep = (slope * position).norm() * torch.finfo(torch.float32).eps > 1
            is_finite = energy.isfinite() and slope.isfinite().all()
            if is_finite and (attempt >= 5 * count or not is_steep):
                starts.append(position.numpy())
        if len(starts) == count:
            return starts
    if starts:
        return (starts * count)[:count]
    raise ValueError(
        "The model's density is zero or NaN at every start tried. Check that the data is in "
        "the likelihood's support and on the scale of the priors."
    ) from next(iter(failures), None)
