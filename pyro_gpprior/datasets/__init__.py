"""Real data sets for the demo, the tutorials and the benchmarks."""

from ._house_electric import Split, house_electric
from ._mauna_loa import mauna_loa

__all__ = ["Split", "house_electric", "mauna_loa"]
