"""The function values and deterministic sites that a fit keeps, at a few rows, for diagnostics."""

from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor

from .._util.pyro_compat import is_deterministic, validation
from .._util.random import trial
from ..nn.events import LayerEvaluated, ZeroResults
from ..nn.tags import is_weight
from ..program.arguments import Arguments
from ..program.replay import Cover, Replay, Values, function_values
from ..program.sites import Run

TRACKED_ROWS = 1000


def tracked_values(replay: Replay, shown: Arguments, count: int, quiet: bool) -> Values:
    replay = replay.on_few_rows(TRACKED_ROWS)
    cover, title = Cover.whole(_fewest_rows(replay, shown)), None if quiet else "Function values"
    return replay.reduced(cover, range(count), _tracked, title=title)


def _fewest_rows(replay: Replay, data: Arguments) -> Arguments:
    """Just those that are kept, if the model gives the same values without the others."""
    if len(data.inputs) <= TRACKED_ROWS:
        return data
    with suppress(ValueError, RuntimeError, IndexError, KeyError), trial(), validation(False):
        few = data.take(data.row_keys(None), _spaced(len(data.inputs)))
        wanted, found = (_tracked(replay.run(rows, 0, layers=_Marks())) for rows in (data, few))
        with suppress(AssertionError):
            torch.testing.assert_close(found, wanted)
            return few
    return data


class _Marks(ZeroResults):
    """Results that cost nothing, but change with all that a layer's own would."""

    @staticmethod
    def zeros(event: LayerEvaluated) -> Sequence[Tensor]:
        marks = event.x.sum(-1) + sum(value.sum() for value in event.setting.values.values())
        marks = (marks + (event.groups.index if event.groups else 0)).sin()
        marks = marks[..., None] if event.layer.network.output_dim else marks
        return [part + marks for part in ZeroResults.zeros(event)]


def _tracked(run: Run) -> Values:
    sites = run.where(lambda site: site["type"] == "sample")
    taken = [name for name, site in sites.items() if not is_deterministic(site)]
    values = {k + "_" * (k in taken): v for k, v in function_values(run).items()}
    values |= {k: s["value"] for k, s in sites.items() if k not in taken and not is_weight(s)}
    return {name: _thinned(value) for name, value in values.items()}


def _thinned(value: Tensor) -> Tensor:
    for axis, size in enumerate(value.shape):
        if size > TRACKED_ROWS:
            value = value.index_select(axis, _spaced(size).to(value.device))
    return value


def _spaced(size: int) -> Tensor:
    return torch.linspace(0, size - 1, TRACKED_ROWS, dtype=torch.float64).round().long()
