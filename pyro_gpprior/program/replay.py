"""Run a model on posterior draws, many at a time, on every row and in order."""

import dataclasses
import logging
import math
import random
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from pyro.distributions import Delta
from pyro.poutine.messenger import Messenger
from torch import Tensor

from .._util.checks import check_count
from .._util.heap import join_rows, warm_heap
from .._util.lockstep import Lockstep, in_lockstep
from .._util.progress import progress
from .._util.pyro_compat import validation, whole_plates
from .._util.random import seeded
from ..io.posterior import Fit
from ..network.chosen import Chosen
from ..nn.auto import WithBases
from ..nn.events import LayerListener, ZeroResults
from ..nn.tags import site_of
from .agreement import check_agreement, contents
from .arguments import Arguments, Key, Model
from .parameters import ReplayParams
from .rows import grown_axes
from .sharing import SharedFeatures, SolvedDraws
from .sites import HELD, Run, Site, is_latent, is_observation, redrawn
from .splitting import Reader, check_splits, explaining_splits

logger = logging.getLogger("pyro_gpprior")

# In the largest tensor of a run that stands for many draws.
_VALUES_AT_ONCE = 2**21
# For fewer, the trial of such a run costs more than it saves.
_FEWEST_DRAWS = 12
_TARGET = "gpprior_target"

Values = dict[str, Tensor]
# Takes a pass's values, (some draws, ...) at a time, and their number. It may add leading axes.
Reduction = Callable[[Iterable[Values], int], Values]


def join_draws(blocks: Iterable[Values], count: int) -> Values:
    """As ``(count, ...)``, without holding every draw twice."""
    blocks = iter(blocks)
    first = next(blocks)
    return join_rows(chain([first], blocks), dict.fromkeys(first, 0), count)


@dataclass(frozen=True)
class Cover:
    """The passes that cover the ``rows``, and the ``axes`` along which their values join.

    ``example`` is one pass's values, right only in shape.
    """

    passes: Sequence[Arguments]
    rows: int
    axes: Mapping[str, int]
    example: Values
    # The addresses of the observed values that the runs ignore, since they redraw them.
    targets: Collection[int] = ()

    @classmethod
    def whole(cls, data: Arguments) -> "Cover":
        return cls([data], 0, {}, {})

    @property
    def bytes_of_a_draw(self) -> int:
        return sum(
            v.nbytes // v.shape[self.axes[k]] * self.rows if k in self.axes else v.nbytes
            for k, v in self.example.items()
        )


class _UseDraw(Messenger):
    def __init__(self, values: Mapping[str, Tensor], redraw: bool, held: Collection[str]) -> None:
        super().__init__()
        self.values, self.redraw, self.held = values, redraw, held

    def _pyro_gpprior_seed(self, msg: Site) -> None:
        msg["value"] = self.values.get(*msg["args"])

    def _pyro_sample(self, msg: Site) -> None:
        if msg["name"] in self.values:
            msg["value"] = value = self.values[msg["name"]]
            frames = msg["cond_indep_stack"]
            if frames and is_latent(msg) and value.numel() not in (0, math.prod(msg["fn"].shape())):
                raise ValueError(
                    f"The draws of {msg['name']!r} have shape {tuple(value.shape)}, but here its "
                    f"shape is {tuple(msg['fn'].shape())}. Keep its plates and, for a layer, its "
                    "prior and width as they were in the fit."
                )
        elif msg["name"] in self.held:
            msg["infer"][HELD] = True
        elif self.redraw and is_observation(msg):
            msg["value"], msg[_TARGET] = redrawn(msg), msg["value"]


@dataclass(frozen=True)
class Replay:
    """Call it inside a private parameter store, without gradients."""

    model: Model
    samples: Mapping[str, Tensor]
    params: Mapping[str, Tensor]
    redraw: bool
    held: Collection[str] = ()
    bases: Mapping[str, Chosen] = dataclasses.field(default_factory=dict)
    solved: SolvedDraws = dataclasses.field(default_factory=SolvedDraws)

    @classmethod
    def of(cls, model: Model, fit: Fit) -> "Replay":
        """Of a fit's draws, with the observed sites left at their values."""
        bases = {name: Chosen.from_tensors(own) for name, own in fit.bases.items()}
        return cls(model, fit.samples, fit.params, False, fit.held, bases)

    def on_few_rows(self, most: int) -> "Replay":
        """A plate that asks for a subsample gives no more rows than this."""

        def model(*args: Any, **kwargs: Any) -> Any:
            with whole_plates(most):
                return self.model(*args, **kwargs)

        return dataclasses.replace(self, model=model)

    def run(
        self,
        data: Arguments,
        draw: int,
        given: Mapping[str, Tensor] | None = None,
        layers: LayerListener | None = None,
    ) -> Run:
        values = {name: value[draw] for name, value in self.samples.items()} | dict(given or {})
        model = WithBases(self.model, self.bases) if self.bases else self.model
        handlers = ReplayParams(self.params), _UseDraw(values, self.redraw, self.held)
        return Run.of(handlers[0](handlers[1](model)), data, layers)

    def values(self, data: Arguments, draws: Sequence[int], read: Reader) -> list[Values]:
        """What ``read`` takes from each draw's run."""
        joined = self.reduced(Cover.whole(data), draws, read)
        return [{name: v[index] for name, v in joined.items()} for index in range(len(draws))]

    def reduced(
        self,
        cover: Cover,
        draws: Sequence[int],
        read: Reader,
        reduce: Reduction = join_draws,
        title: str | None = None,
    ) -> Values:
        """What ``read`` takes from each draw's run, reduced. A ``title`` shows the progress."""
        warm_heap()
        total = len(draws) * len(cover.passes)
        with progress(desc=title, total=total, quiet=not title, leave=False, delay=2) as bar:
            blocks = _Blocks(self, list(draws), read, bar.update)
            parts = (reduce(blocks.of(one), len(draws)) for one in cover.passes)
            return join_rows(parts, cover.axes, cover.rows)

    def drawn(self, run: Run) -> list[str]:
        """The sites whose values a run has drawn at random."""
        sites = run.where(lambda site: is_latent(site) or (self.redraw and is_observation(site)))
        return [k for k in sites if k not in self.samples and not isinstance(sites[k]["fn"], Delta)]

    def by_batch(
        self, data: Arguments, read: Reader, batch_size: int, row_args: Sequence[Key] | None
    ) -> Cover:
        size, keys = check_count(batch_size, "batch_size"), data.row_keys(row_args)
        if (rows := len(data.values[keys[0]])) <= size:
            return self.at_once(data, read)
        with seeded(0), explaining_splits(keys):
            runs = [self._shapes(data.take(keys, slice(count))) for count in (size, size + 1)]
            with validation(False):
                axes = grown_axes(example := read(runs[0]), read(runs[1]), size)
            run_on = lambda rows, given: self.run(rows, 0, given)  # noqa: E731
            check_splits(run_on, self.drawn, read, data, keys, size)
        passes = [data.take(keys, slice(s, s + size)) for s in range(0, rows, size)]
        return Cover(passes, rows, axes, example, _targets(runs[0]))

    def at_once(self, data: Arguments, read: Reader) -> Cover:
        with seeded(0), validation(False):
            run = self._shapes(data)
            return Cover([data], 0, {}, read(run), _targets(run))

    def _shapes(self, data: Arguments) -> Run:
        """A run whose layers cost nothing, unless the model cannot do with zeros from them."""
        with suppress(ValueError, RuntimeError, IndexError, AssertionError), validation(False):
            return self.run(data, 0, layers=ZeroResults())
        return self.run(data, 0)


@dataclass
class _Blocks:
    """Runs the first draw alone, tries the next two in one run, and then takes ``size`` at a time.

    A model that fails or differs in such a run, as if it branches on a latent, goes draw by draw.
    """

    replay: Replay
    draws: list[int]
    read: Reader
    advance: Callable[[int], Any]
    size: int | None = None

    def of(self, data: Arguments) -> Iterator[Values]:
        sharing = partial(SharedFeatures, self.replay.samples, self.draws, self.replay.solved)
        shared, start = sharing(), 0
        while start < len(self.draws):
            most = self.size or (2 if start else 1)
            positions = range(start, min(start + most, len(self.draws)))
            if len(positions) == 1:
                yield self._alone(data, shared, positions)
            elif (values := self._together(data, shared, positions)) is not None:
                yield values
            else:
                self.size, shared = 1, sharing()
                continue
            self.advance(len(positions))
            start = positions.stop

    def _alone(self, data: Arguments, shared: SharedFeatures, positions: range) -> Values:
        before = None if self.size else _other_streams()
        draw = self.draws[positions[0]]
        run = self.replay.run(data, draw, None, shared.listener(positions))
        if before is not None:
            largest = max(map(torch.numel, contents(run).values()), default=0)
            pays = 2 * largest <= _VALUES_AT_ONCE and len(self.draws) >= _FEWEST_DRAWS
            # Python's and NumPy's generators would give many draws one value.
            if not pays or before != _other_streams():
                self.size = 1
        return {name: value[None] for name, value in self.read(run).items()}

    def _together(self, data: Arguments, shared: SharedFeatures, positions: range) -> Values | None:
        replay, draws = self.replay, self.draws[positions.start : positions.stop]
        is_trial, largest = self.size is None, 1

        def read(given: Values, lockstep: Lockstep) -> Any:
            nonlocal largest
            layers = shared.listener(positions, lockstep)
            run = replay.run(data, 0, given, layers)
            values, kept = self.read(run), _kept_values(run)
            largest = max(lockstep.largest, kept // 8)
            noise = {name: run.sites[name]["value"] for name in replay.drawn(run)}
            return (values, noise, contents(run)) if is_trial else (values, {}, {})

        try:
            index = torch.tensor(draws)
            samples = {name: value[index] for name, value in replay.samples.items()}
            values, noise, found = in_lockstep(read, samples, len(draws))
            if is_trial:
                given = {name: value[-1] for name, value in noise.items()}
                wanted = contents(
                    replay.run(data, draws[-1], given, shared.recaller(positions[-1:]))
                )
                check_agreement(wanted, {key: value[-1] for key, value in found.items()})
                self.size = max(1, _VALUES_AT_ONCE // largest)
        except Exception as error:  # If the fault is the model's own, the loop will raise it.
            logger.info("The model runs once for each draw, not on many at once: %r", error)
            return None
        return values


def _targets(run: Run) -> set[int]:
    found = (site.get(_TARGET) for site in run.sites.values())
    return {v.data_ptr() for v in found if isinstance(v, Tensor) and v.layout == torch.strided}


def _kept_values(run: Run) -> int:
    values = (site["value"] for site in run.sites.values() if site["type"] == "sample")
    return sum(value.numel() for value in values if isinstance(value, Tensor))


def _other_streams() -> tuple[Any, ...]:
    _, key, *place = np.random.get_state()
    return random.getstate(), bytes(key), place  # type: ignore[arg-type]


def function_values(run: Run, *, every_name: bool = False) -> dict[str, Tensor]:
    """Each layer's first result, as ``<name>.value``, with its scope where layers share a name."""
    own_names, values = [layer.own_name for layer in run.layers.used.values()], {}
    for event in reversed(run.layers.evaluated):
        own, traced = event.layer.own_name, event.layer.name
        is_plain = own_names.count(own) == 1 and site_of(traced, "value") not in run.sites
        for name in (own, traced) if every_name else (own if is_plain else traced,):
            values[site_of(name, "value")] = sum(event.parts[1:], event.parts[0])
    return values
