"""Shuffling and standardising a regression table."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Split:
    """Float32 inputs `(rows, columns)` and targets `(rows,)`, standardised on the training rows."""

    x_train: Tensor
    y_train: Tensor
    x_test: Tensor
    y_test: Tensor


def standardised_split(
    inputs: list[np.ndarray], target: np.ndarray, *, num_train: int, seed: int
) -> Split:
    # NumPy freezes RandomState's stream; Generator's and torch's may change between releases.
    order = np.random.RandomState(seed).permutation(len(target))

    def standardise(column: np.ndarray) -> Tensor:
        shuffled = column[order]
        train = shuffled[:num_train]
        scale = train.std() if np.ptp(train) > 0 else 1.0
        return torch.from_numpy((shuffled - train.mean()) / scale).float()

    x = torch.stack([standardise(column) for column in inputs], dim=-1)
    y = standardise(target)
    return Split(x[:num_train], y[:num_train], x[num_train:], y[num_train:])
