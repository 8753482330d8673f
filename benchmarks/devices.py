"""The default run_svi on a GPU or on one core of the CPU, in seconds of the clock.

Each case is fitted and predicted with all its tensors on the device. Its RMSE is on the scale of
the standardised target, or of the function where that is known.
"""

import time
from functools import partial

import pandas as pd
import pyro
import torch
from threadpoolctl import threadpool_limits

from benchmarks import fields, regressors, tables
from benchmarks.common import data_parser, print_table, rms
from pyro_gpprior import run_svi

NEW_ROWS = 2000


def field(_, rows, likelihood="gaussian", inputs=2):
    x = 4 * torch.rand(rows + NEW_ROWS, inputs) - 2
    truth = fields.waves(x, 0.5, 0.5, 1000).float()
    y = fields.LIKELIHOODS[likelihood](truth[:rows], fields.NOISE).sample()
    model = fields.field_model(x[:rows], 0.5, 0.5, likelihood)
    return model, "predictor", x[:rows], y, x[rows:], truth[rows:]


def satellite(data):
    table = torch.tensor(pd.read_csv(data / "satellite.csv.gz").to_numpy()).float()
    x, y, is_train = table[:, :2], table[:, 2], table[:, 3] == 1
    x, y = x - x[is_train].mean(0), (y - y[is_train].mean()) / y[is_train].std()
    model = fields.field_model(x[is_train], 0.5, 0.5, slopes=True)
    return model, "predictor", x[is_train], y[is_train], x[~is_train], y[~is_train]


def table(data, name):
    parts = [part.float() for part in tables.load(data, name, 0, False, 100_000)]
    return regressors.our_model(parts[0]), "y", *parts


CASES = {
    "small": partial(field, rows=100, inputs=1),
    "counts": partial(field, rows=20_000, likelihood="poisson"),
    "satellite": satellite,
    "million": partial(field, rows=1_024_000),
    **{name: partial(table, name=name) for name in list(tables.SETS)[4:]},
}


def measure(name, data, device):
    pyro.set_rng_seed(0)
    model, site, x, y, new, truth = CASES[name](data)
    x, y, new = (part.to(device) for part in (x, y, new))
    start = time.perf_counter()
    posterior = run_svi(model, x, y, **fields.QUIET)
    fitted = time.perf_counter()
    # The copy waits for the device.
    mean = fields.moments(posterior, new, site)[0].cpu()
    seconds = fitted - start, time.perf_counter() - fitted
    gigabytes = torch.cuda.max_memory_allocated() / 1e9 if x.is_cuda else fields.gigabytes()
    return [name, len(x), *seconds, rms(mean - truth), gigabytes, posterior.method]


def main():
    parser = data_parser(__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments, rows = parser.parse_args(), []
    torch.set_num_threads(1)
    threadpool_limits(1)
    # The first fit of a process also loads the device's libraries.
    measure("small", arguments.data, arguments.device)
    for name in arguments.cases:
        rows.append(measure(name, arguments.data, arguments.device))
        print(rows[-1], flush=True)
    print_table(["case", "rows", "fit", "predict", "RMSE", "peak GB so far", "method"], rows)


if __name__ == "__main__":
    main()
