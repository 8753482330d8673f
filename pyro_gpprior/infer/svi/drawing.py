"""Many draws from a fitted guide."""

from collections.abc import Sequence
from typing import Any

import torch

from ..._util.progress import progress
from ...program.arguments import Arguments
from ...program.replay import Cover, Replay
from ...program.sites import Run
from ..record import Draws, of_each_draw, stack
from .conditional import AdaptiveGuide


def guide_draws(
    guide: Any, data: Arguments, names: Sequence[str], count: int, quiet: bool
) -> Draws:
    """Of the sites ``names``, as ``(count, ...)``. Call it without gradients."""

    def read(run: Run) -> Draws:
        return {name: run.sites[name]["value"] for name in names}

    if not names:
        return {}
    if not isinstance(guide, AdaptiveGuide):
        replay = Replay(guide, {}, {}, redraw=False)
        return of_each_draw(replay, Cover.whole(data), count, read, "Drawing", quiet)
    own = [name for name in names if name not in guide.weights.sites]
    others = guide_draws(guide.others, guide.data, own, count, quiet)
    if len(own) == len(names):
        return others
    if others:
        # Their Gaussian takes derivatives of the model, which cannot be run on many draws at once.
        indices = progress(range(count), desc="Drawing", quiet=quiet, leave=False, delay=1)
        each = (guide.draw({k: v[index] for k, v in others.items()})[0] for index in indices)
        weights = stack(each, count)
    else:
        weights = torch.vmap(guide.weights.unflatten)(guide.conditional({}, None).sample(count))
    return {name: (others | weights)[name].contiguous() for name in names}
