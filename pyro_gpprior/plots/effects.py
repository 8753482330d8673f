"""A layer against one of its inputs."""

import datetime
import math
from collections import Counter
from collections.abc import Callable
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

_POINTS, _POINTS_ALONE = 48, 400
_MOST_ROWS, _FEWEST_MOVED = 1000, 32
_EVALUATED_AT_ONCE, _MOST_EVALUATED = 1600, 24_000
# Leaving rows out may move the curve by this, or by a hundredth of the picture's height.
_SHARE_OF_AN_SD = 0.2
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
        num_points: The points on a curve. By default 48, or 400 if ``x`` has one column.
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
    draws, labels = varied.averages(grid)
    if centre:
        draws = draws - np.tensordot(varied.shares(grid, is_discrete), draws, (0, 1))[:, None]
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
                self.at(self.rows[:1], self._series([numbers.min() + 0.5]))
            except (ValueError, IndexError):
                return True
        return False

    def categories(self) -> Any:
        values = self.values.unique().sort()
        CATEGORIES.check(len(values), f"The number of values in {self.label!r}", "Pass fewer rows.")
        return values

    def line(self, points: int | None) -> Any:
        low, high, dtype = self.values.min(), self.values.max(), self.values.dtype
        if dtype.is_numeric():
            low, high = float(low), float(high)
        shares = np.linspace(0, 1, points or (_POINTS if len(self.rows) > 1 else _POINTS_ALONE))
        grid = self._series([low + (high - low) * share for share in shares.tolist()])
        grid = grid if dtype.is_integer() or dtype == nw.Object else grid.cast(dtype)
        is_alone = len(self.table.columns) == 1  # An array of dates rounds them to its unit.
        return _as_table(self.restore(grid.to_frame()))[0][:, 0] if is_alone else grid

    def shares(self, grid: Any, is_discrete: bool) -> np.ndarray:
        """The weights on ``grid`` that average a curve, as it is drawn, over all the rows."""
        if is_discrete:
            counts = Counter(self.values.to_list())
            return np.array([counts[value] for value in grid.to_list()]) / len(self.values)
        offsets = (v - v.min() for v in (self.values.to_numpy(), grid.to_numpy()))
        rows, points = ((offset / offset.max()).astype(float) for offset in offsets)
        places = np.interp(rows, points, np.arange(len(grid)))
        below = np.minimum(places.astype(int), len(grid) - 2)
        parts = np.concatenate([1 - (places - below), places - below])
        return np.bincount(np.concatenate([below, below + 1]), parts, len(grid)) / len(rows)

    def averages(self, grid: Any) -> tuple[np.ndarray, list[str]]:
        """``(draws, grid, curves)``, and each curve's label.

        All the rows give the level at the grid's middle. The shape takes only as many as it needs.
        """
        # With one row and with two, only the rows' axis differs.
        shape, other = (self.at(self.rows[[0] * count], grid[:1]).shape for count in (1, 2))
        axis = next(index for index, size in enumerate(shape) if size != other[index])

        def values(rows: np.ndarray, grid: Any) -> Tensor:
            found = self.at(rows, grid).movedim(axis, 1).double().cpu()
            return found.reshape(len(found), len(grid), len(rows), -1)

        middle, count = slice(len(grid) // 2, len(grid) // 2 + 1), 0
        level = values(self.rows, grid[middle]).mean(2)
        total, squares = torch.zeros(2, 1, dtype=torch.float64)
        step = max(_EVALUATED_AT_ONCE // len(grid), 2)
        for rows in np.array_split(self.rows, math.ceil(len(self.rows) / step)):
            shapes, count = values(rows, grid), count + len(rows)
            shapes = shapes - shapes[:, middle]
            total, squares = total + shapes.sum(2), squares + shapes.square().sum(2)
            draws = level + total / count
            variance = (squares / count - (total / count).square()).mean(0).clamp_min(0)
            error = (variance * (1 / count - 1 / len(self.rows))).sqrt()
            height = draws.max() - draws.min()
            allowed = torch.maximum(_SHARE_OF_AN_SD * draws.std(0, correction=0), height / 100)
            is_enough = count >= _FEWEST_MOVED and (error <= allowed).double().mean() > 0.8
            if is_enough or count * len(grid) >= _MOST_EVALUATED:
                break
        words = {i: "group" if i < axis else "output" for i, n in enumerate(shape) if i and n > 1}
        return draws.numpy(), [
            ", ".join(f"{word} {i}" for word, i in zip(words.values(), index, strict=True))
            for index in np.ndindex(*(shape[i] for i in words))
        ]

    def at(self, rows: np.ndarray, grid: Any) -> Tensor:
        """All the ``rows`` at the first value of ``grid``, then at the next, and so on."""
        rows, values = np.tile(rows, len(grid)), grid[np.arange(len(grid)).repeat(len(rows))]
        table = nw.maybe_reset_index(self.table[rows])
        x = self.restore(table.with_columns(nw.maybe_reset_index(values)))
        if self.group is None:
            return self.function(x)
        return self.function(x, group=self.group[rows] if self.group.ndim else self.group)

    def _series(self, values: list[Any]) -> Any:
        return nw.new_series(self.column, values, backend=self.table.implementation)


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
