"""Axes, colours and labels."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# Okabe and Ito's palette, which survives colour blindness.
COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
BLUE, ORANGE = COLORS[:2]
DASHES = ("-", "--", "-.", ":")


def axes_of(ax: Any, count: int) -> "tuple[Axes, ...]":
    from matplotlib.axes import Axes

    if ax is None:
        from matplotlib import pyplot

        size = (6.4 if count == 1 else 4 * count, 3.4)
        _, ax = pyplot.subplots(1, count, figsize=size, sharey=True, layout="constrained")
    axes = tuple(np.ravel(ax))
    if len(axes) != count or not all(isinstance(one, Axes) for one in axes):
        raise ValueError(
            f"ax must be {count} matplotlib axes, as from plt.subplots(1, {count}); got {ax!r}."
        )
    return axes


def legend_above_lines(ax: "Axes") -> None:
    ax.margins(y=0.15)
    ax.legend(loc="upper left", ncols=3, fontsize="small", frameon=False, borderaxespad=0.2)


def plain_legend(ax: "Axes", entries: Sequence[tuple[Any, str]], **options: Any) -> None:
    """Matplotlib would typeset a user's dollar signs, and hide a name that starts with ``_``."""
    handles, labels = zip(*entries, strict=True)
    legend = ax.legend(handles, ["-"] * len(labels), fontsize="small", edgecolor="none", **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)


def label_axes(ax: "Axes", x: str, y: str) -> None:
    """With a user's own words, and with short ticks for dates."""
    from matplotlib import dates

    ax.set_xlabel(x, parse_math=False)
    ax.set_ylabel(y, parse_math=False)
    if isinstance(locator := ax.xaxis.get_major_locator(), dates.AutoDateLocator):
        ax.xaxis.set_major_locator(locator := dates.AutoDateLocator(locator.tz, 3, 7))
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, locator.tz))


def style_of(index: int) -> dict[str, Any]:
    turn, place = divmod(index, len(COLORS))
    return {"color": COLORS[place], "linestyle": DASHES[turn % len(DASHES)]}
