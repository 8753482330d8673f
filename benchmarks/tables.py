"""One model with its defaults on nine tables, beside an exact GP, an SVGP and boosted trees.

Scores are on the scale of the standardised target. Each run has one thread and a new process, whose
peak memory includes the imports, the data and the scoring.
"""

import itertools
import json
import multiprocessing
import resource
import sys
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean

import numpy as np
import pyro
import torch
from threadpoolctl import threadpool_limits

from benchmarks import regressors
from benchmarks.common import data_parser, print_table, rms, uci_split
from pyro_gpprior import datasets

SETS = {
    "boston": "uci",
    "concrete": "uci",
    "energy": "uci",
    "airfoil": "tabular",
    "pumadyn32nm": "tabular",
    "elevators": "tabular",
    "kin40k": "tabular",
    "protein": "uci",
    "house_electric": "power",
}
METHODS = {
    "ours": regressors.ours,
    "exact": regressors.exact_gp,
    "svgp": regressors.sparse_gp,
    "trees": regressors.trees,
}
# These have over 10,000 training rows.
TOO_LARGE_FOR_EXACT = {"elevators", "kin40k", "protein", "house_electric"}
SCORES = {
    "RMSE": ".4f",
    "NLL": ".3f",
    "95% coverage": ".1%",
    "CPU seconds": ".1f",
    "peak GB": ".2f",
}


def read_split(data, name, split):
    """Every row, and which of them are the split's test rows."""
    if SETS[name] == "tabular":
        table, masks = (
            torch.tensor(np.loadtxt(data / "tabular" / name / file, delimiter=","))
            for file in ("data.csv.gz", "test_mask.csv.gz")
        )
        return table[:, :-1], table[:, -1], masks[:, split] == 1
    if SETS[name] == "uci":
        x, y, x_test, y_test, _ = uci_split(data, name, split)
    else:
        x, y, x_test, y_test = vars(datasets.house_electric(data, seed=split)).values()
    is_test = torch.arange(len(x) + len(x_test)) >= len(x)
    return torch.cat([x, x_test]), torch.cat([y, y_test]), is_test


def load(data, name, split, extrapolate, test_rows):
    """Shuffled training and test rows, standardised on the former."""
    x, y, is_test = read_split(data, name, split)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(split))
    train, test = order[~is_test[order]], order[is_test[order]]
    if extrapolate:
        # By rank, so that a fifth is held out even if the input has few distinct values.
        is_top = x[train, 0].argsort(stable=True).argsort() >= 0.8 * len(train)
        train, test = train[~is_top], train[is_top]
    test = test[:test_rows]

    def standardised(values):
        sd, mean = torch.std_mean(values[train], 0)
        return [(values[rows] - mean) / sd.where(sd > 0, 1) for rows in (train, test)]

    (x, x_test), (y, y_test) = standardised(x), standardised(y)
    return x, y, x_test, y_test


def measure(data, name, method, split, extrapolate, test_rows, options):
    torch.set_num_threads(1)
    threadpool_limits(1)
    x, y, x_test, y_test = load(data, name, split, extrapolate, test_rows)
    pyro.set_rng_seed(split)
    start = time.process_time()
    predict = METHODS[method](x, y, **options)
    seconds = time.process_time() - start
    mean, sd, log_density = predict(x_test, y_test)
    coverage = ((mean - y_test).abs() < 1.96 * sd).double().mean().item()
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    scores = [rms(mean - y_test), -log_density.mean().item(), coverage, seconds, gigabytes]
    return dict(zip(SCORES, scores, strict=True))


def measure_in_new_process(data, run):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, data, **run).result()


def chosen_runs(arguments):
    """All that decides each run's result, so that a resumed table never mixes settings."""
    options = {"ours": {"width": arguments.width}, "svgp": {"seconds": arguments.svgp_seconds}}
    shared = {"extrapolate": arguments.extrapolate, "test_rows": arguments.test_rows}
    choices = itertools.product(arguments.sets, arguments.methods, arguments.splits)
    return [
        {"name": name, "method": method, "split": split, "options": options.get(method, {})}
        | shared
        for name, method, split in choices
        if not (method == "exact" and name in TOO_LARGE_FOR_EXACT)
    ]


def scores_of(run, data, path):
    """From the file of results if the run is there. Otherwise measured, and added to it."""
    if path and path.exists():
        for record in map(json.loads, path.read_text().splitlines()):
            if record["run"] == run:
                return record["scores"]
    scores = measure_in_new_process(data, run)
    if path:
        with path.open("a") as file:
            print(json.dumps({"run": run, "scores": scores}), file=file)
    return scores


def parse_arguments():
    def width(text):
        return text if text == "auto" else int(text)

    parser = data_parser(__doc__)
    add = parser.add_argument
    add("--sets", nargs="+", choices=SETS, default=list(SETS))
    add("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    add("--splits", nargs="+", type=int, choices=range(10), default=[0, 1, 2])
    add("--width", type=width, default="auto", help="of our layer")
    add("--svgp-seconds", type=float, default=60.0, help="its CPU budget, less on small sets")
    add(
        "--extrapolate",
        action="store_true",
        help="hold out the training rows in the top fifth of input 0",
    )
    add("--test-rows", type=int, default=100_000, help="score at most this many")
    add("--results", type=Path, help="a JSON-lines file to add to; runs in it are not repeated")
    return parser.parse_args()


def main():
    arguments, results = parse_arguments(), defaultdict(list)
    for run in chosen_runs(arguments):
        scores = scores_of(run, arguments.data, arguments.results)
        results[run["name"], run["method"]].append(scores)
        cells = ", ".join(f"{score} {scores[score]:{form}}" for score, form in SCORES.items())
        print("{name}, {method}, split {split}:".format(**run), cells, file=sys.stderr)
    means = {
        key: {score: fmean(run[score] for run in runs) for score in SCORES}
        for key, runs in results.items()
    }
    rows, compared = [], ("RMSE", "CPU seconds")
    for (name, method), scores in means.items():
        ours = means.get((name, "ours")) if method != "ours" else None
        ratios = [f"{ours[score] / scores[score]:.2f}" if ours else "" for score in compared]
        rows.append([name, method, *(f"{scores[k]:{form}}" for k, form in SCORES.items()), *ratios])
    print_table(["set", "method", *SCORES, *(f"our {k} over its" for k in compared)], rows)


if __name__ == "__main__":
    main()
