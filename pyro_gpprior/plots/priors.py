"""Pictures of a prior."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from gpytorch.kernels import Kernel
from torch import Tensor

from .._util import limits
from .._util.checks import check_count
from .._util.exact_gp import dense_matrix
from .._util.host import own_turn
from .._util.random import seeded
from .._util.users_kernels import blamed, working_copy
from ..nn.layer import GPPriorBNN
from ..prior.learned import LearnedPrior, Width
from ..transfer.pyro_kernels import from_pyro
from .canvas import BLUE, COLORS, DASHES, ORANGE, axes_of, legend_above_lines
from .inputs import check_type, rows_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_SCATTERED_ROWS = 100
_MOST_CURVE_ROWS = 1500


@torch.no_grad()
@own_turn()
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
    check_type(prior, "prior", LearnedPrior)
    if prior.input_dim != 1:
        raise ValueError(
            f"prior_draws needs a prior with one input, but this has {prior.input_dim}. "
            "plots.covariance takes any number."
        )
    count, x = check_count(num_samples, "num_samples"), _for_a_curve(rows_of(x, 1))
    limits.CURVES.check(count, "num_samples", "A few curves show the prior best.")
    own, target = _matrices(prior, kernel, x)
    # A smooth kernel's matrix is singular, so it has no Cholesky factor.
    values, vectors = torch.linalg.eigh(target)
    with seeded(seed):
        network = prior.function_dist(x, width).sample(torch.Size([count]))
        gp = torch.randn(count, len(x), dtype=x.dtype) @ (vectors * values.clamp_min(0).sqrt()).T
    axes = axes_of(ax, 2)
    titles = f"Network of width {np.sum(width)}", "Gaussian process"
    for one, title, draws, matrix in zip(axes, titles, (network, gp), (own, target), strict=True):
        edge = 2 * matrix.diagonal().clamp_min(0).sqrt()
        one.fill_between(x[:, 0], -edge, edge, color="0.9", linewidth=0, label="2 sd")
        for index, draw in enumerate(draws):
            one.plot(x[:, 0], draw, color=COLORS[index % len(COLORS)], linewidth=1.2)
        one.set(title=title, xlabel="x")
    axes[0].set(ylabel="f(x)")
    axes[0].legend(loc="upper right")
    return axes


@torch.no_grad()
@own_turn()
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
    check_type(prior, "prior", LearnedPrior, GPPriorBNN)
    x = rows_of(x, (prior.prior if isinstance(prior, GPPriorBNN) else prior).input_dim)
    is_curve = x.shape[1] == 1
    if is_curve:
        x = _for_a_curve(x)
    elif len(x) > _MOST_SCATTERED_ROWS:
        x = x[np.random.default_rng(0).choice(len(x), _MOST_SCATTERED_ROWS, replace=False)]
    own, target = _matrices(prior, kernel, x)
    (ax,) = axes_of(ax, 1)
    if is_curve:
        rows = [quarter * (len(x) - 1) // 4 for quarter in (1, 2, 3)]
        ax.plot(x[:, 0], own[rows].T, color=BLUE, linewidth=2)[0].set_label("network")
        ax.plot(x[:, 0], target[rows].T, "--", color=ORANGE)[0].set_label("kernel")
        decimals = 2 - math.floor(math.log10(float(x[-1] - x[0]) or 1))
        anchors = ", ".join(f"{round(value, decimals) + 0.0:.12g}" for value in x[rows, 0].tolist())
        ax.set(xlabel="x", ylabel="covariance", title=f"Covariance with x = {anchors}")
    else:
        pairs = tuple(torch.triu_indices(len(x), len(x)))
        ax.plot(target[pairs], own[pairs], ".", color=BLUE, markersize=3, label="a pair of rows")
        ends = [target.min().item(), target.max().item()]
        ax.plot(ends, ends, "--", color=ORANGE, label="equal")
        ax.set(xlabel="kernel", ylabel="network", title="Covariance")
    legend_above_lines(ax)
    return ax


@torch.no_grad()
@own_turn()
def activation(prior: LearnedPrior, *, u: Any = None, ax: "Axes | None" = None) -> "Axes":
    """The learned activation, or each part's for a composite kernel.

    Args:
        prior: The prior.
        u: The pre-activations, ``(points,)``. By default they span two standard deviations of a
            unit's input, one lengthscale from the origin.
    """
    check_type(prior, "prior", LearnedPrior)
    modules, scales = prior.activation, prior.scales
    if not isinstance(modules, tuple):
        modules, scales = (modules,), (scales,)
    if u is None:
        reach = 2 * max(float(s["hidden_weight"].max().hypot(s["hidden_bias"])) for s in scales)
        u = torch.linspace(-reach, reach, 1000)
    u = rows_of(u, 1, "u").sort(0).values
    (ax,) = axes_of(ax, 1)
    for index, module in enumerate(modules):
        color, dashes = COLORS[index % len(COLORS)], DASHES[index % len(DASHES)]
        ax.plot(u[:, 0], module.double()(u.clone()), dashes, color=color, label=f"part {index}")
    ax.set(xlabel="pre-activation $u$", ylabel=r"$\phi(u)$", title="Activation")
    if len(modules) > 1:
        ax.legend()
    return ax


def _for_a_curve(x: Tensor) -> Tensor:
    """Sorted, and thinned so that a rows-by-rows matrix stays small."""
    return x.sort(0).values[:: math.ceil(len(x) / _MOST_CURVE_ROWS)]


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
