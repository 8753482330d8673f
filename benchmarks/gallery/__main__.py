"""Check the runners on custom models, against long chains on exact GPs."""

import argparse
from pathlib import Path

import numpyro

from . import NAMES, reference


def references(data, models, again, ess):
    """Make the missing references, with a core for each chain, and print their diagnostics."""
    numpyro.set_host_device_count(reference.CHAINS)
    for name in models:
        if again or not reference.path(name, data).exists():
            reference.make(name, data, ess)
        diagnostics = reference.load(name, data).diagnostics()
        cells = (f"{key} {round(value, 4)}" for key, value in diagnostics.items())
        print(f"{name}: {', '.join(cells)}", flush=True)


# The other commands import torch and Pyro when they run, so that the one above needs neither.
def _use_one_thread():
    import threadpoolctl
    import torch

    torch.set_num_threads(1)
    threadpoolctl.threadpool_limits(1)


def svi(data, models, peer):
    """The accuracy of run_svi, and its time over NumPyro's to 400 effective draws."""
    from . import runners

    _use_one_thread()
    runners.svi(data, models, peer)


def nuts(data, models, peer):
    """The accuracy of run_nuts, and its effective draws a second over NumPyro's."""
    from . import runners

    _use_one_thread()
    runners.nuts(data, models, peer)


def deep_kernel():
    """A network that feeds a layer, against an exact deep kernel GP."""
    from .deep_kernel import print_comparison

    _use_one_thread()
    print_comparison()


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gallery", description=__doc__)
    subparsers, commands = parser.add_subparsers(required=True), {}
    for run in (svi, nuts, references, deep_kernel):
        command = commands[run] = subparsers.add_parser(run.__name__, help=run.__doc__)
        command.set_defaults(run=run)
        if run is not deep_kernel:
            command.add_argument("data", type=Path, help="the folder that holds the data sets")
            command.add_argument("--models", nargs="+", choices=NAMES, default=NAMES)
    for run in (svi, nuts):
        commands[run].add_argument("--peer", action="store_true", help="time NumPyro too")
    commands[references].add_argument("--again", action="store_true", help="replace those saved")
    commands[references].add_argument("--ess", type=int, default=4000, help="the least to reach")
    arguments = vars(parser.parse_args())
    arguments.pop("run")(**arguments)


if __name__ == "__main__":
    main()
