"""What a picture is given, checked before any figure opens."""

from typing import Any

import numpy as np
from torch import Tensor

from .._util.checks import as_rows, as_tensor, check_finite, check_positive

_FOR_AN_ESTIMATOR = (
    " Pass its posterior_, with model_inputs(X) and the targets in the model's units. For the "
    "effect of a table's column, use scikit-learn's PartialDependenceDisplay."
)


def check_type(value: Any, name: str, *kinds: type) -> None:
    if not isinstance(value, kinds):
        expected = " or a ".join(kind.__name__ for kind in kinds)
        advice = _FOR_AN_ESTIMATOR if hasattr(value, "posterior_") else ""
        raise TypeError(f"{name} must be a {expected}, got {type(value).__name__}.{advice}")


def check_prob(prob: float) -> None:
    if check_positive(prob, "prob") >= 1:
        raise ValueError(f"prob must be below 1, such as 0.95; got {prob}.")


def numbers(value: Any, name: str) -> Tensor:
    tensor = as_tensor(value, name).detach().cpu().double()
    check_finite(tensor, name)
    return tensor


def rows_of(x: Any, columns: int, name: str = "x") -> Tensor:
    x = as_rows(numbers(x, name), columns, name)
    if x.ndim != 2:
        raise ValueError(f"{name} has shape {tuple(x.shape)}; expected (rows, {columns}).")
    return x


def vector(value: Any, name: str, rows: int) -> Tensor:
    value = numbers(value, name)
    if value.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"{name} has shape {tuple(value.shape)}; expected ({rows},), one a row.")
    return value.flatten()


def draws_of(value: Any, name: str, rows: int, advice: str) -> np.ndarray:
    if isinstance(value, dict):
        raise TypeError(f"{name} must be one site's draws. Choose one of {list(value)}.")
    value = numbers(value, name)
    if value.ndim != 2 or value.shape[1] != rows or len(value) == 0:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}; expected (draws, {rows}), with a column for "
            f"each row of x. {advice if value.ndim > 2 else 'Predict at the same x.'}"
        )
    return value.numpy()


def pair(value: Any, name: str, form: str) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise ValueError(f"{name} must be a pair, {form}.")
    return value[0], value[1]


def data_of(data: Any, columns: int) -> tuple[Tensor, Tensor]:
    x, y = pair(data, "data", "(x, y)")
    x = rows_of(x, columns, "The x in data")
    return x, vector(y, "The y in data", len(x))


def band_of(draws: np.ndarray, prob: float) -> np.ndarray:
    """The mean and the lower and upper edges, in place of the first axis."""
    return np.stack([draws.mean(0), *np.quantile(draws, [(1 - prob) / 2, (1 + prob) / 2], axis=0)])
