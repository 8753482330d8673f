"""Runs a fit's model on its draws, as it was fitted, and reduces what is read from the runs."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch

from .._util.checks import check_count
from .._util.heap import total_memory
from .._util.pyro_compat import private_param_store
from .._util.random import seed_for, seeded
from .._util.warnings import InputWarning, warn
from ..io.posterior import Fit
from ..network.chosen import Chosen
from ..program.arguments import Arguments, Key, Model
from ..program.as_fitted import model_as_fitted
from ..program.identity import changed
from ..program.pointwise import pointwise
from ..program.replay import Cover, Reduction, Replay, Values, join_draws
from ..program.sharing import SolvedDraws
from ..program.sites import Run, check_observations, is_observation
from ..program.splitting import Reader
from .record import with_tracked
from .reductions import mean_and_sd
from .same_model import CheckedReader

_MOST_ROWS_TRACKED_WHOLE = 4000
_PREDICTION_STREAM = 2**16
_MOST_OF_THE_MEMORY = 0.8


@dataclass(frozen=True)
class Predictor:
    """The ``bases`` and ``solved`` keep work between calls, by the values that it was done for.

    Nothing is kept of the model, which may change at any time.
    """

    model: Model
    fit: Fit
    bases: Mapping[str, Chosen]
    solved: SolvedDraws = field(default_factory=SolvedDraws)

    @contextmanager
    def replaying(
        self, data: Arguments, redraw: bool = False, without: Collection[str] = ()
    ) -> Iterator[Replay]:
        fit, bases = self.fit, dict(self.bases)
        samples = {name: value for name, value in fit.samples.items() if name not in without}
        if self._other_rows(data, redraw):
            samples = {k: v for k, v in samples.items() if k not in fit.local_latents}
        for name in bases.keys() & fit.marginalised if without else ():
            bases[name] = replace(bases[name], is_complete=False)  # As it was in the fit.
        with private_param_store(), torch.no_grad(), model_as_fitted(fit, self.model) as model:
            yield Replay(model, samples, fit.params, redraw, fit.held, bases, self.solved)

    def reduced(
        self,
        data: Arguments,
        read: Reader,
        reduce: Reduction = join_draws,
        num_samples: int | None = None,
        batch_size: int | None = None,
        seed: int | None = 0,
        disable_progbar: bool = False,
        *,
        redraw: bool = True,
        without: Collection[str] = (),
    ) -> Values:
        """``reduce`` takes what ``read`` gives, for some draws at a time, and their number."""
        fit, count = self.fit, self.count(num_samples)
        if fit.local_latents and not (others := self._other_rows(data, redraw)):
            batch_size = None  # The draws of those latents cover all the rows at once.
        elif fit.local_latents and len(data.inputs) in fit.samples[fit.local_latents[0]].shape[1:]:
            warn(
                f"These are not the training inputs, as {others} differ, so {fit.local_latents}, "
                "which have one value for each training row, are drawn from their prior.",
                InputWarning,
            )
        with self.replaying(data, redraw, without) as replay:
            checked = CheckedReader(fit, read, is_whole=not without)
            if batch_size is None:
                cover = replay.at_once(data, read)
            else:
                cover = replay.by_batch(data, read, batch_size, self._row_args(data))
            if reduce is join_draws:
                _check_memory(cover, count)
            if reduce is mean_and_sd:
                replay = pointwise(replay, cover.passes[0], read)
            title = None if disable_progbar else "Predicting"
            with seeded(self._noise_seed(seed, data, cover)):
                return replay.reduced(cover, self.indices(count, seed), checked, reduce, title)

    def tracked_at(self, data: Arguments, quiet: bool) -> Fit:
        """The fit, with the function values of these rows."""
        is_split = self.fit.row_args and len(data.inputs) >= _MOST_ROWS_TRACKED_WHOLE
        keys = self._row_args(data) if is_split else None
        with self.replaying(data) as replay, seeded(0):
            return with_tracked(self.fit, replay, data, keys, quiet)

    def check_targets(self, run: Run, method: str) -> None:
        check_observations(run)
        if run.latents.keys() & self.fit.predicted and not run.where(is_observation):
            raise ValueError(f"{method} needs the targets too, as in {method}(x, y).")

    def count(self, num_samples: int | None) -> int:
        fit = self.fit
        return fit.num_draws if num_samples is None else check_count(num_samples, "num_samples")

    def indices(self, count: int, seed: int | None) -> list[int]:
        """One draw from each of ``count`` equal stretches."""
        edges = torch.arange(count + 1) * self.fit.num_draws // count
        with seeded(seed, _PREDICTION_STREAM):
            steps = torch.rand(count, dtype=torch.float64) * edges.diff()
        return (edges[:-1] + steps.long()).tolist()

    def _other_rows(self, data: Arguments, redraw: bool) -> list[Key]:
        """The arguments that make these other rows. Targets that are redrawn do not."""
        fit = self.fit
        return changed(fit, self.model, data, but_targets=redraw) if fit.local_latents else []

    def _row_args(self, data: Arguments) -> list[Key]:
        """Those of the fit, if it named any. A table that it had is no rows, however long."""
        if self.fit.row_args:
            return [key for key in self.fit.row_args if key in data.tensors]
        entries = ((key, entry) for key, entry in self.fit.skeleton if isinstance(entry, dict))
        then = {key: entry["shape"][0] for key, entry in entries if entry["shape"]}
        first, *others = data.row_keys(None)
        is_table = {k: then.get(first) != then.get(k) == len(data.values[k]) for k in others}
        return [first, *(key for key in others if not (first in then and is_table[key]))]

    def _noise_seed(self, seed: int | None, data: Arguments, cover: Cover) -> int | None:
        """Passing the targets, which are redrawn anyway, changes nothing."""
        dense = {k: v for k, v in data.tensors.items() if v.layout == torch.strided}
        targets = {k for k, v in dense.items() if v.data_ptr() in cover.targets}
        inputs = {key: value for key, value in data.values.items() if key not in targets}
        first = {name: value[0] for name, value in self.fit.samples.items()}
        positions = [value for key, value in inputs.items() if isinstance(key, int)]
        return seed_for(seed, first, self.fit.params, positions, inputs)


def _check_memory(cover: Cover, count: int) -> None:
    # The passes' results are copied into the whole.
    size = count * cover.bytes_of_a_draw * (1 + 1 / len(cover.passes) if cover.axes else 1)
    for value in cover.example.values():
        if size > (most := _MOST_OF_THE_MEMORY * total_memory(value.device)):
            raise ValueError(
                f"{count:,} draws of {list(cover.example)} would take {size / 2**30:,.1f} GiB, and "
                f"there is room for {most / 2**30:,.1f}. Use predict_moments, which holds no "
                f"draws, or pass num_samples={max(int(count * most / size), 1)} or fewer."
            )
