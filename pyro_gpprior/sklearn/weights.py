"""What a row counts for. Neither the rows' order matters, nor whether a repeat is a weight."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_array

from ..infer.auto.problem import MOST_EXACT_ROWS

# With more values than this in a column, rows are not equal by chance.
_FEW_VALUES = 12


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
        # Of many rows, run_svi lets a stretch of the held-out ones stand for all.
        is_many, order = len(first) > MOST_EXACT_ROWS, np.arange(len(first))
        order = np.random.default_rng(0).permutation(order) if is_many else order
        rows, weights = first[order], np.bincount(which, self.weights)[order]
        return Sample(self.table[rows], self.y[rows], weights)

    @property
    def are_counts(self) -> bool:
        return bool(np.allclose(self.weights, self.weights.round(), rtol=1e-9, atol=0))

    def relative(self) -> "Sample":
        """Weights that are not counts, such as a survey's or boosting's, have no scale."""
        return (
            self if self.are_counts else self._replace(weights=self.weights / self.weights.mean())
        )

    def without_copies(self) -> "Sample":
        """Copies of a measurement agree exactly, and so would prove that there is no noise.

        They keep their share of the weight, but add nothing to its total.
        """
        is_discrete = all(len(np.unique(values)) <= _FEW_VALUES for values in self.table.T)
        if is_discrete or not self.are_counts:
            return self.relative()
        _, which = _distinct(self.table)
        total = np.where(np.bincount(which)[which] > 1, self.weights, 1).sum()
        return self._replace(weights=self.weights * (total / self.weights.sum()))

    def spelled_out(self) -> "Sample | None":
        """Many rows with a few repeats, since only equal weights get the local correction."""
        if not (self.are_counts and MOST_EXACT_ROWS < len(self.y) > 0.9 * self.weights.sum()):
            return None
        rows = np.arange(len(self.y)).repeat(self.weights.round().astype(int))
        return Sample(self.table[rows], self.y[rows], np.ones(len(rows)))


def _distinct(table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first of each distinct row, and which of those each row is."""
    gapless = np.where(np.isnan(table), np.inf, table)
    _, first, which = np.unique(gapless, axis=0, return_index=True, return_inverse=True)
    return first, which.ravel()
