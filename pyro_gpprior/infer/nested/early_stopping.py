"""A network, which overfits the marginal likelihood unless it is stopped early.

Ober, Rasmussen and van der Wilk (2021), "The promises and pitfalls of deep kernel learning".
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ...latent.joint import MOST_HYPERPARAMETERS
from ...latent.model import LatentModel
from ...latent.structure import X
from .. import budget
from ..data.rows import Rows
from .mode import MOST_STEPS, Mode, first_objective, new_search
from .solvers import Costed

_STRIDE, _PATIENCE = 3, 8
# What the held-out rows must lose for a few parameters to count as overfitted.
_NATS = 2.0
# A row is held out for every so many that predict it.
_MOST_HELD_OUT, _ONE_IN, FEWEST_ROWS = 250, 5, 25


def before_layers(mode: Mode) -> Tensor:
    """Which entries of theta are parameters that compute a layer's inputs."""
    joint = mode.model.joint
    if not joint.leaves:
        return torch.zeros_like(mode.theta, dtype=torch.bool)
    is_read = mode.model.moving(mode.theta, lambda point: [one[X] for one in point.inputs])
    is_read[: joint.latents.size] = False
    return is_read


def network_of(mode: Mode) -> Tensor | None:
    """Which entries of theta are a module's parameters, or shape features, if they are many."""
    if not mode.search.has_a_network:
        return None
    joint, is_network = mode.model.joint, mode.moving_features()
    latents, *parameters = joint.split(is_network)
    latents.fill_(False)
    for leaf, entries in zip(joint.leaves, parameters, strict=True):
        entries |= isinstance(leaf, torch.nn.Parameter)
    return is_network if is_network.sum() > MOST_HYPERPARAMETERS else None


def after_steps(mode: Mode, steps: int) -> Tensor:
    """Theta after a climb of that length."""
    objective = _objective(mode.model, mode.theta)
    if here := objective.at(mode.theta, with_gradient=True):
        mode.search.climb(objective, here, steps)
    return mode.theta


def best_on_held_out(mode: Mode, rows: Rows, *, is_small: bool = False) -> Tensor | None:
    """The theta of a climb without a few of the ``rows`` that predicts those best.

    A network that ``is_small`` climbs to its mode. It gets ``None`` if that predicts as well.
    """
    count = min(len(mode.model.data.inputs), rows.total)
    held = min(count // _ONE_IN, _MOST_HELD_OUT)
    fitted, given, joint = (
        _objective(mode.model.on(rows.sample(end, start)), mode.theta)
        for start, end in ((held, count), (held, _ONE_IN * held), (0, _ONE_IN * held))
    )
    search = new_search(mode.model, mode.theta, mode.search.bar) if is_small else mode.search
    path = [(-math.inf, mode.theta)]
    here, best = fitted.at(mode.theta, with_gradient=True), 0
    while here and not search.is_settled and (is_small or len(path) <= best + _PATIENCE):
        here, theta = search.climb(fitted, here, _STRIDE), search.theta[None]
        score = (joint.values(theta, None) - given.values(theta, None)).nan_to_num(-math.inf)
        path.append((float(score), search.theta))
        best = max(range(len(path)), key=lambda index: path[index][0])
        if len(path) * _STRIDE > 4 * MOST_STEPS:
            break
    return None if is_small and path[-1][0] >= path[best][0] - _NATS else path[best][1]


def held(mode: Mode, theta: Tensor, is_network: Tensor) -> Mode:
    """At ``theta``, with the rest still free to move."""
    search = new_search(mode.model, theta, mode.search.bar, ~is_network)
    return Mode.at(mode.model, replace(search, losses=mode.search.losses), with_gradient=True)


@torch.no_grad()
def _objective(model: LatentModel, theta: Tensor) -> Costed:
    """Cells as large as a step can afford, since they follow the features only as those start."""
    size = max(math.isqrt(int(budget.SEARCH_STEP / model.shape[0])), budget.FIRST_CELL)
    cells = Costed.in_function_space(model, model.at(theta[None]), size)
    return cells or first_objective(model, theta[None])[0]
