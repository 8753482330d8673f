"""The demo: forecast Mauna Loa's CO2 with a network that has a four-part GP prior."""

import argparse
from pathlib import Path

from .demo import run


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m pyro_gpprior", description=__doc__)
    parser.add_argument("--output", type=Path, default="mauna_loa.png", help="the plot to write")
    parser.add_argument("--num-samples", type=int, default=1000, help="posterior draws")
    arguments = parser.parse_args()
    if not arguments.output.parent.is_dir():
        parser.error(f"the folder {arguments.output.parent} does not exist")
    if arguments.num_samples < 4:
        parser.error("--num-samples must be at least 4")
    run(arguments.output, arguments.num_samples)


if __name__ == "__main__":
    main()
