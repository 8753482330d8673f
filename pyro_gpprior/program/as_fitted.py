"""What a fit remembers of its model and arguments, so that prediction runs the same model."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch

from .._util.pyro_compat import private_param_store, validation
from .._util.random import trial
from .._util.tables import Column, OtherUnit, check_labels_unmoved
from .._util.warnings import InputWarning, warn
from ..io.posterior import Fit
from ..nn.events import LayerListener, ZeroResults
from .agreement import check_agreement, contents
from .arguments import Arguments, Key, Model, indexes_in
from .codes import WatchCodes
from .conform import other_shape
from .left_out import Signature, is_target, left_out, options_and_data
from .modules import LendStates, States, settled
from .replay import Replay
from .sites import is_observation
from .summary import Program


def remember(fit: Fit, model: Model, program: Program, data: Arguments) -> Fit:
    """``data`` has the fit's rows, of which the ``program`` may have only some."""
    replay = Replay.of(model, fit)

    def states(draw: int, layers: LayerListener | None = None) -> States:
        with ExitStack() as undo, trial(draw), validation(False):
            lender = LendStates(model, {}, undo)
            replace(replay, model=lender(model)).run(program.data, draw, layers=layers)
        return lender.found(fit.params)

    if modules := states(0, ZeroResults() if fit.bases else None):
        is_whole = len(program.data.inputs) == len(data.inputs)
        modules = settled(states(0), states(fit.num_draws - 1), is_whole)
    options, needed, unneeded = options_and_data(model, program, fit.held)
    fit = replace(fit, columns=dict(data.columns), indexes=_lookups(program, data))
    return replace(fit, options=options, needed=needed, unneeded=unneeded, modules=modules)


def _lookups(program: Program, data: Arguments) -> dict[Key, dict[str, list[str]]]:
    """The indexes of the tables that are not as long as any rows, which may come in any order."""
    sites = program.run.where(is_observation).values()
    rows = {max(getattr(site["value"], "shape", ()), default=1) for site in sites}
    rows = rows - {len(program.data.inputs)} | {len(data.inputs)}
    found = {
        key: {path: list(map(str, index)) for path, index in own.items() if len(index) not in rows}
        for key, own in data.indexes.items()
    }
    return {key: own for key, own in found.items() if own}


def arguments_as_fitted(
    fit: Fit, model: Model, args: Sequence[Any], kwargs: Mapping[str, Any] | None
) -> Arguments:
    signature, given = Signature(model), Arguments.by_key(args, kwargs)
    # The fit may have had by position what is now a keyword, or the reverse.
    keys = {signature.name(key): key for key in given}
    skeleton = [
        [keys.get(signature.name(key), key), entry]
        for key, entry in fit.skeleton
        if key == 0 or not is_target(fit, signature, key)  # Their sites check those.
    ]
    columns = {keys.get(signature.name(key), key): own for key, own in fit.columns.items()}
    fitted = replace(Arguments.from_skeleton(skeleton, "cpu"), columns=columns)
    # One column for several is right if they are steps in time, say. Only the model can tell.
    narrowed = {
        key: value
        for key, value in fitted.tensors.items()
        if value.ndim == 2 and getattr(given.get(key), "shape", ())[1:] == (1,) != value.shape[1:]
    }
    fitted = replace(fitted, values={**fitted.values, **{k: v[:, :1] for k, v in narrowed.items()}})
    indexes = {key: indexes_in(value) for key, value in given.items()}
    for key, own in fit.indexes.items():
        now = keys.get(signature.name(key), key)
        for path, index in indexes.get(now, {}).items():
            check_labels_unmoved(index, own.get(path, []), f"The model's argument {now!r}{path}")

    def read(like: Arguments) -> Arguments:
        data = Arguments.of(args, kwargs, like)
        values = {**data.values, **left_out(fit, signature, data)}
        return replace(data, values=values, indexes=indexes)

    try:
        data = read(fitted)
    except OtherUnit:
        # Finer dates will do if the model reads the same moments alike in either unit.
        rounded = read(_with_dates(fitted, Column(rounds=True)))
        try:
            data = read(finer := _with_dates(fitted, Column(unit="us")))
        except OtherUnit:
            data = read(finer := _with_dates(fitted, Column(unit="ns")))
        if not _are_read_alike(
            fit, model, rounded, Arguments.of(rounded.args, rounded.kwargs, finer)
        ):
            raise
    for key in narrowed.keys() & data.tensors.keys():
        repeated = {**data.values, key: data.values[key].expand(-1, narrowed[key].shape[1])}
        if _are_read_alike(fit, model, data, Arguments(repeated)):
            raise other_shape(data.values[key], narrowed[key], f"The model's argument {key!r}")
    return data


def _with_dates(data: Arguments, change: Column) -> Arguments:
    columns = copy.deepcopy(data.columns)
    for column in (one for own in columns.values() for table in own.values() for one in table):
        if "unit" in column:
            column.update(change)
    return replace(data, columns=columns)


def _are_read_alike(fit: Fit, model: Model, first: Arguments, second: Arguments) -> bool:
    """Whether the fit's first draw predicts the same from both. An error is no agreement."""
    samples = {name: value for name, value in fit.samples.items() if name not in fit.local_latents}
    with ExitStack() as undo, suppress(Exception), private_param_store(), torch.no_grad():
        lent = LendStates(model, fit.modules, undo)(model)
        replay, found = replace(Replay.of(lent, fit), samples=samples), []
        for data in (first, second):
            with trial(), validation(False):
                found.append(contents(replay.run(data, 0)))
        check_agreement(*found)
        return True
    return False


@contextmanager
def model_as_fitted(fit: Fit, model: Model) -> Iterator[Model]:
    """With its modules as the fit left them. Afterwards they are as they were before."""
    signature, complaints, last = Signature(model), set[str](), dict[Key, Any]()
    unseen: list[tuple[WatchCodes, Arguments]] = []
    whole = {
        signature.name(key)
        for key, entry in fit.skeleton
        if isinstance(entry, dict) and "int" in entry["dtype"]
    }

    def watched(*args: Any, **kwargs: Any) -> Any:
        """Watching is slow, so it takes only the first run on each batch of rows."""
        values = {signature.name(k): v for k, v in Arguments.by_key(args, kwargs).items()}
        is_new = any(value is not last.get(key) for key, value in values.items())
        watch = WatchCodes(values if is_new else {}, whole)
        last.update(values)
        with lender, watch if watch.is_needed else nullcontext():
            result = model(*args, **kwargs)
        complaints.update(watch.complaints)
        if watch.is_out_of_sight and not unseen:
            unseen.append((watch, Arguments(Arguments.by_key(args, kwargs))))
        return result

    with ExitStack() as undo:
        lender = LendStates(model, fit.modules, undo)
        yield watched
        for watch, data in unseen:
            watch.probe(lender(model), data)
            complaints.update(watch.complaints)
    for complaint in sorted(complaints | lender.complaints(fit.params)):
        warn(complaint, InputWarning)
