"""``GPPriorRegressor`` and ``GPPriorClassifier``."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import (
    assert_all_finite,
    check_array,
    check_consistent_length,
    check_random_state,
    column_or_1d,
)
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data
from torch import Tensor

from .._util.checks import check_choice
from .._util.host import own_turn
from .._util.progress import progress
from .._util.tables import check_aligned, in_order, index_of, names_of
from ..infer.budget import EXACT_ROWS
from ..infer.svi.api import run_svi
from .columns import CATEGORIES, Column, split
from .features import Encoding
from .models import LIKELIHOODS, Classes, Regression, TableModel
from .moments import moments
from .strays import refuse_codes
from .weights import Sample, read_weights

_NUM_SAMPLES = 400
_VALUES_AT_ONCE, _FEWEST_ROWS = 2**19, 256


class _TableEstimator(BaseEstimator):
    _metric: Callable[..., float]

    def __init__(
        self,
        kernel: Any = None,
        *,
        random_state: Any = None,
        num_samples: int = _NUM_SAMPLES,
        verbose: bool = False,
    ) -> None:
        self.kernel, self.random_state = kernel, random_state
        self.num_samples, self.verbose = num_samples, verbose

    def model_inputs(self, X: Any) -> Tensor:
        """The table as ``model_`` and the methods of ``posterior_`` take it."""
        table = self._read(X)
        return torch.from_numpy(self._encoding(table))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """A regressor's R², or a classifier's accuracy, on the targets that are not masked."""
        y, weights, is_known = _targets(X, y, sample_weight)
        return self._metric(y[is_known], self.predict(X)[is_known], sample_weight=weights[is_known])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.target_tags.positive_only = getattr(self, "likelihood", None) == "poisson"
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "posterior_")

    def _sample(self, X: Any, y: Any, sample_weight: Any) -> tuple[Sample, np.ndarray]:
        """The rows that have any weight, and every target that is not masked."""
        self.__dict__.pop("posterior_", None)  # It must not outlive the columns that it is for.
        columns = split(X)
        validate_data(self, _header(columns), y, skip_check_array=True)
        y, weights, is_known = _targets(X, y, sample_weight)
        columns = [values[weights > 0] for values in columns]
        self._names, self._columns = names_of(X), list(map(Column.of, columns))
        return Sample(self._numbers(columns), y[weights > 0], weights[weights > 0]), y[is_known]

    @property
    def _is_label(self) -> list[bool]:
        return [column.kind == CATEGORIES for column in self._columns]

    def _fit(self, sample: Sample, model: Callable[..., TableModel]) -> Self:
        self._encoding = Encoding.of(self._columns, sample.table, is_plain=self.kernel is not None)
        # A learned hidden layer takes twice as long in float64.
        dtype = torch.float32 if len(sample.y) > EXACT_ROWS else torch.float64
        x = torch.tensor(self._encoding(sample.table), dtype=dtype)
        self.model_ = model(self.kernel, self._encoding, x, sample)
        self.posterior_ = run_svi(
            self.model_,
            x,
            self.model_.targets(sample.y),
            None if (sample.weights == 1).all() else x.new_tensor(sample.weights),
            num_samples=self.num_samples,
            seed=self._seed(),
            disable_progbar=not self.verbose,
        )
        return self

    def _seed(self) -> int:
        if self.random_state is None or isinstance(self.random_state, Integral):
            return int(self.random_state or 0)
        return int(check_random_state(self.random_state).randint(2**31))

    def _read(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        columns = split(in_order(X, self._names))
        validate_data(self, _header(columns), reset=False, skip_check_array=True)
        return self._numbers(columns)

    def _numbers(self, columns: list[pd.Series]) -> np.ndarray:
        pairs = zip(self._columns, columns, strict=True)
        return np.column_stack([own.read(values) for own, values in pairs]).astype(float)

    @own_turn()
    def _moments(self, X: Any, with_variance: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Each row's mean and, on request, its variance."""
        table = self._read(X)
        table, origins = self._encoding.completed(table)
        size = max(len(self._encoding.owners), self.num_samples * (self.model_.outputs or 1))
        step, parts = max(_VALUES_AT_ONCE // size, _FEWEST_ROWS), []
        with progress(desc="Predicting", total=len(table), quiet=not self.verbose, delay=2) as bar:
            for start in range(0, len(table), step):
                x = torch.from_numpy(self._encoding(table[start : start + step]))
                parts.append(moments(self.model_, self.posterior_, x, with_variance=with_variance))
                bar.update(len(x))

        def by_row(values: np.ndarray) -> np.ndarray:
            sums = [np.bincount(origins, column) for column in values.T]
            return np.column_stack(sums) / np.bincount(origins)[:, None]

        joined = (torch.cat(own).numpy() for own in zip(*parts, strict=True))
        each, within = (one.reshape(len(table), -1) for one in joined)
        return (whole := by_row(each)), by_row(within + (each - whole[origins]) ** 2)


class GPPriorRegressor(RegressorMixin, _TableEstimator):
    """A GP's regression on a table of numbers, categories, times and gaps.

    Args:
        kernel: A GPyTorch kernel, in place of a Matérn 3/2 with a lengthscale for each column. It
            reads the columns standardised, but for a ``period_length``, which is in their units.
        likelihood: ``"normal"``, ``"student"`` for outliers, ``"poisson"`` for counts, or
            ``"heteroscedastic"`` for noise that depends on the columns.
        random_state: Seeds the fit. ``None`` is the seed 0.
        num_samples: The posterior draws behind a prediction.
        verbose: Shows progress bars.

    Attributes:
        model_: The Pyro model, of :meth:`model_inputs` and ``(y - model_.centre) / model_.unit``.
        posterior_: Its :class:`~pyro_gpprior.Posterior`.
    """

    model_: Regression
    score, _metric = _TableEstimator.score, staticmethod(r2_score)

    def __init__(
        self,
        kernel: Any = None,
        *,
        likelihood: str = "normal",
        random_state: Any = None,
        num_samples: int = _NUM_SAMPLES,
        verbose: bool = False,
    ) -> None:
        super().__init__(
            kernel, random_state=random_state, num_samples=num_samples, verbose=verbose
        )
        self.likelihood = likelihood

    @own_turn()
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """A whole weight is that many copies of its row. Under ``"poisson"``, it is an exposure."""
        model = LIKELIHOODS[check_choice(self.likelihood, "likelihood", LIKELIHOODS)]
        sample, _ = self._sample(X, y, sample_weight)
        if sample.y.dtype.kind in "mM":
            raise TypeError("y holds times. Convert it to a number of days or seconds.")
        y = check_array(sample.y, ensure_2d=False, dtype=float, input_name="y")
        sample = sample._replace(y=y).merged()
        if self.likelihood != "student":
            refuse_codes(sample.y)
        if self.likelihood != "poisson":
            sample = sample.spelled_out() or sample.without_copies(self._is_label)
        return self._fit(sample, model)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean of each row's target, and on request its sd, which includes the noise."""
        mean, variance = (one[:, 0] for one in self._moments(X, return_std))
        mean = self.model_.centre + self.model_.unit * mean
        return (mean, self.model_.unit * np.sqrt(variance)) if return_std else mean


class GPPriorClassifier(ClassifierMixin, _TableEstimator):
    """A GP's classification of a table, into two classes or more.

    It has the arguments and attributes of :class:`GPPriorRegressor`, but for ``likelihood``.
    """

    score, _metric = _TableEstimator.score, staticmethod(accuracy_score)

    @own_turn()
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """A whole weight is that many copies of its row."""
        sample, y = self._sample(X, y, sample_weight)
        assert_all_finite(y, input_name="y")
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        present, codes = np.unique(sample.y, return_inverse=True)
        if len(present) < 2:
            raise ValueError(f"y needs two classes that have weight, but has one class: {present}.")
        self._present = np.isin(self.classes_, present)
        return self._fit(sample._replace(y=codes).merged().without_copies(self._is_label), Classes)

    def predict_proba(self, X: Any) -> np.ndarray:
        """``(rows, classes)``, in the order of ``classes_``."""
        mean, _ = self._moments(X)
        probabilities = np.zeros((len(mean), len(self.classes_)))
        probabilities[:, self._present] = mean
        return probabilities

    def predict(self, X: Any) -> np.ndarray:
        """Each row's likeliest class."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]


def _targets(X: Any, y: Any, sample_weight: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """With their weights, and whether each is known. A masked one is not, and has no weight."""
    given = {"X": X, "y": y, "sample_weight": sample_weight}
    check_aligned({name: index_of(value) for name, value in given.items()}, "The arguments")
    is_masked = np.ravel(y.mask if np.ma.isMaskedArray(y) else False)
    check_consistent_length(X, y := column_or_1d(y, warn=True))
    is_known = np.broadcast_to(~is_masked, y.shape)
    if (is_nan := pd.isna(y) & is_known).any():
        raise ValueError(f"Input y contains NaN in row {is_nan.argmax()}. Drop or mask such rows.")
    if not (weights := read_weights(sample_weight, len(y)) * is_known).any():
        raise ValueError("Every target that has any weight is masked.")
    return y, weights, is_known


def _header(columns: list[pd.Series]) -> pd.DataFrame:
    """Every scikit-learn finds a pandas frame's names, but not each finds those of polars."""
    return pd.DataFrame(columns=[values.name for values in columns])
