"""What a row counts for. Neither the rows' order matters, nor whether a repeat is a weight."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_array

from ..infer.budget import EXACT_ROWS


def read_weights(sample_weight: Any, count: int) -> np.ndarray:
    if sample_weight is None or np.isscalar(sample_weight):
        sample_weight = np.full(count, 1 if sample_weight is None else sample_weight)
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

    def without_copies(self) -> "Sample":
        """Copies of a row agree exactly, and so would prove that there is no noise.

        Each row keeps its share of the weight. The total counts repeats only where chance explains
        them: the targets are coarse, and these inputs also occur with another target.
        """
        is_coarse = 2 * len(np.unique(self.y)) <= len(self.y)
        _, which = _distinct(self.table)
        is_chance = (np.bincount(which)[which] > 1) & is_coarse & self.are_counts
        total = np.where(is_chance, self.weights, 1).sum()
        return self._replace(weights=self.weights * (total / self.weights.sum()))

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
