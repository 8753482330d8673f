"""Real data sets for the demo, the tutorials and the benchmarks."""

from ._house_electric import house_electric
from ._mauna_loa import mauna_loa
from ._split import Split

__all__ = ["Split", "house_electric", "mauna_loa"]
