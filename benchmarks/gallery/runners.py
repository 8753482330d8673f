"""A row for each model under ``run_svi`` or ``run_nuts``, with their default options."""

import statistics
import sys
import traceback
from functools import partial

import pyro

from pyro_gpprior import run_nuts, run_svi

from . import compare, models, reference
from .moments import across

_ACCURACY = ["seconds", "method", "worst mean", "least sd", "largest sd", "passes"]


def _print_row(cells):
    words = (f"{cell:.3g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("| " + " | ".join(words) + " |", flush=True)


def _fit(runner, name, folder, chains=1):
    """The cells of ``_ACCURACY``, and the statistics behind them."""
    truth = reference.load(name, folder)
    pyro.clear_param_store()
    model, args = models.build(name, folder)
    posterior, seconds = compare.cpu_timed(runner, model, *args, disable_progbar=True)
    sites = compare.summarise(posterior, truth, chains)
    *extremes, passes = compare.accuracy(sites, truth)
    method = posterior.method if len(posterior.method) <= 48 else posterior.method[:45] + "..."
    cells = [seconds, method, *(f"{value:.2f} ({site})" for value, site in extremes)]
    return dict(zip(_ACCURACY, [*cells, "yes" if passes else "NO"], strict=True)), sites


def _print_table(measure, columns, names):
    """Rows appear as they finish, and one model's exception does not stop the others."""
    _print_row(["model", *columns])
    _print_row(["---"] * (len(columns) + 1))
    rows = []
    for name in names:
        try:
            row = measure(name)
        except Exception as error:
            traceback.print_exc(limit=-3, file=sys.stderr)
            message = " ".join(f"{type(error).__name__}: {error}".split())
            row = {"method": message[:80], "passes": "NO"}
        rows.append(row)
        _print_row([name, *(row.get(column, "") for column in columns)])
    print(f"\n{sum(row['passes'] == 'yes' for row in rows)} of {len(rows)} pass.")
    if ratios := [row["ratio"] for row in rows if "ratio" in row]:
        print(f"The median ratio is {statistics.median(ratios):.3g}, over {len(ratios)} models.")


def svi(folder, names, peer):
    def measure(name):
        row, _ = _fit(run_svi, name, folder)
        if peer:
            theirs = compare.run_peer(name, folder).seconds_to(400)
            row |= {"NumPyro's seconds": theirs, "ratio": row["seconds"] / theirs}
        return row

    _print_table(measure, _ACCURACY + ["NumPyro's seconds", "ratio"] * peer, names)


def nuts(folder, names, peer):
    def measure(name):
        row, sites = _fit(partial(run_nuts, parallel=False), name, folder, chains=2)
        row["ESS a second"] = ours = float(across(sites, "ess").min()) / row["seconds"]
        if peer:
            theirs = compare.run_peer(name, folder).ess_a_second()
            row |= {"NumPyro's": theirs, "ratio": ours / theirs}
        return row

    _print_table(measure, [*_ACCURACY, "ESS a second"] + ["NumPyro's", "ratio"] * peer, names)
