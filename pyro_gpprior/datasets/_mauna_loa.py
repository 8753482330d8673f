"""The Mauna Loa CO2 record that ships with the package."""

from importlib import resources

import numpy as np
import torch
from torch import Tensor


def mauna_loa() -> tuple[Tensor, Tensor]:
    """Monthly mean CO2 at Mauna Loa Observatory, March 1958 to December 2001.

    The values are means of the public-domain weekly record of C. D. Keeling and T. P. Whorf (2004,
    Carbon Dioxide Information Analysis Center, Oak Ridge National Laboratory), as statsmodels
    distributes it. Months without data are left out.

    Returns:
        The decimal year at mid-month and the concentration in ppm, both float64 of shape `(521,)`.

    Example:
        >>> year, co2 = mauna_loa()
        >>> print(f"{year[0]:.3f} {co2[0]:.1f}")
        1958.208 316.1
    """
    table = resources.files(__package__).joinpath("mauna_loa.csv").read_text(encoding="utf-8")
    year, month, co2 = np.loadtxt(table.splitlines(), delimiter=",", unpack=True)
    return torch.tensor(year + (month - 0.5) / 12), torch.tensor(co2)
