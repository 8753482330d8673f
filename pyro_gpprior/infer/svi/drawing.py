"""Many draws from a fitted guide."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch

from ..._util.progress import progress
from ...program.arguments import Arguments
from ...program.replay import Cover, Replay
from ...program.sites import Run
from ..record import Draws, of_each_draw
from .conditional import AdaptiveGuide


def guide_draws(
    guide: Any, data: Arguments, names: Sequence[str], count: int, quiet: bool, is_lenient: bool
) -> Draws:
    """Of the sites ``names``, as ``(count, ...)``. Call it without gradients.

    If it ``is_lenient``, other draws stand in for any whose output weights fail to factor.
    """

    def read(run: Run) -> Draws:
        return {name: run.sites[name]["value"] for name in names}

    if not names:
        return {}
    if not isinstance(guide, AdaptiveGuide):
        replay = Replay(guide, {}, {}, redraw=False)
        return of_each_draw(replay, Cover.whole(data), count, read, "Drawing", quiet)
    own = [name for name in names if name not in guide.weights.sites]
    others = guide_draws(guide.others, guide.data, own, count, quiet, is_lenient)
    if len(own) == len(names):
        return others
    if not others:
        weights = torch.vmap(guide.weights.unflatten)(guide.conditional({}, None).sample(count))
        return {name: weights[name].contiguous() for name in names}
    # Their Gaussian takes derivatives of the model, which cannot be run on many draws at once.
    draws = []
    for index in progress(range(count), desc="Drawing", quiet=quiet, leave=False, delay=1):
        given = {name: value[index] for name, value in others.items()}
        with suppress(*[torch.linalg.LinAlgError] * is_lenient):
            draws.append(given | guide.draw(given)[0])
    return {k: torch.stack([draws[i % len(draws)][k] for i in range(count)]) for k in names}
