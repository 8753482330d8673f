"""Pictures of draws that the user has predicted."""

from collections.abc import Sequence
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .._util.host import own_turn
from .._util.tables import date_columns, names_of
from .canvas import BLUE, ORANGE, axes_of, label_axes, legend_above_lines
from .inputs import band_of, check_prob, data_of, draws_of, pair, rows_of, vector

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_CLASS_STYLES: tuple[dict[str, Any], ...] = (
    {"marker": "o", "color": "white", "edgecolors": "black"},
    {"marker": "^", "color": "black", "edgecolors": "white"},
)


@own_turn()
def posterior_bands(
    x: Any,
    draws: Any,
    *,
    prob: float = 0.95,
    data: tuple[Any, Any] | None = None,
    reference: tuple[Any, Any] | None = None,
    label: str = "network",
    reference_label: str = "exact GP",
    ax: "Axes | None" = None,
) -> "Axes":
    """The mean and a central band of a function of one input.

    Args:
        x: The inputs, ``(rows,)``, in any order. They may be dates.
        draws: A site from ``predict``, ``(draws, rows)``, whose quantiles give the band; or the
            tuple ``(mean, sd)`` from ``predict_moments``, which gives a Gaussian band.
        prob: The probability inside the band.
        data: The observed ``(x, y)``, drawn as points.
        reference: Another model's ``(mean, sd)`` at ``x``, drawn as dashed lines.
        label: The legend's name for ``draws``.
        reference_label: The legend's name for ``reference``.
    """
    check_prob(prob)
    inputs, targets = (None, None) if data is None else pair(data, "data", "(x, y)")
    labels = [*names_of(x), "x"][0], [*names_of(targets), "y"][0]
    if has_dates := _are_dates(x):
        x, data = _days(x, "x"), data and (_days(inputs, "The x in data"), targets)
    x, order = rows_of(x, 1)[:, 0].sort()
    if isinstance(draws, tuple):
        band = _gaussian_band(draws, "draws", len(x), prob)
    else:
        values = draws_of(draws, "draws", len(x), "Select one group or output.")
        band = torch.from_numpy(band_of(values, prob))
    other = None if reference is None else _gaussian_band(reference, "reference", len(x), prob)
    points = None if data is None else data_of(data, 1)
    (ax,) = axes_of(ax, 1)
    mean, low, high = band[:, order]
    ax.fill_between(x, low, high, color=BLUE, alpha=0.25, linewidth=0)
    ax.plot(x, mean, color=BLUE, label=f"{label}, mean and {100 * prob:g}%")
    if other is not None:
        lines = ax.plot(x, other[:, order].T, "--", color=ORANGE, linewidth=1)
        lines[0].set_label(reference_label)
    if points is not None:
        ax.plot(points[0][:, 0], points[1], ".", color="black", markersize=4, label="data")
    if has_dates:
        ax.xaxis_date()
    label_axes(ax, *labels)
    legend_above_lines(ax)
    return ax


@own_turn()
def class_uncertainty(
    x: Any,
    probabilities: Any,
    *,
    data: tuple[Any, Any] | None = None,
    ax: "Sequence[Axes] | None" = None,
) -> "tuple[Axes, ...]":
    r"""Maps of a class's probability and of its total and epistemic uncertainty, over two inputs.

    For draws :math:`p` with mean :math:`\bar p`, the label's total variance is
    :math:`\bar p (1 - \bar p)`. Its epistemic part, which more data would remove, is
    :math:`\operatorname{Var} p`.

    Args:
        x: Points that cover the plane, ``(rows, 2)``, such as ``torch.cartesian_prod`` gives.
        probabilities: Draws of the probability of class 1, ``(draws, rows)``.
        data: The observed ``(x, y)``, with labels 0 and 1.
        ax: Three axes, one for each map.
    """
    x = rows_of(x, 2)
    if torch.linalg.matrix_rank(x - x.mean(0), rtol=1e-12) < 2:
        raise ValueError("x must cover an area, but its points lie on one line. Pass a grid.")
    p = draws_of(probabilities, "probabilities", len(x), "For class k, pass probabilities[..., k].")
    if p.min() < 0 or p.max() > 1:
        raise ValueError("probabilities must be between 0 and 1. For logits, pass .sigmoid().")
    points = None if data is None else data_of(data, 2)
    if points is not None and not ((points[1] == 0) | (points[1] == 1)).all():
        raise ValueError("The labels in data must be 0 or 1. For class k, pass (x, y == k).")
    mean, variance = p.mean(0), p.var(0)
    # The epistemic part gets its own scale, since it is often a small share of the total.
    maps = (
        ("Probability of class 1", mean, "RdBu_r", 1.0),
        ("Total variance", mean * (1 - mean), "viridis", 0.25),
        ("Epistemic variance", variance, "viridis", float(f"{1.1 * variance.max():.2g}") or 0.25),
    )
    axes = axes_of(ax, 3)
    for one, (title, values, colors, top) in zip(axes, maps, strict=True):
        levels = np.linspace(0, top, 21)
        filled = one.tricontourf(x[:, 0], x[:, 1], values, levels=levels, cmap=colors)
        one.figure.colorbar(filled, ax=one, ticks=np.linspace(0, top, 6), format="%.2g")
        if points is not None:
            for value, style in enumerate(_CLASS_STYLES):
                x1, x2 = points[0][points[1] == value].T
                one.scatter(x1, x2, s=14, linewidths=0.4, label=f"class {value}", **style)
        one.set(title=title, xlabel="$x_1$")
    axes[0].set(ylabel="$x_2$")
    if points is not None:
        axes[0].legend(loc="upper right", fontsize="small")
    return axes


def _gaussian_band(moments: Any, name: str, rows: int, prob: float) -> Tensor:
    """The mean and the lower and upper edges, ``(3, rows)``."""
    mean, sd = pair(moments, name, "(mean, sd)")
    mean, sd = vector(mean, f"The mean in {name}", rows), vector(sd, f"The sd in {name}", rows)
    if (sd < 0).any():
        raise ValueError(f"{name} must be (mean, sd) in that order, but its sd is negative.")
    reach = NormalDist().inv_cdf((1 + prob) / 2) * sd
    return torch.stack([mean, mean - reach, mean + reach])


def _are_dates(x: Any) -> bool:
    return bool(date_columns(x)) or (isinstance(x, np.ndarray) and x.dtype.kind == "M")


def _days(dates: Any, name: str) -> np.ndarray:
    from matplotlib.dates import date2num

    if not _are_dates(dates) or np.asarray(dates).dtype.kind == "m":
        raise TypeError(f"{name} must hold dates alone, or else all of x and data must be numbers.")
    return date2num(np.asarray(dates))
