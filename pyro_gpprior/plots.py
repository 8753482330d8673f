"""Pictures of priors and posteriors.

Each function draws on ``ax``, or on a new figure, and returns the axes. Numbers may be tensors,
arrays, lists or data frames. Matplotlib is imported on first use.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from ._util import limits
from ._util.checks import as_rows, as_tensor, check_count, check_finite, check_positive
from ._util.exact_gp import dense_matrix
from ._util.random import seeded
from ._util.users_kernels import blamed, working_copy
from .infer.posterior import Posterior
from .nn.layer import GPPriorBNN
from .prior.learned import LearnedPrior, Width
from .transfer.pyro_kernels import from_pyro

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "activation",
    "class_uncertainty",
    "covariance",
    "losses",
    "posterior_bands",
    "prior_draws",
]

# Okabe and Ito's palette, which survives colour blindness.
_COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
_BLUE, _ORANGE = _COLORS[:2]
_DASHES = ("-", "--", "-.", ":")
_CLASS_STYLES: tuple[dict[str, Any], ...] = (
    {"marker": "o", "color": "white", "edgecolors": "black"},
    {"marker": "^", "color": "black", "edgecolors": "white"},
)
_MOST_SCATTERED_ROWS = 100
_MOST_CURVE_ROWS = 1500


@torch.no_grad()
def prior_draws(
    prior: LearnedPrior,
    kernel: Kernel,
    x: Any,
    *,
    width: Width = 256,
    num_samples: int = 5,
    seed: int | None = 0,
    ax: "Sequence[Axes] | None" = None,
) -> "tuple[Axes, ...]":
    """Functions drawn from the network beside the GP's, each over its two standard deviations.

    Args:
        prior: A prior with one input and one output.
        kernel: The GP's kernel.
        x: The inputs to draw at, ``(rows,)``.
        width: The networks' width.
        num_samples: The functions in each panel.
        seed: Seeds the draws. ``None`` takes a fresh one.
        ax: Two axes, for the network and the GP.
    """
    _check_type(prior, "prior", LearnedPrior)
    if prior.input_dim != 1:
        raise ValueError(
            f"prior_draws needs a prior with one input, but this has {prior.input_dim}. "
            "plots.covariance takes any number."
        )
    count, x = check_count(num_samples, "num_samples"), _for_a_curve(_rows(x, 1))
    limits.CURVES.check(count, "num_samples", "A few curves show the prior best.")
    own, target = _matrices(prior, kernel, x)
    # A smooth kernel's matrix is singular, so it has no Cholesky factor.
    values, vectors = torch.linalg.eigh(target)
    with seeded(seed):
        network = prior.function_dist(x, width).sample(torch.Size([count]))
        gp = torch.randn(count, len(x), dtype=x.dtype) @ (vectors * values.clamp_min(0).sqrt()).T
    axes = _axes(ax, 2)
    titles = f"Network of width {np.sum(width)}", "Gaussian process"
    for one, title, draws, matrix in zip(axes, titles, (network, gp), (own, target), strict=True):
        edge = 2 * matrix.diagonal().clamp_min(0).sqrt()
        one.fill_between(x[:, 0], -edge, edge, color="0.9", linewidth=0, label="2 sd")
        for index, draw in enumerate(draws):
            one.plot(x[:, 0], draw, color=_COLORS[index % len(_COLORS)], linewidth=1.2)
        one.set(title=title, xlabel="x")
    axes[0].set(ylabel="f(x)")
    axes[0].legend(loc="upper right")
    return axes


@torch.no_grad()
def covariance(
    prior: LearnedPrior | GPPriorBNN, kernel: Kernel, x: Any, *, ax: "Axes | None" = None
) -> "Axes":
    """The network's covariance against the kernel's.

    With one input, the curves are the covariance with the rows a quarter, a half and three
    quarters along ``x``. With more, each pair of up to 100 rows is a point, and a perfect fit lies
    on the diagonal.

    Args:
        prior: A prior with one output, or a layer. A frozen layer shows its own draw's covariance.
        kernel: The kernel to compare with.
        x: The inputs, ``(rows,)`` or ``(rows, input_dim)``.
    """
    _check_type(prior, "prior", LearnedPrior, GPPriorBNN)
    x = _rows(x, (prior.prior if isinstance(prior, GPPriorBNN) else prior).input_dim)
    is_curve = x.shape[1] == 1
    if is_curve:
        x = _for_a_curve(x)
    elif len(x) > _MOST_SCATTERED_ROWS:
        x = x[np.random.default_rng(0).choice(len(x), _MOST_SCATTERED_ROWS, replace=False)]
    own, target = _matrices(prior, kernel, x)
    (ax,) = _axes(ax, 1)
    if is_curve:
        rows = [quarter * (len(x) - 1) // 4 for quarter in (1, 2, 3)]
        ax.plot(x[:, 0], own[rows].T, color=_BLUE, linewidth=2)[0].set_label("network")
        ax.plot(x[:, 0], target[rows].T, "--", color=_ORANGE)[0].set_label("kernel")
        decimals = 2 - math.floor(math.log10(float(x[-1] - x[0]) or 1))
        anchors = ", ".join(f"{round(value, decimals) + 0.0:.12g}" for value in x[rows, 0].tolist())
        ax.set(xlabel="x", ylabel="covariance", title=f"Covariance with x = {anchors}")
    else:
        pairs = tuple(torch.triu_indices(len(x), len(x)))
        ax.plot(target[pairs], own[pairs], ".", color=_BLUE, markersize=3, label="a pair of rows")
        ends = [target.min().item(), target.max().item()]
        ax.plot(ends, ends, "--", color=_ORANGE, label="equal")
        ax.set(xlabel="kernel", ylabel="network", title="Covariance")
    _legend_above_lines(ax)
    return ax


@torch.no_grad()
def activation(prior: LearnedPrior, *, u: Any = None, ax: "Axes | None" = None) -> "Axes":
    """The learned activation, or each part's for a composite kernel.

    Args:
        prior: The prior.
        u: The pre-activations, ``(points,)``. By default they span two standard deviations of a
            unit's input, one lengthscale from the origin.
    """
    _check_type(prior, "prior", LearnedPrior)
    modules, scales = prior.activation, prior.scales
    if not isinstance(modules, tuple):
        modules, scales = (modules,), (scales,)
    if u is None:
        reach = 2 * max(float(s["hidden_weight"].max().hypot(s["hidden_bias"])) for s in scales)
        u = torch.linspace(-reach, reach, 1000)
    u = _rows(u, 1, "u").sort(0).values
    (ax,) = _axes(ax, 1)
    for index, module in enumerate(modules):
        color, dashes = _COLORS[index % len(_COLORS)], _DASHES[index % len(_DASHES)]
        ax.plot(u[:, 0], module.double()(u.clone()), dashes, color=color, label=f"part {index}")
    ax.set(xlabel="pre-activation $u$", ylabel=r"$\phi(u)$", title="Activation")
    if len(modules) > 1:
        ax.legend()
    return ax


def losses(fit: LearnedPrior | Posterior, *, ax: "Axes | None" = None) -> "Axes":
    """The loss at each step of ``transfer_prior`` or ``run_svi``.

    A prior's curve jumps at each restart, added term or next part of the kernel. An SVI curve's
    vertical range leaves out its highest 5%, which would hide whether the rest has settled.

    Args:
        fit: A prior, or a posterior from ``run_svi``.
    """
    _check_type(fit, "fit", LearnedPrior, Posterior)
    is_prior = isinstance(fit, LearnedPrior)
    curve = fit.report.losses if isinstance(fit, LearnedPrior) else fit.losses
    if curve is None or len(curve) == 0:
        raise ValueError(
            "This fit has no loss curve, because nothing was optimised. "
            "For a posterior from run_nuts, read .summary() instead."
        )
    values = as_tensor(curve, "losses").detach().cpu().double().numpy()
    (ax,) = _axes(ax, 1)
    ax.plot(values, color=_BLUE, linewidth=1.2 if is_prior else 0.6)
    if is_prior:
        scale = "log" if values.min() > 0 else "linear"
        ax.set(xlabel="step", ylabel="loss", title="Prior transfer", yscale=scale)
    else:
        ax.set(xlabel="step", ylabel="negative ELBO", title="SVI")
        low, high = np.quantile(values[np.isfinite(values)], [0, 0.95])
        if high > low:
            ax.set_ylim(low - 0.05 * (high - low), high)
    return ax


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
        x: The inputs, ``(rows,)``, in any order.
        draws: A site from ``predict``, ``(draws, rows)``, whose quantiles give the band; or the
            tuple ``(mean, sd)`` from ``predict_moments``, which gives a Gaussian band.
        prob: The probability inside the band.
        data: The observed ``(x, y)``, drawn as points.
        reference: Another model's ``(mean, sd)`` at ``x``, drawn as dashed lines.
        label: The legend's name for ``draws``.
        reference_label: The legend's name for ``reference``.
    """
    if check_positive(prob, "prob") >= 1:
        raise ValueError(f"prob must be below 1, such as 0.95; got {prob}.")
    x, order = _rows(x, 1)[:, 0].sort()
    if isinstance(draws, tuple):
        band = _gaussian_band(draws, "draws", len(x), prob)
    else:
        values = _draws(draws, "draws", len(x), "Select one group or output.")
        edges = np.quantile(values, [(1 - prob) / 2, (1 + prob) / 2], axis=0)
        band = torch.from_numpy(np.vstack([values.mean(0), edges]))
    other = None if reference is None else _gaussian_band(reference, "reference", len(x), prob)
    points = None if data is None else _data(data, 1)
    (ax,) = _axes(ax, 1)
    mean, low, high = band[:, order]
    ax.fill_between(x, low, high, color=_BLUE, alpha=0.25, linewidth=0)
    ax.plot(x, mean, color=_BLUE, label=f"{label}, mean and {100 * prob:g}%")
    if other is not None:
        lines = ax.plot(x, other[:, order].T, "--", color=_ORANGE, linewidth=1)
        lines[0].set_label(reference_label)
    if points is not None:
        ax.plot(points[0][:, 0], points[1], ".", color="black", markersize=4, label="data")
    ax.set(xlabel="x", ylabel="y")
    _legend_above_lines(ax)
    return ax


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
    x = _rows(x, 2)
    if torch.linalg.matrix_rank(x - x.mean(0), rtol=1e-12) < 2:
        raise ValueError("x must cover an area, but its points lie on one line. Pass a grid.")
    p = _draws(probabilities, "probabilities", len(x), "For class k, pass probabilities[..., k].")
    if p.min() < 0 or p.max() > 1:
        raise ValueError("probabilities must be between 0 and 1. For logits, pass .sigmoid().")
    points = None if data is None else _data(data, 2)
    if points is not None and not ((points[1] == 0) | (points[1] == 1)).all():
        raise ValueError("The labels in data must be 0 or 1. For class k, pass (x, y == k).")
    mean, variance = p.mean(0), p.var(0)
    # The epistemic part gets its own scale, since it is often a small share of the total.
    maps = (
        ("Probability of class 1", mean, "RdBu_r", 1.0),
        ("Total variance", mean * (1 - mean), "viridis", 0.25),
        ("Epistemic variance", variance, "viridis", float(f"{1.1 * variance.max():.2g}") or 0.25),
    )
    axes = _axes(ax, 3)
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


def _axes(ax: Any, count: int) -> "tuple[Axes, ...]":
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


def _legend_above_lines(ax: "Axes") -> None:
    ax.margins(y=0.15)
    ax.legend(loc="upper left", ncols=3, fontsize="small", frameon=False, borderaxespad=0.2)


def _check_type(value: Any, name: str, *kinds: type) -> None:
    if not isinstance(value, kinds):
        expected = " or a ".join(kind.__name__ for kind in kinds)
        raise TypeError(f"{name} must be a {expected}, got {type(value).__name__}.")


def _numbers(value: Any, name: str) -> Tensor:
    tensor = as_tensor(value, name).detach().cpu().double()
    check_finite(tensor, name)
    return tensor


def _rows(x: Any, columns: int, name: str = "x") -> Tensor:
    x = as_rows(_numbers(x, name), columns, name)
    if x.ndim != 2:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; expected (rows, {columns}).")
    return x


def _for_a_curve(x: Tensor) -> Tensor:
    """Sorted, and thinned so that a rows-by-rows matrix stays small."""
    return x.sort(0).values[:: math.ceil(len(x) / _MOST_CURVE_ROWS)]


def _vector(value: Any, name: str, rows: int) -> Tensor:
    value = _numbers(value, name)
    if value.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"{name} has shape {tuple(value.shape)}; expected ({rows},), one a row.")
    return value.flatten()


def _draws(value: Any, name: str, rows: int, advice: str) -> np.ndarray:
    if isinstance(value, dict):
        raise TypeError(f"{name} must be one site's draws. Choose one of {list(value)}.")
    value = _numbers(value, name)
    if value.ndim != 2 or value.shape[1] != rows or len(value) == 0:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}; expected (draws, {rows}), with a column for "
            f"each row of x. {advice if value.ndim > 2 else 'Predict at the same x.'}"
        )
    return value.numpy()


def _pair(value: Any, name: str, form: str) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"{name} must be a pair, {form}.")
    return value[0], value[1]


def _data(data: Any, columns: int) -> tuple[Tensor, Tensor]:
    x, y = _pair(data, "data", "(x, y)")
    x = _rows(x, columns, "The x in data")
    return x, _vector(y, "The y in data", len(x))


def _gaussian_band(moments: Any, name: str, rows: int, prob: float) -> Tensor:
    """The mean and the lower and upper edges, ``(3, rows)``."""
    mean, sd = _pair(moments, name, "(mean, sd)")
    mean, sd = _vector(mean, f"The mean in {name}", rows), _vector(sd, f"The sd in {name}", rows)
    if (sd < 0).any():
        raise ValueError(f"{name} must be (mean, sd) in that order, but its sd is negative.")
    reach = NormalDist().inv_cdf((1 + prob) / 2) * sd
    return torch.stack([mean, mean - reach, mean + reach])


def _matrices(prior: LearnedPrior | GPPriorBNN, kernel: Kernel, x: Tensor) -> tuple[Tensor, Tensor]:
    """The network's covariance and the kernel's."""
    own, kernel = prior.covariance(x), working_copy(from_pyro(kernel))
    with blamed(kernel):
        target = dense_matrix(kernel, x)
    if not own.shape == target.shape == (len(x), len(x)):
        raise ValueError(
            "The prior and the kernel must have one output. "
            "For a MultitaskKernel, transfer and plot its data_covar_module."
        )
    return own, target
