"""scikit-learn's own checks, on the default constructors. None is expected to fail."""

import joblib
import pytest
from sklearn.utils.estimator_checks import estimator_checks_generator

from pyro_gpprior import run_svi
from pyro_gpprior.sklearn import GPPriorClassifier, GPPriorRegressor

CHECKS = [
    pytest.param(
        estimator, check, id=f"{estimator}-{getattr(check.func, 'func', check.func).__name__}"
    )
    for default in (GPPriorRegressor(), GPPriorClassifier())
    for estimator, check in estimator_checks_generator(default)
]
_FITS = {}


def run_svi_once(model, *data, **options):
    """The checks pass each table in many forms, and most of their fits are the very same call."""
    key = joblib.hash(
        (type(model), [None if one is None else one.numpy() for one in data], options)
    )
    if key not in _FITS:
        _FITS[key] = run_svi(model, *data, **options)
    return _FITS[key]


@pytest.mark.slow
@pytest.mark.parametrize(("estimator", "check"), CHECKS)
def test_check(estimator, check, monkeypatch):
    if "idempotent" not in repr(check):
        monkeypatch.setattr("pyro_gpprior.sklearn.estimators.run_svi", run_svi_once)
    check(estimator)
