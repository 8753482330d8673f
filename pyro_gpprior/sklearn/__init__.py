"""Estimators for tables. They need the package's ``sklearn`` extra."""

try:
    from sklearn.utils.validation import validate_data  # noqa: F401
except ImportError as error:
    raise ImportError(
        "pyro_gpprior.sklearn needs scikit-learn 1.6 or later: pip install 'pyro-gpprior[sklearn]'."
    ) from error

from .estimators import GPPriorClassifier, GPPriorRegressor

__all__ = ["GPPriorClassifier", "GPPriorRegressor"]
