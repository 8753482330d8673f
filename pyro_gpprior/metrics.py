"""Distances between two sets of function draws, and the error of a prediction.

A set of draws is a tensor or array of shape ``(draws, points)``: one function a row, on inputs that
both sets share. The numbers of draws may differ. Everything is computed in float64 on the CPU,
without gradients.

Two finite samples of one distribution do not score zero. Read any score against that sampling
floor: the same measure between two independent sets of the target's own draws, of the same sizes.
"""

from typing import Literal

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from ._util.checks import as_tensor, check_choice, check_finite, check_matrix_size
from ._util.random import seeded

__all__ = ["compare", "curve_distance", "mmd", "rmse", "wasserstein"]

_Values = torch.Tensor | ArrayLike
_Array = NDArray[np.float64]

_RBF_SCALES = (0.01, 0.1, 1.0, 10.0, 100.0)
# POT's default of 100,000 stops short of the optimum at a few thousand draws.
_MAX_TRANSPORT_ITERATIONS = 2**31 - 1


def wasserstein(a: _Values, b: _Values, *, order: Literal[1, 2]) -> float:
    r"""The Wasserstein distance between two sets of draws, by exact discrete transport.

    .. math:: W_p = \Big(\min_\pi \sum_{ij} \pi_{ij} \|a_i - b_j\|_2^p\Big)^{1/p}

    The plan :math:`\pi` gives each draw of a set equal mass. The norm sums over points, so the
    distance grows as the root of their number. With few draws of a rich process, a set with too
    little spread can score below the sampling floor.

    Args:
        a, b: Draws, ``(n, points)`` and ``(m, points)``.
        order: :math:`p`, 1 or 2.

    Raises:
        RuntimeError: If the solver stops before the optimum.

    Example:
        >>> wasserstein([[0.0, 0.0]], [[0.0, 1.0], [0.0, 7.0]], order=2)
        5.0
    """
    with seeded(0):  # The import draws from NumPy's global generator.
        import ot

    if order not in (1, 2):
        raise ValueError(f"order must be 1 or 2, got {order!r}.")
    a, b = _as_draws(a, b)
    _check_pairs(len(a), len(b))
    cost = _squared_distances(a, b) ** (order / 2)
    # The solver's tolerances are absolute, so hand it costs of order one.
    unit = cost.max() or 1.0
    plan, log = ot.emd([], [], cost / unit, numItermax=_MAX_TRANSPORT_ITERATIONS, log=True)
    if log["warning"] is not None:
        raise RuntimeError(
            f"Transport between {cost.shape[0]} and {cost.shape[1]} draws stopped before the "
            f"optimum; pass fewer draws. POT reported: {log['warning']}"
        )
    return float((plan * cost).sum() ** (1 / order))


def mmd(a: _Values, b: _Values, *, kernel: Literal["linear", "polynomial", "rbf"]) -> float:
    r"""The squared maximum mean discrepancy between two sets of draws.

    .. math:: \overline{k(a_i, a_j)} + \overline{k(b_i, b_j)} - 2\, \overline{k(a_i, b_j)}

    - ``"linear"``: :math:`k = x \cdot y`. Unbiased (the first two means omit :math:`i = j`), so it
      can be negative and needs two draws a set. It estimates the squared distance between means.
    - ``"polynomial"``: :math:`k = (x \cdot y + 2)^2`. Unbiased too.
    - ``"rbf"``: :math:`k = \sum_s \exp(-\|x - y\|^2 / 2 s^2)` over :math:`s` = 0.01, 0.1, 1, 10 and
      100, in the draws' units. Biased (:math:`i = j` is kept): each scale far below the distance
      between draws adds :math:`1/n + 1/m` to the floor.

    The paper does not name its estimators. These follow its Table 3, where the first two go
    negative and the third stops near the biased estimator's floor. That table's linear values, down
    to -9.4, are below the least this estimator gives on such draws (about -0.3): do not compare.

    Args:
        a, b: Draws, ``(n, points)`` and ``(m, points)``.
        kernel: Which :math:`k`.

    Example:
        >>> mmd([[0.0], [0.0]], [[2.0], [4.0]], kernel="linear")
        8.0
    """
    check_choice(kernel, "kernel", ("linear", "polynomial", "rbf"))
    a, b = _as_draws(a, b)
    _check_pairs(*[max(len(a), len(b))] * 2)
    unbiased = kernel != "rbf"
    if unbiased and min(len(a), len(b)) < 2:
        raise ValueError(
            f"The {kernel} MMD averages over pairs of distinct draws, but a has {len(a)} and b has "
            f"{len(b)}. Pass at least 2 draws in each."
        )

    def gram(x: _Array, y: _Array) -> _Array:
        if kernel == "rbf":
            squared = _squared_distances(x, y)
            return np.asarray(sum(np.exp(-squared / (2 * scale**2)) for scale in _RBF_SCALES))
        return x @ y.T if kernel == "linear" else (x @ y.T + 2) ** 2

    def mean_within(x: _Array) -> float:
        pairs = ~np.eye(len(x), dtype=bool) if unbiased else True
        return float(gram(x, x).mean(where=pairs))

    return mean_within(a) + mean_within(b) - 2 * float(gram(a, b).mean())


def curve_distance(
    a: _Values,
    b: _Values,
    *,
    statistic: Literal["mean", "median"],
    norm: Literal["l1", "l2", "mse"],
) -> float:
    r"""The distance between the pointwise mean, or median, curves of two sets of draws.

    With :math:`d` the difference of the curves, ``"l1"`` is :math:`\overline{|d|}`, ``"mse"`` is
    :math:`\overline{d^2}` and ``"l2"`` is its root. All average over points rather than sum.

    Args:
        a, b: Draws, ``(n, points)`` and ``(m, points)``.
        statistic: The curve. The median of an even number of draws averages the middle two.
        norm: How the difference becomes one number.

    Example:
        >>> curve_distance([[0.0, 0.0], [2.0, 14.0]], [[0.0, 0.0]], statistic="mean", norm="l2")
        5.0
    """
    check_choice(statistic, "statistic", ("mean", "median"))
    check_choice(norm, "norm", ("l1", "l2", "mse"))
    curve_a, curve_b = (
        draws.mean(axis=0) if statistic == "mean" else np.median(draws, axis=0)
        for draws in _as_draws(a, b)
    )
    if norm == "l1":
        return float(np.abs(curve_a - curve_b).mean())
    mse = float(np.square(curve_a - curve_b).mean())
    return mse if norm == "mse" else mse**0.5


def compare(a: _Values, b: _Values) -> dict[str, float]:
    """All eleven measures, in the order of the paper's Table 3. Lower is closer.

    The paper prints the polynomial MMD in thousands; here nothing is rescaled.

    Args:
        a, b: Draws, ``(n, points)`` and ``(m, points)``, at least two of each.

    Example:
        >>> scores = compare([[0.0], [1.0]], [[2.0], [3.0]])
        >>> list(scores)  # doctest: +NORMALIZE_WHITESPACE
        ['wasserstein_1', 'wasserstein_2', 'mmd_linear', 'mmd_polynomial', 'mmd_rbf',
         'mean_mse', 'mean_l2', 'mean_l1', 'median_mse', 'median_l2', 'median_l1']
        >>> scores["mean_l1"]
        2.0
    """
    a, b = _as_draws(a, b)
    _check_pairs(*[max(len(a), len(b))] * 2)  # The MMD's, before the slow transport.
    scores = {f"wasserstein_{order}": wasserstein(a, b, order=order) for order in (1, 2)}
    for kernel in ("linear", "polynomial", "rbf"):
        scores[f"mmd_{kernel}"] = mmd(a, b, kernel=kernel)
    for statistic in ("mean", "median"):
        for norm in ("mse", "l2", "l1"):
            scores[f"{statistic}_{norm}"] = curve_distance(a, b, statistic=statistic, norm=norm)
    return scores


def rmse(prediction: _Values, target: _Values) -> float:
    r"""The root-mean-square error, :math:`\sqrt{\overline{(\hat y - y)^2}}`, over all entries.

    Args:
        prediction: Any shape.
        target: The same shape. Nothing broadcasts: ``(rows, 1)`` against ``(rows,)`` would score
            every prediction against every target.

    Example:
        >>> rmse([1.0, 7.0], [0.0, 0.0])
        5.0
    """
    prediction, target = _as_array("prediction", prediction), _as_array("target", target)
    if prediction.shape != target.shape:
        raise ValueError(
            f"prediction has shape {prediction.shape} but target has {target.shape}. Make them "
            "equal: squeeze any dimension of size 1, and average draws with .mean(0)."
        )
    return float(np.sqrt(np.square(prediction - target).mean()))


def _check_pairs(n: int, m: int) -> None:
    advice = "Pass a few thousand draws a set, with one function a row."
    check_matrix_size(n * m, "The matrix of draws by draws", advice)


def _squared_distances(a: _Array, b: _Array) -> _Array:
    # A matrix product is fast but cancels: centre first, and call zero what is only rounding.
    centre = a.mean(axis=0)
    a, b = a - centre, b - centre
    norms = np.square(a).sum(axis=1)[:, None] + np.square(b).sum(axis=1)
    squared = norms - 2 * (a @ b.T)
    return np.where(squared < 1e-14 * norms, 0.0, squared)


def _as_array(name: str, values: _Values) -> _Array:
    tensor = as_tensor(values, name).detach().cpu().double()
    if tensor.numel() == 0:
        raise ValueError(f"{name} is empty (shape {tuple(tensor.shape)}). Pass at least one value.")
    check_finite(tensor, name)
    return tensor.numpy(force=True)


def _as_draws(a: _Values, b: _Values) -> tuple[_Array, _Array]:
    a, b = _as_array("a", a), _as_array("b", b)
    for name, draws in (("a", a), ("b", b)):
        if draws.ndim != 2:
            raise ValueError(
                f"{name} has shape {draws.shape}, not (draws, points). Reshape it to one function "
                "a row; for draws at a single point, that is .reshape(-1, 1)."
            )
    if a.shape[1] != b.shape[1]:
        raise ValueError(
            f"a has {a.shape[1]} points but b has {b.shape[1]}. Evaluate both on the same inputs, "
            "and transpose any set that is (points, draws)."
        )
    return a, b
