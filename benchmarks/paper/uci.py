"""The paper's regression tables on the UCI sets (Tables 1 and 5).

Each command prints a row for each of ``--splits``, such as 0-2, and their mean. Scores are in
the file's units. ``--results`` names a JSON-lines file to add to; runs in it are not repeated.
``--rough`` transfers the prior on half the default number of points, without restarts.
"""

import json
import time
from pathlib import Path
from statistics import fmean, pstdev

from benchmarks.common import print_table, run_chosen
from benchmarks.paper import uci_models as models


def scores_of(fit, data, settings, results):
    """From the file of results if the run is there. Otherwise measured, and added to it."""
    run, path = {"fit": fit.__name__, **settings}, Path(results)
    if results and path.exists():
        for record in map(json.loads, path.read_text().splitlines()):
            if record["run"] == run:
                return record["scores"]
    start = time.process_time()
    scores = fit(data, **settings) | {"CPU seconds": time.process_time() - start}
    if results:
        with path.open("a") as file:
            print(json.dumps({"run": run, "scores": scores}), file=file)
    return scores


def report(fit, data, splits, results, **settings):
    def cell(score):
        return ", ".join(f"{one:.4g}" for one in score) if isinstance(score, list) else score

    first, _, last = splits.partition("-")
    chosen = range(int(first), int(last or first) + 1)
    runs = [scores_of(fit, data, settings | {"split": split}, results) for split in chosen]
    rows = [[split, *map(cell, run.values())] for split, run in zip(chosen, runs, strict=True)]
    columns = [[run[score] for run in runs] for score in runs[0]]
    for label, statistic in {"mean": fmean, "sd": pstdev}.items():
        rows.append([label, *("" if isinstance(c[0], list) else statistic(c) for c in columns)])
    print_table(["split", *runs[0]], rows)


def nuts(
    data,
    name="boston",
    activation="mlp",
    penalty=0.0,
    rough=False,
    width=128,
    infer_noise=False,
    chains=2,
    warmup=100,
    draws=500,
    depth=7,
    seed=0,
    splits="0-2",
    results="",
):
    """The paper's model: one fixed prior, a fixed noise and a sampled hidden layer."""
    report(models.by_nuts, **locals())


def lengthscales(
    data,
    name="energy",
    width=128,
    chains=2,
    warmup=100,
    draws=100,
    depth=7,
    seed=0,
    splits="0-2",
    results="",
):
    """A periodic network for one ARD kernel, whose hyperparameters and noise are sampled too."""
    report(models.with_sampled_lengthscales, **locals())


def svi(data, name="protein", width=128, steps=6000, beta=1.0, splits="0", results=""):
    """The paper's model under a mean-field guide, on minibatches."""
    report(models.by_svi, **locals())


def wide(data, name="boston", activation="mlp", penalty=0.0, rough=False, splits="0-9", results=""):
    """The paper's model at infinite width, which is a GP and needs no sampler."""
    report(models.in_the_wide_limit, **locals())


def target(data, name="boston", splits="0-9", results=""):
    """The GP with the hierarchical GP's own covariance, which a perfect transfer would match."""
    report(models.with_the_targets_covariance, **locals())


def chance(data, name="boston", rough=False, draws=30, splits="0", results=""):
    """How far the scores of a few exact draws differ between runs."""
    report(models.from_few_draws, **locals())


def exact(data, name="energy", splits="0-9", results=""):
    """An exact GP with one ARD RBF kernel, at its most probable hyperparameters and noise."""
    report(models.by_exact_gp, **locals())


if __name__ == "__main__":
    run_chosen(__doc__, [nuts, lengthscales, svi, wide, target, chance, exact])
