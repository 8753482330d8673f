"""The estimators with no arguments, beside scikit-learn's trees and its GP.

Scores are on the scale of the standardised target, and times are CPU seconds on one thread.
"""

import time
import warnings

import numpy as np
import pandas as pd
import torch
from scipy.stats import norm
from sklearn.datasets import load_digits
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from threadpoolctl import threadpool_limits

from benchmarks.common import print_table, run_chosen
from benchmarks.tables import load
from pyro_gpprior.sklearn import GPPriorClassifier, GPPriorRegressor

SETS = "airfoil,pumadyn32nm,elevators,kin40k,protein"
HEADER = ["set", "rows", "method", "RMSE", "NLL", "95% coverage", "CPU seconds"]


def scores(estimator, x, y, x_test, y_test):
    """The time is that of the fit and the prediction."""
    has_sd, start = not isinstance(estimator, HistGradientBoostingRegressor), time.process_time()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        estimator.fit(x, y)
    mean, sd = estimator.predict(x_test, True) if has_sd else (estimator.predict(x_test), None)
    seconds, errors, spread = time.process_time() - start, mean - y_test, ["", ""]
    if has_sd:
        spread = [-norm.logpdf(errors, 0, sd).mean(), f"{np.mean(abs(errors) < 1.96 * sd):.1%}"]
    return [np.sqrt(np.mean(errors**2)), *spread, seconds]


def compare(data, name, split, rows, peers):
    x, y, *test = (part.numpy() for part in load(data, name, split, False, None))
    x, y, estimators = x[:rows], y[:rows], {"ours": GPPriorRegressor(), **peers(x.shape[1])}
    print_table(HEADER, [[name, len(x), k, *scores(v, x, y, *test)] for k, v in estimators.items()])


def trees(data, sets=SETS, split=0):
    """Against boosted trees: with no arguments, and grown until held-out rows stop them."""

    def peers(columns):
        grown = {"max_iter": 10_000, "early_stopping": True, "n_iter_no_change": 50}
        return {
            "trees": HistGradientBoostingRegressor(random_state=0),
            "trees, grown": HistGradientBoostingRegressor(random_state=0, **grown),
        }

    for name in sets.split(","):
        compare(data, name, split, None, peers)


def gp(data, sets="kin40k", rows="2000,4000", split=0):
    """Against the same kernel in GaussianProcessRegressor, and one with a single lengthscale."""

    def peers(columns):
        starts = {"GP": np.full(columns, columns**0.5), "GP, one lengthscale": columns**0.5}
        return {
            name: GaussianProcessRegressor(
                ConstantKernel() * Matern(start, nu=1.5) + WhiteKernel(0.1)
            )
            for name, start in starts.items()
        }

    for name in sets.split(","):
        for count in map(int, rows.split(",")):
            compare(data, name, split, count, peers)


def noise(data, name="protein", split=0):
    """One noise for all the rows, and a layer in the noise."""
    compare(
        data, name, split, None, lambda _: {"layer": GPPriorRegressor(likelihood="heteroscedastic")}
    )


def classes(data, sets="digits,satimage,letter"):
    """Against boosted trees that held-out rows stop, on a quarter of the rows."""
    found = []
    for name in sets.split(","):
        if name == "digits":
            x, y = load_digits(return_X_y=True)
        else:
            table = pd.read_csv(data / "classes" / f"{name}.csv.gz")
            x, y = table.iloc[:, :-1], table.iloc[:, -1]
        x, x_test, y, y_test = train_test_split(x, y, random_state=0)
        peer = HistGradientBoostingClassifier(early_stopping=True, max_iter=1000, random_state=0)
        for method, estimator in {"ours": GPPriorClassifier(), "trees": peer}.items():
            start = time.process_time()
            chances = estimator.fit(x, y).predict_proba(x_test)
            seconds, best = time.process_time() - start, estimator.classes_[chances.argmax(1)]
            found.append(
                [name, len(x), method, np.mean(best == y_test), log_loss(y_test, chances), seconds]
            )
    print_table(["set", "rows", "method", "accuracy", "log loss", "CPU seconds"], found)


if __name__ == "__main__":
    torch.set_num_threads(1)
    threadpool_limits(1)
    run_chosen(__doc__, [trees, gp, noise, classes])
