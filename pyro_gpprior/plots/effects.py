"""A layer against one of its inputs."""

import datetime
import math
from collections.abc import Callable
from functools import cached_property
from numbers import Integral
from typing import TYPE_CHECKING, Any

import narwhals as nw
import numpy as np
import torch
from narwhals.dependencies import is_pandas_index
from torch import Tensor

from .._util.checks import as_tensor, check_count
from .._util.host import own_turn
from .._util.limits import CATEGORIES, POINTS
from ..infer.posterior import Posterior
from ..nn.group_index import check_index_shape
from .canvas import axes_of, label_axes, plain_legend, style_of
from .inputs import band_of, check_prob, check_type

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_POINTS, _POINTS_ALONE, _PROBES, _ROWS_PROBED = 48, 400, 64, 4
_MOST_ROWS, _FEWEST_MOVED = 1000, 32
_EVALUATED_AT_ONCE, _MOST_EVALUATED = 1600, 24_000
_MOST_LABELS = 30


@torch.no_grad()
@own_turn()
def effect(
    posterior: Posterior,
    name: str,
    x: Any,
    column: int | str,
    *,
    term: str | None = None,
    centre: bool = False,
    group: Any = None,
    prob: float = 0.95,
    num_points: int | None = None,
    num_samples: int | None = 200,
    seed: int | None = 0,
    ax: "Axes | None" = None,
) -> "Axes":
    """A layer against one input, averaged over the rows of ``x``, with a central band.

    Each output, or member of a plate, gets a curve. Categories get points with bars.

    Args:
        posterior: The fit.
        name: The layer's name.
        x: Rows as :meth:`Posterior.function`'s result takes them: the layer's inputs, or a table
            like the fit's, which may hold dates and categories.
        column: The input to vary, by name or position.
        term: One of the prior's named terms, to show in place of their sum.
        centre: Takes from each draw's curve its mean over the rows of ``x``, as mgcv shows a
            smooth. The band then leaves out the doubt about the level.
        group: For a layer with groups, one index, or one for each row.
        prob: The probability inside the band.
        num_points: The points on a curve. By default as many as its shape needs.
        num_samples: The draws to use. ``None`` takes all.
        seed: Chooses the draws. ``None`` takes a fresh one.
    """
    check_type(posterior, "posterior", Posterior)
    check_prob(prob)
    if num_points is not None:
        POINTS.check(check_count(num_points, "num_points", 2), "num_points", "Plot a part of x.")
    function = posterior.function(name, num_samples=num_samples, seed=seed)
    varied = _Varied(function if term is None else function.term(term), x, column, group)
    is_discrete = varied.is_discrete()
    grid = varied.categories() if is_discrete else varied.line(num_points)
    draws, labels = varied.averages(grid, centre)
    places = np.arange(len(grid)) if is_discrete else _on_an_axis(grid)
    (ax,) = axes_of(ax, 1)
    entries = []
    for index, (mean, low, high) in enumerate(band_of(draws, prob).transpose(2, 0, 1)):
        style = style_of(index)
        if is_discrete:
            at = np.add(places, 0.6 * ((index + 0.5) / len(labels) - 0.5))
            ax.vlines(at, low, high, color=style["color"])
            (line,) = ax.plot(at, mean, "o", color=style["color"], markersize=4)
        else:
            ax.fill_between(places, low, high, color=style["color"], alpha=0.25, linewidth=0)
            (line,) = ax.plot(places, mean, **style)
        entries.append((line, labels[index]))
    if is_discrete:
        stride = math.ceil(len(grid) / _MOST_LABELS)
        ticks = [f"{v:g}" if isinstance(v, float) else str(v) for v in grid.to_list()[::stride]]
        turned: Any = {"rotation": 45, "ha": "right"} if sum(len(t) + 2 for t in ticks) > 60 else {}
        ax.set_xticks(places[::stride], ticks, parse_math=False, **turned)
        ax.set_xlim(-0.5, len(grid) - 0.5)
    else:
        rug = _on_an_axis(varied.values.gather_every(math.ceil(len(varied.values) / 500)))
        marks: Any = {"marker": "|", "linewidths": 0.5, "transform": ax.get_xaxis_transform()}
        ax.scatter(rug, [0.015] * len(rug), s=30, color="0.3", **marks)
    shown = (name if term is None else f"{name}: {term}") + ", centred" * bool(centre)
    label_axes(ax, varied.label, f"{shown}, mean and {100 * prob:g}%")
    if 1 < len(entries) <= _MOST_LABELS:
        plain_legend(
            ax, entries, loc="upper left", bbox_to_anchor=(1, 1), ncols=1 + len(entries) // 16
        )
    return ax


class _Varied:
    """``function`` on the rows of ``x``, with other values in one column."""

    def __init__(self, function: Callable[..., Tensor], x: Any, column: Any, group: Any) -> None:
        self.function, (self.table, self.restore) = function, _as_table(x)
        names, rows = self.table.columns, len(self.table)
        if isinstance(column, Integral) and -len(names) <= int(column) < len(names):
            column = names[int(column)]
        elif column not in names:
            raise ValueError(f"column is {column!r}. Pass one of {names}, or its position.")
        self.column, self.label = column, column if isinstance(column, str) else f"column {column}"
        self.values = self.table.get_column(column).drop_nulls()
        if self.values.dtype.is_float():
            self.values = self.values.filter(self.values.is_finite())
        if not len(self.values):
            raise ValueError(f"x has no values in {self.label!r}. Pass at least one row.")
        if self.values.dtype == nw.Duration:
            self.label += " (days)"
        self.group = group if group is None else as_tensor(group, "group")
        if self.group is not None:
            check_index_shape(self.group.shape, rows)
        is_alike = len(names) == 1 and (self.group is None or not self.group.ndim)
        count = 1 if is_alike else min(rows, _MOST_ROWS)
        self.rows = np.random.default_rng(0).choice(rows, count, replace=False)

    def is_discrete(self) -> bool:
        values = self.values
        if isinstance(values[0], datetime.date | datetime.timedelta):
            return values.n_unique() == 1
        if not values.dtype.is_numeric():
            return True
        numbers = values.to_numpy().astype(float)
        if numbers.min() == numbers.max() or np.isin(numbers, (0, 1)).all():
            return True
        if (numbers == numbers.round()).all():
            try:  # Codes have nothing between them.
                self._at(self.rows[:1], self._series([numbers.min() + 0.5]))
            except (ValueError, IndexError):
                return True
        return False

    def categories(self) -> Any:
        values = self.values.unique().sort()
        CATEGORIES.check(len(values), f"The number of values in {self.label!r}", "Pass fewer rows.")
        return values

    def line(self, points: int | None) -> Any:
        """By default the points double until lines between them pass through the curve."""
        if points:
            return self._along(np.linspace(0, 1, points))
        random, rows = np.random.default_rng(0), self.rows[:_ROWS_PROBED]
        # No period keeps in step with random places, and fine detail is where the rows are.
        probes = self._along(random.random(_PROBES)), self._sample(_PROBES)
        draws = torch.cat([self._crossed(rows, one).mean(2) for one in probes], 1)
        places = np.concatenate([self._shares(one) for one in probes])
        wanted, allowed = draws.mean(0).T.numpy(), _allowed(draws).T.numpy()
        points = _POINTS if len(self.rows) > 1 else _POINTS_ALONE
        while points <= POINTS.most:
            grid = self._along(np.linspace(0, 1, points))
            curves = self._crossed(rows, grid).mean((0, 2)).T.numpy()
            drawn = [np.interp(places, self._shares(grid), curve) for curve in curves]
            if not (abs(drawn - wanted) > allowed).any():
                return grid
            points = 2 * points - 1
        # What is finer than any picture then fills its range, and cannot pass for a slow wave.
        return self._along(np.sort(np.r_[0, random.random(len(grid) - 2), 1]))

    def averages(self, grid: Any, centre: bool) -> tuple[np.ndarray, list[str]]:
        """``(draws, grid, curves)``, and each curve's label.

        All the rows give the level at the grid's middle. The shape takes only as many as it needs.
        """
        middle, count = slice(len(grid) // 2, len(grid) // 2 + 1), 0
        levels = self._crossed(self.rows, grid[middle])
        total, squares = torch.zeros(2, 1, dtype=torch.float64)
        step = max(_EVALUATED_AT_ONCE // len(grid), 2)
        for rows in np.array_split(self.rows, math.ceil(len(self.rows) / step)):
            shapes, count = self._crossed(rows, grid), count + len(rows)
            shapes = shapes - shapes[:, middle]
            total, squares = total + shapes.sum(2), squares + shapes.square().sum(2)
            draws = levels.mean(2) + total / count
            variance = (squares / count - (total / count).square()).mean(0).clamp_min(0)
            error = (variance * (1 / count - 1 / len(self.rows))).sqrt()
            is_close = bool((error <= _allowed(draws)).double().mean() > 0.8)
            if is_close + (count >= _FEWEST_MOVED) + (count * len(grid) >= _MOST_EVALUATED) > 1:
                break
        if centre:
            draws = total / count - self._mean_shape(levels[:, 0, :count])[:, None]
        shape, axis = self._layout
        words = {i: "group" if i < axis else "output" for i, n in enumerate(shape) if i and n > 1}
        return draws.numpy(), [
            ", ".join(f"{word} {i}" for word, i in zip(words.values(), index, strict=True))
            for index in np.ndindex(*(shape[i] for i in words))
        ]

    def _mean_shape(self, levels: Tensor) -> Tensor:
        """Of the curve above the first rows' ``levels``, over the column's own values.

        The values take turns with those rows. One turn is exact unless the columns interact.
        """
        sample = self._sample(POINTS.most)
        _, firsts, repeats = np.unique(sample.to_numpy(), return_index=True, return_counts=True)
        values, shares = sample[firsts], torch.from_numpy(repeats / len(sample))
        count, means = levels.shape[1], []
        for turn in range(min(count, POINTS.most // len(values))):
            rows = (np.arange(len(values)) + turn) % count
            means.append(shares @ (self._paired(self.rows[rows], values) - levels[:, rows]))
        return torch.stack(means).mean(0)

    def _sample(self, count: int) -> Any:
        """All the values, or a random one from each of ``count`` equal strata."""
        if (size := len(self.values)) <= count:
            return self.values
        ranks = (np.arange(count) + np.random.default_rng(0).random(count)) * size / count
        return self.values.sort()[ranks.astype(int)]

    def _along(self, shares: np.ndarray) -> Any:
        low, high, dtype = self.values.min(), self.values.max(), self.values.dtype
        if dtype.is_numeric():
            low, high = float(low), float(high)
        grid = self._series([low + (high - low) * share for share in shares.tolist()])
        grid = grid if dtype.is_integer() or dtype == nw.Object else grid.cast(dtype)
        is_alone = len(self.table.columns) == 1  # An array of dates rounds them to its unit.
        return _as_table(self.restore(grid.to_frame()))[0][:, 0] if is_alone else grid

    def _shares(self, values: Any) -> np.ndarray:
        low, high = self.values.min(), self.values.max()
        if self.values.dtype.is_numeric():
            return (values.to_numpy().astype(float) - float(low)) / (float(high) - float(low))
        return np.array([(value - low) / (high - low) for value in values.to_list()])

    @cached_property
    def _layout(self) -> tuple[torch.Size, int]:
        """The result's shape for one row, and the rows' axis, which alone differs for two."""
        shape, other = (self._at(self.rows[[0] * n], self.values[[0] * n]).shape for n in (1, 2))
        return shape, next(index for index, size in enumerate(shape) if size != other[index])

    def _crossed(self, rows: np.ndarray, grid: Any) -> Tensor:
        """``(draws, grid, rows, curves)``."""
        values = grid[np.arange(len(grid)).repeat(len(rows))]
        return self._paired(np.tile(rows, len(grid)), values).unflatten(1, (len(grid), len(rows)))

    def _paired(self, rows: np.ndarray, values: Any) -> Tensor:
        """``(draws, rows, curves)``, with a value for each row."""
        found = self._at(rows, values).movedim(self._layout[1], 1).double().cpu()
        return found.reshape(len(found), len(rows), -1)

    def _at(self, rows: np.ndarray, values: Any) -> Tensor:
        table = nw.maybe_reset_index(self.table[rows])
        x = self.restore(table.with_columns(nw.maybe_reset_index(values)))
        if self.group is None:
            return self.function(x)
        return self.function(x, group=self.group[rows] if self.group.ndim else self.group)

    def _series(self, values: list[Any]) -> Any:
        return nw.new_series(self.column, values, backend=self.table.implementation)


def _allowed(draws: Tensor) -> Tensor:
    """How far leaving out rows or points may move the curve: little of its band, or of the axis."""
    return torch.maximum(draws.std(0, correction=0) / 5, (draws.max() - draws.min()) / 100)


def _as_table(x: Any) -> tuple[Any, Callable[[Any], Any]]:
    """A frame, and the way back from one to the kind of thing that ``x`` is."""
    import pandas

    if is_pandas_index(x):
        table, series = _as_table(x.to_series())
        return table, lambda table: pandas.Index(series(table))
    wrapped = nw.from_native(x, eager_only=True, allow_series=True, pass_through=True)
    if isinstance(wrapped, nw.DataFrame):
        return wrapped, lambda table: table.to_native()
    if isinstance(wrapped, nw.Series):
        name = wrapped.name
        return wrapped.alias(name or "x").to_frame(), lambda t: t[:, 0].alias(name).to_native()
    has_dates = isinstance(x, np.ndarray) and x.dtype.kind in "mM"
    array = x if has_dates else as_tensor(x, "x").detach().cpu().double().numpy()
    if array.ndim not in (1, 2):
        raise ValueError(f"x has shape {array.shape}; expected (rows,) or (rows, columns).")
    names = ["x"] if array.ndim == 1 else [f"column {i}" for i in range(array.shape[1])]
    table = nw.from_native(pandas.DataFrame(array, columns=names))
    return table, lambda t: t.to_numpy().astype(array.dtype).reshape(-1, *array.shape[1:])


def _on_an_axis(values: Any) -> Any:
    if values.dtype == nw.Duration:
        return values.to_numpy() / np.timedelta64(1, "D")
    return np.array(values.to_list())
