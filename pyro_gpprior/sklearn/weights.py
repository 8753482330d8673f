"""What a row counts for. Neither the rows' order matters, nor whether a repeat is a weight."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_array

from ..infer.budget import EXACT_ROWS

# So few values cannot tell a function from its noise. So many rows for each are no accident.
_FEW_VALUES, _MANY_REPEATS = 32, 3


def read_weights(sample_weight: Any, count: int) -> np.ndarray:
    if sample_weight is None or np.isscalar(sample_weight):
        sample_weight = np.full(count, 1 if sample_weight is None else sample_weight)
    if np.ma.is_masked(sample_weight):
        raise ValueError("sample_weight has masked entries. Fill them with 0 to drop their rows.")
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.shape != (count,):
        raise ValueError(f"sample_weight must have the shape {(count,)}, got {weights.shape}.")
    if weights.min() < 0 or not weights.any():
        raise ValueError("sample_weight must have no negative weight, and one above zero.")
    return weights


class Sample(NamedTuple):
    table: np.ndarray
    y: np.ndarray
    weights: np.ndarray

    def merged(self) -> "Sample":
        """Each distinct row once, in an order that depends on nothing else."""
        first, which = _distinct(np.column_stack([self.table, self.y]))
        return Sample(self.table[first], self.y[first], np.bincount(which, self.weights))

    @property
    def are_counts(self) -> bool:
        return bool(np.allclose(self.weights, self.weights.round(), rtol=1e-9, atol=0))

    def without_copies(self, is_label: Sequence[bool]) -> "Sample":
        """Repeats are data wherever separate observations could agree so exactly.

        Those of finely measured rows are copies, as in a bootstrap, and would prove that there is
        no noise. Each row then keeps its share of the weight, but adds only one to the total.
        ``is_label`` says which columns hold categories.
        """
        rows, total = len(self.y), self.weights.sum()
        levels = np.array([len(np.unique(column)) for column in self.table.T], dtype=float)
        _, which = _distinct(self.table)
        varies, is_coarse = np.bincount(which)[which] > 1, 2 * len(np.unique(self.y)) <= rows
        is_lookup = not varies.any() and ((levels <= _FEW_VALUES) | is_label).all()
        # With more rows than the columns have combinations, the inputs have to repeat.
        is_full = np.log(levels).sum() <= np.log(total) and (is_coarse or is_lookup)
        is_data = total >= _MANY_REPEATS * rows and (rows <= _FEW_VALUES or is_full)
        counted = np.where((is_data | varies & is_coarse) & self.are_counts, self.weights, 1)
        return self._replace(weights=self.weights * (counted.sum() / total))

    def spelled_out(self) -> "Sample | None":
        """Many rows with a few repeats, since only equal weights get the local correction."""
        if not (self.are_counts and EXACT_ROWS < len(self.y) > 0.9 * self.weights.sum()):
            return None
        rows = np.arange(len(self.y)).repeat(self.weights.round().astype(int))
        return Sample(self.table[rows], self.y[rows], np.ones(len(rows)))


def _distinct(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first of each distinct row, and which of those each row is."""
    gapless = np.where(np.isnan(table), np.inf, table)
    _, first, which = np.unique(gapless, axis=0, return_index=True, return_inverse=True)
    return first, which.ravel()
