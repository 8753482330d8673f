"""The sizes past which input is refused before allocation. docs/reference/sizes.md lists them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limit:
    most: int

    def check(self, size: int, what: str, remedy: str) -> None:
        if size > self.most:
            raise ValueError(f"{what} is {size:,}, over the limit of {self.most:,}. {remedy}")


# A matrix is in float64 and has several copies. An array is usually in float32, and has few.
MATRIX, ARRAY = Limit(2**28), Limit(2**31)

INPUTS = Limit(21_201)  # The most dimensions of PyTorch's Sobol points.
BLOCKS, FACTORS, TASKS, CONDITIONS = Limit(64), Limit(12), Limit(512), Limit(4)
CATEGORIES = Limit(4096)
POINTS, FUNCTIONS = Limit(4096), Limit(2**20)
WIDTH = Limit(2**22)
DRAWS, CHAINS, PARTICLES = Limit(10**7), Limit(1024), Limit(2**16)
TRANSFORMS = Limit(1024)
CURVES = Limit(10_000)
SKIPPED_GROUPS = Limit(2000)

# Sizes that a file declares, with no tensor behind them.
SAVED_INPUTS, SAVED_FACTORS = Limit(2**24), Limit(2**12)


def check_network(width: int, inputs: int, outputs: int) -> None:
    WIDTH.check(width, "The width", 'A few thousand units are enough, or use the width "auto".')
    what = "The width times the number of inputs and outputs"
    MATRIX.check(width * (inputs + outputs), what, "Lower the width or output_dim.")
