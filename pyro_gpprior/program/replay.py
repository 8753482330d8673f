"""Run a model once for each posterior draw, on every row and in order."""

import dataclasses
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from .._util.checks import check_count
from .._util.heap import join_rows
from .._util.pyro_compat import validation
from ..network.chosen import Chosen
from ..nn.auto import WithBases
from ..nn.events import LayerListener, ZeroResults
from ..nn.tags import site_of
from .arguments import Arguments, Key, Model
from .parameters import ReplayParams
from .rows import grown_axes
from .sharing import SharedFeatures
from .sites import HELD, Run, Site, is_latent, is_observation

# Takes the wanted values from one run.
Reader = Callable[[Run], dict[str, Tensor]]


@dataclass(frozen=True)
class _Pass:
    """One run of the model. A plate that subsamples itself gets ``indices``; ``keep`` are new."""

    data: Arguments
    indices: Mapping[str, Tensor]
    keep: int


class _UseDraw(Messenger):
    def __init__(self, values: Mapping[str, Tensor], redraw: bool, held: Collection[str]) -> None:
        super().__init__()
        self.values, self.redraw, self.held = values, redraw, held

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
            fn, shape = msg["fn"], torch.as_tensor(msg["value"]).shape
            extra = shape[: max(0, len(shape) - len(fn.shape()))]
            msg["value"] = fn.sample(extra)


@dataclass(frozen=True)
class Replay:
    """Call it inside a private parameter store, without gradients."""

    model: Model
    samples: Mapping[str, Tensor]
    params: Mapping[str, Tensor]
    redraw: bool
    held: Collection[str] = ()
    bases: Mapping[str, Chosen] = dataclasses.field(default_factory=dict)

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

    def values(
        self, data: Arguments, draws: Sequence[int], read: Reader, most_rows: int | None = None
    ) -> Iterator[dict[str, Tensor]]:
        """What ``read`` takes from each draw's run, joined over the passes that cover the rows."""
        passes, axes = self._by_plate(data, read, most_rows)
        for parts in zip(*(self._pass(one, draws, read) for one in passes), strict=True):
            yield join_rows(parts, axes, sum(one.keep for one in passes))

    def function_draws(self, data: Arguments, count: int) -> Iterator[dict[str, Tensor]]:
        """The layers' results, ``(some draws, ...)`` at a time.

        Of the draws that share their features, the model runs only for the first and the last.
        """
        shared, start = SharedFeatures(self.samples, range(count)), 0
        while start < count:
            run = self.run(data, start, layers=shared.listener(start))
            end, changing = shared.block(run, start), len(shared.changing)
            if end > start + 1:
                self.run(data, end - 1, layers=shared.listener(end - 1))
            if len(shared.changing) == changing:  # Or the guess was wrong, and the next is safer.
                shared.widen(run, start, end)
                yield function_values(run)
                start = end

    def reduced(
        self,
        data: Arguments,
        draws: Sequence[int],
        read: Reader,
        reduce: Callable[[Iterator[dict[str, Tensor]], int], dict[str, Tensor]],
        batch_size: int | None = None,
        row_args: Sequence[Key] | None = None,
    ) -> dict[str, Tensor]:
        """As :meth:`values`, reduced over the draws one pass at a time, so they share features.

        ``reduce`` is also told the number of passes. It may add leading axes.
        """
        if batch_size is None:
            passes, axes = self._by_plate(data, read, None)
        else:
            size = check_count(batch_size, "batch_size")
            passes, axes = self._by_batch(data, read, size, row_args)
        parts = (reduce(self._pass(one, draws, read), len(passes)) for one in passes)
        return join_rows(parts, axes, sum(one.keep for one in passes))

    def _pass(self, one: _Pass, draws: Sequence[int], read: Reader) -> Iterator[dict[str, Tensor]]:
        shared = SharedFeatures(self.samples, draws)
        for position, draw in enumerate(draws):
            yield read(self.run(one.data, draw, one.indices, shared.listener(position)))

    def _shapes(self, data: Arguments) -> Run:
        """A run whose layers cost nothing, and whose values therefore mean nothing."""
        with validation(False if self.bases else None):
            return self.run(data, 0, layers=ZeroResults() if self.bases else None)

    def _by_batch(
        self, data: Arguments, read: Reader, size: int, row_args: Sequence[Key] | None
    ) -> tuple[list[_Pass], dict[str, int]]:
        keys = data.row_keys(row_args)
        rows = len(data.values[keys[0]])
        if rows <= size:
            return self._by_plate(data, read, None)
        runs = [self._shapes(data.take(keys, slice(count))) for count in (size, size + 1)]
        if runs[0].where(_draws_a_subsample):
            raise ValueError("The model subsamples its own rows. Leave out batch_size.")
        axes = grown_axes(read(runs[0]), read(runs[1]), size)
        starts = range(0, rows, size)
        parts = [(data.take(keys, slice(s, s + size)), min(size, rows - s)) for s in starts]
        return [_Pass(part, {}, keep) for part, keep in parts], axes

    def _by_plate(
        self, data: Arguments, read: Reader, most_rows: int | None
    ) -> tuple[list[_Pass], dict[str, int]]:
        """A plate's ``subsample_size`` cannot be overridden, so step it through all its rows."""
        probe = _WrapSubsample()
        run = dataclasses.replace(self, model=probe(self.model))._shapes(data)
        if not probe.plates:
            return [_Pass(data, {}, 0)], {}
        if len(probe.plates) > 1:
            raise ValueError(
                f"The plates {list(probe.plates)} both subsample; prediction can cover only one. "
                "Give the model an argument that turns the subsampling off."
            )
        ((plate, (rows, size)),) = probe.plates.items()
        axes = {}
        for name, value in read(run).items():
            axis = _row_axis(run.sites.get(name), value, size)
            if axis is not None:
                axes[name] = axis - value.ndim
        starts = range(0, min(rows, most_rows or rows), size)
        indices = [torch.arange(start, start + size) % rows for start in starts]
        pairs = zip(starts, indices, strict=True)
        return [_Pass(data, {plate: i}, min(size, rows - s)) for s, i in pairs], axes


class _WrapSubsample(Messenger):
    """Finds the plates that subsample, even when they have fewer rows than they ask for."""

    def __init__(self) -> None:
        super().__init__()
        self.plates: dict[str, tuple[int, int]] = {}

    def _pyro_sample(self, msg: Site) -> None:
        if _draws_a_subsample(msg) and msg["value"] is None:
            rows, size = msg["fn"].size, msg["fn"].subsample_size
            self.plates[msg["name"]] = rows, size
            msg["value"] = torch.arange(size) % rows


def function_values(run: Run, *, every_name: bool = False) -> dict[str, Tensor]:
    """Each layer's first result, as ``<name>.value``, with its scope where layers share a name."""
    own_names, values = [layer.own_name for layer in run.layers.used.values()], {}
    for event in reversed(run.layers.evaluated):
        own, traced = event.layer.own_name, event.layer.name
        is_plain = own_names.count(own) == 1 and site_of(traced, "value") not in run.sites
        for name in (own, traced) if every_name else (own if is_plain else traced,):
            values[site_of(name, "value")] = sum(event.parts[1:], event.parts[0])
    return values


def _draws_a_subsample(site: Site) -> bool:
    if site["type"] != "sample" or not site_is_subsample(site):
        return False
    return site["fn"].subsample_size not in (None, site["fn"].size)


def _row_axis(site: Site | None, value: Tensor, size: int) -> int | None:
    candidates = [axis for axis in range(value.ndim) if value.shape[axis] == size]
    frames = site["cond_indep_stack"] if site else ()
    dims = [frame.dim for frame in frames if frame.full_size not in (None, frame.size)]
    if site and dims and (axis := value.ndim + dims[0] - site["fn"].event_dim) in candidates:
        return axis
    is_latent_elsewhere = site and not site["is_observed"] and not dims
    return candidates[-1] if candidates and not is_latent_elsewhere else None
