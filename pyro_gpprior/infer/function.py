"""``posterior.function``: a layer's draws, taken out of their model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._util.checks import as_rows, as_tensor, check_finite, from_array
from .._util.host import own_turn
from .._util.pyro_compat import validation
from .._util.random import seeded, trial
from .._util.tables import Column, in_order, matched, names_of
from .._util.warnings import PriorWarning, warn
from ..io.posterior import Fit
from ..network.cosine_sum import is_transformed
from ..network.coverage import Coverage
from ..network.draws import Draws
from ..network.groups import SEED
from ..nn.events import LayerEvaluated, LayerListener, ZeroResults
from ..nn.group_index import read_groups
from ..program.arguments import Arguments, Model
from ..program.as_fitted import arguments_as_fitted
from ..program.replay import Cover, Replay, Values
from ..program.sites import Run
from .predictor import Predictor
from .same_model import CheckedReader

_MOST_STAND_IN_ROWS = 2**16
_PASS_THEM = "Pass them too, as in Posterior.load(path, model, x, y)."


class PosteriorFunction:
    """Fixed draws of one layer. Autograd and ``torch.func`` can differentiate it in ``x``."""

    def __init__(self, name: str, draws: Draws, read_table: Callable[[Any], Any]) -> None:
        self._name, self._draws, self._read_table = name, draws, read_table

    @own_turn()
    def __call__(self, x: Any, *, group: Any = None) -> Tensor:
        """``(draws, rows)``, with any plates of groups before the rows, and outputs after them."""
        draws, network = self._draws, self._draws.network
        weight = draws.tensors["output_weight"]
        x, tables_own = (x, None) if isinstance(x, Tensor) else self._read_table(x)
        x, group = self._rows(x), tables_own if group is None else group
        dtype, x = torch.promote_types(x.dtype, weight.dtype), x.to(weight.device, torch.float64)
        if groups := read_groups(group, draws.num_groups, x):
            order = groups.index.argsort(stable=True)  # A group's weights then serve one stretch.
            index = groups.index[:, None].to(x).expand(*x.shape[:-1], 1)
            x = torch.cat([x, index], -1)[..., order, :]
        function: Callable[[Tensor], Tensor] = draws
        for _ in range(x.ndim - 2 - len(draws.batch)):
            function = torch.vmap(function, out_dims=1)
        value = function(x[(None,) * (len(draws.batch) + 2 - x.ndim)]).to(dtype)
        value = value[..., order.argsort(), :] if groups else value
        return value if network.output_dim else value[..., 0]

    @torch.inference_mode(False)
    @own_turn()
    def term(self, name: str) -> "PosteriorFunction":
        """The same draws of one of the prior's named terms."""
        draws = self._draws
        if name not in (terms := draws.network.architecture.terms):
            raise ValueError(f"term is {name!r}, but {self._name!r} has the terms {list(terms)}.")
        own = Draws(draws.network, draws.num_groups, draws.tensors, name)
        return PosteriorFunction(self._name, own, self._read_table)

    def __repr__(self) -> str:
        return f"PosteriorFunction({self._name!r}; {self._draws.count} draws)"

    def _rows(self, x: Any) -> Tensor:
        x, batch = as_tensor(x, "x"), self._draws.batch
        architecture = self._draws.network.architecture
        if architecture.input_dim == 1 and batch and x.shape[:-1] == batch and x.shape[-1] > 1:
            x = x[..., None]
        # Under vmap, only the shape can be read.
        x = x.reshape(as_rows(torch.zeros(()).expand(x.shape), architecture.input_dim).shape)
        if any(n not in (1, m) for n, m in zip(x.shape[-3::-1], batch[::-1], strict=False)):
            raise ValueError(
                f"x has shape {tuple(x.shape)}, but the plates of {self._name!r} have shape "
                f"{tuple(batch)}. Pass one set of rows for all the groups, or one for each."
            )
        if not is_transformed(x):
            check_finite(x, "x")
            if misfit := Coverage(architecture, {}, x.detach()).off_domain():
                warn(f"The inputs of {self._name!r} {misfit}", PriorWarning)
        return x


def draws_of(function: PosteriorFunction) -> Draws:
    return function._draws


@own_turn()
def layer_function(
    predictor: Predictor,
    data: Arguments | None,
    name: str,
    indices: Sequence[int],
    is_pointwise: bool = False,
    averaged: bool = False,
) -> PosteriorFunction:
    """Only a run of the model shows the layer, and any hyperparameters that it is called with."""
    fit = predictor.fit
    until = _Until(fit, _traced_name(fit, name))
    data = data or _stand_in(predictor, until)
    with _up_to(until, predictor, data) as replay:
        until.skips_others = not _needs_other_layers(until, replay, data)
        tensors = replay.reduced(Cover.whole(data), indices, CheckedReader(fit, until.read))
    network = until.event.layer.network
    if is_pointwise and (basis := predictor.bases.get(until.name)):
        tensors["output_weight"] = basis.pointwise_weights(network, tensors["output_weight"])
        network = basis.pointwise.network(network.architecture, network.output_dim)
    if averaged and network.basis.held:  # It is then linear in all that the draws differ in.
        tensors = {name: value.double().mean(0, keepdim=True) for name, value in tensors.items()}
    draws = Draws(network, until.event.layer.num_groups, tensors)

    def read_table(x: Any) -> tuple[Any, Tensor | None]:
        """One that the layer cannot read is the model's to turn into numbers, and any groups."""
        architecture, own = draws.network.architecture, names_of(x)
        tables = [labels[""] for labels in fit.columns.values() if "" in labels]
        names = [[column["name"] for column in table if "name" in column] for table in tables]
        is_fits, is_numeric = bool(own) and sorted(own) in map(sorted, names), from_array(x)
        if (is_fits and len(own) != architecture.input_dim) or (tables and is_numeric is None):
            return _through_model(predictor, _Until(fit, until.name), x)
        for known in (*names, architecture.column_names):
            if sorted(known) == sorted(own):
                return in_order(x, known), None
        alike = (t for t, known in zip(tables, names, strict=True) if len(known) == len(own) > 1)
        return matched(x, table, "x") if (table := next(alike, None)) else x, None

    return PosteriorFunction(until.name, draws, read_table)


class _Reached(Exception):
    pass


class _Until(ZeroResults):
    """Ends a run at a layer's first call. The layers before it may give a constant ``level``."""

    def __init__(self, fit: Fit, name: str) -> None:
        super().__init__()
        self.known, self.name, self.skips_others, self.level = fit.fingerprints, name, False, 0.0

    def around(self, model: Model) -> Model:
        def until(*args: Any, **kwargs: Any) -> None:
            with suppress(_Reached):
                with self:
                    model(*args, **kwargs)
                raise ValueError(
                    f"The model does not evaluate {self.name!r} on the posterior's draws, which "
                    "may lack its output weights. Use the fit's model, or fit it again."
                )

        return until

    def read(self, run: Run) -> Values:
        event = self.event
        weights = {k: v for k, v in event.weights.items() if k in (*event.layer.shapes, SEED)}
        return {**event.setting.values, **weights}

    def _pyro_gpprior(self, msg: dict[str, Any]) -> None:
        if isinstance(event := msg["args"][0], LayerEvaluated):
            layer = event.layer  # A file of version 1 may know it without its scope.
            if self.name == (layer.name if layer.name in self.known else layer.own_name):
                self.event = event
                raise _Reached
            if self.skips_others:
                self.on_evaluated(event)
                event.parts, msg["stop"] = [part + self.level for part in event.parts], True
                self.evaluated.clear()


@contextmanager
def _up_to(until: _Until, predictor: Predictor, data: Arguments) -> Iterator[Replay]:
    with predictor.replaying(data) as replay, seeded(0):
        yield replace(replay, model=until.around(replay.model))


def _traced_name(fit: Fit, name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"name must be one of {list(fit.fingerprints)}, got {type(name).__name__}.")
    scoped = [traced for traced in fit.fingerprints if traced.endswith(f"/{name}")]
    if name not in fit.fingerprints and len(scoped) != 1:
        raise ValueError(f"name is {name!r}, but the layers are {list(fit.fingerprints)}.")
    return name if name in fit.fingerprints else scoped[0]


def _hyperparameters(until: _Until, replay: Replay, data: Arguments) -> list[Any]:
    with trial(), validation(False):
        replay.run(data, 0, layers=LayerListener())
    return [value.tolist() for value in until.event.setting.values.values()]


def _needs_other_layers(until: _Until, replay: Replay, data: Arguments) -> bool:
    """Whether the layer's hyperparameters follow their results, which are costly."""
    found, until.skips_others = [], True
    with suppress(ValueError, RuntimeError, IndexError):
        for until.level in (0.5, 0.0):
            found.append(_hyperparameters(until, replay, data))
    return len(found) < 2 or found[0] != found[1]


def _stand_in(predictor: Predictor, until: _Until) -> Arguments:
    """Made-up arguments, for a posterior that has none, if the layer is the same for any."""
    found = []
    for seed in range(2):
        try:
            with trial(seed), _up_to(until, predictor, data := _made_up(predictor.fit)) as replay:
                found.append(_hyperparameters(until, replay, data))
        except Exception as error:
            raise ValueError(
                f"This posterior does not hold the fit's arguments, and on made-up ones the model "
                f"fails before it reaches {until.name!r}. {_PASS_THEM}"
            ) from error
    if found[0] != found[1]:
        raise ValueError(
            f"The model computes hyperparameters of {until.name!r} from the fit's arguments, which "
            f"this posterior does not hold. {_PASS_THEM}"
        )
    return data


def _made_up(fit: Fit) -> Arguments:
    device = next((value.device for value in fit.samples.values()), "cpu")
    values = dict(Arguments.from_skeleton(fit.skeleton, device).values)
    for key, value in values.items():
        if isinstance(value, Tensor):
            value = value[:_MOST_STAND_IN_ROWS] if value.ndim else value
            values[key] = torch.rand_like(value) if value.is_floating_point() else value.clone()
    rows = len(Arguments(values).inputs) or 2
    for key, labels in fit.columns.items():
        if values.get(key) is None and "" in labels:
            values[key] = _made_up_table(labels[""], rows)
    return Arguments(values | fit.options)


def _made_up_table(columns: Sequence[Column], rows: int) -> Any:
    import pandas

    table = {}
    for column in columns:
        values = pandas.Series(torch.rand(rows).numpy(), name=column.get("name"))
        if "unit" in column:
            values = pandas.to_datetime(10**4 * values, unit="D").dt.tz_localize(column.get("zone"))
        elif column.get("categories"):
            codes = (0 * values).astype(int)
            values = pandas.Series(pandas.Categorical.from_codes(codes, column["categories"]))
        table[column.get("name")] = values
    return pandas.DataFrame(table) if len(table) > 1 else values


def _through_model(predictor: Predictor, until: _Until, x: Any) -> tuple[Tensor, Tensor | None]:
    fit, inputs = predictor.fit, []
    try:
        data = arguments_as_fitted(fit, predictor.model, (x,), None)
        with _up_to(until, predictor, data) as replay:
            for draw in (0, fit.num_draws - 1):
                replay.run(data, draw)
                inputs.append(until.event.x)
    except (TypeError, KeyError, AttributeError) as error:
        error.add_note(f"Pass the numbers that the model gives to {until.name!r} instead.")
        raise
    if not inputs[0].equal(inputs[1]):
        raise ValueError(
            f"The inputs of {until.name!r} differ between draws, so a table does not determine "
            "them. Pass numbers for them, or use posterior.predict."
        )
    return inputs[0], until.event.groups.index if until.event.groups else None
