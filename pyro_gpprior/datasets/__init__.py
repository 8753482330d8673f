"""Real data sets for the demo, the tutorials and the benchmarks."""

from ._mauna_loa import mauna_loa

__all__ = ["mauna_loa"]
